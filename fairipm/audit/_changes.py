"""What changes when a model replaces the baseline: its accuracy, its unfairness, and who gains."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fairipm._data.checks import check_values
from fairipm._warnings import held_warnings, warn
from fairipm.audit._accuracy import Accuracy, accuracies, among_selected
from fairipm.audit._evidence import Compared, Rows
from fairipm.metrics._cells import Cell, overall_cells
from fairipm.metrics._decision import NobodySelected
from fairipm.metrics._limits import limits
from fairipm.metrics._means import Estimate, interval, typical_size, with_unseen_row
from fairipm.metrics._paired import change_in_unfairness
from fairipm.metrics._predictions import Predictions
from fairipm.metrics._registry import measure_of
from fairipm.metrics._resampling import Resampling

_FIGURES = ["baseline", "model", "change", "change_low", "change_high"]
_OF_ANY_SCALE = "auc", "accuracy"


class Changes:
    def __init__(self, model: Compared, scores: Any, decisions: Any, rows: Rows) -> None:
        """`scores` and `decisions` are the baseline's."""
        self._model, self._known = model, rows.known
        own, values = model.table.predictions, check_values("baseline", scores)
        specification = model.specification
        is_labels = values.ndim == 1 and set(pd.unique(values)) <= set(own.classes or [0, 1])
        if own.classes is not None:
            labels = specification.labels if values.ndim > 1 else own.classes
            specification = replace(specification, target_type="classification", labels=labels)
        elif rows.y_true is not None or not is_labels:
            specification = replace(specification, target_type="regression")
        if is_labels and specification.target_type != "regression":  # they need no cut-off
            specification = replace(
                specification, threshold=None, selection_rate=None, target_type="classification"
            )
        with held_warnings():  # those about the groups have been given for the model
            self.baseline = Compared.of(scores, decisions, rows, specification)

        old = self.baseline.table.predictions
        self.is_same_scale = _is_same_scale(own, old)
        if specification.threshold is not None and not self.is_same_scale:
            raise ValueError(
                f"The baseline's scores run from {old.scores.min():.3g} to {old.scores.max():.3g}, "
                f"and the model's from {own.scores.min():.3g} to {own.scores.max():.3g}, so one "
                "threshold cannot serve both. Use selection_rate, which gives each its own "
                "cut-off, or pass the baseline's decisions."
            )
        self.is_reversed = _runs_the_other_way(own, old)
        if self.is_reversed:
            warn(
                "The baseline's scores seem to run the other way from the model's, as a "
                "scorecard's points do beside a risk. They are compared as they are, so negate "
                "them if a high one means what a low one of the model does."
            )
        self._selected = _selected(self.baseline), _selected(model)
        self._accuracies = self._shared_accuracies()

    def _shared_accuracies(self) -> dict[str, tuple[Accuracy, Accuracy]]:
        old, new = (
            accuracies(
                each.table.predictions,
                None if each.decided is None else each.decided.predictions,
                self._model.specification,
            )
            for each in (self.baseline, self._model)
        )
        shared = [name for name in new if name in old]
        pairs = {k: (old[k], new[k]) for k in shared if self.is_same_scale or k in _OF_ANY_SCALE}
        table, (before, after) = self._model.table, self._selected
        has_outcomes = (
            table.predictions.target is not None and table.predictions.classes is not None
        )
        if has_outcomes and table.quantity != "Loss" and before is not None and after is not None:
            truth = table.predictions.truth_of(table.predictions.positive)
            pairs["positives_among_selected"] = (
                partial(among_selected, truth, before),
                partial(among_selected, truth, after),
            )
        return pairs

    @property
    def _shares_metric(self) -> bool:
        """Whether the metric means the same for both models."""
        old, new = self.baseline.ruled, self._model.ruled
        specification = self._model.specification
        if measure_of(specification).needs.units or new.quantity == "Loss":
            return self.is_same_scale
        return old.quantity == new.quantity or specification.metric == "ratio"

    def baseline_limits(self, resampling: Resampling) -> dict[Hashable, Estimate]:
        """Return the baseline's own unfairness at each attribute, for its verdict."""
        ruled, specification = self.baseline.ruled, self.baseline.specification
        with held_warnings():
            return {
                name: limits(ruled.of_attribute(index), specification, resampling)
                for index, name in enumerate(ruled.encoded.names if self._shares_metric else [])
            }

    def comparison(self, resampling: Resampling) -> pd.DataFrame:
        weights = self._model.table.weights
        weights = np.ones(len(self._model.table.values)) if weights is None else weights
        everyone = Cell(-1, None, len(weights), np.arange(len(weights)), weights / weights.sum())
        records = [
            (name, None, *self._accuracy(name, everyone, resampling.level))
            for name in self._accuracies
        ]
        records += self._unfairness(resampling)
        return pd.DataFrame(records, columns=["measure", "attribute", *_FIGURES])

    def _accuracy(self, name: str, cell: Cell, level: float) -> tuple[float, ...]:
        cell = cell.among(self._known)
        if not len(cell.rows):
            return (np.nan,) * len(_FIGURES)
        old, new = (measure(cell.rows, cell.shares) for measure in self._accuracies[name])
        influence = new.influence - old.influence
        influence = with_unseen_row(influence, typical_size(influence))
        return old.value, new.value, *interval(new.value - old.value, influence, (1 - level) / 2)

    def _unfairness(self, resampling: Resampling) -> Iterator[tuple[Any, ...]]:
        old, new = self.baseline, self._model
        measures = measure_of(old.specification), measure_of(new.specification)
        if not self._shares_metric:
            return
        for index, name in enumerate(new.ruled.encoded.names):
            comparisons = old.ruled.of_attribute(index), new.ruled.of_attribute(index)
            try:
                with held_warnings():
                    *values, change = change_in_unfairness(comparisons, measures, resampling)
            except NobodySelected:
                values, change = [np.nan, np.nan], Estimate(np.nan, np.nan, np.nan)
            yield new.specification.metric, name, *values, *change

    def swaps(self, level: float) -> pd.DataFrame:
        """Return a row for each group, whatever the criterion's strata and the controls."""
        model, records = self._model, []
        before, after = self._selected
        old, new = (each.table.predictions for each in (self.baseline, model))
        has_one_score = len(model.table.column_names) == 1
        shift = new.scores_of(new.positive) - old.scores_of(new.positive)
        measure = next(
            (k for k in ("auc", "mae", "log_loss", "accuracy") if k in self._accuracies), None
        )
        for terms, cell in overall_cells(model.table):
            record = {"attribute": terms.attribute.name, "group": cell.label, "n": cell.size}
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


