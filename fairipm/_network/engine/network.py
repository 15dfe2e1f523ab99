"""A stack of ReLU networks evaluated on one shared batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fairipm._network.layers import Layer

_IN_BOUNDS = "promise_in_bounds"


class SparseRows(NamedTuple):
    """A batch as a dense `block` of a few columns, plus coordinates, minus `offset` in every row.

    Both the block and the coordinates are padded with zero values.
    """

    block: Any
    block_columns: Any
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
    if isinstance(x, SparseRows):
        return _sparse_forward(layers, x)
    first = layers[0]
    weight = first.weight.reshape(-1, first.weight.shape[-1])
    if isinstance(x, IndexedRows):
        product = weight @ x.table.at[x.position].get(mode=_IN_BOUNDS).T
    else:
        product = weight @ x.T
    out = product.reshape(*first.bias.shape, n_rows) + first.bias[:, :, None]
    for layer in layers[1:]:
        out = jnp.einsum("moi,mir->mor", layer.weight, jax.nn.relu(out)) + layer.bias[:, :, None]
    return out


def _sparse_forward(layers: Sequence[Layer], x: SparseRows) -> Array:
    """Do the same with the units last, since a stored value touches one input of every unit.

    Moving the rows last after the first layer would cost more than its product does.
    """
    first = layers[0]
    weight = jnp.moveaxis(first.weight, -1, 0).reshape(-1, first.bias.size)
    terms = weight.at[x.column].get(mode=_IN_BOUNDS) * x.value[:, None]
    product = x.block @ weight.at[x.block_columns].get(mode=_IN_BOUNDS)
    product = product.at[x.row].add(terms, mode=_IN_BOUNDS)
    out = product + (first.bias.ravel() - x.offset @ weight)[None]
    out = out.reshape(-1, *first.bias.shape).swapaxes(0, 1)
    for layer in layers[1:]:
        out = jnp.einsum("mri,moi->mro", jax.nn.relu(out), layer.weight) + layer.bias[:, None]
    return out.swapaxes(1, 2)
