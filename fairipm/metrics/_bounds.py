"""An upper confidence bound on unfairness that holds at any sample size. docs/method.md derives it.

The true worst attribute, stratum, pair and cut-off are fixed, though unknown. So it is enough to
bound each of them by itself at the full level, and to take the largest bound.

Throughout this package, a *bound* is this one. A *limit* is either end of an *interval*.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.integrate import quad
from scipy.special import ndtr

from fairipm._measure.cdfs import Cuts, Panel, cut_at, shortfall
from fairipm._measure.comparison import Comparison
from fairipm.metrics._binomial import upper_limit

# The share of the risk that is spent on finding where a selection rate cuts the population.
_RISK_FOR_CUTS = 0.2
# The number of steps in which two groups share the risk, and of counts at which their limits are
# tabulated. Both round outward, so the coarse choice, for many pairs, is only less tight.
_FINE = 24, 2000
_COARSE = 8, 400
_MOST_FINE_PAIRS = 12  # in one call
_MOST_FINE_PAIRS_IN_ALL = 100  # in all of a caller's calls together
_LEAST_WEIGHT = 0.15  # This floor on a group's weight keeps its levels within float64.
_MOST_RISK = 0.7  # Two normals' positive parts exceed 0 with a chance of only 0.75.


class LimitTable(NamedTuple):
    """Upper limits for a cell's rate, for each of some counts and at each of some levels."""

    size: int
    counts: np.ndarray
    table: np.ndarray

    def column(self, counts: np.ndarray) -> np.ndarray:
        """Return the column of each count, which is rounded up to a tabulated one."""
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
    risk = 1 - level
    if not comparison.rule.needs.direction:
        cuts = None
    elif comparison.rule.selection_rate is None:
        cuts = comparison.cuts()
    else:
        cuts = _widened_cuts(comparison, risk * _RISK_FOR_CUTS)
        risk *= 1 - _RISK_FOR_CUTS
    n_pairs = sum(len(panel.pairs[0]) for panel in comparison.panels if panel.column == 0)
    is_fine = n_pairs <= _MOST_FINE_PAIRS and n_pairs * n_calls <= _MOST_FINE_PAIRS_IN_ALL
    is_ratio = comparison.rule.metric == "ratio"
    bounds = [_panel_bound(panel, cuts, is_ratio, risk, is_fine) for panel in comparison.panels]
    return comparison.by_attribute(np.array(bounds))


def _widened_cuts(comparison: Comparison, risk: float) -> Cuts:
    """Return cuts that hold the population's cut for any one rate in the range."""
    values = comparison.values[:, 0]
    n = len(values)
    low, high = comparison.rule.rate_range
    favorable = comparison.rule.favorable
    # The population's quantile lies between these two order statistics.
    first = stats.binom.ppf(risk / 2, n, low)
    last = stats.binom.ppf(1 - risk / 2, n, high) + 1
    ends, _ = cut_at(values, None, (first / n, min(last / n, 1)), favorable)
    # A sample too small to reach the strictest cut cannot rule out that it selects none of it.
    may_select_none = first < 1
    may_select_all = last > n
    if favorable == "low":
        is_open = [may_select_none, may_select_all]
    else:
        is_open = [may_select_all, may_select_none]
    lowest, highest = np.where(is_open, [-np.inf, np.inf], np.sort(ends))
    return Cuts(lowest, highest, favorable)


def _panel_bound(
    panel: Panel, cuts: Cuts | None, is_ratio: bool, risk: float, is_fine: bool
) -> float:
    """Return the largest bound over a panel's pairs, in both directions."""
    bound = 0.0
    for first, second in zip(*panel.pairs, strict=True):
        a = panel.samples[first].values
        b = panel.samples[second].values
        points = np.union1d(a, b)
        at = np.append(-np.inf, points) if cuts is None else cuts.among(points)
        counts_a = np.searchsorted(a, at, side="right")
        counts_b = np.searchsorted(b, at, side="right")
        if cuts is not None and cuts.favorable == "high":
            counts_a = len(a) - counts_a
            counts_b = len(b) - counts_b
        table_a, table_b = _pair_limits(len(a), len(b), risk, is_fine)
        bound = max(bound, _one_sided_bound(table_a, counts_a, table_b, counts_b, is_ratio))
        # Against a reference, which comes second, only the ratio of the first to it counts.
        if not is_ratio or panel.reference is None:
            bound = max(bound, _one_sided_bound(table_b, counts_b, table_a, counts_a, is_ratio))
    return bound


def _one_sided_bound(
    own: LimitTable,
    own_counts: np.ndarray,
    other: LimitTable,
    other_counts: np.ndarray,
    is_ratio: bool,
) -> float:
    """Bound how far one group's rate falls behind the other's, given the counts at each cut-off."""
    # Neighbouring cut-offs mostly share their limits, and one of them stands for all.
    columns = own.column(own.size - own_counts), other.column(other_counts)
    is_new = np.diff(columns, prepend=-1).any(axis=0)
    low = own.lower(own_counts[is_new])
    high = other.upper(other_counts[is_new])
    gap = shortfall(low, high, to_reference=True) if is_ratio else high - low
    return gap.max(initial=0)


@lru_cache(maxsize=512)
def _pair_limits(
    size_a: int, size_b: int, risk: float, is_fine: bool
) -> tuple[LimitTable, LimitTable]:
    """Return limits whose k-th levels, taken together, cover the k-th way of sharing the risk."""
    n_steps, n_counts = _FINE if is_fine else _COARSE
    # Each group's weight follows its noise.
    weights = np.maximum(np.sqrt(np.array([size_b, size_a]) / (size_a + size_b)), _LEAST_WEIGHT)
    z = _critical_value(weights[0], weights[1], risk) / weights
    shares = np.arange(1, n_steps + 1) / n_steps
    table_a = _limit_table(size_a, z[0] * shares, n_counts)
    table_b = _limit_table(size_b, z[1] * shares[::-1], n_counts)
    return table_a, table_b


def _limit_table(size: int, z: np.ndarray, n_counts: int) -> LimitTable:
    """Tabulate the upper limits of a cell's rate, at the risk `Φ(-z)` for each z."""
    # Even steps in the angle keep all the small counts, and follow the noise.
    counts = np.unique(np.rint(size * np.sin(np.linspace(0, np.pi / 2, n_counts)) ** 2))
    return LimitTable(size, counts, upper_limit(counts / size, size, ndtr(-z)[:, None]))


def _critical_value(a: float, b: float, risk: float) -> float:
    """Return the q that `a Z⁺ + b Z'⁺` exceeds with the given chance, for independent normals."""

    def tail(q: float) -> float:
        both, _ = quad(lambda z: np.exp(-z * z / 2) * ndtr((a * z - q) / b), 0, min(q / a, 9))
        return ndtr(-q / b) / 2 + both / np.sqrt(2 * np.pi) + ndtr(-q / a)

    root = optimize.brentq(lambda q: tail(q) - min(risk, _MOST_RISK), 0, 20)
    return root + 1e-6  # A numerical error must not make the bound too low.
