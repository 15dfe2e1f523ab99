"""The objective on one batch: weighted loss, plus λ times the penalty, plus the L2 term."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fairipm._network.engine.network import forward
from fairipm._network.layers import Layer
from fairipm._objective import Objective
from fairipm._objective.kernels import KERNELS, pair_weights
from fairipm._objective.losses import Loss
from fairipm._objective.ops import Ops

_JAX = Ops(jnp, jax.nn.sigmoid, jax.nn.softplus, jax.nn.log_softmax)


class Spec(NamedTuple):
    """The choices that select a compiled program. Everything else is an array."""

    loss: Loss
    penalise_loss: bool  # compare the rows' losses instead of their scores
    kernel: str
    unbiased: bool
    solver: str

    @classmethod
    def of(cls, objective: Objective, unbiased: bool, solver: str) -> "Spec":
        return cls(
            objective.loss, objective.penalise_loss, objective.kernel, bool(unbiased), solver
        )


class Layout(NamedTuple):
    """The arguments of `pair_weights`: which cell each row of a block belongs to."""

    group: Any
    stratum: Any
    size: Any
    n_groups: Any
    reference: Any = None

    @classmethod
    def of_two_runs(cls, run: int) -> "Layout":
        """Lay every block of a chunk out as `run` rows of one sample, then `run` of another."""
        group = np.repeat(np.arange(2, dtype=np.int32), run)[None]
        return cls(
            group, 0 * group, np.full(group.shape, run, np.float32), np.array([2], np.float32)
        )

    def pair_weights(self, unbiased: bool) -> Array:
        return pair_weights(*self, unbiased, jnp)


class Blocks(NamedTuple):
    """Says that a batch starts with `len(weight)` blocks of rows, all laid out alike.

    The penalty is the weighted sum of the blocks' estimates.
    """

    weight: Any
    layout: Layout


class Rates(NamedTuple):
    """The numbers that follow a schedule."""

    learning_rate: Any
    alpha: Any
    easing: Any = 1.0  # a λ above 1 is raised to this power
    damping: Any = 0.0  # the learning rate is divided by 1 + damping * λ

    def eased(self, fairness_weights: Array) -> Array:
        return jnp.minimum(fairness_weights, fairness_weights**self.easing)


class Batch(NamedTuple):
    """One batch or, with a leading axis on every array, a chunk of consecutive batches.

    In a chunk, an array whose leading axis has length 1 serves every batch.
    """

    x: Any
    target: Any  # a number, or a class's position
    loss_weight: Any
    blocks: Blocks | None  # None trains without a penalty
    rates: Rates
    offset: Any = None


def objective(
    layers: Sequence[Layer],
    batch: Batch,
    pairs: Array | None,
    fairness_weights: Array,
    bandwidth: Array,
    spec: Spec,
) -> tuple[Array, Array]:
    """Return the sum of the models' objectives, and their (loss, penalty) as shape (2, models).

    `pairs` holds the pair weights for the layout of the batch's blocks.
    """
    out = forward(layers, batch.x, len(batch.target))
    if batch.offset is not None:
        out = out + batch.offset[None, None, :]
    scores, losses = spec.loss.evaluate(out, batch.target, _JAX)
    loss = losses @ batch.loss_weight
    penalty = jnp.zeros_like(loss)
    if batch.blocks is not None and pairs is not None:
        quantity = losses[:, None, :] if spec.penalise_loss else scores
        penalty = _penalty(quantity, batch.blocks.weight, pairs, spec.kernel, bandwidth)
    squares = sum((layer.weight**2).sum() for layer in layers)
    total = (loss + fairness_weights * penalty).sum() + batch.rates.alpha / 2 * squares
    return total, jnp.stack([loss, penalty])


def _penalty(
    quantity: Array, block_weight: Array, pairs: Array, kernel: str, bandwidth: Array
) -> Array:
    """Return each model's D², with its gradient worked out by hand in one pass over the pairs."""
    n_models, n_columns, _ = quantity.shape
    values = quantity[:, :, : len(block_weight) * len(pairs)].reshape(-1, len(pairs))
    row_weight = jnp.tile(jnp.repeat(block_weight / n_columns, len(pairs)), n_columns)

    def total(by_row: Array) -> Array:
        return by_row.reshape(n_models, -1) @ row_weight

    fixed = jax.lax.stop_gradient(values)
    own, other = fixed[:, None, :], fixed[:, :, None]
    gaps = own - other
    steep = pairs[None] * KERNELS[kernel].slope(jnp.abs(gaps), bandwidth, jnp)
    # Not `gaps > 0`: XLA fuses the subtraction with the multiplication that made the values, after
    # which a row drawn twice no longer ties with itself, and the gradient is biased.
    slope = 2 * jnp.where(own > other, steep, jnp.where(own < other, -steep, 0)).sum(axis=1)
    if KERNELS[kernel].is_distance:  # homogeneous of degree one, so the slopes give the value too
        return total(slope * values)
    value = (pairs[None] * KERNELS[kernel].value(gaps, bandwidth, jnp)).sum(axis=1)
    return total(value + slope * (values - fixed))
