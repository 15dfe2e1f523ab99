"""fairlearn's exponentiated gradient, given a rule on the ratio at one cut-off."""

import numpy as np
import pandas as pd
from fairlearn.reductions import (
    DemographicParity,
    ErrorRate,
    ExponentiatedGradient,
    TruePositiveRateParity,
)
from lightgbm import LGBMClassifier

from benchmarks import tasks
from fairipm.metrics import ratio_unfairness


def can_state(setting):
    rule = setting.rule
    return rule.get("metric") == "ratio" and np.ndim(rule.get("selection_rate")) == 0


def within_ratio(setting, train, seed):
    """Return a randomised classifier, and a scorer of the ratio of its decisions."""
    rule, encoder = setting.rule, tasks.make_encoder().fit(pd.DataFrame(train.X))
    is_low = rule.get("favorable") == "low"
    X, good = encoder.transform(pd.DataFrame(train.X)), train.y.astype(bool) ^ is_low
    trees = LGBMClassifier(num_leaves=8, n_jobs=1, verbose=-1, random_state=seed)
    # It has no selection rate, so the costs of errors put its cut-off where the rule's is.
    cut = rule.get("threshold") or np.quantile(
        trees.fit(X, good).predict_proba(X)[:, 1], 1 - rule["selection_rate"]
    )
    # It bounds each group's ratio to the whole, so the root bounds that of any two.
    kind = TruePositiveRateParity if "criterion" in rule else DemographicParity
    parity = kind(ratio_bound=np.sqrt(1 - setting.budget))
    costs = ErrorRate(costs={"fp": cut, "fn": 1 - cut})
    model = ExponentiatedGradient(trees, parity, objective=costs, max_iter=20)
    model.fit(X, good.astype(int), sensitive_features=train.group)

    def scorer(model, X, y, sensitive_features, **unused):
        selected = model.predict(encoder.transform(pd.DataFrame(X)), random_state=seed)
        shared = {name: rule[name] for name in ("criterion", "grouping") if name in rule}
        outcome = (y.astype(bool) ^ is_low).astype(int)
        return -ratio_unfairness(outcome, selected, sensitive_features=sensitive_features, **shared)

    return model, scorer
