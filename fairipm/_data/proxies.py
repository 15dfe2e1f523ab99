"""Groups that are only estimated: their probabilities, and the row weights that stand in for them.

The weights take the place of the groups' 0/1 indicators, so every metric, kernel and budget applies
unchanged.
"""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from fairipm._input.checks import has_fractions, numeric_columns, reject_rows
from fairipm._input.messages import quoted

# Below this share of a group's variance, which is an AUC of about 0.63, a proxy says too little.
WEAK = 0.05
_EXAMPLE = "grouping=Grouping({'race': {'White': 'p_white', 'Black': 'p_black'}})"
# Rounding to a hundredth moves a sum by this share for each column. In all, only so much may pass.
_ROUNDING_PER_COLUMN = 0.005
_MOST_ROUNDING = 0.05
# Labels give themselves away in so many rows, which saves a pass over all the others.
_FIRST_ROWS = 100


def read_probabilities(table: pd.DataFrame, name: Hashable, allow_missing: bool) -> np.ndarray:
    """Return rows that sum to 1, or that are all 0 where the probabilities are missing."""
    subject = f"The attribute {name!r}"
    try:
        values = table.astype("Float64").to_numpy(float, na_value=np.nan, copy=True)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{subject} needs probabilities from 0 to 1 in the columns {quoted(table.columns)}, "
            f"but they are not all numbers ({error})."
        ) from None
    missing = np.isnan(values).any(axis=1)
    if not allow_missing:
        remedy = "Drop those rows, or pass Grouping(..., missing='ignore')."
        reject_rows(subject, missing, "missing probabilities", remedy)
    values[missing] = 0
    # A column made as 1 minus the others can fall a rounding error below 0.
    reject_rows(subject, values < -1e-6, "negative probabilities", "Correct or drop those rows.")
    np.maximum(values, 0, out=values)
    totals = np.where(missing, 1, values.sum(axis=1))
    remedy = "Give every group a column, with one such as 'Other' for the rest."
    if not missing.all() and _sums_to(100, totals[~missing], values.shape[1]).mean() > 0.5:
        remedy = "They look like percentages: divide them by 100."
    is_off = ~_sums_to(1, totals, values.shape[1])
    reject_rows(subject, is_off, "probabilities that do not sum to 1", remedy)
    return values / totals[:, None]


def check_not_probabilities(table: pd.DataFrame) -> None:
    """Refuse columns that are about to be read as labels, but look like probabilities."""
    suspects = []
    percents = []
    for name, column in numeric_columns(table):
        low, high = np.fmin.reduce(column), np.fmax.reduce(column)
        if low >= 0 and high <= 1 and has_fractions(column):
            suspects.append(name)
        elif low >= 0 and 1 < high <= 100:
            percents.append((name, column))
    # One of the columns may be a label that stands beside the percentages.
    for left_out in range(len(percents) + 1):
        others = percents[:left_out] + percents[left_out + 1 :]
        if _share_out_100([column for _, column in others]):
            suspects = [name for name, _ in others]
    if suspects:
        raise ValueError(
            f"The column(s) {quoted(suspects)} of sensitive_features look like membership "
            f"probabilities, not labels. Name each group's column, with values from 0 to 1, as in "
            f"{_EXAMPLE}. If they are labels, convert them to text."
        )


def _share_out_100(columns: list[np.ndarray]) -> bool:
    """Say whether the columns sum to 100, in each full row and in more than one way."""
    if len(columns) < 2:
        return False
    for stop in _FIRST_ROWS, None:
        rows = np.column_stack([column[:stop] for column in columns])
        rows = rows[~np.isnan(rows).any(axis=1)]
        if not _sums_to(100, rows.sum(axis=1), len(columns)).all():
            return False
    varies = (rows != rows[:1]).any(axis=0)
    return bool(varies.sum() > 1)


def memberships(probabilities: np.ndarray, weights: np.ndarray | None, proxy: str) -> np.ndarray:
    """Return what stands in for the 0/1 indicators of the groups, a column a group.

    The linear reading regresses on the probabilities, so its stand-ins can be negative. It is
    solved once for all rows: the probabilities are calibrated there, and not within a stratum.
    """
    if proxy == "weighted":
        return probabilities
    weighted = probabilities if weights is None else probabilities * weights[:, None]
    inverse = np.linalg.pinv(weighted.T @ probabilities, rcond=1e-10, hermitian=True)
    return probabilities @ (inverse * weighted.sum(axis=0))


def weak_groups(probabilities: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Flag each group that the probabilities hardly tell from the others.

    For two groups, `explained` is the share of the variance of membership that they explain. With
    more, a column that varies is not enough: two groups whose columns move together cannot be told
    apart, and would show no gap. The inverse of the Gram matrix sees that.
    """
    weighted = probabilities if weights is None else probabilities * weights[:, None]
    mass = weighted.sum(axis=0)
    share = mass / mass.sum()
    root = np.sqrt(np.maximum(mass, 1e-300))
    gram = weighted.T @ probabilities / root / root[:, None]
    inflation = np.linalg.inv(gram + 1e-10 * np.eye(len(mass))).diagonal()
    explained = (1 - share) / np.maximum(inflation - share, 1e-300)
    return (explained < WEAK) & (share > 0) & (share < 1)


def _sums_to(total: float, sums: np.ndarray, n_columns: int) -> np.ndarray:
    """Flag the sums that equal the total, if each column may be rounded to a hundredth of it."""
    tolerance = min(_ROUNDING_PER_COLUMN * n_columns, _MOST_ROUNDING) + 1e-6
    return np.abs(sums / total - 1) <= tolerance
