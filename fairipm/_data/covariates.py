"""The controls of a regression, and the columns on which the groups are regressed."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats
from sklearn.preprocessing import SplineTransformer

# With fewer rows for each column, balancing them would add more than a tenth to the variance.
_ROWS_PER_COLUMN = 10
# The surfaces have no more columns than this in all, which bounds the time.
_MOST_PRODUCTS = 600


class Covariates(NamedTuple):
    """All controls but the one with the most levels, whose constants need no columns."""

    numbers: np.ndarray  # (rows, numeric controls)
    factors: np.ndarray  # (rows, other controls), as codes from 0

    def take(self, rows: np.ndarray) -> "Covariates":
        return Covariates(self.numbers[rows], self.factors[rows])

    def linear(self) -> sparse.csr_array:
        """Return a column for each level and for each number, as in an ordinary regression."""
        slopes = sparse.csr_array(self.numbers - np.median(self.numbers, axis=0))
        return sparse.hstack([*map(_one_hot, self.factors.T), slopes], "csr")

    def flexible(self, level: np.ndarray, n_rows: float) -> sparse.csr_array:
        """Add a curve in each number, and a surface in each pair of controls.

        `level` is the control that has the most levels. The detail grows with `n_rows`, which
        counts the rows outside the largest group, since those are what limits it.
        """
        n_columns = n_rows / _ROWS_PER_COLUMN
        # A quadratic spline's error falls with the cube of its steps, so few of them are needed.
        needed = 2 * n_rows**0.25
        affordable = 1 + n_columns / max(self.numbers.shape[1], 1)
        size = int(min(needed, affordable))
        ranks = self.ranks().T
        curves = [_spline(each, size) for each in ranks] if size > 2 else []

        factors = [each for each in (level, *self.factors.T) if np.ptp(each) > 0]
        n_pairs = math.comb(len(ranks) + len(factors), 2)
        size_in_pair = int(np.sqrt(min(n_columns, _MOST_PRODUCTS) / max(n_pairs, 1)))
        surfaces = []
        if size_in_pair > 1:
            sides = [_spline(each, min(size_in_pair, max(size, 2))) for each in ranks]
            sides += [_one_hot(each, size_in_pair) for each in factors]
            surfaces = [_products(*pair) for pair in combinations(sides, 2)]
        return sparse.hstack([self.linear(), *curves, *surfaces], "csr")

    def ranks(self) -> np.ndarray:
        """Return the numbers as shares from 0 to 1, which no far value can distort."""
        return stats.rankdata(self.numbers, axis=0) / len(self.numbers)


def _one_hot(codes: np.ndarray, most: int | None = None) -> sparse.csr_array:
    """Return a column for each level, or for the commonest ones alone."""
    columns = sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
    commonest_first = np.argsort(-np.bincount(codes), kind="stable")
    return columns[:, commonest_first[:most]]


def _spline(ranks: np.ndarray, size: int) -> sparse.csr_array:
    """Return a spline's `size` columns, or a column for each value if there are no more values."""
    distinct, codes = np.unique(ranks, return_inverse=True)
    if len(distinct) <= size:
        return _one_hot(codes)
    degree = min(size - 1, 2)
    spline = SplineTransformer(size - degree + 1, degree, sparse_output=True)
    return sparse.csr_array(spline.fit_transform(distinct[:, None]))[codes]


def _products(first: sparse.csr_array, second: sparse.csr_array) -> sparse.csr_array:
    """Multiply each column of one matrix by each column of the other."""
    return sparse.hstack([second * column[:, None] for column in first.toarray().T], "csr")
