"""Populations on which a rule is hard to keep, judged on fresh rows."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from benchmarks import populations, tasks
from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
    Grouping,
)
from fairipm.datasets import make_biased_labels
from fairipm.metrics import make_fairness_scorer, ratio_unfairness
from tests.train.trees.test_budget import NEW, TRAIN

KINDS = {
    "trees": FairBoostingClassifier(n_jobs=1),
    "scorecard": FairClassifier(hidden_layer_sizes=(), max_bins=8),
    "network": FairClassifier(),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
needs_data = pytest.mark.skipif("FAIRIPM_DATA" not in os.environ, reason="FAIRIPM_DATA is not set")
TOP_30 = make_fairness_scorer("ratio", selection_rate=0.3)
SENSITIVITY = make_fairness_scorer(criterion="equal_opportunity", selection_rate=(0.03, 0.1))


def make(kind, budget, metric, **params):
    stated = {"max_unfairness": budget, "metric": metric, "random_state": 0}
    return type(KINDS[kind])(**KINDS[kind].get_params() | stated | params)


def sensitivity_gap(scores, chance, group):
    """The true gap, in which each fresh row counts by its known chance of the outcome."""
    gaps = []
    for cut in np.quantile(scores, np.linspace(0.9, 0.97, 30)):
        rates = [np.average(scores >= cut, weights=chance * (group == k)) for k in (0, 1)]
        gaps.append(abs(rates[0] - rates[1]))
    return max(gaps)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is not met")  # one of the six fits may miss
@each_kind
def test_weak_proxies_keep_the_rule_and_most_of_the_precision_that_it_leaves(kind):
    rows, ratios, precisions = populations.weak_proxies(), [], []
    new = rows.take(slice(200_000, None))
    for start in range(0, 30_000, 5000):
        train = rows.take(slice(start, start + 5000))
        with pytest.warns(FairnessWarning, match=r"The rule costs \d\d% of what the ordinary"):
            model = make(kind, 0.2, TOP_30).fit(train.X, train.y, sensitive_features=train.group)
        selected = model.predict(new.X)
        rates = pd.Series(selected).groupby(new.group).mean()
        ratios.append(rates.min() / rates.max())
        precisions.append(new.y[selected].mean())
    assert np.count_nonzero(np.array(ratios) >= 0.8) >= 5
    assert np.mean(precisions) > 0.52  # a random choice has 0.39


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model has only the effects")
@pytest.mark.parametrize(
    ("kind", "seed"), [("trees", 0), ("trees", 2), ("scorecard", 0), ("network", 0)]
)
def test_thin_records_are_not_corrected_for_what_the_model_memorised(kind, seed):
    setting = populations.TUNED["thin records, equal opportunity, top 3% to 10%"]
    train, new = populations.draw(setting, 50_000, seed)
    model = make(kind, 0.06, SENSITIVITY).fit(train.X, train.y, sensitive_features=train.group)
    new = new.take(new.y)  # each row once, weighted by its true chance of the outcome
    scores = model.decision_function(new.X)
    gap = sensitivity_gap(scores, new.weight, new.group)
    assert gap <= model.expected_unfairness_ <= 0.06
    # The true log-odds are the first column, less a constant.
    assert np.corrcoef(scores, new.X[:, 0])[0, 1] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("by_budget", [True, False])
def test_a_search_keeps_a_fair_ordinary_model_whose_training_rows_are_over(by_budget):
    rows = populations.thin_records().take(slice(20_000))
    stated = {"max_unfairness": 0.25, "metric": SENSITIVITY}
    model = FairBoostingClassifier(criterion="equal_opportunity", random_state=0)
    search = FairSearchCV(model, cv=3, scoring="roc_auc")
    (model if by_budget else search).set_params(**stated)
    results = search.fit(rows.X, rows.y, sensitive_features=rows.group).cv_results_
    assert results["outcome"] == ["chosen"]
    assert results["training_unfairness"][0] > 0.25 > search.best_unfairness_


@pytest.mark.filterwarnings("ignore:Very few rows")
@pytest.mark.parametrize("size", [1, 10])
@pytest.mark.parametrize("margin", ["auto", 0])
@pytest.mark.parametrize(
    "model", [FairBoostingRegressor(n_jobs=1), FairRegressor(hidden_layer_sizes=())]
)
def test_a_tiny_group_with_a_low_target_does_not_spoil_the_model(model, margin, size):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 4))
    y = X @ [1, 0.8, 0.6, 0.5] + rng.normal(size=12_000)
    group = rng.choice(["a", "b"], 2000)
    group[np.argsort(y[:2000])[:size]] = "c"
    model = type(model)(**model.get_params() | {"max_unfairness": 0.1, "margin": margin})
    with pytest.warns(FairnessWarning, match=f"too few to resolve it: group 'c' has {size},"):
        model.fit(X[:2000], y[:2000], sensitive_features=group)
    assert model.score(X[2000:], y[2000:]) > 0.64  # no model can pass 0.69


@pytest.mark.parametrize("kind", ["trees", "scorecard"])
def test_the_same_rows_give_the_same_model_whatever_the_seed_or_their_order(kind):
    def scores(rows, seed):
        model = make(kind, 0.2, TOP_30, monotonic_cst=[1, 1, 0, 1, 0], random_state=seed)
        model.fit(TRAIN["X"][rows], TRAIN["label"][rows], sensitive_features=TRAIN["sex"][rows])
        return model.decision_function(NEW["X"])

    first = scores(np.arange(4000), 0)
    np.testing.assert_array_equal(scores(np.arange(4000), 1), first)
    if kind == "scorecard":
        shuffled = np.random.default_rng(0).permutation(4000)
        np.testing.assert_allclose(scores(shuffled, None), first, atol=1e-8)


def test_the_last_digits_of_the_target_and_the_weights_do_not_change_the_trees():
    X, y, group = make_biased_labels(3000, random_state=0)
    exact = np.array([y, np.random.default_rng(0).uniform(0.5, 2, 3000)])
    saved = np.char.mod("%.15g", exact).astype(float)  # as a spreadsheet keeps them
    model, scores = FairBoostingRegressor(max_unfairness=0.1, n_jobs=1), []
    for target, weights in exact, saved:
        scores.append(
            model.fit(X, target, sensitive_features=group, sample_weight=weights).predict(X)
        )
    np.testing.assert_allclose(*scores, atol=1e-6)


def test_a_linear_model_needs_neither_jax_nor_lightgbm():
    program = """
