"""One attribute's unfairness with the interval from which a budget's verdict is read.

An upper limit needs no allowance for the number of pairs and cut-offs, since it holds whenever that
of the truly worst one does. A lower limit does need it, since any of them can be unlucky.
"""

from itertools import permutations

import numpy as np
from scipy.special import ndtri

from fairipm.metrics._bounds import upper_bounds
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._contrasts import rate_limits, ratio_limits, risk_at_each_cut, worst_cut
from fairipm.metrics._decision import Cuts, NobodySelected
from fairipm.metrics._intervals import summarise
from fairipm.metrics._means import Estimate, MeanGap
from fairipm.metrics._measures import unfairness_by_attribute
from fairipm.metrics._panel import Panel
from fairipm.metrics._registry import measure_of, metric_of
from fairipm.metrics._resampling import Resampling
from fairipm.metrics._specification import Specification

# The certificate's bound takes this share of the risk, because "holds" is the claim that is filed.
_RISK_FOR_BOUND = 0.8
_MOST_BOUNDED_PAIRS = 300  # each needs its own table of binomial limits
_CUTS_TRIED = 9


def limits(
    comparison: Comparison, specification: Specification, resampling: Resampling, n_tests: int = 1
) -> Estimate:
    """The lower limits of `n_tests` such calls all hold at once, at the resampling's level."""
    measure, risk = measure_of(specification), 1 - resampling.level
    try:
        value = unfairness_by_attribute(comparison, measure).item()
    except NobodySelected:
        return Estimate(np.nan, np.nan, np.nan)
    is_bounded = specification.max_unfairness is not None and _can_bound(comparison, specification)
    upper_risk = risk * (_RISK_FOR_BOUND if is_bounded else 0.5)
    lower_risk = min(risk - upper_risk, risk / n_tests)

    decision = specification.decision if specification.metric == "ratio" else None
    if decision is not None:
        low, high = _of_ratios(comparison, decision.cuts(comparison), lower_risk, upper_risk)
    elif specification.metric == "mean":
        relative = specification.metric_params.get("relative", False)
        low, high = _of_means(comparison, relative, lower_risk, upper_risk)
    else:
        # No largest error has a longer tail than one normal error, so this widens it enough.
        widening = ndtri(lower_risk) / ndtri(risk / 2)
        summary = summarise(comparison, [measure], resampling, widening)
        low, high = summary.low.item(), summary.high.item()
    if is_bounded:
        high = upper_bounds(comparison, decision, 1 - upper_risk, n_tests).item()
    if comparison.terms[0].is_partial:
        high = measure.ceiling
    return Estimate(value, float(np.clip(low, 0, value)), float(max(high, value)))


def verdict(estimate: Estimate, budget: float) -> str:
    if estimate.high <= budget:
        return "holds"
    return "fails" if estimate.low > budget else "undecided"


def _can_bound(comparison: Comparison, specification: Specification) -> bool:
    return (
        metric_of(specification).can_certify
        and comparison.weights is None
        and comparison.terms[0].membership is None
        and comparison.encoded.over_controls != "mean"
        and _count_pairs(comparison) <= _MOST_BOUNDED_PAIRS
    )


def _count_pairs(comparison: Comparison) -> int:
    return sum(len(panel.pairs[0]) for panel in comparison.panels)


def _of_ratios(
    comparison: Comparison, cuts: Cuts, lower_risk: float, upper_risk: float
) -> np.ndarray:
    by_panel = []
    for panel in comparison.panels:
        n_ratios = _count_pairs(comparison) * (2 if panel.reference is None else 1)
        risk = risk_at_each_cut(panel, cuts, 2 * lower_risk / n_ratios)
        points = cuts.among(np.unique(panel.values))
        spaced = np.unique(points[np.linspace(0, len(points) - 1, _CUTS_TRIED).astype(int)])
        low = high = 0.0
        for cut in {worst_cut(panel, cuts), *(Cuts(at, at, cuts.favorable) for at in spaced)}:
            low = max(low, 1 - min(each.high for each in _ratios(panel, cut, risk)))
            high = max(high, 1 - min(each.low for each in _ratios(panel, cut, 2 * upper_risk)))
        by_panel.append([low, high])
    return comparison.by_attribute(np.array(by_panel))[0]


def _ratios(panel: Panel, cut: Cuts, risk: float) -> list[Estimate]:
    """Return every ratio that the metric looks at, and not only those to the sample's best."""
    groups, doubtful = list(range(len(panel.groups))), panel.doubtful
    rates = rate_limits(panel, groups, cut, risk)
    return [
        Estimate(np.nan, 0, np.inf)
        if doubtful[a] or doubtful[b]
        else ratio_limits(rates[a], rates[b])
        for a, b in permutations(groups, 2)
        if panel.reference in (None, b)
    ]


def _of_means(
    comparison: Comparison, relative: bool, lower_risk: float, upper_risk: float
) -> np.ndarray:
    by_panel, lower_risk = [], lower_risk / _count_pairs(comparison)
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
