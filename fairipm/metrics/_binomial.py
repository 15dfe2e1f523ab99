"""Exact confidence limits for one rate, after Clopper and Pearson."""

import numpy as np
from scipy.special import betainccinv

Numbers = np.ndarray | float


def upper_limit(rate: Numbers, size: Numbers, risk: Numbers) -> np.ndarray:
    """Return a limit that the true rate exceeds with a chance of at most `risk`."""
    count = np.clip(rate, 0, 1) * size
    rest = size - count
    return np.where(rest > 1e-9, betainccinv(count + 1, np.maximum(rest, 1e-9), risk), 1.0)


def lower_limit(rate: Numbers, size: Numbers, risk: Numbers) -> np.ndarray:
    """Return a limit that the true rate falls below with a chance of at most `risk`."""
    return 1 - upper_limit(1 - rate, size, risk)


def weighted_upper_limit(
    hits: np.ndarray, misses: np.ndarray, risk: float, if_unseen: float = 1
) -> float:
    """Return `upper_limit` for weighted rows, given the weights on either side.

    Each side counts at its own effective size, since a few heavy hits are as noisy as any few.
    Clopper and Pearson allow for one more hit; here it is as heavy as a hit, or a row, tends to be.
    If there is no hit, it is `if_unseen` times as heavy as a miss.
    """
    if not len(misses):
        return 1.0
    typical_miss = _typical_weight(misses)
    typical_hit = _typical_weight(hits) if len(hits) else if_unseen * typical_miss
    typical_row = _typical_weight(np.append(hits, misses))
    hits = np.append(hits, max(typical_hit, typical_row))
    scales = np.array([_typical_weight(hits), typical_miss])
    n_hits, n_misses = np.array([hits.sum(), misses.sum()]) / scales
    share = betainccinv(n_hits, n_misses, risk)
    return float(scales[0] * share / (scales @ [share, 1 - share]))


def _typical_weight(weights: np.ndarray) -> float:
    """Return the weight of the row in which a unit of weight lies, on average."""
    return weights @ weights / weights.sum()
