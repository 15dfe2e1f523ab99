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
from fairipm.metrics import _resampling
from fairipm.metrics._bounds import upper_bounds, upper_limit
from fairipm.metrics._contrasts import rate_limits, ratio_limits, risk_at_each_cut
from fairipm.metrics._resampling import Resampler, Resampling, critical_value, noise_floor

# The certificate's bound takes this share of the risk, because "holds" is the claim that is filed.
_RISK_FOR_BOUND = 0.8
_MOST_BOUNDED_PAIRS = 300  # each needs its own table of binomial limits
_CUTS_TRIED = 9


def limits(comparison: Comparison, resampling: Resampling, n_tests: int = 1) -> Estimate:
    """The lower limits of `n_tests` such calls all hold at once, at the resampling's level."""
    rule, risk = comparison.rule, 1 - resampling.confidence_level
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
        summary = summarise(comparison, [rule], resampling, ndtri(lower_risk) / ndtri(risk / 2))
        low, high = summary.low.item(), summary.high.item()
    else:
        of_metric = _of_ratios if rule.metric == "ratio" else _of_means
        low, high = of_metric(comparison, lower_risk, upper_risk)
    if is_bounded:
        high = upper_bounds(comparison, 1 - upper_risk, n_tests).item()
    if comparison.terms[0].is_partial:
        high = rule.ceiling
    return Estimate(value, float(np.clip(low, 0, value)), float(max(high, value)))


def verdict(estimate: Estimate, budget: float) -> str:
    if estimate.high <= budget:
        return "holds"
    return "fails" if estimate.low > budget else "undecided"


def _can_bound(comparison: Comparison) -> bool:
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


def _of_ratios(comparison: Comparison, lower_risk: float, upper_risk: float) -> np.ndarray:
    by_panel, cuts = [], comparison.cuts()
    for panel in comparison.panels:
        n_ratios = _count_pairs(comparison) * (2 if panel.reference is None else 1)
        risk = risk_at_each_cut(panel, cuts, 2 * lower_risk / n_ratios)
        points = cuts.among(np.unique(panel.values))
        spaced = np.unique(points[np.linspace(0, len(points) - 1, _CUTS_TRIED).astype(int)])
        low = high = 0.0
        for cut in {panel.worst_cut(cuts), *map(cuts.only, spaced)}:
            low = max(low, 1 - min(each.high for each in _ratios(panel, cut, risk)))
            high = max(high, 1 - min(each.low for each in _ratios(panel, cut, 2 * upper_risk)))
        by_panel.append([low, high])
    return comparison.by_attribute(np.array(by_panel))[0]


def _ratios(panel: Panel, cut: Cuts, risk: float) -> list[Estimate]:
    """Return every ratio that the metric looks at, and not only those to the sample's best."""
    groups, doubts = list(range(len(panel.groups))), panel.doubtful
    rates = rate_limits(panel, groups, cut, risk)
    unknown = Estimate(np.nan, 0, np.inf)
    pairs = ((a, b) for a, b in permutations(groups, 2) if panel.reference in (None, b))
    return [unknown if doubts[[a, b]].any() else ratio_limits(rates[a], rates[b]) for a, b in pairs]


def _of_means(comparison: Comparison, lower_risk: float, upper_risk: float) -> np.ndarray:
    by_panel, lower_risk = [], lower_risk / _count_pairs(comparison)
    relative = comparison.rule.metric_params.get("relative", False)
    for panel in comparison.panels:
        statistic, low, high = MeanGap(panel, relative), 0.0, 0.0
        for first, second in zip(*panel.pairs, strict=True):
            if panel.doubtful[[first, second]].any():
                high = np.inf
                continue
            wide, narrow = (statistic.limits(first, second, r) for r in (lower_risk, upper_risk))
            low = max(low, wide.low, -wide.high)
            high = max(high, narrow.high, -narrow.low)
        by_panel.append([low, high])
    return comparison.by_attribute(np.array(by_panel))[0]


