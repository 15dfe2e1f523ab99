"""Check the arguments that hold a value for each row, such as targets and scores."""

import re
from collections.abc import Hashable, Mapping
from decimal import Decimal
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy import stats
from sklearn.utils.validation import column_or_1d

from fairipm._input.containers import to_pandas
from fairipm._input.labels import absent_from, respelled, spelled_as
from fairipm._input.messages import quoted

# More distinct whole numbers than this are taken for a count or a score, not for class labels.
MOST_CLASSES = 20
# `runs_against` thins the rows to about the first number, and gives no verdict under the second.
_MOST_RANKED_ROWS = 50_000
_FEWEST_RANKED_ROWS = 10
# A slope of ranks counts as falling if it is below this by so many standard errors.
_FALLING_SLOPE = -0.05
_STANDARD_ERRORS = 3
# Scores give themselves away in so many rows, which saves a pass over all the others.
_FIRST_ROWS = 1000
# pandas gives these names to the contents of a column of dates or times.
_TIMES = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")
_NUMBER_AS_TEXT = re.compile(r"\s*[-+(]?[$€£]?\s*[-+]?\.?\d[\d,. ]*([eE][-+]?\d+)?\s*[%)$€£]?\s*")


def check_length(name: str, length: int, n_rows: int) -> None:
    if length != n_rows:
        raise ValueError(
            f"{name} has {length} rows, but the data has {n_rows}: the lengths are inconsistent. "
            f"Pass one value a row, and split or filter {name} together with the data."
        )


def reject_rows(name: str, bad: np.ndarray, cause: str, remedy: str) -> None:
    """Raise if any row is flagged in `bad`, saying how many are and where the first is."""
    if bad.any():
        rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1))
        raise ValueError(
            f"{name} contains {cause} in {len(rows)} row(s), the first at position {rows[0]}. "
            f"{remedy}"
        )


def as_array(values: Any) -> np.ndarray:
    """Convert to NumPy, with numbers numeric, each label spelled one way, and blanks missing."""
    if isinstance(values, list | tuple):
        # Left to infer the type, NumPy would spell the NaN in ["a", nan] as "nan".
        array = np.array(values, dtype=object)
    elif isinstance(values, np.ma.MaskedArray):
        array = np.ma.filled(values.astype(object), np.nan)
    else:
        array = np.asarray(to_pandas(values))
    if array.dtype.kind == "T":  # NumPy's variable-width text, which pandas does not know
        array = array.astype(object)
    if _is_column_with_text(array):
        array = respelled(array.ravel()).reshape(array.shape)
    if array.dtype == object and not pd.isna(array).any():
        kind = infer_dtype(array.ravel())
        if kind in ("integer", "boolean"):
            return np.array(array.tolist())
        if array.size and are_numbers(array.ravel()):
            return array.astype(float)
    return array


def _is_column_with_text(array: np.ndarray) -> bool:
    is_column = array.ndim > 0 and array.shape[1:] in ((), (1,))
    if not is_column or array.dtype.kind not in "OU":
        return False
    return any(isinstance(value, str) for value in array.flat)


def check_values(name: str, values: Any) -> np.ndarray:
    """Return labels, targets, scores or weights as an array with nothing missing or infinite."""
    array = as_array(values)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(f"{name} must be an array with at least one row; got {values!r}.")
    bad = ~np.isfinite(array) if array.dtype.kind == "f" else pd.isna(array)
    cause = "NaN, infinity, blanks or missing values"
    reject_rows(name, bad, cause, "Drop those rows or fill them in.")
    return array[:, 0] if array.shape[1:] == (1,) else array


def check_target(y: Any, n_rows: int, owner: str) -> np.ndarray:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
    y = check_values("y", column_or_1d(as_array(y), warn=True))
    check_length("y", len(y), n_rows)
    return y


def as_classes(y: Any, classes: list[Any]) -> np.ndarray:
    """Spell outcomes as a model's classes are. They may add a class, but not replace one."""
    y = spelled_as(check_values("y_true", y).ravel(), classes)
    found = pd.unique(y).tolist()
    if absent_from(found, classes) and absent_from(classes, found):
        raise ValueError(
            f"The outcomes are {quoted(found)}, but the model's classes are {quoted(classes)}. "
            "Code the outcomes as they were for training."
        )
    return y


