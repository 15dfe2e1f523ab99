"""Train a network to a budget, in one stack with a copy of it for each fold."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fairipm._core import Budget
from fairipm._train import Fitted, Run, Tick
from fairipm._train.budget import lockstep
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.copies import N_FOLDS, unseen_and_seen
from fairipm._train.budget.curvature import Curvature
from fairipm._train.budget.gaps import Gaps
from fairipm._train.budget.lockstep import Parts, Pricing, as_scores, ordinary_verdict
from fairipm._train.budget.outcome import Verdict, outcome
from fairipm._train.budget.reading import Reader
from fairipm._train.budget.solver import worst_comparisons
from fairipm._train.folds import make_folds
from fairipm._train.network.context import NetworkContext
from fairipm._train.network.engine import Batch
from fairipm._train.network.fit import NetworkRun, NetworkTrainer
from fairipm._train.network.layers import Network, last_inputs

_LONGEST_CHUNK = 64  # batches. A run is short, and a chunk is filled however few of them it uses.


class NetworkBudgetTrainer:
    stacks = False

    def __init__(self, context: NetworkContext, reader: Reader, margin: float) -> None:
        self.context, self.reader, self.margin = context, reader, margin
        self.plain, self.folds = NetworkTrainer(context), make_folds(reader.problem, N_FOLDS)

    def start(self, values: Sequence[Budget]) -> Run:
        (budget,) = values
        unseen, seen = self._of_folds
        constraint = Constraint(self.reader, self.reader.budgets(budget), self.margin, unseen)
        verdict = ordinary_verdict(
            constraint, unseen, seen, lambda: self.context.raw(self.ordinary[0])
        )
        if verdict is None:
            return PulledRun(self, constraint)
        return lockstep.Finished(self.finished(constraint, verdict, *self.ordinary))

    @cached_property
    def ordinary(self) -> tuple[Network, np.ndarray, int]:
        """The model that has no rule, with its curves and its number of steps."""
        run = self.plain.start([0.0])
        run.advance(run.n_rounds, lambda share: None)
        return run.network(0), *run.curves(0)

    @cached_property
    def _of_folds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's output from an ordinary model that left it out, and from one that did not."""
        run = CopiesRun(self)
        run.advance(run.n_rounds, lambda share: None)
        return unseen_and_seen(self.folds, [self.context.raw(k) for k in run.networks()[:-1]])

    def finished(
        self,
        constraint: Constraint,
        verdict: Verdict,
        network: Network,
        curves: np.ndarray,
        n_steps: int,
    ) -> Fitted:
        context = self.context
        network = context.moved(network, shifts=context.fit.levelled(context.raw(network))[0])
        attributes = context.attributes(network, curves, n_steps)
        return outcome(constraint, verdict, attributes, context.output(network))


class CopiesRun(NetworkRun):
    """Trains a model for each fold on the other folds' rows, and a last model on all of them."""

    def __init__(self, trainer: NetworkBudgetTrainer) -> None:
        is_seen = trainer.folds != np.arange(trainer.folds.max() + 2)[:, None]
        super().__init__(trainer.plain, [0.0] * len(is_seen))
        self._seen = (is_seen / is_seen.mean(axis=1, keepdims=True)).astype(np.float32)
        shape = len(is_seen), trainer.context.fit.loss.n_outputs, len(trainer.folds)
        self._row_pulls, self._stiffness = np.zeros((2, *shape), np.float32)

    def networks(self) -> list[Network]:
        return [self.network(model) for model in range(len(self._seen))]

    def _capacity(self) -> int:
        return min(super()._capacity(), _LONGEST_CHUNK)

    def _completed(self, chunk: Batch, rows: np.ndarray) -> Batch:
        arrays = {"seen": self._seen, "pulls": self._row_pulls, "stiffness": self._stiffness}
        own = {name: np.moveaxis(each.take(rows, axis=-1), -2, 0) for name, each in arrays.items()}
        return chunk._replace(blocks=None, **own)


