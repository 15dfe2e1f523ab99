"""A network's weights in NumPy: their start, their units, and the forward pass of `predict`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fairipm._data.features import row_slices

# The forward pass takes fewer rows at a time as they get wider, but only up to this width.
_WIDEST_ROW = 256
_MORE_IF_SPARSE = 16  # it takes this many times as many rows of a sparse `X`


class Layer(NamedTuple):
    """One layer of a stack of models, in the units of training."""

    weight: Any  # (models, outputs, inputs)
    bias: Any  # (models, outputs)


class Network(NamedTuple):
    """One model in the user's units."""

    coefs: list[np.ndarray]
    intercepts: list[np.ndarray]


class Scaling(NamedTuple):
    """The network sees `(x - center) / scale` and its output is `(raw - y_center) / y_scale`.

    `raw` is the prediction before the loss's inverse link.
    """

    center: np.ndarray
    scale: np.ndarray
    y_center: float = 0.0
    y_scale: float = 1.0

    def state(self) -> dict[str, Any]:
        """Return the saved form, in plain containers, which skops trusts."""
        return {
            "center": self.center,
            "scale": self.scale,
            "y_center": self.y_center,
            "y_scale": self.y_scale,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Scaling":
        return cls(state["center"], state["scale"], state["y_center"], state["y_scale"])

    def rescaled_offset(self, offset: np.ndarray | None) -> np.ndarray | None:
        return None if offset is None else (offset / self.y_scale).astype(np.float32)

    def to_user(self, layers: list[Layer], model: int) -> Network:
        """Return one model of a stack in the user's units, without any padding of its inputs."""
        coefs = [layer.weight[model].T.astype(float, order="C") for layer in layers]
        intercepts = [layer.bias[model].astype(float) for layer in layers]
        coefs[0] = coefs[0][: len(self.scale)] / self.scale[:, None]
        intercepts[0] = intercepts[0] - self.center @ coefs[0]
        coefs[-1] = coefs[-1] * self.y_scale
        intercepts[-1] = intercepts[-1] * self.y_scale + self.y_center
        return Network(coefs, intercepts)

    def to_engine(self, coefs: list[np.ndarray], intercepts: list[np.ndarray]) -> list[Layer]:
        """Undo `to_user`."""
        weights = [*coefs[:-1], coefs[-1] / self.y_scale]
        biases = [*intercepts[:-1], (intercepts[-1] - self.y_center) / self.y_scale]
        biases[0] = biases[0] + self.center @ weights[0]
        weights[0] = weights[0] * self.scale[:, None]
        return [
            Layer(weight.T[None].astype(np.float32, order="C"), bias[None].astype(np.float32))
            for weight, bias in zip(weights, biases, strict=True)
        ]


def initial_layers(
    rng: np.random.Generator, sizes: Sequence[int], live: np.ndarray, bias: np.ndarray | float
) -> list[Layer]:
    """Start one model at the constant output `bias`, blind to the inputs not flagged `live`."""
    layers = []
    for n_in, n_out in pairwise(sizes):
        weight = rng.uniform(-1, 1, (1, n_out, n_in)) * np.sqrt(6 / (n_in + n_out))
        layers.append(Layer(weight.astype(np.float32), np.zeros((1, n_out), np.float32)))
    layers[0].weight[..., ~live] = 0
    layers[-1].weight[:] = 0
    layers[-1].bias[:] = bias
    return layers


def last_inputs(coefs: list[np.ndarray], intercepts: list[np.ndarray], X: Any) -> Any:
    """Return the last hidden layer, of shape (rows, units)."""
    return np.maximum(raw_output(coefs[:-1], intercepts[:-1], X).T, 0)


def raw_output(coefs: list[np.ndarray], intercepts: list[np.ndarray], X: Any) -> np.ndarray:
    """Run one network in float64, a few rows at a time. The shape is (outputs, rows)."""
    result = np.empty((X.shape[0], len(intercepts[-1])))
    for rows in row_slices(X.shape[0], _row_size(intercepts, X)):
        out = X[rows] @ coefs[0] + intercepts[0]
        for coef, intercept in zip(coefs[1:], intercepts[1:], strict=True):
            out = np.maximum(out, 0) @ coef + intercept
        result[rows] = out
    return result.T


def _row_size(intercepts: list[np.ndarray], X: Any) -> int:
    """Return the width by which the forward pass cuts the rows into pieces."""
    widest_layer = max(map(len, intercepts))
    if sparse.issparse(X):
        return max(min(widest_layer, _WIDEST_ROW) // _MORE_IF_SPARSE, 1)
    return min(max(widest_layer, X.shape[1]), _WIDEST_ROW)
