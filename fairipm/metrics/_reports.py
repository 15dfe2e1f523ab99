"""The two tables with error bars: a row for each distance, and a row for each group."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairipm._core import Columns
from fairipm._core.docs import takes
from fairipm._core.warnings import warn
from fairipm._data.problem import Metadata
from fairipm._data.strata import positive_class
from fairipm._measure.cdfs import Cuts, Panel
from fairipm._measure.comparison import Comparison, compare
from fairipm._measure.predictions import check_direction
from fairipm._measure.rule import METRICS, Needs, Rule
from fairipm._measure.statistics import unfairness, with_ends
from fairipm.metrics._contrasts import (
    CellDescriber,
    cells_of,
    contrasts,
    contrasts_by_pair,
    worst_pair,
)
from fairipm.metrics._intervals import summarise
from fairipm.metrics._resampling import REPORT_KEYWORDS, Resampling, sorted_keywords

_FIRST = ["attribute", "stratum", "group", "n", "set_aside", "mean_score", *with_ends("gap")]
OF_RATES = ["n_selected", "selection_rate", *with_ends("impact_ratio")]
_OF_ACCURACY = ["mean_target", "auc", "tpr", "fpr", "precision", "mae"]
_OF_MEANS = ["reference", *with_ends("mean_gap"), "relative_gap", "standardized_gap"]
_OF_CALIBRATION = with_ends("calibration_gap")
# What the audit page needs to know of a row, beyond what `group_report` shows.
FOR_PAGES = [
    "place",
    "is_reference",
    "is_most_favoured",
    "share_selected",
    "n_people",
    "reference_rate",
]
DISTANCES_FOR_PAGES = ["place", "fewest_people"]


@takes(*REPORT_KEYWORDS, like=compare)
def unfairness_report(
    y_true: ArrayLike | None, y_pred: ArrayLike, *, sensitive_features: Columns, **params: Any
) -> pd.DataFrame:
    """Audit any model's predictions: each metric, its uncertainty, and the worst pair of groups.

    Here `sample_weight` holds sampling weights: a row is one observation, whatever its weight.
    If weights depend on the outcome, a cell needs a few of its heavy rows, since no interval can
    allow for weights that it never saw. A cut-off narrows the Kolmogorov gap alone.

    Returns
    -------
    report : DataFrame
        A row for each of the five distances, with its default parameters, and these columns:

        - `value`, and its confidence interval `ci_low`, `ci_high`;
        - `noise_floor`: the 95th percentile of the value when groups are shuffled within strata
          or, if weights vary within a group and this is larger, of the gap's bootstrap error;
        - `p_value`: the chance that a perfectly fair model shows, for some pair, a gap as large
          for that pair's size;
        - `group_a`, `group_b`: the worst pair, with `n_a` and `n_b` rows in the worst stratum.

        With `grouping` or `control_features`, it also names that pair's `attribute` and `stratum`,
        and counts the rows left out, once for each attribute: `n_ignored` and `n_set_aside`.

    See Also
    --------
    group_report : A row for each group, with the direction of its gap.

    Examples
    --------
    >>> scores, groups = [i / 40 for i in range(40)], ["a"] * 20 + ["b"] * 20
    >>> report = unfairness_report(None, scores, sensitive_features=groups, random_state=0)
    >>> report.loc["kolmogorov", ["group_a", "group_b"]].tolist()
    ['a', 'b']
    """
    metadata, resampling, settings = sorted_keywords(sensitive_features, params)
    rule = Rule.of(**settings)
    needs = Needs(units=True, direction=rule.has_cut_off)
    comparison = compare(y_true, y_pred, metadata, rule, needs)
    report = distance_table(comparison, resampling, rule.has_cut_off)
    report = report.drop(columns=DISTANCES_FOR_PAGES)
    is_plain = rule.grouping is None and metadata.control_features is None
    return report.loc[:, :"n_b"] if is_plain else report


def distance_table(
    comparison: Comparison, resampling: Resampling, at_cut_offs: bool = False
) -> pd.DataFrame:
    """Return the table of `unfairness_report`, and the columns `DISTANCES_FOR_PAGES`."""
    distances = {name: Rule(metric=name) for name, metric in METRICS.items() if metric.is_distance}
    distances["kolmogorov"] = Rule(is_gap_at_cut_offs=at_cut_offs)
    summary = summarise(comparison, list(distances.values()), resampling)
    if comparison.encoded.over_controls == "mean":
        unfairness(replace(comparison, rule=Rule()))  # This warns if that mean is mostly noise.
    pairs = [_describe_pair(comparison, *each) for each in summary.worst]
    index = pd.Index(list(distances), name="metric")
    columns = {
        "value": summary.value,
        "ci_low": summary.low,
        "ci_high": summary.high,
        "noise_floor": summary.noise_floor,
        "p_value": summary.p_value,
    }
    numbers = pd.DataFrame(columns, index=index)
    if causes := comparison.unbalanced():
        warn(*causes)
        numbers[:] = np.nan
    return numbers.join(pd.DataFrame(pairs, index=index))


def _describe_pair(comparison: Comparison, panel: Panel, a: int, b: int) -> dict[str, Any]:
    """Return the columns that name a pair of groups, and count its rows and those left out."""
    groups = panel.groups[[a, b]]
    n_a, n_b = np.rint(panel.terms.n_compared[panel.stratum, groups]).astype(int)
    return {
        "group_a": panel.label(a),
        "group_b": panel.label(b),
        "n_a": n_a,
        "n_b": n_b,
        "attribute": panel.terms.attribute.name,
        "stratum": panel.terms.stratum_names[panel.stratum],
        "n_ignored": sum(int((each.attribute.codes < 0).sum()) for each in comparison.terms),
        "n_set_aside": round(sum((each.size - each.n_compared).sum() for each in comparison.terms)),
        "place": comparison.place(panel.terms, panel.stratum, panel.column),
        "fewest_people": min(n_a, n_b, *panel.terms.n_people[panel.stratum, groups]),
    }


@takes(*REPORT_KEYWORDS, like=compare)
def group_report(
    y_true: ArrayLike | None, y_pred: ArrayLike, *, sensitive_features: Columns, **params: Any
) -> pd.DataFrame:
    """Describe each group: its scores, its gaps to the reference, and its impact ratio.

    The reference is the grouping's, or else the most favoured group of each stratum. Scores may
    come without a cut-off.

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
        - given labels or a cut-off: `n_selected` and `selection_rate`, the number of rows and the
          weighted share with the favourable outcome, and
          `impact_ratio`, `impact_ratio_low`, `impact_ratio_high`, its ratio to the reference's.
          For a range of selection rates these hold at the stratum's worst cut-off, and the
          interval is wider to allow for that choice;
        - given `y_true`: `mean_target`, and those of `auc`, `tpr`, `fpr`, `precision` and `mae`
          that apply. They refer to the positive class, whichever outcome is favourable;
        - `mean_gap`, `mean_gap_low`, `mean_gap_high`: the group's mean score less that of the
          group in `reference`, and its interval. `relative_gap` divides it by the reference's
          mean, and `standardized_gap` by the standard deviation of all scores;
        - `median_gap`, `median_gap_low`, `median_gap_high`: the same for the medians. These
          are NaN where gaps are adjusted, since least squares adjusts no median;
        - given `y_true`, and probabilities or predictions: `calibration_gap`,
          `calibration_gap_low`, `calibration_gap_high`, the mean score less the mean target.
          Within a stratum of the outcome these, and `precision`, are NaN.

        Under `over_controls="adjusted"` or `"regression"` a group has one row. Its gaps, selection
        rate and ratio are adjusted, and the other columns describe its own rows. Its rate is that
        where it overlaps with the reference.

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
    metadata, resampling, settings = sorted_keywords(sensitive_features, params)
    rule = Rule.of(**settings)
    if rule.criterion == "risk_parity" and rule.favorable == "high":
        raise ValueError(
            "Risk parity compares losses, so favorable='high' would take the group with the "
            "highest loss as the most favoured. Pass favorable='low'."
        )
    comparison = compare_for_table(y_true, y_pred, metadata, rule)
    return group_table(comparison, resampling).drop(columns=FOR_PAGES)


