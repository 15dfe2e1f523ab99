"""Turn columns of labels into integer codes and plain labels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.checks import check_length, listed, quoted, reject_rows
from fairipm._data.frames import to_pandas
from fairipm._warnings import warn

MAX_GROUPS = 256
MAX_LEVELS = 10_000
# What a missing value turns into when a column is read as, or cast to, text.
_MISSING_AS_TEXT = {"", "nan", "NaN", "<NA>", "NaT"}
# What people and other programs write for one. Any of these could also be a real group.
_PLACEHOLDERS = {"?", "-", "--", ".", "na", "n/a", "n.a.", "#n/a", "nan", "none", "null", "\\n"}
# Unicode files these under letters, marks and symbols, but they show as nothing.
_BLANKS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)


class Labelled(NamedTuple):
    codes: np.ndarray  # a row's position in `labels`, or -1 if its label is missing
    labels: list[Any]  # sorted; tuples when there are several columns
    columns: tuple[str, ...] = ()  # the names of those of the columns that have one


class Role(NamedTuple):
    """What the labels are for, which decides their limit and the wording of errors."""

    argument: str
    noun: str = "groups"
    most: int = MAX_GROUPS
    if_missing: str = (
        "Drop those rows, make them a group of their own, e.g. with .fillna('unknown'), or pass "
        "grouping=Grouping(missing='ignore')."
    )


SENSITIVE = Role("sensitive_features")
CONTROL = Role(
    "control_features",
    "levels",
    MAX_LEVELS,
    "Drop those rows, or make them a level of their own, e.g. with .fillna('unknown').",
)


def as_table(values: Any, name: str, n_rows: int | None = None) -> pd.DataFrame:
    """Return one or several columns as a data frame, each with its own type."""
    values = to_pandas(values)
    if isinstance(values, pd.MultiIndex):
        table = values.to_frame(index=False, allow_duplicates=True)
    elif isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        table = pd.Series(values).to_frame()
    elif isinstance(values, pd.DataFrame):
        table = values
    elif isinstance(values, Mapping):
        table = pd.DataFrame({key: _one_column(values[key], key, name, n_rows) for key in values})
    else:
        is_list = isinstance(values, list | tuple)
        array = np.array(values, dtype=object) if is_list else np.asanyarray(values)
        if array.ndim not in (1, 2):
            raise ValueError(
                f"{name} must hold the values themselves, one or several a row, not a column's "
                f"name or a scalar; got {values!r}."
            )
        array = array.astype(object) if array.dtype.kind == "T" else array
        table = pd.DataFrame(array)
    if table.empty:
        raise ValueError(f"{name} is empty; it must hold one value or several a row.")
    if n_rows is not None:
        check_length(name, len(table), n_rows)
    return table


def _one_column(values: Any, key: Hashable, name: str, n_rows: int | None) -> Any:
    table = as_table(values, name, n_rows)
    if table.shape[1] > 1:
        raise ValueError(
            f"{name}[{key!r}] must be one column, but holds {table.shape[1]} columns. "
            "Give each its own key."
        )
    return table.iloc[:, 0].array


def numeric_columns(table: pd.DataFrame) -> list[tuple[Hashable, np.ndarray]]:
    """Return the name and the floats of each column of numbers, whatever type holds them."""
    kinds = "integer", "floating", "mixed-integer-float", "decimal"
    return [
        (name, column.to_numpy(float, na_value=np.nan))
        for name, column in table.items()
        if pd.api.types.infer_dtype(column) in kinds
    ]


def has_fractions(numbers: np.ndarray) -> bool:
    return bool((numbers > np.floor(numbers)).any())


def column_position(names: Sequence[Hashable], key: Hashable, wanted_by: str, of: str) -> int:
    """Find a column by its name or, failing that, by its position."""
    if list(names).count(key) == 1:
        return list(names).index(key)
    if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
        return int(key) % len(names)
    unnamed = list(names) == list(range(len(names)))
    has = f"{len(names)} unnamed columns" if unnamed else f"the columns {listed(names, 20)}"
    raise ValueError(f"{wanted_by} holds {key!r}, but {of} has {has}.")


def warn_of_numbered_columns(labels: list[Hashable], keys: Sequence[Any]) -> None:
    """A model, like scikit-learn's, knows only those names of columns that are text."""
    for key in dict.fromkeys(key for key in keys if isinstance(key, int | np.integer)):
        if key in labels and labels.index(key) != key:
            warn(
                f"A parameter asks for column {key} of X, which is read as a position, but another "
                f"column has the label {key}. Name the columns with text, e.g. with "
                "X.rename(columns=str), and pass the name."
            )


