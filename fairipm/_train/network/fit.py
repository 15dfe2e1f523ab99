"""Train a stack of networks on a data set, one for each λ, and finish the linear ones."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fairipm._input.checks import make_rng
from fairipm._train import Fitted, Tick
from fairipm._train.network import engine
from fairipm._train.network import settings as auto
from fairipm._train.network.batches import Sampler, make_chunk, make_rows
from fairipm._train.network.context import NetworkContext
from fairipm._train.network.engine import Batch, Rates, Spec
from fairipm._train.network.layers import Layer, Network, initial_layers
from fairipm._train.network.settings import MOST_TO_FINISH, optimiser_of


class NetworkTrainer:
    """Resolves the "auto" settings of the stochastic steps."""

    stacks = True

    def __init__(self, context: NetworkContext) -> None:
        self.context = context
        problem, settings = context.problem, context.settings
        n_rows = len(problem.target)
        self.target = context.fit.target.astype(np.float32)
        self.sampler = Sampler(problem, auto.batch_size(settings, problem), bool(settings.unbiased))
        self.steps_per_epoch = math.ceil(n_rows / self.sampler.batch_size)
        self.n_epochs = auto.n_epochs(settings, n_rows, self.steps_per_epoch)
        self.n_steps = self.n_epochs * self.steps_per_epoch
        self._rate = auto.peak_rate(settings, context.units.variance, context.fit.loss)
        damped = isinstance(settings.learning_rate, str) and problem.terms
        self._damping = auto.DAMPING if damped else 0.0

    def rates(self, steps: np.ndarray) -> Rates:
        rate = self._rate * auto.fit_schedule(steps, self.n_steps)
        return Rates(rate, self.context.alpha, auto.easing(steps, self.n_steps), self._damping)

    def start(self, fairness_weights: Sequence[float]) -> "NetworkRun":
        return NetworkRun(self, fairness_weights)


class NetworkRun:
    """The models share their initial weights and their batches."""

    def __init__(self, trainer: NetworkTrainer, fairness_weights: Sequence[float]) -> None:
        self._trainer, self._fairness_weights = trainer, fairness_weights
        self._context = context = trainer.context
        self.n_rounds = trainer.n_epochs
        problem, settings, loss = context.problem, context.settings, context.objective.loss
        (n_rows, n_features), scaling = problem.X.shape, context.units.scaling
        # Padding lets folds share a compilation when one lacks a rare one-hot column. On large
        # data the memory matters more.
        padding = -n_features % 16 if n_rows * n_features < 2**26 else 0
        width = n_features + padding
        self._rows = make_rows(problem.X, scaling.center, scaling.scale, width, revisited=True)
        self._rng = make_rng(settings.random_state)
        sizes = [n_features, *settings.hidden_layer_sizes, loss.n_outputs]
        bias = loss.best_intercept(trainer.target, problem.loss_weights, context.offset)
        layers = initial_layers(self._rng, sizes, context.units.varies, bias)
        layers[0] = Layer(np.pad(layers[0].weight, [(0, 0), (0, 0), (0, padding)]), layers[0].bias)
        signs = np.pad(context.signs, (0, padding)).astype(np.float32)
        self._signs = signs[None, None, None] if signs.any() else None
        n_models = len(fairness_weights)
        stack = [Layer(*(np.repeat(part, n_models, axis=0) for part in layer)) for layer in layers]
        self._state = engine.initial_state(stack, optimiser_of(settings))
        self._curves = np.zeros((0, 2, n_models))

    def advance(self, n_rounds: int, tick: Tick) -> None:
        trainer, context = self._trainer, self._context
        epoch = trainer.steps_per_epoch
        first = len(self._curves) * epoch
        steps = range(first, first + n_rounds * epoch)
        history = self._train(steps, lambda done: tick(done / trainer.n_steps))
        by_epoch = history.reshape(n_rounds, epoch, 2, -1).mean(axis=1, dtype=float)
        self._curves = np.concatenate([self._curves, by_epoch])
        if len(self._curves) == self.n_rounds:
            # Adam's bounded steps can ruin a model without ever overflowing.
            last_loss = np.minimum(history[-1, 0], by_epoch[-1, 0])  # a batch may hold an outlier
            weights = context.problem.loss_weights
            constant = context.fit.loss.constant_loss(trainer.target, weights, context.offset)
            if last_loss.max() > 100 * constant + 10:
                raise engine.diverged()

    def _train(self, steps: range, tick: Tick) -> np.ndarray:
        objective, settings = self._context.objective, self._context.settings
        spec = Spec.of(objective, settings.unbiased, optimiser_of(settings))
        chunks = self._chunks(steps)
        self._state, history = engine.train(
            self._state, chunks, self._fairness_weights, objective.bandwidth, spec, tick
        )
        return history

    def _chunks(self, steps: range) -> Iterator[tuple[Batch, int]]:
        trainer, offset, capacity = self._trainer, self._context.offset, self._capacity()
        for first in range(steps.start, steps.stop, capacity):
            own = np.arange(first, min(first + capacity, steps.stop))
            draw, rates = trainer.sampler.draw(self._rng, len(own)), trainer.rates(own)
            chunk, rows = make_chunk(draw, self._rows, trainer.target, offset, rates, capacity)
            yield self._completed(chunk, rows), len(own)

    def _capacity(self) -> int:
        """Return the number of batches in a chunk."""
        sizes = self._rows.row_size, self._rows.sent_size
        return engine.steps_per_chunk(self._state.layers, self._trainer.sampler.batch_size, *sizes)

    def _completed(self, chunk: Batch, rows: np.ndarray) -> Batch:
        """Add what this kind of run gives the engine, for a chunk of these rows."""
        return chunk._replace(signs=self._signs)

    def network(self, model: int) -> Network:
        return self._context.units.scaling.to_user(self._state.layers, model)

    def curves(self, model: int) -> tuple[np.ndarray, int]:
        """Return a model's loss and penalty in each epoch so far, and the number of steps."""
        return self._curves[:, :, model], len(self._curves) * self._trainer.steps_per_epoch

    def fitted(self, model: int) -> Fitted:
        context = self._context
        network = context.moved(self.network(model))
        if len(self._curves) == self.n_rounds and self._wants_optimum():
            # From where Adam left off: constant scores are a kink of the penalty, and from zero a
            # large λ is stuck.
            network = context.optimum(network, self._fairness_weights[model])
        return Fitted(context.attributes(network, *self.curves(model)))

    def _wants_optimum(self) -> bool:
        settings = self._context.settings
        size = len(self._trainer.target) * self._context.fit.loss.n_outputs
        is_wanted = settings.solver == "auto" and settings.unbiased and size <= MOST_TO_FINISH
        return is_wanted and not settings.hidden_layer_sizes
