"""Minimise a loss, and whatever is added to it, over the weights in which a model is linear."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse

from fairipm._data.features import dense, describe_columns, row_slices
from fairipm._objective.losses import LossOfRows

# Takes the raw output, and returns a value and its slopes in that.
Addition = Callable[[np.ndarray], tuple[float, np.ndarray]]
_MOST_WHITENED = 2**20  # columns that are whitened, times all columns
# In standard deviations. A centre beyond this would swallow its column's spread in the product with
# the weights, so it is taken out of the matrix beforehand.
_FAR_CENTER = 1e4
# A direction that curves by less than this share of the most counts as changing no score.
_LEAST_EIGENVALUE = 1e-12
# At least this share of a column's curvature counts as its own, however well others explain it.
_LEAST_OWN = 1e-4
_LBFGS_OPTIONS = {"maxiter": 1000, "maxcor": 30, "gtol": 1e-7}
_ROW_SIZE = 16  # makes `row_slices` give 4,096 rows at a time


class Move(NamedTuple):
    steps: np.ndarray  # (outputs, columns): what is added to the weights
    shifts: np.ndarray  # (outputs,): what is added to the intercepts
    raw: np.ndarray


class Weights(NamedTuple):
    """Where the weights start, as (outputs, columns), and what holds them back."""

    start: np.ndarray
    signs: np.ndarray  # 1 for a column whose weight may not be negative, -1 if not positive
    ridge: np.ndarray | float = 0.0  # draws each column's weight toward 0


class Basis:
    """Coordinates for a matrix's weights, in which the loss curves alike in every direction.

    A column that is bounded, or rare, keeps a coordinate of its own, and so a simple bound. The
    others are whitened, and make up for what they share with it.
    """

    def __init__(self, X: Any, curvature: np.ndarray, weights: Weights) -> None:
        centers, std, _, varies = describe_columns("X", X, curvature)
        is_far = varies & (np.abs(centers) > _FAR_CENTER * std)
        if is_far.any() and not sparse.issparse(X):
            self._X = X - centers
            self._centers = np.zeros_like(centers)
            self._removed = centers
        else:
            self._X = X
            self._centers = centers
            self._removed = np.zeros_like(centers)
        self._mass = curvature.sum()
        squares = self._mass * varies * std**2
        ridge = np.broadcast_to(weights.ridge, len(centers))
        units = varies / np.sqrt(squares + ridge + 1e-300)
        unbounded = np.flatnonzero(varies & (weights.signs == 0))
        commonest = np.argsort(-(squares * units**2)[unbounded], kind="stable")
        free = unbounded[commonest[: _MOST_WHITENED // len(centers)]]
        self._free = free  # the columns that are whitened

        products = self._hessian_columns(curvature, ridge)
        products *= units[:, None] * units[free]
        values, vectors = np.linalg.eigh(products[free])
        # A direction that changes no score, as a full set of one-hot columns has, is left alone.
        changes_scores = values > _LEAST_EIGENVALUE * values.max(initial=0)
        vectors *= np.where(changes_scores, values, np.inf) ** -0.5
        self._whitening = vectors.T * units[free]

        shared = products @ vectors
        widening = np.maximum(1 - (shared**2).sum(axis=1), _LEAST_OWN) ** -0.5
        widening[free] = 0
        self.units = units * widening
        self._shared = shared * widening[:, None]

    def _hessian_columns(self, curvature: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        """Return the columns of the Hessian that belong to the weights that are whitened."""
        free = self._free
        products = np.zeros((len(self._centers), len(free)))
        if not len(free):
            return products
        for rows in row_slices(self._X.shape[0], _ROW_SIZE):
            piece = self._X[rows]
            centred = dense(piece[:, free]) - self._centers[free]
            products += piece.T @ (centred * curvature[rows, None])
        products[free, range(len(free))] += ridge[free]
        return products

    def at(self, point: np.ndarray) -> Move:
        """Return what a point adds to the weights, the intercepts and the raw output.

        `point` has a row for each output, which ends with the intercept's coordinate.
        """
        own = point[:, :-1]
        level = point[:, -1] / np.sqrt(self._mass)
        steps = own * self.units
        steps[:, self._free] = (own[:, self._free] - own @ self._shared) @ self._whitening
        shifts = level - steps @ self._centers
        moved = (self._X @ steps.T.astype(self._X.dtype)).T + shifts[:, None]
        return Move(steps, shifts - steps @ self._removed, moved)

    def gradient(self, slopes: np.ndarray, of_steps: np.ndarray | float) -> np.ndarray:
        """Turn slopes in the raw output, and further slopes in the weights, into a point's."""
        total = slopes.sum(axis=1, keepdims=True)
        of_steps = of_steps + slopes.astype(self._X.dtype) @ self._X - total * self._centers
        whitened = of_steps[:, self._free] @ self._whitening.T
        own = of_steps * self.units - whitened @ self._shared.T
        own[:, self._free] = whitened
        return np.hstack([own, total / np.sqrt(self._mass)])


class Linear:
    """The output is `start + steps @ X.T + shifts`, and the loss the mean negative log-likelihood.

    A *point* is a vector of coordinates, from 0.
    """

    def __init__(self, fit: LossOfRows, start: np.ndarray, X: Any, weights: Weights) -> None:
        self.start = start.astype(float)
        self._fit = fit
        self._weights = weights
        self._basis = Basis(X, fit.curvature(self.start).mean(axis=0) + 1e-300, weights)
        units = np.append(self._basis.units, 0)
        # A weight reaches 0 at this coordinate.
        at_zero = -np.pad(weights.start, [(0, 0), (0, 1)]) / np.where(units, units, np.inf)
        signs = np.append(weights.signs, 0)
        low = np.where(signs > 0, at_zero, -np.inf)
        high = np.where(signs < 0, at_zero, np.inf)
        self._bounds = optimize.Bounds(low.ravel(), high.ravel())

    def at(self, point: np.ndarray) -> Move:
        """Return what a point adds to the weights and the intercepts, and its whole raw output."""
        steps, shifts, moved = self._basis.at(point.reshape(len(self.start), -1))
        return Move(steps, shifts, self.start + moved)

    def minimise_loss(self) -> Any:
        """Return SciPy's result for the loss and the ridge alone."""
        return self.minimise(lambda raw: (0, 0 * raw), ftol=1e-14)

    def minimise(self, addition: Addition, ftol: float) -> Any:
        """Return SciPy's result from L-BFGS-B, which stops once a step gains under `ftol`."""
        weights = self._weights

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            steps, _, raw = self.at(point)
            loss, of_loss = self._fit(raw)
            added, of_added = addition(raw)
            of_ridge = weights.ridge * (weights.start + steps)
            ridge = (of_ridge * (weights.start + steps)).sum() / 2
            return loss + added + ridge, self._basis.gradient(of_loss + of_added, of_ridge).ravel()

        origin = np.zeros(len(self._bounds.lb))
        options = _LBFGS_OPTIONS | {"ftol": ftol}
        return optimize.minimize(
            objective, origin, jac=True, method="L-BFGS-B", bounds=self._bounds, options=options
        )
