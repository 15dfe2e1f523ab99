"""Fill drawn batches with their rows, and bring them to a chunk's fixed shape."""

import jax
import numpy as np

from fairipm._engine.objective import Batch
from fairipm._engine.rows import Rows
from fairipm._engine.sampler import Draw


def make_chunk(
    draw: Draw,
    rows: Rows,
    target: np.ndarray,
    learning_rate: np.ndarray,
    alpha: np.ndarray,
    capacity: int,
    blocks_vary: bool = False,
) -> tuple[Batch, int]:
    """Return a chunk of `capacity` batches, and how many of them are to be trained on."""
    n_steps = len(draw.rows)

    def padded(array: np.ndarray) -> np.ndarray:
        return array if n_steps == capacity else array.take(range(capacity), axis=0, mode="clip")

    index, blocks = padded(draw.rows), draw.blocks
    if blocks is not None and blocks_vary:
        blocks = blocks._replace(layout=jax.tree.map(padded, blocks.layout))
    rates = (padded(rate.astype(np.float32)) for rate in (learning_rate, alpha))
    return Batch(rows.take(index), target[index], padded(draw.loss_weight), blocks, *rates), n_steps
