"""How noisy the loss's slopes are."""

import numpy as np

from fairipm._data.people import by_person


def noise_of(first: np.ndarray, second: np.ndarray, people: np.ndarray | None) -> float:
    """Return the variance of the loss's slope over its curvature.

    That is 1 over the number of rows, but for weights, overdispersion and a person's likeness.
    """
    variance = max(first @ first, np.sum(by_person(first, people) ** 2))
    return float(max(variance / (second.sum() + 1e-300), 1e-12 / len(first)))
