"""Cut a stream into batches, and weigh their rows so that the loss stays unbiased.

docs/method.md derives the weights, in its section "Batches from a stream". A row's cell is a code
from 0, or -1 if the row is in none.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fairipm._train.network.batches import Draw
from fairipm._train.network.engine import Blocks, Layout

WINDOW = 64  # the number of earlier batches that have a say in a batch's padded length
# The padded lengths start at the batch size, or at least here, and each is so many times the last.
_SHORTEST_PADDED = 16
_PADDING_FACTOR = 4
_N_PADDED_LENGTHS = 12
# The penalty is quadratic in its rows, so a longer batch lends it only this many.
_LONGEST_BLOCK = 1024


def batch_ends(cells: np.ndarray, n_cells: int, batch_size: int) -> np.ndarray:
    """Return the position after each batch's last row. Rows past the last of them must wait."""
    n_rows = len(cells)
    sizes = np.bincount(cells + 1, minlength=n_cells + 1)
    if n_rows < batch_size or (sizes[1:] < 2).any():
        return np.zeros(0, dtype=int)
    last_needed = _last_needed_rows(cells, sizes)
    end = np.maximum(last_needed + 1, np.arange(n_rows + 1) + batch_size)  # for each start
    # Follow start -> end from row 0, doubling the stride each time.
    never = n_rows + 1
    jump = np.minimum(np.append(end, never), never)
    ends = jump[:1]
    while ends[-1] < never:
        ends = np.concatenate([ends, jump[ends]])
        jump = jump[jump]
    return ends[ends < never]


def _last_needed_rows(cells: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return, for a batch that starts at each row, the row that gives it two of every cell.

    That is the number of rows if none does. `sizes` counts the rows in no cell, and then in each.
    """
    n_rows = len(cells)
    order = np.argsort(cells, kind="stable")[sizes[0] :]
    firsts = np.cumsum(sizes[1:]) - sizes[1:]
    # Once a batch starts after row i, it needs the second row after i of i's cell.
    needs = np.zeros(n_rows + 1, dtype=int)
    needs[0] = order[firsts + 1].max(initial=0)
    needs[order + 1] = n_rows
    needs[order[:-2] + 1] = np.where(cells[order[2:]] == cells[order[:-2]], order[2:], n_rows)
    return np.maximum.accumulate(needs)


def padded_lengths(lengths: np.ndarray, recent: np.ndarray, batch_size: int) -> np.ndarray:
    """Choose each batch's padded length from the longest of it and the `WINDOW` before it.

    Few lengths occur and they seldom change, so there are few compilations and few calls. They
    depend on the stream alone, so not even rounding depends on how it is cut into chunks.
    """
    longest = sliding_window_view(np.concatenate([recent, lengths]), WINDOW + 1).max(axis=1)
    ladder = max(batch_size, _SHORTEST_PADDED) * _PADDING_FACTOR ** np.arange(_N_PADDED_LENGTHS)
    return ladder[np.searchsorted(ladder, longest)]


def equal_ranges(values: np.ndarray) -> Iterator[range]:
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
    position = np.arange(padded_length)
    is_real = position < lengths[:, None]
    index = starts[:, None] + np.where(is_real, position, 0)
    cell = np.where(is_real, cells[index], -1)
    weight = loss_weights(cell, lengths, batch_size) if unbiased else is_real / lengths[:, None]
    if not n_groups:
        return Draw(index, weight.astype(np.float32), None, layout_varies=False)

    n_cells = n_strata * n_groups
    block = max(_LONGEST_BLOCK, 2 * n_cells)
    if padded_length > block:
        # Deal the cells' rows to the front in turn. The order depends on the cells alone, so the
        # rows that reach the block are still a fair sample of each.
        order = np.argsort(np.where(cell < 0, padded_length, _ranks(cell)), kind="stable")
        index = np.take_along_axis(index, order, axis=1)
        weight = np.take_along_axis(weight, order, axis=1)
        cell = np.take_along_axis(cell, order, axis=1)[:, :block]
    layout = _layout(cell, n_cells, n_groups, reference)
    blocks = Blocks(np.array([[1 / n_strata]], np.float32), layout)
    return Draw(index, weight.astype(np.float32), blocks, layout_varies=True)


def _layout(cell: np.ndarray, n_cells: int, n_groups: int, reference: int | None) -> Layout:
    """Describe each batch's block, given the cells of its rows as (batches, rows)."""
    key = cell + 1 + (n_cells + 1) * np.arange(len(cell))[:, None]
    size = np.where(cell < 0, 0, np.bincount(key.ravel())[key])
    stratum, group = np.divmod(cell.astype(np.int32), np.int32(n_groups))
    return Layout(
        group,
        stratum,
        size.astype(np.float32),
        n_groups=np.array([n_groups], np.float32),
        reference=None if reference is None else np.array([reference], np.int32),
    )


def _ranks(cell: np.ndarray) -> np.ndarray:
    """Count, along each batch, the earlier rows of the same cell."""
    order = np.argsort(cell, kind="stable")
    position = np.arange(cell.shape[1])
    is_first = np.diff(np.take_along_axis(cell, order, axis=1), prepend=-2) != 0
    first_of_cell = np.maximum.accumulate(position * is_first, axis=1)
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, position - first_of_cell, axis=1)
    return ranks
