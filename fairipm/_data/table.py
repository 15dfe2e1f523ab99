"""Read a raw table as numbers: a category becomes its code, and anything missing becomes NaN."""

import re
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.utils import assert_all_finite, check_array

from fairipm._core.warnings import warn
from fairipm._data.features import row_slices
from fairipm._data.groups import column_position
from fairipm._data.special import Special, blanked, split_special
from fairipm._input.checks import (
    MOST_CLASSES,
    are_numbers,
    as_mapping,
    check_no_times,
    looks_like_number,
    quoted,
)
from fairipm._input.labels import (
    KnownLabels,
    ends_of_band,
    is_missing,
    kinds_of,
    plain,
    read_labels,
    sorted_order,
    tidy,
)

_DATE_AS_TEXT = re.compile(
    r"\s*(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Za-z]{3,9})\3(\d{4}|\d\d))"
    r"([ T]\d\d?:\d\d.*)?\s*"
)
# Ordered levels are coded as steps, whose memory grows with the square of their number.
_MOST_ORDERED = 256
_UNLIKELY = 1e-3


class Schema(NamedTuple):
    """What `fit` learns of the columns. The lists of integers hold columns' positions."""

    categories: list[list[Any] | None]  # a column's labels in the order of their codes, or None
    unordered: list[int]  # split as sets, and not as numbers
    complete: list[int]  # no value was missing
    empty: list[int]  # every value was, so the type is unknown
    spellings: list[list[Any]]  # each category's rarer spellings, as [column, spelling, label]
    booleans: list[int]  # held True and False, which a database may not multiply
    singles: list[list[int]]  # as [column, categories of one row, rows that have a category]
    special: Special  # the codes that are levels of their own
    as_missing: Special  # and those that are read as missing

    def codes_by_spelling(self, column: int) -> dict[str, float]:
        """Return the code of each text that `fit` saw, and of a band as pandas may rewrite it."""
        codes = {str(k): float(code) for code, k in enumerate(self.categories[column] or [])}
        codes |= {rare: codes[label] for k, rare, label in self.spellings if k == column}
        for text, code in list(codes.items()):
            if (ends := ends_of_band(text)) is not None:
                codes.setdefault(f"{text[0]}{ends[0]}, {ends[1]}{text[-1]}", code)
                codes.setdefault(tidy(text), code)
        return codes

    def known_labels(self) -> list[KnownLabels | None]:
        """Index each column's categories. This takes time in proportion to their number."""
        return [None if labels is None else KnownLabels(labels) for labels in self.categories]

    def state(self) -> dict[str, Any]:
        """Return the saved form, in plain containers, which skops trusts."""
        return self._asdict()

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Schema":
        return cls(**state)


class Declared(NamedTuple):
    """What the model and its parameters say of each column."""

    names: list[Hashable]
    monotonic: np.ndarray
    special: list[list[Any]]
    has_levels: bool  # as a network has, and trees have not: for special values and ordered bands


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


def learn_schema(table: Any, declared: Declared) -> tuple[Any, Schema]:
    """Return the table as numbers, and what is needed to read other tables in the same way."""
    schema = _blank_schema(table.shape[1])
    if isinstance(table, pd.DataFrame):
        _learn_types(table, declared, schema)
    X = encode(table, schema, schema.known_labels(), declared.names)
    special, as_missing = split_special(X, declared.special, schema.categories)
    if declared.has_levels:  # where an unordered category is a level already
        special = [each for each in special if each[0] not in schema.unordered]
    else:
        special, as_missing = [], special + as_missing
    X = blanked(X, as_missing)
    n_missing = _count_missing(X)
    return X, schema._replace(
        complete=np.flatnonzero(n_missing == 0).tolist(),
        empty=np.flatnonzero(n_missing == X.shape[0]).tolist(),
        special=special,
        as_missing=as_missing,
    )


