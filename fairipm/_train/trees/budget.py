"""Boost to a budget: grow the forests in runs, and after each solve for the weights of all runs."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fairipm._core import Budget
from fairipm._train import Fitted, Run, Tick
from fairipm._train.budget import lockstep
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.copies import N_FOLDS, unseen_and_seen
from fairipm._train.budget.lockstep import Parts, Pricing, as_scores, ordinary_verdict
from fairipm._train.budget.outcome import Verdict, outcome
from fairipm._train.budget.reading import Reader
from fairipm._train.folds import make_folds
from fairipm._train.trees.context import TreeContext
from fairipm._train.trees.copies import Copy, Rows, rows_of_copies
from fairipm._train.trees.export import Stage


class BudgetTrainer:
    stacks = False

    def __init__(self, context: TreeContext, reader: Reader, margin: float) -> None:
        self.context, self.reader, self.margin = context, reader, margin
        self.folds = make_folds(context.problem, N_FOLDS)
        self._rows: dict[bool, list[Rows]] = {}

    def start(self, values: Sequence[Budget]) -> Run:
        (budget,) = values
        unseen, seen = self._of_folds
        constraint = Constraint(self.reader, self.reader.budgets(budget), self.margin, unseen)
        verdict = ordinary_verdict(constraint, unseen, seen, lambda: self._ordinary[0].raw)
        if verdict is None:
            return BudgetRun(self, constraint)
        return lockstep.Finished(self.finished(constraint, verdict, *self._ordinary))

    def copies(self, sees_groups: bool) -> list[Copy]:
        sees_groups = sees_groups and bool(self.context.smoother.small_levels)
        if sees_groups not in self._rows:
            self._rows[sees_groups] = rows_of_copies(self.context, self.folds, sees_groups)
        return [Copy(self.context, rows) for rows in self._rows[sees_groups]]

    @cached_property
    def _of_folds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's output from ordinary trees that left it out, and from some that did not."""
        outputs = []
        for copy in self.copies(sees_groups=False)[:-1]:
            copy.begin_run(self.context.start, np.zeros(self.context.start.shape))
            for _ in range(self.context.n_rounds):
                copy.grow()
            copy.loss()  # which raises if training has diverged
            outputs.append(self.context.start + copy.run_output())
        return unseen_and_seen(self.folds, outputs)

    @cached_property
    def _ordinary(self) -> tuple[Stage, str, dict[int, Any]]:
        """The trees that have no rule, with their header and their encodings."""
        copy, losses = self.copies(sees_groups=False)[-1], []
        copy.begin_run(self.context.start, np.zeros(self.context.start.shape))
        for _ in range(self.context.n_rounds):
            copy.grow()
            losses.append(copy.loss())
        raw = self.context.start + copy.run_output(as_served=True).astype(float)
        stage = Stage(copy.run_trees(), raw, losses, [0.0] * len(losses))
        return stage, copy.header(), copy.rows.table.encodings

    def finished(
        self,
        constraint: Constraint,
        verdict: Verdict,
        stage: Stage,
        header: str,
        encodings: dict[int, Any],
    ) -> Fitted:
        shifts = self.reader.fit.levelled(stage.raw)[0]
        stage = stage._replace(raw=stage.raw + shifts[:, None], shifts=stage.shifts + shifts)
        attributes = self.context.attributes(header, stage, encodings)
        raw = self.context.output_of(attributes["booster_"])
        return outcome(constraint, verdict, attributes, raw)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": {}}


class TreeRun(NamedTuple):
    """The served trees of some rounds, and what those rounds add to the output, as in `Parts`."""

    trees: list[str]
    unseen: np.ndarray
    seen: np.ndarray
    served: np.ndarray


class BudgetRun:
    def __init__(self, trainer: BudgetTrainer, constraint: Constraint) -> None:
        self._trainer, self._constraint = trainer, constraint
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
            if self._losses and len(self._losses) % self._run_length == 0:
                self._end_run()
                self._begin_run()
            for copy in self._copies:
                copy.grow()
            self._losses.append(self._copies[-1].loss())
            tick(1 / self.n_rounds)

    def _begin_run(self) -> None:
        """Each copy follows the mean of its own slopes and those of the copy that is served.

        A rule can often be met in several ways, as by spreading tied scores along any column. On
        their own slopes alone the copies would each take another way.
        """
        outputs = [copy.output(self._weights) for copy in self._copies]
        slopes = [self._pricing.position(raw).slopes(self._pricing.pulls) for raw in outputs]
        for copy, raw, own in zip(self._copies, outputs, slopes, strict=True):
            copy.begin_run(raw, (own + slopes[-1]) / 2)

    def _end_run(self) -> None:
        for copy in self._copies:
            copy.parts.append(copy.run_output())
        self._finished.append(self._present_run())
        self._weights = self._pricing.renew(self._parts(self._finished)).last.weights

    def _present_run(self) -> TreeRun:
        *others, whole = self._copies
        outputs = unseen_and_seen(self._trainer.folds, [copy.run_output() for copy in others])
        return TreeRun(whole.run_trees(), *outputs, whole.run_output(as_served=True))

    def _parts(self, runs: list[TreeRun]) -> Parts:
        return Parts(
            unseen=as_scores(self._start, [run.unseen for run in runs]),
            seen=as_scores(self._start, [run.seen for run in runs]),
            served=as_scores(self._start, [run.served for run in runs]),
            signs=np.ones(len(runs)),  # so that every tree keeps its monotone directions
            start=np.insert(self._weights, -1, 0.0, axis=1),
        )

    def fitted(self, model: int) -> Fitted:
        runs = [*self._finished, self._present_run()]
        parts = self._parts(runs)
        solution = self._pricing.settle(parts)
        weights, whole = solution.best.weights, self._copies[-1]
        rounds_in_run = [len(run.trees) // len(weights) for run in runs]
        factors = np.repeat(weights[:, :-1].T, rounds_in_run, axis=0).ravel()
        stage = Stage(
            trees=[tree for run in runs for tree in run.trees],
            raw=parts.served.at(weights),
            losses=list(self._losses),
            penalties=[0.0] * len(self._losses),
            factors=factors if factors.size else 1.0,
            shifts=weights[:, -1],
        )
        exported = whole.header(), whole.rows.table.encodings
        return self._trainer.finished(self._constraint, Verdict.of(solution), stage, *exported)
