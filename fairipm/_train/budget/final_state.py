"""The rule as training last measured it.

The method's `fit` ends with one of these, whether it serves the ordinary model or a solved one.
"""

from typing import NamedTuple

import numpy as np

from fairipm._train.budget.gaps import Gaps
from fairipm._train.budget.position import Position
from fairipm._train.budget.solver import Solution, Status


class FinalState(NamedTuple):
    position: Position
    gaps: Gaps
    status: Status
    is_priced: np.ndarray  # flags the comparisons that held the model back
    # The last two are None for the ordinary model.
    pulls: np.ndarray | None  # those with which the solver ended
    loss: float | None  # on the same scores as the gaps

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
