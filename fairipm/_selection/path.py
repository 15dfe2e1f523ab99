"""Train many values of λ on the same rows."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone

from fairipm._base import Part
from fairipm._data.checks import check_count, check_number
from fairipm._data.metadata import Metadata, drop_weightless
from fairipm._selection.pipelines import fair_step, fit_outer_steps, with_fair_step
from fairipm._types import Columns, MatrixLike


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
    X, y, sensitive_features, control_features
        As in the estimator's `fit`, with metadata routing on or off.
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
            "fairness_path varies λ, which the estimator's max_unfairness replaces. Set that to "
            "None, or fit the estimator once for each budget."
        )
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    path = PreparedPath(estimator, X, y, metadata)
    return [path.independent(model) for model in path.fit(values)]


class PreparedPath:
    """A clone of an estimator with its transformers fitted, and its fair step ready to train."""

    def __init__(
        self,
        estimator: BaseEstimator,
        X: Any,
        y: Any,
        metadata: Metadata,
        part: Part | None = None,
        clusters: np.ndarray | None = None,
    ) -> None:
        """`clusters` is a search's `groups`, for the transformers that ask for them."""
        metadata.require_groups()
        metadata, (X, y) = drop_weightless(metadata, X=X, y=y)
        self.template = clone(estimator)
        arguments = fit_outer_steps(self.template, X, y, metadata, clusters)
        self.fit, self.stacks = fair_step(self.template).__fair_path__(*arguments, part)

    def whole(self, model: Any) -> Any:
        """Return the whole estimator around a fitted fair step. The transformers are shared."""
        return with_fair_step(self.template, model)

    def independent(self, model: Any) -> Any:
        return with_fair_step(deepcopy(with_fair_step(self.template, None)), model)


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
