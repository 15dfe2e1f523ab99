"""The price of a rule: training to a budget, against a path of λ."""

import warnings
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from sklearn.base import clone

from benchmarks import tasks
from benchmarks.measure import auc, metadata, own_score, poisson_d2, precision, score_at_budget
from benchmarks.peers import ours
from fairipm import FairnessWarning, Grouping, fairness_path
from fairipm.metrics import make_fairness_scorer

SEPARATE = Grouping("separate")
APPROVAL = make_fairness_scorer("ratio", selection_rate=(0.3, 0.9), favorable="low")
# Of the budget. With no margin, a gap on the test rows can be twice that on the training rows.
# So these reach low enough for some fits to land on either side of the budget.
FACTORS = [1.1, 0.9, 0.7, 0.5, 0.3]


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


def price(name, quick):
    case = CASES[name]
    warnings.simplefilter("ignore", FairnessWarning)  # sweeps go past what is sensible, on purpose
    ((train, test),) = tasks.splits(case.task)
    train = train.take(slice(3000 if quick else None))
    model = ours.estimator(case.task in tasks.REGRESSION, case.trees, **case.params)
    grouping = case.params.get("grouping")
    rule = make_fairness_scorer(case.rule.metric, **case.rule.params, grouping=grouping)

    if case.trees:
        model.set_params(n_jobs=1)  # the cases run side by side

    def measured(model):
        """Return the unfairness, the score, and under a rule with a cut-off the precision."""
        figures = [-rule(model, test.X, test.y, **metadata(test)), case.score(model, test)]
        if "selection_rate" in case.rule.params:
            figures.append(precision(model.decision_function(test.X), test.y, case.rule.params))
        return figures

    def within_budget(points):
        unfairness, *scores = np.transpose(points)
        return [score_at_budget(unfairness, each, case.budget) for each in scores]

    def trained_to(budget):
        fresh = clone(model).set_params(max_unfairness=budget, metric=case.rule, margin=0)
        return fresh.fit(train.X, train.y, **metadata(train))

    n_weights = 2 if quick else 16
    path = fairness_path(model, train.X, train.y, fairness_weights=n_weights, **metadata(train))
    fits = [trained_to(factor * case.budget) for factor in ([1] if quick else FACTORS)]
    ordinary, *by_weight = map(measured, path)
    columns = {
        "No rule": ordinary[1:],
        "λ": within_budget([ordinary, *by_weight]),
        "Budget": within_budget([ordinary, *map(measured, fits)]),
    }
    texts = {title: " / ".join(f"{k:.3f}" for k in scores) for title, scores in columns.items()}
    return {"Unfairness with no rule": f"{ordinary[0]:.2f}", **texts}


def run(output):
    names = list(CASES)[: 1 if output.quick else None]
    jobs = (delayed(price)(name, output.quick) for name in names)
    rows = Parallel(1 if output.quick else -1)(jobs)
    output.table("price", [{"Task and rule": k, **row} for k, row in zip(names, rows, strict=True)])
