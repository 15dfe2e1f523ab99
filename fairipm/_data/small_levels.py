"""Columns that are like a postcode, whose many small levels a model could memorise."""

from typing import Any

import numpy as np

from fairipm._data.table import Schema

# A column is like a postcode if it has over `_MANY_LEVELS` levels, and over the share below of its
# rows lie in levels of under `_SMALL_LEVEL` rows.
_MANY_LEVELS = 32
_SMALL_LEVEL = 200
_SHARE_IN_SMALL_LEVELS = 0.15


def columns_of_small_levels(X: Any, schema: Schema) -> list[int]:
    found = []
    for column in schema.unordered:
        sizes = np.bincount(level_codes(X, column, schema))[: _n_categories(schema, column)]
        in_small_levels = sizes[sizes < _SMALL_LEVEL].sum()
        if len(sizes) > _MANY_LEVELS and in_small_levels > _SHARE_IN_SMALL_LEVELS * len(X):
            found.append(column)
    return found


def level_codes(X: np.ndarray, column: int, schema: Schema) -> np.ndarray:
    """Return each row's level in a column of categories. A missing value is one more level."""
    return np.nan_to_num(X[:, column], nan=_n_categories(schema, column)).astype(np.intp)


def _n_categories(schema: Schema, column: int) -> int:
    return len(schema.categories[column] or [])


def prior_mass(codes: np.ndarray, residuals: np.ndarray, masses: np.ndarray) -> float:
    """Return what to add to a level's mass, to shrink its effect as far as the data suggest.

    This is empirical Bayes: products of two residuals of one level show the effects' variance.
    """
    size = np.maximum(np.bincount(codes, masses), 1e-300)
    products = (np.bincount(codes, residuals) ** 2 - np.bincount(codes, residuals**2)) / size
    pairs = size - np.bincount(codes, masses**2) / size
    if not (products.sum() > 0 and pairs.sum() > 0):
        return np.inf
    dispersion = residuals @ residuals / masses.sum()
    variance_of_effects = products.sum() / pairs.sum()
    return dispersion / variance_of_effects
