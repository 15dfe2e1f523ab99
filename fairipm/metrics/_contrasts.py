"""Each group against the reference: its gaps and its impact ratio, with intervals."""

from typing import Any

import numpy as np
from scipy import optimize
from scipy.special import ndtr

from fairipm.metrics._binomial import lower_limit, upper_limit, weighted_upper_limit
from fairipm.metrics._decision import Cuts
from fairipm.metrics._distances import cdf_gap
from fairipm.metrics._means import Estimate, GroupMeans
from fairipm.metrics._measures import lp_norm, snapped
from fairipm.metrics._panel import Panel
from fairipm.metrics._resampling import Resampler, Resampling, critical_value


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


def most_favoured(panel: Panel, cut: Cuts | None, favorable: str) -> int:
    """Return the position of the group with the highest rate or, among equals, the best mean."""
    sign = 1 if favorable == "high" else -1
    means = [sign * sample.values @ np.diff(sample.cdf) for sample in panel.samples]
    if cut is None:
        return int(np.lexsort([means])[-1])
    rates = [cut.rates(sample.at(np.array(cut.low))) for sample in panel.samples]
    return int(np.lexsort((means, rates))[-1])


def contrasts(
    panel: Panel, cut: Cuts | None, among: Cuts | None, favorable: str, resampling: Resampling
) -> dict[int, dict[str, Any]]:
    """Return the figures of each group that the panel compares, by its code.

    `cut` is the worst of the range `among`, and so is partly the unluckiest.
    """
    reference, risk = panel.reference, 1 - resampling.level
    favourite = most_favoured(panel, cut, favorable)
    if reference is None:
        # The most favoured group in a sample is partly the luckiest, so allow for any being it.
        reference, risk = favourite, risk / (len(panel.groups) - 1)
    is_decision = np.isin(panel.values, [0, 1]).all()
    margins = None if is_decision else _gap_margins(panel, reference, resampling)
    means, sign = GroupMeans(panel, panel.values), 1 if favorable == "high" else -1
    ratio_risk = risk if among is None else risk_at_each_cut(panel, among, risk)

    result = {}
    for position, group in enumerate(panel.groups):
        pair = [position, reference]
        gap, mean_gap, ratio = Estimate(0, 0, 0), Estimate(0, 0, 0), Estimate(1, 1, 1)
        if position != reference:
            if margins is None:
                gap = _difference(*rate_limits(panel, pair, Cuts(0.5, 0.5, favorable), risk))
            else:
                gap = _signed_gap(panel, pair, sign, margins[position])
            mean_gap = means.gap(position, reference, risk / 2)
            if cut is not None:
                ratio = ratio_limits(*rate_limits(panel, pair, cut, ratio_risk))
            if panel.doubtful[pair].any():
                gap, ratio = Estimate(gap.value, -1, 1), Estimate(ratio.value, 0, np.inf)
        figures = {
            "reference": panel.label(reference),
            "is_reference": position == reference,
            "is_most_favoured": position == favourite,
            **Estimate(*snapped(np.clip(gap, -1.0, 1.0))).named("gap"),
            **mean_gap.named("mean_gap"),
            "relative_gap": mean_gap.value / (means.own[reference] or np.nan),
        }
        if cut is not None:
            rates = [cut.rates(panel.samples[k].at(np.array(cut.low))) for k in pair]
            if not rates[1] or (position != reference and panel.impossible[pair].any()):
                ratio = Estimate(np.nan, 0, np.inf)
            figures |= Estimate(*snapped(np.array(ratio, dtype=float))).named("impact_ratio")
            if panel.terms.adjustment is not None:
                figures["selection_rate"] = float(rates[0])
        result[int(group)] = figures
    return result


def _gap_margins(panel: Panel, reference: int, resampling: Resampling) -> np.ndarray:
    """Bound each group's error against the reference, whichever group turned out to be that."""
    resampler, (first, second) = Resampler(panel, [lp_norm(np.inf)], resampling.seed), panel.pairs
    n_resamples, level = resampling.n_resamples, resampling.level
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
    advantage = np.clip(-sign * cdf_gap(*(panel.samples[k] for k in pair)).height, -1, 1)
    ahead, behind = advantage.max(initial=0), -advantage.min(initial=0)
    value = ahead if ahead >= behind else -behind
    if abs(ahead - behind) <= 1.5 * margin:
        return Estimate(value, -behind - margin, ahead + margin)
    return Estimate(value, value - margin, value + margin)


def rate_limits(panel: Panel, groups: list[int], cuts: Cuts, risk: float) -> list[Estimate]:
    """Return some groups' favourable rates with exact limits at their effective sizes."""
    if panel.terms.membership is None:
        shares = np.where(panel.members == np.array(groups)[:, None], panel.shares, 0)
    else:
        shares = panel.shares[groups]
    selected = cuts.rates(panel.values <= cuts.low)
    rates, sizes = np.clip(shares @ selected, 0, 1), 1 / (shares**2).sum(axis=1)
    # Weights that go with the outcome, and the rows that estimated groups share, add noise.
    errors = shares * (selected - rates[:, None])
    covariances = errors @ errors.T
    inflated = covariances.diagonal() - np.minimum(covariances.min(axis=1), 0)
    implied = np.divide(rates * (1 - rates), inflated, out=sizes.copy(), where=inflated > 1e-30)
    sizes = np.clip(implied, 1, np.maximum(sizes, 1))
    low, high = (limit(rates, sizes, risk / 2) for limit in (lower_limit, upper_limit))
    if panel.weights is not None and panel.terms.membership is None:
        sides = [[own[(own > 1e-150) & (selected == side)] for side in (1, 0)] for own in shares]
        for k, (hits, misses) in enumerate(sides):
            # A constant cell cannot show how heavy the other outcome is, but the others can.
            seen = [np.concatenate(side) for side in zip(*sides[:k], *sides[k + 1 :], strict=True)]
            heavier = seen[0].mean() / seen[1].mean() if all(map(len, seen)) else 1
            low[k] = min(low[k], 1 - weighted_upper_limit(misses, hits, risk / 2, 1 / heavier))
            high[k] = max(high[k], weighted_upper_limit(hits, misses, risk / 2, heavier))
    return [Estimate(*each) for each in zip(rates, low, high, strict=True)]


def risk_at_each_cut(panel: Panel, cuts: Cuts, risk: float) -> float:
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


def ratio_limits(a: Estimate, b: Estimate) -> Estimate:
    """Return the ratios r at which `_difference` of a and r times b just reaches zero."""

    def lowest(top: Estimate, bottom: Estimate) -> float:
        product, own = top.value * bottom.value, top.low * (2 * top.value - top.low)
        root = np.sqrt(max(product**2 - own * bottom.high * (2 * bottom.value - bottom.high), 0))
        return own / (product + root) if own > 0 else 0.0

    inverse = lowest(b, a)
    return Estimate(a.value / (b.value or np.nan), lowest(a, b), 1 / inverse if inverse else np.inf)
