"""The fairness penalty as a pure JAX function, for your own training loop."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fairipm._data.checks import check_count, check_option
from fairipm._objective.kernels import KERNELS, pair_weights

__all__ = ["kernel_penalty"]


@jax.numpy_dtype_promotion("standard")
def kernel_penalty(
    scores: ArrayLike,
    groups: ArrayLike,
    *,
    n_groups: int = 2,
    kernel: str = "energy",
    bandwidth: ArrayLike = 1.0,
    unbiased: bool = True,
) -> Array:
    """Estimate the squared kernel distance between the groups' score distributions.

    For two groups this is `E K(s0, s0') + E K(s1, s1') - 2 E K(s0, s1)`; for more, the mean over
    pairs. It works under `jit`, `grad` and `vmap`, and takes time quadratic in the rows.

    Parameters
    ----------
    scores : array of shape (n,) or (n, k)
        With several columns, the result is the mean over columns.
    groups : integer or boolean array of shape (n,)
        Codes from 0 to `n_groups - 1`. Rows with a negative code are ignored, which suits
        padding. A code that is too large raises an error, or gives NaN when traced.
    n_groups : int
        Static under `jit`. A group with too few rows (two are needed if `unbiased`, else one)
        is left out. With fewer than two groups left, the value and its gradient are 0.
    kernel : {"energy", "gaussian", "laplacian"}
        Static under `jit`.
    bandwidth : float
        In units of the scores. The energy kernel ignores it.
    unbiased : bool
        True gives the U-statistic, which pairs no row with itself. It can be negative: do not
        clip it or take its root. False gives the plug-in estimate. Static under `jit`.

    Returns
    -------
    penalty : scalar array
        Zero in expectation when the distributions are equal, if `unbiased`.

    Examples
    --------
    >>> float(kernel_penalty([0.0, 0.0, 1.0, 1.0], [0, 0, 1, 1]))
    2.0
    """
    scores, groups = jnp.asarray(scores), jnp.asarray(groups)
    check_option("kernel", kernel, KERNELS)
    check_count("n_groups", n_groups)
    is_known = not isinstance(bandwidth, jax.core.Tracer)
    if is_known and not KERNELS[kernel].is_distance and not np.all(np.asarray(bandwidth) > 0):
        raise ValueError(f"bandwidth must be above 0; got {bandwidth!r}.")
    if scores.ndim not in (1, 2) or groups.shape != scores.shape[:1]:
        raise ValueError(
            "scores must have shape (n,) or (n, k), and groups shape (n,); "
            f"got {scores.shape} and {groups.shape}."
        )
    if groups.size and jnp.issubdtype(groups.dtype, jnp.inexact):
        raise ValueError(f"groups must hold integer codes; got dtype {groups.dtype}.")
    groups = groups.astype(jnp.int32)
    # In half precision the pair weights would no longer cancel, which biases the estimate.
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    out_of_range = (groups >= n_groups).any()
    if not isinstance(out_of_range, jax.core.Tracer) and out_of_range:
        raise ValueError(f"groups holds the code {groups.max()}, but n_groups is {n_groups}.")

    member = groups[:, None] == jnp.arange(n_groups, dtype=jnp.int32)[None, :]
    counts = member.sum(axis=0).astype(scores.dtype)
    counts = jnp.where(counts > int(unbiased), counts, 0)
    n_present = (counts > 0).sum().astype(counts.dtype)
    size = jnp.where(member & (n_present > 1), counts[None, :], 0).sum(axis=1)
    weights = pair_weights(
        groups, jnp.zeros_like(groups), size, jnp.maximum(n_present, 2), None, unbiased, jnp
    )
    columns = jnp.where(size[:, None] > 0, scores[:, None] if scores.ndim == 1 else scores, 0.0).T
    values = KERNELS[kernel].value(columns[:, :, None] - columns[:, None, :], bandwidth, jnp)
    return jnp.where(out_of_range, jnp.nan, (weights[None] * values).sum(axis=(1, 2)).mean())
