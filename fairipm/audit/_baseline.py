"""What changes when a model replaces the one in use: its accuracy, unfairness, and who gains."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special

from fairipm._core.warnings import held_warnings
from fairipm._data.balance import Unbalanced
from fairipm._input.checks import as_shares, check_values, runs_against, to_pandas
from fairipm._input.labels import spelled_as
from fairipm._measure.cdfs import NobodySelected
from fairipm._measure.comparison import Comparison
from fairipm._measure.predictions import (
    Predictions,
    is_numeric,
    read_regression,
    row_losses,
    use_container_hints,
)
from fairipm._measure.rule import Rule
from fairipm._measure.statistics import interval, typical_size, with_unseen_row
from fairipm._objective.losses import has_log_link
from fairipm.audit._evidence import Evidence, Outputs
from fairipm.metrics._contrasts import Accuracy, Cell, auc, overall_cells
from fairipm.metrics._limits import change_in_unfairness, limits, verdict
from fairipm.metrics._resampling import Resampling

_FIGURES = ["baseline", "model", "change", "change_low", "change_high"]
_OF_ANY_SCALE = "auc", "accuracy"
# Models of different samples or years differ by less, and a weight on a class by more.
_MOST_ODDS_APART = 1.5
# Takes some rows, and their shares, which sum to 1.
AccuracyOfRows = Callable[[np.ndarray, np.ndarray], Accuracy]


class Baseline:
    """The model in use, whose outputs need not be of the audited model's kind or scale."""

    def __init__(
        self,
        model: Outputs,
        scores: Any,
        decisions: Any,
        evidence: Evidence,
        own_rule: Rule | None = None,
        threshold: float | None = None,
    ) -> None:
        """`own_rule` has the baseline's own cut-off, if that is not the model's."""
        self._model, self._known, self.has_own_cut_off = model, evidence.known, own_rule is not None
        self.is_same_scale = False
        with held_warnings() as self.warnings:
            self._read(scores, decisions, evidence, own_rule or model.rule)
            self.outputs.threshold = threshold
            old, new = self.outputs.scores, model.scores
            self.is_same_scale = self.is_same_scale and not _are_odds_apart(old, new, evidence)
            if not self.has_own_cut_off:
                _match_shares(model, self.outputs)
            self.before = self.outputs.selected()
        with held_warnings():  # which the model's own tables give
            self.after = model.selected()
        self.lacks_range = _has_range(model.rule) and not _has_range(self.outputs.rule)
        self._accuracies = self._shared_accuracies()

    def _read(self, scores: Any, decisions: Any, evidence: Evidence, rule: Rule) -> None:
        own = self._model.scores.predictions
        shares_threshold = rule.fixed_threshold is not None and not self.has_own_cut_off
        ranks = _ranks_of_bands(scores, evidence, rule)
        if ranks is not None and shares_threshold:
            raise ValueError(
                "The baseline's bands have only an order, so no threshold can be shared with them. "
                "Use selection_rate, or pass the baseline's decisions."
            )
        scores = scores if ranks is None else ranks
        values = check_values("baseline", scores)
        if values.ndim == 1 and not is_numeric(values):
            values = spelled_as(values, own.classes or [])
        distinct = set(pd.unique(values.ravel()))
        are_labels = distinct <= {0, 1} or distinct <= set(own.classes or [])
        self._is_decided = values.ndim == 1 and are_labels
        if self._is_decided:
            scores, rule = _as_decisions(values, own, rule)
        elif own.hard and rule.needs.labels and decisions is None:
            raise ValueError(
                "The model gave decisions, so there is no cut-off for the baseline's scores. Pass "
                "the baseline's decisions, as the model's are spelled, or both models' scores."
            )
        elif own.classes is None and values.ndim == 1:
            rule = rule.but(target_type="regression")
        else:
            labels = rule.labels if values.ndim > 1 else own.classes
            rule = rule.but(target_type="classification", labels=labels)
        if not self._is_decided and values.ndim == 1 and is_numeric(values):
            _check_direction(own, values, evidence)  # before it is taken for the other class's
        try:
            self.outputs = Outputs(scores, decisions, evidence, rule)
        except ValueError as error:
            shared = " Or use selection_rate." if shares_threshold else ""
            raise ValueError(f"The baseline cannot be read like y_pred. {error}{shared}") from None

        old = self.outputs.scores.predictions
        _check_direction(own, old.scores_of(own.positive), evidence)
        self.is_same_scale = own.hard and old.hard
        if not (self._is_decided or own.hard or old.hard) and ranks is None:
            self.is_same_scale = _is_on_scale(own, evidence) and _is_on_scale(old, evidence)
        if shares_threshold and not (self.is_same_scale or self._is_decided):
            raise ValueError(
                f"The baseline's scores run from {old.scores.min():.3g} to {old.scores.max():.3g}, "
                f"and the model's from {own.scores.min():.3g} to {own.scores.max():.3g}, and "
                "nothing shows that one threshold serves both. Use selection_rate, which gives "
                "each its own cut-off, or pass the baseline's decisions, with 1 for a high score."
            )

    def _shared_accuracies(self) -> dict[str, tuple[AccuracyOfRows, AccuracyOfRows]]:
        old, new = (_accuracies(each, self._model.rule) for each in (self.outputs, self._model))
        shared = [k for k in new if k in old and (self.is_same_scale or k in _OF_ANY_SCALE)]
        pairs, own = {k: (old[k], new[k]) for k in shared}, self._model.scores.predictions
        has_outcomes = own.target is not None and own.classes is not None
        if has_outcomes and self.before is not None and self.after is not None:
            among = partial(_among_selected, own.truth_of(own.positive))
            before, after = partial(among, self.before), partial(among, self.after)
            pairs["positives_among_selected"] = before, after
        return pairs

    @property
    def share_selected(self) -> float:
        """The share that the audited model selects, where the two are compared."""
        assert self.after is not None
        return float(np.average(self.after, weights=self._model.scores.weights))

    def unequal_shares(self) -> list[float] | None:
        """Return the shares selected before and after, if ties or a threshold set them apart."""
        if self.before is None or self.after is None:
            return None
        shares = np.average([self.before, self.after], 1, self._model.scores.weights).tolist()
        return shares if np.ptp(shares) > 0.005 else None

    def _by_attribute(self) -> dict[Hashable, tuple[Comparison, Comparison]]:
        """Return what the metric reads of both models, unless it means another thing for each."""
        old, new = self.outputs.metric_input, self._model.metric_input
        if (served := self._model.decisions_outside) is not None and self.before is not None:
            # The two are compared as they really decide.
            is_high = self.before if served.rule.favorable == "high" else ~self.before
            with held_warnings():
                old, new = replace(served, values=1.0 * is_high[:, None]).split(), served
            is_shared = True
        elif new.rule.needs.units or new.quantity == "Loss":
            is_shared = self.is_same_scale
        elif new.rule.needs.direction:
            is_shared = not self.lacks_range
        else:
            is_shared = new.predictions.hard == (old.predictions.hard or self._is_decided)
        names = enumerate(new.encoded.names if is_shared else [])
        return {name: (old.of_attribute(k), new.of_attribute(k)) for k, name in names}

    def verdicts(self, budgets: dict[Hashable, float], resampling: Resampling) -> dict[Any, str]:
        """Return the baseline's own, for each attribute with a budget."""
        olds = {name: old for name, (old, _) in self._by_attribute().items() if name in budgets}
        with held_warnings():
            return {name: verdict(limits(olds[name], resampling), budgets[name]) for name in olds}

    def comparison(self, resampling: Resampling) -> pd.DataFrame:
        scores, level = self._model.scores, resampling.confidence_level
        n_rows = len(scores.values)
        shares = as_shares(scores.weights, n_rows)
        everyone = Cell(-1, None, n_rows, np.arange(n_rows), shares, scores.encoded.people)
        records = [(k, None, *self._accuracy(k, everyone, level)) for k in self._accuracies]
        for name, both in self._by_attribute().items():
            figures = [np.nan] * len(_FIGURES)
            with suppress(NobodySelected, Unbalanced), held_warnings():
                *values, change = change_in_unfairness(both, resampling)
                figures = [*values, *change]
            records.append((self._model.rule.metric_name, name, *figures))  # type: ignore[arg-type]
        return pd.DataFrame(records, columns=["measure", "attribute", *_FIGURES])

    def _accuracy(self, name: str, cell: Cell, level: float) -> tuple[float, ...]:
        cell = cell.among(self._known)
        if not len(cell.rows):
            return (np.nan,) * len(_FIGURES)
        old, new = (measure(cell.rows, cell.shares) for measure in self._accuracies[name])
        influence = cell.by_person(new.influence - old.influence)
        influence = with_unseen_row(influence, typical_size(influence))
        return old.value, new.value, *interval(new.value - old.value, influence, (1 - level) / 2)

    def swaps(self, level: float) -> pd.DataFrame:
        """Return a row for each group, whatever the criterion's strata and the controls."""
        model, records = self._model, []
        before, after = self.before, self.after
        old, new = self.outputs.scores.predictions, model.scores.predictions
        has_one_score = len(model.scores.column_names) == 1
        shift = new.scores_of(new.positive) - old.scores_of(new.positive)
        measure = next(filter(self._accuracies.get, ("auc", "mae", "log_loss", "accuracy")), None)
        for terms, cell in overall_cells(model.scores):
            record = {"attribute": terms.attribute.name, "group": cell.label, "n": cell.size}
            record["n_people"] = cell.n_people
            record |= dict.fromkeys(["gained", "lost", "mean_change"], np.nan)
            if before is not None and after is not None:
                members = np.ones(len(cell.rows), dtype=int)
                if terms.membership is not None:
                    members = terms.membership[cell.rows, cell.group]
                for name, event in ("gained", after & ~before), ("lost", before & ~after):
                    record[name] = max(members @ event[cell.rows], 0)
            if self.is_same_scale and has_one_score:
                record["mean_change"] = cell.shares @ shift[cell.rows]
            if measure is not None:
                record["measure"] = measure
                record |= zip(_FIGURES, self._accuracy(measure, cell, level), strict=True)
            records.append(record)
        return pd.DataFrame(records)


