"""The plug-in penalty of all rows, and its slope in each row's score, from histograms.

With `P[a]` the histogram of cell `a`, a stratum's mean over pairs of `D²` is `Σ P[a] K (L P)[a]`,
where `L` is the Laplacian of the graph of pairs over their number. A row's slope is its share of
its cell times the cell's *witness*, `2 K' (L P)[a]`, at the row's score.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fairipm._data.terms import Terms
from fairipm._objective.kernels import KERNELS

_SAMPLE = 512
# NumPy widens keys and weights to 8 bytes, so all rows at once would fill the memory.
_ROWS_AT_ONCE = 2**17


class Bins(NamedTuple):
    codes: np.ndarray  # each row's bin; equal scores share one
    centers: np.ndarray  # increasing


def bin_scores(scores: np.ndarray, n_bins: int) -> Bins:
    """Cut `sign(u) log(1 + |u|)` evenly, where `u` is the robustly standardised score.

    Even bins of the scores themselves would put most rows in one, given a single outlier or the
    probabilities of a rare event. Quantile bins would need a search for every row.
    """
    lowest, highest = scores.min(), scores.max()
    sample = np.sort(scores[:: len(scores) // _SAMPLE | 1])
    median = sample[len(sample) // 2]
    width = float(highest) - float(lowest)
    if width < 1e-20:
        return Bins(np.zeros(len(scores), np.int32), np.full(n_bins, float(median)))
    deviations = np.sort(np.abs(sample[sample != median] - median))
    spread = float(deviations[len(deviations) // 2]) if len(deviations) else width
    spread = max(spread, 1e-15 * width)  # so that `u` fits in single precision

    ends = (np.array([lowest, sample[0], sample[-1], highest], float) - median) / spread
    low, sample_low, sample_high, high = (np.sign(ends) * np.log1p(np.abs(ends))).tolist()
    low, high = max(low, sample_low - 1), min(high, sample_high + 1)
    step = (high - low) / (n_bins - 1)
    # Each line is one pass over the rows, in place.
    centred = scores - median
    position = np.abs(centred)
    position *= 1 / spread
    position += 1
    np.copysign(np.log(position, out=position), centred, out=position)
    position *= 1 / step
    position += 0.5 - low / step
    index = position.clip(0, n_bins - 1, out=position).astype(np.int32)
    grid = low + step * np.arange(n_bins)
    return Bins(index, median + spread * np.sign(grid) * np.expm1(np.abs(grid)))


class _Membership(NamedTuple):
    """Gives each row a share of one cell. Known groups need one, and others one for each group."""

    cell: np.ndarray | int  # one past the last cell for a row that is in none
    shares: np.ndarray | None  # None if a cell's rows have equal shares


class Cells:
    """Cells are in the order of their strata. Only those that are compared take any memory.

    `expected` holds the rows' expected membership of each group, of shape (groups, rows). It says
    which rows carry a cell's slopes, and has no part in the histograms.
    """

    def __init__(self, terms: Terms, expected: np.ndarray | None = None) -> None:
        self.terms = terms
        self.stratum, self.group = np.nonzero(terms.compared)
        self.size = len(self.stratum)
        # A *family* is the cells of one stratum.
        _, self._starts, self.family = np.unique(self.stratum, True, True)
        self._index = np.full((len(terms.compared) + 1, terms.n_groups), self.size, np.int32)
        self._index[self.stratum, self.group] = np.arange(self.size)
        self.reference = None
        if terms.attribute.reference is not None:
            self.reference = self._index[self.stratum, terms.attribute.reference]
        self._per_row = 1 / terms.size[self.stratum, self.group, None]

        self._memberships = self._carriers = self._own_memberships()
        carriers = None
        if expected is not None:
            carriers = _expected_shares(terms, expected)
        elif terms.membership is not None:
            carriers = np.array([each.shares for each in self._memberships])
        if carriers is not None:
            # A stratum's group gradients sum to zero, so group 0 is implied.
            others = enumerate(carriers[1:] - carriers[0], start=1)
            self._carriers = [_Membership(self._cell_of(group), own) for group, own in others]

    def total(self, table: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        """Sum, or otherwise combine, the lines of each family."""
        return combine.reduceat(table, self._starts, axis=0)

    def histograms(
        self, codes: np.ndarray, n_bins: int, factors: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each cell's distribution over the bins, with each row's share times its factor."""
        table = np.zeros((self.size + 1) * n_bins)
        for rows, keys, shares in self._pieces(self._memberships, codes, n_bins):
            if factors is not None:
                shares = factors[rows] if shares is None else shares * factors[rows]
            table += np.bincount(keys, shares, len(table))
        table = table.reshape(-1, n_bins)[:-1]
        return table * self._per_row if self._memberships[0].shares is None else table

    def position(self, stratum: np.ndarray, group: np.ndarray) -> np.ndarray:
        return self._index[stratum, group]

    def shares(self) -> sparse.csr_array:
        """Return each row's share of each cell, in the shape (cells, rows)."""
        terms, rows = self.terms, np.arange(len(self.terms.stratum))
        weights = np.ones(len(rows)) if terms.weights is None else terms.weights
        members = [weights] if terms.membership is None else weights * terms.membership.T
        shape = self.size + 1, len(rows)
        matrix = sparse.csr_array(shape)
        for (cell, _), own in zip(self._memberships, members, strict=True):
            matrix += sparse.csr_array((own, (np.broadcast_to(cell, len(rows)), rows)), shape)
        return sparse.diags_array(1 / terms.mass[self.stratum, self.group]) @ matrix[:-1]

    def add_slopes(self, witness: np.ndarray, codes: np.ndarray, slopes: np.ndarray) -> None:
        """Add to each row its share of each cell times that cell's witness at the row's bin."""
        table = np.zeros((self.size + 1, witness.shape[1]), slopes.dtype)
        table[:-1] = witness * self._per_row if self._carriers[0].shares is None else witness
        for rows, keys, shares in self._pieces(self._carriers, codes, witness.shape[1]):
            values = table.take(keys, mode="clip")  # "raise" checks each key, and is slower
            if shares is not None:
                values *= shares
            slopes[rows] += values

    def _pieces(
        self, memberships: list[_Membership], codes: np.ndarray, n_bins: int
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray | None]]:
        step = max(_ROWS_AT_ONCE, self.size * n_bins)
        for first in range(0, len(codes), step):
            rows = slice(first, first + step)
            for cell, shares in memberships:
                start = (cell if isinstance(cell, int) else cell[rows]) * n_bins
                keys = np.add(start, codes[rows], dtype=np.intp)
                yield rows, keys, None if shares is None else shares[rows]

    def _cell_of(self, group: int) -> np.ndarray | int:
        stratum = self.terms.stratum
        return self._index[stratum, group] if stratum.any() else int(self._index[0, group])

    def _own_memberships(self) -> list[_Membership]:
        terms = self.terms
        per_mass = np.append(1 / terms.mass[self.stratum, self.group], 0)
        weights = 1.0 if terms.weights is None else terms.weights
        if terms.membership is None:
            codes = terms.attribute.codes
            cell = self._index[np.where(codes < 0, -1, terms.stratum), codes]
            shares = (weights * per_mass[cell]).astype(np.float32)
            return [_Membership(cell, None if terms.weights is None else shares)]
        cells = map(self._cell_of, range(terms.n_groups))
        return [
            _Membership(cell, (weights * members * per_mass[cell]).astype(np.float32))
            for cell, members in zip(cells, terms.membership.T, strict=True)
        ]


