"""One column of categories in `X`: the order of its labels, and its codes in later rows."""

from collections.abc import Hashable
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fairipm._core.warnings import warn
from fairipm._input.labels import (
    KnownLabels,
    ends_of_band,
    is_missing,
    kinds_of,
    plain,
    sorted_order,
)
from fairipm._input.messages import quoted

# New categories bring a warning if the chance of so many is under this.
_UNLIKELY = 1e-3


def factorize_values(name: Hashable, column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return each row's code and the distinct values. Refuse a column of lists or the like."""
    try:
        codes, values = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"Each value in the X argument must be a string or a number, but the column {name!r} "
            f"holds others ({error}). Drop it, or split it into several columns."
        ) from None
    return codes, values.tolist()


def ordered_labels(column: pd.Series, labels: list[Any], special: list[Any]) -> list[Any] | None:
    """Return a column's levels in order, used or not, or None if they have no order.

    An ordered categorical has an order, and so do bands from `pandas.cut`. Special values go last.
    """
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        declared = [plain(each) for each in column.cat.categories.tolist() if not is_missing(each)]
        merged_away = set(map(plain, column.dropna().unique().tolist())) - set(labels)
        ordered = list(dict.fromkeys(each for each in declared if each not in merged_away))
    else:
        ends = [ends_of_band(label) for label in labels]
        if not ends or None in ends:
            return None
        ordered = [labels[index] for index in sorted_order(ends)]
    return sorted(ordered, key=lambda label: label in special)


def codes_among(
    name: Hashable, column: pd.Series, known: KnownLabels, n_singles: int, n_fitted: int
) -> np.ndarray:
    """Return each row's position among the known labels, or NaN if its label is missing or new.

    In `fit`, `n_fitted` rows had a category, and `n_singles` categories had just one row.
    """
    codes, values = factorize_values(name, column)
    labels = list(map(plain, values))
    _check_same_kind(name, labels, known)
    # The last entries serve code -1, which pandas gives to a missing value.
    positions = np.append(known.positions(labels), -1)
    is_blank = np.array([*map(is_missing, labels), True])
    is_new = (positions < 0) & ~is_blank
    n_new = is_new[codes].sum()
    n_rows = int((codes >= 0).sum())
    if n_new > 0 and _chance_of_new(n_new, n_rows, n_singles, n_fitted) < _UNLIKELY:
        warn(
            f"The column {name!r} holds a category that fit never saw in {n_new:,} row(s), such as "
            f"{quoted(compress(labels, is_new), 3)}. That is far more than the training rows "
            "suggested, and they count as missing. Check their spelling against those that it "
            f"saw, such as {quoted(known.labels, 3)}, or fit again."
        )
    return np.where(positions < 0, np.nan, positions)[codes]


def _check_same_kind(name: Hashable, labels: list[Any], known: KnownLabels) -> None:
    """Refuse a column that held only text in `fit` and now holds only numbers, or the reverse."""
    kinds = kinds_of(labels)
    if known.kinds and kinds and known.kinds.isdisjoint(kinds):
        raise ValueError(
            f"The column {name!r} of X held {min(known.kinds)} in fit, such as "
            f"{quoted(known.labels, 3)}, but now holds {min(kinds)}, such as {quoted(labels, 3)}. "
            "Give it the type that it had."
        )


def _chance_of_new(n_new: int, n_rows: int, n_singles: int, n_fitted: int) -> float:
    """Return the chance of so many new categories, if nothing has changed since `fit`.

    They are about as common as categories of one row were, as Good and Turing found. Twice that
    rate is allowed, since a real population drifts.
    """
    return float(stats.betabinom.sf(n_new - 1, n_rows, n_singles + 1, n_fitted / 2 + 1))
