"""The groups' samples of one quantity in one stratum."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fairipm._data.terms import Terms
from fairipm.metrics._distances import Sample, make_sample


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
    def groups(self) -> np.ndarray:
        """The groups that are compared. `pairs` and `samples` go by position in this."""
        return np.flatnonzero(self.terms.compared[self.stratum])

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        first, second = self.terms.pairs(self.stratum)
        return np.searchsorted(self.groups, first), np.searchsorted(self.groups, second)

    @property
    def reference(self) -> int | None:
        """The position of the grouping's reference, if it has one."""
        return None if self.terms.attribute.reference is None else int(self.pairs[1][0])

    @cached_property
    def members(self) -> np.ndarray:
        """Each row's position in `groups`. Not for estimated groups."""
        compared = self.terms.compared[self.stratum]
        codes = take(self.terms.attribute.codes, self.rows)
        return (codes if compared.all() else (np.cumsum(compared) - 1)[codes]).astype(np.uint8)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each group's number of rows. Not for estimated groups."""
        return self.terms.size[self.stratum, self.groups].astype(int)

    @cached_property
    def by_group(self) -> list[np.ndarray]:
        """Each group's positions among the rows. Not for estimated groups."""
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
            return [make_sample(self.values[order], share[order]) for share in self.shares]
        samples = []
        for index in self.by_group:
            if self.weights is None:
                values = self.values.take(index)
                values.sort()
                samples.append(make_sample(values, None))
            else:
                index = index[np.argsort(self.values[index])]
                samples.append(make_sample(self.values[index], self.weights[index]))
        return samples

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
            cdf, squares = np.cumsum(shares)[is_last_of_tie], np.cumsum(shares**2)[is_last_of_tie]
            for rate, variance in (cdf, squares), (cdf[-1] - cdf, squares[-1] - squares):
                allowed = np.minimum(4 * np.sqrt(np.abs(variance)), 0.15) + 1e-9
                flags[position] |= (rate < -allowed).any()
        return flags & ~self.terms.weak[self.stratum, self.groups]

    @property
    def doubtful(self) -> np.ndarray:
        """Flag the groups whose figures could be anything, because their proxy cannot be read."""
        return self.terms.weak[self.stratum, self.groups] | self.impossible

    def label(self, position: int | np.integer) -> Any:
        return self.terms.attribute.labels[self.groups[position]]


def take(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Index by increasing positions, with no copy if they are all of them."""
    return values if len(rows) == len(values) else values[rows]
