"""Distances between two weighted samples, in time O(n) once each is sorted.

Every distance is a norm of the gap between the two CDFs, so all take the same `Gap`.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy.linalg.lapack import dtbtrs

from fairipm._objective.kernels import KERNELS


class Sample(NamedTuple):
    values: np.ndarray  # sorted
    cdf: np.ndarray  # cdf[i] is the share of the weight in the first i values

    def at(self, points: np.ndarray) -> np.ndarray:
        """Return the share of the weight at or below each point."""
        return self.cdf[np.searchsorted(self.values, points, side="right")]


class Gap(NamedTuple):
    points: np.ndarray  # the distinct values of both samples, sorted
    height: np.ndarray  # F_a - F_b, from each point up to the next


def make_sample(sorted_values: np.ndarray, weights: np.ndarray | None) -> Sample:
    if weights is None:
        cdf = np.arange(len(sorted_values) + 1.0)
    else:
        cdf = np.concatenate([[0.0], np.cumsum(weights)])
    cdf /= cdf[-1]
    return Sample(sorted_values, cdf)


def cdf_gap(a: Sample, b: Sample) -> Gap:
    points = np.concatenate([a.values, b.values])
    order = np.argsort(points, kind="stable")  # on two sorted runs, this is a linear merge
    points = points[order]
    n_a = np.cumsum(order < len(a.values))
    n_b = np.arange(1, len(points) + 1) - n_a
    last_of_tie = np.append(points[1:] != points[:-1], True)
    if not last_of_tie.all():
        points, n_a, n_b = points[last_of_tie], n_a[last_of_tie], n_b[last_of_tie]
    return Gap(points, a.cdf[n_a] - b.cdf[n_b])


def lp(gap: Gap, p: float) -> float:
    height = np.abs(gap.height[:-1])
    top = float(height.max(initial=0))
    if p == np.inf or top == 0:
        return top
    if p in (1, 2):
        return float(np.einsum("i,i", height**p, np.diff(gap.points)) ** (1 / p))
    # Relative to the top, so that a large p does not underflow to a reassuring zero.
    return top * float(np.einsum("i,i", (height / top) ** p, np.diff(gap.points)) ** (1 / p))


def energy(gap: Gap) -> float:
    return 2**0.5 * lp(gap, 2)


def total_variation(gap: Gap, edges: np.ndarray) -> float:
    """Half the L1 distance between histograms whose bins are closed on the right."""
    at_edges = np.append(0, gap.height)[np.searchsorted(gap.points, edges, side="right")]
    return float(np.abs(np.diff(at_edges, prepend=0, append=0)).sum() / 2)


def kernel(gap: Gap, name: str, bandwidth: float) -> float:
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
