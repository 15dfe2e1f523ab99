"""The changes from the baseline, each judged as better or worse."""

from collections.abc import Hashable
from typing import NamedTuple

import pandas as pd

from fairipm._measure.statistics import Estimate
from fairipm.audit._accuracy import is_higher_better
from fairipm.audit._findings import Findings
from fairipm.audit._sections.about import About
from fairipm.audit._sections.rows import Row, rows_of


class ChangeInAccuracy(NamedTuple):
    measure: str
    is_higher_better: bool
    old: float
    new: float
    difference: Estimate
    judgement: str


class ChangeInFairness(NamedTuple):
    """An attribute's figures as the page shows them, which for a ratio rise with fairness."""

    attribute: Hashable
    old: float
    new: float
    difference: Estimate
    judgement: str
    is_fairer: bool  # on these rows, whether or not by more than chance
    old_verdict: str | None


def judge(row: Row, is_rise_better: bool) -> str:
    """Return "unknown", "same", "better", "worse" or "unclear" for a row's change."""
    if pd.isna(row["change"]):
        return "unknown"
    if row["change_low"] == 0 and row["change_high"] == 0:
        return "same"
    if row["change_low"] > 0:
        return "better" if is_rise_better else "worse"
    if row["change_high"] < 0:
        return "worse" if is_rise_better else "better"
    return "unclear"


def changes_in_accuracy(found: Findings) -> list[ChangeInAccuracy]:
    assert found.comparison is not None
    changes = []
    for row in rows_of(found.comparison[found.comparison["attribute"].isna()]):
        is_rise_better = is_higher_better(row["measure"], found.rule)
        change = ChangeInAccuracy(
            measure=row["measure"],
            is_higher_better=is_rise_better,
            old=row["baseline"],
            new=row["model"],
            difference=Estimate(row["change"], row["change_low"], row["change_high"]),
            judgement=judge(row, is_rise_better),
        )
        changes.append(change)
    return changes


def changes_in_fairness(found: Findings, about: About) -> list[ChangeInFairness]:
    assert found.comparison is not None
    sign = -1 if about.is_ratio else 1
    changes = []
    for row in rows_of(found.comparison[found.comparison["attribute"].notna()]):
        low, high = sorted([sign * row["change_low"], sign * row["change_high"]])
        change = ChangeInFairness(
            attribute=row["attribute"],
            old=about.shown_value(row["baseline"]),
            new=about.shown_value(row["model"]),
            difference=Estimate(sign * row["change"], low, high),
            judgement=judge(row, is_rise_better=False),
            is_fairer=row["change"] < 0,
            old_verdict=found.baseline_verdicts.get(row["attribute"]),
        )
        changes.append(change)
    return changes
