"""A network's fitted attributes."""

from typing import Any, NamedTuple

import numpy as np

# The saved keys of the fields of `Progress`.
_PROGRESS_KEYS = (
    "coefs_",
    "intercepts_",
    "loss_curve_",
    "penalty_curve_",
    "n_iter_",
    "_scaling",
    "_variance",
    "_seen",
    "_stream",
)


class Progress(NamedTuple):
    """The fitted attributes that a stream goes on from, in plain containers."""

    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    loss_curve_: list[float]
    penalty_curve_: list[float]
    n_iter_: int
    scaling: dict[str, Any]
    variance: float
    seen: dict[str, int]  # the steps and rows trained on
    stream: dict[str, Any] | None  # the optimiser's state and the waiting rows; None after `fit`

    def state(self) -> dict[str, Any]:
        return dict(zip(_PROGRESS_KEYS, self, strict=True))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        return cls(*(state[key] for key in _PROGRESS_KEYS))
