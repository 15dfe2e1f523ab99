"""Train a network to a budget: pull all its layers toward it, and then solve for its last."""

import math
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np

from fairipm._core import Budget
from fairipm._data.checks import make_rng
from fairipm._data.table import Schema
from fairipm._train import Fitted, Tick
from fairipm._train.constraint import Constraint
from fairipm._train.network.fit import PULLED_STEPS, NetworkRun, NetworkTrainer
from fairipm._train.network.layers import Network
from fairipm._train.outcome import outcome
from fairipm._train.reading import Reader
from fairipm._train.solve import Solver
from fairipm._train.trees.smoothing import Smoother

_UNPULLED = 0.05  # of the steps, in which the scores spread out from a constant
_PASSES = 60  # over all rows, to measure the rule and renew the pulls
# Shares of a Newton step that a pass pulls with, and that it adds to the multipliers.
_PULL, _KEEP = 0.25, 0.12
# The solve sees the true groups, and free weights would memorise them.
_INERTIA = 100.0


class NetworkBudgetTrainer:
    stacks = False

    def __init__(
        self, plain: NetworkTrainer, schema: Schema, reader: Reader, margin: float
    ) -> None:
        self.plain, self.reader, self.margin = plain, reader, margin
        seed = int(make_rng(plain.settings.random_state).integers(2**31 - 1))
        signals = plain.fit.signals(plain.offset)
        self.smoother = Smoother(reader.problem, schema, plain.objective, signals, seed, None)

    def start(self, values: Sequence[Budget]) -> "PulledRun":
        (budget,) = values
        return PulledRun(self, self.reader.budgets(budget))

    @cached_property
    def ordinary(self) -> dict[str, Any]:
        run = self.plain.start([0.0])
        run.advance(run.n_rounds, lambda share: None)
        return run.fitted(0).attributes


class PulledRun(NetworkRun):
    """Trains afresh, unless the ordinary model already meets the budget and its margin."""

    def __init__(self, trainer: NetworkBudgetTrainer, budgets: np.ndarray) -> None:
        self._ordinary, self._smoother = trainer.ordinary, trainer.smoother
        super().__init__(trainer.plain, [0.0])
        self._constraint = partial(Constraint, trainer.reader, budgets, trainer.margin)
        self._wide = self._constraint(is_wide=True)
        self._start = trainer.plain.raw(_network(self._ordinary))
        is_over = (trainer.reader.unfairness(self._start) > budgets).any()
        self._is_fair = not is_over and self._constraint().observe(self._start) <= 0
        self.n_rounds = 1 if self._is_fair else self.n_rounds

    def advance(self, n_rounds: int, tick: Tick) -> None:
        if not self._is_fair:
            super().advance(n_rounds, tick)

    def _train(self, start: int, stop: int, tick: Tick, pulls: Any = None) -> np.ndarray:
        trainer, histories = self._trainer, []
        n_steps = trainer.n_epochs * trainer.steps_per_epoch
        stride = PULLED_STEPS * math.ceil(n_steps / (_PASSES * PULLED_STEPS))
        for first in range(start, stop, stride):
            pulls = np.zeros(self._start.shape, np.float32)
            if first >= _UNPULLED * n_steps:
                pulls[:] = self._slopes() * trainer.fit.loss.multiple / trainer.sampler.expected
            histories.append(super()._train(first, min(first + stride, stop), tick, pulls))
        return np.concatenate(histories)

    def _slopes(self) -> np.ndarray:
        trainer, (loss, target, shares) = self._trainer, self._trainer.fit
        raw = trainer.raw(trainer.units.scaling.to_user(self._state.layers, 0))
        hessian = loss.derivatives(raw, target)[1] * shares * len(target) / loss.multiple
        self._wide.follow(raw, hessian, 1.0, self._smoother.expected)
        return self._wide(raw, _PULL, _KEEP)[1]

    def fitted(self, model: int) -> Fitted:
        trainer, constraint = self._trainer, self._constraint()
        attributes = deepcopy(self._ordinary)
        if len(self._curves):
            last_layer = trainer.last_layer(network := self.network(0), _INERTIA)
            constraint.inherit(self._wide, last_layer.start)
            network = trainer.moved(network, *Solver(constraint, last_layer).solve()[:2])
            attributes = trainer.attributes(network, self._curves[:, :, 0])
        return outcome(constraint, attributes, trainer.output(_network(attributes)))


def _network(attributes: dict[str, Any]) -> Network:
    return Network(attributes["coefs_"], attributes["intercepts_"])
