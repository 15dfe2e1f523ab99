"""Each feature's part in the gap between a group's mean raw score and the reference's."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairipm._measure.cdfs import Panel, take
from fairipm._measure.statistics import Estimate, GroupMeans, interval
from fairipm.audit._findings import Findings

_OF_MODEL = ["contribution", "low", "high"]
_OF_BASELINE = ["baseline", "baseline_low", "baseline_high"]


class _Key(NamedTuple):
    """The first columns of the table of drivers."""

    attribute: Hashable
    group: Hashable
    reference: Hashable
    feature: Hashable


def driver_table(
    found: Findings, contributions: pd.DataFrame | None, of_baseline: pd.DataFrame | None
) -> pd.DataFrame | None:
    if contributions is None:
        return None
    new = _drivers(found, contributions)
    rows: list[tuple[Hashable, ...]]
    if of_baseline is None:
        rows = [(*key, *estimate) for key, estimate in new.items()]
        return pd.DataFrame(rows, columns=[*_Key._fields, *_OF_MODEL])
    old = _drivers(found, of_baseline)
    unused = Estimate(0, 0, 0)  # The part of a feature that only the other model has.
    rows = [(*key, *new.get(key, unused), *old.get(key, unused)) for key in new | old]
    return pd.DataFrame(rows, columns=[*_Key._fields, *_OF_MODEL, *_OF_BASELINE])


def _drivers(found: Findings, contributions: pd.DataFrame) -> dict[_Key, Estimate]:
    drivers = {}
    for index, attribute in enumerate(found.attributes):
        reference_label = attribute.usual_reference
        reference = attribute.labels.index(reference_label)
        all_panels = found.model.scores.of_attribute(index).whole_panels()
        panels = [panel for panel in all_panels if panel.column == 0 and reference in panel.groups]
        groups = sorted({int(group) for panel in panels for group in panel.groups} - {reference})
        # The means of one feature serve all groups, although the table is ordered by group.
        gaps = {}
        for feature, column in contributions.items():
            means = [GroupMeans(panel, take(column.to_numpy(), panel.rows)) for panel in panels]
            for group in groups:
                gaps[group, feature] = _gap(panels, means, group, reference, found.confidence_level)
        for group in groups:
            for feature in contributions.columns:
                key = _Key(attribute.name, attribute.labels[group], reference_label, feature)
                drivers[key] = gaps[group, feature]
    return drivers


def _gap(
    panels: list[Panel],
    means: list[GroupMeans],
    group: int,
    reference: int,
    confidence_level: float,
) -> Estimate:
    """Average the signed gap over the strata that hold both groups, as training weighs them."""
    total_share = 0.0
    weighted_gap = 0.0
    influences = []
    for panel, own in zip(panels, means, strict=True):
        if group not in panel.groups:
            continue
        first, second = np.searchsorted(panel.groups, [group, reference])
        share = panel.terms.share[panel.stratum]
        total_share += share
        weighted_gap += share * (own.means[first] - own.means[second])
        influences.append(share * own.influence(first, second))
    # A row is in one stratum, but a person can have rows in several.
    counts_rows = panels[0].people is None
    influence = np.concatenate(influences) if counts_rows else np.sum(influences, axis=0)
    risk = (1 - confidence_level) / 2
    return interval(weighted_gap / total_share, influence / total_share, risk)
