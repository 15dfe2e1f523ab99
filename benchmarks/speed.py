"""Speed, as ratios between contenders that take turns in one process."""

import cProfile
import tempfile
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier

from benchmarks import tasks
from benchmarks.measure import race, timed
from benchmarks.peers import exponentiated_gradient, ours
from fairipm import FairBoostingClassifier, FairClassifier, FairSearchCV, Grouping
from fairipm._objective.losses import CrossEntropy
from fairipm._objective.penalty import Penalty
from fairipm._train.trees import backend
from fairipm._train.trees.context import TreeContext
from fairipm.audit import AuditReport
from fairipm.metrics import make_fairness_scorer

RULE = {
    "max_unfairness": 0.2,
    "metric": make_fairness_scorer("ratio", selection_rate=(0.1, 0.3)),
    "grouping": Grouping("separate"),
}


def same_trees(train):
    """Return two functions that fit trees of one size: LightGBM's own, and ours by λ."""
    X = train.X.astype(dict.fromkeys(train.X.select_dtypes(exclude="number"), "category"))
    sex = train.group["sex"].astype("category")
    plain = lightgbm.LGBMClassifier(n_estimators=150, num_leaves=16, verbose=-1)
    sizes = {"max_iter": 150, "max_leaf_nodes": 16, "learning_rate": 0.1}
    fair = ours.estimator(False, True, fairness_weight=3, smooth_groups=False, **sizes)
    return partial(plain.fit, X, train.y), partial(fair.fit, X, train.y, sensitive_features=sex)


def waiting(quick):
    """What a user waits for, in units of one plain LightGBM fit."""
    train, test = (
        k.take(slice(3000 if quick else None)) for k in tasks.splits("adult_sex_white")[0]
    )
    plain, by_weight = same_trees(train)
    trees = ours.estimator(False, True, **RULE)
    card = ours.estimator(False, False, hidden_layer_sizes=(), max_bins=8, **RULE)
    old = ours.estimator(False, True, fairness_weight=0).fit(train.X, train.y)

    def fit(model):
        return partial(model.fit, train.X, train.y, sensitive_features=train.group)

    def page():
        options = {"sensitive_features": test.group, "baseline": old}
        with tempfile.TemporaryDirectory() as folder:
            AuditReport.from_estimator(trees, test.X, test.y, **options).save(Path(folder, "page"))

    contenders = {
        "LightGBM, 150 trees of 16 leaves": plain,
        "The same trees by λ, by sex, `smooth_groups=False`": by_weight,
        "Boosted trees, to the rule": fit(trees),
        "A scorecard, to the rule": fit(card),
        "The default MLP, to the rule": fit(ours.estimator(False, False, **RULE)),
        "The default search around the trees": fit(FairSearchCV(trees)),
        "A scorecard's search for the fairest within 0.01 of AUC": fit(
            FairSearchCV(card, max_score_loss=0.01, scoring="roc_auc")
        ),
        "The audit page of the test rows, with a baseline": page,
    }
    seconds = race(dict(list(contenders.items())[: 3 if quick else None]), 1 if quick else 3)
    if not quick:
        points = exponentiated_gradient.frontier(
            *tasks.encode(*tasks.splits("adult")[0]), False, True, [0.03]
        )
        seconds["fairlearn's `ExponentiatedGradient` with trees, by sex"] = timed(
            partial(list, points)
        )
    unit = next(iter(seconds.values()))
    return [
        {"Job": k, "Seconds": f"{v:.2f}", "Units": f"{v / unit:.1f}"} for k, v in seconds.items()
    ]


# The functions whose time makes up a boosted fit by λ.
STAGES = {
    "LightGBM bins the columns and grows the trees": [backend.make_dataset, backend.Grower.grow],
    "Their output is read back": [backend.Grower.output],
    "The loss and its derivatives": [CrossEntropy.expand],
    "The penalty and its slopes": [Penalty.__call__],
    "The trees are rewritten as a plain LightGBM model": [TreeContext.attributes],
}


