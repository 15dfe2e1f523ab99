"""What a search says of its budget must hold for its model, on fresh rows."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import skops.io
from scipy import stats
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV

from fairipm import (
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
    Grouping,
    best_within_budget,
)
from fairipm._estimators.base import PreparedEstimator
from fairipm._selection.proposals import _next_for_one
from fairipm.metrics import kolmogorov_scorer, make_fairness_scorer
from tests.helpers import scores, toy

LINEAR = {"hidden_layer_sizes": (), "random_state": 0}


def tied(n, seed):
    """Seven rows in ten have no feature but the group, so they share one of two scores."""
    rng = np.random.default_rng(seed)
    group, amount = rng.integers(2, size=n), rng.exponential(size=n) * (rng.random(n) < 0.3)
    return np.c_[amount, group], amount + 0.5 * group + 0.5 * rng.normal(size=n), group


def fresh_gap(model, X, group):
    values = scores(model, X)
    return stats.ks_2samp(values[group == 0], values[group == 1], method="asymp").statistic


@pytest.mark.slow
@pytest.mark.parametrize("model", [FairRegressor(**LINEAR), FairBoostingRegressor(random_state=0)])
def test_tied_scores_do_not_hide_a_gap(model):
    X, y, group = tied(3000, 0)
    search = FairSearchCV(model, max_unfairness=0.2, fairness_weights=[0, 3, 30], cv=3)
    with pytest.warns(FairnessWarning, match="No candidate meets"):
        search.fit(X, y, sensitive_features=group)
    X, _, group = tied(50_000, 1)
    assert search.best_unfairness_ == pytest.approx(fresh_gap(search, X, group), abs=0.04)
    assert search.cv_results_["unfairness"].min() > 0.5


def test_a_refit_that_breaks_the_budget_gives_way_to_the_next(monkeypatch):
    def unlucky(path, values, fit=PreparedEstimator.fit):
        """Ignore the penalty when given all the rows at λ = 5."""
        is_refit = len(path._problem.target) == 2000
        return fit(path, [0 if v == 5 and is_refit else v for v in values])

    monkeypatch.setattr(PreparedEstimator, "fit", unlucky)
    X, y, _, group = toy(2000)
    search = FairSearchCV(FairRegressor(**LINEAR), max_unfairness=0.15, fairness_weights=[0, 5, 30])
    results = search.fit(X, y, sensitive_features=group).cv_results_
    assert results["outcome"] == [
        "over the budget in validation",
        "over the budget when refitted",
        "chosen",
    ]
    assert results["validation_unfairness"][1] < 0.15 < results["unfairness"][1]
    assert search.best_unfairness_ >= fresh_gap(search, X, group) - 1e-12
    with pytest.warns(FairnessWarning, match="No candidate meets.*not when refitted"):
        search.set_params(fairness_weights=[5]).fit(X, y, sensitive_features=group)
    assert search.best_unfairness_ == pytest.approx(fresh_gap(search, X, group))


def rare(n, seed):
    X, _, _, group = toy(n, seed)
    chance = 1 / (1 + np.exp(6 - X[:, 0]))
    return X, (np.random.default_rng(seed + 9).random(n) < chance).astype(int), group


@pytest.mark.slow
def test_when_accuracy_ties_the_loss_decides():
    X, y, group = rare(10_000, 0)
    search = FairSearchCV(FairClassifier(**LINEAR), max_unfairness=0.9, fairness_weights=[0, 5, 50])
    with pytest.warns(FairnessWarning, match="cannot tell the candidates apart"):
        search.fit(X, y, sensitive_features=group)
    assert search.best_params_ == {"fairness_weight": 0}
    X, y, _ = rare(100_000, 1)
    assert roc_auc_score(y, scores(search, X)) > roc_auc_score(y, X[:, 0]) - 0.02


def test_the_budget_rule_warns_when_every_score_ties():
    rule = best_within_budget(score="accuracy", unfairness="ks", max_unfairness=0.5)
    with pytest.warns(FairnessWarning, match="cannot tell the candidates apart"):
        rule({"mean_test_accuracy": [0.995] * 3, "mean_test_ks": [-0.3, -0.2, -0.1]})


@pytest.mark.slow
def test_a_budget_on_decisions_that_select_nobody():
    X, y, group = rare(4000, 0)
    search = FairSearchCV(FairClassifier(**LINEAR), max_unfairness=0.05, scoring="roc_auc")
    search.set_params(metric=make_fairness_scorer(response_method="predict"))
    with pytest.warns(FairnessWarning, match="same decision"):
        search.fit(X, y, sensitive_features=group)
    with pytest.raises(ValueError, match="No candidate selects anybody"):
        search.set_params(metric="ratio").fit(X, y, sensitive_features=group)


def test_a_rule_survives_skops_and_pickle():
    X, y, _, group = toy(600)
    rule = best_within_budget(score="r2", unfairness="ks", max_unfairness=0.25)
    scoring = {"r2": "r2", "ks": make_fairness_scorer(sensitive_columns=4)}
    grid = GridSearchCV(FairRegressor(**LINEAR), {"fairness_weight": [0, 10]}, scoring=scoring)
    saved = skops.io.dumps(grid.set_params(refit=rule, cv=2))
    loaded = skops.io.loads(saved, trusted=skops.io.get_untrusted_types(data=saved))
    assert loaded.refit == pickle.loads(pickle.dumps(rule)) == clone(grid).refit == rule
    assert loaded.fit(np.c_[X, group], y, sensitive_features=group).best_index_ == 1


@pytest.mark.parametrize("stacks", [True, False])
@pytest.mark.parametrize("start", [1.3, 4, 15])
@pytest.mark.parametrize("stiffness", [0.02, 1, 20])
@pytest.mark.parametrize("power", [0.7, 1])
def test_values_are_placed_where_a_smooth_curve_crosses_the_budget(stacks, start, stiffness, power):
    def load(values):
        return start / (1 + (stiffness * np.array(values)) ** power)

    tried = []
    while values := _next_for_one(np.array(tried), load(tried), stacks):
        tried += values
    assert load(tried)[load(tried) <= 1].max() >= 0.9
    assert len(tried) <= (32 if stacks else 7)


@pytest.mark.parametrize("stacks", [True, False])
def test_placing_stops_when_it_is_not_needed_or_does_not_help(stacks):
    assert _next_for_one(np.array([0.0]), np.array([0.5]), stacks) == []
    tried = []
    while values := _next_for_one(np.array(tried), 3 + 2 / (1 + np.array(tried)), stacks):
        tried += values
    assert 50 <= max(tried) < 2500


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [FairRegressor(**LINEAR), FairBoostingRegressor(max_iter=60, random_state=0)]
)
def test_the_default_search_uses_its_budget(model):
    X, y, _, group = toy(6000)
    search = FairSearchCV(model, max_unfairness=0.15, margin=0, cv=3)
    search.fit(X, y, sensitive_features=group)
    assert 0.135 <= search.best_unfairness_ <= 0.15
    assert (np.diff(search.cv_results_["fairness_weight"]) > 0).all()
    X, _, _, group = toy(100_000, seed=1)
    assert fresh_gap(search, X, group) == pytest.approx(0.15, abs=0.04)


@pytest.mark.slow
def test_ten_classes_need_a_weight_above_fifty():
    X, value, _, group = toy(12_000)
    y = pd.qcut(value + np.random.default_rng(0).normal(0, 2, len(value)), 10, labels=False)
    model = FairClassifier(**LINEAR)
    search = FairSearchCV(model, max_unfairness=0.04, scoring="neg_log_loss", cv=2)
    search.fit(X, y, sensitive_features=group)
    assert search.best_params_["fairness_weight"] > 50
    assert search.best_unfairness_ <= 0.04


def two_attributes(n, seed):
    rng = np.random.default_rng(seed)
    people = pd.DataFrame(rng.integers(2, size=(n, 2)), columns=["sex", "age"])
    X = rng.normal(size=(n, 3)) + np.c_[people, np.zeros(n)]
    return X, X.sum(axis=1) + rng.normal(size=n), people


@pytest.mark.slow
def test_a_budget_for_each_attribute(either_routing):
    X, y, people = two_attributes(6000, 0)
    model = FairRegressor(grouping=Grouping("separate"), **LINEAR)
    search = FairSearchCV(model, max_unfairness={"age": 0.1, "sex": 0.5}, margin=0, cv=3)
    results = pd.DataFrame(search.fit(X, y, sensitive_features=people).cv_results_)
    chosen = results.iloc[search.best_index_]
    assert 0.09 <= chosen["unfairness_age"] <= 0.1
    assert (
        results["unfairness"] == results[["unfairness_sex", "unfairness_age"]].max(axis=1)
    ).all()
    X_new, _, new = two_attributes(50_000, 1)
    for name in people:
        assert chosen[f"unfairness_{name}"] == pytest.approx(
            fresh_gap(search, X_new, new[name]), abs=0.035
        )
    with pytest.raises(ValueError, match="budget for each of the attributes 'sex', 'age'"):
        search.set_params(max_unfairness={"sex": 0.1}).fit(X, y, sensitive_features=people)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [FairRegressor, FairBoostingRegressor])
def test_controls_keep_the_levels_apart(kind, either_routing):
    def wages(n, seed):
        rng = np.random.default_rng(seed)
        sex = rng.integers(2, size=n)
        job = rng.binomial(2, 0.3 + 0.4 * sex)
        X = np.c_[job, rng.normal(size=n) + sex, rng.normal(size=n)]
        return (
            X,
            X @ [2, 1, 1] + rng.normal(size=n),
            {"sensitive_features": sex, "control_features": job},
        )

    X, y, metadata = wages(6000, 0)
    search = FairSearchCV(kind(random_state=0), max_unfairness=0.2, fairness_weights=[0, 20], cv=2)
    search.fit(X, y, **metadata)
    X, y, metadata = wages(50_000, 1)
    assert search.best_index_ == 1
    assert -kolmogorov_scorer(search, X, y, **metadata) < 0.15
    assert np.ptp(pd.Series(search.predict(X)).groupby(X[:, 0]).mean()) > 4
    assert fresh_gap(search, X, metadata["sensitive_features"]) > 0.3


@pytest.mark.slow
def test_a_group_just_over_min_size_is_trained_on_in_every_fold():
    X, _, _, group = toy(4000, shares=(0.43, 0.42, 0.15))
    X[:, 0] += 2 * (group == 2) - 1.5 * group
    model = FairRegressor(grouping=Grouping(min_size=500), **LINEAR)
    search = FairSearchCV(model, max_unfairness=0.15, fairness_weights=[0, 30], cv=3)
    search.fit(X, X[:, 0] + X[:, 1], sensitive_features=group)
    assert search.best_unfairness_ < 0.15 < search.cv_results_["unfairness"][0]
    assert search.best_estimator_.grouping == model.grouping


def test_controls_that_only_the_metric_has_reach_the_training():
    X, y, _, group = toy(1000)
    X[:, 3] = X[:, 3] > 0
    metric = make_fairness_scorer(control_columns=3)
    options = {"max_unfairness": 0.9, "metric": metric, "fairness_weights": [3], "cv": 2}
    search = FairSearchCV(FairRegressor(**LINEAR), **options)
    expected = search.fit(X, y, sensitive_features=group, control_features=X[:, 3]).predict(X)
    np.testing.assert_array_equal(search.fit(X, y, sensitive_features=group).predict(X), expected)


def test_a_search_stops_at_the_noise_floor():
    X, y, _, group = toy(500)
    search = FairSearchCV(FairBoostingRegressor(random_state=0), max_unfairness=0.03, cv=3)
    with pytest.warns(FairnessWarning, match="below the noise floor"):
        search.fit(X, y, sensitive_features=group)
    weights, unfairness = (search.cv_results_[k] for k in ("fairness_weight", "unfairness"))
    assert search.best_unfairness_ <= 1.15 * search.noise_floor_
    assert weights.max() < 10 * weights[unfairness <= 1.15 * search.noise_floor_].min()


def test_an_attribute_that_is_out_of_reach_is_named_and_spares_the_other():
    X, y, _, group = toy(3000)
    X = np.c_[X, 3 * np.random.default_rng(0).normal(size=3000)]
    people = {"sex": group, "fixed": X[:, 4] > 0}  # which the offset gives away
    model = FairBoostingRegressor(
        offset=4, grouping=Grouping("separate"), max_iter=40, random_state=0
    )
    search = FairSearchCV(model, max_unfairness=0.1, cv=2)
    with pytest.warns(FairnessWarning) as caught:
        search.fit(X, y + X[:, 4], sensitive_features=people)
    assert re.search("for 'fixed'.*The offset alone has", search.fit_warnings_[-1])
    assert search.cv_results_["unfairness_sex"][search.best_index_] <= 0.1
    assert not any("'sex'" in str(each.message) for each in caught)
