"""Two results of *Metrizing Fairness*, through the public API alone."""

import matplotlib.pyplot as plt
import numpy as np


def panels(count):
    return plt.subplots(1, count, figsize=(5 * count, 3.8), layout="constrained")


def band(ax, x, runs, label, **style):
    """Draw the mean over seeds, which is the first axis of `runs`, and one deviation around it."""
    mean, deviation = np.mean(runs, axis=0), np.std(runs, axis=0)
    (line,) = ax.plot(x, mean, label=label, **style)
    ax.fill_between(x, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.2)


def spread(runs, digits=3):
    return f"{np.mean(runs):.{digits}f} ± {np.std(runs):.{digits}f}"


def lambda_axis(ax):
    ax.set_xscale("symlog", linthresh=0.1)
    ax.set(xlabel="λ", xlim=(0, None))
