"""Intervals for an attribute's unfairness, from which a budget's verdict is read, and its change.

An upper limit needs no allowance for the number of pairs and cut-offs, since it holds whenever that
of the truly worst one does. A lower limit does need it, since any of them can be unlucky.

A distance is a norm of the gap between two CDFs, so it is off by at most the norm of the gap's
sampling error, also at zero. Each pair's error is divided by its own noise, so that a small cell
does not widen the margin of two large ones.

The bootstrap of a largest gap depends on where the truth is: near zero, noise only adds. So the
interval of a change covers it both at the observed CDFs and at the fairest that the rows allow.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple, cast

import numpy as np
from scipy.special import ndtri

from fairipm._core.warnings import warn
from fairipm._data.balance import Unbalanced
from fairipm._measure.cdfs import Cuts, NobodySelected, Panel
from fairipm._measure.comparison import Comparison
from fairipm._measure.distances import Norm, pair_values, snapped
from fairipm._measure.rule import ABOVE_MEDIAN, Rule
from fairipm._measure.statistics import Estimate, MeanGap, statistics_of, unfairness
from fairipm.metrics._binomial import upper_limit
from fairipm.metrics._bounds import upper_bounds
from fairipm.metrics._rates import rate_intervals, ratio_interval, risk_at_each_cut
from fairipm.metrics._resampling import (
    Resampler,
    Resampling,
    critical_value,
    has_uneven_weights,
    noise_floor,
)

# The certificate's bound takes this share of the risk, because "holds" is the claim that is filed.
_RISK_FOR_BOUND = 0.8
_MOST_BOUNDED_PAIRS = 300  # Each pair needs its own table of binomial limits.
_CUTS_TRIED = 9  # A ratio's interval is taken at this many cuts of a range, besides the worst.
_DRAWS_AT_ONCE = 16  # This limits the memory that the paired draws take.
# Two models' true values may differ by the change, plus this many times its error's high quantile.
_ERRORS_APART = 3


def unfairness_interval(
    comparison: Comparison, resampling: Resampling, n_tests: int = 1
) -> Estimate:
    """Return the unfairness of a comparison of one attribute, with its interval.

    The lower limits of `n_tests` such calls all hold at once, at the resampling's level.
    """
    rule = comparison.rule
    risk = 1 - resampling.confidence_level
    try:
        value = unfairness(comparison).item()
    except NobodySelected:
        return Estimate(np.nan, np.nan, np.nan)
    except Unbalanced as error:
        warn(str(error))
        return Estimate(np.nan, 0, rule.ceiling)
    is_bounded = rule.max_unfairness is not None and _can_bound(comparison)
    upper_risk = risk * (_RISK_FOR_BOUND if is_bounded else 0.5)
    lower_risk = min(risk - upper_risk, risk / n_tests)
    if rule.kind().is_distance:
        # No largest error has a longer tail than one normal error, so this widens it enough.
        widening = ndtri(lower_risk) / ndtri(risk / 2)
        summary = summarise(comparison, [rule], resampling, widening)
        low, high = summary.low.item(), summary.high.item()
    elif rule.metric == "ratio":
        low, high = _ratio_limits(comparison, lower_risk, upper_risk)
    else:
        low, high = _mean_limits(comparison, lower_risk, upper_risk)
    if is_bounded:
        high = upper_bounds(comparison, 1 - upper_risk, n_tests).item()
    if comparison.terms[0].is_partial:
        high = rule.ceiling
    return Estimate(value, float(np.clip(low, 0, value)), float(max(high, value)))


def verdict(estimate: Estimate, budget: float) -> str:
    """Say whether the interval lies within the budget, beyond it, or on both sides."""
    if estimate.high <= budget:
        return "holds"
    return "fails" if estimate.low > budget else "undecided"


def _can_bound(comparison: Comparison) -> bool:
    """Tell whether the certificate's bound applies to this comparison, and is affordable."""
    return (
        comparison.rule.kind().can_certify
        and comparison.rule.threshold != ABOVE_MEDIAN
        and comparison.weights is None
        and comparison.terms[0].people is None
        and comparison.terms[0].membership is None
        and comparison.encoded.over_controls != "mean"
        and _count_pairs(comparison) <= _MOST_BOUNDED_PAIRS
    )


