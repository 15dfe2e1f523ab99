"""The page's figures: curves at points that are no row's own value, drawn as SVG.

matplotlib draws by settings that the whole process shares, which a page must neither depend on nor
change. Groups' names are HTML beside a figure, where the browser wraps them.
"""

from base64 import b64encode
from collections.abc import Hashable, Iterable
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairipm._data.strata import quantile_edges
from fairipm._data.terms import SMALL_CELL
from fairipm._measure.cdfs import Cuts, Panel, cut_at
from fairipm._measure.comparison import Comparison
from fairipm._measure.rule import Rule
from fairipm._objective.losses import Masses
from fairipm.audit._findings import clearest_strata, of_attribute
from fairipm.audit._searches import SearchRecord
from fairipm.metrics._contrasts import overall_cells

MOST_CURVES = 20  # in each panel
_MOST_PANELS = 6  # for each attribute
_GRID_STEPS = 40
_FEWEST_IN_BAND = 30  # rows of a group behind a point of its calibration curve
_COLOURS = [
    *("#1f77b4", "#e66f00", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#555555", "#a5a600", "#17becf"),
]
_DASHES = ["none", "8 3", "2 2.4", "10 2.4 2 2.4"]
_DOT, _DIAMOND = "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0", "M0-7l7 7l-7 7l-7-7z"
_MARKERS = ["", _DOT, "M-3-3h6v6h-6z", "M0-4l4 7h-8z", "M0-4l4 4l-4 4l-4-4z"]


class Style(NamedTuple):
    colour: str = "#000"
    dashes: str = "none"
    marker: str = ""  # an outline around the origin
    width: float = 1.5  # of the line, or 0 for markers alone


class Axis(NamedTuple):
    label: str
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def over(cls, label: str, values: ArrayLike, *, percent: bool = False) -> "Axis":
        """Span the values, with a few round ticks."""
        finite = np.asarray(values, dtype=float)[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
        margin = 0.03 * ((high - low) or abs(high) or 1)
        low, high = low - margin, high + margin
        step = round_step(high - low, 6)
        places = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)
        ticks = {at: f"{at:z.0%}" if percent else f"{at:z,.8g}" for at in places}
        return cls(label, low, high, ticks)


def round_step(span: float, most_steps: int) -> float:
    """Return the smallest round number that covers a span in so many steps."""
    steps = 10 ** np.floor(np.log10(span / most_steps)) * np.array([1, 2, 2.5, 5, 10, 20])
    return steps[steps >= span / most_steps][0]


class Chart:
    def __init__(self, x: Axis, y: Axis, *, is_wide: bool = True) -> None:
        self.x, self.y = x, y
        width, height = (660, 240) if is_wide else (330, 200)
        left = 28 + 6.5 * max(map(len, y.ticks.values()))
        self._across, self._up = (left, width - 24), (height - 40, 8)
        self._root = Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.attrib |= {"viewBox": f"0 0 {width} {height}", "style": "font: 11px sans-serif"}
        for at, text in x.ticks.items():
            self.upright(at, Style("#ebebeb", width=1))
            self._text(text, self._place(at, y.low)[0], height - 25, "middle")
        for at, text in y.ticks.items():
            self.level(at, Style("#ebebeb", width=1))
            self._text(text, left - 5, self._place(x.low, at)[1] + 4, "end")
        self.line([x.low, x.low, x.high], [y.high, y.low, y.low], Style(width=0.8))
        self._text(x.label, sum(self._across) / 2, height - 6, "middle")
        self._text(y.label, -sum(self._up) / 2, 12, "middle").set("transform", "rotate(-90)")

    def line(self, x: Iterable[float], y: Iterable[float], style: Style, every: int = 1) -> None:
        """Join the points that are known, and give every few of them the style's marker."""
        places = [self._place(*point) for point in zip(x, y, strict=True)]
        points = [f"{a:.1f},{b:.1f}" for a, b in places if np.isfinite([a, b]).all()]
        stroke = {"stroke-width": str(style.width), "stroke-dasharray": style.dashes}
        line = SubElement(self._root, "polyline", stroke, fill="none", stroke=style.colour)
        line.set("points", " ".join(points))
        for point in points[::every] if style.marker else []:
            place = f"translate({point})"
            SubElement(self._root, "path", d=style.marker, fill=style.colour, transform=place)

    def level(self, y: float, style: Style) -> None:
        self.line([self.x.low, self.x.high], [y, y], style)

    def upright(self, x: float, style: Style) -> None:
        self.line([x, x], [self.y.low, self.y.high], style)

    def shade(self, low: float, high: float) -> None:
        (left, bottom), (right, top) = self._place(low, self.y.low), self._place(high, self.y.high)
        outline = f"M{left - 1:.1f} {top}H{right + 1:.1f}V{bottom}H{left - 1:.1f}z"
        SubElement(self._root, "path", d=outline, fill="#808080", opacity="0.18")

    def source(self) -> str:
        """Return an image's address, so that the chart's text is no part of the page's."""
        svg = tostring(self._root)
        return f"data:image/svg+xml;base64,{b64encode(svg).decode()}"

    def _place(self, x: float, y: float) -> tuple[float, float]:
        across = np.interp(x, [self.x.low, self.x.high], self._across)
        return across, np.interp(y, [self.y.low, self.y.high], self._up)

    def _text(self, text: str, x: float, y: float, anchor: str) -> Element:
        place = {"text-anchor": anchor, "x": f"{x:.1f}", "y": f"{y:.1f}"}
        element = SubElement(self._root, "text", place)
        element.text = "".join(filter(str.isprintable, text))
        return element


_THIN, _DASHED = Style(width=0.8), Style(dashes="6 3", width=1)
_POINTS = Style(_COLOURS[0], marker=_DOT, width=0)


class Line(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Curves(NamedTuple):
    """One attribute in one stratum. Each mapping goes from a group to its line."""

    attribute: Hashable
    place: str
    cdfs: dict[Hashable, Line]
    ratios: dict[Hashable, Line]  # against the share of all rows that each cut-off selects


def make_curves(comparison: Comparison, groups: pd.DataFrame) -> list[Curves]:
    columns, favorable, result = comparison.values.T, comparison.rule.favorable, []
    grids = [_round_grid(values) for values in columns]
    cut_offs = [_cut_offs(values, comparison.weights, favorable) for values in columns]
    for index, name in enumerate(comparison.encoded.names):
        if comparison.terms[index].by_pair:  # a group's curve would depend on its partner
            continue
        cells = of_attribute(groups, name)
        names, drawable = comparison.column_names, _drawable(comparison, index)
        panels = {p.terms.stratum_names[p.stratum] + names[p.column]: p for p in drawable}
        shown = [stratum for stratum in clearest_strata(cells) if stratum in panels][:_MOST_PANELS]
        for stratum in sorted(shown, key=list(panels).index):
            panel = panels[stratum]
            drawn = _drawn(panel, cells[cells["stratum"] == stratum])
            grid, (cuts, selected) = grids[panel.column], cut_offs[panel.column]
            cdfs = {panel.label(k): Line(grid, panel.samples[k].at(grid)) for k in drawn}
            ratios = _ratio_lines(panel, cuts, favorable) if comparison.quantity == "Score" else {}
            lines = {panel.label(k): Line(selected, ratios[k]) for k in drawn if k in ratios}
            place = comparison.place(panel.terms, panel.stratum, panel.column)
            result.append(Curves(name, place, cdfs, lines))
    return result


def lowest_ratios(model: Comparison, baseline: Comparison) -> dict[Hashable, dict[str, Line]]:
    new, old = _lowest_ratio_curves(model), _lowest_ratio_curves(baseline)
    return {name: {"baseline": old[name], "model": new[name]} for name in new if name in old}


def _lowest_ratio_curves(comparison: Comparison) -> dict[Hashable, Line]:
    """Return each attribute's lowest ratio at each cut-off, over its groups and strata."""
    if comparison.quantity != "Score" or len(comparison.column_names) > 1:
        return {}
    favorable = comparison.rule.favorable
    cuts, selected = _cut_offs(comparison.values[:, 0], comparison.weights, favorable)
    lines = {}
    for index, name in enumerate(comparison.encoded.names):
        by_panel = (_ratio_lines(panel, cuts, favorable) for panel in _drawable(comparison, index))
        if ratios := [line for each in by_panel for line in each.values()]:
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
        is_drawn &= cell.n_people >= SMALL_CELL
        if is_drawn.any() and len(result.setdefault(terms.attribute.name, {})) < MOST_CURVES:
            predicted, observed = (
                np.bincount(band, shares * each[cell.rows])[is_drawn] / mass[is_drawn]
                for each in (scores, truth)
            )
            result[terms.attribute.name][cell.label] = Line(predicted, observed)
    return result


def _drawable(comparison: Comparison, attribute: int) -> list[Panel]:
    own = (panel for panel in comparison.panels if panel.attribute == attribute)
    return [panel for panel in own if len(_large_enough(panel)) > 1 and not panel.is_unbalanced]


def _large_enough(panel: Panel) -> list[int]:
    sizes = panel.terms.n_people[panel.stratum, panel.groups]
    return np.flatnonzero(sizes >= SMALL_CELL).tolist()


def _drawn(panel: Panel, cells: pd.DataFrame) -> list[int]:
    """Return the positions of the reference and of the groups furthest from it."""
    distance = cells["gap"].abs().mask(cells["is_reference"], np.inf)
    of_group = dict(zip(cells["group"], distance, strict=True))
    furthest_first = sorted(_large_enough(panel), key=lambda k: -of_group[panel.label(k)])
    return sorted(furthest_first[:MOST_CURVES])


def _ratio_lines(panel: Panel, cuts: np.ndarray, favorable: str) -> dict[int, np.ndarray]:
    """A small group is no reference here, since its rows would show in every other's curve."""
    large = _large_enough(panel)
    if not len(cuts) or panel.reference not in (None, *large):
        return {}
    ratios = panel.ratios(Cuts(cuts.min(), cuts.max(), favorable), cuts, large)
    return dict(zip(large, ratios, strict=True))


def _round_grid(values: np.ndarray) -> np.ndarray:
    """Span all but the extremes with multiples of a round step, so that no point is a row's own."""
    low, high = np.quantile(values, [0.005, 0.995])
    span = (high - low) or np.ptp(values) or abs(high) or 1.0
    step = round_step(span, _GRID_STEPS)
    first, last = np.ceil(low / step) - 1, np.ceil(high / step)
    return step * (first + np.arange(last - first + 1))


def _cut_offs(values: np.ndarray, weights: Masses, favorable: str) -> tuple[np.ndarray, np.ndarray]:
    """Return cuts that select about 5%, 10% and so on of all rows, and the shares they do."""
    cuts, selected = cut_at(values, weights, np.arange(1, 20) / 20, favorable)
    first = np.unique(selected, return_index=True)[1]
    first = first[selected[first] < 1]
    return cuts[first], selected[first]


def line_style(index: int) -> Style:
    """Twenty groups differ in their dashes or markers, and so can be told apart in a grey print."""
    lap, position = divmod(index, len(_DASHES))
    return Style(_COLOURS[index % len(_COLOURS)], _DASHES[position], _MARKERS[lap % len(_MARKERS)])


def drawn_groups(labels: list[Hashable], panels: list[Curves]) -> list[Hashable]:
    return [label for label in labels if any(label in each.cdfs for each in panels)]


def cdfs(lines: dict[Hashable, Line], groups: list[Hashable], rule: Rule, is_wide: bool) -> str:
    grid, threshold = next(iter(lines.values())).x, rule.fixed_threshold
    x = Axis.over("Error" if rule.criterion == "risk_parity" else "Score", grid)
    chart = Chart(x, Axis.over("Share at or below", [0, 1], percent=True), is_wide=is_wide)
    if threshold is not None and grid[0] <= threshold <= grid[-1]:
        chart.upright(threshold, _THIN)
    return _with_lines(chart, lines, groups)


def ratios(
    lines: dict[Hashable, Line], groups: list[Hashable], rule: Rule, level: float, is_wide: bool
) -> str:
    top = np.nanmax([1, *np.concatenate([line.y for line in lines.values()])])
    x = Axis.over("Share of all rows selected", [0, 1], percent=True)
    chart = Chart(x, Axis.over("Impact ratio", [0, min(top, 2)]), is_wide=is_wide)
    chart.level(level, _THIN)
    if rule.selection_rate is not None:
        chart.shade(*rule.rate_range)
    return _with_lines(chart, lines, groups)


def calibration(lines: dict[Hashable, Line]) -> str:
    predicted, observed = np.hstack(list(lines.values()))
    ends = [predicted.min(), predicted.max()]
    chart = Chart(Axis.over("Predicted", ends), Axis.over("Observed", [*ends, *observed]))
    chart.line(ends, ends, _THIN)
    return _with_lines(chart, lines, list(lines))


def periods(table: pd.DataFrame, labels: list[str], name: str, is_ratio: bool) -> str:
    shown = table[["value", "ci_low", "ci_high", "budget"]].to_numpy()
    shown = 1 - shown if is_ratio else shown
    step = 1 + len(labels) * min(max(map(len, labels)), 16) // 75
    ticks = {float(k): labels[k][:16] for k in range(0, len(labels), step)}
    chart = Chart(Axis("", -0.5, len(labels) - 0.5, ticks), Axis.over(name, shown))
    for k, (verdict, (value, low, high, _)) in enumerate(zip(table["verdict"], shown, strict=True)):
        chart.line([k, k], [low, high], Style(_COLOURS[0]))
        chart.line([k], [value], Style("#a11", marker=_DIAMOND) if verdict == "fails" else _POINTS)
    chart.level(shown[0, -1], _DASHED)
    return chart.source()


def frontier(search: SearchRecord) -> str:
    drawn = search.frontier
    assert drawn is not None
    name = "unfairness" + drawn.unfairness_name.partition(")")[2]
    scores, values = np.array(drawn.scores), np.array(drawn.unfairness)
    budget = drawn.max_unfairness or 0
    bounds = values if drawn.bounds is None else drawn.bounds
    x = Axis.over(f"Validation {name}", [0, budget, *values, *bounds])
    lowest = [] if drawn.lowest_score is None else [drawn.lowest_score]
    chart = Chart(x, Axis.over("Validation score", [*scores, *lowest]))
    if drawn.noise_floor is not None:
        chart.shade(0, drawn.noise_floor)
    if lowest:
        chart.level(lowest[0], _DASHED)
    else:
        chart.upright(budget, _DASHED)
    for score, value, bound in zip(scores, values, bounds, strict=True):
        chart.line([value, bound], [score, score], Style("#666", "2 2"))
    chart.line(values, scores, _POINTS)
    best = [search.best_index]
    chart.line(values[best], scores[best], Style(_COLOURS[1], marker=_DIAMOND))
    return chart.source()


def _with_lines(chart: Chart, lines: dict[Hashable, Line], groups: list[Hashable]) -> str:
    for group, (x, y) in lines.items():
        style = line_style(groups.index(group))
        marker = style.marker or (_DOT if len(x) <= 10 else "")
        chart.line(x, y, style._replace(marker=marker), every=1 + len(x) // 12)
    return chart.source()
