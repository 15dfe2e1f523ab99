"""The metrics against SciPy, fairlearn and naive NumPy."""

import itertools
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from scipy import stats

from fairipm.metrics import (
    kernel_unfairness,
    kolmogorov_unfairness,
    lp_unfairness,
    total_variation_unfairness,
    wasserstein_unfairness,
)
from tests.helpers import METRICS, plug_in

RNG = np.random.default_rng(0)
N = 600
GROUP = RNG.choice(3, N, p=[0.5, 0.3, 0.2])
VALUE = RNG.normal(size=N) * (1 + GROUP) + GROUP
LABEL = (RNG.random(N) < 0.3 + 0.15 * GROUP).astype(int)
PROBA = 1 / (1 + np.exp(-VALUE / 2 - LABEL))
HARD = (PROBA > 0.7).astype(int)
WEIGHT = RNG.exponential(size=N)
every_metric = pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)


def worst(distance, values, weights):
    return max(
        distance(values[a == GROUP], values[b == GROUP], weights[a == GROUP], weights[b == GROUP])
        for a, b in itertools.combinations(range(3), 2)
    )


def naive_lp(p):
    def distance(a, b, wa, wb):
        grid = np.sort(np.concatenate([a, b]))
        gap = np.abs((a <= grid[:, None]) @ wa / wa.sum() - (b <= grid[:, None]) @ wb / wb.sum())
        return gap.max() if p == np.inf else (gap[:-1] ** p @ np.diff(grid)) ** (1 / p)

    return distance


def naive_kernel(kernel, bandwidth):
    return lambda a, b, wa, wb: np.sqrt(plug_in(a, b, kernel, bandwidth, wa, wb))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("values", [VALUE, VALUE.round()], ids=["continuous", "ties"])
@pytest.mark.parametrize(
    ("metric", "params", "oracle"),
    [
        (kolmogorov_unfairness, {}, naive_lp(np.inf)),
        (wasserstein_unfairness, {}, stats.wasserstein_distance),
        (kernel_unfairness, {}, stats.energy_distance),
        *((lp_unfairness, {"p": p}, naive_lp(p)) for p in (1, 2, 3.5, np.inf)),
        *(
            (kernel_unfairness, {"kernel": kernel, "bandwidth": width}, naive_kernel(kernel, width))
            for kernel in ("gaussian", "laplacian")
            for width in (1e-4, 0.3, 20)
        ),
    ],
)
def test_against_oracles(metric, params, oracle, values, weighted):
    weights = WEIGHT if weighted else None
    actual = metric(None, values, sensitive_features=GROUP, sample_weight=weights, **params)
    assert actual == pytest.approx(
        worst(oracle, values, WEIGHT if weighted else np.ones(N)), rel=1e-9
    )


def test_kolmogorov_is_scipys_statistic():
    expected = stats.ks_2samp(VALUE.round()[GROUP == 0], VALUE.round()[GROUP != 0]).statistic
    actual = kolmogorov_unfairness(None, VALUE.round(), sensitive_features=GROUP == 0)
    assert actual == pytest.approx(expected, abs=1e-15)


@pytest.mark.parametrize("kernel", ["gaussian", "laplacian"])
def test_bandwidth_is_the_pooled_deviation_and_outliers_cost_no_precision(kernel):
    actual = kernel_unfairness(None, VALUE, sensitive_features=GROUP, kernel=kernel)
    assert actual == pytest.approx(worst(naive_kernel(kernel, VALUE.std()), VALUE, np.ones(N)))
    wild = np.append(VALUE[:-2], [-1e15, 1e15])
    actual = kernel_unfairness(None, wild, sensitive_features=GROUP, kernel=kernel, bandwidth=0.5)
    assert actual**2 == pytest.approx(
        worst(naive_kernel(kernel, 0.5), wild, np.ones(N)) ** 2, abs=1e-12
    )


def test_a_large_p_approaches_kolmogorov():
    actual = lp_unfairness(None, VALUE, sensitive_features=GROUP, p=5000)
    assert actual == pytest.approx(worst(naive_lp(np.inf), VALUE, np.ones(N)), rel=0.01)


