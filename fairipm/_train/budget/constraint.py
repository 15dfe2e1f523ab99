"""A budget's comparisons, and what it is worth paying for each, in units of the loss."""

import numpy as np

from fairipm._objective.losses import LossOfRows
from fairipm._train.budget.gaps import FULL_SIZE, GapTable
from fairipm._train.budget.position import Position
from fairipm._train.budget.reading import Reader

# The highest price of the ordinary model's whole gap, over what that model gains. To give up all of
# the gain, along a parabola, ends at a price of 2.
HIGHEST_PRICE = 8.0
# The limits of the smoothing's width, in spreads of the ordinary scores. Below the first, slopes
# rest on too few rows. Beyond the second, they cannot tell one cut-off from another.
NARROWEST, WIDEST = 0.2, 1.0
# A model that keeps less of the gain than this is as good as constant.
LEAST_KEPT = 0.05
_LEAST = 1e-12  # of a loss, so that a model that predicts nothing still has prices


class Constraint(GapTable):
    """The ordinary model's output fixes the prices too. Arrays have an entry for each line."""

    def __init__(
        self, reader: Reader, budgets: np.ndarray, margin: float, ordinary: np.ndarray
    ) -> None:
        super().__init__(reader, budgets, margin, ordinary)
        fit, gaps = reader.fit, self.at(ordinary).measure()
        self.ordinary_loss, self.constant_loss = fit(ordinary)[0], fit.of_constant()
        self.n_over = np.count_nonzero((gaps.excess > 0).any(axis=1))  # lines, in that model
        # The variance of its scores, as the loss weighs the rows. Steps are measured against it.
        centred = ordinary - (ordinary @ fit.shares)[:, None]
        self.variance = float((fit.curvature(ordinary) * centred**2).sum()) + _LEAST

        say = np.minimum(self.sizes / FULL_SIZE, 1) ** 2
        whole_gaps = self.budgets.copy()
        np.maximum.at(whole_gaps, self.attribute, say * gaps.gap.max(axis=1))
        # The largest gap of the line's attribute, unless a small cell's own is larger still.
        self.whole_gap = np.maximum(whole_gaps[self.attribute], gaps.gap.max(axis=1))
        self._whole_gain = max(
            self.constant_loss - self.ordinary_loss, _first_gain(fit, centred), _LEAST
        )
        # A model that overfits gains little, but its copies still need a real price to move.
        self.gain = say * np.sqrt(
            self._whole_gain * max(self._whole_gain, self.variance / 2)
        )  # by which the line's prices are set
        self.highest_price = HIGHEST_PRICE * self.gain / self.whole_gap

    def at(self, raw: np.ndarray, width: float = NARROWEST) -> Position:
        return Position(self, raw, width)

    def has_collapsed(self, loss: float) -> bool:
        """A constant keeps any rule, and is of no use."""
        gain = self.constant_loss - self.ordinary_loss
        return gain > 0 and self.constant_loss - loss < LEAST_KEPT * gain

    def width_at(self, loss: float) -> float:
        """Return what the rule has cost so far, over what is left of the ordinary model's gain.

        A narrow smoothing moves only the rows near a cut-off, which suits a cheap rule. A costly
        one would gather them there, and then reorder them by the slightest tilt.
        """
        cost = loss - self.ordinary_loss
        return float(np.clip(cost / max(self._whole_gain - cost, _LEAST), NARROWEST, WIDEST))


def _first_gain(fit: LossOfRows, centred: np.ndarray) -> float:
    """Return what a Newton step from the best constant along these scores gains in the loss.

    This stands in for the gain of a model that overfits, which can be negative.
    """
    constant = fit.loss.best_constant(fit.target, fit.shares)[:, None] + np.zeros(centred.shape)
    slope = (fit(constant)[1] * centred).sum()
    curvature = (fit.curvature(constant) * centred**2).sum()
    return float(slope**2 / (2 * curvature + 1e-300))
