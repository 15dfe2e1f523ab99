"""The column of `X` that is added to a model's raw output, and is not a feature."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._data.checks import reject_rows
from fairipm._data.features import dense
from fairipm._warnings import warn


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


def warn_of_wrong_scale(offset: np.ndarray, link: str, target: np.ndarray, name: Hashable) -> None:
    """An offset acts before the inverse link, so it must not be a probability or a factor."""
    lowest, highest, typical = offset.min(), offset.max(), np.median(offset)
    if link == "identity" or lowest == highest:
        return
    if link == "logit":
        needed = "log-odds: use scipy.special.logit(p), or the old model's decision_function"
        looks_like = "a probability" if lowest >= 0 and highest <= 1 else None
    else:
        needed = "a logarithm: use numpy.log of it"
        looks_like = "a factor or an amount" if _is_factor(offset, target.mean()) else None
    if abs(typical) > 30:
        looks_like = "points or an amount"
    if looks_like:
        warn(
            f"The offset {name!r} runs from {lowest:.3g} to {highest:.3g}, so it looks like "
            f"{looks_like}, but it is added to the raw output as it is. It must be {needed}."
        )


def _is_factor(offset: np.ndarray, mean_target: float) -> bool:
    """Logs of factors reach 0 or less, and logs of predictions lie near the target's log."""
    if offset.min() <= 0:
        return False
    typical = np.median(offset)
    as_log = abs(typical - np.log(mean_target))
    as_amount = abs(np.log(typical / mean_target))
    return as_log > min(as_amount, 0.5) and (offset.min() <= 1 or as_amount < 0.7)
