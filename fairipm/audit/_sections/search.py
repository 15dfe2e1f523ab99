"""The section "Alternatives that were tried"."""

from typing import NamedTuple

from fairipm._measure.rule import METRICS
from fairipm.audit import _formats
from fairipm.audit._figures import draw_frontier
from fairipm.audit._searches import SearchRecord
from fairipm.audit._sections.rows import rows_of


class Alternative(NamedTuple):
    name: str
    figures: dict[str, float]  # by the name of the column
    outcome: str
    is_chosen: bool


class SearchSection:
    def __init__(self, record: SearchRecord) -> None:
        self.record = record
        self.metric_title = METRICS[record.metric].title if record.metric in METRICS else None
        # The first column tells the alternatives apart, and the last holds their outcomes.
        self.name_column, *self.figure_columns, _ = record.alternatives.columns
        self.alternatives = []
        for position, row in enumerate(rows_of(record.alternatives)):
            name = row[self.name_column]
            alternative = Alternative(
                name=name if isinstance(name, str) else _formats.budget(name),
                figures={column: row[column] for column in self.figure_columns},
                outcome=row["outcome"],
                is_chosen=position == record.best_index,
            )
            self.alternatives.append(alternative)
        self.figure = None
        if record.frontier is not None:
            self.figure = draw_frontier(record.frontier, record.best_index)
