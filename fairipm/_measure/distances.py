"""The five distances between two weighted samples: exactly, in time O(n), and on a grid.

Every distance is a norm of the gap between the two CDFs, so all take the same `Gap`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy.linalg.lapack import dtbtrs
from scipy.spatial.distance import pdist

from fairipm._data.strata import quantile_edges
from fairipm._input.checks import MOST_CLASSES, check_count, check_number, check_option
from fairipm._measure.cdfs import Cuts, Gap, Panel
from fairipm._objective.kernels import KERNELS

Pairs = tuple[np.ndarray, np.ndarray]


def lp_distance(gap: Gap, p: float) -> float:
    height = np.abs(gap.height[:-1])
    top = float(height.max(initial=0))
    if p == np.inf or top == 0:
        return top
    if p in (1, 2):
        return float(np.einsum("i,i", height**p, np.diff(gap.points)) ** (1 / p))
    # Relative to the top, so that a large p does not underflow to a reassuring zero.
    return top * float(np.einsum("i,i", (height / top) ** p, np.diff(gap.points)) ** (1 / p))


def variation_distance(gap: Gap, edges: np.ndarray) -> float:
    """Half the L1 distance between histograms whose bins are closed on the right."""
    at_edges = np.append(0, gap.height)[np.searchsorted(gap.points, edges, side="right")]
    return float(np.abs(np.diff(at_edges, prepend=0, append=0)).sum() / 2)


def kernel_distance(gap: Gap, name: str, bandwidth: float) -> float:
    """Use a kernel's linear-time formula if it has one here, and otherwise sum over all pairs."""
    if name == "linear":
        return abs(float(gap.height[:-1] @ np.diff(gap.points)))
    if shortcut := {"gaussian": gaussian, "laplacian": laplacian}.get(name):
        return shortcut(gap, bandwidth)
    mass, value = np.diff(gap.height, prepend=0), KERNELS[name].value
    square = mass @ [value(gap.points - point, bandwidth, np) @ mass for point in gap.points]
    return float(np.sqrt(max(square, 0)))


def laplacian(gap: Gap, bandwidth: float) -> float:
    """Exact, from `D² = Σ_k A_k² (1 - r_k²)`, where `A_k = mass_k + r_(k-1) A_(k-1)`.

    `r_k` is the kernel between points k and k + 1. The recursion is a bidiagonal system.
    """
    step = np.append(np.diff(gap.points) / bandwidth, np.inf)
    bands = np.stack([np.ones(len(step)), -np.exp(-step)])
    decayed, _ = dtbtrs(bands, np.diff(gap.height, prepend=0), uplo="L")
    return float(np.sqrt(decayed**2 @ -np.expm1(-2 * step)))


def gaussian(gap: Gap, bandwidth: float) -> float:
    """A fast Gauss transform, with an error in D² below 1e-12.

    The line is cut into boxes one bandwidth wide. Between two boxes the kernel is a polynomial to
    that precision, so each box is summed up by its Chebyshev moments.
    """
    degree, reach = 15, 9  # beyond 9 bandwidths the kernel is below 3e-18
    # Each cluster of points is measured from its own start, so an outlier costs no precision.
    starts_cluster = np.diff(gap.points, prepend=-np.inf) > reach * bandwidth
    cluster = np.cumsum(starts_cluster) - 1
    whole, part = np.divmod((gap.points - gap.points[starts_cluster][cluster]) / bandwidth, 1)
    jumps = np.where(starts_cluster, reach + 1, np.diff(whole, prepend=0))
    firsts = np.flatnonzero(jumps)
    box = np.cumsum(jumps[firsts])
    terms = chebyshev.chebvander(2 * part - 1, degree)
    terms *= np.diff(gap.height, prepend=0)[:, None]
    nodes = chebyshev.chebpts1(degree + 1)
    to_nodes = np.linalg.inv(chebyshev.chebvander(nodes, degree))
    at_nodes = np.add.reduceat(terms, firsts) @ to_nodes

    square = 0.0
    for shift in range(reach + 1):
        partner = np.minimum(np.searchsorted(box, box + shift), len(box) - 1)
        paired = box[partner] == box + shift
        kernel = np.exp(-0.5 * ((nodes[:, None] - nodes) / 2 - shift) ** 2)
        total = ((at_nodes[paired] @ kernel) * at_nodes[partner[paired]]).sum()
        square += 2 * total if shift else total
    return float(np.sqrt(max(square, 0)))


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


