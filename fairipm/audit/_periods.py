"""The budget's value and verdict in each period, in the order of time."""

import calendar
import re
from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.cell_checks import NothingToCompare
from fairipm._data.checks import quoted, reject_rows
from fairipm._data.groups import as_table, label_text, warn_of_lookalikes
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
    reject_rows("period", column.isna().to_numpy(), "missing values", "Drop those rows.")
    codes, uniques = pd.factorize(column)
    if len(uniques) > min(_MOST_PERIODS, len(column) / _FEWEST_ROWS):
        raise ValueError(
            f"period makes {len(uniques):,} periods out of {len(column):,} rows, which leaves too "
            f"few rows in each, or is over the limit of {_MOST_PERIODS}. Use longer periods, e.g. "
            "months with pandas.to_datetime(dates).dt.to_period('M')."
        )
    labels = uniques.tolist()
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        order = np.argsort(uniques.codes)
    elif all(isinstance(label, str) for label in labels):
        order = _order_of_text(labels)
    elif any(isinstance(label, str) for label in labels):
        raise ValueError(f"period mixes text with other values: {quoted(labels)}. Use one type.")
    else:
        order = np.array(sorted(range(len(labels)), key=labels.__getitem__))
    return np.argsort(order)[codes], [labels[index] for index in order]


def _order_of_text(labels: list[str]) -> np.ndarray:
    warn_of_lookalikes("period", labels)
    keys = list(map(_place_in_time, labels))
    if None not in keys and len({key[0] for key in keys if key}) == 1:
        return np.array(sorted(range(len(keys)), key=lambda index: keys[index] or ()))
    warn(
        f"The labels of period, such as {quoted(labels, 3)}, do not show their order in time, so "
        "they are listed as they first appear. Pass dates, or an ordered categorical."
    )
    return np.arange(len(labels))


def _place_in_time(label: str) -> tuple[Any, ...] | None:
    """Read "2026-3", "Q1 2026", "Mar 2026" or "week 7" as its words, and then its numbers."""
    tokens = re.findall(r"\d+|[^\W\d_]+", label.lower())
    words = [token for token in tokens if not token.isdigit() and token not in _MONTHS]
    months = [_MONTHS[token] for token in tokens if token in _MONTHS]
    digits = [token for token in tokens if token.isdigit()]
    years, others = (
        [int(d) for d in digits if (len(d) == 4) == wanted] for wanted in (True, False)
    )
    # In "01/02/2026" either number could be the month, and in "Mar 26" 26 could be the year.
    is_ambiguous = (len(others) > 1 and len(digits[0]) != 4) or bool(
        months and others and not years
    )
    if is_ambiguous or not (digits or months):
        return None
    return tuple(words), years, months, others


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
