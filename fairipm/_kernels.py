"""Kernels as functions of the gap between two scores, and the weight of each pair of rows."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def _abs(gap: Array) -> Array:
    # jnp.abs has slope 1 at 0, which would push tied scores apart. This has slope 0.
    return jnp.where(gap > 0, gap, jnp.where(gap < 0, -gap, 0 * gap))


# The energy kernel's other terms, |s| + |s'|, drop out: each row's pair weights sum to zero.
KERNELS: dict[str, Callable[[Array, ArrayLike], Array]] = {
    "energy": lambda gap, bandwidth: -_abs(gap),
    "gaussian": lambda gap, bandwidth: jnp.exp(-0.5 * (gap / bandwidth) ** 2),
    "laplacian": lambda gap, bandwidth: jnp.exp(-_abs(gap) / bandwidth),
}


def pair_weights(
    group: Array, stratum: Array, size: Array, n_groups: ArrayLike, unbiased: bool
) -> Array:
    """Return W such that `sum(W * K)` is the mean D² over pairs of groups, summed over strata.

    `size` is the number of rows in each row's cell, or 0 to leave the row out. Every stratum
    holds `n_groups` cells.
    """
    share = jnp.where(size > 0, 1 / jnp.maximum(size, 1), 0)
    if unbiased:
        partner = share / jnp.maximum(size - 1, 1)
        within = jnp.where(jnp.eye(len(size), dtype=bool), 0, partner[:, None])
    else:
        within = share[:, None] ** 2
    across = -share[:, None] * share[None, :] / (n_groups - 1)
    weights = jnp.where(group[:, None] == group[None, :], within, across)
    return jnp.where(stratum[:, None] == stratum[None, :], weights * (2 / n_groups), 0)