def _learn_types(table: pd.DataFrame, declared: Declared, schema: Schema) -> None:
    """Fill in what the schema says of the columns that hold no plain numbers."""
    numbers_as_text, dates_as_text = {}, {}
    for k, (name, column) in enumerate(table.items()):
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        if not is_categorical and _holds_numbers(name, column):
            if pd.api.types.infer_dtype(column) == "boolean":
                schema.booleans.append(k)
            continue
        _factorize(name, column)  # which refuses lists
        codes, labels, merged, _ = read_labels(column, "apart")
        counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
        # A few levels, such as 1, 2 and "3+", serve as well as categories.
        if not is_categorical and len(labels) > MOST_CLASSES:
            dates_as_text[name] = _examples(labels, counts, _DATE_AS_TEXT.fullmatch)
            if not any(re.fullmatch(r"0\d+", str(label)) for label in labels):  # as codes are
                numbers_as_text[name] = _examples(labels, counts, looks_like_number)

        labels = list(dict.fromkeys(map(plain, labels)))
        in_order = _in_order(column, labels, declared.special[k])
        is_constrained = declared.monotonic[k] != 0
        if is_constrained and in_order is None:
            raise ValueError(
                f"monotonic_cst constrains the column {name!r}, whose categories have no order. "
                "Make it an ordered categorical, or numbers, or drop the constraint."
            )
        if in_order and (
            is_constrained or (declared.has_levels and len(in_order) <= _MOST_ORDERED)
        ):
            schema.categories[k] = in_order
        else:  # sorted, so that every container gives the same model
            schema.categories[k] = [labels[index] for index in sorted_order(labels)]
            schema.unordered.append(k)
        schema.spellings.extend([k, str(plain(rare)), str(plain(kept))] for rare, kept in merged)
        schema.singles.append([k, int((counts == 1).sum()), int(counts.sum())])
    _refuse_text(dates_as_text, numbers_as_text)


def unreadable_columns(X: Any) -> list[int]:
    """Return the positions of the columns that would be refused for their type, as dates are."""
    if not isinstance(X, pd.DataFrame):
        return []
    positions = []
    for position in range(X.shape[1]):
        table = X.iloc[:, [position]]
        try:
            check_no_times(table)
            _learn_types(table, Declared([position], np.zeros(1), [[]], False), _blank_schema(1))
        except (TypeError, ValueError):
            positions.append(position)
    return positions


def without_values(X: Any, positions: list[int]) -> Any:
    """Return a frame in which these columns are all missing."""
    if not isinstance(X, pd.DataFrame) or not positions or max(positions) >= X.shape[1]:
        return X
    X = X.copy()
    for position in positions:
        X.isetitem(position, np.nan)
    return X


def _blank_schema(n_columns: int) -> Schema:
    return Schema([None] * n_columns, [], [], [], [], [], [], [], [])


def _in_order(column: pd.Series, labels: list[Any], special: list[Any]) -> list[Any] | None:
    """Return an ordered column's levels, used or not, with any special ones last."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        declared = [plain(each) for each in column.cat.categories.tolist() if not is_missing(each)]
        merged_away = set(map(plain, column.dropna().unique().tolist())) - set(labels)
        ordered = list(dict.fromkeys(each for each in declared if each not in merged_away))
    elif labels and all(ends := list(map(ends_of_band, labels))):
        ordered = [labels[index] for index in sorted_order(ends)]
    else:
        return None
    return sorted(ordered, key=lambda label: label in special)


def _examples(labels: list[Any], counts: np.ndarray, is_like: Any) -> list[Any]:
    """If most rows hold such text, return some labels, and first any that are not such text."""
    flags = np.array([bool(is_like(str(label))) for label in labels])
    if counts[flags].sum() <= counts.sum() / 2:
        return []
    return [labels[index] for index in np.argsort(flags, kind="stable")[:2]]


def _refuse_text(dates: dict[Hashable, list[Any]], numbers: dict[Hashable, list[Any]]) -> None:
    """One error names every column in which each date or number would be a category."""
    numbers = {name: examples for name, examples in numbers.items() if not dates.get(name)}
    kinds = {
        "dates": (dates, "Drop them, or encode them as numbers, like age in days."),
        "mostly numbers": (
            numbers,
            "Convert them to numbers or, if they are codes, to categoricals.",
        ),
    }
    sentences = []
    for kind, (columns, remedy) in kinds.items():
        if named := [f"{name!r} (such as {quoted(own)})" for name, own in columns.items() if own]:
            sentences.append(
                f"X holds {kind}, but as text, in the column(s) {', '.join(named)}. Each value "
                f"would be a category, with no order. {remedy}"
            )
    if sentences:
        raise ValueError(" ".join(sentences))


def encode(
    table: Any, schema: Schema, known: list[KnownLabels | None], names: list[Hashable]
) -> Any:
    """Return an array or CSR matrix, which shares the table's memory if that holds only floats."""
    has_categories = any(labels is not None for labels in schema.categories)
    if has_categories and not isinstance(table, pd.DataFrame):
        table = pd.DataFrame(table.toarray() if sparse.issparse(table) else table)
    if not isinstance(table, pd.DataFrame):
        X = table
    elif not has_categories and set(table.dtypes) in ({np.dtype("f4")}, {np.dtype("f8")}):
        X = table.to_numpy()
    else:
        _check_still_numbers(table, schema, names)
        X = np.full(table.shape, np.nan, order="F")
        singles = {column: counts for column, *counts in schema.singles}
        for k, (name, own) in enumerate(zip(names, known, strict=True)):
            if k in schema.empty:
                continue
            column = table.iloc[:, k]
            X[:, k] = _numbers(column) if own is None else _codes(name, column, own, singles[k])
    _check_no_infinity(X, names)
    X = blanked(X, schema.as_missing)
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
        elif any(column == position for column, _ in schema.as_missing):
            what += " or a new special value"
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
        contents = pd.api.types.infer_dtype(column.dropna())
    if contents == "complex":
        raise ValueError(f"Complex data not supported: X has it in the column {name!r}.")
    is_empty = not (pd.notna(column.iloc[0]) or column.notna().any())
    return contents == "boolean" or is_empty or are_numbers(column)


