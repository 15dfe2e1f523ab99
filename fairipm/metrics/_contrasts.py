"""Each group against the reference: its signed gap and its impact ratio, with intervals."""

from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import ndtr

from fairipm.metrics._binomial import lower_limit, upper_limit, weighted_upper_limit
from fairipm.metrics._comparison import Panel
from fairipm.metrics._distances import cdf_gap
from fairipm.metrics._measures import lp_norm
from fairipm.metrics._ratios import Cuts
from fairipm.metrics._resampling import Resampler, critical_value


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def impact_ratios(panel: Panel, cuts: Cuts, at: np.ndarray) -> np.ndarray:
    """Return each group's rate over the reference's, or over the highest: (groups, len(at))."""
    rates = np.array([cuts.rates(sample.at(at)) for sample in panel.samples])
    base = rates.max(axis=0) if panel.reference is None else rates[panel.reference]
    return rates / np.where(base > 0, base, np.nan)


def worst_cut(panel: Panel, cuts: Cuts) -> Cuts:
    """Narrow a range to the one cut with the lowest ratio."""
    at = cuts.among(np.unique(panel.values))
    pieces = np.array_split(at, 1 + len(at) * len(panel.groups) // 2**22)
    lowest = np.concatenate([impact_ratios(panel, cuts, each).min(axis=0) for each in pieces])
    cut = at[np.nan_to_num(lowest, nan=2).argmin()]
    return Cuts(cut, cut, cuts.favorable)


def contrasts(
    panel: Panel,
    cuts: Cuts | None,
    favorable: str,
    n_resamples: int,
    level: float,
    seed: int,
    chosen_from: Cuts | None = None,
) -> dict[int, dict[str, float]]:
    """Return the figures of each group that the panel compares, by its code.

    If the cut is the worst of a range, it is partly the unluckiest: give that as `chosen_from`.
    """
    sign, reference, risk = 1 if favorable == "high" else -1, panel.reference, 1 - level
    if reference is None:
        means = [sign * sample.values @ np.diff(sample.cdf) for sample in panel.samples]
        ratios = means if cuts is None else impact_ratios(panel, cuts, np.array([cuts.low]))[:, 0]
        reference = int(np.lexsort((means, np.nan_to_num(ratios)))[-1])
        # The most favoured group in a sample is partly the luckiest, so allow for any being it.
        risk /= len(panel.groups) - 1
    ratio_risk = risk if chosen_from is None else _risk_at_each_cut(panel, chosen_from, risk)
    is_decision = np.isin(panel.values, [0, 1]).all()
    margins = None if is_decision else _gap_margins(panel, reference, n_resamples, level, seed)

    result = {}
    for position, group in enumerate(panel.groups):
        pair, gap, ratio = [position, reference], Estimate(0, 0, 0), Estimate(1, 1, 1)
        if position != reference:
            if margins is None:
                gap = _difference(*_rates(panel, pair, Cuts(0.5, 0.5, favorable), risk))
            else:
                gap = _signed_gap(panel, pair, sign, margins[position])
            if cuts is not None:
                ratio = _ratio(*_rates(panel, pair, cuts, ratio_risk))
            if panel.terms.weak[panel.stratum, panel.groups[pair]].any():
                gap, ratio = Estimate(gap.value, -1, 1), Estimate(ratio.value, 0, np.inf)
        result[int(group)] = Estimate(*np.clip(gap, -1.0, 1.0)).named("gap")
        if cuts is not None:
            is_defined = cuts.rates(panel.samples[reference].at(np.array(cuts.low))) > 0
            ratio = ratio if is_defined else Estimate(np.nan, 0, np.inf)
            result[int(group)] |= ratio.named("impact_ratio")
    return result


def _gap_margins(
    panel: Panel, reference: int, n_resamples: int, level: float, seed: int
) -> np.ndarray:
    """Bound each group's error against the reference, whichever group turned out to be that."""
    resampler, (first, second) = Resampler(panel, [lp_norm(np.inf)], seed), panel.pairs
    scaled = np.array(
        [
            np.concatenate([resampler.values(cdfs)[..., 0] / panel.noise for cdfs in draws])
            for draws in (resampler.permuted(n_resamples), resampler.errors(n_resamples))
        ]
    )
    sizes = panel.terms.effective_size[panel.stratum, panel.groups, None]
    reach = resampler.binomial_reach(level).max(axis=1, initial=0)
    reach = np.maximum(reach, upper_limit(0, sizes[:, 0], 1 - level))
    margins = np.zeros(len(sizes))
    for pair in np.flatnonzero((first == reference) | (second == reference)):
        group = first[pair] + second[pair] - reference
        largest = scaled[..., (first == group) | (second == group)].max(axis=-1)
        critical = critical_value(largest, level)
        margins[group] = max(critical * panel.noise[pair], np.hypot(reach[group], reach[reference]))
    return margins


def _signed_gap(panel: Panel, pair: list[int], sign: int, margin: float) -> Estimate:
    """Where the CDFs cross and both gaps are about as large, the sign too is in doubt.

    To flip it, the error's range must make up their difference. That is Kuiper's statistic, whose
    upper quantiles are under 1.5 times those of the largest error, which is the margin.
    """
    advantage = -sign * cdf_gap(*(panel.samples[k] for k in pair)).height
    ahead, behind = advantage.max(initial=0), -advantage.min(initial=0)
    value = ahead if ahead >= behind else -behind
    if abs(ahead - behind) <= 1.5 * margin:
        return Estimate(value, -behind - margin, ahead + margin)
    return Estimate(value, value - margin, value + margin)


def _rates(panel: Panel, pair: list[int], cuts: Cuts, risk: float) -> list[Estimate]:
    """Return two groups' favourable rates with exact limits at their effective sizes."""
    if panel.terms.membership is None:
        shares = np.where(panel.members == np.array(pair)[:, None], panel.shares, 0)
    else:
        shares = panel.shares[pair]
    selected = cuts.rates(panel.values <= cuts.low)
    rates, sizes = np.clip(shares @ selected, 0, 1), 1 / (shares**2).sum(axis=1)
    # Weights that go with the outcome, and the rows that estimated groups share, add noise.
    errors = shares * (selected - rates[:, None])
    variances = (errors**2).sum(axis=1)
    inflated = variances + max(-errors[0] @ errors[1], 0)
    implied = np.divide(rates * (1 - rates), inflated, out=sizes.copy(), where=inflated > 1e-30)
    sizes = np.clip(implied, 1, np.maximum(sizes, 1))
    low, high = (limit(rates, sizes, risk / 2) for limit in (lower_limit, upper_limit))
    if panel.weights is not None and panel.terms.membership is None:
        sides = [[own[(own > 1e-150) & (selected == side)] for side in (1, 0)] for own in shares]
        for k, (hits, misses) in enumerate(sides):
            # A constant cell cannot show how heavy the other outcome is, but its partner can.
            seen = sides[1 - k]
            heavier = seen[0].mean() / seen[1].mean() if all(map(len, seen)) else 1
            low[k] = min(low[k], 1 - weighted_upper_limit(misses, hits, risk / 2, 1 / heavier))
            high[k] = max(high[k], weighted_upper_limit(hits, misses, risk / 2, heavier))
    return [Estimate(*each) for each in zip(rates, low, high, strict=True)]


def _risk_at_each_cut(panel: Panel, cuts: Cuts, risk: float) -> float:
    """Return the risk at which intervals hold at every cut of a range at once.

    Against the log odds of the cut, a gap in units of its noise is an Ornstein-Uhlenbeck process.
    It passes ±z with a chance of about `2 Φ(-z) + z φ(z) span` (Miller and Siegmund, 1982).
    """
    n_rows, at = len(panel.values), cuts.among(np.unique(panel.values))
    if len(at) == 1:
        return risk
    below = np.array([np.count_nonzero(panel.values <= cut) for cut in (cuts.low, cuts.high)])
    span = np.ptp(np.log((below + 0.5) / (n_rows - below + 0.5)))
    z = optimize.brentq(
        lambda z: 2 * ndtr(-z) + span * z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) - risk, 0, 20
    )
    return max(2 * ndtr(-z), risk / len(at))


def _difference(a: Estimate, b: Estimate) -> Estimate:
    """Combine two rates' limits by Newcombe's square-and-add rule."""
    value = a.value - b.value
    below = np.hypot(a.value - a.low, b.high - b.value)
    return Estimate(value, value - below, value + np.hypot(a.high - a.value, b.value - b.low))


def _ratio(a: Estimate, b: Estimate) -> Estimate:
    """Return the ratios r at which `_difference` of a and r times b just reaches zero."""

    def lowest(top: Estimate, bottom: Estimate) -> float:
        product, own = top.value * bottom.value, top.low * (2 * top.value - top.low)
        root = np.sqrt(max(product**2 - own * bottom.high * (2 * bottom.value - bottom.high), 0))
        return own / (product + root) if own > 0 else 0.0

    inverse = lowest(b, a)
    return Estimate(a.value / (b.value or np.nan), lowest(a, b), 1 / inverse if inverse else np.inf)
