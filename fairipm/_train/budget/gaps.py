"""A budget as a table of comparisons.

This is the method's section "Comparisons and margins", as far as it does not depend on the scores.
A *comparison* is a pair of cells at one *place*, which is a segment of one column of scores. It is
linear in the cells' rates or means, so a priced sum of comparisons is an array of *pulls*, of the
shape (cells, places).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from fairipm._core import Auto
from fairipm._input.parameters import check_number
from fairipm._train.budget.cut_offs import CutOffs
from fairipm._train.budget.pairs import Pairs
from fairipm._train.budget.reading import Reader

# This many people show a rate to within seven points. A smaller cell gets lower prices.
FULL_SIZE = 200
_AUTO_MARGIN = 2.0  # standard errors


def read_margin(margin: float | Auto) -> float:
    """Check an estimator's `margin`, and return it as a number of standard errors."""
    check_number("margin", margin, also="auto")
    return _AUTO_MARGIN if margin == "auto" else float(margin)


class Gaps(NamedTuple):
    """Each comparison at its worst cut-off, in the metric's units. The shape is (lines, places).

    A *line* is a pair or, under a mean over control levels, a whole attribute.
    """

    gap: np.ndarray
    error: np.ndarray  # its standard error
    allowed: np.ndarray  # the budget less the margin
    unfairness: np.ndarray  # each attribute's largest gap
    of_pairs: np.ndarray  # each pair's own gap, in the shape (pairs, places)
    base: np.ndarray  # what the metric has divided that by
    averaging: sparse.csr_array | None  # takes the pairs to the lines, if those are attributes

    @property
    def excess(self) -> np.ndarray:
        return self.gap - self.allowed

    @property
    def are_met(self) -> bool:
        return bool((self.excess <= 0).all())


class GapTable:
    """The comparisons of all attributes. The ordinary model's output gives each column its spread.

    `attributes` has the positions, in the problem, of those that take part. All the other arrays
    number an attribute by its position among these.
    """

    def __init__(
        self, reader: Reader, budgets: np.ndarray, margin: float, ordinary: np.ndarray
    ) -> None:
        self.reader = reader
        self.margin = margin
        problem = reader.problem
        metric = reader.rule.metric
        is_limited = np.isfinite(budgets)
        self.attributes = np.flatnonzero(is_limited if is_limited.any() else reader.watched)
        self.budgets = budgets[self.attributes]
        pairs = Pairs(problem, self.attributes, is_one_sided=metric == "ratio")
        self.pairs = pairs
        self.cut_offs = CutOffs(reader, len(pairs), margin)
        n_places = len(reader.columns) * self.cut_offs.n_segments
        self.shape = len(pairs.sizes), n_places  # of the pulls

        # A gap in means is divided by the reference, which can be the cell behind.
        self._is_over_behind = (metric == "mean") & (pairs.reference == pairs.behind)
        of_pairs = self.budgets[pairs.attribute] if is_limited.any() else np.zeros(len(pairs))
        self.factors_at_budget = self._factors(np.arange(len(pairs)), of_pairs)

        self.is_averaged = problem.encoded is not None and problem.encoded.over_controls == "mean"
        if self.is_averaged:
            self.level_of_pair = pairs.terms[0].level[pairs.stratum[pairs.ahead]]
            self.attribute_of_line = np.arange(len(pairs.terms))
            self.line_sizes = np.bincount(pairs.attribute_of_cell, pairs.sizes)
        else:
            self.level_of_pair = np.zeros(len(pairs), int)
            self.attribute_of_line = pairs.attribute
            self.line_sizes = np.minimum(pairs.sizes[pairs.ahead], pairs.sizes[pairs.behind])

        # For each pair, how many standard errors a fair model shows by chance, in the largest of
        # the comparisons that share the pair's attribute and control level.
        keys = pairs.attribute * (self.level_of_pair.max() + 1) + self.level_of_pair
        n_comparisons = np.bincount(keys)[keys] * n_places
        self.errors_by_chance = special.ndtri(1 - 1 / np.maximum(n_comparisons, 2))[:, None]

        self.spreads = [_spread(each, reader.shares) for each in reader.read(ordinary).values]

    def pulls(self, gaps: Gaps, line: int, place: int) -> np.ndarray:
        """Return the pulls of one comparison, at a price of 1."""
        if gaps.averaging is None:
            pairs = np.array([line])
            places = np.array([place])
            shares = np.ones(1)
        else:
            averaging = gaps.averaging[[line]]
            pairs, places = np.divmod(averaging.indices, self.shape[1])
            # A level with no gap counts as 0, however it moves.
            shares = averaging.data * (gaps.of_pairs[pairs, places] > 0)
        factors = self._factors(pairs, gaps.of_pairs[pairs, places])
        of_ahead, of_behind = factors * shares / gaps.base[pairs, places]
        pulls = np.zeros(self.shape)
        np.add.at(pulls, (self.pairs.ahead[pairs], places), of_ahead)
        np.add.at(pulls, (self.pairs.behind[pairs], places), -of_behind)
        return pulls

    def _factors(self, pairs: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Return how much the cell ahead, and the cell behind, count in gaps of this size.

        A ratio of 0.8 moves as 0.8 times one rate less the other, so to shrink both gains nothing.
        """
        ones = np.ones(len(pairs))
        if not self.reader.rule.is_relative:
            return np.array([ones, ones])
        over_ahead = [(1 - gaps).clip(0, 1), ones]
        over_behind = [ones, (1 + gaps).clip(1)]
        return np.where(self._is_over_behind[pairs], over_behind, over_ahead)


def _spread(values: np.ndarray, shares: np.ndarray) -> float:
    """Return the mean absolute deviation, which neither ties nor a few far scores mislead."""
    if not np.ptp(values):  # any width then serves, but rounding would leave a tiny one
        return 1.0
    return float(shares @ np.abs(values - shares @ values))
