"""The budget's value and verdict in each period, in the order of time."""

import calendar
import re
from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.cell_checks import NothingToCompare
from fairipm._data.checks import quoted, reject_rows
from fairipm._data.groups import as_table
from fairipm._data.labels import label_text, read_labels
from fairipm._warnings import held_warnings, warn
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._limits import limits
from fairipm.metrics._means import Estimate
from fairipm.metrics._registry import measure_of
from fairipm.metrics._resampling import Resampling
from fairipm.metrics._specification import Specification

_MOST_PERIODS = 400
_FEWEST_ROWS = 10  # in a period, on average
_MOST_WARNINGS = 3
_YEAR_FIRST_AND_LAST = r"(19|20)\d{2,}", r"\d+(19|20)\d\d"
_MONTHS = {
    name.lower(): k
    for names in (calendar.month_name, calendar.month_abbr)
    for k, name in enumerate(names)
    if k
}


def read_periods(period: Any) -> tuple[np.ndarray, list[Any]]:
    """Return each row's position among the periods, and those in order."""
    table = as_table(period, "period")
    if table.shape[1] > 1:
        raise ValueError("period must be one column. Join a year and a month into one date.")
    column = table.iloc[:, 0].infer_objects()
    codes, labels, *_ = read_labels(column)
    reject_rows("period", codes < 0, "missing values", "Drop those rows.")
    if len(labels) > min(_MOST_PERIODS, len(column) / _FEWEST_ROWS):
        raise ValueError(
            f"period makes {len(labels):,} periods out of {len(column):,} rows, which leaves too "
            f"few rows in each, or is over the limit of {_MOST_PERIODS}. Use longer periods, e.g. "
            "months with pandas.to_datetime(dates).dt.to_period('M')."
        )
    order: tuple[int, ...] | None
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        order = _sorting(column.cat.categories.get_indexer(labels).tolist())
    elif len(labels) == 1:
        order = (0,)
    elif all(isinstance(label, str) for label in labels):
        order = _order_of_text(labels)
    elif any(isinstance(label, str) for label in labels):
        raise ValueError(f"period mixes text with other values: {quoted(labels)}. Use one type.")
    elif all(isinstance(label, int | float) for label in labels):
        order = _sorting(labels) if _rise_with_time(np.array(labels, dtype=float)) else None
    else:
        order = _sorting(labels)
    if order is None:
        raise ValueError(
            f"The labels of period, such as {quoted(labels, 3)}, do not show their order in time. "
            "Pass dates, as from pandas.to_datetime(..., format=...), or an ordered categorical."
        )
    return np.argsort(order)[codes], [labels[index] for index in order]


def _sorting(keys: Sequence[Any]) -> tuple[int, ...]:
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def _rise_with_time(numbers: np.ndarray) -> bool:
    """A spreadsheet turns "11.2025" into a fraction, and "112025" has its year at the end."""
    texts = [f"{number:.0f}" for number in numbers]
    starts, ends = (all(re.fullmatch(form, t) for t in texts) for form in _YEAR_FIRST_AND_LAST)
    return not (numbers % 1).any() and (starts or not ends)


def _order_of_text(labels: list[str]) -> tuple[int, ...] | None:
    """Order "2026-3", "Q1 2026", "Mar 2026" or "week 7", if every reading gives one order."""
    words, years, fields = zip(*map(_parts, labels), strict=True)
    n_fields = len(fields[0])
    are_alike = all(len(set(each)) == 1 for each in (words, map(len, years), map(len, fields)))
    if not (are_alike and 0 < n_fields + len(years[0]) <= 6):
        return None
    # In "01/02/2026" either number could be the month, and in "Mar 26" 26 could be the year.
    readings = list(permutations(range(n_fields)))
    has_month_name = any(token in _MONTHS for token in re.findall("[a-z]+", labels[0].lower()))
    if years[0] and (has_month_name or re.match(r"\D*\d{4}", labels[0])):
        readings = readings[:1]
    elif years[0] and n_fields > 1:
        readings = [each for each in readings if all(own[each[0]] <= 12 for own in fields)]
    orders = {
        _sorting([(year, [own[k] for k in each]) for year, own in zip(years, fields, strict=True)])
        for each in readings
    }
    return orders.pop() if len(orders) == 1 else None


def _parts(label: str) -> tuple[tuple[str, ...], list[int], list[int]]:
    """Return a label's words, its year, and its other numbers, a named month's first."""
    tokens = re.findall(r"\d+|[^\W\d_]+", label.lower())
    words = tuple(token for token in tokens if not token.isdigit() and token not in _MONTHS)
    months = [_MONTHS[token] for token in tokens if token in _MONTHS]
    digits = [token for token in tokens if token.isdigit()]
    years = [int(token) for token in digits if len(token) == 4]
    return words, years, months + [int(token) for token in digits if len(token) != 4]


def period_limits(
    comparison: Comparison,
    specification: Specification,
    resampling: Resampling,
    period: Any,
) -> list[tuple[Any, int, int, Estimate]]:
    """Return the period, the attribute's position, the number of rows and the unfairness."""
    codes, labels = read_periods(period)
    n_tests, records, problems = len(labels) * len(comparison.terms), [], []
    resampling = resampling.shared_by(len(labels))
    for code, label in enumerate(labels):
        rows = np.flatnonzero(codes == code)
        for index, terms in enumerate(comparison.terms):
            with held_warnings() as messages:
                try:
                    own = comparison.of_attribute(index).of_rows(rows)
                    estimate = limits(own, specification, resampling, n_tests)
                    if (terms.compared & (own.terms[0].size == 0)).any():
                        estimate = estimate._replace(high=measure_of(specification).ceiling)
                except NothingToCompare:
                    estimate = Estimate(np.nan, np.nan, np.nan)
                    warn(f"There are no two groups of {terms.attribute.name!r} to compare.")
            problems += [f"In the period {period_text(label)}: {text}" for text in messages]
            records.append((label, index, len(rows), estimate))
    warn(*problems[:_MOST_WARNINGS])
    if len(problems) > _MOST_WARNINGS:
        warn(f"The periods gave {len(problems) - _MOST_WARNINGS} more warnings. Use longer ones.")
    return records


def period_text(label: Any) -> str:
    is_day = isinstance(label, pd.Timestamp) and label == label.normalize()
    return str(label.date()) if is_day else label_text(label)
