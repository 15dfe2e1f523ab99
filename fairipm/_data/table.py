"""Read a raw table as numbers: a category becomes its code, and anything missing becomes NaN."""

import re
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import assert_all_finite, check_array

from fairipm._core.warnings import warn
from fairipm._data.checks import MOST_CLASSES, as_mapping, check_no_times, quoted
from fairipm._data.features import row_slices
from fairipm._data.groups import column_position
from fairipm._data.labels import is_missing, plain, positions_among, read_labels, sorted_order

# What pandas calls the contents of a column of objects.
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_SCHEMA_KEYS = "categories", "unordered", "complete", "empty", "spellings"
_NUMBER_AS_TEXT = re.compile(r"\s*[-+(]?[$€£]?\s*[-+]?\.?\d[\d,. ]*([eE][-+]?\d+)?\s*[%)$€£]?\s*")


class Schema(NamedTuple):
    """What `fit` learns of the columns. The middle three fields list positions."""

    categories: list[list[Any] | None]  # a column's labels in the order of their codes, or None
    unordered: list[int]  # split as sets, and not as numbers
    complete: list[int]  # no value was missing
    empty: list[int]  # every value was, so the type is unknown
    spellings: list[list[Any]]  # each category's rarer spellings, as [column, spelling, label]

    def codes_by_spelling(self, column: int) -> dict[str, float]:
        codes = {str(k): float(code) for code, k in enumerate(self.categories[column] or [])}
        return codes | {rare: codes[label] for k, rare, label in self.spellings if k == column}

    def state(self) -> dict[str, Any]:
        """Return the saved form, in plain containers, which skops trusts."""
        return dict(zip(_SCHEMA_KEYS, self, strict=True))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Schema":
        return cls(*(state[key] for key in _SCHEMA_KEYS))


def as_features(X: Any) -> Any:
    """Return a pandas frame or, if the container can hold only numbers, an array or CSR matrix."""
    if isinstance(X, pd.DataFrame) and not X.empty:
        return X
    if isinstance(X, list | tuple):
        # Left to infer the type, NumPy would spell the numbers in a row with text as text.
        X = np.array(X, dtype=object)
    elif isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(float if X.dtype.kind in "biuf" else object), np.nan)
    elif not sparse.issparse(X):
        X = np.asarray(X)
    if X.dtype.kind in "OSTU":
        table = pd.DataFrame(check_array(X.astype(object), dtype=None, ensure_all_finite=False))
        check_no_times(table)
        return table
    X = check_array(X, "csr", dtype=(np.float64, np.float32), ensure_all_finite=False)
    if sparse.issparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def learn_schema(table: Any, monotonic: np.ndarray, names: list[Hashable]) -> tuple[Any, Schema]:
    """Return the table as numbers, and what is needed to read other tables in the same way."""
    categories: list[list[Any] | None] = [None] * table.shape[1]
    spellings = []
    for k, (name, column) in enumerate(table.items() if isinstance(table, pd.DataFrame) else []):
        categories[k], merged = _categories(name, column, is_constrained=monotonic[k] != 0)
        spellings += [[k, str(plain(rare)), str(plain(label))] for rare, label in merged]
    unordered = [k for k, own in enumerate(categories) if own is not None and not monotonic[k]]
    schema = Schema(categories, unordered, [], [], spellings)
    X = encode(table, schema, names)
    n_missing = _count_missing(X)
    complete, empty = np.flatnonzero(n_missing == 0), np.flatnonzero(n_missing == X.shape[0])
    return X, schema._replace(complete=complete.tolist(), empty=empty.tolist())


def _categories(name: Hashable, column: pd.Series, is_constrained: bool) -> tuple[Any, Any]:
    """Also return the merged spellings. Sorting makes every container give the same model."""
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if not is_declared and _holds_numbers(name, column):
        return None, ()
    if is_constrained and not (is_declared and column.cat.ordered):
        raise ValueError(
            f"monotonic_cst constrains the column {name!r}, whose categories have no order. Make "
            "it an ordered categorical, or numbers, or drop the constraint."
        )
    if is_constrained:
        return list(dict.fromkeys(map(plain, column.cat.categories.tolist()))), ()
    _factorize(name, column)  # which refuses lists
    codes, labels, merged, _ = read_labels(column)
    if not is_declared:
        _check_not_mostly_numbers(name, codes, labels)
    labels = list(dict.fromkeys(map(plain, labels)))
    return [labels[index] for index in sorted_order(labels)], merged


def encode(table: Any, schema: Schema, names: list[Hashable]) -> Any:
    """Return an array or CSR matrix, which shares the table's memory if that holds only floats."""
    has_categories = any(labels is not None for labels in schema.categories)
    if has_categories and not isinstance(table, pd.DataFrame):
        table = pd.DataFrame(table.toarray() if sparse.issparse(table) else table)
    if not isinstance(table, pd.DataFrame):
        X = table
    elif not has_categories and set(table.dtypes) in ({np.dtype("f4")}, {np.dtype("f8")}):
        X = table.to_numpy()
    else:
        X = np.full(table.shape, np.nan, order="F")
        for k, (name, own) in enumerate(zip(names, schema.categories, strict=True)):
            column = table.iloc[:, k]
            if k not in schema.empty:
                X[:, k] = _numbers(name, column) if own is None else _codes(name, column, own)
    _check_no_infinity(X, names)
    _warn_of_new_gaps(table, X, schema, names)
    return X


def _count_missing(X: Any) -> np.ndarray:
    if sparse.issparse(X):
        return np.bincount(X.indices[np.isnan(X.data)], minlength=X.shape[1])
    return np.sum([np.isnan(X[rows]).sum(axis=0) for rows in row_slices(*X.shape)], axis=0)


