"""Which candidates a search tries next: values of λ, or budgets for the training rows.

A candidate's *ratio* is its unfairness over the budget, so it is within the budget up to 1. NaN
marks one that could not be measured. To propose nothing ends the search.
"""

import math

import numpy as np

# A stack keeps one size, so that it compiles once.
_FIRST_STACK = [0.0, 1.0, 5.0, 25.0]
_LARGEST = 10_000.0
# The most candidates. A search that has not met its budget may try half as many again.
_MOST_IN_STACKS, _MOST_ONE_AT_A_TIME = 16, 8
_CONTENT = 0.9  # the budget ratio that is not worth improving on
_MOST_BUDGETS = 4
# A search within a tolerance shows at least this many, from the ordinary model to beyond it.
_ALTERNATIVES = 8
_REDUCTIONS = [0, 1 / 8, 2 / 8, 3 / 8, 4 / 8, 5 / 8, 6 / 8, 7 / 8, 15 / 16, 31 / 32]
_BUDGET_AIM, _BUDGET_CONTENT = 0.94, 0.82  # ratios: to aim at, and not to improve on


def next_weights(tried: np.ndarray, ratios: np.ndarray, stacks: bool) -> list[float]:
    """`ratios` has a row for each λ that was tried, and a column for each attribute."""
    proposed = _next_for_one(tried, ratios.max(axis=1), stacks)
    if proposed or ratios.shape[1] == 1 or (ratios <= 1).all(axis=1).any():
        return list(proposed)
    # Some attribute is out of reach, so look for the λ that meets the others' budgets.
    alone = (_next_for_one(tried, column, stacks) for column in ratios.T)
    return list(next(filter(None, alone), []))


def _next_for_one(tried: np.ndarray, ratios: np.ndarray, stacks: bool) -> list[float]:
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
    heights = np.log((start / np.nan_to_num(ratios, nan=start).clip(1e-3) - 1).clip(1e-2))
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


def next_reductions(tried: np.ndarray, is_within: np.ndarray) -> list[float]:
    """Under a tolerance, return the shares of the ordinary model's unfairness to remove next.

    They rise in steps until one loses too much score. Those steps are then divided evenly.
    """
    if is_within.all():
        return _REDUCTIONS[len(tried) : len(tried) + 1]
    if len(tried) >= _ALTERNATIVES:
        return []
    n_steps = len(tried) - 1
    n_parts = math.ceil((_ALTERNATIVES - 1) / n_steps)
    even = np.linspace(0, tried.max(), n_steps * n_parts + 1)
    return [share for index, share in enumerate(even.tolist()) if index % n_parts]


def next_weights_within_score(
    tried: np.ndarray, unfairness: np.ndarray, is_within: np.ndarray, stacks: bool
) -> list[float]:
    """Under a tolerance, raise λ until one loses too much, and then split the widest gaps."""
    if not len(tried):
        return _FIRST_STACK if stacks else [0.0]
    n_next = len(_FIRST_STACK) if stacks else 1
    if is_within.all() and tried.max() < _LARGEST:
        higher = max(tried.max(), 0.25) * 4.0 ** np.arange(1, n_next + 1)
        return list(dict.fromkeys(np.minimum(higher, _LARGEST).tolist()))
    in_range = tried <= tried[~is_within].min(initial=np.inf)
    if in_range.sum() >= _ALTERNATIVES + n_next or len(tried) >= 3 * _ALTERNATIVES:
        return []
    points = sorted(zip(tried[in_range], np.nan_to_num(unfairness[in_range]), strict=True))
    proposed = []
    for _ in range(n_next):
        widest = int(np.abs(np.diff([value for _, value in points])).argmax())
        (low, of_low), (high, of_high) = points[widest : widest + 2]
        middle = float(f"{np.sqrt(low * high) if low else high / 3:.3g}")
        points.insert(widest + 1, (middle, (of_low + of_high) / 2))
        proposed.append(middle)
    return [value for value in dict.fromkeys(proposed) if value not in tried]


def next_budgets(tried: np.ndarray, unfairness: np.ndarray, aims: np.ndarray) -> list[np.ndarray]:
    """Start from the ordinary model, and tighten each budget by what validation added to it."""
    if not len(tried):
        return [np.full(len(aims), np.inf)]
    is_met = np.all(unfairness <= aims, axis=1)
    is_content = (is_met & (unfairness >= _BUDGET_CONTENT * aims).any(axis=1)).any()
    if is_met[0] or is_content or len(tried) >= _MOST_BUDGETS + 2 * (not is_met.any()):
        return []
    each = zip(tried[1:].T, unfairness.T, aims, strict=True)
    proposed = np.array([_next_budget(own, seen[1:], seen[0], aim) for own, seen, aim in each])
    return [] if np.isclose(tried, proposed, rtol=0.02, atol=0).all(axis=1).any() else [proposed]


def _next_budget(budgets: np.ndarray, seen: np.ndarray, ordinary: float, aim: float) -> float:
    target = _BUDGET_AIM * aim
    if not len(budgets):  # new rows nearly always add a little
        return aim if ordinary <= aim else _BUDGET_AIM * aim
    is_within = seen <= aim
    if is_within[-1] and (seen[-1] >= _BUDGET_CONTENT * aim or budgets[-1] >= aim):
        return budgets[-1]
    if is_within.any() and not is_within.all():
        low, high = budgets[is_within].argmax(), budgets[~is_within].argmin()
        points = [seen[is_within][low], seen[~is_within][high]]
        return np.interp(target, points, [budgets[is_within][low], budgets[~is_within][high]])
    slope = 0.8
    if len(budgets) > 1 and budgets[-1] != budgets[-2]:
        slope = np.clip((seen[-1] - seen[-2]) / (budgets[-1] - budgets[-2]), 0.4, 1)
    step = np.nan_to_num(target - seen[-1]) / slope
    return np.clip(budgets[-1] + step, max(budgets[-1] / 2.5, aim / 10), aim)
