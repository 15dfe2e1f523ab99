"""Reduce the rows to the tables that a report holds and its page shows. No row outlives this."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.frames import as_mapping
from fairipm.audit._baseline import Baseline
from fairipm.audit._changes import Changes
from fairipm.audit._curves import (
    Curves,
    Line,
    calibration_curves,
    lowest_ratio_curves,
    make_curves,
)
from fairipm.audit._drivers import driver_table
from fairipm.audit._evidence import Compared, Rows
from fairipm.audit._periods import period_limits
from fairipm.audit._scope import Scope, make_scope
from fairipm.metrics._cells import CellDescriber, overall_cells
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._group_report import group_table
from fairipm.metrics._limits import limits, verdict
from fairipm.metrics._means import Estimate
from fairipm.metrics._registry import budgets_of, measure_of
from fairipm.metrics._report import distance_table
from fairipm.metrics._resampling import Resampling

_OF_DECISIONS = [
    *("selection_rate", "impact_ratio", "impact_ratio_low", "impact_ratio_high"),
    *("tpr", "fpr", "precision", "is_most_favoured"),
]


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """What changes from the baseline."""

    comparison: pd.DataFrame
    swaps: pd.DataFrame
    lowest_ratios: dict[Hashable, dict[str, Line]]  # by attribute, for "baseline" and "model"
    verdicts: dict[Hashable, str]  # the baseline's, for each attribute with a budget
    unequal_shares: tuple[float, float] | None  # of rows selected, before and after, if they differ
    lacks_range: bool  # it gave decisions at one cut-off, and the audit asks for a range
    is_same_scale: bool


@dataclass(frozen=True, kw_only=True)
class Findings:
    scope: Scope
    summary: pd.DataFrame  # the report's `budget`, and the attributes that have none
    groups: pd.DataFrame
    distances: pd.DataFrame
    curves: list[Curves]
    calibration: pd.DataFrame | None
    calibration_curves: dict[Hashable, dict[Hashable, Line]]
    replacement: Replacement | None
    drivers: pd.DataFrame | None
    periods: pd.DataFrame | None


def find(
    model: Compared,
    rows: Rows,
    resampling: Resampling,
    *,
    is_budget_inherited: bool,
    changes: Changes | None,
    contributions: pd.DataFrame | None,
    baseline_contributions: pd.DataFrame | None = None,
    incomplete: Collection[Hashable] = (),
) -> Findings:
    """`incomplete` names the attributes of which the rows lack a group."""
    specification, names = model.specification, model.ruled.encoded.names
    budgets = _budgets(model, is_budget_inherited)
    groups = _groups(model, resampling)
    distances = distance_table(model.whole, resampling)

    def judged(index: int, estimate: Estimate) -> dict[str, Any]:
        budget = budgets.get(names[index], np.nan)
        if names[index] in incomplete and not np.isnan(estimate.value):
            estimate = estimate._replace(high=measure_of(specification).ceiling)
        return {
            "attribute": names[index],
            "metric": specification.metric,
            "budget": budget,
            **dict(zip(("value", "ci_low", "ci_high"), estimate, strict=True)),
            "verdict": None if np.isnan(budget) else verdict(estimate, budget),
        }

    summary = pd.DataFrame(
        judged(index, limits(model.ruled.of_attribute(index), specification, resampling))
        for index in range(len(names))
    )
    if budgets and specification.metric == "kolmogorov":  # one figure, so one interval
        distances.loc["kolmogorov", ["ci_low", "ci_high"]] = summary[["ci_low", "ci_high"]].max()

    periods = drivers = None
    if (period := rows.others["period"]) is not None:
        found = period_limits(model.ruled, specification, resampling, period)
        periods = pd.DataFrame(
            {"period": label, "attribute": names[index], "n": n} | judged(index, estimate)
            for label, index, n, estimate in found
        )
    if contributions is not None:
        references = [_usual_reference(groups, name) for name in names]
        drivers = driver_table(
            model.table, references, contributions, baseline_contributions, resampling.level
        )
    calibration = _calibration(
        model, None if changes is None else changes.baseline, resampling.level
    )
    is_hard = model.table.predictions.hard
    return Findings(
        scope=make_scope(model, rows, resampling.level),
        summary=summary,
        groups=groups,
        distances=distances,
        curves=[] if is_hard else make_curves(model.table, groups, specification.favorable),
        calibration=calibration,
        calibration_curves={} if calibration is None else calibration_curves(model.table),
        replacement=None if changes is None else _replacement(model, changes, budgets, resampling),
        drivers=drivers,
        periods=periods,
    )


def _budgets(model: Compared, is_inherited: bool) -> dict[Hashable, float]:
    """A model's own budgets apply to the attributes that it knows, and the caller's to all."""
    specification, names = model.specification, model.ruled.encoded.names
    given = as_mapping(specification.max_unfairness)
    if given is None:
        return {}
    if is_inherited and isinstance(given, Mapping):
        return {name: given[name] for name in names if np.isfinite(given.get(name, np.inf))}
    predictions = model.ruled.predictions
    are_shares = predictions.scores.min() >= 0 and predictions.scores.max() <= 1 + 1e-6
    target_type = "classification" if are_shares else "regression"
    budgets = budgets_of(replace(specification, target_type=target_type), names)
    return dict(zip(names, budgets.tolist(), strict=True))


def _groups(model: Compared, resampling: Resampling) -> pd.DataFrame:
    """A classifier's own decisions can have another most favoured group than its scores."""
    decision = model.specification.decision
    groups = of_rates = group_table(model.table, decision, resampling)
    if model.decided is not None and model.decided.column_names == model.table.column_names:
        of_rates = group_table(model.decided, decision, resampling)
        groups = groups.assign(**of_rates.filter(_OF_DECISIONS))
    return groups.assign(is_ratio_reference=of_rates["is_reference"])


