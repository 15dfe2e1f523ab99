"""Boost to a budget: grow the forests in runs, and after each solve for the weights of all runs."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fairipm._core import Budget
from fairipm._core.progress import Tick
from fairipm._train import Fitted, Training
from fairipm._train.budget import lockstep
from fairipm._train.budget.cautious import gain_by_chance, is_better, with_caution
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.copies import N_FOLDS, unseen_and_seen
from fairipm._train.budget.final_state import FinalState
from fairipm._train.budget.lockstep import Parts, Pricing, as_scores, ordinary_final_state
from fairipm._train.budget.outcome import outcome
from fairipm._train.budget.reading import Reader
from fairipm._train.budget.solver import Solution
from fairipm._train.folds import make_folds
from fairipm._train.trees.context import TreeContext
from fairipm._train.trees.copies import Copy, Rows, rows_of_copies
from fairipm._train.trees.export import Encoding, Stage


class ServedTrees(NamedTuple):
    """The trees of the copy that saw all the rows, with what it takes to export them."""

    stage: Stage
    header: str
    encodings: dict[int, Encoding]


class TreeBudgetTrainer:
    stacks = False

    def __init__(self, context: TreeContext, reader: Reader, margin: float) -> None:
        self.context = context
        self.reader = reader
        self.margin = margin
        self.folds = make_folds(context.problem, N_FOLDS)
        self._rows: dict[bool, list[Rows]] = {}

    def start(self, values: Sequence[Budget]) -> Training:
        (budget,) = values
        unseen, seen = self._of_folds
        constraint = Constraint(self.reader, self.reader.budgets(budget), self.margin, unseen)
        final_state = ordinary_final_state(
            constraint, unseen, seen, lambda: self._ordinary.stage.raw
        )
        if final_state is None:
            return BudgetTraining(self, constraint)
        return lockstep.Finished(self.finished(constraint, final_state, self._ordinary))

    def copies(self, sees_groups: bool) -> list[Copy]:
        """Return a new copy for each fold, and a last one for all the rows."""
        if not self.context.smoother.small_levels:  # only their encodings show the groups
            sees_groups = False
        if sees_groups not in self._rows:
            self._rows[sees_groups] = rows_of_copies(self.context, self.folds, sees_groups)
        return [Copy(self.context, rows) for rows in self._rows[sees_groups]]

    @cached_property
    def _of_folds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's output from ordinary trees that left it out, and from some that did not."""
        outputs = []
        for copy in self.copies(sees_groups=False)[:-1]:
            copy.grow_without_rule(self.context.n_rounds)
            outputs.append(self.context.start + copy.run_output())
        return unseen_and_seen(self.folds, outputs)

    @cached_property
    def _ordinary(self) -> ServedTrees:
        """The trees that have no rule."""
        copy = self.copies(sees_groups=False)[-1]
        losses = copy.grow_without_rule(self.context.n_rounds)
        raw = self.context.start + copy.run_output(as_served=True).astype(float)
        stage = Stage(copy.run_trees(), raw, losses, penalties=[0.0] * len(losses))
        return ServedTrees(stage, copy.header(), copy.rows.table.encodings)

    def finished(
        self, constraint: Constraint, final_state: FinalState, trees: ServedTrees
    ) -> Fitted:
        """Shift the trees' mean prediction to the mean outcome, export them, and judge them."""
        stage = trees.stage
        shifts, _ = self.reader.fit.levelled(stage.raw)
        stage = stage._replace(raw=stage.raw + shifts[:, None], shifts=stage.shifts + shifts)
        attributes = self.context.attributes(trees.header, stage, trees.encodings)
        raw = self.context.output_of(attributes["booster_"])
        return outcome(constraint, final_state, attributes, raw)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": {}}  # LightGBM's data sets cannot be pickled


class TreeRun(NamedTuple):
    """The served trees of some rounds, and what those rounds add to the output, as in `Parts`."""

    trees: list[str]
    unseen: np.ndarray
    seen: np.ndarray
    served: np.ndarray

    @classmethod
    def of(cls, copies: list[Copy], folds: np.ndarray) -> "TreeRun":
        """Return the run that these copies are growing."""
        *others, served = copies
        unseen, seen = unseen_and_seen(folds, [copy.run_output() for copy in others])
        return cls(served.run_trees(), unseen, seen, served.run_output(as_served=True))


