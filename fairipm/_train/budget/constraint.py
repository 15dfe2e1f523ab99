"""What it is worth paying for each comparison, in units of the loss.

This has the limits in the method's section "Prices", and the width in its section "Smoothing".
Both follow from the ordinary model's gain.
"""

import numpy as np

from fairipm._objective.losses import LossOfRows
from fairipm._train.budget.gaps import FULL_SIZE, Gaps, GapTable
from fairipm._train.budget.position import Position
from fairipm._train.budget.reading import Reader

# A price is at most this many times the ordinary model's gain, divided by that model's largest gap.
# To give up all of the gain, along a parabola, ends at a price of 2.
HIGHEST_PRICE = 8.0
# The limits of the smoothing's width, in spreads of the ordinary scores. Below the first, slopes
# rest on too few rows. Beyond the second, they cannot tell one cut-off from another.
NARROWEST, WIDEST = 0.2, 1.0
# A model that keeps less of the gain than this is as good as constant.
LEAST_KEPT = 0.05
# The floor of a gain or a variance, so that a model that predicts nothing still has prices.
_FLOOR = 1e-12


class Constraint(GapTable):
    """A table of comparisons, with the limits on their prices. Arrays have an entry for each line.

    `ordinary` is the raw output of the ordinary model.
    """

    def __init__(
        self, reader: Reader, budgets: np.ndarray, margin: float, ordinary: np.ndarray
    ) -> None:
        super().__init__(reader, budgets, margin, ordinary)
        fit = reader.fit
        gaps = self.at(ordinary).measure()
        self.n_lines_over = np.count_nonzero((gaps.excess > 0).any(axis=1))  # in the ordinary model
        self.ordinary_loss = fit(ordinary)[0]
        self._constant_loss = fit.of_constant()
        self.gain = self._constant_loss - self.ordinary_loss
        # The variance of the ordinary scores, as the loss weighs the rows, is the unit of a step.
        centred = ordinary - (ordinary @ fit.shares)[:, None]
        self.variance = float((fit.curvature(ordinary) * centred**2).sum()) + _FLOOR

        # A cell of few people has lower prices, and so cannot move the model.
        size_factor = np.minimum(self.line_sizes / FULL_SIZE, 1) ** 2
        of_lines = gaps.gap.max(axis=1)
        of_attributes = self.budgets.copy()
        np.maximum.at(of_attributes, self.attribute_of_line, size_factor * of_lines)
        # This is the largest gap of the line's attribute, unless a small cell's is larger still.
        self.largest_gap = np.maximum(of_attributes[self.attribute_of_line], of_lines)

        self._positive_gain = max(self.gain, _gain_of_first_step(fit, centred), _FLOOR)
        # A model that overfits gains little, but its copies still need a real price to move.
        raised_gain = np.sqrt(self._positive_gain * max(self._positive_gain, self.variance / 2))
        self.line_gain = size_factor * raised_gain  # the gain by which a line's prices are set
        self.highest_price = HIGHEST_PRICE * self.line_gain / self.largest_gap

    def at(self, raw: np.ndarray, width: float = NARROWEST) -> Position:
        return Position(self, raw, width)

    def is_far_over(self, gaps: Gaps) -> np.ndarray:
        """Flag the comparisons that are over what is allowed by more than two margins."""
        return gaps.excess > 2 * self.margin * gaps.error

    def has_collapsed(self, loss: float) -> bool:
        """Tell whether a model is as good as a constant, which keeps any rule and is of no use."""
        return self.gain > 0 and self._constant_loss - loss < LEAST_KEPT * self.gain

    def width_at(self, loss: float) -> float:
        """Return the smoothing's width: what the rule has cost, over what is left of the gain.

        A narrow smoothing moves only the rows near a cut-off, which suits a cheap rule. A costly
        rule would gather them there, and then reorder them by the slightest tilt.
        """
        cost = loss - self.ordinary_loss
        gain_left = max(self._positive_gain - cost, _FLOOR)
        return float(np.clip(cost / gain_left, NARROWEST, WIDEST))


def _gain_of_first_step(fit: LossOfRows, centred: np.ndarray) -> float:
    """Return what a Newton step from the best constant along these scores gains in the loss.

    This stands in for the gain of a model that overfits, which can be negative.
    """
    constant = fit.loss.best_constant(fit.target, fit.shares)[:, None] + np.zeros(centred.shape)
    slope = (fit(constant)[1] * centred).sum()
    curvature = (fit.curvature(constant) * centred**2).sum()
    return float(slope**2 / (2 * curvature + 1e-300))
