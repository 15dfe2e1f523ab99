"""With several rows for each person, every interval counts people."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

from fairipm import FairBoostingClassifier, FairnessWarning, FairSearchCV, Grouping
from fairipm.audit import AuditReport
from fairipm.metrics import group_report, unfairness_report
from tests.audit.pages import BOOSTING, PROBA, QUICK, SEX, Page, X, Y, audit, audit_model

PERSON = np.arange(len(Y)).repeat(8)
REPEATED = {"sensitive_features": SEX[PERSON], "groups": PERSON, "random_state": 0}


def visits(seed, sizes, alike, shift=0.0):
    """Twelve standard normal scores of each person, with this correlation."""
    rng = np.random.default_rng(seed)
    person = np.arange(sum(sizes)).repeat(12)
    group = np.repeat([0, 1], sizes)[person]
    own, noise = rng.normal(size=sum(sizes))[person], rng.normal(size=len(person))
    scores = np.sqrt(alike) * own + np.sqrt(1 - alike) * noise - shift * group
    return scores, {"sensitive_features": group, "groups": person, "random_state": seed}


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "alike"), [((150, 150), 0.9), ((150, 15), 0.5)])
def test_a_fair_model_seldom_draws_an_alarm_and_intervals_cover(sizes, alike):
    truths = {"mean_gap": -0.3, "median_gap": -0.3}
    truths["impact_ratio"] = stats.norm.sf(1.3) / stats.norm.sf(1)
    alarms, hits = [], []
    for seed in range(80):
        scores, rows = visits(seed, sizes, alike)
        alarms.append(unfairness_report(None, scores, **rows, n_resamples=39)["p_value"] <= 0.05)
        scores = scores - 0.3 * rows["sensitive_features"]
        options = {"threshold": 1, "grouping": Grouping(reference=0), "n_resamples": 1}
        row = group_report(None, scores, **rows, **options).iloc[1]
        hits.append([row[f"{k}_low"] <= v <= row[f"{k}_high"] for k, v in truths.items()])
    assert np.mean(alarms, axis=0).max() <= 0.125
    assert np.mean(hits, axis=0).min() >= 0.875


def test_rows_that_are_not_alike_keep_their_narrow_intervals():
    scores, rows = visits(0, (300, 300), 0.0, shift=0.3)
    by_person = group_report(None, scores, **rows, threshold=1).iloc[1]
    by_row = group_report(None, scores, **rows | {"groups": None}, threshold=1).iloc[1]
    for name in "gap", "mean_gap", "median_gap", "impact_ratio":
        widths = [each[f"{name}_high"] - each[f"{name}_low"] for each in (by_person, by_row)]
        assert widths[0] == pytest.approx(widths[1], rel=0.35)


def test_every_interval_of_repeated_rows_is_that_of_the_people():
    model, old = LogisticRegression().fit(X, Y), LogisticRegression(C=0.001).fit(X, Y)
    month = np.arange(len(Y)) % 2
    options = {"baseline": old, "metric": "mean", "max_unfairness": 0.1, "threshold": 0.5}
    once = AuditReport.from_estimator(
        model, X, Y, sensitive_features=SEX, period=month, random_state=0, **options
    )
    repeated = AuditReport.from_estimator(
        model, X[PERSON], Y[PERSON], period=month[PERSON], **REPEATED, **options
    )
    ends = {"budget": ["ci_"], "periods": ["ci_"], "distances": ["ci_"], "drivers": [""]}
    ends |= {"comparison": ["change_"], "swaps": ["change_"]}
    ends["groups"] = ["gap_", "impact_ratio_", "mean_gap_", "median_gap_", "calibration_gap_"]
    for name, prefixes in ends.items():
        for prefix in prefixes:
            tables = getattr(once, name), getattr(repeated, name)
            widths = [each[f"{prefix}high"] - each[f"{prefix}low"] for each in tables]
            np.testing.assert_allclose(*widths, rtol=0.25, err_msg=f"{name}: {prefix}")


def test_one_row_for_each_person_changes_nothing():
    plain = group_report(Y, PROBA, sensitive_features=SEX, threshold=0.5, random_state=0)
    ids = [f"patient {k}" for k in range(len(Y))]
    named = group_report(
        Y, PROBA, sensitive_features=SEX, threshold=0.5, random_state=0, groups=ids
    )
    pd.testing.assert_frame_equal(plain, named)


def by_person(scores, sex, person, **params):
    rows = {"sensitive_features": sex, "groups": person}
    return Page(AuditReport.from_predictions(None, scores, **rows, **QUICK, **params))


def test_the_page_says_what_it_counted():
    assert "take each row to be a different person" in audit(PROBA).found
    weighted = audit(PROBA, sample_weight=1 + Y).found
    assert "a row counts as one observation, whatever its weight" in weighted
    page = by_person(PROBA[PERSON], SEX[PERSON], PERSON)
    assert "on 9,600 rows of 1,200 people" in page.found
    assert "different person" not in page.found


def test_the_page_withholds_a_group_of_two_people_however_many_their_rows():
    sex = np.where(PERSON < 2, "x", SEX[PERSON])
    with pytest.warns(FairnessWarning, match=r"group 'x' \(16 rows of 2 people\)"):
        page = by_person(PROBA[PERSON], sex, PERSON)
    assert page.row("x") == ["16", "too few people to show"]


def test_a_few_large_sites_are_not_people():
    with pytest.warns(FairnessWarning, match="taken as sites.*intervals count rows"):
        page = by_person(PROBA, SEX, np.arange(len(Y)) % 10)
    pd.testing.assert_frame_equal(page.report.groups, audit(PROBA).report.groups)


@pytest.mark.parametrize("is_search", [False, True])
def test_a_model_that_was_fitted_with_groups_is_not_audited_without_them(is_search):
    model = FairBoostingClassifier(**BOOSTING)
    if is_search:
        model = FairSearchCV(model, max_unfairness=0.9, fairness_weights=[0], cv=2)
    model.fit(X, Y, sensitive_features=SEX, groups=np.arange(len(Y)) // 2)
    with pytest.raises(ValueError, match="fitted with groups"):
        audit_model(model)
    report = AuditReport.from_estimator(model, X, Y, sensitive_features=SEX, groups=range(len(Y)))
    assert len(report.groups) == 2


def test_a_searchs_margin_counts_people():
    model = FairBoostingClassifier(**BOOSTING)
    search = FairSearchCV(model, max_unfairness=0.9, fairness_weights=[0], cv=2)
    once = search.fit(X, Y, sensitive_features=SEX).cv_results_["margin"]
    search.fit(X[PERSON], Y[PERSON], sensitive_features=SEX[PERSON], groups=PERSON)
    assert search.cv_results_["margin"] == pytest.approx(once, rel=0.3)


def test_a_few_people_with_many_rows_are_still_people():
    rng, person = np.random.default_rng(0), np.arange(25).repeat(52)
    scores = rng.normal(size=25)[person] + 0.1 * rng.normal(size=len(person))
    page = by_person(scores, person % 2, person, max_unfairness=0.1)
    assert page.report.budget["verdict"].item() == "undecided"
