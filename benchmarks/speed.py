"""Speed, as ratios between contenders that take turns in one process."""

import subprocess
import sys
import warnings
from functools import partial

import jax
import lightgbm
import numpy as np
from scipy import special, stats
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier

from benchmarks import tasks, verdicts
from benchmarks.measure import race, timed
from benchmarks.peers import exponentiated_gradient, ours
from fairipm import (
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
    Grouping,
    fairness_path,
    metrics,
)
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


def row(ours, theirs, our_value, their_value, unit, digits=0):
    return {
        "First": ours,
        "Second": theirs,
        "First takes": f"{our_value:,.{digits}f} {unit}",
        "Second takes": f"{their_value:,.{digits}f} {unit}",
        "First over second": f"{our_value / their_value:.3g}",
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
            "mlp": partial(mlp.fit, X.astype(np.float32), y),
        }
        if size == 256:
            contenders["path"] = partial(
                fairness_path, fair, X, y, sensitive_features=group, fairness_weights=16
            )
            square = jax.numpy.ones((2048, 2048))
            contenders["peak"] = lambda a=square: (a @ a).block_until_ready()
        seconds = race(contenders, repeats)
        ns = {name: value * unit for name, value in seconds.items()}
        one, path = f"A network's fit, batch {size}", "One model of a path of 16, batch 256"
        yield row(one, "`MLPClassifier` on float32", ns["fair"], ns["mlp"], "ns")
        if size == 256:
            # Two products for the first layer and three for the second, at 2 operations a weight.
            operations = 2 * 32 * (2 * X.shape[1] + 3)
            at_peak = operations * seconds["peak"] * 1e9 / (2 * 2048**3)
            yield row(one, "Its matrix products at peak rate", ns["fair"], at_peak, "ns")
            yield row(path, "`MLPClassifier` on float32", ns["path"] / 16, ns["mlp"], "ns")


