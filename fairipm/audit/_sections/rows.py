"""Turn the findings' tables into rows for the templates."""

from collections.abc import Hashable
from typing import Any

import pandas as pd

from fairipm.audit._attributes import FEWEST_ROWS, of_attribute
from fairipm.audit._findings import Findings

# One row of a table, by the names of its columns.
Row = dict[str, Any]


def rows_of(table: pd.DataFrame) -> list[Row]:
    return table.to_dict("records")


def group_rows(table: pd.DataFrame) -> list[Row]:
    """Return the rows of a table of groups, with `is_withheld` for those of too few people."""
    return rows_of(table.assign(is_withheld=table["n_people"] < FEWEST_ROWS))


def group_rows_by_attribute(found: Findings, table: pd.DataFrame) -> dict[Hashable, list[Row]]:
    names = [attribute.name for attribute in found.attributes]
    return {name: group_rows(of_attribute(table, name)) for name in names}
