"""An offset is added to the raw output of all four estimators, and a linear model converges."""

import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.stats import ks_2samp
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression, TweedieRegressor

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairRegressor,
    FairSearchCV,
    fairness_path,
)


def policies(n, seed):
    rng = np.random.default_rng(seed)
    young = rng.random(n) < 0.4
    X = pd.DataFrame({"power": rng.normal(size=n), "scale": 0.3 * rng.normal(size=n) + 0.4 * young})
    X["years"] = rng.normal(size=n) - 2 * young
    raw = 0.4 * X["power"] + X["scale"]
    targets = {
        "squared_error": 50 + raw + 0.3 * rng.normal(size=n),
        "poisson": rng.poisson(np.exp(raw)),
        "gamma": rng.gamma(3, np.exp(raw)),
        "tweedie": rng.poisson(np.exp(raw)) * rng.gamma(3, size=n),
        "label": 3 * raw + rng.logistic(size=n) > 0.5,
    }
    return X, targets, young


(X, TARGETS, YOUNG), (X_NEW, _, YOUNG_NEW) = policies(4000, 0), policies(20_000, 1)
FEATURES, WEIGHTS = X[["power", "years"]], np.random.default_rng(2).uniform(0.2, 1, 4000)
LINEAR = {"hidden_layer_sizes": (), "alpha": 0, "random_state": 0}
KINDS = [FairRegressor, FairBoostingRegressor, FairClassifier, FairBoostingClassifier]


def raw_output(model, rows):
    if hasattr(model, "decision_function"):
        return model.decision_function(rows)
    return model.predict(rows) if model.loss == "squared_error" else np.log(model.predict(rows))


def make(trees, loss, *args, **params):
    if loss == "label":
        return (FairBoostingClassifier if trees else FairClassifier)(
            *args, random_state=0, **params
        )
    kind = FairBoostingRegressor if trees else FairRegressor
    return kind(*args, loss=loss, random_state=0, **params)


@pytest.mark.slow
@pytest.mark.parametrize("loss", TARGETS)
@pytest.mark.parametrize("trees", [False, True], ids=["network", "trees"])
def test_the_final_prediction_is_fair_and_the_offset_has_a_coefficient_of_one(trees, loss):
    model = make(trees, loss, 30, offset="scale").fit(X, TARGETS[loss], sensitive_features=YOUNG)
    raw = raw_output(model, X_NEW)
    assert ks_2samp(X_NEW["scale"][YOUNG_NEW], X_NEW["scale"][~YOUNG_NEW]).statistic > 0.45
    assert ks_2samp(raw[YOUNG_NEW], raw[~YOUNG_NEW]).statistic < 0.07
    np.testing.assert_allclose(raw_output(model, X_NEW.assign(scale=X_NEW["scale"] + 1)), raw + 1)
    np.testing.assert_array_equal(raw_output(pickle.loads(pickle.dumps(model)), X_NEW), raw)
    if loss not in ("label", "squared_error"):
        assert model.predict(X).sum() == pytest.approx(TARGETS[loss].sum(), rel=1e-5)
    if trees:
        served = model.booster_.predict(model.booster_input(X_NEW), raw_score=True)
        np.testing.assert_allclose(served + X_NEW["scale"], raw, atol=1e-9)
        assert model.feature_importances_[1] == 0


def test_trees_agree_with_lightgbms_init_score():
    size = {"learning_rate": 0.1, "max_iter": 30, "max_leaf_nodes": 6, "l2_regularization": 1}
    model = FairBoostingClassifier(0, offset="scale", **size).fit(X, TARGETS["label"])
    constant = FairBoostingClassifier(0, offset="scale", learning_rate=1e-12, max_iter=1)
    start = constant.fit(X, TARGETS["label"]).decision_function(X)
    assert (1 / (1 + np.exp(-start))).mean() == pytest.approx(TARGETS["label"].mean())
    peer = lightgbm.LGBMClassifier(n_estimators=30, num_leaves=6, reg_lambda=1, verbose=-1)
    expected = start + peer.fit(FEATURES, TARGETS["label"], init_score=start).predict(
        FEATURES, raw_score=True
    )
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
def test_a_glm_with_an_offset(loss, power, container):
    # Under a log link, an offset is a change of the target and of the weights.
    y, factor = TARGETS[loss], np.exp(X["scale"])
    peer = TweedieRegressor(power=power, alpha=0, link="log", tol=1e-9)
    peer.fit(FEATURES, y / factor, sample_weight=WEIGHTS * factor ** (2 - power))
    model = FairRegressor(0, loss=loss, offset=1, **LINEAR)
    model.fit(container(X.to_numpy()), y, sample_weight=WEIGHTS)
    np.testing.assert_allclose(model.coef_, np.insert(peer.coef_, 1, 1), atol=1e-5)


