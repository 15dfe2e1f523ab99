"""fairlearn's post-processing: a threshold for each group. It needs the group to predict."""

from fairlearn.postprocessing import ThresholdOptimizer

from benchmarks.peers import base_model


def frontier(train, test, regression, trees):
    base = base_model(trees, regression).fit(train.X, train.y)
    yield None, base.predict(test.X)
    for tol in None, 0.03, 0.06:
        model = ThresholdOptimizer(
            estimator=base, prefit=True, predict_method="predict_proba", tol=tol
        )
        model.fit(train.X, train.y, sensitive_features=train.group)
        yield None, model.predict(test.X, sensitive_features=test.group, random_state=0)
