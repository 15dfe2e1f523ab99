"""Turn `sensitive_features` into integer codes and plain labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.checks import check_length, listed, reject_rows
from fairipm._warnings import warn

MAX_GROUPS = 256
# What a missing value turns into when a column is read as, or cast to, text.
_MISSING_AS_TEXT = {"", "nan", "NaN", "<NA>", "NaT"}


class Groups(NamedTuple):
    codes: np.ndarray  # a row's position in `labels`
    labels: list[Any]  # sorted; tuples when there are several columns


def encode_groups(sensitive_features: Any, n_rows: int) -> Groups:
    """Encode a whole sample, which must hold groups that can be compared."""
    groups = factorize_groups(sensitive_features, n_rows)
    n_groups = len(groups.labels)
    if n_groups > max(10, n_rows / 2):
        raise _too_many(n_groups, n_rows)
    if n_groups < 2:
        raise ValueError(
            f"sensitive_features holds only one group, {groups.labels[0]!r}, so there is nothing "
            "to compare. Pass rows from at least two groups; in cross-validation, stratify the "
            "folds by group."
        )
    return groups


def factorize_groups(values: Any, n_rows: int | None, name: str = "sensitive_features") -> Groups:
    """Encode any rows, however few: a chunk of a stream, or a list of declared labels."""
    columns = _columns(values, name)
    if n_rows is not None:
        check_length(name, len(columns[0]), n_rows)
    first, *others = (_factorize_column(column, name) for column in columns)
    if not others:
        return first
    codes, labels = first.codes, [(label,) for label in first.labels]
    for other in others:
        width = len(other.labels)
        codes, present = pd.factorize(codes * width + other.codes, sort=True)
        if len(present) > MAX_GROUPS:
            raise _too_many(len(present), len(codes))
        labels = [(*labels[code // width], other.labels[code % width]) for code in present]
    return Groups(codes, labels)


def recode_groups(groups: Groups, known: Sequence[Any]) -> np.ndarray:
    """Return each row's position in `known`, which must cover every row."""
    position = {label: code for code, label in enumerate(known)}
    if unseen := [repr(label) for label in groups.labels if label not in position]:
        raise ValueError(
            f"sensitive_features holds the unseen group(s) {listed(unseen)}; the known groups "
            f"are {listed([repr(label) for label in known])}. Declare every group with "
            "group_labels= in the first call to partial_fit."
        )
    return np.array([position[label] for label in groups.labels])[groups.codes]


def label_array(labels: Sequence[Any]) -> np.ndarray:
    """Return the labels as a flat array, even if they are tuples or of mixed types."""
    if len({type(label) for label in labels}) == 1 and not isinstance(labels[0], tuple):
        return np.array(labels)
    return np.fromiter(labels, dtype=object, count=len(labels))


def warn_of_lookalikes(name: str, labels: Sequence[Any]) -> None:
    spellings = defaultdict(list)
    for label in labels:
        spellings["".join(str(label).split()).casefold()].append(label)
    if alike := [same for same in spellings.values() if len(same) > 1]:
        warn(
            f"{name} has labels that differ only in case, spaces or type: {listed(alike)}. They "
            "are kept apart; if they mean the same, merge them, e.g. with .str.strip().str.lower()."
        )


def _columns(values: Any, name: str) -> list[pd.Series]:
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return [pd.Series(values)]
    if isinstance(values, Mapping):
        frame = pd.DataFrame(
            {key: _columns(column, name)[0].array for key, column in values.items()}
        )
    elif isinstance(values, pd.DataFrame):
        frame = values
    elif hasattr(values, "columns"):  # polars: converting it whole would mix the columns' types
        frame = pd.DataFrame({key: np.asarray(values[key]) for key in values.columns})
    else:
        is_list = isinstance(values, list | tuple)
        array = np.array(values, dtype=object) if is_list else np.asanyarray(values)
        if array.ndim not in (1, 2):
            raise ValueError(
                f"{name} must hold the values themselves, one or several a row, not a column's "
                f"name or a scalar; got {values!r}."
            )
        frame = pd.DataFrame(array)
    if frame.empty:
        raise ValueError(f"{name} is empty; it must hold one value or several a row.")
    return [column for _, column in frame.items()]


def _factorize_column(column: pd.Series, name: str) -> Groups:
    codes, uniques = pd.factorize(column)
    if len(uniques) > MAX_GROUPS:
        raise _too_many(len(uniques), len(column))
    values = uniques.tolist()
    # The last entry serves code -1, which pandas gives to a missing value.
    missing = np.array([_is_missing(value) for value in values] + [True])
    if missing[:-1].any() or codes.min() < 0:
        reject_rows(
            name,
            missing[codes],
            "missing values (NaN, None or blank)",
            "Drop those rows, or make them a group of their own, e.g. with .fillna('unknown').",
        )
    labels = [_plain(value) for value in values]
    try:
        order = sorted(range(len(values)), key=values.__getitem__)
    except TypeError:
        order = sorted(range(len(values)), key=lambda code: repr(labels[code]))
    warn_of_lookalikes(name, labels)
    if order != sorted(order):
        codes = np.argsort(order)[codes]
    return Groups(codes, [labels[code] for code in order])


def _is_missing(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_missing, value))
    return value.strip() in _MISSING_AS_TEXT if isinstance(value, str) else bool(pd.isna(value))


def _plain(label: Any) -> Any:
    """Reduce a label to built-in types, so that a saved model needs no pandas object."""
    if isinstance(label, tuple):
        return tuple(map(_plain, label))
    if isinstance(label, np.generic):
        label = label.item()
    return label if type(label) in (str, int, float, bool) else str(label)


def _too_many(n_groups: int, n_rows: int) -> ValueError:
    return ValueError(
        f"sensitive_features makes {n_groups} groups out of {n_rows} rows; at most {MAX_GROUPS} "
        "groups, of several rows each, can be compared. If it is continuous, such as age, bin "
        "it, e.g. with pandas.qcut(values, 4) or pandas.cut(values, edges)."
    )
