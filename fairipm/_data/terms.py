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
from itertools import compress

import numpy as np

from fairipm._core.warnings import warn
from fairipm._data.balance import BalanceCheck
from fairipm._data.groups import Attribute, EncodedGroups
from fairipm._data.proxies import WEAK, weak_groups
from fairipm._data.regression import Adjustment
from fairipm._data.strata import ALL_ROWS, Strata
from fairipm._input.checks import listed
from fairipm._input.labels import Labelled, label_text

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
        return self.adjustment.residuals.block if self.adjustment else np.maximum(self.stratum, 0)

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
        squares = self.totals(*(a if a is None else a**2 for a in (self.weights, self.membership)))
        return np.divide(self.mass**2, squares, out=np.zeros_like(squares), where=squares > 0)

    @cached_property
    def n_people(self) -> np.ndarray:
        """Each cell's number of people, or their expected number."""
        if self.people is None:
            return self.size
        is_known = self.attribute.probabilities is None
        place = (self.cells if is_known else self.stratum) + 1
        _, key, n_rows = np.unique(
            place * (self.people.max() + 1) + self.people, return_inverse=True, return_counts=True
        )
        return self.totals(1 / n_rows[key], self.attribute.probabilities).round(6)

    def is_unbalanced(self, values: np.ndarray, rows: np.ndarray) -> bool:
        """Tell whether the controls still explain a gap in these values, of one stratum's rows."""
        return bool(self.obstacle or (self.balance and self.balance.fails(values, rows)))

    @property
    def has_ratios(self) -> bool:
        """Over two groups that are adjusted together have gaps, but no rates to divide."""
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
        return self.size < self.min_size

    @cached_property
    def usable(self) -> np.ndarray:
        return (self.size > 0) & (self.mass > 0) & ~self.set_aside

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

        Stratum by stratum, since a proxy made from places says nothing within one place.
        """
        weak = np.zeros_like(self.compared)
        if (probabilities := self.attribute.probabilities) is not None:
            for stratum, rows in self.rows_by_stratum():
                weights = None if self.weights is None else self.weights[rows]
                weak[stratum] = weak_groups(probabilities[rows], weights)
        return weak & self.compared

    @cached_property
    def unreadable(self) -> np.ndarray:
        """Flag the cells that may hold rows, but whose signed weights sum to nothing or less."""
        return (self.size > 0) & (self.mass <= 0) & ~self.set_aside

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
        return self.totals(self.in_shared_level * 1.0, self.attribute.probabilities) * self.compared

    @cached_property
    def in_shared_level(self) -> np.ndarray:
        """If groups are adjusted, flag the rows that count and whose level holds another group."""
        if self.adjustment is None:
            return np.ones(len(self.stratum), dtype=bool)
        weights = self.adjustment.residuals.weights
        masses = [np.bincount(self.block, weights * each) for each in self.indicators().T]
        return (weights > 0) & (np.count_nonzero(masses, axis=0) > 1)[self.block]

    @cached_property
    def share(self) -> np.ndarray:
        """Each stratum's weight: its level's share of the rows, split evenly over its strata."""
        active = self.compared.any(axis=1)
        n_active = np.bincount(self.level, active)[self.level]
        share = active * self.level_mass[self.level] / np.maximum(n_active, 1)
        return share / share.sum()

    @cached_property
    def cells(self) -> np.ndarray:
        """Each row's `stratum * n_groups + group`, or -1. Not for estimated groups."""
        return cell_codes(self.stratum, self.attribute)

    def pairs(self, stratum: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the groups on either side of a stratum's terms. A reference comes second."""
        groups, reference = np.flatnonzero(self.compared[stratum]), self.attribute.reference
        if reference is None:
            first, second = np.triu_indices(len(groups), 1)
            return groups[first], groups[second]
        others = groups[groups != reference]
        return others, np.full(len(others), reference)

    def rows_by_stratum(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each stratum that has terms, and the rows that are in them."""
        if len(self.size) == 1 and self.size[self.compared].sum() == len(self.stratum):
            return iter([(0, np.arange(len(self.stratum)))])
        stratum = np.where(self.attribute.codes < 0, -1, self.stratum)
        if self.attribute.probabilities is None:
            stratum = np.where(np.append(self.compared, False)[self.cells], stratum, -1)
        return (each for each in self.split_by_stratum(stratum) if self.compared[each[0]].any())

    def split_by_stratum(self, stratum: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each value of `stratum` but -1, and the positions that hold it."""
        counts = np.bincount(stratum + 1)
        keys = stratum.astype(np.min_scalar_type(-len(counts)))  # which NumPy sorts in linear time
        order = np.argsort(keys, kind="stable")
        pieces = np.split(order, np.cumsum(counts))[1:]
        return ((int(index), pieces[index]) for index in np.flatnonzero(counts[1:]))

    def totals(self, values: np.ndarray | None, membership: np.ndarray | None) -> np.ndarray:
        """Sum the rows' values, or count the rows, in each cell."""
        shape = len(self.stratum_names), self.n_groups
        if membership is None:
            sums = np.bincount(self.cells + 1, values, shape[0] * shape[1] + 1)
            return sums[1:].reshape(shape).astype(float)
        columns = (membership if values is None else membership * values[:, None]).T
        return np.transpose([np.bincount(self.stratum + 1, c, shape[0] + 1)[1:] for c in columns])

    def cell_name(self, stratum: int | np.integer, group: int | np.integer) -> str:
        return cell_name(self.short_names[stratum], self.attribute.labels[group])

    def chance_of(self, group: int | np.integer) -> np.ndarray:
        """Return each row's chance of being in a group, which is 0 or 1 if its group is known."""
        if self.attribute.probabilities is not None:
            return self.attribute.probabilities[:, group]
        return (self.attribute.codes == group).astype(float)

    def indicators(self) -> np.ndarray:
        return np.column_stack([self.chance_of(group) for group in range(self.n_groups)])


def cell_codes(stratum: np.ndarray, attribute: Attribute) -> np.ndarray:
    """Return each row's `stratum * n_groups + group`, or -1 if it has no stratum or no group."""
    if not stratum.any():
        return attribute.codes
    cells = stratum * len(attribute.labels) + attribute.codes
    return np.where((stratum < 0) | (attribute.codes < 0), -1, cells)


def cell_name(stratum: str, group: object) -> str:
    return f"group {group!r}" + ("" if stratum == ALL_ROWS else f" where {stratum}")


class NothingToCompare(ValueError):
    """No stratum holds two groups, as can happen in a small part of the rows."""


def check_cells(terms: Terms, encoded: EncodedGroups, strata: Strata) -> None:
    of = f" of {terms.attribute.name!r}" if len(encoded.attributes) > 1 else ""
    if not terms.compared.any():
        raise _nothing_to_compare(terms, encoded, of)
    n_strata = len(strata.names)
    occurring = np.bincount(terms.stratum[terms.stratum >= 0] % n_strata, minlength=n_strata)
    with_groups = terms.size.reshape(-1, n_strata, terms.n_groups).sum(axis=(0, 2))
    if (lost := (occurring > 0) & (with_groups == 0)).any():
        raise NothingToCompare(
            f"The group{of} is missing in every row where {strata.short_names[lost.argmax()]}, so "
            "that part of the criterion cannot be measured. Find those rows' groups, or choose a "
            "criterion that does not need them."
        )
    if terms.weak.any():
        warn(
            f"The probabilities of {terms.attribute.name!r} say almost nothing about who is in "
            f"{named(terms, terms.weak)}: they explain under {WEAK:.0%} of the variance of "
            "membership. The true gap could be anything, whatever is measured. Use a better proxy, "
            "or merge that group with another."
        )
    if terms.unreadable.any() and terms.adjustment is not None:
        warn(
            f"No control level links {named(terms, terms.unreadable)}{of} to the other groups. "
            "Such a cell is left out, and its true gap could be anything. Use coarser "
            "control_features."
        )
    elif terms.unreadable.any():
        warn(
            f"The linear reading cannot estimate {named(terms, terms.unreadable)}{of}: the rows "
            "there are too few, or the probabilities depend on the stratum. Such a cell is left "
            "out, and its true gap could be anything. Use coarser strata, or "
            "Grouping(proxy='weighted')."
        )
    # A stratum with no rows at all is a class that did not occur, not a gap between groups.
    occurs = terms.size.sum(axis=1) > 0
    if encoded.controls is not None and terms.adjustment is None:
        occurs &= ~_lone_levels(terms, encoded.controls, occurs, of)[terms.level]
    _warn_of_gaps(terms, occurs, of)
    _warn_of_small_cells(terms, occurs, of)


def named(terms: Terms, cells: np.ndarray) -> str:
    """Name the first few of the flagged cells, of which there can be a million."""
    places = np.argwhere(cells)
    return listed([terms.cell_name(*cell) for cell in places[:6]], total=len(places))


def _nothing_to_compare(terms: Terms, encoded: EncodedGroups, of: str) -> NothingToCompare:
    remedies = {
        "choose another criterion": True,
        "lower min_size": (terms.set_aside & (terms.size > 0)).any(),
        "choose another reference": terms.attribute.reference is not None,
        "use coarser control_features": encoded.controls is not None,
    }
    return NothingToCompare(
        f"sensitive_features has only one group{of}, or none, with rows of positive weight among "
        f"{listed(terms.short_names)}, so there is nothing to compare. Pass rows from at least "
        f"two groups there, or {', or '.join(compress(remedies, remedies.values()))}."
    )


def _lone_levels(terms: Terms, controls: Labelled, occurs: np.ndarray, of: str) -> np.ndarray:
    """Flag the control levels that have rows but no term, and warn of them."""
    has_terms = np.bincount(terms.level, terms.compared.any(axis=1)) > 0
    lone = (np.bincount(terms.level, occurs) > 0) & ~has_terms
    if lone.any():
        labels = [label_text(controls.labels[k]) for k in np.flatnonzero(lone)]
        lack = f"two groups{of} to compare"
        if terms.attribute.reference is not None:
            lack = f"group{of} to compare with the reference"
        warn(
            f"{len(labels)} of the {len(lone)} control levels, with {lone[controls.codes].sum()} "
            f"rows, hold no {lack}: {listed(labels)}. They are left out, so the result says "
            "nothing about them."
        )
    return lone


def _warn_of_gaps(terms: Terms, occurs: np.ndarray, of: str) -> None:
    empty = (terms.size == 0) & ~terms.set_aside & occurs[:, None]
    if empty.any():
        warn(f"No rows for {named(terms, empty)}{of}. Such an empty cell is not compared.")
    if (reference := terms.attribute.reference) is not None:
        orphaned = ~terms.usable[:, reference] & terms.usable.any(axis=1) & occurs
        if names := [terms.short_names[k] for k in np.flatnonzero(orphaned)]:
            where = f"where {listed(names)}"
            warn(f"The reference{of} is absent or set aside {where}, so none is compared there.")


def _warn_of_small_cells(terms: Terms, occurs: np.ndarray, of: str) -> None:
    small = terms.usable & ~terms.weak & occurs[:, None]
    sizes = np.minimum(terms.effective_size, terms.n_people)
    places = np.argwhere(small & (sizes < SMALL_CELL * (1 - 1e-9)))
    names = []
    for cell in map(tuple, places[:6]):
        size, effective = terms.size[cell], terms.effective_size[cell]
        text = f"{size:.0f} rows"
        if terms.people is not None:
            text += f" of {terms.n_people[cell]:.0f} people"
        if round(size) != round(effective):
            text += f", whose weights give an effective size of {effective:.1f}"
        names.append(f"{terms.cell_name(*cell)} ({text})")
    if names:
        warn(
            f"Very few rows for {listed(names, total=len(places))}{of}. Such a small cell is used, "
            "but is mostly noise and can dominate the result; merge small groups, cap extreme "
            "weights, or set small cells aside with Grouping(min_size=...)."
        )
