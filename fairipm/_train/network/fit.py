"""Train a stack of networks on a data set, one for each λ, and finish the linear ones."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import optimize, sparse
from sklearn.exceptions import ConvergenceWarning

from fairipm._core.warnings import warn
from fairipm._data.checks import effective_size, make_rng
from fairipm._data.features import dense, row_slices
from fairipm._data.problem import Problem
from fairipm._train import Fitted, Objective, Tick
from fairipm._train.network.batches import Sampler, make_chunk, make_rows
from fairipm._train.network.engine import (
    Batch,
    Rates,
    Spec,
    diverged,
    initial_state,
    steps_per_chunk,
    train,
)
from fairipm._train.network.layers import Layer, initial_layers, raw_output
from fairipm._train.network.settings import (
    DAMPING,
    NetworkSettings,
    Units,
    auto_batch_size,
    auto_epochs,
    easing,
    fit_schedule,
    l2_weight,
    measure_units,
    optimiser_of,
    peak_rate,
)
from fairipm._train.network.stream import Progress
from fairipm._train.penalty import Penalty, bin_scores

MOST_TO_FINISH = 2_000_000  # rows, times classes if there are over two
_MOST_ITERATIONS = 1000
_MOST_WHITENED = 1000  # columns


class Finisher:
    """Minimises the objective of stochastic training by L-BFGS on all rows, in float64.

    It starts where that left off: constant scores are a kink of the penalty, and from zero a large
    λ is stuck.
    """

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
            penalty, in_losses = self._penalty(losses[None], grids=grids)
            value = value + fairness_weight * penalty
            slopes = slopes + fairness_weight * in_losses * first
        elif grids is not None:
            penalty, in_scores = self._penalty(scores, grids=grids)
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


class NetworkTrainer:
    """Resolves the "auto" settings for a problem."""

    stacks = True

    def __init__(self, problem: Problem, objective: Objective, settings: NetworkSettings) -> None:
        self.problem, self.objective, self.settings = problem, objective, settings
        loss, n_rows = objective.loss, len(problem.target)
        self.units = units = measure_units(
            problem.X, problem.target, problem.weights, loss, settings.standardize
        )
        target = loss.rescaled(problem.target, units.scaling.y_center, units.scaling.y_scale)
        self.target = target.astype(np.float32)
        self.offset = units.scaling.rescaled_offset(problem.offset)
        batch_size = settings.batch_size
        if isinstance(batch_size, str):
            n_cells = sum(int(terms.compared.sum()) for terms in problem.terms)
            batch_size = auto_batch_size(n_rows, n_cells, problem.X.shape[1])
        self.sampler = Sampler(
            problem.terms, problem.weights, n_rows, batch_size, bool(settings.unbiased)
        )
        self.steps_per_epoch = math.ceil(n_rows / self.sampler.batch_size)
        n_epochs = settings.max_iter
        if isinstance(n_epochs, str):
            n_epochs = auto_epochs(n_rows, self.steps_per_epoch, optimiser_of(settings))
        self.n_epochs = int(n_epochs)
        self._rate = peak_rate(settings, units.variance, loss)
        n_effective = effective_size(problem.weights, n_rows)
        self.alpha = l2_weight(settings, n_effective, units.variance, loss)
        damped = isinstance(settings.learning_rate, str) and problem.terms
        self._damping = DAMPING if damped else 0.0

    @cached_property
    def finisher(self) -> Finisher | None:
        settings = self.settings
        if settings.solver != "auto" or settings.hidden_layer_sizes or not settings.unbiased:
            return None
        if len(self.target) * self.objective.loss.n_outputs > MOST_TO_FINISH:
            return None
        return Finisher(self.problem, self.objective, self.units, float(self.alpha))

    def rates(self, steps: np.ndarray) -> Rates:
        n_steps = self.n_epochs * self.steps_per_epoch
        rate = self._rate * fit_schedule(steps, n_steps)
        return Rates(rate, self.alpha, easing(steps, n_steps), self._damping)

    def start(self, fairness_weights: Sequence[float]) -> "NetworkRun":
        return NetworkRun(self, fairness_weights)


class NetworkRun:
    """The models share their initial weights and their batches."""

    def __init__(self, trainer: NetworkTrainer, fairness_weights: Sequence[float]) -> None:
        self._trainer, self._fairness_weights = trainer, fairness_weights
        self.n_rounds = trainer.n_epochs
        problem, settings, loss = trainer.problem, trainer.settings, trainer.objective.loss
        (n_rows, n_features), scaling = problem.X.shape, trainer.units.scaling
        # Padding lets folds share a compilation when one lacks a rare one-hot column. On large
        # data the memory matters more.
        padding = -n_features % 16 if n_rows * n_features < 2**26 else 0
        self._rows = make_rows(
            problem.X, scaling.center, scaling.scale, n_features + padding, revisited=True
        )
        self._rng = make_rng(settings.random_state)
        sizes = [n_features, *settings.hidden_layer_sizes, loss.n_outputs]
        bias = loss.best_intercept(trainer.target, problem.weights, trainer.offset)
        layers = initial_layers(self._rng, sizes, trainer.units.varies, bias)
        layers[0] = layers[0]._replace(
            weight=np.pad(layers[0].weight, [(0, 0)] * 2 + [(0, padding)])
        )
        n_models = len(fairness_weights)
        stack = [Layer(*(np.repeat(part, n_models, axis=0) for part in layer)) for layer in layers]
        self._state = initial_state(stack, optimiser_of(settings))
        self._curves = np.zeros((0, 2, n_models))

    def advance(self, n_rounds: int, tick: Tick) -> None:
        trainer, objective = self._trainer, self._trainer.objective
        epoch = trainer.steps_per_epoch
        first = len(self._curves) * epoch
        self._state, history = train(
            self._state,
            self._chunks(first, first + n_rounds * epoch),
            self._fairness_weights,
            objective.bandwidth,
            Spec.of(objective, trainer.settings.unbiased, optimiser_of(trainer.settings)),
            lambda n_steps: tick(n_steps / (self.n_rounds * epoch)),
        )
        by_epoch = history.reshape(n_rounds, epoch, 2, -1).mean(axis=1, dtype=float)
        self._curves = np.concatenate([self._curves, by_epoch])
        if len(self._curves) == self.n_rounds:
            # Adam's bounded steps can ruin a model without ever overflowing.
            last_loss = np.minimum(history[-1, 0], by_epoch[-1, 0])  # a batch may hold an outlier
            weights = trainer.problem.weights
            constant = objective.loss.constant_loss(trainer.target, weights, trainer.offset)
            if last_loss.max() > 100 * constant + 10:
                raise diverged()

    def _chunks(self, start: int, stop: int) -> Iterator[tuple[Batch, int]]:
        trainer = self._trainer
        sizes = self._rows.row_size, self._rows.sent_size
        capacity = steps_per_chunk(self._state.layers, trainer.sampler.batch_size, *sizes)
        for first in range(start, stop, capacity):
            steps = np.arange(first, min(first + capacity, stop))
            draw = trainer.sampler.draw(self._rng, len(steps))
            rates = trainer.rates(steps)
            yield make_chunk(draw, self._rows, trainer.target, trainer.offset, rates, capacity)

    def fitted(self, model: int) -> Fitted:
        trainer, problem = self._trainer, self._trainer.problem
        layers = [Layer(weight[[model]], bias[[model]]) for weight, bias in self._state.layers]
        if len(self._curves) == self.n_rounds and trainer.finisher is not None:
            layers = [trainer.finisher.finish(layers[0], self._fairness_weights[model])]
        coefs, intercepts = trainer.units.scaling.to_user(layers, 0)
        offset = 0 if problem.offset is None else problem.offset
        intercepts[-1] += trainer.objective.loss.final_shift(
            lambda: raw_output(coefs, intercepts, problem.X) + offset,
            problem.target,
            problem.weights,
        )
        n_epochs = len(self._curves)
        losses, penalties = self._curves[:, :, model].T.tolist()
        seen = {"steps": n_epochs * trainer.steps_per_epoch, "rows": len(problem.target)}
        units = trainer.units.scaling.state(), trainer.units.variance
        progress = Progress(coefs, intercepts, losses, penalties, n_epochs, *units, seen, None)
        return Fitted(progress.state())