def _count_pairs(comparison: Comparison) -> int:
    return sum(len(panel.pairs[0]) for panel in comparison.panels)


def _ratio_limits(comparison: Comparison, lower_risk: float, upper_risk: float) -> np.ndarray:
    """Return the lower and the upper limit of the ratio metric."""
    cuts = comparison.cuts()
    n_pairs = _count_pairs(comparison)
    by_panel = []
    for panel in comparison.panels:
        n_ratios = 2 * n_pairs if panel.reference is None else n_pairs
        risk = risk_at_each_cut(panel, cuts, 2 * lower_risk / n_ratios)
        points = cuts.among(np.unique(panel.values))
        spaced = np.unique(points[np.linspace(0, len(points) - 1, _CUTS_TRIED).astype(int)])
        low, high = 0.0, 0.0
        for cut in {panel.worst_cut(cuts), *map(cuts.only, spaced)}:
            low = max(low, 1 - min(each.high for each in _ratios(panel, cut, risk)))
            high = max(high, 1 - min(each.low for each in _ratios(panel, cut, 2 * upper_risk)))
        by_panel.append([low, high])
    return comparison.by_attribute(np.array(by_panel))[0]


def _ratios(panel: Panel, cut: Cuts, risk: float) -> list[Estimate]:
    """Return every ratio that the metric looks at, and not only those to the sample's best."""
    groups = list(range(len(panel.groups)))
    is_doubtful = panel.doubtful
    rates = rate_intervals(panel, groups, cut, risk)
    ratios = []
    for group, base in permutations(groups, 2):
        if panel.reference is not None and base != panel.reference:
            continue
        if is_doubtful[group] or is_doubtful[base]:
            ratios.append(Estimate(np.nan, 0, np.inf))
        else:
            ratios.append(ratio_interval(rates[group], rates[base]))
    return ratios


def _mean_limits(comparison: Comparison, lower_risk: float, upper_risk: float) -> np.ndarray:
    """Return the lower and the upper limit of the largest gap between means."""
    lower_risk = lower_risk / _count_pairs(comparison)
    relative = comparison.rule.metric_params.get("relative", False)
    by_panel = []
    for panel in comparison.panels:
        statistic = MeanGap(panel, relative)
        low, high = 0.0, 0.0
        for first, second in zip(*panel.pairs, strict=True):
            if panel.doubtful[[first, second]].any():
                high = np.inf
                continue
            wide = statistic.interval(first, second, lower_risk)
            narrow = statistic.interval(first, second, upper_risk)
            low = max(low, wide.low, -wide.high)
            high = max(high, narrow.high, -narrow.low)
        by_panel.append([low, high])
    return comparison.by_attribute(np.array(by_panel))[0]


