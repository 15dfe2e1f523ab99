"""The metrics. Each is the worst over attributes, pairs of groups, strata and classes."""

from __future__ import annotations

from typing import Any, Literal

from numpy.typing import ArrayLike

from fairipm._core import Auto, Columns
from fairipm._core.docs import takes
from fairipm._measure.comparison import compare
from fairipm._measure.rule import OF_DECISION, SHARED, Rule
from fairipm._measure.statistics import unfairness
from fairipm.metrics._resampling import ROW_KEYWORDS, sorted_keywords

_metric = takes(ROW_KEYWORDS, (Rule, SHARED), like=compare)
_metric_of_rates = takes(ROW_KEYWORDS, (Rule, SHARED + OF_DECISION), like=compare)


def _worst(metric: str, y_true: Any, y_pred: Any, sensitive_features: Any, **params: Any) -> float:
    """Return the named metric's value for the attribute that it finds the most unfair."""
    metadata, _, settings = sorted_keywords(sensitive_features, params)
    comparison = compare(y_true, y_pred, metadata, Rule.of_metric(metric, **settings))
    return float(unfairness(comparison).max())


@_metric_of_rates
def kolmogorov_unfairness(
    y_true: ArrayLike | None, y_pred: ArrayLike, *, sensitive_features: Columns, **params: Any
) -> float:
    """Return the largest gap in selection rates over all thresholds, `max |F_a - F_b|`.

    It lies in [0, 1], and is 0 when the groups' distributions are equal. On hard labels it is the
    gap in selection rates. Like every metric here, it is the worst over pairs of groups, strata
    and classes, and a fair model's value on a finite sample is above 0: see `unfairness_report`.

    With `threshold` or `selection_rate` it is the gap at those cut-offs alone. They are placed
    among all rows, so under equal opportunity it is the gap in sensitivity at the share selected.

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(kolmogorov_unfairness(None, scores, sensitive_features=groups), 3)
    1.0
    """
    return _worst("kolmogorov", y_true, y_pred, sensitive_features, **params)


@_metric
def wasserstein_unfairness(
    y_true: ArrayLike | None, y_pred: ArrayLike, *, sensitive_features: Columns, **params: Any
) -> float:
    """Return the area between the groups' CDFs, `∫ |F_a - F_b|`.

    It is in the units of the scores: the mean distance that one group's scores must move to match
    the other's. It is 0 when the distributions are equal.

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(wasserstein_unfairness(None, scores, sensitive_features=groups), 3)
    0.5
    """
    return _worst("wasserstein", y_true, y_pred, sensitive_features, **params)


@_metric
def lp_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    p: float = 2,
    **params: Any,
) -> float:
    """Return the Lp distance between the groups' CDFs, `(∫ |F_a - F_b|^p)^(1/p)`.

    It is 0 when the distributions are equal.

    Parameters
    ----------
    p : float, default=2
        At least 1. `p=1` is Wasserstein and `p=inf` is Kolmogorov.

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(lp_unfairness(None, scores, sensitive_features=groups), 3)
    0.579
    """
    return _worst("lp", y_true, y_pred, sensitive_features, p=p, **params)


@_metric
def kernel_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    kernel: str = "energy",
    bandwidth: float | Literal["scale"] = "scale",
    **params: Any,
) -> float:
    """Return the kernel distance D (not D²) between the groups, which is what training penalises.

    `D² = E K(a, a') + E K(b, b') - 2 E K(a, b)`, and is 0 when the distributions are equal.

    Parameters
    ----------
    kernel : {"energy", "gaussian", "laplacian", "linear"}, default="energy"
        "energy" gives `scipy.stats.energy_distance`, and "linear" the gap between the means. The
        Gaussian D² is approximated to within 1e-12; the others are exact.
    bandwidth : float or "scale", default="scale"
        "scale" is the standard deviation of all groups' scores in the stratum. The energy kernel
        ignores it.

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(kernel_unfairness(None, scores, sensitive_features=groups), 3)
    0.819
    """
    params |= {"kernel": kernel, "bandwidth": bandwidth}
    return _worst("kernel", y_true, y_pred, sensitive_features, **params)


@_metric
def total_variation_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    bins: Auto | int | ArrayLike = "auto",
    **params: Any,
) -> float:
    """Return the total variation between the groups' histograms, `Σ |p_a - p_b| / 2`.

    It lies in [0, 1], and is 0 when the histograms are equal. Without bins it would always be 1 on
    continuous scores.

    Parameters
    ----------
    bins : "auto", int or array, default="auto"
        "auto" gives each value a bin if there are at most 20, and otherwise cuts at the deciles
        of all groups' scores in the stratum. A count of equal-width bins, or their edges, work as
        in `numpy.histogram`, but scores beyond the edges get a bin on either side.

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(total_variation_unfairness(None, scores, sensitive_features=groups), 3)
    1.0
    """
    return _worst("total_variation", y_true, y_pred, sensitive_features, bins=bins, **params)


@_metric_of_rates
def ratio_unfairness(
    y_true: ArrayLike | None, y_pred: ArrayLike, *, sensitive_features: Columns, **params: Any
) -> float:
    """Return 1 minus the worst ratio of favourable rates, so 0.2 is the four-fifths rule.

    The ratio is a group's rate over the reference's, capped at 1. With no reference it is the
    lowest rate over the highest. The result lies in [0, 1], and is 0 when the rates are equal. If
    nobody is selected, that is an error. Scores need `threshold` or `selection_rate`.

    See Also
    --------
    group_report : Each group's rate and ratio, with intervals.

    Examples
    --------
    >>> hired, groups = [1] * 4 + [0] * 96 + [1] + [0] * 99, ["a"] * 100 + ["b"] * 100
    >>> round(ratio_unfairness(None, hired, sensitive_features=groups), 3)
    0.75
    """
    return _worst("ratio", y_true, y_pred, sensitive_features, **params)


@_metric
def mean_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    relative: bool = False,
    **params: Any,
) -> float:
    """Return the largest gap between two groups' mean scores, in the scores' units.

    With `control_features` and `Grouping(over_controls="adjusted")` it is the adjusted gap: the
    group's coefficient in a regression that has a constant for each control level, or with
    `"regression"` each control by itself. Equal means do not imply equal rates at a threshold.

    Parameters
    ----------
    relative : bool, default=False
        Divide the gap by the reference's mean or, with no reference, by the higher of the two.

    See Also
    --------
    group_report : Each group's signed gap, with an interval.

    Examples
    --------
    >>> pay, sex = [40, 50] * 10 + [45, 55] * 10, ["f"] * 20 + ["m"] * 20
    >>> mean_unfairness(None, pay, sensitive_features=sex, target_type="regression", relative=True)
    0.1
    """
    return _worst("mean", y_true, y_pred, sensitive_features, relative=relative, **params)
