"""A budget's metric as training sees it: a value for each row, and where those values are cut."""

from typing import NamedTuple

import numpy as np
from scipy import special

from fairipm._data.strata import positive_class
from fairipm._objective.losses import REGRESSION_LOSSES, regression_loss
from fairipm._trees.context import TreeContext
from fairipm._warnings import held_warnings
from fairipm.metrics._comparison import compare_rows
from fairipm.metrics._decision import NobodySelected
from fairipm.metrics._measures import unfairness_by_attribute
from fairipm.metrics._registry import METRICS, measure_of, metric_of
from fairipm.metrics._responses import from_columns
from fairipm.metrics._specification import Specification


class Reading(NamedTuple):
    """One quantity that must be fair, on a scale on which a high value is favourable."""

    values: np.ndarray
    outputs: slice  # the raw outputs that move it
    slopes: np.ndarray | float  # in those outputs
    threshold: float | None = None


class Rule:
    def __init__(self, context: TreeContext, specification: Specification) -> None:
        self._context, self._loss = context, context.objective.loss
        self.specification = specification
        self._labels = specification.classes
        _check_metric(specification)
        self._method = specification.response_method
        if self._labels is None or (
            measure_of(specification).needs.labels and self._method == "auto"
        ):
            self._method = "predict"
        self._is_decision = self._labels is not None and self._method == "predict"
        self.compares_means = specification.metric == "mean" and not self._is_decision
        self.is_ratio = specification.metric == "ratio" or bool(
            specification.metric_params.get("relative")
        )
        self._check()
        encoded = context.problem.encoded
        self.averages_levels = encoded is not None and encoded.over_controls == "mean"
        self._positive = 1
        if self._labels is not None and (self.is_ratio or specification.pos_label is not None):
            self._positive = positive_class(self._labels, specification.pos_label)

    def _check(self) -> None:
        specification, n_classes = self.specification, len(self._labels or [])
        by_loss = specification.criterion == "risk_parity"
        refused = {
            "sensitive_columns or control_columns: pass the groups to fit": bool(
                from_columns(specification)
            ),
            "the decisions among over two classes: give the metric probabilities": (
                self._is_decision and n_classes > 2
            ),
            "the logits of over two classes: give the metric probabilities": (
                self._method == "decision_function" and n_classes > 2
            ),
            "risk parity of decisions or logits: give the metric probabilities": (
                by_loss and n_classes > 0 and self._method in ("predict", "decision_function")
            ),
            "another target_type or, under risk parity, another loss than the model's own": (
                (specification.target_type == "classification") != self._loss.bounded
                or (by_loss and not _is_own_loss(specification, self._context))
            ),
        }
        for what, is_used in refused.items():
            if is_used:
                raise ValueError(f"A budget on the estimator cannot train on {what}.")

    def readings(self, raw: np.ndarray) -> list[Reading]:
        """The scale is that of the raw output, unless the budget is on means."""
        if self.specification.criterion == "risk_parity":
            readings = [self._of_losses(raw)]
        elif self._labels is None:
            readings = [self._of_numbers(raw)]
        elif len(self._labels) == 2:
            readings = [self._of_two_classes(raw)]
        else:
            readings = self._of_many_classes(raw)
        if self.specification.metric != "ratio" or self.specification.favorable == "high":
            return readings
        return [
            Reading(-values, outputs, -slopes, None if threshold is None else -threshold)
            for values, outputs, slopes, threshold in readings
        ]

    @property
    def _threshold(self) -> float | None:
        return self.specification.threshold if self.specification.metric == "ratio" else None

    def _of_numbers(self, raw: np.ndarray) -> Reading:
        values, threshold = self._context.in_user_units(raw)[0], self._threshold
        if self._loss.link == "log" and self.compares_means:
            values = np.exp(values)
            return Reading(values, slice(1), values)
        if self._loss.link == "log" and threshold is not None:
            threshold = np.log(max(threshold, 1e-300))
        return Reading(values, slice(1), self._context.scale, threshold)

    def _of_two_classes(self, raw: np.ndarray) -> Reading:
        sign = 1.0 if self._positive == 1 else -1.0
        logits = sign * raw[0]
        if self._is_decision:
            return Reading(logits, slice(1), sign, 0.0)
        if self._method == "decision_function":
            return Reading(logits, slice(1), sign, self._threshold)
        return self._of_logits(logits, slice(1), sign)

    def _of_many_classes(self, raw: np.ndarray) -> list[Reading]:
        logits = special.logit(
            np.clip(special.softmax(raw.astype(float), axis=0), 1e-15, 1 - 1e-15)
        )
        classes = [self._positive] if self.specification.metric == "ratio" else range(len(raw))
        return [self._of_logits(logits[k], slice(k, k + 1), 1.0) for k in classes]

    def _of_logits(self, logits: np.ndarray, outputs: slice, sign: float) -> Reading:
        if self.compares_means:
            proba = special.expit(logits)
            return Reading(proba, outputs, sign * proba * (1 - proba))
        if self._threshold is None:
            return Reading(logits, outputs, sign)
        return Reading(
            logits, outputs, sign, special.logit(np.clip(self._threshold, 1e-15, 1 - 1e-15))
        )

    def _of_losses(self, raw: np.ndarray) -> Reading:
        context = self._context
        _, losses, first, _ = self._loss.expand(context.in_user_units(raw), context.problem.target)
        if self.compares_means:
            return Reading(losses, slice(None), first * context.scale)
        # Most losses are near 0, and their roots are spread more evenly.
        roots = np.sqrt(np.maximum(losses, 1e-12 * losses.mean()))
        threshold = None if self._threshold is None else np.sqrt(max(self._threshold, 0))
        return Reading(roots, slice(None), first * context.scale / (2 * roots), threshold)

    def unfairness(self, raw: np.ndarray) -> np.ndarray:
        """Return each attribute's exact value, or NaN if nobody is selected."""
        raw = self._context.in_user_units(raw)
        problem, specification = self._context.problem, self.specification
        assert problem.encoded is not None
        y_true, y_pred = problem.target, self._loss.predict(raw)
        if self._labels is not None:
            labels = np.array(self._labels)
            y_true = labels[problem.target]
            if self._is_decision:
                y_pred = labels[(raw[0] > 0).astype(int)]
            elif self._method == "decision_function":
                y_pred = np.column_stack([-raw[0], raw[0]])
        measure = measure_of(specification)
        with held_warnings():
            try:
                comparison = compare_rows(
                    y_true, y_pred, problem.encoded, problem.weights, specification, measure.needs
                )
                return unfairness_by_attribute(comparison, measure)
            except NobodySelected:
                return np.full(len(problem.terms), np.nan)


def _check_metric(specification: Specification) -> None:
    if not metric_of(specification, "A budget on the estimator").can_train:
        trainable = [name for name, metric in METRICS.items() if metric.can_train]
        raise ValueError(
            f"A budget on the estimator takes the metrics {trainable}; got "
            f"{specification.metric!r}. For another, give FairSearchCV the budget and the "
            "metric, and leave the estimator's max_unfairness at None."
        )


def _is_own_loss(specification: Specification, context: TreeContext) -> bool:
    loss = context.objective.loss
    if loss.bounded:
        return specification.loss in ("auto", "log_loss")
    name = "squared_error" if specification.loss == "auto" else specification.loss
    return name in REGRESSION_LOSSES and regression_loss(name, specification.power) == loss