class BudgetTraining:
    """Grows all the copies in lockstep. Each run of rounds is one part."""

    def __init__(self, trainer: TreeBudgetTrainer, constraint: Constraint) -> None:
        self._trainer = trainer
        self._constraint = constraint
        self._start = trainer.context.start
        self.n_rounds = trainer.context.n_rounds
        self._run_length = math.ceil(self.n_rounds / lockstep.N_RUNS)
        self._copies = trainer.copies(sees_groups=True)
        self._weights = np.zeros((len(self._start), 1))
        self._pricing = Pricing(constraint)
        self._losses: list[float] = []
        self._finished: list[TreeRun] = []
        self._begin_run()

    def advance(self, n_rounds: int, tick: Tick) -> None:
        for _ in range(n_rounds):
            n_done = len(self._losses)
            if n_done > 0 and n_done % self._run_length == 0:
                self._end_run()
                self._begin_run()
            for copy in self._copies:
                copy.grow()
            self._losses.append(self._copies[-1].loss())
            tick(1 / self.n_rounds)

    def _begin_run(self) -> None:
        """Set each copy to follow the mean of its own slopes and those of the served copy.

        A rule can often be met in several ways, as by spreading tied scores along any column. On
        their own slopes alone the copies would each take another way.
        """
        outputs = [copy.output(self._weights) for copy in self._copies]
        slopes = [self._pricing.position(raw).slopes(self._pricing.pulls) for raw in outputs]
        for copy, raw, own in zip(self._copies, outputs, slopes, strict=True):
            copy.begin_run(raw, (own + slopes[-1]) / 2)

    def _end_run(self) -> None:
        """Make the present run a part, and solve roughly for the weights of all the parts."""
        for copy in self._copies:
            copy.parts.append(copy.run_output())
        self._finished.append(TreeRun.of(self._copies, self._trainer.folds))
        parts = self._parts(self._finished, self._weights)
        self._weights = self._pricing.renew(parts).last.weights

    def _parts(self, runs: list[TreeRun], weights: np.ndarray) -> Parts:
        """Return the runs as parts. `weights` are those before the last run, which starts at 0."""
        return Parts(
            unseen=as_scores(self._start, [run.unseen for run in runs]),
            seen=as_scores(self._start, [run.seen for run in runs]),
            served=as_scores(self._start, [run.served for run in runs]),
            signs=np.ones(len(runs)),  # so that every tree keeps its monotone directions
            start=np.insert(weights, -1, 0.0, axis=1),
        )

    def fitted(self, model: int) -> Fitted:
        runs = [*self._finished, TreeRun.of(self._copies, self._trainer.folds)]
        solution = self._pricing.settle(self._parts(runs, self._weights))
        is_over = not solution.best.gaps.are_met
        if is_over and len(self._losses) == self.n_rounds:
            cautious = self._cautious_instead_of(solution)
            if cautious is not None:
                return cautious
        return self._served(runs, solution.best.weights, FinalState.of(solution), self._losses)

    def _cautious_instead_of(self, solution: Solution) -> Fitted | None:
        """Grow one run afresh, of only the splits that beat chance, and return it if better."""
        trainer = self._trainer
        constraint = self._constraint
        n_rows, n_columns = trainer.context.problem.X.shape
        # LightGBM counts a gain in the sum of the rows' losses, and not in their mean.
        least_gain = n_rows * float(gain_by_chance(trainer.reader, self._start, n_columns))
        # Every split sees every column, since so short a run could pass a strong one by.
        overrides = {"min_gain_to_split": least_gain, "feature_fraction_bynode": 1.0}
        copies = trainer.copies(sees_groups=True)
        losses = [copy.grow_without_rule(self._run_length, **overrides) for copy in copies]
        runs = [TreeRun.of(copies, trainer.folds)]
        # A single run takes only part of the way from the constant, so it too needs a weight.
        point = Pricing(constraint).renew(self._parts(runs, np.zeros((len(self._start), 1)))).best
        if not is_better(constraint, point, solution.best):
            return None

        final_state = FinalState.of_cautious(point, solution.status)
        fitted = self._served(runs, point.weights, final_state, losses[-1])
        n_splits = fitted.attributes["booster_"].feature_importance("split")
        names = trainer.context.columns.names
        unused = [names[k] for k in np.flatnonzero(n_splits == 0)]
        return with_caution(fitted, trainer.reader, unused)

    def _served(
        self, runs: list[TreeRun], weights: np.ndarray, final_state: FinalState, losses: list[float]
    ) -> Fitted:
        """Fold each run's weights into its trees, and leave out the runs that have none."""
        trees = []
        factors = []
        for run, of_outputs in zip(runs, weights[:, :-1].T, strict=True):
            if of_outputs.any():
                trees += run.trees
                factors += of_outputs.tolist() * (len(run.trees) // len(of_outputs))
        stage = Stage(
            trees,
            raw=as_scores(self._start, [run.served for run in runs]).at(weights),
            losses=list(losses),
            penalties=[0.0] * len(losses),
            factors=np.array(factors) if trees else 1.0,
            shifts=weights[:, -1],
        )
        copy = self._copies[-1]
        served = ServedTrees(stage, copy.header(), copy.rows.table.encodings)
        return self._trainer.finished(self._constraint, final_state, served)
