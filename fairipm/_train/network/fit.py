"""Train a stack of networks on a data set, one for each λ, and finish the linear ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fairipm._core.warnings import warn
from fairipm._data.checks import effective_size, make_rng
from fairipm._data.design import Design, columns_of_small_levels, level_codes, prior_mass
from fairipm._data.problem import Problem
from fairipm._train import Fitted, Objective, Tick
from fairipm._train.linear import Addition, Linear, Weights
from fairipm._train.losses import LossOfRows
from fairipm._train.network import engine
from fairipm._train.network import settings as auto
from fairipm._train.network.batches import Sampler, make_chunk, make_rows
from fairipm._train.network.engine import Batch, Rates, Spec
from fairipm._train.network.layers import Layer, Network, initial_layers, last_inputs, raw_output
from fairipm._train.network.settings import NetworkSettings, measure_units, optimiser_of
from fairipm._train.network.stream import Progress
from fairipm._train.penalty import Penalty

MOST_TO_FINISH = 2_000_000  # rows, times classes if there are over two
PULLED_STEPS = 32  # between two passes over all rows, under a budget
_MOST_ALPHA = 0.2
_FINISH = {"maxiter": 1000, "maxcor": 30, "gtol": 1e-7}


class NetworkTrainer:
    """Resolves the "auto" settings for a problem."""

    stacks = True

    def __init__(
        self,
        table: Problem,
        design: Design,
        monotonic: np.ndarray,
        objective: Objective,
        settings: NetworkSettings,
    ) -> None:
        problem = replace(table, X=design.inputs(table.X))
        self.signs = np.append(monotonic, 0)[design.input_sources]
        self.problem, self.objective, self.settings = problem, objective, settings
        loss, n_rows = objective.loss, len(problem.target)
        self.units = units = measure_units(problem, loss, settings.standardize)
        self.fit = LossOfRows.of(loss, problem, units.scaling.y_center, units.scaling.y_scale)
        self.target = self.fit.target.astype(np.float32)
        self.offset = units.scaling.rescaled_offset(problem.offset)
        self.sampler = Sampler(problem, auto.batch_size(settings, problem), bool(settings.unbiased))
        self.steps_per_epoch = math.ceil(n_rows / self.sampler.batch_size)
        self.n_epochs = auto.n_epochs(settings, n_rows, self.steps_per_epoch)
        self._rate = auto.peak_rate(settings, units.variance, loss)
        n_effective = effective_size(problem.loss_weights, n_rows)
        self.alpha = auto.l2_weight(settings, n_effective, units.variance, loss)
        damped = isinstance(settings.learning_rate, str) and problem.terms
        self._damping = auto.DAMPING if damped else 0.0
        if isinstance(settings.alpha, str):
            self._suit_alpha(table.X, design)

    def _suit_alpha(self, X: Any, design: Design) -> None:
        """Allow for the target's noise, and rescale a column such as a postcode for its effects."""
        (loss, target, shares), signals = self.fit, self.fit.signals(self.offset)
        if self.settings.hidden_layer_sizes:
            residuals = np.transpose([each.residuals / shares for each in signals])
            factor = auto.tightening(self.problem.X, self.units, residuals, loss)
            self.alpha = min(self.alpha * factor * loss.dispersion(target, shares), _MOST_ALPHA)
        for column in columns_of_small_levels(X, design.schema):
            codes = level_codes(X, column, design.schema)
            prior = min(1, *(prior_mass(codes, *each) for each in signals))
            factor = max(prior / self.alpha, 1) ** 0.5
            self.units.scaling.scale[design.input_sources == column] *= factor

    def output(self, network: Network) -> np.ndarray:
        raw, offset = raw_output(*network, self.problem.X), self.problem.offset
        return raw if offset is None else raw + offset

    def raw(self, network: Network) -> np.ndarray:
        """Return the output on the training rows in the units of training."""
        return (self.output(network) - self.units.scaling.y_center) / self.units.scaling.y_scale

    def last_layer(self, network: Network, inertia: float = 0.0) -> Linear:
        scaling, is_linear = self.units.scaling, len(network.coefs) == 1
        start = network.coefs[-1].T / scaling.y_scale
        signs = self.signs if is_linear else np.zeros(start.shape[1])
        ridge = self.alpha / self.fit.loss.multiple * (scaling.scale**2 if is_linear else 1)
        X = last_inputs(*network, self.problem.X)
        return Linear(self.fit, self.raw(network), [X], Weights(start, signs, ridge, inertia))

    def moved(self, network: Network, steps: Any = 0.0, shifts: Any = 0.0) -> Network:
        """Add a solution to the last layer, keep its signs exactly, and balance any total."""
        (*coefs, coef), (*intercepts, intercept), scaling = *network, self.units.scaling
        coef = coef + scaling.y_scale * np.transpose(steps)
        intercept = intercept + scaling.y_scale * shifts
        if self.signs.any():  # rounding can leave a weight just beyond its bound
            coef[self.signs[:, None] * coef < 0] = 0
        network = Network([*coefs, coef], [*intercepts, intercept])
        intercept += self.fit.loss.final_shift(partial(self.output, network), self.problem)
        return network

    def finished(self, network: Network, fairness_weight: float) -> Network:
        """Take a linear model on to its optimum by L-BFGS on all rows, if the settings ask for it.

        It starts where Adam left off: constant scores are a kink of the penalty, and from zero a
        large λ is stuck.
        """
        settings, size = self.settings, len(self.target) * self.fit.loss.n_outputs
        is_wanted = settings.solver == "auto" and settings.unbiased and size <= MOST_TO_FINISH
        if settings.hidden_layer_sizes or not is_wanted:
            return network
        model = self.last_layer(network)
        if fairness_weight and self.problem.terms:
            penalty = self._penalty(model.start, fairness_weight / self.fit.loss.multiple)
            # The penalty's slope jumps a little at each row, so its gradient never quite vanishes.
            result = model.minimise(model.origin, penalty, ftol=1e-10, **_FINISH)
        else:
            result = model.minimise(model.origin, lambda raw: (0, 0 * raw), ftol=1e-14, **_FINISH)
        is_separated = self.fit.loss.bounded and not self.alpha and result.fun < 1e-5
        if is_separated or result.status == 1 or not np.isfinite(result.fun):
            cause = f"L-BFGS stopped after {result.nit} iterations"
            if is_separated:
                cause = "the classes can be separated, so the coefficients grow without limit"
            warn(
                f"The linear model did not converge: {cause}. Its coefficients may depend on "
                "random_state. Raise alpha, or drop columns that nearly repeat others.",
                category=ConvergenceWarning,
            )
        return self.moved(network, *model.at(result.x)[:2])

    def _penalty(self, start: np.ndarray, strength: float) -> Addition:
        objective, (loss, target, _) = self.objective, self.fit
        penalty = Penalty(self.problem.terms, objective.kernel, objective.bandwidth)
        grids = list(map(penalty.grid, objective.compared(*loss.expand(start, target)[:3])[0]))

        def addition(raw: np.ndarray) -> tuple[float, np.ndarray]:
            values, back = objective.compared(*loss.expand(raw, target)[:3])
            value, slopes = penalty(values, strength, grids)
            return strength * value, back(slopes)

        return addition

    def rates(self, steps: np.ndarray, is_pulled: bool = False) -> Rates:
        n_steps = self.n_epochs * self.steps_per_epoch
        rate = self._rate * auto.fit_schedule(steps, n_steps)
        if is_pulled and self.settings.learning_rate == "auto":  # or the pulls would grow stale
            rate /= 2
        return Rates(rate, self.alpha, auto.easing(steps, n_steps), self._damping)

    def start(self, fairness_weights: Sequence[float]) -> "NetworkRun":
        return NetworkRun(self, fairness_weights)

    def attributes(self, network: Network, curves: np.ndarray) -> dict[str, Any]:
        """`curves` has each epoch's loss and penalty."""
        seen = {"steps": len(curves) * self.steps_per_epoch, "rows": len(self.target)}
        losses, penalties = curves.T.tolist()
        units = self.units.scaling.state(), self.units.variance
        return Progress(*network, losses, penalties, len(curves), *units, seen, None).state()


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
        width = n_features + padding
        self._rows = make_rows(problem.X, scaling.center, scaling.scale, width, revisited=True)
        self._rng = make_rng(settings.random_state)
        sizes = [n_features, *settings.hidden_layer_sizes, loss.n_outputs]
        bias = loss.best_intercept(trainer.target, problem.loss_weights, trainer.offset)
        layers = initial_layers(self._rng, sizes, trainer.units.varies, bias)
        layers[0] = Layer(np.pad(layers[0].weight, [(0, 0), (0, 0), (0, padding)]), layers[0].bias)
        signs = np.pad(trainer.signs, (0, padding)).astype(np.float32)
        self._signs = signs[None, None, None] if signs.any() else None
        n_models = len(fairness_weights)
        stack = [Layer(*(np.repeat(part, n_models, axis=0) for part in layer)) for layer in layers]
        self._state = engine.initial_state(stack, optimiser_of(settings))
        self._curves = np.zeros((0, 2, n_models))

    def advance(self, n_rounds: int, tick: Tick) -> None:
        trainer, objective = self._trainer, self._trainer.objective
        epoch = trainer.steps_per_epoch
        first = len(self._curves) * epoch
        n_steps = self.n_rounds * epoch
        history = self._train(first, first + n_rounds * epoch, lambda done: tick(done / n_steps))
        by_epoch = history.reshape(n_rounds, epoch, 2, -1).mean(axis=1, dtype=float)
        self._curves = np.concatenate([self._curves, by_epoch])
        if len(self._curves) == self.n_rounds:
            # Adam's bounded steps can ruin a model without ever overflowing.
            last_loss = np.minimum(history[-1, 0], by_epoch[-1, 0])  # a batch may hold an outlier
            weights = trainer.problem.loss_weights
            constant = objective.loss.constant_loss(trainer.target, weights, trainer.offset)
            if last_loss.max() > 100 * constant + 10:
                raise engine.diverged()

    def _train(self, start: int, stop: int, tick: Tick, pulls: Any = None) -> np.ndarray:
        objective, settings = self._trainer.objective, self._trainer.settings
        spec = Spec.of(objective, settings.unbiased, optimiser_of(settings))
        chunks = self._chunks(start, stop, pulls)
        self._state, history = engine.train(
            self._state, chunks, self._fairness_weights, objective.bandwidth, spec, tick
        )
        return history

    def _chunks(self, start: int, stop: int, pulls: Any) -> Iterator[tuple[Batch, int]]:
        trainer, target, offset = self._trainer, self._trainer.target, self._trainer.offset
        sizes = self._rows.row_size, self._rows.sent_size
        capacity = engine.steps_per_chunk(self._state.layers, trainer.sampler.batch_size, *sizes)
        capacity = capacity if pulls is None else min(capacity, PULLED_STEPS)
        for first in range(start, stop, capacity):
            steps = np.arange(first, min(first + capacity, stop))
            draw = trainer.sampler.draw(self._rng, len(steps))
            rates = trainer.rates(steps, is_pulled=pulls is not None)
            chunk, rows = make_chunk(draw, self._rows, target, offset, rates, capacity)
            if pulls is not None:
                chunk = chunk._replace(blocks=None, pulls=pulls[:, rows].swapaxes(0, 1))
            yield chunk._replace(signs=self._signs), len(steps)

    def network(self, model: int) -> Network:
        return self._trainer.moved(self._trainer.units.scaling.to_user(self._state.layers, model))

    def fitted(self, model: int) -> Fitted:
        network = self.network(model)
        if len(self._curves) == self.n_rounds:
            network = self._trainer.finished(network, self._fairness_weights[model])
        return Fitted(self._trainer.attributes(network, self._curves[:, :, model]))
