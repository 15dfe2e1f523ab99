"""fairlearn's reduction. It predicts by a random choice among classifiers, so it has no scores."""

from fairlearn.reductions import DemographicParity, ExponentiatedGradient

from benchmarks.peers import base_model


def frontier(train, test, regression, trees, bounds=(0.01, 0.03, 0.07)):
    for bound in bounds:
        constraint = DemographicParity(difference_bound=bound)
        model = ExponentiatedGradient(base_model(trees, regression), constraint)
        model.fit(train.X, train.y, sensitive_features=train.group)
        yield None, model.predict(test.X, random_state=0)
