"""The fair network regressor."""

from dataclasses import dataclass

import numpy as np

from fairipm._core.docs import documented
from fairipm._estimators.stream import StreamingEstimator
from fairipm._estimators.tasks import Regressing


@documented()
@dataclass(eq=False, repr=False)
class FairRegressor(Regressing, StreamingEstimator):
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

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights, of shape (n_features,), before any link. An offset's is 1."""
        coefs, _ = self._linear_layer()
        return coefs[0]

    @property
    def intercept_(self) -> float:
        """A linear model's intercept."""
        _, intercepts = self._linear_layer()
        return intercepts[0]
