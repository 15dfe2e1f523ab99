"""The page beside a model whose scores are another class's, reweighted or calibrated."""

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from fairipm import FairBoostingClassifier, Grouping
from fairipm.metrics import make_fairness_scorer, ratio_unfairness
from tests.audit.pages import BOOSTING, MODEL, PROBA, SEX, VALUE, X, Y, audit, audit_model

pytestmark = pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")
LOANS = np.where(Y, "repaid", "default")


def to_a_rule(y=Y, pos_label=None, **cut_off):
    rule = make_fairness_scorer("ratio", **cut_off)
    model = FairBoostingClassifier(max_unfairness=1, metric=rule, pos_label=pos_label, **BOOSTING)
    return model.fit(X, y, sensitive_features=SEX)


@pytest.mark.parametrize(
    ("of_repaying", "of_default"),
    [({"selection_rate": 0.7},) * 2, ({"threshold": 0.4}, {"threshold": 0.6})],
)
def test_one_rule_stated_for_either_class_makes_the_same_decisions(of_repaying, of_default):
    model = to_a_rule(LOANS, "repaid", **of_repaying)
    risk = to_a_rule(LOANS, "default", favorable="low", **of_default)
    np.testing.assert_array_equal(model.predict(X), risk.predict(X))
    report = audit_model(model, y=LOANS, baseline=risk).report
    assert not report.swaps[["gained", "lost"]].to_numpy().any()
    assert report.comparison["change"].iloc[-1] == pytest.approx(0)
    turned = audit_model(risk, y=LOANS, pos_label="repaid").report
    assert turned.budget["value"].item() == pytest.approx(report.budget["value"].item())


@pytest.mark.parametrize("wrap", [FrozenEstimator, lambda model: model])
def test_a_calibrator_is_shown_as_it_decides(wrap):
    model = CalibratedClassifierCV(wrap(to_a_rule(selection_rate=0.2)), cv=2)
    model.fit(X, Y, **({} if wrap is FrozenEstimator else {"sensitive_features": SEX}))
    assert f"selects {model.predict(X).mean():.1%} of these rows" in audit_model(model).found


def test_reweighted_classes_are_named_and_share_no_scale():
    model = FairBoostingClassifier(0, class_weight={0: 1, 1: 5}, **BOOSTING).fit(X, Y)
    page = audit_model(model, baseline=MODEL, selection_rate=0.3)
    assert "classes reweighted" in page.found
    assert "overestimates" not in page.found
    assert page.report.movers["change"].isna().all()


def test_the_outcome_is_not_named_after_the_column_that_it_negates():
    is_not_low = pd.Series(1 - Y, name="low-priced") == 0
    assert "low-priced" not in audit(PROBA, y=is_not_low).text


def test_a_regression_adjusts_no_median():
    by_regression = {"control_features": X[:, 0], "grouping": Grouping(over_controls="regression")}
    assert audit(VALUE, **by_regression).report.groups["median_gap"].isna().all()


def test_two_single_rows_give_no_certain_gap():
    row = audit([30_000.5, 44_000.0], ["f", "m"]).report.groups.iloc[0]
    assert row["mean_gap_low"] < 0 < row["mean_gap_high"]


def test_a_cut_off_that_is_stated_anew_is_not_turned_round():
    model = to_a_rule(selection_rate=0.3)
    asked = {"selection_rate": 0.5, "pos_label": 0}
    expected = ratio_unfairness(Y, model.predict_proba(X), sensitive_features=SEX, **asked)
    assert -make_fairness_scorer("ratio", **asked)(model, X, Y, sensitive_features=SEX) == expected