def check_no_times(X: Any) -> None:
    """Refuse dates and durations, which would convert to counts of an arbitrary unit."""
    remedy = "Drop them, or encode them as numbers, like age in days."
    if isinstance(X, np.ndarray) and X.dtype.kind in "mM":
        raise ValueError(f"X has dates or times. {remedy}")
    if isinstance(X, pd.DataFrame):
        names = [name for name, column in X.items() if _holds_times(column)]
        if names:
            raise ValueError(
                f"X has the non-numeric column(s) {quoted(names)}, of dates or times. {remedy}"
            )


def _holds_times(column: pd.Series) -> bool:
    return column.dtype.kind in "mM" or infer_dtype(column) in _TIMES


def check_alignment(**arguments: Any) -> None:
    """Refuse pandas arguments that would pair up differently by label and by position."""
    for name, value in list(arguments.items()):
        if isinstance(value, Mapping):
            arguments |= {f"{name}[{key!r}]": column for key, column in value.items()}
    indexes = [
        (name, value.index)
        for name, value in arguments.items()
        if isinstance(value, pd.Series | pd.DataFrame)
    ]
    for (name_a, a), (name_b, b) in combinations(indexes, 2):
        if _seem_reordered(a, b):
            raise ValueError(
                f"{name_a} and {name_b} have index labels in common, but in another order, so one "
                f"may have been re-sorted. Use {name_b}.loc[{name_a}.index] to match rows by "
                f"label, or {name_b}.to_numpy() to match them by position."
            )


def _seem_reordered(a: pd.Index, b: pd.Index) -> bool:
    """Tell whether two indexes seem to label the same rows, but in different orders."""
    if len(a) != len(b) or a.nlevels != b.nlevels or a.equals(b):
        return False
    is_shared = a.isin(b)
    if is_shared.all() and b.isin(a).all():
        return True
    # A fold cut from re-sorted data shares only some labels. So does a reset index, which says
    # nothing about its rows.
    positions = pd.RangeIndex(len(a))
    is_reset = a.equals(positions) or b.equals(positions)
    return is_shared.any() and not is_reset


def runs_against(scores: np.ndarray, other: np.ndarray) -> bool:
    """Tell whether scores fall as the other values rise, clearly and by more than a little."""
    step = 1 + len(scores) // _MOST_RANKED_ROWS
    other_ranks = stats.rankdata(other[::step])
    score_ranks = stats.rankdata(scores[::step])
    n_rows = len(other_ranks)
    if n_rows < _FEWEST_RANKED_ROWS or np.ptp(other_ranks) == 0:
        return False
    # Against two classes, this slope is 2 AUC - 1, however rare one of them is.
    slope = np.cov(other_ranks, score_ranks)[0, 1] / other_ranks.var(ddof=1)
    noise = _STANDARD_ERRORS * score_ranks.std() / other_ranks.std() / np.sqrt(n_rows)
    return bool(slope + noise < _FALLING_SLOPE)


def few_whole_numbers(values: np.ndarray) -> set[float] | None:
    """Return the distinct numbers in `values` if they could be class labels."""
    for part in values[:_FIRST_ROWS], values:
        distinct = pd.unique(part).astype(float)
        if len(distinct) > MOST_CLASSES or (distinct % 1).any():
            return None
    return set(distinct)


def numeric_columns(table: pd.DataFrame) -> list[tuple[Hashable, np.ndarray]]:
    """Return the name and the floats of each column of numbers, whatever type holds them."""
    return [
        (name, column.to_numpy(float, na_value=np.nan))
        for name, column in table.items()
        if are_numbers(column)
    ]


def are_numbers(values: pd.Series | np.ndarray) -> bool:
    """Tell whether all the values that are not missing are numbers, even of several types.

    A column of True and False does not count as numbers.
    """
    kind = infer_dtype(values)
    if kind.startswith("mixed"):
        return all(isinstance(each, Real | Decimal) for each in values[pd.notna(values)])
    return kind in ("integer", "floating", "decimal")


def looks_like_number(label: object) -> bool:
    """Tell whether text is a number as people write one, such as "$67,349" or "14.65%"."""
    return _NUMBER_AS_TEXT.fullmatch(str(label)) is not None


def has_fractions(numbers: np.ndarray) -> bool:
    return bool((numbers > np.floor(numbers)).any())
