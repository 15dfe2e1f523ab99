"""Who is compared with whom under a budget, and how noisy each comparison is.

This has the variance in the method's section "Comparisons and margins". A *pair* says that one cell
may be only so far ahead of another. The cells and pairs of all the attributes stand in one list.
"""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
from scipy import sparse

from fairipm._core.warnings import held_warnings
from fairipm._data.make_terms import make_terms
from fairipm._data.problem import Problem
from fairipm._data.strata import NO_STRATA
from fairipm._data.terms import Terms
from fairipm._objective.penalty import Cells


class Pairs:
    """The pairs of some of a problem's attributes.

    `is_one_sided` lets a group be far ahead of its reference.
    """

    def __init__(self, problem: Problem, attributes: np.ndarray, is_one_sided: bool) -> None:
        self._problem = problem
        self._people = problem.people
        self.terms = [problem.terms[index] for index in attributes]
        by_attribute = [Cells(each) for each in self.terms]
        starts = np.cumsum([0, *(cells.size for cells in by_attribute)])
        with_starts = list(zip(starts[:-1], by_attribute, strict=True))

        # These have an entry for each cell. A row of `shares` sums to 1 over the training rows.
        self.shares = sparse.vstack([cells.shares() for cells in by_attribute], "csr")
        self.attribute_of_cell = np.repeat(np.arange(len(self.terms)), np.diff(starts))
        self.stratum = np.concatenate([cells.stratum for cells in by_attribute])
        self.group = np.concatenate([cells.group for cells in by_attribute])
        self._family = np.concatenate([start + cells.family for start, cells in with_starts])
        self._squares = self.shares.power(2).sum(axis=1)

        # These have an entry for each pair.
        ordered = [start + _ordered_pairs(cells, is_one_sided) for start, cells in with_starts]
        self.ahead, self.behind = np.hstack(ordered)
        self.attribute = self.attribute_of_cell[self.ahead]
        references = [
            np.full(cells.size, -1) if cells.reference is None else start + cells.reference
            for start, cells in with_starts
        ]
        self.reference = np.concatenate(references)[self.ahead]  # a cell, or -1
        self._products = (self.shares @ self.shares.T).tocsr()[self.ahead, self.behind]

    def __len__(self) -> int:
        return len(self.ahead)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each cell's effective number of people."""
        if self._people is None:
            return 1 / self._squares
        return 1 / self._by_person(np.ones(len(self._people))).power(2).sum(axis=1)

    @cached_property
    def whole_groups(self) -> sparse.csr_array:
        """Like `shares`, but each cell has all the rows of its group, whatever their outcome."""
        first = self.terms[0]
        has_one_stratum_a_level = len(first.level) == len(first.level_mass)
        if has_one_stratum_a_level and (first.stratum >= 0).all():
            return self.shares
        of_parity = self._terms_of_parity()
        # Pairs of groups that are adjusted one by one need not be the same pairs under parity.
        if any(_key(terms) not in of_parity for terms in self.terms):
            return self.shares
        by_attribute = []
        for attribute, terms in enumerate(self.terms):
            cells = Cells(of_parity[_key(terms)])
            own = self.attribute_of_cell == attribute
            positions = cells.position(terms.level[self.stratum[own]], self.group[own])
            # Signed shares can leave a whole group unreadable. The cell then stands for itself.
            is_absent = positions == cells.size
            positions[is_absent] += np.flatnonzero(own)[is_absent]
            by_attribute.append(sparse.vstack([cells.shares(), self.shares], "csr")[positions])
        return sparse.vstack(by_attribute, "csr")

    def _terms_of_parity(self) -> dict[tuple[Hashable, ...], Terms]:
        """Return the terms that ignore the outcome, each under its `_key`."""
        problem = self._problem
        assert problem.encoded is not None
        of_means = self.terms[0].least_squares is None
        with held_warnings():
            terms = make_terms(problem.encoded, NO_STRATA, None, problem.weights, of_means=of_means)
        return {_key(part): part for each in terms for part in each.parts}

    @cached_property
    def error_of_whole_groups(self) -> np.ndarray:
        """For each pair, the standard error of a gap between its whole groups, over its own."""
        squares = self.whole_groups.power(2).sum(axis=1)
        whole = squares[self.ahead] + squares[self.behind]
        own = self._squares[self.ahead] + self._squares[self.behind]
        return np.sqrt(whole / own)

    def errors(
        self, variances: np.ndarray, inflation: np.ndarray, factors: np.ndarray
    ) -> np.ndarray:
        """Return the standard error of each pair's gap, in which its two cells have these factors.

        `variances` has the variance of one row of each cell, and `inflation` is as the method of
        that name returns it.
        """
        # A small cell can show no variance by chance, so half of it comes from its stratum.
        sizes = 1 / self._squares
        weights = sizes / np.bincount(self._family, sizes)[self._family]
        averaging = sparse.csr_array((weights, (self._family, np.arange(len(sizes)))))
        pooled = (averaging @ variances)[self._family]
        deviations = np.sqrt(inflation * (variances + pooled) / 2)

        ahead, behind = factors[..., None] * deviations[[self.ahead, self.behind]]
        of_ahead = self._squares[self.ahead, None] * ahead**2
        of_behind = self._squares[self.behind, None] * behind**2
        shared = self._products[:, None] * ahead * behind  # of estimated or adjusted groups
        return np.sqrt(np.abs(of_ahead + of_behind - 2 * shared))

    def inflation(self, values: np.ndarray) -> np.ndarray:
        """Return how much the variance of each cell's mean grows as a person's rows are alike."""
        if self._people is None:
            return np.ones(len(self._squares))
        values = values.astype(float)
        means = self.shares @ values
        masses = self._by_person(np.ones(len(values)))
        deviations = self._by_person(values) - masses * means[:, None]
        by_person = deviations.power(2).sum(axis=1)
        squares = self.shares.power(2)
        by_row = squares @ values**2 - 2 * means * (squares @ values) + means**2 * self._squares
        return np.maximum(by_person / np.where(by_row > 0, by_row, np.inf), 1)

    def _by_person(self, values: np.ndarray) -> sparse.csr_array:
        """Sum each person's shares of each cell, times the values."""
        return self.shares @ sparse.csr_array((values, (np.arange(len(values)), self._people)))


