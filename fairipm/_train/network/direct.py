"""Solve a linear model for a budget. That takes no random number, and neither JAX nor LightGBM."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np

from fairipm._core import Budget
from fairipm._core.progress import Tick
from fairipm._train import Fitted
from fairipm._train.budget.cautious import is_better, with_caution
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.curvature import Curvature
from fairipm._train.budget.final_state import FinalState
from fairipm._train.budget.outcome import outcome
from fairipm._train.budget.reading import Reader
from fairipm._train.budget.solver import MOST_STEPS, Scores, Solver
from fairipm._train.network.cautious import CautiousModel, cautious_model
from fairipm._train.network.context import NetworkContext
from fairipm._train.network.layers import Network


class LinearBudgetTrainer:
    stacks = False

    def __init__(
        self, context: NetworkContext, names: list[Hashable], reader: Reader, margin: float
    ) -> None:
        self.context = context
        self.names = names  # of the columns
        self.reader = reader
        self.margin = margin
        self.curvatures: list[Curvature] = []  # of the ordinary model, where every solve starts

    def start(self, values: Sequence[Budget]) -> "LinearTraining":
        (budget,) = values
        return LinearTraining(self, self.reader.budgets(budget))

    @cached_property
    def ordinary(self) -> np.ndarray:
        """The weights of the model that has no rule, in the units of training."""
        context = self.context
        scaling = context.units.scaling
        loss, target, shares = context.fit
        level = loss.best_intercept(target, shares, context.offset)
        coef = np.zeros((context.problem.X.shape[1], loss.n_outputs))
        constant = Network([coef], [scaling.y_center + scaling.y_scale * level])
        optimum = context.optimum(constant, 0.0)
        (coef,) = optimum.coefs
        (intercept,) = optimum.intercepts
        return np.column_stack([coef.T, intercept - scaling.y_center]) / scaling.y_scale


class LinearTraining:
    """A linear model in training, whose whole solve is one round."""

    n_rounds = 1

    def __init__(self, trainer: LinearBudgetTrainer, budgets: np.ndarray) -> None:
        context = trainer.context
        problem = context.problem
        self._context = context
        self._weights = trainer.ordinary
        base = np.zeros((len(self._weights), len(problem.target)))
        if problem.offset is not None:
            base += problem.offset / context.units.scaling.y_scale
        self._scores = Scores(base, [problem.X.astype(float, copy=False)] * len(base))
        ordinary = self._scores.at(self._weights)
        constraint = Constraint(trainer.reader, budgets, trainer.margin, ordinary)
        self._constraint = constraint
        self._solver = Solver(
            constraint,
            self._scores,
            context.ridge,
            context.signs,
            constraint.highest_price,
            curvatures=trainer.curvatures,
        )
        point = self._solver.point_at(self._weights, np.zeros(constraint.shape))
        trainer.curvatures = self._solver.curvatures
        self._final_state = FinalState.of_ordinary(point.position, point.gaps)
        self._losses = [point.loss]
        self._names = trainer.names
        self._cautious: CautiousModel | None = None  # if that is what is served

    def advance(self, n_rounds: int, tick: Tick) -> None:
        if not self._final_state.gaps.are_met:
            self._solve()
        tick(1)

    def _solve(self) -> None:
        """Replace the ordinary model by the solved one or, if it is better, the cautious one."""
        constraint = self._constraint
        ordinary = self._weights
        solution = self._solver.solve(ordinary, np.zeros(constraint.shape), MOST_STEPS)
        solved = solution.best
        cautious = None
        if not solved.gaps.are_met:
            cautious = cautious_model(self._context, constraint, self._scores, ordinary)

        if cautious is not None and is_better(constraint, cautious.point, solved):
            self._weights = cautious.point.weights
            self._final_state = FinalState.of_cautious(cautious.point, solution.status)
            self._losses.append(cautious.point.loss)
            self._cautious = cautious
        else:
            self._weights = solved.weights
            self._final_state = FinalState.of(solution)
            self._losses += solution.losses

    def fitted(self, model: int) -> Fitted:
        context = self._context
        scaling = context.units.scaling
        shifts, _ = context.fit.levelled(self._scores.at(self._weights))
        intercept = scaling.y_center + scaling.y_scale * (self._weights[:, -1] + shifts)
        network = Network([scaling.y_scale * self._weights[:, :-1].T.copy()], [intercept])
        curves = np.outer(self._losses, [context.fit.loss.multiple, 0])  # with no penalty
        attributes = context.attributes(network, curves, n_steps=0)
        fitted = outcome(self._constraint, self._final_state, attributes, context.output(network))
        if self._cautious is None:
            return fitted
        unused = [name for k, name in enumerate(self._names) if k not in self._cautious.used]
        return with_caution(fitted, self._constraint.reader, unused)
