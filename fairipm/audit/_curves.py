"""The heights of the page's curves, at points that are no row's own value."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.cell_checks import SMALL_CELL
from fairipm._data.strata import quantile_edges
from fairipm.audit._charts import round_step
from fairipm.audit._highlights import clearest_strata, of_attribute
from fairipm.metrics._cells import overall_cells
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._decision import Cuts
from fairipm.metrics._panel import Panel

MOST_CURVES = 20  # in each panel
_MOST_PANELS = 6  # for each attribute
_GRID_STEPS = 40
_FEWEST_IN_BAND = 30  # rows of a group behind a point of its calibration curve


class Line(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Curves(NamedTuple):
    """One attribute in one stratum. Each mapping goes from a group to its line."""

    attribute: Hashable
    place: str
    cdfs: dict[Hashable, Line]
    ratios: dict[Hashable, Line]  # against the share of all rows that each cut-off selects


def make_curves(comparison: Comparison, groups: pd.DataFrame, favorable: str) -> list[Curves]:
    columns, result = comparison.values.T, []
    grids = [_round_grid(values) for values in columns]
    cut_offs = [_cut_offs(values, comparison.weights, favorable) for values in columns]
    for index, name in enumerate(comparison.encoded.names):
        cells = of_attribute(groups, name)
        panels = {
            panel.terms.stratum_names[panel.stratum] + comparison.column_names[panel.column]: panel
            for panel in comparison.panels
            if panel.attribute == index and len(_large_enough(panel)) > 1
        }
        shown = [stratum for stratum in clearest_strata(cells) if stratum in panels][:_MOST_PANELS]
        for stratum in sorted(shown, key=list(panels).index):
            panel = panels[stratum]
            drawn = _drawn(panel, cells[cells["stratum"] == stratum])
            grid, (cuts, selected) = grids[panel.column], cut_offs[panel.column]
            cdfs = {panel.label(k): Line(grid, panel.samples[k].at(grid)) for k in drawn}
            ratios = _ratios(panel, cuts, favorable) if comparison.quantity == "Score" else {}
            lines = {panel.label(k): Line(selected, ratios[k]) for k in drawn if k in ratios}
            place = comparison.place(panel.terms, panel.stratum, panel.column)
            result.append(Curves(name, place, cdfs, lines))
    return result


def lowest_ratio_curves(comparison: Comparison, favorable: str) -> dict[Hashable, Line]:
    """Return each attribute's lowest ratio at each cut-off, over its groups and strata."""
    if comparison.quantity != "Score" or len(comparison.column_names) > 1:
        return {}
    cuts, selected = _cut_offs(comparison.values[:, 0], comparison.weights, favorable)
    lines = {}
    for index, name in enumerate(comparison.encoded.names):
        panels = [
            p for p in comparison.panels if p.attribute == index and len(_large_enough(p)) > 1
        ]
        ratios = [line for panel in panels for line in _ratios(panel, cuts, favorable).values()]
        if ratios:
            lines[name] = Line(selected, np.fmin.reduce(ratios))
    return lines


def calibration_curves(comparison: Comparison) -> dict[Hashable, dict[Hashable, Line]]:
    """Return each group's mean outcome against its mean score, in the deciles of all scores."""
    predictions = comparison.predictions
    scores = predictions.scores_of(predictions.positive)
    truth = predictions.truth_of(predictions.positive)
    bands = np.searchsorted(quantile_edges(scores, comparison.weights, 10), scores)
    result: dict[Hashable, dict[Hashable, Line]] = {}
    for terms, whole in overall_cells(comparison):
        cell = whole.among(comparison.known)
        band, shares = bands[cell.rows], cell.shares
        mass, squares = np.bincount(band, shares), np.bincount(band, shares**2)
        is_drawn = (mass > 0) & (mass**2 >= _FEWEST_IN_BAND * squares)
        if is_drawn.any() and len(result.setdefault(terms.attribute.name, {})) < MOST_CURVES:
            predicted, observed = (
                np.bincount(band, shares * each[cell.rows])[is_drawn] / mass[is_drawn]
                for each in (scores, truth)
            )
            result[terms.attribute.name][cell.label] = Line(predicted, observed)
    return result


def _large_enough(panel: Panel) -> list[int]:
    return np.flatnonzero(panel.terms.size[panel.stratum, panel.groups] >= SMALL_CELL).tolist()


def _drawn(panel: Panel, cells: pd.DataFrame) -> list[int]:
    """Return the positions of the reference and of the groups furthest from it."""
    distance = cells["gap"].abs().mask(cells["is_reference"], np.inf)
    of_group = dict(zip(cells["group"], distance, strict=True))
    furthest_first = sorted(_large_enough(panel), key=lambda k: -of_group[panel.label(k)])
    return sorted(furthest_first[:MOST_CURVES])


def _ratios(panel: Panel, cuts: np.ndarray, favorable: str) -> dict[int, np.ndarray]:
    """A small group is no reference here, since its rows would show in every other's curve."""
    large = _large_enough(panel)
    if not len(cuts) or panel.reference not in (None, *large):
        return {}
    rule = Cuts(cuts.min(), cuts.max(), favorable)
    rates = {k: rule.rates(panel.samples[k].at(cuts)) for k in large}
    highest = np.max(list(rates.values()), axis=0)
    base = highest if panel.reference is None else rates[panel.reference]
    return {k: rate / np.where(base > 0, base, np.nan) for k, rate in rates.items()}


def _round_grid(values: np.ndarray) -> np.ndarray:
    """Span all but the extremes with multiples of a round step, so that no point is a row's own."""
    low, high = np.quantile(values, [0.005, 0.995])
    span = (high - low) or np.ptp(values) or abs(high) or 1.0
    step = round_step(span, _GRID_STEPS)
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
