"""The page's figures. Each `draw_` function returns the address of an image.

Groups' names are HTML beside a figure, where the browser wraps them.
"""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from fairipm._measure.rule import Rule
from fairipm.audit._chart import THIN, Axis, Chart, Style
from fairipm.audit._curves import Line
from fairipm.audit._periods import period_text
from fairipm.plot._frontier import FrontierDisplay

_COLOURS = [
    "#1f77b4",
    "#e66f00",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#e377c2",
    "#555555",
    "#a5a600",
    "#17becf",
]
_DASHES = ["none", "8 3", "2 2.4", "10 2.4 2 2.4"]
_DOT = "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0"
_SQUARE = "M-3-3h6v6h-6z"
_TRIANGLE = "M0-4l4 7h-8z"
_SMALL_DIAMOND = "M0-4l4 4l-4 4l-4-4z"
_LARGE_DIAMOND = "M0-7l7 7l-7 7l-7-7z"
_MARKERS = ["", _DOT, _SQUARE, _TRIANGLE, _SMALL_DIAMOND]

_DASHED = Style(dashes="6 3", width=1)
_DOTTED = Style("#666", dashes="2 2")
_INTERVAL = Style(_COLOURS[0])
_POINTS = Style(_COLOURS[0], marker=_DOT, width=0)
_FAILED = Style("#a11", marker=_LARGE_DIAMOND)
_CHOSEN = Style(_COLOURS[1], marker=_LARGE_DIAMOND)

_FEW_POINTS = 10  # A line with no more points than this always has markers.
_MOST_MARKERS = 12  # on a line
_HIGHEST_RATIO = 2  # at which the axis of impact ratios ends
_LONGEST_TICK = 16  # characters of a period's label
_CHARACTERS_ACROSS = 75  # of all the labels on the axis of periods


def line_style(index: int) -> Style:
    """Return a group's style. Twenty differ in dashes or markers, for the sake of a grey print."""
    lap, position = divmod(index, len(_DASHES))
    return Style(_COLOURS[index % len(_COLOURS)], _DASHES[position], _MARKERS[lap % len(_MARKERS)])


def draw_cdfs(
    lines: dict[Hashable, Line], legend: list[Hashable], rule: Rule, is_wide: bool
) -> str:
    grid = next(iter(lines.values())).x  # All the lines share it.
    x = Axis.over("Error" if rule.criterion == "risk_parity" else "Score", grid)
    y = Axis.over("Share at or below", [0, 1], percent=True)
    chart = Chart(x, y, is_wide=is_wide)
    threshold = rule.fixed_threshold
    if threshold is not None and grid[0] <= threshold <= grid[-1]:
        chart.vertical(threshold, THIN)
    _add_lines(chart, lines, legend)
    return chart.source()


def draw_ratios(
    lines: dict[Hashable, Line],
    legend: list[Hashable],
    rule: Rule,
    ratio_line: float,
    is_wide: bool,
) -> str:
    highest = np.nanmax([1, *np.concatenate([line.y for line in lines.values()])])
    x = Axis.over("Share of all rows selected", [0, 1], percent=True)
    y = Axis.over("Impact ratio", [0, min(highest, _HIGHEST_RATIO)])
    chart = Chart(x, y, is_wide=is_wide)
    chart.horizontal(ratio_line, THIN)
    if rule.selection_rate is not None:
        chart.shade(*rule.rate_range)
    _add_lines(chart, lines, legend)
    return chart.source()


def draw_calibration(lines: dict[Hashable, Line]) -> str:
    predicted = np.concatenate([line.x for line in lines.values()])
    observed = np.concatenate([line.y for line in lines.values()])
    ends = [predicted.min(), predicted.max()]
    chart = Chart(Axis.over("Predicted", ends), Axis.over("Observed", [*ends, *observed]))
    chart.line(ends, ends, THIN)
    _add_lines(chart, lines, list(lines))
    return chart.source()


def draw_periods(table: pd.DataFrame, metric_title: str, is_ratio: bool) -> str:
    shown = table[["value", "ci_low", "ci_high", "budget"]].to_numpy()
    if is_ratio:
        shown = 1 - shown
    chart = Chart(_axis_of_periods(table["period"]), Axis.over(metric_title, shown))
    for position, verdict in enumerate(table["verdict"]):
        value, low, high, _ = shown[position]
        chart.line([position, position], [low, high], _INTERVAL)
        chart.line([position], [value], _FAILED if verdict == "fails" else _POINTS)
    budget = shown[0, -1]
    chart.horizontal(budget, _DASHED)
    return chart.source()


def draw_frontier(frontier: FrontierDisplay, best_index: int) -> str:
    scores = np.array(frontier.scores)
    unfairness = np.array(frontier.unfairness)
    budget = frontier.max_unfairness or 0
    bounds = unfairness if frontier.bounds is None else frontier.bounds
    # The display's own label names the metric in brackets, and the page keeps only what follows.
    _, _, remark = frontier.unfairness_name.partition(")")
    x = Axis.over(f"Validation unfairness{remark}", [0, budget, *unfairness, *bounds])
    heights = list(scores)
    if frontier.lowest_score is not None:
        heights.append(frontier.lowest_score)
    chart = Chart(x, Axis.over("Validation score", heights))

    if frontier.noise_floor is not None:
        chart.shade(0, frontier.noise_floor)
    if frontier.lowest_score is None:
        chart.vertical(budget, _DASHED)
    else:
        chart.horizontal(frontier.lowest_score, _DASHED)
    for score, value, bound in zip(scores, unfairness, bounds, strict=True):
        chart.line([value, bound], [score, score], _DOTTED)
    chart.line(unfairness, scores, _POINTS)
    chart.line([unfairness[best_index]], [scores[best_index]], _CHOSEN)
    return chart.source()


def _axis_of_periods(periods: pd.Series) -> Axis:
    """Return an axis with a place for each period, and as many of their labels as fit."""
    labels = [period_text(period)[:_LONGEST_TICK] for period in periods]
    step = 1 + len(labels) * max(map(len, labels)) // _CHARACTERS_ACROSS
    ticks = {float(position): labels[position] for position in range(0, len(labels), step)}
    return Axis("", -0.5, len(labels) - 0.5, ticks)


def _add_lines(chart: Chart, lines: dict[Hashable, Line], legend: list[Hashable]) -> None:
    """Draw each line in the style of its place in the legend."""
    for label, (x, y) in lines.items():
        style = line_style(legend.index(label))
        if not style.marker and len(x) <= _FEW_POINTS:
            style = style._replace(marker=_DOT)
        chart.line(x, y, style, every=1 + len(x) // _MOST_MARKERS)
