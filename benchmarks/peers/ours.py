"""fairipm with its default settings, over its default grid of 16 values of λ."""

from fairipm import FairClassifier, FairRegressor, fairness_path


def frontier(train, test, regression):
    model = (FairRegressor if regression else FairClassifier)(random_state=0)
    for fitted in fairness_path(
        model, train.X, train.y, sensitive_features=train.group, fairness_weights=16
    ):
        if regression:
            yield fitted.predict(test.X), None
        else:
            yield fitted.predict_proba(test.X)[:, 1], fitted.predict(test.X)
