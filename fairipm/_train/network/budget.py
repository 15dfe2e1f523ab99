"""Train a network to a budget, in one stack with a copy of it for each fold."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fairipm._core import Budget
from fairipm._core.progress import Tick
from fairipm._train import Fitted, Training
from fairipm._train.budget import lockstep
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.copies import N_FOLDS, unseen_and_seen
from fairipm._train.budget.curvature import Curvature
from fairipm._train.budget.final_state import FinalState
from fairipm._train.budget.gaps import Gaps
from fairipm._train.budget.lockstep import Parts, Pricing, as_scores, ordinary_final_state
from fairipm._train.budget.outcome import outcome
from fairipm._train.budget.reading import Reader
from fairipm._train.budget.solver import worst_comparisons
from fairipm._train.folds import make_folds
from fairipm._train.network.context import NetworkContext
from fairipm._train.network.engine import Batch
from fairipm._train.network.fit import NetworkTrainer, NetworkTraining
from fairipm._train.network.layers import Network, last_inputs

# A chunk has at most this many batches. A run is short, and a chunk is filled however few it uses.
_LONGEST_CHUNK = 64


class ServedNetwork(NamedTuple):
    """The network that saw all the rows, with the record of its training."""

    network: Network
    curves: np.ndarray
    n_steps: int


class NetworkBudgetTrainer:
    stacks = False

    def __init__(self, context: NetworkContext, reader: Reader, margin: float) -> None:
        self.context = context
        self.reader = reader
        self.margin = margin
        self.plain = NetworkTrainer(context)
        self.folds = make_folds(reader.problem, N_FOLDS)

    def start(self, values: Sequence[Budget]) -> Training:
        (budget,) = values
        unseen, seen = self._of_folds
        constraint = Constraint(self.reader, self.reader.budgets(budget), self.margin, unseen)
        final_state = ordinary_final_state(
            constraint, unseen, seen, lambda: self.context.raw(self._ordinary.network)
        )
        if final_state is None:
            return PulledTraining(self, constraint)
        return lockstep.Finished(self.finished(constraint, final_state, self._ordinary))

    @cached_property
    def _ordinary(self) -> ServedNetwork:
        """The model that has no rule."""
        training = self.plain.start([0.0])
        training.advance(training.n_rounds, lambda share: None)
        return ServedNetwork(training.network(0), *training.curves(0))

    @cached_property
    def _of_folds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's output from an ordinary model that left it out, and from one that did not."""
        # The copy of all rows is not used here, but lets a pulled training share the compiled loop.
        training = CopiesTraining(self)
        training.advance(training.n_rounds, lambda share: None)
        outputs = [self.context.raw(network) for network in training.networks()[:-1]]
        return unseen_and_seen(self.folds, outputs)

    def finished(
        self, constraint: Constraint, final_state: FinalState, served: ServedNetwork
    ) -> Fitted:
        """Shift a network's mean prediction to the mean outcome, and judge it."""
        context = self.context
        shifts, _ = context.fit.levelled(context.raw(served.network))
        network = context.moved(served.network, shifts=shifts)
        attributes = context.attributes(network, served.curves, served.n_steps)
        return outcome(constraint, final_state, attributes, context.output(network))


class CopiesTraining(NetworkTraining):
    """Trains a model for each fold on the other folds' rows, and a last model on all of them."""

    def __init__(self, trainer: NetworkBudgetTrainer) -> None:
        n_copies = trainer.folds.max() + 2  # the last is numbered beyond every fold
        is_seen = trainer.folds != np.arange(n_copies)[:, None]
        super().__init__(trainer.plain, [0.0] * len(is_seen))
        self._seen = (is_seen / is_seen.mean(axis=1, keepdims=True)).astype(np.float32)
        shape = len(is_seen), trainer.context.fit.loss.n_outputs, len(trainer.folds)
        self._slope_at_zero = np.zeros(shape, np.float32)
        self._stiffness = np.zeros(shape, np.float32)

    def networks(self) -> list[Network]:
        return [self.network(model) for model in range(len(self._seen))]

    def _capacity(self) -> int:
        return min(super()._capacity(), _LONGEST_CHUNK)

    def _completed(self, chunk: Batch, rows: np.ndarray) -> Batch:
        def by_batch(values: np.ndarray) -> np.ndarray:
            return np.moveaxis(values.take(rows, axis=-1), -2, 0)

        return chunk._replace(
            blocks=None,
            seen=by_batch(self._seen),
            slope_at_zero=by_batch(self._slope_at_zero),
            stiffness=by_batch(self._stiffness),
        )


