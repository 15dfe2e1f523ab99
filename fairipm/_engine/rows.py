"""Standardised rows, gathered on the host into the arrays that a chunk holds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from fairipm._engine.network import SparseRows

# Up to this width sparse rows are expanded a chunk at a time, which is the faster way.
_MOST_EXPANDED_COLUMNS = 1024


def is_wide_sparse(X: Any) -> bool:
    return sparse.issparse(X) and X.shape[1] > _MOST_EXPANDED_COLUMNS


def row_slices(n_rows: int, row_size: int) -> Iterator[slice]:
    """Cut rows into pieces that fit a processor's cache."""
    step = max(1, 2**16 // row_size)
    return (slice(start, start + step) for start in range(0, n_rows, step))


def dense(X: Any) -> np.ndarray:
    return X.toarray() if sparse.issparse(X) else X


class DenseRows:
    """Serves `(X - center) / scale` in float32, with zero columns added up to `width`."""

    def __init__(self, X: Any, center: np.ndarray, scale: np.ndarray, width: int) -> None:
        self._center, self._factor = center, 1 / scale
        self.row_size = width
        self._rows = X if sparse.issparse(X) else self._standardise(X)

    def take(self, index: np.ndarray) -> np.ndarray:
        if sparse.issparse(self._rows):
            return self._standardise(self._rows[index.ravel()]).reshape(*index.shape, -1)
        out = _aligned((*index.shape, self.row_size))
        return np.take(self._rows, index, axis=0, out=out, mode="clip")  # "raise" would buffer

    def _standardise(self, X: Any) -> np.ndarray:
        out = _aligned((X.shape[0], self.row_size))
        out[:, X.shape[1] :] = 0
        for rows in row_slices(*X.shape):
            # Centred in float64: in float32 a large offset would swallow a small spread.
            out[rows, : X.shape[1]] = (dense(X[rows]) - self._center) * self._factor
        return out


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
        self.row_size = int(4 * self._mean_size) + 1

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


Rows = DenseRows | WideSparseRows


def make_rows(X: Any, center: np.ndarray, scale: np.ndarray, width: int) -> Rows:
    return (WideSparseRows if is_wide_sparse(X) else DenseRows)(X, center, scale, width)


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Allocate float32 on a 64-byte boundary, where JAX's CPU backend reads it without a copy."""
    size = int(np.prod(shape))
    buffer = np.empty(size + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)
