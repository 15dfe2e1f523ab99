"""Synthetic regression problems from *Metrizing Fairness* (Rychener, Taşkesen and Kuhn).

Each generator returns `X, y, sensitive_features`. The group is 0 or 1, and is also the last
column of `X`.
"""

import numpy as np
from sklearn.utils import check_random_state

from fairipm._core import Seed
from fairipm._input.parameters import check_count, check_number

__all__ = ["make_biased_labels", "make_hiring", "make_max_affine"]

Dataset = tuple[np.ndarray, np.ndarray, np.ndarray]


def make_hiring(n_samples: int = 1000, *, random_state: Seed = None) -> Dataset:
    """Make a problem in which parity costs accuracy.

    `y` is the uniform feature `X[:, 0]` in group 1, and an unobserved uniform number in group 0.
    The best predictor has a mean squared error of 1/24. The best fair one, `1/4 + X[:, 0] / 2`,
    has 1/16.

    Examples
    --------
    >>> X, y, group = make_hiring(100, random_state=0)
    >>> X.shape
    (100, 2)
    """
    rng = _random_state(random_state)
    X, group = _features(rng, n_samples, 1)
    unobserved = rng.uniform(size=n_samples)
    return X, np.where(group == 1, X[:, 0], unobserved), group


def make_biased_labels(
    n_samples: int = 1000, *, bias: float = 0.4, noise: float = 0.3, random_state: Seed = None
) -> Dataset:
    """Make a problem in which parity removes a bias from the labels.

    The true label is `2 X[:, 0] + sin(2π X[:, 1])` plus normal noise with standard deviation
    `noise`, and has the same distribution in both groups. `y` adds `bias` to it in group 1 and
    subtracts `bias` in group 0. The same `random_state` with `bias=0` gives the true labels.

    Examples
    --------
    >>> X, y, group = make_biased_labels(random_state=0)
    >>> _, y_true, _ = make_biased_labels(bias=0, random_state=0)
    >>> float((y - y_true)[group == 1].mean().round(2))
    0.4
    """
    check_number("noise", noise)
    rng = _random_state(random_state)
    X, group = _features(rng, n_samples, 2)
    truth = 2 * X[:, 0] + np.sin(2 * np.pi * X[:, 1]) + noise * rng.normal(size=n_samples)
    sign = 2 * group - 1
    return X, truth + bias * sign, group


def make_max_affine(n_samples: int = 1000, *, random_state: Seed = None) -> Dataset:
    """Make a noiseless problem whose target is the largest of five linear forms.

    `X` has nine uniform columns and the group. The slopes are drawn from [-2, 2] and depend on
    `random_state`, so draw training and test rows in one call and split them.

    Examples
    --------
    >>> X, y, group = make_max_affine(100, random_state=0)
    >>> X.shape
    (100, 10)
    """
    rng = _random_state(random_state)
    slopes = rng.uniform(-2, 2, size=(10, 5))
    X, group = _features(rng, n_samples, 9)
    return X, (X @ slopes).max(axis=1), group


def _random_state(random_state: Seed) -> np.random.RandomState:
    # RandomState's stream never changes, so an integer gives the same data with any NumPy.
    if isinstance(random_state, np.random.Generator):
        return np.random.RandomState(random_state.bit_generator)
    return check_random_state(random_state)


def _features(
    rng: np.random.RandomState, n_samples: int, n_uniform: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw uniform columns and a group. Return `X`, which ends in the group, and the group."""
    check_count("n_samples", n_samples)
    uniform = rng.uniform(size=(n_samples, n_uniform))
    group = rng.randint(2, size=n_samples)
    return np.column_stack([uniform, group]), group
