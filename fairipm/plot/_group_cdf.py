"""Each group's distribution of scores."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from fairipm._core import Columns, MatrixLike
from fairipm._core.docs import takes
from fairipm._data.problem import drop_weightless
from fairipm._input.labels import label_text
from fairipm._measure.cdfs import Panel, Sample
from fairipm._measure.comparison import Comparison, compare
from fairipm._measure.distances import lp_norm, pair_values
from fairipm._measure.models import compare_model, complete_rule, metadata_for
from fairipm._measure.rule import CUT_OFF, SHARED, Rule
from fairipm.metrics._resampling import ROW_KEYWORDS, sorted_keywords
from fairipm.plot._drawing import AS_TYPED, add_legend, pyplot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 24
# A curve is thinned to where it has risen by this much, which is less than a pixel.
_RESOLUTION = 1 / 2000
# A legend of more groups than this would cover the curves, and so goes beside the panels.
_MOST_INSIDE = 4
_LEGEND_ROWS = 16
# These sizes are in inches.
_PANEL_WIDTH = 4.8
_PANEL_HEIGHT = 3.8
_LEGEND_COLUMN_WIDTH = 1.8
_LONG_TITLE = 24  # from this many characters, the gap goes on a line of its own


@dataclass(eq=False, repr=False, kw_only=True)
class GroupCDFDisplay:
    """Each group's CDF and the largest gap, in a panel for each attribute, stratum and class.

    If there would be over 24 panels, it shows those with the largest gaps.

    Build one with `from_predictions` or `from_estimator`.

    Parameters
    ----------
    curves : dict
        Maps a panel's title to a dict from each group to `(values, cdf)`.
    gaps : dict
        Maps a panel's title to the largest gap, as `(value, lower cdf, upper cdf, lower group,
        upper group)`.
    xlabel : str
    attributes : dict, default=None
        Maps a panel's title to its attribute, whose panels share a legend. By default all do.

    Attributes
    ----------
    figure_ : matplotlib Figure
    ax_ : matplotlib Axes, or an array of them if there are several panels
    """

    curves: dict[str, dict[Hashable, tuple[np.ndarray, np.ndarray]]]
    gaps: dict[str, tuple[float, float, float, Hashable, Hashable]]
    xlabel: str = "Score"
    attributes: dict[str, Hashable] | None = None

    @classmethod
    @takes(ROW_KEYWORDS, (Rule, SHARED), like=compare)
    def from_predictions(
        cls,
        y_true: ArrayLike | None,
        y_pred: ArrayLike,
        *,
        sensitive_features: Columns,
        ax: Axes | ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Plot any model's predictions, on `ax` if that is given."""
        metadata, _, settings = sorted_keywords(sensitive_features, params)
        comparison = compare(y_true, y_pred, metadata, Rule.of(**settings))
        return cls(**_arguments(comparison)).plot(ax)

    @classmethod
    @takes(ROW_KEYWORDS, (Rule, (*SHARED, "response_method")))
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: MatrixLike,
        y: ArrayLike | None = None,
        *,
        sensitive_features: Columns,
        ax: Axes | ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Plot a fitted estimator's scores on `X`, under its own rule for what you leave out."""
        given, _, settings = sorted_keywords(sensitive_features, params)
        stated = Rule.of(**settings).of_whole_distributions().but(**dict.fromkeys(CUT_OFF))
        rule = complete_rule(estimator, stated)
        metadata = metadata_for(estimator, X, given, rule, stated)
        metadata, (X, y) = drop_weightless(metadata, X=X, y_true=y)
        comparison = compare_model(estimator, X, y, metadata, rule)
        return cls(**_arguments(comparison)).plot(ax)

    def plot(self, ax: Axes | ArrayLike | None = None) -> Self:
        """Draw on `ax`, which holds one Axes a panel, or else on a new figure."""
        n_panels = len(self.curves)
        n_columns = 2 if n_panels == 4 else min(n_panels, 3)
        legends = self._legends()
        most_groups = max(len(groups) for groups, _ in legends)
        if ax is None:
            ax = _new_axes(n_panels, n_columns, most_groups)
        axes = np.ravel(ax)  # type: ignore[arg-type]
        if len(axes) != n_panels:
            raise ValueError(f"ax must hold {n_panels} Axes, one a panel; got {len(axes)}.")

        place: dict[str, Any] = {"loc": "lower right"}
        if most_groups > _MOST_INSIDE:
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}
        titles = list(self.curves)
        for groups, indexes in legends:
            lines: dict[Any, Any] = {}
            for index in indexes:
                lines |= self._draw_panel(axes[index], titles[index], groups)
            first_row = indexes[:n_columns]
            handles = [lines[group] for group in groups]
            names = [label_text(group) for group in groups]
            ncols = math.ceil(len(names) / _LEGEND_ROWS)
            add_legend(axes[first_row[-1]], handles, names, ncols=ncols, **place)
        self.figure_ = axes[0].figure
        self.ax_ = axes[0] if n_panels == 1 else axes
        return self

    def _legends(self) -> list[tuple[list[Hashable], list[int]]]:
        """Return each attribute's groups, and the positions of its panels."""
        attributes = self.attributes or {}
        legends: dict[Hashable, tuple[list[Hashable], list[int]]] = {}
        for index, (title, curves) in enumerate(self.curves.items()):
            groups, indexes = legends.setdefault(attributes.get(title), ([], []))
            groups += [group for group in curves if group not in groups]
            indexes.append(index)
        return list(legends.values())

    def _draw_panel(self, ax: Any, title: str, groups: list[Any]) -> dict[Any, Any]:
        """Draw one panel, and return each group's line. Its place in `groups` sets its style."""
        curves = self.curves[title]
        left = min(values[0] for values, _ in curves.values())
        right = max(values[-1] for values, _ in curves.values())
        lines = {}
        for group, (values, cdf) in curves.items():
            style = _line_style(groups.index(group))
            (lines[group],) = ax.step([left, *values, right], [0, *cdf, 1], where="post", **style)
        at, low, high, _, _ = self.gaps[title]
        ax.plot([at, at], [low, high], color="black", linewidth=2, marker="_", ms=9)
        ax.set_title(self._heading(title), **AS_TYPED)
        ax.set_xlabel(self.xlabel, **AS_TYPED)
        ax.set(ylabel="Share of the group at or below", ylim=(-0.02, 1.02))
        return lines

    def _heading(self, title: str) -> str:
        """Return the text above a panel: its title, and its largest gap."""
        _, low, high, lower, upper = self.gaps[title]
        heading = title
        if title.startswith("all rows"):
            heading = title[0].upper() + title[1:]
        heading = heading.replace(": all rows", "")
        is_short = len(heading) < _LONG_TITLE and ":" not in heading
        separator = ": " if is_short else "\n"
        heading += f"{separator}largest gap {high - low:.3f}"
        if len(self.curves[title]) > 2:
            heading += f"\nbetween {label_text(lower)} and {label_text(upper)}"
        return heading


def _new_axes(n_panels: int, n_columns: int, most_groups: int) -> list[Any]:
    """Return an Axes for each panel, on a new figure that has room for the longest legend."""
    n_rows = math.ceil(n_panels / n_columns)
    width = _PANEL_WIDTH * n_columns
    if most_groups > _MOST_INSIDE:
        width += _LEGEND_COLUMN_WIDTH * math.ceil(most_groups / _LEGEND_ROWS)
    figure = pyplot().figure(figsize=(width, _PANEL_HEIGHT * n_rows), layout="constrained")
    return [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels)]


def _arguments(comparison: Comparison) -> dict[str, Any]:
    """Return the arguments of a `GroupCDFDisplay`."""
    comparison.check_balance()
    all_gaps = [_largest_gap(panel) for panel in comparison.panels]
    largest_first = np.argsort([low - high for _, low, high, _, _ in all_gaps], kind="stable")
    curves = {}
    gaps = {}
    attributes = {}
    for index in np.sort(largest_first[:_MOST_PANELS]):
        panel = comparison.panels[index]
        curves[panel.title] = {
            panel.label(group): _steps(sample) for group, sample in enumerate(panel.samples)
        }
        gaps[panel.title] = all_gaps[index]
        attributes[panel.title] = panel.terms.attribute.name
    return {"curves": curves, "gaps": gaps, "xlabel": comparison.quantity, "attributes": attributes}


def _steps(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return the values at which a sample's CDF visibly rises, and the CDF there."""
    last_of_tie = np.append(np.diff(sample.values) > 0, True)
    values = sample.values[last_of_tie]
    cdf = sample.cdf[1:][last_of_tie]
    keep = np.diff(cdf // _RESOLUTION, prepend=-1) != 0
    keep[-1] = True
    return values[keep], cdf[keep]


def _largest_gap(panel: Panel) -> tuple[float, float, float, Any, Any]:
    """Return the panel's entry in `GroupCDFDisplay.gaps`."""
    worst = pair_values(panel, [lp_norm(np.inf)]).argmax()
    pair = [int(side[worst]) for side in panel.pairs]
    gap = panel.gap(*pair)
    at = gap.points[np.abs(gap.height).argmax()]
    heights = [(float(panel.samples[group].at(at)), group) for group in pair]
    low, lower = min(heights)
    high, upper = max(heights)
    return float(at), low, high, panel.label(lower), panel.label(upper)


def _line_style(index: int) -> dict[str, Any]:
    """Go through the current style's colours, however many it has, and then change the dashes."""
    # Names such as "C0" would be looked up when drawing, perhaps under another style.
    cycle = pyplot().rcParams["axes.prop_cycle"].by_key().get("color", "k")
    colors = [color for at, color in enumerate(cycle) if color not in cycle[:at]]
    lap, position = divmod(index, len(colors))
    if lap == 0:
        return {"color": colors[position], "linestyle": "-"}
    # Later laps have a dash, a dot, a dash and a dot, two dots, and so on.
    n_dots, n_dashes = divmod(lap, 2)
    pattern = (5, 1.5) * n_dashes + (1, 1.5) * n_dots
    return {"color": colors[position], "linestyle": (0, pattern)}
