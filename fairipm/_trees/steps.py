"""Step control. The penalty is stiff in a few directions, where full steps would oscillate."""

import numpy as np

_MOST_DAMPING = 1e4


def easing(done: int, n_rounds: int) -> float:
    """Return the share of λ that applies after `done` rounds. It reaches 1 halfway.

    The energy penalty is as steep for scores that barely vary as for any others, so at full
    strength it would keep the first trees from growing apart.
    """
    return min(1.0, 2 * (done + 1) / n_rounds) ** 2


def next_damping(damping: float, step: np.ndarray, before: np.ndarray, after: np.ndarray) -> float:
    """Return the next factor on the hessians, from the gradients before and after a step."""
    # Not a dot product: the threads of BLAS would compete with LightGBM's, and change the rounding.
    slope_before, slope_after = (float(np.einsum("kn,kn->", step, g)) for g in (before, after))
    left = slope_after / slope_before if slope_before < 0 else 1.0
    factor = 2.0 if left < 0 else 1.2 if left < 0.3 else 0.9
    return min(max(damping * factor, 1.0), _MOST_DAMPING)
