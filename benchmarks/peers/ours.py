"""fairipm with its default settings, over its grid of 16 values of λ."""

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairRegressor,
    fairness_path,
)


def estimator(regression, trees, **params):
    if trees:
        kind = FairBoostingRegressor if regression else FairBoostingClassifier
    else:
        kind = FairRegressor if regression else FairClassifier
    return kind(random_state=0, **params)


def frontier(train, test, regression, trees=False, **params):
    model = estimator(regression, trees, **params)
    for fitted in fairness_path(
        model, train.X, train.y, sensitive_features=train.group, fairness_weights=16
    ):
        if regression:
            yield fitted.predict(test.X), None
        else:
            yield fitted.predict_proba(test.X)[:, 1], fitted.predict(test.X)
