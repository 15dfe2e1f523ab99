"""Train copies of a model side by side, so that the rule is measured on rows that each left out.

This is the branch "trees or a network" of the method's `fit`. There is one copy for each fold, and
a last one on all the rows, which is served. Each copy is a weighted sum of its own *parts*, and all
share the weights and the prices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairipm._core.progress import Tick
from fairipm._train import Fitted
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.copies import served_quirks
from fairipm._train.budget.final_state import FinalState
from fairipm._train.budget.position import Position
from fairipm._train.budget.solver import MOST_STEPS, OtherCopies, Scores, Solution, Solver

# Training is cut into this many runs, and the prices are set anew after each.
N_RUNS = 12
# The solver takes this many steps between two runs. The next run moves the scores more than further
# steps would.
STEPS_BETWEEN_RUNS = 4
# The share of the pulls that a solve replaces. A run answers a price more strongly than its parts
# foretell, and would swing to and fro.
RENEWED = 0.5

# Parts that were not made for the rule meet it only at a price far above the right one, and a run
# at that price would learn nothing else. So a price's bound starts at this share of its highest,
# and grows by this share after each run in which it is reached.
FIRST_BOUND = 1 / 32
GROWTH = 0.5


class Parts(NamedTuple):
    """The copies' outputs, as functions of the weights of their parts."""

    unseen: Scores  # for each row, from the copy that left it out
    seen: Scores  # from a copy that left out another fold
    served: Scores  # from the last copy
    signs: np.ndarray  # as in `Solver`
    start: np.ndarray  # the weights to solve from


def ordinary_final_state(
    constraint: Constraint, unseen: np.ndarray, seen: np.ndarray, served: Callable[[], np.ndarray]
) -> FinalState | None:
    """Return the ordinary model's final state if it keeps the rule, and otherwise None.

    `served` trains that model on all the rows, so it is called only if its output is needed.
    """
    position = constraint.at(unseen if constraint.margin else served())
    gaps = position.measure()
    if constraint.margin and gaps.are_met:
        gaps = position.measure(quirks=served_quirks(constraint, position, seen, served()))
    if not gaps.are_met:
        return None
    return FinalState.of_ordinary(position, gaps)


def as_scores(base: np.ndarray, parts: Sequence[np.ndarray]) -> Scores:
    """Return `base` plus a weighted sum of the parts. Each has the shape (outputs, rows)."""
    by_output = np.stack(parts, axis=1, dtype=float)
    return Scores(base, [each.T for each in by_output])


class Pricing:
    """Solves for the parts' weights after each run, and keeps the pulls for the next."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._bound = FIRST_BOUND * constraint.highest_price / max(constraint.n_lines_over, 1)
        self.pulls = np.zeros(constraint.shape)
        self._loss = constraint.ordinary_loss

    def position(self, raw: np.ndarray) -> Position:
        """Return the comparisons at one copy's output, smoothed as the last solve left them."""
        return self._constraint.at(raw, self._constraint.width_at(self._loss))

    def renew(self, parts: Parts) -> Solution:
        """Solve roughly, at prices within their present bounds, and renew the pulls and bounds."""
        solver = self._solver(parts, self._bound)
        solution = solver.solve(parts.start, self.pulls, STEPS_BETWEEN_RUNS)
        self.pulls = self.pulls + RENEWED * (solution.last.pulls - self.pulls)
        self._loss = solution.last.loss
        raised = np.minimum((1 + GROWTH) * self._bound, self._constraint.highest_price)
        self._bound = np.where(solution.is_at_bound, raised, self._bound)
        return solution

    def settle(self, parts: Parts) -> Solution:
        """Solve for the weights that are served. The pulls and the bounds stay as they are."""
        solver = self._solver(parts, self._constraint.highest_price)
        return solver.solve(parts.start, self.pulls, MOST_STEPS)

    def _solver(self, parts: Parts, highest_price: np.ndarray) -> Solver:
        # A part that changes next to nothing could take any weight, so each has a normal prior.
        n_rows = parts.unseen.base.shape[1]
        ridge = np.full(len(parts.signs), 1 / n_rows)
        others = OtherCopies(parts.seen, parts.served)
        return Solver(self._constraint, parts.unseen, ridge, parts.signs, highest_price, others)


@dataclass
class Finished:
    """Stands in for training, where the ordinary model already keeps the rule."""

    result: Fitted
    n_rounds: int = 1

    def advance(self, n_rounds: int, tick: Tick) -> None:
        tick(1)

    def fitted(self, model: int) -> Fitted:
        return self.result
