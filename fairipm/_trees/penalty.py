"""The plug-in penalty of all rows, and its slope in each row's score, from histograms.

With `P[a]` the histogram of cell `a`, a stratum's mean over pairs of `D²` is `Σ P[a] K (L P)[a]`,
where `L` is the Laplacian of the graph of pairs over their number. A row's slope is its share of
its cell times the cell's *witness*, `2 K' (L P)[a]`, at the row's score.
"""

from collections.abc import Sequence

import numpy as np

from fairipm._data.terms import Terms
from fairipm._objective.kernels import KERNELS
from fairipm._trees.bins import Bins, bin_scores


class Penalty:
    """The mean of D² over attributes and score columns.

    `smoothed` holds, for each attribute, None or the rows' expected membership of each group, of
    shape (groups, rows). It says which rows carry the slopes, and has no part in the witness.
    """

    def __init__(
        self,
        terms: Sequence[Terms],
        kernel: str,
        bandwidth: float,
        smoothed: Sequence[np.ndarray | None] | None = None,
    ) -> None:
        self._kernel, self._bandwidth = KERNELS[kernel], bandwidth
        n_cells = max(each.compared.size for each in terms)
        # The tables should cost no more than the rows do.
        affordable = max(len(terms[0].stratum), 2**16) // n_cells
        self._n_bins = int(np.clip(affordable, 32, 2048 if self._kernel.is_distance else 256))
        self._attributes = [
            _Cells(each, self._n_bins, expected)
            for each, expected in zip(terms, smoothed or [None] * len(terms), strict=True)
        ]

    def __call__(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the penalty of `scores`, of shape (columns, rows), and its slope in each."""
        value, slopes = 0.0, np.zeros_like(scores)
        share = 1 / (len(scores) * len(self._attributes))
        for column, column_slopes in zip(scores, slopes, strict=True):
            bins = bin_scores(column, self._n_bins)
            matrices = None if self._kernel.is_distance else self._matrices(bins.centers)
            for cells in self._attributes:
                histograms = cells.histograms(bins)
                excess = cells.excess(histograms)
                if matrices is None:
                    part, pull = _by_running_sums(histograms, excess, bins.centers)
                else:
                    rows = excess.reshape(-1, self._n_bins)
                    potential, pull = ((rows @ each).reshape(excess.shape) for each in matrices)
                    part = float((histograms * potential).sum())
                value += share * part
                cells.add_slopes((2 * share * pull).astype(scores.dtype), bins, column_slopes)
        return value, slopes

    def _matrices(self, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the kernel and its slope at `centers[j] - centers[i]`."""
        gap = centers - centers[:, None]
        slope = np.sign(gap) * self._kernel.slope(np.abs(gap), self._bandwidth, np)
        return self._kernel.value(gap, self._bandwidth, np), slope


def _by_running_sums(
    histograms: np.ndarray, excess: np.ndarray, centers: np.ndarray
) -> tuple[float, np.ndarray]:
    """Apply the kernel `-abs(gap)` and its slope, given that each cell's excess sums to zero."""
    below = excess.cumsum(axis=-1)
    products = np.einsum("sgb,sgb->b", histograms.cumsum(axis=-1), below)
    # A bin's own rows lie neither below nor above, which gives ties the slope 0.
    return 2 * float((products[:-1] * np.diff(centers)).sum()), excess - 2 * below


class _Cells:
    """Moves one attribute between rows and tables of shape (strata, groups, bins)."""

    def __init__(self, terms: Terms, n_bins: int, smoothed: np.ndarray | None) -> None:
        compared, self._reference = terms.compared, terms.attribute.reference
        self._shape = (*compared.shape, n_bins)
        self._compared = compared[:, :, None]
        self._n_compared = np.maximum(self._compared.sum(axis=1, keepdims=True), 2)
        self._factor = self._compared * terms.share[:, None, None] / (self._n_compared - 1)

        # A row in no cell is put in the first, with a share of 0.
        stratum = np.maximum(terms.stratum, 0, dtype=np.int32)
        weights = terms.stratum >= 0
        weights = weights if terms.weights is None else weights * terms.weights
        per_mass = np.divide(1, terms.mass, out=np.zeros(compared.shape), where=compared)
        self._is_hard = terms.membership is None
        if terms.membership is None:
            cells = np.maximum(terms.cells, 0, dtype=np.int32)
            self._start = cells * n_bins
            shares = ((terms.cells >= 0) * weights * per_mass.ravel()[cells])[None]
        else:
            self._start = stratum * n_bins
            shares = terms.membership.T * per_mass.T[:, stratum] * weights
        self._shares = np.ascontiguousarray(shares, np.float32)

        self._stratum_start = stratum * n_bins if len(compared) > 1 else None
        carriers = None if self._is_hard else self._shares
        if smoothed is not None:
            carriers = _expected_shares(terms, smoothed, stratum, weights)
        # A stratum's witnesses sum to zero, which saves looking up the first.
        self._contrasts = None if carriers is None else carriers[1:] - carriers[0]
        # NumPy widens keys and weights to 8 bytes, so all rows at once would fill the memory.
        size = max(2**17, compared.size * n_bins)
        self._chunks = [slice(first, first + size) for first in range(0, len(stratum), size)]

    def histograms(self, bins: Bins) -> np.ndarray:
        """Return each compared cell's distribution over the bins, and zeros for the others."""
        result = np.zeros(self._shape)
        tables = [result] if self._is_hard else list(result.swapaxes(0, 1))
        for rows in self._chunks:
            keys = (self._start[rows] + bins.codes[rows]).astype(np.intp)
            for table, shares in zip(tables, self._shares, strict=True):
                table += np.bincount(keys, shares[rows], table.size).reshape(table.shape)
        return result

    def excess(self, histograms: np.ndarray) -> np.ndarray:
        """Return `L P`, times each stratum's share."""
        if self._reference is None:
            mean = histograms.sum(axis=1, keepdims=True) / self._n_compared
            return (histograms - mean) * (2 * self._factor)
        excess = (histograms - histograms[:, [self._reference]]) * self._factor
        excess[:, self._reference] = -excess.sum(axis=1)
        return excess

    def add_slopes(self, witness: np.ndarray, bins: Bins, slopes: np.ndarray) -> None:
        start: np.ndarray | None = self._start
        carriers, tables = self._shares, [witness.ravel()]
        if self._contrasts is not None:
            start, carriers = self._stratum_start, self._contrasts
            tables = [table.ravel() for table in witness.swapaxes(0, 1)[1:]]
        for rows in self._chunks:
            keys = bins.codes[rows] if start is None else start[rows] + bins.codes[rows]
            keys = keys.astype(np.intp)
            for table, shares in zip(tables, carriers, strict=True):
                slopes[rows] += shares[rows] * table.take(keys)


def _expected_shares(
    terms: Terms, smoothed: np.ndarray, stratum: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each row's expected share of each cell of its stratum, whether its group is known.

    Centring makes the shares of every cell sum to 1, however badly the memberships are calibrated.
    Otherwise the penalty would push a whole stratum up or down.
    """
    n_strata = len(terms.compared)
    total = np.maximum(np.bincount(stratum, weights, n_strata), 1e-300)
    known = terms.mass.sum(axis=1, keepdims=True)
    rarity = np.divide(known, terms.mass, out=np.zeros(terms.mass.shape), where=terms.compared)
    even = weights / total[stratum]
    shares = np.empty(smoothed.shape, np.float32)
    for group, expected in enumerate(smoothed):
        mean = np.bincount(stratum, even * expected, n_strata)
        shares[group] = even * (1 + (expected - mean[stratum]) * rarity[stratum, group])
    return shares
