"""Boost to a budget: grow trees that are pulled toward it, and then solve for their weights."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fairipm._core import Budget
from fairipm._train import Fitted, Tick
from fairipm._train.constraint import Constraint, Limit
from fairipm._train.linear import Linear, Weights
from fairipm._train.outcome import outcome, worst_resolved
from fairipm._train.reading import Reader
from fairipm._train.solve import Solver
from fairipm._train.trees.context import TreeContext
from fairipm._train.trees.export import Stage
from fairipm._train.trees.forest import Forest

# The first trees give few distinct scores, which no pull can part. They stay the ordinary model's.
_SHARED_ROUNDS = 0.1
# Shares of a Newton step that a round pulls with, and that it adds to the multipliers.
_PULL, _KEEP = 0.5, 0.08
_ROUNDS_UNOBSERVED = 5
# Boosting stops early on purpose, and free weights would undo that.
_INERTIA = 200.0
_LARGE_CHANGE = 0.05  # of the loss, in a solve: a tenth of what the trees saved
_MOST_HIDDEN = 3  # columns


class Attempt(NamedTuple):
    fitted: Fitted
    loss: float
    is_missed: bool  # and not for want of rows
    strained: Limit | None  # one that was missed, or that growing left far from its best


class BudgetTrainer:
    stacks = False

    def __init__(self, context: TreeContext, reader: Reader, margin: float) -> None:
        self.context, self.reader, self.margin = context, reader, margin

    def start(self, values: Sequence[Budget]) -> "BudgetRun":
        (budget,) = values
        return BudgetRun(self, self.reader.budgets(budget))

    @cached_property
    def early(self) -> Stage:
        forest = Forest(self.context, sees_groups=False, in_parts=True)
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
        self._forest = Forest(trainer.context, sees_groups=True, start=trainer.early, in_parts=True)
        self._done, n_left = 0, self._context.n_rounds - self._forest.size
        self.n_rounds = 1 if self._ordinary else n_left

    def _constraint(self, is_wide: bool = False) -> Constraint:
        return Constraint(self._trainer.reader, self._budgets, self._trainer.margin, is_wide)

    def _ordinary_if_fair(self) -> Attempt | None:
        stage, constraint = self._trainer.ordinary, self._constraint()
        is_biased = abs(constraint.reader.fit.levelling(stage.raw)).max() > 0.01
        if constraint.observe(stage.raw) > 0 or is_biased:
            return None
        attempt = self._finished(Forest(self._context, sees_groups=False), stage, constraint)
        return None if attempt.fitted.is_over else attempt

    def advance(self, n_rounds: int, tick: Tick) -> None:
        for _ in range(n_rounds):
            if self._ordinary is None:
                self._forest.grow(self._gradient())
            self._done += 1
            tick(1 / self.n_rounds)

    def _gradient(self) -> np.ndarray:
        point, wide, context = self._forest.point, self._wide, self._context
        if self._done % _ROUNDS_UNOBSERVED == 0:
            wide.follow(point.raw, point.hessian, context.learning_rate, context.smoother.expected)
        slopes = wide(point.raw, _PULL, _KEEP)[1]
        return (point.loss_gradient + slopes.shape[1] * slopes).astype(np.float32)

    def fitted(self, model: int) -> Fitted:
        return self._best().fitted

    def _best(self) -> Attempt:
        """Trees tie a group's rows on a column that gives it away, so a strained fit drops that."""
        own, context = self._solved(), self._context
        n_left = min(_MOST_HIDDEN, context.problem.X.shape[1] - 1) - len(context.hidden)
        if own.strained is None or self._done < self.n_rounds or not n_left:
            return own
        blinder = context.without_best_predictor_of(own.strained.members_of_most_raised())
        if blinder is None:
            return own
        trainer = BudgetTrainer(blinder, self._trainer.reader, self._trainer.margin)
        run = BudgetRun(trainer, self._budgets)
        run.advance(run.n_rounds, lambda share: None)
        other = run._best()
        is_as_fair = not other.fitted.is_over and len(other.fitted.misses) <= len(own.fitted.misses)
        if other.is_missed or not (own.is_missed or (is_as_fair and other.loss < own.loss)):
            return own
        if not other.fitted.attributes["_binding"]["group"]:  # it was held back by losing a column
            other.fitted.attributes["_binding"] = own.fitted.attributes["_binding"]
        return other

    def _solved(self) -> Attempt:
        has_pulled = any(limit.multipliers.any() for limit in self._wide.limits)
        if self._ordinary is None and self._done == self.n_rounds and not has_pulled:
            self._ordinary = self._ordinary_if_fair()
        if self._ordinary is not None:
            return self._ordinary
        attempt = self._solve(stage := self._forest.stage())
        # Training saw each row's small level through other rows, which is how new rows will fare.
        # But the rows themselves must meet the budget too.
        if self._context.smoother.small_levels and attempt.fitted.is_over:
            return self._solve(self._forest.as_served(stage))
        return attempt

    def _solve(self, stage: Stage) -> Attempt:
        constraint = self._constraint()
        if not self._done:
            return self._finished(self._forest, stage, constraint)
        constraint.inherit(self._wide, stage.raw)
        matrices = np.stack([part for _, part in stage.parts], axis=1).transpose(0, 2, 1)
        # A tree whose weight stays positive keeps its monotone directions.
        ones = np.ones((len(stage.raw), len(stage.parts)))
        fit, weights = constraint.reader.fit, Weights(ones, signs=ones[0], inertia=_INERTIA)
        solution = Solver(constraint, Linear(fit, stage.raw, list(matrices), weights)).solve()
        attempt = self._finished(self._forest, stage.reweighted(*solution), constraint)
        change = abs(attempt.loss - fit(stage.raw)[0])
        if attempt.fitted.is_over or change <= _LARGE_CHANGE * constraint.worth:
            return attempt
        return attempt._replace(strained=max(constraint.limits, key=lambda k: k.multipliers.sum()))

    def _finished(self, forest: Forest, stage: Stage, constraint: Constraint) -> Attempt:
        attributes = forest.fitted(stage)
        fitted = outcome(constraint, attributes, self._context.output_of(attributes["booster_"]))
        missed = worst_resolved(constraint)
        return Attempt(fitted, constraint.reader.fit(stage.raw)[0], missed is not None, missed)
