"""Where a numeric column can be cut, at numbers that a reader finds round."""

import numpy as np
from scipy import optimize

from fairipm._data.strata import bin_names

_FEWEST_IN_BAND = 20  # rows, of which the ends of a column can leave half


def even_edges(column: np.ndarray, n_bands: int) -> np.ndarray:
    """Cut at about equal numbers of rows, whatever their outcomes.

    A value that many rows share fills just one band, so that the other values get all the rest.
    """
    values, counts = _distinct(column)
    if len(values) < 2:
        return np.zeros(0)
    size = fewest = min(_FEWEST_IN_BAND, counts.sum() // 20 + 1)

    def spare(size: float) -> float:
        return np.minimum(counts, size).sum() / size - n_bands

    if spare(size) > 0:
        size = optimize.brentq(spare, size, counts.sum() + 1)
    ends = np.cumsum(np.minimum(counts, size))
    marks = np.linspace(0, ends[-1], min(round(ends[-1] / size), n_bands) + 1)[1:-1]
    # Any edge within half a band of its mark will do, and the nearest always does.
    nearest = np.searchsorted((ends[:-2] + ends[1:-1]) / 2, marks)
    first = np.minimum(np.searchsorted(ends, marks - size / 2), nearest)
    last = np.maximum(np.searchsorted(ends[:-1], marks + size / 2) - 1, nearest)
    windows = dict.fromkeys(zip(values[first], values[last + 1], strict=True))
    singles = np.unique(values.astype(np.float32))

    edges, n_before, n_up_to = [], 0, np.cumsum(counts)
    for edge in sorted(_roundest(low, high, singles) for low, high in windows):
        n_below = n_up_to[np.searchsorted(values, edge, side="right") - 1]
        if min(n_below - n_before, n_up_to[-1] - n_below) >= fewest / 2:
            edges.append(edge)
            n_before = n_below
    return np.array(edges)


def _distinct(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and their counts. 0.9643 and 96.43 / 100 are one value."""
    values, counts = np.unique(column[~np.isnan(column)].astype(float), return_counts=True)
    is_last = np.diff(values, append=np.inf) > 1e-12 * np.abs(values)
    return values[is_last], np.diff(np.cumsum(counts)[is_last], prepend=0)


def _roundest(low: float, high: float, singles: np.ndarray) -> float:
    """Return the shortest number from `low` to below `high` that rounding moves no row across.

    `singles` are the column's sorted values in float32. Only a whole number may be one of them.
    """
    # Beside a far value, the edge stays near the others.
    reach = min(high - low, max(min(abs(low), abs(high)), 1))
    middle = low + reach / 2 if abs(low) < abs(high) else high - reach / 2
    for digits in range(-int(np.log10(max(-low, high, 1e-300))) - 1, 300):
        step = 10.0**-digits
        below = np.floor(middle / step) * step
        for near in sorted([below, below + step], key=lambda each: abs(each - middle)):
            edge = round(float(near), digits) + 0.0
            place = np.searchsorted(singles, np.float32(edge)).clip(max=len(singles) - 1)
            is_safe = edge.is_integer() or singles[place] != np.float32(edge)
            if low <= edge < high and (is_safe or step < 1e-7 * abs(edge)):
                return edge
    return low


def n_digits(edge: float) -> int:
    """Count the significant digits."""
    return len(np.format_float_scientific(abs(edge), trim="-").partition("e")[0].replace(".", ""))


def band_names(edges: np.ndarray) -> list[str]:
    if not len(edges):
        return ["any value"]
    texts = [np.format_float_positional(edge, trim="-") for edge in edges]
    lower = [name.replace("y", "x") for name in bin_names(texts)[:-1]]
    return [*lower, f"x > {texts[-1]}"]