OfPanel = Callable[[Panel], Statistic]


@dataclass
class Norm(Statistic):
    """A distance that is the p-norm of the difference between two CDFs' coordinates."""

    distance: Callable[[Gap], float]
    coordinates: Callable[[np.ndarray, Grid], np.ndarray]
    p: float
    cuts: np.ndarray = field(default_factory=lambda: np.zeros(0))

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
            return np.sqrt((own[:, first] + own[:, second] - 2 * gram[:, first, second]).clip(0))
        return np.array([pdist(draw, "minkowski", p=self.p) for draw in points])

    def _norm(self, vectors: np.ndarray) -> np.ndarray:
        top = np.abs(vectors).max(axis=-1, initial=0)
        if self.p in (1, 2, np.inf):
            return top if self.p == np.inf else np.linalg.norm(vectors, self.p, axis=-1)
        return top * np.linalg.norm(vectors / np.maximum(top, 1e-300)[..., None], self.p, axis=-1)


def lp_norm(p: float, factor: float = 1.0) -> Norm:
    def heights(cdfs: np.ndarray, grid: Grid) -> np.ndarray:
        if p == np.inf:
            return cdfs
        return cdfs[..., :-1] * (factor * np.diff(grid.points).clip(0) ** (1 / p))

    return Norm(lambda gap: factor * lp_distance(gap, p), heights, p)


def rate_gap(cuts: Cuts) -> Norm:
    """The Kolmogorov distance at some cuts only."""

    def distance(gap: Gap) -> float:
        at = np.searchsorted(gap.points, cuts.among(gap.points), side="right")
        return float(np.abs(np.append(0, gap.height)[at]).max())

    ends = np.array([cuts.low, cuts.high])
    return Norm(distance, lambda cdfs, grid: grid.at(cdfs, cuts.among(grid.tops)), np.inf, ends)


def lp(p: float) -> OfPanel:
    if p != np.inf:
        check_number("p", p, low=1)
    return lambda panel: lp_norm(p)


def kernel(kernel: str, bandwidth: Any) -> OfPanel:
    check_option("kernel", kernel, KERNELS)
    check_number("bandwidth", bandwidth, strict=True, also="scale")

    def statistic(panel: Panel) -> Statistic:
        if KERNELS[kernel].is_distance:
            return lp_norm(2, factor=2**0.5)
        width = _pooled_std(panel) if isinstance(bandwidth, str) else bandwidth
        distance = partial(kernel_distance, name=kernel, bandwidth=width)
        if kernel == "linear":
            return Norm(distance, lambda cdfs, grid: grid.means(cdfs)[..., None], 2)
        return Norm(distance, _KernelCoordinates(kernel, width), 2)

    return statistic


def total_variation(bins: Any) -> OfPanel:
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

        return Norm(partial(variation_distance, edges=edges), halved_masses, 1, edges)

    return statistic


DISTANCES: dict[str, Callable[..., OfPanel]] = {
    "kolmogorov": partial(lp, np.inf),
    "wasserstein": partial(lp, 1),
    "lp": lp,
    "kernel": kernel,
    "total_variation": total_variation,
}


def pair_values(panel: Panel, statistics: Sequence[Statistic]) -> np.ndarray:
    """Return the exact values, of shape (pairs, statistics)."""
    values = []
    for first, second in zip(*panel.pairs, strict=True):
        gap = panel.gap(first, second)
        values.append([statistic.exact(panel, (first, second), gap) for statistic in statistics])
    if not np.isfinite(values).all():
        raise ValueError("y_pred is too large to measure in float64. Rescale it.")
    return np.array(values)


def snapped(values: Any) -> Any:
    """Undo rounding errors, so that rates of exactly four fifths meet a budget of 0.2."""
    rounded = np.round(values, 6)
    return np.where(np.isclose(values, rounded, rtol=1e-9, atol=0), rounded, values)[()]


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
    variance = np.cov((values - values.min()) / span, aweights=weights, ddof=0)
    return float(span * np.sqrt(variance)) or 1.0  # for constant scores any bandwidth gives 0
