"""The two tasks: how `y` is read, and what is predicted, whatever the kind of model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from fairipm._core import Label, MatrixLike
from fairipm._core.state import cut_class, fitted_parameters
from fairipm._core.warnings import warn
from fairipm._data.features import Features
from fairipm._data.problem import Problem
from fairipm._data.strata import positive_class
from fairipm._estimators.base import FairEstimator
from fairipm._input.checks import as_classes, check_values, looks_like_number
from fairipm._input.labels import absent_from, positions_among
from fairipm._input.messages import quoted
from fairipm._input.parameters import check_count
from fairipm._input.weights import with_class_weights
from fairipm._measure.cdfs import cut_at
from fairipm._measure.comparison import TIE_TOLERANCE
from fairipm._measure.rule import Rule
from fairipm._objective.losses import CrossEntropy, Loss, has_log_link, regression_loss


@dataclass(eq=False, repr=False, kw_only=True)
class Classifying(ClassifierMixin, FairEstimator):
    """Predicts labels.

    Parameters
    ----------
    criterion : str, default="statistical_parity"
        What must have the same distribution in every group: the probability
        ("statistical_parity"), the probability among positives ("equal_opportunity") or within
        each class ("equalized_odds"), or the cross-entropy ("risk_parity").
    offset : estimator, str, int or None, default=None
        A model to correct, whose log-odds are added to the raw output. It gets `X` as it was
        given. A `FrozenEstimator` is used as it is, and must not have seen the training rows. Any
        other is cloned and cross-fitted. Or a column of `X` that holds log-odds, by name or
        position, which is then no feature. It needs two classes. Fairness holds for the final
        prediction.
    bandwidth : float, default=0.1
        The kernel's width, in units of probability. Only Gaussian and Laplacian kernels have one.
    pos_label : label or None, default=None
        The positive class for equal opportunity, cut-offs and `monotonic_cst`. A usual pair of
        labels needs none.
    class_weight : dict, "balanced" or None, default=None
        Weighs each class's rows in the loss alone, so the groups are still compared on the real
        rows. "balanced" gives every class the same total. The probabilities are then those of a
        population with that mix of classes.

    Attributes
    ----------
    classes_ : array
        The sorted labels.
    threshold_ : float
        The probability of the positive class from which `predict` gives that class. It is the
        rule's `threshold`, or the training rows' cut-off for its `selection_rate` (the middle of a
        range). With neither it is 0.5, and `predict` gives the most probable class.
    """

    pos_label: Label = None
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Return the logits: of the second class if binary, else one column a class."""
        logits = self._raw_output(X)
        return logits[0] if len(logits) == 1 else logits.T

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Return the probabilities, with the columns in the order of `classes_`."""
        logits = self._raw_output(X)
        return self._loss().predict(logits)

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the labels: the positive one from `threshold_` up, or the most probable."""
        if cut_class(self) is not None:
            proba = self.predict_proba(X)
            is_high = proba[:, self._cut_class] >= self.threshold_
            # No probability is above 2 or below -1, so the cut-off alone decides for this class.
            proba[:, self._cut_class] = np.where(is_high, 2, -1)
            return self.classes_[proba.argmax(axis=1)]
        logits = self.decision_function(X)
        if logits.ndim == 1:
            return self.classes_[np.where(logits > 0, 1, 0)]
        return self.classes_[logits.argmax(axis=1)]

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict`."""
        check_is_fitted(self)
        return super().score(X, as_classes(y, self.classes_.tolist()), sample_weight)

    def _loss(self) -> Loss:
        return CrossEntropy(len(self.classes_))

    def _loss_weights(self, target: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        return with_class_weights(self.class_weight, self.classes_.tolist(), target, weights)

    def _rising_sign(self) -> int:
        if len(self.classes_) > 2:
            raise ValueError(
                f"monotonic_cst needs two classes, but y has {len(self.classes_)}. Drop the "
                "constraint, or fit one class against the rest."
            )
        return 1 if positive_class(self.classes_.tolist(), self.pos_label) == 1 else -1

    def _learn_target(self, y: np.ndarray) -> None:
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        self.threshold_ = 0.5
        self._cut_class: int | None = None  # the positive class's position, if a rule has a cut-off
        if len(self.classes_) < 2:
            raise ValueError(
                f"y holds only one class, {self.classes_.tolist()[0]!r}. Pass rows of at least "
                "two classes or, in the first call to partial_fit, declare them with classes=[...]."
            )
        if self.pos_label is not None:
            positive_class(self.classes_.tolist(), self.pos_label)  # refuses an unknown label

    def _learn_cut_off(self, rule: Rule, problem: Problem, raw: np.ndarray | None) -> None:
        if not _has_cut_off_on_probability(rule, len(self.classes_)):
            return
        self._cut_class = positive_class(self.classes_.tolist(), rule.pos_label)
        threshold = rule.fixed_threshold
        if threshold is None:
            if raw is None:
                raw = self._output(Features(problem.X, problem.offset))
            scores = self._loss().predict(raw)[:, self._cut_class]
            self.threshold_ = _threshold_for_rate(rule, scores, problem.weights)
        elif rule.response_method == "decision_function":
            self.threshold_ = float(special.expit(threshold))
        else:
            self.threshold_ = float(threshold)

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        codes, labels = pd.factorize(y)
        if unseen := absent_from(labels.tolist(), self.classes_.tolist()):
            raise ValueError(
                f"y holds the unseen label(s) {quoted(unseen)}; the classes are {self.classes_}. "
                "Declare every class with classes= in the first call to partial_fit."
            )
        return positions_among(labels.tolist(), self.classes_.tolist()).astype(np.int32)[codes]


def _has_cut_off_on_probability(rule: Rule, n_classes: int) -> bool:
    """Tell whether the rule has a cut-off for which a probability can stand."""
    if not (rule.needs.direction and rule.has_cut_off) or rule.criterion == "risk_parity":
        return False
    if rule.response_method == "decision_function":
        return n_classes <= 2
    return rule.response_method != "predict"


def _threshold_for_rate(rule: Rule, scores: np.ndarray, weights: np.ndarray | None) -> float:
    """Return the probability that selects the rule's share of these rows, or warn if none does."""
    rate = sum(rule.rate_range) / 2
    cut, reached = cut_at(scores, weights, rate, rule.favorable)
    if reached > rule.rate_range[1] + TIE_TOLERANCE:
        warn(
            f"Many rows share a score, so no cut-off selects {rate:.0%}. The rule is "
            "measured, and predict decides, at the nearest one that selects as many, which "
            f"is {reached:.1%}."
        )
    # The threshold lies halfway between two scores, so that rounding in another runtime moves no
    # tied rows. If no float lies between them, it must still be above the lower one.
    below = scores[scores <= cut].max(initial=0)
    above = scores[scores > cut].min(initial=1)
    return float(max((below + above) / 2, np.nextafter(below, 2)))


@dataclass(eq=False, repr=False, kw_only=True)
class Regressing(RegressorMixin, FairEstimator):
    """Predicts numbers.

    Parameters
    ----------
    loss : {"squared_error", "poisson", "gamma", "tweedie"}, default="squared_error"
        The last three are deviances with a log link, for counts, positive amounts, and amounts
        that are often zero. Their predictions are positive, and after `fit` their weighted total
        equals the target's. With an exposure, pass the rate as `y` and the exposure as
        `sample_weight`.
    power : float, default=1.5
        The power of the Tweedie loss, from 1 (Poisson) to 2 (Gamma).
    criterion : str, default="statistical_parity"
        What must have the same distribution in every group: the prediction
        ("statistical_parity"), the prediction within each bin of y ("equalized_odds"), or the
        loss ("risk_parity").
    offset : estimator, str, int or None, default=None
        A model to correct, whose prediction, or under a log link its logarithm, is added to the
        raw output. It gets `X` as it was given. A `FrozenEstimator` is used as it is, and must not
        have seen the training rows. Any other is cloned and cross-fitted. Or a column of `X` on
        that same scale, by name or position, which is then no feature. Fairness holds for the
        final prediction.
    bandwidth : float, default=0.5
        The kernel's width, in units of the rescaled target, or of the prediction's log under a
        log link. Only Gaussian and Laplacian kernels have one.
    n_strata : int, default=4
        The number of quantile bins of y for equalized odds.
    """

    bandwidth: float = 0.5
    loss: str = "squared_error"
    power: float = 1.5
    n_strata: int = 4

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the predictions, of shape (n_samples,)."""
        raw = self._raw_output(X)
        return self._loss().predict(raw)

    def _loss(self) -> Loss:
        parameters = fitted_parameters(self)
        return regression_loss(parameters["loss"], parameters["power"])

    def _check_params(self) -> None:
        super()._check_params()
        check_count("n_strata", self.n_strata)
        regression_loss(self.loss, self.power)  # refuses an unknown loss or power

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        try:
            if y.dtype.kind in "mM":
                raise TypeError("it holds dates or times")
            numbers = y.astype(float, copy=False)
        except (TypeError, ValueError) as error:
            remedy = "Labels need a classifier."
            if _looks_mostly_numeric(y):
                remedy = "Strip signs such as % and $, and convert it with pandas.to_numeric."
            raise ValueError(f"y must be numeric ({error}). {remedy}") from error
        target = check_values("y", numbers)
        self._loss().check_target(target)
        return target

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = has_log_link(self.loss)
        return tags


def _looks_mostly_numeric(y: np.ndarray) -> bool:
    """Tell whether most of the first hundred values look like numbers."""
    return bool(np.mean([looks_like_number(each) for each in y[:100]]) > 0.5)
