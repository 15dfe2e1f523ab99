"""The price of a rule: training to a budget, against a path of λ and against OxonFair."""

import sys
import time
from typing import NamedTuple

import numpy as np
from sklearn.base import clone

from benchmarks import tasks
from benchmarks.measure import score_at_budget
from benchmarks.peers import ours
from benchmarks.rules import auc, own_score, poisson_d2
from benchmarks.tradeoff import measured
from fairipm import Grouping, fairness_path
from fairipm.metrics import make_fairness_scorer

SEPARATE = Grouping("separate")
APPROVAL = make_fairness_scorer("ratio", selection_rate=(0.3, 0.9), favorable="low")
# Of the budget. The test rows differ from the training rows, so some fits land on either side.
FACTORS = [1.3, 1.15, 1, 0.85, 0.7, 0.5]


class Case(NamedTuple):
    task: str
    budget: float
    rule: object
    score: object
    params: dict = {}


CASES = {
    "adult, AUC; ratio 0.8 by sex and race, top 20%": Case(
        "adult_sex_white",
        0.2,
        make_fairness_scorer("ratio", selection_rate=0.2),
        auc,
        {"grouping": SEPARATE},
    ),
    "adult, AUC; the same, top 10% to 30%": Case(
        "adult_sex_white",
        0.2,
        make_fairness_scorer("ratio", selection_rate=(0.1, 0.3)),
        auc,
        {"grouping": SEPARATE},
    ),
    "lending, AUC; ratio 0.8, 30% to 90% approved": Case(
        "lending", 0.2, APPROVAL, auc, {"grouping": SEPARATE}
    ),
    "credit, AUC; the same": Case("credit", 0.2, APPROVAL, auc, {"grouping": SEPARATE}),
    "census, R²; adjusted gap 0.055": Case(
        "census",
        0.055,
        make_fairness_scorer("mean"),
        own_score,
        {"grouping": Grouping(over_controls="adjusted")},
    ),
    "adult, AUC; KS 0.05": Case("adult", 0.05, make_fairness_scorer(), auc),
    "motor, Poisson D²; KS 0.05": Case(
        "motor", 0.05, make_fairness_scorer(), poisson_d2, {"loss": "poisson"}
    ),
}


def metadata(rows):
    return {
        "sensitive_features": rows.group,
        "sample_weight": rows.weight,
        "control_features": rows.control,
    }


def price(case, quick):
    ((train, test),) = tasks.splits(case.task)
    train = train.take(slice(3000 if quick else None))
    model = ours.estimator(case.task in tasks.REGRESSION, True, **case.params)
    grouping = case.params.get("grouping")
    rule = make_fairness_scorer(case.rule.metric, **case.rule.params, grouping=grouping)

    def frontier(models):
        unfairness = [-rule(each, test.X, test.y, **metadata(test)) for each in models]
        return unfairness, [case.score(each, test) for each in models]

    def trained_to(budget):
        fresh = clone(model).set_params(max_unfairness=budget, metric=case.rule, margin=0)
        return fresh.fit(train.X, train.y, **metadata(train))

    n_weights = 2 if quick else 16
    path = fairness_path(model, train.X, train.y, fairness_weights=n_weights, **metadata(train))
    fits = {factor: trained_to(factor * case.budget) for factor in ([1] if quick else FACTORS)}
    unfairness, scores = frontier(path)
    by_weight = score_at_budget(unfairness, scores, case.budget)
    by_budget = score_at_budget(*frontier([path[0], *fits.values()]), case.budget)
    (on_test,), _ = frontier([fits[1]])
    return {
        "No penalty": f"{scores[0]:.3f} at {unfairness[0]:.2f}",
        "λ": f"{by_weight:.3f}",
        "Budget": f"{by_budget:.3f}",
        "Price saved": f"{(by_budget - by_weight) / (scores[0] - by_weight):.0%}",
        "One fit: training / test": f"{np.max(fits[1].training_unfairness_):.3f} / {on_test:.3f}",
    }


def at_one_threshold(quick):
    """Adult, by sex: the selection rates of the decisions may differ by 0.05."""
    ((train, test),) = tasks.splits("adult")
    # A budget at a threshold bounds the ratio of the rates, so its sweep is of ratios.
    rule = make_fairness_scorer("ratio", threshold=0.5)

    def budgeted():
        for budget in [0.3] if quick else [0.1, 0.2, 0.3, 0.4, 0.5]:
            model = ours.estimator(False, True, max_unfairness=budget, metric=rule, margin=0)
            model.fit(train.X, train.y, sensitive_features=train.group)
            yield model.predict_proba(test.X)[:, 1], model.predict(test.X)

    sweeps = {"fairipm, a budget at the threshold": budgeted}
    if not quick:
        from benchmarks.peers import oxonfair

        encoded = tasks.encode(train, test)
        sweeps["fairipm, λ"] = lambda: ours.frontier(train, test, False, trees=True)
        sweeps["OxonFair"] = lambda: oxonfair.frontier(*encoded, False)
    for name, sweep in sweeps.items():
        start = time.perf_counter()
        outputs = list(sweep())
        seconds = (time.perf_counter() - start) / len(outputs)
        accuracy, gap, ks = np.array([measured(test, *output) for output in outputs]).T
        yield {
            "Method": name,
            "Accuracy at a gap of 0.05": f"{score_at_budget(gap, accuracy, 0.05):.3f}",
            "KS of the nearest model": f"{ks[np.abs(gap - 0.05).argmin()]:.3f}",
            "Seconds a setting": f"{seconds:.2f}",
        }


def run(output):
    rows = []
    for name, case in list(CASES.items())[: 1 if output.quick else None]:
        print(name, file=sys.stderr, flush=True)
        rows.append({"Task and rule": name, **price(case, output.quick)})
    output.table("price", rows)
    output.table("threshold", list(at_one_threshold(output.quick)), timed=True)