class Summary(NamedTuple):
    """Each field has an entry for each metric."""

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
    """`widening` multiplies the margin of the lower limit."""
    n_resamples, level, seed = resampling.n_resamples, resampling.confidence_level, resampling.seed
    ceiling = np.array([rule.ceiling for rule in rules])
    statistics = zip(*(statistics_of(comparison, rule) for rule in rules), strict=True)
    pairs, draws = [], []
    for panel, each in zip(comparison.panels, statistics, strict=True):
        norms = cast(Sequence[Norm], each)
        resampler = Resampler(panel, norms, seed, resampling.most_bins)
        pairs.append(_describe_pairs(panel, norms, resampler, level, ceiling))
        sources = resampler.permuted(n_resamples), resampler.errors(n_resamples)
        draws.append([_largest_draws(resampler, cdfs, pairs[-1].noise) for cdfs in sources])
    # Both have the shape (panels, permuted or bootstrapped, n_resamples, metrics).
    raw, scaled = np.moveaxis(np.array(draws), 2, 0)
    raw = comparison.by_attribute(raw)
    if comparison.encoded.over_controls != "mean":
        contenders = Contenders(*map(np.concatenate, zip(*pairs, strict=True)))
    else:
        worst_of = np.array([np.max(each, axis=1) for each in pairs])
        contenders = Contenders(*comparison.by_attribute(worst_of).swapaxes(0, 1))
        scaled = raw / contenders.noise[:, None, None]
    scaled = scaled.max(axis=0)

    # A tiny cell shows the bootstrap too little variation, so permutations set a minimum too.
    critical = critical_value(scaled, level)
    margin = np.maximum(critical * contenders.noise, contenders.least_margin)
    low = np.minimum(contenders.value, contenders.on_grid) - widening * margin
    is_open = np.isinf(margin) | any(terms.is_partial for terms in comparison.terms)
    high = np.where(is_open, contenders.largest.clip(contenders.value), contenders.value + margin)
    observed = (contenders.on_grid / contenders.noise).max(axis=0)
    fair = slice(2 if _resampling.has_uneven_weights(comparison) else 1)
    is_as_large = scaled[fair] >= observed * (1 - 1e-9) - 1e-9  # ties count, despite rounding
    floors = [noise_floor(each) for each in raw[:, fair].max(axis=0)]
    return Summary(
        snapped(contenders.value.max(axis=0)),
        np.maximum(low.max(axis=0), 0),
        np.minimum(high.max(axis=0), ceiling),
        np.minimum(np.max(floors, axis=0), ceiling),
        (1 + is_as_large.sum(axis=1).max(axis=0)) / (1 + n_resamples),
        _worst_pairs(comparison, [each.value for each in pairs]),
    )


def _describe_pairs(
    panel: Panel, norms: Sequence[Norm], resampler: Resampler, level: float, ceiling: np.ndarray
) -> Contenders:
    first, second = panel.pairs

    def sized(heights: np.ndarray) -> np.ndarray:
        """Return the norms of gaps that are given at all but the last bin, where a gap is 0."""
        heights = np.concatenate([heights, np.zeros((*heights.shape[:-1], 1))], axis=-1)
        return np.stack([norm.size(heights, resampler.grid) for norm in norms], axis=-1)

    # The panel's own scale keeps a stratum of spread-out scores from hiding a gap in another.
    pooled = resampler.pooled[:-1]
    spread = np.sqrt(np.maximum(pooled * (1 - pooled), 0))
    scale = sized(spread if spread.max(initial=0) > 1e-7 else spread + 0.5)
    noise = panel.noise[:, None] * np.where(scale > 0, scale, 1)
    if_constant = upper_limit(0, panel.effective_people[:, None], 1 - level) * (ceiling == 1)
    reach = np.maximum(sized(resampler.binomial_reach(level)), if_constant)
    reach[panel.doubtful] = np.inf
    largest = np.where(ceiling == 1, 1, sized(np.ones(len(pooled))))
    return Contenders(
        np.minimum(pair_values(panel, norms), ceiling),
        resampler.values(resampler.cdfs)[0],
        noise,
        np.hypot(reach[first], reach[second]),
        np.broadcast_to(largest, noise.shape),
    )


