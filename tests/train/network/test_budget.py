"""Linear models and networks keep the rules that the trees keep."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fairipm import FairClassifier, FairRegressor, FairSearchCV
from fairipm.audit import AuditReport
from fairipm.plot import FrontierDisplay
from tests.helpers import toy
from tests.train.trees.test_budget import CASES, NEW, TRAIN, check_budget, population, rule

KINDS = {"network": {}, "scorecard": {"hidden_layer_sizes": (), "max_bins": 8}}
each_kind = pytest.mark.parametrize("kind", KINDS)
FOUR_FIFTHS = {"max_unfairness": 0.2, "metric": rule("ratio", selection_rate=0.3)}


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("margin", ["auto", 0])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"constraints"}))
def test_a_budget_is_met_and_used(name, margin, kind):
    check_budget((FairClassifier, FairRegressor), *CASES[name], margin=margin, **KINDS[kind])


@pytest.mark.slow
@each_kind
def test_the_margin_makes_the_rule_hold_on_new_rows(kind):
    held = []
    for seed in range(8):
        rows = population(4000, 10 + seed)
        model = FairClassifier(**FOUR_FIFTHS, **KINDS[kind], random_state=seed)
        model.fit(rows["X"], rows["label"], sensitive_features=rows["sex"])
        rates = pd.Series(model.predict(NEW["X"])).groupby(NEW["sex"]).mean()
        assert rates.mean() == pytest.approx(0.3, abs=0.03)
        held.append(rates.min() / rates.max() >= 0.8)
    assert sum(held) >= 7


def test_a_model_within_its_budget_is_the_ordinary_one():
    X, _, y, group = toy()
    ordinary = FairClassifier(0, random_state=0).fit(X, y, sensitive_features=group)
    model = FairClassifier(max_unfairness=0.9, random_state=0).fit(X, y, sensitive_features=group)
    assert np.ptp(model.decision_function(X) - ordinary.decision_function(X)) < 1e-9
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean())
    assert model.binding_.empty
    assert not hasattr(
        model.set_params(max_unfairness=None, fairness_weight=0).fit(X, y), "binding_"
    )


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [(), (8,)])
def test_wide_sparse_input_meets_a_monotone_budget(hidden):
    noise = sparse.random_array((8000, 3000), density=0.001, random_state=0)
    X = sparse.hstack([TRAIN["X"], noise], "csr")
    signs = None if hidden else [1, 1, 1, 1] + [0] * 3001
    model = FairClassifier(
        **FOUR_FIFTHS, hidden_layer_sizes=hidden, monotonic_cst=signs, random_state=0
    )
    model.fit(X, TRAIN["label"], sensitive_features=TRAIN["sex"])
    noise = sparse.random_array((30_000, 3000), density=0.001, random_state=1)
    rates = pd.Series(model.predict(sparse.hstack([NEW["X"], noise]))).groupby(NEW["sex"]).mean()
    assert 0.8 <= rates.min() / rates.max() < 0.95
    assert hidden or (model.coef_[0, :4] >= 0).all()


@pytest.mark.slow
@each_kind
def test_a_search_certifies_and_the_page_tells_of_it(kind):
    model = FairClassifier(**FOUR_FIFTHS, **KINDS[kind], random_state=0)
    search = FairSearchCV(model, confidence_level=0.9, cv=2, scoring="roc_auc")
    search.fit(NEW["X"], NEW["label"], sensitive_features=NEW["sex"])
    assert search.certified_
    report = AuditReport.from_estimator(
        search, TRAIN["X"], TRAIN["label"], sensitive_features=TRAIN["sex"], random_state=0
    )
    assert report.budget["value"].item() <= 0.2
    assert (report.drivers is None) == (kind == "network")
    assert FrontierDisplay.from_estimator(search).ordinary_index == 0


@pytest.mark.parametrize(
    "params",
    [{"class_weight": "balanced"}, {"monotonic_cst": [1, 0, 0, 0]}],
)
def test_a_stream_refuses_what_needs_all_rows(params):
    X, _, y, group = toy()
    model = FairClassifier(hidden_layer_sizes=(), **params)
    with pytest.raises(ValueError, match=f"partial_fit cannot keep {min(params)}"):
        model.partial_fit(X, y, sensitive_features=group)
