"""Which candidates a search tries next: values of λ, or budgets for the training rows.

A candidate's *ratio* is its unfairness over the budget, so it is within the budget up to 1. NaN
marks one that could not be measured. To propose nothing ends the search.
"""

import math

import numpy as np

# Searching λ within a budget.
_FIRST_STACK = [0.0, 1.0, 5.0, 25.0]  # every stack has this size, so that it compiles once
_LARGEST_WEIGHT = 10_000.0
_LARGEST_FIRST_GUESS = 20.0  # of λ, from the ordinary model alone
# The most candidates. A search that has not met its budget may try half as many again.
_MOST_IN_STACKS = 16
_MOST_ONE_AT_A_TIME = 8
_WEIGHT_AIM = 0.96  # the ratio at which the next λ is aimed
_WEIGHT_CONTENT = 0.9  # the ratio that is not worth improving on
_NARROWEST_RANGE = 1.05  # two values of λ within this factor are not split
_STACK_REACH = 2.5  # a stack stays within this factor of the guess that it surrounds
_LARGE_WEIGHT = 50  # from here on, a search that gains little is given up

# Searching training budgets within a budget.
_MOST_BUDGETS = 4
_MOST_BUDGETS_IF_UNMET = 6
_BUDGET_AIM = 0.94  # the ratio at which the next budget is aimed
_BUDGET_CONTENT = 0.82  # the ratio that is not worth improving on
_SAME_BUDGET = 0.02  # a budget within this share of one that was tried is not tried again
# How much the validation unfairness moves with the training budget: at first, and at the least.
_USUAL_SLOPE = 0.8
_LEAST_SLOPE = 0.4

# Searching within a tolerance on the score.
_ALTERNATIVES = 8  # the fewest candidates shown, from the ordinary model to beyond the tolerance
_REDUCTIONS = [0, 1 / 8, 2 / 8, 3 / 8, 4 / 8, 5 / 8, 6 / 8, 7 / 8, 15 / 16, 31 / 32]


def rounded(value: float) -> float:
    """Round a candidate's value to three significant digits."""
    return float(f"{value:.3g}")


def next_weights(tried: np.ndarray, ratios: np.ndarray, stacks: bool) -> list[float]:
    """Return the values of λ to try next.

    `ratios` has a row for each λ that was tried, and a column for each attribute.
    """
    proposed = _next_for_one(tried, ratios.max(axis=1), stacks)
    if proposed or ratios.shape[1] == 1 or (ratios <= 1).all(axis=1).any():
        return proposed
    # Some attribute is out of reach, so look for the λ that meets the others' budgets.
    for of_attribute in ratios.T:
        proposed = _next_for_one(tried, of_attribute, stacks)
        if proposed:
            return proposed
    return []


def _first_weights(stacks: bool) -> list[float]:
    return list(_FIRST_STACK) if stacks else [0.0]


def _untried(values: list[float], tried: np.ndarray) -> list[float]:
    """Return the distinct values that are new, in their order."""
    return [value for value in dict.fromkeys(values) if value not in tried]


def _next_for_one(tried: np.ndarray, ratios: np.ndarray, stacks: bool) -> list[float]:
    """Return the next values of λ for one budget, or nothing once it is used or cannot be met."""
    if not len(tried):
        return _first_weights(stacks)
    order = np.argsort(tried)
    tried = tried[order]
    ratios = ratios[order]
    is_met = ratios <= 1
    most: float = _MOST_IN_STACKS if stacks else _MOST_ONE_AT_A_TIME
    if not is_met.any():
        most *= 1.5
    if is_met[0] or len(tried) >= most:
        return []

    if is_met.any():
        first = int(is_met.argmax())
        low, high = tried[first - 1 : first + 1]
        if ratios[first] >= _WEIGHT_CONTENT or high < _NARROWEST_RANGE * low:
            return []
        guess = _crossing(tried, ratios, first - 1)
        values = _around(guess, low, high) if stacks else [guess]
    elif _has_stalled(tried, ratios):
        return []
    elif stacks:  # each value doubles the one before
        values = list(tried[-1] * np.geomspace(2, 16, len(_FIRST_STACK)))
    else:
        values = [_crossing(tried, ratios, len(tried) - 1)]
    return _untried([rounded(min(value, _LARGEST_WEIGHT)) for value in values], tried)


def _around(guess: float, low: float, high: float) -> list[float]:
    """Spread a stack on both sides of a guess, inside the range that holds the crossing."""
    # Each side is cut into five equal steps in log λ. The stack lies one and three steps out.
    below = np.geomspace(max(low, guess / _STACK_REACH), guess, 6)
    above = np.geomspace(guess, min(high, guess * _STACK_REACH), 6)
    return [below[2], below[4], above[1], above[3]]


def _has_stalled(tried: np.ndarray, ratios: np.ndarray) -> bool:
    """Tell whether the last tenfold rise to a large λ gained under 5%, or cannot be measured."""
    if tried[-1] == 0:
        return False
    if np.isnan(ratios[-1]):
        return True
    earlier = np.nan_to_num(ratios[tried <= tried[-1] / 10], nan=np.inf).min()
    return tried[-1] >= _LARGE_WEIGHT and ratios[-1] > 0.95 * earlier


