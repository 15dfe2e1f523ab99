"""Models saved by released versions, which every later release must load.

Never rewrite a folder here. When the format version rises, add its folder by running
`python -m tests.saved_models` with the oldest supported dependencies.
"""

import numpy as np
import pandas as pd

from fairipm import FairClassifier, FairRegressor, FairSearchCV, TreeBinEncoder

# Arithmetic in place of a random generator, whose stream may change with NumPy.
X = np.sin(np.arange(300)[:, None] * [0.7, 1.3, 2.9]) * [1, 10, 100]
GROUP = np.take(["f", "m"], (X[:, 0] + np.cos(np.arange(300) * 5.1) > 0).astype(int))
VALUE = X[:, 0] + X[:, 1] / 10
LABEL = np.take(["low", "mid", "top"], np.digitize(VALUE, [-0.5, 0.5]))


def make_models():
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
    return getattr(model, method)(X[:8]).tolist()


def continued(model):
    return model.partial_fit(X[150:], VALUE[150:], sensitive_features=GROUP[150:])
