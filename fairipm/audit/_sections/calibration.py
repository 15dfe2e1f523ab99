"""The section "Can the scores be used as probabilities?"."""

import pandas as pd

from fairipm._data.terms import SMALL_CELL
from fairipm.audit._curves import calibration_curves
from fairipm.audit._figures import draw_calibration
from fairipm.audit._findings import Findings
from fairipm.audit._sections.rows import Row, group_rows_by_attribute, rows_of


class CalibrationSection:
    """Each mapping goes from an attribute's name. One with only small groups has no figure."""

    def __init__(self, found: Findings, table: pd.DataFrame) -> None:
        self.has_baseline = "baseline_gap" in table
        self.miscalibrated_groups = [row["group"] for row in miscalibrated_rows(table)]
        self.rows = group_rows_by_attribute(found, table)
        curves = calibration_curves(found.model.scores)
        self.figures = {name: draw_calibration(lines) for name, lines in curves.items()}
        self.legends = {name: list(lines) for name, lines in curves.items()}


def miscalibrated_rows(table: pd.DataFrame) -> list[Row]:
    """Return the groups whose mean score is off by more than chance, the furthest off first."""
    is_off = (table["calibration_gap_low"] > 0) | (table["calibration_gap_high"] < 0)
    is_large = table["n_people"] >= SMALL_CELL
    return sorted(rows_of(table[is_off & is_large]), key=lambda row: -abs(row["calibration_gap"]))
