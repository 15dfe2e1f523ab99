"""Train many models on the same rows, with the steps around the fair estimator fitted once."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone

from fairipm._core import Columns, MatrixLike
from fairipm._core.docs import documented
from fairipm._data.problem import Data, Metadata, drop_weightless
from fairipm._estimators.base import PreparedEstimator, SearchSubset
from fairipm._input.parameters import check_count, check_number
from fairipm._selection.proposals import rounded
from fairipm._selection.steps import fair_step, fit_outer_steps, with_fair_step

_GRID_RANGE = 0.05, 50  # the least and the largest λ above 0, if only a count is given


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
    values = _read_weights(fairness_weights)
    if getattr(fair_step(estimator), "max_unfairness", None) is not None:
        raise ValueError(
            "fairness_path varies λ, which the estimator's max_unfairness replaces. Pass an "
            "estimator with neither max_unfairness nor metric, or fit one for each budget."
        )
    metadata = Metadata(sensitive_features, control_features, sample_weight)
    metadata.require_groups()
    metadata, (X, y) = drop_weightless(metadata, X=X, y=y)
    prepared = PreparedPipeline(estimator, Data(X, y, metadata), None)
    return [prepared.independent(model) for model in prepared.fit(values)]


class PreparedPipeline:
    """A clone of an estimator with any transformers fitted, and its fair step ready to train.

    `fit`, `stacks` and `folds` are those of the fair step's `PreparedEstimator`.
    """

    def __init__(self, estimator: BaseEstimator, data: Data, subset: SearchSubset | None) -> None:
        self.template = clone(estimator)
        inner_data = fit_outer_steps(self.template, data)
        prepared = PreparedEstimator(fair_step(self.template), inner_data, subset)
        self.fit = prepared.fit
        self.stacks = prepared.stacks
        self.folds = prepared.folds

    def whole(self, model: Any) -> Any:
        """Return the whole estimator around a fitted fair step. The transformers are shared."""
        return with_fair_step(self.template, model)

    def independent(self, model: Any) -> Any:
        """Return the whole estimator around a fitted fair step, with its own transformers."""
        outer_steps = with_fair_step(self.template, None)
        return with_fair_step(deepcopy(outer_steps), model)


def given_weights(fairness_weights: Any) -> list[float] | None:
    """Return the values of λ that the user asked for, or None if the search is to place them."""
    is_auto = isinstance(fairness_weights, str) and fairness_weights == "auto"
    return None if is_auto else _read_weights(fairness_weights)


def _read_weights(fairness_weights: Any) -> list[float]:
    """Return the values of λ that a count or a list stands for."""
    if np.ndim(fairness_weights) == 0:
        check_count("fairness_weights", fairness_weights, low=2)
        if fairness_weights == 2:
            return [0.0, 1.0]
        grid = np.geomspace(*_GRID_RANGE, fairness_weights - 1)
        return [0.0, *(rounded(value) for value in grid)]
    if not len(fairness_weights):
        raise ValueError("fairness_weights is empty. Pass a count, or at least one value.")
    check_count("fairness_weights", len(fairness_weights))
    values = [each.item() if isinstance(each, np.generic) else each for each in fairness_weights]
    for value in values:
        check_number("Each entry of fairness_weights", value)
    return values
