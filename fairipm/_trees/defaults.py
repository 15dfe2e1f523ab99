"""The rules behind "auto". They follow how much the rows can teach, and never see `X`."""

from typing import Any

import numpy as np

from fairipm._data.checks import effective_size
from fairipm._objective.losses import Loss

# Each setting at some numbers of informative rows. Between them it is linear in the log.
_ROWS = (1000, 10_000, 30_000, 150_000, 1_000_000)
_RATE = (0.05, 0.08, 0.12, 0.12, 0.12)
_ROUNDS = (100, 130, 150, 220, 300)
_LEAVES = (5, 8, 16, 48, 64)


def auto_settings(loss: Loss, target: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
    """Return what "auto" stands for, given the target in the loss's units."""
    noise = _dispersion(loss, target, weights)
    size = np.log(effective_size(weights, len(target)) / noise)
    rate, rounds, leaves = (np.interp(size, np.log(_ROWS), v) for v in (_RATE, _ROUNDS, _LEAVES))
    return {
        "learning_rate": rate,
        "max_iter": round(rounds),
        "max_leaf_nodes": round(leaves),
        "l2_regularization": noise,
    }


def _dispersion(loss: Loss, target: np.ndarray, weights: np.ndarray | None) -> float:
    """Return how many times noisier the gradients are than their hessians imply, or else 1.

    It is 1 for labels and the squared error. For rare claims it is about the rows per claim.
    """
    if loss.link != "log":
        return 1.0
    # A few huge claims are not noise in the other rows, and must not hold those rows back.
    positive = np.sort(target[target > 0])
    target = np.minimum(target, positive[max(int(0.99 * len(positive)) - 2, len(positive) // 2)])
    constant = np.full((1, len(target)), loss.best_constant(target, weights).item())
    first, second = (part[0] / loss.multiple for part in loss.derivatives(constant, target))
    return max(float(np.average(first**2, 0, weights) / np.average(second, 0, weights)), 1.0)
