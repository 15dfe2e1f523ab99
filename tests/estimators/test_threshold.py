"""A classifier decides at the cut-off of its rule."""

import numpy as np
import pytest

from fairipm import FairBoostingClassifier, FairClassifier, FairnessWarning, FairSearchCV
from fairipm.audit import AuditReport
from fairipm.metrics import make_fairness_scorer
from tests.train.trees.test_budget import NEW, QUICK, population

ROWS = population(3000, 4)
X, BY = ROWS["X"], {"sensitive_features": ROWS["sex"]}


def budgeted(**cut_off):
    rule = make_fairness_scorer("ratio", **cut_off)
    return FairBoostingClassifier(max_unfairness=0.3, metric=rule, **QUICK)


@pytest.mark.parametrize(
    ("y", "cut_off", "positive", "share"),
    [
        ("rare", {"selection_rate": 0.7, "favorable": "low"}, True, 0.3),
        ("label", {"selection_rate": (0.2, 0.6)}, True, 0.4),
        ("label", {"selection_rate": 0.2, "pos_label": False}, False, 0.2),
        ("three", {"selection_rate": 0.6, "pos_label": 2}, 2, 0.6),
    ],
)
def test_predict_selects_the_rules_share(y, cut_off, positive, share):
    model = budgeted(**cut_off).fit(X, ROWS[y], sample_weight=ROWS["weight"], **BY)
    is_positive = model.predict(X) == positive
    assert np.average(is_positive, weights=ROWS["weight"]) == pytest.approx(share, abs=0.01)
    scores = model.predict_proba(X)[:, model.classes_.tolist().index(positive)]
    np.testing.assert_array_equal(is_positive, scores >= model.threshold_)
    assert model.score(X, ROWS[y]) == np.mean(model.predict(X) == ROWS[y])


def test_a_threshold_is_kept_as_a_probability_until_the_next_fit():
    assert budgeted(threshold=0.3).fit(X, ROWS["label"], **BY).threshold_ == 0.3
    model = budgeted(threshold=1.0, response_method="decision_function").fit(X, ROWS["label"], **BY)
    np.testing.assert_array_equal(model.predict(X), model.decision_function(X) >= 1)
    model.set_params(max_unfairness=None, metric="kolmogorov").fit(X, ROWS["label"], **BY)
    assert model.threshold_ == 0.5
    np.testing.assert_array_equal(model.predict(X), model.decision_function(X) > 0)


@pytest.mark.slow
def test_a_search_of_the_penalty_decides_by_its_rule_in_onnx_too():
    rule = make_fairness_scorer("ratio", selection_rate=0.2)
    linear = FairClassifier(hidden_layer_sizes=(), random_state=0)
    search = FairSearchCV(linear, max_unfairness=0.4, metric=rule, cv=2).fit(X, ROWS["label"], **BY)
    assert search.predict(X).mean() == pytest.approx(0.2)
    assert np.mean(search.predict_proba(X)[:, 1] >= search.threshold_) == pytest.approx(0.2)
    to_onnx = pytest.importorskip("skl2onnx").to_onnx
    pytest.importorskip("fairipm.onnx").register()
    graph = to_onnx(search, X[:1], options={"zipmap": False}).SerializeToString()
    labels, _ = pytest.importorskip("onnxruntime").InferenceSession(graph).run(None, {"X": X})
    np.testing.assert_array_equal(labels, search.predict(X))


def test_the_audit_reports_the_decisions_that_the_model_makes():
    model = budgeted(selection_rate=0.4).fit(X, ROWS["label"], **BY)
    old = FairBoostingClassifier(0, **QUICK).fit(X, ROWS["label"])
    drifted, y, sex = NEW["X"][:3000] + 0.3, NEW["label"][:3000], NEW["sex"][:3000]
    report = AuditReport.from_estimator(model, drifted, y, sensitive_features=sex, baseline=old)
    selected, scores = model.predict(drifted), old.predict_proba(drifted)[:, 1]
    rates = sorted(selected[sex == k].mean() for k in (0, 1))
    assert selected.mean() > 0.45
    sentence = f"selects {selected.mean():.1%} of these rows, with a lowest impact ratio of "
    assert f"{sentence}{rates[0] / rates[1]:.3f}" in report._repr_html_()
    before = scores >= np.sort(scores)[-selected.sum()]  # the old model selects as many
    assert report.swaps["gained"].sum() == (selected & ~before).sum()


def test_ties_that_select_everybody_are_named():
    with pytest.warns(FairnessWarning, match="no cut-off selects 70%.*which is 100.0%"):
        budgeted(selection_rate=0.7).fit(X[:, [1]] > 0, ROWS["label"], **BY)


def test_a_baseline_keeps_its_decisions_when_the_audit_counts_from_the_other_end():
    old = budgeted(selection_rate=0.7, favorable="low").fit(X, ROWS["label"], **BY)
    new = FairBoostingClassifier(0, **QUICK).fit(X, ROWS["label"])
    report = AuditReport.from_estimator(new, X, ROWS["label"], baseline=old, **BY)
    assert report.swaps["gained"].sum() == (new.predict(X) & ~old.predict(X)).sum()
    assert report.swaps["lost"].sum() == (old.predict(X) & ~new.predict(X)).sum()
