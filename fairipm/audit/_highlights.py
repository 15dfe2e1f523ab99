"""Pick from the findings what the page names first, and what it may show at all."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairipm._data.cell_checks import SMALL_CELL

# The figures of a smaller cell are close to being one person's, so the page withholds them.
FEWEST_ROWS = 5
_MOST_TABLE_ROWS = 100  # for each attribute; beyond this, only some strata are listed
_FEW_TABLE_ROWS = 24


@dataclass(frozen=True, kw_only=True)
class Pair:
    """Two rows of the table of groups, in one stratum."""

    cell: pd.Series
    other: pd.Series


@dataclass(frozen=True, kw_only=True)
class Highlights:
    """Of one attribute."""

    cells: pd.DataFrame
    listed: pd.DataFrame  # those that the page has room for
    lowest_ratio: Pair | None
    largest_gap: Pair | None
    largest_mean_gap: Pair | None
    extremes: Pair | None  # the least and the most selected group, whatever the reference
    favourite: pd.Series | None  # the most favoured group, where that is not the named reference


def of_attribute(table: pd.DataFrame, name: Hashable) -> pd.DataFrame:
    return table[[each == name for each in table["attribute"]]]  # pandas would unpack a tuple


def highlights(groups: pd.DataFrame, name: Hashable, has_reference: bool) -> Highlights:
    cells = of_attribute(groups, name)
    # A comparison with a tiny reference would give that reference's figures away.
    is_reference = cells["is_reference"] | cells["is_ratio_reference"]
    n_reference = cells["n"].where(is_reference).groupby(cells["stratum"]).transform("min")
    is_shown = ~cells["set_aside"] & (np.minimum(cells["n"], n_reference) >= FEWEST_ROWS)
    cells = cells.assign(n_reference=n_reference, is_shown=is_shown)

    ratios = -cells.get("impact_ratio", pd.Series(np.nan, cells.index))
    pairs = {
        "lowest_ratio": _worst(cells, ratios, "is_ratio_reference"),
        "largest_gap": _worst(cells, cells["gap"].abs(), "is_reference"),
        "largest_mean_gap": _worst(cells, cells["mean_gap"].abs(), "is_reference"),
        "extremes": _extreme_rates(cells),
    }
    ahead = cells[cells["is_most_favoured"] & ~is_reference & is_shown]
    favourite = ahead.loc[ahead["n"].idxmax()] if has_reference and len(ahead) else None
    named = [pair.cell["stratum"] for pair in pairs.values() if pair is not None]
    return Highlights(cells=cells, listed=_listed(cells, named), favourite=favourite, **pairs)


def _worst(cells: pd.DataFrame, badness: pd.Series, is_reference: str) -> Pair | None:
    badness = badness[cells["is_shown"] & ~cells[is_reference]].dropna()
    if not len(badness):
        return None
    cell = cells.loc[badness.idxmax()]
    others = cells[(cells["stratum"] == cell["stratum"]) & cells[is_reference]]
    return Pair(cell=cell, other=others.iloc[0])


def _extreme_rates(cells: pd.DataFrame) -> Pair | None:
    """Take the stratum where they differ most, and pass over groups that are mostly noise."""
    if "selection_rate" not in cells:
        return None
    large = cells[~cells["set_aside"] & (cells["n"] >= SMALL_CELL)]
    rates = large["selection_rate"].groupby(large["stratum"], sort=False)
    ratios = rates.min() / rates.max()
    if not (ratios < 1).any():
        return None
    worst = rates.get_group(ratios.idxmin())
    return Pair(cell=cells.loc[worst.idxmin()], other=cells.loc[worst.idxmax()])


def clearest_strata(cells: pd.DataFrame) -> list[str]:
    """Rank strata by the gap less its margin. By the gap itself, tiny ones would lead."""
    outer = cells["gap_high"].where(cells["gap"] > 0, cells["gap_low"]).abs()
    sure = (2 * cells["gap"].abs() - outer).where(outer < 1, -1).mask(cells["is_reference"])
    by_stratum = sure.mask(cells["set_aside"]).groupby(cells["stratum"], sort=False).max()
    return by_stratum.sort_values(ascending=False, kind="stable").index.tolist()


def _listed(cells: pd.DataFrame, named: list[str]) -> pd.DataFrame:
    """Cut a long table down to the strata that the summary names, and the clearest others."""
    if len(cells) <= _MOST_TABLE_ROWS:
        return cells
    sizes = cells["stratum"].value_counts()[clearest_strata(cells)]
    clearest = sizes.index[sizes.cumsum() - sizes < _FEW_TABLE_ROWS]
    return cells[cells["stratum"].isin([*named, *clearest])]
