"""Get an estimator's scores, and the metric arguments that say what they are."""

from typing import Any, get_args

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor
from sklearn.compose import TransformedTargetRegressor

from fairipm._data.checks import check_option, check_values, quoted
from fairipm._data.problem import Metadata
from fairipm._data.strata import positive_class
from fairipm._types import ResponseMethod
from fairipm._warnings import warn
from fairipm._wrappers import inner_value, nested, requested
from fairipm.metrics._comparison import Comparison

RESPONSE_METHODS = get_args(ResponseMethod)


def respond(
    estimator: Any, X: Any, response_method: str, metadata: Metadata
) -> tuple[Any, dict[str, Any]]:
    check_option("response_method", response_method, RESPONSE_METHODS)
    if response_method == "auto":
        # A margin is left alone: risk parity cannot use it, and its scale is arbitrary.
        has_probabilities = hasattr(estimator, "predict_proba") and not is_regressor(estimator)
        response_method = "predict_proba" if has_probabilities else "predict"
    wanted = requested(estimator, response_method, metadata.given())
    y_pred = getattr(estimator, response_method)(X, **wanted)
    described = describe(estimator)
    if response_method == "decision_function" and np.ndim(y_pred) == 1 and "labels" in described:
        return np.column_stack([-y_pred, y_pred]), described  # a margin for each class
    return y_pred, described


def describe(estimator: Any, classes: np.ndarray | None = None) -> dict[str, Any]:
    """`classes` stands in for those of a classifier that is not yet fitted."""
    if is_classifier(estimator):
        labels, pos_label = (
            estimator.classes_ if classes is None else classes,
            inner_value(estimator, "pos_label"),
        )
        return {"labels": labels, "pos_label": pos_label, "target_type": "classification"}
    if not is_regressor(estimator):
        return {}
    loss, power = regression_loss_of(estimator)
    own_loss = {} if loss == "squared_error" else {"loss": loss, "power": power}
    return {"target_type": "regression", **own_loss}


def regression_loss_of(estimator: Any) -> tuple[str, float]:
    """Return the loss and power of the fair regressor inside, or else the squared error."""
    *outer, inner = nested(estimator)
    # Behind a transformed target, the inner model's loss is not in the units of y.
    is_direct = not any(isinstance(step, TransformedTargetRegressor) for step in outer)
    if is_direct and hasattr(inner, "__fair_path__") and is_regressor(inner):
        return inner.loss, inner.power
    return "squared_error", 1.5


def with_all_classes(
    y_true: Any, y_pred: Any, params: dict[str, Any], needs_positive: bool
) -> tuple[Any, dict[str, Any]]:
    """Add to `labels` the classes of `y_true` that the model never saw, each with a score of 0."""
    if y_true is None or params.get("labels") is None:
        return y_pred, params
    labels = list(np.asarray(params["labels"]).tolist())
    true = pd.unique(check_values("y_true", y_true).ravel()).tolist()
    unseen = [label for label in true if label not in labels]
    is_text = {isinstance(label, str) for label in labels}
    # Labels of another type are misspelled rather than new, which the metric will say.
    if not unseen or any(isinstance(label, str) not in is_text for label in unseen):
        return y_pred, params
    if needs_positive and len(labels) == 2:
        params = {**params, "pos_label": labels[positive_class(labels, params.get("pos_label"))]}
    if np.ndim(y_pred) == 2:
        y_pred = np.pad(y_pred, [(0, 0), (0, len(unseen))])
    return y_pred, {**params, "labels": labels + unseen}


def warn_of_absent_groups(trained_on: Any, comparison: Comparison) -> None:
    """`trained_on` is an estimator's `group_labels_`."""
    for terms in comparison.terms if trained_on is not None else []:
        labels = terms.attribute.labels
        known = (
            trained_on.get(terms.attribute.name, []) if isinstance(trained_on, dict) else trained_on
        )
        known = np.asarray(known).tolist()
        # A model may be audited on other groups than it was trained on, and that is fine.
        if set(labels) < set(known):
            warn(
                f"No rows for group {quoted(label for label in known if label not in labels)} "
                "among those scored, so the score says nothing about it. Stratify folds by group."
            )
