"""Numbers that were once wrong in silence, and a user's own metric."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from fairlearn.metrics import demographic_parity_difference
from scipy import special
from sklearn.linear_model import LogisticRegression

from fairipm import FairBoostingClassifier, FairnessWarning, FairSearchCV, Grouping
from fairipm.metrics import (
    group_report,
    kolmogorov_unfairness,
    make_fairness_scorer,
    ratio_unfairness,
)
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(600)
PROBA = special.expit(VALUE - X[:, 1])
RATES = [(PROBA[k == GROUP] >= 0.6).mean() for k in (0, 1)]
SHORTFALL = 1 - min(RATES) / max(RATES)
TEXT = np.take(["bad", "good"], Y)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("y", "names"),
    [
        (TEXT, [".pred_good", ".pred_bad"]),
        (Y, ["1", "0"]),
        (Y, ["p1", "p0"]),
        (Y == 1, ["True", "False"]),
    ],
)
def test_columns_that_name_their_classes_are_read_by_name(y, names, container):
    proba = container(dict(zip(names, [PROBA, 1 - PROBA], strict=True)))
    options = {"sensitive_features": GROUP, "threshold": 0.6, "pos_label": max(y.tolist())}
    assert ratio_unfairness(y, proba, **options) == pytest.approx(SHORTFALL)
    with pytest.raises(ValueError, match="but they are named"):
        ratio_unfairness(y, proba, labels=np.unique(y), **options)


@pytest.mark.parametrize("names", [["yes", "no"], ["default", "repaid"], ["p_1", "rest"]])
def test_names_that_cannot_confirm_the_order_are_refused(names):
    proba = pd.DataFrame(np.c_[PROBA, 1 - PROBA], columns=names)
    with pytest.raises(ValueError, match="do not each name a class"):
        ratio_unfairness(Y, proba, sensitive_features=GROUP, threshold=0.6)


@pytest.mark.parametrize("favorable", ["high", "low"])
def test_exactly_four_fifths_meets_the_rule(favorable):
    for size in 30, 70, 110:
        for count in range(5, size, 5):
            selected = np.r_[np.arange(size) < count, np.arange(size) < count * 4 // 5]
            scores = selected if favorable == "high" else ~selected
            options = {"sensitive_features": np.repeat([0, 1], size), "favorable": favorable}
            assert ratio_unfairness(None, scores, **options) == 0.2
    assert group_report(None, scores, **options)["impact_ratio"].min() == 0.8


def test_a_linear_reading_that_refutes_itself_shows_nothing_as_certain():
    rng = np.random.default_rng(0)
    chance = rng.random(5000)
    y, scores = rng.random(5000) < chance, chance + 0.01 * rng.normal(size=5000)
    options = {"sensitive_features": np.c_[chance, 1 - chance], "threshold": 0.5}
    with pytest.warns(FairnessWarning, match="a rate below 0 or above 1, so its assumption fails"):
        table = group_report(y, scores, grouping=Grouping({"g": {"a": 0, "b": 1}}), **options)
    behind = table.set_index("group").loc["b"]
    assert behind[["gap_low", "gap_high", "impact_ratio_low", "impact_ratio_high"]].tolist() == [
        -1,
        1,
        0,
        np.inf,
    ]
    assert behind[["selection_rate", "auc", "impact_ratio"]].isna().all()


def median_gap(y_true, y_pred, *, sensitive_features):
    return np.ptp(pd.Series(y_pred).groupby(np.asarray(sensitive_features)).median())


def test_a_users_own_function_as_a_scorer():
    model, rows = LogisticRegression().fit(X, Y), {"sensitive_features": GROUP}
    expected = median_gap(Y, model.predict_proba(X)[:, 1], **rows)
    assert make_fairness_scorer(median_gap)(model, X, Y, **rows) == -expected
    theirs = make_fairness_scorer(demographic_parity_difference, response_method="predict")
    assert -theirs(model, X, Y, **rows) == pytest.approx(
        kolmogorov_unfairness(Y, model.predict(X), **rows)
    )
    with pytest.raises(ValueError, match="'median_gap' takes no sample_weight"):
        make_fairness_scorer(median_gap)(model, X, Y, sample_weight=1.0 + Y, **rows)


def test_a_users_own_function_in_a_search():
    model = FairBoostingClassifier(max_iter=30, random_state=0)
    search = FairSearchCV(model, metric=median_gap, max_unfairness=0.1, cv=2)
    scores = search.fit(X, Y, sensitive_features=GROUP).predict_proba(X)[:, 1]
    assert (
        median_gap(Y, scores, sensitive_features=GROUP) <= 0.1 < search.cv_results_["unfairness"][0]
    )
    assert np.isnan(search.noise_floor_)
    with pytest.raises(ValueError, match="confidence_level needs one of the metrics"):
        search.set_params(confidence_level=0.9).fit(X, Y, sensitive_features=GROUP)
