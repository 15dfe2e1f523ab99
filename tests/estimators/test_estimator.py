"""scikit-learn's checks of every estimator, without groups and with the penalty active."""

import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairRegressor,
    FairSearchCV,
    TreeBinEncoder,
)
from tests.helpers import toy

pytestmark = [
    pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning"),
    pytest.mark.filterwarnings("ignore:.*:sklearn.exceptions.DataConversionWarning"),
]


def alternating(X):
    """The checks pass no groups, so make two of alternate rows."""
    n_rows = X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
    return np.arange(n_rows) % 2 if n_rows > 1 else None


class Penalised:
    def fit(self, X, y, sample_weight=None):
        return super().fit(X, y, sensitive_features=alternating(X), sample_weight=sample_weight)


class PenalisedClassifier(Penalised, FairClassifier):
    def partial_fit(self, X, y, classes=None):
        return super().partial_fit(X, y, classes=classes, sensitive_features=alternating(X))


class PenalisedRegressor(Penalised, FairRegressor):
    def partial_fit(self, X, y):
        return super().partial_fit(X, y, sensitive_features=alternating(X))


class PenalisedBoostingClassifier(Penalised, FairBoostingClassifier):
    pass


class PenalisedBoostingRegressor(Penalised, FairBoostingRegressor):
    pass


PLAIN = [FairClassifier, FairRegressor, FairBoostingClassifier, FairBoostingRegressor]


class Search(FairSearchCV):
    def fit(self, X, y, sample_weight=None):
        n_rows = X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
        groups = np.arange(n_rows) // 2 % 2
        return super().fit(X, y, sensitive_features=groups, sample_weight=sample_weight)


def expected_failures(estimator):
    if isinstance(estimator, TreeBinEncoder | FairBoostingClassifier | FairBoostingRegressor):
        return {}
    name = "check_sample_weight_equivalence_on_{}_data"
    reason = "networks draw rows at random, and so do the folds of a search"
    return {name.format(form): reason for form in ("dense", "sparse")}


@pytest.mark.slow
@parametrize_with_checks(
    [
        Search(kind(max_iter=30, min_samples_leaf=2), max_unfairness=1, fairness_weights=[0], cv=2)
        for kind in (FairBoostingClassifier, FairBoostingRegressor)
    ],
    expected_failed_checks=expected_failures,
)
def test_the_search(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [kind() for kind in (*PLAIN, TreeBinEncoder)], expected_failed_checks=expected_failures
)
def test_without_groups(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [kind() for kind in Penalised.__subclasses__()], expected_failed_checks=expected_failures
)
def test_with_the_penalty(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", Penalised.__subclasses__())
def test_the_penalty_is_active_in_those_checks(kind):
    X, _, y, _ = toy()
    assert np.any(kind(max_iter=3).fit(X, y).penalty_curve_)
