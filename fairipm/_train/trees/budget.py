"""Boost to a budget: grow trees that are pulled toward it, and then solve for their weights."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fairipm._core import Budget
from fairipm._train import Fitted, Tick
from fairipm._train.constraint import Constraint, Limit
from fairipm._train.outcome import outcome, worst_resolved
from fairipm._train.penalty import Cells
from fairipm._train.reading import Reader
from fairipm._train.solve import Solver
from fairipm._train.trees.context import TreeContext
from fairipm._train.trees.forest import Forest, Stage

# The first trees give few distinct scores, which no pull can part. They stay the ordinary model's.
_SHARED_ROUNDS = 0.1
# Shares of a Newton step that a round pulls with, and that it adds to the multipliers.
_PULL, _KEEP = 0.5, 0.08
_ROUNDS_UNOBSERVED = 5
# Boosting stops early on purpose, and free weights would undo that.
_RIDGE = 200.0
_MOST_HIDDEN = 3  # columns


class BudgetTrainer:
    stacks = False

    def __init__(self, context: TreeContext, reader: Reader, margin: float) -> None:
        self.context, self.reader, self.margin = context, reader, margin

    def start(self, values: Sequence[Budget]) -> "BudgetRun":
        (budget,) = values
        return BudgetRun(self, self.reader.budgets(budget))

    @cached_property
    def early(self) -> Stage:
        forest = Forest(self.context, sees_groups=False, keeps_parts=True)
        return forest.ordinary(int(_SHARED_ROUNDS * self.context.n_rounds))

    @cached_property
    def ordinary(self) -> Stage:
        return Forest(self.context, sees_groups=False).ordinary(self.context.n_rounds)


class BudgetRun:
    def __init__(self, trainer: BudgetTrainer, budgets: np.ndarray) -> None:
        self._trainer, self._context, self._budgets = trainer, trainer.context, budgets
        self._wide = self._constraint(is_wide=True)
        # A model that is twice over its budget early on is taken to stay over it.
        is_far_over = self._constraint().observe(trainer.early.raw) > 1
        self._ordinary = None if is_far_over else self._ordinary_if_fair()
        self._forest = Forest(
            self._context, sees_groups=True, start=trainer.early, keeps_parts=True
        )
        self._done, n_left = 0, self._context.n_rounds - self._forest.size
        self.n_rounds = 1 if self._ordinary else n_left

    def _constraint(self, is_wide: bool = False) -> Constraint:
        return Constraint(self._trainer.reader, self._budgets, self._trainer.margin, is_wide)

    def _ordinary_if_fair(self) -> Fitted | None:
        stage, constraint = self._trainer.ordinary, self._constraint()
        if constraint.observe(stage.raw) > 0:
            return None
        fitted = self._finished(Forest(self._context, sees_groups=False), stage, constraint)
        return None if (self._unfairness > self._budgets).any() else fitted

    def advance(self, n_rounds: int, tick: Tick) -> None:
        for _ in range(n_rounds):
            if self._ordinary is None:
                self._forest.grow(self._gradient())
            self._done += 1
            tick(1 / self.n_rounds)

    def _gradient(self) -> np.ndarray:
        point, wide = self._forest.point, self._wide
        if self._done % _ROUNDS_UNOBSERVED == 0:
            wide.observe(point.raw)
            for limit in wide.limits:  # smoothing takes time, so it waits until it is needed
                if limit.carriers is limit.comparisons.cells and limit.excess.max() > -0.1:
                    expected = self._context.expected(limit.attribute)
                    limit.carriers = Cells(limit.carriers.terms, expected)
            wide.tune(point.raw, self._response, memory=0.8)
        slopes = wide(point.raw, _PULL, _KEEP)[1]
        return (point.loss_gradient + slopes.shape[1] * slopes).astype(np.float32)

    def _response(self, slopes: np.ndarray) -> float:
        sizes = np.abs(slopes)
        hessian = (sizes * self._forest.point.hessian).sum() / (sizes.sum() + 1e-300) + 1e-30
        return self._context.learning_rate * slopes.shape[1] * (slopes**2).sum() / hessian

    def fitted(self, model: int) -> Fitted:
        fitted, missed = self._solved()
        return (missed and self._done == self.n_rounds and self._blinder(missed)) or fitted

    def _solved(self) -> tuple[Fitted, Limit | None]:
        """Return the model, and the limit that it misses most, unless that is for want of rows."""
        has_pulled = any(limit.multipliers.any() for limit in self._wide.limits)
        if self._ordinary is None and self._done == self.n_rounds and not has_pulled:
            self._ordinary = self._ordinary_if_fair()
        if self._ordinary is not None:
            return self._ordinary, None
        stage = self._forest.stage()
        fitted, constraint = self._solve(stage)
        # Training saw each row's small level through other rows, which is how new rows will fare.
        # But the rows themselves must meet the budget too.
        if self._context.small_levels and (self._unfairness > self._budgets).any():
            fitted, constraint = self._solve(self._forest.as_served(stage))
        return fitted, worst_resolved(constraint)

    def _solve(self, stage: Stage) -> tuple[Fitted, Constraint]:
        constraint = self._constraint()
        if self._done:
            constraint.observe(stage.raw)
            for limit, wide in zip(constraint.limits, self._wide.limits, strict=True):
                limit.inherit(wide)
            matrix = np.stack([part for _, part in stage.parts], axis=1)
            # A tree whose weight stays positive keeps its monotone directions.
            solver = Solver(constraint, stage.raw, matrix, ridge=_RIDGE, lowest=-1.0)
            stage = stage.reweighted(*solver.solve())
        return self._finished(self._forest, stage, constraint), constraint

    def _finished(self, forest: Forest, stage: Stage, constraint: Constraint) -> Fitted:
        context, attributes = self._context, forest.fitted(stage)
        raw = (context.output_of(attributes["booster_"]) - context.center) / context.scale
        self._unfairness = constraint.reader.unfairness(raw)
        constraint.observe(raw)
        found = outcome(constraint, self._unfairness, context.start)
        return Fitted(attributes | found.attributes, found.misses)

    def _blinder(self, missed: Limit) -> Fitted | None:
        """Try without the column that gives a group away, on which the trees tie its rows."""
        context, own = self._context, missed.comparisons
        if len(context.hidden) >= min(_MOST_HIDDEN, context.problem.X.shape[1] - 1):
            return None
        group = own.cells.group[
            own.behind[(missed.excess * missed.resolution).max(axis=1).argmax()]
        ]
        blinder = context.without_best_predictor_of(own.cells.terms.chance_of(group))
        if blinder is None:
            return None
        trainer = BudgetTrainer(blinder, self._trainer.reader, self._trainer.margin)
        run = BudgetRun(trainer, self._budgets)
        run.advance(run.n_rounds, lambda share: None)
        fitted, still_missed = run._solved()
        return run._blinder(still_missed) if still_missed else fitted
