"""Get an estimator's scores, and the settings that say what they are."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.compose import TransformedTargetRegressor

from fairipm._data.checks import as_classes, quoted
from fairipm._data.frames import column_names, to_pandas
from fairipm._data.groups import column_position
from fairipm._data.labels import absent_from
from fairipm._data.metadata import Metadata, drop_weightless, metadata_of_fit
from fairipm._data.strata import positive_class
from fairipm._types import ColumnKeys
from fairipm._warnings import warn
from fairipm._wrappers import inner_value, is_routing_on, nested, requested, trained_with
from fairipm.metrics._comparison import Comparison, compare
from fairipm.metrics._registry import measure_of
from fairipm.metrics._specification import Specification


def describe(estimator: BaseEstimator, classes: np.ndarray | None = None) -> dict[str, Any]:
    """Return what every measurement takes from a model. `classes` serves one that is unfitted."""
    if not hasattr(estimator, "__sklearn_tags__"):
        raise TypeError(
            f"A {type(estimator).__name__} is not a scikit-learn estimator. Predict with it, and "
            "pass its scores to from_predictions or to a metric."
        )
    if is_classifier(estimator):
        labels = estimator.classes_ if classes is None else classes
        return {
            "labels": np.asarray(labels).tolist(),
            "pos_label": inner_value(estimator, "pos_label"),
            "target_type": "classification",
        }
    if not is_regressor(estimator):
        return {}
    loss, power = regression_loss_of(estimator)
    own_loss = {} if loss == "squared_error" else {"loss": loss, "power": power}
    return {"target_type": "regression", **own_loss}


def regression_loss_of(estimator: BaseEstimator) -> tuple[str, float]:
    """Return the loss and power of the fair regressor inside, or else the squared error."""
    # Behind a transformed target, the inner model's loss is not in the units of y.
    is_direct = not any(isinstance(step, TransformedTargetRegressor) for step in nested(estimator))
    settings = trained_with(estimator) if is_direct else {}
    return settings.get("loss", "squared_error"), settings.get("power", 1.5)


def method_of(specification: Specification, estimator: BaseEstimator) -> str:
    """Resolve "auto". It never takes a margin, which has no loss, and an arbitrary scale."""
    if specification.response_method != "auto":
        return specification.response_method
    if isinstance(specification.metric, str) and measure_of(specification).needs.labels:
        return "predict"
    has_probabilities = hasattr(estimator, "predict_proba") and not is_regressor(estimator)
    return "predict_proba" if has_probabilities else "predict"


def respond(
    estimator: BaseEstimator, X: Any, specification: Specification, metadata: Metadata
) -> Any:
    method = method_of(specification, estimator)
    reads_classes = is_classifier(estimator) and specification.target_type == "classification"
    cuts_scores = specification.threshold is not None and specification.criterion != "risk_parity"
    if reads_classes and cuts_scores and method == "predict":
        raise ValueError(
            "threshold needs scores, but the classifier was asked for its predicted labels. "
            "Leave out threshold, or pass response_method='decision_function' or, if it has "
            "probabilities, 'predict_proba'."
        )
    y_pred = getattr(estimator, method)(X, **requested(estimator, method, metadata.given()))
    if reads_classes and method == "decision_function" and np.ndim(y_pred) == 1:
        return np.column_stack([-y_pred, y_pred])  # a margin for each class
    return y_pred


def with_all_classes(
    y_true: Any, y_pred: Any, specification: Specification
) -> tuple[Any, Specification]:
    """Add to `labels` the classes of `y_true` that the model never saw, each with a score of 0."""
    labels, pos_label = specification.classes, specification.pos_label
    if y_true is None or labels is None:
        return y_pred, specification
    if not (unseen := absent_from(pd.unique(as_classes(y_true, labels)).tolist(), labels)):
        return y_pred, specification
    if needs_positive_class(specification) and len(labels) == 2:
        pos_label = labels[positive_class(labels, pos_label)]
    if np.ndim(y_pred) == 2:
        y_pred = np.pad(y_pred, [(0, 0), (0, len(unseen))])
    return y_pred, replace(specification, labels=labels + unseen, pos_label=pos_label)


def needs_positive_class(specification: Specification) -> bool:
    return specification.metric == "ratio" or specification.criterion == "equal_opportunity"


def compare_model(
    estimator: BaseEstimator, X: Any, y_true: Any, metadata: Metadata, specification: Specification
) -> Comparison:
    """Predict, and split the rows into what the metric compares."""
    metadata = with_columns(X, metadata, specification)
    metadata, (X, y_true) = drop_weightless(metadata, X=X, y_true=y_true)
    y_pred = respond(estimator, X, specification, metadata)
    y_pred, specification = with_all_classes(y_true, y_pred, specification)
    comparison = compare(y_true, y_pred, metadata, specification, measure_of(specification).needs)
    absent_groups(estimator, comparison)
    return comparison


def from_columns(specification: Specification) -> dict[str, ColumnKeys]:
    """Return the columns of `X` that stand in for each argument."""
    columns = {
        "sensitive_features": specification.sensitive_columns,
        "control_features": specification.control_columns,
    }
    return {name: keys for name, keys in columns.items() if keys is not None}


def with_columns(X: Any, given: Metadata, specification: Specification) -> Metadata:
    """Add to a call's metadata what is to be read from columns of `X`."""
    columns, result = from_columns(specification), given.given()
    if given.sensitive_features is None and (fitting := metadata_of_fit(X)):
        result |= fitting.without(["sample_weight", *columns]).given()
    for name, keys in columns.items():
        argument = name.replace("features", "columns")
        if name in result:
            raise ValueError(
                f"This scorer reads {argument}, but also got {name}. Use one or the other."
            )
        result[name] = _take_columns(X, keys, argument)
    if "sensitive_features" not in result:
        how = "sensitive_features= to the search's fit, or in params= to cross_validate"
        fix = f"Pass {how}"
        if not is_routing_on():
            fix = f"Call sklearn.set_config(enable_metadata_routing=True) first. Then pass {how}"
        raise ValueError(
            f"The fairness scorer got no sensitive_features. {fix}. Or, if the groups are in X, "
            "use make_fairness_scorer(sensitive_columns=...), which needs no routing."
        )
    return Metadata(**result)


def _take_columns(X: Any, columns: Any, argument: str) -> Any:
    X = to_pandas(X) if hasattr(X, "shape") else np.array(X, dtype=object)
    keys = [columns] if np.ndim(columns) == 0 else list(columns)
    positions = [column_position(column_names(X), key, argument, "X") for key in keys]
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, positions]
    return X.tocsr()[:, positions].toarray() if hasattr(X, "tocsr") else X[:, positions]


def absent_groups(estimator: BaseEstimator, comparison: Comparison) -> list[Hashable]:
    """Warn of the groups that the model knows and the rows lack, and return their attributes."""
    trained_on, names = inner_value(estimator, "group_labels_"), []
    for terms in comparison.terms if trained_on is not None else []:
        name, labels = terms.attribute.name, terms.attribute.labels
        known = trained_on.get(name, []) if isinstance(trained_on, dict) else trained_on
        known = np.asarray(known).tolist()
        # A model may be audited on other groups than it was trained on, and that is fine.
        if (absent := absent_from(known, labels)) and not absent_from(labels, known):
            names.append(name)
            warn(
                f"No rows for group {quoted(absent)} among those scored, so the score says nothing "
                "about it. Stratify folds by group."
            )
    return names
