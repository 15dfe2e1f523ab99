"""Train a stack of networks on a data set, one for each λ."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fairipm._data.checks import effective_size, make_rng
from fairipm._data.problem import Problem
from fairipm._network import defaults
from fairipm._network.engine.chunks import make_chunk
from fairipm._network.engine.loop import diverged, initial_state, steps_per_chunk, train
from fairipm._network.engine.objective import Batch, Rates, Spec
from fairipm._network.engine.rows import make_rows
from fairipm._network.engine.sampler import Sampler
from fairipm._network.engine.term_sampler import TermSampler
from fairipm._network.finish import MOST_TO_FINISH, Finisher
from fairipm._network.layers import Layer, initial_layers, raw_output
from fairipm._network.settings import NetworkSettings, measure_units
from fairipm._objective import Objective
from fairipm._trainer import Tick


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
        self.sampler = _make_sampler(problem, settings)
        self.steps_per_epoch = math.ceil(n_rows / self.sampler.batch_size)
        n_epochs = settings.max_iter
        if isinstance(n_epochs, str):
            n_epochs = defaults.epochs(n_rows, self.steps_per_epoch, settings.optimiser)
        self.n_epochs = int(n_epochs)
        self._rate = settings.peak_rate(units.variance, loss)
        n_effective = effective_size(problem.weights, n_rows)
        self.alpha = settings.l2_weight(n_effective, units.variance, loss)
        damped = isinstance(settings.learning_rate, str) and problem.terms
        self._damping = defaults.DAMPING if damped else 0.0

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
        rate = self._rate * defaults.fit_schedule(steps, n_steps)
        return Rates(rate, self.alpha, defaults.easing(steps, n_steps), self._damping)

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
        self._state = initial_state(stack, settings.optimiser)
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
            Spec.of(objective, trainer.settings.unbiased, trainer.settings.optimiser),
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
        capacity = steps_per_chunk(self._state.layers, trainer.sampler.batch_size, self._rows)
        for first in range(start, stop, capacity):
            steps = np.arange(first, min(first + capacity, stop))
            draw = trainer.sampler.draw(self._rng, len(steps))
            rates = trainer.rates(steps)
            yield make_chunk(draw, self._rows, trainer.target, trainer.offset, rates, capacity)

    def fitted(self, model: int) -> dict[str, Any]:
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
        return {
            **trainer.units.fitted(),
            "coefs_": coefs,
            "intercepts_": intercepts,
            "loss_curve_": self._curves[:, 0, model].tolist(),
            "penalty_curve_": self._curves[:, 1, model].tolist(),
            "n_iter_": n_epochs,
            "seen": {"steps": n_epochs * trainer.steps_per_epoch, "rows": len(problem.target)},
            "stream": None,
        }


def _make_sampler(problem: Problem, settings: NetworkSettings) -> Sampler | TermSampler:
    """Put every cell in every batch where that is possible, and otherwise draw terms at random."""
    (n_rows, n_features), unbiased = problem.X.shape, bool(settings.unbiased)

    def batch_size(n_cells: int) -> int:
        if isinstance(settings.batch_size, str):
            return defaults.batch_size(n_rows, n_cells, n_features)
        return settings.batch_size

    cells, n_groups = np.zeros(n_rows, dtype=int), 1
    if problem.terms:
        terms, *others = problem.terms
        is_plain = terms.membership is None and terms.attribute.reference is None
        if others or not is_plain or len(terms.level_mass) > 1:
            n_cells = sum(int(each.compared.sum()) for each in problem.terms)
            return TermSampler(problem.terms, batch_size(min(4 * n_cells, 64)), unbiased)
        cells = np.where(np.append(terms.set_aside, False)[terms.cells], -1, terms.cells)
        n_groups = terms.n_groups
    n_cells = int(np.count_nonzero(np.bincount(cells + 1)))
    return Sampler(cells, n_groups, problem.weights, batch_size(n_cells), unbiased)
