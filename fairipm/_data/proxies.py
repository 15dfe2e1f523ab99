"""Columns of membership probabilities: check them, and read them as row weights."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from fairipm._data.checks import quoted, reject_rows
from fairipm._data.groups import has_fractions, numeric_columns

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
    # A column made as 1 minus the others can fall a rounding error below 0.
    reject_rows(subject, values < -1e-6, "negative probabilities", "Correct or drop those rows.")
    np.maximum(values, 0, out=values)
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
    numeric = numeric_columns(table)
    names, columns = [name for name, _ in numeric], [column for _, column in numeric]
    top = {k: np.fmax.reduce(c) for k, c in enumerate(columns) if np.fmin.reduce(c) >= 0}
    units = [k for k in top if top[k] <= 1]
    fractional = [k for k in units if has_fractions(columns[k])]
    percents = [k for k in top if 1 < top[k] <= 100]
    # Whole numbers may be labels that stand beside the probabilities, or probabilities of 0 and 1.
    suspects = [(1, fractional), (1, units if fractional else []), (100, percents)]
    suspects += [(100, [k for k in percents if k != label]) for label in percents]
    for total, suspect in suspects:
        if _is_split(total, [columns[k] for k in suspect]):
            raise ValueError(
                f"The columns {quoted(names[k] for k in suspect)} of sensitive_features sum to "
                f"{total} in each row, so they look like membership probabilities, not labels. "
                f"Name each group's column, with values from 0 to 1, as in {_HOW}. If they are "
                "labels, convert them to text."
            )
    if fractional:
        raise ValueError(
            f"The column(s) {quoted(names[k] for k in fractional)} of sensitive_features hold "
            "fractions from 0 to 1, which would each be a group. If they are membership "
            f"probabilities, pass {_HOW}; if they are labels, convert them to text."
        )


def _is_split(total: float, columns: list[np.ndarray]) -> bool:
    """Say whether the columns share out the total, in each full row and in more than one way."""
    if len(columns) < 2:
        return False
    for stop in 100, None:  # labels give themselves away in the first few rows
        rows = np.column_stack([column[:stop] for column in columns])
        rows = rows[~np.isnan(rows).any(axis=1)]
        if not _sums_to(total, rows.sum(axis=1), len(columns)).all():
            return False
    return bool((rows != rows[:1]).any(axis=0).sum() > 1)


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
