"""A fitted model does not change until it is refitted, and a row of weight zero counts nowhere."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.base import clone, is_classifier

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairRegressor,
    FairSearchCV,
    Grouping,
    TreeBinEncoder,
    datasets,
    fairness_path,
)
from fairipm.audit import AuditReport
from fairipm.metrics import group_report, kolmogorov_scorer, make_fairness_scorer
from tests.helpers import toy

X, VALUE, LABEL, GROUP = toy(300)
SMALL = {"max_iter": 5, "random_state": 0}
MODELS = [
    FairRegressor(hidden_layer_sizes=(), **SMALL),
    FairClassifier(hidden_layer_sizes=(), **SMALL),
    FairBoostingRegressor(loss="poisson", **SMALL),
    FairBoostingClassifier(max_unfairness=0.9, **SMALL),
    FairSearchCV(FairBoostingClassifier(**SMALL), max_unfairness=0.9, fairness_weights=[0], cv=2),
]
OTHER_VALUES = {
    "loss": "gamma",
    "power": 1.9,
    "criterion": "equalized_odds",
    "grouping": Grouping(reference=0),
    "pos_label": 0,
    "offset": 1,
    "metric": "ratio",
    "max_unfairness": 0.01,
    "scoring": "neg_log_loss",
    "estimator": FairRegressor(),
    "n_jobs": 2,
}


def name_of(model):
    return type(model).__name__


def target_of(model):
    return LABEL if is_classifier(model) else np.exp(VALUE / 4)


def behaviour(model, y):
    methods = [m for m in ("predict", "predict_proba", "decision_function") if hasattr(model, m)]
    scorers = (
        make_fairness_scorer("ratio", threshold=float(np.mean(y))),
        make_fairness_scorer(criterion="risk_parity"),
    )
    return [
        [getattr(model, method)(X).tolist() for method in methods],
        model.score(X, y),
        [scorer(model, X, y, sensitive_features=GROUP) for scorer in scorers],
    ]


def audited(model, y):
    report = AuditReport.from_estimator(
        model, X, y, sensitive_features=GROUP, n_resamples=20, random_state=0
    )
    return repr([report.settings, report.budget, report.groups.to_dict()])


@pytest.mark.parametrize("model", MODELS, ids=name_of)
def test_no_parameter_changes_a_fitted_model(model):
    y = target_of(model)
    fitted = clone(model).fit(X, y, sensitive_features=GROUP)
    expected, all_changed = behaviour(fitted, y), deepcopy(fitted)
    for name in fitted.get_params(deep=False):
        change = {name: OTHER_VALUES.get(name, "nonsense")}
        assert behaviour(deepcopy(fitted).set_params(**change), y) == expected, name
        all_changed.set_params(**change)
    with pytest.raises((ValueError, TypeError)):
        all_changed.fit(X, y, sensitive_features=GROUP)
    assert behaviour(all_changed, y) == expected
    assert audited(all_changed, y) == audited(fitted, y)


def with_weightless_rows(y):
    """Put in front ten rows of weight zero, in which nothing is valid."""
    blank = np.full(10, np.nan)
    labels = np.full(10, 7) if y is LABEL else blank
    rows = np.r_[np.full((10, 4), np.inf), X], np.r_[labels, y]
    return rows, {
        "sensitive_features": np.r_[blank, GROUP],
        "sample_weight": np.r_[0 * np.ones(10), np.ones(300)],
    }


@pytest.mark.parametrize("model", MODELS, ids=name_of)
def test_a_row_of_weight_zero_counts_nowhere(model):
    y = target_of(model)
    rows, metadata = with_weightless_rows(y)
    fitted, expected = (
        clone(model).fit(*rows, **metadata),
        clone(model).fit(X, y, sensitive_features=GROUP),
    )
    assert behaviour(fitted, y) == behaviour(expected, y)
    assert kolmogorov_scorer(fitted, *rows, **metadata) == kolmogorov_scorer(
        fitted, X, y, sensitive_features=GROUP
    )


def test_reports_paths_and_the_encoder_drop_such_rows_too():
    (table, y), metadata = with_weightless_rows(VALUE)
    reports = [
        group_report(y, table[:, 0], **metadata, random_state=0),
        group_report(VALUE, X[:, 0], sensitive_features=1.0 * GROUP, random_state=0),
    ]
    pd.testing.assert_frame_equal(*reports)
    (model,) = fairness_path(MODELS[0], table, y, **metadata, fairness_weights=[1])
    assert AuditReport.from_estimator(model, table, y, **metadata).groups["n"].sum() == 300
    encoder = TreeBinEncoder(3).fit(np.nan_to_num(table), y, metadata["sample_weight"])
    np.testing.assert_array_equal(
        encoder.transform(X), TreeBinEncoder(3).fit(X, VALUE).transform(X)
    )


def test_skops_keeps_a_groupings_boolean_keys():
    grouping = Grouping({"disabled": {True: "p", False: "q"}}, reference={"disabled": False})
    loaded = skops.io.loads(skops.io.dumps(grouping), trusted=[Grouping])
    assert repr(loaded) == repr(grouping)


@pytest.mark.parametrize("name", datasets.__all__)
def test_the_datasets_take_a_generator(name):
    first, second, other = (
        getattr(datasets, name)(20, random_state=np.random.default_rng(k))[1] for k in (0, 0, 1)
    )
    assert (first == second).all()
    assert (first != other).any()
