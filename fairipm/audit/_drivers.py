"""Each feature's part in the gap between a group's mean raw score and the reference's."""

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd

from fairipm.metrics._comparison import Comparison
from fairipm.metrics._means import Estimate, GroupMeans, interval
from fairipm.metrics._panel import Panel, take

_KEYS = ["attribute", "group", "reference", "feature"]


def driver_table(
    comparison: Comparison,
    references: list[Hashable],
    contributions: pd.DataFrame,
    of_baseline: pd.DataFrame | None,
    level: float,
) -> pd.DataFrame:
    """`references` holds the group with which each attribute's others are compared."""
    own = dict(_drivers(comparison, references, contributions, level))
    if of_baseline is None:
        rows = [(*key, *estimate) for key, estimate in own.items()]
        return pd.DataFrame(rows, columns=[*_KEYS, "contribution", "low", "high"])
    old = dict(_drivers(comparison, references, of_baseline, level))
    unused = Estimate(0, 0, 0)
    rows = [(*key, *own.get(key, unused), *old.get(key, unused)) for key in own | old]
    figures = ["contribution", "low", "high", "baseline", "baseline_low", "baseline_high"]
    return pd.DataFrame(rows, columns=[*_KEYS, *figures])


def _drivers(
    comparison: Comparison, references: list[Hashable], contributions: pd.DataFrame, level: float
) -> Iterator[tuple[tuple[Hashable, ...], Estimate]]:
    for index, (terms, label) in enumerate(zip(comparison.terms, references, strict=True)):
        attribute, reference = terms.attribute, terms.attribute.labels.index(label)
        panels = [
            panel
            for panel in comparison.panels
            if (panel.attribute, panel.column) == (index, 0) and reference in panel.groups
        ]
        groups = sorted({int(group) for panel in panels for group in panel.groups} - {reference})
        found = {}
        for feature, column in contributions.items():
            means = [GroupMeans(panel, take(column.to_numpy(), panel.rows)) for panel in panels]
            for group in groups:
                found[group, feature] = _gap(panels, means, group, reference, level)
        for group in groups:
            for feature in contributions.columns:
                key = attribute.name, attribute.labels[group], label, feature
                yield key, found[group, feature]


def _gap(
    panels: list[Panel], means: list[GroupMeans], group: int, reference: int, level: float
) -> Estimate:
    """Average the signed gap over the strata that hold both groups, as training weighs them."""
    total, value, influences = 0.0, 0.0, []
    for panel, own in zip(panels, means, strict=True):
        if group in panel.groups:
            first, second = np.searchsorted(panel.groups, [group, reference])
            share = panel.terms.share[panel.stratum]
            total, value = total + share, value + share * (own.means[first] - own.means[second])
            influences.append(share * own.influence(first, second))
    return interval(value / total, np.concatenate(influences) / total, (1 - level) / 2)
