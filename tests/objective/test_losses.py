"""The losses, and the networks under a log link."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.linear_model import GammaRegressor, PoissonRegressor, TweedieRegressor
from sklearn.metrics import d2_tweedie_score, log_loss, mean_tweedie_deviance

from fairipm import FairBoostingRegressor, FairRegressor, FairSearchCV, fairness_path
from fairipm._objective.kernels import KERNELS
from fairipm._objective.losses import REGRESSION_LOSSES, CrossEntropy
from fairipm._train.network.engine import _JAX
from fairipm.metrics import kolmogorov_scorer, make_fairness_scorer
from tests.helpers import toy

POWERS = {"poisson": 1, "tweedie": 1.5, "gamma": 2}
log_links = pytest.mark.parametrize("loss", POWERS)
regressors = pytest.mark.parametrize("kind", [FairRegressor, FairBoostingRegressor])
LOSSES = [*(make(1.3) for make in REGRESSION_LOSSES.values()), CrossEntropy(2), CrossEntropy(4)]


def claims(loss, n=4000, seed=0):
    """Return X, a rate or an amount in large units, the groups and an exposure."""
    X, _, _, group = toy(n, seed)
    rng = np.random.default_rng(seed + 9)
    mean, exposure = np.exp(0.4 * X[:, 0] + 0.3 * X[:, 1]), rng.uniform(0.2, 1, n)
    counts = rng.poisson(mean * exposure)
    y = {"poisson": counts / exposure, "tweedie": rng.gamma(3 * counts, 1 / 3) / exposure}
    return X, 300 * y.get(loss, rng.gamma(2, mean / 2)), group, exposure


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_values_and_derivatives(loss):
    rng = np.random.default_rng(0)
    raw, is_class = rng.normal(size=(loss.n_outputs, 12)), isinstance(loss, CrossEntropy)
    target = np.arange(12) % loss.n_classes if is_class else rng.exponential(size=12)
    scores, values = loss.evaluate(raw, target)
    predicted, power = loss.predict(raw), getattr(loss, "power", 0)
    oracle = (
        log_loss(target, predicted)
        if is_class
        else mean_tweedie_deviance(target, predicted, power=power)
    )
    assert values.mean() == pytest.approx(oracle)
    on_jax = loss.evaluate(jax.numpy.asarray(raw[None]), jax.numpy.asarray(target, "f"), _JAX)
    np.testing.assert_allclose(on_jax[1][0], values, atol=1e-5)

    def slopes(function):
        return optimize.approx_fprime(raw.ravel(), lambda r: function(r.reshape(raw.shape)), 1e-7)

    first, second = loss.derivatives(raw, target)
    expected = slopes(lambda r: loss.evaluate(r, target)[1].sum())
    np.testing.assert_allclose(first.ravel(), expected, atol=1e-4)
    expected = np.diag(slopes(lambda r: loss.derivatives(r, target)[0].ravel()))
    np.testing.assert_allclose(second.ravel(), expected, atol=1e-4)
    pull = rng.normal(size=raw.shape)
    expected = slopes(lambda r: (pull * loss.evaluate(r, target)[0]).sum())
    np.testing.assert_allclose(loss.pull_back(scores, pull).ravel(), expected, atol=1e-4)
    constant = np.tile(loss.best_constant(target, None)[:, None], 12)
    np.testing.assert_allclose(loss.derivatives(constant, target)[0].sum(axis=1), 0, atol=1e-9)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_a_kernels_slope_is_its_derivative(kernel):
    gaps = np.linspace(0.1, 3, 9)
    expected = (kernel.value(gaps + 1e-6, 0.7, np) - kernel.value(gaps - 1e-6, 0.7, np)) / 2e-6
    np.testing.assert_allclose(kernel.slope(gaps, 0.7, np), expected, atol=1e-7)


@pytest.mark.slow
@log_links
def test_the_linear_model_is_scikit_learns(loss):
    X, y, _, exposure = claims(loss)
    peers = {"poisson": PoissonRegressor, "gamma": GammaRegressor}
    peer = peers[loss](alpha=0) if loss in peers else TweedieRegressor(power=1.5, alpha=0)
    peer.set_params(tol=1e-8).fit(X, y, exposure)
    model = FairRegressor(0, loss=loss, hidden_layer_sizes=(), alpha=0, random_state=0)
    model.fit(X, y, sample_weight=exposure)
    np.testing.assert_allclose(model.coef_, peer.coef_, atol=0.008)
    assert model.intercept_ == pytest.approx(peer.intercept_, abs=0.01)


@pytest.mark.slow
@log_links
@regressors
def test_a_path_is_fair_positive_and_balanced(kind, loss):
    X, y, group, exposure = claims(loss)
    options = {"sensitive_features": group, "sample_weight": exposure, "fairness_weights": [0, 20]}
    free, fair = fairness_path(kind(loss=loss, random_state=0), X, y, **options)
    for model in free, fair:
        assert model.predict(X) @ exposure == pytest.approx(y @ exposure, rel=1e-4)
        assert model.predict(-30 * X).min() > 0
    X, y, group, exposure = claims(loss, 20_000, seed=1)
    assert -kolmogorov_scorer(fair, X, sensitive_features=group) < 0.1
    assert -kolmogorov_scorer(free, X, sensitive_features=group) > 0.3
    assert d2_tweedie_score(y, fair.predict(X), sample_weight=exposure, power=POWERS[loss]) > 0.03


@pytest.mark.slow
@log_links
def test_a_stream_learns_the_rate(loss):
    X, y, group, _ = claims(loss, 40_000)
    model = FairRegressor(0, loss=loss, random_state=0).partial_fit(X, y, sensitive_features=group)
    error = np.log(model.predict(X) / 300) - X[:, :2] @ [0.4, 0.3]
    assert np.abs(error).mean() < 0.12
    with pytest.raises(ValueError, match="loss is 'squared_error'"):
        model.set_params(loss="squared_error").partial_fit(X, y, sensitive_features=group)


@pytest.mark.slow
@regressors
def test_risk_parity_compares_deviances(kind):
    X, y, group, _ = claims("poisson")
    model = kind(loss="poisson", criterion="risk_parity", random_state=0)
    path = fairness_path(model, X, y, sensitive_features=group, fairness_weights=[0, 20])
    scorer, gaps = make_fairness_scorer("wasserstein", criterion="risk_parity"), []
    for fitted in path:
        mean = fitted.predict(X)
        deviance = 2 * (y * np.log(np.maximum(y, 1e-9) / mean) - y + mean)
        gaps.append(stats.wasserstein_distance(deviance[group == 0], deviance[group == 1]))
        assert -scorer(fitted, X, y, sensitive_features=group) == pytest.approx(gaps[-1])
    assert gaps[1] < gaps[0] / 2


@pytest.mark.slow
@regressors
def test_a_search_scores_the_deviance(kind):
    X, y, group, exposure = claims("tweedie", 1000)
    model = kind(loss="tweedie", power=1.2, random_state=0)
    search = FairSearchCV(
        model, max_unfairness=1, fairness_weights=[1], cv=[(np.arange(1000),) * 2]
    )
    search.fit(X, y, sensitive_features=group, sample_weight=exposure)
    expected = d2_tweedie_score(y, search.predict(X), sample_weight=exposure, power=1.2)
    assert search.best_score_ == search.score(X, y, exposure) == pytest.approx(expected)


@regressors
@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({"loss": "poisson"}, [1, -1], "y contains negative values"),
        ({"loss": "tweedie"}, [1, -1], "y contains negative values"),
        ({"loss": "gamma"}, [1, 0], "zero or negative.*tweedie"),
        ({"loss": "poisson"}, [0, 0], "0 in every row"),
        ({"loss": "tweedie", "power": 3}, [1, 2], "power"),
        ({"loss": "huber"}, [1, 2], "loss must be one of"),
    ],
)
def test_a_target_outside_the_range(kind, params, y, message):
    with pytest.raises(ValueError, match=message):
        kind(0, **params).fit(np.arange(20)[:, None], y * 10)


@pytest.mark.parametrize("name", REGRESSION_LOSSES)
def test_every_regression_loss_estimates_the_mean_and_has_no_scale(name):
    loss = REGRESSION_LOSSES[name](1.3)
    target = np.random.default_rng(0).lognormal(3, 1, 200)

    def of_constant(value):
        return loss.evaluate(np.full((1, 200), value), target)[1].mean()

    best = optimize.minimize_scalar(of_constant, bounds=(0, 100), method="bounded").x
    assert loss.predict(np.array([[best]])).item() == pytest.approx(target.mean(), rel=1e-4)

    center, scale = loss.units(target, None)
    raw = np.full((1, 200), best)
    rescaled = loss.evaluate((raw - center) / scale, loss.rescaled(target, center, scale))[1]
    ratios = rescaled / loss.evaluate(raw, target)[1]
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-6)
