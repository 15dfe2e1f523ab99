"""Check that an offset is on the scale of a loss's raw output, as far as the target shows."""

import numpy as np

from fairipm._input.checks import runs_against
from fairipm._input.weights import as_shares
from fairipm._objective.losses import Loss

CLEAR = 3.3  # standard errors, which chance passes one time in two thousand
_LEAST_LOGIT_SLOPE = 4  # Log-odds rise at least this many times as fast as their probability does.
# An offset is at fault if its loss is over this many times that of a constant. A target in numbers
# can have so little noise that even a proper offset adds much loss.
_MOST_LOSS_OF_CLASSES = 3
_MOST_LOSS_OF_NUMBERS = 100
_MOST_LOSS_AGAINST_NUMBERS = 1.5  # This applies if the offset also runs against the target.


def find_fault(
    loss: Loss, offset: np.ndarray, target: np.ndarray, weights: np.ndarray | None
) -> str | None:
    """Say what is wrong with an offset, or return None if the target shows nothing wrong."""
    remedy = f"It must be {loss.raw_units}"
    if symptom := _missing_link(loss, offset, target, weights):
        return f"{symptom}. {remedy}. If it is that already, centre it on 0"
    with_offset = loss.constant_loss(target, weights, offset)
    without = loss.constant_loss(target, weights, None)
    could_be_negated = loss.bounded or with_offset > _MOST_LOSS_AGAINST_NUMBERS * without
    if runs_against(offset, target) and could_be_negated:
        return f"it runs against y, so negate it. {remedy}"
    most = _MOST_LOSS_OF_CLASSES if loss.bounded else _MOST_LOSS_OF_NUMBERS
    if not with_offset <= most * without:  # A loss of NaN is a fault too.
        return f"it fits y far worse than a constant does. {remedy}"
    return None


def _missing_link(
    loss: Loss, offset: np.ndarray, target: np.ndarray, weights: np.ndarray | None
) -> str | None:
    """Return the symptom of an offset that is a prediction, to which no link was applied."""
    if loss.bounded and offset.min() >= 0 and offset.max() <= 1:
        if _fits_better(loss, _LEAST_LOGIT_SLOPE * offset, offset, target, weights):
            return "it looks like a probability"
    elif loss.link != "identity" and offset.min() >= 0:
        is_positive = offset > 0
        offset = offset[is_positive]
        target = target[is_positive]
        if weights is not None:
            weights = weights[is_positive]
        if np.ptp(target) and _fits_better(loss, np.log(offset), offset, target, weights):
            return "its logarithm fits y better"
    return None


def _fits_better(
    loss: Loss,
    other: np.ndarray,
    offset: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray | None,
) -> bool:
    """Tell whether another offset has a lower loss, and a score test shows that it is no chance."""
    with_other = loss.constant_loss(target, weights, other)
    with_offset = loss.constant_loss(target, weights, offset)
    raw = loss.best_intercept(target, weights, offset)[:, None] + offset
    shares = as_shares(weights, len(target))
    first, second = loss.derivatives(raw, target)
    first = first[0] * shares
    second = second[0] * shares
    curvature = second.sum() + 1e-300
    direction = other - offset
    direction = direction - second @ direction / curvature
    # With few events the robust variance is too small whenever they happen to agree.
    robust = np.sum((first * direction) ** 2)
    modelled = (first @ first) / curvature * (second @ direction**2)
    is_clear = -(first @ direction) > CLEAR * np.sqrt(max(robust, modelled))
    return bool(with_other < with_offset and is_clear)