def _crossing(tried: np.ndarray, ratios: np.ndarray, below: int) -> float:
    """Estimate the λ at which the ratio reaches its aim.

    That lies above the candidate at the position `below`, which is over the budget. The ratio falls
    roughly as `start / (1 + k λ^p)`, so its *height*, `log(start / ratio - 1)`, is a straight line
    in log λ.
    """
    start = np.nan_to_num(np.nanmax(np.append(ratios, 1)))
    # The clips keep the quotient and the logarithm finite.
    known = np.nan_to_num(ratios, nan=start).clip(1e-3)
    heights = np.log((start / known - 1).clip(1e-2))
    goal = np.log(start / _WEIGHT_AIM - 1)
    if len(tried) == 1:  # suppose that k and p are 1
        return min(np.exp(goal), _LARGEST_FIRST_GUESS)

    last = min(below + 1, len(tried) - 1)
    slope = 1.0
    if tried[last - 1] > 0:
        slope = (heights[last] - heights[last - 1]) / np.log(tried[last] / tried[last - 1])
    # A flat or falling line must still give a finite step in the right direction.
    log_step = np.clip((goal - heights[last]) / max(slope, 0.1), -9, 9)
    guess = tried[last] * np.exp(log_step)
    if last == below:  # no λ meets the budget yet, so go up by a limited factor
        return np.clip(guess, 1.25 * tried[last], 8 * tried[last])

    # Stay out of the outer tenths, in log λ, of the range that holds the crossing.
    high = tried[last]
    low = tried[below]
    if low == 0:
        low = high / 100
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
    # Every `n_parts`-th of these has been tried.
    return [share for index, share in enumerate(even.tolist()) if index % n_parts != 0]


def next_weights_within_score(
    tried: np.ndarray, unfairness: np.ndarray, is_within: np.ndarray, stacks: bool
) -> list[float]:
    """Under a tolerance, raise λ until one loses too much, and then split the widest gaps."""
    if not len(tried):
        return _first_weights(stacks)
    n_next = len(_FIRST_STACK) if stacks else 1
    if is_within.all() and tried.max() < _LARGEST_WEIGHT:
        # Each value is four times the one before, and at least 1.
        higher = max(tried.max(), 0.25) * 4.0 ** np.arange(1, n_next + 1)
        return _untried(np.minimum(higher, _LARGEST_WEIGHT).tolist(), tried)
    first_beyond = tried[~is_within].min(initial=np.inf)
    in_range = tried <= first_beyond
    if in_range.sum() >= _ALTERNATIVES + n_next or len(tried) >= 3 * _ALTERNATIVES:
        return []
    return _untried(_split_widest_gaps(tried[in_range], unfairness[in_range], n_next), tried)


def _split_widest_gaps(tried: np.ndarray, unfairness: np.ndarray, n_values: int) -> list[float]:
    """Return values of λ that each lie between the two neighbours most unlike in unfairness."""
    points = sorted(zip(tried, np.nan_to_num(unfairness), strict=True))
    proposed = []
    for _ in range(n_values):
        widest = int(np.abs(np.diff([value for _, value in points])).argmax())
        low, at_low = points[widest]
        high, at_high = points[widest + 1]
        middle = rounded(high / 3 if low == 0 else np.sqrt(low * high))
        points.insert(widest + 1, (middle, (at_low + at_high) / 2))
        proposed.append(middle)
    return proposed


def next_budgets(tried: np.ndarray, unfairness: np.ndarray, aims: np.ndarray) -> list[np.ndarray]:
    """Start from the ordinary model, and tighten each budget by what validation added to it.

    `tried` and `unfairness` have a row for each candidate, and a column for each attribute.
    """
    if not len(tried):
        return [np.full(len(aims), np.inf)]
    is_met = np.all(unfairness <= aims, axis=1)
    uses_a_budget = (unfairness >= _BUDGET_CONTENT * aims).any(axis=1)
    is_content = (is_met & uses_a_budget).any()
    most = _MOST_BUDGETS if is_met.any() else _MOST_BUDGETS_IF_UNMET
    if is_met[0] or is_content or len(tried) >= most:
        return []
    proposed = np.array(
        [
            _next_budget(budgets[1:], seen[1:], ordinary=seen[0], aim=aim)
            for budgets, seen, aim in zip(tried.T, unfairness.T, aims, strict=True)
        ]
    )
    was_tried = np.isclose(tried, proposed, rtol=_SAME_BUDGET, atol=0).all(axis=1).any()
    return [] if was_tried else [proposed]


def _next_budget(budgets: np.ndarray, seen: np.ndarray, *, ordinary: float, aim: float) -> float:
    """Return one attribute's next training budget.

    `seen` is the unfairness at each of the `budgets` so far, and `ordinary` is that with none.
    """
    target = _BUDGET_AIM * aim
    if not len(budgets):  # new rows nearly always add a little
        return aim if ordinary <= aim else target
    is_within = seen <= aim
    if is_within[-1] and (seen[-1] >= _BUDGET_CONTENT * aim or budgets[-1] >= aim):
        return budgets[-1]

    if is_within.any() and not is_within.all():
        # Interpolate between the loosest budget that held and the tightest that did not.
        held = budgets[is_within].argmax()
        failed = budgets[~is_within].argmin()
        seen_at_ends = [seen[is_within][held], seen[~is_within][failed]]
        ends = [budgets[is_within][held], budgets[~is_within][failed]]
        return np.interp(target, seen_at_ends, ends)

    slope = _USUAL_SLOPE
    if len(budgets) > 1 and budgets[-1] != budgets[-2]:
        slope = np.clip((seen[-1] - seen[-2]) / (budgets[-1] - budgets[-2]), _LEAST_SLOPE, 1)
    step = np.nan_to_num(target - seen[-1]) / slope
    # One step tightens by a limited factor, and never to below a tenth of the aim.
    tightest = max(budgets[-1] / 2.5, aim / 10)
    return np.clip(budgets[-1] + step, tightest, aim)
