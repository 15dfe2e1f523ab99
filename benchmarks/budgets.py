"""The price of a rule: training to a budget, against a path of λ."""

import sys
from typing import NamedTuple

from sklearn.base import clone

from benchmarks import tasks
from benchmarks.measure import auc, own_score, poisson_d2, score_at_budget
from benchmarks.peers import ours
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
    trees: bool = True


TOP = {"top 20%": 0.2, "top 10% to 30%": (0.1, 0.3)}
MODELS = {
    "trees": {},
    "linear": {"hidden_layer_sizes": (), "max_bins": 32},
    "MLP": {"max_bins": 32},
}
CASES = {
    f"adult, AUC, {name}; ratio 0.8 by sex and race, {top}": Case(
        "adult_sex_white",
        0.2,
        make_fairness_scorer("ratio", selection_rate=rate),
        auc,
        {"grouping": SEPARATE, **params},
        trees=name == "trees",
    )
    for name, params in MODELS.items()
    for top, rate in TOP.items()
} | {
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
    model = ours.estimator(case.task in tasks.REGRESSION, case.trees, **case.params)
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
    return {
        "No rule": f"{scores[0]:.3f} at {unfairness[0]:.2f}",
        "λ": f"{by_weight:.3f}",
        "Budget": f"{by_budget:.3f}",
        "Price saved": f"{(by_budget - by_weight) / (scores[0] - by_weight):.0%}",
    }


def run(output):
    rows = []
    for name, case in list(CASES.items())[: 1 if output.quick else None]:
        print(name, file=sys.stderr, flush=True)
        rows.append({"Task and rule": name, **price(case, output.quick)})
    output.table("price", rows)
