"""Train a stack of networks on a data set, one for each λ, and finish the linear ones."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fairipm._core.progress import Tick
from fairipm._input.parameters import make_rng
from fairipm._train import Fitted
from fairipm._train.network import engine
from fairipm._train.network import settings as auto
from fairipm._train.network.batches import Sampler, make_chunk
from fairipm._train.network.context import NetworkContext
from fairipm._train.network.engine import Batch, Rates, Spec
from fairipm._train.network.layers import Layer, Network, initial_layers
from fairipm._train.network.rows import PADDED_WIDTH, make_rows
from fairipm._train.network.settings import MOST_TO_FINISH, optimiser_of

# Padding lets folds share a compilation when one lacks a rare one-hot column. From this many values
# of `X` on, the memory matters more.
_TOO_LARGE_TO_PAD = 2**26
# A model has diverged if its loss is above a constant's times the first, plus the second.
_DIVERGED_FACTOR = 100
_DIVERGED_EXTRA = 10


class NetworkTrainer:
    """Resolves the "auto" settings of the stochastic steps."""

    stacks = True

    def __init__(self, context: NetworkContext) -> None:
        self.context = context
        problem = context.problem
        settings = context.settings
        n_rows = len(problem.target)
        self.target = context.fit.target.astype(np.float32)
        self.sampler = Sampler(problem, auto.batch_size(settings, problem), bool(settings.unbiased))
        self.steps_per_epoch = math.ceil(n_rows / self.sampler.batch_size)
        self.n_epochs = auto.n_epochs(settings, n_rows, self.steps_per_epoch)
        self.n_steps = self.n_epochs * self.steps_per_epoch
        self._rate = auto.peak_rate(settings, context.units.variance, context.fit.loss)
        is_damped = isinstance(settings.learning_rate, str) and len(problem.terms) > 0
        self._damping = auto.DAMPING if is_damped else 0.0

    def rates(self, steps: np.ndarray) -> Rates:
        rate = self._rate * auto.fit_schedule(steps, self.n_steps)
        return Rates(rate, self.context.alpha, auto.easing(steps, self.n_steps), self._damping)

    def start(self, fairness_weights: Sequence[float]) -> "NetworkTraining":
        return NetworkTraining(self, fairness_weights)


class NetworkTraining:
    """A stack of models in training, which share their initial weights and their batches."""

    def __init__(self, trainer: NetworkTrainer, fairness_weights: Sequence[float]) -> None:
        context = trainer.context
        self._trainer = trainer
        self._context = context
        self._fairness_weights = fairness_weights
        self.n_rounds = trainer.n_epochs

        X = context.problem.X
        n_rows, n_features = X.shape
        padding = -n_features % PADDED_WIDTH if n_rows * n_features < _TOO_LARGE_TO_PAD else 0
        width = n_features + padding
        scaling = context.units.scaling
        self._rows = make_rows(X, scaling.center, scaling.scale, width, revisited=True)
        signs = np.pad(context.signs, (0, padding)).astype(np.float32)
        self._signs = signs[None, None, None] if signs.any() else None

        self._rng = make_rng(context.settings.random_state)
        stack = self._initial_stack(padding)
        self._state = engine.initial_state(stack, optimiser_of(context.settings))
        self._curves = np.zeros((0, 2, len(fairness_weights)))  # (epochs, loss or penalty, models)

    def _initial_stack(self, padding: int) -> list[Layer]:
        """Draw one model's weights, pad its inputs, and repeat it for each λ."""
        context = self._context
        problem = context.problem
        loss = context.objective.loss
        sizes = [problem.X.shape[1], *context.settings.hidden_layer_sizes, loss.n_outputs]
        bias = loss.best_intercept(self._trainer.target, problem.loss_weights, context.offset)
        layers = initial_layers(self._rng, sizes, context.units.varies, bias)
        layers[0] = Layer(np.pad(layers[0].weight, [(0, 0), (0, 0), (0, padding)]), layers[0].bias)
        n_models = len(self._fairness_weights)
        return [
            Layer(layer.weight.repeat(n_models, axis=0), layer.bias.repeat(n_models, axis=0))
            for layer in layers
        ]

    def advance(self, n_rounds: int, tick: Tick) -> None:
        trainer = self._trainer
        per_epoch = trainer.steps_per_epoch
        first = len(self._curves) * per_epoch
        steps = range(first, first + n_rounds * per_epoch)
        history = self._train(steps, lambda done: tick(done / trainer.n_steps))
        by_epoch = history.reshape(n_rounds, per_epoch, 2, -1).mean(axis=1, dtype=float)
        self._curves = np.concatenate([self._curves, by_epoch])
        if self._is_complete:
            # The last batch may hold an outlier, so the last epoch's mean counts if it is lower.
            self._check_not_diverged(np.minimum(history[-1, 0], by_epoch[-1, 0]))

    @property
    def _is_complete(self) -> bool:
        return len(self._curves) == self.n_rounds

    def _check_not_diverged(self, losses: np.ndarray) -> None:
        """Raise if a model ends far worse than a constant.

        Adam's bounded steps can ruin a model without ever overflowing.
        """
        context = self._context
        weights = context.problem.loss_weights
        constant = context.fit.loss.constant_loss(self._trainer.target, weights, context.offset)
        if losses.max() > _DIVERGED_FACTOR * constant + _DIVERGED_EXTRA:
            raise engine.diverged()

    def _train(self, steps: range, tick: Tick) -> np.ndarray:
        """Take these steps, and return each one's loss and penalty, as (steps, 2, models)."""
        objective = self._context.objective
        settings = self._context.settings
        spec = Spec.of(objective, settings.unbiased, optimiser_of(settings))
        chunks = self._chunks(steps)
        self._state, history = engine.train(
            self._state, chunks, self._fairness_weights, objective.bandwidth, spec, tick
        )
        return history

    def _chunks(self, steps: range) -> Iterator[tuple[Batch, int]]:
        """Yield the chunks for these steps, each with the number of its batches that count."""
        trainer = self._trainer
        offset = self._context.offset
        capacity = self._capacity()
        for first in range(steps.start, steps.stop, capacity):
            own = np.arange(first, min(first + capacity, steps.stop))
            draw = trainer.sampler.draw(self._rng, len(own))
            rates = trainer.rates(own)
            chunk, rows = make_chunk(draw, self._rows, trainer.target, offset, rates, capacity)
            yield self._completed(chunk, rows), len(own)

    def _capacity(self) -> int:
        """Return the number of batches in a chunk."""
        batch_size = self._trainer.sampler.batch_size
        rows = self._rows
        return engine.steps_per_chunk(self._state.layers, batch_size, rows.row_size, rows.sent_size)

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
        if self._is_complete and self._wants_optimum():
            # L-BFGS starts where Adam left off. Constant scores are a kink of the penalty, so from
            # zero a large λ would be stuck.
            network = context.optimum(network, self._fairness_weights[model])
        return Fitted(context.attributes(network, *self.curves(model)))

    def _wants_optimum(self) -> bool:
        """Tell whether the model is a linear one that L-BFGS should finish."""
        settings = self._context.settings
        size = len(self._trainer.target) * self._context.fit.loss.n_outputs
        is_wanted = settings.solver == "auto" and settings.unbiased and size <= MOST_TO_FINISH
        return is_wanted and not settings.hidden_layer_sizes
