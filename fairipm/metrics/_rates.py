"""Intervals for the groups' favourable rates, and for the difference and the ratio of two."""

import numpy as np
from scipy import optimize
from scipy.special import ndtr, ndtri, stdtrit

from fairipm._data.people import by_person
from fairipm._measure.cdfs import Cuts, Panel
from fairipm._measure.statistics import Estimate, typical_size
from fairipm.metrics._binomial import lower_limit, upper_limit, weighted_upper_limit

_LEAST_SHARE = 1e-150  # The square of a smaller share could underflow.


def rate_intervals(panel: Panel, groups: list[int], cuts: Cuts, risk: float) -> list[Estimate]:
    """Return some groups' favourable rates with exact limits at their effective sizes."""
    shares = panel.shares_of(groups)
    selected = cuts.rates(panel.values <= cuts.low)
    rates = np.clip(shares @ selected, 0, 1)
    sizes = _sizes_of_rows(shares, selected, rates)
    if panel.people is not None:
        sizes = np.minimum(sizes, sizes_of_people(panel, groups, selected, risk))
    low = lower_limit(rates, sizes, risk / 2)
    high = upper_limit(rates, sizes, risk / 2)
    if panel.weights is not None and panel.terms.membership is None:
        for group, (own_low, own_high) in enumerate(_weighted_limits(shares, selected, risk / 2)):
            low[group] = min(low[group], own_low)
            high[group] = max(high[group], own_high)
    return [Estimate(*each) for each in zip(rates, low, high, strict=True)]


def _sizes_of_rows(shares: np.ndarray, selected: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Return the numbers of unweighted rows that would show the groups' rates as exactly."""
    sizes = 1 / (shares**2).sum(axis=1)
    # Weights that go with the outcome, and the rows that estimated groups share, add noise.
    variances = _cautious_variances(shares * (selected - rates[:, None]))
    implied = np.divide(rates * (1 - rates), variances, out=sizes.copy(), where=variances > 1e-30)
    return np.clip(implied, 1, np.maximum(sizes, 1))


def _cautious_variances(errors: np.ndarray) -> np.ndarray:
    """Return each group's variance, raised by its most negative covariance with another group."""
    covariances = errors @ errors.T
    return covariances.diagonal() - np.minimum(covariances.min(axis=1), 0)


def _weighted_limits(
    shares: np.ndarray, selected: np.ndarray, risk: float
) -> list[tuple[float, float]]:
    """Return each group's lower and upper limit, from the weights of its hits and its misses."""
    hits = [own[(own > _LEAST_SHARE) & (selected == 1)] for own in shares]
    misses = [own[(own > _LEAST_SHARE) & (selected == 0)] for own in shares]
    limits = []
    for group in range(len(shares)):
        # A constant cell cannot show how heavy the other outcome is, but the others can.
        other_hits = np.concatenate(hits[:group] + hits[group + 1 :])
        other_misses = np.concatenate(misses[:group] + misses[group + 1 :])
        hit_to_miss = 1.0
        if len(other_hits) and len(other_misses):
            hit_to_miss = other_hits.mean() / other_misses.mean()
        low = 1 - weighted_upper_limit(misses[group], hits[group], risk, 1 / hit_to_miss)
        high = weighted_upper_limit(hits[group], misses[group], risk, hit_to_miss)
        limits.append((low, high))
    return limits


def sizes_of_people(panel: Panel, groups: list[int], event: np.ndarray, risk: float) -> np.ndarray:
    """Return the numbers of independent rows that would show the groups' rates as exactly.

    This is Korn and Graubard's rule. It allows for one more person, all of whose rows have the rare
    side of the event, since a small sample may hold no such person.
    """
    shares = panel.shares_of(groups)
    rates = np.clip((shares * event).sum(axis=1), 0, 1)
    errors = shares * (event - rates[:, None])
    variances = _cautious_variances(np.array([by_person(each, panel.people) for each in errors]))
    unseen = np.array([typical_size(by_person(each, panel.people)) for each in shares])
    variances += (unseen * np.maximum(rates, 1 - rates)) ** 2
    fewest = np.maximum(panel.effective_people[groups], 1)
    normal_to_t = (ndtri(risk / 2) / stdtrit(np.maximum(fewest - 1, 1), risk / 2)) ** 2
    sizes = np.minimum(normal_to_t * rates * (1 - rates) / variances, 1 / (shares**2).sum(axis=1))
    return np.maximum(sizes, fewest)


def risk_at_each_cut(panel: Panel, cuts: Cuts, risk: float) -> float:
    """Return the risk at which intervals hold at every cut of a range at once.

    Against the log odds of the cut, a gap in units of its noise is an Ornstein-Uhlenbeck process.
    It passes ±z with a chance of about `2 Φ(-z) + z φ(z) span` (Miller and Siegmund, 1982).
    """
    n_cuts = len(cuts.among(np.unique(panel.values)))
    if n_cuts == 1:
        return risk
    below = np.array([np.count_nonzero(panel.values <= cut) for cut in (cuts.low, cuts.high)])
    above = len(panel.values) - below
    span = np.ptp(np.log((below + 0.5) / (above + 0.5)))

    def chance_to_pass(z: float) -> float:
        return 2 * ndtr(-z) + span * z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)

    critical = optimize.brentq(lambda z: chance_to_pass(z) - risk, 0, 20)
    return max(2 * ndtr(-critical), risk / n_cuts)


def difference_interval(a: Estimate, b: Estimate) -> Estimate:
    """Return a less b, with their limits combined by Newcombe's square-and-add rule."""
    value = a.value - b.value
    below = np.hypot(a.value - a.low, b.high - b.value)
    above = np.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value, value - below, value + above)


def ratio_interval(a: Estimate, b: Estimate) -> Estimate:
    """Return a over b, and the ratios r at which the interval of `a - r b` just reaches zero."""
    value = a.value / b.value if b.value else np.nan
    lowest_inverse = _lowest_ratio(b, a)
    high = 1 / lowest_inverse if lowest_inverse else np.inf
    return Estimate(value, _lowest_ratio(a, b), high)


def _lowest_ratio(top: Estimate, bottom: Estimate) -> float:
    """Return the lower limit of `top / bottom`, which is the smaller root of a quadratic."""
    product = top.value * bottom.value
    constant = top.low * (2 * top.value - top.low)
    if not constant > 0:
        return 0.0
    discriminant = product**2 - constant * bottom.high * (2 * bottom.value - bottom.high)
    return constant / (product + np.sqrt(max(discriminant, 0)))
