"""Step control. The penalty is stiff in a few directions, where full steps would oscillate."""

import numpy as np


def eased(fairness_weight: float, steepness: float, done: int, n_rounds: int) -> float:
    """Return the λ that applies after `done` rounds. It grows geometrically until halfway.

    The first trees give few distinct scores. The penalty has a kink at each, so at full strength
    every step would overshoot, and the damping would freeze the scores as they are. `steepness` is
    the size of the kernel's slope.
    """
    part = min(1.0, 2 * (done + 1) / n_rounds)
    return ((1 + fairness_weight * steepness) ** part - 1) / steepness


def next_damping(damping: float, step: np.ndarray, before: np.ndarray, after: np.ndarray) -> float:
    """Return the next factor on the hessians, from the gradients before and after a step."""
    # Not a dot product: the threads of BLAS would compete with LightGBM's, and change the rounding.
    slope_before, slope_after = (float(np.einsum("kn,kn->", step, g)) for g in (before, after))
    left = slope_after / slope_before if slope_before < 0 else 1.0
    if left < 0:  # the step overshot
        return 2 * damping
    if left < 0.3:  # it nearly did
        return 1.2 * damping
    return max(0.9 * damping, 1.0)