import sys, fairipm
X, y, group = fairipm.datasets.make_biased_labels(3000, random_state=0)
model = fairipm.FairRegressor(max_unfairness=0.1, hidden_layer_sizes=())
assert len(model.fit(X, y, sensitive_features=group).binding_)
assert not {"jax", "lightgbm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@each_kind
def test_a_callback_that_only_looks_changes_nothing(kind):
    callback = pytest.importorskip("sklearn.callback")

    class Looking(callback.FitCallback):
        def setup(self, estimator, context): ...

        def teardown(self, estimator, context): ...

        def on_fit_task_begin(self, estimator, context): ...

        def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
            shown.append(fitted_estimator.decision_function(NEW["X"][:5]))

    shown, rows = [], (TRAIN["X"][:4000], TRAIN["label"][:4000])
    plain, watched = (make(kind, 0.3, TOP_30, max_iter=25) for _ in range(2))
    for model in plain, watched.set_callbacks(Looking()):
        model.fit(*rows, sensitive_features=TRAIN["sex"][:4000])
    np.testing.assert_array_equal(watched.predict_proba(NEW["X"]), plain.predict_proba(NEW["X"]))
    np.testing.assert_array_equal(shown[-1], plain.decision_function(NEW["X"][:5]))


@pytest.mark.slow
@each_kind
def test_the_margin_counts_people_and_no_fold_sees_a_person_that_it_judges(kind):
    rows = populations.patients()
    train, new = rows.take(slice(15_000)), rows.take(slice(100_000, None))
    model = make(kind, 0.3, TOP_30)
    by_row = model.fit(train.X, train.y, sensitive_features=train.group).binding_["margin"].max()
    ids = [f"patient {k}" for k in train.person]
    model.fit(train.X, train.y, sensitive_features=train.group, groups=ids)
    assert model.binding_["margin"].max() == pytest.approx(by_row * 10**0.5, rel=0.2)
    assert -TOP_30(model, new.X, sensitive_features=new.group) <= 0.3


@pytest.mark.parametrize("n_sites", [1, 2, 10])
def test_a_few_sites_are_not_taken_for_people(n_sites):
    rows, model = (TRAIN["X"], TRAIN["label"]), make("trees", 0.2, TOP_30, max_iter=40)
    by_row = model.fit(*rows, sensitive_features=TRAIN["sex"]).binding_["margin"].max()
    with pytest.warns(FairnessWarning, match=f"only {n_sites} value.s., which are taken as sites"):
        model.fit(*rows, sensitive_features=TRAIN["sex"], groups=np.arange(8000) % n_sites)
    assert model.binding_["margin"].max() == pytest.approx(by_row, rel=0.1)
    assert -TOP_30(model, NEW["X"], sensitive_features=NEW["sex"]) <= 0.21


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (np.arange(7999), "groups has 7,?999"),
        ([None, *range(7999)], "groups .*missing"),
    ],
)
def test_groups_that_cannot_be_people_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        make("scorecard", 0.2, TOP_30).fit(
            TRAIN["X"], TRAIN["label"], sensitive_features=TRAIN["sex"], groups=groups
        )


