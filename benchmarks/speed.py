"""Speed, as ratios between contenders that take turns in one process."""

import subprocess
import sys
from functools import partial

import jax
import numpy as np
from scipy import stats
from sklearn.neural_network import MLPClassifier

from benchmarks import tasks
from benchmarks.measure import race, timed
from benchmarks.peers import exponentiated_gradient, ours
from fairipm import FairClassifier, FairRegressor, fairness_path, metrics
from fairipm.datasets import make_max_affine

COLD_START = """
import time
clock = [time.perf_counter()]
import jax, sklearn
clock.append(time.perf_counter())
import fairipm
X, y, group = fairipm.datasets.make_hiring(500, random_state=0)
for n_rows in 0, 500, 400:
    if n_rows:
        fairipm.FairRegressor().fit(X[:n_rows], y[:n_rows], sensitive_features=group[:n_rows])
    clock.append(time.perf_counter())
print(*clock)
"""


def row(what, our_value, their_value, unit, target, digits=0):
    """A comparison in which smaller is better, and `target` is the least ratio wanted."""
    ratio = their_value / our_value
    return {
        "Comparison": what,
        "fairipm": f"{our_value:,.{digits}f} {unit}",
        "Other": f"{their_value:,.{digits}f} {unit}",
        "Speed-up": f"{ratio:.2f}",
        "Target": ""
        if target is None
        else f"{target:.2g}" + ("" if ratio >= target else ", **missed**"),
    }


def epochs(train, n_epochs, repeats):
    """Whole calls to `fit`, validation included, in nanoseconds a row, epoch and model."""
    X, y, group = train.X, train.y, train.group
    unit = 1e9 / (len(y) * n_epochs)
    for size in 128, 256, 2048:
        fair = FairClassifier(batch_size=size, max_iter=n_epochs, random_state=0)
        mlp = MLPClassifier((32,), batch_size=size, max_iter=n_epochs, n_iter_no_change=n_epochs)
        contenders = {
            "fair": partial(fair.fit, X, y, sensitive_features=group),
            "mlp": partial(mlp.fit, X, y),
            "mlp32": partial(mlp.fit, X.astype(np.float32), y),
        }
        if size == 256:
            contenders["path"] = partial(
                fairness_path, fair, X, y, sensitive_features=group, fairness_weights=16
            )
            square = jax.numpy.ones((2048, 2048))
            contenders["peak"] = lambda a=square: (a @ a).block_until_ready()
        seconds = race(contenders, repeats)
        ns = {name: value * unit for name, value in seconds.items()}
        yield row(f"One fit, batch {size}: `MLPClassifier`", ns["fair"], ns["mlp"], "ns", 6)
        yield row("The same, with it given float32", ns["fair"], ns["mlp32"], "ns", None)
        if size == 256:
            # Two products for the first layer and three for the second, at 2 operations a weight.
            operations = 2 * 32 * (2 * X.shape[1] + 3)
            at_peak = operations * seconds["peak"] * 1e9 / (2 * 2048**3)
            yield row(
                "Path of 16, batch 256: `MLPClassifier`", ns["path"] / 16, ns["mlp"], "ns", 12
            )
            yield row(
                "The same: its matrix products at peak rate", ns["path"] / 16, at_peak, "ns", 0.5
            )


def penalty_cost(train, n_epochs, repeats):
    X, y, group = train.X, train.y, train.group
    for size in 4, 32, 128, 256, 2048, 16384:
        n = max(1, n_epochs * min(size, 256) // 256)
        free, fair = (
            FairClassifier(w, batch_size=size, max_iter=n, random_state=0) for w in (0, 1)
        )
        contenders = {
            0: partial(free.fit, X, y),
            1: partial(fair.fit, X, y, sensitive_features=group),
        }
        without, penalised = (s * 1e9 / (n * len(y)) for s in race(contenders, repeats).values())
        yield row(f"Batch {size}: fairipm with no penalty", penalised, without, "ns", 1 / 1.3)


def frontiers(train, test, quick):
    jax.clear_caches()
    cold, warm = (timed(lambda: list(ours.frontier(train, test, False))) for _ in range(2))
    yield row("An Adult frontier, compiled: its first run", warm, cold, "s", None, 2)
    for trees, target in [] if quick else [(False, 10), (True, 80)]:
        points = exponentiated_gradient.frontier(train, test, False, trees, bounds=[0.03])
        name = f"A point of that first run: EG, {'trees' if trees else 'linear'}"
        yield row(name, cold / 16, timed(partial(list, points)), "s", target, 2)


def cold_start(repeats):
    runs = [subprocess.check_output([sys.executable, "-c", COLD_START]) for _ in range(repeats)]
    imports, _, first, second = np.median(
        np.diff([list(map(float, r.split())) for r in runs]), axis=0
    )
    yield row("First small fit: importing JAX and scikit-learn", first, imports, "s", 1, 2)
    yield row("Second small fit, on other rows: the first", second, first, "s", None, 2)


def distances(n_rows, repeats):
    rng = np.random.default_rng(0)
    scores, group = rng.normal(size=n_rows), rng.integers(2, size=n_rows)
    a, b = scores[group == 0], scores[group == 1]
    for metric, peer in [
        (metrics.kolmogorov_unfairness, stats.ks_2samp),
        (metrics.wasserstein_unfairness, stats.wasserstein_distance),
        (metrics.kernel_unfairness, stats.energy_distance),
    ]:
        contenders = {
            0: partial(metric, None, scores, sensitive_features=group),
            1: partial(peer, a, b),
        }
        milliseconds = (1e3 * s for s in race(contenders, repeats).values())
        yield row(f"{n_rows:,} scores: SciPy's `{peer.__name__}`", *milliseconds, "ms", 1)


def streams(repeats):
    from benchmarks.peers import eager_torch

    X, y, group = make_max_affine(100_000, random_state=0)

    def compiled():
        model = FairRegressor(
            2, hidden_layer_sizes=(20,), batch_size=4, learning_rate=0.01, standardize=False
        )
        for rows in np.split(np.arange(len(y)), 10):
            model.partial_fit(X[rows], y[rows], sensitive_features=group[rows])

    eager = partial(eager_torch.stream, X[:10_000], y[:10_000], group[:10_000], 4, 2, 20)
    seconds = race({0: compiled, 1: eager}, repeats)
    yield row(
        "A stream's row, batch 4: eager PyTorch", seconds[0] * 10, seconds[1] * 100, "µs", 30, 2
    )


def run(output):
    train, test = tasks.encode(*tasks.splits("adult")[0])
    n_epochs, repeats = (1, 1) if output.quick else (36, 7)
    if output.quick:
        train = train.take(slice(2048))
    rows = [
        *epochs(train, n_epochs, repeats),
        *penalty_cost(train, n_epochs, repeats),
        *frontiers(train, test, output.quick),
        *cold_start(repeats),
        *distances(10**4 if output.quick else 10**6, 2 * repeats),
        *([] if output.quick else streams(repeats)),
    ]
    output.table("speed", rows, timed=True)
