"""What a rule sees of a model's raw output on the training rows, and how that answers a change.

This is the first step of the method's `measure(w)`: it gives the scores whose gaps are measured.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fairipm._core import Budget
from fairipm._core.warnings import held_warnings
from fairipm._data.adjusted import check_has_ratios
from fairipm._data.problem import Problem
from fairipm._data.strata import positive_class
from fairipm._input.weights import as_shares
from fairipm._measure.cdfs import NobodySelected
from fairipm._measure.comparison import compare_rows
from fairipm._measure.rule import METRICS, Rule
from fairipm._measure.statistics import unfairness
from fairipm._objective.losses import REGRESSION_LOSSES, Back, Loss, LossOfRows, regression_loss

_LEAST_PROBABILITY = 1e-15  # keeps a logit finite


class Reading(NamedTuple):
    values: np.ndarray  # (columns, rows), on the scale of the raw output unless means are compared
    back: Back  # turns slopes in the values into slopes in the raw output
    threshold: float | None


class Reader:
    """Reads a raw output as a rule does.

    `raw` is in the units of training. In the user's units it is `center + scale * raw`. `watched`
    flags the attributes that are reported if none has a finite budget, which by default are all.
    """

    def __init__(
        self,
        problem: Problem,
        loss: Loss,
        rule: Rule,
        center: float,
        scale: float,
        watched: np.ndarray | None = None,
    ) -> None:
        self.problem = problem
        self.loss = loss
        self.rule = rule
        self.center = center
        self.scale = scale
        self.fit = LossOfRows.of(loss, problem, center, scale)
        self.shares = as_shares(problem.weights, len(problem.target))
        self.watched = np.ones(len(problem.terms), dtype=bool) if watched is None else watched

        self._labels = rule.classes
        self._method = rule.response_method
        if self._labels is None or (rule.needs.labels and self._method == "auto"):
            self._method = "predict"
        self._is_decision = self._labels is not None and self._method == "predict"
        self._check()

        self.compares_means = rule.metric == "mean" and not self._is_decision
        self._threshold = rule.fixed_threshold if rule.needs.direction else None
        self.has_threshold = self._is_decision or self._threshold is not None
        self._positive = 1
        class_matters = rule.is_relative or rule.needs.direction or rule.pos_label is not None
        if self._labels is not None and class_matters:
            self._positive = positive_class(self._labels, rule.pos_label)
        self.columns = self._compared_columns()

    def _compared_columns(self) -> list[int]:
        if self.rule.criterion == "risk_parity" or self.loss.n_outputs == 1:
            return [0]
        if self.rule.needs.direction:
            return [self._positive]
        return list(range(self.loss.n_outputs))

    def _check(self) -> None:
        """Raise if a model cannot be trained to this rule on these rows."""
        rule = self.rule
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
        obstacle = self._obstacle()
        if obstacle is not None:
            raise ValueError(f"A budget on the estimator cannot train on {obstacle}.")

    def _obstacle(self) -> str | None:
        """Name the part of the rule that training cannot follow, if there is one."""
        rule = self.rule
        if rule.columns:
            return "sensitive_columns or control_columns: pass the groups to fit"
        by_loss = rule.criterion == "risk_parity"
        n_classes = len(self._labels or [])
        needs_probabilities = n_classes > 2 or (n_classes > 0 and by_loss)
        if needs_probabilities and self._method in ("predict", "decision_function"):
            return "decisions or logits, of over two classes or by risk parity: use probabilities"
        is_own_type = (rule.target_type == "classification") == self.loss.bounded
        if not is_own_type or (by_loss and not _is_own_loss(rule, self.loss)):
            return "another target_type or, under risk parity, another loss than the model's own"
        return None

    def budgets(self, budget: Budget) -> np.ndarray:
        """Return each attribute's budget, which is infinite if it has none."""
        rule = self.rule
        span = np.ptp(self.problem.target)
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
        if self._level_matters:
            shifts, through_shifts = self.fit.levelled(raw)
        else:
            shifts = np.zeros(len(raw))
            through_shifts = _unchanged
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
        """Read a regressor's output."""
        if self.compares_means:
            return Reading(*self.loss.means(raw), None)
        threshold = self._threshold
        if self.loss.link == "log" and threshold is not None:
            threshold = np.log(max(threshold, 1e-300))
        return Reading(raw, _unchanged, threshold)

    def _of_classes(self, raw: np.ndarray) -> Reading:
        """Read a classifier's output, as logits unless mean probabilities are compared."""
        threshold = 0.0 if self._is_decision else self._threshold
        of_logits = self._is_decision or self._method == "decision_function"
        if threshold is not None and not of_logits:
            threshold = special.logit(_inside_0_and_1(threshold))
        is_binary = len(raw) == 1
        sign = -1 if is_binary and self._positive == 0 else 1
        if is_binary and (of_logits or not self.compares_means):
            return Reading(sign * raw, lambda slopes: sign * slopes, threshold)
        proba, back = self.loss.means(sign * raw)
        if self.compares_means:
            return Reading(proba, lambda slopes: sign * back(slopes), None)
        proba = _inside_0_and_1(proba)
        variance = proba * (1 - proba)
        return Reading(special.logit(proba), lambda slopes: back(slopes / variance), threshold)

    def _of_losses(self, raw: np.ndarray) -> Reading:
        """Read each row's loss, which is what risk parity compares."""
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
        y_true = problem.target
        y_pred = self.loss.predict(raw)
        if self._labels is not None:
            labels = np.array(self._labels)
            y_true = labels[problem.target]
            if self._is_decision:
                y_pred = labels[(raw[0] > 0).astype(int)]
            elif self._method == "decision_function":
                y_pred = np.column_stack([-raw[0], raw[0]])
        with held_warnings():
            try:
                compared = compare_rows(y_true, y_pred, problem.encoded, problem.weights, self.rule)
                values = unfairness(compared)
            except NobodySelected:
                return np.full(len(problem.terms), np.nan)
        # An attribute that is adjusted pair by pair has several terms.
        return values[[problem.encoded.names.index(each.attribute.name) for each in problem.terms]]

    def unfairness_of_offset(self) -> np.ndarray:
        """Return the unfairness of the best model that adds only a constant to its offset."""
        if self.problem.offset is None:
            return np.zeros(len(self.problem.terms))
        raw = self.problem.offset[None] / self.scale
        return self.unfairness(self.as_served(raw - raw.mean()))

    def as_served(self, raw: np.ndarray) -> np.ndarray:
        """Return an output in the user's units, with its mean prediction at the mean outcome."""
        shifts, _ = self.fit.levelled(raw)
        return self.center + self.scale * (raw + shifts[:, None])


def _unchanged(slopes: np.ndarray) -> np.ndarray:
    return slopes


def _inside_0_and_1(probability: Any) -> Any:
    return np.clip(probability, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)


def _is_own_loss(rule: Rule, loss: Loss) -> bool:
    """Tell whether the loss that a rule compares is the one that the model trains on."""
    if loss.bounded:
        return rule.loss in ("auto", "log_loss")
    name = "squared_error" if rule.loss == "auto" else rule.loss
    return name in REGRESSION_LOSSES and regression_loss(name, rule.power) == loss
