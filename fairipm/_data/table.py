"""Read a raw table as numbers: a category becomes its code, and anything missing becomes NaN."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import assert_all_finite, check_array

from fairipm._core.warnings import warn
from fairipm._data.categories import codes_among, factorize_values, ordered_labels
from fairipm._data.features import dense, row_slices
from fairipm._data.groups import column_position
from fairipm._data.special import Special, blanked, split_special
from fairipm._data.text_columns import TextColumns
from fairipm._input.checks import are_numbers, check_no_times
from fairipm._input.containers import as_mapping
from fairipm._input.labels import KnownLabels, ends_of_band, plain, read_labels, sorted_order, tidy
from fairipm._input.messages import quoted

# Ordered levels are coded as steps, whose memory grows with the square of their number.
_MOST_ORDERED = 256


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
        labels = self.categories[column] or []
        codes = {str(label): float(code) for code, label in enumerate(labels)}
        codes |= {rare: codes[label] for k, rare, label in self.spellings if k == column}
        for text, code in list(codes.items()):
            ends = ends_of_band(text)
            if ends is not None:
                low, high = ends
                opening, closing = text[0], text[-1]
                codes.setdefault(f"{opening}{low}, {high}{closing}", code)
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
    # A network gives special values and ordered bands levels of their own, and trees do not.
    has_levels: bool


def as_features(X: Any) -> Any:
    """Return a pandas frame or, if the container can hold only numbers, an array or CSR matrix."""
    if isinstance(X, pd.DataFrame) and not X.empty:
        return X
    if isinstance(X, list | tuple):
        # Left to infer the type, NumPy would spell the numbers in a row with text as text.
        X = np.array(X, dtype=object)
    elif isinstance(X, np.ma.MaskedArray):
        dtype = float if X.dtype.kind in "biuf" else object
        X = np.ma.filled(X.astype(dtype), np.nan)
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
    if declared.has_levels:
        # An unordered category is a level of its own already.
        special = [[column, codes] for column, codes in special if column not in schema.unordered]
    else:
        as_missing = special + as_missing
        special = []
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
    texts = TextColumns()
    for position, (name, column) in enumerate(table.items()):
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        if not is_categorical and _holds_numbers(name, column):
            if pd.api.types.infer_dtype(column) == "boolean":
                schema.booleans.append(position)
            continue
        factorize_values(name, column)  # this refuses lists, with an error that names the column
        codes, labels, merged, _ = read_labels(column, "apart")
        counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
        if not is_categorical:
            texts.add(name, labels, counts)

        labels = list(dict.fromkeys(map(plain, labels)))
        in_order = _order_to_keep(name, column, labels, declared, position)
        if in_order:
            schema.categories[position] = in_order
        else:  # the labels are sorted, so that every container gives the same model
            schema.categories[position] = [labels[index] for index in sorted_order(labels)]
            schema.unordered.append(position)
        for rare, kept in merged:
            schema.spellings.append([position, str(plain(rare)), str(plain(kept))])
        schema.singles.append([position, int((counts == 1).sum()), int(counts.sum())])
    texts.check()


def _order_to_keep(
    name: Hashable, column: pd.Series, labels: list[Any], declared: Declared, position: int
) -> list[Any] | None:
    """Return a column's levels in order, or None if they have no order that the model will use."""
    in_order = ordered_labels(column, labels, declared.special[position])
    is_constrained = declared.monotonic[position] != 0
    if in_order is None:
        if is_constrained:
            raise ValueError(
                f"monotonic_cst constrains the column {name!r}, whose categories have no order. "
                "Make it an ordered categorical, or numbers, or drop the constraint."
            )
        return None
    can_be_steps = declared.has_levels and len(in_order) <= _MOST_ORDERED
    return in_order if is_constrained or can_be_steps else None


def unreadable_columns(X: Any) -> list[int]:
    """Return the positions of the columns that would be refused for their type, as dates are."""
    if not isinstance(X, pd.DataFrame):
        return []
    positions = []
    for position in range(X.shape[1]):
        table = X.iloc[:, [position]]
        declared = Declared(names=[position], monotonic=np.zeros(1), special=[[]], has_levels=False)
        try:
            check_no_times(table)
            _learn_types(table, declared, _blank_schema(1))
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
    return Schema(
        categories=[None] * n_columns,
        unordered=[],
        complete=[],
        empty=[],
        spellings=[],
        booleans=[],
        singles=[],
        special=[],
        as_missing=[],
    )


def encode(
    table: Any, schema: Schema, known: list[KnownLabels | None], names: list[Hashable]
) -> Any:
    """Return an array or CSR matrix, which shares the table's memory if that holds only floats."""
    has_categories = any(labels is not None for labels in schema.categories)
    if has_categories and not isinstance(table, pd.DataFrame):
        table = pd.DataFrame(dense(table))
    if not isinstance(table, pd.DataFrame):
        X = table
    elif not has_categories and _has_one_float_type(table):
        X = table.to_numpy()
    else:
        _check_still_numbers(table, schema, names)
        X = _encode_columns(table, schema, known, names)
    _check_no_infinity(X, names)
    X = blanked(X, schema.as_missing)
    _warn_of_new_gaps(table, X, schema, names)
    return X


