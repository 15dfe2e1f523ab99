"""Gaps between the groups' means: the metric, and intervals for anything linear in the rows."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fairipm._data.checks import check_option
from fairipm.metrics._distances import Gap
from fairipm.metrics._measures import Grid, Measure, Pairs, Statistic
from fairipm.metrics._panel import Panel
from fairipm.metrics._target_type import Needs


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def interval(value: float, influence: np.ndarray, risk: float) -> Estimate:
    """Return limits that each fail with about this chance, given each row's part in the error.

    It is Student's interval with a robust variance. The degrees of freedom fall when a few rows
    carry the variance, and the limit on the side of a long tail moves out by Johnson's term.
    """
    scale = np.abs(influence).max(initial=0)
    if not scale > 0:
        return Estimate(value, value - scale, value + scale)
    squares = (influence / scale) ** 2
    variance = squares.sum()
    quantile = -stdtrit(2 * variance**2 / (squares @ squares), risk)
    skewness = squares @ influence / scale / variance**1.5
    tail = np.clip(skewness * (2 * quantile**2 + 1) / 6, -quantile, quantile)
    error = scale * np.sqrt(variance)
    return Estimate(
        value, value - error * (quantile - min(tail, 0)), value + error * (quantile + max(tail, 0))
    )


def typical_size(values: np.ndarray) -> float:
    """Return the size of the value in which a unit of their sum of squares lies, on average."""
    scale = np.abs(values).max(initial=0)
    if not scale > 0:
        return 0.0
    squares = (values / scale) ** 2
    return float(scale * np.sqrt(squares @ squares / squares.sum()))


def with_unseen_row(influence: np.ndarray, size: float) -> np.ndarray:
    """Allow for one more row, since a small group may show none of the rare, large values."""
    return np.append(influence, np.array([size, -size]) / np.sqrt(2))


class GroupMeans:
    """The means of some values of a panel's rows. Groups go by their position in the panel."""

    def __init__(self, panel: Panel, values: np.ndarray) -> None:
        self._panel, self._values = panel, values
        if panel.terms.membership is None:
            self.means = np.bincount(panel.members, panel.shares * values)
        else:
            self.means = panel.shares @ values

    @cached_property
    def own(self) -> np.ndarray:
        """The means of the groups' own rows, with no adjustment for controls."""
        panel, plain = self._panel, self._panel.terms.unadjusted
        if plain is None:
            return self.means
        members = plain.indicators() if plain.membership is None else plain.membership
        weights = members[panel.rows][:, panel.groups].T
        weights = weights if panel.weights is None else weights * panel.weights
        return weights @ self._values / weights.sum(axis=1)

    def gap(self, group: int, other: int, risk: float) -> Estimate:
        value = self.means[group] - self.means[other]
        return interval(value, self.influence(group, other), risk)

    def relative_gap(self, group: int, base: int, risk: float) -> Estimate:
        value = (self.means[group] - self.means[base]) / self.own[base]
        return interval(value, self.influence(group, base, 1 + value) / self.own[base], risk)

    def influence(self, group: int, other: int, times: float = 1.0) -> np.ndarray:
        """Return the rows' parts in the error of one mean, less `times` that of the other."""
        (first, first_share), (second, second_share) = self._errors(group), self._errors(other)
        if self._panel.terms.membership is None:
            influence = np.concatenate([first, -times * second])
        else:
            influence = first - times * second
        return with_unseen_row(influence, np.hypot(first_share, second_share) * self._typical)

    def _errors(self, group: int) -> tuple[np.ndarray, float]:
        """Return the rows' parts in the error of a group's mean, and a typical row's share."""
        panel = self._panel
        if panel.terms.membership is None:
            shares = panel.shares[panel.by_group[group]]
            errors = shares * self._residuals[panel.by_group[group]]
        elif panel.terms.adjustment is None:
            shares = panel.shares[group]
            errors = shares * (self._values - self.means[group])
        else:
            shares = panel.shares[group]
            errors = shares * self._residuals
        return errors, typical_size(shares)

    @cached_property
    def _residuals(self) -> np.ndarray:
        """Each row's distance from its fitted value, widened for its own pull on that (HC2)."""
        panel, adjustment = self._panel, self._panel.terms.adjustment
        if panel.terms.membership is None:
            residuals, leverage = self._values - self.means[panel.members], panel.shares
        else:
            indicators = panel.terms.indicators()[panel.rows][:, panel.groups]
            residuals = self._values - indicators @ self.means
            leverage = np.abs(panel.shares).max(axis=0)
        if adjustment is not None:
            blocks, weights = adjustment.block[panel.rows], adjustment.weights[panel.rows]
            share_of_block = weights / np.bincount(blocks, weights)[blocks]
            residuals = residuals - np.bincount(blocks, share_of_block * residuals)[blocks]
            leverage = leverage + share_of_block
        return residuals / np.sqrt(1 - np.minimum(leverage, 0.9))

    @cached_property
    def _typical(self) -> float:
        return typical_size(self._residuals)


class MeanGap(Statistic):
    def __init__(self, panel: Panel, relative: bool) -> None:
        self.means = GroupMeans(panel, panel.values)
        self._has_reference = panel.reference is not None
        self._relative = relative
        if relative and (self.divisors(*panel.pairs) <= 0).any():
            raise ValueError(
                "relative=True divides by a group's mean score, but that is not above 0 among "
                f"{panel.terms.short_names[panel.stratum]}. Use relative=False."
            )

    def base(self, first: np.ndarray | int, second: np.ndarray | int) -> np.ndarray:
        """Return the group of each pair by whose mean a relative gap is divided."""
        is_second = self._has_reference | (self.means.means[second] >= self.means.means[first])
        return np.where(is_second, second, first)

    def divisors(self, first: np.ndarray | int, second: np.ndarray | int) -> np.ndarray:
        return self.means.own[self.base(first, second)] if self._relative else np.ones(())

    def exact(self, panel: Panel, pair: tuple[int, int], gap: Gap) -> float:
        return float(
            abs(self.means.means[pair[0]] - self.means.means[pair[1]]) / self.divisors(*pair)
        )

    def on_grid(self, cdfs: np.ndarray, grid: Grid, pairs: Pairs) -> np.ndarray:
        means = grid.means(cdfs)
        return np.abs(means[:, pairs[0]] - means[:, pairs[1]]) / self.divisors(*pairs)

    def limits(self, first: int, second: int, risk: float) -> Estimate:
        """Return the signed gap of a pair, with limits that each fail with this chance."""
        base = int(self.base(first, second))
        estimate = self.means.relative_gap if self._relative else self.means.gap
        return estimate(first + second - base, base, risk)


def mean(relative: bool = False) -> Measure:
    check_option("relative", relative, (True, False))

    def chance(panel: Panel) -> float:
        divisors = MeanGap(panel, relative).divisors(*panel.pairs)
        return 0.8 * panel.values.std() * (panel.noise / divisors).max()

    return Measure(
        statistics=lambda comparison: [MeanGap(panel, relative) for panel in comparison.panels],
        needs=Needs(units=True),
        chance=chance,
    )
