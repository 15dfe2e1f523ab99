"""An upper confidence bound on unfairness that holds at any sample size. docs/method.md derives it.

The true worst attribute, stratum, pair and cut-off are fixed, though unknown. So it is enough to
bound each of them by itself at the full level, and to take the largest bound.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.integrate import quad
from scipy.special import betainccinv, ndtr

from fairipm._measure.cdfs import Cuts, Panel, cut_at, shortfall
from fairipm._measure.comparison import Comparison

Numbers = np.ndarray | float
# The share of the risk that is spent on finding where a selection rate cuts the population.
_RISK_FOR_CUTS = 0.2
# The steps in which two groups share the risk, and the counts at which their limits are tabulated.
# Both round outward, so the coarse choice, for many pairs, is only less tight.
_FINE, _COARSE = (24, 2000), (8, 400)
_MOST_FINE_PAIRS, _MOST_FINE_PAIRS_IN_ALL = 12, 100


def upper_limit(rate: Numbers, size: Numbers, risk: Numbers) -> np.ndarray:
    """Return a limit that the true rate exceeds with a chance of at most `risk`."""
    count = np.clip(rate, 0, 1) * size
    rest = size - count
    return np.where(rest > 1e-9, betainccinv(count + 1, np.maximum(rest, 1e-9), risk), 1.0)


def lower_limit(rate: Numbers, size: Numbers, risk: Numbers) -> np.ndarray:
    return 1 - upper_limit(1 - rate, size, risk)


def weighted_upper_limit(
    hits: np.ndarray, misses: np.ndarray, risk: float, if_unseen: float = 1
) -> float:
    """Return `upper_limit` for weighted rows, given the weights on either side.

    Each side counts at its own effective size, since a few heavy hits are as noisy as any few.
    Clopper and Pearson allow for one more hit; here it is as heavy as a hit, or a row, tends to be.
    If there is no hit, it is `if_unseen` times as heavy as a miss.
    """
    if not len(misses):
        return 1.0
    own = _typical(hits) if len(hits) else if_unseen * _typical(misses)
    sides = np.append(hits, max(own, _typical(np.append(hits, misses)))), misses
    scales = np.array([_typical(side) for side in sides])
    share = betainccinv(*(np.array([side.sum() for side in sides]) / scales), risk)
    return float(scales[0] * share / (scales @ [share, 1 - share]))


def _typical(weights: np.ndarray) -> float:
    """Return the weight of the row in which a unit of weight lies, on average."""
    return weights @ weights / weights.sum()


class LimitTable(NamedTuple):
    """Upper limits for a cell's rate, for each of some counts and at each of some levels."""

    size: int
    counts: np.ndarray
    table: np.ndarray

    def column(self, counts: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.counts, counts)

    def upper(self, counts: np.ndarray) -> np.ndarray:
        return self.table[:, self.column(counts)]

    def lower(self, counts: np.ndarray) -> np.ndarray:
        return 1 - self.upper(self.size - counts)


def upper_bounds(comparison: Comparison, level: float, n_calls: int = 1) -> np.ndarray:
    """Bound each attribute's unfairness, by the Kolmogorov metric or the ratio.

    The rows must be independent and unweighted, and the model must not depend on them.
    `n_calls` is the number of such bounds that the caller needs, since many are made more coarsely.
    """
    risk, cuts = 1 - level, None
    if comparison.rule.needs.direction and comparison.rule.selection_rate is not None:
        cuts = _widened_cuts(comparison, risk * _RISK_FOR_CUTS)
        risk *= 1 - _RISK_FOR_CUTS
    elif comparison.rule.needs.direction:
        cuts = comparison.cuts()
    n_pairs = sum(len(panel.pairs[0]) for panel in comparison.panels if panel.column == 0)
    is_fine = n_pairs <= _MOST_FINE_PAIRS and n_pairs * n_calls <= _MOST_FINE_PAIRS_IN_ALL
    is_ratio = comparison.rule.metric == "ratio"
    bounds = [_bound(panel, cuts, is_ratio, risk, is_fine) for panel in comparison.panels]
    return comparison.by_attribute(np.array(bounds))