def _has_one_float_type(table: pd.DataFrame) -> bool:
    return set(table.dtypes) in ({np.dtype(np.float32)}, {np.dtype(np.float64)})


def _encode_columns(
    table: pd.DataFrame, schema: Schema, known: list[KnownLabels | None], names: list[Hashable]
) -> np.ndarray:
    """Convert a frame column by column. One that was empty in `fit` is read as all missing."""
    X = np.full(table.shape, np.nan, order="F")
    singles = {position: counts for position, *counts in schema.singles}
    for position, (name, labels) in enumerate(zip(names, known, strict=True)):
        if position in schema.empty:
            continue
        column = table.iloc[:, position]
        if labels is None:
            X[:, position] = _as_floats(column)
        else:
            n_singles, n_fitted = singles[position]
            X[:, position] = codes_among(name, column, labels, n_singles, n_fitted)
    return X


def _count_missing(X: Any) -> np.ndarray:
    if sparse.issparse(X):
        return np.bincount(X.indices[np.isnan(X.data)], minlength=X.shape[1])
    return np.sum([np.isnan(X[rows]).sum(axis=0) for rows in row_slices(*X.shape)], axis=0)


def _warn_of_new_gaps(table: Any, X: Any, schema: Schema, names: list[Hashable]) -> None:
    """Warn of missing values in the columns that had none in `fit`."""
    if not schema.complete:
        return
    n_missing = _count_missing(X)
    incomplete = set(np.flatnonzero(n_missing).tolist())
    for position in incomplete.intersection(schema.complete):
        count = n_missing[position]
        what = "a missing value"
        if position in schema.unordered:  # here a new category is expected now and then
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
    """Tell whether a column can be read as floats, as one of flags or of no values can."""
    if column.dtype.kind in "biuf":
        return True
    contents = pd.api.types.infer_dtype(column)
    if contents.startswith("mixed"):  # it may be numbers with two spellings of "missing"
        contents = pd.api.types.infer_dtype(column.dropna())
    if contents == "complex":
        raise ValueError(f"Complex data not supported: X has it in the column {name!r}.")
    # The first value usually settles this, and saves a pass over the column.
    has_values = pd.notna(column.iloc[0]) or column.notna().any()
    return contents == "boolean" or not has_values or are_numbers(column)


def _check_still_numbers(table: pd.DataFrame, schema: Schema, names: list[Hashable]) -> None:
    """Refuse text in the columns that held numbers in `fit`."""
    named = []
    for position, name in enumerate(names):
        if schema.categories[position] is not None or position in schema.empty:
            continue
        column = _uncoded(table.iloc[:, position])
        if not _holds_numbers(name, column):
            _, values = factorize_values(name, column)
            texts = [value for value in map(plain, values) if isinstance(value, str)]
            named.append(f"{name!r} (such as {quoted(texts, 3)})")
    if named:
        raise ValueError(
            f"X held numbers in fit, but now holds text, in the column(s) {', '.join(named)}. "
            "Convert them, e.g. with pandas.to_numeric."
        )


def _uncoded(column: pd.Series) -> pd.Series:
    """Return a categorical's values as objects, and any other column as it is."""
    return column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column


def _as_floats(column: pd.Series) -> np.ndarray:
    column = _uncoded(column)
    if column.dtype == object:
        column = column.where(column.notna(), np.nan)
    return column.astype(float).to_numpy()


def _check_no_infinity(X: Any, names: list[Hashable]) -> None:
    try:
        assert_all_finite(X, allow_nan=True)
    except ValueError:
        if sparse.issparse(X):
            columns = X.indices[np.isinf(X.data)]
        else:
            _, columns = np.isinf(X).nonzero()
        raise ValueError(
            f"X contains infinity in the column(s) {quoted(names[k] for k in np.unique(columns))}. "
            "Replace it with NaN, which counts as missing, or with a large number."
        ) from None


def read_monotonic(constraint: Any, names: Sequence[Hashable]) -> np.ndarray:
    """Return each column's sign from `monotonic_cst`: 1, -1 or, if the column is free, 0."""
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
    wrong = [sign for sign in signs if not isinstance(sign, Real) or sign not in (-1, 0, 1)]
    if wrong:
        raise ValueError(
            "monotonic_cst must hold only 1 (increasing), -1 (decreasing) and 0 (free); "
            f"got {quoted(wrong)}."
        )
    return np.array(signs, dtype=int)


def is_collection(value: Any) -> bool:
    return np.iterable(value) and hasattr(value, "__len__") and not isinstance(value, str)
