"""The rule as training last measured it.

The method's `fit` ends with one of these, whichever model it serves.
"""

from typing import NamedTuple

import numpy as np

from fairipm._train.budget.gaps import Gaps
from fairipm._train.budget.position import Position
from fairipm._train.budget.solver import Point, Solution, Status


class FinalState(NamedTuple):
    position: Position
    gaps: Gaps
    status: Status
    is_priced: np.ndarray  # flags the comparisons that held the model back
    pulls: np.ndarray | None  # those with which the solver ended, if it made this model
    loss: float | None  # on the same scores as the gaps, or None for the ordinary model

    @classmethod
    def of(cls, solution: Solution) -> "FinalState":
        best = solution.best
        return cls(
            best.position, best.gaps, solution.status, solution.is_priced, best.pulls, best.loss
        )

    @classmethod
    def of_ordinary(cls, position: Position, gaps: Gaps) -> "FinalState":
        is_priced = np.zeros(gaps.gap.shape, dtype=bool)
        return cls(position, gaps, Status.CONVERGED, is_priced, pulls=None, loss=None)

    @classmethod
    def of_cautious(cls, point: Point, status: Status) -> "FinalState":
        """`status` is that of the solve which fell short, and so says why any gap is left."""
        is_priced = np.zeros(point.gaps.gap.shape, dtype=bool)
        return cls(point.position, point.gaps, status, is_priced, pulls=None, loss=point.loss)
