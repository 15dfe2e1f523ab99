"""Parity is free when the best predictor has it, and gains accuracy when the labels are biased."""

import numpy as np

from benchmarks.paper import band, lambda_axis, panels, spread
from fairipm import FairRegressor, fairness_path
from fairipm.datasets import make_biased_labels

WEIGHTS = [0, 0.1, 0.3, 1, 3, 10]


def errors(bias, seed, X_test, truth):
    X, y, group = make_biased_labels(10_000, bias=bias, random_state=seed)
    path = fairness_path(
        FairRegressor(random_state=seed), X, y, sensitive_features=group, fairness_weights=WEIGHTS
    )
    return [np.mean((model.predict(X_test) - truth) ** 2) for model in path]


def run(output):
    X_test, truth, _ = make_biased_labels(100_000, bias=0, random_state=100)
    figure, ax = panels(1)
    rows = []
    for bias, name in (0.4, "Shifted by ±0.4"), (0, "Unbiased"):
        runs = np.array([errors(bias, s, X_test, truth) for s in range(1 if output.quick else 10)])
        band(ax, WEIGHTS, runs, name)
        rows.append(
            {"Training labels": name} | {f"λ = {WEIGHTS[k]}": spread(runs[:, k]) for k in (0, 3, 5)}
        )
    ax.axhline(0.09, color="black", linestyle=":", label="Noise level")
    lambda_axis(ax)
    ax.set_ylabel("Squared error against the true labels")
    ax.legend(title="Training labels")
    output.figure("biased_labels", figure)
    output.table("biased-labels", rows)
