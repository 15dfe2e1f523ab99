"""A numeric `X`, dense or sparse: measure its columns in place, and take out its offset."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._input.checks import reject_rows

# Within these bounds, any ratio of two scales is a finite float64.
_LARGEST = 1e150
_SMALLEST = 1e-150
# A column whose range is under this share of its values varies only by rounding.
_ROUNDING = 1e-14
# A column that is nearly always zero is scaled so that its other values are about this large.
_RARE_VALUE_SIZE = 4
# A sparse matrix is summed without being expanded if under one in this many values is stored.
_CELLS_PER_STORED_VALUE = 16
# A piece of this many values fits a processor's cache.
_CACHED_VALUES = 2**16
# NumPy widens the integers that it counts, so it gets no more than this many at a time.
_COUNTED_AT_ONCE = 2**20
# Beyond this width, sparse rows are never expanded whole.
_MOST_EXPANDED_COLUMNS = 1024


def is_wide_sparse(X: Any) -> bool:
    return sparse.issparse(X) and X.shape[1] > _MOST_EXPANDED_COLUMNS


def column_counts(X: Any) -> np.ndarray:
    """Count the stored values in each column of a CSR matrix."""
    counts = np.zeros(X.shape[1], dtype=int)
    for start in range(0, X.nnz, _COUNTED_AT_ONCE):
        counts += np.bincount(X.indices[start : start + _COUNTED_AT_ONCE], minlength=len(counts))
    return counts


def row_slices(n_rows: int, row_size: int) -> Iterator[slice]:
    """Cut rows into pieces that fit a processor's cache."""
    step = max(1, _CACHED_VALUES // row_size)
    return (slice(start, start + step) for start in range(0, n_rows, step))


def dense(X: Any) -> np.ndarray:
    return X.toarray() if sparse.issparse(X) else X


class Moments(NamedTuple):
    mean: np.ndarray
    std: np.ndarray  # 1 for a constant column
    scale: np.ndarray
    varies: np.ndarray


def describe_columns(name: str, X: Any, weights: np.ndarray | None) -> Moments:
    """Measure each column without copying `X`.

    The scale is the standard deviation, but for two kinds of column in which that would blow up
    rare values. A two-valued column is scaled by its range, and one that is nearly always zero so
    that its other values are around 4.
    """
    low, high = extremes(X)
    size = np.maximum(-low, high)
    if size.max() > _LARGEST:
        raise ValueError(f"{name} holds values beyond ±{_LARGEST:g}. Rescale or drop them.")
    varies = high - low > np.maximum(_ROUNDING * size, _SMALLEST)
    span = np.where(varies, high - low, 1)
    mean, mean_square, nonzero_share = _unit_moments(X, weights, low, span)
    std = np.sqrt(np.maximum(mean_square - mean**2, 1e-24))
    is_two_valued = np.isclose(mean_square, mean, rtol=1e-9, atol=0)
    shrinkage = np.sqrt(np.clip(_RARE_VALUE_SIZE**2 * nonzero_share, 1e-24, 1))
    scale = np.where(is_two_valued, 1, std / shrinkage)
    return Moments(
        mean=low + span * mean,
        std=np.where(varies, span * std, 1),
        scale=np.where(varies, span * scale, 1),
        varies=varies,
    )


def _unit_moments(
    X: Any, weights: np.ndarray | None, low: np.ndarray, span: np.ndarray
) -> np.ndarray:
    """Return each column's means of `u`, of `u²` and of `x != 0`, where `u = (x - low) / span`.

    `u` lies in [0, 1], whatever the column's offset and units.
    """
    if weights is None:
        weights = np.broadcast_to(1.0, X.shape[0])
    n_cells = X.shape[0] * X.shape[1]
    has_few_values = sparse.issparse(X) and _CELLS_PER_STORED_VALUE * X.nnz < n_cells
    if has_few_values or is_wide_sparse(X):
        pieces = _sparse_sums(X, weights, low, span)
    else:
        pieces = _dense_sums(X, weights, low, span)
    return sum(pieces, np.zeros(1)) / weights.sum()


def extremes(X: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's lowest and highest value."""
    low = np.full(X.shape[1], np.inf)
    high = np.full(X.shape[1], -np.inf)
    for rows in row_slices(X.shape[0], 1):  # in pieces, since SciPy copies what it reduces
        piece = X[rows]
        low = np.minimum(low, dense(piece.min(0)).ravel())
        high = np.maximum(high, dense(piece.max(0)).ravel())
    return low, high


def _dense_sums(
    X: Any, weights: np.ndarray, low: np.ndarray, span: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the weighted sums behind `_unit_moments`, for a few rows at a time."""
    for rows in row_slices(*X.shape):
        values = np.ascontiguousarray(dense(X[rows]), float)
        w = np.ascontiguousarray(weights[rows])
        unit = (values - low) / span
        yield np.stack([w @ unit, w @ (unit * unit), w @ (values != 0).astype(float)])


def _sparse_sums(
    X: Any, weights: np.ndarray, low: np.ndarray, span: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the same sums as `_dense_sums`: first of the stored values, and last of the zeros."""
    stored = np.zeros(X.shape[1])
    for rows in row_slices(X.shape[0], 1):
        part = X[rows].tocoo()
        column = part.col
        w = weights[rows][part.row]
        unit = (part.data - low[column]) / span[column]
        stored += np.bincount(column, w, len(low))
        terms = unit, unit * unit, part.data != 0
        yield np.stack([np.bincount(column, w * term, len(low)) for term in terms])
    zero = np.clip(-low / span, 0, 1)  # out of range only where the column has no zeros
    yield (weights.sum() - stored) * np.stack([zero, zero * zero, 0 * zero])


class Features(NamedTuple):
    X: Any  # without the offset's column
    offset: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Features":
        offset = None if self.offset is None else self.offset[rows]
        return Features(self.X[rows], offset)


def split_offset(table: Any, position: int | None, name: Hashable) -> Features:
    """Take the column at `position`, if there is one, out of a pandas frame or a matrix."""
    if position is None:
        return Features(table, None)
    others = [index for index in range(table.shape[1]) if index != position]
    if not others:
        raise ValueError(f"X holds only the offset, {name!r}. Give the model a feature too.")
    if isinstance(table, pd.DataFrame):
        column = table.iloc[:, position].infer_objects()
        rest = table.iloc[:, others]
        if column.dtype.kind not in "biuf" and column.dropna().map(type).eq(str).any():
            raise ValueError(
                f"The offset, column {name!r} of X, holds text. Convert it to numbers, e.g. with "
                "pandas.to_numeric."
            )
        offset = column.astype("Float64").to_numpy(float, na_value=np.nan)
    else:
        offset = dense(table[:, [position]]).ravel().astype(float)
        rest = table[:, others]
    reject_rows(
        f"The offset, column {name!r} of X,",
        ~np.isfinite(offset),
        "missing or infinite values",
        "Fill them in; 0 adds nothing. The log of a factor, or of an exposure, of 0 is infinite.",
    )
    if sparse.issparse(rest):
        rest.sort_indices()
    return Features(rest, offset)
