"""The model without effects of noise, which is served if the solved one leaves a gap."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.tree import DecisionTreeRegressor

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
)

CARD = {"hidden_layer_sizes": (), "max_bins": 8}
REGRESSORS = [FairBoostingRegressor(n_jobs=1), FairRegressor(**CARD)]
CLASSIFIERS = [FairBoostingClassifier(n_jobs=1), FairClassifier(**CARD)]
NOISE = [f"test {k}" for k in range(12)]
each_regressor = pytest.mark.parametrize("model", REGRESSORS)


def records(n_rows, seed, blank=0.0):
    """Everyone has one of three grades, which alone predicts y. One group also has other tests."""
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n_rows)
    X = pd.DataFrame(rng.normal(size=(n_rows, len(NOISE))), columns=NOISE)
    X[group == 0] = blank
    X["grade"] = rng.integers(3, size=n_rows)
    return X, X["grade"].to_numpy() + rng.normal(size=n_rows), group


def fitted(model, X, y, group, budget=0.06, **metadata):
    model = clone(model).set_params(max_unfairness=budget)
    with pytest.warns(FairnessWarning, match="does not use these columns: ") as caught:
        model.fit(X, y, sensitive_features=group, **metadata)
    (warning,) = caught
    return model, str(warning.message)


def gap(scores, group):
    return stats.ks_2samp(scores[group == 0], scores[group == 1], method="asymp").statistic


@each_regressor
@pytest.mark.parametrize("blank", [0.0, np.nan])
def test_noise_does_not_part_the_ties_of_one_group_alone(model, blank):
    model, message = fitted(model, *records(6000, 0, blank))
    new, _, group = records(30_000, 1, blank)
    scores = model.predict(new)
    assert gap(scores, group) < 0.02
    np.testing.assert_allclose(scores, new["grade"], atol=0.1)

    # What the warning says is so.
    assert "'test 0', 'test 1', 'test 2'" in message
    assert "'grade'" not in message
    other = new.assign(**dict.fromkeys(NOISE, 3.0))
    np.testing.assert_array_equal(model.predict(other), scores)
    assert model.binding_.empty


@pytest.mark.slow
@pytest.mark.parametrize("model", CLASSIFIERS)
def test_many_classes_with_weights(model):
    X, y, group = records(3000, 0)
    weights = np.random.default_rng(0).uniform(0.5, 2, 3000)
    labels = np.digitize(y, [0.5, 1.5])
    model, _ = fitted(model, X, labels, group, budget=0.1, sample_weight=weights)
    new, _, group = records(30_000, 1)
    chances = model.predict_proba(new)
    assert max(gap(column, group) for column in chances.T) < 0.02
    np.testing.assert_allclose(chances[:, 0], stats.norm.cdf(0.5 - new["grade"]), atol=0.05)


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_columns_of_noise_that_are_nearly_alike_are_left_out_too(seed):
    X, y, group = records(6000, seed)
    X["test 1"] = X["test 0"] + 0.1 * X["test 1"]
    model, _ = fitted(FairRegressor(hidden_layer_sizes=()), X, y, group)
    assert np.flatnonzero(model.coefs_[0]).tolist() == [len(NOISE)]


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("extra", ["ward", "day"])
def test_categories_and_dates_that_are_noise_are_left_out_too(extra, seed):
    X, y, group = records(6000, seed)
    codes = np.random.default_rng(seed + 50).integers(30, size=6000)
    wards = np.where(group, np.char.add("ward ", codes.astype(str)), "none")
    X[extra] = wards if extra == "ward" else 738_000 + codes // 10
    model, _ = fitted(FairClassifier(hidden_layer_sizes=()), X, y > 1, group, budget=0.05)
    assert len(np.unique(model.decision_function(X))) == 3


@pytest.mark.filterwarnings("ignore:The budget of")  # the small group's
def test_a_small_group_does_not_keep_the_cure_from_the_large_ones():
    X, y, group = records(6000, 1)
    group[np.flatnonzero(X["grade"] == 0)[:40]] = 2
    model = FairRegressor(max_unfairness=0.06, **CARD)
    with pytest.warns(FairnessWarning, match="only the effects that clearly beat chance"):
        model.fit(X, y, sensitive_features=group)
    assert gap(model.predict(X), group) < 0.02


def test_the_warning_does_not_speak_for_a_model_that_is_the_offset():
    X, y, group = records(6000, 0)
    in_use = DecisionTreeRegressor(max_depth=1)
    _, message = fitted(FairRegressor(offset=in_use, **CARD), X, y, group)
    assert "Apart from its offset, it does not use" in message


def test_trees_that_draw_few_columns_keep_the_strong_one():
    X, y, group = records(6000, 0)
    model = FairBoostingRegressor(max_features=0.1, random_state=0, n_jobs=1)
    model, _ = fitted(model, X, y, group)
    np.testing.assert_allclose(model.predict(X), X["grade"], atol=0.1)


def test_a_constant_is_not_served_in_silence():
    X, y, group = records(6000, 0)
    model = FairBoostingRegressor(max_unfairness=0.06, n_jobs=1)
    with pytest.warns(FairnessWarning) as caught:
        model.fit(X, y - X["grade"], sensitive_features=group)
    assert np.ptp(model.predict(X)) == 0
    assert "gives every row the same score" in str(caught[0].message)


def test_a_sparse_table_gives_the_same_linear_model():
    X, y, group = records(6000, 0)
    model = FairRegressor(hidden_layer_sizes=())
    from_dense, _ = fitted(model, X.to_numpy(), y, group)
    from_sparse, _ = fitted(model, sparse.csr_matrix(X.to_numpy()), y, group)
    slope = np.polyfit(X["grade"], y, 1)[0]
    for each in from_dense, from_sparse:
        np.testing.assert_allclose(each.coefs_[0].ravel(), [0] * len(NOISE) + [slope], rtol=0.01)


def test_the_trees_report_only_what_is_served():
    X, y, group = records(6000, 0)
    model, _ = fitted(REGRESSORS[0], X, y, group)
    assert model.feature_importances_.tolist() == [0] * len(NOISE) + [1]
    assert model.n_iter_ == len(model.loss_curve_) >= model.booster_.num_trees()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@each_regressor
def test_a_weak_column_is_kept_where_the_rule_does_not_need_it_gone(model):
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=6000)
    X = rng.normal(size=(6000, 3)) + np.outer(group, [0.4, 0, 0])
    y = X @ [1, 1, 0.08] + rng.normal(size=6000)
    model = clone(model).set_params(max_unfairness=0.08)
    model.fit(X, y, sensitive_features=group)
    assert model.predict(X + np.array([0, 0, 1])).mean() > model.predict(X).mean() + 0.02
