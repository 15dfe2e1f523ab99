"""Confidence intervals and p-values for the worst pair's distance.

Each distance is a norm of the gap between two CDFs, so by the triangle inequality it is off by at
most the norm of the gap's sampling error. Unlike a percentile interval, that also holds at zero.
Every pair's error is divided by its own noise before the largest is taken, so that a small cell
does not widen the margin of a pair of large ones.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from fairipm.metrics._binomial import upper_limit
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._measures import Measure, Norm, pair_values, snapped
from fairipm.metrics._panel import Panel
from fairipm.metrics._resampling import (
    Resampler,
    Resampling,
    critical_value,
    has_uneven_weights,
    noise_floor,
)


class Summary(NamedTuple):
    """Each field has an entry for each measure."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    noise_floor: np.ndarray
    p_value: np.ndarray
    worst: list[tuple[Panel, int, int]]  # the panel, and two positions in its groups


class Contenders(NamedTuple):
    """What a maximum is taken over: pairs of groups, or attributes' means over control levels.

    The last axis of every field runs over the measures.
    """

    value: np.ndarray
    on_grid: np.ndarray  # the value as the draws approximate it
    noise: np.ndarray
    least_margin: np.ndarray
    largest: np.ndarray  # the most that the value could be, among the scores that were seen


def summarise(
    comparison: Comparison,
    measures: Sequence[Measure],
    resampling: Resampling,
    widening: float = 1.0,
) -> Summary:
    """`widening` multiplies the margin of the lower limit."""
    n_resamples, level, seed = resampling.n_resamples, resampling.level, resampling.seed
    ceiling = np.array([measure.ceiling for measure in measures])
    statistics = zip(*(measure.statistics(comparison) for measure in measures), strict=True)
    pairs, draws = [], []
    for panel, each in zip(comparison.panels, statistics, strict=True):
        norms = cast(Sequence[Norm], each)
        resampler = Resampler(panel, norms, seed, resampling.most_bins)
        pairs.append(_describe_pairs(panel, norms, resampler, level, ceiling))
        sources = resampler.permuted(n_resamples), resampler.errors(n_resamples)
        draws.append([_largest(resampler, cdfs, pairs[-1].noise) for cdfs in sources])
    # Both have the shape (panels, permuted or bootstrapped, n_resamples, measures).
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
    high = np.where(
        is_open, np.maximum(contenders.largest, contenders.value), contenders.value + margin
    )
    observed = (contenders.on_grid / contenders.noise).max(axis=0)
    fair = slice(2 if has_uneven_weights(comparison) else 1)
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
    sizes = panel.terms.effective_size[panel.stratum, panel.groups, None]

    def sized(heights: np.ndarray) -> np.ndarray:
        """Return the norms of gaps that are given at all but the last bin, where a gap is 0."""
        heights = np.concatenate([heights, np.zeros((*heights.shape[:-1], 1))], axis=-1)
        return np.stack([norm.size(heights, resampler.grid) for norm in norms], axis=-1)

    # The panel's own scale keeps a stratum of spread-out scores from hiding a gap in another.
    pooled = resampler.pooled[:-1]
    spread = np.sqrt(np.maximum(pooled * (1 - pooled), 0))
    scale = sized(spread if spread.max(initial=0) > 1e-7 else spread + 0.5)
    noise = panel.noise[:, None] * np.where(scale > 0, scale, 1)
    if_constant = upper_limit(0, sizes, 1 - level) * (ceiling == 1)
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


def _largest(resampler: Resampler, draws: Iterator[np.ndarray], noise: np.ndarray) -> np.ndarray:
    """Return each draw's largest value over the pairs, as it is and in units of noise."""
    values = map(resampler.values, draws)
    return np.concatenate([[each.max(axis=1), (each / noise).max(axis=1)] for each in values], 1)


def _worst_pairs(comparison: Comparison, values: list[np.ndarray]) -> list[tuple[Panel, int, int]]:
    """For each measure, find the worst pair within the worst attribute."""
    by_panel = np.array([each.max(axis=0) for each in values])
    attribute = np.array([panel.attribute for panel in comparison.panels])
    is_worst = attribute[:, None] == comparison.by_attribute(by_panel).argmax(axis=0)
    result = []
    for measure, index in enumerate(np.where(is_worst, by_panel, -1).argmax(axis=0)):
        panel, pair = comparison.panels[index], values[index][:, measure].argmax()
        result.append((panel, panel.pairs[0][pair], panel.pairs[1][pair]))
    return result
