"""The page speaks of the decisions that are really made, and of the rule that was really set."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_score, recall_score
from sklearn.model_selection import FixedThresholdClassifier

from fairipm import FairClassifier
from fairipm.metrics import make_fairness_scorer, ratio_unfairness
from tests.audit.pages import audit, audit_model

RNG = np.random.default_rng(0)
GROUP = RNG.integers(2, size=24_000)
X = RNG.normal(size=(24_000, 3)) * np.c_[1 + GROUP, np.ones((24_000, 2))]
Y = (X @ [1, 0.5, 0.5] + RNG.logistic(size=24_000) > 2).astype(int)
OLD, NEW = slice(8000), slice(8000, None)
RULE = make_fairness_scorer("ratio", selection_rate=0.6)
FAIR = FairClassifier(hidden_layer_sizes=(), max_unfairness=0.2, metric=RULE)
FAIR.fit(X[OLD], Y[OLD], sensitive_features=GROUP[OLD])
ROWS = {"groups": GROUP[NEW], "X": X[NEW], "y": Y[NEW]}


def test_the_verdict_covers_a_calibrators_own_decisions():
    calibrated = CalibratedClassifierCV(FrozenEstimator(FAIR)).fit(X[OLD], Y[OLD])
    decisions = calibrated.predict(X[NEW])
    expected = ratio_unfairness(None, decisions, sensitive_features=GROUP[NEW])
    assert decisions.mean() < 0.2 < 0.5 < expected
    page = audit_model(calibrated, **ROWS, period=np.arange(16_000) % 2)
    assert page.report.budget[["value", "verdict"]].to_numpy().tolist() == [[expected, "fails"]]
    assert (page.report.periods["verdict"] == "fails").all()
    assert "with 60% selected, and in the model’s own decisions" in page.found

    asked = audit_model(calibrated, **ROWS, selection_rate=0.6)
    assert asked.report.budget["verdict"].item() == "holds"
    assert "the summary does not cover it" in asked.found


def test_the_verdict_covers_a_threshold_that_selects_fewer_of_a_shifted_population():
    assert audit_model(FAIR, **ROWS).report.budget["verdict"].item() == "holds"
    shifted = audit_model(FAIR, **ROWS | {"X": X[NEW] - [0, 2.5, 2.5]})
    assert shifted.report.budget["verdict"].item() == "fails"


@pytest.mark.parametrize("is_model_ours", [True, False])
def test_nobody_gains_or_loses_against_a_model_with_the_same_scores(is_model_ours):
    twin = LogisticRegression().fit(X[OLD], Y[OLD])
    twin.coef_, twin.intercept_ = FAIR.coef_, FAIR.intercept_
    if is_model_ours:
        page = audit_model(FAIR, **ROWS, baseline=twin)
    else:
        page = audit_model(twin, **ROWS, baseline=FAIR, metric=RULE)
    assert not page.report.swaps[["gained", "lost"]].to_numpy().any()


@pytest.mark.parametrize("y", [Y[NEW], None], ids=["outcomes", "none"])
@pytest.mark.parametrize("params", [{}, {"scale_pos_weight": 2}, {"is_unbalance": True}], ids=str)
def test_a_baseline_shares_the_scale_only_if_its_scores_do(params, y):
    baseline = LGBMClassifier(n_estimators=60, num_leaves=6, verbose=-1, n_jobs=1, **params)
    scores = [each.predict_proba(X[NEW])[:, 1] for each in (FAIR, baseline.fit(X[OLD], Y[OLD]))]
    page = audit(scores[0], GROUP[NEW], y, baseline=scores[1], selection_rate=0.6)
    assert page.report.swaps["mean_change"].isna().all() == bool(params)


def test_the_charts_line_is_at_each_attributes_budget_and_a_worse_gap_buys_nothing():
    options = {"metric": RULE, "max_unfairness": {"group": 0.1}, "baseline": X[:, 1]}
    page = audit(X[:, 1] + GROUP, GROUP, **options)
    assert page.text.count("The level line is at 0.9.") == 2
    assert "What it buys" not in page.found
    assert "No fairer than before: By group" in page.found


def test_equal_opportunity_gives_each_groups_decisions_at_both_ends_of_the_range():
    rule = make_fairness_scorer(criterion="equal_opportunity", selection_rate=(0.05, 0.2))
    scores = FAIR.predict_proba(X)[:, 1]
    page = audit(scores, np.take(["a", "b"], GROUP), Y, metric=rule, max_unfairness=0.06)
    assert "Gap in sensitivity at most 0.06" in page.found
    rows = [row[3:] for row in page.rows if row[0] == "b"][:2]
    for row, rate in zip(rows, (0.05, 0.2), strict=True):
        y, enrolled = Y[GROUP == 1], (scores > np.quantile(scores, 1 - rate))[GROUP == 1]
        expected = recall_score(y, enrolled), precision_score(y, enrolled), enrolled.mean()
        assert row == [f"{each:.1%}" for each in expected]


def test_a_model_that_decides_outside_its_rule_is_no_fairer_than_itself():
    frozen = FixedThresholdClassifier(FrozenEstimator(FAIR), threshold=FAIR.threshold_)
    for baseline in FAIR, frozen.fit(X[OLD], Y[OLD]):
        page = audit_model(FAIR, **ROWS | {"X": X[NEW] - [0, 2.5, 2.5]}, baseline=baseline)
        assert not page.report.comparison["change"].any()
        assert "the model in use fails the rule" in page.found