def _largest_draws(
    resampler: Resampler, draws: Iterator[np.ndarray], noise: np.ndarray
) -> np.ndarray:
    """Return each draw's largest value over the pairs, as it is and in units of noise."""
    values = map(resampler.values, draws)
    return np.concatenate([[each.max(axis=1), (each / noise).max(axis=1)] for each in values], 1)


def _worst_pairs(comparison: Comparison, values: list[np.ndarray]) -> list[tuple[Panel, int, int]]:
    """For each metric, find the worst pair within the worst attribute."""
    by_panel = np.array([each.max(axis=0) for each in values])
    attribute = np.array([panel.attribute for panel in comparison.panels])
    is_worst = attribute[:, None] == comparison.by_attribute(by_panel).argmax(axis=0)
    result = []
    for metric, index in enumerate(np.where(is_worst, by_panel, -1).argmax(axis=0)):
        panel, pair = comparison.panels[index], values[index][:, metric].argmax()
        result.append((panel, panel.pairs[0][pair], panel.pairs[1][pair]))
    return result


class _PairedDraws:
    """One model's bootstrap errors. The seed decides each row's multiplier, which pairs them."""

    def __init__(self, comparison: Comparison, resampling: Resampling) -> None:
        self._comparison = comparison
        self.value = unfairness(comparison).item()
        panels = zip(comparison.panels, statistics_of(comparison), strict=True)
        self._resamplers = [Resampler(panel, [each], resampling.seed) for panel, each in panels]
        draws = (list(each.errors(resampling.n_resamples)) for each in self._resamplers)
        self._errors = [np.concatenate(each, dtype=np.float32) for each in draws]

    def errors(self, kept: float) -> np.ndarray:
        """Return the estimate's errors, were the true gaps this share of those observed."""
        by_panel = []
        for resampler, errors in zip(self._resamplers, self._errors, strict=True):
            truth = resampler.pooled + kept * (resampler.cdfs - resampler.pooled)
            pieces = [truth, *(truth + errors[k : k + 16] for k in range(0, len(errors), 16))]
            by_panel.append(np.concatenate([resampler.values(p).max(axis=(1, 2)) for p in pieces]))
        true, *estimates = self._comparison.by_attribute(np.array(by_panel))[0]
        return np.array(estimates) - true


def change_in_unfairness(
    comparisons: tuple[Comparison, Comparison], resampling: Resampling
) -> tuple[float, float, Estimate]:
    """Return one attribute's unfairness before and after, and the change."""
    old, new = (_PairedDraws(each, resampling) for each in comparisons)
    change, risk = new.value - old.value, 1 - resampling.confidence_level
    if any(p.doubtful.any() for comparison in comparisons for p in comparison.panels):
        most = comparisons[1].rule.ceiling
        return old.value, new.value, Estimate(change, -most, most)

    observed = [old.errors(1), new.errors(1)]
    # Two models that nearly agree have nearly the same truth, so one cannot be far the fairer.
    apart = 3 * np.quantile(np.abs(observed[1] - observed[0]), 1 - risk) + abs(change)
    choices = []
    for draws, errors in zip((old, new), observed, strict=True):
        scale = max(draws.value, 1e-300)
        least = max(1 - np.quantile(draws.errors(0), resampling.confidence_level) / scale, 0)
        choices.append((errors, draws.errors(least), draws.errors(min(least + apart / scale, 1))))
    (old_seen, old_least, old_near), (new_seen, new_least, new_near) = choices
    differences = [new_seen - old_seen, new_least - old_least]
    differences += [new_least - old_near, new_near - old_least]
    ends = np.quantile(differences, [risk / 2, 1 - risk / 2], axis=1, method="weibull")
    # Near a tie between pairs or cut-offs, the plain percentile interval is the better of the two.
    below, above = max(ends[1].max(), -ends[0, 0]), max(-ends[0].min(), ends[1, 0])
    return old.value, new.value, Estimate(change, change - max(below, 0), change + max(above, 0))
