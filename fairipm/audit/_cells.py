"""Read the table of `group_report`: its baselines, what may be shown, and what stands out."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from fairipm._data.terms import SMALL_CELL

# The figures of a smaller cell are close to being one person's, so the page withholds them.
FEWEST_ROWS = 5


def of_attribute(groups: pd.DataFrame, name: Hashable) -> pd.DataFrame:
    """Return one attribute's cells, with the further columns that the page goes by.

    Gaps and ratios each have a baseline, and `n_baseline` is the size of the smaller. A comparison
    with a tiny baseline would give that baseline's figures away, so it is not `is_shown` either.
    """
    cells = groups[[each == name for each in groups["attribute"]]]  # pandas would unpack a tuple
    of_gaps = (cells["gap_low"] == 0) & (cells["gap_high"] == 0)
    of_ratios = cells.get("impact_ratio_low", 0) == 1
    n_baseline = cells["n"].where(of_gaps | of_ratios).groupby(cells["stratum"]).transform("min")
    return cells.assign(
        is_gap_baseline=of_gaps,
        is_ratio_baseline=of_ratios,
        n_baseline=n_baseline,
        is_shown=~cells["set_aside"] & (np.minimum(cells["n"], n_baseline) >= FEWEST_ROWS),
    )


def lowest_ratio(cells: pd.DataFrame) -> pd.Series | None:
    if "impact_ratio" not in cells:
        return None
    ratios = cells["impact_ratio"][cells["is_shown"] & ~cells["is_ratio_baseline"]].dropna()
    return cells.loc[ratios.idxmin()] if len(ratios) else None


def largest_gap(cells: pd.DataFrame) -> pd.Series | None:
    gaps = cells["gap"][cells["is_shown"] & ~cells["is_gap_baseline"]].abs()
    return cells.loc[gaps.idxmax()] if len(gaps) else None


def extreme_rates(cells: pd.DataFrame) -> tuple[pd.Series, pd.Series] | None:
    """Return the least and the most selected group, in the stratum where they differ most.

    This ignores the baseline, and groups so small that they are mostly noise.
    """
    if "selection_rate" not in cells:
        return None
    large = cells[~cells["set_aside"] & (cells["n"] >= SMALL_CELL)]
    rates = large["selection_rate"].groupby(large["stratum"], sort=False)
    ratios = rates.min() / rates.max()
    if not (ratios < 1).any():
        return None
    worst = rates.get_group(ratios.idxmin())
    return cells.loc[worst.idxmin()], cells.loc[worst.idxmax()]


def clearest_strata(cells: pd.DataFrame) -> list[str]:
    """Rank strata by the gap less its margin. By the gap itself, tiny ones would lead."""
    outer = cells["gap_high"].where(cells["gap"] > 0, cells["gap_low"]).abs()
    sure = (2 * cells["gap"].abs() - outer).where(outer < 1, -1).mask(cells["is_gap_baseline"])
    by_stratum = sure.mask(cells["set_aside"]).groupby(cells["stratum"], sort=False).max()
    return by_stratum.sort_values(ascending=False, kind="stable").index.tolist()
