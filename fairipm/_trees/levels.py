"""Give the trees a few numbers in place of a column of many small levels, such as a postcode.

Trees would memorise the outcomes and the groups of each level's few rows. So a level is described
by its shrunken mean residual and its shrunken share of each group, and a row's own description
comes from other rows. A split on such a number is a split on a set of levels, so the finished trees
need only the raw column.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fairipm._data.terms import Terms
from fairipm._trees.export import Encoding
from fairipm._trees.table import Schema

_MANY_LEVELS = 32
_SMALL_LEVEL = 200  # rows
_SHARE_IN_SMALL_LEVELS = 0.15
_N_FOLDS = 10
_LEAST_STEP = 0.06  # between two values of an encoding, as a share of one row's noise
_MOST_GROUPS = 8  # of one attribute whose shares are given, the largest first


class Signal(NamedTuple):
    """A level's effect is about the sum of its rows' residuals over the sum of their masses."""

    residuals: np.ndarray
    masses: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Table:
    """The columns that the trees see."""

    X: Any
    categorical: list[int]
    encodings: dict[int, Encoding]

    @property
    def sources(self) -> list[int]:
        """For each of these columns, the user's column that it comes from."""
        columns = range(self.X.shape[1])
        return [self.encodings[k].column if k in self.encodings else k for k in columns]


def columns_of_small_levels(X: Any, schema: Schema) -> list[int]:
    found = []
    for column in schema.unordered:
        sizes = np.bincount(_codes(X, column, schema))[: len(schema.categories[column] or [])]
        in_small_levels = sizes[sizes < _SMALL_LEVEL].sum()
        if len(sizes) > _MANY_LEVELS and in_small_levels > _SHARE_IN_SMALL_LEVELS * len(X):
            found.append(column)
    return found


def encoded_table(
    X: Any, schema: Schema, columns: list[int], signals: list[Signal], seed: int
) -> Table:
    """The first signal takes each column's place. The others follow the columns, in their order."""
    if not columns:
        return Table(X=X, categorical=schema.unordered, encodings={})
    table = np.empty((len(X), X.shape[1] + len(columns) * (len(signals) - 1)), order="F")
    table[:, : X.shape[1]] = X
    folds, encodings = np.random.default_rng(seed).permutation(len(X)) % _N_FOLDS, {}
    positions = iter([*columns, *range(X.shape[1], table.shape[1])])
    for signal in signals:
        for column in columns:
            position = next(positions)
            n_levels = len(schema.categories[column] or []) + 1
            table[:, position], values = _effects(
                _codes(X, column, schema), n_levels, signal, folds
            )
            encodings[position] = Encoding(column, values)
    categorical = [column for column in schema.unordered if column not in columns]
    return Table(X=table, categorical=categorical, encodings=encodings)


def group_signals(terms: Terms) -> Iterator[Signal]:
    plain = terms.unadjusted or terms
    is_known = (terms.attribute.codes >= 0) & (terms.stratum >= 0)
    masses = is_known * (1.0 if terms.weights is None else terms.weights / terms.weights.mean())
    block = np.maximum(terms.stratum, 0) if terms.adjustment is None else terms.adjustment.block
    n_given = 1 if terms.n_groups == 2 else _MOST_GROUPS
    for group in np.argsort(-plain.size.sum(axis=0), kind="stable")[:n_given]:
        members = terms.chance_of(group)
        usual = np.bincount(block, masses * members) / np.maximum(
            np.bincount(block, masses), 1e-300
        )
        yield Signal(masses * (members - usual[block]), masses)


def _codes(X: np.ndarray, column: int, schema: Schema) -> np.ndarray:
    """A missing value counts as one more level."""
    return np.nan_to_num(X[:, column], nan=len(schema.categories[column] or [])).astype(np.intp)


def _effects(
    codes: np.ndarray, n_levels: int, signal: Signal, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's effect as the other folds estimate it, and each level's from all rows."""
    residuals, masses = signal
    keys, shape = folds * n_levels + codes, (_N_FOLDS, n_levels)
    sums = np.bincount(keys, residuals, _N_FOLDS * n_levels).reshape(shape)
    sizes = np.bincount(keys, masses, _N_FOLDS * n_levels).reshape(shape)
    total, size = sums.sum(axis=0), sizes.sum(axis=0)
    # Empirical Bayes: products of two residuals of one level show the variance of the effects.
    products = (total**2 - np.bincount(codes, residuals**2, n_levels)) / np.maximum(size, 1e-300)
    pairs = size - np.bincount(codes, masses**2, n_levels) / np.maximum(size, 1e-300)
    if not (products.sum() > 0 and pairs.sum() > 0):
        return np.zeros(len(codes)), np.zeros(n_levels)
    dispersion = residuals @ residuals / masses.sum()
    prior_mass = dispersion / (products.sum() / pairs.sum())
    from_others = ((total - sums) / (size - sizes + prior_mass))[folds, codes]
    # Finer values would single out levels, and a row's outcome shows in its neighbours' values.
    step = max(from_others.std() / 2, _LEAST_STEP * np.sqrt(dispersion / masses.mean()))
    return np.rint(from_others / step), np.rint(total / (size + prior_mass) / step)
