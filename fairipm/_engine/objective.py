"""The objective on one batch: weighted loss, plus λ times the penalty, plus the L2 term."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fairipm._engine.network import Layer, forward
from fairipm._kernels import KERNELS, pair_weights


class Spec(NamedTuple):
    """The choices that select a compiled program. Everything else is an array."""

    classify: bool
    penalise_loss: bool  # compare the rows' losses instead of their scores
    kernel: str
    unbiased: bool
    solver: str


class Blocks(NamedTuple):
    """Says that a batch starts with `len(weight)` blocks of rows, all laid out alike.

    The penalty is the weighted sum of the blocks' estimates. `pair_weights` explains the rest.
    """

    weight: Any
    group: Any
    stratum: Any
    size: Any
    n_groups: Any


class Batch(NamedTuple):
    """One batch or, with a leading axis on every array, a chunk of consecutive batches."""

    x: Any
    target: Any  # a number, or a class's position
    loss_weight: Any
    blocks: Blocks | None  # None trains without a penalty
    learning_rate: Any
    alpha: Any


def objective(
    layers: Sequence[Layer], batch: Batch, fairness_weights: Array, bandwidth: Array, spec: Spec
) -> tuple[Array, Array]:
    """Return the sum of the models' objectives, and their (loss, penalty) as shape (2, models)."""
    out = forward(layers, batch.x, len(batch.target))
    scores, losses = _scores_and_losses(out, batch.target, spec.classify)
    loss = losses @ batch.loss_weight
    penalty = jnp.zeros_like(loss)
    if batch.blocks is not None:
        quantity = losses[:, None, :] if spec.penalise_loss else scores
        penalty = _penalty(quantity, batch.blocks, bandwidth, spec)
    squares = sum((layer.weight**2).sum() for layer in layers)
    total = (loss + fairness_weights * penalty).sum() + batch.alpha / 2 * squares
    return total, jnp.stack([loss, penalty])


def _scores_and_losses(out: Array, target: Array, classify: bool) -> tuple[Array, Array]:
    target = target[None, :]
    if not classify:
        return out, (out[:, 0] - target) ** 2
    if out.shape[1] == 1:
        return jax.nn.sigmoid(out), jax.nn.softplus(out[:, 0]) - target * out[:, 0]
    log_proba = jax.nn.log_softmax(out, axis=1)
    is_target = jnp.arange(out.shape[1], dtype=target.dtype)[:, None] == target
    return jnp.exp(log_proba), -jnp.where(is_target[None], log_proba, 0).sum(axis=1)


def _penalty(quantity: Array, blocks: Blocks, bandwidth: Array, spec: Spec) -> Array:
    n_models, n_columns, _ = quantity.shape
    n_blocks, length = len(blocks.weight), len(blocks.size)
    weights = pair_weights(
        blocks.group, blocks.stratum, blocks.size, blocks.n_groups, spec.unbiased
    )
    values = quantity[:, :, : n_blocks * length].reshape(-1, length)
    # The sum is symmetric in the two rows of a pair, so its gradient is twice the gradient
    # through one of them, which spares the backward pass a second reduction.
    gaps = values[:, None, :] - jax.lax.stop_gradient(values)[:, :, None]
    by_row = (weights[None] * KERNELS[spec.kernel](gaps, bandwidth)).sum(axis=1)
    row_weight = jnp.tile(jnp.repeat(blocks.weight / n_columns, length), n_columns)
    penalty = by_row.reshape(n_models, -1) @ row_weight
    return 2 * penalty - jax.lax.stop_gradient(penalty)
