"""Bands whose effects mean something: noise is flat, a step is sharp, and errors cover."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from fairipm import FairClassifier, FairnessWarning, FairRegressor
from fairipm.metrics import make_fairness_scorer

CARD = {"hidden_layer_sizes": (), "max_bins": 8, "max_iter": 5, "random_state": 0}


def population(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n_rows)
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n_rows),
            "income": rng.normal(size=n_rows) + 0.5 * group,
            "noise": rng.normal(size=n_rows),
            "shop": rng.choice([*"abcdefgh"], n_rows),
        }
    )
    logit = 1.0 * (X["age"] <= 24) - X["income"] - 1
    return X, rng.random(n_rows) < special.expit(logit), group


def lines(model, feature):
    effects = model.effects_
    return effects[(effects["feature"] == feature) & (effects["share"] > 0)]


@pytest.mark.parametrize(
    "params",
    [
        {"fairness_weight": 0},
        {"fairness_weight": 2},
        {"max_unfairness": 0.2, "metric": make_fairness_scorer("ratio", selection_rate=0.3)},
    ],
    ids=["ordinary", "λ", "a budget"],
)
@pytest.mark.filterwarnings("ignore:The rule costs")
def test_noise_is_flat_and_a_step_is_sharp(params):
    X, y, group = population(20_000)
    model = FairClassifier(**CARD, **params).fit(X, y, sensitive_features=group)
    for name in "noise", "shop":
        assert np.ptp(lines(model, name)["effect"]) < 0.15
    age = lines(model, "age")
    steps = -np.diff(age["effect"])
    assert age["high"].iloc[steps.argmax()] == 24
    assert steps.max() > 0.8 * np.abs(steps).sum()
    assert len(age) < 8


def test_a_proxy_that_predicts_nothing_keeps_the_bands_that_a_rule_needs():
    X, y, group = population(20_000)
    X["proxy"] = group + 0.5 * np.random.default_rng(1).normal(size=len(X))
    assert len(lines(FairClassifier(0, **CARD).fit(X, y), "proxy")) <= 2
    fair = FairClassifier(max_unfairness=0.05, **CARD).fit(X, y, sensitive_features=group)
    assert np.ptp(lines(fair, "proxy")["effect"]) > 0.3


def test_a_column_that_matters_only_beside_another_keeps_its_bands():
    first, second, noise = np.random.default_rng(0).normal(size=(3, 10_000))
    X = np.c_[second, first + second]
    model = FairRegressor(0, **CARD | {"max_bins": 32}).fit(X, first + 0.3 * noise)
    assert model.score(X, first) > 0.97


def test_edges_are_round_even_where_the_values_are_not():
    rng = np.random.default_rng(0)
    percent = rng.integers(9600, 9700, 20_000)
    ratio = np.where(rng.random(20_000) < 0.5, percent / 100 / 100, percent / 10_000)
    model = FairRegressor(0, **CARD | {"max_bins": 64}).fit(ratio[:, None], percent)
    edges = lines(model, 0)["high"].iloc[:-1]
    assert len(edges) > 30
    np.testing.assert_array_equal(edges, edges.round(5))


@pytest.mark.parametrize("max_bins", [4, 32])
@pytest.mark.parametrize("kind", ["a rare flag", "mostly missing"])
def test_rare_rows_keep_their_own_rate(kind, max_bins):
    rng = np.random.default_rng(0)
    is_rare = rng.random(20_000) < 0.012
    column = is_rare * 1.0
    if kind == "mostly missing":
        column[~is_rare & (rng.random(20_000) < 0.93)] = np.nan
    y = rng.random(20_000) < np.where(is_rare, 0.6, 0.09)
    model = FairClassifier(0, **CARD | {"max_bins": max_bins}).fit(column[:, None], y)
    assert model.predict_proba([[1.0]])[0, 1] == pytest.approx(y[is_rare].mean(), abs=0.02)


@pytest.mark.parametrize("column", [np.ones(500), np.arange(500.0) % 7])
def test_a_lone_column_that_says_nothing_gives_the_constant(column):
    y = np.arange(500) % 5 == 0
    model = FairClassifier(0, **CARD).fit(column[:, None], y)
    np.testing.assert_allclose(model.predict_proba(column[:, None])[:, 1], 0.2, atol=1e-3)
    assert lines(model, 0)["level"].tolist() == ["any value"]


def test_single_outliers_take_no_band():
    X, y, _ = population(15_000)
    X.loc[:2, "income"] = 1e6, 1e8, 1e10
    shares = lines(FairClassifier(0, **CARD | {"max_bins": 4}).fit(X, y), "income")["share"]
    assert len(shares) == 4
    assert shares.min() > 0.05


def test_a_value_that_was_never_missing_gets_the_average_effect():
    X, y, _ = population(5000)
    X["shop"] = np.where(X["income"] > 1, "a", X["shop"])
    model = FairClassifier(0, **CARD).fit(X, y)
    with pytest.warns(FairnessWarning, match="had none in fit"):
        parts = model.contributions(X[:1].assign(age=np.nan, income=np.nan, shop=None))
    np.testing.assert_allclose(parts[["age", "income", "shop"]], 0, atol=1e-9)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("max_bins", [None, 2])
def test_the_users_own_bands_are_kept_in_order_and_smoothed(as_text, max_bins):
    X, y, _ = population(20_000)
    edges = [17, 24, 40, 60, 100, 120]
    X = X.assign(age=pd.cut(X["age"] + 40 * (X["age"] > 70), edges), noise=pd.qcut(X["noise"], 20))
    X = X.astype({"age": str, "noise": str}) if as_text else X
    model = FairClassifier(0, **CARD | {"max_bins": max_bins}).fit(X, y)
    age = lines(model, "age")
    assert (age["low"].tolist(), age["high"].tolist()) == (edges[:-1], edges[1:])
    assert np.ptp(age["effect"][1:]) < 0.1
    assert len(lines(model, "noise")) == 20
    assert np.ptp(lines(model, "noise")["effect"]) < 0.1


def test_a_slopes_error_is_that_of_least_squares():
    X, _, _ = population(3000)
    X = X[["age", "income"]]
    y = 1000 * (X["income"] + np.random.default_rng(1).normal(size=3000))
    model = FairRegressor(0, hidden_layer_sizes=(), alpha=0, max_iter=2).fit(X, y)
    design = np.c_[X, np.ones(3000)]
    variances = np.linalg.lstsq(design, y)[1] / 2997 * np.linalg.inv(design.T @ design).diagonal()
    errors = model.effects_.query("level == '(slope)'")["std_error"]
    np.testing.assert_allclose(errors, np.sqrt(variances[:2]), rtol=0.01)


@pytest.mark.slow
def test_the_errors_of_bands_cover_their_true_effects():
    hits = []
    for seed in range(15):
        X, y, _ = population(4000, seed)
        income = lines(FairClassifier(0, **CARD).fit(X, y), "income")
        band = np.searchsorted(income["high"], X["income"])
        truth = X["income"].mean() - X["income"].groupby(band).mean().to_numpy()
        hits += list(np.abs(income["effect"] - truth) <= 1.96 * income["std_error"])
    assert 0.85 <= np.mean(hits) < 1
