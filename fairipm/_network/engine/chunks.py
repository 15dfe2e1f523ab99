"""Drawn batches, and how they become a chunk of fixed shape."""

from typing import NamedTuple

import jax
import numpy as np

from fairipm._network.engine.objective import Batch, Blocks, Rates
from fairipm._network.engine.rows import Rows


class Draw(NamedTuple):
    rows: np.ndarray  # positions in the data, of shape (steps, batch size)
    loss_weight: np.ndarray
    blocks: Blocks | None
    layout_varies: bool  # if not, `blocks` holds one layout for all steps


def make_chunk(
    draw: Draw,
    rows: Rows,
    target: np.ndarray,
    offset: np.ndarray | None,
    rates: Rates,
    capacity: int,
) -> tuple[Batch, int]:
    """Return a chunk of `capacity` batches, and how many of them are to be trained on."""

    def padded(array: np.ndarray) -> np.ndarray:
        return array if len(array) == capacity else array.take(range(capacity), axis=0, mode="clip")

    index, blocks = padded(draw.rows), draw.blocks
    if blocks is not None and draw.layout_varies:
        blocks = blocks._replace(layout=jax.tree.map(padded, blocks.layout))
    table = np.stack(np.broadcast_arrays(*rates), dtype=np.float32)
    rates = Rates(*map(padded, table))
    chunk = Batch(rows.take(index), target[index], padded(draw.loss_weight), blocks, rates)
    if offset is not None:
        chunk = chunk._replace(offset=offset[index])
    return chunk, len(draw.rows)
