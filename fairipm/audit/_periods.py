"""Put the labels of periods in the order of time, or refuse labels that do not show it."""

import calendar
import re
from collections.abc import Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.groups import as_table
from fairipm._input.checks import reject_rows
from fairipm._input.labels import label_text, read_labels
from fairipm._input.messages import quoted

_MOST_PERIODS = 400
_FEWEST_ROWS_PER_PERIOD = 10  # on average
_MOST_NUMBERS = 6  # in a label, since every order of them is tried
_YEAR = r"(19|20)\d\d"
_YEAR_FIRST = r"(19|20)\d{2,}"
_YEAR_LAST = r"\d+(19|20)\d\d"
_MONTHS = {calendar.month_name[number].lower(): number for number in range(1, 13)}
_MONTHS |= {calendar.month_abbr[number].lower(): number for number in range(1, 13)}

# The positions of some labels, from the earliest label to the latest.
Order = tuple[int, ...]


def read_periods(period: Any) -> tuple[np.ndarray, list[Any]]:
    """Return each row's position among the periods, and the periods in order."""
    table = as_table(period, "period")
    if table.shape[1] > 1:
        raise ValueError("period must be one column. Join a year and a month into one date.")
    column = table.iloc[:, 0].infer_objects()
    codes, labels, *_ = read_labels(column, "merged")
    reject_rows("period", codes < 0, "missing values", "Drop those rows.")
    if len(labels) > min(_MOST_PERIODS, len(column) / _FEWEST_ROWS_PER_PERIOD):
        raise ValueError(
            f"period makes {len(labels):,} periods out of {len(column):,} rows, which leaves too "
            f"few rows in each, or is over the limit of {_MOST_PERIODS}. Use longer periods, e.g. "
            "months with pandas.to_datetime(dates).dt.to_period('M')."
        )
    order = _order_in_time(column, labels)
    if order is None:
        raise ValueError(
            f"The labels of period, such as {quoted(labels, 3)}, do not show their order in time. "
            "Pass dates, as from pandas.to_datetime(..., format=...), or an ordered categorical."
        )
    return np.argsort(order)[codes], [labels[index] for index in order]


def period_text(label: Any) -> str:
    is_day = isinstance(label, pd.Timestamp) and label == label.normalize()
    return str(label.date()) if is_day else label_text(label)


def _order_in_time(column: pd.Series, labels: list[Any]) -> Order | None:
    """Return the order of a column's labels, or None if they do not show it."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return _order_by(column.cat.categories.get_indexer(labels).tolist())
    if len(labels) == 1:
        return (0,)
    if all(isinstance(label, str) for label in labels):
        return _order_of_text(labels)
    if any(isinstance(label, str) for label in labels):
        raise ValueError(f"period mixes text with other values: {quoted(labels)}. Use one type.")
    are_numbers = all(isinstance(label, int | float) for label in labels)
    if are_numbers and not _rise_with_time(np.array(labels, dtype=float)):
        return None
    return _order_by(labels)


def _order_by(keys: Sequence[Any]) -> Order:
    return tuple(sorted(range(len(keys)), key=lambda position: keys[position]))


def _rise_with_time(numbers: np.ndarray) -> bool:
    """Tell whether a larger number surely stands for a later period."""
    if (numbers % 1).any():  # A spreadsheet turns "11.2025" into a fraction.
        return False
    texts = [f"{number:.0f}" for number in numbers]
    if all(re.fullmatch(_YEAR_FIRST, text) for text in texts):
        return True
    if all(re.fullmatch(_YEAR_LAST, text) for text in texts):  # as in "112025"
        return False
    # "0126" may be January 2026, and as a number it has lost its leading zero.
    may_be_month_and_year = numbers.min() > 100 and numbers.max() < 1300 and np.ptp(numbers) > 100
    # With no year, 11, 12 and 1 cannot be told from 1, 11 and 12, but 1, 2 and 3 are safe.
    may_wrap = numbers.min() == 1 and (np.diff(np.sort(numbers)) > 1).any()
    return not (may_be_month_and_year or may_wrap)


class _Parsed(NamedTuple):
    """The parts of a label."""

    words: tuple[str, ...]
    years: list[int]
    numbers: list[int]  # other than years. That of a named month comes first.

    @property
    def form(self) -> tuple[tuple[str, ...], int, int]:
        return self.words, len(self.years), len(self.numbers)


def _parse(label: str) -> _Parsed:
    tokens = re.findall(r"\d+|[^\W\d_]+", label.lower())
    words = tuple(token for token in tokens if not token.isdigit() and token not in _MONTHS)
    months = [_MONTHS[token] for token in tokens if token in _MONTHS]
    digits = [token for token in tokens if token.isdigit()]
    years = [int(token) for token in digits if re.fullmatch(_YEAR, token)]
    others = [int(token) for token in digits if int(token) not in years]
    return _Parsed(words, years, months + others)


def _order_of_text(labels: list[str]) -> Order | None:
    """Order "2026-3", "Q1 2026", "Mar 2026" or "week 7", if every reading gives one order."""
    parsed = [_parse(label) for label in labels]
    first = parsed[0]
    if any(each.form != first.form for each in parsed):
        return None
    if not 0 < len(first.numbers) + len(first.years) <= _MOST_NUMBERS:
        return None
    is_one_number = not first.years and len(first.numbers) == 1
    if is_one_number and not _rise_with_time(np.ravel([each.numbers for each in parsed])):
        return None
    orders = set()
    for reading in _readings(labels[0], parsed):
        keys = [(each.years, [each.numbers[position] for position in reading]) for each in parsed]
        orders.add(_order_by(keys))
    return orders.pop() if len(orders) == 1 else None


def _readings(example: str, parsed: list[_Parsed]) -> list[tuple[int, ...]]:
    """Return each way to rank a label's numbers, from the longest unit of time to the shortest.

    In "01/02/2026" either number could be the month, and in "Mar 26" 26 could be the year.
    """
    n_numbers = len(parsed[0].numbers)
    readings = list(permutations(range(n_numbers)))
    if not parsed[0].years or n_numbers < 2:
        return readings
    has_month_name = any(word in _MONTHS for word in re.findall("[a-z]+", example.lower()))
    starts_with_year = re.match(r"\D*\d{4}", example) is not None
    if has_month_name or starts_with_year:
        return [tuple(range(n_numbers))]
    # A reading starts with the month, which cannot be over 12.
    return [
        reading for reading in readings if all(each.numbers[reading[0]] <= 12 for each in parsed)
    ]
