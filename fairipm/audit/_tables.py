"""The tables that only some audits have: gaps by control level, sensitivities and calibration."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fairipm._core.warnings import held_warnings
from fairipm._data.terms import NothingToCompare
from fairipm._measure.cdfs import Panel
from fairipm._measure.comparison import Comparison
from fairipm._measure.statistics import GroupMeans
from fairipm.audit._attributes import FEWEST_ROWS
from fairipm.audit._baseline import Baseline
from fairipm.audit._outputs import Outputs, share_selected
from fairipm.metrics._contrasts import CellDescriber, overall_cells


def level_table(comparison: Comparison, confidence_level: float) -> pd.DataFrame | None:
    """Return the gaps in means within the control levels, which an adjusted gap pools."""
    encoded = comparison.encoded
    if not encoded.is_adjusted or len(comparison.column_names) > 1:
        return None
    if encoded.controls is None or len(encoded.controls.labels) < 2:
        return None
    grouping = replace(encoded.grouping, over_controls="worst", min_size=FEWEST_ROWS)
    by_level = replace(comparison, encoded=encoded._replace(grouping=grouping))
    records = []
    for index in range(len(encoded.names)):
        with held_warnings(), suppress(NothingToCompare):
            panels = by_level.of_attribute(index).split().panels
            records += [_widest_gap(panel, confidence_level) for panel in panels]
    records = [record for record in records if record["fewest_people"] >= FEWEST_ROWS]
    if not records:
        return None
    return pd.DataFrame(records).sort_values("gap_low", ascending=False)


def _widest_gap(panel: Panel, confidence_level: float) -> dict[str, Any]:
    """Describe the two groups of a control level whose means are furthest apart."""
    terms = panel.terms
    means = GroupMeans(panel, panel.values)
    pairs = np.transpose(panel.pairs)
    pair = pairs[np.abs(np.diff(means.means[pairs])).argmax()]
    lower, higher = sorted(pair, key=lambda position: means.means[position])
    # The pair was picked as the worst of all, so they all share the risk.
    risk = (1 - confidence_level) / 2 / len(pairs)
    return {
        "attribute": terms.attribute.name,
        "level": terms.level[panel.stratum],
        "place": terms.short_names[panel.stratum].removeprefix("control = "),
        "lower": panel.label(lower),
        "higher": panel.label(higher),
        "n": terms.size[panel.stratum, panel.groups[pair]].sum(),
        "fewest_people": terms.n_people[panel.stratum, panel.groups[pair]].min(),
        "higher_mean": means.means[higher],
        **means.gap(higher, lower, risk).named("gap"),
    }


def sensitivity_table(model: Outputs, confidence_level: float) -> pd.DataFrame | None:
    """Describe each whole group's decisions, at both ends of any range of cut-offs."""
    comparison = model.decisions_or_scores
    if not comparison.has_decision:
        return None
    with held_warnings():  # The table of groups gives the same warnings.
        cuts = comparison.cuts()
    describe = CellDescriber(comparison, 0, confidence_level)
    is_case = comparison.predictions.truth_of(comparison.predictions.positive)
    if comparison.known is not None:
        is_case = is_case & comparison.known
    records = []
    ends = [cuts.high] if cuts.high == cuts.low else [cuts.high, cuts.low]
    for end in ends:
        cut = cuts.only(end)
        share = share_selected(comparison, cut)
        for terms, cell in overall_cells(comparison):
            cases = cell.among(is_case)
            record = {
                "attribute": terms.attribute.name,
                "group": cell.label,
                "n": cell.size,
                "n_cases": cases.size,
                "n_people": cases.n_people,
                "share": share,
                "tpr": np.nan,
                "precision": np.nan,
            }
            records.append(record | describe(cell, cut))
    return pd.DataFrame(records)


def calibration_table(
    model: Outputs, baseline: Baseline | None, confidence_level: float
) -> pd.DataFrame | None:
    """Compare each group's mean score with its mean outcome.

    Each group is taken whole, because within one true outcome no score can be calibrated.
    """
    if not _can_calibrate(model.scores):
        return None
    describe = CellDescriber(model.scores, 0, confidence_level)
    describe_baseline = None
    if baseline is not None and baseline.is_same_scale and _can_calibrate(baseline.outputs.scores):
        describe_baseline = CellDescriber(baseline.outputs.scores, 0, confidence_level)
    records = []
    for terms, whole in overall_cells(model.scores):
        cell = whole.among(model.scores.known)
        if len(cell.rows) == 0:
            continue
        record = {
            "attribute": terms.attribute.name,
            "group": whole.label,
            "n": cell.size,
            "n_people": cell.n_people,
            **describe(cell, None),
        }
        if describe_baseline is not None:
            record["baseline_gap"] = describe_baseline(cell, None)["calibration_gap"]
        records.append(record)
    return pd.DataFrame(records) if records else None


def _can_calibrate(comparison: Comparison) -> bool:
    predictions = comparison.predictions
    is_one_class = len(comparison.column_names) == 1 and comparison.quantity != "Loss"
    has_one_score = predictions.scores.shape[1] == 1 or is_one_class
    return predictions.target is not None and predictions.estimates_target and has_one_score
