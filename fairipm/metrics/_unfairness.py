"""The five unfairness metrics. Each is the worst over pairs of groups, strata and classes."""

from collections.abc import Callable
from typing import Any

from fairipm.metrics._comparison import compare, unfairness
from fairipm.metrics._measures import make_measure


def kolmogorov_unfairness(
    y_true: Any,
    y_pred: Any,
    *,
    sensitive_features: Any,
    criterion: str = "statistical_parity",
    sample_weight: Any = None,
    pos_label: Any = None,
    labels: Any = None,
    target_type: str = "auto",
    n_strata: int = 4,
    loss: str = "auto",
) -> float:
    """Return the largest gap in selection rates over all thresholds, `max |F_a - F_b|`.

    It lies in [0, 1], and is 0 when the groups' distributions are equal. On hard labels it is the
    gap in selection rates. Like every metric here, it is the worst over pairs of groups, strata
    and classes, and a fair model's value on a finite sample is above 0: see `unfairness_report`.

    Parameters
    ----------
    y_true : array of shape (n_samples,) or None
        The true labels or targets. May be None for statistical parity.
    y_pred : array of shape (n_samples,) or (n_samples, n_classes)
        Scores, probabilities or predicted labels.
    sensitive_features : array or data frame of shape (n_samples,) or (n_samples, n_columns)
        Each row's group. Several columns mean their intersections.
    criterion : {"statistical_parity", "equal_opportunity", "equalized_odds", "risk_parity"}
        Compare the scores of all rows, of the positives, or within each class; or the losses.
    sample_weight : array of shape (n_samples,)
        A whole weight counts as that many copies of the row.
    pos_label : label
        The positive class; by default, the greater of two. One column of scores speaks for it.
    labels : list
        The classes, in the order of the columns of `y_pred`. By default, its column names
        if they are the classes, or else those seen, sorted.
    target_type : {"auto", "classification", "regression"}
        "auto" means classification if either argument holds text, `y_pred` has several columns,
        `y_true` holds two whole numbers, or both together hold at most 10.
    n_strata : int
        The number of quantile bins of a numeric `y_true`, for equalized odds.
    loss : {"auto", "squared_error", "absolute_error", "log_loss", "zero_one"}
        For risk parity. "auto" is the squared error for regression, the log loss for
        probabilities, and the 0/1 loss for labels.

    Returns
    -------
    unfairness : float

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(kolmogorov_unfairness(None, scores, sensitive_features=groups), 3)
    1.0
    """
    return _measure("kolmogorov", locals())


def wasserstein_unfairness(
    y_true: Any,
    y_pred: Any,
    *,
    sensitive_features: Any,
    criterion: str = "statistical_parity",
    sample_weight: Any = None,
    pos_label: Any = None,
    labels: Any = None,
    target_type: str = "auto",
    n_strata: int = 4,
    loss: str = "auto",
) -> float:
    """Return the area between the groups' CDFs, `∫ |F_a - F_b|`.

    It is in the units of the scores: the mean distance that one group's scores must move to match
    the other's. It is 0 when the distributions are equal. The arguments are those of
    `kolmogorov_unfairness`.

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(wasserstein_unfairness(None, scores, sensitive_features=groups), 3)
    0.5
    """
    return _measure("wasserstein", locals())


def lp_unfairness(
    y_true: Any,
    y_pred: Any,
    *,
    sensitive_features: Any,
    criterion: str = "statistical_parity",
    sample_weight: Any = None,
    pos_label: Any = None,
    labels: Any = None,
    target_type: str = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    p: float = 2,
) -> float:
    """Return the Lp distance between the groups' CDFs, `(∫ |F_a - F_b|^p)^(1/p)`.

    It is 0 when the distributions are equal. The other arguments are those of
    `kolmogorov_unfairness`.

    Parameters
    ----------
    p : float
        At least 1. `p=1` is Wasserstein and `p=inf` is Kolmogorov.

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(lp_unfairness(None, scores, sensitive_features=groups), 3)
    0.579
    """
    return _measure("lp", locals())


def kernel_unfairness(
    y_true: Any,
    y_pred: Any,
    *,
    sensitive_features: Any,
    criterion: str = "statistical_parity",
    sample_weight: Any = None,
    pos_label: Any = None,
    labels: Any = None,
    target_type: str = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    kernel: str = "energy",
    bandwidth: float | str = "scale",
) -> float:
    """Return the kernel distance D (not D²) between the groups, which is what training penalises.

    `D² = E K(a, a') + E K(b, b') - 2 E K(a, b)`, and is 0 when the distributions are equal.
    The other arguments are those of `kolmogorov_unfairness`.

    Parameters
    ----------
    kernel : {"energy", "gaussian", "laplacian"}
        "energy" gives `scipy.stats.energy_distance`. The Gaussian D² is approximated to within
        1e-12; the others are exact.
    bandwidth : float or "scale"
        "scale" is the standard deviation of all groups' scores in the stratum. The energy kernel
        ignores it.

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(kernel_unfairness(None, scores, sensitive_features=groups), 3)
    0.819
    """
    return _measure("kernel", locals())


def total_variation_unfairness(
    y_true: Any,
    y_pred: Any,
    *,
    sensitive_features: Any,
    criterion: str = "statistical_parity",
    sample_weight: Any = None,
    pos_label: Any = None,
    labels: Any = None,
    target_type: str = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    bins: Any = "auto",
) -> float:
    """Return the total variation between the groups' histograms, `Σ |p_a - p_b| / 2`.

    It lies in [0, 1], and is 0 when the histograms are equal. Without bins it would always be 1 on
    continuous scores. The other arguments are those of `kolmogorov_unfairness`.

    Parameters
    ----------
    bins : "auto", int or array
        "auto" gives each value a bin if there are at most 20, and otherwise cuts at the deciles
        of all groups' scores in the stratum. A count of equal-width bins, or their edges, work as
        in `numpy.histogram`, but scores beyond the edges get a bin on either side.

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(total_variation_unfairness(None, scores, sensitive_features=groups), 3)
    1.0
    """
    return _measure("total_variation", locals())


METRICS: dict[str, Callable[..., float]] = {
    "kolmogorov": kolmogorov_unfairness,
    "wasserstein": wasserstein_unfairness,
    "lp": lp_unfairness,
    "kernel": kernel_unfairness,
    "total_variation": total_variation_unfairness,
}


def _measure(metric: str, arguments: dict[str, Any]) -> float:
    measure, shared = make_measure(metric, arguments)
    return unfairness(compare(**shared), measure)
