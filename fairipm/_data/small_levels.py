"""Columns that are like a postcode, whose many small levels a model could memorise."""

from typing import Any

import numpy as np

from fairipm._data.table import Schema

_MANY_LEVELS, _SMALL_LEVEL = 32, 200
_SHARE_IN_SMALL_LEVELS = 0.15


def columns_of_small_levels(X: Any, schema: Schema) -> list[int]:
    found = []
    for column in schema.unordered:
        sizes = np.bincount(level_codes(X, column, schema))[: len(schema.categories[column] or [])]
        in_small_levels = sizes[sizes < _SMALL_LEVEL].sum()
        if len(sizes) > _MANY_LEVELS and in_small_levels > _SHARE_IN_SMALL_LEVELS * len(X):
            found.append(column)
    return found


def level_codes(X: np.ndarray, column: int, schema: Schema) -> np.ndarray:
    """A missing value counts as one more level."""
    return np.nan_to_num(X[:, column], nan=len(schema.categories[column] or [])).astype(np.intp)


def prior_mass(codes: np.ndarray, residuals: np.ndarray, masses: np.ndarray) -> float:
    """Return what to add to a level's mass, to shrink its effect as far as the data suggest.

    This is empirical Bayes: products of two residuals of one level show the effects' variance.
    """
    size = np.maximum(np.bincount(codes, masses), 1e-300)
    products = (np.bincount(codes, residuals) ** 2 - np.bincount(codes, residuals**2)) / size
    pairs = size - np.bincount(codes, masses**2) / size
    if not (products.sum() > 0 and pairs.sum() > 0):
        return np.inf
    return residuals @ residuals / masses.sum() / (products.sum() / pairs.sum())
