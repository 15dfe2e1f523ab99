"""The fair network regressor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fairipm._core import Columns, MatrixLike
from fairipm._core.docs import documented
from fairipm._core.estimator import FairEstimator
from fairipm._core.network import NetworkEstimator, read_chunk
from fairipm._core.state import unchanged_on_failure
from fairipm._core.tasks import Regressing
from fairipm._data.problem import Metadata


@documented()
@dataclass(eq=False, repr=False)
class FairRegressor(Regressing, NetworkEstimator):
    """A linear model or MLP whose predictions have the same distribution in every group.

    It minimises `mean loss + λ D²`, where D is a kernel distance between the groups'
    distributions. Predicting needs no sensitive attribute.
    Given `max_unfairness`, it trains to that rule instead.

    `X` may be a raw table, with text, categoricals and missing values. A category that `fit` did
    not see counts as missing.

    See Also
    --------
    FairBoostingRegressor : Boosted trees under the same rule or penalty.
    FairSearchCV : Checks a budget on validation rows, or chooses `fairness_weight` to meet it.

    Examples
    --------
    >>> from fairipm.datasets import make_hiring
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> model = FairRegressor(10, random_state=0).fit(X, y, sensitive_features=group)
    >>> model.predict([[0.9, 0], [0.9, 1]]).round(1)
    array([0.7, 0.7])
    """

    @documented(FairEstimator.fit, read_chunk)
    def partial_fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *,
        sensitive_features: Columns | None = None,
        control_features: None = None,
        group_labels: ArrayLike | None = None,
    ) -> Self:
        """Continue training on the next rows of a stream. A rejected chunk changes nothing.

        A batch closes once it holds `batch_size` rows and two of every cell; leftover rows wait
        for the next call. The first call, or an earlier `fit`, fixes the groups, categories,
        scaling and strata.

        Returns
        -------
        self
        """
        with unchanged_on_failure(self):
            metadata = Metadata(sensitive_features, control_features)
            self._learn_chunk(X, y, metadata, group_labels)
        return self

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights, of shape (n_features,), before any link. An offset's is 1."""
        return self._linear_layer()[0][0]

    @property
    def intercept_(self) -> float:
        """A linear model's intercept."""
        return self._linear_layer()[1][0]
