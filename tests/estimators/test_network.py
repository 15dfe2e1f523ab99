"""What `fit` learns."""

import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, Ridge

from fairipm import FairClassifier, FairnessWarning, FairRegressor, fairness_path
from fairipm.datasets import make_biased_labels, make_hiring
from fairipm.metrics import kernel_unfairness, kolmogorov_unfairness
from tests.helpers import ESTIMATORS, plug_in, scores, toy, toy_for

both = pytest.mark.parametrize("kind", ESTIMATORS)
LINEAR = {"hidden_layer_sizes": (), "standardize": False, "batch_size": 512, "random_state": 0}


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_linear_regressor_is_ridge(solver):
    X, y, _, group = toy(shares=(0.9, 0.1))
    weights = np.random.default_rng(0).exponential(size=len(y))
    model = FairRegressor(0, alpha=0.2, solver=solver, **LINEAR)
    model.fit(X, y, sensitive_features=group, sample_weight=weights)
    ridge = Ridge(alpha=0.2 / 2 * weights.sum()).fit(X, y, weights)
    np.testing.assert_allclose(model.coef_, ridge.coef_, atol=0.01)
    assert model.intercept_ == pytest.approx(ridge.intercept_, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3])
def test_linear_classifier_is_logistic_regression(n_classes):
    X, value, _, group = toy(shares=(0.9, 0.1))
    y = np.digitize(value, [0, 1][: n_classes - 1])
    model = FairClassifier(0, alpha=0.02, **LINEAR).fit(X, y, sensitive_features=group)
    # Its default L2 weight is one over the total sample weight.
    logistic = LogisticRegression(tol=1e-8).fit(X, y, np.full(len(y), 1 / (0.02 * len(y))))
    np.testing.assert_allclose(model.coef_, logistic.coef_, atol=0.02)
    np.testing.assert_allclose(model.predict_proba(X), logistic.predict_proba(X), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["energy", "gaussian", "laplacian"])
def test_fit_reaches_the_minimum_of_the_stated_objective(kernel):
    X, y, _, group = toy(120)

    def penalty(w):
        return plug_in((X @ w)[group == 0], (X @ w)[group == 1], kernel, 0.5)

    best = optimize.minimize(lambda w: np.var(X @ w - y) + 3 * penalty(w), np.ones(4) / 2)
    model = FairRegressor(3, kernel=kernel, alpha=0, **LINEAR).fit(X, y, sensitive_features=group)
    np.testing.assert_allclose(model.coef_, best.x, atol=0.02)
    assert np.mean(model.penalty_curve_[-200:]) == pytest.approx(penalty(model.coef_), abs=0.01)
    assert np.mean(model.loss_curve_[-200:]) == pytest.approx(
        np.mean((model.predict(X) - y) ** 2), rel=0.03
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "criterion"),
    [
        *((kind, c) for kind in ESTIMATORS for c in ("statistical_parity", "equalized_odds")),
        (FairClassifier, "equal_opportunity"),
    ],
)
def test_the_penalty_halves_its_own_criterion(kind, criterion):
    X, y, group = toy_for(kind, n=3000)
    path = fairness_path(
        kind(criterion=criterion, random_state=0),
        X,
        y,
        sensitive_features=group,
        fairness_weights=[0, 20],
    )
    before, after = (
        kernel_unfairness(y, scores(m, X), sensitive_features=group, criterion=criterion)
        for m in path
    )
    assert after < before / 2


def test_risk_parity_evens_out_the_errors():
    X, y, group = make_hiring(2000, random_state=0)
    model = FairRegressor(criterion="risk_parity", random_state=0)
    before, after = (
        kolmogorov_unfairness(y, m.predict(X), sensitive_features=group, criterion="risk_parity")
        for m in fairness_path(model, X, y, sensitive_features=group, fairness_weights=[0, 10])
    )
    assert after < before / 2


def test_multiclass_with_intersections_and_two_hidden_layers():
    X, value, _, group = toy(3000, shares=(0.3, 0.3, 0.4))
    y, groups = np.digitize(value, [-1, 1]), np.c_[group, X[:, 3] > 0]
    model = FairClassifier(hidden_layer_sizes=(8, 8), random_state=0)
    path = fairness_path(model, X, y, sensitive_features=groups, fairness_weights=[0, 20])
    before, after = (
        kolmogorov_unfairness(y, m.predict_proba(X), sensitive_features=groups) for m in path
    )
    assert after < before / 3
    assert path[1].group_labels_.tolist() == [(g, k) for g in range(3) for k in range(2)]


def test_hiring_reaches_the_known_fair_predictor():
    X, y, group = make_hiring(20_000, random_state=0)
    model = FairRegressor(random_state=0)
    free, fair = fairness_path(model, X, y, sensitive_features=group, fairness_weights=[0, 100])
    X, y, _ = make_hiring(100_000, random_state=1)
    assert np.mean((free.predict(X) - y) ** 2) == pytest.approx(1 / 24, abs=0.001)
    assert np.mean((fair.predict(X) - y) ** 2) == pytest.approx(1 / 16, abs=0.002)
    assert np.abs(fair.predict(X) - (0.25 + X[:, 0] / 2)).mean() < 0.02


def test_parity_removes_a_label_bias():
    X, y, group = make_biased_labels(4000, random_state=0)
    model = FairRegressor(random_state=0)
    path = fairness_path(model, X, y, sensitive_features=group, fairness_weights=[0, 10])
    X, truth, _ = make_biased_labels(4000, bias=0, random_state=1)
    before, after = (np.mean((m.predict(X) - truth) ** 2) for m in path)
    assert before > 0.24
    assert after < 0.11


