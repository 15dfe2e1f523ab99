"""A rule is stated once, and everything that measures a model takes it from there."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import fairipm
from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairSearchCV,
    Grouping,
    fairness_path,
)
from fairipm.metrics import (
    kolmogorov_scorer,
    kolmogorov_unfairness,
    make_fairness_scorer,
    ratio_scorer,
)
from fairipm.plot import GroupCDFDisplay
from tests.audit.pages import (
    AGE,
    BOOSTING,
    MODEL,
    PROBA,
    SEX,
    VALUE,
    F,
    M,
    X,
    Y,
    audit,
    audit_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:The (budget of|rule costs)")
BY = {"sensitive_features": pd.Series(SEX, name="sex")}


def ratio(selected):
    rates = selected[F].mean(), selected[M].mean()
    return pytest.approx(1 - min(rates) / max(rates))


def gap(scores, rows=True):
    return pytest.approx(stats.ks_2samp(scores[F & rows], scores[M & rows]).statistic)


def budgeted(budget=0.3, **cut_off):
    rule = make_fairness_scorer("ratio", **cut_off)
    return FairBoostingClassifier(max_unfairness=budget, metric=rule, **BOOSTING | {"max_iter": 60})


def value(page):
    return page.report.budget["value"].item()


def test_each_model_keeps_its_own_cut_off(routing):
    model = budgeted(threshold=0.3).fit(X, Y, **BY)
    wrapped = FixedThresholdClassifier(budgeted(threshold=0.3), threshold=0.65).fit(X, Y, **BY)
    scores = model.predict_proba(X)[:, 1]
    assert (
        value(audit_model(wrapped)) == ratio(scores >= 0.65) == -ratio_scorer(wrapped, X, Y, **BY)
    )
    assert "differs from it in response_method and threshold" in audit_model(wrapped).found
    assert value(audit_model(wrapped, threshold=0.4)) == ratio(scores >= 0.4)

    other = budgeted(threshold=0.45).fit(X, Y, **BY)
    expected = [(wrapped, scores >= 0.65), (other, other.predict_proba(X)[:, 1] >= 0.45)]
    for baseline, selected in [*expected, (MODEL, PROBA >= 0.3)]:
        page = audit_model(model, baseline=baseline)
        assert page.report.comparison.iloc[-1]["baseline"] == ratio(selected)
        assert page.report.swaps["gained"].sum() == ((scores >= 0.3) & ~selected).sum()
        assert ("its own cut-off." in page.text) == (baseline is not MODEL)


def test_scorers_plots_and_the_audit_ask_the_models_question():
    people = pd.DataFrame({"sex": SEX, "age": AGE})
    options = {"criterion": "equal_opportunity", "grouping": Grouping({"sex": "sex"})}
    model = FairBoostingClassifier(**options, **BOOSTING).fit(X, Y, sensitive_features=people)
    scores, rows = model.predict_proba(X)[:, 1], {"sensitive_features": people}
    ((_, low, high, *_),) = GroupCDFDisplay.from_estimator(model, X, Y, **rows).gaps.values()
    audited = value(audit_model(model, people, max_unfairness=0.5))
    for actual in -kolmogorov_scorer(model, X, Y, **rows), high - low, audited:
        assert actual == gap(scores, Y == 1)
    old_question = make_fairness_scorer(criterion="statistical_parity", grouping=Grouping())
    assert -old_question(model, X, Y, **BY) == gap(scores)


def test_a_scorer_inherits_the_cut_off_and_its_direction_only_for_the_same_metric():
    model = budgeted(selection_rate=0.25, favorable="low").fit(X, Y, **BY)
    scores = model.predict_proba(X)[:, 1]
    assert -ratio_scorer(model, X, Y, **BY) == ratio(scores <= np.sort(scores)[299])
    assert -kolmogorov_scorer(model, X, Y, **BY) == gap(scores)
    assert audit_model(model, metric="mean").report.budget is None


@pytest.mark.parametrize("n_jobs", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_scorer_that_states_a_criterion_asks_every_candidate_one_question(routing, n_jobs):
    criteria, everyone = ["equalized_odds", "risk_parity"], np.arange(len(Y))
    scoring = make_fairness_scorer(criterion="statistical_parity")
    options = {"scoring": scoring, "cv": [(everyone, everyone)], "n_jobs": n_jobs}
    search = GridSearchCV(FairBoostingClassifier(**BOOSTING), {"criterion": criteria}, **options)
    results = search.fit(X, Y, **BY).cv_results_["mean_test_score"]
    for criterion, score in zip(criteria, results, strict=True):
        model = FairBoostingClassifier(criterion=criterion, **BOOSTING).fit(X, Y, **BY)
        assert -score == gap(model.predict_proba(X)[:, 1])
    assert "under its own criterion" not in audit_model(search).text
    search.set_params(scoring=kolmogorov_scorer).fit(X, Y, **BY)
    assert "Each alternative was measured under its own criterion" in audit_model(search).text


def test_a_grid_over_another_steps_criterion_leaves_the_rule_alone(routing):
    model = FairBoostingClassifier(max_unfairness=0.3, criterion="equalized_odds", **BOOSTING)
    selector = SelectFromModel(DecisionTreeClassifier(random_state=0), threshold=0)
    everyone, grid = np.arange(len(Y)), {"selectfrommodel__estimator__criterion": ["gini"]}
    options = {"scoring": kolmogorov_scorer, "cv": [(everyone, everyone)]}
    search = GridSearchCV(make_pipeline(selector, model), grid, **options).fit(X, Y, **BY)
    expected = kolmogorov_unfairness(Y, search.predict_proba(X), criterion="equalized_odds", **BY)
    assert -search.best_score_ == expected
    budget = audit_model(search).report.budget
    assert budget[["budget", "value"]].to_numpy().tolist() == [[0.3, expected]]


def test_an_argument_wins_even_if_it_equals_the_default():
    rule = make_fairness_scorer("ratio", threshold=0.5, favorable="low")
    assert value(audit(PROBA, metric=rule, max_unfairness=0.2)) == ratio(PROBA < 0.5)
    page = audit(PROBA, metric=rule, max_unfairness=0.2, favorable="high")
    assert value(page) == ratio(PROBA >= 0.5)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"criterion": "equalized_odds"}, "criterion='equalized_odds', but its metric has"),
        ({"kernel": "gaussian"}, "replaces the penalty and its kernel"),
        ({"fairness_weight": 1}, "replaces the penalty and its fairness_weight"),
        ({"bandwidth": 0.3}, "replaces the penalty and its bandwidth"),
    ],
)
def test_a_parameter_that_the_rule_would_override_is_refused(params, message):
    model = budgeted(threshold=0.5, criterion="equal_opportunity").set_params(**params)
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y, **BY)


def test_a_model_that_was_fitted_with_controls_is_not_judged_without_them():
    model = FairBoostingClassifier(max_unfairness=0.3, **BOOSTING)
    model.fit(X, Y, control_features=AGE, **BY)
    for measure in lambda: audit_model(model), lambda: kolmogorov_scorer(model, X, Y, **BY):
        with pytest.raises(ValueError, match=r"control_features.*grouping=Grouping\(\)"):
            measure()
    assert audit_model(model, grouping=Grouping()).report.budget is None
    assert audit_model(model, control_features=AGE).report.budget["budget"].item() == 0.3


def test_a_budget_in_amounts_does_not_cross_a_transformed_target():
    def logged(budget):
        inner = FairBoostingRegressor(max_unfairness=budget, metric="mean", **BOOSTING)
        return TransformedTargetRegressor(inner, func=np.log, inverse_func=np.exp)

    amounts = 1000 * np.exp(VALUE / 4)
    with pytest.raises(ValueError, match="units of the transformed target"):
        FairSearchCV(logged(100)).fit(X, amounts, **BY)
    with pytest.raises(ValueError, match="limits nothing, because y spans only"):
        logged(100).fit(X, amounts, **BY)
    assert audit_model(logged(0.1).fit(X, amounts, **BY), y=amounts).report.budget is None


@pytest.fixture(scope="module")
def search():
    model = FairBoostingClassifier(max_unfairness=0.25, **BOOSTING | {"max_iter": 60, "margin": 1})
    return FairSearchCV(model, cv=2).fit(X, Y, control_features=pd.Series(AGE, name="age"), **BY)


def test_a_searchs_model_is_audited_against_the_users_budget(search):
    model = pickle.loads(pickle.dumps(search.best_estimator_))
    assert model.max_unfairness != 0.25
    assert audit_model(model, control_features=AGE).report.budget["budget"].item() == 0.25


def test_the_page_notices_another_attribute_or_other_controls(search):
    other = pd.Series(np.take(["old", "young"], np.arange(1200) % 2), name="tenure")
    for model in search, search.best_estimator_:
        assert "differs" not in audit_model(model, control_features=AGE).found
        assert "in the attribute “tenure”" in audit_model(model, other, control_features=AGE).found
        assert "in the controls" in audit_model(model, control_features=other).found


def test_an_infinite_budget_leaves_an_attribute_free():
    rows = {"sensitive_features": pd.DataFrame({"sex": SEX, "age": AGE})}
    budgets, separate = {"sex": 0.3, "age": np.inf}, Grouping("separate")
    model = FairBoostingClassifier(max_unfairness=budgets, grouping=separate, **BOOSTING)
    assert model.fit(X, Y, **rows).training_unfairness_ == gap(model.predict_proba(X)[:, 1])
    search = FairSearchCV(model, cv=2).fit(X, Y, **rows)
    assert search.best_unfairness_ <= 0.3
    page = audit_model(search, rows["sensitive_features"])
    assert page.report.budget["attribute"].tolist() == ["sex"]


def test_the_remedy_for_a_path_of_a_budget_works():
    model = budgeted(threshold=0.5)
    with pytest.raises(ValueError, match="neither max_unfairness nor metric"):
        fairness_path(model, X, Y, fairness_weights=[0], **BY)
    model.set_params(max_unfairness=None, metric="kolmogorov")
    assert len(fairness_path(model, X, Y, fairness_weights=[0], **BY)) == 1


def test_help_describes_every_parameter():
    report, metrics = fairipm.audit.AuditReport, fairipm.metrics
    kinds = [
        getattr(fairipm, name) for name in fairipm.__all__ if name.endswith(("er", "or", "CV"))
    ]
    functions = [getattr(metrics, n) for n in metrics.__all__ if n.endswith(("ness", "report"))]
    for public in *kinds, *functions, report.from_predictions, report.from_estimator:
        for name in inspect.signature(public).parameters:
            assert f"\n{name} : " in inspect.getdoc(public), (public, name)


def test_a_threshold_lapses_with_the_scale_of_its_scores():
    model = budgeted(threshold=0.0, response_method="decision_function").fit(X, Y, **BY)
    scorer = make_fairness_scorer("ratio", response_method="predict_proba")
    with pytest.raises(ValueError, match="needs a cut-off"):
        scorer(model, X, Y, **BY)


def test_a_calibrator_does_not_inherit_a_threshold_on_the_scores_that_it_replaces():
    model = budgeted(threshold=0.3).fit(X, Y, **BY)
    calibrated = CalibratedClassifierCV(FrozenEstimator(model)).fit(X, Y)
    assert -ratio_scorer(calibrated, X, Y, **BY) == ratio(calibrated.predict(X))


def test_a_grid_over_the_criterion_keeps_the_cut_off(routing):
    model, everyone = budgeted(threshold=0.3, favorable="low"), np.arange(len(Y))
    options = {"scoring": ratio_scorer, "cv": [(everyone, everyone)]}
    search = GridSearchCV(model, {"criterion": ["statistical_parity"]}, **options).fit(X, Y, **BY)
    assert -search.best_score_ == ratio(search.predict_proba(X)[:, 1] < 0.3)


def test_the_scorer_that_trained_a_model_still_needs_its_controls():
    rule = make_fairness_scorer(grouping=Grouping("separate"))
    model = FairBoostingClassifier(max_unfairness=0.3, metric=rule, **BOOSTING)
    with pytest.raises(ValueError, match="within control_features"):
        rule(model.fit(X, Y, control_features=AGE, **BY), X, Y, **BY)


def test_a_wrapped_budget_on_decisions_is_judged_on_the_wrappers():
    rule = make_fairness_scorer(response_method="predict")
    model = FairBoostingClassifier(max_unfairness=0.3, metric=rule, **BOOSTING).fit(X, Y, **BY)
    wrapped = FixedThresholdClassifier(FrozenEstimator(model), threshold=0.55).fit(X, Y)
    assert -kolmogorov_scorer(wrapped, X, Y, **BY) == pytest.approx(gap(wrapped.predict(X)))


def test_a_search_takes_an_own_metric_over_separate_attributes():
    def spread(y_true, y_pred, *, sensitive_features):
        return float(np.ptp(pd.Series(y_pred).groupby(sensitive_features["sex"].to_numpy()).mean()))

    model = FairBoostingClassifier(grouping=Grouping("separate"), **BOOSTING)
    search = FairSearchCV(model, max_unfairness=0.9, metric=spread, cv=2)
    groups = pd.DataFrame({"sex": SEX, "age": AGE})
    assert search.fit(X, Y, sensitive_features=groups).best_params_ == {"fairness_weight": 0}