@pytest.mark.slow
def test_least_squares_and_logistic_regression_converge():
    table = np.c_[FEATURES + np.array([1e7, 0]), YOUNG, ~YOUNG]  # far from 0, and collinear
    y = TARGETS["squared_error"]
    expected = LinearRegression().fit(table, y).predict(table)
    np.testing.assert_allclose(
        FairRegressor(0, **LINEAR).fit(table, y).predict(table), expected, atol=1e-5
    )
    for y in TARGETS["label"], np.minimum(TARGETS["poisson"], 2):
        peer = LogisticRegression(C=1e12, tol=1e-9).fit(X, y)
        model = FairClassifier(0, **LINEAR).fit(X, y)
        np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [{}, {"kernel": "gaussian"}, {"kernel": "linear"}, {"criterion": "equalized_odds"}],
    ids=str,
)
def test_two_seeds_give_one_fair_price(params):
    def prices(solver):
        model = FairRegressor(30, loss="tweedie", hidden_layer_sizes=(), solver=solver, **params)
        for seed in 0, 1:
            model.set_params(random_state=seed).fit(X, TARGETS["tweedie"], sensitive_features=YOUNG)
            yield np.log(model.predict(X_NEW))

    # Equalized odds has four times the comparisons, and a rougher objective.
    limit = 0.02 if "criterion" in params else 0.01
    assert np.ptp([*prices("auto")], axis=0).max() < limit < np.ptp([*prices("adam")], axis=0).max()


def test_a_model_that_cannot_converge_says_so():
    with pytest.warns(ConvergenceWarning, match="separated"):
        FairClassifier(0, **LINEAR).fit(X[:200], X["power"][:200] > 0)


def test_a_stream_keeps_the_offsets_of_its_waiting_rows():
    y = TARGETS["squared_error"] - 50
    options = {"offset": "scale", "standardize": False, "batch_size": 32, **LINEAR}
    whole = FairRegressor(**options).partial_fit(X, y, sensitive_features=YOUNG)
    cut = FairRegressor(**options)
    for rows in np.array_split(np.arange(4000), 37):
        cut.partial_fit(X.iloc[rows], y.iloc[rows], sensitive_features=YOUNG[rows])
    np.testing.assert_array_equal(cut.coef_, whole.coef_)
    assert whole.coef_[1] == 1


@pytest.mark.slow
def test_paths_and_certified_searches_carry_the_offset():
    model, y = (
        FairRegressor(loss="poisson", offset="scale", hidden_layer_sizes=(), random_state=0),
        TARGETS["poisson"],
    )
    (on_path,) = fairness_path(model, X, y, sensitive_features=YOUNG, fairness_weights=[10])
    search = FairSearchCV(
        model, max_unfairness=0.2, fairness_weights=[0, 10], confidence_level=0.9, cv=2
    )
    assert search.fit(X, y, sensitive_features=YOUNG).certified_
    np.testing.assert_allclose(search.best_estimator_.coef_, on_path.coef_, atol=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_offset_is_named(kind):
    model, y = kind(0, offset="scale", max_iter=2).fit(X, TARGETS["label"]), TARGETS["label"]
    for value in np.nan, -np.inf:
        bad = X.assign(scale=X["scale"].mask(X.index == 7, value))
        for method in model.predict, lambda rows: model.fit(rows, y):
            with pytest.raises(ValueError, match="offset, column 'scale' of X, .* position 7"):
                method(bad)
    with pytest.raises(ValueError, match="needs that column to predict"):
        model.predict(FEATURES)
    with pytest.raises(ValueError, match="offset holds 'scale', but X has the columns"):
        model.fit(FEATURES, y)
    with pytest.raises(ValueError, match="add them to X as a column"):
        kind(offset=X["scale"]).fit(X, y)


@pytest.mark.slow
@pytest.mark.parametrize("trees", [False, True], ids=["network", "trees"])
def test_an_offset_on_the_wrong_scale_is_refused(trees):
    with pytest.raises(ValueError, match="needs two classes"):
        make(trees, "label", 0, offset="scale").fit(X, np.arange(4000) % 3)
    factor = np.exp(X["scale"])
    for loss, values, looks in (
        ("label", factor / (1 + factor), "looks like a probability"),
        ("label", -X["scale"], r"runs against y, so negate it.*classes_\[1\]"),
        ("label", 600 + 40 * X["scale"], "must be the log-odds"),
        ("poisson", factor, "its logarithm fits y better"),
        ("label", np.exp(3 * X["scale"]), "its logarithm fits y better"),
        ("poisson", np.arange(4000) % 11, "An exposure is a sample_weight"),
        ("poisson", 2 + np.arange(4000) % 9, "An exposure is a sample_weight"),
        ("poisson", 100 * X["scale"], "must be the logarithm of a factor"),
    ):
        with pytest.raises(ValueError, match=f"'scale' runs from .*{looks}"):
            make(trees, loss, 0, offset="scale", max_iter=2).fit(
                X.assign(scale=values), TARGETS[loss]
            )
    premium = X.assign(scale=X["scale"] + np.log(300))  # positive, but a logarithm all the same
    make(trees, "gamma", 0, offset="scale", max_iter=2).fit(premium, 100 * TARGETS["gamma"])
