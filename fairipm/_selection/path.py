"""Train many values of λ in one pass."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object

from fairipm._data.checks import check_alignment, check_count, check_number
from fairipm._network.fit import FitMixin, Run
from fairipm.metrics._scorers import final_step


def fairness_path(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    sensitive_features: Any,
    fairness_weights: int | Sequence[float],
    sample_weight: Any = None,
) -> list[Any]:
    """Fit an estimator at many values of λ, in one compiled pass over shared batches.

    The models agree with separate fits to within the noise of training.

    Parameters
    ----------
    estimator : FairClassifier, FairRegressor, or a pipeline that ends in one
        Left unchanged. A pipeline's transformers are fitted once.
    X, y, sensitive_features
        As in the estimator's `fit`, with metadata routing on or off.
    fairness_weights : int or list of float
        The values of λ, or their count: 0 and a log grid from 0.05 to 50.
    sample_weight : array of shape (n_samples,)
        Goes to the fair estimator and, with routing on, to transformers that request it.

    Returns
    -------
    models : list
        An ordinary, independent fitted estimator or pipeline for each value, in order.

    Examples
    --------
    >>> from fairipm import FairRegressor
    >>> from fairipm.datasets import make_hiring
    >>> X, y, group = make_hiring(random_state=0)
    >>> path = fairness_path(
    ...     FairRegressor(random_state=0), X, y, sensitive_features=group, fairness_weights=[0, 3]
    ... )
    >>> [model.fairness_weight for model in path]
    [0, 3]
    """
    weights = resolve_weights(fairness_weights)
    template, run = fit_path(estimator, X, y, sensitive_features, sample_weight, weights)
    models = run.estimators()
    for model in models:
        model._warn_if_collapsed(*run.probe)
    return [deepcopy(with_final_step(template, model)) for model in models]


def resolve_weights(fairness_weights: Any) -> list[float]:
    if np.ndim(fairness_weights) == 0:
        check_count("fairness_weights, as a count,", fairness_weights, low=2)
        grid = np.geomspace(0.05, 50, fairness_weights - 1) if fairness_weights > 2 else [1]
        return [0.0, *(float(f"{weight:.3g}") for weight in grid)]
    weights = [w.item() if isinstance(w, np.generic) else w for w in fairness_weights]
    if not weights:
        raise ValueError("fairness_weights is empty. Pass a count, or at least one value.")
    for weight in weights:
        check_number("Each entry of fairness_weights", weight)
    return weights


def fair_step(estimator: Any) -> Any:
    final = final_step(estimator)
    if not isinstance(final, FitMixin):
        raise TypeError(
            "estimator must be a FairClassifier, a FairRegressor or a pipeline that ends in one; "
            f"got {type(final).__name__}. For other models, use GridSearchCV with "
            "refit=best_within_budget(...)."
        )
    return final


def fit_path(
    estimator: Any, X: Any, y: Any, groups: Any, sample_weight: Any, weights: Sequence[float]
) -> tuple[Any, Run]:
    """Return a clone with its transformers fitted, and the finished run of its final step."""
    fair_step(estimator)._check_params()
    if groups is None:
        raise ValueError("sensitive_features is None. Pass each row's group.")
    metadata = {"sensitive_features": groups, "sample_weight": sample_weight}
    check_alignment(X=X, y=y, **metadata)
    template = step = clone(estimator)
    while isinstance(step, Pipeline):
        if len(step) > 1:
            head = step[:-1]
            X = head.fit_transform(X, y, **_requested(head, metadata))
            step.steps[:-1] = head.steps  # a pipeline with a cache fits clones
        step = step[-1]
    run = Run(step, X, y, groups, sample_weight, weights)
    with run.progress_bar() as advance:
        run.train(run.n_epochs, advance)
    return template, run


def transformed(template: Any, X: Any) -> Any:
    """Return what the final step of `template` sees of `X`."""
    if not isinstance(template, Pipeline):
        return X
    for _, step in template.steps[:-1]:
        if step is not None and step != "passthrough":
            X = step.transform(X)
    return transformed(template[-1], X)


def with_final_step(template: Any, model: Any) -> Any:
    """Return `template` ending in `model`. The transformers are shared, not copied."""
    if not isinstance(template, Pipeline):
        return model
    pipeline = template[:]
    pipeline.steps[-1] = template.steps[-1][0], with_final_step(template[-1], model)
    return pipeline


def _requested(head: Pipeline, metadata: dict[str, Any]) -> dict[str, Any]:
    if not get_config()["enable_metadata_routing"]:
        return {}
    given = [name for name, value in metadata.items() if value is not None]
    wanted = get_routing_for_object(head).consumes("fit_transform", given)
    return {name: metadata[name] for name in wanted}
