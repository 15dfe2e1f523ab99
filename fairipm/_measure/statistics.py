"""The exact unfairness of a comparison, and the metrics that are no distance: mean and ratio."""

import math
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fairipm._core.warnings import warn
from fairipm._data.adjusted import check_has_ratios
from fairipm._data.people import by_person
from fairipm._input.messages import listed
from fairipm._input.parameters import check_option
from fairipm._measure.cdfs import Cuts, Gap, NobodySelected, Panel, shortfall
from fairipm._measure.comparison import Comparison
from fairipm._measure.distances import (
    DISTANCES,
    Grid,
    Pairs,
    Statistic,
    StatisticMaker,
    pair_values,
    rate_gap,
    snapped,
)
from fairipm._measure.rule import Rule

_MANY_LEVELS = 10  # of the controls. With fewer, pooling them would remove little of the noise.
_MEAN_ABSOLUTE_NORMAL = 0.8  # the mean of |Z|, for a standard normal Z
_MEAN_KOLMOGOROV = 0.87  # the mean of Kolmogorov's distribution
MOST_LEVERAGE = 0.9  # This limits how far a residual is widened for its own pull on the fit.


def unfairness(comparison: Comparison) -> np.ndarray:
    """Return the value of the rule's metric for each attribute."""
    comparison.check_balance()
    panels = zip(comparison.panels, statistics_of(comparison), strict=True)
    worst = np.array([pair_values(panel, [statistic]).max() for panel, statistic in panels])
    # The linear reading of probabilities can overshoot what any two distributions can reach.
    values = comparison.by_attribute(np.minimum(worst, comparison.rule.ceiling))
    _warn_if_mostly_noise(comparison, values)
    return snapped(values)


def statistics_of(comparison: Comparison, rule: Rule | None = None) -> list[Statistic]:
    """Return the statistic of each panel, under the comparison's own rule or another metric's."""
    rule = rule or comparison.rule
    if not rule.needs.direction:
        make_statistic = statistic_maker(rule)
        return [make_statistic(panel) for panel in comparison.panels]
    cuts = comparison.cuts()
    _check_selected(comparison, cuts)
    if rule.metric == "ratio":
        return [Ratio(cuts, panel) for panel in comparison.panels]
    return [rate_gap(cuts) for _ in comparison.panels]


def statistic_maker(rule: Rule) -> StatisticMaker:
    """Check the keywords of any metric but the ratio, and return what makes its statistic."""
    keywords = {**rule.kind().keywords, **rule.metric_params}
    if rule.metric != "mean":
        return DISTANCES[rule.metric_name](**keywords)
    check_option("relative", keywords["relative"], (True, False))
    return partial(MeanGap, **keywords)


def _check_selected(comparison: Comparison, cuts: Cuts) -> None:
    """Refuse cuts that select nobody, and warn of those that make the rates trivially equal."""
    for index, name in enumerate(comparison.encoded.names):
        panels = [panel for panel in comparison.panels if panel.attribute == index]
        values = np.concatenate([panel.values for panel in panels])
        level = panels[0].terms.level
        selecting = {level[panel.stratum] for panel in panels if cuts.selects(panel.values).any()}
        if not selecting:
            raise NobodySelected(
                f"Nobody is selected among the rows compared by {name!r}, so their selection rates "
                f"say nothing. Check the cut-off, pos_label and favorable={cuts.favorable!r}."
            )
        if cuts.selects(values).all() and cuts.low == cuts.high and np.ptp(values):
            warn("Everybody is selected, so the rates cannot differ. Check the cut-off.")
        idle = [panel.title for panel in panels if level[panel.stratum] not in selecting]
        if idle and comparison.encoded.over_controls == "mean":
            warn(
                f"Nobody is selected where {listed(idle)}. The rates there are equal, so they "
                "count as 0 in the mean over control levels, and lower it."
            )


def _warn_if_mostly_noise(comparison: Comparison, values: np.ndarray) -> None:
    """Warn if chance alone explains over half of a mean gap over many control levels."""
    rule = comparison.rule
    n_levels = len(comparison.terms[0].level_mass)
    is_averaged = comparison.encoded.over_controls == "mean" and n_levels >= _MANY_LEVELS
    if not is_averaged or rule.metric not in ("kolmogorov", "mean") or rule.needs.direction:
        return
    by_panel = np.array([_by_chance(panel, rule) for panel in comparison.panels])
    chances = comparison.by_attribute(by_panel)
    for name, value, chance in zip(comparison.encoded.names, values, chances, strict=True):
        if chance > value / 2:
            warn(
                f"The mean gap of {name!r} over {n_levels} control levels, {value:.3g}, is mostly "
                f"noise: chance alone gives about {chance:.3g}, because unsigned gaps do not "
                "cancel. Pool the levels with Grouping(over_controls='adjusted')."
            )


