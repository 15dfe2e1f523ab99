"""Find the linear model in what a user passes, or say why there is none."""

from typing import Any

from sklearn.utils.validation import check_is_fitted

from fairipm._boosting import BoostingEstimator
from fairipm._core.sklearn import nested
from fairipm._estimators.network import NetworkEstimator
from fairipm._estimators.offset import refuse_offset_model


def linear_model(estimator: Any, purpose: str) -> NetworkEstimator:
    """Return the fitted linear model of one output that the estimator is, or has chosen.

    `purpose` is the subject of the sentence with which any other model is refused.
    """
    *outer, model = nested(estimator)
    if hasattr(estimator, "fit"):
        check_is_fitted(estimator)
    wrappers = [type(each).__name__ for each in outer if not hasattr(each, "best_estimator_")]
    if wrappers:
        raise ValueError(
            f"{purpose} cannot include what the {wrappers[0]} around the model does. Fit the model "
            "on the columns as they will be served, since it takes text and missing values as they "
            "are, and state its cut-off in its rule."
        )
    if isinstance(model, BoostingEstimator):
        raise ValueError(
            f"{purpose} needs a linear model, and not trees. Serve their booster_ as a LightGBM "
            "model, or fit a FairClassifier or FairRegressor with hidden_layer_sizes=()."
        )
    if not isinstance(model, NetworkEstimator):
        raise TypeError(
            f"{purpose} needs a FairClassifier or FairRegressor; got a {type(model).__name__}."
        )
    refuse_offset_model(model, purpose)
    if len(model.coefs_) > 1:
        raise ValueError(
            f"{purpose} needs a linear model. Fit with hidden_layer_sizes=(), or export this "
            "network with fairipm.onnx."
        )
    if len(model.intercepts_[0]) > 1:
        raise ValueError(
            f"{purpose} has one score, so it needs two classes. Fit one class against the rest, or "
            "export this model with fairipm.onnx."
        )
    return model
