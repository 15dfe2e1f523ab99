"""A budget as a table of comparisons.

A *comparison* is a pair of cells at one *place*, which is a segment of one column of scores. It is
linear in the cells' rates or means, so a priced sum of comparisons is a table of *pulls*, of the
shape (cells, places).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from fairipm._core import Auto
from fairipm._data.checks import check_number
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


class Comparisons:
    """The budgets of all attributes. The ordinary model's output gives each column its spread."""

    def __init__(
        self, reader: Reader, budgets: np.ndarray, margin: float, ordinary: np.ndarray
    ) -> None:
        self.reader, self.margin = reader, margin
        problem, rule = reader.problem, reader.rule
        # An attribute with no finite budget takes no part, unless none has one.
        self.attributes = np.flatnonzero(np.isfinite(budgets) | np.isinf(budgets).all())
        self.budgets = budgets[self.attributes]
        self.pairs = pairs = Pairs(problem, self.attributes, rule.metric == "ratio")
        terms = pairs.terms
        self.cut_offs = CutOffs(reader, len(pairs), margin)
        self.shape = len(pairs.sizes), len(reader.columns) * self.cut_offs.n_segments

        # A ratio of at least 0.8 says that 0.8 times one rate is at most the other.
        self.ratio = np.ones((len(pairs), 1))
        if rule.is_relative and np.isfinite(self.budgets).all():
            self.ratio[:, 0] = np.maximum(1 - self.budgets[pairs.attribute], 0)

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
        factors = shares / gaps.base[pairs, places]
        table = np.zeros(self.shape)
        # These are the slopes of the ratio itself, which selecting fewer of both would not improve.
        ratios = (
            (1 - gaps.of_pairs[pairs, places]).clip(0, 1) if self.reader.rule.is_relative else 1
        )
        np.add.at(table, (self.pairs.ahead[pairs], places), ratios * factors)
        np.add.at(table, (self.pairs.behind[pairs], places), -factors)
        return table


def _spread(values: np.ndarray, shares: np.ndarray) -> float:
    """Return the mean absolute deviation, which neither ties nor a few far scores mislead."""
    return float(shares @ np.abs(values - shares @ values)) or 1.0