@pytest.mark.slow
@needs_data
@pytest.mark.filterwarnings("ignore:The rule costs")
def test_the_monotone_card_ranks_well_and_survives_rounding():
    train, test = tasks.split(tasks.mortgages_for_card(), 0)
    model = FairClassifier(**populations.MONOTONE_CARD)
    model.fit(train.X, train.y, sensitive_features=train.group)
    per_logit, rule = 20 / np.log(2), model.metric.params
    points = per_logit * model.decision_function(test.X)
    assert roc_auc_score(test.y, points) > 0.8
    assert np.ptp(np.quantile(points, [0.75, 0.85])) >= 2  # so whole points can part the range
    for scores in points, (per_logit * model.contributions(test.X)).round().sum(axis=1):
        assert ratio_unfairness(None, scores, sensitive_features=test.group, **rule) <= 0.2


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("seed", [4, 9])
def test_adults_complete_rows_keep_their_accuracy_with_no_margin(seed):
    rows = populations.adult()
    X = rows.X.assign(race=rows.group["race"])
    is_complete = X.notna().all(axis=1).to_numpy()
    parts = (each[is_complete] for each in (X, rows.y, rows.group["sex"]))
    X, X_new, y, y_new, sex, sex_new = train_test_split(*parts, test_size=0.2, random_state=seed)
    rule = make_fairness_scorer("ratio", threshold=0.5)
    model = make("trees", 0.1, rule, margin=0).fit(X, y, sensitive_features=sex)
    assert model.training_unfairness_ <= 0.1
    assert model.score(X_new, y_new) > 0.84
    assert -rule(model, X_new, sensitive_features=sex_new) < 0.2  # no margin promises no more


def test_a_fit_leaves_a_sparse_matrix_with_stored_zeros_as_it_was():
    X = sparse.csr_array(TRAIN["X"][:3000])
    X.data[::7] = 0
    before = X.toarray()
    make("trees", 0.3, TOP_30).fit(X, TRAIN["label"][:3000], sensitive_features=TRAIN["sex"][:3000])
    np.testing.assert_array_equal(X.toarray(), before)


@pytest.mark.filterwarnings("ignore:The rule costs")
def test_a_group_at_over_twice_the_references_mean_is_brought_within_its_budget():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=60_000)
    X = np.c_[rng.normal(size=60_000) + 2 * group, rng.normal(size=60_000)]
    y = rng.poisson(np.exp(0.5 * X.sum(axis=1)))
    rule = make_fairness_scorer("mean", relative=True, grouping=Grouping(reference=0))
    model = FairRegressor(max_unfairness=0.3, metric=rule, loss="poisson", hidden_layer_sizes=())
    predicted = model.fit(X[:10_000], y[:10_000], sensitive_features=group[:10_000]).predict(X)
    means = pd.Series(predicted[10_000:]).groupby(group[10_000:]).mean()
    assert 1.2 < means[1] / means[0] <= 1.3


def test_a_searchs_ordinary_model_reports_only_the_attributes_that_have_a_budget():
    people = pd.DataFrame({"sex": TRAIN["sex"], "chance": np.arange(8000) % 2})
    budget = {"sex": np.inf, "chance": 0.1}
    model = make("scorecard", budget, "kolmogorov", grouping=Grouping("separate"))
    search = FairSearchCV(model, cv=2).fit(TRAIN["X"], TRAIN["label"], sensitive_features=people)
    assert search.best_params_ == {"max_unfairness": np.inf}
    assert search.best_estimator_.expected_unfairness_ < 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model has only the effects")
def test_a_scorecard_that_cannot_keep_a_rule_says_so_and_is_no_less_fair_for_trying():
    X, _, group, *_ = populations.thin_records()
    # A real effect, which only one group has, parts that group's ties whatever the card does.
    chance = special.expit(X[:, 0] + 0.3 * X[:, 1] - 3.4)
    y = np.random.default_rng(1).random(len(X)) < chance
    train, new = slice(50_000), slice(200_000, None)
    arguments, gaps = {"X": X[train], "y": y[train], "sensitive_features": group[train]}, []
    with pytest.warns(FairnessWarning, match="is not met.*too many rows share a score"):
        model = make("scorecard", 0.06, SENSITIVITY).fit(**arguments)
    for each in model, make("scorecard", np.inf, SENSITIVITY).fit(**arguments):
        gaps.append(sensitivity_gap(each.decision_function(X[new]), chance[new], group[new]))
    assert gaps[0] <= gaps[1] + 0.018  # one standard error
    assert model.expected_unfairness_ == pytest.approx(gaps[0], abs=0.035)  # two standard errors


def test_constant_scores_are_expected_to_have_no_gap():
    model = FairClassifier(max_unfairness=0.1, hidden_layer_sizes=())
    model.fit(np.ones((8000, 2)), TRAIN["label"], sensitive_features=TRAIN["sex"])
    assert model.expected_unfairness_ < 0.001
