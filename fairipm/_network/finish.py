"""Finish a linear model by L-BFGS on all rows, from where stochastic training left it.

Starting there matters: constant scores are a kink of the penalty, and from zero a large λ is stuck.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import optimize, sparse
from sklearn.exceptions import ConvergenceWarning

from fairipm._data.features import dense, row_slices
from fairipm._data.problem import Problem
from fairipm._network.layers import Layer
from fairipm._network.settings import Units
from fairipm._objective import Objective
from fairipm._objective.bins import bin_scores
from fairipm._objective.penalty import Penalty
from fairipm._warnings import warn

MOST_TO_FINISH = 2_000_000  # rows, times classes if there are over two
_MOST_ITERATIONS = 1000
_MOST_WHITENED = 1000  # columns


class Finisher:
    """Minimises the objective of stochastic training, in the same rescaled units but in float64."""

    def __init__(self, problem: Problem, objective: Objective, units: Units, alpha: float) -> None:
        self._objective, self._alpha, scaling = objective, alpha, units.scaling
        self._X, self._center = problem.X, scaling.center
        self._per_unit = units.varies / scaling.scale
        if (np.abs(scaling.center) * self._per_unit > 1e4).any() and not sparse.issparse(self._X):
            # Such a centre would swallow the column's spread in the product with the weights.
            self._X, self._center = problem.X - scaling.center, np.zeros(len(scaling.center))
        self._X = self._X.astype(float, copy=False)
        self._target = objective.loss.rescaled(problem.target, scaling.y_center, scaling.y_scale)
        self._offset = 0.0 if problem.offset is None else problem.offset / scaling.y_scale
        weights = np.ones(len(self._target)) if problem.weights is None else problem.weights
        self._shares, self._terms = weights / weights.sum(), problem.terms

    @cached_property
    def _penalty(self) -> Penalty:
        return Penalty(self._terms, self._objective.kernel, self._objective.bandwidth)

    def finish(self, layer: Layer, fairness_weight: float) -> Layer:
        n_features = self._X.shape[1]
        start = np.column_stack([layer.weight[0, :, :n_features], layer.bias[0]]).astype(float)
        raw = self._raw(start)
        grids = self._grids(raw) if fairness_weight and self._terms else None
        whitening = self._whitening(raw)

        def moved(step: np.ndarray) -> np.ndarray:
            return start + step.reshape(start.shape) @ whitening

        def objective(step: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._evaluate(moved(step), fairness_weight, grids)
            return value, (gradient @ whitening.T).ravel()

        # The penalty's slope jumps a little at each row, so its gradient never quite vanishes.
        tolerance = 1e-14 if grids is None else 1e-10
        options = {"maxiter": _MOST_ITERATIONS, "maxcor": 30, "ftol": tolerance, "gtol": 1e-7}
        result = optimize.minimize(
            objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
        )
        weights = moved(result.x)
        self._warn_if_unfinished(result)
        return Layer(weights[None, :, :-1], weights[None, :, -1])

    def _raw(self, weights: np.ndarray) -> np.ndarray:
        """`weights` has a row for each output, which ends with the bias."""
        coefs = weights[:, :-1] * self._per_unit
        return (self._X @ coefs.T + (weights[:, -1] - coefs @ self._center)).T + self._offset

    def _evaluate(
        self, weights: np.ndarray, fairness_weight: float, grids: list[np.ndarray] | None
    ) -> tuple[float, np.ndarray]:
        loss, raw = self._objective.loss, self._raw(weights)
        scores, losses = loss.evaluate(raw, self._target)
        first = loss.derivatives(raw, self._target)[0]
        value = losses @ self._shares + self._alpha / 2 * (weights[:, :-1] ** 2).sum()
        slopes = first * self._shares
        if grids is not None and self._objective.penalise_loss:
            penalty, in_losses = self._penalty.on_grids(losses[None], grids)
            value = value + fairness_weight * penalty
            slopes = slopes + fairness_weight * in_losses * first
        elif grids is not None:
            penalty, in_scores = self._penalty.on_grids(scores, grids)
            value += fairness_weight * penalty
            slopes += fairness_weight * loss.pull_back(scores, in_scores)
        of_bias = slopes.sum(axis=1, keepdims=True)
        of_weights = (slopes @ self._X - of_bias * self._center) * self._per_unit
        return value, np.hstack([of_weights + self._alpha * weights[:, :-1], of_bias])

    def _grids(self, raw: np.ndarray) -> list[np.ndarray]:
        """Return points that are dense where the scores are, with room for them to spread."""
        scores, losses = self._objective.loss.evaluate(raw, self._target)
        grids = []
        for column in losses[None] if self._objective.penalise_loss else scores:
            centers = bin_scores(column, self._penalty.n_bins).centers
            beyond = max(np.ptp(column), 1e-3) * np.geomspace(0.01, 100, 12)
            grids.append(np.unique([*(centers[0] - beyond), *centers, *(centers[-1] + beyond)]))
        return grids

    def _whitening(self, raw: np.ndarray) -> Any:
        """Return coordinates in which the loss curves alike in every direction."""
        n_rows, n_features = self._X.shape
        if n_features > _MOST_WHITENED:
            return sparse.eye_array(n_features + 1)
        second = self._objective.loss.derivatives(raw, self._target)[1].mean(axis=0)
        roots = np.sqrt(second * self._shares)
        hessian = np.diag(np.append(np.full(n_features, self._alpha), 0))
        for rows in row_slices(n_rows, min(n_features, 64)):
            rescaled = (dense(self._X[rows]) - self._center) * self._per_unit
            block = np.column_stack([rescaled, np.ones(len(rescaled))]) * roots[rows, None]
            hessian += block.T @ block
        values, vectors = np.linalg.eigh(hessian)
        # A direction that changes no score, as a full set of one-hot columns has, is left alone.
        is_flat = values <= 1e-12 * values[-1]
        return (vectors * np.where(is_flat, 0, np.maximum(values, 1e-300) ** -0.5)).T

    def _warn_if_unfinished(self, result: optimize.OptimizeResult) -> None:
        is_separated = self._objective.loss.bounded and not self._alpha and result.fun < 1e-5
        if is_separated:
            cause = "the classes can be separated, so the coefficients grow without limit"
        elif result.status == 1 or not np.isfinite(result.fun):
            cause = f"L-BFGS stopped after {result.nit} iterations"
        else:
            return
        warn(
            f"The linear model did not converge: {cause}. Its coefficients may depend on "
            "random_state. Raise alpha, or drop columns that nearly repeat others.",
            category=ConvergenceWarning,
        )
