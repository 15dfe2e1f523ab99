"""Move between one attribute's rows and tables that have a line for each compared cell."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairipm._data.terms import Terms

# NumPy widens keys and weights to 8 bytes, so all rows at once would fill the memory.
_ROWS_AT_ONCE = 2**17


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
            # A family's witnesses sum to zero, which saves looking up the first.
            self._carriers = [
                _Membership(self._cell_of(group), carriers[group] - carriers[0])
                for group in range(1, terms.n_groups)
            ]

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
                keys = (start + codes[rows]).astype(np.intp)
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
