"""Far values, such as an undeclared 999,999, which would flatten the rest of their column."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fairipm._core.warnings import warn
from fairipm._data.features import dense, extremes, is_wide_sparse

_FAR = 4  # times the span of the values before it, is the gap before a far value
_SAMPLE = 10_000  # rows, in which the columns are screened
_FLATTENED = 0.01  # of its column's variance, is all that the bulk has if a warning is due


class Bulk(NamedTuple):
    """The range of a column's other values, and the gaps to the far ones, or else 0."""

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
    """Go outward from the densest half of the distinct values, up to the first wide gap."""
    values = np.unique(column[~np.isnan(column)]).astype(float)
    if len(values) < 3:
        return None
    half = len(values) // 2
    start = int((values[half:] - values[:-half]).argmin())
    n_above, above = _before_gap(values[start:], half)
    n_below, below = _before_gap(-values[start + half :: -1], half)
    if not (below or above):
        return None
    return Bulk(values[start + half - n_below].item(), values[start + n_above].item(), below, above)


def _before_gap(values: np.ndarray, first: int) -> tuple[int, float]:
    """Return the position, from `first` on, after which a wide gap opens, and that gap."""
    gaps = np.diff(values)
    found = np.flatnonzero((gaps > _FAR * (values[:-1] - values[0]))[first:]) + first
    return (int(found[0]), float(gaps[found[0]])) if len(found) else (len(values) - 1, 0.0)


def find_bulks(X: Any, columns: np.ndarray) -> dict[int, Bulk]:
    """Return the bulk of each of these columns that has far values."""
    if is_wide_sparse(X) or not len(columns):
        return {}
    ends = extremes(X) if sparse.issparse(X) else [f.reduce(X) for f in (np.fmin, np.fmax)]
    sample = np.vstack([dense(X[:: X.shape[0] // _SAMPLE + 1]), *ends])
    suspects = (k for k in columns.tolist() if bulk_of(sample[:, k]))
    bulks = {k: bulk_of(dense(X[:, [k]]).ravel()) for k in suspects}
    return {column: bulk for column, bulk in bulks.items() if bulk is not None}


def warn_of_leverage(X: Any, bulks: dict[int, Bulk], names: list[Hashable]) -> None:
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
