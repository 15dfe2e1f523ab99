"""The metrics. Each is the worst over attributes, pairs of groups, strata and classes."""

from __future__ import annotations

from typing import Literal

from numpy.typing import ArrayLike

from fairipm._data.metadata import Metadata
from fairipm._grouping import Grouping
from fairipm._types import (
    Auto,
    Columns,
    Criterion,
    Favorable,
    Label,
    SelectionRate,
    TargetType,
)
from fairipm.metrics._registry import unfairness
from fairipm.metrics._specification import Specification


def kolmogorov_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    control_features: Columns | None = None,
    grouping: Grouping | None = None,
    criterion: Criterion = "statistical_parity",
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
    labels: ArrayLike | None = None,
    target_type: TargetType = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    power: float = 1.5,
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
        Each row's group. Several columns mean their intersections, unless `grouping` says
        otherwise.
    control_features : array or data frame, default=None
        A legitimate factor, such as occupation. Groups are then compared only within each of its
        levels. Several columns are crossed.
    grouping : Grouping, default=None
        Which groups are compared. By default, every pair of the columns' intersections.
    criterion : str, default="statistical_parity"
        Compare the scores of all rows ("statistical_parity"), of the positives
        ("equal_opportunity") or within each class ("equalized_odds"), or the rows' losses
        ("risk_parity").
    sample_weight : array of shape (n_samples,), default=None
        A whole weight counts as that many copies of the row.
    pos_label : label, default=None
        The positive class; needed unless the classes are a usual pair, such as 0 and 1 or "no"
        and "yes". One column of scores speaks for it.
    labels : list, default=None
        The classes, in the order of the columns of `y_pred`. By default, the classes that its
        column names contain, or else those seen, sorted.
    target_type : {"auto", "classification", "regression"}, default="auto"
        "auto" means classification if either argument holds text, `y_pred` has several columns,
        or `y_true` holds two whole numbers. It refuses a few whole numbers on both sides, which
        could be classes or grades.
    n_strata : int, default=4
        The number of quantile bins of a numeric `y_true`, for equalized odds.
    loss : str, default="auto"
        For risk parity: "squared_error", "absolute_error", "poisson", "gamma", "tweedie",
        "log_loss" or "zero_one". "auto" is the squared error for regression, the log loss for
        probabilities, and the 0/1 loss for labels.
    power : float, default=1.5
        The power of the Tweedie loss.

    Returns
    -------
    unfairness : float

    Examples
    --------
    >>> scores, groups = [i / 20 for i in range(20)], ["a"] * 10 + ["b"] * 10
    >>> round(kolmogorov_unfairness(None, scores, sensitive_features=groups), 3)
    1.0
    """
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    specification = Specification(
        metric="kolmogorov",
        criterion=criterion,
        grouping=grouping,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
        power=power,
    )
    return unfairness(y_true, y_pred, metadata, specification)


def wasserstein_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    control_features: Columns | None = None,
    grouping: Grouping | None = None,
    criterion: Criterion = "statistical_parity",
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
    labels: ArrayLike | None = None,
    target_type: TargetType = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    power: float = 1.5,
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
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    specification = Specification(
        metric="wasserstein",
        criterion=criterion,
        grouping=grouping,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
        power=power,
    )
    return unfairness(y_true, y_pred, metadata, specification)


def lp_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    control_features: Columns | None = None,
    grouping: Grouping | None = None,
    criterion: Criterion = "statistical_parity",
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
    labels: ArrayLike | None = None,
    target_type: TargetType = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    power: float = 1.5,
    p: float = 2,
) -> float:
    """Return the Lp distance between the groups' CDFs, `(∫ |F_a - F_b|^p)^(1/p)`.

    It is 0 when the distributions are equal. The other arguments are those of
    `kolmogorov_unfairness`.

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
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    specification = Specification(
        metric="lp",
        metric_params={"p": p},
        criterion=criterion,
        grouping=grouping,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
        power=power,
    )
    return unfairness(y_true, y_pred, metadata, specification)