def compare_for_table(
    y_true: Any, y_pred: Any, metadata: Metadata, rule: Rule, known: np.ndarray | None = None
) -> Comparison:
    """Return the comparison that `group_table` needs, in which the positive class is certain."""
    needs = Needs(units=True, direction=rule.pos_label is not None, labels=not rule.has_cut_off)
    comparison = compare(y_true, y_pred, metadata, rule, needs, known)
    predictions = comparison.predictions
    classes = predictions.classes or []
    has_direction = predictions.hard or predictions.target is not None or np.ndim(y_pred) > 1
    has_one_class = len(classes) == 2 or comparison.quantity == "Loss"
    if classes and has_one_class and has_direction:
        # The positive class decides the direction of every column, and this refuses to guess it.
        positive_class(classes, rule.pos_label)
    check_direction(predictions, y_pred, rule, known)
    return comparison


def group_table(comparison: Comparison, resampling: Resampling) -> pd.DataFrame:
    """Return the table of `group_report`, and the columns `FOR_PAGES`."""
    warn(*comparison.unbalanced())
    records: list[dict[str, Any]] = []
    for index in range(len(comparison.terms)):
        for column in range(len(comparison.column_names)):
            records += _records(comparison, index, column, resampling)
    table = pd.DataFrame(records)
    columns = list(_FIRST)
    if comparison.has_decision:
        columns += OF_RATES
    columns += [name for name in _OF_ACCURACY if name in table]
    columns += _OF_MEANS + with_ends("median_gap")
    columns += [name for name in _OF_CALIBRATION if name in table]
    return table.reindex(columns=columns + FOR_PAGES)


