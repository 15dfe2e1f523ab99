"""What a rule sees of a model's raw output on the training rows, and how that answers a change."""

from typing import NamedTuple

import numpy as np
from scipy import special

from fairipm._core import Budget
from fairipm._core.warnings import held_warnings
from fairipm._data.adjusted import check_has_ratios
from fairipm._data.problem import Problem
from fairipm._data.strata import positive_class
from fairipm._input.checks import as_shares
from fairipm._measure.cdfs import NobodySelected
from fairipm._measure.comparison import compare_rows
from fairipm._measure.rule import METRICS, Rule
from fairipm._measure.statistics import unfairness
from fairipm._objective.losses import REGRESSION_LOSSES, Back, Loss, LossOfRows, regression_loss


class Reading(NamedTuple):
    values: np.ndarray  # (columns, rows), on the scale of the raw output unless means are compared
    back: Back
    threshold: float | None


class Reader:
    """`raw` is in the units of training, in which the user's is `center + scale * raw`."""

    def __init__(
        self, problem: Problem, loss: Loss, rule: Rule, center: float, scale: float
    ) -> None:
        self.problem, self.loss, self.rule = problem, loss, rule
        self.center, self.scale, self._labels = center, scale, rule.classes
        self.fit = LossOfRows.of(loss, problem, center, scale)
        self.shares = as_shares(problem.weights, len(problem.target))
        # The attributes that are reported if none has a finite budget.
        self.watched = np.ones(len(problem.terms), dtype=bool)
        self._method = rule.response_method
        if self._labels is None or (rule.needs.labels and self._method == "auto"):
            self._method = "predict"
        self._is_decision = self._labels is not None and self._method == "predict"
        self._check()
        self.compares_means = rule.metric == "mean" and not self._is_decision
        self._threshold = rule.fixed_threshold if rule.needs.direction else None
        self.has_threshold = self._is_decision or self._threshold is not None
        self._positive = 1
        has_side = rule.is_relative or rule.needs.direction or rule.pos_label is not None
        if self._labels is not None and has_side:
            self._positive = positive_class(self._labels, rule.pos_label)
        self.columns = list(range(1 if rule.criterion == "risk_parity" else loss.n_outputs))
        if len(self.columns) > 1 and rule.needs.direction:
            self.columns = [self._positive]

    def _check(self) -> None:
        rule, n_classes = self.rule, len(self._labels or [])
        if not rule.kind("A budget on the estimator").can_train:
            trainable = [name for name, metric in METRICS.items() if metric.can_train]
            raise ValueError(
                f"A budget on the estimator takes the metrics {trainable}; got "
                f"{rule.metric!r}. For another, give FairSearchCV the budget and the "
                "metric, and leave the estimator's max_unfairness at None."
            )
        if not self.problem.terms:
            raise ValueError(
                "max_unfairness needs sensitive_features: the groups to compare. Pass them to fit; "
                "on a pipeline, turn metadata routing on, or prefix the step's name."
            )
        if rule.metric == "ratio":
            for terms in self.problem.terms:
                check_has_ratios(terms)
        by_loss = rule.criterion == "risk_parity"
        is_own_type = (rule.target_type == "classification") == self.loss.bounded
        if rule.columns:
            what = "sensitive_columns or control_columns: pass the groups to fit"
        elif n_classes > (0 if by_loss else 2) and self._method in ("predict", "decision_function"):
            what = "decisions or logits, of over two classes or by risk parity: use probabilities"
        elif not is_own_type or (by_loss and not _is_own_loss(rule, self.loss)):
            what = "another target_type or, under risk parity, another loss than the model's own"
        else:
            return
        raise ValueError(f"A budget on the estimator cannot train on {what}.")

    def budgets(self, budget: Budget) -> np.ndarray:
        """Return each attribute's."""
        rule, span = self.rule, np.ptp(self.problem.target)
        names = [terms.attribute.name for terms in self.problem.terms]
        budgets = rule.but(max_unfairness=budget).budgets(names)
        is_gap_in_y = not (rule.is_relative or rule.criterion == "risk_parity")
        if self.compares_means and is_gap_in_y and (budgets[np.isfinite(budgets)] > span).any():
            raise ValueError(
                f"max_unfairness={budget!r} limits nothing, because y spans only {span:.3g}. The "
                "budget is in the units of the y that this estimator gets, after any transform."
            )
        return budgets

    def read(self, raw: np.ndarray) -> Reading:
        """Return the columns that are compared. For rates, a high value is the favourable one.

        The rule sees the model as it will be served, with its mean prediction at the mean outcome.
        """
        shifts, through_shifts = np.zeros(len(raw)), lambda slopes: slopes
        if self._level_matters:
            shifts, through_shifts = self.fit.levelled(raw)
        raw = self.center + self.scale * (raw + shifts[:, None])
        if self.rule.criterion == "risk_parity":
            values, back, threshold = self._of_losses(raw)
        elif self._labels is None:
            values, back, threshold = self._of_numbers(raw)
        else:
            values, back, threshold = self._of_classes(raw)
        sign = -1 if self.rule.needs.direction and self.rule.favorable == "low" else 1

        def to_raw(slopes: np.ndarray) -> np.ndarray:
            of_all_columns = np.zeros(values.shape)
            of_all_columns[self.columns] = slopes
            return through_shifts(sign * self.scale * back(of_all_columns))

        threshold = None if threshold is None else sign * threshold
        return Reading(sign * values[self.columns], to_raw, threshold)

    @property
    def _level_matters(self) -> bool:
        """Whether a shift of the raw output can change what the rule measures."""
        return self.rule.depends_on_scale or self.has_threshold or self.loss.n_outputs > 1

    def _of_numbers(self, raw: np.ndarray) -> Reading:
        if self.compares_means:
            return Reading(*self.loss.means(raw), None)
        threshold = self._threshold
        if self.loss.link == "log" and threshold is not None:
            threshold = np.log(max(threshold, 1e-300))
        return Reading(raw, lambda slopes: slopes, threshold)

    def _of_classes(self, raw: np.ndarray) -> Reading:
        threshold = 0.0 if self._is_decision else self._threshold
        of_logits = self._is_decision or self._method == "decision_function"
        if threshold is not None and not of_logits:
            threshold = special.logit(np.clip(threshold, 1e-15, 1 - 1e-15))
        sign = -1 if len(raw) == 1 and self._positive == 0 else 1
        if len(raw) == 1 and (of_logits or not self.compares_means):
            return Reading(sign * raw, lambda slopes: sign * slopes, threshold)
        proba, back = self.loss.means(sign * raw)
        if self.compares_means:
            return Reading(proba, lambda slopes: sign * back(slopes), None)
        proba = np.clip(proba, 1e-15, 1 - 1e-15)
        variance = proba * (1 - proba)
        return Reading(special.logit(proba), lambda slopes: back(slopes / variance), threshold)

    def _of_losses(self, raw: np.ndarray) -> Reading:
        _, losses, first, _ = self.loss.expand(raw, self.problem.target)
        if self.compares_means:
            return Reading(losses[None], lambda slopes: slopes * first, None)
        # Most losses are near 0, and their roots are spread more evenly.
        roots = np.sqrt(np.maximum(losses, 1e-12 * losses.mean()))
        threshold = None if self._threshold is None else np.sqrt(max(self._threshold, 0))
        return Reading(roots[None], lambda slopes: slopes * first / (2 * roots), threshold)

    def unfairness(self, raw: np.ndarray) -> np.ndarray:
        """Return each attribute's exact value, or NaN if nobody is selected.

        Here `raw` is in the user's units.
        """
        problem = self.problem
        assert problem.encoded is not None
        y_true, y_pred = problem.target, self.loss.predict(raw)
        if self._labels is not None:
            labels = np.array(self._labels)
            y_true = labels[problem.target]
            if self._is_decision:
                y_pred = labels[(raw[0] > 0).astype(int)]
            elif self._method == "decision_function":
                y_pred = np.column_stack([-raw[0], raw[0]])
        with held_warnings():
            try:
                rows = y_true, y_pred, problem.encoded, problem.weights
                values = unfairness(compare_rows(*rows, self.rule))
            except NobodySelected:
                return np.full(len(problem.terms), np.nan)
        # An attribute that is adjusted pair by pair has several terms.
        return values[[problem.encoded.names.index(each.attribute.name) for each in problem.terms]]

    def unfairness_of_offset(self) -> np.ndarray:
        """Return that of the best model which adds only a constant to its offset."""
        if self.problem.offset is None:
            return np.zeros(len(self.problem.terms))
        raw = self.problem.offset[None] / self.scale
        return self.unfairness(self.as_served(raw - raw.mean()))

    def as_served(self, raw: np.ndarray) -> np.ndarray:
        """Return an output in the user's units, with its mean prediction at the mean outcome."""
        shifts = self.fit.levelled(raw)[0]
        return self.center + self.scale * (raw + shifts[:, None])


def _is_own_loss(rule: Rule, loss: Loss) -> bool:
    if loss.bounded:
        return rule.loss in ("auto", "log_loss")
    name = "squared_error" if rule.loss == "auto" else rule.loss
    return name in REGRESSION_LOSSES and regression_loss(name, rule.power) == loss
