"""The fairness penalty as a pure function, for your own training loop in JAX or PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._input.parameters import check_count, check_option
from fairipm._objective.kernels import KERNELS, pair_weights
from fairipm._objective.losses import Array

__all__ = ["kernel_penalty"]

_LARGEST_CODE = 2**30  # In 32 bits, a huge code could wrap around to a valid one.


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
    torch = sys.modules.get("torch")  # A tensor can exist only if PyTorch has been imported.
    if torch is not None and isinstance(scores, torch.Tensor):
        library = _Library(
            xp=torch,
            cast=lambda array, dtype: array.to(dtype),
            is_inexact=lambda array: array.is_floating_point(),
            is_known=lambda value: not torch.compiler.is_compiling(),
        )
        groups = torch.as_tensor(groups, device=scores.device)
        return _penalty(library, scores, groups, n_groups, kernel, bandwidth, unbiased)

    import jax
    import jax.numpy as jnp

    library = _Library(
        xp=jnp,
        cast=lambda array, dtype: array.astype(dtype),
        is_inexact=lambda array: jnp.issubdtype(array.dtype, jnp.inexact),
        is_known=lambda value: not isinstance(value, jax.core.Tracer),
    )
    with jax.numpy_dtype_promotion("standard"):
        scores = jnp.asarray(scores)
        groups = jnp.asarray(groups)
        return _penalty(library, scores, groups, n_groups, kernel, bandwidth, unbiased)


def _as_codes(groups: Any) -> np.ndarray:
    """Return the groups of a list, a NumPy array or a pandas column as 32-bit integers."""
    codes = np.array(groups.tolist() if hasattr(groups, "tolist") else groups)
    if len(codes) and codes.dtype.kind not in "biu":
        raise ValueError(
            f"groups must hold integer codes; got dtype {codes.dtype}. Encode the labels once, for "
            "all batches, e.g. with pandas.factorize."
        )
    return codes.astype(float).clip(-_LARGEST_CODE, _LARGEST_CODE).astype(np.int32)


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
    """Return `kernel_penalty` of arrays that belong to the library."""
    xp = library.xp
    if KERNELS[kernel].has_bandwidth and library.is_known(bandwidth):
        _check_bandwidth(bandwidth)
    _check_arrays(library, scores, groups)
    is_out_of_range = _check_codes(library, groups, n_groups)
    groups = library.cast(groups, xp.int32)
    # In half precision the pair weights would no longer cancel, which biases the estimate.
    scores = library.cast(scores, xp.promote_types(scores.dtype, xp.float32))
    if scores.ndim == 1:
        scores = scores[:, None]

    # Each row gets the size of its group, or 0 if it is left out.
    is_same_group = groups[:, None] == groups[None, :]
    size = library.cast(is_same_group.sum(1), scores.dtype)
    fewest_rows = 2 if unbiased else 1
    size = xp.where((groups >= 0) & (size >= fewest_rows), size, 0)
    n_present = xp.round(xp.where(size > 0, 1 / size.clip(min=1), 0).sum())
    size = xp.where(n_present > 1, size, 0)

    stratum = xp.zeros_like(groups)
    weights = pair_weights(groups, stratum, size, n_present.clip(min=2), None, unbiased, xp)
    columns = xp.where(size[:, None] > 0, scores, 0.0).T
    values = KERNELS[kernel].value(columns[:, :, None] - columns[:, None, :], bandwidth, xp)
    penalty = (weights[None] * values).sum((1, 2)).mean()
    return xp.where(is_out_of_range, xp.nan, penalty)


def _check_bandwidth(bandwidth: Array) -> None:
    widths = bandwidth.tolist() if hasattr(bandwidth, "tolist") else bandwidth
    if not np.greater(widths, 0).all():
        raise ValueError(f"bandwidth must be above 0; got {bandwidth!r}.")


def _check_arrays(library: _Library, scores: Array, groups: Array) -> None:
    if scores.ndim not in (1, 2) or groups.shape != scores.shape[:1]:
        raise ValueError(
            "scores must have shape (n,) or (n, k), and groups shape (n,); "
            f"got {tuple(scores.shape)} and {tuple(groups.shape)}."
        )
    if len(groups) and library.is_inexact(groups):
        raise ValueError(f"groups must hold integer codes; got dtype {groups.dtype}.")


def _check_codes(library: _Library, groups: Array, n_groups: int) -> Array:
    """Refuse codes that are out of range. Traced codes cannot be refused, so return their flag."""
    codes = library.cast(groups, library.xp.float32)  # As a float, a huge code cannot wrap around.
    is_signed = (codes * codes == 1).all() & (codes < 0).any() & (codes > 0).any()
    if not library.is_known(is_signed):  # NaN would ruin a fit, so a padded end is let through.
        is_signed = is_signed & (codes[:-1] < codes[1:]).any()
    is_out_of_range = (codes >= n_groups).any() | is_signed
    if library.is_known(is_out_of_range) and is_out_of_range:
        raise ValueError(
            f"groups holds codes from {int(codes.min())} to {int(codes.max())}, but n_groups is "
            f"{n_groups}, and codes count from 0. For groups coded -1 and 1, pass groups > 0. For "
            "padding, use -2."
        )
    return is_out_of_range
