"""Turn columns of labels into integer codes and plain labels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.checks import check_length, listed, quoted, reject_rows
from fairipm._data.frames import to_pandas
from fairipm._data.labels import Labelled, plain, read_labels, sorted_order, spelling
from fairipm._warnings import warn

MAX_GROUPS = 256
MAX_LEVELS = 10_000
# Any of these could stand for a missing value, or be a real group.
_PLACEHOLDERS = {"-", "na", "nan", "none"}


class Role(NamedTuple):
    """What the labels are for, which decides their limit and the wording of errors."""

    argument: str
    noun: str = "groups"
    most: int = MAX_GROUPS
    if_missing: str = (
        "Drop those rows, give them a group of their own, such as 'unknown', or pass "
        "grouping=Grouping(missing='ignore')."
    )


SENSITIVE = Role("sensitive_features")
CONTROL = Role(
    "control_features",
    "levels",
    MAX_LEVELS,
    "Drop those rows, or give them a level of their own, such as 'unknown'.",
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


def check_numbered_columns(labels: list[Hashable], keys: Sequence[Any]) -> None:
    """A model, like scikit-learn's, knows only those names of columns that are text."""
    for key in dict.fromkeys(key for key in keys if isinstance(key, int | np.integer)):
        if key in labels and labels.index(key) != key:
            raise ValueError(
                f"A parameter asks for column {key} of X, which is one column's position and "
                "another's label. Name the columns with text, e.g. with "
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
    return Labelled(codes, labels, sum((each.merged for each in others), first.merged), names)


def named_columns(table: pd.DataFrame) -> tuple[str, ...]:
    return tuple(str(name) for name in table.columns if isinstance(name, str) and name)


def check_not_continuous(groups: Labelled, role: Role) -> None:
    """Refuse a whole sample in which about every row has a label of its own."""
    n_rows = np.count_nonzero(groups.codes >= 0)
    if len(groups.labels) > max(10, n_rows / 2):
        raise _too_many(role, len(groups.labels), int(n_rows))


def _factorize_column(column: pd.Series, role: Role, allow_missing: bool) -> Labelled:
    codes, found, merged, _ = read_labels(column)
    if len(found) > role.most:
        raise _too_many(role, len(found), len(column))
    order, cause = sorted_order(found), "missing values (NaN, None, blank or a mark such as '?')"
    if role is SENSITIVE and _marks_missing_as_minus_one(column, found):
        order = order[1:]
        cause = "the code -1, which marks a missing value unless the codes are text,"
    new_codes = np.full(len(found) + 1, -1)  # the last entry serves code -1
    new_codes[order] = np.arange(len(order))
    codes, labels = new_codes[codes], [plain(found[code]) for code in order]
    if not allow_missing:
        reject_rows(role.argument, codes < 0, cause, role.if_missing)
    if odd := [label for label in labels if spelling(label) in _PLACEHOLDERS]:
        warn(
            f"{role.argument} holds {quoted(odd)}, which may stand for a missing value, but is "
            f"taken as one of the {role.noun}. Replace it with NaN if the value is missing, or "
            "with a name such as 'unknown' to keep it."
        )
    return Labelled(codes, labels, merged)


def _marks_missing_as_minus_one(column: pd.Series, labels: list[Any]) -> bool:
    """pandas counts its codes from 0, and gives -1 to a missing value. -1 and 1 are two groups."""
    are_codes = column.dtype.kind in "if" and not column.hasnans
    return are_codes and min(labels) == -1 and not set(labels) <= {-1, 1}


def _too_many(role: Role, n_labels: int, n_rows: int) -> ValueError:
    return ValueError(
        f"{role.argument} makes {n_labels} {role.noun} out of {n_rows} rows; at most {role.most} "
        f"{role.noun}, of several rows each, can be compared. If it is continuous, such as age, "
        "bin it, e.g. with pandas.qcut(values, 4) or pandas.cut(values, edges)."
    )
