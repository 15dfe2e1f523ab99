"""Which of a model's outputs is measured."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from fairipm import FairClassifier, FairRegressor, FairSearchCV
from fairipm.audit import AuditReport
from fairipm.metrics import make_fairness_scorer, ratio_unfairness
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(1500)
LINEAR = {"hidden_layer_sizes": (), "max_iter": 20, "random_state": 0}


def distance(values):
    return stats.wasserstein_distance(values[GROUP == 0], values[GROUP == 1])


@pytest.mark.parametrize(
    ("names", "pos_label"), [(["yes", "no"], "yes"), ([1, 0], 1), ([1, 0], None), (["a", "b"], "a")]
)
def test_column_names_say_which_class_is_positive_without_y_true(names, pos_label):
    p = stats.norm.cdf(VALUE)
    low, high = sorted(np.mean(p[g == GROUP] >= 0.5) for g in (0, 1))
    frame = pd.DataFrame(np.c_[p, 1 - p], columns=names)
    actual = ratio_unfairness(
        None, frame, sensitive_features=GROUP, threshold=0.5, pos_label=pos_label
    )
    assert actual == pytest.approx(1 - low / high)


def test_a_column_that_is_only_guessed_to_be_positive_is_refused():
    p = stats.norm.cdf(VALUE)
    frame = pd.DataFrame({"p_repaid": p, "p_default": 1 - p})
    with pytest.raises(ValueError, match="p_repaid"):
        ratio_unfairness(None, frame, sensitive_features=GROUP, threshold=0.5)


@pytest.mark.slow
def test_a_margin_can_be_read_as_a_number():
    model = LogisticRegression().fit(X, Y)
    scorer = make_fairness_scorer(
        "wasserstein", response_method="decision_function", target_type="regression"
    )
    expected = distance(model.decision_function(X))
    assert -scorer(model, X, Y, sensitive_features=GROUP) == pytest.approx(expected)
    search = FairSearchCV(FairClassifier(**LINEAR), max_unfairness=50, metric=scorer, cv=2)
    search.fit(X, Y, sensitive_features=GROUP)
    assert search.cv_results_["training_unfairness"][search.best_index_] == pytest.approx(
        distance(search.decision_function(X))
    )


def test_a_regressor_read_as_a_classifier_has_the_log_loss():
    model = make_pipeline(FunctionTransformer(np.tanh), LinearRegression())
    model.fit(X, 0.4 + 0.2 * Y)
    p = model.predict(X)
    scorer = make_fairness_scorer(
        "wasserstein", criterion="risk_parity", target_type="classification"
    )
    expected = distance(-np.log(np.where(Y, p, 1 - p)))
    assert -scorer(model, X, Y, sensitive_features=GROUP) == pytest.approx(expected)


@pytest.mark.slow
def test_an_audit_says_when_it_lacks_what_the_search_had():
    search = FairSearchCV(FairRegressor(**LINEAR), max_unfairness=0.9, cv=2)
    search.fit(X, VALUE, sensitive_features=GROUP, sample_weight=1 + Y)
    with_it, without = (
        AuditReport.from_estimator(
            search, X, VALUE, sensitive_features=GROUP, **given
        )._repr_html_()
        for given in ({"sample_weight": 1 + Y}, {})
    )
    assert "differs from the search" not in with_it
    assert "differs from it in the weights" in without
