"""The page's figures.

Groups' names are not drawn here. Captions and legends are HTML beside the figure, where the browser
wraps them.
"""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from fairipm.audit._charts import Axis, Chart, Style
from fairipm.audit._curves import Curves, Line
from fairipm.audit._scope import Scope
from fairipm.audit._searches import SearchRecord

_RULE_OF_THUMB = 0.8
_COLOURS = [
    *("#1f77b4", "#e66f00", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#555555", "#a5a600", "#17becf"),
]
_DASHES = ["none", "8 3", "2 2.4", "10 2.4 2 2.4"]
_DOT, _DIAMOND = "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0", "M0-7l7 7l-7 7l-7-7z"
_MARKERS = ["", _DOT, "M-3-3h6v6h-6z", "M0-4l4 7h-8z", "M0-4l4 4l-4 4l-4-4z"]
_THIN, _DASHED = Style(width=0.8), Style(dashes="6 3", width=1)
_POINTS = Style(_COLOURS[0], marker=_DOT, width=0)


def line_style(index: int) -> Style:
    """Twenty groups differ in their dashes or markers, and so can be told apart in a grey print."""
    lap, position = divmod(index, len(_DASHES))
    return Style(_COLOURS[index % len(_COLOURS)], _DASHES[position], _MARKERS[lap % len(_MARKERS)])


def drawn_groups(labels: list[Hashable], panels: list[Curves]) -> list[Hashable]:
    return [label for label in labels if any(label in each.cdfs for each in panels)]


def ratio_line(scope: Scope) -> float:
    """Return the ratio that the budget asks for, if there is one such."""
    budget = scope.specification.max_unfairness
    if scope.specification.metric == "ratio" and isinstance(budget, float):
        return round(1 - budget, 12)
    return _RULE_OF_THUMB


def cdfs(lines: dict[Hashable, Line], groups: list[Hashable], scope: Scope, is_wide: bool) -> str:
    grid, threshold = next(iter(lines.values())).x, scope.specification.threshold
    x = Axis.over("Error" if scope.quantity == "loss" else "Score", grid)
    chart = Chart(x, Axis.over("Share at or below", [0, 1], percent=True), is_wide=is_wide)
    if threshold is not None and grid[0] <= threshold <= grid[-1]:
        chart.upright(threshold, _THIN)
    return _with_lines(chart, lines, groups)


def ratios(lines: dict[Hashable, Line], groups: list[Hashable], scope: Scope, is_wide: bool) -> str:
    top = np.nanmax([1, *np.concatenate([line.y for line in lines.values()])])
    x = Axis.over("Share of all rows selected", [0, 1], percent=True)
    chart = Chart(x, Axis.over("Impact ratio", [0, min(top, 2)]), is_wide=is_wide)
    chart.level(ratio_line(scope), _THIN)
    if scope.specification.selection_rate is not None:
        chart.shade(*scope.specification.decision.rate_range)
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
    drawn = search.frontier or {}
    is_relative = isinstance(search.budget, Mapping) and len(set(search.budget.values())) > 1
    name = "unfairness, as a multiple of its budget" if is_relative else "unfairness"
    scores, values, budget = drawn["scores"], drawn["unfairness"], drawn["max_unfairness"]
    bounds = values if drawn.get("bounds") is None else drawn["bounds"]
    x = Axis.over(f"Validation {name}", [0, budget, *values, *bounds])
    chart = Chart(x, Axis.over("Validation score", scores))
    if drawn.get("noise_floor") is not None:
        chart.shade(0, drawn["noise_floor"])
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
