"""Every comparison, in training and in metrics, comes down to terms.

A *term* is two weighted samples of rows whose scores should match, and the weight of their
distance. A *stratum* is a set of rows among which groups are compared: one of the criterion's
strata within one control level. A *cell* is one group within one stratum, and a term pairs two
cells of a stratum. The terms of an attribute are held together as codes, so that 256 groups never
become 32,640 arrays.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fairipm._data.balance import BalanceCheck
from fairipm._data.groups import Attribute
from fairipm._data.proxies import weak_groups
from fairipm._data.regression import Adjustment
from fairipm._data.strata import ALL_ROWS

# A cell of fewer rows than this is mostly noise.
SMALL_CELL = 10


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The terms of one attribute. Tables have the shape (strata, groups).

    The penalty of an attribute is `Σ share[s] * (the mean of D² over the pairs of stratum s)`.
    """

    attribute: Attribute
    weights: np.ndarray | None  # each row's sample weight
    stratum: np.ndarray  # each row's, or -1 if the criterion ignores the row
    # (rows, groups), in place of 0/1 indicators if groups are estimated or adjusted. It is signed.
    membership: np.ndarray | None
    adjustment: Adjustment | None = None
    unadjusted: "Terms | None" = None  # the same cells with their own rows, if these are adjusted
    # If these are adjusted for rates and distances, the same cells as adjusted for means.
    least_squares: "Terms | None" = None
    balance: BalanceCheck | None = None
    obstacle: str | None = None  # why no rate can be adjusted, if that is so
    # Rates are adjusted for two groups at a time. With more, this has the terms of each pair.
    by_pair: tuple["Terms", ...] = ()
    people: np.ndarray | None = None  # whose row each is, as codes, if some have several
    stratum_names: list[str]
    short_names: list[str]  # of the strata, for messages and pages
    level: np.ndarray  # each stratum's control level
    level_mass: np.ndarray  # each control level's total weight
    min_size: float  # in rows

    @property
    def n_groups(self) -> int:
        return len(self.attribute.labels)

    @property
    def block(self) -> np.ndarray:
        """Each row's control level within its stratum of the criterion, as one code from 0."""
        if self.adjustment is None:
            return np.maximum(self.stratum, 0)
        return self.adjustment.residuals.block

    @cached_property
    def size(self) -> np.ndarray:
        """Each cell's number of rows, or their expected number."""
        return self.totals(None, self.attribute.probabilities)

    @cached_property
    def mass(self) -> np.ndarray:
        """Each cell's total weight, by which its rows' weights are divided to sum to 1."""
        if self.weights is None and self.membership is None:
            return self.size
        return self.totals(self.weights, self.membership)

    @cached_property
    def effective_size(self) -> np.ndarray:
        """The number of equally weighted rows that would give a cell's CDF the same noise."""
        if self.weights is None and self.membership is None:
            return self.size
        squared_weights = None if self.weights is None else self.weights**2
        squared_membership = None if self.membership is None else self.membership**2
        squares = self.totals(squared_weights, squared_membership)
        return np.divide(self.mass**2, squares, out=np.zeros_like(squares), where=squares > 0)

    @cached_property
    def n_people(self) -> np.ndarray:
        """Each cell's number of people, or their expected number."""
        if self.people is None:
            return self.size
        # A person's rows in one cell count as 1 together. If groups are estimated, a row is in no
        # one cell, and so the person's rows in one stratum do.
        place = self.cells if self.attribute.probabilities is None else self.stratum
        person_in_place = (place + 1) * (self.people.max() + 1) + self.people
        _, codes, n_rows = np.unique(person_in_place, return_inverse=True, return_counts=True)
        return self.totals(1 / n_rows[codes], self.attribute.probabilities).round(6)

    def is_unbalanced(self, values: np.ndarray, rows: np.ndarray) -> bool:
        """Tell whether the controls still explain a gap in these values, of one stratum's rows."""
        if self.obstacle is not None:
            return True
        return self.balance is not None and self.balance.fails(values, rows)

    @property
    def has_ratios(self) -> bool:
        """Whether there are rates to divide. Over two groups adjusted together have only gaps."""
        return self.adjustment is None or self.n_groups == 2

    @property
    def parts(self) -> tuple["Terms", ...]:
        """The terms that are really compared: those of each pair, or else these."""
        return self.by_pair or (self,)

    @cached_property
    def is_uneven(self) -> np.ndarray:
        """Flag the cells whose rows differ in weight."""
        return self.effective_size < self.size * (1 - 1e-9)

    @cached_property
    def set_aside(self) -> np.ndarray:
        """Flag the cells that are under `min_size`."""
        return self.size < self.min_size

    @property
    def populated(self) -> np.ndarray:
        """Flag the cells that may hold rows, and are not set aside."""
        return (self.size > 0) & ~self.set_aside

    @cached_property
    def usable(self) -> np.ndarray:
        """Flag the cells that could be compared, if their stratum has another."""
        return self.populated & (self.mass > 0)

    @cached_property
    def compared(self) -> np.ndarray:
        """Flag the cells that are in some term."""
        usable = self.usable
        if self.attribute.reference is not None:
            usable = usable & usable[:, [self.attribute.reference]]
        return usable & (usable.sum(axis=1, keepdims=True) > 1)

    @cached_property
    def weak(self) -> np.ndarray:
        """Flag the compared cells that the probabilities say almost nothing about.

        Each stratum is judged alone, since a proxy made from places says nothing within one place.
        """
        weak = np.zeros_like(self.compared)
        probabilities = self.attribute.probabilities
        if probabilities is not None:
            for stratum, rows in self.rows_by_stratum():
                weights = None if self.weights is None else self.weights[rows]
                weak[stratum] = weak_groups(probabilities[rows], weights)
        return weak & self.compared

    @cached_property
    def unreadable(self) -> np.ndarray:
        """Flag the cells that may hold rows, but whose signed weights sum to nothing or less."""
        return self.populated & (self.mass <= 0)

    @cached_property
    def is_partial(self) -> bool:
        """Whether the rows cannot answer all that the criterion asks, so that any gap may hide.

        Every group must be compared within each of the criterion's strata, unless it is set aside.
        """
        shape = len(self.level_mass), -1, self.n_groups
        compared = self.compared.reshape(shape).max(axis=0)
        is_excused = self.set_aside.reshape(shape).all(axis=0)
        is_covered = compared.any(axis=1).all() and (compared | is_excused).all()
        return bool(self.unreadable.any() or not is_covered)

    @cached_property
    def n_compared(self) -> np.ndarray:
        """Count each cell's rows that are compared. Adjusted ones must share a level to be."""
        if self.adjustment is None:
            return self.size * self.compared
        n_shared = self.totals(self.in_shared_level.astype(float), self.attribute.probabilities)
        return n_shared * self.compared

    @cached_property
    def in_shared_level(self) -> np.ndarray:
        """If groups are adjusted, flag the rows that count and whose level holds another group."""
        if self.adjustment is None:
            return np.ones(len(self.stratum), dtype=bool)
        weights = self.adjustment.residuals.weights
        masses = [np.bincount(self.block, weights * each) for each in self.indicators().T]
        is_shared = np.count_nonzero(masses, axis=0) > 1
        return (weights > 0) & is_shared[self.block]

    @cached_property
    def share(self) -> np.ndarray:
        """Each stratum's weight: its level's share of the rows, split evenly over its strata."""
        active = self.compared.any(axis=1)
        n_active = np.bincount(self.level, active)[self.level]
        share = active * self.level_mass[self.level] / np.maximum(n_active, 1)
        return share / share.sum()

    @cached_property
    def cells(self) -> np.ndarray:
        """Each row's `stratum * n_groups + group`, or -1. Estimated groups have no use for this."""
        return cell_codes(self.stratum, self.attribute)

    def pairs(self, stratum: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the groups on either side of a stratum's terms. A reference comes second."""
        groups = np.flatnonzero(self.compared[stratum])
        reference = self.attribute.reference
        if reference is None:
            first, second = np.triu_indices(len(groups), 1)
            return groups[first], groups[second]
        others = groups[groups != reference]
        return others, np.full(len(others), reference)

    def rows_by_stratum(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each stratum that has terms, and the rows that are in them."""
        n_rows = len(self.stratum)
        if len(self.size) == 1 and self.size[self.compared].sum() == n_rows:
            yield 0, np.arange(n_rows)
            return
        stratum = np.where(self.attribute.codes < 0, -1, self.stratum)
        if self.attribute.probabilities is None:
            # The last entry serves cell -1.
            is_compared = np.append(self.compared, False)[self.cells]
            stratum = np.where(is_compared, stratum, -1)
        for index, rows in self.split_by_stratum(stratum):
            if self.compared[index].any():
                yield index, rows

    def split_by_stratum(self, stratum: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each value of `stratum` but -1, and the positions that hold it."""
        counts = np.bincount(stratum + 1)
        # NumPy sorts narrow integers in linear time.
        keys = stratum.astype(np.min_scalar_type(-len(counts)))
        order = np.argsort(keys, kind="stable")
        pieces = np.split(order, np.cumsum(counts))[1:]
        return ((int(index), pieces[index]) for index in np.flatnonzero(counts[1:]))

    def totals(self, values: np.ndarray | None, membership: np.ndarray | None) -> np.ndarray:
        """Sum the rows' values, or count the rows, in each cell."""
        # Codes are shifted by one, so that the rows of code -1 fall in a first bin that is dropped.
        n_strata = len(self.stratum_names)
        if membership is None:
            sums = np.bincount(self.cells + 1, values, n_strata * self.n_groups + 1)
            return sums[1:].reshape(n_strata, self.n_groups).astype(float)
        weighted = membership if values is None else membership * values[:, None]
        by_group = [np.bincount(self.stratum + 1, each, n_strata + 1)[1:] for each in weighted.T]
        return np.transpose(by_group)

    def cell_name(self, stratum: int | np.integer, group: int | np.integer) -> str:
        return cell_name(self.short_names[stratum], self.attribute.labels[group])

    def chance_of(self, group: int | np.integer) -> np.ndarray:
        """Return each row's chance of being in a group, which is 0 or 1 if its group is known."""
        if self.attribute.probabilities is not None:
            return self.attribute.probabilities[:, group]
        return (self.attribute.codes == group).astype(float)

    def indicators(self) -> np.ndarray:
        """Return each row's chance of being in each group, in the shape (rows, groups)."""
        return np.column_stack([self.chance_of(group) for group in range(self.n_groups)])


def cell_codes(stratum: np.ndarray, attribute: Attribute) -> np.ndarray:
    """Return each row's `stratum * n_groups + group`, or -1 if it has no stratum or no group."""
    if not stratum.any():
        return attribute.codes
    cells = stratum * len(attribute.labels) + attribute.codes
    return np.where((stratum < 0) | (attribute.codes < 0), -1, cells)


def cell_name(stratum: str, group: object) -> str:
    if stratum == ALL_ROWS:
        return f"group {group!r}"
    return f"group {group!r} where {stratum}"


class NothingToCompare(ValueError):
    """No stratum holds two groups, as can happen in a small part of the rows."""