@pytest.mark.parametrize(
    ("values", "bins", "edges"),
    [
        (VALUE.round(), 6, np.histogram_bin_edges(VALUE.round(), 6)),
        (VALUE.round(), [-20, 0, 1, 20], [-20, 0, 1, 20]),
        (VALUE, [0, 1], [-99, 0, 1, 99]),
        (VALUE, "auto", np.quantile(VALUE, np.linspace(0, 1, 11))),
        (VALUE.round().clip(-3, 3), "auto", np.arange(-3.5, 4)),
    ],
)
def test_total_variation(values, bins, edges):
    def oracle(a, b, *_):
        return (
            np.abs(np.histogram(a, edges)[0] / len(a) - np.histogram(b, edges)[0] / len(b)).sum()
            / 2
        )

    actual = total_variation_unfairness(None, values, sensitive_features=GROUP, bins=bins)
    assert actual == pytest.approx(worst(oracle, values, WEIGHT))


@every_metric
def test_a_criterion_is_parity_on_its_rows_or_losses(metric):
    def parity(values, rows=slice(None)):
        return metric(None, values[rows], sensitive_features=GROUP[rows])

    def measured(y_true, y_pred, criterion, **params):
        value = metric(y_true, y_pred, sensitive_features=GROUP, criterion=criterion, **params)
        return pytest.approx(value)

    by_class = [parity(PROBA, label == LABEL) for label in (0, 1)]
    assert by_class[1] == measured(LABEL, PROBA, "equal_opportunity")
    assert by_class[0] == measured(LABEL, PROBA, "equal_opportunity", pos_label=0)
    assert max(by_class) == measured(LABEL, PROBA, "equalized_odds")
    log_loss = -np.log(np.where(LABEL, PROBA, 1 - PROBA))
    assert parity(log_loss) == measured(LABEL, PROBA, "risk_parity")
    assert parity(log_loss) == measured(
        LABEL, np.c_[PROBA, 1 - PROBA], "risk_parity", labels=[1, 0]
    )
    assert parity(1.0 * (HARD != LABEL)) == measured(LABEL, HARD, "risk_parity")
    assert parity((PROBA - LABEL) ** 2) == measured(
        LABEL, PROBA, "risk_parity", loss="squared_error"
    )
    assert parity((VALUE - WEIGHT) ** 2) == measured(WEIGHT, VALUE, "risk_parity")
    bins = pd.qcut(WEIGHT, 3, labels=False)
    by_bin = [parity(VALUE, bins == k) for k in range(3)]
    assert max(by_bin) == measured(WEIGHT, VALUE, "equalized_odds", n_strata=3)


@pytest.mark.parametrize(
    "metric", [kolmogorov_unfairness, wasserstein_unfairness, total_variation_unfairness]
)
@pytest.mark.parametrize("names", [[0, 1], [-1, 1], [0, 2], [False, True], ["no", "yes"]])
@pytest.mark.parametrize(
    ("criterion", "peer"),
    [
        ("statistical_parity", fairlearn.demographic_parity_difference),
        ("equal_opportunity", fairlearn.equal_opportunity_difference),
        ("equalized_odds", fairlearn.equalized_odds_difference),
    ],
)
def test_hard_labels_agree_with_fairlearn(metric, names, criterion, peer):
    shared = {"sensitive_features": GROUP, "sample_weight": WEIGHT}
    named = {"pos_label": 2} if names == [0, 2] else {}  # which is no usual pair
    y_true, y_pred = np.take(names, LABEL), np.take(names, HARD)
    actual = metric(y_true, y_pred, criterion=criterion, **named, **shared)
    assert actual == pytest.approx(peer(LABEL, HARD, **shared))


def test_multiclass_is_the_worst_class():
    proba = np.random.default_rng(1).dirichlet([1, 1, 1], N)
    proba[GROUP == 1, 1] *= 3
    proba /= proba.sum(axis=1, keepdims=True)
    y, hard = np.arange(N) % 3, proba.argmax(axis=1)
    by_class = [kolmogorov_unfairness(None, p, sensitive_features=GROUP) for p in proba.T]
    assert kolmogorov_unfairness(y, proba, sensitive_features=GROUP) == max(by_class)
    rates = pd.crosstab(GROUP, hard, normalize="index")
    gap = pytest.approx((rates.max() - rates.min()).max())
    for y_true, y_pred in (y, hard), (None, hard), (None, np.take([*"abc"], hard)):
        measure = partial(kolmogorov_unfairness, y_true, y_pred, sensitive_features=GROUP)
        assert measure(target_type="classification") == gap
        with pytest.raises(ValueError, match="target_type"):
            measure()
    risk = kolmogorov_unfairness(y, proba, sensitive_features=GROUP, criterion="risk_parity")
    assert risk == kolmogorov_unfairness(
        None, -np.log(proba[range(N), y]), sensitive_features=GROUP
    )


