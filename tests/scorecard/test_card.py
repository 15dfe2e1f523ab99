import pickle

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from fairipm import FairBoostingClassifier, FairClassifier, FairRegressor, FairSearchCV
from fairipm.metrics import ratio_unfairness
from fairipm.scorecard import Scorecard
from tests.audit.pages import audit_model
from tests.scorecard.applicants import LINEAR, MODEL, NEW, SEX, SEX_NEW, Y_NEW, X, Y, to_a_rule

CARD = Scorecard.from_estimator(MODEL)


def rows_in(line, table):
    """Find a line's rows from what the table prints."""
    x = table[line.feature]
    if line.level == "(missing)":
        return x.isna()
    if line.level == "x = -9":
        return x == -9
    if line.feature in ("job", "branch", "age"):
        return x.astype(object).map(str) == str(line.level)
    return (x != -9) & (line.low < x) & (x <= line.high)


def test_the_printed_table_gives_the_points_the_rows_and_their_rates():
    base, *lines = CARD.table.itertuples()
    assert CARD.table["points"].dtype.kind == "i"
    by_hand = base.points + sum(line.points * rows_in(line, NEW) for line in lines)
    np.testing.assert_array_equal(CARD.points(NEW), by_hand)
    assert (base.rows, base.bad_rate) == (len(X), pytest.approx(np.mean(Y == "default")))
    for line in lines:
        outcomes = pd.Series(Y == "default")[rows_in(line, X)]
        assert line.rows == len(outcomes)
        assert line.bad_rate == pytest.approx(outcomes.mean(), nan_ok=True)


def test_the_scale_is_the_one_that_was_asked_for():
    card = Scorecard.from_estimator(MODEL, base_points=500, base_odds=10, points_to_double=40)
    bad, good = MODEL.predict_proba(NEW).T
    exact = 500 + 40 * np.log2(good / bad / 10)
    assert np.abs(card.points(NEW) - exact).max() <= 0.5 * (X.shape[1] + 1)
    assert np.mean(card.points(NEW) - exact) == pytest.approx(0, abs=0.6)
    np.testing.assert_allclose(card.predict_proba(NEW)[:, 0], bad, atol=0.02)


@pytest.mark.parametrize(
    ("labels", "pos_label", "favorable"),
    [((1, 0), None, "low"), ((0, 1), None, "high"), (("bad", "good"), "good", "high")],
)
def test_more_points_are_better_however_the_outcome_is_named(labels, pos_label, favorable):
    model = to_a_rule(np.where(Y == "default", *labels), pos_label, favorable)
    card = Scorecard.from_estimator(model)
    assert card.favorable_label_ == labels[1]
    assert np.abs(card.points(NEW) - CARD.points(NEW)).max() <= 2
    np.testing.assert_array_equal(card.predict(NEW) == labels[1], card.points(NEW) >= card.cut_off)
    assert np.mean(card.predict(NEW) == model.predict(NEW)) > 0.98


def test_it_asks_for_the_good_class_if_the_rule_does_not_say_and_checks_it_if_it_does():
    model = FairClassifier(0, max_bins=4, **LINEAR).fit(X, Y)
    with pytest.raises(ValueError, match="Pass favorable_label: the one of 'default', 'repaid'"):
        Scorecard.from_estimator(model)
    card = Scorecard.from_estimator(model, favorable_label="repaid")
    assert np.corrcoef(card.points(NEW), CARD.points(NEW))[0, 1] > 0.9
    with pytest.raises(ValueError, match="makes the other class the good one"):
        Scorecard.from_estimator(MODEL, favorable_label="default")


def test_every_decline_has_reasons_which_are_its_largest_losses():
    reasons, is_declined = CARD.reasons(NEW, n=9), CARD.predict(NEW) == "default"
    np.testing.assert_array_equal(reasons["reason_1"].notna(), is_declined)
    losses = -CARD.contributions(NEW)[is_declined]  # the second class is "repaid"
    assert reasons["reason_1"][is_declined].tolist() == losses.idxmax(axis=1).tolist()
    assert (reasons[is_declined].count(axis=1) == (losses >= np.log(2) / 20).sum(axis=1)).all()
    assert not reasons[NEW["owns"]].eq("owns").any(axis=None)


@pytest.mark.filterwarnings("ignore:Many rows share a score")
def test_the_audit_judges_the_whole_points():
    coarse = Scorecard.from_estimator(MODEL, points_to_double=1)
    for card in CARD, coarse:
        page = audit_model(card, SEX_NEW, NEW, Y_NEW, baseline=MODEL)
        served = ratio_unfairness(None, card.predict(NEW) == "repaid", sensitive_features=SEX_NEW)
        assert f"with a lowest impact ratio of {1 - served:.3f}" in page.found
        assert page.report.budget["budget"].item() == 0.2
        changed = card.predict(NEW) != MODEL.predict(NEW)
        assert page.report.swaps[["gained", "lost"]].to_numpy().sum() == changed.sum()
        assert set(page.report.drivers["feature"]) == set(X.columns)


def test_it_saves_loads_clones_and_does_not_follow_a_later_fit():
    model = to_a_rule()
    card = Scorecard.from_estimator(model)
    model.fit(NEW, Y_NEW, sensitive_features=SEX_NEW)
    saved = skops.io.dumps(card)
    trusted = skops.io.get_untrusted_types(data=saved)
    assert all(name.startswith("fairipm.") for name in trusted)
    refitted = clone(card).fit(X, Y, sensitive_features=SEX)
    for each in pickle.loads(pickle.dumps(card)), skops.io.loads(saved, trusted=trusted), refitted:
        pd.testing.assert_frame_equal(each.table, CARD.table)
        np.testing.assert_array_equal(each.predict(NEW), CARD.predict(NEW))


def test_a_search_stands_for_its_best_model():
    search = FairSearchCV(clone(MODEL), cv=2, scoring="roc_auc").fit(X, Y, sensitive_features=SEX)
    cards = map(Scorecard.from_estimator, (search, search.best_estimator_))
    pd.testing.assert_frame_equal(*(card.table for card in cards))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (FairClassifier(0, **LINEAR), "'income'.*have a slope.*max_bins"),
        (FairClassifier(0, max_iter=1), "hidden_layer_sizes=.."),
        (FairBoostingClassifier(0, max_iter=1), "not trees"),
        (FairRegressor(0, max_bins=3, **LINEAR), "needs a classifier"),
        (CalibratedClassifierCV(FrozenEstimator(MODEL)), "CalibratedClassifierCV around"),
    ],
)
def test_what_has_no_whole_points_is_refused(model, message):
    y = Y == "default" if isinstance(model, FairRegressor) else Y
    model.fit(X.drop(columns="age") if "trees" in message else X, y)
    with pytest.raises(ValueError, match=message):
        Scorecard.from_estimator(model, favorable_label="repaid")
