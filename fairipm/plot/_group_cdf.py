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

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 24
# A curve is thinned to where it has risen by this much, which is less than a pixel.
_RESOLUTION = 1 / 2000
# Text properties under which a user's label appears as typed, dollar signs and all.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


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
        return cls(**_arguments(compare(y_true, y_pred, metadata, Rule.of(**settings)))).plot(ax)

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
        return cls(**_arguments(compare_model(estimator, X, y, metadata, rule))).plot(ax)

    def plot(self, ax: Axes | ArrayLike | None = None) -> Self:
        """Draw on `ax`, which holds one Axes a panel, or else on a new figure."""
        plt, n_panels = pyplot(), len(self.curves)
        legends = self._legends()
        longest = max(len(groups) for groups, _ in legends)
        beside = longest > 4  # a long legend would cover the curves
        n_columns = min(n_panels, 2 if n_panels == 4 else 3)
        if ax is None:
            n_rows = math.ceil(n_panels / n_columns)
            size = 4.8 * n_columns + 1.8 * beside * math.ceil(longest / 16), 3.8 * n_rows
            figure = plt.figure(figsize=size, layout="constrained")
            ax = [figure.add_subplot(n_rows, n_columns, k + 1) for k in range(n_panels)]
        axes = np.ravel(ax)  # type: ignore[arg-type]
        if len(axes) != n_panels:
            raise ValueError(f"ax must hold {n_panels} Axes, one a panel; got {len(axes)}.")

        place: dict[str, Any] = {"loc": "lower right"}
        if beside:
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}
        titles = list(self.curves)
        for groups, indexes in legends:
            lines: dict[Any, Any] = {}
            for index in indexes:
                lines |= self._draw_panel(axes[index], titles[index], groups)
            host = axes[indexes[min(n_columns, len(indexes)) - 1]]
            names, handles = list(map(label_text, groups)), [lines[group] for group in groups]
            add_legend(host, handles, names, ncols=math.ceil(len(names) / 16), **place)
        self.figure_, self.ax_ = axes[0].figure, axes[0] if n_panels == 1 else axes
        return self

    def _legends(self) -> list[tuple[list[Hashable], list[int]]]:
        """Return each attribute's groups, and the positions of its panels."""
        legends: dict[Hashable, tuple[list[Hashable], list[int]]] = {}
        for index, (title, curves) in enumerate(self.curves.items()):
            groups, indexes = legends.setdefault((self.attributes or {}).get(title), ([], []))
            groups += [group for group in curves if group not in groups]
            indexes.append(index)
        return list(legends.values())

    def _draw_panel(self, ax: Any, title: str, groups: list[Any]) -> dict[Any, Any]:
        curves, lines = self.curves[title], {}
        left = min(values[0] for values, _ in curves.values())
        right = max(values[-1] for values, _ in curves.values())
        for group, (values, cdf) in curves.items():
            style = _line_style(groups.index(group))
            (lines[group],) = ax.step([left, *values, right], [0, *cdf, 1], where="post", **style)
        at, low, high, lower, upper = self.gaps[title]
        ax.plot([at, at], [low, high], color="black", linewidth=2, marker="_", ms=9)
        heading = title[0].upper() + title[1:] if title.startswith("all rows") else title
        heading = heading.replace(": all rows", "")
        is_short = len(heading) < 24 and ":" not in heading
        heading += (": " if is_short else "\n") + f"largest gap {high - low:.3f}"
        if len(curves) > 2:
            heading += f"\nbetween {label_text(lower)} and {label_text(upper)}"
        ax.set_title(heading, **AS_TYPED)
        ax.set_xlabel(self.xlabel, **AS_TYPED)
        ax.set(ylabel="Share of the group at or below", ylim=(-0.02, 1.02))
        return lines


def _arguments(comparison: Comparison) -> dict[str, Any]:
    """Return the arguments of a `GroupCDFDisplay`."""
    comparison.check_balance()
    gaps = [_largest_gap(panel) for panel in comparison.panels]
    largest_first = np.argsort([low - high for _, low, high, *_ in gaps], kind="stable")
    shown = np.sort(largest_first[:_MOST_PANELS])
    kept = [comparison.panels[index] for index in shown]
    return {
        "curves": {p.title: {p.label(k): _steps(s) for k, s in enumerate(p.samples)} for p in kept},
        "gaps": {panel.title: gaps[index] for panel, index in zip(kept, shown, strict=True)},
        "xlabel": comparison.quantity,
        "attributes": {panel.title: panel.terms.attribute.name for panel in kept},
    }


def _steps(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    last_of_tie = np.append(np.diff(sample.values) > 0, True)
    values, cdf = sample.values[last_of_tie], sample.cdf[1:][last_of_tie]
    keep = np.diff(cdf // _RESOLUTION, prepend=-1) != 0
    keep[-1] = True
    return values[keep], cdf[keep]


def _largest_gap(panel: Panel) -> tuple[float, float, float, Any, Any]:
    worst = pair_values(panel, [lp_norm(np.inf)]).argmax()
    pair = [int(side[worst]) for side in panel.pairs]
    gap = panel.gap(*pair)
    at = gap.points[np.abs(gap.height).argmax()]
    (low, lower), (high, upper) = sorted((float(panel.samples[k].at(at)), k) for k in pair)
    return float(at), low, high, panel.label(lower), panel.label(upper)


def pyplot() -> Any:
    import matplotlib.pyplot

    return matplotlib.pyplot


def add_legend(ax: Any, handles: list[Any], labels: list[str], **options: Any) -> None:
    # The labels are set afterwards, because a legend may drop one that starts with an underscore.
    legend = ax.legend(handles, ["label"] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **AS_TYPED)


def _line_style(index: int) -> dict[str, Any]:
    """Go through the current style's colours, however many it has, and then change the dashes."""
    # Not "C0" and so on, which are looked up when drawing, perhaps under another style.
    cycle = pyplot().rcParams["axes.prop_cycle"].by_key().get("color", "k")
    colors = [color for at, color in enumerate(cycle) if color not in cycle[:at]]
    lap, position = divmod(index, len(colors))
    dashes = "-" if lap == 0 else (0, (5, 1.5) * (lap % 2) + (1, 1.5) * (lap // 2))
    return {"color": colors[position], "linestyle": dashes}
