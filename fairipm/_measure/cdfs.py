"""The one owner of the groups' CDFs, which gives every cut-off, rate, gap and ratio."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fairipm._data.people import by_person
from fairipm._data.terms import Terms

_RATES_AT_ONCE = 2**22  # This limits the memory of the search for the worst cut.
# An estimated rate is impossible if it lies outside [0, 1] by this many standard errors, or by
# this distance, whichever is less.
_IMPOSSIBLE_ERRORS = 4
_IMPOSSIBLE_DISTANCE = 0.15


class NobodySelected(ValueError):
    """No ratio exists. A search passes over such a candidate."""


class Cuts(NamedTuple):
    """Every cut from `low` to `high`. A cut parts the values at or below it from those above."""

    low: float
    high: float
    favorable: str

    def among(self, values: np.ndarray) -> np.ndarray:
        """Return the cuts at which the rates among these values can differ."""
        return np.append(self.low, values[(self.low < values) & (values <= self.high)])

    def only(self, cut: float) -> "Cuts":
        return Cuts(cut, cut, self.favorable)

    def selects(self, values: np.ndarray) -> np.ndarray:
        """Flag the values that get the favourable outcome at the most lenient cut."""
        return values <= self.high if self.favorable == "low" else values > self.low

    def rates(self, cdf: np.ndarray) -> np.ndarray:
        """Turn the shares at or below cuts, or flags of the rows there, into favourable rates."""
        rates = 1.0 * cdf if self.favorable == "low" else 1.0 - cdf
        rates = np.clip(rates, 0, 1)
        return np.where(rates < 1e-14, 0, rates)  # A sum of shares can fall short of 1.


def cut_at(
    values: np.ndarray, weights: np.ndarray | None, rates: ArrayLike, favorable: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the strictest cut that selects at least each share, and the share that it does.

    Tied rows stay together.
    """
    sign = 1 if favorable == "low" else -1
    if weights is None or not np.ptp(weights):  # Counting needs only a sort, and is far faster.
        distinct, masses = np.unique(sign * values, return_counts=True)
    else:
        distinct, index = np.unique(sign * values, return_inverse=True)
        masses = np.bincount(index, weights)
    selected = np.cumsum(masses)
    selected = selected / selected[-1]
    # A share that falls short of a rate only by rounding has reached it.
    last = np.searchsorted(selected, np.multiply(rates, 1 - 1e-12))
    if favorable == "low":
        return distinct[last], selected[last]
    return np.nextafter(-distinct[last], -np.inf), selected[last]


def shortfall(rate: np.ndarray, other: np.ndarray, to_reference: bool) -> np.ndarray:
    """Return 1 minus the ratio to the other rate if it is the reference's, else to the higher."""
    top = np.maximum(rate, other)
    bottom = rate if to_reference else np.minimum(rate, other)
    return 1 - np.divide(bottom, top, out=np.ones_like(top), where=top > 0)


class Sample(NamedTuple):
    """One group's values, and their CDF."""

    values: np.ndarray  # sorted
    cdf: np.ndarray  # cdf[i] is the share of the weight in the first i values

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None) -> "Sample":
        cdf = np.arange(len(values) + 1.0) if weights is None else np.append(0, np.cumsum(weights))
        return cls(values, cdf / cdf[-1])

    def at(self, points: Any) -> np.ndarray:
        """Return the share of the weight at or below each point."""
        return self.cdf[np.searchsorted(self.values, points, side="right")]


class Gap(NamedTuple):
    """The difference between two samples' CDFs, as a step function."""

    points: np.ndarray  # the distinct values of two samples, sorted
    height: np.ndarray  # F_a - F_b, from each point up to the next


