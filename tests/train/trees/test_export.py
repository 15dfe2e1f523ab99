"""The booster that is served agrees with the fitted model, on tables as users bring them."""

import decimal
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.stats import ks_2samp
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score

from fairipm import FairBoostingClassifier, FairBoostingRegressor, FairnessWarning, FairSearchCV
from fairipm._train.trees import backend

RNG = np.random.default_rng(0)
AGE, DEBT = RNG.uniform(18, 80, 1000), RNG.uniform(0, 1, 1000)
Y = (AGE < 30) + 3.0 * (DEBT > 0.2)


@pytest.mark.parametrize(
    "band",
    [
        pd.cut(AGE, [17, 30, 45, 80]),
        pd.Series(list(zip(AGE < 30, AGE < 45, strict=True))),
        pd.Series(np.where(AGE < 30, b"young", b"old"), dtype=object),
        pd.Categorical([decimal.Decimal(int(age < 30)) for age in AGE]),
    ],
    ids=["intervals", "tuples", "bytes", "decimals"],
)
def test_labels_that_the_booster_cannot_store(band):
    X = pd.DataFrame({"band": band, "debt": DEBT})
    with pytest.warns(FairnessWarning, match="column 'band'.*booster_input"):
        model = FairBoostingClassifier(0, max_iter=20).fit(X, Y > 3)
    served = lightgbm.Booster(model_str=model.booster_.model_to_string())
    np.testing.assert_allclose(served.predict(model.booster_input(X)), model.predict_proba(X)[:, 1])
    explainer = pytest.importorskip("shap").TreeExplainer(model.booster_)
    assert explainer.model.tree_output == "log_odds"
    parts = explainer(model.booster_input(X))
    np.testing.assert_allclose(parts.base_values + parts.values.sum(1), model.decision_function(X))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_new_gap_goes_to_the_larger_child_as_in_scikit_learn(sign):
    job = pd.Categorical(np.where(AGE < 30, "a", "b") if sign > 0 else np.where(AGE < 30, "b", "a"))
    X, y = pd.DataFrame({"debt": sign * DEBT, "job": job}), sign * Y
    model, peer = FairBoostingRegressor(0).fit(X, y), HistGradientBoostingRegressor().fit(X, y)
    for name in X:
        new = X.assign(**{name: X[name].mask(np.ones(1000, bool))})
        with pytest.warns(FairnessWarning, match=f"column '{name}' of X has a missing value"):
            predicted = model.predict(new)
        # The libraries bin differently, so the few rows beside a step may fall either way.
        assert np.mean(np.abs(predicted - peer.predict(new)) < 0.05) > 0.98
        np.testing.assert_allclose(model.booster_.predict(new), predicted)


def test_an_unseen_level_of_a_ranked_column_is_not_the_first():
    grade = pd.Categorical(np.where(DEBT < 0.2, "low", "top"), ["low", "top"], ordered=True)
    model = FairBoostingRegressor(0, monotonic_cst=[1]).fit(pd.DataFrame({"grade": grade}), DEBT)
    with pytest.warns(FairnessWarning, match="'grade' of X has a missing value or a new level"):
        low, top, new = model.predict(pd.DataFrame({"grade": ["low", "top", "new"]}))
    assert low < top == new


def test_a_model_of_format_2_warns_of_a_new_gap_and_reads_it_as_zero():
    file = Path(__file__).parents[2] / "saved_models/format_2/certified.pickle"
    model = pickle.loads(file.read_bytes())
    with pytest.warns(FairnessWarning, match="has learned nothing about such rows"):
        assert model.predict([[np.nan, 1, 1]]) == model.predict([[0, 1, 1]])


@pytest.mark.parametrize("container", [pa.table, pa.record_batch, pl.DataFrame, pd.DataFrame])
def test_every_container_keeps_its_column_names(container):
    columns = {"age": AGE, "debt": DEBT, "job": np.where(AGE < 40, "a", "b").tolist()}
    model = FairBoostingRegressor(0, max_iter=5).fit(container(columns), Y)
    expected = FairBoostingRegressor(0, max_iter=5).fit(pd.DataFrame(columns), Y)
    np.testing.assert_array_equal(
        model.predict(container(columns)), expected.predict(pd.DataFrame(columns))
    )
    with pytest.raises(ValueError, match="same order"):
        model.predict(container({name: columns[name] for name in ("debt", "age", "job")}))


@pytest.mark.parametrize("container", [pa.table, pl.DataFrame])
def test_a_search_survives_a_column_that_is_empty_in_one_fold(container):
    X = container({"debt": DEBT, "note": ["late", *[None] * 999]})
    search = FairSearchCV(FairBoostingRegressor(max_iter=5), max_unfairness=1, fairness_weights=[0])
    assert search.fit(X, Y, sensitive_features=AGE < 50).best_score_ > 0.2


def test_monotonic_cst_as_a_series_goes_by_name():
    X, signs = pd.DataFrame({"age": AGE, "debt": DEBT}), pd.Series({"debt": -1, "age": 0})
    first, second = (
        FairBoostingRegressor(0, max_iter=5, monotonic_cst=each).fit(X, Y)
        for each in (signs, [0, -1])
    )
    np.testing.assert_array_equal(first.predict(X), second.predict(X))


def test_a_few_rows_of_four_categories():
    X, y = pd.DataFrame({"kind": np.take(list("abcd"), np.arange(190) % 4)}), np.arange(190) % 4
    assert FairBoostingRegressor(0).fit(X, y).score(X, y) > 0.99


