"""Train many models on the same rows, with the steps around the fair estimator fitted once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.pipeline import Pipeline

from fairipm._core import Columns, MatrixLike
from fairipm._core.docs import documented
from fairipm._core.sklearn import declined, nested, requested
from fairipm._core.state import is_fair
from fairipm._data.problem import Data, Metadata, drop_weightless
from fairipm._estimators.base import Path, SearchSubset
from fairipm._input.checks import check_count, check_number

_WRAPPERS = Pipeline, TransformedTargetRegressor


@documented(Metadata)
def fairness_path(
    estimator: BaseEstimator,
    X: MatrixLike,
    y: ArrayLike,
    *,
    sensitive_features: Columns,
    fairness_weights: int | Sequence[float],
    control_features: Columns | None = None,
    sample_weight: ArrayLike | None = None,
) -> list[BaseEstimator]:
    """Fit an estimator at many values of λ, doing their common work once.

    Networks train together, in one compiled pass over shared batches, and agree with separate fits
    to within the noise of training. Boosting builds its data set and smooths its groups once. An
    estimator with callbacks is fitted once for each value.

    Parameters
    ----------
    estimator : fair estimator, or a pipeline or TransformedTargetRegressor that ends in one
        Left unchanged. The transformers are fitted once.
    X, y
        As in the estimator's `fit`. The rows' other arguments need no metadata routing.
    fairness_weights : int or list of float
        The values of λ, or their count: 0 and a log grid from 0.05 to 50.
    sample_weight : array of shape (n_samples,), default=None
        Goes to the fair estimator. With routing on, it also goes to transformers that request it,
        and not to a fair estimator that declines it.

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
    values = resolve_fairness_weights(fairness_weights)
    if getattr(fair_step(estimator), "max_unfairness", None) is not None:
        raise ValueError(
            "fairness_path varies λ, which the estimator's max_unfairness replaces. Pass an "
            "estimator with neither max_unfairness nor metric, or fit one for each budget."
        )
    metadata = Metadata(sensitive_features, control_features, sample_weight)
    metadata.require_groups()
    metadata, (X, y) = drop_weightless(metadata, X=X, y=y)
    path = PreparedPath(estimator, Data(X, y, metadata), None)
    return [path.independent(model) for model in path.fit(values)]


class PreparedPath:
    """A clone of an estimator with its transformers fitted, and its fair step ready to train."""

    def __init__(self, estimator: BaseEstimator, data: Data, subset: SearchSubset | None) -> None:
        self.template = clone(estimator)
        inner_data = fit_outer_steps(self.template, data)
        path = Path(fair_step(self.template), inner_data, subset)
        self.fit = path.fit
        self.stacks = path.stacks
        self.folds = path.folds

    def whole(self, model: Any) -> Any:
        """Return the whole estimator around a fitted fair step. The transformers are shared."""
        return with_fair_step(self.template, model)

    def independent(self, model: Any) -> Any:
        return with_fair_step(deepcopy(with_fair_step(self.template, None)), model)


def given_weights(fairness_weights: Any) -> list[float] | None:
    """Return None if a search is to place them itself."""
    is_auto = isinstance(fairness_weights, str) and fairness_weights == "auto"
    return None if is_auto else resolve_fairness_weights(fairness_weights)


def resolve_fairness_weights(fairness_weights: Any) -> list[float]:
    if np.ndim(fairness_weights) == 0:
        check_count("fairness_weights", fairness_weights, low=2)
        grid = np.geomspace(0.05, 50, fairness_weights - 1) if fairness_weights > 2 else [1]
        return [0.0, *(float(f"{value:.3g}") for value in grid)]
    if not len(fairness_weights):
        raise ValueError("fairness_weights is empty. Pass a count, or at least one value.")
    check_count("fairness_weights", len(fairness_weights))
    values = [each.item() if isinstance(each, np.generic) else each for each in fairness_weights]
    for value in values:
        check_number("Each entry of fairness_weights", value)
    return values


def _outer_steps(estimator: Any) -> Iterator[Any]:
    return takewhile(lambda step: isinstance(step, _WRAPPERS), nested(estimator))


def fair_step(estimator: Any) -> Any:
    steps = list(nested(estimator))
    step = steps[min(len(list(_outer_steps(estimator))), len(steps) - 1)] if steps else None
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
    offered = metadata.given() | ({} if clusters is None else {"groups": clusters})
    for step in list(_outer_steps(template)):
        if isinstance(step, Pipeline):
            X = _fit_transformers(step, X, y, offered)
        else:
            inner = step.regressor
            step.set_params(regressor=DummyRegressor()).fit(X, y)
            step.regressor = step.regressor_ = inner
            y = np.ravel(step.transformer_.transform(np.asarray(y, dtype=float).reshape(-1, 1)))
    unwanted = declined(fair_step(template), "fit")
    clusters = None if "groups" in unwanted else clusters
    return Data(X, y, metadata.without(unwanted - {"groups"}), clusters)


def _fit_transformers(pipeline: Pipeline, X: Any, y: Any, offered: dict[str, Any]) -> Any:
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


def with_fair_step(template: Any, model: Any, depth: float = np.inf) -> Any:
    """Return `template` ending in `model`. The transformers are shared, not copied."""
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
