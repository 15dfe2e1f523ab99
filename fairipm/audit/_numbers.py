"""Reduce the rows to the summaries that the page shows. No row outlives this module."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.problem import Metadata
from fairipm._data.strata import quantile_edges
from fairipm._data.terms import SMALL_CELL
from fairipm._types import Seed
from fairipm.metrics._comparison import Comparison, Options, Panel
from fairipm.metrics._contrasts import impact_ratios
from fairipm.metrics._group_report import group_table
from fairipm.metrics._ratios import Cuts, Decision
from fairipm.metrics._report import distance_table

# The figures of a smaller cell are close to being one person's, so the page withholds them.
FEWEST_ROWS = 5
MOST_PANELS = 6  # for each attribute
MOST_CURVES = 20  # in each panel
_GRID_STEPS = 40
_OF_DECISIONS = [
    *("selection_rate", "impact_ratio", "impact_ratio_low", "impact_ratio_high"),
    *("tpr", "fpr", "precision"),
]


class Resampling(NamedTuple):
    n_resamples: int
    confidence_level: float
    random_state: Seed


class Attribute(NamedTuple):
    name: Hashable
    labels: list[Any]
    reference: Any  # a label, or None
    is_estimated: bool


@dataclass(frozen=True)
class Scope:
    """What was compared."""

    n_rows: int
    n_weightless: int
    is_weighted: bool
    attributes: list[Attribute]
    n_levels: int  # of the control features; 0 without them
    control_names: list[str]
    quantity: str  # "score", "decision" or "loss"
    are_labels: bool
    classes: list[Any] | None
    positive: Any  # the class that the predictions speak for, or None if each is compared
    options: Options
    decision: Decision
    has_own_decisions: bool  # the rates are those of the model's `predict`
    confidence_level: float


class Curves(NamedTuple):
    """One attribute in one stratum. Each mapping goes from a group to its heights."""

    attribute: Hashable
    stratum: str
    grid: np.ndarray
    cdfs: dict[Any, np.ndarray]
    selected: np.ndarray  # the share of all rows that each cut-off selects
    ratios: dict[Any, np.ndarray]


class Findings(NamedTuple):
    scope: Scope
    groups: pd.DataFrame
    distances: pd.DataFrame
    curves: list[Curves]


def measure(
    comparison: Comparison,
    decided: Comparison | None,
    metadata: Metadata,
    options: Options,
    decision: Decision,
    resampling: Resampling,
) -> Findings:
    """`decided` holds a classifier's own decisions, for scores that come with no cut-off."""
    groups = group_table(comparison, decision, *resampling)
    if decided is not None:
        rates = group_table(decided, decision, *resampling).filter(_OF_DECISIONS)
        groups = groups.assign(**rates)
    people, (_, _, classes, positive, hard) = comparison.people, comparison.predictions
    _, controls, weights = metadata
    is_one_class = len(comparison.column_names) == 1 and (
        len(classes or []) == 2 or options.pos_label is not None
    )
    scope = Scope(
        n_rows=len(comparison.values),
        n_weightless=0 if weights is None else int((np.asarray(weights, float) == 0).sum()),
        is_weighted=comparison.weights is not None,
        attributes=[
            Attribute(name, labels, None if at is None else labels[at], estimated is not None)
            for name, labels, _, estimated, at in people.attributes
        ],
        n_levels=0 if people.controls is None else len(people.controls.labels),
        control_names=_column_names(controls),
        quantity=comparison.quantity.lower(),
        are_labels=hard,
        classes=classes,
        positive=classes[positive] if classes and is_one_class else None,
        options=options,
        decision=decision,
        has_own_decisions=decided is not None,
        confidence_level=resampling.confidence_level,
    )
    curves = [] if hard else _curves(comparison, groups, decision.favorable)
    return Findings(scope, groups, distance_table(comparison, *resampling), curves)


def of_attribute(groups: pd.DataFrame, name: Hashable) -> pd.DataFrame:
    return groups[[each == name for each in groups["attribute"]]]  # pandas would unpack a tuple


