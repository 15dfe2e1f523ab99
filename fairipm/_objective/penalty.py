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

_SAMPLE_SIZE = 512  # About this many scores decide the centre and the spread of the bins.
# NumPy widens keys and weights to 8 bytes, so all rows at once would fill the memory.
_ROWS_AT_ONCE = 2**17
# The histograms may hold as many numbers as there are rows, or this many if that is more.
_LEAST_TABLE_SIZE = 2**16
_FEWEST_BINS = 32
_MOST_BINS_FOR_SUMS = 2048  # The energy kernel needs only running sums over the bins.
_MOST_BINS_FOR_MATRICES = 256  # The other kernels need a matrix of bins by bins.


class Bins(NamedTuple):
    codes: np.ndarray  # each row's bin; equal scores share one
    centers: np.ndarray  # increasing


def bin_scores(scores: np.ndarray, n_bins: int) -> Bins:
    """Cut `sign(u) log(1 + |u|)` evenly, where `u` is the robustly standardised score.

    Even bins of the scores themselves would put most rows in one, given a single outlier or the
    probabilities of a rare event. Quantile bins would need a search for every row.
    """
    lowest, highest = scores.min(), scores.max()
    stride = (len(scores) // _SAMPLE_SIZE) | 1  # It is odd, and so at least 1.
    sample = np.sort(scores[::stride])
    median = sample[len(sample) // 2]
    width = float(highest) - float(lowest)
    if width < 1e-20:
        return Bins(np.zeros(len(scores), np.int32), np.full(n_bins, float(median)))
    deviations = np.sort(np.abs(sample[sample != median] - median))
    spread = float(deviations[len(deviations) // 2]) if len(deviations) else width
    spread = max(spread, 1e-15 * width)  # Then `u` fits in single precision.

    ends = (np.array([lowest, sample[0], sample[-1], highest], float) - median) / spread
    low, sample_low, sample_high, high = (np.sign(ends) * np.log1p(np.abs(ends))).tolist()
    low = max(low, sample_low - 1)
    high = min(high, sample_high + 1)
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
    """One attribute's cells, in the order of their strata. Only those compared take any memory.

    `expected` holds the rows' expected membership of each group, of shape (groups, rows). It says
    which rows carry a cell's slopes, and has no part in the histograms.
    """

    def __init__(self, terms: Terms, expected: np.ndarray | None = None) -> None:
        self.terms = terms
        self.stratum, self.group = np.nonzero(terms.compared)
        self.size = len(self.stratum)
        # A *family* is the cells of one stratum.
        _, self._starts, self.family = np.unique(
            self.stratum, return_index=True, return_inverse=True
        )
        self._index = np.full((len(terms.compared) + 1, terms.n_groups), self.size, np.int32)
        self._index[self.stratum, self.group] = np.arange(self.size)
        self.reference = None
        if terms.attribute.reference is not None:
            self.reference = self._index[self.stratum, terms.attribute.reference]
        self._per_row = 1 / terms.size[self.stratum, self.group, None]

        self._memberships = self._own_memberships()
        self._carriers = self._slope_carriers(expected)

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
        """Return the cell of each stratum and group, or `size` if it is not compared."""
        return self._index[stratum, group]

    def shares(self) -> sparse.csr_array:
        """Return each row's share of each cell, in the shape (cells, rows)."""
        terms = self.terms
        rows = np.arange(len(terms.stratum))
        weights = np.ones(len(rows)) if terms.weights is None else terms.weights
        members = [weights] if terms.membership is None else weights * terms.membership.T
        shape = self.size + 1, len(rows)
        matrix = sparse.csr_array(shape)
        for (cell, _), own in zip(self._memberships, members, strict=True):
            cells = np.broadcast_to(cell, len(rows))
            matrix += sparse.csr_array((own, (cells, rows)), shape)
        return sparse.diags_array(1 / terms.mass[self.stratum, self.group]) @ matrix[:-1]

    def add_slopes(self, witness: np.ndarray, codes: np.ndarray, slopes: np.ndarray) -> None:
        """Add to each row its share of each cell times that cell's witness at the row's bin."""
        table = np.zeros((self.size + 1, witness.shape[1]), slopes.dtype)
        table[:-1] = witness * self._per_row if self._carriers[0].shares is None else witness
        for rows, keys, shares in self._pieces(self._carriers, codes, witness.shape[1]):
            values = table.take(keys, mode="clip")  # "raise" checks each key, and is slower.
            if shares is not None:
                values *= shares
            slopes[rows] += values

    def _pieces(
        self, memberships: list[_Membership], codes: np.ndarray, n_bins: int
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray | None]]:
        """Yield some rows at a time, with their keys in a flat table of bins, and their shares."""
        step = max(_ROWS_AT_ONCE, self.size * n_bins)
        for first in range(0, len(codes), step):
            rows = slice(first, first + step)
            for cell, shares in memberships:
                cells = cell if isinstance(cell, int) else cell[rows]
                keys = np.add(cells * n_bins, codes[rows], dtype=np.intp)
                yield rows, keys, None if shares is None else shares[rows]

    def _cell_of(self, group: int) -> np.ndarray | int:
        """Return the group's cell in each row's stratum, as one number if all rows share it."""
        stratum = self.terms.stratum
        return self._index[stratum, group] if stratum.any() else int(self._index[0, group])

    def _own_memberships(self) -> list[_Membership]:
        """Return the memberships from which the histograms are made."""
        terms = self.terms
        per_mass = np.append(1 / terms.mass[self.stratum, self.group], 0)
        weights = 1.0 if terms.weights is None else terms.weights
        if terms.membership is None:
            codes = terms.attribute.codes
            cell = self._index[np.where(codes < 0, -1, terms.stratum), codes]
            if terms.weights is None:
                return [_Membership(cell, None)]
            return [_Membership(cell, (weights * per_mass[cell]).astype(np.float32))]
        cells = map(self._cell_of, range(terms.n_groups))
        return [
            _Membership(cell, (weights * members * per_mass[cell]).astype(np.float32))
            for cell, members in zip(cells, terms.membership.T, strict=True)
        ]

    def _slope_carriers(self, expected: np.ndarray | None) -> list[_Membership]:
        """Return the memberships through which the cells' slopes reach the rows."""
        if expected is not None:
            shares = _expected_shares(self.terms, expected)
        elif self.terms.membership is not None:
            shares = np.array([each.shares for each in self._memberships])
        else:
            return self._memberships
        # A stratum's group gradients sum to zero, so group 0 is implied.
        others = enumerate(shares[1:] - shares[0], start=1)
        return [_Membership(self._cell_of(group), own) for group, own in others]


def _expected_shares(terms: Terms, expected: np.ndarray) -> np.ndarray:
    """Return each row's expected share of each cell of its stratum, whether its group is known.

    Centring makes the shares of every cell sum to 1, however badly the memberships are calibrated.
    Otherwise the penalty would push a whole stratum up or down.
    """
    n_strata = len(terms.compared)
    stratum = np.maximum(terms.stratum, 0)
    weights = np.ones(len(stratum)) if terms.weights is None else terms.weights
    weights = (terms.stratum >= 0) * weights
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
        self._kernel = KERNELS[kernel]
        self._bandwidth = bandwidth
        if expected:
            self._attributes = [Cells(*each) for each in zip(terms, expected, strict=True)]
        else:
            self._attributes = [Cells(each) for each in terms]
        table_size = max(len(terms[0].stratum), _LEAST_TABLE_SIZE)
        affordable = table_size // max(cells.size for cells in self._attributes)
        most_bins = _MOST_BINS_FOR_SUMS if self._kernel.is_distance else _MOST_BINS_FOR_MATRICES
        self.n_bins = int(np.clip(affordable, _FEWEST_BINS, most_bins))

    def __call__(
        self, scores: np.ndarray, scale: float = 1.0, grids: Sequence[np.ndarray] | None = None
    ) -> tuple[float, np.ndarray]:
        """Return the penalty of `scores`, (columns, rows), and its slopes times `scale`.

        With `grids`, a row is shared between the two nearest points of its column's grid. The value
        is then continuous, and the slopes are exactly its own, as a line search needs.
        """
        value = 0.0
        slopes = np.zeros_like(scores)
        is_interpolated = grids is not None
        share = 1 / (len(scores) * len(self._attributes))
        for index, column in enumerate(scores):
            if grids is None:
                codes, points = bin_scores(column, self.n_bins)
                beyond = None
            else:
                points = grids[index]
                codes, beyond = _place_on_grid(column, points)
            matrices = None if self._kernel.is_distance else self._matrices(points)
            for cells in self._attributes:
                histograms = cells.histograms(codes, len(points))
                if beyond is not None:
                    histograms -= np.diff(cells.histograms(codes, len(points), beyond), prepend=0)
                excess = _excess(cells, histograms)
                if matrices is None:
                    part, pull = _by_running_sums(histograms, excess, points, is_interpolated)
                else:
                    part, pull = _by_matrices(histograms, excess, points, is_interpolated, matrices)
                value += share * part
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


def _place_on_grid(scores: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the point below each score, and what share of the way it lies to the next one."""
    position = np.interp(scores, points, np.arange(len(points)))
    codes = np.minimum(position.astype(np.int32), len(points) - 2)
    return codes, position - codes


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
    histograms: np.ndarray, excess: np.ndarray, points: np.ndarray, is_interpolated: bool
) -> tuple[float, np.ndarray]:
    """Return the value under the kernel `-abs(gap)`, and half of each cell's witness.

    The witness is at the points or, if the rows are interpolated, between them.
    """
    below = excess.cumsum(axis=-1)
    products = np.einsum("cb,cb->b", histograms.cumsum(axis=-1), below)
    value = 2 * float((products[:-1] * np.diff(points)).sum())
    if is_interpolated:
        return value, -2 * below[:, :-1]
    # A bin's own rows lie neither below nor above, which gives ties the slope 0.
    return value, excess - 2 * below


def _by_matrices(
    histograms: np.ndarray,
    excess: np.ndarray,
    points: np.ndarray,
    is_interpolated: bool,
    matrices: tuple[np.ndarray, np.ndarray],
) -> tuple[float, np.ndarray]:
    """Return what `_by_running_sums` does, for any kernel, from its values and its slopes."""
    kernel, kernel_slope = matrices
    potential = excess @ kernel
    value = float((histograms * potential).sum())
    if is_interpolated:
        return value, np.diff(potential) / np.diff(points)
    return value, excess @ kernel_slope
