"""Columns of membership probabilities: check them, and read them as row weights."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from fairipm._data.checks import quoted, reject_rows
from fairipm._warnings import warn

# Below this share of a group's variance, which is an AUC of about 0.63, a proxy says too little.
WEAK = 0.05
_HOW = "grouping=Grouping({'race': {'White': 'p_white', 'Black': 'p_black'}})"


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
    reject_rows(subject, values < 0, "negative probabilities", "Correct or drop those rows.")
    totals = np.where(missing, 1, values.sum(axis=1))
    remedy = "Give every group a column, with one such as 'Other' for the rest."
    if not missing.all() and _sums_to(100, totals[~missing], values.shape[1]).mean() > 0.5:
        remedy = "They look like percentages: divide them by 100."
    reject_rows(
        subject, ~_sums_to(1, totals, values.shape[1]), "probabilities that do not sum to 1", remedy
    )
    return values / totals[:, None]


def check_not_probabilities(table: pd.DataFrame) -> None:
    """Object to columns that are about to be read as labels, but look like probabilities."""
    head = table.iloc[:1000].infer_objects().select_dtypes("number").dropna().astype(float)
    fractional = head.loc[:, (head % 1).any() & head.ge(0).all() & head.le(1).all()]
    for columns, total in (fractional, 1), (head, 100):
        is_split = columns.shape[1] > 1 and len(columns.drop_duplicates()) > 1
        if is_split and _sums_to(total, columns.sum(axis=1).to_numpy(), columns.shape[1]).all():
            raise ValueError(
                f"The columns {quoted(columns.columns)} of sensitive_features sum to {total} in "
                "each row, so they look like membership probabilities, not labels. Name each "
                f"group's column, with values from 0 to 1, as in {_HOW}. If they are labels, "
                "convert them to text."
            )
    if fractional.shape[1]:
        warn(
            f"The column(s) {quoted(fractional.columns)} of sensitive_features hold fractions "
            "from 0 to 1, and each value is taken as a group. If they are membership "
            f"probabilities, pass {_HOW}; if they are labels, convert them to text."
        )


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
    share, root = mass / mass.sum(), np.sqrt(np.maximum(mass, 1e-300))
    gram = weighted.T @ probabilities / root / root[:, None]
    inflation = np.linalg.inv(gram + 1e-10 * np.eye(len(mass))).diagonal()
    explained = (1 - share) / np.maximum(inflation - share, 1e-300)
    return (explained < WEAK) & (share > 0) & (share < 1)


def _sums_to(total: float, sums: np.ndarray, n_columns: int) -> np.ndarray:
    """Allow for each column having been rounded to a hundredth of the total."""
    return np.abs(sums / total - 1) <= min(0.005 * n_columns, 0.05) + 1e-6