def _expected_shares(terms: Terms, expected: np.ndarray) -> np.ndarray:
    """Return each row's expected share of each cell of its stratum, whether its group is known.

    Centring makes the shares of every cell sum to 1, however badly the memberships are calibrated.
    Otherwise the penalty would push a whole stratum up or down.
    """
    n_strata, stratum = len(terms.compared), np.maximum(terms.stratum, 0)
    weights = (terms.stratum >= 0) * (1.0 if terms.weights is None else terms.weights)
    if terms.adjustment is not None:
        per_mass = np.divide(1, terms.mass, out=np.zeros(terms.mass.shape), where=terms.compared)
        members = terms.adjustment.memberships(expected.T)
        return (members * weights[:, None] * per_mass[stratum]).T.astype(np.float32, order="C")
    total = np.maximum(np.bincount(stratum, weights, n_strata), 1e-300)
    known = terms.mass.sum(axis=1, keepdims=True)
    rarity = np.divide(known, terms.mass, out=np.zeros(terms.mass.shape), where=terms.compared)
    even = weights / total[stratum]
    shares = np.empty(expected.shape, np.float32)
    for group, members in enumerate(expected):
        mean = np.bincount(stratum, even * members, n_strata)
        shares[group] = even * (1 + (members - mean[stratum]) * rarity[stratum, group])
    return shares


