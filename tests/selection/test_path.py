"""The path, the search and the scorers follow other libraries' rules."""

import inspect
import warnings

import numpy as np
import pytest
from fairlearn.metrics import demographic_parity_difference
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer, max_error, r2_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fairipm import (
    FairBoostingRegressor,
    FairClassifier,
    FairRegressor,
    FairSearchCV,
    fairness_path,
)
from fairipm.metrics import kolmogorov_scorer, make_fairness_scorer
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(900)
BY = {"sensitive_features": GROUP}
WEIGHT = 1.0 + 20 * Y
QUICK = {"max_iter": 40, "random_state": 0}


def by_path(estimator, y, **metadata):
    return fairness_path(estimator, X, y, fairness_weights=[1], **BY, **metadata)[0]


def by_search(estimator, y, scoring=None, **metadata):
    options = {"max_unfairness": 1, "fairness_weights": [1], "cv": KFold(2), "scoring": scoring}
    return FairSearchCV(estimator, **options).fit(X, y, **BY, **metadata)


both_routes = pytest.mark.parametrize("route", [by_path, by_search])


@both_routes
@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize("wish", [True, False])
def test_a_request_for_weights_is_honoured(route, wish):
    scaler = StandardScaler().set_fit_request(sample_weight=True)
    pipeline = make_pipeline(scaler, FairClassifier(**QUICK).set_fit_request(sample_weight=wish))
    expected = clone(pipeline).fit(X, Y, sample_weight=WEIGHT, **BY).predict_proba(X)
    np.testing.assert_array_equal(
        route(pipeline, Y, sample_weight=WEIGHT).predict_proba(X), expected
    )


class Centre(BaseEstimator):
    """A transformer without `fit_transform`."""

    def fit(self, X, y=None, sensitive_features=None):
        self.centre_ = X[np.asarray(sensitive_features) == 1].mean(axis=0)
        return self

    def transform(self, X):
        return X - self.centre_


@both_routes
@pytest.mark.usefixtures("routing")
def test_a_transformer_without_fit_transform_gets_what_it_requests(route):
    pipeline = make_pipeline(
        Centre().set_fit_request(sensitive_features=True), FairRegressor(**QUICK)
    )
    expected = clone(pipeline).fit(X, VALUE, **BY).predict(X)
    np.testing.assert_array_equal(route(pipeline, VALUE).predict(X), expected)


@pytest.mark.usefixtures("routing")
def test_scoring_gets_the_groups_that_it_requests():
    scoring = make_scorer(demographic_parity_difference).set_score_request(sensitive_features=True)
    search = by_search(FairClassifier(**QUICK), Y, scoring)
    decisions = cross_val_predict(FairClassifier(**QUICK), X, Y, cv=KFold(2), params=BY)
    expected = demographic_parity_difference(
        Y[:450], decisions[:450], sensitive_features=GROUP[:450]
    )
    assert search.cv_results_["split0_test_score"][0] == pytest.approx(expected)
    assert search.score(X, Y, **BY) == demographic_parity_difference(Y, search.predict(X), **BY)


def test_a_fairness_scorer_as_scoring(either_routing):
    search = by_search(FairRegressor(**QUICK), VALUE, kolmogorov_scorer)
    assert search.score(X, VALUE, **BY) == kolmogorov_scorer(search, X, VALUE, **BY)


@pytest.mark.parametrize(
    "scoring",
    [
        "neg_max_error",
        make_scorer(max_error, greater_is_better=False),
        lambda model, X, y: -max_error(y, model.predict(X)),
    ],
)
def test_a_scorer_that_takes_no_weights_gets_none(scoring, either_routing):
    search = by_search(FairRegressor(**QUICK), VALUE, scoring, sample_weight=WEIGHT)
    assert search.score(X, VALUE, WEIGHT) == -max_error(VALUE, search.predict(X))


@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize("wish", [True, False])
def test_a_scorer_can_decline_weights(wish):
    scoring = make_scorer(r2_score).set_score_request(sample_weight=wish)
    search = by_search(FairRegressor(**QUICK), VALUE, scoring, sample_weight=WEIGHT)
    expected = r2_score(VALUE, search.predict(X), sample_weight=WEIGHT if wish else None)
    assert search.score(X, VALUE, WEIGHT) == expected


@both_routes
def test_a_sampler_is_refused_by_name(route):
    imblearn = pytest.importorskip("imblearn")
    sampler = imblearn.over_sampling.RandomOverSampler()
    pipeline = imblearn.pipeline.make_pipeline(sampler, FairClassifier(**QUICK))
    with pytest.raises(ValueError, match="'randomoversampler' resamples.*class_weight"):
        route(pipeline, Y)


