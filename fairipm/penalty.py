"""The fairness penalty as a pure function, for your own training loop in JAX or PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._input.checks import check_count, check_option
from fairipm._objective.kernels import KERNELS, pair_weights
from fairipm._objective.losses import Array

__all__ = ["kernel_penalty"]


def kernel_penalty(
    scores: Array,
    groups: Array,
    *,
    n_groups: int = 2,
    kernel: str = "energy",
    bandwidth: float | Array = 1.0,
    unbiased: bool = True,
) -> Array:
    """Estimate the squared kernel distance between the groups' score distributions.

    For two groups this is `E K(s0, s0') + E K(s1, s1') - 2 E K(s0, s1)`; for more, the mean over
    pairs. It takes time quadratic in the rows. Given a PyTorch tensor, it computes on that tensor's
    device, with autograd, and does not import JAX. Otherwise it works under JAX's `jit`, `grad` and
    `vmap`. Scores in half precision are widened to float32.

    Parameters
    ----------
    scores : array or tensor of shape (n,) or (n, k)
        With several columns, the result is the mean over columns.
    groups : integer or boolean array of shape (n,)
        Codes from 0 to `n_groups - 1`. Rows with a negative code, such as -2, are ignored, which
        suits padding. A code that is too large, or a batch of only -1 and 1, raises an error, or
        gives NaN when traced.
    n_groups : int
        Static under `jit`. A group with too few rows (two are needed if `unbiased`, else one)
        is left out. With fewer than two groups left, the value and its gradient are 0.
    kernel : {"energy", "gaussian", "laplacian", "linear"}
        Static under `jit`.
    bandwidth : float
        In units of the scores. Only the Gaussian and Laplacian kernels have one.
    unbiased : bool
        True gives the U-statistic, which pairs no row with itself. It can be negative: do not
        clip it or take its root. False gives the plug-in estimate. Static under `jit`.

    Returns
    -------
    penalty : scalar array or tensor
        Zero in expectation when the distributions are equal, if `unbiased`.

    Examples
    --------
    >>> float(kernel_penalty([0.0, 0.0, 1.0, 1.0], [0, 0, 1, 1]))
    2.0
    """
    check_option("kernel", kernel, KERNELS)
    check_count("n_groups", n_groups)
    if np.shape(bandwidth) not in ((), (1,), (*np.shape(scores)[1:], 1, 1)):
        raise ValueError(
            "bandwidth must be one number or, for scores of k columns, have the shape (k, 1, 1); "
            f"got shape {tuple(np.shape(bandwidth))}."
        )
    if isinstance(groups, list | tuple | np.ndarray | pd.Series | pd.api.extensions.ExtensionArray):
        groups = _as_codes(groups)
    options = n_groups, kernel, bandwidth, unbiased
    torch = sys.modules.get("torch")  # a tensor can exist only if it has been imported
    if torch is not None and isinstance(scores, torch.Tensor):
        library = _Library(
            xp=torch,
            cast=lambda array, dtype: array.to(dtype),
            is_inexact=lambda array: array.is_floating_point(),
            is_known=lambda value: not torch.compiler.is_compiling(),
        )
        return _penalty(library, scores, torch.as_tensor(groups, device=scores.device), *options)

    import jax
    import jax.numpy as jnp

    library = _Library(
        xp=jnp,
        cast=lambda array, dtype: array.astype(dtype),
        is_inexact=lambda array: jnp.issubdtype(array.dtype, jnp.inexact),
        is_known=lambda value: not isinstance(value, jax.core.Tracer),
    )
    with jax.numpy_dtype_promotion("standard"):
        return _penalty(library, jnp.asarray(scores), jnp.asarray(groups), *options)


def _as_codes(groups: Any) -> np.ndarray:
    codes = np.array(groups.tolist() if hasattr(groups, "tolist") else groups)
    if len(codes) and codes.dtype.kind not in "biu":
        raise ValueError(
            f"groups must hold integer codes; got dtype {codes.dtype}. Encode the labels once, for "
            "all batches, e.g. with pandas.factorize."
        )
    # In 32 bits, a huge code could wrap around to a valid one.
    return codes.astype(float).clip(-(2**30), 2**30).astype(np.int32)


class _Library(NamedTuple):
    """The little that JAX and PyTorch spell differently."""

    xp: Any
    cast: Callable[[Array, Any], Array]
    is_inexact: Callable[[Array], bool]
    is_known: Callable[[Array], bool]  # false while a value is being traced


def _penalty(
    library: _Library,
    scores: Array,
    groups: Array,
    n_groups: int,
    kernel: str,
    bandwidth: Array,
    unbiased: bool,
) -> Array:
    xp, cast = library.xp, library.cast
    if KERNELS[kernel].has_bandwidth and library.is_known(bandwidth):
        widths = bandwidth.tolist() if hasattr(bandwidth, "tolist") else bandwidth
        if not np.greater(widths, 0).all():
            raise ValueError(f"bandwidth must be above 0; got {bandwidth!r}.")
    if scores.ndim not in (1, 2) or groups.shape != scores.shape[:1]:
        raise ValueError(
            "scores must have shape (n,) or (n, k), and groups shape (n,); "
            f"got {tuple(scores.shape)} and {tuple(groups.shape)}."
        )
    if len(groups) and library.is_inexact(groups):
        raise ValueError(f"groups must hold integer codes; got dtype {groups.dtype}.")
    codes = cast(groups, xp.float32)  # in which a huge one does not wrap around
    groups = cast(groups, xp.int32)
    # In half precision the pair weights would no longer cancel, which biases the estimate.
    scores = cast(scores, xp.promote_types(scores.dtype, xp.float32))
    is_signed = (codes * codes == 1).all() & (codes < 0).any() & (codes > 0).any()
    if not library.is_known(is_signed):  # NaN would ruin a fit, so a padded end is let through
        is_signed = is_signed & (codes[:-1] < codes[1:]).any()
    out_of_range = (codes >= n_groups).any() | is_signed
    if library.is_known(out_of_range) and out_of_range:
        raise ValueError(
            f"groups holds codes from {int(codes.min())} to {int(codes.max())}, but n_groups is "
            f"{n_groups}, and codes count from 0. For groups coded -1 and 1, pass groups > 0. For "
            "padding, use -2."
        )

    is_same_group = groups[:, None] == groups[None, :]
    size = cast(is_same_group.sum(1), scores.dtype)
    size = xp.where((groups >= 0) & (size > int(unbiased)), size, 0)
    n_present = xp.round(xp.where(size > 0, 1 / size.clip(min=1), 0).sum())
    size = xp.where(n_present > 1, size, 0)
    weights = pair_weights(groups, 0 * groups, size, n_present.clip(min=2), None, unbiased, xp)
    columns = xp.where(size[:, None] > 0, scores[:, None] if scores.ndim == 1 else scores, 0.0).T
    values = KERNELS[kernel].value(columns[:, :, None] - columns[:, None, :], bandwidth, xp)
    return xp.where(out_of_range, xp.nan, (weights[None] * values).sum((1, 2)).mean())
