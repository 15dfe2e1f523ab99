"""The column of `X` that is added to a model's raw output, and is not a feature."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._data.checks import reject_rows
from fairipm._data.features import dense


class Features(NamedTuple):
    X: Any  # without the offset's column
    offset: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Features":
        return Features(self.X[rows], None if self.offset is None else self.offset[rows])


def split_offset(table: Any, position: int | None, name: Hashable) -> Features:
    """Take the column at `position`, if there is one, out of a pandas frame or a matrix."""
    if position is None:
        return Features(table, None)
    others = [index for index in range(table.shape[1]) if index != position]
    if not others:
        raise ValueError(f"X holds only the offset, {name!r}. Give the model a feature too.")
    if isinstance(table, pd.DataFrame):
        column, rest = table.iloc[:, position].infer_objects(), table.iloc[:, others]
        if column.dtype.kind not in "biuf" and column.dropna().map(type).eq(str).any():
            raise ValueError(
                f"The offset, column {name!r} of X, holds text. Convert it to numbers, e.g. with "
                "pandas.to_numeric."
            )
        offset = column.astype("Float64").to_numpy(float, na_value=np.nan)
    else:
        offset, rest = dense(table[:, [position]]).ravel().astype(float), table[:, others]
    reject_rows(
        f"The offset, column {name!r} of X,",
        ~np.isfinite(offset),
        "missing or infinite values",
        "Fill them in; 0 adds nothing. The log of a factor, or of an exposure, of 0 is infinite.",
    )
    if sparse.issparse(rest):
        rest.sort_indices()
    return Features(rest, offset)
