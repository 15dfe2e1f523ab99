"""A stack of ReLU networks evaluated on one shared batch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Layer(NamedTuple):
    weight: Any  # (models, outputs, inputs)
    bias: Any  # (models, outputs)


class SparseRows(NamedTuple):
    """A batch as coordinates padded with zero values. Its rows are these minus `offset`."""

    row: Any
    column: Any
    value: Any
    offset: Any


class IndexedRows(NamedTuple):
    """A batch as positions in a table that stays on the device."""

    table: Any
    position: Any


def initial_layers(
    rng: np.random.Generator, sizes: Sequence[int], live: np.ndarray, bias: np.ndarray | float
) -> list[Layer]:
    """Start one model at the constant output `bias`, blind to the inputs not flagged `live`."""
    layers = []
    for n_in, n_out in pairwise(sizes):
        weight = rng.uniform(-1, 1, (1, n_out, n_in)) * np.sqrt(6 / (n_in + n_out))
        layers.append(Layer(weight.astype(np.float32), np.zeros((1, n_out), np.float32)))
    layers[0].weight[..., ~live] = 0
    layers[-1].weight[:] = 0
    layers[-1].bias[:] = bias
    return layers


def forward(layers: Sequence[Layer], x: Array | IndexedRows | SparseRows, n_rows: int) -> Array:
    """Return the raw outputs, of shape (models, outputs, rows).

    Rows come last so that every elementwise step runs along a long, contiguous axis, and the
    models' first layers lie side by side so that they share one matrix product.
    """
    first = layers[0]
    weight = first.weight.reshape(-1, first.weight.shape[-1])
    if isinstance(x, SparseRows):
        terms = weight.T[x.column] * x.value[:, None]
        product = jax.ops.segment_sum(terms, x.row, n_rows).T - (weight @ x.offset)[:, None]
    elif isinstance(x, IndexedRows):
        product = weight @ x.table.at[x.position].get(mode="promise_in_bounds").T
    else:
        product = weight @ x.T
    out = product.reshape(*first.bias.shape, n_rows) + first.bias[:, :, None]
    for layer in layers[1:]:
        out = jnp.einsum("moi,mir->mor", layer.weight, jax.nn.relu(out)) + layer.bias[:, :, None]
    return out
