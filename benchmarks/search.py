"""A budget search on Adult: its result, its speed, and a picture."""

import matplotlib.pyplot as plt
import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from benchmarks import tasks
from benchmarks.measure import timed
from fairipm import FairBoostingClassifier, FairClassifier, FairSearchCV, best_within_budget
from fairipm.metrics import kolmogorov_scorer
from fairipm.plot import FrontierDisplay, GroupCDFDisplay

LAMBDA = "fairclassifier__fairness_weight"


@sklearn.config_context(enable_metadata_routing=True)
def run(output):
    ((train, test),) = tasks.splits("adult")
    size = {"max_iter": 3} if output.quick else {}
    pipeline = make_pipeline(tasks.make_encoder(), FairClassifier(random_state=0, **size))
    rows = []

    def fit(name, model):
        seconds = timed(lambda: model.fit(train.X, train.y, sensitive_features=train.group))
        unfairness = -kolmogorov_scorer(model, test.X, test.y, sensitive_features=test.group)
        params = getattr(model, "best_estimator_", model).get_params()
        rows.append(
            {
                "Model": name,
                "λ": f"{params.get(LAMBDA, params.get('fairness_weight')):g}",
                "Values tried": len(getattr(model, "cv_results_", {"params": [0]})["params"]),
                "Test accuracy": f"{model.score(test.X, test.y):.3f}",
                "Test KS": f"{unfairness:.3f}",
                "Seconds": f"{seconds:.1f}",
            }
        )
        return model

    free = fit("Network, no penalty", clone(pipeline).set_params(**{LAMBDA: 0}))
    budget, n_weights = (0.3, 2) if output.quick else (0.05, "auto")
    options = {"max_unfairness": budget, "fairness_weights": n_weights}
    fair = fit("Network, `FairSearchCV`", FairSearchCV(pipeline, **options))
    rule = best_within_budget(score="accuracy", unfairness="ks", max_unfairness=budget)
    grid = GridSearchCV(
        pipeline,
        {LAMBDA: fair.cv_results_["fairness_weight"]},
        scoring={"accuracy": "accuracy", "ks": kolmogorov_scorer},
        refit=rule,
    )
    fit("Network, `GridSearchCV` over the same values", grid)
    binned = make_pipeline(tasks.make_encoder(tree_bins=True), pipeline[-1])
    fit("Network with tree bins, `FairSearchCV`", FairSearchCV(binned, **options))
    trees = FairBoostingClassifier(random_state=0, **size)
    fit("Boosting, no penalty", clone(trees).set_params(fairness_weight=0))
    if not output.quick:
        fit("Boosting, `FairSearchCV`", FairSearchCV(trees, **options))
        to_budget = clone(trees).set_params(max_unfairness=budget)
        fit("Boosting to a budget, `FairSearchCV`", FairSearchCV(to_budget))
        rows[-1]["λ"] = ""
    output.table("search", rows, timed=True)

    figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    sex = np.take(["Women", "Men"], test.group)
    for ax, title, model in (axes[0], "No penalty", free), (axes[1], "Chosen model", fair):
        GroupCDFDisplay.from_estimator(model, test.X, sensitive_features=sex, ax=ax)
        ax.set(title=ax.get_title().replace("All rows", title), xlabel="Test score")
    FrontierDisplay.from_estimator(fair, ax=axes[2]).ax_.set_title("The trade-off")
    output.figure("adult", figure)
