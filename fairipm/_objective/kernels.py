"""Kernels as functions of the gap between two scores, and the weight of each pair of rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fairipm._objective.losses import Array


class Kernel(NamedTuple):
    """Both functions take `(gap, bandwidth, xp)`, where `xp` is numpy, jax.numpy or torch."""

    value: Callable[[Array, Array, Any], Array]
    # The derivative, which is odd, at abs(gap). Autodiff of `value` is several times slower.
    slope: Callable[[Array, Array, Any], Array]
    has_bandwidth: bool = True
    is_distance: bool = False  # the value is -abs(gap), which allows shortcuts

    def steepness(self, bandwidth: float) -> float:
        """Return about the size of the slope."""
        return 1 / bandwidth if self.has_bandwidth else 1.0


def _abs(gap: Array, xp: Any) -> Array:
    # jnp.abs has slope 1 at 0. This has slope 0, the middle of the subgradient.
    return gap * xp.sign(gap)


def _gaussian(gap: Array, width: Array, xp: Any) -> Array:
    return xp.exp(-0.5 * (gap / width) ** 2)


KERNELS = {
    # Its other terms, |s| + |s'|, drop out, because each row's pair weights sum to zero.
    "energy": Kernel(
        lambda gap, _, xp: -_abs(gap, xp), lambda *_: -1.0, has_bandwidth=False, is_distance=True
    ),
    "gaussian": Kernel(_gaussian, lambda gap, h, xp: -gap / h**2 * _gaussian(gap, h, xp)),
    "laplacian": Kernel(
        lambda gap, width, xp: xp.exp(-_abs(gap, xp) / width),
        lambda gap, width, xp: -xp.exp(-gap / width) / width,
    ),
    # It differs from `s * s'` only by terms that drop out likewise. D is the gap between the means.
    "linear": Kernel(lambda gap, *_: -0.5 * gap**2, lambda gap, *_: -gap, has_bandwidth=False),
}


def pair_weights(
    group: Array,
    stratum: Array,
    size: Array,
    n_groups: Array,
    reference: Array | None,
    unbiased: bool,
    xp: Any,
) -> Array:
    """Return W such that `sum(W * K)` is the mean D² over pairs of groups, summed over strata.

    `size` is the number of rows in each row's cell, or 0 to leave the row out. Every stratum
    holds `n_groups` cells. With a `reference` group, only the pairs that include it count.
    """
    share = xp.where(size > 0, 1 / size.clip(min=1), 0)
    if unbiased:
        partner = share / (size - 1).clip(min=1)
        within = xp.where(xp.diag(xp.ones_like(size)) > 0, 0, partner[:, None])
    else:
        within = share[:, None] ** 2
    across = -share[:, None] * share[None, :] / (n_groups - 1)
    factor = 2 / n_groups
    if reference is not None:
        is_reference = group == reference
        within = xp.where(is_reference[:, None], within, within / (n_groups - 1))
        across = xp.where(is_reference[:, None] | is_reference[None, :], across, 0)
        factor = 1
    weights = xp.where(group[:, None] == group[None, :], within, across)
    return xp.where(stratum[:, None] == stratum[None, :], weights * factor, 0)
