"""A budget's metric on the audited rows, with an interval for each attribute."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from fairipm._data.checks import make_rng
from fairipm.audit._numbers import Resampling
from fairipm.metrics._comparison import Comparison, Panel
from fairipm.metrics._contrasts import contrasts, worst_cut
from fairipm.metrics._intervals import summarise
from fairipm.metrics._measures import unfairness_by_attribute
from fairipm.metrics._ratios import Cuts, Decision, NobodySelected
from fairipm.metrics._scorers import FairnessScorer


def budget_table(
    comparison: Comparison,
    scorer: FairnessScorer,
    budgets: Mapping[Hashable, float],
    resampling: Resampling,
) -> pd.DataFrame:
    """Return a row for each attribute that has a budget."""
    n_resamples, level, random_state = resampling
    seed, records = int(make_rng(random_state).integers(2**31)), []
    for index, name in enumerate(comparison.people.names):
        if name not in budgets:
            continue
        own = _one_attribute(comparison, index)
        try:
            value = unfairness_by_attribute(own, scorer.measure).item()
        except NobodySelected:
            value, low, high = np.nan, np.nan, np.nan
        else:
            if scorer.metric == "ratio":
                low, high = _ratio_limits(own, Decision(**scorer.own_params), level)
            else:
                summary = summarise(own, [scorer.measure], n_resamples, level, seed)
                low, high = summary.low.item(), summary.high.item()
        records.append((name, scorer.metric, budgets[name], value, low, high))
    return pd.DataFrame(
        records, columns=["attribute", "metric", "budget", "value", "ci_low", "ci_high"]
    )


def _one_attribute(comparison: Comparison, index: int) -> Comparison:
    return comparison._replace(
        panels=[replace(p, attribute=0) for p in comparison.panels if p.attribute == index],
        terms=[comparison.terms[index]],
        people=comparison.people._replace(attributes=[comparison.people.attributes[index]]),
    )


def _ratio_limits(comparison: Comparison, decision: Decision, level: float) -> np.ndarray:
    """Return limits for 1 minus the worst ratio over groups, strata and cut-offs.

    The largest of the upper limits holds whenever that of the truly worst ratio does, so it needs
    no allowance for the number of groups. The largest of the lower limits does need one.
    """
    cuts, by_panel = decision.cuts(comparison), []
    joint_level = 1 - (1 - level) / sum(len(panel.groups) - 1 for panel in comparison.panels)
    strictest = cuts.high if cuts.favorable == "high" else cuts.low
    for panel in comparison.panels:
        worst = worst_cut(panel, cuts)
        # The strictest cut selects the fewest rows, so the truth can be worst there unseen.
        tried = {worst, Cuts(strictest, strictest, cuts.favorable)}
        lowest = min(_lowest(panel, each, cuts, level, "impact_ratio_low") for each in tried)
        highest = _lowest(panel, worst, cuts, joint_level, "impact_ratio_high")
        by_panel.append(np.clip([1 - highest, 1 - lowest], 0, 1))
    return comparison.by_attribute(np.array(by_panel))[0]


def _lowest(panel: Panel, cut: Cuts, among: Cuts, level: float, limit: str) -> float:
    # The ratios' limits need no resampling. Only the gaps, which go unused, depend on it.
    figures = contrasts(panel, cut, cut.favorable, 1, level, 0, among)
    return min(each[limit] for each in figures.values())
