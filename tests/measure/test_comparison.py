"""`ratio_unfairness` against fairlearn, and against trying every cut-off."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from fairlearn.metrics import (
    demographic_parity_ratio,
    equal_opportunity_ratio,
    equalized_odds_ratio,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC

from fairipm import FairnessWarning, Grouping
from fairipm.metrics import make_fairness_scorer, ratio_scorer, ratio_unfairness
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(600, shares=(0.3, 0.5, 0.2))
SCORE = (VALUE - GROUP + 3 * X[:, 2]) / 4
DECIDED = 1 * (SCORE > 0)
WEIGHT = np.random.default_rng(0).integers(4, size=600)


def brute_force(scores, groups, weights, rates, favorable, reference=None, among=True):
    """Walk from the strictest cut-off to the most lenient, in exact arithmetic."""
    merit, among = scores if favorable == "high" else -scores, among & (weights > 0)
    low, high = (Fraction(str(rate)) for rate in rates)

    def share(selected, rows):
        return Fraction(int(weights[selected & rows].sum()), int(weights[rows].sum()))

    worst = 1
    for cut in np.unique(merit[weights > 0])[::-1]:
        overall = share(merit >= cut, weights > 0)
        if overall >= low:
            own = {g: share(merit >= cut, among & (groups == g)) for g in set(groups[among])}
            base = max(own.values()) if reference is None else own[reference]
            worst = min(worst, min(own.values()) / base if base else 1)
        if overall >= high:
            return float(1 - worst)


@pytest.mark.parametrize("weights", [None, WEIGHT], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    ("criterion", "peer"),
    [
        ("statistical_parity", demographic_parity_ratio),
        ("equal_opportunity", equal_opportunity_ratio),
        ("equalized_odds", equalized_odds_ratio),
    ],
)
def test_decisions_agree_with_fairlearn(criterion, peer, weights):
    shared = {"sensitive_features": GROUP, "sample_weight": weights}
    expected = pytest.approx(1 - peer(Y, DECIDED, **shared))
    shared["criterion"] = criterion
    assert ratio_unfairness(Y, DECIDED, **shared) == expected
    assert ratio_unfairness(Y == 1, DECIDED == 1, **shared) == expected
    assert ratio_unfairness(Y, SCORE, threshold=0, **shared) == expected
    assert ratio_unfairness(Y, -SCORE, threshold=0, favorable="low", **shared) == expected
    assert ratio_unfairness(Y, 1 - DECIDED, favorable="low", **shared) == expected
    words = np.array(["rejected", "hired"])
    assert ratio_unfairness(words[Y], words[DECIDED], pos_label="hired", **shared) == expected


def test_one_class_of_three_is_favourable():
    classes = np.digitize(SCORE, [-0.4, 0.4])
    expected = 1 - demographic_parity_ratio(Y, classes == 1, sensitive_features=GROUP)
    measured = ratio_unfairness(None, classes, sensitive_features=GROUP, pos_label=1)
    assert measured == pytest.approx(expected)
    with pytest.raises(ValueError, match="pos_label must name"):
        ratio_unfairness(None, classes, sensitive_features=GROUP, target_type="classification")


@pytest.mark.filterwarnings("ignore:Many rows share a score")
@pytest.mark.parametrize("favorable", ["high", "low"])
@pytest.mark.parametrize("reference", [None, 0, 2])
@pytest.mark.parametrize("weights", [np.ones(600), WEIGHT], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("scores", [SCORE, (3 * SCORE).round() / 3], ids=["continuous", "ties"])
def test_ranges_against_every_cut_off(scores, weights, reference, favorable):
    shared = {"sensitive_features": GROUP, "sample_weight": weights / 7, "favorable": favorable}
    shared["grouping"] = Grouping(reference=reference)
    for rates in (0.3, 0.9), (0.07, 0.07), (0.55, 0.6), (0.8, 1):
        expected = brute_force(scores, GROUP, weights, rates, favorable, reference)
        measured = ratio_unfairness(None, scores, selection_rate=rates, **shared)
        assert measured == pytest.approx(expected, abs=1e-12), rates


@pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")
@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(-3, 3), st.integers(1, 3)), min_size=3, max_size=12),
    st.lists(st.integers(1, 20), min_size=2, max_size=2),
    st.sampled_from(["high", "low"]),
    st.sampled_from([None, 1]),
)
def test_tiny_samples_where_rates_fall_on_the_ends(rows, twentieths, favorable, reference):
    (scores, weights), groups = np.transpose(rows), np.arange(len(rows)) % 3
    rates = tuple(sorted(k / 20 for k in twentieths))
    measured = ratio_unfairness(
        None,
        scores,
        sensitive_features=groups,
        grouping=Grouping(reference=reference),
        sample_weight=weights / 10,
        selection_rate=rates,
        favorable=favorable,
    )
    expected = brute_force(scores, groups, weights, rates, favorable, reference)
    assert measured == pytest.approx(expected, abs=1e-12)


def test_the_selection_rate_is_a_share_of_all_rows():
    def expected(among):
        return brute_force(SCORE, GROUP, np.ones(600), (0.3, 0.6), "high", among=among)

    def measured(groups=GROUP, **options):
        options |= {"sensitive_features": groups, "selection_rate": (0.3, 0.6)}
        return pytest.approx(ratio_unfairness(Y, SCORE, **options))

    level = X[:, 2] > -0.5
    assert measured(criterion="equal_opportunity") == expected(Y == 1)
    assert measured(control_features=level) == max(expected(level), expected(~level))
    assert measured(grouping=Grouping(min_size=150)) == expected(GROUP < 2)
    ignoring = Grouping(missing="ignore")
    assert measured(np.where(level, GROUP, np.nan), grouping=ignoring) == expected(level)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_score_at_the_threshold_is_high(dtype):
    scores = np.repeat([0.1, 0.7, 0.1, 0.9], [5, 15, 10, 10]).astype(dtype)
    shared = {"sensitive_features": np.arange(40) < 20, "threshold": 0.7}
    assert ratio_unfairness(None, scores, **shared) == pytest.approx(1 - 10 / 15)
    assert ratio_unfairness(None, scores, favorable="low", **shared) == pytest.approx(1 - 5 / 10)


def test_only_a_rate_below_the_references_counts():
    hired, groups = np.repeat([1, 0, 1, 0, 0], [4, 16, 10, 10, 20]), np.repeat([*"abc"], 20)

    def against(reference, n_rows):
        options = {"sensitive_features": groups[:n_rows], "grouping": Grouping(reference=reference)}
        return ratio_unfairness(None, hired[:n_rows], **options)

    assert [against("a", 40), against("b", 40)] == pytest.approx([0, 0.6])
    assert [against("a", 60), against("c", 60)] == [1, 0]


@pytest.mark.filterwarnings("ignore:Every row gets the same")
@pytest.mark.parametrize(
    ("y_pred", "options"),
    [
        (np.zeros(600), {}),
        (np.ones(600), {"favorable": "low"}),
        (SCORE.clip(0, 0.9), {"threshold": 0.99}),
        (SCORE, {"threshold": SCORE.min(), "favorable": "low"}),
        (DECIDED, {"sample_weight": 1 - DECIDED}),
        (DECIDED * (1 - Y), {"criterion": "equal_opportunity"}),
        (DECIDED * (GROUP == 2), {"grouping": Grouping(min_size=150)}),
    ],
)
def test_nobody_selected_is_an_error(y_pred, options):
    with pytest.raises(ValueError, match="Nobody is selected"):
        ratio_unfairness(Y, y_pred, sensitive_features=GROUP, **options)


@pytest.mark.parametrize(
    ("y_pred", "options", "message"),
    [
        (SCORE, {"threshold": SCORE.min()}, "Everybody is selected"),
        (np.maximum(SCORE, 0), {"selection_rate": 0.2, "favorable": "low"}, "Many rows share"),
        (
            DECIDED * Y,
            {"control_features": Y, "grouping": Grouping(over_controls="mean")},
            "Nobody is selected where control = 0",
        ),
    ],
)
def test_a_ratio_that_says_less_than_it_seems_to_comes_with_a_warning(y_pred, options, message):
    with pytest.warns(FairnessWarning, match=message):
        ratio_unfairness(Y, y_pred, sensitive_features=GROUP, **options)


@pytest.mark.parametrize(
    ("y_pred", "options", "message"),
    [
        (SCORE, {}, "needs a cut-off"),
        (SCORE, {"threshold": 0, "selection_rate": 0.5}, "not both"),
        (SCORE, {"threshold": np.nan}, "finite number"),
        (SCORE, {"threshold": 0, "favorable": 1}, "favorable must be"),
        *(
            (SCORE, {"selection_rate": rate}, "selection_rate must be")
            for rate in (0, 30, (0.9, 0.3), (0.1, 0.2, 0.3), "0.5")
        ),
        (DECIDED, {"selection_rate": 0.5}, "need no cut-off"),
        (DECIDED, {"threshold": 2}, "need no cut-off"),
    ],
)
def test_a_bad_rule_is_named(y_pred, options, message):
    with pytest.raises(ValueError, match=message):
        ratio_unfairness(Y, y_pred, sensitive_features=GROUP, **options)


def test_the_scorer_takes_decisions_without_a_cut_off_and_scores_with_one():
    features, shared = X[:, :3], {"sensitive_features": GROUP, "sample_weight": WEIGHT}
    model = LogisticRegression().fit(features, DECIDED)
    expected = demographic_parity_ratio(Y, model.predict(features), **shared) - 1
    assert ratio_scorer(model, features, Y, **shared) == pytest.approx(expected)
    for estimator, method, favorable, pos_label in [
        (model, "auto", "low", None),
        (model, "auto", "high", 0),
        (LinearSVC().fit(features, DECIDED), "decision_function", "high", 0),
        (LinearRegression().fit(features, DECIDED), "auto", "low", None),
    ]:
        rule = {"selection_rate": (0.3, 0.9), "favorable": favorable, "pos_label": pos_label}
        scorer = make_fairness_scorer("ratio", response_method=method, **rule)
        score = pickle.loads(pickle.dumps(scorer))(estimator, features, Y, **shared)
        margin = features @ estimator.coef_.ravel()
        assert score == pytest.approx(-brute_force(margin, GROUP, WEIGHT, (0.3, 0.9), "low"))


def test_a_scorer_does_not_apply_a_threshold_to_predicted_labels():
    model = LinearSVC().fit(X, DECIDED)
    with pytest.raises(ValueError, match="response_method='decision_function'"):
        make_fairness_scorer("ratio", threshold=0.7)(model, X, Y, sensitive_features=GROUP)


def test_a_bad_rule_fails_when_the_scorer_is_made():
    with pytest.raises(ValueError, match="selection_rate must be"):
        make_fairness_scorer("ratio", selection_rate=30)
