"""Read a raw table as numbers: a category becomes its code, and anything missing becomes NaN."""

import re
from collections.abc import Hashable, Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import assert_all_finite, check_array

from fairipm._data.checks import check_no_times, quoted
from fairipm._data.groups import plain, sorted_order
from fairipm._warnings import warn

# What pandas calls the contents of a column of objects.
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_TIMES = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")
_NUMBER_AS_TEXT = re.compile(r"\s*[-+(]?[$€£]?\s*[-+]?\.?\d[\d,. ]*([eE][-+]?\d+)?\s*[%)$€£]?\s*")


class Schema(NamedTuple):
    """What `fit` learns of the columns, in plain containers."""

    categories: list[list[Any] | None]  # a column's labels in the order of their codes, or None
    unordered: list[int]  # the columns whose codes are split as sets, and not as numbers


def as_features(X: Any) -> Any:
    """Return a pandas frame or, if the container can hold only numbers, an array or CSR matrix."""
    check_no_times(X)
    if hasattr(X, "get_columns"):  # polars
        X = pd.DataFrame({column.name: _from_polars(column) for column in X.get_columns()})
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
        return pd.DataFrame(check_array(X.astype(object), dtype=None, ensure_all_finite=False))
    X = check_array(X, "csr", dtype=(np.float64, np.float32), ensure_all_finite=False)
    if sparse.issparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def learn_schema(table: Any, monotonic: np.ndarray) -> Schema:
    """Find the categories. They are sorted, so that every container gives the same model."""
    schema = Schema([None] * table.shape[1], [])
    if not isinstance(table, pd.DataFrame):
        return schema
    for position, (name, column) in enumerate(_columns(table)):
        is_declared = isinstance(column.dtype, pd.CategoricalDtype)
        if not is_declared and _holds_numbers(name, column):
            continue
        if monotonic[position]:
            if not (is_declared and column.cat.ordered):
                raise ValueError(
                    f"monotonic_cst constrains the column {name!r}, whose categories have no "
                    "order. Make it an ordered categorical, or numbers, or drop the constraint."
                )
            schema.categories[position] = [plain(label) for label in column.cat.categories]
            continue
        codes, labels = _factorize(name, column)
        if not is_declared:
            _warn_if_mostly_numbers(name, codes, labels)
        labels = list(dict.fromkeys(labels))
        schema.categories[position] = [labels[index] for index in sorted_order(labels)]
        schema.unordered.append(position)
    return schema


def encode(table: Any, schema: Schema) -> Any:
    """Return an array or CSR matrix, which shares the table's memory if that holds only floats."""
    is_frame = isinstance(table, pd.DataFrame)
    names = list(table.columns if is_frame else range(table.shape[1]))
    has_categories = any(labels is not None for labels in schema.categories)
    if has_categories and not is_frame:
        table = pd.DataFrame(table.toarray() if sparse.issparse(table) else table)
    if not isinstance(table, pd.DataFrame):
        X = table
    elif not has_categories and set(table.dtypes) in ({np.dtype("f4")}, {np.dtype("f8")}):
        X = table.to_numpy()
    else:
        X = np.empty(table.shape, order="F")
        for position, (name, column) in enumerate(_columns(table)):
            labels = schema.categories[position]
            X[:, position] = (
                _numbers(name, column) if labels is None else _codes(name, column, labels)
            )
    _check_no_infinity(X, names)
    return X


def _from_polars(column: Any) -> Any:
    kind = str(column.dtype.base_type())
    if kind == "Enum":
        return pd.Categorical(column.to_numpy(), column.dtype.categories.to_list(), ordered=True)
    if column.dtype.is_nested():
        return pd.Series(column.to_list(), dtype=object)
    return pd.Categorical(column.to_numpy()) if kind == "Categorical" else column.to_numpy()


def _columns(table: pd.DataFrame) -> Iterator[tuple[Hashable, pd.Series]]:
    for name, column in table.items():
        if isinstance(column.dtype, pd.ArrowDtype) and hasattr(
            column.dtype.pyarrow_dtype, "ordered"
        ):
            column = column.array.__arrow_array__().to_pandas()  # a dictionary, as a categorical
        yield name, column


def _holds_numbers(name: Hashable, column: pd.Series) -> bool:
    if column.dtype.kind in "biuf":
        return True
    contents = pd.api.types.infer_dtype(column)
    if contents.startswith("mixed"):  # which can be numbers with two spellings of "missing"
        column = column.dropna()
        contents = pd.api.types.infer_dtype(column)
    _check_no_dates(name, contents)
    if contents == "complex":
        raise ValueError(f"Complex data not supported: X has it in the column {name!r}.")
    if contents.startswith("mixed") and all(isinstance(value, Real) for value in column):
        return True
    return contents in _NUMBERS or not (pd.notna(column.iloc[0]) or column.notna().any())


def _check_no_dates(name: Hashable, contents: str) -> None:
    if contents in _TIMES:
        raise ValueError(
            f"X has the non-numeric column {name!r}, of dates or times. Drop it, or encode it as "
            "numbers, such as age in days."
        )


def _factorize(name: Hashable, column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    try:
        codes, labels = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"Each value in the X argument must be a string or a number, but the column {name!r} "
            f"holds others ({error}). Drop it, or split it into several columns."
        ) from None
    return codes, [plain(label) for label in labels.tolist()]


def _numbers(name: Hashable, column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if not _holds_numbers(name, column):
        labels = [label for label in _factorize(name, column)[1] if isinstance(label, str)]
        raise ValueError(
            f"The column {name!r} of X held numbers in fit, but now holds text, such as "
            f"{quoted(labels, 3)}. Convert it, e.g. with pandas.to_numeric."
        )
    if column.dtype == object:
        column = column.where(column.notna(), np.nan)
    return column.astype(float).to_numpy()


def _codes(name: Hashable, column: pd.Series, known: list[Any]) -> np.ndarray:
    _check_no_dates(name, pd.api.types.infer_dtype(column))
    codes, labels = _factorize(name, column)
    was, now = ({"text" if isinstance(v, str) else "numbers" for v in x} for x in (known, labels))
    if was and now and was.isdisjoint(now):
        raise ValueError(
            f"The column {name!r} of X held {was.pop()} in fit, such as {quoted(known, 3)}, but "
            f"now holds {now.pop()}, such as {quoted(labels, 3)}. Give it the type that it had."
        )
    code_of = {label: code for code, label in enumerate(known)}
    # The last entry serves code -1, which pandas gives to a missing value.
    result = np.array([code_of.get(label, np.nan) for label in labels] + [np.nan])[codes]
    if np.isnan(result[codes >= 0]).sum() > max(np.count_nonzero(codes >= 0) / 2, 20):
        warn(
            f"Most rows of the column {name!r} hold a category that fit never saw, such as "
            f"{quoted((label for label in labels if label not in code_of), 3)}, so they count as "
            f"missing. Check their spelling against those that it saw, such as {quoted(known, 3)}."
        )
    return result


def _warn_if_mostly_numbers(name: Hashable, codes: np.ndarray, labels: list[Any]) -> None:
    is_number = np.array([bool(_NUMBER_AS_TEXT.fullmatch(str(label))) for label in labels])
    if is_number[codes[codes >= 0]].mean() > 0.5:
        examples = [labels[index] for index in np.argsort(is_number, kind="stable")[:3]]
        warn(
            f"The column {name!r} of X holds mostly numbers, but as text, such as "
            f"{quoted(examples)}, so each value is taken as a category, with no order. Convert it "
            "to numbers, with NaN for what is missing or, if these are codes, to a categorical."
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
