"""Parity can cost accuracy: the risk rises from 1/24 to 1/16."""

import matplotlib.pyplot as plt
import numpy as np

from fairipm import FairRegressor, fairness_path
from fairipm.datasets import make_hiring

WEIGHTS = [0, 0.1, 0.3, 1, 3, 10, 30, 100]
GRID = np.linspace(0, 1, 51)


def band(ax, x, runs, label, **style):
    """Draw the mean over seeds, which is the first axis of `runs`, and one deviation around it."""
    mean, deviation = np.mean(runs, axis=0), np.std(runs, axis=0)
    (line,) = ax.plot(x, mean, label=label, **style)
    ax.fill_between(x, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.2)


def spread(runs, digits=3):
    return f"{np.mean(runs):.{digits}f} ± {np.std(runs):.{digits}f}"


def run(output):
    X_test, y_test, _ = make_hiring(200_000, random_state=100)
    risks, distances, curves = [], [], []
    for seed in range(1 if output.quick else 10):
        X, y, group = make_hiring(20_000, random_state=seed)
        path = fairness_path(
            FairRegressor(random_state=seed),
            X,
            y,
            sensitive_features=group,
            fairness_weights=WEIGHTS,
        )
        predictions = np.array([model.predict(X_test) for model in path])
        risks.append(((predictions - y_test) ** 2).mean(axis=1))
        distances.append(np.abs(predictions - (0.25 + X_test[:, 0] / 2)).mean(axis=1))
        curves.append(
            [[path[k].predict(np.c_[GRID, 0 * GRID + g]) for g in (0, 1)] for k in (0, -1)]
        )

    figure, (left, *others) = plt.subplots(1, 3, figsize=(15, 3.8), layout="constrained")
    band(left, WEIGHTS, risks, "Test risk")
    for level, style in (24, ":"), (16, "--"):
        left.axhline(1 / level, color="black", linestyle=style, label=f"1/{level}")
    left.set_xscale("symlog", linthresh=0.1)
    left.set(xlabel="λ", xlim=(0, None), ylabel="Mean squared error")
    for k, ax in enumerate(others):
        for g in 0, 1:
            band(ax, GRID, np.array(curves)[:, k, g], f"Group {g}")
        ax.set(title=f"λ = {WEIGHTS[-k]}", xlabel="X1", ylabel="Prediction", ylim=(0, 1))
    others[1].plot(GRID, 0.25 + GRID / 2, "k--", label="1/4 + X1/2")
    for ax in figure.axes:
        ax.legend()
    output.figure("hiring", figure)
    columns = {"Test risk": np.array(risks), "Mean distance from `1/4 + X1/2`": np.array(distances)}
    rows = [
        {"λ": WEIGHTS[k]} | {n: spread(c[:, k], 4) for n, c in columns.items()} for k in (0, 5, 7)
    ]
    output.table("hiring", rows)