def _match_shares(first: Outputs, second: Outputs) -> None:
    """If only one model has a threshold for the rule's share, let the other select as many rows.

    That threshold was placed on the training rows, and selects a little more or less of these.
    """
    for fixed, free in (first, second), (second, first):
        has_own = fixed.threshold is not None or fixed.decisions_outside is not None
        if has_own and free.threshold is None and free.decisions_outside is None:
            with held_warnings():
                if (selected := fixed.selected()) is not None:
                    free.share = float(np.average(selected, weights=fixed.scores.weights))


def _are_odds_apart(old: Comparison, new: Comparison, evidence: Evidence) -> bool:
    """Tell whether one model's probabilities are on another level, as weights on the classes cause.

    Each model's odds need some factor to match the rate of the outcome or, if that is not known,
    the mean of the audited scores. Two models of one scale need about the same factor.
    """
    own, other = new.predictions, old.predictions
    if own.hard or other.hard or not (own.are_shares and other.are_shares):
        return False
    has_outcomes = own.target is not None
    rows = evidence.with_outcome if has_outcomes else slice(None)
    weights = None if new.weights is None else new.weights[rows]
    for label in range(own.scores.shape[1]) if own.scores.shape[1] > 1 else [own.positive]:
        anchor = own.truth_of(label) if has_outcomes else own.scores_of(label)
        rate = float(np.average(anchor[rows], weights=weights))
        shifts = [_shift_to(rate, each.scores_of(label)[rows], weights) for each in (own, other)]
        if 0 < rate < 1 and np.ptp(shifts) > np.log(_MOST_ODDS_APART):
            return True
    return False


