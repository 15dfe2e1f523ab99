"""A metric is a statistic of a term, with its range. Here are the five that are distances."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from fairipm._data.checks import MOST_CLASSES, check_count, check_number, check_option
from fairipm._data.strata import quantile_edges
from fairipm._objective.kernels import KERNELS
from fairipm._warnings import warn
from fairipm.metrics import _distances
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._distances import Gap, cdf_gap
from fairipm.metrics._panel import Panel
from fairipm.metrics._target_type import Needs

Pairs = tuple[np.ndarray, np.ndarray]
_MANY_LEVELS = 10  # with fewer, pooling them would remove little of the noise


class Grid(NamedTuple):
    """Bins of a panel's values, closed on the right, on which CDFs are cheap to resample."""

    tops: np.ndarray  # each bin's largest value
    points: np.ndarray  # each bin's mean value

    def at(self, cdfs: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """Return the CDFs at cuts that no bin straddles."""
        index = np.searchsorted(self.tops, cuts, side="right") - 1
        return np.where(index < 0, 0, cdfs[..., index])

    def means(self, cdfs: np.ndarray) -> np.ndarray:
        """Return the means of CDFs or, for gaps between CDFs, the gaps between their means."""
        return np.diff(cdfs, prepend=0) @ self.points


class Statistic(ABC):
    """A metric once its bins, bandwidth or cut-offs are fixed for a panel."""

    cuts = np.zeros(0)  # where a grid must have the end of a bin

    @abstractmethod
    def exact(self, panel: Panel, pair: tuple[int, int], gap: Gap) -> float:
        """Return the value for one pair of the panel's groups, whose CDFs differ by `gap`."""

    @abstractmethod
    def on_grid(self, cdfs: np.ndarray, grid: Grid, pairs: Pairs) -> np.ndarray:
        """Take CDFs of shape (draws, groups, bins) to values of shape (draws, pairs)."""


@dataclass(frozen=True, kw_only=True)
class Measure:
    statistics: Callable[[Comparison], list[Statistic]]  # one for each panel
    needs: Needs
    # About what chance alone gives a panel on average, where a formula says so.
    chance: Callable[[Panel], float] | None = None

    @property
    def ceiling(self) -> float:
        return np.inf if self.needs.units else 1.0


class Norm(Statistic):
    """A distance that is the p-norm of the difference between two CDFs' coordinates."""

    def __init__(
        self,
        distance: Callable[[Gap], float],
        coordinates: Callable[[np.ndarray, Grid], np.ndarray],
        p: float,
    ) -> None:
        self.distance, self.coordinates, self.p = distance, coordinates, p

    def exact(self, panel: Panel, pair: tuple[int, int], gap: Gap) -> float:
        return self.distance(gap)

    def size(self, gaps: np.ndarray, grid: Grid) -> np.ndarray:
        """Return the norm of each gap between CDFs, which runs along the last axis."""
        return self._norm(self.coordinates(gaps, grid))

    def on_grid(self, cdfs: np.ndarray, grid: Grid, pairs: Pairs) -> np.ndarray:
        points, (first, second) = self.coordinates(cdfs, grid), pairs
        if len(first) < 4 * cdfs.shape[1]:
            return self._norm(points[:, first] - points[:, second])
        if self.p == 2:  # so many pairs are all the pairs, in the order that pdist has too
            points = points - points.mean(axis=1, keepdims=True)
            gram = points @ points.transpose(0, 2, 1)
            own = np.einsum("rgg->rg", gram)
            return np.sqrt(
                np.maximum(own[:, first] + own[:, second] - 2 * gram[:, first, second], 0)
            )
        return np.array([pdist(draw, "minkowski", p=self.p) for draw in points])

    def _norm(self, vectors: np.ndarray) -> np.ndarray:
        top = np.abs(vectors).max(axis=-1, initial=0)
        if self.p in (1, 2, np.inf):
            return top if self.p == np.inf else np.linalg.norm(vectors, self.p, axis=-1)
        return top * np.linalg.norm(vectors / np.maximum(top, 1e-300)[..., None], self.p, axis=-1)


def lp_norm(p: float) -> Norm:
    return Norm(partial(_distances.lp, p=p), partial(_heights, p=p), p)


def kolmogorov() -> Measure:
    def chance(panel: Panel) -> float:
        is_binary = len(np.unique(panel.values)) <= 2
        return (0.8 * panel.values.std() if is_binary else 0.87) * panel.noise.max()

    return replace(lp(np.inf), chance=chance)


def wasserstein() -> Measure:
    return lp(1)


def lp(p: float = 2) -> Measure:
    if p != np.inf:
        check_number("p", p, low=1)
    return _each_panel(lambda panel: lp_norm(p), units=p != np.inf)


def kernel(kernel: str = "energy", bandwidth: Any = "scale") -> Measure:
    check_option("kernel", kernel, KERNELS)
    check_number("bandwidth", bandwidth, strict=True, also="scale")

    def statistic(panel: Panel) -> Statistic:
        if KERNELS[kernel].is_distance:
            return Norm(_distances.energy, lambda cdfs, grid: 2**0.5 * _heights(cdfs, grid, 2), 2)
        width = _pooled_std(panel) if isinstance(bandwidth, str) else bandwidth
        distance = partial(_distances.kernel, name=kernel, bandwidth=width)
        if kernel == "linear":
            return Norm(distance, lambda cdfs, grid: grid.means(cdfs)[..., None], 2)
        return Norm(distance, _KernelCoordinates(kernel, width), 2)

    return _each_panel(statistic, units=True)


def total_variation(bins: Any = "auto") -> Measure:
    if np.ndim(bins) == 0:
        check_count("bins", bins, low=2, also="auto")
    elif np.ndim(bins) > 1 or len(bins) < 2 or not (np.diff(bins) > 0).all():
        raise ValueError(f"bins must be 'auto', a count, or increasing edges; got {bins!r}.")

    def statistic(panel: Panel) -> Statistic:
        if isinstance(bins, str):
            edges = np.unique(panel.values)
            if len(edges) > MOST_CLASSES:
                edges = quantile_edges(panel.values, panel.weights, 10)
        else:
            # numpy.histogram closes bins on the left, and the last on both sides.
            bounds = np.asarray(bins, dtype=float)
            if bounds.ndim == 0:
                bounds = np.linspace(panel.values.min(), panel.values.max(), bins + 1)
            edges = np.append(np.nextafter(bounds[:-1], -np.inf), bounds[-1])

        def halved_masses(cdfs: np.ndarray, grid: Grid) -> np.ndarray:
            return np.diff(grid.at(cdfs, np.append(edges, np.inf)), prepend=0) / 2

        norm = Norm(partial(_distances.total_variation, edges=edges), halved_masses, 1)
        norm.cuts = edges
        return norm

    return _each_panel(statistic, units=False)


def pair_values(panel: Panel, statistics: Sequence[Statistic]) -> np.ndarray:
    """Return the exact values, of shape (pairs, statistics)."""
    values = []
    for first, second in zip(*panel.pairs, strict=True):
        gap = cdf_gap(panel.samples[first], panel.samples[second])
        values.append([statistic.exact(panel, (first, second), gap) for statistic in statistics])
    if not np.isfinite(values).all():
        raise ValueError("y_pred is too large to measure in float64. Rescale it.")
    return np.array(values)


def unfairness_by_attribute(comparison: Comparison, measure: Measure) -> np.ndarray:
    panels = zip(comparison.panels, measure.statistics(comparison), strict=True)
    worst = np.array([pair_values(panel, [statistic]).max() for panel, statistic in panels])
    # The linear reading of probabilities can overshoot what any two distributions can reach.
    values = comparison.by_attribute(np.minimum(worst, measure.ceiling))
    _warn_if_mostly_noise(comparison, measure, values)
    return snapped(values)


def snapped(values: Any) -> Any:
    """Undo rounding errors, so that rates of exactly four fifths meet a budget of 0.2."""
    rounded = np.round(values, 6)
    return np.where(np.isclose(values, rounded, rtol=1e-9, atol=0), rounded, values)[()]


def _warn_if_mostly_noise(comparison: Comparison, measure: Measure, values: np.ndarray) -> None:
    controls = comparison.encoded.controls
    if controls is None or comparison.encoded.over_controls != "mean" or measure.chance is None:
        return
    if len(controls.labels) < _MANY_LEVELS:
        return
    chances = comparison.by_attribute(np.array(list(map(measure.chance, comparison.panels))))
    for name, value, chance in zip(comparison.encoded.names, values, chances, strict=True):
        if chance > value / 2:
            warn(
                f"The mean gap of {name!r} over {len(controls.labels)} control levels, {value:.3g}"
                f", is mostly noise: chance alone gives about {chance:.3g}, because unsigned gaps "
                "do not cancel. Pool the levels with Grouping(over_controls='adjusted')."
            )


def _each_panel(statistic: Callable[[Panel], Statistic], units: bool) -> Measure:
    return Measure(
        statistics=lambda comparison: list(map(statistic, comparison.panels)), needs=Needs(units)
    )


def _heights(cdfs: np.ndarray, grid: Grid, p: float) -> np.ndarray:
    if p == np.inf:
        return cdfs
    return cdfs[..., :-1] * np.maximum(np.diff(grid.points), 0) ** (1 / p)


class _KernelCoordinates:
    """The bins' masses in a basis where the kernel distance is the Euclidean one."""

    def __init__(self, kernel: str, bandwidth: float) -> None:
        self._kernel, self._bandwidth = KERNELS[kernel], bandwidth
        self._basis: np.ndarray | None = None

    def __call__(self, cdfs: np.ndarray, grid: Grid) -> np.ndarray:
        step = -(-len(grid.points) // 256)  # neighbouring bins are merged, to keep the basis small
        starts = np.arange(0, len(grid.points), step)
        if self._basis is None:
            points = grid.points[np.minimum(starts + step // 2, len(grid.points) - 1)]
            gram = self._kernel.value(points[:, None] - points, self._bandwidth, np)
            eigenvalues, vectors = np.linalg.eigh(gram)
            self._basis = vectors * np.sqrt(np.maximum(eigenvalues, 0))
        return np.add.reduceat(np.diff(cdfs, prepend=0), starts, axis=-1) @ self._basis


def _pooled_std(panel: Panel) -> float:
    values, weights = panel.values, panel.weights
    span = np.ptp(values) or 1.0
    unit = (values - values.min()) / span
    variance = np.average((unit - np.average(unit, weights=weights)) ** 2, weights=weights)
    return float(span * np.sqrt(variance)) or 1.0  # for constant scores any bandwidth gives 0
