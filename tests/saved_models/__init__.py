"""Models saved by released versions, which every later release must load.

Never rewrite a folder here. When the format version rises, add its folder by running
`python -m tests.saved_models` with the oldest supported dependencies.
"""

import numpy as np
import pandas as pd

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairRegressor,
    FairSearchCV,
    Grouping,
    TreeBinEncoder,
)
from fairipm.metrics import make_fairness_scorer
from fairipm.scorecard import Scorecard

# Arithmetic in place of a random generator, whose stream may change with NumPy.
X = np.sin(np.arange(300)[:, None] * [0.7, 1.3, 2.9]) * [1, 10, 100]
GROUP = np.take(["f", "m"], (X[:, 0] + np.cos(np.arange(300) * 5.1) > 0).astype(int))
VALUE = X[:, 0] + X[:, 1] / 10
LABEL = np.take(["low", "mid", "top"], np.digitize(VALUE, [-0.5, 0.5]))


def make_models():
    earlier = first_models() | added_in_format_2() | added_in_format_3() | added_in_format_4()
    return earlier | added_in_format_5()


def added_in_format_5():
    coded = np.where(np.arange(300)[:, None] % 7 == [0, -1, -1], -9, X)
    rule = make_fairness_scorer("ratio", selection_rate=0.7, favorable="low")
    stated = {"max_unfairness": 0.5, "metric": rule, "margin": 0.5, "special_values": [-9]}
    banded = FairClassifier(hidden_layer_sizes=(), max_bins=3, **stated)
    banded.fit(coded, VALUE > 0, sensitive_features=GROUP, groups=np.arange(300) // 2)
    in_use = FairBoostingClassifier(0, max_iter=5)
    correction = FairBoostingClassifier(offset=in_use, max_iter=12, random_state=0, **stated)
    return {
        "points": Scorecard.from_estimator(banded),
        "corrected": FairSearchCV(correction).fit(coded, VALUE > 0, sensitive_features=GROUP),
    }


def added_in_format_4():
    table = pd.DataFrame(X).assign(kind=np.where(X[:, 1] > 0, "up", ["Down", "down", "down"] * 100))
    table = table.mask(np.eye(300, 4, dtype=bool)).to_numpy()
    rule = make_fairness_scorer("ratio", selection_rate=0.7, favorable="low")
    stated = {"max_unfairness": 0.5, "metric": rule, "margin": 0.5, "random_state": 0}
    card = FairClassifier(hidden_layer_sizes=(), max_bins=3, monotonic_cst={1: 1}, **stated)
    trees = FairBoostingClassifier(max_iter=20, class_weight={True: 2, False: 1}, **stated)
    network = FairRegressor(hidden_layer_sizes=(3,), max_iter=30, random_state=0)
    tolerant = FairSearchCV(network, max_score_loss=0.05, fairness_weights=2, cv=2)
    return {
        "scorecard": card.fit(table, VALUE > 0, sensitive_features=GROUP),
        "cut_off": trees.fit(table, VALUE > 0, sensitive_features=GROUP),
        "tolerant": tolerant.fit(table, VALUE, sensitive_features=GROUP),
    }


def added_in_format_3():
    trees = {"max_iter": 20, "random_state": 0}
    table = (
        pd.DataFrame(X)
        .assign(kind=np.where(X[:, 1] > 0, "up", [f"z{k % 49}" for k in range(300)]))
        .to_numpy()
    )
    rule = make_fairness_scorer("ratio", selection_rate=(0.5, 0.8))
    budgeted = FairBoostingRegressor(max_unfairness=0.4, metric=rule, **trees)
    adjusted = Grouping(over_controls="adjusted")
    linear = FairRegressor(hidden_layer_sizes=(), offset=0, grouping=adjusted, random_state=0)
    flags = pd.DataFrame({"p": X[:, 0] ** 2, "q": 1 - X[:, 0] ** 2})
    by_flag = Grouping({"flag": {True: "p", False: "q"}}, proxy="weighted")
    return {
        "budgeted": FairSearchCV(budgeted, cv=2).fit(X, VALUE, sensitive_features=GROUP),
        "offset": linear.fit(X, VALUE, sensitive_features=GROUP, control_features=X[:, 2] > 0),
        "levels": FairBoostingRegressor(offset=0, grouping=by_flag, **trees).fit(
            table.astype(object), VALUE, sensitive_features=flags
        ),
    }


def added_in_format_2():
    people = pd.DataFrame({"sex": GROUP, "p": X[:, 0] ** 2, "q": 1 - X[:, 0] ** 2})
    grouping = Grouping({"sex": "sex", "race": {"a": "p", "b": "q"}}, reference={"race": "a"})
    trees, counts = {"max_iter": 5, "random_state": 0}, np.round(np.exp(VALUE))
    table = pd.DataFrame(X).assign(kind=np.where(X[:, 1] > 0, "up", "down")).to_numpy()
    poisson = FairRegressor(loss="poisson", hidden_layer_sizes=(3,), max_iter=30, random_state=0)
    certified = FairSearchCV(
        FairBoostingRegressor(loss="tweedie", monotonic_cst=[1, 0, 0], **trees),
        max_unfairness={"sex": 0.99},
        metric=make_fairness_scorer("ratio", selection_rate=(0.7, 0.9)),
        cv=2,
        confidence_level=0.8,
    )
    return {
        "boosting": FairBoostingClassifier(grouping=grouping, **trees).fit(
            table, LABEL, sensitive_features=people
        ),
        "poisson": poisson.fit(X, counts, sensitive_features=GROUP, control_features=X[:, 2] > 0),
        "certified": certified.fit(X, counts, sensitive_features=people[["sex"]]),
    }


def first_models():
    small = {"hidden_layer_sizes": (3,), "max_iter": 30, "random_state": 0}
    crossed = pd.DataFrame({"sex": GROUP, "band": pd.cut(X[:, 2], [-101, 0, 101])})
    search = FairSearchCV(FairRegressor(**small), max_unfairness=0.9, fairness_weights=2, cv=2)
    stream = FairRegressor(batch_size=32, criterion="equalized_odds", n_strata=2, **small)
    return {
        "classifier": FairClassifier(**small).fit(X, LABEL, sensitive_features=crossed),
        "regressor": FairRegressor(**small).fit(X, VALUE, sensitive_features=GROUP),
        "stream": stream.partial_fit(X[:150], VALUE[:150], sensitive_features=GROUP[:150]),
        "search": search.fit(X, VALUE, sensitive_features=GROUP),
        "encoder": TreeBinEncoder(3).fit(X, LABEL),
    }


def outputs(model):
    method = next(m for m in ("predict_proba", "predict", "transform") if hasattr(model, m))
    rows = X[:8] if model.n_features_in_ == 3 else [[*row, "up"] for row in X[:8]]
    return getattr(model, method)(rows).tolist()


def continued(model):
    return model.partial_fit(X[150:], VALUE[150:], sensitive_features=GROUP[150:])