def _by_chance(panel: Panel, rule: Rule) -> float:
    """Return about what a fair model shows on average, as a gap in means or in CDFs."""
    if rule.metric == "mean":
        divisors = MeanGap(panel, rule.metric_params.get("relative", False)).divisors(*panel.pairs)
        return _MEAN_ABSOLUTE_NORMAL * panel.values.std() * (panel.noise / divisors).max()
    if len(np.unique(panel.values)) <= 2:
        return _MEAN_ABSOLUTE_NORMAL * panel.values.std() * panel.noise.max()
    return _MEAN_KOLMOGOROV * panel.noise.max()


class Estimate(NamedTuple):
    """A value with its confidence *interval*, whose two ends are its *limits*."""

    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        return dict(zip(with_ends(name), self, strict=True))


def with_ends(name: str) -> list[str]:
    """Return the names of the columns for a value and its two limits."""
    return [name, f"{name}_low", f"{name}_high"]


def interval(value: float, influence: np.ndarray, risk: float) -> Estimate:
    """Return an interval whose limits each fail with about the chance `risk`.

    `influence` is each row's part in the error. The interval is Student's, with a robust variance.
    The degrees of freedom fall when a few rows carry the variance, and the limit on the side of a
    long tail moves out by Johnson's term.
    """
    scale = np.abs(influence).max(initial=0)
    if not scale > 0:
        return Estimate(value, value - scale, value + scale)
    squares = (influence / scale) ** 2
    variance = squares.sum()
    degrees_of_freedom = 2 * variance**2 / (squares @ squares)
    quantile = -stdtrit(degrees_of_freedom, risk)
    skewness = squares @ influence / scale / variance**1.5
    tail = np.clip(skewness * (2 * quantile**2 + 1) / 6, -quantile, quantile)
    error = scale * np.sqrt(variance)
    below = quantile - min(tail, 0)
    above = quantile + max(tail, 0)
    return Estimate(value, value - error * below, value + error * above)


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
        panel = panel.for_means
        self._panel = panel
        self._values = values
        if panel.terms.membership is None:
            self.means = np.bincount(panel.members, panel.shares * values)
        else:
            self.means = panel.shares @ values

    @cached_property
    def own(self) -> np.ndarray:
        """The means of the groups' own rows, with no adjustment for controls."""
        panel = self._panel
        plain = panel.terms.unadjusted
        if plain is None:
            return self.means
        members = plain.indicators() if plain.membership is None else plain.membership
        weights = members[panel.rows][:, panel.groups].T
        if panel.weights is not None:
            weights = weights * panel.weights
        return weights @ self._values / weights.sum(axis=1)

    def gap(self, group: int, other: int, risk: float) -> Estimate:
        """Return one group's mean less the other's, with limits that each fail at this risk."""
        value = self.means[group] - self.means[other]
        return interval(value, self.influence(group, other), risk)

    def relative_gap(self, group: int, base: int, risk: float) -> Estimate:
        """Return that gap as a share of the own mean of the group `base`."""
        value = (self.means[group] - self.means[base]) / self.own[base]
        return interval(value, self.influence(group, base, 1 + value) / self.own[base], risk)

    def influence(self, group: int, other: int, times: float = 1.0) -> np.ndarray:
        """Return the people's parts in the error of one mean, less `times` that of the other.

        If some have several rows, each person has the same position in every panel.
        """
        first_shares, first_errors = self._parts_of(group)
        second_shares, second_errors = self._parts_of(other)
        shares = self._difference(first_shares, second_shares, times)
        influence = self._difference(first_errors, second_errors, times)
        # A small group may show none of the rare, large values. So allow for one more person who
        # has one, but for no more than such values add to the variance on average.
        one_share = math.hypot(typical_size(first_shares), typical_size(second_shares))
        typical, on_average = self._sizes_of_residuals
        unseen = min(one_share * typical, float(np.linalg.norm(shares)) * on_average)
        return with_unseen_row(influence, unseen)

    def _difference(self, first: np.ndarray, second: np.ndarray, times: float) -> np.ndarray:
        """Return each person's part in one group's sum, less `times` their part in the other's."""
        second = -times * second
        are_apart = self._panel.people is None and self._panel.terms.membership is None
        return np.concatenate([first, second]) if are_apart else first + second

    def _by_person(self, values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        panel = self._panel
        if panel.people is None or panel.terms.people is None:
            return values
        return by_person(values, panel.people[rows], panel.terms.people.max() + 1)

    def _parts_of(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each person's share of a group, and their part in the error of its mean."""
        panel = self._panel
        if panel.terms.membership is None:
            rows = panel.by_group[group]
            shares = panel.shares[rows]
            errors = shares * self._residuals[rows]
            return self._by_person(shares, rows), self._by_person(errors, rows)
        shares = panel.shares[group]
        if panel.terms.adjustment is None:
            errors = shares * (self._values - self.means[group])
        else:
            errors = shares * self._residuals
        return self._by_person(shares), self._by_person(errors)

    @cached_property
    def _residuals(self) -> np.ndarray:
        """Each row's distance from its fitted value, widened for its person's pull on it (HC2)."""
        panel = self._panel
        adjustment = panel.terms.adjustment
        if panel.terms.membership is None:
            residuals = self._values - self.means[panel.members]
            leverage = panel.shares
        else:
            indicators = panel.terms.indicators()[panel.rows][:, panel.groups]
            residuals = self._values - indicators @ self.means
            leverage = np.abs(panel.shares).max(axis=0)
        if adjustment is not None:
            whole = np.zeros((len(panel.terms.stratum), 1))
            whole[panel.rows, 0] = residuals
            residuals = adjustment.residuals(whole)[panel.rows, 0]
            leverage = leverage + adjustment.residuals.leverage[panel.rows]
        if panel.people is not None:
            leverage = self._by_person(leverage)[panel.people]
        return residuals / np.sqrt(1 - np.minimum(leverage, MOST_LEVERAGE))

    @cached_property
    def _sizes_of_residuals(self) -> tuple[float, float]:
        """The typical size of a person's mean residual, and the root of its mean square.

        A level that holds one group alone, such as a board of men, says nothing of the gap's noise.
        """
        counts = self._panel.terms.in_shared_level[self._panel.rows].astype(float)
        n_rows = self._by_person(counts)
        sums = self._by_person(counts * self._residuals)
        residuals = sums[n_rows > 0] / n_rows[n_rows > 0]
        # A group of one row, or of equal values, shows none of its own noise.
        least = self._values[counts > 0].std() / max(len(residuals) - 1, 1)
        on_average = np.linalg.norm(residuals) / np.sqrt(len(residuals))
        return max(typical_size(residuals), least), max(float(on_average), least)


class MeanGap(Statistic):
    """The gap between two groups' means, as it is or relative to one of them."""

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
        means = self.means.means
        is_second = self._has_reference | (means[second] >= means[first])
        return np.where(is_second, second, first)

    def divisors(self, first: np.ndarray | int, second: np.ndarray | int) -> np.ndarray:
        """Return what each pair's gap is divided by, which is 1 unless the gap is relative."""
        if not self._relative:
            return np.ones(())
        return self.means.own[self.base(first, second)]

    def exact(self, panel: Panel, pair: tuple[int, int], gap: Gap) -> float:
        return float(np.ptp(self.means.means[list(pair)]) / self.divisors(*pair))

    def on_grid(self, cdfs: np.ndarray, grid: Grid, pairs: Pairs) -> np.ndarray:
        means = grid.means(cdfs)
        first, second = pairs
        return np.abs(means[:, first] - means[:, second]) / self.divisors(first, second)

    def interval(self, first: int, second: int, risk: float) -> Estimate:
        """Return the signed gap of a pair, with limits that each fail with this chance."""
        base = int(self.base(first, second))
        group = first if base == second else second
        if self._relative:
            return self.means.relative_gap(group, base, risk)
        return self.means.gap(group, base, risk)


class Ratio(Statistic):
    """One minus the ratio of two groups' favourable rates, at the worst cut of a range."""

    def __init__(self, cuts: Cuts, panel: Panel) -> None:
        check_has_ratios(panel.terms)
        self._range = cuts
        self._to_reference = panel.reference is not None
        self.cuts = np.array([cuts.low, cuts.high])

    def exact(self, panel: Panel, pair: tuple[int, int], gap: Gap) -> float:
        rate, other = panel.rates(self._range, self._range.among(gap.points), pair)
        return float(shortfall(rate, other, self._to_reference).max())

    def on_grid(self, cdfs: np.ndarray, grid: Grid, pairs: Pairs) -> np.ndarray:
        rates = self._range.rates(grid.at(cdfs, self._range.among(grid.tops)))
        first, second = pairs
        return shortfall(rates[:, first], rates[:, second], self._to_reference).max(axis=-1)
