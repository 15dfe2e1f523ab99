"""Find, fit and replace the steps of a pipeline or target transformer around a fair estimator."""

from copy import copy
from itertools import takewhile
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.pipeline import Pipeline

from fairipm._core.sklearn import declined, nested, requested
from fairipm._core.state import is_fair
from fairipm._data.problem import Data

_WRAPPERS = Pipeline, TransformedTargetRegressor


def _outer_steps(estimator: Any) -> list[Any]:
    """Return the wrappers around the fair step, from the outside in."""
    return list(takewhile(lambda step: isinstance(step, _WRAPPERS), nested(estimator)))


def fair_step(estimator: Any) -> Any:
    """Return the fair estimator inside the wrappers, and refuse any other model."""
    step = None
    for step in nested(estimator):
        if not isinstance(step, _WRAPPERS):
            break
    if not is_fair(step):
        raise TypeError(
            "estimator must be a FairClassifier, a FairRegressor or one of their boosting "
            "counterparts, or a pipeline or TransformedTargetRegressor that ends in one; got "
            f"{type(step).__name__}. To make that model fair, correct it: pass "
            "FairBoostingClassifier(offset=model) or FairBoostingRegressor(offset=model), with "
            "FrozenEstimator(model) if it is already fitted. To choose among its own settings, use "
            "GridSearchCV with refit=best_within_budget(...)."
        )
    return step


def parameter_name(estimator: Any, name: str) -> str:
    """Return the name under which `set_params` takes a parameter of the fair step."""
    steps = _outer_steps(estimator)
    names = [step.steps[-1][0] if isinstance(step, Pipeline) else "regressor" for step in steps]
    return "__".join([*names, name])


def fit_outer_steps(template: Any, data: Data) -> Data:
    """Fit all but the fair step in place, and return the arguments of that step's `fit`."""
    X, y, metadata, clusters = data
    offered = metadata.given()
    if clusters is not None:
        offered["groups"] = clusters
    for step in _outer_steps(template):
        if isinstance(step, Pipeline):
            X = _fit_transformers(step, X, y, offered)
        else:
            y = _fit_target_transformer(step, X, y)
    unwanted = declined(fair_step(template), "fit")
    if "groups" in unwanted:
        clusters = None
    return Data(X, y, metadata.without(unwanted - {"groups"}), clusters)


def _fit_transformers(pipeline: Pipeline, X: Any, y: Any, offered: dict[str, Any]) -> Any:
    """Fit all but a pipeline's last step in place, and return the transformed `X`."""
    for name, step in pipeline.steps[:-1]:
        if hasattr(step, "fit_resample"):
            raise ValueError(
                f"The step {name!r} resamples the rows, after which sensitive_features would no "
                "longer match them, and the groups' distributions would no longer be the real "
                "ones. Remove it, and pass class_weight to weigh a rare class."
            )
    # scikit-learn routes to a last step by other rules, so the head keeps one.
    head = with_fair_step(pipeline, "passthrough", depth=1)
    X = head.fit_transform(X, y, **requested(head, "fit_transform", offered))
    pipeline.steps[:-1] = head.steps[:-1]  # a pipeline with a cache fits clones
    return X


def _fit_target_transformer(wrapper: TransformedTargetRegressor, X: Any, y: Any) -> np.ndarray:
    """Fit the wrapper in place, but not its regressor, and return the transformed `y`."""
    regressor = wrapper.regressor
    wrapper.set_params(regressor=DummyRegressor()).fit(X, y)
    wrapper.regressor = regressor
    wrapper.regressor_ = regressor
    column = np.asarray(y, dtype=float).reshape(-1, 1)
    return np.ravel(wrapper.transformer_.transform(column))


def with_fair_step(template: Any, model: Any, depth: float = np.inf) -> Any:
    """Return `template` ending in `model`. The transformers are shared, not copied.

    `model` replaces whatever lies inside the first `depth` wrappers.
    """
    if depth == 0 or not isinstance(template, _WRAPPERS):
        return model
    result = copy(template)
    if isinstance(template, Pipeline):
        name, last = template.steps[-1]
        result.steps = [*template.steps[:-1], (name, with_fair_step(last, model, depth - 1))]
    else:
        result.regressor_ = with_fair_step(template.regressor_, model, depth - 1)
        result.regressor = None if model is None else clone(result.regressor_)
        if hasattr(result.regressor_, "feature_names_in_"):
            result.feature_names_in_ = result.regressor_.feature_names_in_
    return result
