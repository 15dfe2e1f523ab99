"""What each reading of membership probabilities measures, when the true gap is known."""

import warnings

import numpy as np
from scipy.special import expit

from benchmarks.coverage import N_RESAMPLES, holds
from fairipm import FairnessWarning, Grouping
from fairipm.metrics import kolmogorov_unfairness, unfairness_report

READINGS = {"linear": "Linear", "weighted": "Weighted", "likeliest": "Most likely group"}


def people(rng, n_rows, score_follows, separation=1.5):
    """Return a target, scores, true groups and calibrated probabilities of a 30% group.

    The proxy sees one clue; a `separation` of 1.5 gives it an AUC of 0.86. If the score follows the
    group, the clue says nothing more about it, as the linear reading assumes. If it follows the
    clue, the group says nothing more about it, as the weighted reading assumes.
    """
    group = rng.random(n_rows) < 0.3
    clue = rng.normal(size=n_rows) + separation * group
    p = expit(np.log(0.3 / 0.7) + separation * (clue - separation / 2))
    cause = group if score_follows == "group" else clue / separation  # the same mean gap
    target = rng.random(n_rows) < expit(0.5 - 0.5 * cause)
    return 1 * target, rng.normal(size=n_rows) + target - 0.8 * cause, group, np.c_[1 - p, p]


def measure(rng, n_rows, reading, world):
    """Return the Kolmogorov gap, its interval, and whether there was a warning."""
    target, scores, _, probabilities = people(rng, n_rows, *world)
    if reading == "likeliest":
        groups = {"sensitive_features": probabilities.argmax(axis=1)}
    else:
        grouping = Grouping({"group": {"a": 0, "b": 1}}, proxy=reading)
        groups = {"sensitive_features": probabilities, "grouping": grouping}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FairnessWarning)
        report = unfairness_report(
            target, scores, **groups, n_resamples=N_RESAMPLES, random_state=rng
        )
    warned = any(each.category is FairnessWarning for each in caught)
    return *report.loc["kolmogorov", ["value", "ci_low", "ci_high"]], warned


def run(output):
    n_runs, n_rows, n_truth = (2, 500, 10**4) if output.quick else (100, 5000, 2 * 10**6)
    cases = [
        ("the score follows the group", ("group",), READINGS),
        ("the score follows the proxy's input", ("clue",), READINGS),
        ("a proxy of AUC 0.53, the score follows the group", ("group", 0.1), ["linear"]),
    ]
    rows, rng = [], np.random.default_rng(0)
    for name, world, readings in cases:
        target, scores, group, _ = people(rng, n_truth, *world)
        truth = kolmogorov_unfairness(target, scores, sensitive_features=group)
        for reading in readings:
            runs = [measure(rng, n_rows, reading, world) for _ in range(n_runs)]
            value, low, high, warned = np.array(runs, dtype=float).T
            rows.append(
                {
                    "Reading and case": f"{READINGS[reading]}: {name}",
                    "True gap": f"{truth:.3f}",
                    "Mean measured gap": f"{value.mean():.3f}",
                    "Coverage of the 95% interval": f"{holds(low, truth, high).mean():.0%}",
                    "Mean width of the interval": f"{(high - low).mean():.2f}",
                    "Warned": f"{warned.mean():.0%}",
                }
            )
    output.table("proxies", rows)
