"""The two tasks: how `y` is read, and what is predicted, whatever the kind of model."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from fairipm._base import FairEstimator
from fairipm._data.checks import as_classes, check_count, check_values, quoted
from fairipm._data.labels import absent_from, positions_among
from fairipm._data.strata import positive_class
from fairipm._objective.losses import CrossEntropy, Loss, has_log_link, regression_loss
from fairipm._types import MatrixLike


class Classifying(ClassifierMixin, FairEstimator):
    pos_label: Any
    classes_: np.ndarray

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Return the logits: of the second class if binary, else one column a class."""
        logits = self._raw_output(X)
        return logits[0] if len(logits) == 1 else logits.T

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Return the probabilities, with the columns in the order of `classes_`."""
        logits = self._raw_output(X)
        return self._loss().predict(logits)

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the most probable labels."""
        logits = self.decision_function(X)
        return self.classes_[(logits > 0).astype(int) if logits.ndim == 1 else logits.argmax(1)]

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict`."""
        check_is_fitted(self)
        return super().score(X, as_classes(y, self.classes_.tolist()), sample_weight)

    def _loss(self) -> Loss:
        return CrossEntropy(len(self.classes_))

    def _learn_target(self, y: np.ndarray) -> None:
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError(
                f"y holds only one class, {self.classes_.tolist()[0]!r}. Pass rows of at least "
                "two classes or, in the first call to partial_fit, declare them with classes=[...]."
            )
        if self.pos_label is not None:
            positive_class(self.classes_.tolist(), self.pos_label)

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        codes, labels = pd.factorize(y)
        if unseen := absent_from(labels.tolist(), self.classes_.tolist()):
            raise ValueError(
                f"y holds the unseen label(s) {quoted(unseen)}; the classes are {self.classes_}. "
                "Declare every class with classes= in the first call to partial_fit."
            )
        return positions_among(labels.tolist(), self.classes_.tolist()).astype(np.int32)[codes]


class Regressing(RegressorMixin, FairEstimator):
    loss: str
    power: float
    n_strata: int

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the predictions, of shape (n_samples,)."""
        raw = self._raw_output(X)
        return self._loss().predict(raw)

    def _loss(self) -> Loss:
        return regression_loss(self._trained_as["loss"], self._trained_as["power"])

    def _check_params(self) -> None:
        super()._check_params()
        check_count("n_strata", self.n_strata)
        regression_loss(self.loss, self.power)

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        try:
            if y.dtype.kind in "mM":
                raise TypeError("it holds dates or times")
            numbers = y.astype(float, copy=False)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"y must be numeric ({error}). For labels, use a classifier."
            ) from None
        target = check_values("y", numbers)
        self._loss().check_target(target)
        return target

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = has_log_link(self.loss)
        return tags
