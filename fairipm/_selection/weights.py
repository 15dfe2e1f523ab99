"""`fairness_weights="auto"`: the values of λ to try next, given those tried so far.

A candidate's *budget ratio* is its unfairness over the budget, so it is within the budget up to 1.
NaN marks one that could not be measured.
"""

import numpy as np

# A stack keeps one size, so that it compiles once.
_FIRST_STACK = [0.0, 1.0, 5.0, 25.0]
_LARGEST = 10_000.0
# The most candidates. A search that has not met its budget may try half as many again.
_MOST_IN_STACKS, _MOST_ONE_AT_A_TIME = 16, 8
_CONTENT = 0.9  # the budget ratio that is not worth improving on


def propose(tried: np.ndarray, ratios: np.ndarray, stacks: bool) -> list[float]:
    """Return nothing once the budget is used, or cannot be met."""
    if not len(tried):
        return _FIRST_STACK if stacks else [0.0]
    order = np.argsort(tried)
    tried, ratios = tried[order], ratios[order]
    is_met = ratios <= 1
    most = _MOST_IN_STACKS if stacks else _MOST_ONE_AT_A_TIME
    if is_met[0] or len(tried) >= (most if is_met.any() else 1.5 * most):
        return []
    if is_met.any():
        first = int(is_met.argmax())
        low, high = tried[first - 1 : first + 1]
        if ratios[first] >= _CONTENT or high < 1.05 * low:
            return []
        guess = _crossing(tried, ratios, first - 1)
        values = _around(guess, low, high) if stacks else [guess]
    elif _has_stalled(tried, ratios):
        return []
    elif stacks:
        values = list(tried[-1] * np.geomspace(2, 16, len(_FIRST_STACK)))
    else:
        values = [_crossing(tried, ratios, len(tried) - 1)]
    rounded = (float(f"{min(value, _LARGEST):.3g}") for value in values)
    return [value for value in dict.fromkeys(rounded) if value not in tried]


def _around(guess: float, low: float, high: float) -> list[float]:
    """Spread a stack on both sides of a guess, inside the range that holds the crossing."""
    below, above = max(low, guess / 2.5), min(high, guess * 2.5)
    return [*np.geomspace(below, guess, 6)[[2, 4]], *np.geomspace(guess, above, 6)[[1, 3]]]


def _has_stalled(tried: np.ndarray, ratios: np.ndarray) -> bool:
    """Tell whether the last tenfold rise to a large λ gained under 5%."""
    if tried[-1] == 0:
        return False
    earlier = np.nan_to_num(ratios[tried <= tried[-1] / 10], nan=np.inf).min()
    return np.isnan(ratios[-1]) or (tried[-1] >= 50 and ratios[-1] > 0.95 * earlier)


def _crossing(tried: np.ndarray, ratios: np.ndarray, below: int) -> float:
    """Estimate where the ratio reaches 0.96, above the candidate `below`, which is over the budget.

    Unfairness falls roughly as `1 / (1 + k λ^p)`, which is a straight line in these coordinates.
    """
    start = np.nan_to_num(np.nanmax(np.append(ratios, 1)))
    heights = np.log(
        np.maximum(start / np.clip(np.nan_to_num(ratios, nan=start), 1e-3, None) - 1, 1e-2)
    )
    goal = np.log(start / 0.96 - 1)
    if len(tried) == 1:
        return min(np.exp(goal), 20.0)
    last = min(below + 1, len(tried) - 1)
    slope = 1.0
    if tried[last - 1] > 0:
        slope = (heights[last] - heights[last - 1]) / np.log(tried[last] / tried[last - 1])
    guess = tried[last] * np.exp(np.clip((goal - heights[last]) / max(slope, 0.1), -9, 9))
    if last == below:
        return np.clip(guess, 1.25 * tried[last], 8 * tried[last])
    low, high = tried[below] or tried[last] / 100, tried[last]
    return np.clip(guess, low**0.9 * high**0.1, low**0.1 * high**0.9)
