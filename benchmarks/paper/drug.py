"""On the Drug data, how the batch size affects the biased and the unbiased penalty."""

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import tasks
from benchmarks.paper import band, spread
from fairipm import FairClassifier
from fairipm.metrics import kolmogorov_unfairness

METHODS = {"No penalty": (0, True), "Biased": (10, False), "Unbiased": (10, True)}
PASSES = 150


def trial(data, weight, unbiased, batch_size, seed):
    train, test = tasks.encode(*tasks.split(data, seed), aware=True)
    rows = np.random.default_rng(seed).integers(len(train.y), size=PASSES * len(train.y))
    model = FairClassifier(
        weight,
        hidden_layer_sizes=(16,),
        alpha=0.003,
        batch_size=batch_size,
        unbiased=unbiased,
        random_state=seed,
    )
    model.partial_fit(train.X[rows], train.y[rows], sensitive_features=train.group[rows])
    scores = model.predict_proba(test.X)[:, 1]
    log_loss = -np.log(np.where(test.y, scores, 1 - scores)).mean()
    unfairness = kolmogorov_unfairness(None, scores, sensitive_features=test.group)
    return model.score(test.X, test.y), log_loss, unfairness


def run(output):
    sizes, seeds = ([512], [0]) if output.quick else ([4, 16, 64, 128, 256, 512], range(10))
    figure, axes = plt.subplots(2, 3, figsize=(14, 7), layout="constrained")
    measures, rows = ("Accuracy", "Log loss", "KS"), []
    for substance, row_axes in zip(("heroin", "cannabis"), axes, strict=True):
        data = tasks.drug(substance)
        for name, method in METHODS.items():
            runs = np.array([[trial(data, *method, size, s) for size in sizes] for s in seeds])
            row = {"Label": substance, "Penalty": name}
            for k, (ax, measure) in enumerate(zip(row_axes, measures, strict=True)):
                band(ax, sizes, runs[:, :, k], name, marker=".")
                ax.set(title=substance.title(), xscale="log", xlabel="Batch size", ylabel=measure)
                ax.set_xticks(sizes, sizes)
                row |= {f"{measure}, {sizes[j]}": spread(runs[:, j, k]) for j in (0, -1)}
            rows.append(row)
    axes[0, 0].legend()
    output.figure("drug", figure)
    output.table("drug", rows)
