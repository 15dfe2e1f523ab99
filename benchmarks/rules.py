"""The trade-off under the comparisons that real rules name, and on the three larger tasks."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.metrics import d2_tweedie_score, roc_auc_score

from benchmarks import tasks
from benchmarks.measure import score_at_budget
from benchmarks.peers import ours
from fairipm import Grouping, fairness_path
from fairipm.metrics import make_fairness_scorer

SEPARATE = {"grouping": Grouping("separate")}
RATIO = {"metric": "ratio", "selection_rate": (0.3, 0.9), "favorable": "low"}


def known_for_a_tenth(group):
    return np.where(np.random.default_rng(0).random(len(group)) < 0.1, group, np.nan)


def proxy(group, auc=0.85):
    """Return calibrated probabilities from a noisy signal that depends on the group alone."""
    shift = np.sqrt(2) * stats.norm.ppf(auc)
    signal = shift * group + np.random.default_rng(0).normal(size=len(group))
    p = special.expit(shift * (signal - shift / 2) + special.logit(group.mean()))
    return pd.DataFrame({"women": 1 - p, "men": p})


def own_score(model, rows):
    return model.score(rows.X, rows.y)


def auc(model, rows):
    return roc_auc_score(rows.y, model.predict_proba(rows.X)[:, 1])


def poisson_d2(model, rows):
    return d2_tweedie_score(rows.y, model.predict(rows.X), sample_weight=rows.weight, power=1)


class Case(NamedTuple):
    task: str
    budget: float
    params: dict = {}  # of the estimator
    measure: dict = {}  # of the scorer, which always gets the true groups
    score: Callable = own_score
    seen: Callable = lambda group: group  # what training knows of the groups
    controlled: bool = False


ODDS = {"criterion": "equalized_odds"}
CASES = {
    "adult, accuracy at an equalized-odds KS of 0.06": Case("adult", 0.06, ODDS, ODDS),
    "adult, accuracy at KS 0.05 for sex and for race": Case(
        "adult_sex_white", 0.05, SEPARATE, SEPARATE
    ),
    "adult, sex known for a tenth, accuracy at a true KS of 0.05": Case(
        "adult", 0.05, {"grouping": Grouping(missing="ignore")}, seen=known_for_a_tenth
    ),
    "adult, a proxy of AUC 0.85 for sex, accuracy at a true KS of 0.05": Case(
        "adult", 0.05, {"grouping": Grouping({"sex": {"women": 0, "men": 1}})}, seen=proxy
    ),
    "credit, AUC at a ratio of 0.8 at approval rates of 30% to 90%": Case(
        "credit", 0.2, SEPARATE, SEPARATE | RATIO, auc
    ),
    "motor, Poisson D² at KS 0.05": Case("motor", 0.05, {"loss": "poisson"}, score=poisson_d2),
    "census, R² at KS 0.05": Case("census", 0.05),
    "census, R² at a mean KS of 0.07 within occupations": Case(
        "census", 0.07, {}, {"grouping": Grouping(over_controls="mean")}, controlled=True
    ),
}


def sweep(case, train, test, trees, fairness_weights):
    """Return the test unfairness and score of each model on the path."""
    model = ours.estimator(case.task in tasks.REGRESSION, trees, **case.params)
    if not trees:
        train, test = tasks.encode(train, test, sparse=case.task == "census")

    def metadata(rows, groups):
        control = rows.control if case.controlled else None
        return {
            "sensitive_features": groups,
            "sample_weight": rows.weight,
            "control_features": control,
        }

    seen = metadata(train, case.seen(train.group))
    path = fairness_path(model, train.X, train.y, fairness_weights=fairness_weights, **seen)
    scorer = make_fairness_scorer(**{"grouping": Grouping()} | case.measure)
    unfairness = [-scorer(each, test.X, test.y, **metadata(test, test.group)) for each in path]
    return np.array(unfairness), np.array([case.score(each, test) for each in path])


def run(output):
    rows = []
    for name, case in CASES.items():
        print(name, file=sys.stderr, flush=True)
        ((train, test),) = tasks.splits(case.task)
        if output.quick:
            train, test = train.take(slice(3000)), test.take(slice(3000))
        row = {"Task": name}
        for column, trees in ("Boosting", True), ("Network", False):
            if output.quick and not trees:
                continue
            unfairness, score = sweep(case, train, test, trees, 2 if output.quick else 16)
            row.setdefault("Boosting, no penalty", f"{score[0]:.3f} at {unfairness[0]:.2f}")
            best = score_at_budget(unfairness, score, case.budget)
            row[column] = f"misses ({unfairness.min():.3f})" if np.isnan(best) else f"{best:.3f}"
        rows.append(row)
    output.table("rules", rows)
