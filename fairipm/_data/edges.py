"""Where a numeric column can be cut, at numbers that a reader finds round."""

import numpy as np
from scipy import optimize

from fairipm._data.strata import bin_names

# A band is planned to hold at least this many rows, and an edge that leaves under half is dropped.
_FEWEST_IN_BAND = 20
# In a short column the minimum is lower, so that there is room for about this many bands.
_BANDS_IN_SHORT_COLUMN = 20
# Values that differ by less than this share differ only by rounding.
_SAME_VALUE = 1e-12
# Below this share of a number, float32 cannot tell steps apart.
_FLOAT32_RESOLUTION = 1e-7


def even_edges(column: np.ndarray, n_bands: int) -> np.ndarray:
    """Cut at about equal numbers of rows, whatever their outcomes.

    A value that many rows share fills just one band, so that the other values get all the rest.
    """
    values, counts = _distinct(column)
    if len(values) < 2:
        return np.zeros(0)
    fewest = min(_FEWEST_IN_BAND, counts.sum() // _BANDS_IN_SHORT_COLUMN + 1)
    size = _band_size(counts, n_bands, fewest)
    windows = _windows(values, counts, size, n_bands)
    as_float32 = np.unique(values.astype(np.float32))
    edges = sorted(_roundest(low, high, as_float32) for low, high in windows)
    return _without_thin_bands(edges, values, counts, fewest / 2)


def _band_size(counts: np.ndarray, n_bands: int, fewest: float) -> float:
    """Return the rows in a band that make `n_bands` of them, but no fewer than `fewest`."""

    def spare_bands(size: float) -> float:
        return np.minimum(counts, size).sum() / size - n_bands

    if spare_bands(fewest) > 0:
        return optimize.brentq(spare_bands, fewest, counts.sum() + 1)
    return fewest


def _windows(
    values: np.ndarray, counts: np.ndarray, size: float, n_bands: int
) -> list[tuple[float, float]]:
    """Return, for each edge, the two values between which it may lie."""
    ends = np.cumsum(np.minimum(counts, size))
    n_bands = min(round(ends[-1] / size), n_bands)
    marks = np.linspace(0, ends[-1], n_bands + 1)[1:-1]
    # Any edge within half a band of its mark will do, and the nearest always does.
    nearest = np.searchsorted((ends[:-2] + ends[1:-1]) / 2, marks)
    first = np.minimum(np.searchsorted(ends, marks - size / 2), nearest)
    last = np.maximum(np.searchsorted(ends[:-1], marks + size / 2) - 1, nearest)
    return list(dict.fromkeys(zip(values[first], values[last + 1], strict=True)))


def _without_thin_bands(
    edges: list[float], values: np.ndarray, counts: np.ndarray, fewest: float
) -> np.ndarray:
    """Drop each edge that has under `fewest` rows above it, or between it and the last one kept."""
    n_up_to = np.cumsum(counts)
    kept = []
    n_below_kept = 0
    for edge in edges:
        n_below = n_up_to[np.searchsorted(values, edge, side="right") - 1]
        n_above = n_up_to[-1] - n_below
        if min(n_below - n_below_kept, n_above) >= fewest:
            kept.append(edge)
            n_below_kept = n_below
    return np.array(kept)


def _distinct(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and their counts. 0.9643 and 96.43 / 100 are one value."""
    values, counts = np.unique(column[~np.isnan(column)].astype(float), return_counts=True)
    is_last = np.diff(values, append=np.inf) > _SAME_VALUE * np.abs(values)
    return values[is_last], np.diff(np.cumsum(counts)[is_last], prepend=0)


def _roundest(low: float, high: float, as_float32: np.ndarray) -> float:
    """Return the shortest number from `low` to below `high` that rounding moves no row across.

    `as_float32` holds the column's sorted values. Only a whole number may be one of them.
    """
    # Beside a far value, the edge stays near the others.
    nearer_zero = min(abs(low), abs(high))
    reach = min(high - low, max(nearer_zero, 1))
    middle = low + reach / 2 if abs(low) < abs(high) else high - reach / 2
    magnitude = int(np.log10(max(-low, high, 1e-300)))
    for digits in range(-magnitude - 1, 300):  # float64 ends soon after 1e-300
        step = 10.0**-digits
        below = np.floor(middle / step) * step
        for near in sorted([below, below + step], key=lambda each: abs(each - middle)):
            edge = round(float(near), digits) + 0.0  # adding 0 turns -0.0 into 0.0
            place = np.searchsorted(as_float32, np.float32(edge)).clip(max=len(as_float32) - 1)
            is_safe = edge.is_integer() or as_float32[place] != np.float32(edge)
            is_too_fine_to_matter = step < _FLOAT32_RESOLUTION * abs(edge)
            if low <= edge < high and (is_safe or is_too_fine_to_matter):
                return edge
    return low


def n_digits(edge: float) -> int:
    """Count the significant digits."""
    mantissa, _, _ = np.format_float_scientific(abs(edge), trim="-").partition("e")
    return len(mantissa.replace(".", ""))


def band_names(edges: np.ndarray) -> list[str]:
    if not len(edges):
        return ["any value"]
    texts = [np.format_float_positional(edge, trim="-") for edge in edges]
    lower = [name.replace("y", "x") for name in bin_names(texts)[:-1]]
    return [*lower, f"x > {texts[-1]}"]
