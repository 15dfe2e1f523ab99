"""A search keeps a margin for new rows, or a tolerance on the score."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone

from fairipm import FairBoostingClassifier, FairClassifier, FairnessWarning, FairSearchCV, Grouping
from fairipm.audit import AuditReport
from fairipm.metrics import make_fairness_scorer
from fairipm.plot import FrontierDisplay
from tests.train.trees.test_budget import NEW, QUICK, population

ROWS = population(3000, 5)
DATA, BY = (ROWS["X"], ROWS["label"]), {"sensitive_features": ROWS["sex"]}
RULE = make_fairness_scorer("ratio", selection_rate=0.3)
LINEAR = FairClassifier(hidden_layer_sizes=(), random_state=0)
TREES = FairBoostingClassifier(max_unfairness=0.2, metric=RULE, **QUICK)
pytestmark = pytest.mark.slow


def test_a_search_of_the_penalty_holds_on_new_rows():
    held = 0
    for seed in range(6, 16):
        rows = population(3000, seed)
        search = FairSearchCV(LINEAR, max_unfairness=0.2, metric=RULE, scoring="roc_auc", cv=2)
        results = search.fit(rows["X"], rows["label"], sensitive_features=rows["sex"]).cv_results_
        assert 0.07 < results["margin"][search.best_index_] <= 0.2 - search.best_unfairness_
        held += -RULE(search, NEW["X"], sensitive_features=NEW["sex"]) <= 0.2
    assert held >= 9


def test_a_search_takes_its_estimators_margin_unless_it_is_given_one():
    exact = FairBoostingClassifier(max_unfairness=0.2, metric=RULE, margin=0, **QUICK)
    assert not FairSearchCV(exact, cv=2).fit(*DATA, **BY).cv_results_["margin"].any()
    search = FairSearchCV(exact, margin=1, cv=2).fit(*DATA, **BY)
    assert search.best_estimator_.margin == 1
    assert 0.035 < search.cv_results_["margin"][search.best_index_] < 0.06


def test_a_search_says_when_the_rows_are_too_few():
    X, y, sex = (ROWS[k][:400] for k in ("X", "label", "sex"))
    search = FairSearchCV(LINEAR, max_unfairness=0.2, metric=RULE, scoring="roc_auc", cv=2)
    with pytest.warns(FairnessWarning, match=r"too few to resolve it: group \d has 1\d\d,"):
        search.fit(X, y, sensitive_features=sex)


def test_the_folds_train_what_the_refit_trains():
    everyone = np.arange(3000)
    options = {"fairness_weights": [20], "cv": [(everyone, everyone)], "margin": 0}
    results = FairSearchCV(LINEAR, max_unfairness=0.5, **options).fit(*DATA, **BY).cv_results_
    assert results["validation_unfairness"] == pytest.approx(results["training_unfairness"])


@pytest.mark.parametrize(("model", "metric", "most"), [(TREES, None, 0.015), (LINEAR, RULE, 0.005)])
def test_the_fairest_model_within_a_tolerance_of_the_score(model, metric, most):
    search = FairSearchCV(model, metric=metric, max_score_loss=most, scoring="roc_auc", cv=2)
    search = pickle.loads(pickle.dumps(search.fit(*DATA, **BY)))
    results, best = search.cv_results_, search.best_index_
    losses = results["mean_test_score"][0] - results["mean_test_score"]
    assert 0.002 < losses[best] <= most < losses.max()
    assert results["unfairness"][best] == results["unfairness"][losses <= most].min()
    assert results["unfairness"][best] < 0.8 * results["unfairness"][0]
    expected = np.where(losses > most, "loses too much score", "less fair").tolist()
    assert results["outcome"] == [*expected[:best], "chosen", *expected[best + 1 :]]

    display = FrontierDisplay.from_estimator(search)
    assert display.max_unfairness is None
    assert display.lowest_score == pytest.approx(results["mean_test_score"][0] - most)
    rows = NEW["X"][:2000], NEW["label"][:2000]
    for audited in search.best_estimator_, search:
        report = AuditReport.from_estimator(audited, *rows, sensitive_features=NEW["sex"][:2000])
        assert report.budget is None
    assert f"is within {most} of that of the ordinary model" in report._repr_html_()


@pytest.mark.parametrize("other", [{"max_unfairness": 0.1}, {"confidence_level": 0.9}])
def test_a_tolerance_has_no_budget_to_meet_or_certify(other):
    with pytest.raises(ValueError, match="no budget to meet or certify"):
        FairSearchCV(TREES, max_score_loss=0.01, **other).fit(*DATA, **BY)


def test_a_tolerance_leaves_a_free_attribute_free():
    people = {"sex": ROWS["sex"], "outcome": ROWS["label"]}
    free = {"max_unfairness": {"sex": 0.2, "outcome": np.inf}, "grouping": Grouping("separate")}
    options = {"max_score_loss": 0.01, "scoring": "roc_auc", "cv": 2}
    both = FairSearchCV(clone(TREES).set_params(**free), **options)
    both.fit(*DATA, sensitive_features=people)
    assert both.best_estimator_.max_unfairness["outcome"] == np.inf
    alone = FairSearchCV(TREES, **options).fit(*DATA, **BY)
    assert both.best_unfairness_ == pytest.approx(alone.best_unfairness_, abs=0.05)