def _widened_cuts(comparison: Comparison, risk: float) -> Cuts:
    """Return cuts that hold the population's cut for any one rate in the range."""
    values, (low, high) = comparison.values[:, 0], comparison.rule.rate_range
    n, favorable = len(values), comparison.rule.favorable
    # The population's quantile lies between these two order statistics.
    first = stats.binom.ppf(risk / 2, n, low)
    last = stats.binom.ppf(1 - risk / 2, n, high) + 1
    ends, _ = cut_at(values, None, (first / n, min(last / n, 1)), favorable)
    # A sample too small to reach the strictest cut cannot rule out that it selects none of it.
    is_open = (first < 1, last > n) if favorable == "low" else (last > n, first < 1)
    lowest, highest = np.where(is_open, [-np.inf, np.inf], np.sort(ends))
    return Cuts(lowest, highest, favorable)


def _bound(panel: Panel, cuts: Cuts | None, is_ratio: bool, risk: float, is_fine: bool) -> float:
    bound = 0.0
    for pair in zip(*panel.pairs, strict=True):
        a, b = (panel.samples[k].values for k in pair)
        points = np.union1d(a, b)
        at = np.append(-np.inf, points) if cuts is None else cuts.among(points)
        counts = [np.searchsorted(values, at, side="right") for values in (a, b)]
        if cuts is not None and cuts.favorable == "high":
            counts = [len(a) - counts[0], len(b) - counts[1]]
        limits = _pair_limits(len(a), len(b), risk, is_fine)
        # Against a reference, which comes second, only the ratio of the first to it counts.
        for worse in (0,) if is_ratio and panel.reference is not None else (0, 1):
            own, other = limits[worse], limits[1 - worse]
            own_counts, other_counts = counts[worse], counts[1 - worse]
            # Neighbouring cut-offs mostly share their limits, and one of them stands for all.
            columns = own.column(own.size - own_counts), other.column(other_counts)
            is_new = np.diff(columns, prepend=-1).any(axis=0)
            low, high = own.lower(own_counts[is_new]), other.upper(other_counts[is_new])
            gap = shortfall(low, high, to_reference=True) if is_ratio else high - low
            bound = max(bound, gap.max(initial=0))
    return bound


@lru_cache(maxsize=512)
def _pair_limits(
    size_a: int, size_b: int, risk: float, is_fine: bool
) -> tuple[LimitTable, LimitTable]:
    """Return limits whose k-th levels, taken together, cover the k-th way of sharing the risk."""
    n_steps, n_counts = _FINE if is_fine else _COARSE
    # Each group's weight follows its noise. The floor keeps the levels within float64.
    weights = np.maximum(np.sqrt(np.array([size_b, size_a]) / (size_a + size_b)), 0.15)
    z = _critical_value(weights[0], weights[1], risk) / weights
    shares = np.arange(1, n_steps + 1) / n_steps
    return _limits(size_a, z[0] * shares, n_counts), _limits(size_b, z[1] * shares[::-1], n_counts)


def _limits(size: int, z: np.ndarray, n_counts: int) -> LimitTable:
    # Evenly spaced in angle, so that small counts are all there, and the steps follow the noise.
    counts = np.unique(np.rint(size * np.sin(np.linspace(0, np.pi / 2, n_counts)) ** 2))
    return LimitTable(size, counts, upper_limit(counts / size, size, ndtr(-z)[:, None]))


def _critical_value(a: float, b: float, risk: float) -> float:
    """Return the q that `a Z⁺ + b Z'⁺` exceeds with the given chance, for independent normals."""

    def tail(q: float) -> float:
        both = quad(lambda z: np.exp(-z * z / 2) * ndtr((a * z - q) / b), 0, min(q / a, 9))
        return ndtr(-q / b) / 2 + both[0] / np.sqrt(2 * np.pi) + ndtr(-q / a)

    return optimize.brentq(lambda q: tail(q) - min(risk, 0.7), 0, 20) + 1e-6
