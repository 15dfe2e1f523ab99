"""Batches from a stream: each closes once it holds `batch_size` rows and two of every cell."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fairipm._network.engine.chunks import Draw
from fairipm._network.engine.objective import Blocks, Layout

WINDOW = 64
# The penalty is quadratic in its rows, so a longer batch lends it only this many.
_LONGEST_BLOCK = 1024


def batch_ends(cells: np.ndarray, n_cells: int, batch_size: int) -> np.ndarray:
    """Return the position after each batch's last row. Rows past the last of them must wait."""
    n_rows = len(cells)
    sizes = np.bincount(cells + 1, minlength=n_cells + 1)
    if n_rows < batch_size or (sizes[1:] < 2).any():
        return np.zeros(0, dtype=int)
    order = np.argsort(cells, kind="stable")[sizes[0] :]
    firsts = np.cumsum(sizes[1:]) - sizes[1:]
    # Once a batch starts after row i, it needs the second row after i of i's cell.
    needs = np.zeros(n_rows + 1, dtype=int)
    needs[0] = order[firsts + 1].max(initial=0)
    needs[order + 1] = n_rows
    needs[order[:-2] + 1] = np.where(cells[order[2:]] == cells[order[:-2]], order[2:], n_rows)
    end = np.maximum(np.maximum.accumulate(needs) + 1, np.arange(n_rows + 1) + batch_size)
    # Follow start -> end from row 0, doubling the stride each time. n_rows + 1 means "never".
    jump = np.minimum(np.append(end, n_rows + 1), n_rows + 1)
    ends = jump[:1]
    while ends[-1] <= n_rows:
        ends, jump = np.concatenate([ends, jump[ends]]), jump[jump]
    return ends[ends <= n_rows]


def padded_lengths(lengths: np.ndarray, recent: np.ndarray, batch_size: int) -> np.ndarray:
    """Choose each batch's padded length from the longest of it and the `WINDOW` before it.

    Few lengths occur and they seldom change, so there are few compilations and few calls. They
    depend on the stream alone, so not even rounding depends on how it is cut into chunks.
    """
    longest = sliding_window_view(np.concatenate([recent, lengths]), WINDOW + 1).max(axis=1)
    ladder = max(batch_size, 16) * 4 ** np.arange(12)
    return ladder[np.searchsorted(ladder, longest)]


def equal_runs(values: np.ndarray) -> Iterator[range]:
    """Yield the ranges over which `values` stays the same."""
    bounds = [0, *(np.flatnonzero(np.diff(values)) + 1), len(values)]
    return map(range, bounds[:-1], bounds[1:])


def loss_weights(cells: np.ndarray, lengths: np.ndarray, batch_size: int) -> np.ndarray:
    """Return the weights that make the loss unbiased, for batches padded to rows of `cells`.

    A batch that overran `batch_size` ended with the second row of some cell, which the stopping
    rule over-represents. That cell's two rows share the weight of one.
    """
    length = lengths[:, None]
    closing = np.take_along_axis(cells, length - 1, axis=1)
    corrected = np.where(cells == closing, 0.5, 1) / np.maximum(length - 1, 1)
    weights = np.where(length > batch_size, corrected, 1 / length)
    return np.where(np.arange(cells.shape[1]) < length, weights, 0)


def lay_out(
    cells: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    padded_length: int,
    *,
    shape: tuple[int, int],
    batch_size: int,
    unbiased: bool,
    reference: int | None = None,
) -> Draw:
    """Pad batches to one length, as one block each. `shape` is (strata, groups)."""
    n_strata, n_groups = shape
    offset = np.arange(padded_length)
    real = offset < lengths[:, None]
    index = starts[:, None] + np.where(real, offset, 0)
    cell = np.where(real, cells[index], -1)
    weight = loss_weights(cell, lengths, batch_size) if unbiased else real / lengths[:, None]
    if not n_groups:
        return Draw(index, weight.astype(np.float32), None, layout_varies=False)

    n_cells = n_strata * n_groups
    block = max(_LONGEST_BLOCK, 2 * n_cells)
    if padded_length > block:
        # Deal the cells' rows to the front in turn. The order depends on the cells alone, so the
        # rows that reach the block are still a fair sample of each.
        order = np.argsort(np.where(cell < 0, padded_length, _ranks(cell)), kind="stable")
        index, weight, cell = (np.take_along_axis(a, order, axis=1) for a in (index, weight, cell))
        cell = cell[:, :block]
    key = cell + 1 + (n_cells + 1) * np.arange(len(cell))[:, None]
    size = np.where(cell < 0, 0, np.bincount(key.ravel())[key])
    stratum, group = np.divmod(cell.astype(np.int32), np.int32(n_groups))
    layout = Layout(group, stratum, size.astype(np.float32), np.array([n_groups], np.float32))
    if reference is not None:
        layout = layout._replace(reference=np.array([reference], np.int32))
    blocks = Blocks(np.array([[1 / n_strata]], np.float32), layout)
    return Draw(index, weight.astype(np.float32), blocks, layout_varies=True)


def _ranks(cell: np.ndarray) -> np.ndarray:
    """Count, along each batch, the earlier rows of the same cell."""
    order = np.argsort(cell, kind="stable")
    position = np.arange(cell.shape[1])
    is_first = np.diff(np.take_along_axis(cell, order, axis=1), prepend=-2) != 0
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, position - np.maximum.accumulate(position * is_first, 1), 1)
    return ranks