class Summary(NamedTuple):
    """Some distances with their uncertainty. Each field has an entry for each distance."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    noise_floor: np.ndarray
    p_value: np.ndarray
    worst: list[tuple[Panel, int, int]]  # the panel, and two positions in its groups


class Contenders(NamedTuple):
    """What a maximum is taken over: pairs of groups, or attributes' means over control levels.

    The last axis of every field runs over the metrics.
    """

    value: np.ndarray
    on_grid: np.ndarray  # the value as the draws approximate it
    noise: np.ndarray
    least_margin: np.ndarray
    largest: np.ndarray  # the most that the value could be, among the scores that were seen


def summarise(
    comparison: Comparison, rules: Sequence[Rule], resampling: Resampling, widening: float = 1.0
) -> Summary:
    """Return the distance that each rule names, with its interval, noise floor and p-value.

    `widening` multiplies the margin of the lower limit.
    """
    ceiling = np.array([rule.ceiling for rule in rules])
    pairs, raw, scaled = _resample_panels(comparison, rules, resampling, ceiling)
    raw = comparison.by_attribute(raw)
    if comparison.encoded.over_controls != "mean":
        fields = zip(*pairs, strict=True)
        contenders = Contenders(*(np.concatenate(by_panel) for by_panel in fields))
    else:
        worst_of = np.array([np.max(each, axis=1) for each in pairs])
        contenders = Contenders(*comparison.by_attribute(worst_of).swapaxes(0, 1))
        scaled = raw / contenders.noise[:, None, None]
    scaled = scaled.max(axis=0)

    # A tiny cell shows the bootstrap too little variation, so permutations set a minimum too.
    critical = critical_value(scaled, resampling.confidence_level)
    margin = np.maximum(critical * contenders.noise, contenders.least_margin)
    low = np.minimum(contenders.value, contenders.on_grid) - widening * margin
    is_open = np.isinf(margin) | any(terms.is_partial for terms in comparison.terms)
    high = np.where(is_open, contenders.largest.clip(contenders.value), contenders.value + margin)

    # Permutations come first, and stand for a fair model. With uneven weights, errors do too.
    n_fair_sources = 2 if has_uneven_weights(comparison) else 1
    floors = [noise_floor(draws) for draws in raw[:, :n_fair_sources].max(axis=0)]
    observed = (contenders.on_grid / contenders.noise).max(axis=0)
    return Summary(
        value=snapped(contenders.value.max(axis=0)),
        low=np.maximum(low.max(axis=0), 0),
        high=np.minimum(high.max(axis=0), ceiling),
        noise_floor=np.minimum(np.max(floors, axis=0), ceiling),
        p_value=_p_values(observed, scaled[:n_fair_sources]),
        worst=_worst_pairs(comparison, [each.value for each in pairs]),
    )


def _resample_panels(
    comparison: Comparison, rules: Sequence[Rule], resampling: Resampling, ceiling: np.ndarray
) -> tuple[list[Contenders], np.ndarray, np.ndarray]:
    """Return each panel's pairs, and its draws' largest values, raw and in units of noise.

    Both arrays have the shape (panels, permuted or bootstrapped, n_resamples, metrics).
    """
    seed = resampling.seed
    by_rule = [statistics_of(comparison, rule) for rule in rules]
    pairs = []
    draws = []
    for index, panel in enumerate(comparison.panels):
        norms = cast(list[Norm], [statistics[index] for statistics in by_rule])
        resampler = Resampler(panel, norms, seed, resampling.most_bins)
        own = _describe_pairs(panel, norms, resampler, resampling.confidence_level, ceiling)
        pairs.append(own)
        sources = resampler.sources(resampling.n_resamples)
        draws.append([_largest_draws(resampler, source, own.noise) for source in sources])
    raw, scaled = np.moveaxis(np.array(draws), 2, 0)
    return pairs, raw, scaled


def _p_values(observed: np.ndarray, fair: np.ndarray) -> np.ndarray:
    """Return each metric's largest p-value over a fair model's draws: (sources, draws, metrics)."""
    is_as_large = fair >= observed * (1 - 1e-9) - 1e-9  # Ties count, despite rounding.
    return (1 + is_as_large.sum(axis=1).max(axis=0)) / (1 + fair.shape[1])


def _describe_pairs(
    panel: Panel, norms: Sequence[Norm], resampler: Resampler, level: float, ceiling: np.ndarray
) -> Contenders:
    """Return the distances of a panel's pairs, and what decides their margins."""
    first, second = panel.pairs

    def sized(heights: np.ndarray) -> np.ndarray:
        """Return the norms of gaps that are given at all but the last bin, where a gap is 0."""
        heights = np.concatenate([heights, np.zeros((*heights.shape[:-1], 1))], axis=-1)
        return np.stack([norm.size(heights, resampler.grid) for norm in norms], axis=-1)

    # The panel's own scale keeps a stratum of spread-out scores from hiding a gap in another.
    pooled = resampler.pooled[:-1]
    spread = np.sqrt(np.maximum(pooled * (1 - pooled), 0))
    if spread.max(initial=0) <= 1e-7:  # Constant values get the largest spread of a rate.
        spread = spread + 0.5
    scale = sized(spread)
    noise = panel.noise[:, None] * np.where(scale > 0, scale, 1)
    is_share = ceiling == 1
    if_constant = upper_limit(0, panel.effective_people[:, None], 1 - level) * is_share
    reach = np.maximum(sized(resampler.binomial_reach(level)), if_constant)
    reach[panel.doubtful] = np.inf
    largest = np.where(is_share, 1, sized(np.ones(len(pooled))))
    return Contenders(
        value=np.minimum(pair_values(panel, norms), ceiling),
        on_grid=resampler.values(resampler.cdfs)[0],
        noise=noise,
        least_margin=np.hypot(reach[first], reach[second]),
        largest=np.broadcast_to(largest, noise.shape),
    )


