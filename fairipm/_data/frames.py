"""Any library's data frame or series as pandas', so that the rest of the package knows one kind."""

from collections.abc import Hashable
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._sklearn import indexed


def to_pandas(values: Any) -> Any:
    """Keep the names, each column's own type and the order of categories. Arrays pass through."""
    if isinstance(values, pd.Series):
        return _decoded(values)
    if isinstance(values, pd.DataFrame):
        if not any(isinstance(dtype, pd.ArrowDtype) for dtype in values.dtypes):
            return values
        return pd.concat([_decoded(column) for _, column in values.items()], axis=1)
    wrapped = nw.from_native(values, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise ValueError("A lazy frame holds no rows yet. Collect it first.")
    if isinstance(wrapped, nw.DataFrame):
        # Column by column, since polars needs pyarrow to convert a whole frame.
        return pd.DataFrame({column.name: _column(column) for column in wrapped.iter_columns()})
    if isinstance(wrapped, nw.Series):
        return pd.Series(_column(wrapped), name=wrapped.name or None)
    # narwhals does not wrap Arrow's record batches and plain arrays.
    return values.to_pandas() if hasattr(values, "to_pandas") else values


def _decoded(column: pd.Series) -> pd.Series:
    """Turn a column that holds an Arrow dictionary into a categorical."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    wrapped = nw.from_native(column.rename(None), series_only=True)
    if wrapped.dtype != nw.Categorical:
        return column
    return pd.Series(wrapped.to_arrow().to_pandas().array, column.index, name=column.name)


def _column(column: nw.Series) -> Any:
    if isinstance(column.dtype, nw.Enum):
        return pd.Categorical(column.to_list(), column.dtype.categories, ordered=True)
    if not column.implementation.is_polars():
        return column.to_pandas().array
    if column.dtype == nw.Categorical:
        return pd.Categorical(column.to_list())
    if column.dtype.is_nested():
        return pd.Series(column.to_list(), dtype=object)
    return column.to_numpy()


def count_rows(values: Any) -> int:
    if hasattr(values, "shape"):
        return values.shape[0]
    return len(values if hasattr(values, "__len__") else np.asarray(values))


def take_rows(values: Any, rows: np.ndarray) -> Any:
    """Return the rows at these positions in the same kind of container, which a model may need."""
    if values is None:
        return None
    if not isinstance(values, pd.DataFrame | pd.Series):
        wrapped = nw.from_native(values, allow_series=True, pass_through=True)
        if isinstance(wrapped, nw.DataFrame | nw.Series):
            return wrapped[rows].to_native()
    return indexed(values.tocsr() if sparse.issparse(values) else values, rows)


def column_names(table: Any) -> list[Hashable]:
    """Return the names of a pandas frame's columns, or the positions of a matrix's."""
    return list(table.columns if isinstance(table, pd.DataFrame) else range(table.shape[1]))


def as_mapping(value: Any) -> Any:
    """Read a series by its index, as a dict is read, and never by position."""
    return value.to_dict() if isinstance(value, pd.Series) else value
