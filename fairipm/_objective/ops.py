"""The few array functions that losses and kernels use, so that one formula serves NumPy and JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import special

Array: TypeAlias = Any  # of NumPy, JAX or PyTorch, whichever the accompanying `xp` is


class Ops(NamedTuple):
    xp: Any  # numpy or jax.numpy
    sigmoid: Callable[..., Array]
    softplus: Callable[..., Array]
    log_softmax: Callable[..., Array]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    # Several times faster than scipy.special.expit, which is not vectorised.
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _softplus(x: np.ndarray) -> np.ndarray:
    # np.log1p is vectorised on few processors. The last term restores what rounding `total` lost.
    small = np.exp(-np.abs(x))
    total = 1 + small
    return np.maximum(x, 0) + np.log(total) + (small - (total - 1)) / total


NUMPY = Ops(np, _sigmoid, _softplus, special.log_softmax)
