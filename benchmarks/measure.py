"""Scores, the best score within a budget, and timers."""

import time

import numpy as np
from sklearn.metrics import d2_tweedie_score, roc_auc_score


def metadata(rows):
    return {
        "sensitive_features": rows.group,
        "sample_weight": rows.weight,
        "control_features": rows.control,
    }


def own_score(model, rows):
    return model.score(rows.X, rows.y)


def auc(model, rows):
    return roc_auc_score(rows.y, model.predict_proba(rows.X)[:, 1], sample_weight=rows.weight)


def precision(scores, y, rule):
    """The share of positives above the cut-off of a rule's keywords, or the middle of its range."""
    rate = np.mean(rule["selection_rate"])
    return y[
        scores >= np.quantile(scores, rate if rule.get("favorable") == "low" else 1 - rate)
    ].mean()


def poisson_d2(model, rows):
    return d2_tweedie_score(rows.y, model.predict(rows.X), sample_weight=rows.weight, power=1)


def score_at_budget(unfairness, score, budget):
    """The best score inside the budget, or on a line from a point inside to one outside."""
    unfairness, score = np.asarray(unfairness, float), np.asarray(score, float)
    inside, outside = unfairness <= budget, unfairness > budget
    if not inside.any():
        return np.nan
    u, s = unfairness[inside, None], score[inside, None]
    between = s + (score[outside] - s) * (budget - u) / (unfairness[outside] - u)
    return float(max(s.max(), between.max(initial=-np.inf)))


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
