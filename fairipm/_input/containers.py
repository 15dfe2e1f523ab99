"""Take rows and columns from any library's container."""

from collections.abc import Hashable
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._core.sklearn import indexed


def to_pandas(values: Any) -> Any:
    """Convert any library's frame or series to pandas, and return anything else as it is.

    The names, each column's own type and the order of categories are kept.
    """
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
        # This goes column by column, since polars needs pyarrow to convert a whole frame.
        return pd.DataFrame({column.name: _values_of(column) for column in wrapped.iter_columns()})
    if isinstance(wrapped, nw.Series):
        return pd.Series(_values_of(wrapped), name=wrapped.name or None)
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


def _values_of(column: nw.Series) -> Any:
    """Return the values of another library's column, in a container that pandas takes."""
    if isinstance(column.dtype, nw.Enum):
        return pd.Categorical(column.to_list(), column.dtype.categories, ordered=True)
    if column.implementation.is_pyarrow():  # narwhals would read a dictionary's null as a category
        return column.to_arrow().to_pandas().array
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
    if type(values).__module__.startswith("pyarrow"):  # Arrow cannot take rows of every type
        values = to_pandas(values)
    if not isinstance(values, pd.DataFrame | pd.Series):
        wrapped = nw.from_native(values, allow_series=True, pass_through=True)
        if isinstance(wrapped, nw.DataFrame | nw.Series):
            return wrapped[rows].to_native()
    if sparse.issparse(values):
        values = values.tocsr()
    return indexed(values, rows)


def column_names(table: Any) -> list[Hashable]:
    """Return the names of a pandas frame's columns, or the positions of a matrix's."""
    return list(table.columns if isinstance(table, pd.DataFrame) else range(table.shape[1]))


def as_mapping(value: Any) -> Any:
    """Read a series by its index, as a dict is read, and never by position."""
    return value.to_dict() if isinstance(value, pd.Series) else value
