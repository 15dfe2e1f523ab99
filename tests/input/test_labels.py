"""A label is the same label however it is typed, and a blank is no label."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

from fairipm import FairBoostingClassifier, FairClassifier, FairnessWarning, FairSearchCV, Grouping
from fairipm.metrics import group_report, kolmogorov_unfairness, make_fairness_scorer
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(600)
IS_STRAY = np.arange(600) % 25 == 3
SEX, ANSWER = np.take(["Female", "Male"], GROUP), np.take(["No", "Yes"], Y)
QUICK = {"max_iter": 10, "random_state": 0}
SEEDED = {"n_resamples": 5, "random_state": 0}
IGNORING = Grouping(missing="ignore")


def retyped(labels):
    return np.where(IS_STRAY, np.char.add(np.char.lower(labels), " "), labels)


def gap(rows):
    return stats.ks_2samp(VALUE[rows & (GROUP == 0)], VALUE[rows & (GROUP == 1)]).statistic


@pytest.mark.parametrize("argument", ["sensitive_features", "control_features"])
@pytest.mark.parametrize(
    "label", [" é", "é\u200b", "\ufeffé", "é\xa0", "e\u0301", "é\u034f", "é\u3164", "é\t"]
)
def test_lookalikes_are_merged_under_the_commonest_spelling(argument, label):
    clean = np.take(["é", "o"], X[:, 3] > 0).astype(object)
    typed = np.where(IS_STRAY & (clean == "é"), label, clean)
    for form in np.asarray, pd.Categorical, lambda column: np.c_[column, Y]:
        tables = [
            group_report(None, VALUE, **{"sensitive_features": SEX, argument: form(each)}, **SEEDED)
            for each in (clean, typed)
        ]
        pd.testing.assert_frame_equal(*tables)


def test_inner_spaces_keep_labels_apart_and_types_do_not():
    for labels, n_groups in (["AB1 23", "AB12 3", "x"], 3), ([1, "1", 2], 2):
        groups = np.array(labels, dtype=object)[np.arange(600) % 3]
        assert len(group_report(None, VALUE, sensitive_features=groups, **SEEDED)) == n_groups


@pytest.mark.parametrize("mark", ["?", " ?", "N/A", "NULL", b"?"])
def test_a_mark_for_a_missing_group_is_missing(mark):
    groups = np.where(IS_STRAY, np.array(mark, dtype=object), SEX.astype(object))
    with pytest.raises(ValueError, match="missing values"):
        kolmogorov_unfairness(None, VALUE, sensitive_features=groups)
    actual = kolmogorov_unfairness(None, VALUE, sensitive_features=groups, grouping=IGNORING)
    assert actual == pytest.approx(gap(~IS_STRAY))


def test_a_word_that_may_be_a_name_stays_a_group():
    with pytest.warns(FairnessWarning, match="'None', which may stand for a missing"):
        actual = kolmogorov_unfairness(
            None, VALUE, sensitive_features=np.take(["None", "a"], GROUP)
        )
    assert actual == pytest.approx(gap(Y >= 0))


def test_both_remedies_for_the_code_minus_one_work_and_signed_groups_are_groups():
    codes = pd.Series(SEX).mask(IS_STRAY).astype("category").cat.codes
    blanked = codes.mask(codes == -1)
    actual = kolmogorov_unfairness(None, VALUE, sensitive_features=blanked, grouping=IGNORING)
    assert actual == pytest.approx(gap(~IS_STRAY))
    assert len(group_report(None, VALUE, sensitive_features=codes.astype(str), **SEEDED)) == 3
    signed = kolmogorov_unfairness(None, VALUE, sensitive_features=2 * GROUP - 1, grouping=IGNORING)
    assert signed == pytest.approx(gap(Y >= 0))


def test_a_reference_and_a_positive_class_may_be_spelled_otherwise():
    options = {"criterion": "equal_opportunity", "grouping": Grouping(reference="male")}
    actual = kolmogorov_unfairness(
        retyped(ANSWER), VALUE, sensitive_features=retyped(SEX), pos_label="YES", **options
    )
    assert actual == pytest.approx(gap(Y == 1))


def test_yes_is_positive_even_where_it_sorts_first():
    y = np.take(["no", "Yes"], Y)
    actual = kolmogorov_unfairness(y, VALUE, sensitive_features=SEX, criterion="equal_opportunity")
    assert actual == pytest.approx(gap(Y == 1))


@pytest.mark.parametrize(
    "model",
    [
        FairClassifier(**QUICK),
        FairBoostingClassifier(**QUICK),
        FairSearchCV(FairClassifier(**QUICK), max_unfairness=0.99, fairness_weights=[0], cv=2),
    ],
)
def test_spellings_of_the_target(model):
    expected = model.fit(X, ANSWER, sensitive_features=SEX).predict_proba(X)
    model.fit(X, retyped(ANSWER), sensitive_features=SEX)
    assert model.classes_.tolist() == ["No", "Yes"]
    np.testing.assert_array_equal(model.predict_proba(X), expected)
    assert model.score(X, np.char.upper(ANSWER)) == np.mean(model.predict(X) == ANSWER)
    with pytest.raises(ValueError, match="y contains .*blanks.*position 3"):
        model.fit(X, np.where(IS_STRAY, " ", ANSWER), sensitive_features=SEX)


def test_a_stream_knows_its_labels_in_any_spelling():
    clean, typed = (
        FairClassifier(**QUICK)
        .partial_fit(X, ANSWER, sensitive_features=SEX)
        .partial_fit(X, spell(ANSWER), sensitive_features=spell(SEX))
        for spell in (np.asarray, np.char.lower)
    )
    np.testing.assert_array_equal(clean.predict_proba(X), typed.predict_proba(X))


def test_spellings_of_a_category():
    region = np.take(["South", "North"], Y)
    clean, typed = (pd.DataFrame({"x": X[:, 2], "region": r}) for r in (region, retyped(region)))
    model = FairBoostingClassifier(0, **QUICK).fit(typed, Y)
    assert model.booster_.pandas_categorical == [["North", "South"]]
    for table in typed, clean.assign(region=np.char.upper(region)):
        np.testing.assert_array_equal(model.predict(table), Y)
        np.testing.assert_array_equal(model.booster_input(table)[:, 1], 1 - Y)


@pytest.mark.parametrize("outcomes", [Y + 1, np.take(["N", "Y"], Y)], ids=["1 and 2", "N and Y"])
def test_outcomes_that_are_coded_otherwise_than_the_models_classes(outcomes):
    scorer = make_fairness_scorer(criterion="equal_opportunity")
    with pytest.raises(ValueError, match="model's classes are 0, 1. Code the outcomes"):
        scorer(LogisticRegression().fit(X, Y), X, outcomes, sensitive_features=SEX)