def _warn_of_new_gaps(table: Any, X: Any, schema: Schema, names: list[Hashable]) -> None:
    n_missing = _count_missing(X) if schema.complete else np.zeros(0)
    for position in set(np.flatnonzero(n_missing).tolist()).intersection(schema.complete):
        count, what = n_missing[position], "a missing value"
        if position in schema.unordered:  # where a new category is expected now and then
            count = table.iloc[:, position].isna().sum()
        elif schema.categories[position] is not None:
            what += " or a new level"
        if count:
            warn(
                f"The column {names[position]!r} of X has {what} in {count} row(s), but had none "
                "in fit, so the model has learned nothing about such rows. Fill it in, or fit on "
                "rows that include some."
            )


def _holds_numbers(name: Hashable, column: pd.Series) -> bool:
    if column.dtype.kind in "biuf":
        return True
    contents = pd.api.types.infer_dtype(column)
    if contents.startswith("mixed"):  # which can be numbers with two spellings of "missing"
        column = column.dropna()
        contents = pd.api.types.infer_dtype(column)
    if contents == "complex":
        raise ValueError(f"Complex data not supported: X has it in the column {name!r}.")
    if contents.startswith("mixed") and all(isinstance(value, Real) for value in column):
        return True
    return contents in _NUMBERS or not (pd.notna(column.iloc[0]) or column.notna().any())


def _factorize(name: Hashable, column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    try:
        codes, labels = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"Each value in the X argument must be a string or a number, but the column {name!r} "
            f"holds others ({error}). Drop it, or split it into several columns."
        ) from None
    return codes, labels.tolist()


def _numbers(name: Hashable, column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if not _holds_numbers(name, column):
        labels = [x for x in map(plain, _factorize(name, column)[1]) if isinstance(x, str)]
        raise ValueError(
            f"The column {name!r} of X held numbers in fit, but now holds text, such as "
            f"{quoted(labels, 3)}. Convert it, e.g. with pandas.to_numeric."
        )
    if column.dtype == object:
        column = column.where(column.notna(), np.nan)
    return column.astype(float).to_numpy()


def _codes(name: Hashable, column: pd.Series, known: list[Any]) -> np.ndarray:
    codes, labels = _factorize(name, column)
    labels = list(map(plain, labels))
    was, now = ({"text" if isinstance(v, str) else "numbers" for v in x} for x in (known, labels))
    if was and now and was.isdisjoint(now):
        raise ValueError(
            f"The column {name!r} of X held {was.pop()} in fit, such as {quoted(known, 3)}, but "
            f"now holds {now.pop()}, such as {quoted(labels, 3)}. Give it the type that it had."
        )
    # The last entry serves code -1, which pandas gives to a missing value.
    positions = np.append(positions_among(labels, known), -1)
    is_new = (positions < 0) & np.array([*(not is_missing(x) for x in labels), False], dtype=bool)
    result = np.where(positions < 0, np.nan, positions)[codes]
    if is_new[codes].sum() > max(np.count_nonzero(codes >= 0) / 2, 20):
        warn(
            f"Most rows of the column {name!r} hold a category that fit never saw, such as "
            f"{quoted(compress(labels, is_new), 3)}, so they count as "
            f"missing. Check their spelling against those that it saw, such as {quoted(known, 3)}."
        )
    return result


def _check_not_mostly_numbers(name: Hashable, codes: np.ndarray, labels: list[Any]) -> None:
    is_number = np.array([bool(_NUMBER_AS_TEXT.fullmatch(str(label))) for label in labels])
    # A few levels, such as 1, 2 and "3+", serve as well as categories.
    if len(labels) > MOST_CLASSES and is_number[codes[codes >= 0]].mean() > 0.5:
        examples = [labels[index] for index in np.argsort(is_number, kind="stable")[:3]]
        raise ValueError(
            f"The column {name!r} of X holds mostly numbers, but as text, such as "
            f"{quoted(examples)}, so each value would be a category, with no order. Convert it "
            "to numbers or, if they are codes, to a categorical."
        )


def _check_no_infinity(X: Any, names: list[Hashable]) -> None:
    try:
        assert_all_finite(X, allow_nan=True)
    except ValueError:
        is_sparse = sparse.issparse(X)
        columns = X.indices[np.isinf(X.data)] if is_sparse else np.isinf(X).nonzero()[1]
        raise ValueError(
            f"X contains infinity in the column(s) {quoted(names[k] for k in np.unique(columns))}. "
            "Replace it with NaN, which counts as missing, or with a large number."
        ) from None


def read_monotonic(constraint: Any, names: Sequence[Hashable]) -> np.ndarray:
    signs: list[Any] = [0] * len(names)
    is_unlabelled = isinstance(getattr(constraint, "index", None), pd.RangeIndex)
    constraint = list(constraint) if is_unlabelled else as_mapping(constraint)
    if isinstance(constraint, Mapping):
        for key, sign in constraint.items():
            signs[column_position(names, key, "monotonic_cst", "X")] = sign
    elif constraint is not None:
        if not is_collection(constraint) or len(constraint) != len(names):
            raise ValueError(
                f"monotonic_cst must hold one value for each of the {len(names)} columns of X, or "
                f"be a dict such as {{'debt': 1}}; got {constraint!r}."
            )
        signs = list(constraint)
    if wrong := [sign for sign in signs if not isinstance(sign, Real) or sign not in (-1, 0, 1)]:
        raise ValueError(
            "monotonic_cst must hold only 1 (increasing), -1 (decreasing) and 0 (free); "
            f"got {quoted(wrong)}."
        )
    return np.array(signs, dtype=int)


def is_collection(value: Any) -> bool:
    return np.iterable(value) and hasattr(value, "__len__") and not isinstance(value, str)