def _factorize(name: Hashable, column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    try:
        codes, labels = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"Each value in the X argument must be a string or a number, but the column {name!r} "
            f"holds others ({error}). Drop it, or split it into several columns."
        ) from None
    return codes, labels.tolist()


def _check_still_numbers(table: pd.DataFrame, schema: Schema, names: list[Hashable]) -> None:
    named = []
    for k, name in enumerate(names):
        if schema.categories[k] is None and k not in schema.empty:
            column = _uncoded(table.iloc[:, k])
            if not _holds_numbers(name, column):
                texts = [x for x in map(plain, _factorize(name, column)[1]) if isinstance(x, str)]
                named.append(f"{name!r} (such as {quoted(texts, 3)})")
    if named:
        raise ValueError(
            f"X held numbers in fit, but now holds text, in the column(s) {', '.join(named)}. "
            "Convert them, e.g. with pandas.to_numeric."
        )


def _uncoded(column: pd.Series) -> pd.Series:
    return column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column


def _numbers(column: pd.Series) -> np.ndarray:
    column = _uncoded(column)
    if column.dtype == object:
        column = column.where(column.notna(), np.nan)
    return column.astype(float).to_numpy()


def _codes(name: Hashable, column: pd.Series, known: KnownLabels, singles: list[int]) -> np.ndarray:
    codes, labels = _factorize(name, column)
    labels = list(map(plain, labels))
    kinds = kinds_of(labels)
    if known.kinds and kinds and known.kinds.isdisjoint(kinds):
        raise ValueError(
            f"The column {name!r} of X held {min(known.kinds)} in fit, such as "
            f"{quoted(known.labels, 3)}, but now holds {min(kinds)}, such as {quoted(labels, 3)}. "
            "Give it the type that it had."
        )
    # The last entry serves code -1, which pandas gives to a missing value.
    positions = np.append(known.positions(labels), -1)
    is_new = (positions < 0) & np.array([*(not is_missing(x) for x in labels), False], dtype=bool)
    result = np.where(positions < 0, np.nan, positions)[codes]
    n_new = is_new[codes].sum()
    if n_new and _chance_of_new(n_new, int((codes >= 0).sum()), *singles) < _UNLIKELY:
        warn(
            f"The column {name!r} holds a category that fit never saw in {n_new:,} row(s), such as "
            f"{quoted(compress(labels, is_new), 3)}. That is far more than the training rows "
            "suggested, and they count as missing. Check their spelling against those that it "
            f"saw, such as {quoted(known.labels, 3)}, or fit again."
        )
    return result


def _chance_of_new(n_new: int, n_rows: int, n_singles: int, n_fitted: int) -> float:
    """Return the chance of so many new categories, if nothing has changed since `fit`.

    They are about as common as categories of one row were, as Good and Turing found. Twice that
    rate is allowed, since a real population drifts.
    """
    return float(stats.betabinom.sf(n_new - 1, n_rows, n_singles + 1, n_fitted / 2 + 1))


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
