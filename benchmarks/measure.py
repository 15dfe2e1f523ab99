"""Summaries of a method's (unfairness, score) points."""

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
