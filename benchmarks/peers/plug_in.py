"""The plug-in rule, which selects by `P(y | x) - Σ λ P(group | x)`.

Given the true probabilities, no blind rule at one cut-off is more precise. It serves a predictor of
the groups, so it is a yardstick and not a product.
"""

from itertools import permutations

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.model_selection import cross_val_predict

from benchmarks import tasks


def frontier(train, test, rule, budgets, risks=None):
    """Yield scores for the test rows, one set for each budget on the ratio.

    `risks` has a given model's probabilities, for the training rows and then the test rows.
    """
    train, test = tasks.encode(
        *(k._replace(X=pd.DataFrame(k.X).rename(columns=str)) for k in (train, test))
    )
    trees = LGBMClassifier(n_estimators=130, learning_rate=0.08, num_leaves=8, n_jobs=1, verbose=-1)

    def chances(label):
        unseen = cross_val_predict(trees, train.X, label, method="predict_proba")[:, 1]
        return np.append(unseen, trees.fit(train.X, label).predict_proba(test.X)[:, 1])

    members, pairs = [], []
    for _, column in pd.DataFrame(train.group).items():
        own = [(column == group).to_numpy() for group in column.unique()]
        pairs += permutations(range(len(members), len(members) + len(own)), 2)
        members += own
    shares = np.array([each / each.sum() for each in members])
    expected = np.array([chances(each) / each.mean() for each in members])
    sign = -1 if rule.get("favorable") == "low" else 1
    merit = sign * (chances(train.y) if risks is None else risks)
    ahead, behind = np.transpose(pairs)
    n_rows = len(train.y)

    for budget in budgets:
        tilts, prices = (1 - budget) * expected[ahead] - expected[behind], np.zeros(len(pairs))
        for step in range(1, 600):  # dual ascent, on the rows that each model left out
            scores = merit[:n_rows] - prices @ tilts[:, :n_rows]
            rates = shares @ (scores >= np.quantile(scores, 1 - rule["selection_rate"]))
            excess = (1 - budget) * rates[ahead] - rates[behind]
            prices = np.maximum(prices + excess / np.sqrt(step), 0)
        yield sign * (merit - prices @ tilts)[n_rows:]
