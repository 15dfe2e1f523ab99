"""The section "Does it hold in each period?"."""

from collections.abc import Hashable
from typing import NamedTuple

import pandas as pd

from fairipm._measure.statistics import Estimate
from fairipm.audit._attributes import FEWEST_ROWS, AttributeFindings, of_attribute
from fairipm.audit._figures import draw_periods
from fairipm.audit._findings import Findings
from fairipm.audit._formats import upper_first
from fairipm.audit._sections.about import About
from fairipm.audit._sections.rows import rows_of


class Period(NamedTuple):
    label: Hashable
    n_rows: int
    estimate: Estimate
    is_withheld: bool
    verdict: str | None


class AttributePeriods(NamedTuple):
    attribute: AttributeFindings
    figure: str | None
    periods: list[Period]


def periods_by_attribute(
    found: Findings, table: pd.DataFrame, about: About
) -> list[AttributePeriods]:
    result = []
    for attribute in found.attributes:
        own = of_attribute(table, attribute.name)
        is_revealing = about.would_reveal_scores(attribute)
        figure = None
        if not is_revealing:
            figure = draw_periods(own, upper_first(about.metric_title), about.is_ratio)
        periods = [
            Period(
                label=row["period"],
                n_rows=row["n"],
                estimate=about.shown_estimate(row),
                is_withheld=is_revealing or row["n"] < FEWEST_ROWS,
                verdict=row["verdict"],
            )
            for row in rows_of(own)
        ]
        result.append(AttributePeriods(attribute, figure, periods))
    return result