def penalty_cost(train, n_epochs, repeats):
    X, y, group = train.X, train.y, train.group
    for size in 4, 32, 256, 2048:
        n = max(1, n_epochs * min(size, 256) // 256)
        free, fair = (
            FairClassifier(w, batch_size=size, max_iter=n, random_state=0) for w in (0, 1)
        )
        contenders = {
            0: partial(free.fit, X, y),
            1: partial(fair.fit, X, y, sensitive_features=group),
        }
        without, penalised = (s * 1e9 / (n * len(y)) for s in race(contenders, repeats).values())
        yield row(f"A network's fit, batch {size}", "With no penalty", penalised, without, "ns")


def sparse_path(quick):
    ((train, test),) = tasks.splits("census")
    train, _ = tasks.encode(train.take(slice(2000 if quick else None)), test, sparse=True)
    model = FairRegressor(max_iter=1 if quick else 5, random_state=0)
    options = {"sensitive_features": train.group, "fairness_weights": 16}
    forms = train.X, train.X.toarray().astype(np.float32)
    paths = {k: partial(fairness_path, model, X, train.y, **options) for k, X in enumerate(forms)}
    names = "A path on census, one-hot and sparse", "The same matrix, dense"
    yield row(*names, *race(paths, 1 if quick else 3).values(), "s", 2)


def log_loss_by_hand(y, raw):
    proba = special.expit(raw)
    return proba - y, proba * (1 - proba)


def boosting(task, quick, repeats, one_hot=False):
    """All get categories as categoricals, and grow the same number and size of trees."""
    train = tasks.splits(task)[0][0].take(slice(2000 if quick else None))
    X = train.X.astype(dict.fromkeys(train.X.select_dtypes(exclude="number"), "category"))
    if one_hot:
        X = tasks.make_encoder().fit_transform(train.X)
    regression = task in tasks.REGRESSION
    size = {"max_iter": 150, "max_leaf_nodes": 16, "learning_rate": 0.1}
    peer = (lightgbm.LGBMRegressor if regression else lightgbm.LGBMClassifier)(
        n_estimators=150, num_leaves=16, verbose=-1
    )
    contenders = {"peer": partial(peer.fit, X, train.y)}
    if not regression:
        by_hand = clone(peer).set_params(objective=log_loss_by_hand)
        contenders["by hand"] = partial(by_hand.fit, X, train.y)
    for smooth in False, True:
        model = ours.estimator(regression, True, fairness_weight=3, smooth_groups=smooth, **size)
        contenders[smooth] = partial(model.fit, X, train.y, sensitive_features=train.group)
    seconds = race(contenders, repeats)
    for smooth in False, True:
        name = f"Boosting on {'one-hot ' * one_hot}{task}, `smooth_groups={smooth}`"
        yield row(name, "LightGBM's own objective", seconds[smooth], seconds["peer"], "s", 2)
        if not (regression or smooth or one_hot):
            other = "LightGBM with a log loss written in NumPy"
            yield row(name, other, seconds[smooth], seconds["by hand"], "s", 2)


def budget_search():
    ((train, test),) = tasks.splits("adult")
    search = FairSearchCV(ours.estimator(False, True), max_unfairness=0.05)
    points = exponentiated_gradient.frontier(*tasks.encode(train, test), False, True, [0.03])
    yield row(
        "`FairSearchCV` over boosting on adult",
        "One fit of `ExponentiatedGradient` with trees",
        timed(partial(search.fit, train.X, train.y, sensitive_features=train.group)),
        timed(partial(list, points)),
        "s",
        1,
    )


def to_a_budget(repeats):
    """The four-fifths rule by sex and race on adult, with the top 10% to 30% selected."""
    ((train, _),) = tasks.splits("adult_sex_white")
    rule = metrics.make_fairness_scorer("ratio", selection_rate=(0.1, 0.3))
    by_weight = ours.estimator(False, True, fairness_weight=3, grouping=Grouping("separate"))
    by_budget = clone(by_weight).set_params(fairness_weight=1.0, max_unfairness=0.2, metric=rule)

    def fit(model):
        return partial(model.fit, train.X, train.y, sensitive_features=train.group)

    seconds = race({0: fit(by_budget), 1: fit(by_weight)}, repeats)
    yield row("A boosted fit to a budget", "A fit at one λ", *seconds.values(), "s", 2)
    searches = [
        FairSearchCV(by_budget, scoring="roc_auc"),
        FairSearchCV(by_weight, max_unfairness=0.2, metric=rule, scoring="roc_auc"),
    ]
    seconds = [timed(fit(search)) for search in searches]
    budgets, weights = (len(search.cv_results_["params"]) for search in searches)
    yield row(
        f"A search of {budgets} budgets", f"A search of {weights} values of λ", *seconds, "s", 1
    )


def network_search(train):
    model, groups = FairClassifier(random_state=0), {"sensitive_features": train.group}
    search = FairSearchCV(model, max_unfairness=0.05)
    contenders = {
        0: partial(search.fit, train.X, train.y, **groups),
        1: partial(fairness_path, model, train.X, train.y, fairness_weights=8, **groups),
    }
    names = "`FairSearchCV` over a network on adult", "A path of 8 on all rows"
    yield row(*names, *race(contenders, 1).values(), "s", 1)


def finish(repeats):
    train, _ = tasks.encode(*tasks.splits("motor")[0])
    options = {"sensitive_features": train.group, "sample_weight": train.weight}
    model = FairRegressor(10, loss="poisson", hidden_layer_sizes=(), random_state=0)
    contenders = {
        solver: partial(clone(model).set_params(solver=solver).fit, train.X, train.y, **options)
        for solver in ("auto", "adam")
    }
    names = "A finished linear fit on motor", "Its SGD alone"
    yield row(*names, *race(contenders, repeats).values(), "s", 2)


def many_comparisons(train, repeats):
    rng, n_rows = np.random.default_rng(0), len(train.y)
    attributes = np.column_stack([train.group, rng.integers(2, size=(n_rows, 9))])
    for kind, trees in ("A network", False), ("Boosting", True):
        model = ours.estimator(False, trees, fairness_weight=3, grouping=Grouping("separate"))
        fit = partial(model.fit, train.X, train.y, sensitive_features=train.group)
        contenders = {
            "one": fit,
            "500 control levels": partial(fit, control_features=rng.integers(500, size=n_rows)),
            "ten attributes": partial(fit, sensitive_features=attributes),
        }
        with warnings.catch_warnings(action="ignore", category=FairnessWarning):  # of small cells
            seconds = race(contenders, repeats)
        plain = seconds.pop("one")
        for name, value in seconds.items():
            yield row(f"{kind} on adult, {name}", "One attribute alone", value, plain, "s", 2)


def cold_start(repeats):
    runs = [subprocess.check_output([sys.executable, "-c", COLD_START]) for _ in range(repeats)]
    imports, _, first, second = np.median(
        np.diff([list(map(float, r.split())) for r in runs]), axis=0
    )
    yield row(
        "A network's first small fit", "Importing JAX and scikit-learn", first, imports, "s", 2
    )
    yield row("A network's second small fit, on other rows", "Its first", second, first, "s", 2)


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
        name = f"`{metric.__name__}`, {n_rows:,} scores"
        yield row(name, f"SciPy's `{peer.__name__}`", *milliseconds, "ms")


def reports(quick):
    large, small, many = (2000, 1000, 10) if quick else (100_000, 20_000, 200)
    rng, repeats = np.random.default_rng(0), 1 if quick else 3

    def call(function, n_rows, n_groups):
        groups = rng.integers(n_groups, size=n_rows)
        return partial(function, None, rng.random(n_rows), sensitive_features=groups)

    metric = call(metrics.kolmogorov_unfairness, large, 2)
    report = partial(call, metrics.unfairness_report)
    seconds = race({0: report(large, 2), 1: lambda: [metric() for _ in range(400)]}, repeats)
    names = f"`unfairness_report`, {large:,} rows", "400 calls of `kolmogorov_unfairness`"
    yield row(*names, *seconds.values(), "s", 2)
    seconds = race({0: report(small, many), 1: report(small, 2)}, repeats)
    names = f"`unfairness_report`, {small:,} rows in {many} groups", "In 2 groups"
    yield row(*names, *seconds.values(), "s", 2)
    if not quick:
        names = "An audit page with every section, 1,000,000 rows", "100,000 rows"
        yield row(*names, verdicts.page_seconds(10**6), verdicts.page_seconds(10**5), "s", 1)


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
        "A stream's row, batch 4", "Eager PyTorch", seconds[0] * 10, seconds[1] * 100, "µs", 2
    )


def run(output):
    train, _ = tasks.encode(*tasks.splits("adult")[0])
    n_epochs, repeats = (1, 1) if output.quick else (36, 7)
    if output.quick:
        train = train.take(slice(2048))
    rows = [
        *epochs(train, n_epochs, repeats),
        *penalty_cost(train, n_epochs, repeats),
        *sparse_path(output.quick),
        *boosting("adult", output.quick, repeats),
        *([] if output.quick else boosting("adult", False, repeats, one_hot=True)),
        *([] if output.quick else boosting("census", False, 3)),
        *([] if output.quick else [*to_a_budget(3), *network_search(train), *finish(3)]),
        *([] if output.quick else [*budget_search(), *many_comparisons(train, 3)]),
        *cold_start(repeats),
        *distances(10**4 if output.quick else 10**6, 2 * repeats),
        *([] if output.quick else streams(repeats)),
        *reports(output.quick),
    ]
    output.table("speed", rows, timed=True)
