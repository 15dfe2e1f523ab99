"""The fair network classifier."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metaestimators import available_if

from fairipm._core import Columns, MatrixLike
from fairipm._core.docs import documented
from fairipm._core.state import unchanged_on_failure
from fairipm._data.problem import Metadata
from fairipm._estimators.stream import StreamingEstimator, can_stream
from fairipm._estimators.tasks import Classifying
from fairipm._input.checks import check_values


@documented()
@dataclass(eq=False, repr=False)
class FairClassifier(Classifying, StreamingEstimator):
    """A linear model or MLP whose probabilities have the same distribution in every group.

    It minimises `cross-entropy + λ D²`, where D is a kernel distance between the groups'
    distributions, so it is fair at every threshold. Predicting needs no sensitive attribute.
    Given `max_unfairness`, it trains to that rule instead.

    `X` may be a raw table, with text, categoricals and missing values. A category that `fit` did
    not see counts as missing.

    See Also
    --------
    FairBoostingClassifier : Boosted trees under the same rule or penalty.
    FairSearchCV : Checks a budget on validation rows, or chooses `fairness_weight` to meet it.

    Examples
    --------
    >>> from fairipm.datasets import make_hiring
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> model = FairClassifier(10, random_state=0).fit(X, y > 0.5, sensitive_features=group)
    >>> model.predict([[0.1, 1], [0.9, 1]])
    array([False,  True])
    """

    @available_if(can_stream)
    @documented(StreamingEstimator.partial_fit)
    def partial_fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *,
        sensitive_features: Columns | None = None,
        control_features: None = None,
        group_labels: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> Self:
        """Continue training on the next rows of a stream, as `FairRegressor.partial_fit` does.

        Parameters
        ----------
        classes : list, default=None
            Every class that the stream will hold. Needed if the first call lacks some.

        Returns
        -------
        self
        """
        with unchanged_on_failure(self):
            self._learn_classes(y, classes)
            self._learn_chunk(X, y, Metadata(sensitive_features, control_features), group_labels)
        return self

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights: a row if binary, else a row a class. An offset's is 1."""
        coefs, _ = self._linear_layer()
        return coefs

    @property
    def intercept_(self) -> np.ndarray:
        """A linear model's intercepts, one for each row of `coef_`."""
        _, intercepts = self._linear_layer()
        return intercepts

    def _learn_classes(self, y: ArrayLike, classes: ArrayLike | None) -> None:
        """Fix the classes at the start of a stream, and refuse other ones later."""
        declared = None if classes is None else check_values("classes", classes)
        if not self.__sklearn_is_fitted__():
            self._learn_target(check_values("y", y) if declared is None else declared)
        elif declared is not None and set(declared) != set(self.classes_):
            raise ValueError(
                f"classes differs from the classes that are already fixed, {self.classes_}. "
                "Leave it out, or start again with a clone."
            )