def is_baseline(rows: pd.DataFrame) -> pd.Series:
    """Flag the group that the gaps of its stratum are measured from."""
    return (rows["gap_low"] == 0) & (rows["gap_high"] == 0)


def clearest_strata(rows: pd.DataFrame) -> list[str]:
    """Rank strata by the gap that noise cannot explain. By the gap itself, tiny ones would lead."""
    sure = np.maximum(rows["gap_low"], -rows["gap_high"]).mask(is_baseline(rows))
    by_stratum = sure.groupby(rows["stratum"], sort=False).max()
    return by_stratum.sort_values(ascending=False, kind="stable").index.tolist()


def _column_names(table: Any) -> list[str]:
    names = getattr(table, "columns", [getattr(table, "name", None)])
    names = table if isinstance(table, Mapping) else names
    return [name for name in names if isinstance(name, str) and name]


def _curves(comparison: Comparison, groups: pd.DataFrame, favorable: str) -> list[Curves]:
    columns, result = comparison.values.T, []
    grids = [_round_grid(values) for values in columns]
    cut_offs = [_cut_offs(values, comparison.weights, favorable) for values in columns]
    for index, name in enumerate(comparison.people.names):
        rows = of_attribute(groups, name)
        panels = {
            panel.terms.stratum_names[panel.stratum] + comparison.column_names[panel.column]: panel
            for panel in comparison.panels
            if panel.attribute == index and len(_large_enough(panel)) > 1
        }
        shown = [stratum for stratum in clearest_strata(rows) if stratum in panels][:MOST_PANELS]
        for stratum, panel in panels.items():
            if stratum not in shown:
                continue
            drawn = _drawn(panel, rows[rows["stratum"] == stratum])
            grid, (cuts, selected) = grids[panel.column], cut_offs[panel.column]
            cdfs = {panel.label(k): panel.samples[k].at(grid) for k in drawn}
            ratios = {}
            if comparison.quantity == "Score" and len(cuts):
                heights = impact_ratios(panel, Cuts(cuts.min(), cuts.max(), favorable), cuts)
                ratios = {panel.label(k): heights[k] for k in drawn}
            result.append(Curves(name, stratum, grid, cdfs, selected, ratios))
    return result


def _large_enough(panel: Panel) -> list[int]:
    return np.flatnonzero(panel.terms.size[panel.stratum, panel.groups] >= SMALL_CELL).tolist()


def _drawn(panel: Panel, rows: pd.DataFrame) -> list[int]:
    """Return the positions of the baseline and of the groups furthest from it."""
    distance = rows["gap"].abs().mask(is_baseline(rows), np.inf)
    of_group = dict(zip(rows["group"], distance, strict=True))
    return sorted(
        sorted(_large_enough(panel), key=lambda k: -of_group[panel.label(k)])[:MOST_CURVES]
    )


def _round_grid(values: np.ndarray) -> np.ndarray:
    """Span all but the extremes with multiples of a round step, so that no point is a row's own."""
    low, high = np.quantile(values, [0.005, 0.995])
    span = (high - low) or np.ptp(values) or abs(high) or 1.0
    steps = 10 ** np.floor(np.log10(span / _GRID_STEPS)) * np.array([1, 2, 2.5, 5, 10, 20])
    step = steps[steps >= span / _GRID_STEPS][0]
    first, last = np.ceil(low / step) - 1, np.ceil(high / step)
    return step * (first + np.arange(last - first + 1))


def _cut_offs(
    values: np.ndarray, weights: np.ndarray | None, favorable: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return cuts that select about 5%, 10% and so on of all rows, and the shares they do."""
    signed = values if favorable == "low" else -values
    edges = quantile_edges(signed, weights, 20)
    selected = np.array([np.average(signed <= edge, weights=weights) for edge in edges])
    return edges if favorable == "low" else np.nextafter(-edges, -np.inf), selected
