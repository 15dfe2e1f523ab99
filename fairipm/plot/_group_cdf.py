"""Each group's distribution of scores."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from fairipm._data.labels import label_text
from fairipm._data.metadata import Metadata
from fairipm._grouping import Grouping
from fairipm._types import Columns, MatrixLike, ResponseMethod
from fairipm.metrics._comparison import Comparison, compare
from fairipm.metrics._distances import Sample, cdf_gap
from fairipm.metrics._measures import lp_norm, pair_values
from fairipm.metrics._panel import Panel
from fairipm.metrics._scorers import make_fairness_scorer
from fairipm.metrics._specification import resolve
from fairipm.metrics._target_type import Needs
from fairipm.plot._matplotlib import AS_TYPED, add_legend, line_style, pyplot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 24
# A curve is thinned to where it has risen by this much, which is less than a pixel.
_RESOLUTION = 1 / 2000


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

    attributes: dict[str, Hashable] | None = None  # for a display that was saved without it

    def __init__(
        self,
        *,
        curves: dict[str, dict[Hashable, tuple[np.ndarray, np.ndarray]]],
        gaps: dict[str, tuple[float, float, float, Hashable, Hashable]],
        xlabel: str = "Score",
        attributes: dict[str, Hashable] | None = None,
    ) -> None:
        self.curves = curves
        self.gaps = gaps
        self.xlabel = xlabel
        self.attributes = attributes

    @classmethod
    def from_predictions(
        cls,
        y_true: ArrayLike | None,
        y_pred: ArrayLike,
        *,
        sensitive_features: Columns,
        control_features: Columns | None = None,
        grouping: Grouping | None = None,
        sample_weight: ArrayLike | None = None,
        ax: Axes | ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Plot any model's predictions. The arguments are those of `kolmogorov_unfairness`."""
        metadata = Metadata(
            sensitive_features=sensitive_features,
            control_features=control_features,
            sample_weight=sample_weight,
        )
        scorer = make_fairness_scorer("kolmogorov", grouping=grouping, **params)  # type: ignore[arg-type]
        comparison = compare(y_true, y_pred, metadata, resolve(scorer.settings), Needs())
        return cls(**_arguments(comparison)).plot(ax=ax)

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: MatrixLike,
        y: ArrayLike | None = None,
        *,
        sensitive_features: Columns,
        control_features: Columns | None = None,
        grouping: Grouping | None = None,
        sample_weight: ArrayLike | None = None,
        response_method: ResponseMethod = "auto",
        ax: Axes | ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Plot a fitted estimator's scores on `X`: its probabilities, if it has them."""
        scorer = make_fairness_scorer(
            "kolmogorov", response_method=response_method, grouping=grouping, **params
        )
        metadata = Metadata(
            sensitive_features=sensitive_features,
            control_features=control_features,
            sample_weight=sample_weight,
        )
        return cls(**_arguments(scorer.compare(estimator, X, y, metadata))).plot(ax=ax)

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
            style = line_style(groups.index(group))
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
    gaps = [_largest_gap(panel) for panel in comparison.panels]
    largest_first = np.argsort([low - high for _, low, high, *_ in gaps], kind="stable")
    shown = np.sort(largest_first[:_MOST_PANELS])
    panels = [comparison.panels[index] for index in shown]
    return {
        "curves": {
            p.title: {p.label(k): _steps(s) for k, s in enumerate(p.samples)} for p in panels
        },
        "gaps": {panel.title: gaps[index] for panel, index in zip(panels, shown, strict=True)},
        "xlabel": comparison.quantity,
        "attributes": {panel.title: panel.terms.attribute.name for panel in panels},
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
    gap = cdf_gap(*(panel.samples[k] for k in pair))
    at = gap.points[np.abs(gap.height).argmax()]
    (low, lower), (high, upper) = sorted((float(panel.samples[k].at(at)), k) for k in pair)
    return float(at), low, high, panel.label(lower), panel.label(upper)
