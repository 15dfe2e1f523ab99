"""Cut a numeric column into bands, and find the codes that stand far from its real values."""

from collections.abc import Hashable
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from fairipm._data.features import dense, extremes, is_wide_sparse

_MOST_CODES = 3  # at each end of a column
_FAR = 10  # times the span of the other values
_FEWEST_ROWS = 50  # that can show what the real values are
_SAMPLE = 10_000  # rows in which codes are looked for


def make_tree(target: np.ndarray, has_classes: bool) -> tuple[Any, np.ndarray]:
    """Return a tree that suits the target, and the target as it should get it."""
    if has_classes:
        return DecisionTreeClassifier(random_state=0), np.unique(target, return_inverse=True)[1]
    # Standardised, because a tree's sums of squares lose a spread under an offset.
    return DecisionTreeRegressor(random_state=0), (target - target.mean()) / (target.std() or 1)


def find_splits(
    tree: Any, column: np.ndarray, target: np.ndarray, weights: np.ndarray | None, most_bands: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's distinct values, and the position of the last in each band but the top."""
    known = np.flatnonzero(~np.isnan(column))
    # Trees work in float32, which would merge close values such as timestamps. Ranks survive it.
    values, ranks = np.unique(column[known].astype(float), return_inverse=True)
    first, last = real_range(values, np.bincount(ranks))
    splits = [*range(first), *range(last, len(values) - 1)][: most_bands - 1]
    if first < last and most_bands - len(splits) > 1:
        is_real = (first <= ranks) & (ranks <= last)
        rows = known[is_real]
        tree.set_params(max_leaf_nodes=most_bands - len(splits))
        tree.fit(ranks[is_real, None], target[rows], None if weights is None else weights[rows])
        splits += tree.tree_.threshold[tree.tree_.feature == 0].tolist()
    return values, np.unique(np.array(splits, dtype=int))


def readable_edges(column: np.ndarray, values: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Round each split as far as moves under a twentieth of the smaller band beside it."""
    ordered = np.sort(column[~np.isnan(column)]).astype(float)
    stops = np.searchsorted(ordered, values[splits], side="right")
    sizes = np.diff([0, *stops, len(ordered)])
    leeway = np.minimum(sizes[:-1], sizes[1:]) // 20
    windows = zip(ordered[stops - 1 - leeway], ordered[stops + leeway], strict=True)
    return np.array([_roundest(low, high, values) for low, high in windows])


def _roundest(low: float, high: float, values: np.ndarray) -> float:
    """Return the shortest number from `low` to below `high` that float32 moves no row across."""
    # Beside a code, the edge stays near the real values.
    reach = min(high - low, max(min(abs(low), abs(high)), 1))
    middle = low + reach / 2 if abs(low) < abs(high) else high - reach / 2
    for digits in range(-int(np.log10(max(-low, high, 1e-300))) - 1, 330):
        edge = round(float(middle), digits)
        is_safe = edge.is_integer() or edge not in values
        for each in round(float(low), digits), edge:
            if low <= each < high and (each.is_integer() or (each == edge and is_safe)):
                return each + 0.0
    return low


def real_range(values: np.ndarray, counts: np.ndarray) -> tuple[int, int]:
    """Return the first and last position, among distinct values, that is no code such as 9999.

    Codes lie far beyond the other values, and hold nearly all of the column's variance.
    """
    last = len(values) - 1
    for first, n_high in product(range(_MOST_CODES, -1, -1), repeat=2):
        real = slice(first, last + 1 - n_high)
        if not 0 < first + n_high < len(values) - first - n_high:
            continue
        low, high = values[real][[0, -1]]
        gaps = [*(low - values[:first]), *(values[real.stop :] - high)]
        if min(gaps) > _FAR * (high - low) and counts.sum() >= _FEWEST_ROWS:
            unit = (values - low) / max(gaps)
            within, whole = (np.cov(unit[k], fweights=counts[k]) for k in (real, slice(None)))
            if within < 0.05 * whole:
                return first, last - n_high
    return 0, last


def check_no_codes(X: Any, columns: np.ndarray, names: list[Hashable]) -> None:
    """Refuse a column with one slope whose codes would flatten it, unless another flags them."""
    if is_wide_sparse(X):
        return
    sample = np.arange(0, X.shape[0], X.shape[0] // _SAMPLE + 1)
    ends = extremes(X) if sparse.issparse(X) else [f.reduce(X) for f in (np.fmin, np.fmax)]
    gaps = np.nan_to_num(np.diff(np.sort(np.vstack([dense(X[sample]), *ends]), axis=0), axis=0))
    is_suspect = (gaps.max(axis=0) > gaps.sum(axis=0) / 3) & (np.count_nonzero(gaps, axis=0) > 1)
    for position in columns[is_suspect[columns]]:
        column = dense(X[:, [position]]).ravel()
        values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        low, high = values[list(real_range(values, counts))]
        for is_code in filter(np.any, [column < low, column > high]):
            rows = np.append(is_code.argmax(), sample)
            others = np.delete(dense(X[rows]), position, axis=1)
            is_binary = ((others == 0) | (others == 1)).all(axis=0)
            others = others[:, is_binary]
            if not ((others == others[0]) == is_code[rows, None]).all(axis=0).any():
                raise ValueError(
                    f"The column {names[position]!r} of X runs from {low:,.6g} to {high:,.6g}, but "
                    f"{is_code.sum():,} row(s) hold a code such as {column[rows[0]]:,.12g}, which "
                    "would flatten the effect of its real values. Replace the code with NaN, or "
                    "pass max_bins to give it a band of its own."
                )
