"""Serve the rows of a batch to the engine, rescaled, in whichever form is fastest for this `X`."""

from typing import Any

import numpy as np
from scipy import sparse

from fairipm._data.features import column_counts, dense, is_wide_sparse, row_slices
from fairipm._train.network import engine
from fairipm._train.network.engine import IndexedRows, SparseRows

# Columns are padded to a multiple of this, so that the folds of a search share a compilation.
PADDED_WIDTH = 16
# A table that fits the cache is gathered faster on the device. A larger one is gathered faster on
# the host, where its cache misses overlap with training.
_RESIDENT_SIZE = 2**22
_MOST_EXPANDED = 2**24  # values of a sparse X that are made dense once, and not batch by batch
# In dense columns: the time that one value takes as a coordinate, and that splitting a row takes.
_COORDINATE_COST = 24
_SPLIT_COST = 192
# The number of values that a row of a resident table, and one coordinate, count for in a chunk.
_SIZE_OF_POSITION = 16
_SIZE_OF_COORDINATE = 4
# A column whose centre is this many times its scale must be centred on the host, in float64.
_FAR_CENTER = 4
_SPARE_ROOM = 1.1  # a batch has room for at least this many times its usual coordinates
_ALIGNMENT = 64  # bytes. On such a boundary, JAX's CPU backend reads an array without a copy.


class DenseRows:
    """Serves `(X - center) / scale` in float32, with zero columns added up to `width`."""

    def __init__(self, X: Any, center: np.ndarray, scale: np.ndarray, width: int) -> None:
        self.row_size = width
        self.sent_size = width
        self._center = center
        self._scale = scale
        self._rows = X
        if not sparse.issparse(X) or X.shape[0] * width <= _MOST_EXPANDED:
            self._rows = _standardise(X, center, scale, _aligned((X.shape[0], width)))

    def take(self, index: np.ndarray) -> np.ndarray:
        out = _aligned((*index.shape, self.row_size))
        if sparse.issparse(self._rows):
            taken = self._rows[index.ravel()]
            _standardise(taken, self._center, self._scale, out.reshape(index.size, -1))
        else:
            np.take(self._rows, index, axis=0, out=out, mode="clip")  # "raise" would buffer
        return out


class ResidentRows:
    """Serves the same values as `DenseRows`, from a small table on the device."""

    def __init__(self, X: Any, center: np.ndarray, scale: np.ndarray, width: int) -> None:
        self.row_size = width
        self.sent_size = _SIZE_OF_POSITION
        # The table has one shape for any number of rows. The spare rows are never read, so their
        # memory stays untouched.
        table = _aligned((_RESIDENT_SIZE // width, width))
        _standardise(X, center, scale, table[: X.shape[0]])
        self._table = engine.on_device(table[None])

    def take(self, index: np.ndarray) -> IndexedRows:
        return IndexedRows(self._table, index.astype(np.uint32))


class SplitRows:
    """Serves the same values as `DenseRows`, expanding only the `common` columns of a sparse `X`.

    The others are sent as coordinates, and their centring is left to the network.
    """

    def __init__(
        self, X: Any, center: np.ndarray, scale: np.ndarray, width: int, common: np.ndarray
    ) -> None:
        common = common | (np.abs(center) > _FAR_CENTER * scale)
        self._rows = X
        self._center = np.where(common, center, 0)
        self._scale = scale
        # Each column's position in the dense block, or -1.
        self._slot = np.where(common, np.cumsum(common) - 1, -1).astype(np.int32)
        padding = -common.sum() % PADDED_WIDTH
        self._columns = np.pad(np.flatnonzero(common), (0, padding)).astype(np.int32)
        self._blank = np.pad((-center / scale)[common], (0, padding)).astype(np.float32)
        self._offset = np.zeros(width, np.float32)
        self._offset[: len(center)] = (center - self._center) / scale
        self._coordinates_per_row = column_counts(X)[~common].sum() / X.shape[0]
        of_coordinates = int(_SIZE_OF_COORDINATE * self._coordinates_per_row) + 1
        self.row_size = len(self._columns) + of_coordinates
        self.sent_size = self.row_size

    def take(self, index: np.ndarray) -> SparseRows:
        n_steps, n_rows = index.shape
        taken = self._rows[index.ravel()]
        row = np.repeat(np.arange(index.size), np.diff(taken.indptr))
        column = taken.indices
        value = (taken.data - self._center.take(column)) / self._scale.take(column)
        slot = self._slot.take(column)
        common = np.flatnonzero(slot >= 0)
        rare = np.flatnonzero(slot < 0)

        block = _aligned((*index.shape, len(self._columns)))
        block[:] = self._blank
        block.reshape(-1)[row[common] * len(self._columns) + slot[common]] = value[common]

        step, row_in_batch = np.divmod(row[rare], n_rows)
        counts = np.bincount(step, minlength=n_steps)
        # Each capacity costs a compilation, so only powers of two occur, with room to spare.
        needed = int(max(counts.max(), _SPARE_ROOM * self._coordinates_per_row * n_rows))
        capacity = 2 ** needed.bit_length()
        is_used = np.arange(capacity) < counts[:, None]

        def padded(values: np.ndarray, dtype: type) -> np.ndarray:
            out: np.ndarray = np.zeros(is_used.shape, dtype)
            out[is_used] = values
            return out

        return SparseRows(
            block=block,
            block_columns=self._columns[None],
            row=padded(row_in_batch, np.int32),
            column=padded(column[rare], np.int32),
            value=padded(value[rare], np.float32),
            offset=self._offset[None],
        )


# `row_size` counts a row's values in training, and `sent_size` what the row adds to a chunk.
RowSource = DenseRows | ResidentRows | SplitRows


def make_rows(
    X: Any, center: np.ndarray, scale: np.ndarray, width: int, *, revisited: bool
) -> RowSource:
    """Choose how to serve `X`. Its rows are `revisited` in `fit`, and not in a stream."""
    if sparse.issparse(X) and revisited:
        cost = _COORDINATE_COST * column_counts(X) / X.shape[0]
        # Only a twofold saving counts, since a small network gains less than a large one.
        is_worth_splitting = _SPLIT_COST + 2 * np.minimum(cost, 1).sum() < width
        if is_wide_sparse(X) or is_worth_splitting:
            return SplitRows(X, center, scale, width, common=cost > 1)
    elif is_wide_sparse(X):
        # Each call of a stream has densities of its own. To follow them would recompile, and
        # would make the rounding depend on how the stream is cut.
        return SplitRows(X, center, scale, width, common=np.zeros(X.shape[1], bool))
    if revisited and X.shape[0] * width <= _RESIDENT_SIZE:
        return ResidentRows(X, center, scale, width)
    return DenseRows(X, center, scale, width)


def _standardise(X: Any, center: np.ndarray, scale: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write `(X - center) / scale` into `out`, with zeros in any further columns."""
    out[:, X.shape[1] :] = 0
    for rows in row_slices(*X.shape):
        # This centres in float64. In float32 a large offset would swallow a small spread.
        out[rows, : X.shape[1]] = (dense(X[rows]) - center) * (1 / scale)
    return out


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Allocate a float32 array that starts on a boundary of `_ALIGNMENT` bytes."""
    size = int(np.prod(shape))
    item_size = np.dtype(np.float32).itemsize
    buffer = np.empty(size + _ALIGNMENT // item_size, np.float32)
    start = -buffer.ctypes.data % _ALIGNMENT // item_size
    return buffer[start : start + size].reshape(shape)
