"""What changes when a model replaces the baseline: its accuracy, its unfairness, and who gains."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fairipm._warnings import held_warnings, warn
from fairipm.audit._accuracy import Accuracy, accuracies, among_selected
from fairipm.audit._baseline import read_baseline
from fairipm.audit._evidence import Compared, Rows
from fairipm.metrics._cells import Cell, overall_cells
from fairipm.metrics._decision import NobodySelected
from fairipm.metrics._limits import limits
from fairipm.metrics._means import Estimate, interval, typical_size, with_unseen_row
from fairipm.metrics._paired import change_in_unfairness
from fairipm.metrics._registry import measure_of
from fairipm.metrics._resampling import Resampling

_FIGURES = ["baseline", "model", "change", "change_low", "change_high"]
_OF_ANY_SCALE = "auc", "accuracy"


class Changes:
    def __init__(self, model: Compared, scores: Any, decisions: Any, rows: Rows) -> None:
        """`scores` and `decisions` are the baseline's."""
        self._model, self._known = model, rows.known
        with held_warnings():  # which the model's own tables give
            after = _selected(model)
        with held_warnings() as self._warnings:
            self.baseline = read_baseline(model, scores, decisions, rows)
            before = _selected(self.baseline.compared)
        rates = model.specification.selection_rate
        self.lacks_range = self.baseline.is_decided and rates is not None and np.ptp(rates) > 0
        self._selected = before, after
        self._accuracies = self._shared_accuracies()

    def warn_beyond(self, given: list[str]) -> None:
        """Give the baseline's warnings, but not those that the model has drawn as well."""
        warn(*(f"Of the baseline: {text}" for text in self._warnings if text not in given))

    def shares_selected(self) -> tuple[float, float] | None:
        """Return the baseline's and the model's, which ties or a threshold can set apart."""
        (before, after), weights = self._selected, self._model.table.weights
        if before is None or after is None:
            return None
        return float(np.average(before, weights=weights)), float(np.average(after, weights=weights))

    def _shared_accuracies(self) -> dict[str, tuple[Accuracy, Accuracy]]:
        old, new = (
            accuracies(
                each.table.predictions,
                None if each.decided is None else each.decided.predictions,
                self._model.specification,
            )
            for each in (self.baseline.compared, self._model)
        )
        shared = [name for name in new if name in old]
        pairs = {
            k: (old[k], new[k]) for k in shared if self.baseline.is_same_scale or k in _OF_ANY_SCALE
        }
        table, (before, after) = self._model.table, self._selected
        has_outcomes = (
            table.predictions.target is not None and table.predictions.classes is not None
        )
        if has_outcomes and before is not None and after is not None:
            truth = table.predictions.truth_of(table.predictions.positive)
            pairs["positives_among_selected"] = (
                partial(among_selected, truth, before),
                partial(among_selected, truth, after),
            )
        return pairs

    @property
    def _shares_metric(self) -> bool:
        """Whether the metric means the same for both models."""
        old, new = self.baseline.compared.ruled, self._model.ruled
        specification = self._model.specification
        if measure_of(specification).needs.units or new.quantity == "Loss":
            return self.baseline.is_same_scale
        if specification.metric == "ratio":
            return not self.lacks_range
        return new.predictions.hard == (old.predictions.hard or self.baseline.is_decided)

    def baseline_limits(self, resampling: Resampling) -> dict[Hashable, Estimate]:
        """Return the baseline's own unfairness at each attribute, for its verdict."""
        old = self.baseline.compared
        ruled, specification = old.ruled, old.specification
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
        old, new = self.baseline.compared, self._model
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
        old, new = (each.table.predictions for each in (self.baseline.compared, model))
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
            if self.baseline.is_same_scale and has_one_score:
                record["mean_change"] = cell.shares @ shift[cell.rows]
            if measure is not None:
                record["measure"] = measure
                record |= zip(_FIGURES, self._accuracy(measure, cell, level), strict=True)
            records.append(record)
        return pd.DataFrame(records)


def _selected(compared: Compared) -> np.ndarray | None:
    """Flag the rows that get the favourable outcome; of a range of rates, at its middle."""
    comparison, decision = compared.decided or compared.table, compared.specification.decision
    if comparison.quantity == "Loss":  # whose cut-off selects errors, and not people
        return None
    if not decision.applies_to(comparison) or len(comparison.column_names) > 1:
        return None
    if decision.selection_rate is not None:
        decision = replace(decision, selection_rate=sum(decision.rate_range) / 2)
    return decision.cuts(comparison).selects(comparison.values[:, 0])
