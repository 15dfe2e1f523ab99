"""Fit the steps around a fair estimator once, and put any fitted model in its place."""

from collections.abc import Iterator
from copy import copy
from itertools import takewhile
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.pipeline import Pipeline

from fairipm._data.metadata import Metadata
from fairipm._wrappers import declined, nested, requested


def _outer_steps(estimator: Any) -> Iterator[Any]:
    return takewhile(
        lambda step: isinstance(step, Pipeline | TransformedTargetRegressor), nested(estimator)
    )


def fair_step(estimator: Any) -> Any:
    steps = list(nested(estimator))
    step = steps[min(len(list(_outer_steps(estimator))), len(steps) - 1)] if steps else None
    if not hasattr(step, "__fair_path__"):
        raise TypeError(
            "estimator must be a FairClassifier, a FairRegressor or one of their boosting "
            "counterparts, or a pipeline or TransformedTargetRegressor that ends in one; got "
            f"{type(step).__name__}. For other models, use GridSearchCV with "
            "refit=best_within_budget(...)."
        )
    return step


def parameter_name(estimator: Any, name: str) -> str:
    """Return the name under which `set_params` takes a parameter of the fair step."""
    steps = _outer_steps(estimator)
    names = [step.steps[-1][0] if isinstance(step, Pipeline) else "regressor" for step in steps]
    return "__".join([*names, name])


def fit_outer_steps(
    template: Any, X: Any, y: Any, metadata: Metadata, clusters: np.ndarray | None
) -> tuple[Any, Any, Metadata]:
    """Fit all but the fair step in place, and return the arguments of that step's `fit`."""
    offered = metadata.given() | ({} if clusters is None else {"groups": clusters})
    for step in list(_outer_steps(template)):
        if isinstance(step, Pipeline):
            X = _fit_transformers(step, X, y, offered)
        else:
            inner = step.regressor
            step.set_params(regressor=DummyRegressor()).fit(X, y)
            step.regressor = step.regressor_ = inner
            y = np.ravel(step.transformer_.transform(np.asarray(y, dtype=float).reshape(-1, 1)))
    return X, y, metadata.without(declined(fair_step(template), "fit"))


def _fit_transformers(pipeline: Pipeline, X: Any, y: Any, offered: dict[str, Any]) -> Any:
    for name, step in pipeline.steps[:-1]:
        if hasattr(step, "fit_resample"):
            raise ValueError(
                f"The step {name!r} resamples the rows, after which sensitive_features would no "
                "longer match them, and the groups' distributions would no longer be the real "
                "ones. Remove it, and pass sample_weight to weigh a rare class."
            )
    # scikit-learn routes to a last step by other rules, so the head keeps one.
    head = with_fair_step(pipeline, "passthrough", depth=1)
    X = head.fit_transform(X, y, **requested(head, "fit_transform", offered))
    pipeline.steps[:-1] = head.steps[:-1]  # a pipeline with a cache fits clones
    return X


def with_fair_step(template: Any, model: Any, depth: float = np.inf) -> Any:
    """Return `template` ending in `model`. The transformers are shared, not copied."""
    if depth == 0 or not isinstance(template, Pipeline | TransformedTargetRegressor):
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


def last_step(estimator: Any) -> Any:
    """Return what takes the output of `transformed`."""
    return next(step for step in nested(estimator) if not isinstance(step, Pipeline))


def transformed(estimator: Any, X: Any, metadata: Metadata) -> Any:
    """Apply the transformers of a pipeline, however nested."""
    for pipeline in takewhile(lambda step: isinstance(step, Pipeline), nested(estimator)):
        X = transformed_once(pipeline, X, metadata)
    return X


def transformed_once(pipeline: Pipeline, X: Any, metadata: Metadata) -> Any:
    for _, step in pipeline.steps[:-1]:
        if step is not None and step != "passthrough" and not hasattr(step, "fit_resample"):
            X = step.transform(X, **requested(step, "transform", metadata.given()))
    return X