def _shift_to(rate: float, chances: np.ndarray, weights: np.ndarray | None) -> float:
    """Return what must be added to the log-odds for the mean chance to be this rate."""
    logits, rate = special.logit(chances.clip(1e-6, 1 - 1e-6)), np.clip(rate, 1e-9, 1 - 1e-9)
    return optimize.brentq(
        lambda shift: np.average(special.expit(logits + shift), weights=weights) - rate, -40, 40
    )


def _has_range(rule: Rule) -> bool:
    return rule.selection_rate is not None and np.ptp(rule.rate_range) > 0


def _ranks_of_bands(scores: Any, evidence: Evidence, rule: Rule) -> np.ndarray | None:
    if not isinstance(getattr(to_pandas(scores), "dtype", None), pd.CategoricalDtype):
        return None
    read = use_container_hints(evidence.y_true, scores, rule.but(labels=None))[1]
    # Whole ranks could pass for classes.
    return read + 0.5 if isinstance(read, np.ndarray) else None


def _as_decisions(values: np.ndarray, own: Predictions, rule: Rule) -> tuple[np.ndarray, Rule]:
    """Unless it is itself a class, 1 stands for the positive class, or for a high score."""
    rule = rule.but(threshold=None, selection_rate=None)
    if own.classes is None and own.target is not None:
        return values.astype(float), rule.but(target_type="regression", threshold=0.5)
    classes = own.classes
    if values.dtype == bool and len(classes or []) > 2:
        raise ValueError(
            f"The baseline holds True and False, but there are {len(classes or [])} classes. Pass "
            "the class that it predicted for each row."
        )
    if classes is not None and len(classes) == 2 and not set(pd.unique(values)) <= set(classes):
        values = np.where(values, classes[own.positive], classes[1 - own.positive])
    return values, rule.but(target_type="classification", labels=classes)


