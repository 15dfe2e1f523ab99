"""On a stream, small unbiased batches converge both fast and well."""

from itertools import product

import numpy as np

from benchmarks.paper import band, panels, spread
from fairipm import FairRegressor
from fairipm.datasets import make_max_affine
from fairipm.metrics import kernel_unfairness

SEEN = np.arange(100, 4001, 100)


def objectives(batch_size, unbiased, standardize, seed):
    """Yield the held-out objective after every hundred rows of one pass."""
    X, y, group = make_max_affine(14_000, random_state=seed)
    model = FairRegressor(
        2,
        hidden_layer_sizes=(20,),
        standardize=standardize,
        alpha=0,
        learning_rate=0.01,
        batch_size=batch_size,
        unbiased=unbiased,
        random_state=seed,
    )
    for rows in np.split(np.arange(4000), len(SEEN)):
        prediction = model.partial_fit(X[rows], y[rows], sensitive_features=group[rows]).predict(
            X[4000:]
        )
        distance = kernel_unfairness(None, prediction, sensitive_features=group[4000:])
        yield np.mean((prediction - y[4000:]) ** 2) + 2 * distance**2


def run(output):
    figure, axes = panels(2)
    rows, seeds = [], range(1 if output.quick else 20)
    for ax, standardize in zip(axes, (False, True), strict=True):
        for size, unbiased in product((4, 50), (True, False)):
            name = f"{size}, {'unbiased' if unbiased else 'biased'}"
            runs = np.array([list(objectives(size, unbiased, standardize, s)) for s in seeds])
            band(ax, SEEN, runs, name, linestyle="-" if unbiased else "--")
            after = {f"After {SEEN[k]:,} rows": spread(runs[:, k], 2) for k in (4, -1)}
            rows.append({"`standardize`": standardize, "Batch": name, **after})
        ax.set(title=f"standardize={standardize}", xlabel="Rows seen", ylim=(0, 2.5))
        ax.set_ylabel("Held-out objective")
        ax.legend(title="Batch")
    output.figure("online", figure)
    output.table("online", rows)
