"""What "auto" means. The rules depend only on the size and shape of the data.

`bounded` says that the scores are probabilities, whose loss has at most an eighth of the squared
error's curvature.
"""

import math

import numpy as np

# In fit, the automatic learning rate is divided by 1 + DAMPING * λ. The penalty's noise grows with
# λ, and at the full rate it walks the weights to where the loss is too weak to pull them back.
DAMPING = 0.2


def batch_size(n_rows: int, n_cells: int, n_features: int) -> int:
    """A power of two from a few wide bands, so that folds rarely differ and recompile."""
    by_rows = 256 if n_rows < 500_000 else 1024
    # Every step updates all the weights, which only a large batch repays when X is very wide.
    wanted = max(by_rows, 8 * n_cells, min(n_features // 32, n_rows // 16, 4096))
    return 1 << (wanted - 1).bit_length()


def epochs(n_rows: int, steps_per_epoch: int, solver: str) -> int:
    steps = min(max(25 * math.sqrt(n_rows), 1000), 20_000) * (1 if solver == "adam" else 4)
    return max(2, math.ceil(steps / steps_per_epoch))


def assumed_variance(n_features: int) -> float:
    """Stand in for the features' total variance when `standardize=False` leaves it unmeasured."""
    return min(n_features, 100)


def alpha(n_rows: np.ndarray | float, variance: float, bounded: bool) -> np.ndarray | float:
    """A normal prior on the weights, tighter as the rescaled features' total `variance` grows.

    Keeping the scores' prior variance fixed takes the power 1 for a linear model and 1/2 for one
    hidden layer; validation rows favoured a power in between. The cap stops the prior from
    switching off every hidden unit when there are more features than rows.
    """
    return np.minimum((0.6 if bounded else 1.5) * variance**0.75 / n_rows, 0.07)


def learning_rate(solver: str, variance: float, bounded: bool, linear: bool) -> float:
    """The peak rate."""
    if solver == "adam":
        # Adam moves each weight by about the rate, and logistic regression's must go farthest.
        return (0.05 if linear and bounded else 0.01) * min(1, 4 / math.sqrt(variance))
    # Plain SGD is stable below 2 / curvature, and the curvature is at most about the variance.
    return min(0.05, 0.5 / variance) * (4 if bounded else 1)


def fit_schedule(step: np.ndarray, n_steps: int) -> np.ndarray:
    """Warm up over the first 2% of the steps, then follow a cosine down to zero."""
    warm_up = np.minimum((step + 1) / (0.02 * n_steps), 1)
    return warm_up * (1 + np.cos(np.pi * step / n_steps)) / 2


def easing(step: np.ndarray, n_steps: int) -> np.ndarray:
    """The power that takes a large λ from 1 to its full value over the first 70% of the steps.

    At full weight from the start, the penalty's noise drowns the loss before the network has
    found its features.
    """
    return np.minimum((step + 1) / (0.7 * n_steps), 1)


def stream_schedule(step: np.ndarray) -> np.ndarray:
    """Decrease as 1 / sqrt(step), since a stream has no known end."""
    return 1 / np.sqrt(1 + step / 200)
