"""Scorers and estimators inside scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import make_scorer
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    RandomizedSearchCV,
    TunedThresholdClassifierCV,
    cross_validate,
    validation_curve,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from fairipm import FairClassifier, FairnessWarning, FairRegressor, best_within_budget, metrics
from fairipm.metrics import kolmogorov_scorer, kolmogorov_unfairness, make_fairness_scorer
from tests.helpers import METRICS, toy

X, VALUE, Y, GROUP = toy(900)
WEIGHT = np.random.default_rng(0).exponential(size=900)
FRAME = pd.DataFrame(X, columns=[*"abcd"]).assign(sex=np.take(["f", "m"], GROUP))
LAMBDA = "fairclassifier__fairness_weight"
RULE = best_within_budget(score="accuracy", unfairness="ks", max_unfairness=0.25)


def pipeline():
    blind = make_column_transformer(("drop", ["sex"]), remainder=StandardScaler())
    return make_pipeline(blind, FairClassifier(max_iter=40, random_state=0))


def ks(values, rows=slice(None)):
    return stats.ks_2samp(values[GROUP[rows] == 0], values[GROUP[rows] == 1]).statistic


@pytest.mark.parametrize("name", METRICS)
def test_a_scorer_is_the_negated_metric_of_the_best_response(name):
    scorer = pickle.loads(pickle.dumps(getattr(metrics, f"{name}_scorer")))
    shared = {"sensitive_features": GROUP, "sample_weight": WEIGHT}
    logistic, svm = LogisticRegression().fit(X, Y), LinearSVC().fit(X, Y)
    linear = LinearRegression().fit(X, Y)
    responses = {
        logistic: logistic.predict_proba(X)[:, 1],
        svm: svm.predict(X),
        linear: linear.predict(X),
    }
    for model, response in responses.items():
        assert scorer(model, X, Y, **shared) == -METRICS[name](Y, response, **shared)


def test_the_estimator_supplies_labels_and_target_type():
    y = np.digitize(VALUE, [0, 1])
    model, rows = LogisticRegression().fit(X, y), y > 0  # a fold without the first class
    scorer = make_fairness_scorer(criterion="risk_parity")
    losses = -np.log(model.predict_proba(X)[range(900), y])
    assert scorer(model, X[rows], y[rows], sensitive_features=GROUP[rows]) == pytest.approx(
        -ks(losses[rows], rows)
    )
    linear = LinearRegression().fit(X, Y)  # a 0/1 target, yet regression
    expected = -ks((linear.predict(X) - Y) ** 2)
    assert scorer(linear, X, Y, sensitive_features=GROUP) == pytest.approx(expected)


@pytest.mark.parametrize(
    "form", [np.asarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame, sparse.coo_array]
)
def test_sensitive_columns_by_position(form):
    aware = form(np.c_[X, GROUP])
    model = LinearRegression().fit(aware, VALUE)
    scorer = make_fairness_scorer(sensitive_columns=-1)
    assert scorer(model, aware, VALUE) == pytest.approx(-ks(model.predict(aware)))


@pytest.mark.parametrize(
    "params", [{"metric": "ks"}, {"p": 2}, {"criterion": "odds"}, {"metric": "lp", "p": 0}]
)
def test_a_bad_scorer_fails_when_it_is_made(params):
    with pytest.raises(ValueError, match="must be"):
        make_fairness_scorer(**params)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GridSearchCV, RandomizedSearchCV])
def test_searches(kind, either_routing):
    scorer, params = kolmogorov_scorer, {"sensitive_features": FRAME["sex"]}
    if not either_routing:
        scorer = make_fairness_scorer(sensitive_columns="sex")
        params = {"fairclassifier__sensitive_features": FRAME["sex"]}
    options = {"n_iter": 2, "random_state": 0} if kind is RandomizedSearchCV else {}
    scoring = {"accuracy": "accuracy", "ks": scorer}
    search = kind(
        pipeline(), {LAMBDA: [0, 10]}, scoring=scoring, refit=RULE, cv=KFold(3), n_jobs=2, **options
    )
    search = pickle.loads(pickle.dumps(clone(search).fit(FRAME, Y, **params)))
    assert search.best_params_ == {LAMBDA: 10}
    assert search.score(FRAME, Y) == search.best_estimator_.score(FRAME, Y)
    train = {key: value[300:] for key, value in params.items()}
    by_hand = pipeline().set_params(**{LAMBDA: 10}).fit(FRAME[300:], Y[300:], **train)
    expected = -ks(by_hand.predict_proba(FRAME[:300])[:, 1], slice(300))
    assert search.cv_results_["split0_test_ks"][search.best_index_] == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.slow
@pytest.mark.usefixtures("routing")
def test_nested_cv_and_validation_curve():
    scoring, params = (
        {"accuracy": "accuracy", "ks": kolmogorov_scorer},
        {"sensitive_features": GROUP},
    )
    search = GridSearchCV(pipeline(), {LAMBDA: [0, 10]}, scoring=scoring, refit=RULE, cv=2)
    nested = cross_validate(search, FRAME, Y, params=params, cv=3, scoring=scoring, n_jobs=2)
    assert -nested["test_ks"].mean() < 0.25
    _, curve = validation_curve(
        pipeline(),
        FRAME,
        Y,
        param_name=LAMBDA,
        param_range=[0, 10],
        scoring=kolmogorov_scorer,
        params=params,
        cv=3,
    )
    assert curve[1].mean() > curve[0].mean() / 2


def test_nested_cv_with_the_searchs_own_score():
    scoring = {"accuracy": "accuracy", "ks": make_fairness_scorer(sensitive_columns="sex")}
    search = GridSearchCV(pipeline(), {LAMBDA: [0, 10]}, scoring=scoring, refit=RULE, cv=2)
    params = {"fairclassifier__sensitive_features": GROUP}
    assert cross_validate(search, FRAME, Y, params=params, cv=3)["test_score"].min() > 0.6


def test_weights_reach_the_scorer(either_routing):
    model, aware = LinearRegression(), np.c_[X, GROUP]
    if either_routing:
        model.set_fit_request(sample_weight=False)
    # Whether a search hands weights to its scorers depends on the version of scikit-learn, so a
    # scorer of its own making shows what it did.
    witness = make_scorer(lambda y, _, sample_weight=None: float(sample_weight is not None))
    if either_routing:
        witness.set_score_request(sample_weight=True)
    scoring = {"ks": make_fairness_scorer(sensitive_columns=4), "witness": witness}
    search = GridSearchCV(model, {}, scoring=scoring, refit="ks", cv=[(np.arange(900),) * 2])
    search.fit(aware, VALUE, sample_weight=WEIGHT)
    weighted = either_routing or search.cv_results_["mean_test_witness"][0]
    expected = kolmogorov_unfairness(
        None,
        search.predict(aware),
        sensitive_features=GROUP,
        sample_weight=WEIGHT if weighted else None,
    )
    assert search.best_score_ == pytest.approx(-expected)


def test_with_routing_off_the_error_gives_the_fix():
    scoring = {"accuracy": "accuracy", "ks": kolmogorov_scorer}
    search = GridSearchCV(LogisticRegression(), {"tol": [0.1, 1]}, scoring=scoring, refit=RULE)
    fix = r"set_config\(enable_metadata_routing=True\)"
    with pytest.warns(UserWarning, match=f"{fix}|non-finite"), pytest.raises(ValueError, match=fix):
        search.fit(X, Y)


def test_a_group_missing_from_a_test_fold_is_named():
    groups = np.where(X[:, 3] > 1, 2, GROUP)
    model = FairClassifier(max_iter=20, random_state=0).fit(X, Y, sensitive_features=groups)
    rows = groups < 2
    with pytest.warns(FairnessWarning, match="No rows for group 2"):
        score = kolmogorov_scorer(model, X[rows], Y[rows], sensitive_features=groups[rows])
    assert score == pytest.approx(-ks(model.predict_proba(X[rows])[:, 1], rows))


@pytest.mark.usefixtures("routing")
def test_sparse_one_hot_output_and_an_imputer():
    frame = FRAME.assign(a=FRAME["a"].mask(X[:, 3] > 1), c=np.arange(900) % 50)
    encoder = make_column_transformer((SimpleImputer(), ["a", "b"]), (OneHotEncoder(), ["c"]))
    model = make_pipeline(encoder, FairClassifier(10, random_state=0))
    model.fit(frame, Y, sensitive_features=GROUP)
    assert sparse.issparse(encoder.transform(frame))
    assert make_fairness_scorer(sensitive_columns="sex")(model, frame, Y) > -0.1


def test_calibration_and_target_transforms_pass_the_groups_on(either_routing):
    calibrated = CalibratedClassifierCV(FairClassifier(10, random_state=0), cv=2)
    transformed = TransformedTargetRegressor(
        FairRegressor(10, random_state=0), transformer=StandardScaler()
    )
    for model, y in (calibrated, Y), (transformed, VALUE):
        model.fit(X, y, sensitive_features=GROUP)
        assert kolmogorov_scorer(model, X, y, sensitive_features=GROUP) > -0.15


@pytest.mark.usefixtures("routing")
def test_tuned_threshold():
    thresholds, model = np.array([0.3, 0.5, 0.7]), LogisticRegression().fit(X, Y)
    options = {"cv": "prefit", "refit": False, "thresholds": thresholds, "store_cv_results": True}
    tuned = TunedThresholdClassifierCV(model, scoring=kolmogorov_scorer, **options)
    tuned.fit(X, Y, sensitive_features=GROUP)
    expected = [-ks(1.0 * (model.predict_proba(X)[:, 1] >= t)) for t in thresholds]
    np.testing.assert_allclose(tuned.cv_results_["scores"], expected)
    assert tuned.predict(X).shape == Y.shape
    with pytest.raises(ValueError, match="must be routed"):
        tuned.set_params(scoring=make_fairness_scorer(sensitive_columns=0)).fit(X, Y)


def test_permutation_importance_finds_the_proxy():
    model = pipeline().set_params(**{LAMBDA: 0}).fit(FRAME, Y)
    scorer = make_fairness_scorer(sensitive_columns="sex")
    result = permutation_importance(model, FRAME, Y, scoring=scorer, random_state=0)
    assert result.importances_mean[0] < -0.2 < result.importances_mean[1:4].min()


def results(scores, unfairness):
    splits = {f"split{k}_test_ks": None for k in range(5)}
    means = {"mean_test_accuracy": scores, "mean_test_ks": -np.array(unfairness)}
    return {**splits, **means, "std_test_ks": [0.04] * len(scores)}


def test_the_budget_rule():
    assert RULE(results([0.9, 0.8, 0.8, np.nan, 0.95], [0.3, 0.2, 0.1, 0.0, np.nan])) == 2
    assert RULE(results([0.9, 0.8], [0.25, 0.1])) == 0
    with pytest.warns(FairnessWarning, match="No candidate meets"):
        assert RULE(results([0.9, 0.8, 0.7], [0.33, 0.315, 0.3])) == 1
    with pytest.raises(ValueError, match="negated"):
        RULE(results([0.9], [-0.1]))
    with pytest.raises(ValueError, match="keys of the search's scoring"):
        RULE({"mean_test_score": [0.9]})
    with pytest.raises(ValueError, match="max_unfairness"):
        best_within_budget(score="accuracy", unfairness="ks", max_unfairness=-0.05)


def test_the_positive_class_comes_from_the_estimator():
    model = pipeline().set_params(fairclassifier__pos_label=0)
    search = GridSearchCV(model, {}, cv=2).fit(FRAME, Y, fairclassifier__sensitive_features=GROUP)
    scorer = make_fairness_scorer(criterion="equal_opportunity", sensitive_columns="sex")
    expected = -ks(search.predict_proba(FRAME)[Y == 0, 0], Y == 0)
    assert scorer(search, FRAME, Y) == pytest.approx(expected)
