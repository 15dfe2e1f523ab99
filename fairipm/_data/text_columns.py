"""Refuse columns that hold dates or numbers as text, each of which would become a category."""

import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fairipm._input.checks import MOST_CLASSES, looks_like_number
from fairipm._input.messages import quoted

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATES = (
    r"\d{4}(?P<a>[-/.])\d\d?(?P=a)\d\d?",  # 2020-01-31
    r"\d\d?(?P<b>[-/. ])(\d\d?|[a-z]{3,9})(?P=b)(\d{4}|\d\d)",  # 31/01/20, 31 Januar 2020
    rf"{_MONTH} \d\d?,? \d{{4}}",  # January 31, 2020
    rf"\d\d?{_MONTH}\d{{4}}",  # 31JAN2020
)
_DATE_AS_TEXT = re.compile(rf"\s*({'|'.join(_DATES)})([ T:]\d\d?:\d\d.*)?\s*", re.IGNORECASE)


class TextColumns:
    """Collects examples from a table's columns of text, so that one error can name them all."""

    def __init__(self) -> None:
        self._dates: dict[Hashable, list[Any]] = {}
        self._numbers: dict[Hashable, list[Any]] = {}

    def add(self, name: Hashable, labels: list[Any], counts: np.ndarray) -> None:
        """Look at a column that has these labels, in so many rows each."""
        # A few levels, such as 1, 2 and "3+", serve as well as categories.
        if len(labels) <= MOST_CLASSES:
            return
        self._dates[name] = _examples(labels, counts, _DATE_AS_TEXT.fullmatch)
        # A leading zero, as in a postcode, shows that the digits are codes.
        are_codes = any(re.fullmatch(r"0\d+", str(label)) for label in labels)
        if not are_codes:
            self._numbers[name] = _examples(labels, counts, looks_like_number)

    def check(self) -> None:
        """Raise if any column holds mostly dates or mostly numbers."""
        dates = {name: examples for name, examples in self._dates.items() if examples}
        numbers = {
            name: examples
            for name, examples in self._numbers.items()
            if examples and name not in dates
        }
        sentences = []
        if dates:
            remedy = "Drop them, or encode them as numbers, like age in days."
            sentences.append(_complaint("dates", dates, remedy))
        if numbers:
            remedy = "Convert them to numbers or, if they are codes, to categoricals."
            sentences.append(_complaint("mostly numbers", numbers, remedy))
        if sentences:
            raise ValueError(" ".join(sentences))


def _examples(labels: list[Any], counts: np.ndarray, matches: Callable[[str], Any]) -> list[Any]:
    """Return two labels if most rows match, and otherwise none. Any that do not match go first."""
    flags = np.array([bool(matches(str(label))) for label in labels])
    if counts[flags].sum() <= counts.sum() / 2:
        return []
    return [labels[index] for index in np.argsort(flags, kind="stable")[:2]]


def _complaint(kind: str, columns: dict[Hashable, list[Any]], remedy: str) -> str:
    named = [f"{name!r} (such as {quoted(examples)})" for name, examples in columns.items()]
    return (
        f"X holds {kind}, but as text, in the column(s) {', '.join(named)}. Each value "
        f"would be a category, with no order. {remedy}"
    )