def _largest_draws(
    resampler: Resampler, draws: Iterator[np.ndarray], noise: np.ndarray
) -> np.ndarray:
    """Return each draw's largest value over the pairs, as it is and in units of noise."""
    batches = []
    for cdfs in draws:
        values = resampler.values(cdfs)
        batches.append([values.max(axis=1), (values / noise).max(axis=1)])
    return np.concatenate(batches, axis=1)


def _worst_pairs(comparison: Comparison, values: list[np.ndarray]) -> list[tuple[Panel, int, int]]:
    """For each metric, find the worst pair within the worst attribute."""
    by_panel = np.array([each.max(axis=0) for each in values])
    attribute = np.array([panel.attribute for panel in comparison.panels])
    is_worst = attribute[:, None] == comparison.by_attribute(by_panel).argmax(axis=0)
    result = []
    for metric, index in enumerate(np.where(is_worst, by_panel, -1).argmax(axis=0)):
        panel = comparison.panels[index]
        first, second = panel.pairs
        pair = values[index][:, metric].argmax()
        result.append((panel, first[pair], second[pair]))
    return result


class _PairedDraws:
    """One model's bootstrap errors. The seed decides each row's multiplier, which pairs them."""

    def __init__(self, comparison: Comparison, resampling: Resampling) -> None:
        self._comparison = comparison
        self.value = unfairness(comparison).item()
        panels = zip(comparison.panels, statistics_of(comparison), strict=True)
        self._resamplers = [Resampler(panel, [each], resampling.seed) for panel, each in panels]
        self._errors = [
            np.concatenate(list(resampler.errors(resampling.n_resamples)), dtype=np.float32)
            for resampler in self._resamplers
        ]

    def errors(self, kept: float) -> np.ndarray:
        """Return the estimate's errors, were the true gaps this share of those observed."""
        by_panel = []
        for resampler, errors in zip(self._resamplers, self._errors, strict=True):
            truth = resampler.pooled + kept * (resampler.cdfs - resampler.pooled)
            worst = [resampler.worst_values(truth)]
            for start in range(0, len(errors), _DRAWS_AT_ONCE):
                worst.append(resampler.worst_values(truth + errors[start : start + _DRAWS_AT_ONCE]))
            by_panel.append(np.concatenate(worst))
        true, *estimates = self._comparison.by_attribute(np.array(by_panel))[0]
        return np.array(estimates) - true

    def errors_if_fairer(self, level: float, apart: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the errors at the fairest truth that the rows allow, and at one `apart` above."""
        scale = max(self.value, 1e-300)
        least = max(1 - np.quantile(self.errors(0), level) / scale, 0)
        return self.errors(least), self.errors(min(least + apart / scale, 1))


def change_in_unfairness(
    comparisons: tuple[Comparison, Comparison], resampling: Resampling
) -> tuple[float, float, Estimate]:
    """Return one attribute's unfairness before and after, and the change."""
    before, after = comparisons
    old = _PairedDraws(before, resampling)
    new = _PairedDraws(after, resampling)
    change = new.value - old.value
    if any(panel.doubtful.any() for panel in before.panels + after.panels):
        most = after.rule.ceiling
        return old.value, new.value, Estimate(change, -most, most)

    level = resampling.confidence_level
    risk = 1 - level
    observed = new.errors(1) - old.errors(1)
    # Two models that nearly agree have nearly the same truth, so one cannot be far the fairer.
    apart = _ERRORS_APART * np.quantile(np.abs(observed), 1 - risk) + abs(change)
    old_fairest, old_near = old.errors_if_fairer(level, apart)
    new_fairest, new_near = new.errors_if_fairer(level, apart)
    errors = [observed, new_fairest - old_fairest, new_fairest - old_near, new_near - old_fairest]
    lowest, highest = np.quantile(errors, [risk / 2, 1 - risk / 2], axis=1, method="weibull")
    # Near a tie between pairs or cut-offs, the plain percentile interval is the better of the two.
    below = max(highest.max(), -lowest[0])
    above = max(-lowest.min(), highest[0])
    return old.value, new.value, Estimate(change, change - max(below, 0), change + max(above, 0))
