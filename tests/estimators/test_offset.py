"""Any model can be corrected, as the offset of one of ours."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
)
from fairipm.audit import AuditReport
from fairipm.metrics import kolmogorov_unfairness, make_fairness_scorer
from fairipm.scorecard import Scorecard, to_sql

RULE = make_fairness_scorer("ratio", selection_rate=0.3)
LINEAR = {"hidden_layer_sizes": ()}
TREES = {"max_iter": 60, "n_jobs": 1, "random_state": 0}


def applicants(n_rows, seed):
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n_rows)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["income", "savings", "district"])
    X += np.outer(group, [0.8, 0, 1.5])
    merit = X["income"] + X["savings"] - 0.4
    targets = {
        "label": (merit + rng.logistic(size=n_rows) > 0).astype(int),
        "amount": merit + rng.normal(size=n_rows),
        "count": rng.poisson(np.exp(0.5 * merit - 2)),
    }
    return X, pd.DataFrame(targets), group


OLD, (X, Y, GROUP), NEW = applicants(3000, 0), applicants(4000, 1), applicants(30_000, 2)
BY = {"sensitive_features": GROUP}
IN_USE = {
    "XGBoost": XGBClassifier(n_estimators=60, max_depth=4, n_jobs=1),
    "a forest": RandomForestClassifier(30, random_state=0),
    "a GLM": LogisticRegression(),
}


def frozen(model, target="label"):
    return FrozenEstimator(clone(model).fit(OLD[0], OLD[1][target]))


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "cross-fitted"])
@pytest.mark.parametrize("name", IN_USE)
@pytest.mark.parametrize("model", [FairBoostingClassifier(**TREES), FairClassifier(**LINEAR)])
def test_a_corrected_model_keeps_its_rule_on_new_rows(model, name, is_frozen):
    in_use = frozen(IN_USE[name])
    assert -RULE(in_use, NEW[0], sensitive_features=NEW[2]) > 0.4
    offset = in_use if is_frozen else IN_USE[name]
    model = clone(model).set_params(offset=offset, max_unfairness=0.2, metric=RULE)
    model = pickle.loads(pickle.dumps(model.fit(X, Y["label"], **BY)))
    unfairness = -RULE(model, NEW[0], sensitive_features=NEW[2])
    assert unfairness <= 0.2
    assert unfairness == pytest.approx(model.expected_unfairness_, abs=0.1)
    aucs = [roc_auc_score(NEW[1]["label"], k.predict_proba(NEW[0])[:, 1]) for k in (in_use, model)]
    assert aucs[1] > aucs[0] - 0.04


@pytest.mark.parametrize(
    ("model", "old", "target", "link"),
    [
        (FairBoostingClassifier(3, **TREES), LogisticRegression(), "label", special.logit),
        (
            FairClassifier(max_unfairness=0.15, **LINEAR),
            LogisticRegression(),
            "label",
            special.logit,
        ),
        (FairRegressor(3, max_iter=5, random_state=0), LinearRegression(), "amount", np.array),
        (FairBoostingRegressor(3, loss="poisson", **TREES), PoissonRegressor(), "count", np.log),
    ],
)
def test_a_frozen_model_equals_a_column_of_its_scores(model, old, target, link):
    old = frozen(old, target)
    scores = old.predict_proba(X)[:, 1] if target == "label" else old.predict(X)
    with_column = X.assign(old=link(scores))
    by_hand = clone(model).set_params(offset="old").fit(with_column, Y[target], **BY)
    model = clone(model).set_params(offset=old).fit(X, Y[target], **BY)
    method = "decision_function" if target == "label" else "predict"
    expected = getattr(by_hand, method)(with_column)
    np.testing.assert_allclose(getattr(model, method)(X), expected, atol=1e-4)
    assert model.offset_ is old


def test_contributions_show_the_old_model_as_one_part():
    old = frozen(LogisticRegression())
    for model in FairBoostingClassifier(**TREES), FairClassifier(max_unfairness=0.15, **LINEAR):
        parts = model.set_params(offset=old).fit(X, Y["label"], **BY).contributions(X)
        assert list(parts) == [*X, "(offset)"]
        np.testing.assert_allclose(parts["(offset)"], old.decision_function(X), atol=1e-9)
        assert (model.decision_function(X) - parts.sum(axis=1)).std() < 1e-6
    assert model.effects_.set_index("feature").loc["(offset)", "effect"] == 1


def test_training_sees_scores_that_an_unfitted_model_has_not_fitted():
    """One neighbour repeats its training labels, which would leave nothing to correct."""
    model = FairClassifier(0, offset=KNeighborsClassifier(1), **LINEAR).fit(X, Y["label"])
    assert model.offset_.score(X, Y["label"]) == 1
    assert roc_auc_score(NEW[1]["label"], model.decision_function(NEW[0])) > 0.75


@pytest.mark.parametrize("old", [RandomForestClassifier(5), DecisionTreeClassifier()])
def test_probabilities_of_exactly_zero_or_one_become_the_rates_that_they_had(old):
    old = frozen(old.set_params(random_state=0))
    is_zero = old.predict_proba(X)[:, 1] == 0
    model = FairBoostingClassifier(0, offset=old, **TREES).fit(X, Y["label"])
    offset = model.contributions(X)["(offset)"]
    assert offset[is_zero].max() < offset[~is_zero].min()
    assert offset[is_zero].min() > special.logit(Y["label"][is_zero].mean()) - 1


def test_a_forest_that_predicts_no_claims_serves_under_a_log_link():
    old = frozen(RandomForestRegressor(5, random_state=0), "count")
    assert (old.predict(X) == 0).any()
    model = FairBoostingRegressor(0, loss="poisson", offset=old, **TREES).fit(X, Y["count"])
    assert model.predict(NEW[0]).mean() == pytest.approx(NEW[1]["count"].mean(), rel=0.1)


def test_a_pipeline_gets_the_raw_table_with_columns_that_we_would_refuse():
    def raw(table):
        days = pd.Timestamp("2020-01-01") + pd.to_timedelta((100 * table["income"]).round(), "D")
        return table.drop(columns="income").assign(
            joined=days, kind=np.where(table["savings"] > 0, "a", "b")
        )

    in_days = FunctionTransformer(
        lambda dates: (dates - pd.Timestamp("2020")) / pd.Timedelta("100D")
    )
    steps = (in_days, ["joined"]), (OneHotEncoder(), ["kind"])
    old = make_pipeline(make_column_transformer(*steps), LogisticRegression())
    model = FairBoostingClassifier(0, offset=old, **TREES).fit(raw(X), Y["label"])
    assert roc_auc_score(NEW[1]["label"], model.decision_function(raw(NEW[0]))) > 0.79
    assert not model.contributions(raw(X))["joined"].any()


def test_the_classes_are_matched_by_label():
    words = np.array(["repaid", "default"])
    old = FrozenEstimator(LogisticRegression().fit(OLD[0], words[OLD[1]["label"]]))
    model = FairClassifier(0, offset=old, **LINEAR).fit(X, words[Y["label"]])
    assert (model.predict(X) == old.predict(X)).mean() > 0.95
    with pytest.raises(ValueError, match="has the classes 'default', 'repaid', but y has 0, 1"):
        model.fit(X, Y["label"])
    with pytest.raises(ValueError, match="runs against y"):
        model.fit(X, words[1 - Y["label"]])


def test_an_unfitted_model_gets_the_weights(either_routing):
    weights = 1 + 3 * Y["label"].to_numpy()
    expected = (
        LogisticRegression().fit(X, Y["label"], sample_weight=weights / weights.mean()).intercept_
    )
    last = LogisticRegression()
    if either_routing:
        last.set_fit_request(sample_weight=True)
    model = FairClassifier(0, offset=make_pipeline(last), **LINEAR)
    model.fit(X, Y["label"], sample_weight=weights / weights.sum())
    assert model.offset_[-1].intercept_ == pytest.approx(expected)
    with pytest.warns(FairnessWarning, match="takes no sample_weight"):
        model.set_params(offset=KNeighborsClassifier()).fit(X, Y["label"], sample_weight=weights)


@pytest.mark.parametrize(
    "old", [IN_USE["a forest"], XGBClassifier(n_jobs=1), DecisionTreeClassifier()]
)
def test_a_frozen_model_that_has_seen_the_rows_draws_a_warning(old):
    model = FairClassifier(0, offset=frozen(old), **LINEAR).fit(X, Y["label"])
    with pytest.warns(FairnessWarning, match="trained on these rows"):
        model.fit(OLD[0], OLD[1]["label"])


def test_a_timid_model_is_not_taken_to_have_seen_new_rows():
    old = frozen(LogisticRegression(C=0.001))
    assert (
        np.corrcoef(Y["label"] - old.predict_proba(X)[:, 1], old.decision_function(X))[0, 1] > 0.2
    )
    FairClassifier(0, offset=old, **LINEAR).fit(X, Y["label"])


def test_a_fitted_model_that_is_not_frozen_draws_a_warning():
    model = FairClassifier(max_unfairness=0.15, offset=frozen(IN_USE["a GLM"]).estimator, **LINEAR)
    for estimator in model, FairSearchCV(model, cv=2):
        with pytest.warns(FairnessWarning, match="FrozenEstimator"):
            estimator.fit(X, Y["label"], **BY)


@pytest.mark.parametrize(
    ("model", "old", "target", "message"),
    [
        (FairBoostingClassifier(0), LinearSVC(), Y["label"], "CalibratedClassifierCV"),
        (FairBoostingRegressor(0), LogisticRegression(), Y["label"], "is a classifier"),
        (FairBoostingClassifier(0), LogisticRegression(), Y["label"] + GROUP, "needs two classes"),
    ],
)
def test_a_model_of_another_kind_is_refused(model, old, target, message):
    with pytest.raises(ValueError, match=message):
        model.set_params(offset=old).fit(X, target)


def test_an_error_of_the_other_model_says_where_it_came_from():
    jobs = pd.DataFrame({"job": ["solo"] + ["a", "b", "c"] * 1333})
    model = FairBoostingClassifier(0, offset=make_pipeline(OneHotEncoder(), LogisticRegression()))
    with pytest.raises(ValueError, match="cross-fitting.*handle_unknown"):
        model.fit(jobs, Y["label"])
    with pytest.raises(ValueError, match="not fitted"):
        model.set_params(offset=FrozenEstimator(XGBClassifier())).fit(X, Y["label"])


def test_a_later_fit_without_a_model_forgets_it():
    model = FairBoostingClassifier(0, offset=LogisticRegression(), **TREES).fit(X, Y["label"])
    expected = FairBoostingClassifier(0, **TREES).fit(X, Y["label"]).predict_proba(X)
    refitted = model.set_params(offset=None).fit(X, Y["label"])
    np.testing.assert_array_equal(refitted.predict_proba(X), expected)


def test_exports_that_cannot_include_the_model_name_the_way_that_works():
    old = frozen(LogisticRegression())
    model = FairClassifier(0, offset=old, max_bins=4, **LINEAR).fit(X, Y["label"])
    assert not hasattr(model, "partial_fit")
    with pytest.raises(ValueError, match="query cannot include.*as a column"):
        to_sql(model, table="applications")
    with pytest.raises(ValueError, match="scorecard cannot include"):
        Scorecard.from_estimator(model, favorable_label=1)
    skl2onnx = pytest.importorskip("skl2onnx")
    from fairipm.onnx import register

    register()
    with pytest.raises(ValueError, match="ONNX graph cannot include"):
        skl2onnx.to_onnx(model, X[:1].to_numpy(np.float32))


@pytest.mark.slow
def test_a_search_of_the_penalty_does_not_judge_a_forest_on_its_own_rows():
    model = FairBoostingClassifier(offset=RandomForestClassifier(20, random_state=0), **TREES)
    search = FairSearchCV(model, max_unfairness=0.1, fairness_weights=[0, 10], cv=2)
    scores = search.fit(X, Y["label"], **BY).predict_proba(NEW[0])[:, 1]
    assert kolmogorov_unfairness(None, scores, sensitive_features=NEW[2]) <= 0.1


@pytest.mark.slow
def test_searches_and_audits_take_a_corrected_model():
    old = frozen(IN_USE["XGBoost"])
    model = FairBoostingClassifier(offset=old, max_unfairness=0.2, metric=RULE, **TREES)
    search = FairSearchCV(model, scoring="roc_auc").fit(X, Y["label"], **BY)
    options = {"sensitive_features": NEW[2], "baseline": old}
    report = AuditReport.from_estimator(search, NEW[0], NEW[1]["label"], **options)
    assert report.budget["verdict"].item() == "holds"
    drivers = report.drivers.set_index("feature")["contribution"].abs()
    assert drivers["(offset)"] > 0.5
    assert "The model that is corrected" in report._repr_html_()

    unfitted = FairBoostingClassifier(0, offset=LogisticRegression(), **TREES)
    grid = GridSearchCV(unfitted, {"offset__C": [0.01, 1]}, cv=2).fit(X, Y["label"])
    assert grid.best_params_["offset__C"] == grid.best_estimator_.offset_.C


def test_a_search_around_another_model_names_this_route():
    with pytest.raises(TypeError, match=r"FairBoostingClassifier\(offset=model\)"):
        FairSearchCV(XGBClassifier(), max_unfairness=0.1).fit(X, Y["label"], **BY)
