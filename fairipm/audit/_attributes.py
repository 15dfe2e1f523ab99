"""What the table of groups says of one attribute: who is worst off, and what may be shown."""

from collections.abc import Hashable
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.terms import SMALL_CELL, Terms

# The figures of a smaller cell are close to being one person's, so the page withholds them.
FEWEST_ROWS = 5
# An attribute's table is cut short if it is longer than this. The clearest strata are then added
# until they fill the second number of rows.
_MOST_TABLE_ROWS = 100
_SHORT_TABLE_ROWS = 24
# The size of an estimated group is a sum of probabilities, so a smaller count is only rounding.
_ROUNDING = 1e-6


class Pair(NamedTuple):
    """Two rows of the table of groups, in one stratum."""

    cell: pd.Series
    other: pd.Series


class AttributeFindings:
    """One attribute's cells, and the pairs of them that the summary may name."""

    def __init__(self, terms: Terms, groups: pd.DataFrame) -> None:
        attribute = terms.attribute
        self.name = attribute.name
        self.labels = attribute.labels
        self.reference = None if attribute.reference is None else self.labels[attribute.reference]
        self.is_estimated = attribute.probabilities is not None
        self.smallest_cell = terms.n_people[terms.compared].min()
        self.n_missing = int(((attribute.codes < 0) & (terms.stratum >= 0)).sum())
        self.n_compared = terms.n_compared.sum()
        not_compared = terms.size - terms.n_compared
        self.n_set_aside = round(not_compared.sum())
        self.set_aside = list(compress(self.labels, not_compared.sum(axis=0) > _ROUNDING))

        cells = _flag_shown(of_attribute(groups, self.name))
        self.cells = cells
        self.compared_cells = cells[~cells["set_aside"]]
        self.largest_gap = _worst(cells, cells["gap"].abs(), "is_reference")
        self.largest_mean_gap = _worst(cells, cells["mean_gap"].abs(), "is_reference")
        self.lowest_ratio: Pair | None = None
        self.widest_rates: Pair | None = None
        self.extremes: Pair | None = None
        if "selection_rate" in cells:
            self.lowest_ratio = _worst(cells, -cells["impact_ratio"], "is_ratio_reference")
            self.widest_rates = _worst(cells, _gaps_in_rates(cells).abs(), "is_ratio_reference")
            if not terms.by_pair:
                self.extremes = _extreme_rates(self.compared_cells)
        self.favourite = None if self.reference is None else _favourite(cells)

        pairs = self.lowest_ratio, self.largest_gap, self.largest_mean_gap, self.extremes
        named_strata = [pair.cell["stratum"] for pair in pairs if pair is not None]
        self.listed_cells = _listed(cells, named_strata)

    @property
    def usual_reference(self) -> Hashable:
        """The reference of the strata that hold the most rows."""
        codes, references = pd.factorize(self.compared_cells["reference"])
        return references.tolist()[np.bincount(codes, self.compared_cells["n"]).argmax()]


def of_attribute(table: pd.DataFrame, name: Hashable) -> pd.DataFrame:
    # With `==` on the whole column, pandas would unpack a name that is a tuple.
    return table[[each == name for each in table["attribute"]]]


def _is_any_reference(cells: pd.DataFrame) -> pd.Series:
    return cells["is_reference"] | cells["is_ratio_reference"]


def _flag_shown(cells: pd.DataFrame) -> pd.DataFrame:
    """Add the size of each cell's reference, and whether the page may show their comparison.

    A comparison with a tiny reference would give that reference's figures away.
    """
    sizes = cells["n_people"]
    n_reference = sizes.where(_is_any_reference(cells)).groupby(cells["stratum"]).transform("min")
    is_shown = ~cells["set_aside"] & (np.minimum(sizes, n_reference) >= FEWEST_ROWS)
    return cells.assign(n_reference=n_reference, is_shown=is_shown)


def _gaps_in_rates(cells: pd.DataFrame) -> pd.Series:
    """Return each cell's selection rate less that of its reference."""
    of_references = cells["selection_rate"].where(cells["is_ratio_reference"])
    of_stratum = of_references.groupby(cells["stratum"]).transform("max")
    return cells["selection_rate"] - cells["reference_rate"].fillna(of_stratum)


def _worst(cells: pd.DataFrame, badness: pd.Series, reference_column: str) -> Pair | None:
    """Return the worst cell that may be shown, and the reference of its stratum."""
    is_reference = cells[reference_column]
    badness = badness[cells["is_shown"] & ~is_reference].dropna()
    if badness.empty:
        return None
    cell = cells.loc[badness.idxmax()]
    reference = cells[(cells["stratum"] == cell["stratum"]) & is_reference].iloc[0].copy()
    if pd.notna(cell["reference_rate"]):  # An adjusted rate depends on whom it is compared with.
        reference["selection_rate"] = cell["reference_rate"]
    return Pair(cell, reference)


def _extreme_rates(cells: pd.DataFrame) -> Pair | None:
    """Return the cells with the lowest and the highest rate, in the stratum where they differ most.

    The reference plays no part. Small groups are passed over, since their rates are mostly noise.
    """
    large = cells[cells["n_people"] >= SMALL_CELL]
    rates = large["selection_rate"].groupby(large["stratum"], sort=False)
    ratios = rates.min() / rates.max()
    if not (ratios < 1).any():
        return None
    worst = rates.get_group(ratios.idxmin())
    return Pair(cells.loc[worst.idxmin()], cells.loc[worst.idxmax()])


def _favourite(cells: pd.DataFrame) -> pd.Series | None:
    """Return the largest cell that is the most favoured of its stratum, but not the reference."""
    ahead = cells[cells["is_most_favoured"] & ~_is_any_reference(cells) & cells["is_shown"]]
    return None if ahead.empty else ahead.loc[ahead["n"].idxmax()]


def clearest_strata(cells: pd.DataFrame) -> list[str]:
    """Rank the strata by their gap less its margin, since by the gap alone tiny ones would lead."""
    far_end = cells["gap_high"].where(cells["gap"] > 0, cells["gap_low"]).abs()
    sure_gap = 2 * cells["gap"].abs() - far_end
    # An interval that is cut off at 1 does not show its margin, so its cell comes last.
    sure_gap = sure_gap.where(far_end < 1, -1)
    sure_gap = sure_gap.mask(cells["is_reference"]).mask(cells["set_aside"])
    by_stratum = sure_gap.groupby(cells["stratum"], sort=False).max()
    return by_stratum.sort_values(ascending=False, kind="stable").index.tolist()


def _listed(cells: pd.DataFrame, named_strata: list[str]) -> pd.DataFrame:
    """Cut a long table down to the strata that the summary names, and the clearest others."""
    if len(cells) <= _MOST_TABLE_ROWS:
        return cells
    sizes = cells["stratum"].value_counts()[clearest_strata(cells)]
    n_rows_before = sizes.cumsum() - sizes
    clearest = sizes.index[n_rows_before < _SHORT_TABLE_ROWS]
    return cells[cells["stratum"].isin([*named_strata, *clearest])]