@both
def test_the_seed_fixes_the_model(kind):
    X, y, group = toy_for(kind)
    a, b, c = (kind(random_state=s).fit(X, y, sensitive_features=group) for s in (0, 0, 1))
    np.testing.assert_array_equal(scores(a, X), scores(b, X))
    assert (scores(a, X) != scores(c, X)).any()


def test_units_do_not_matter():
    X, y, _, group = toy()
    model = FairRegressor(random_state=0)
    expected = model.fit(X, y, sensitive_features=group).predict(X)
    moved = X * [1e-8, 1, 1e8, 1] + [0, 1e9, 0, 0]
    actual = model.fit(moved, y + 1e9, sensitive_features=group).predict(moved) - 1e9
    np.testing.assert_allclose(actual, expected, atol=0.02)


@both
def test_a_constant_column_has_no_effect(kind):
    X, y, group = toy_for(kind)
    model = kind(random_state=0).fit(np.c_[X, np.full(len(y), 0.1)], y, sensitive_features=group)
    assert not model.coefs_[0][-1].any()


def test_rare_columns_are_not_blown_up():
    X, y, _, _ = toy(2000)
    rare = np.zeros((2000, 2))
    rare[0, 0], rare[:2, 1] = 1, [1, 2]
    scale = FairRegressor(0, max_iter=1).fit(np.c_[X, rare], y)._scaling["scale"]
    assert scale[-2] == 1
    assert 2 / scale[-1] < 6


@both
def test_rows_of_zero_weight_count_nowhere(kind):
    X, y, group = toy_for(kind)
    kept = np.arange(len(y)) % 4 > 0
    model = kind(random_state=0, criterion="equalized_odds")
    expected = scores(clone(model).fit(X[kept], y[kept], sensitive_features=group[kept]), X)
    junk = np.where(kept[:, None], X, 1e6), np.where(kept, y, 7)
    model.fit(*junk, sensitive_features=group, sample_weight=3 * kept)
    np.testing.assert_array_equal(scores(model, X), expected)


@pytest.mark.slow
def test_wide_sparse_rows_give_the_dense_model(monkeypatch):
    X, y, _, group = toy(300)
    noise = sparse.csr_array(np.random.default_rng(0).random((300, 1100)) < 0.01)
    X = sparse.hstack([X + np.array([0, 1e7, 0, 0]), noise], format="csr")
    model = FairRegressor(max_iter=20, solver="sgd", learning_rate=0.05, random_state=0)
    expected = model.fit(X.toarray(), y, sensitive_features=group).predict(X.toarray())
    toarray = type(X).toarray
    monkeypatch.setattr(type(X), "toarray", lambda k: toarray(k) if k.shape[1] < 1100 else 1 / 0)
    np.testing.assert_allclose(
        model.fit(X, y, sensitive_features=group).predict(X), expected, atol=1e-3
    )


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_rows_gathered_on_the_host_give_the_same_model(form, monkeypatch):
    X, y, _, group = toy()
    model = FairRegressor(max_iter=20, random_state=0)
    expected = model.fit(X, y, sensitive_features=group).predict(X)
    monkeypatch.setattr("fairipm._train.network.rows._RESIDENT_SIZE", 0)
    actual = model.fit(form(X), y, sensitive_features=group).predict(X)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_defaults_work_on_small_unscaled_data():
    X, y = load_iris(return_X_y=True)
    X = X * [1e4, 1, 1e-3, 1]
    assert FairClassifier(0, random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.92


@both
def test_fitted_attributes(kind):
    X, y, group = toy_for(kind)
    model = kind(max_iter=7, hidden_layer_sizes=(5, 3)).fit(X, y, sensitive_features=group)
    assert [c.shape for c in model.coefs_] == [(4, 5), (5, 3), (3, 1)]
    assert model.n_iter_ == len(model.loss_curve_) == len(model.penalty_curve_) == 7
    assert not hasattr(model, "coef_")


@both
@pytest.mark.parametrize(
    "bad",
    [
        {"fairness_weight": -1},
        {"fairness_weight": np.nan},
        {"criterion": "demographic_parity"},
        {"kernel": "rbf"},
        {"bandwidth": 0},
        {"hidden_layer_sizes": (0,)},
        {"alpha": "big"},
        {"solver": "lbfgs"},
        {"learning_rate": 0},
        {"batch_size": 0.5},
        {"max_iter": 0},
        {"random_state": "seed"},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(kind, bad):
    X, y, group = toy_for(kind)
    with pytest.raises(ValueError, match=next(iter(bad))):
        kind(**bad).fit(X, y, sensitive_features=group)


@pytest.mark.slow
@both
@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_divergence_names_the_learning_rate(kind, solver, method):
    X, y, group = toy_for(kind)
    model = kind(solver=solver, learning_rate=1e6, max_iter=5, random_state=0)
    with pytest.raises(ValueError, match="learning_rate"):
        getattr(model, method)(X, y, sensitive_features=group)
    assert not hasattr(model, "coefs_")


@pytest.mark.slow
@both
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_collapse_is_reported(kind, method):
    _, y, group = toy_for(kind, n=10_000)
    with pytest.warns(FairnessWarning, match="useless"):
        getattr(kind(100, random_state=0), method)(group[:, None], y, sensitive_features=group)


@both
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_missing_groups_warning_fits_the_routing_mode(kind, method, either_routing):
    X, y, _ = toy_for(kind)
    with pytest.warns(FairnessWarning, match="no fairness penalty") as caught:
        model = getattr(kind(max_iter=2, random_state=0), method)(X, y)
    assert ("__sensitive_features" in str(caught[0].message)) != either_routing
    plain = getattr(kind(0, max_iter=2, random_state=0), method)(X, y)
    np.testing.assert_array_equal(scores(model, X), scores(plain, X))
