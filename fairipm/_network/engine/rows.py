"""Standardised rows, gathered on the host into the arrays that a chunk holds."""

import os
from typing import Any

import jax
import numpy as np
from scipy import sparse

from fairipm._data.features import dense, is_wide_sparse, row_slices
from fairipm._network.engine.network import IndexedRows, SparseRows

# A table that fits the cache is gathered faster on the device. A larger one is gathered faster on
# the host, where its cache misses overlap with training.
_RESIDENT_SIZE = 2**22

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


class WideSparseRows:
    """Serves the same values as `DenseRows`, leaving the centring to the network."""

    def __init__(self, X: Any, center: np.ndarray, scale: np.ndarray, width: int) -> None:
        # A column whose centre dwarfs its spread must be centred in float64. It has few zeros,
        # so doing that here hardly adds entries.
        early = np.where(np.abs(center) > 4 * scale, center, 0)
        if early.any():
            X = X - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(early[None])
        self._rows, self._scale = X, scale
        self._offset = np.zeros(width, np.float32)
        self._offset[: len(center)] = (center - early) / scale
        self._mean_size = X.nnz / X.shape[0]
        self.row_size = self.sent_size = int(4 * self._mean_size) + 1

    def take(self, index: np.ndarray) -> SparseRows:
        n_steps, n_rows = index.shape
        taken = self._rows[index.ravel()].tocoo()
        step, row = np.divmod(taken.row, n_rows)
        counts = np.bincount(step, minlength=n_steps)
        # Each capacity costs a compilation, so only powers of two occur, with room to spare.
        capacity = 2 ** int(max(counts.max(), 1.1 * self._mean_size * n_rows)).bit_length()
        used = np.arange(capacity) < counts[:, None]

        def padded(values: np.ndarray, dtype: type) -> np.ndarray:
            out: np.ndarray = np.zeros(used.shape, dtype)
            out[used] = values
            return out

        return SparseRows(
            padded(row, np.int32),
            padded(taken.col, np.int32),
            padded(taken.data / self._scale[taken.col], np.float32),
            self._offset[None],
        )


# `row_size` counts a row's values in training, and `sent_size` what the row adds to a chunk.
Rows = DenseRows | ResidentRows | WideSparseRows


def make_rows(
    X: Any, center: np.ndarray, scale: np.ndarray, width: int, *, revisited: bool
) -> Rows:
    if is_wide_sparse(X):
        return WideSparseRows(X, center, scale, width)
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
