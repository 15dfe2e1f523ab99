"""Describe the small levels of a column, such as a postcode, by numbers that trees can split on.

A level is described by its shrunken mean residual and its share of each group. A split on those is
a split on a set of levels, so the finished trees read the raw column.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fairipm._data.small_levels import level_codes, prior_mass
from fairipm._data.table import Schema
from fairipm._objective.losses import Signal
from fairipm._train.trees.export import Encoding

N_ENCODING_FOLDS = 10  # a row gets its level's numbers from the rows of the other folds
_LEAST_STEP = 0.06  # between two values of an encoding, as a share of one row's noise


class Table(NamedTuple):
    """The columns that the trees see."""

    X: Any
    categorical: list[int]
    encodings: dict[int, Encoding]

    @property
    def sources(self) -> list[int]:
        """For each of these columns, the user's column that it comes from."""
        columns = range(self.X.shape[1])
        return [self.encodings[k].column if k in self.encodings else k for k in columns]

    def as_served(self, X: np.ndarray) -> np.ndarray:
        """Encode some of the user's rows as the finished trees will."""
        table = X[:, self.sources].astype(float)
        for position, (_, values) in self.encodings.items():
            codes = np.nan_to_num(table[:, position], nan=len(values) - 1)
            table[:, position] = values[codes.astype(np.intp)]
        return table


def encode_levels(
    X: np.ndarray, schema: Schema, columns: list[int], signals: list[Signal], folds: np.ndarray
) -> Table:
    """Replace the levels of some columns by their effects on each signal.

    The first signal takes each column's place. The others follow the columns of `X`, in order.
    """
    n_rows, n_columns = X.shape
    n_added = len(columns) * (len(signals) - 1)
    encoded = np.empty((n_rows, n_columns + n_added), order="F")
    encoded[:, :n_columns] = X
    positions = [*columns, *range(n_columns, n_columns + n_added)]
    encodings = {}
    for position, (signal, column) in zip(positions, product(signals, columns), strict=True):
        codes = level_codes(X, column, schema)
        n_levels = len(schema.categories[column] or []) + 1  # with one for a missing value
        encoded[:, position], values = _effects(codes, n_levels, signal, folds)
        encodings[position] = Encoding(column, values)
    categorical = [column for column in schema.unordered if column not in columns]
    return Table(encoded, categorical, encodings)


def _effects(
    codes: np.ndarray, n_levels: int, signal: Signal, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's effect as the other folds estimate it, and each level's from all rows."""
    residuals, masses = signal
    keys = folds * n_levels + codes
    n_keys = N_ENCODING_FOLDS * n_levels
    fold_sums = np.bincount(keys, residuals, n_keys).reshape(-1, n_levels)
    fold_sizes = np.bincount(keys, masses, n_keys).reshape(-1, n_levels)
    sums = fold_sums.sum(axis=0)
    sizes = fold_sizes.sum(axis=0)
    prior = prior_mass(codes, residuals, masses)
    from_others = ((sums - fold_sums) / (sizes - fold_sizes + prior))[folds, codes]

    # Finer values would single out levels, and a row's outcome shows in its neighbours' values.
    dispersion = residuals @ residuals / masses.sum()
    step = max(from_others.std() / 2, _LEAST_STEP * np.sqrt(dispersion / masses.mean()))
    if step == 0:
        step = 1.0
    return np.rint(from_others / step), np.rint(sums / (sizes + prior) / step)