def _key(terms: Terms) -> tuple[Hashable, ...]:
    """Return what identifies some terms: the name of their attribute, and their groups."""
    return terms.attribute.name, *terms.attribute.labels


def rates_of(shares: sparse.csr_array, values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Return the share of each cell that lies above each of the falling cut-offs."""
    n_cells = shares.shape[0]
    n_bins = len(cuts) + 1
    n_missed = np.searchsorted(-cuts, -values, side="right")  # the cut-offs that a row is not above
    keys = np.repeat(n_bins * np.arange(n_cells), np.diff(shares.indptr))
    histograms = np.bincount(keys + n_missed[shares.indices], shares.data, n_cells * n_bins)
    return histograms.reshape(-1, n_bins).cumsum(axis=1)[:, :-1]


def _ordered_pairs(cells: Cells, is_one_sided: bool) -> np.ndarray:
    """Return two rows: each pair's cell that may not be far ahead, and then its other cell."""
    if cells.reference is None:
        families = np.split(np.arange(cells.size), np.flatnonzero(np.diff(cells.family)) + 1)
        pairs = np.hstack([np.reshape(np.meshgrid(each, each), (2, -1)) for each in families])
    else:
        pairs = np.array([cells.reference, np.arange(cells.size)])
        if not is_one_sided:
            pairs = np.hstack([pairs, pairs[::-1]])
    return pairs[:, pairs[0] != pairs[1]]
