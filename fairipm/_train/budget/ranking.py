"""Which of two models is the better answer to a budget.

This is the last line of the method's `solve`, and also judges the cautious model in its `fit`.
"""

import numpy as np

from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.gaps import Gaps
from fairipm._train.budget.program import slack_prices


class Ranking:
    """Ranks models by their loss plus the cost of their excess.

    The gaps of one model fix what is allowed and what an excess costs, so that no other can seem
    cheap by making the gaps noisier.
    """

    def __init__(self, constraint: Constraint, gaps: Gaps, highest_price: np.ndarray) -> None:
        self._constraint = constraint
        self._allowed = gaps.allowed
        self.slacks = slack_prices(constraint, gaps, highest_price)

    def rank(self, loss: float, gaps: Gaps) -> tuple[bool, float]:
        """Return whether a model has collapsed, and its cost. The lower pair is the better."""
        return self._constraint.has_collapsed(loss), loss + self.cost_of_excess(gaps)

    def cost_of_excess(self, gaps: Gaps) -> float:
        """Return what it costs, in the loss, to leave these gaps over what is allowed."""
        excess = gaps.gap - self._allowed
        if not self._constraint.margin:  # with nothing to spare, a hair over is a real miss
            excess = np.where(excess > 0, excess + gaps.error, 0)
        return self.slacks.cost(excess.max(axis=1).clip(0))