@both_routes
@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize("kind", [FairRegressor, FairBoostingRegressor])
def test_a_transformed_target(route, kind):
    inner = make_pipeline(StandardScaler(), kind(**QUICK))
    logged = TransformedTargetRegressor(inner, func=np.log, inverse_func=np.exp)
    estimator, y = make_pipeline(StandardScaler(), logged), np.exp(VALUE)
    expected = clone(estimator).fit(X, y, **BY).predict(X)
    fitted = route(estimator, y)
    np.testing.assert_array_equal(fitted.predict(X), expected)
    refitted = clone(estimator).set_params(**getattr(fitted, "best_params_", {}))
    np.testing.assert_array_equal(refitted.fit(X, y, **BY).predict(X), expected)
    assert not hasattr(logged, "regressor_")


def monitor(scoring):
    callback = pytest.importorskip("sklearn.callback", reason="callbacks need scikit-learn 1.9")
    argument = next(iter(inspect.signature(callback.ScoringMonitor).parameters))  # renamed in 1.10
    return callback.ScoringMonitor(**{argument: scoring})


@pytest.mark.parametrize(("route", "n_fits"), [(by_path, 1), (by_search, 3)])
def test_the_estimators_callbacks_are_called(route, n_fits):
    sizes = []
    watcher = monitor(lambda model, X, y: sizes.append(len(y)) or {})
    route(FairRegressor(max_iter=3).set_callbacks(watcher), VALUE)
    assert len(sizes) == 4 * n_fits  # after each epoch, and at the end


@pytest.mark.parametrize("kind", [FairRegressor, FairBoostingRegressor])
def test_a_monitor_takes_a_fairness_scorer(kind, either_routing):
    watcher = monitor(kolmogorov_scorer)
    model = kind(max_iter=3).set_callbacks(watcher).fit(X, VALUE, **BY)
    logs = watcher.get_logs()
    rows = logs.data if hasattr(logs, "data") else logs.train_scores  # renamed in 1.10
    logged = [value for row in rows for value in row.values()]
    assert kolmogorov_scorer(model, X, VALUE, **BY) in logged
    with pytest.raises(ValueError, match="got no sensitive_features"):
        kolmogorov_scorer(model, X, VALUE)


def test_a_search_with_callbacks_and_weights(either_routing):
    sizes = []
    watcher = monitor(lambda model, X, y, **weights: sizes.append(len(y)) or {})
    model = FairRegressor(max_iter=2).set_callbacks(watcher)
    search = FairSearchCV(model, max_unfairness=0.9, fairness_weights=[0], cv=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not support sample_weight")
        search.fit(X, VALUE, sample_weight=1 + np.arange(len(X)) % 3, **BY)
    assert len(sizes) == 3 * 3


@pytest.mark.usefixtures("routing")
def test_groups_reach_a_step_that_asks_for_them():
    seen = []

    class Step(StandardScaler):
        def fit(self, X, y=None, groups=None):
            seen.append((X[:, 0], groups))
            return super().fit(X)

    pipeline = make_pipeline(Step().set_fit_request(groups=True), FairRegressor(**QUICK))
    search = FairSearchCV(pipeline, max_unfairness=0.9, fairness_weights=[0], cv=2)
    search.fit(X, VALUE, groups=X[:, 0].round(1), **BY)
    assert len(seen) == 3
    for column, groups in seen:
        np.testing.assert_array_equal(groups, column.round(1))


def test_a_predict_that_needs_the_groups_gets_them(either_routing):
    model = ThresholdOptimizer(estimator=LogisticRegression(), predict_method="predict_proba")
    model.fit(X, Y, **BY)
    scorer = make_fairness_scorer(response_method="predict")
    assert -scorer(model, X, Y, **BY) < 0.03 < -scorer(model.estimator_, X, Y, **BY)
    if either_routing:
        model.set_predict_request(sensitive_features=True)
        assert -scorer(make_pipeline(model), X, Y, **BY) < 0.03


def test_grouped_folds_are_stratified():
    class Counting(FairClassifier):
        def score(self, X, y, sample_weight=None):
            return y.sum()

    ids = np.arange(900) // 10
    search = FairSearchCV(Counting(**QUICK), max_unfairness=1, fairness_weights=[0])
    search.fit(X, (ids < 10).astype(int), groups=ids, **BY)
    assert [search.cv_results_[f"split{k}_test_score"][0] for k in range(5)] == [20] * 5