class Penalty:
    """The mean of D² over attributes and score columns. `expected` is as in `Cells`."""

    def __init__(
        self, terms: Sequence[Terms], kernel: str, bandwidth: float, expected: Sequence[Any] = ()
    ) -> None:
        self._kernel, self._bandwidth = KERNELS[kernel], bandwidth
        self._attributes = list(map(Cells, terms, expected or [None] * len(terms)))
        # The tables should cost no more than the rows do.
        affordable = max(len(terms[0].stratum), 2**16) // max(c.size for c in self._attributes)
        self.n_bins = int(np.clip(affordable, 32, 2048 if self._kernel.is_distance else 256))

    def __call__(
        self, scores: np.ndarray, scale: float = 1.0, grids: Sequence[np.ndarray] | None = None
    ) -> tuple[float, np.ndarray]:
        """Return the penalty of `scores`, (columns, rows), and its slopes times `scale`.

        With `grids`, a row is shared between the two nearest points of its column's grid. The value
        is then continuous, and the slopes are exactly its own, as a line search needs.
        """
        value, slopes = 0.0, np.zeros_like(scores)
        share = 1 / (len(scores) * len(self._attributes))
        for index, column in enumerate(scores):
            if grids is None:
                (codes, points), beyond = bin_scores(column, self.n_bins), None
            else:
                points = grids[index]
                position = np.interp(column, points, np.arange(len(points)))
                codes = np.minimum(position.astype(np.int32), len(points) - 2)
                beyond = position - codes
            matrices = None if self._kernel.is_distance else self._matrices(points)
            for cells in self._attributes:
                histograms = cells.histograms(codes, len(points))
                if beyond is not None:
                    histograms -= np.diff(cells.histograms(codes, len(points), beyond), prepend=0)
                excess = _excess(cells, histograms)
                if matrices is None:
                    part, below = _by_running_sums(histograms, excess, points)
                    # A bin's own rows lie neither below nor above, which gives ties the slope 0.
                    pull = excess - 2 * below if beyond is None else -2 * below[:, :-1]
                else:
                    potential = excess @ matrices[0]
                    part = (histograms * potential).sum()
                    between = np.diff(potential) / np.diff(points) if grids else None
                    pull = excess @ matrices[1] if between is None else between
                value += share * float(part)
                cells.add_slopes(2 * share * scale * pull, codes, slopes[index])
        return value, slopes

    def grid(self, scores: np.ndarray) -> np.ndarray:
        """Return points that are dense where the scores are, with room for them to spread."""
        centers = bin_scores(scores, self.n_bins).centers
        beyond = max(np.ptp(scores), 1e-3) * np.geomspace(0.01, 100, 12)
        return np.unique([*(centers[0] - beyond), *centers, *(centers[-1] + beyond)])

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