def _records(
    comparison: Comparison, index: int, column: int, resampling: Resampling
) -> Iterator[dict[str, Any]]:
    """Yield the rows for one attribute and one column of scores."""
    terms = comparison.terms[index]
    values = comparison.values[:, column]
    weights = comparison.value_weights
    panels = {panel.stratum: panel for panel in _own(comparison.whole_panels(), index, column)}
    pairs = _own(comparison.panels, index, column) if terms.by_pair else []
    cuts = comparison.cuts(column) if comparison.has_decision else None
    spread = np.sqrt(np.cov(values, aweights=weights, ddof=0)) or np.nan
    describe = CellDescriber(comparison, column, resampling.confidence_level)
    for stratum, rows in terms.split_by_stratum(terms.stratum):
        cut, compared, impossible = _contrast_stratum(
            stratum, panels, pairs, cuts, comparison.rule, resampling
        )
        shared = {
            "attribute": terms.attribute.name,
            "stratum": terms.stratum_names[stratum] + comparison.column_names[column],
            "place": comparison.place(terms, stratum, column),
            "is_reference": False,
            "is_most_favoured": False,
            "reference": None,
        }
        if cut is not None and comparison.rule.selection_rate is not None:
            shared["share_selected"] = np.average(cut.selects(values), weights=weights)
        for cell in cells_of(terms.unadjusted or terms, stratum, rows):
            own = describe(cell, cut)
            if len(comparison.strata.edges):  # These say nothing among rows of one outcome.
                own |= dict.fromkeys(own.keys() & {"precision", *_OF_CALIBRATION}, np.nan)
            if cell.group in impossible:
                own = dict.fromkeys(own, np.nan)
            record: dict[str, Any] = shared | own | compared.get(cell.group, {})
            yield record | {
                "group": cell.label,
                "n": cell.size,
                "n_people": cell.n_people,
                "set_aside": cell.group not in compared,
                "standardized_gap": record.get("mean_gap", np.nan) / spread,
            }


def _own(panels: list[Panel], attribute: int, column: int) -> list[Panel]:
    """Return the panels of one attribute and one column of scores."""
    return [panel for panel in panels if panel.attribute == attribute and panel.column == column]


def _contrast_stratum(
    stratum: int,
    panels: dict[int, Panel],
    pairs: list[Panel],
    cuts: Cuts | None,
    rule: Rule,
    resampling: Resampling,
) -> tuple[Cuts | None, dict[int, dict[str, Any]], list[int]]:
    """Return a stratum's worst cut, its groups' contrasts, and the groups with impossible rates.

    `panels` holds the panel of all groups for each stratum that compares any. `pairs` is empty
    unless the groups are adjusted pair by pair.
    """
    pairs = [panel for panel in pairs if panel.stratum == stratum]
    if pairs:
        worst, cut = worst_pair(pairs, cuts, rule.is_gap_at_cut_offs)
        compared = contrasts_by_pair(
            panels[stratum], pairs, worst, cut, cuts, rule.favorable, resampling
        )
        return cut, compared, []
    if stratum not in panels:
        return cuts, {}, []
    panel = panels[stratum]
    cut = None if cuts is None else panel.worst_cut(cuts, rule.is_gap_at_cut_offs)
    compared = contrasts(panel, cut, cuts, rule.favorable, resampling)
    return cut, compared, panel.groups[panel.impossible].tolist()
