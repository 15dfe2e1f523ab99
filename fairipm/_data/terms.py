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

from fairipm._data import proxies
from fairipm._data.checks import listed
from fairipm._data.groups import label_text
from fairipm._data.people import Attribute, People
from fairipm._data.strata import Strata
from fairipm._warnings import warn

SMALL_CELL = 10


class NothingToCompare(ValueError):
    """No stratum holds two groups, as can happen in a small part of the rows."""


@dataclass(frozen=True)
class Terms:
    """The terms of one attribute. Tables have the shape (strata, groups).

    The penalty of an attribute is `Σ share[s] * (the mean of D² over the pairs of stratum s)`.
    """

    attribute: Attribute
    weights: np.ndarray | None  # each row's sample weight
    stratum: np.ndarray  # each row's, or -1 if the criterion ignores the row
    # (rows, groups), in place of 0/1 indicators if the groups are estimated. It can be negative.
    membership: np.ndarray | None
    stratum_names: list[str]
    level: np.ndarray  # each stratum's control level
    level_mass: np.ndarray  # each control level's total weight
    min_size: float  # in rows

    @property
    def n_groups(self) -> int:
        return len(self.attribute.labels)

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
                weak[stratum] = proxies.weak_groups(probabilities[rows], weights)
        return weak & self.compared

    @cached_property
    def unreadable(self) -> np.ndarray:
        """Flag the cells that may hold rows, but whose signed weights sum to nothing or less."""
        return (self.size > 0) & (self.mass <= 0) & ~self.set_aside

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
        if self.membership is None:
            stratum = np.where(np.append(self.compared, False)[self.cells], stratum, -1)
        return (each for each in self.split_by_stratum(stratum) if self.compared[each[0]].any())

    def split_by_stratum(self, stratum: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each value of `stratum` but -1, and the positions that hold it."""
        counts = np.bincount(stratum + 1)
        keys = stratum.astype(np.min_scalar_type(-len(counts)))  # which NumPy sorts in linear time
        order = (
            np.argsort(keys, kind="stable") if counts.max() < len(keys) else np.arange(len(keys))
        )
        pieces = np.split(order, np.cumsum(counts))[1:]
        return ((int(index), pieces[index]) for index in np.flatnonzero(counts[1:]))

    def totals(self, values: np.ndarray | None, membership: np.ndarray | None) -> np.ndarray:
        """Sum the rows' values, or count the rows, in each cell."""
        shape = len(self.stratum_names), self.n_groups
        if membership is None:
            sums = np.bincount(self.cells + 1, values, shape[0] * shape[1] + 1)
            return sums[1:].reshape(shape).astype(float)
        columns = (membership if values is None else membership * values[:, None]).T
        return np.column_stack(
            [np.bincount(self.stratum + 1, c, shape[0] + 1)[1:] for c in columns]
        )

    def cell_name(self, stratum: int | np.integer, group: int | np.integer) -> str:
        return cell_name(self.stratum_names[stratum], self.attribute.labels[group])


def cell_codes(stratum: np.ndarray, attribute: Attribute) -> np.ndarray:
    """Return each row's `stratum * n_groups + group`, or -1 if it has no stratum or no group."""
    if not stratum.any():
        return attribute.codes
    cells = stratum * len(attribute.labels) + attribute.codes
    return np.where((stratum < 0) | (attribute.codes < 0), -1, cells)


def cell_name(stratum: str, group: object) -> str:
    return f"group {group!r}" + ("" if stratum == "all rows" else f" where {stratum}")


def make_terms(
    people: People, strata: Strata, target: np.ndarray | None, weights: np.ndarray | None
) -> list[Terms]:
    """Return each attribute's terms. Raise if one has none, and warn of cells that mislead."""
    n_rows = len(people.attributes[0].codes)
    stratum, names = strata.of_rows(target, n_rows), strata.names
    level, level_mass = np.zeros(len(names), dtype=int), np.ones(1)
    if people.controls is not None:
        codes, labels = people.controls
        stratum = np.where(stratum < 0, -1, codes * len(names) + stratum)
        level = np.repeat(np.arange(len(labels)), len(names))
        level_mass = np.bincount(codes, weights, len(labels)).astype(float)
        names = [_within(label_text(label), name) for label in labels for name in names]
    min_size = people.grouping.min_size
    min_size = min_size * n_rows * (1 - 1e-12) if min_size < 1 else min_size

    result = []
    for attribute in people.attributes:
        membership = None
        if (probabilities := attribute.probabilities) is not None and probabilities.any():
            membership = proxies.memberships(probabilities, weights, people.grouping.proxy)
        terms = Terms(attribute, weights, stratum, membership, names, level, level_mass, min_size)
        _check_cells(terms, people)
        result.append(terms)
    return result


def _within(level: str, name: str) -> str:
    return f"control = {level}" + ("" if name == "all rows" else f", {name}")


def _check_cells(terms: Terms, people: People) -> None:
    of = f" of {terms.attribute.name!r}" if len(people.attributes) > 1 else ""
    active = terms.compared.any(axis=1)
    if not active.any():
        causes = ["choose another criterion"]
        causes += ["lower min_size"] * bool((terms.set_aside & (terms.size > 0)).any())
        causes += ["choose another reference"] * (terms.attribute.reference is not None)
        causes += ["use coarser control_features"] * (people.controls is not None)
        raise NothingToCompare(
            f"sensitive_features has only one group{of}, or none, with rows of positive weight "
            f"among {listed(terms.stratum_names)}, so there is nothing to compare. Pass rows from "
            f"at least two groups there, or {', or '.join(causes)}."
        )

    def named(cells: np.ndarray) -> list[str]:
        return [terms.cell_name(*cell) for cell in np.argwhere(cells)]

    if weak := named(terms.weak):
        warn(
            f"The probabilities of {terms.attribute.name!r} say almost nothing about who is in "
            f"{listed(weak)}: they explain under {proxies.WEAK:.0%} of the variance of membership. "
            "The true gap could be anything, whatever is measured. Use a better proxy, or merge "
            "that group with another."
        )
    if unreadable := named(terms.unreadable):
        warn(
            f"The linear reading cannot estimate {listed(unreadable)}{of}: the rows there are too "
            "few, or the probabilities depend on the stratum. Such a cell is left out, and its "
            "true gap could be anything. Use coarser strata, or Grouping(proxy='weighted')."
        )
    reference = terms.attribute.reference
    # A stratum with no rows at all is a class that did not occur, not a gap between groups.
    occurs = terms.size.sum(axis=1) > 0
    if people.controls is not None:
        lone = (np.bincount(terms.level, occurs) > 0) & (np.bincount(terms.level, active) == 0)
        occurs &= ~lone[terms.level]
        if lone.any():
            labels = [label_text(people.controls.labels[k]) for k in np.flatnonzero(lone)]
            pair = "two groups" if reference is None else "group"
            against = "" if reference is None else " with the reference"
            warn(
                f"{len(labels)} of the {len(lone)} control levels, with "
                f"{lone[people.controls.codes].sum()} rows, hold no {pair}{of} to compare{against}"
                f": {listed(labels)}. They are left out, so the result says nothing about them."
            )
    if empty := named((terms.size == 0) & ~terms.set_aside & occurs[:, None]):
        warn(f"No rows for {listed(empty)}{of}. Such an empty cell is left out of the comparison.")
    if reference is not None:
        orphaned = ~terms.usable[:, reference] & terms.usable.any(axis=1) & occurs
        if names := [terms.stratum_names[k] for k in np.flatnonzero(orphaned)]:
            warn(
                f"The reference{of} is absent or set aside where {listed(names)}, so none is "
                "compared there."
            )
    small = terms.usable & ~terms.weak & occurs[:, None]
    small &= terms.effective_size < SMALL_CELL * (1 - 1e-9)
    if small.any():
        sizes = map(_size_text, terms.size[small], terms.effective_size[small])
        names = [f"{name} ({size})" for name, size in zip(named(small), sizes, strict=True)]
        warn(
            f"Very few rows for {listed(names)}{of}. Such a small cell is used, but is mostly "
            "noise and can dominate the result; merge small groups, cap extreme weights, or set "
            "small cells aside with Grouping(min_size=...)."
        )


def _size_text(size: float, effective: float) -> str:
    if round(size) == round(effective):
        return f"{size:.0f} rows"
    return f"{size:.0f} rows, whose weights give an effective size of {effective:.1f}"
