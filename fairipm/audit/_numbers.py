"""Reduce the rows to the summaries that the page shows. No row outlives this module."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.problem import Metadata
from fairipm._types import Seed
from fairipm.audit._curves import Curves, make_curves
from fairipm.metrics._comparison import Comparison, Options
from fairipm.metrics._group_report import group_table
from fairipm.metrics._ratios import Decision
from fairipm.metrics._report import check_resampling, distance_table

_OF_DECISIONS = [
    *("selection_rate", "impact_ratio", "impact_ratio_low", "impact_ratio_high"),
    *("tpr", "fpr", "precision"),
]


class Resampling(NamedTuple):
    n_resamples: int
    confidence_level: float
    random_state: Seed

    def check(self) -> None:
        check_resampling(self.n_resamples, self.confidence_level)
        # With fewer, no p-value is small enough, and the page would put any gap down to chance.
        fewest = math.ceil(1 / (1 - self.confidence_level) - 1e-6)
        if self.n_resamples < fewest:
            raise ValueError(
                f"confidence_level={self.confidence_level} needs n_resamples of at least {fewest}; "
                f"got {self.n_resamples}."
            )


class Attribute(NamedTuple):
    name: Hashable
    labels: list[Hashable]
    reference: Hashable  # a label, or None
    is_estimated: bool


@dataclass(frozen=True)
class Scope:
    """What was compared."""

    n_rows: int
    n_weightless: int
    is_weighted: bool
    attributes: list[Attribute]
    n_levels: int  # of the control features; 0 without them
    control_names: list[str]
    is_averaged: bool  # overall figures are the mean over those levels, and not the worst
    quantity: str  # "score", "decision" or "loss"
    are_labels: bool
    classes: list[Hashable] | None
    positive: Hashable  # the class that the predictions speak for, or None if each is compared
    options: Options
    decision: Decision
    has_own_decisions: bool  # the rates are those of the model's `predict`
    confidence_level: float

    @property
    def things(self) -> str:
        """What is compared, in the plural."""
        return "errors" if self.quantity == "loss" else f"{self.quantity}s"

    @property
    def is_favourable(self) -> bool:
        """Whether to be selected is a benefit, as neither an error nor every class can be."""
        return self.quantity != "loss" and (self.classes is None or self.positive is not None)


class Findings(NamedTuple):
    scope: Scope
    groups: pd.DataFrame
    distances: pd.DataFrame
    curves: list[Curves]


def measure(
    comparison: Comparison,
    decided: Comparison | None,
    metadata: Metadata,
    options: Options,
    decision: Decision,
    resampling: Resampling,
) -> Findings:
    """`decided` holds a classifier's own decisions, for scores that come with no cut-off."""
    groups = group_table(comparison, decision, *resampling)
    if decided is not None:
        rates = group_table(decided, decision, *resampling).filter(_OF_DECISIONS)
        groups = groups.assign(**rates)
    people, (_, _, classes, positive, hard) = comparison.people, comparison.predictions
    _, controls, weights = metadata
    is_one_class = len(comparison.column_names) == 1 and (
        len(classes or []) == 2 or options.pos_label is not None
    )
    scope = Scope(
        n_rows=len(comparison.values),
        n_weightless=0 if weights is None else int((np.asarray(weights, float) == 0).sum()),
        is_weighted=comparison.weights is not None,
        attributes=[
            Attribute(name, labels, None if at is None else labels[at], estimated is not None)
            for name, labels, _, estimated, at in people.attributes
        ],
        n_levels=0 if people.controls is None else len(people.controls.labels),
        control_names=_column_names(controls),
        is_averaged=people.controls is not None and people.grouping.over_controls == "mean",
        quantity=comparison.quantity.lower(),
        are_labels=hard,
        classes=classes,
        positive=classes[positive] if classes and is_one_class else None,
        options=options,
        decision=decision,
        has_own_decisions=decided is not None,
        confidence_level=resampling.confidence_level,
    )
    curves = [] if hard else make_curves(comparison, groups, decision.favorable)
    return Findings(scope, groups, distance_table(comparison, *resampling), curves)


def _column_names(table: Any) -> list[str]:
    names = getattr(table, "columns", [getattr(table, "name", None)])
    names = table if isinstance(table, Mapping) else names
    return [name for name in names if isinstance(name, str) and name]