def _selected(compared: Compared) -> np.ndarray | None:
    """Flag the rows that get the favourable outcome; of a range of rates, at its middle."""
    comparison, decision = compared.decided or compared.table, compared.specification.decision
    if not decision.applies_to(comparison) or len(comparison.column_names) > 1:
        return None
    if decision.selection_rate is not None:
        decision = replace(decision, selection_rate=sum(decision.rate_range) / 2)
    with held_warnings():
        return decision.cuts(comparison).selects(comparison.values[:, 0])


def _is_same_scale(own: Predictions, old: Predictions) -> bool:
    if own.hard or old.hard:
        return own.hard and old.hard
    outside = sorted(((each.scores < 0) | (each.scores > 1 + 1e-6)).mean() for each in (own, old))
    if outside[0] == 0 and (outside[1] == 0 or outside[1] > 0.2 or own.classes is not None):
        return bool(outside[1] == 0)  # at least one holds probabilities
    narrow, wide = sorted([own.scores.std(), old.scores.std()])
    means = own.scores.mean(), old.scores.mean()
    is_near = abs(means[0] - means[1]) <= max(2 * narrow, 0.5 * min(map(abs, means)))
    return bool(is_near and (wide <= 10 * narrow or narrow == 0))


def _runs_the_other_way(own: Predictions, old: Predictions) -> bool:
    step = 1 + len(own.scores) // 50_000
    first, second = (each.scores_of(own.positive)[::step] for each in (own, old))
    if not (np.ptp(first) and np.ptp(second)):
        return False
    return bool(stats.spearmanr(first, second).statistic < -3 / np.sqrt(len(first)))