class PulledTraining(CopiesTraining):
    """Trains the copies on their loss plus the priced comparisons, which each run renews."""

    def __init__(self, trainer: NetworkBudgetTrainer, constraint: Constraint) -> None:
        super().__init__(trainer)
        self._budget_trainer = trainer
        self._constraint = constraint
        self._run_length = math.ceil(trainer.plain.n_steps / lockstep.N_RUNS)
        self._pricing = Pricing(constraint)
        self._is_priced: np.ndarray | bool = False  # flags the comparisons that had a price

    def _train(self, steps: range, tick: Tick) -> np.ndarray:
        """Take these steps in runs, which start at fixed steps however the epochs are asked for."""
        histories = []
        first = steps.start
        while first < steps.stop:
            if first > 0 and first % self._run_length == 0:
                self._renew_pulls()
            next_run = (first // self._run_length + 1) * self._run_length
            stop = min(next_run, steps.stop)
            histories.append(super()._train(range(first, stop), tick))
            first = stop
        return np.concatenate(histories)

    def _renew_pulls(self) -> None:
        """Solve roughly for the prices, and give each row the parabola that stands for them."""
        context = self._context
        networks = self.networks()
        parts, _ = self._parts(networks)
        self._is_priced = self._pricing.renew(parts).is_priced
        per_draw = context.fit.loss.multiple / self._trainer.sampler.expected
        for model, network in enumerate(networks):
            raw = context.raw(network)
            position = self._pricing.position(raw)
            slopes = position.slopes(self._pricing.pulls) * per_draw * self._seen[model]
            # The slopes go stale as the scores move, so a spring holds each row to where it is.
            self._stiffness[model] = position.stiffness(slopes)
            self._slope_at_zero[model] = slopes - self._stiffness[model] * raw

    def _parts(self, networks: list[Network]) -> tuple[Parts, np.ndarray]:
        """Return the copies' parts, and each part of the served copy as a step of its last layer.

        There is a part for each comparison that matters: the layer's Newton step at a price on it.
        """
        constraint = self._constraint
        folds = self._budget_trainer.folds
        outputs = [self._context.raw(network) for network in networks]
        unseen, seen = unseen_and_seen(folds, outputs[:-1])
        gaps = constraint.at(unseen if constraint.margin else outputs[-1]).measure()
        pulls = self._pulls_that_matter(gaps)

        by_copy = []
        for network, raw, weights in zip(networks, outputs, self._seen, strict=True):
            hidden = last_inputs(network.coefs, network.intercepts, self._context.problem.X)
            steps = self._newton_steps(hidden, raw, weights, pulls)
            by_copy.append((steps[..., :-1] @ hidden.T + steps[..., -1:]).astype(np.float32))
        unseen_parts, seen_parts = unseen_and_seen(folds, by_copy[:-1])
        parts = Parts(
            unseen=as_scores(unseen, list(unseen_parts)),
            seen=as_scores(seen, list(seen_parts)),
            served=as_scores(outputs[-1], list(by_copy[-1])),
            signs=np.zeros(len(pulls)),
            start=np.zeros((len(unseen), len(pulls) + 1)),
        )
        return parts, steps  # the loop ended with the served copy

    def _pulls_that_matter(self, gaps: Gaps) -> list[np.ndarray]:
        """Return the pulls of each comparison that is worst or had a price, at a typical price."""
        constraint = self._constraint
        matters = self._is_priced | worst_comparisons(constraint, gaps)
        prices = constraint.line_gain / constraint.largest_gap
        return [
            prices[line] * constraint.pulls(gaps, line, place)
            for line, place in np.argwhere(matters)
        ]

    def _newton_steps(
        self, hidden: np.ndarray, raw: np.ndarray, seen: np.ndarray, pulls: list[np.ndarray]
    ) -> np.ndarray:
        """Return the last layer's answer to each of the pulls, as (pulls, outputs, units + 1)."""
        context = self._context
        position = self._pricing.position(raw)
        ridge = np.full(hidden.shape[1], context.alpha / context.fit.loss.multiple)
        slopes = np.array([position.slopes(each) * seen for each in pulls])
        gradients = np.concatenate([slopes @ hidden, slopes.sum(axis=2, keepdims=True)], axis=2)
        steps = np.empty(gradients.shape)
        for output, of_rows in enumerate(context.fit.curvature(raw) * seen):
            curvature = Curvature(hidden, of_rows, ridge)
            whitened = curvature.whiten(gradients[:, output])
            steps[:, output] = [-curvature.step(each) for each in whitened]
        return steps

    def fitted(self, model: int) -> Fitted:
        networks = self.networks()
        parts, steps = self._parts(networks)
        solution = self._pricing.settle(parts)
        change = np.einsum("ot,tou->ou", solution.best.weights[:, :-1], steps)
        network = self._context.moved(networks[-1], change[:, :-1], change[:, -1])
        served = ServedNetwork(network, *self.curves(len(networks) - 1))
        return self._budget_trainer.finished(self._constraint, FinalState.of(solution), served)
