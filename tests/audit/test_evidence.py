"""The page checks what it is given against the rows, and covers all that the rule asks about."""

from concurrent.futures import ThreadPoolExecutor

import lightgbm
import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import special

from fairipm import FairBoostingClassifier, FairnessWarning, FairSearchCV, Grouping
from fairipm.metrics import group_report, unfairness_report
from tests.audit.pages import BOOSTING, GROUP, MODEL, PROBA, SEX, VALUE, X, Y, audit, audit_model

THIRDS = np.arange(1200) % 3
FAIR = special.expit(X[:, 1])  # which does not depend on the group
ODDS = {"criterion": "equalized_odds", "max_unfairness": 0.5}


def test_merged_spellings_are_listed():
    page = audit(PROBA, np.where((np.arange(1200) % 50 == 0) & (SEX == "f"), "F ", SEX))
    pd.testing.assert_frame_equal(page.report.groups, audit(PROBA).report.groups)
    assert page.sections["Spellings that were merged"] == "“F ” is counted as “f”."


def test_a_blank_outcome_is_a_missing_one():
    words = np.take(["no", "yes"], Y).astype(object)
    blank, missing = (audit(PROBA, y=np.where(THIRDS, words, each)) for each in ("", None))
    assert blank.text == missing.text


def test_the_class_that_the_scores_speak_for_is_not_guessed():
    words = np.take(["denied", "approved"], Y)
    with pytest.raises(ValueError, match="pos_label must name"):
        audit(PROBA, y=words)
    for y, named in (words, {"pos_label": "denied"}), (1 - Y, {}):
        with pytest.raises(ValueError, match="rises with the other one. Pass pos_label=('appr|0)"):
            audit(PROBA, y=y, **named)
    for reversed_ in np.c_[PROBA, 1 - PROBA], PROBA < 0.5:
        with pytest.raises(ValueError, match="rises with the other one"):
            audit(reversed_, y=Y)
    with pytest.raises(ValueError, match="Make an outcome that is not known NaN"):
        audit_model(MODEL, y=np.where(THIRDS, Y, -1))
    assert (audit(PROBA, y=words, pos_label="approved").report.groups["auc"] > 0.9).all()


def test_contributions_must_add_up_to_the_scores():
    parts = X * MODEL.coef_
    for wrong in -parts, parts[:, :1], parts[::-1], 2 * parts:
        with pytest.raises(ValueError, match="do not add up"):
            audit(PROBA, contributions=wrong)
    with pytest.raises(ValueError, match="do not add up"):
        audit(PROBA > 0.5, contributions=-parts)
    logged = audit(PROBA.round(3), contributions=parts).report.drivers
    pd.testing.assert_frame_equal(logged, audit_model(MODEL).report.drivers)


def test_a_shap_explanation_gives_its_values_and_names():
    shap = pytest.importorskip("shap")
    parts = pd.DataFrame(X * MODEL.coef_, columns=[*"abcd"])
    explanation = shap.Explanation(parts.to_numpy(), np.zeros(1200), feature_names=[*"abcd"])
    drivers = [audit(PROBA, contributions=each).report.drivers for each in (parts, explanation)]
    pd.testing.assert_frame_equal(*drivers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_unfairness": 5}, "For 5%, pass 0.05"),
        ({"max_unfairness": 5, "metric": "mean"}, "For 5%, pass 0.05"),
        ({"metric": "ratio", "threshold": 50, "favorable": "low"}, "0.5 for 50%"),
    ],
)
def test_percents_are_not_taken_for_fractions(options, message):
    with pytest.raises(ValueError, match=message):
        audit(PROBA, **options)
    assert audit(100 * PROBA, metric="mean", max_unfairness=5).report.budget["value"].item() > 5


@pytest.mark.parametrize("min_size", [0, 30])
def test_a_stratum_with_no_known_group_is_refused(min_size):
    grouping = Grouping(missing="ignore", min_size=min_size)
    with pytest.raises(ValueError, match="missing in every row where y = 0"):
        audit(FAIR, np.where(Y, SEX, None), y=Y, grouping=grouping, **ODDS)


def test_a_rule_does_not_hold_for_a_group_that_cannot_be_measured():
    groups = np.take([*"abc"], THIRDS)
    assert audit(FAIR, groups, y=Y, **ODDS).report.budget["verdict"].item() == "holds"
    for y in np.where(THIRDS, Y, 1), np.where(THIRDS, Y, np.nan):
        with pytest.warns(FairnessWarning, match="No rows for group 'a'"):
            assert audit(FAIR, groups, y=y, **ODDS).report.budget["verdict"].item() == "undecided"
    model = FairBoostingClassifier(**BOOSTING).fit(X, Y, sensitive_features=groups)
    with pytest.warns(FairnessWarning, match="No rows for group 'a'"):
        page = audit_model(model, np.take([*"bc"], THIRDS % 2), max_unfairness=0.5)
    assert page.report.budget["verdict"].item() == "undecided"


