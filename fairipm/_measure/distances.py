"""The five distances between two weighted samples: exactly, in time O(n), and on a grid.

Every distance is a norm of the gap between the two CDFs, so all take the same `Gap`.
"""

import math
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
from fairipm._input.checks import MOST_CLASSES
from fairipm._input.parameters import check_count, check_number, check_option
from fairipm._measure.cdfs import Cuts, Gap, Panel
from fairipm._objective.kernels import KERNELS

Pairs = tuple[np.ndarray, np.ndarray]

_DEGREE = 15  # of the polynomials that stand in for the Gaussian kernel
_REACH = 9  # Beyond this many bandwidths, the Gaussian kernel is below 3e-18.
_MANY_PAIRS_A_GROUP = 4  # From here on, the pairs' differences are not all formed at once.
_AUTO_BINS = 10  # Total variation cuts continuous scores at their deciles.
_MOST_BASIS_POINTS = 256  # Neighbouring bins are merged, to keep a kernel's basis this small.


def lp_distance(gap: Gap, p: float) -> float:
    """Return `(∫ |F_a - F_b|^p)^(1/p)`, which for an infinite p is the largest gap."""
    height = np.abs(gap.height[:-1])
    top = float(height.max(initial=0))
    if p == np.inf or top == 0:
        return top
    if p in (1, 2):
        return float(np.einsum("i,i", height**p, np.diff(gap.points)) ** (1 / p))
    # Heights are relative to the top, so that a large p does not underflow to a reassuring zero.
    return top * float(np.einsum("i,i", (height / top) ** p, np.diff(gap.points)) ** (1 / p))


def variation_distance(gap: Gap, edges: np.ndarray) -> float:
    """Return half the L1 distance between histograms whose bins are closed on the right."""
    at_edges = np.append(0, gap.height)[np.searchsorted(gap.points, edges, side="right")]
    return float(np.abs(np.diff(at_edges, prepend=0, append=0)).sum() / 2)


def kernel_distance(gap: Gap, name: str, bandwidth: float) -> float:
    """Use a kernel's linear-time formula if it has one here, and otherwise sum over all pairs."""
    if name == "linear":
        return abs(float(gap.height[:-1] @ np.diff(gap.points)))
    if name == "gaussian":
        return gaussian_distance(gap, bandwidth)
    if name == "laplacian":
        return laplacian_distance(gap, bandwidth)
    mass = np.diff(gap.height, prepend=0)
    value = KERNELS[name].value
    square = mass @ [value(gap.points - point, bandwidth, np) @ mass for point in gap.points]
    return float(np.sqrt(max(square, 0)))


def laplacian_distance(gap: Gap, bandwidth: float) -> float:
    """Return D exactly, from `D² = Σ_k A_k² (1 - r_k²)`, where `A_k = mass_k + r_(k-1) A_(k-1)`.

    `r_k` is the kernel between points k and k + 1. The recursion is a bidiagonal system.
    """
    step = np.append(np.diff(gap.points) / bandwidth, np.inf)
    bands = np.stack([np.ones(len(step)), -np.exp(-step)])
    decayed, _ = dtbtrs(bands, np.diff(gap.height, prepend=0), uplo="L")
    return float(np.sqrt(decayed**2 @ -np.expm1(-2 * step)))


def gaussian_distance(gap: Gap, bandwidth: float) -> float:
    """Return D by a fast Gauss transform, with an error in D² below 1e-12.

    The line is cut into boxes one bandwidth wide. Between two boxes the kernel is a polynomial to
    that precision, so each box is summed up by its Chebyshev moments.
    """
    box, firsts, within_box = _boxes(gap.points, bandwidth)
    terms = chebyshev.chebvander(2 * within_box - 1, _DEGREE)
    terms *= np.diff(gap.height, prepend=0)[:, None]
    nodes = chebyshev.chebpts1(_DEGREE + 1)
    to_nodes = np.linalg.inv(chebyshev.chebvander(nodes, _DEGREE))
    at_nodes = np.add.reduceat(terms, firsts) @ to_nodes

    square = 0.0
    for shift in range(_REACH + 1):
        partner = np.minimum(np.searchsorted(box, box + shift), len(box) - 1)
        paired = box[partner] == box + shift
        kernel = np.exp(-0.5 * ((nodes[:, None] - nodes) / 2 - shift) ** 2)
        total = ((at_nodes[paired] @ kernel) * at_nodes[partner[paired]]).sum()
        square += total if shift == 0 else 2 * total  # Two different boxes pair in both orders.
    return float(np.sqrt(max(square, 0)))


