"""A stack of ReLU networks evaluated on one shared batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fairipm._network.layers import Layer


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
