"""The page's figures, as SVG.

None of the user's text is drawn here. Names and legends are HTML beside the figure, where the
browser wraps them and finds a font for any script.
"""

import io
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fairipm.audit._curves import Curves
from fairipm.audit._html import Html, tag
from fairipm.audit._numbers import Scope
from fairipm.audit._words import RULE_OF_THUMB
from fairipm.plot._frontier import FrontierDisplay
from fairipm.plot._matplotlib import pyplot

_COLOURS = [
    *("#1f77b4", "#e66f00", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#555555", "#a5a600", "#17becf"),
]
_DASHES = [(), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2)]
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


def _line(index: int, n_groups: int) -> tuple[str, tuple[float, ...]]:
    """Return a group's colour and dashes. A few groups differ in both, to survive a grey print."""
    lap = index if n_groups <= len(_DASHES) else index // len(_COLOURS)
    return _COLOURS[index % len(_COLOURS)], _DASHES[lap % len(_DASHES)]


@contextmanager
def house_style() -> Iterator[None]:
    """Draw the same figures whatever style the user has set, and then put that style back."""
    with pyplot().style.context(["default", _STYLE]):
        yield


def cdf_figure(curves: Curves, groups: list[Hashable], scope: Scope, is_wide: bool) -> bytes:
    ax = _axes(is_wide)
    _draw(ax, curves.grid, curves.cdfs, groups)
    threshold = scope.decision.threshold
    if threshold is not None and curves.grid[0] <= threshold <= curves.grid[-1]:
        ax.axvline(threshold, color="0.4", linewidth=1, zorder=1)
    ax.set(
        xlabel="Error" if scope.quantity == "loss" else "Score",
        ylabel="Share at or below",
        ylim=(-0.02, 1.02),
    )
    ax.locator_params(axis="x", nbins=8 if is_wide else 5)
    ax.yaxis.set_major_formatter("{x:.0%}")
    return _svg(ax)


def ratio_figure(curves: Curves, groups: list[Hashable], scope: Scope, is_wide: bool) -> bytes:
    ax = _axes(is_wide)
    _draw(ax, curves.selected, curves.ratios, groups)
    ax.axhline(RULE_OF_THUMB, color="black", linewidth=0.8, zorder=1)
    if scope.decision.selection_rate is not None:
        ax.axvspan(*scope.decision.rate_range, color="0.5", alpha=0.15, linewidth=2, zorder=0)
    top = np.nanmax([1, *np.concatenate(list(curves.ratios.values()))])
    ax.set(
        xlabel="Share of all rows selected",
        ylabel="Impact ratio",
        xlim=(0, 1),
        ylim=(0, min(top, 2) + 0.05),
    )
    ax.xaxis.set_major_formatter("{x:.0%}")
    return _svg(ax)


def frontier_figure(arguments: dict[str, Any], is_relative: bool) -> bytes:
    names: dict[str, Any] = {
        "score_name": "score",
        "unfairness_name": "unfairness" + ", as a multiple of its budget" * is_relative,
    }
    return _svg(FrontierDisplay(**arguments | names).plot(_axes(is_wide=True)).ax_)


def legend(names: list[str]) -> Html:
    entries = []
    for index, name in enumerate(names):
        colour, dashes = _line(index, len(names))
        pattern = " ".join(f"{2 * length:g}" for length in dashes)
        stroke = tag("path", d="M0 4H30", stroke=colour, stroke_width=2.5, stroke_dasharray=pattern)
        entries.append(tag("span", tag("svg", stroke, width=30, height=8), tag("bdi", name)))
    return tag("div", *entries, class_="legend")


def _axes(is_wide: bool) -> Any:
    # A bare Figure, unlike pyplot's, opens no window and is not shown again by a notebook.
    return pyplot().Figure((7, 3) if is_wide else (3.5, 2.1), layout="constrained").add_subplot()


def _draw(
    ax: Any, x: np.ndarray, heights: dict[Hashable, np.ndarray], groups: list[Hashable]
) -> None:
    for group, y in heights.items():
        colour, dashes = _line(groups.index(group), len(groups))
        marker = "o" if len(x) < 10 else None
        ax.plot(x, y, color=colour, linestyle=(0, dashes), linewidth=1.5, marker=marker, ms=3)


def _svg(ax: Any) -> bytes:
    buffer = io.BytesIO()
    ax.figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )
    svg = buffer.getvalue()
    return svg[svg.index(b"<svg") :]  # without the doctype, which names a file on the web