def kernel_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    control_features: Columns | None = None,
    grouping: Grouping | None = None,
    criterion: Criterion = "statistical_parity",
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
    labels: ArrayLike | None = None,
    target_type: TargetType = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    power: float = 1.5,
    kernel: str = "energy",
    bandwidth: float | Literal["scale"] = "scale",
) -> float:
    """Return the kernel distance D (not D²) between the groups, which is what training penalises.

    `D² = E K(a, a') + E K(b, b') - 2 E K(a, b)`, and is 0 when the distributions are equal.
    The other arguments are those of `kolmogorov_unfairness`.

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
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    specification = Specification(
        metric="kernel",
        metric_params={"kernel": kernel, "bandwidth": bandwidth},
        criterion=criterion,
        grouping=grouping,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
        power=power,
    )
    return unfairness(y_true, y_pred, metadata, specification)


def total_variation_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    control_features: Columns | None = None,
    grouping: Grouping | None = None,
    criterion: Criterion = "statistical_parity",
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
    labels: ArrayLike | None = None,
    target_type: TargetType = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    power: float = 1.5,
    bins: Auto | int | ArrayLike = "auto",
) -> float:
    """Return the total variation between the groups' histograms, `Σ |p_a - p_b| / 2`.

    It lies in [0, 1], and is 0 when the histograms are equal. Without bins it would always be 1 on
    continuous scores. The other arguments are those of `kolmogorov_unfairness`.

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
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    specification = Specification(
        metric="total_variation",
        metric_params={"bins": bins},
        criterion=criterion,
        grouping=grouping,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
        power=power,
    )
    return unfairness(y_true, y_pred, metadata, specification)


def ratio_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    control_features: Columns | None = None,
    grouping: Grouping | None = None,
    criterion: Criterion = "statistical_parity",
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
    labels: ArrayLike | None = None,
    target_type: TargetType = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    power: float = 1.5,
    threshold: float | None = None,
    selection_rate: SelectionRate = None,
    favorable: Favorable = "high",
) -> float:
    """Return 1 minus the worst ratio of favourable rates, so 0.2 is the four-fifths rule.

    The ratio is a group's rate over the reference's, capped at 1. With no reference it is the
    lowest rate over the highest. The result lies in [0, 1], and is 0 when the rates are equal. If
    nobody is selected, that is an error. The other arguments are those of `kolmogorov_unfairness`.

    Parameters
    ----------
    threshold : float, default=None
        A score at or above it is high, and a score below it is low. Hard labels need no cut-off,
        and scores need either this or `selection_rate`.
    selection_rate : float or (float, float), default=None
        The share of all rows that get the favourable outcome, or a range of shares, for the worst
        of every cut-off in it. Tied rows stay together, so a share stands for the strictest
        cut-off that selects at least that much.
    favorable : {"high", "low"}, default="high"
        Which side of the cut-off is the good one. For labels, "high" is the positive class. Under
        risk parity the cut-off applies to the loss, where "low" is the natural choice.

    See Also
    --------
    group_report : Each group's rate and ratio, with intervals.

    Examples
    --------
    >>> hired, groups = [1] * 4 + [0] * 96 + [1] + [0] * 99, ["a"] * 100 + ["b"] * 100
    >>> round(ratio_unfairness(None, hired, sensitive_features=groups), 3)
    0.75
    """
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    specification = Specification(
        metric="ratio",
        threshold=threshold,
        selection_rate=selection_rate,
        favorable=favorable,
        criterion=criterion,
        grouping=grouping,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
        power=power,
    )
    return unfairness(y_true, y_pred, metadata, specification)


def mean_unfairness(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    control_features: Columns | None = None,
    grouping: Grouping | None = None,
    criterion: Criterion = "statistical_parity",
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
    labels: ArrayLike | None = None,
    target_type: TargetType = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    power: float = 1.5,
    relative: bool = False,
) -> float:
    """Return the largest gap between two groups' mean scores, in the scores' units.

    With `control_features` and `Grouping(over_controls="adjusted")` it is the adjusted gap: the
    group's coefficient in a regression that has a constant for each control level. Equal means do
    not imply equal rates at a threshold. The other arguments are those of `kolmogorov_unfairness`.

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
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    specification = Specification(
        metric="mean",
        metric_params={"relative": relative},
        criterion=criterion,
        grouping=grouping,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
        power=power,
    )
    return unfairness(y_true, y_pred, metadata, specification)
