"""Summaries of a method's (unfairness, score) points, and timers."""

import time

import numpy as np


def score_at_budget(unfairness, score, budget):
    """The best score inside the budget, or on a line from a point inside to one outside."""
    unfairness, score = np.asarray(unfairness, float), np.asarray(score, float)
    inside, outside = unfairness <= budget, unfairness > budget
    if not inside.any():
        return np.nan
    u, s = unfairness[inside, None], score[inside, None]
    between = s + (score[outside] - s) * (budget - u) / (unfairness[outside] - u)
    return float(max(s.max(), between.max(initial=-np.inf)))


def area(unfairness, score):
    """The area under the best score so far, over unfairness from 0 to 1, and 0 at first."""
    order = np.argsort(unfairness)
    widths = np.diff(np.asarray(unfairness)[order], append=1)
    return float(np.maximum.accumulate(np.asarray(score)[order]) @ widths)


def race(contenders, repeats):
    """Return each function's median seconds. They take turns, so that drift affects all alike."""
    seconds = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, function in contenders.items():
            seconds[name].append(timed(function))
    return {name: np.median(times[1:]) for name, times in seconds.items()}  # the first compiles


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
