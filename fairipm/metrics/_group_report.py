"""A table with a row for each group."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairipm._data.metadata import Metadata
from fairipm._data.strata import positive_class
from fairipm._grouping import Grouping
from fairipm._types import (
    Columns,
    Criterion,
    Favorable,
    Label,
    Seed,
    SelectionRate,
    TargetType,
)
from fairipm.metrics._cells import CellDescriber, cells_of
from fairipm.metrics._comparison import Comparison, compare
from fairipm.metrics._contrasts import contrasts, worst_cut
from fairipm.metrics._decision import Decision
from fairipm.metrics._predictions import check_direction
from fairipm.metrics._resampling import Resampling
from fairipm.metrics._specification import Specification
from fairipm.metrics._target_type import Needs

_FIRST = [
    *("attribute", "stratum", "group", "n", "set_aside", "mean_score"),
    *("gap", "gap_low", "gap_high"),
]
_DECIDED = ["selection_rate", "impact_ratio", "impact_ratio_low", "impact_ratio_high"]
_OF_ACCURACY = ["mean_target", "auc", "tpr", "fpr", "precision", "mae"]
_OF_MEANS = [
    *("reference", "mean_gap", "mean_gap_low", "mean_gap_high"),
    *("relative_gap", "standardized_gap"),
]
_OF_CALIBRATION = ["calibration_gap", "calibration_gap_low", "calibration_gap_high"]
# What the audit page needs to know of a row, beyond what `group_report` shows.
FOR_PAGES = ["place", "is_reference", "is_most_favoured", "share_selected"]


def group_report(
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
    n_resamples: int = 200,
    confidence_level: float = 0.95,
    random_state: Seed = None,
) -> pd.DataFrame:
    """Describe each group: its scores, its gaps to the reference, and its impact ratio.

    The reference is the grouping's, or else the most favoured group of each stratum. The other
    arguments are those of `ratio_unfairness`, but scores may come without a cut-off.

    Parameters
    ----------
    n_resamples : int, default=200
        The number of permutations and bootstrap samples behind the interval of a gap in scores.
        Intervals for rates and their ratios come from exact binomial limits, with no resampling.
    confidence_level : float, default=0.95
        How often each interval, taken by itself, holds the true value.
    random_state : int, RandomState or None, default=None
        Seeds the resampling.

    Returns
    -------
    report : DataFrame
        A row for each `attribute`, `stratum` and `group` that has rows; with over two classes and
        no `pos_label`, for each class too. Rows ignored for a missing group are counted under the
        group "(missing)". The other columns are:

        - `n`, the number of rows (expected, if groups are estimated); `set_aside`, true if they
          are compared with nobody; and `mean_score`;
        - `gap`, `gap_low`, `gap_high`: the Kolmogorov gap to the reference, negative if the group
          is the less favoured, and its interval;
        - given labels or a cut-off: `selection_rate`, the share with the favourable outcome, and
          `impact_ratio`, `impact_ratio_low`, `impact_ratio_high`, its ratio to the reference's.
          For a range of selection rates these hold at the stratum's worst cut-off, and the
          interval is wider to allow for that choice;
        - given `y_true`: `mean_target`, and those of `auc`, `tpr`, `fpr`, `precision` and `mae`
          that apply. They refer to the positive class, whichever outcome is favourable;
        - `mean_gap`, `mean_gap_low`, `mean_gap_high`: the group's mean score less that of the
          group in `reference`, and its interval. `relative_gap` divides it by the reference's
          mean, and `standardized_gap` by the standard deviation of all scores;
        - given `y_true`, and probabilities or predictions: `calibration_gap`,
          `calibration_gap_low`, `calibration_gap_high`, the mean score less the mean target.
          Within a stratum of the outcome these, and `precision`, are NaN.

        Under `over_controls="adjusted"` a group has one row for all levels. Its gaps, selection
        rate and ratio are adjusted, and the other columns describe its own rows.

    See Also
    --------
    unfairness_report : The worst pair under every distance, with a p-value.

    Examples
    --------
    >>> hired, groups = [1] * 40 + [0] * 60 + [1] * 20 + [0] * 80, ["a"] * 100 + ["b"] * 100
    >>> report = group_report(None, hired, sensitive_features=groups)
    >>> report[["group", "n", "selection_rate", "impact_ratio"]].round(2)
      group    n  selection_rate  impact_ratio
    0     a  100             0.4           1.0
    1     b  100             0.2           0.5
    """
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    specification = Specification(
        criterion=criterion,
        grouping=grouping,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
        power=power,
        threshold=threshold,
        selection_rate=selection_rate,
        favorable=favorable,
    )
    resampling = Resampling.of(n_resamples, confidence_level, random_state)
    if criterion == "risk_parity" and favorable == "high":
        raise ValueError(
            "Risk parity compares losses, so favorable='high' would take the group with the "
            "highest loss as the most favoured. Pass favorable='low'."
        )
    comparison = compare_for_table(y_true, y_pred, metadata, specification)
    return group_table(comparison, specification.decision, resampling).drop(columns=FOR_PAGES)


def compare_for_table(
    y_true: Any,
    y_pred: Any,
    metadata: Metadata,
    specification: Specification,
    known: np.ndarray | None = None,
) -> Comparison:
    pos_label, has_cut_off = specification.pos_label, specification.decision.has_cut_off
    needs = Needs(units=True, direction=pos_label is not None, labels=not has_cut_off)
    comparison = compare(y_true, y_pred, metadata, specification, needs, known)
    predictions, classes = comparison.predictions, comparison.predictions.classes
    has_direction = predictions.hard or predictions.target is not None or np.ndim(y_pred) > 1
    has_one_class = len(classes or []) == 2 or comparison.quantity == "Loss"
    if classes and has_one_class and has_direction:
        positive_class(classes, pos_label)  # which decides the direction of every column
    if np.ndim(y_pred) == 1 and not predictions.hard:
        check_direction(predictions, known)
    return comparison


def group_table(comparison: Comparison, decision: Decision, resampling: Resampling) -> pd.DataFrame:
    """Return the table of `group_report`, and the columns `FOR_PAGES`."""
    has_decision = decision.applies_to(comparison)
    records = [
        record
        for index in range(len(comparison.terms))
        for column in range(len(comparison.column_names))
        for record in _records(comparison, index, column, decision, resampling)
    ]
    table = pd.DataFrame(records)
    columns = _FIRST + (_DECIDED if has_decision else [])
    columns += [name for name in _OF_ACCURACY if name in table]
    columns += _OF_MEANS + [name for name in _OF_CALIBRATION if name in table]
    return table.reindex(columns=columns + FOR_PAGES)


def _records(
    comparison: Comparison, index: int, column: int, decision: Decision, resampling: Resampling
) -> Iterator[dict[str, Any]]:
    """Yield the rows for one attribute and one column of scores."""
    terms = comparison.terms[index]
    values = comparison.values[:, column]
    weights = comparison.value_weights
    panels = {p.stratum: p for p in comparison.panels if (p.attribute, p.column) == (index, column)}
    cuts = decision.cuts(comparison, column) if decision.applies_to(comparison) else None
    spread = np.sqrt(np.cov(values, aweights=weights, ddof=0)) or np.nan
    describe = CellDescriber(comparison, column, resampling.level)
    for stratum, rows in terms.split_by_stratum(terms.stratum):
        cut, compared, impossible = cuts, {}, []
        if (panel := panels.get(stratum)) is not None:
            cut = cuts and worst_cut(panel, cuts)
            compared = contrasts(panel, cut, cuts, decision.favorable, resampling)
            impossible = panel.groups[panel.impossible].tolist()
        shared = {
            "attribute": terms.attribute.name,
            "stratum": terms.stratum_names[stratum] + comparison.column_names[column],
            "place": comparison.place(terms, stratum, column),
            "is_reference": False,
            "is_most_favoured": False,
            "reference": None,
        }
        if cut is not None and decision.selection_rate is not None:
            shared["share_selected"] = np.average(cut.selects(values), weights=weights)
        for cell in cells_of(terms.unadjusted or terms, stratum, rows):
            own = describe(cell, cut)
            if len(comparison.strata.edges):  # these say nothing among rows of one outcome
                own |= dict.fromkeys(own.keys() & {"precision", *_OF_CALIBRATION}, np.nan)
            if cell.group in impossible:
                own = dict.fromkeys(own, np.nan)
            record: dict[str, Any] = shared | own | compared.get(cell.group, {})
            yield record | {
                "group": cell.label,
                "n": cell.size,
                "set_aside": cell.group not in compared,
                "standardized_gap": record.get("mean_gap", np.nan) / spread,
            }
