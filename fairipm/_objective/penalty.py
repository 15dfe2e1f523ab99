"""The plug-in penalty of all rows, and its slope in each row's score, from histograms.

With `P[a]` the histogram of cell `a`, a stratum's mean over pairs of `D²` is `Σ P[a] K (L P)[a]`,
where `L` is the Laplacian of the graph of pairs over their number. A row's slope is its share of
its cell times the cell's *witness*, `2 K' (L P)[a]`, at the row's score.
"""

from collections.abc import Sequence

import numpy as np

from fairipm._data.terms import Terms
from fairipm._objective.bins import bin_scores
from fairipm._objective.cells import Cells
from fairipm._objective.kernels import KERNELS


class Penalty:
    """The mean of D² over attributes and score columns. `expected` is as in `Cells`."""

    def __init__(
        self,
        terms: Sequence[Terms],
        kernel: str,
        bandwidth: float,
        expected: Sequence[np.ndarray | None] | None = None,
    ) -> None:
        self._kernel, self._bandwidth = KERNELS[kernel], bandwidth
        self._attributes = list(map(Cells, terms, expected or [None] * len(terms)))
        # The tables should cost no more than the rows do.
        affordable = max(len(terms[0].stratum), 2**16) // max(c.size for c in self._attributes)
        self.n_bins = int(np.clip(affordable, 32, 2048 if self._kernel.is_distance else 256))

    def __call__(self, scores: np.ndarray, scale: float = 1.0) -> tuple[float, np.ndarray]:
        """Return the penalty of `scores`, (columns, rows), and its slopes times `scale`."""
        value, slopes = 0.0, np.zeros_like(scores)
        share = 1 / (len(scores) * len(self._attributes))
        for column, column_slopes in zip(scores, slopes, strict=True):
            codes, centers = bin_scores(column, self.n_bins)
            matrices = None if self._kernel.is_distance else self._matrices(centers)
            for cells in self._attributes:
                histograms = cells.histograms(codes, self.n_bins)
                excess = _excess(cells, histograms)
                if matrices is None:
                    part, below = _by_running_sums(histograms, excess, centers)
                    # A bin's own rows lie neither below nor above, which gives ties the slope 0.
                    pull = excess - 2 * below
                else:
                    part, pull = (histograms * (excess @ matrices[0])).sum(), excess @ matrices[1]
                value += share * float(part)
                cells.add_slopes(2 * share * scale * pull, codes, column_slopes)
        return value, slopes

    def on_grids(self, scores: np.ndarray, grids: Sequence[np.ndarray]) -> tuple[float, np.ndarray]:
        """Do the same with each row shared between the two nearest points of a fixed grid.

        The value is then continuous, and the slopes are exactly its own, as a line search needs.
        """
        value, slopes = 0.0, np.zeros_like(scores)
        share = 1 / (len(scores) * len(self._attributes))
        for column, grid, column_slopes in zip(scores, grids, slopes, strict=True):
            position = np.interp(column, grid, np.arange(len(grid)))
            codes = np.minimum(position.astype(np.int32), len(grid) - 2)
            gram = None if self._kernel.is_distance else self._matrices(grid)[0]
            for cells in self._attributes:
                moved_up = cells.histograms(codes, len(grid), position - codes)
                histograms = cells.histograms(codes, len(grid)) - moved_up
                histograms[:, 1:] += moved_up[:, :-1]
                excess = _excess(cells, histograms)
                if gram is None:
                    part, below = _by_running_sums(histograms, excess, grid)
                    pull = -2 * below[:, :-1]
                else:
                    potential = excess @ gram
                    part = (histograms * potential).sum()
                    pull = np.diff(potential) / np.diff(grid)
                value += share * float(part)
                cells.add_slopes(2 * share * pull, codes, column_slopes)
        return value, slopes

    def _matrices(self, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the kernel and its slope at `centers[j] - centers[i]`."""
        gap = centers - centers[:, None]
        slope = np.sign(gap) * self._kernel.slope(np.abs(gap), self._bandwidth, np)
        return self._kernel.value(gap, self._bandwidth, np), slope


def _excess(cells: Cells, histograms: np.ndarray) -> np.ndarray:
    """Return `L P`, times each stratum's share."""
    n_compared = np.bincount(cells.family)[cells.family, None]
    factor = cells.terms.share[cells.stratum, None] / (n_compared - 1)
    if cells.reference is None:
        mean = cells.total(histograms)[cells.family] / n_compared
        return (histograms - mean) * (2 * factor)
    excess = (histograms - histograms[cells.reference]) * factor
    excess[np.unique(cells.reference)] = -cells.total(excess)
    return excess


def _by_running_sums(
    histograms: np.ndarray, excess: np.ndarray, centers: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the value under the kernel `-abs(gap)`, and the excess at or below each bin."""
    below = excess.cumsum(axis=-1)
    products = np.einsum("cb,cb->b", histograms.cumsum(axis=-1), below)
    return 2 * float((products[:-1] * np.diff(centers)).sum()), below
