"""A budget as a table of comparisons.

A *comparison* is a pair of cells at one *place*, which is a segment of one column of scores. It is
linear in the cells' rates or means, so a priced sum of comparisons is a table of *pulls*, of the
shape (cells, places).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from fairipm._core import Auto
from fairipm._input.checks import check_number
from fairipm._train.budget.cut_offs import CutOffs
from fairipm._train.budget.pairs import Pairs
from fairipm._train.budget.reading import Reader

# This many people show a rate to within seven points. A smaller cell has less say in the model.
FULL_SIZE = 200


def standard_errors(margin: float | Auto) -> float:
    check_number("margin", margin, also="auto")
    return 2.0 if margin == "auto" else float(margin)


class Gaps(NamedTuple):
    """Each comparison at its worst cut-off, in the metric's units. The shape is (lines, places).

    A *line* is a pair or, under a mean over control levels, a whole attribute.
    """

    gap: np.ndarray
    error: np.ndarray  # its standard error
    allowed: np.ndarray  # the budget less the margin
    unfairness: np.ndarray  # each attribute's largest gap
    # Each pair's own gap and what that is divided by, and which pairs make up each line.
    of_pairs: np.ndarray
    base: np.ndarray
    averaging: sparse.csr_array | None

    @property
    def excess(self) -> np.ndarray:
        return self.gap - self.allowed


class GapTable:
    """The budgets of all attributes. The ordinary model's output gives each column its spread."""

    def __init__(
        self, reader: Reader, budgets: np.ndarray, margin: float, ordinary: np.ndarray
    ) -> None:
        self.reader, self.margin = reader, margin
        problem, rule = reader.problem, reader.rule
        is_limited = np.isfinite(budgets)
        self.attributes = np.flatnonzero(is_limited if is_limited.any() else reader.watched)
        self.budgets = budgets[self.attributes]
        self.pairs = pairs = Pairs(problem, self.attributes, rule.metric == "ratio")
        terms = pairs.terms
        self.cut_offs = CutOffs(reader, len(pairs), margin)
        self.shape = len(pairs.sizes), len(reader.columns) * self.cut_offs.n_segments

        # Flags the pairs whose gap is divided by the cell behind, which is then the reference.
        self.is_over_behind = (rule.metric == "mean") & (pairs.reference == pairs.behind)
        budget = self.budgets[pairs.attribute] if is_limited.any() else np.zeros(len(pairs))
        self.factors_at_budget = self._factors(np.arange(len(pairs)), budget)

        self.is_averaged = problem.encoded is not None and problem.encoded.over_controls == "mean"
        self.level = np.zeros(len(pairs), int)  # of the controls, if the mean is taken over them
        self.attribute = pairs.attribute  # of each line
        self.sizes = np.minimum(pairs.sizes[pairs.ahead], pairs.sizes[pairs.behind])
        if self.is_averaged:
            self.level = terms[0].level[pairs.stratum[pairs.ahead]]
            self.attribute = np.arange(len(terms))
            self.sizes = np.bincount(pairs.attribute_of_cell, pairs.sizes)

        # How many standard errors the largest of an attribute's comparisons shows by chance.
        family = pairs.attribute * (self.level.max() + 1) + self.level
        n_comparisons = np.bincount(family)[family] * self.shape[1]
        self.chance = special.ndtri(1 - 1 / np.maximum(n_comparisons, 2))[:, None]

        self.spreads = [_spread(each, reader.shares) for each in reader.read(ordinary).values]

    def pulls(self, gaps: Gaps, line: int, place: int) -> np.ndarray:
        """Return one comparison as a table of pulls."""
        if gaps.averaging is None:
            pairs, places, shares = np.array([line]), np.array([place]), np.ones(1)
        else:
            parts = gaps.averaging[[line]]
            (pairs, places), shares = np.divmod(parts.indices, self.shape[1]), parts.data
        if gaps.averaging is not None:  # a level with no gap counts as 0, however it moves
            shares = shares * (gaps.of_pairs[pairs, places] > 0)
        factors = self._factors(pairs, gaps.of_pairs[pairs, places])
        of_ahead, of_behind = factors * shares / gaps.base[pairs, places]
        table = np.zeros(self.shape)
        np.add.at(table, (self.pairs.ahead[pairs], places), of_ahead)
        np.add.at(table, (self.pairs.behind[pairs], places), -of_behind)
        return table

    def _factors(self, pairs: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Return how much the cell ahead, and the cell behind, count in gaps of this size.

        A ratio of 0.8 moves as 0.8 times one rate less the other, so to shrink both gains nothing.
        """
        ones = np.ones(len(pairs))
        if not self.reader.rule.is_relative:
            return np.array([ones, ones])
        over_ahead, over_behind = [(1 - gaps).clip(0, 1), ones], [ones, (1 + gaps).clip(1)]
        return np.where(self.is_over_behind[pairs], over_behind, over_ahead)


def _spread(values: np.ndarray, shares: np.ndarray) -> float:
    """Return the mean absolute deviation, which neither ties nor a few far scores mislead."""
    if not np.ptp(values):  # any width then serves, but rounding would leave a tiny one
        return 1.0
    return float(shares @ np.abs(values - shares @ values))