def test_one_huge_claim_does_not_hold_back_the_other_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 3))
    y = np.append(1e5, rng.gamma(4, np.exp(0.5 * X[1:, 0]) / 4))
    with pytest.warns(FairnessWarning, match="One row, with y = 1e.05, holds 9.% of the total"):
        logs = np.log(FairBoostingRegressor(0, loss="gamma").fit(X, y).predict(X))
    errors = logs - 0.5 * X[:, 0]
    assert np.median(np.abs(errors - np.median(errors))) < 0.1


@pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")
def test_many_groups_in_many_levels_take_little_memory():
    rng = np.random.default_rng(0)
    X, groups, levels = (
        rng.normal(size=(30_000, 3)),
        *rng.integers([[200], [3000]], size=(2, 30_000)),
    )
    tracemalloc.start()
    FairBoostingRegressor(max_iter=2).fit(
        X, X[:, 0], sensitive_features=groups, control_features=levels
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6


FORK = """
import ctypes, multiprocessing, numpy as np
{early}
# Start OpenMP's threads, as another library would.
nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
ctypes.CDLL("libgomp.so.1").GOMP_parallel(nothing, None, 2, 0)
def fit():
    from fairipm import FairBoostingRegressor
    X = np.random.default_rng(0).normal(size=(20_000, 5))
    FairBoostingRegressor(0, max_iter=3, n_jobs=2).fit(X, X[:, 0])
child = multiprocessing.get_context("fork").Process(target=fit, daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and libgomp")
@pytest.mark.parametrize("early", ["import fairipm", ""])
def test_a_fork_of_a_parent_that_used_openmp_without_lightgbm(early):
    subprocess.run([sys.executable, "-c", FORK.format(early=early)], check=True)


def postcodes(n_levels, skew, *sizes):
    """Yield samples in which the postcode predicts both the group and the outcome."""
    rng = np.random.default_rng(0)
    share = rng.beta(0.7, 0.7, n_levels)
    effect, chance = (
        0.3 * rng.normal(size=n_levels) + 1.2 * share,
        np.arange(1.0, n_levels + 1) ** -skew,
    )
    for n in sizes:
        code = rng.choice(n_levels, n, p=chance / chance.sum())
        group, x = rng.random(n) < share[code], rng.normal(size=n)
        X = pd.DataFrame({"x": x, "postcode": pd.Series(code).map("p{}".format)})
        yield X, 0.9 * x + effect[code] + 0.5 * group + rng.logistic(size=n) > 0.9, group


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, 0.05], ids=["λ", "a budget"])
@pytest.mark.parametrize(("n_levels", "skew"), [(600, 0), (600, 1), (3000, 0)])
# Among 3,000 postcodes the copies differ so much that the fit doubts a budget which it keeps.
@pytest.mark.filterwarnings("ignore:.*may not hold on new rows")
def test_a_postcode_is_no_worse_than_dropping_it(n_levels, skew, budget):
    (X, y, group), (X_new, y_new, group_new) = postcodes(n_levels, skew, 8000, 40_000)
    model = FairBoostingClassifier(max_unfairness=budget, n_jobs=1, random_state=0)
    if budget is None:
        model = FairSearchCV(model, max_unfairness=0.05, margin=0, scoring="roc_auc", cv=3)
    scores = model.fit(X, y, sensitive_features=group).predict_proba(X_new)[:, 1]
    without = FairBoostingClassifier(0).fit(X[["x"]], y).predict_proba(X_new[["x"]])[:, 1]
    assert roc_auc_score(y_new, scores) > roc_auc_score(y_new, without) - 0.002
    assert ks_2samp(scores[group_new], scores[~group_new]).statistic < 0.065


def test_a_postcodes_trees_are_plain_and_keep_their_constraints():
    ((X, y, group),) = postcodes(200, 0, 4000)
    X = X.assign(z=X["x"] ** 2)
    model = FairBoostingRegressor(
        3,
        loss="poisson",
        monotonic_cst={"x": 1},
        interaction_cst=[["postcode", "z"]],
        random_state=0,
    )
    predicted = model.fit(X, y, sensitive_features=group).predict(X)
    assert predicted.sum() == pytest.approx(y.sum())
    booster, table = (
        lightgbm.Booster(model_str=model.booster_.model_to_string()),
        X.astype({"postcode": "category"}),
    )
    np.testing.assert_allclose(booster.predict(table), predicted)
    parts = pytest.importorskip("shap").TreeExplainer(model.booster_)(table)
    np.testing.assert_allclose(parts.base_values + parts.values.sum(1), np.log(predicted))
    assert model.feature_importances_[1] > 0
    change = np.log(model.predict(X.assign(x=1.0)) / model.predict(X.assign(x=0.0)))
    assert np.ptp(change) < 1e-9 < change[0]
    codes = [*X["postcode"].unique(), "new"]
    effects = model.predict(pd.DataFrame({"x": 0.0, "postcode": codes, "z": 1.0}))
    assert np.quantile(effects, 0.2) < effects[-1] < np.quantile(effects, 0.8)


def test_a_nan_that_lightgbms_sample_of_rows_misses_is_not_read_as_zero(monkeypatch):
    monkeypatch.setitem(backend._ALWAYS, "bin_construct_sample_cnt", 200)
    x = np.random.default_rng(0).uniform(0, 10, (20_000, 1))
    y = x[:, 0] > 1
    x[12_345] = np.nan
    model = FairBoostingClassifier(0, max_iter=20).fit(x, y)
    assert model.predict([[np.nan], [0.0], [5.0]]).tolist() == [True, False, True]
