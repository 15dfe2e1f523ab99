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
) -> tuple[Batch, int]:
    """Return a chunk of `capacity` batches, and how many of them are to be trained on."""
    n_steps = len(draw.rows)
    parts = draw, learning_rate.astype(np.float32), alpha.astype(np.float32)
    if n_steps < capacity:
        repeat_last = np.minimum(np.arange(capacity), n_steps - 1)
        parts = jax.tree.map(lambda array: array[repeat_last], parts)
    (index, loss_weight, blocks), learning_rate, alpha = parts
    return Batch(
        rows.take(index), target[index], loss_weight, blocks, learning_rate, alpha
    ), n_steps