@pytest.mark.parametrize("y_true", [LABEL, np.take(["no", "yes"], LABEL)])
def test_risk_deciles_against_a_binary_truth_are_scores(y_true):
    deciles = (PROBA * 10).astype(int)
    actual = wasserstein_unfairness(y_true, deciles, sensitive_features=GROUP)
    assert actual == pytest.approx(worst(stats.wasserstein_distance, deciles, np.ones(N)))


@pytest.mark.parametrize(
    ("y_true", "y_pred", "params", "message"),
    [
        (None, PROBA, {"criterion": "equalized_odds"}, "needs y_true"),
        (VALUE, PROBA, {"criterion": "equal_opportunity"}, "positive class"),
        (GROUP, GROUP, {"criterion": "equal_opportunity"}, "pos_label"),
        (LABEL, PROBA, {"criterion": "equal_opportunity", "pos_label": "yes"}, "pos_label"),
        (LABEL, VALUE, {"criterion": "risk_parity"}, r"outside \[0, 1\]"),
        (VALUE, VALUE, {"criterion": "risk_parity", "loss": "log_loss"}, "needs class labels"),
        (LABEL, PROBA, {"criterion": "parity"}, "criterion must be one of"),
        (LABEL, np.take(["no", "yes"], HARD), {}, "same way"),
        (LABEL, PROBA.round(1).astype(str), {}, "astype"),
        (LABEL, np.c_[PROBA, VALUE], {}, "do not sum to 1"),
        (GROUP, np.c_[PROBA, 1 - PROBA], {}, "3 classes"),
        (LABEL, PROBA, {"labels": [1, 2]}, "not among labels"),
        (LABEL[:-1], PROBA, {}, "y_true has 599 rows"),
    ],
)
def test_what_cannot_be_measured_is_refused(y_true, y_pred, params, message):
    with pytest.raises(ValueError, match=message):
        kolmogorov_unfairness(y_true, y_pred, sensitive_features=GROUP, **params)


@pytest.mark.parametrize("kernel", ["energy", "gaussian", "laplacian"])
def test_memory_is_linear(kernel):
    values = np.random.default_rng(0).normal(size=50_000)
    tracemalloc.start()
    kernel_unfairness(None, values, sensitive_features=np.arange(50_000) % 2, kernel=kernel)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * values.nbytes


def test_inside_fairlearns_metric_frame():
    """A MetricFrame splits by its own groups, so ours go in as a sample parameter."""
    frame = fairlearn.MetricFrame(
        metrics=kolmogorov_unfairness,
        y_true=LABEL,
        y_pred=PROBA,
        sensitive_features=LABEL,
        sample_params={"sensitive_features": GROUP},
    )
    odds = kolmogorov_unfairness(LABEL, PROBA, sensitive_features=GROUP, criterion="equalized_odds")
    assert frame.group_max() == odds


@pytest.mark.parametrize("y_true", [None, LABEL])
def test_ordered_bands_keep_their_order(y_true):
    bands = pd.qcut(VALUE, 5, labels=["low", "fair", "good", "high", "best"])
    actual = kolmogorov_unfairness(y_true, bands, sensitive_features=GROUP)
    assert actual == pytest.approx(worst(naive_lp(np.inf), bands.codes, np.ones(N)))


@pytest.mark.parametrize("criterion", ["equal_opportunity", "risk_parity"])
def test_the_order_of_named_columns_does_not_matter(criterion):
    shared = {"sensitive_features": GROUP, "criterion": criterion}
    expected = pytest.approx(kolmogorov_unfairness(LABEL, PROBA, **shared))
    y, frame = np.take(["no", "yes"], LABEL), pd.DataFrame({"yes": PROBA, "no": 1 - PROBA})
    assert kolmogorov_unfairness(y, frame, **shared) == expected
    assert kolmogorov_unfairness(y, frame.to_numpy(), labels=["yes", "no"], **shared) == expected
