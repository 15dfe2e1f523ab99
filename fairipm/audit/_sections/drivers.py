"""The section "What drives the gap?"."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairipm._estimators.offset import OFFSET
from fairipm.audit._attributes import FEWEST_ROWS, of_attribute
from fairipm.audit._findings import Findings
from fairipm.audit._sections.rows import Row, rows_of

_MOST_GROUPS = 3  # for each attribute
_MOST_FEATURES = 8  # for each group, apart from the offset
# A bar starts in the middle of its cell. These are percentages of the cell's width.
_MIDDLE = 50
_LONGEST_BAR = 48
_LEAST_SCALE = 1e-300  # which keeps the bars finite if every part is zero


class Bar(NamedTuple):
    left: float
    width: float


class Driver(NamedTuple):
    row: Row
    is_offset: bool
    is_corrected_model: bool  # It is an offset that is a whole model, and not a column.
    bar: Bar
    baseline_bar: Bar


class Total(NamedTuple):
    n_features: int
    contribution: float
    baseline: float


class GroupDrivers(NamedTuple):
    group: Hashable
    reference: Hashable
    drivers: list[Driver]
    others: Total  # of the features that are not listed
    total: Total


class AttributeDrivers(NamedTuple):
    name: Hashable
    groups: list[GroupDrivers]  # those with the largest parts
    n_groups: int
    is_cut_short: bool


class DriversSection:
    def __init__(self, found: Findings, table: pd.DataFrame, offset: str | None) -> None:
        self.has_baseline = "baseline" in table
        # A tiny group's drivers would describe individuals, unless they are averaged over levels.
        is_averaged = found.model.scores.encoded.over_controls in ("worst", "mean")
        self.attributes = [
            _attribute_drivers(attribute.name, table, offset)
            for attribute in found.attributes
            if is_averaged or attribute.smallest_cell >= FEWEST_ROWS
        ]


def _attribute_drivers(name: Hashable, table: pd.DataFrame, offset: str | None) -> AttributeDrivers:
    by_group: dict[Hashable, list[Row]] = {}
    for row in sorted(rows_of(of_attribute(table, name)), key=_size, reverse=True):
        by_group.setdefault(row["group"], []).append(row)
    largest = list(by_group.values())[:_MOST_GROUPS]
    groups = [_group_drivers(rows, offset) for rows in largest]
    return AttributeDrivers(name, groups, len(by_group), is_cut_short=len(by_group) > _MOST_GROUPS)


def _group_drivers(rows: list[Row], offset: str | None) -> GroupDrivers:
    """List a group's leading features and its offset. The rows come with the largest first."""
    largest = rows[0]
    scale = max(abs(largest["contribution"]), abs(largest.get("baseline", 0)), _LEAST_SCALE)
    drivers = []
    others = []
    for position, row in enumerate(rows):
        is_offset = row["feature"] == offset
        if position >= _MOST_FEATURES and not is_offset:
            others.append(row)
            continue
        driver = Driver(
            row=row,
            is_offset=is_offset,
            is_corrected_model=is_offset and offset == OFFSET,
            bar=_bar(row["contribution"], scale),
            baseline_bar=_bar(row.get("baseline", 0), scale),
        )
        drivers.append(driver)
    return GroupDrivers(
        largest["group"], largest["reference"], drivers, _total(others), _total(rows)
    )


def _size(row: Row) -> float:
    """Return the larger of a feature's parts in the two models."""
    return np.nan_to_num(np.abs([row["contribution"], row.get("baseline", 0)])).max()


def _bar(part: float, scale: float) -> Bar:
    left = _MIDDLE + _LONGEST_BAR * min(part, 0) / scale
    return Bar(left, width=_LONGEST_BAR * abs(part) / scale)


def _total(rows: list[Row]) -> Total:
    return Total(
        n_features=len(rows),
        contribution=sum(row["contribution"] for row in rows),
        baseline=sum(row.get("baseline", 0) for row in rows),
    )
