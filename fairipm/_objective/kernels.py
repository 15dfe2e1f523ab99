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
    """Return `abs(gap)`, with the slope 0 at 0, where `jnp.abs` has the slope 1."""
    return gap * xp.sign(gap)


def _gaussian(gap: Array, bandwidth: Array, xp: Any) -> Array:
    return xp.exp(-0.5 * (gap / bandwidth) ** 2)


KERNELS = {
    # This kernel's other terms, |s| + |s'|, drop out, because each row's pair weights sum to zero.
    "energy": Kernel(
        value=lambda gap, bandwidth, xp: -_abs(gap, xp),
        slope=lambda gap, bandwidth, xp: -1.0,
        has_bandwidth=False,
        is_distance=True,
    ),
    "gaussian": Kernel(
        value=_gaussian,
        slope=lambda gap, bandwidth, xp: -gap / bandwidth**2 * _gaussian(gap, bandwidth, xp),
    ),
    "laplacian": Kernel(
        value=lambda gap, bandwidth, xp: xp.exp(-_abs(gap, xp) / bandwidth),
        slope=lambda gap, bandwidth, xp: -xp.exp(-gap / bandwidth) / bandwidth,
    ),
    # This differs from `s * s'` only by terms that drop out likewise. D is the gap between means.
    "linear": Kernel(
        value=lambda gap, bandwidth, xp: -0.5 * gap**2,
        slope=lambda gap, bandwidth, xp: -gap,
        has_bandwidth=False,
    ),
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
        is_same_row = xp.diag(xp.ones_like(size)) > 0
        within = xp.where(is_same_row, 0, partner[:, None])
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