@dataclass(frozen=True, kw_only=True)
class Panel:
    """One quantity in one stratum, whose distribution must not depend on one attribute."""

    terms: Terms
    attribute: int
    stratum: int
    column: int
    is_only_column: bool
    rows: np.ndarray
    values: np.ndarray
    title: str

    @cached_property
    def weights(self) -> np.ndarray | None:
        return None if self.terms.weights is None else take(self.terms.weights, self.rows)

    @cached_property
    def people(self) -> np.ndarray | None:
        """Whose row each is, if some people have several."""
        return None if self.terms.people is None else take(self.terms.people, self.rows)

    @cached_property
    def effective_people(self) -> np.ndarray:
        """Each group's effective size if all the rows of a person were alike."""
        if self.people is None:
            return self.terms.effective_size[self.stratum, self.groups]
        sizes = []
        for group in range(len(self.groups)):
            shares = by_person(self.shares_of([group])[0], self.people)
            sizes.append(1 / np.sum(shares**2))
        return np.array(sizes)

    @cached_property
    def for_means(self) -> "Panel":
        """The same rows, with the groups adjusted by least squares if they are adjusted at all."""
        least_squares = self.terms.least_squares
        return self if least_squares is None else replace(self, terms=least_squares)

    @cached_property
    def is_unbalanced(self) -> bool:
        return self.terms.is_unbalanced(self.values, self.rows)

    @cached_property
    def groups(self) -> np.ndarray:
        """The groups that are compared. `pairs` and `samples` go by position in this."""
        return np.flatnonzero(self.terms.compared[self.stratum])

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the second group of each pair. A reference always comes second."""
        first, second = self.terms.pairs(self.stratum)
        return np.searchsorted(self.groups, first), np.searchsorted(self.groups, second)

    @property
    def reference(self) -> int | None:
        """The position of the grouping's reference, if it has one."""
        if self.terms.attribute.reference is None:
            return None
        _, second = self.pairs
        return int(second[0])

    @cached_property
    def members(self) -> np.ndarray:
        """Each row's position in `groups`. The groups must be known, and not estimated."""
        compared = self.terms.compared[self.stratum]
        codes = take(self.terms.attribute.codes, self.rows)
        if compared.all():
            return codes.astype(np.uint8)
        positions = np.cumsum(compared) - 1
        return positions[codes].astype(np.uint8)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each group's number of rows. The groups must be known, and not estimated."""
        return self.terms.size[self.stratum, self.groups].astype(int)

    @cached_property
    def by_group(self) -> list[np.ndarray]:
        """Each group's positions among the rows. The groups must be known, and not estimated."""
        stops = np.cumsum(self.sizes)
        return np.split(np.argsort(self.members, kind="stable"), stops[:-1])

    @cached_property
    def shares(self) -> np.ndarray:
        """Each row's share of its group or, if groups are estimated, of each: (groups, rows)."""
        mass = self.terms.mass[self.stratum, self.groups]
        weights = 1.0 if self.weights is None else self.weights
        if self.terms.membership is None:
            return weights / mass[self.members]
        return weights * self.terms.membership[self.rows][:, self.groups].T / mass[:, None]

    @cached_property
    def samples(self) -> list[Sample]:
        if self.terms.membership is not None:
            order = np.argsort(self.values)
            return [Sample.of(self.values[order], share[order]) for share in self.shares]
        samples = []
        for index in self.by_group:
            if self.weights is None:
                samples.append(Sample.of(np.sort(self.values[index]), None))
            else:
                index = index[np.argsort(self.values[index])]
                samples.append(Sample.of(self.values[index], self.weights[index]))
        return samples

    def gap(self, first: int, second: int) -> Gap:
        """Return the first group's CDF less the second's."""
        a = self.samples[first]
        b = self.samples[second]
        points = np.concatenate([a.values, b.values])
        order = np.argsort(points, kind="stable")  # On two sorted runs, this is a linear merge.
        points = points[order]
        n_a = np.cumsum(order < len(a.values))
        n_b = np.arange(1, len(points) + 1) - n_a
        last_of_tie = np.append(points[1:] != points[:-1], True)
        if not last_of_tie.all():
            points = points[last_of_tie]
            n_a = n_a[last_of_tie]
            n_b = n_b[last_of_tie]
        return Gap(points, a.cdf[n_a] - b.cdf[n_b])

    def rates(self, cuts: Cuts, at: Any = None, groups: Iterable[int] | None = None) -> np.ndarray:
        """Return each group's favourable rate at some cuts, or else at the only one."""
        samples = self.samples if groups is None else [self.samples[k] for k in groups]
        if at is None:
            at = cuts.low
        return cuts.rates(np.array([sample.at(at) for sample in samples]))

    def ratios(self, cuts: Cuts, at: np.ndarray, groups: Iterable[int] | None = None) -> np.ndarray:
        """Return each group's rate over the reference's, or over the highest: (groups, len(at))."""
        rates = self.rates(cuts, at, groups)
        base = rates.max(0) if self.reference is None else self.rates(cuts, at, [self.reference])
        return rates / np.where(base > 0, base, np.nan)

    def worst_cut(self, cuts: Cuts, by_gap: bool = False) -> Cuts:
        """Narrow a range to the one cut with the lowest ratio, or the largest gap."""

        def equality(at: np.ndarray) -> np.ndarray:
            if not by_gap:
                return self.ratios(cuts, at).min(axis=0)
            rates = self.rates(cuts, at)
            if self.reference is None:
                return -np.ptp(rates, axis=0)
            return -np.abs(rates - rates[self.reference]).max(axis=0)

        at = cuts.among(np.unique(self.values))
        pieces = np.array_split(at, 1 + len(at) * len(self.groups) // _RATES_AT_ONCE)
        equalities = np.concatenate([equality(piece) for piece in pieces])
        # A cut with no ratio counts as more equal than any other.
        return cuts.only(at[np.nan_to_num(equalities, nan=2).argmin()])

    def shares_of(self, groups: list[int]) -> np.ndarray:
        """Return every row's share of each of these groups, of whatever kind: (groups, rows)."""
        if self.terms.membership is not None:
            return self.shares[groups]
        return np.where(self.members == np.array(groups)[:, None], self.shares, 0)

    @cached_property
    def noise(self) -> np.ndarray:
        """Each pair's `√(1/n_a + 1/n_b)`, with effective sizes, and allowing for shared rows."""
        first, second = self.pairs
        if self.terms.membership is None:
            variance = 1 / self.terms.effective_size[self.stratum, self.groups]
            return np.sqrt(variance[first] + variance[second])
        gram = self.shares @ self.shares.T
        variance = gram[first, first] + gram[second, second] - 2 * gram[first, second]
        return np.sqrt(np.maximum(variance, 1e-24))

    @cached_property
    def impossible(self) -> np.ndarray:
        """Flag the groups whose CDF, under the linear reading of a proxy, clearly leaves [0, 1]."""
        flags = np.zeros(len(self.groups), dtype=bool)
        if self.terms.attribute.probabilities is None or self.terms.adjustment is not None:
            return flags
        order = np.argsort(self.values)
        is_last_of_tie = np.append(np.diff(self.values[order]) > 0, True)
        for position, shares in enumerate(self.shares[:, order]):
            cdf = np.cumsum(shares)[is_last_of_tie]
            squares = np.cumsum(shares**2)[is_last_of_tie]
            falls_below_zero = _is_clearly_negative(cdf, squares)
            rises_above_one = _is_clearly_negative(cdf[-1] - cdf, squares[-1] - squares)
            flags[position] = falls_below_zero or rises_above_one
        return flags & ~self.terms.weak[self.stratum, self.groups]

    @property
    def doubtful(self) -> np.ndarray:
        """Flag the groups whose figures could be anything, for their proxy or their controls."""
        return self.terms.weak[self.stratum, self.groups] | self.impossible | self.is_unbalanced

    def label(self, position: int | np.integer) -> Any:
        return self.terms.attribute.labels[self.groups[position]]


def _is_clearly_negative(rates: np.ndarray, variances: np.ndarray) -> bool:
    """Tell whether any of these estimated rates lies further below 0 than noise explains."""
    allowed = np.minimum(_IMPOSSIBLE_ERRORS * np.sqrt(np.abs(variances)), _IMPOSSIBLE_DISTANCE)
    return bool((rates < -(allowed + 1e-9)).any())


def take(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Index by increasing positions, with no copy if they are all of them."""
    return values if len(rows) == len(values) else values[rows]
