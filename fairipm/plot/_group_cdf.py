"""Each group's distribution of scores."""

import math
from functools import partial
from typing import Any, Self

import numpy as np

from fairipm._data.checks import check_alignment
from fairipm.metrics._comparison import compare, worst_pairs
from fairipm.metrics._distances import Sample, cdf_gap, lp
from fairipm.metrics._scorers import respond
from fairipm.plot._matplotlib import AS_TYPED, add_legend, pyplot

# A curve is thinned to where it has risen by this much, which is less than a pixel.
_RESOLUTION = 1 / 2000


class GroupCDFDisplay:
    """Each group's CDF with the largest gap marked, in a panel for each stratum and class.

    Build one with `from_predictions` or `from_estimator`.

    Parameters
    ----------
    curves : dict
        Maps a panel's title to a dict from each group to `(values, cdf)`.
    gaps : dict
        Maps a panel's title to the largest gap, as `(value, lower cdf, upper cdf, lower group,
        upper group)`.
    xlabel : str

    Attributes
    ----------
    figure_ : matplotlib Figure
    ax_ : matplotlib Axes, or an array of them if there are several panels
    """

    def __init__(
        self,
        *,
        curves: dict[str, dict[Any, tuple[np.ndarray, np.ndarray]]],
        gaps: dict[str, tuple[float, float, float, Any, Any]],
        xlabel: str = "Score",
    ) -> None:
        self.curves = curves
        self.gaps = gaps
        self.xlabel = xlabel

    @classmethod
    def from_predictions(
        cls, y_true: Any, y_pred: Any, *, sensitive_features: Any, ax: Any = None, **params: Any
    ) -> Self:
        """Plot any model's predictions. The arguments are those of `kolmogorov_unfairness`."""
        comparison = compare(y_true, y_pred, sensitive_features=sensitive_features, **params)
        curves, gaps = {}, {}
        for panel in comparison.panels:
            samples = panel.samples()
            curves[panel.title] = {comparison.labels[g]: _steps(s) for g, s in samples.items()}
            gaps[panel.title] = _largest_gap(samples, comparison.labels)
        return cls(curves=curves, gaps=gaps, xlabel=comparison.quantity).plot(ax=ax)

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        sensitive_features: Any,
        response_method: str = "auto",
        ax: Any = None,
        **params: Any,
    ) -> Self:
        """Plot a fitted estimator's scores on `X`: its probabilities, if it has them."""
        check_alignment(X=X, y=y, sensitive_features=sensitive_features)
        y_pred, described = respond(estimator, X, response_method)
        return cls.from_predictions(
            y, y_pred, sensitive_features=sensitive_features, ax=ax, **{**described, **params}
        )

    def plot(self, ax: Any = None) -> Self:
        """Draw on `ax`, which holds one Axes a panel, or else on a new figure."""
        plt, n_panels = pyplot(), len(self.curves)
        groups = list(dict.fromkeys(group for panel in self.curves.values() for group in panel))
        beside = len(groups) > 4  # a long legend would cover the curves
        n_columns = min(n_panels, 2 if n_panels == 4 else 3)
        if ax is None:
            n_rows = math.ceil(n_panels / n_columns)
            size = 4.8 * n_columns + 1.8 * beside * math.ceil(len(groups) / 16), 3.8 * n_rows
            figure = plt.figure(figsize=size, layout="constrained")
            ax = [figure.add_subplot(n_rows, n_columns, k + 1) for k in range(n_panels)]
        axes = np.ravel(ax)
        if len(axes) != n_panels:
            raise ValueError(f"ax must hold {n_panels} Axes, one a panel; got {len(axes)}.")

        lines = {}
        for panel_ax, (title, curves) in zip(axes, self.curves.items(), strict=True):
            left = min(values[0] for values, _ in curves.values())
            right = max(values[-1] for values, _ in curves.values())
            for group, (values, cdf) in curves.items():
                lap, color = divmod(groups.index(group), 10)
                (lines[group],) = panel_ax.step(
                    [left, *values, right],
                    [0, *cdf, 1],
                    where="post",
                    color=f"C{color}",
                    linestyle=("-", "--", ":", "-.")[lap % 4],
                )
            at, low, high, lower, upper = self.gaps[title]
            panel_ax.plot([at, at], [low, high], color="black", linewidth=2, marker="_", ms=9)
            heading = title[0].upper() + title[1:] if title.startswith("all") else title
            heading += f": largest gap {high - low:.3f}"
            if len(curves) > 2:
                heading += f"\nbetween {_name(lower)} and {_name(upper)}"
            panel_ax.set_title(heading, **AS_TYPED)
            panel_ax.set_xlabel(self.xlabel, **AS_TYPED)
            panel_ax.set(ylabel="Share of the group at or below", ylim=(-0.02, 1.02))
        place: dict[str, Any] = {"loc": "lower right"}
        if beside:
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}
        names = [_name(group) for group in groups]
        handles = [lines[group] for group in groups]
        add_legend(axes[n_columns - 1], handles, names, ncols=math.ceil(len(names) / 16), **place)
        self.figure_, self.ax_ = axes[0].figure, axes[0] if n_panels == 1 else axes
        return self


def _steps(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    last_of_tie = np.append(np.diff(sample.values) > 0, True)
    values, cdf = sample.values[last_of_tie], sample.cdf[1:][last_of_tie]
    keep = np.diff(cdf // _RESOLUTION, prepend=-1) > 0
    keep[-1] = True
    return values[keep], cdf[keep]


def _largest_gap(
    samples: dict[int, Sample], labels: list[Any]
) -> tuple[float, float, float, Any, Any]:
    (worst,) = worst_pairs([samples], [[partial(lp, p=np.inf)]])
    gap = cdf_gap(samples[worst.group_a], samples[worst.group_b])
    at = float(gap.points[np.abs(gap.height).argmax()])
    (low, lower), (high, upper) = sorted(
        (float(samples[group].cdf[np.searchsorted(samples[group].values, at, "right")]), group)
        for group in (worst.group_a, worst.group_b)
    )
    return at, low, high, labels[lower], labels[upper]


def _name(group: Any) -> str:
    return ", ".join(map(str, group)) if isinstance(group, tuple) else str(group)
