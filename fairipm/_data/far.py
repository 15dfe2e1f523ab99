"""Far values, such as an undeclared 999,999, which would flatten the rest of their column."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fairipm._core.warnings import warn
from fairipm._data.features import dense, extremes, is_wide_sparse

# A value is far if the gap before it is over this many times the span of the values before that.
_FAR = 4
# The columns are first screened in a sample of at most this many rows.
_SCREENED_ROWS = 10_000
# A warning is due if the bulk's variance is under this share of its whole column's.
_FLATTENED = 0.01


class Bulk(NamedTuple):
    """The range of a column's values that are not far, and the gap to the far ones on each side.

    A side that has no far values has a gap of 0.
    """

    low: float
    high: float
    below: float
    above: float

    @property
    def reach(self) -> float:
        """How far beyond the bulk the farthest value is put."""
        return 2 * (self.high - self.low)

    def sides(self) -> list[tuple[float, float, float]]:
        """Return the end, the gap and the direction of each side that has far values."""
        both = (self.low, self.below, -1.0), (self.high, self.above, 1.0)
        return [(end, gap, sign) for end, gap, sign in both if gap]

    def drawn_in(self, values: np.ndarray) -> np.ndarray:
        """Bring the far values near the bulk, in their own order."""
        for end, gap, sign in self.sides():
            beyond = np.maximum(sign * (values - end), 0)
            values = np.where(beyond > 0, end + sign * self.reach * beyond / (beyond + gap), values)
        return values


def bulk_of(column: np.ndarray) -> Bulk | None:
    """Return a column's bulk, or None if it has no far values.

    The bulk reaches outward from the densest half of the distinct values, up to the first wide gap.
    """
    values = np.unique(column[~np.isnan(column)]).astype(float)
    if len(values) < 3:
        return None
    half = len(values) // 2
    first = int((values[half:] - values[:-half]).argmin())
    last = first + half
    steps_up, gap_above = _before_gap(values[first:], half)
    steps_down, gap_below = _before_gap(-values[last::-1], half)
    if gap_below == 0 and gap_above == 0:
        return None
    low = values[last - steps_down].item()
    high = values[first + steps_up].item()
    return Bulk(low, high, gap_below, gap_above)


def _before_gap(values: np.ndarray, first: int) -> tuple[int, float]:
    """Return the position, from `first` on, after which a wide gap opens, and that gap.

    If there is none, return the last position and a gap of 0.
    """
    gaps = np.diff(values)
    is_wide = gaps > _FAR * (values[:-1] - values[0])
    positions = np.flatnonzero(is_wide[first:]) + first
    if not len(positions):
        return len(values) - 1, 0.0
    return int(positions[0]), float(gaps[positions[0]])


def find_bulks(X: Any, columns: np.ndarray) -> dict[int, Bulk]:
    """Return the bulk of each of these columns that has far values."""
    if is_wide_sparse(X) or not len(columns):
        return {}
    if sparse.issparse(X):
        low, high = extremes(X)
    else:
        low, high = np.fmin.reduce(X), np.fmax.reduce(X)
    step = X.shape[0] // _SCREENED_ROWS + 1
    sample = np.vstack([dense(X[::step]), low, high])
    bulks = {}
    for column in columns.tolist():
        if bulk_of(sample[:, column]) is None:
            continue
        bulk = bulk_of(dense(X[:, [column]]).ravel())
        if bulk is not None:
            bulks[column] = bulk
    return bulks


def warn_of_leverage(X: Any, bulks: dict[int, Bulk], names: list[Hashable]) -> None:
    """Warn of the columns in which a few far values alone would decide the slope."""
    named = []
    for column, bulk in bulks.items():
        values = dense(X[:, [column]]).ravel().astype(float)
        values = values[~np.isnan(values)]
        is_far = (values < bulk.low) | (values > bulk.high)
        if values[~is_far].var() < _FLATTENED * values.var():
            named.append(f"{names[column]!r} (such as {values[is_far][0]:,.12g})")
    if named:
        warn(
            f"A few far values have nearly all the leverage in the column(s) {', '.join(named)}, "
            "so they alone decide the slope. If they are codes, pass them as special_values. "
            "Otherwise cap them, take the logarithm, or pass max_bins."
        )
