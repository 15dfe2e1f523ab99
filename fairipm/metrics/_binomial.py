"""Exact one-sided limits for a proportion (Clopper and Pearson's). Sizes need not be whole."""

import numpy as np
from scipy.special import betainccinv

Numbers = np.ndarray | float


def upper_limit(rate: Numbers, size: Numbers, risk: Numbers) -> np.ndarray:
    """Return a limit that the true rate exceeds with a chance of at most `risk`."""
    count = np.clip(rate, 0, 1) * size
    rest = size - count
    return np.where(rest > 1e-9, betainccinv(count + 1, np.maximum(rest, 1e-9), risk), 1.0)


def lower_limit(rate: Numbers, size: Numbers, risk: Numbers) -> np.ndarray:
    return 1 - upper_limit(1 - rate, size, risk)