def _usual_reference(groups: pd.DataFrame, name: Hashable) -> Hashable:
    """Return the reference of the strata that hold the most rows."""
    rows: dict[Hashable, float] = {}
    for cell in groups[~groups["set_aside"]].itertuples():
        if cell.attribute == name:
            rows[cell.reference] = rows.get(cell.reference, 0) + cell.n
    return max(rows, key=rows.__getitem__)


def _calibration(model: Compared, baseline: Baseline | None, level: float) -> pd.DataFrame | None:
    """Take each group whole: within one true outcome, no score can be calibrated."""
    if not _can_calibrate(model.table):
        return None
    describe, describe_old = CellDescriber(model.table, 0, level), None
    if baseline is not None and baseline.is_same_scale and _can_calibrate(baseline.compared.table):
        describe_old = CellDescriber(baseline.compared.table, 0, level)
    records = []
    for terms, cell in overall_cells(model.table):
        known = cell.among(model.table.known)
        if len(known.rows):
            record = {"attribute": terms.attribute.name, "group": cell.label, "n": known.size}
            record |= describe(known, None)
            if describe_old is not None:
                record["baseline_gap"] = describe_old(known, None)["calibration_gap"]
            records.append(record)
    return pd.DataFrame(records) if records else None


def _can_calibrate(comparison: Comparison) -> bool:
    predictions = comparison.predictions
    has_one_score = predictions.scores.shape[1] == 1 or (
        len(comparison.column_names) == 1 and comparison.quantity != "Loss"
    )
    return predictions.target is not None and predictions.estimates_target and has_one_score


def _replacement(
    model: Compared, changes: Changes, budgets: dict[Hashable, float], resampling: Resampling
) -> Replacement:
    favorable, baseline = model.specification.favorable, changes.baseline
    old, new = (lowest_ratio_curves(each.table, favorable) for each in (baseline.compared, model))
    own = changes.baseline_limits(resampling) if budgets else {}
    shares = changes.shares_selected()
    return Replacement(
        verdicts={name: verdict(own[name], budgets[name]) for name in own if name in budgets},
        comparison=changes.comparison(resampling),
        swaps=changes.swaps(resampling.level),
        lowest_ratios={k: {"baseline": old[k], "model": new[k]} for k in new if k in old},
        unequal_shares=shares if shares and abs(shares[0] - shares[1]) > 0.005 else None,
        lacks_range=changes.lacks_range,
        is_same_scale=baseline.is_same_scale,
    )
