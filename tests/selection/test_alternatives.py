"""A search shares the fit's folds, spreads its alternatives, and says what each does to people."""

import pickle

import joblib
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairSearchCV,
)
from fairipm._train.trees.budget import TreeBudgetTrainer
from fairipm.audit import AuditReport
from fairipm.metrics import make_fairness_scorer
from fairipm.plot import FrontierDisplay
from tests.train.trees.test_budget import NEW, QUICK, population

ROWS = population(4000, 5)
X, Y, SEX = ROWS["X"], ROWS["label"], ROWS["sex"]
RULE = make_fairness_scorer("ratio", selection_rate=0.3)
TREES = FairBoostingClassifier(max_unfairness=0.2, metric=RULE, **QUICK)
CARD = FairClassifier(max_unfairness=0.2, metric=RULE, hidden_layer_sizes=(), max_bins=8)


def test_a_default_search_fits_each_candidate_once_and_scores_it_on_unseen_rows(monkeypatch):
    budgets, start = [], TreeBudgetTrainer.start
    monkeypatch.setattr(TreeBudgetTrainer, "start", lambda *a: budgets.append(a[1]) or start(*a))
    search = FairSearchCV(TREES, scoring="roc_auc").fit(X, Y, sensitive_features=SEX)
    assert len(budgets) == len(search.cv_results_["params"])
    on_new_rows = roc_auc_score(NEW["label"], search.decision_function(NEW["X"]))
    assert roc_auc_score(Y, search.decision_function(X)) > on_new_rows + 0.03
    assert search.best_score_ == pytest.approx(on_new_rows, abs=0.02)
    assert -RULE(search, NEW["X"], sensitive_features=NEW["sex"]) <= 0.2
    alone = clone(search.best_estimator_).fit(X, Y, sensitive_features=SEX)
    np.testing.assert_array_equal(alone.decision_function(X), search.decision_function(X))


@pytest.mark.slow
@pytest.mark.parametrize("model", [TREES, CARD], ids=["trees", "a scorecard"])
def test_alternatives_are_spread_evenly_to_beyond_the_tolerance(model):
    search = FairSearchCV(model, max_score_loss=0.01, scoring="roc_auc")
    results = search.fit(X, Y, sensitive_features=SEX).cv_results_
    assert len(results["params"]) >= 8
    assert results["mean_test_score"][-1] < results["mean_test_score"][0] - 0.01
    assert search.best_unfairness_ < 0.8 * results["unfairness"][0]
    steps = -np.diff(results["validation_unfairness"])
    assert np.abs(steps).max() < 3 * steps.mean()


@pytest.fixture(scope="module")
def by_weight():
    model = FairBoostingClassifier(**QUICK)
    options = {"metric": RULE, "fairness_weights": [0, 1, 10], "cv": KFold(2)}
    labels = np.array(["<b>$a$", "_b"])[SEX]
    search = FairSearchCV(model, max_score_loss=0.02, scoring="roc_auc", **options)
    return search.fit(X, Y, sensitive_features=labels), labels


def test_each_alternative_is_priced_in_decisions(by_weight):
    search, labels = by_weight
    selected = []
    for weight in 0, 10:
        model = FairBoostingClassifier(weight, **QUICK)
        options = {"method": "predict_proba", "params": {"sensitive_features": labels}}
        scores = cross_val_predict(model, X, Y, cv=KFold(2), **options)[:, 1]
        selected.append(scores >= np.sort(scores)[-1200])
    last = {key: values[-1] for key, values in search.cv_results_.items()}
    assert last["decisions_changed"] == pytest.approx(np.mean(selected[0] != selected[1]))
    assert last["outcome_of_selected"] == pytest.approx(Y[selected[1]].mean())
    for label in set(labels):
        expected = selected[1][labels == label].mean()
        assert last[f"selection_rate: group = {label}"] == pytest.approx(expected)


def test_the_page_and_the_plot_show_the_price_and_the_groups(by_weight):
    search, labels = by_weight
    changed = f"{search.cv_results_['decisions_changed'][-1]:.1%}"
    rates = search.cv_results_["selection_rate: group = _b"]
    page = AuditReport.from_estimator(search, X, Y, sensitive_features=labels)._repr_html_()
    assert f"<td>{changed}</td>" in page
    assert "".join(f"<td>{rate:.1%}</td>" for rate in rates) in page
    assert "group = &lt;b&gt;$a$" in page

    display = FrontierDisplay.from_estimator(search)
    assert changed in [text.get_text() for text in display.ax_.texts]
    names = [text.get_text() for text in display.group_ax_.get_legend().get_texts()]
    assert names == ["group = <b>$a$", "group = _b"]
    assert sorted(display.group_ax_.lines[1].get_ydata()) == sorted(rates)


def test_a_regressor_shows_each_groups_mean_prediction():
    y = X[:, 0] + SEX
    search = FairSearchCV(FairBoostingRegressor(**QUICK), max_unfairness=1, cv=2)
    results = search.fit(np.c_[X, SEX], y, sensitive_features=SEX).cv_results_
    assert results["mean_prediction: group = 1"][0] == pytest.approx(y[SEX == 1].mean(), abs=0.05)
    assert "decisions_changed" not in results


class SpoiltOnAllRows(FairBoostingClassifier):
    def _forward(self, X):
        raw = super()._forward(X)
        return np.sin(5 * raw) if self._n_rows == len(Y) else raw

    def _learn_target(self, y):
        super()._learn_target(y)
        self._n_rows = len(y)


def test_a_refit_that_scores_far_under_its_folds_draws_a_warning():
    options = {"fairness_weights": [0], "scoring": "roc_auc", "cv": 2}
    search = FairSearchCV(SpoiltOnAllRows(**QUICK), max_unfairness=1, **options)
    with pytest.warns(FairnessWarning, match="best_score_ does not describe the model"):
        search.fit(X, Y, sensitive_features=SEX)


@pytest.mark.slow
def test_dask_gets_the_data_once_and_not_with_each_task(monkeypatch):
    from dask.distributed import Client, LocalCluster

    sizes = []

    def submit(client, function, *args, **kwargs):
        sizes.append(len(pickle.dumps((function, args, kwargs))))
        return original(client, function, *args, **kwargs)

    original = Client.submit
    monkeypatch.setattr(Client, "submit", submit)
    search = FairSearchCV(CARD, cv=4)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, processes=True, **options) as cluster,
        Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        remote = clone(search).set_params(n_jobs=-1).fit(X, Y, sensitive_features=SEX)
    assert 0 < max(sizes) < X.nbytes / 5
    local = search.fit(X, Y, sensitive_features=SEX)
    np.testing.assert_allclose(remote.decision_function(X), local.decision_function(X))
