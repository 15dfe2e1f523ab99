"""Minimise a loss, and whatever is added to it, over the weights in which a model is linear."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse

from fairipm._data.features import dense, describe_columns, row_slices
from fairipm._train.losses import LossOfRows

# Takes the raw output, and returns a value and its slopes in that.
Addition = Callable[[np.ndarray], tuple[float, np.ndarray]]
_MOST_WHITENED = 2**20  # columns that are whitened, times all columns


class Solution(NamedTuple):
    steps: np.ndarray  # (outputs, columns): what is added to the weights
    shifts: np.ndarray  # (outputs,): and to the intercepts
    raw: np.ndarray


class Weights(NamedTuple):
    """Where the weights start, as (outputs, columns), and what holds them back."""

    start: np.ndarray
    signs: np.ndarray  # 1 for a column whose weight may not be negative, -1 if not positive
    ridge: np.ndarray | float = 0.0  # draws each column's weight toward 0
    inertia: float = 0.0  # a step costs this many times what the loss charges for a typical one


class Basis:
    """Coordinates for a matrix's weights, in which the loss curves alike in every direction.

    A column that is bounded, or rare, keeps a coordinate of its own, and so a simple bound. The
    others are whitened, and make up for what they share with it.
    """

    def __init__(self, X: Any, curvature: np.ndarray, weights: Weights) -> None:
        centers, std, _, varies = describe_columns("X", X, curvature)
        self._X, self._centers, self._removed = X, centers, 0 * centers
        if (np.abs(centers) > 1e4 * std * varies)[varies].any() and not sparse.issparse(X):
            # Such a centre would swallow the column's spread in the product with the weights.
            self._X, self._centers, self._removed = X - centers, 0 * centers, centers
        self.mass, squares = curvature.sum(), curvature.sum() * varies * std**2
        self.inertia = weights.inertia * np.median(squares)
        ridge = np.broadcast_to(weights.ridge + self.inertia, len(centers))
        units = varies / np.sqrt(squares + ridge + 1e-300)
        free = np.flatnonzero(varies & (weights.signs == 0))
        commonest = np.argsort(-(squares * units**2)[free], kind="stable")
        self._free = free = free[commonest[: _MOST_WHITENED // len(centers)]]

        products = np.zeros((len(centers), len(free)))
        for rows in row_slices(X.shape[0] * bool(len(free)), 16):
            piece = self._X[rows]
            centred = dense(piece[:, free]) - self._centers[free]
            products += piece.T @ (centred * curvature[rows, None])
        products[free, range(len(free))] += ridge[free]
        products *= units[:, None] * units[free]
        values, vectors = np.linalg.eigh(products[free])
        # A direction that changes no score, as a full set of one-hot columns has, is left alone.
        vectors *= np.where(values > 1e-12 * values.max(initial=0), values, np.inf) ** -0.5
        shared, self._whitening = products @ vectors, vectors.T * units[free]
        widening = np.maximum(1 - (shared**2).sum(axis=1), 1e-4) ** -0.5
        widening[free] = 0
        self.units, self._shared = units * widening, shared * widening[:, None]

    def at(self, point: np.ndarray) -> Solution:
        """`point` ends with the intercepts' coordinates. The `raw` returned is what is added."""
        own, level = point[:, :-1], point[:, -1] / np.sqrt(self.mass)
        steps = own * self.units
        steps[:, self._free] = (own[:, self._free] - own @ self._shared) @ self._whitening
        shifts = level - steps @ self._centers
        moved = (self._X @ steps.T.astype(self._X.dtype)).T + shifts[:, None]
        return Solution(steps, shifts - steps @ self._removed, moved)

    def gradient(self, slopes: np.ndarray, of_steps: np.ndarray | float) -> np.ndarray:
        total = slopes.sum(axis=1, keepdims=True)
        of_steps = of_steps + slopes.astype(self._X.dtype) @ self._X - total * self._centers
        whitened = of_steps[:, self._free] @ self._whitening.T
        own = of_steps * self.units - whitened @ self._shared.T
        own[:, self._free] = whitened
        return np.hstack([own, total / np.sqrt(self.mass)])


class Linear:
    """Output `k` is `start[k] + matrix @ steps[k] + shifts[k]`, with one matrix, or one for each.

    Its loss is the mean negative log-likelihood. A *point* is a vector of coordinates, from 0.
    """

    def __init__(
        self, fit: LossOfRows, start: np.ndarray, matrices: Sequence[Any], weights: Weights
    ) -> None:
        self.start, self._fit, self._weights = start.astype(float), fit, weights
        curvature = fit.loss.derivatives(self.start, fit.target)[1] * fit.shares / fit.loss.multiple
        self._bases = [
            Basis(X, own.mean(axis=0) + 1e-300, weights)
            for X, own in zip(matrices, np.split(curvature, len(matrices)), strict=True)
        ]
        bases = self._bases * (len(start) // len(matrices))
        self.masses = np.array([[basis.mass] for basis in bases])
        self.inertia = np.array([[basis.inertia] for basis in bases])
        units = np.array([np.append(basis.units, 0) for basis in bases])
        at_zero = -np.pad(weights.start, [(0, 0), (0, 1)]) / np.where(units, units, np.inf)
        signs = np.append(weights.signs, 0)
        low, high = np.where(signs > 0, at_zero, -np.inf), np.where(signs < 0, at_zero, np.inf)
        self._bounds = optimize.Bounds(low.ravel(), high.ravel())
        self.origin = np.zeros(units.size)

    def at(self, point: np.ndarray) -> Solution:
        pieces = point.reshape(len(self._bases), len(self.start) // len(self._bases), -1)
        by_basis = map(Basis.at, self._bases, pieces)
        steps, shifts, moved = map(np.concatenate, zip(*by_basis, strict=True))
        return Solution(steps, shifts, self.start + moved)

    def shifted(self, point: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        point = point.reshape(len(shifts), -1).copy()
        point[:, -1] += shifts * np.sqrt(self.masses[:, 0])
        return point.ravel()

    def minimise(self, point: np.ndarray, addition: Addition, **options: float) -> Any:
        """Return SciPy's result, from L-BFGS-B with these options."""
        weights = self._weights

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            steps, _, raw = self.at(point)
            (loss, of_loss), (added, of_added) = self._fit(raw), addition(raw)
            to_zero, to_start = weights.ridge * (weights.start + steps), self.inertia * steps
            held_back = to_zero * (weights.start + steps) + to_start * steps
            gradient = self.gradient(of_loss + of_added, to_zero + to_start)
            return loss + added + held_back.sum() / 2, gradient

        return optimize.minimize(
            objective, point, jac=True, method="L-BFGS-B", bounds=self._bounds, options=options
        )

    def gradient(self, slopes: np.ndarray, of_steps: np.ndarray | None = None) -> np.ndarray:
        """Turn a function's slopes in the raw output, and in the steps, into those in the point."""
        of_steps = np.zeros((len(slopes), 1)) if of_steps is None else of_steps
        pieces = (np.split(each, len(self._bases)) for each in (slopes, of_steps))
        return np.concatenate(list(map(Basis.gradient, self._bases, *pieces))).ravel()