def _boxes(points: np.ndarray, bandwidth: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each occupied box's number and first point, and each point's place in its box."""
    # Each cluster of points is measured from its own start, so an outlier costs no precision.
    starts_cluster = np.diff(points, prepend=-np.inf) > _REACH * bandwidth
    cluster = np.cumsum(starts_cluster) - 1
    whole, within_box = np.divmod((points - points[starts_cluster][cluster]) / bandwidth, 1)
    jumps = np.where(starts_cluster, _REACH + 1, np.diff(whole, prepend=0))
    firsts = np.flatnonzero(jumps)
    return np.cumsum(jumps[firsts]), firsts, within_box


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


StatisticMaker = Callable[[Panel], Statistic]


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
        points = self.coordinates(cdfs, grid)
        first, second = pairs
        n_groups = cdfs.shape[1]
        if len(first) < _MANY_PAIRS_A_GROUP * n_groups:
            return self._norm(points[:, first] - points[:, second])
        if self.p == 2:
            points = points - points.mean(axis=1, keepdims=True)
            gram = points @ points.transpose(0, 2, 1)
            own = np.einsum("rgg->rg", gram)
            return np.sqrt((own[:, first] + own[:, second] - 2 * gram[:, first, second]).clip(0))
        # So many pairs are all the pairs, in the order that pdist has too.
        return np.array([pdist(draw, "minkowski", p=self.p) for draw in points])

    def _norm(self, vectors: np.ndarray) -> np.ndarray:
        top = np.abs(vectors).max(axis=-1, initial=0)
        if self.p == np.inf:
            return top
        if self.p in (1, 2):
            return np.linalg.norm(vectors, self.p, axis=-1)
        # As in `lp_distance`, a large p must not underflow.
        return top * np.linalg.norm(vectors / np.maximum(top, 1e-300)[..., None], self.p, axis=-1)


def lp_norm(p: float, factor: float = 1.0) -> Norm:
    """Return the Lp distance between CDFs, times a factor, as a statistic."""

    def heights(cdfs: np.ndarray, grid: Grid) -> np.ndarray:
        if p == np.inf:
            return cdfs
        return cdfs[..., :-1] * (factor * np.diff(grid.points).clip(0) ** (1 / p))

    return Norm(lambda gap: factor * lp_distance(gap, p), heights, p)


def rate_gap(cuts: Cuts) -> Norm:
    """Return the Kolmogorov distance at some cuts only, as a statistic."""

    def distance(gap: Gap) -> float:
        at = np.searchsorted(gap.points, cuts.among(gap.points), side="right")
        return float(np.abs(np.append(0, gap.height)[at]).max())

    def at_cuts(cdfs: np.ndarray, grid: Grid) -> np.ndarray:
        return grid.at(cdfs, cuts.among(grid.tops))

    return Norm(distance, at_cuts, np.inf, np.array([cuts.low, cuts.high]))


def _lp_maker(p: float) -> StatisticMaker:
    if p != np.inf:
        check_number("p", p, low=1)
    return lambda panel: lp_norm(p)


def _kernel_maker(kernel: str, bandwidth: Any) -> StatisticMaker:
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


def _total_variation_maker(bins: Any) -> StatisticMaker:
    if np.ndim(bins) == 0:
        check_count("bins", bins, low=2, also="auto")
    elif np.ndim(bins) > 1 or len(bins) < 2 or not (np.diff(bins) > 0).all():
        raise ValueError(f"bins must be 'auto', a count, or increasing edges; got {bins!r}.")

    def statistic(panel: Panel) -> Statistic:
        edges = _histogram_edges(panel, bins)

        def halved_masses(cdfs: np.ndarray, grid: Grid) -> np.ndarray:
            return np.diff(grid.at(cdfs, np.append(edges, np.inf)), prepend=0) / 2

        return Norm(partial(variation_distance, edges=edges), halved_masses, 1, edges)

    return statistic


def _histogram_edges(panel: Panel, bins: Any) -> np.ndarray:
    """Return the edges that the `bins` argument stands for, of bins closed on the right."""
    if isinstance(bins, str):
        distinct = np.unique(panel.values)
        if len(distinct) <= MOST_CLASSES:
            return distinct
        return quantile_edges(panel.values, panel.weights, _AUTO_BINS)
    edges = np.asarray(bins, dtype=float)
    if edges.ndim == 0:
        edges = np.linspace(panel.values.min(), panel.values.max(), bins + 1)
    # numpy.histogram closes bins on the left, and the last on both sides.
    return np.append(np.nextafter(edges[:-1], -np.inf), edges[-1])


# Each function checks its metric's own keywords, and returns what makes a panel's statistic.
DISTANCES: dict[str, Callable[..., StatisticMaker]] = {
    "kolmogorov": partial(_lp_maker, np.inf),
    "wasserstein": partial(_lp_maker, 1),
    "lp": _lp_maker,
    "kernel": _kernel_maker,
    "total_variation": _total_variation_maker,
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
        self._kernel = KERNELS[kernel]
        self._bandwidth = bandwidth
        self._basis: np.ndarray | None = None

    def __call__(self, cdfs: np.ndarray, grid: Grid) -> np.ndarray:
        step = math.ceil(len(grid.points) / _MOST_BASIS_POINTS)
        starts = np.arange(0, len(grid.points), step)
        if self._basis is None:
            points = grid.points[np.minimum(starts + step // 2, len(grid.points) - 1)]
            gram = self._kernel.value(points[:, None] - points, self._bandwidth, np)
            eigenvalues, vectors = np.linalg.eigh(gram)
            self._basis = vectors * np.sqrt(np.maximum(eigenvalues, 0))
        return np.add.reduceat(np.diff(cdfs, prepend=0), starts, axis=-1) @ self._basis


def _pooled_std(panel: Panel) -> float:
    """Return the standard deviation of all the groups' values together."""
    values = panel.values
    span = np.ptp(values) or 1.0
    variance = np.cov((values - values.min()) / span, aweights=panel.weights, ddof=0)
    return float(span * np.sqrt(variance)) or 1.0  # For constant scores, any bandwidth gives 0.