class PulledRun(CopiesRun):
    def __init__(self, trainer: NetworkBudgetTrainer, constraint: Constraint) -> None:
        super().__init__(trainer)
        self._budget_trainer, self._constraint = trainer, constraint
        self._run_length = math.ceil(trainer.plain.n_steps / lockstep.N_RUNS)
        self._pricing = Pricing(constraint)
        self._priced: np.ndarray | bool = False  # flags the comparisons that had a price

    def _train(self, steps: range, tick: Tick) -> np.ndarray:
        """Runs start at fixed steps, however the epochs are asked for."""
        histories, first = [], steps.start
        while first < steps.stop:
            if first and first % self._run_length == 0:
                self._renew_pulls()
            stop = min((first // self._run_length + 1) * self._run_length, steps.stop)
            histories.append(super()._train(range(first, stop), tick))
            first = stop
        return np.concatenate(histories)

    def _renew_pulls(self) -> None:
        context, networks = self._context, self.networks()
        self._priced = self._pricing.renew(self._parts(networks)[0]).priced
        per_draw = context.fit.loss.multiple / self._trainer.sampler.expected
        for model, network in enumerate(networks):
            raw = context.raw(network)
            position = self._pricing.position(raw)
            slopes = position.slopes(self._pricing.pulls) * per_draw * self._seen[model]
            # The slopes go stale as the scores move, so a spring holds each row to where it is.
            self._stiffness[model] = position.stiffness(slopes)
            self._row_pulls[model] = slopes - self._stiffness[model] * raw

    def _parts(self, networks: list[Network]) -> tuple[Parts, np.ndarray]:
        """Return the copies' parts, and the change to its last layer that each is in the last copy.

        There is a part for each comparison that matters: the layer's Newton step at a price on it.
        """
        constraint, folds = self._constraint, self._budget_trainer.folds
        outputs = [self._context.raw(network) for network in networks]
        unseen, seen = unseen_and_seen(folds, outputs[:-1])
        gaps = constraint.at(unseen if constraint.margin else outputs[-1]).measure()
        tables = self._tables(gaps)

        parts = []
        for network, raw, weights in zip(networks, outputs, self._seen, strict=True):
            hidden = last_inputs(*network, self._context.problem.X)
            steps = self._newton_steps(hidden, raw, weights, tables)
            parts.append((steps[..., :-1] @ hidden.T + steps[..., -1:]).astype(np.float32))
        unseen_parts, seen_parts = unseen_and_seen(folds, parts[:-1])
        return Parts(
            unseen=as_scores(unseen, list(unseen_parts)),
            seen=as_scores(seen, list(seen_parts)),
            served=as_scores(outputs[-1], list(parts[-1])),
            signs=np.zeros(len(tables)),
            start=np.zeros((len(unseen), len(tables) + 1)),
        ), steps

    def _tables(self, gaps: Gaps) -> list[np.ndarray]:
        """Return the pulls of the comparisons that matter, each at a typical price."""
        constraint = self._constraint
        matters = self._priced | worst_comparisons(constraint, gaps)
        prices = constraint.gain / constraint.whole_gap
        return [prices[k] * constraint.pulls(gaps, k, place) for k, place in np.argwhere(matters)]

    def _newton_steps(
        self, hidden: np.ndarray, raw: np.ndarray, seen: np.ndarray, tables: list[np.ndarray]
    ) -> np.ndarray:
        """Return the last layer's answer to each table, as (tables, outputs, units + 1)."""
        context, position = self._context, self._pricing.position(raw)
        ridge = np.full(hidden.shape[1], context.alpha / context.fit.loss.multiple)
        slopes = np.array([position.slopes(table) * seen for table in tables])
        gradients = np.concatenate([slopes @ hidden, slopes.sum(axis=2, keepdims=True)], axis=2)
        steps = np.empty(gradients.shape)
        for output, of_rows in enumerate(context.fit.curvature(raw) * seen):
            curvature = Curvature(hidden, of_rows, ridge)
            steps[:, output] = [-curvature.step(k) for k in curvature.whiten(gradients[:, output])]
        return steps

    def fitted(self, model: int) -> Fitted:
        networks = self.networks()
        parts, steps = self._parts(networks)
        solution = self._pricing.settle(parts)
        change = np.einsum("ot,tou->ou", solution.best.weights[:, :-1], steps)
        network = self._context.moved(networks[-1], change[:, :-1], change[:, -1])
        verdict, curves = Verdict.of(solution), self.curves(len(networks) - 1)
        return self._budget_trainer.finished(self._constraint, verdict, network, *curves)