def _is_on_scale(predictions: Predictions, evidence: Evidence) -> bool:
    """Tell whether scores are probabilities or predict the outcome. Points share no scale."""
    scores, target = predictions.scores, predictions.target
    if predictions.classes is not None or target is None:
        return predictions.are_shares
    scores, target = scores[evidence.with_outcome, 0], target[evidence.with_outcome]
    allowed = 3 * target.std() / np.sqrt(len(target)) + scores.std() + 0.1 * abs(target.mean())
    return bool(abs(scores.mean() - target.mean()) <= allowed and scores.std() <= 2 * target.std())


def _check_direction(own: Predictions, old: np.ndarray, evidence: Evidence) -> None:
    """The outcomes decide if they can, since a fair model may itself disagree with a baseline."""
    is_reversed = runs_against(old, own.scores_of(own.positive))
    if own.target is not None:
        old, truth = old[evidence.with_outcome], own.truth_of(own.positive)[evidence.with_outcome]
        is_reversed = runs_against(old, truth) or (is_reversed and not runs_against(-old, truth))
    if is_reversed:
        raise ValueError(
            "The baseline runs the other way from the model's scores, as a scorecard's points do "
            "beside a risk. Negate its scores or swap its decisions, so that a high value means "
            "the same for both."
        )


def _accuracies(outputs: Outputs, rule: Rule) -> dict[str, AccuracyOfRows]:
    """Return the measures that suit these outputs, the most telling first."""
    predictions, decided = outputs.scores.predictions, outputs.decisions
    target, measures = predictions.target, dict[str, AccuracyOfRows]()
    if target is None:
        return {}
    if predictions.classes is None:
        for name, loss in ("d2", rule.loss), ("r2", "squared_error"):
            if name == "r2" or (has_log_link(loss) and predictions.scores.min() > 0):
                measures[name] = partial(_explained, predictions, loss, rule.power)
        return {**measures, "mae": partial(_mean, np.abs(predictions.scores[:, 0] - target))}
    if len(predictions.classes) == 2 and not predictions.hard:
        truth = predictions.truth_of(predictions.positive)
        measures["auc"] = lambda rows, shares: auc(predictions.scores[rows, 0], truth[rows], shares)
    if predictions.estimates_target:
        measures["log_loss"] = partial(_mean, row_losses(predictions, "log_loss", 1.5))
    labels = predictions if decided is None else decided.predictions
    if labels.hard:
        measures["accuracy"] = partial(_mean, 1 - row_losses(labels, "zero_one", 1.5))
    return measures


def _among_selected(
    truth: np.ndarray, selected: np.ndarray, rows: np.ndarray, shares: np.ndarray
) -> Accuracy:
    """Return the share of the selected rows that are in the positive class, such as defaults."""
    shares = shares * selected[rows]
    if not shares.sum() > 0:
        return Accuracy(np.nan, np.zeros(len(rows)))
    return _mean(truth, rows, shares / shares.sum())


def _mean(values: np.ndarray, rows: np.ndarray, shares: np.ndarray) -> Accuracy:
    value = shares @ values[rows]
    return Accuracy(value, shares * (values[rows] - value))


def _explained(
    predictions: Predictions, loss: str, power: float, rows: np.ndarray, shares: np.ndarray
) -> Accuracy:
    """Return the share of the best constant's loss that the predictions remove."""
    assert predictions.target is not None
    target = predictions.target[rows]
    if not np.ptp(target) or (has_log_link(loss) and shares @ target <= 0):
        return Accuracy(np.nan, np.zeros(len(rows)))
    own, constant = (
        row_losses(read_regression(target, scores), loss, power)
        for scores in (predictions.scores[rows, 0], np.full(len(rows), shares @ target))
    )
    left = (shares @ own) / (shares @ constant)
    return Accuracy(1 - left, -shares * (own - left * constant) / (shares @ constant))
