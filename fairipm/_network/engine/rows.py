"""Standardised rows, gathered on the host into the arrays that a chunk holds."""

import os
from typing import Any

import jax
import numpy as np
from scipy import sparse

from fairipm._data.features import column_counts, dense, is_wide_sparse, row_slices
from fairipm._network.engine.network import IndexedRows, SparseRows

# A table that fits the cache is gathered faster on the device. A larger one is gathered faster on
# the host, where its cache misses overlap with training.
_RESIDENT_SIZE = 2**22
# In dense columns: the time that one value takes as a coordinate, and that splitting a row takes.
# Rows are split only for a twofold saving, since a small network gains less than a large one.
_COORDINATE_COST, _SPLIT_COST = 24, 192

_device_owner: int | None = None  # the process in which training started JAX's threads


def claim_device() -> None:
    """Call this before using JAX's device, on which a fork would wait for ever."""
    global _device_owner
    if _device_owner not in (None, os.getpid()):
        raise RuntimeError(
            "This process is a fork of one that has already trained a network. JAX's threads do "
            'not survive a fork, so training would hang. Start workers with the "spawn" or '
            '"forkserver" method, e.g. multiprocessing.get_context("spawn"), or use joblib\'s '
            "default backend."
        )
    _device_owner = os.getpid()


class DenseRows:
    """Serves `(X - center) / scale` in float32, with zero columns added up to `width`."""

    def __init__(self, X: Any, center: np.ndarray, scale: np.ndarray, width: int) -> None:
        self.row_size = self.sent_size = width
        self._units, self._rows = (center, scale), X
        if not sparse.issparse(X):
            self._rows = _standardise(X, center, scale, _aligned((len(X), width)))

    def take(self, index: np.ndarray) -> np.ndarray:
        out = _aligned((*index.shape, self.row_size))
        if sparse.issparse(self._rows):
            _standardise(self._rows[index.ravel()], *self._units, out.reshape(index.size, -1))
        else:
            np.take(self._rows, index, axis=0, out=out, mode="clip")  # "raise" would buffer
        return out


class ResidentRows:
    """Serves the same values as `DenseRows`, from a small table on the device."""

    def __init__(self, X: Any, center: np.ndarray, scale: np.ndarray, width: int) -> None:
        self.row_size, self.sent_size = width, 16
        # One shape for any number of rows. The rest is never read, so its memory stays untouched.
        table = _aligned((_RESIDENT_SIZE // width, width))
        _standardise(X, center, scale, table[: X.shape[0]])
        claim_device()
        self._table = jax.device_put(table[None])

    def take(self, index: np.ndarray) -> IndexedRows:
        return IndexedRows(self._table, index.astype(np.uint32))


class SplitRows:
    """Serves the same values as `DenseRows`, expanding only the `common` columns of a sparse `X`.

    The others are sent as coordinates, and their centring is left to the network.
    """

    def __init__(
        self, X: Any, center: np.ndarray, scale: np.ndarray, width: int, common: np.ndarray
    ) -> None:
        # A column whose centre dwarfs its spread must be centred here, in float64.
        common = common | (np.abs(center) > 4 * scale)
        self._rows, self._center, self._scale = X, np.where(common, center, 0), scale
        self._slot = np.where(common, np.cumsum(common) - 1, -1).astype(np.int32)
        padding = -common.sum() % 16  # so that folds share a compilation
        self._columns = np.pad(np.flatnonzero(common), (0, padding)).astype(np.int32)
        self._blank = np.pad((-center / scale)[common], (0, padding)).astype(np.float32)
        self._offset = np.zeros(width, np.float32)
        self._offset[: len(center)] = (center - self._center) / scale
        self._mean_size = column_counts(X)[~common].sum() / X.shape[0]
        self.row_size = self.sent_size = len(self._columns) + int(4 * self._mean_size) + 1

    def take(self, index: np.ndarray) -> SparseRows:
        n_steps, n_rows = index.shape
        taken = self._rows[index.ravel()]
        row, column = np.repeat(np.arange(index.size), np.diff(taken.indptr)), taken.indices
        value = (taken.data - self._center.take(column)) / self._scale.take(column)
        slot = self._slot.take(column)
        common, rare = np.flatnonzero(slot >= 0), np.flatnonzero(slot < 0)

        block = _aligned((*index.shape, len(self._columns)))
        block[:] = self._blank
        block.reshape(-1)[row[common] * len(self._columns) + slot[common]] = value[common]

        step, row = np.divmod(row[rare], n_rows)
        counts = np.bincount(step, minlength=n_steps)
        # Each capacity costs a compilation, so only powers of two occur, with room to spare.
        capacity = 2 ** int(max(counts.max(), 1.1 * self._mean_size * n_rows)).bit_length()
        used = np.arange(capacity) < counts[:, None]

        def padded(values: np.ndarray, dtype: type) -> np.ndarray:
            out: np.ndarray = np.zeros(used.shape, dtype)
            out[used] = values
            return out

        return SparseRows(
            block,
            self._columns[None],
            padded(row, np.int32),
            padded(column[rare], np.int32),
            padded(value[rare], np.float32),
            self._offset[None],
        )


# `row_size` counts a row's values in training, and `sent_size` what the row adds to a chunk.
Rows = DenseRows | ResidentRows | SplitRows


def make_rows(
    X: Any, center: np.ndarray, scale: np.ndarray, width: int, *, revisited: bool
) -> Rows:
    if sparse.issparse(X) and revisited:
        cost = _COORDINATE_COST * column_counts(X) / X.shape[0]
        if is_wide_sparse(X) or _SPLIT_COST + 2 * np.minimum(cost, 1).sum() < width:
            return SplitRows(X, center, scale, width, common=cost > 1)
    elif is_wide_sparse(X):
        # Each call of a stream has densities of its own. To follow them would recompile, and
        # would make the rounding depend on how the stream is cut.
        return SplitRows(X, center, scale, width, common=np.zeros(X.shape[1], bool))
    if revisited and X.shape[0] * width <= _RESIDENT_SIZE:
        return ResidentRows(X, center, scale, width)
    return DenseRows(X, center, scale, width)


def _standardise(X: Any, center: np.ndarray, scale: np.ndarray, out: np.ndarray) -> np.ndarray:
    out[:, X.shape[1] :] = 0
    for rows in row_slices(*X.shape):
        # Centred in float64: in float32 a large offset would swallow a small spread.
        out[rows, : X.shape[1]] = (dense(X[rows]) - center) * (1 / scale)
    return out


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Allocate float32 on a 64-byte boundary, where JAX's CPU backend reads it without a copy."""
    size = int(np.prod(shape))
    buffer = np.empty(size + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)
