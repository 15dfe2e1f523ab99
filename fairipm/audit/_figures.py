"""The page's figures, as SVG.

Groups' names are not drawn here. Captions and legends are HTML beside the figure, where the browser
wraps them and finds a font for any script.
"""

import io
import warnings
from base64 import b64encode
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from fairipm.audit._curves import Curves, Line
from fairipm.audit._scope import Scope
from fairipm.audit._searches import SearchRecord
from fairipm.plot._frontier import FrontierDisplay
from fairipm.plot._matplotlib import AS_TYPED, pyplot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RULE_OF_THUMB = 0.8
_COLOURS = [
    *("#1f77b4", "#e66f00", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#555555", "#a5a600", "#17becf"),
]
_DASHES = [(), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2)]
# matplotlib's name for each marker, and its outline in a legend.
_MARKERS = [
    ("", ""),
    ("o", "M14 5a4 4 0 1 0 8 0a4 4 0 1 0-8 0"),
    ("s", "M14.5 1.5h7v7h-7z"),
    ("^", "M18 1l4.5 8h-9z"),
    ("D", "M18 0l5 5l-5 5l-5-5z"),
]
_STYLE = {
    "svg.hashsalt": "fairipm",  # by default, ids are random
    "svg.fonttype": "none",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
}


class LineStyle(NamedTuple):
    colour: str
    dashes: tuple[float, ...]
    marker: str
    marker_path: str

    @property
    def dasharray(self) -> str:
        return " ".join(f"{2 * length:g}" for length in self.dashes) or "none"


def line_style(index: int) -> LineStyle:
    """Twenty groups differ in their dashes or markers, and so can be told apart in a grey print."""
    lap, position = divmod(index, len(_DASHES))
    return LineStyle(
        _COLOURS[index % len(_COLOURS)], _DASHES[position], *_MARKERS[lap % len(_MARKERS)]
    )


def drawn_groups(labels: list[Hashable], panels: list[Curves]) -> list[Hashable]:
    return [label for label in labels if any(label in each.cdfs for each in panels)]


def ratio_line(scope: Scope) -> float:
    """Return the ratio that the budget asks for, if there is one such."""
    budget = scope.specification.max_unfairness
    if scope.specification.metric == "ratio" and isinstance(budget, float):
        return round(1 - budget, 12)
    return _RULE_OF_THUMB


@contextmanager
def house_style() -> Iterator[None]:
    """Draw the same figures whatever style the user has set, and then put that style back."""
    with pyplot().style.context(["default", _STYLE]):
        yield


def cdfs(lines: dict[Hashable, Line], groups: list[Hashable], scope: Scope, is_wide: bool) -> str:
    ax, threshold = _axes_with(lines, groups, is_wide), scope.specification.threshold
    grid = next(iter(lines.values())).x
    if threshold is not None and grid[0] <= threshold <= grid[-1]:
        ax.axvline(threshold, color="0.4", linewidth=1, zorder=1)
    xlabel = "Error" if scope.quantity == "loss" else "Score"
    ax.set(xlabel=xlabel, ylabel="Share at or below", ylim=(-0.02, 1.02))
    ax.locator_params(axis="x", nbins=8 if is_wide else 5)
    ax.yaxis.set_major_formatter("{x:.0%}")
    return _source(ax)


def ratios(lines: dict[Hashable, Line], groups: list[Hashable], scope: Scope, is_wide: bool) -> str:
    ax, decision = _axes_with(lines, groups, is_wide), scope.specification.decision
    ax.axhline(ratio_line(scope), color="black", linewidth=0.8, zorder=1)
    if decision.selection_rate is not None:
        ax.axvspan(*decision.rate_range, color="0.5", alpha=0.15, linewidth=2, zorder=0)
    top = np.nanmax([1, *np.concatenate([line.y for line in lines.values()])])
    ax.set(xlabel="Share of all rows selected", xlim=(0, 1))
    ax.set(ylabel="Impact ratio", ylim=(0, min(top, 2) + 0.05))
    ax.xaxis.set_major_formatter("{x:.0%}")
    return _source(ax)


def calibration(lines: dict[Hashable, Line]) -> str:
    ax = _axes_with(lines, list(lines), is_wide=True)
    start = next(iter(lines.values())).x[0]
    ax.axline((start, start), slope=1, color="black", linewidth=0.8, zorder=1)
    ax.set(xlabel="Predicted", ylabel="Observed")
    return _source(ax)


def periods(table: pd.DataFrame, labels: list[str], name: str, is_ratio: bool) -> str:
    shown = table[["value", "ci_low", "ci_high", "budget"]]
    value, low, high, budget = (1 - shown if is_ratio else shown).to_numpy().T
    ax, positions = _axes(is_wide=True), np.arange(len(labels))
    ax.vlines(positions, low, high, color=_COLOURS[0], linewidth=1.2)
    ax.plot(positions, value, "o", color=_COLOURS[0], ms=4)
    fails = (table["verdict"] == "fails").to_numpy()
    ax.plot(positions[fails], value[fails], "X", color="#aa1111", ms=9)
    if not np.isnan(budget[0]):
        ax.axhline(budget[0], color="black", linewidth=1, linestyle="--")
    step = 1 + len(labels) // 16
    ticks = [label[:16] for label in labels[::step]]
    ax.set_xticks(positions[::step], ticks, rotation=30, ha="right", **AS_TYPED)
    ax.set_ylabel(name)
    with warnings.catch_warnings():  # the browser draws the text, and has its own fonts
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return _source(ax)


def frontier(search: SearchRecord) -> str:
    is_relative = isinstance(search.budget, Mapping) and len(set(search.budget.values())) > 1
    name = "unfairness, as a multiple of its budget" if is_relative else "unfairness"
    arguments = dict(search.frontier or {})
    arguments.update(score_name="score", unfairness_name=name)
    return _source(FrontierDisplay(**arguments).plot(_axes(is_wide=True)).ax_)


def _axes(is_wide: bool) -> "Axes":
    # A bare Figure, unlike pyplot's, opens no window and is not shown again by a notebook.
    return pyplot().Figure((7, 2.6) if is_wide else (3.5, 2.1), layout="constrained").add_subplot()


def _axes_with(lines: dict[Hashable, Line], groups: list[Hashable], is_wide: bool) -> "Axes":
    ax = _axes(is_wide)
    for group, (x, y) in lines.items():
        style = line_style(groups.index(group))
        marker = style.marker or ("." if len(x) <= 10 else "")
        shape = {"linestyle": (0, style.dashes), "marker": marker, "markevery": 1 + len(x) // 12}
        ax.plot(x, y, color=style.colour, linewidth=1.5, ms=4, **shape)  # type: ignore[arg-type]
    return ax


def _source(ax: "Axes") -> str:
    """Return an image's address. Inline, the SVG would restyle the page and share its ids."""
    buffer = io.BytesIO()
    unsigned = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    ax.figure.savefig(buffer, format="svg", metadata=unsigned)  # type: ignore[union-attr]
    svg = buffer.getvalue()
    svg = svg[svg.index(b"<svg") :]  # without the doctype, which names a file on the web
    return f"data:image/svg+xml;base64,{b64encode(svg).decode()}"
