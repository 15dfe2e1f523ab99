"""A numeric `X`, dense or sparse: measure its columns in place, and take out its offset."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._input.checks import reject_rows

# Within these bounds, any ratio of two scales is a finite float64.
_LARGEST, _SMALLEST = 1e150, 1e-150
# Beyond this width, sparse rows are never expanded whole.
_MOST_EXPANDED_COLUMNS = 1024


def is_wide_sparse(X: Any) -> bool:
    return sparse.issparse(X) and X.shape[1] > _MOST_EXPANDED_COLUMNS


def column_counts(X: Any) -> np.ndarray:
    """Count the stored values in each column of a CSR matrix."""
    counts = np.zeros(X.shape[1], dtype=int)
    for start in range(0, X.nnz, 2**20):  # in pieces, since NumPy widens what it counts
        counts += np.bincount(X.indices[start : start + 2**20], minlength=len(counts))
    return counts


def row_slices(n_rows: int, row_size: int) -> Iterator[slice]:
    """Cut rows into pieces that fit a processor's cache."""
    step = max(1, 2**16 // row_size)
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
    varies = high - low > np.maximum(1e-14 * size, _SMALLEST)
    span = np.where(varies, high - low, 1)
    weights = np.broadcast_to(1.0, X.shape[0]) if weights is None else weights
    # Moments of (x - low) / span, which lies in [0, 1] whatever the column's offset and units.
    few_values = sparse.issparse(X) and 16 * X.nnz < X.shape[0] * X.shape[1]
    moments = _sparse_sums if few_values or is_wide_sparse(X) else _dense_sums
    mean, square, nonzero = sum(moments(X, weights, low, span), np.zeros(1)) / weights.sum()
    std = np.sqrt(np.maximum(square - mean**2, 1e-24))
    two_valued = np.isclose(square, mean, rtol=1e-9, atol=0)
    scale = np.where(two_valued, 1, std / np.sqrt(np.clip(16 * nonzero, 1e-24, 1)))
    std, scale = (np.where(varies, span * value, 1) for value in (std, scale))
    return Moments(low + span * mean, std, scale, varies)


def extremes(X: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.full(X.shape[1], np.inf), np.full(X.shape[1], -np.inf)
    for rows in row_slices(X.shape[0], 1):  # in pieces, since SciPy copies what it reduces
        piece = X[rows]
        low = np.minimum(low, dense(piece.min(0)).ravel())
        high = np.maximum(high, dense(piece.max(0)).ravel())
    return low, high


def _dense_sums(
    X: Any, weights: np.ndarray, low: np.ndarray, span: np.ndarray
) -> Iterator[np.ndarray]:
    for rows in row_slices(*X.shape):
        values, w = np.ascontiguousarray(dense(X[rows]), float), np.ascontiguousarray(weights[rows])
        unit = (values - low) / span
        yield np.stack([w @ unit, w @ (unit * unit), w @ (values != 0).astype(float)])


def _sparse_sums(
    X: Any, weights: np.ndarray, low: np.ndarray, span: np.ndarray
) -> Iterator[np.ndarray]:
    stored = np.zeros(X.shape[1])
    for rows in row_slices(X.shape[0], 1):
        part = X[rows].tocoo()
        column, w = part.col, weights[rows][part.row]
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
        return Features(self.X[rows], None if self.offset is None else self.offset[rows])


def split_offset(table: Any, position: int | None, name: Hashable) -> Features:
    """Take the column at `position`, if there is one, out of a pandas frame or a matrix."""
    if position is None:
        return Features(table, None)
    others = [index for index in range(table.shape[1]) if index != position]
    if not others:
        raise ValueError(f"X holds only the offset, {name!r}. Give the model a feature too.")
    if isinstance(table, pd.DataFrame):
        column, rest = table.iloc[:, position].infer_objects(), table.iloc[:, others]
        if column.dtype.kind not in "biuf" and column.dropna().map(type).eq(str).any():
            raise ValueError(
                f"The offset, column {name!r} of X, holds text. Convert it to numbers, e.g. with "
                "pandas.to_numeric."
            )
        offset = column.astype("Float64").to_numpy(float, na_value=np.nan)
    else:
        offset, rest = dense(table[:, [position]]).ravel().astype(float), table[:, others]
    reject_rows(
        f"The offset, column {name!r} of X,",
        ~np.isfinite(offset),
        "missing or infinite values",
        "Fill them in; 0 adds nothing. The log of a factor, or of an exposure, of 0 is infinite.",
    )
    if sparse.issparse(rest):
        rest.sort_indices()
    return Features(rest, offset)
