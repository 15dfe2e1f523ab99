"""Correct one XGBoost model in several ways, so that its decisions keep four fifths."""

import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.frozen import FrozenEstimator
from xgboost import XGBClassifier

from benchmarks import tasks
from benchmarks.peers import plug_in
from fairipm import FairBoostingClassifier, FairClassifier, FairnessWarning
from fairipm.metrics import make_fairness_scorer, ratio_unfairness


def census():
    rows = tasks.census().take(slice(None, None, 4))
    return rows._replace(y=(rows.y > np.quantile(rows.y, 0.7)).astype(int), control=None)


TASKS = {"adult": lambda: tasks.adult("adult.data"), "census": census}


def thirds(rows, seed):
    """Return the rows of the model in use, those of its correction, and those of the test."""
    parts = np.array_split(np.random.default_rng(seed).permutation(len(rows.y)), 3)
    old, train, test = map(rows.take, parts)
    return *tasks.encode(old, train), tasks.encode(old, test)[1]


def decisions(in_use, train, test, quick):
    """Yield each method's name and its decisions for the test rows."""
    yield "The model in use", in_use.predict(test.X) == 1
    chosen = None
    if not quick:
        from benchmarks.peers import oxonfair

        chosen = oxonfair.corrected(in_use, train, test, 0.8)
        yield "OxonFair", chosen

    # OxonFair moves the share that is selected, for accuracy. The others select the same share.
    rate = 0.2 if chosen is None else float(chosen.mean())

    def top(scores):
        return scores > np.quantile(scores, 1 - rate)

    risks = in_use.predict_proba(np.vstack([train.X, test.X]))[:, 1]
    (scores,) = plug_in.frontier(train, test, {"selection_rate": rate}, [0.2], risks)
    yield "The plug-in rule", top(scores)
    rule = {"max_unfairness": 0.2, "metric": make_fairness_scorer("ratio", selection_rate=rate)}
    models = {
        "Trees, `margin=0.01`": FairBoostingClassifier(n_jobs=1, margin=0.01, **rule),
        "Trees": FairBoostingClassifier(n_jobs=1, **rule),
        "Linear": FairClassifier(hidden_layer_sizes=(), **rule),
    }
    for name, model in models.items():
        model.set_params(offset=FrozenEstimator(in_use))
        model.fit(train.X, train.y, sensitive_features=train.group)
        yield name, top(model.decision_function(test.X))


def one_split(task, seed, quick):
    warnings.simplefilter("ignore", FairnessWarning)
    old, train, test = thirds(TASKS[task]().take(slice(4500 if quick else None)), seed)
    in_use = XGBClassifier(n_estimators=150, max_depth=4, learning_rate=0.1, n_jobs=1)
    in_use.fit(old.X, old.y)
    return [
        {
            "Method": name,
            "Accuracy": np.mean(chosen == test.y),
            "Ratio": 1 - ratio_unfairness(None, chosen, sensitive_features=test.group),
            "Selected": chosen.mean(),
        }
        for name, chosen in decisions(in_use, train, test, quick)
    ]


def rows_of(task, quick):
    jobs = (delayed(one_split)(task, seed, quick) for seed in range(1 if quick else 8))
    results = pd.concat(map(pd.DataFrame, Parallel(1 if quick else -1)(jobs)))
    for name, own in results.groupby("Method", sort=False):
        yield {
            "Data": task,
            "Method": name,
            "Selected": f"{own['Selected'].mean():.1%}",
            "Accuracy": f"{own['Accuracy'].mean():.3f}",
            "Ratio": f"{own['Ratio'].mean():.3f}",
            "Splits that keep 0.8": f"{(own['Ratio'] >= 0.8).sum()} of {len(own)}",
        }


def run(output):
    names = list(TASKS)[: 1 if output.quick else None]
    output.table("corrections", [row for name in names for row in rows_of(name, output.quick)])
