"""Kernels as functions of the gap between two scores, and the weight of each pair of rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Kernel(NamedTuple):
    """Both functions take `(gap, bandwidth)`."""

    value: Callable[[Array, ArrayLike], Array]
    # The derivative, which is odd, at abs(gap). Autodiff of `value` is several times slower.
    slope: Callable[[Array, ArrayLike], Array | float]


def _abs(gap: Array) -> Array:
    # jnp.abs has slope 1 at 0. This has slope 0, the middle of the subgradient.
    return gap * jnp.sign(gap)


def _gaussian(gap: Array, bandwidth: ArrayLike) -> Array:
    return jnp.exp(-0.5 * (gap / bandwidth) ** 2)


def _laplacian(gap: Array, bandwidth: ArrayLike) -> Array:
    return jnp.exp(-_abs(gap) / bandwidth)


KERNELS = {
    # Its other terms, |s| + |s'|, drop out, because each row's pair weights sum to zero.
    "energy": Kernel(lambda gap, width: -_abs(gap), lambda gap, width: -1.0),
    "gaussian": Kernel(_gaussian, lambda gap, width: -gap / width**2 * _gaussian(gap, width)),
    "laplacian": Kernel(_laplacian, lambda gap, width: -jnp.exp(-gap / width) / width),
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