def stages(quick):
    """Where the time of a boosted fit by λ goes, in units of LightGBM's own fit."""
    train = tasks.splits("adult_sex_white")[0][0].take(slice(3000 if quick else None))
    plain, by_weight = same_trees(train)
    n_fits = 1 if quick else 7
    unit = race({"plain": plain}, n_fits)["plain"]
    with cProfile.Profile() as profile:
        total = sum(timed(by_weight) for _ in range(n_fits))
    by_code = {entry.code: entry.totaltime for entry in profile.getstats()}
    seconds = {
        name: sum(by_code[function.__code__] for function in functions)
        for name, functions in STAGES.items()
    }
    seconds["Everything else, such as reading the table"] = total - sum(seconds.values())
    return [{"Stage": k, "Units": f"{each / n_fits / unit:.2f}"} for k, each in seconds.items()]


def epochs(quick):
    """Whole calls to `fit`, validation included, in nanoseconds a row and epoch."""
    train, _ = tasks.encode(*tasks.splits("adult")[0])
    X, y, group, *_ = train.take(slice(2048 if quick else None))
    n_epochs = 1 if quick else 36
    for size in 128, 256:
        fair = FairClassifier(batch_size=size, max_iter=n_epochs, random_state=0)
        mlp = MLPClassifier((32,), batch_size=size, max_iter=n_epochs, n_iter_no_change=n_epochs)
        contenders = {
            "`FairClassifier`, ns": partial(fair.fit, X, y, sensitive_features=group),
            "The same with no penalty, ns": partial(
                clone(fair).set_params(fairness_weight=0).fit, X, y
            ),
            "`MLPClassifier`, ns": partial(mlp.fit, X.astype(np.float32), y),
        }
        seconds = race(contenders, 1 if quick else 5)
        own, _, theirs = seconds.values()
        times = {name: f"{1e9 * each / (len(y) * n_epochs):,.0f}" for name, each in seconds.items()}
        yield {"Batch": size, **times, "Times as fast": f"{theirs / own:.1f}"}


def one_row(quick):
    """Milliseconds to predict one row of ten text columns, by their number of levels."""
    rng = np.random.default_rng(0)
    n_rows = 1000 if quick else 30_000
    for n_levels in [50] if quick else [50, 5000]:
        codes = pd.DataFrame(rng.integers(n_levels, size=(n_rows, 10))).add_prefix("column ")
        X = codes.map("level {}".format)
        y = rng.random(n_rows) < 0.5
        models = {
            "Trees, ms": FairBoostingClassifier(0, max_iter=20),
            "MLP, ms": FairClassifier(0, max_iter=1, batch_size=2048),
        }
        seconds = race({k: partial(m.fit(X, y).predict, X[:1]) for k, m in models.items()}, 21)
        yield {"Levels": f"{n_levels:,}", **{k: f"{1000 * v:.1f}" for k, v in seconds.items()}}


def page_seconds(n_rows):
    """Time a page with every section, for boosted trees on 20 columns."""
    rng = np.random.default_rng(0)
    people = pd.DataFrame(
        {"sex": rng.integers(2, size=n_rows), "age": rng.integers(4, size=n_rows)}
    )
    X = rng.normal(size=(n_rows, 20)) + 0.2 * people[["sex"]].to_numpy()
    y = X[:, :3].sum(axis=1) + rng.logistic(size=n_rows) > 0
    old, new = (
        FairBoostingClassifier(weight, grouping=Grouping("separate"), random_state=0).fit(
            X[:30_000], y[:30_000], sensitive_features=people[:30_000]
        )
        for weight in (0, 3)
    )
    options = {"baseline": old, "period": np.arange(n_rows) % 12, "max_unfairness": 0.1}
    return timed(
        lambda: AuditReport.from_estimator(
            new, X, y, sensitive_features=people, **options
        )._repr_html_()
    )


def run(output):
    output.table("waiting", waiting(output.quick), timed=True)
    output.table("stages", stages(output.quick))
    output.table("epochs", list(epochs(output.quick)))
    output.table("one row", list(one_row(output.quick)))
    sizes = [] if output.quick else [10**5, 10**6]
    output.table("page", [{"Rows": f"{n:,}", "Seconds": f"{page_seconds(n):.0f}"} for n in sizes])
