"""What an audit is given, checked and in one form, whether it came from a model or from a log."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairipm._data.problem import Metadata, drop_weightless
from fairipm._input.checks import as_array, check_length
from fairipm._input.containers import count_rows


class Evidence:
    """The audited rows, without those of weight zero.

    `columns` holds the further arguments that have a value for each row. The first of them gives
    the number of rows, and the others may be None.
    """

    def __init__(self, y_true: ArrayLike | None, metadata: Metadata, **columns: Any) -> None:
        first_name = next(iter(columns))
        n_given = count_rows(columns[first_name])
        self.metadata, kept = drop_weightless(metadata, **columns, y_true=y_true)
        y_true = kept[-1]
        self.columns = dict(zip(columns, kept[:-1], strict=True))
        self.n_rows = count_rows(self.columns[first_name])
        self.n_weightless = n_given - self.n_rows
        for name, values in (self.columns | {"y_true": y_true}).items():
            if values is not None:
                check_length(name, count_rows(values), self.n_rows)

        self.has_outcome = _flag_outcomes(y_true, self.n_rows)
        self.n_unknown = int((~self.has_outcome).sum())
        # `compare` takes these flags as `known`, but only if some outcomes are known and some not.
        self.known: np.ndarray | None = None
        self.y_true = y_true
        if not self.has_outcome.any():
            self.y_true = None
        elif not self.has_outcome.all():
            self.known = self.has_outcome
            self.y_true = _with_stand_ins(y_true, self.has_outcome)


def _flag_outcomes(y_true: ArrayLike | None, n_rows: int) -> np.ndarray:
    """Flag the rows whose outcome is not missing. Without `y_true`, none counts as missing."""
    if y_true is None:
        return np.ones(n_rows, dtype=bool)
    is_missing = pd.isna(as_array(y_true)).reshape(n_rows, -1).any(axis=1)
    return ~is_missing


def _with_stand_ins(y_true: ArrayLike | None, has_outcome: np.ndarray) -> np.ndarray:
    """Return the outcomes, with the first known one in the place of each that is missing."""
    sources = np.where(has_outcome, np.arange(len(has_outcome)), has_outcome.argmax())
    return as_array(as_array(y_true)[sources])
