"""The numbers behind the page's curves, taken at points that are no row's own value."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.strata import quantile_edges
from fairipm._data.terms import SMALL_CELL
from fairipm._measure.cdfs import Cuts, Panel, cut_at
from fairipm._measure.comparison import Comparison
from fairipm._objective.losses import RowWeights
from fairipm.audit._attributes import clearest_strata, of_attribute
from fairipm.audit._chart import round_step
from fairipm.metrics._contrasts import overall_cells

MOST_CURVES = 20  # in each panel
_MOST_PANELS = 6  # for each attribute
_GRID_STEPS = 40
_GRID_QUANTILES = 0.005, 0.995
_RATE_STEPS = 20  # between selecting nobody and everybody
_CALIBRATION_BANDS = 10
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


def group_curves(comparison: Comparison, groups: pd.DataFrame) -> list[Curves]:
    """Return the groups' CDFs and impact ratios, in the clearest strata of each attribute."""
    favorable = comparison.rule.favorable
    grids = [_round_grid(values) for values in comparison.values.T]
    cut_offs = [_cut_offs(values, comparison.weights, favorable) for values in comparison.values.T]
    curves = []
    for index, name in enumerate(comparison.encoded.names):
        if comparison.terms[index].by_pair:  # A group's curve would depend on its partner.
            continue
        cells = of_attribute(groups, name)
        for stratum, panel in _clearest_panels(comparison, index, cells).items():
            drawn = _drawn_groups(panel, cells[cells["stratum"] == stratum])
            grid = grids[panel.column]
            cuts, shares = cut_offs[panel.column]
            cdfs = {
                panel.label(group): Line(grid, panel.samples[group].at(grid)) for group in drawn
            }
            ratios = _ratios(panel, cuts, favorable) if comparison.quantity == "Score" else {}
            ratio_lines = {
                panel.label(group): Line(shares, ratios[group])
                for group in drawn
                if group in ratios
            }
            place = comparison.place(panel.terms, panel.stratum, panel.column)
            curves.append(Curves(name, place, cdfs, ratio_lines))
    return curves


def lowest_ratio_curves(comparison: Comparison) -> dict[Hashable, Line]:
    """Return each attribute's lowest ratio at each cut-off, over its groups and strata."""
    if comparison.quantity != "Score" or len(comparison.column_names) > 1:
        return {}
    favorable = comparison.rule.favorable
    cuts, shares = _cut_offs(comparison.values[:, 0], comparison.weights, favorable)
    lines = {}
    for index, name in enumerate(comparison.encoded.names):
        ratios: list[np.ndarray] = []
        for panel in _drawable_panels(comparison, index):
            ratios.extend(_ratios(panel, cuts, favorable).values())
        if ratios:
            lines[name] = Line(shares, np.fmin.reduce(ratios))
    return lines


def calibration_curves(comparison: Comparison) -> dict[Hashable, dict[Hashable, Line]]:
    """Return each group's mean outcome against its mean score, in the deciles of all scores."""
    predictions = comparison.predictions
    scores = predictions.scores_of(predictions.positive)
    truth = predictions.truth_of(predictions.positive)
    edges = quantile_edges(scores, comparison.weights, _CALIBRATION_BANDS)
    all_bands = np.searchsorted(edges, scores)
    curves: dict[Hashable, dict[Hashable, Line]] = {}
    for terms, whole in overall_cells(comparison):
        cell = whole.among(comparison.known)
        bands = all_bands[cell.rows]
        mass = np.bincount(bands, cell.shares)
        squares = np.bincount(bands, cell.shares**2)
        # A band's effective number of rows is its mass squared, over its sum of squares.
        is_drawn = (mass > 0) & (mass**2 >= _FEWEST_IN_BAND * squares)
        if cell.n_people < SMALL_CELL or not is_drawn.any():
            continue
        lines = curves.setdefault(terms.attribute.name, {})
        if len(lines) < MOST_CURVES:
            predicted = np.bincount(bands, cell.shares * scores[cell.rows])[is_drawn]
            observed = np.bincount(bands, cell.shares * truth[cell.rows])[is_drawn]
            lines[cell.label] = Line(predicted / mass[is_drawn], observed / mass[is_drawn])
    return curves


def _clearest_panels(
    comparison: Comparison, attribute: int, cells: pd.DataFrame
) -> dict[str, Panel]:
    """Return the panels with the clearest gaps, in their own order, by the name of the stratum."""
    panels = {}
    for panel in _drawable_panels(comparison, attribute):
        stratum = panel.terms.stratum_names[panel.stratum] + comparison.column_names[panel.column]
        panels[stratum] = panel
    ranked = [stratum for stratum in clearest_strata(cells) if stratum in panels]
    return {stratum: panel for stratum, panel in panels.items() if stratum in ranked[:_MOST_PANELS]}


def _drawable_panels(comparison: Comparison, attribute: int) -> list[Panel]:
    own = [panel for panel in comparison.panels if panel.attribute == attribute]
    return [panel for panel in own if len(_large_groups(panel)) > 1 and not panel.is_unbalanced]


def _large_groups(panel: Panel) -> list[int]:
    """Return the positions of the groups that have enough people to be drawn."""
    sizes = panel.terms.n_people[panel.stratum, panel.groups]
    return np.flatnonzero(sizes >= SMALL_CELL).tolist()


def _drawn_groups(panel: Panel, cells: pd.DataFrame) -> list[int]:
    """Return the positions of the reference and of the groups furthest from it."""
    distances = cells["gap"].abs().mask(cells["is_reference"], np.inf)
    distance_of = dict(zip(cells["group"], distances, strict=True))
    furthest_first = sorted(
        _large_groups(panel), key=lambda group: -distance_of[panel.label(group)]
    )
    return sorted(furthest_first[:MOST_CURVES])


def _ratios(panel: Panel, cuts: np.ndarray, favorable: str) -> dict[int, np.ndarray]:
    """Return each large group's impact ratio at each cut.

    A small group is no reference here, since its rows would show in every other's curve.
    """
    large = _large_groups(panel)
    is_reference_small = panel.reference is not None and panel.reference not in large
    if len(cuts) == 0 or is_reference_small:
        return {}
    ratios = panel.ratios(Cuts(cuts.min(), cuts.max(), favorable), cuts, large)
    return dict(zip(large, ratios, strict=True))


def _round_grid(values: np.ndarray) -> np.ndarray:
    """Span all but the extremes with multiples of a round step, so that no point is a row's own."""
    low, high = np.quantile(values, _GRID_QUANTILES)
    span = high - low
    if span == 0:  # Nearly all of the values are tied, or all of them are.
        span = np.ptp(values) or abs(high) or 1.0
    step = round_step(span, _GRID_STEPS)
    first = np.ceil(low / step) - 1
    last = np.ceil(high / step)
    return step * (first + np.arange(last - first + 1))


def _cut_offs(
    values: np.ndarray, weights: RowWeights, favorable: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return cuts that select about 5%, 10% and so on of all rows, and the shares they do."""
    rates = np.arange(1, _RATE_STEPS) / _RATE_STEPS
    cuts, shares = cut_at(values, weights, rates, favorable)
    _, distinct = np.unique(shares, return_index=True)
    distinct = distinct[shares[distinct] < 1]
    return cuts[distinct], shares[distinct]