def factorize(table: pd.DataFrame, role: Role, allow_missing: bool = False) -> Labelled:
    """Encode the intersections of the columns, for any rows however few."""
    first, *others = (_factorize_column(c, role, allow_missing) for _, c in table.items())
    names = named_columns(table)
    if not others:
        return first._replace(columns=names)
    codes, labels = first.codes, [(label,) for label in first.labels]
    for other in others:
        width, known = len(other.labels), (codes >= 0) & (other.codes >= 0)
        codes = np.where(known, codes * width + other.codes, -1)
        codes[known], present = pd.factorize(codes[known], sort=True)
        if len(present) > role.most:
            raise _too_many(role, len(present), len(codes))
        labels = [(*labels[code // width], other.labels[code % width]) for code in present]
    return Labelled(codes, labels, names)


def named_columns(table: pd.DataFrame) -> tuple[str, ...]:
    return tuple(str(name) for name in table.columns if isinstance(name, str) and name)


def check_not_continuous(groups: Labelled, role: Role) -> None:
    """Refuse a whole sample in which about every row has a label of its own."""
    n_rows = np.count_nonzero(groups.codes >= 0)
    if len(groups.labels) > max(10, n_rows / 2):
        raise _too_many(role, len(groups.labels), int(n_rows))


def label_array(labels: Sequence[Any]) -> np.ndarray:
    """Return the labels as a flat array, even if they are tuples or of mixed types."""
    if len({type(label) for label in labels}) == 1 and not isinstance(labels[0], tuple):
        return np.array(labels)
    return np.fromiter(labels, dtype=object, count=len(labels))


def label_text(label: Any) -> str:
    """Return a label as a reader should see it."""
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def plain(label: Any) -> Any:
    """Reduce a label to built-in types, so that a saved model needs no pandas object."""
    if isinstance(label, tuple):
        return tuple(map(plain, label))
    if isinstance(label, np.generic):
        label = label.item()
    return label if type(label) in (str, int, float, bool) else str(label)


def sorted_order(values: Sequence[Any]) -> list[int]:
    """Return the positions that sort the values, even if their types are mixed."""
    try:
        return sorted(range(len(values)), key=values.__getitem__)
    except TypeError:
        return sorted(range(len(values)), key=lambda index: repr(plain(values[index])))


def warn_of_lookalikes(name: str, labels: Sequence[Any]) -> None:
    spellings = defaultdict(list)
    for label in labels:
        parts = label if isinstance(label, tuple) else (label,)
        spellings[tuple(_visible(str(part)).casefold() for part in parts)].append(label)
    if alike := [ascii(same) for same in spellings.values() if len(same) > 1]:
        warn(
            f"{name} has labels that differ only in case, spaces, invisible characters or type: "
            f"{listed(alike)}. They are kept apart; if they mean the same, merge them, e.g. with "
            ".str.strip().str.lower() or .replace()."
        )


def _visible(text: str) -> str:
    """Drop spaces and what does not print, and spell each accented letter in one way."""
    shown = (c for c in _BLANKS.sub("", text) if unicodedata.category(c)[0] not in "CZ")
    return unicodedata.normalize("NFKC", "".join(shown))


def _factorize_column(column: pd.Series, role: Role, allow_missing: bool) -> Labelled:
    codes, uniques = pd.factorize(column)
    if len(uniques) > role.most:
        raise _too_many(role, len(uniques), len(column))
    values = uniques.tolist()
    # The last entry serves code -1, which pandas gives to a missing value.
    missing = np.array([_is_missing(value) for value in values] + [True])
    if not allow_missing and (missing[:-1].any() or codes.min() < 0):
        cause = "missing values (NaN, None or blank)"
        reject_rows(role.argument, missing[codes], cause, role.if_missing)
    present = np.flatnonzero(~missing)
    order = present[sorted_order([values[code] for code in present])]
    labels = [plain(values[code]) for code in order]
    warn_of_lookalikes(role.argument, labels)
    if odd := [values[code] for code in order if _is_placeholder(values[code])]:
        warn(
            f"{role.argument} holds {quoted(odd)}, which may stand for a missing value, but is "
            f"taken as one of the {role.noun}. Replace it with NaN if the value is missing, or "
            "with a name such as 'unknown' to keep it."
        )
    if not np.array_equal(order, np.arange(len(values))):
        new_codes = np.full(len(missing), -1)
        new_codes[order] = np.arange(len(order))
        codes = new_codes[codes]
    return Labelled(codes, labels)


def _is_missing(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_missing, value))
    return _visible(value) in _MISSING_AS_TEXT if isinstance(value, str) else bool(pd.isna(value))


def _is_placeholder(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_placeholder, value))
    if isinstance(value, bytes):  # as SciPy reads an ARFF file, where "?" is the missing value
        value = value.decode(errors="replace") or "?"
    return isinstance(value, str) and _visible(value).lower() in _PLACEHOLDERS


def _too_many(role: Role, n_labels: int, n_rows: int) -> ValueError:
    return ValueError(
        f"{role.argument} makes {n_labels} {role.noun} out of {n_rows} rows; at most {role.most} "
        f"{role.noun}, of several rows each, can be compared. If it is continuous, such as age, "
        "bin it, e.g. with pandas.qcut(values, 4) or pandas.cut(values, edges)."
    )
