"""The best test score within a fairness budget, against the peers."""

import sys
from functools import cache
from importlib import import_module

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import r2_score

from benchmarks import tasks
from benchmarks.measure import score_at_budget
from fairipm.metrics import kolmogorov_unfairness

# The adapter and its options, by column.
METHODS = {
    "Boosting": ("ours", {"trees": True}),
    "Network": ("ours", {}),
    "Network, 32 bins": ("ours", {"max_bins": 32}),
    "EG, linear": ("exponentiated_gradient", {"trees": False}),
    "EG, trees": ("exponentiated_gradient", {"trees": True}),
    "OxonFair": ("oxonfair", {}),
    "Post, linear": ("post", {"trees": False}),
    "Post, trees": ("post", {"trees": True}),
}
SLOW = ("EG, trees", "OxonFair")
ADULT_ONLY = ("Network, 32 bins", "EG, trees")
# Rows of (task, measure, budget), by whether the group is a feature.
ROWS = {
    False: [
        ("adult", "gap", 0.05),
        ("adult", "KS", 0.05),
        ("compas", "gap", 0.10),
        ("crime", "gap", 0.05),
        ("drug", "gap", 0.05),
        ("crime_reg", "KS", 0.20),
        ("student_por", "KS", 0.20),
    ],
    True: [
        ("adult", "gap", 0.05),
        ("compas", "gap", 0.05),
        ("crime", "gap", 0.05),
        ("crime_reg", "KS", 0.20),
    ],
}


def applies(method, task, aware):
    if method in ADULT_ONLY and task != "adult":
        return False
    if (method, task) == ("OxonFair", "drug"):  # on which it raises an error of its own
        return False
    if method.startswith(("EG", "OxonFair")):
        return not aware and task not in tasks.REGRESSION
    return aware or not method.startswith("Post")


def sweep(method, task, aware, seeds):
    """Return the mean test score, gap and KS of each setting."""
    regression, (adapter, options) = task in tasks.REGRESSION, METHODS[method]
    if adapter == "post":
        adapter = "barycenter" if regression else "threshold_optimizer"
    frontier = import_module(f"benchmarks.peers.{adapter}").frontier
    print(f"{task}, {'aware' if aware else 'blind'}: {method}", file=sys.stderr, flush=True)
    points = []
    for split in tasks.splits(task, seeds):
        if adapter == "ours":
            train, test = (r._replace(X=r.X.assign(group=r.group)) if aware else r for r in split)
        else:
            train, test = tasks.encode(*split, aware=aware)
        points.append([measured(test, *k) for k in frontier(train, test, regression, **options)])
    return dict(zip(("score", "gap", "KS"), np.mean(points, axis=0).T, strict=True))


def measured(test, scores, decisions):
    gap, ks = (
        np.nan
        if values is None
        else kolmogorov_unfairness(None, values, sensitive_features=test.group)
        for values in (decisions, scores)
    )
    return r2_score(test.y, scores) if decisions is None else np.mean(decisions == test.y), gap, ks


def cell(curve, measure, budget):
    if np.isnan(curve[measure]).all():
        return "no scores"
    best = score_at_budget(curve[measure], curve["score"], budget)
    return f"misses ({curve[measure].min():.3f})" if np.isnan(best) else f"{best:.3f}"


def bold_best(cells):
    best = max((c for c in cells.values() if c[0].isdigit()), default=None)
    return {m: f"**{c}**" if c == best else c for m, c in cells.items()}


def draw(ax, curves, measure, budget):
    """Draw each method's frontier, and return its line."""
    ax.axvline(budget, color="0.6", linestyle="--")
    lines = {}
    for m, curve in curves.items():
        order, color = np.argsort(curve[measure]), f"C{list(METHODS).index(m)}"
        (lines[m],) = ax.plot(curve[measure][order], curve["score"][order], ".-", color=color)
    return lines


def run(output):
    methods = [m for m in METHODS if not (output.quick and m in SLOW)]
    seeds = range(1 if output.quick else 5)
    figure, axes = plt.subplots(3, 4, figsize=(15, 10), layout="constrained")
    panels, lines = iter(axes.flat), {}
    swept = cache(sweep)  # Adult has a row for each of two measures
    for aware, rows in ROWS.items():
        setting, table = "aware" if aware else "blind", []
        for task, measure, budget in rows:
            if output.quick and task not in ("compas", "crime_reg"):
                continue
            curves = {m: swept(m, task, aware, seeds) for m in methods if applies(m, task, aware)}
            title = f"{task}, {setting}"
            score = "R²" if task in tasks.REGRESSION else "accuracy"
            cells = bold_best({m: cell(curve, measure, budget) for m, curve in curves.items()})
            name = f"{task}, {score} at {measure} {budget:.2f}"
            table.append({"Task": name, **cells})

            ax = next(panels)
            ax.set(title=title, xlabel=f"Test {measure}", ylabel=f"Test {score}")
            lines |= draw(ax, curves, measure, budget)
        output.table(setting, table)
    for ax in panels:
        ax.remove()
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
    output.figure("tradeoff", figure)