def test_a_period_with_no_outcomes_is_shown_as_not_measurable():
    with pytest.warns(FairnessWarning, match="In the period 3"):
        page = audit(FAIR, y=np.where(THIRDS < 2, Y, np.nan), period=1 + THIRDS, **ODDS)
    assert page.report.periods["value"].isna().tolist() == [False, False, True]
    assert page.row("3") == ["400", "not measurable", "undecided"]


@pytest.mark.parametrize(
    "labels",
    [
        ["01.11.2025", "01.12.2025", "01.01.2026"],
        ["30.11.2025", "01.12.2025", "15.12.2025"],
        ["11/30/2025", "12/1/2025", "1/2/2026"],
        ["11.2025", "12.2025", "1.2026"],
        ["15 Mar 2026", "1 Apr 2026", "2 Apr 2026"],
        [201912, 202001, 202011],
    ],
    ids=str,
)
def test_periods_are_in_the_order_of_time(labels):
    periods = audit(PROBA, period=np.take(labels, 2 - THIRDS)).report.periods
    assert periods["period"].tolist() == labels


@pytest.mark.parametrize(
    "labels",
    [
        [11.2025, 12.2025, 1.2026],
        [112025, 122025, 12026],
        ["Q4 25", "Q1 26", "Q2 26"],
        [*"xyz"],
        ["Nov", "Dec", "Jan"],
        ["1125", "1225", "0126"],
        [11, 12, 1],
    ],
    ids=str,
)
def test_periods_that_do_not_show_their_order_are_refused(labels):
    with pytest.raises(ValueError, match="do not show their order"):
        audit(PROBA, period=np.take(labels, THIRDS))


def test_adjusted_rows_in_a_level_of_one_group_are_not_counted_as_compared():
    level = np.where(np.arange(1200) < 500, 2 + GROUP, THIRDS % 2)
    options = {"control_features": level, "grouping": Grouping(over_controls="adjusted")}
    assert "Only 700 rows share a control level" in audit(VALUE, **options).found
    row = unfairness_report(None, VALUE, sensitive_features=SEX, n_resamples=5, **options).iloc[0]
    assert (row["n_a"] + row["n_b"], row["n_set_aside"]) == (700, 500)


def test_there_is_no_calibration_among_rows_of_one_outcome():
    table = group_report(Y, PROBA, sensitive_features=SEX, criterion="equal_opportunity")
    assert table.filter(like="calibration_gap").isna().all(axis=None)


def test_with_weights_gains_and_losses_are_not_said_to_balance():
    page = audit(PROBA, baseline=FAIR, selection_rate=0.5, sample_weight=1 + 9 * GROUP)
    assert abs(page.report.swaps.eval("gained - lost").sum()) > 20
    assert "need not balance" in page.text
    assert "another’s loss" not in page.text


def test_a_verdict_on_estimated_groups_carries_its_assumption():
    proxy = pd.DataFrame({"p": 0.1 + 0.8 * (THIRDS == 0), "q": 0.9 - 0.8 * (THIRDS == 0)})
    grouping = Grouping({"race": {"a": "p", "b": "q"}})
    cell = audit(FAIR, proxy, grouping=grouping, max_unfairness=0.5).row("race")[-1]
    assert cell.startswith("holds if the groups’ probabilities are accurate")


def test_a_refitted_model_has_no_certificate():
    model = FairBoostingClassifier(max_unfairness=0.7, **BOOSTING)
    search = FairSearchCV(model, confidence_level=0.9, cv=2).fit(X, Y, sensitive_features=SEX)
    assert "the search certified its budget" in audit_model(search).found
    search.best_estimator_.fit(X[:600], Y[:600], sensitive_features=SEX[:600])
    assert not search.certified_
    found = audit_model(search).found
    assert "certified its budget" not in found
    assert "fitted again" in found


def test_drawing_never_touches_matplotlibs_settings(monkeypatch):
    report = audit(PROBA, y=Y, threshold=0.5, period=THIRDS).report
    for method in "__setitem__", "update":
        monkeypatch.setattr(matplotlib.RcParams, method, None, raising=False)
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(lambda _: report._repr_html_(), range(4)))) == 1


def test_a_native_booster_is_sent_to_from_predictions():
    booster = lightgbm.train({"verbosity": -1}, lightgbm.Dataset(X, Y), 2)
    for model, baseline in (booster, None), (MODEL, booster):
        with pytest.raises(TypeError, match="from_predictions"):
            audit_model(model, baseline=baseline)
