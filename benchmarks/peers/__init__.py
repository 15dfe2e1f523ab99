"""One adapter a method.

`frontier(train, test, regression, ...)` yields, for each of the method's settings, its test scores
(None if it has none) and its test decisions (None for regression).
"""

from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV


def base_model(trees, regression):
    if trees:
        kind = HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier
        return kind(random_state=0)
    return (
        RidgeCV(alphas=[0.1, 1, 10, 100, 1000]) if regression else LogisticRegression(max_iter=1000)
    )
