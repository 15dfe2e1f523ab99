"""What changes when a model replaces the one in use: its accuracy, unfairness, and who gains.

Here and in the other modules, `old` is of the baseline and `new` is of the audited model.
"""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fairipm._core.warnings import held_warnings
from fairipm._data.balance import Unbalanced
from fairipm._data.terms import Terms
from fairipm._input.weights import as_shares
from fairipm._measure.cdfs import NobodySelected
from fairipm._measure.comparison import Comparison
from fairipm._measure.rule import Rule
from fairipm._measure.statistics import interval, typical_size, with_unseen_row
from fairipm.audit._accuracy import Measure, measures_of, positives_among_selected
from fairipm.audit._evidence import Evidence
from fairipm.audit._outputs import Outputs
from fairipm.audit._scales import read_baseline
from fairipm.metrics._contrasts import Cell, overall_cells
from fairipm.metrics._intervals import change_in_unfairness, unfairness_interval, verdict
from fairipm.metrics._resampling import Resampling

_FIGURES = ["baseline", "model", "change", "change_low", "change_high"]
_NO_FIGURES = (np.nan,) * len(_FIGURES)
_MEASURES_OF_ANY_SCALE = "auc", "accuracy"
# A group's own accuracy is judged by the first of these that both models have.
_MEASURES_FOR_GROUPS = "auc", "mae", "log_loss", "accuracy"
# Two shares selected count as equal if they are no further apart than this.
_EQUAL_SHARES = 0.005


class Baseline:
    """The model in use. `own_rule` has its own cut-off, if that is not the audited model's."""

    def __init__(
        self,
        model: Outputs,
        scores: Any,
        decisions: Any,
        evidence: Evidence,
        own_rule: Rule | None = None,
        threshold: float | None = None,
    ) -> None:
        self._model = model
        self._known = evidence.known
        self.has_own_cut_off = own_rule is not None
        with held_warnings() as messages:
            reading = read_baseline(model, scores, decisions, evidence, own_rule)
            self.outputs = reading.outputs
            self.outputs.threshold = threshold
            if not self.has_own_cut_off:
                _match_share(model, self.outputs)
                _match_share(self.outputs, model)
            self.selected_before = self.outputs.selected()
        self.warnings = messages
        with held_warnings():  # The model's own tables give the same warnings.
            self.selected_after = model.selected()
        self._are_decisions = reading.are_decisions
        self.is_same_scale = reading.is_same_scale
        self.lacks_range = has_rate_range(model.rule) and not has_rate_range(self.outputs.rule)
        self._measures = self._shared_measures()

    @property
    def has_change_in_scores(self) -> bool:
        """Whether a row's old score can be subtracted from its new one."""
        return self.is_same_scale and len(self._model.scores.column_names) == 1

    @property
    def share_selected(self) -> float:
        """The share that the audited model selects, where the two are compared."""
        assert self.selected_after is not None
        return float(np.average(self.selected_after, weights=self._model.scores.weights))

    def unequal_shares(self) -> list[float] | None:
        """Return the shares selected before and after, if ties or a threshold set them apart."""
        if self.selected_before is None or self.selected_after is None:
            return None
        selected = [self.selected_before, self.selected_after]
        shares = np.average(selected, axis=1, weights=self._model.scores.weights).tolist()
        return shares if np.ptp(shares) > _EQUAL_SHARES else None

    def gained_and_lost(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Flag the rows that only the model selects, and those that only the baseline selects."""
        before = self.selected_before
        after = self.selected_after
        if before is None or after is None:
            return None
        return after & ~before, before & ~after

    def verdicts(
        self, budgets: dict[Hashable, float], resampling: Resampling
    ) -> dict[Hashable, str]:
        """Return the baseline's own verdict for each attribute that has a budget."""
        verdicts = {}
        for name, (old, _) in self._by_attribute().items():
            if name in budgets:
                with held_warnings():
                    verdicts[name] = verdict(unfairness_interval(old, resampling), budgets[name])
        return verdicts

    def comparison(self, resampling: Resampling) -> pd.DataFrame:
        """Return a row for each measure of accuracy, and then for each attribute's unfairness."""
        scores = self._model.scores
        n_rows = len(scores.values)
        shares = as_shares(scores.weights, n_rows)
        everyone = Cell(-1, None, n_rows, np.arange(n_rows), shares, scores.encoded.people)
        records: list[tuple[Any, ...]] = []
        for measure in self._measures:
            figures = self._change_in_accuracy(measure, everyone, resampling.confidence_level)
            records.append((measure, None, *figures))
        for name, both in self._by_attribute().items():
            figures = _NO_FIGURES
            with suppress(NobodySelected, Unbalanced), held_warnings():
                old, new, change = change_in_unfairness(both, resampling)
                figures = (old, new, *change)
            records.append((self._model.rule.metric_name, name, *figures))
        return pd.DataFrame(records, columns=["measure", "attribute", *_FIGURES])

    def swaps(self, confidence_level: float) -> pd.DataFrame:
        """Return a row for each group, whatever the criterion's strata and the controls."""
        old = self.outputs.scores.predictions
        new = self._model.scores.predictions
        changes = new.scores_of(new.positive) - old.scores_of(new.positive)
        gained_and_lost = self.gained_and_lost()
        measures = [measure for measure in _MEASURES_FOR_GROUPS if measure in self._measures]
        records = []
        for terms, cell in overall_cells(self._model.scores):
            record = {
                "attribute": terms.attribute.name,
                "group": cell.label,
                "n": cell.size,
                "n_people": cell.n_people,
                "gained": np.nan,
                "lost": np.nan,
                "mean_change": np.nan,
            }
            if gained_and_lost is not None:
                gained, lost = gained_and_lost
                record["gained"] = _count(gained, terms, cell)
                record["lost"] = _count(lost, terms, cell)
            if self.has_change_in_scores:
                record["mean_change"] = cell.shares @ changes[cell.rows]
            if measures:
                record["measure"] = measures[0]
                figures = self._change_in_accuracy(measures[0], cell, confidence_level)
                record.update(zip(_FIGURES, figures, strict=True))
            records.append(record)
        return pd.DataFrame(records)

    def _shared_measures(self) -> dict[str, tuple[Measure, Measure]]:
        """Return the old and the new measure of each kind on which the two can be compared."""
        old = measures_of(self.outputs, self._model.rule)
        new = measures_of(self._model, self._model.rule)
        shared = {}
        for name in new:
            if name in old and (self.is_same_scale or name in _MEASURES_OF_ANY_SCALE):
                shared[name] = old[name], new[name]
        predictions = self._model.scores.predictions
        has_outcomes = predictions.target is not None and predictions.classes is not None
        if has_outcomes and self.selected_before is not None and self.selected_after is not None:
            truth = predictions.truth_of(predictions.positive)
            shared["positives_among_selected"] = (
                partial(positives_among_selected, truth, self.selected_before),
                partial(positives_among_selected, truth, self.selected_after),
            )
        return shared

    def _change_in_accuracy(
        self, measure: str, cell: Cell, confidence_level: float
    ) -> tuple[float, ...]:
        """Return the `_FIGURES` of a measure, on those rows of a cell that have an outcome."""
        cell = cell.among(self._known)
        if len(cell.rows) == 0:
            return _NO_FIGURES
        measure_old, measure_new = self._measures[measure]
        old = measure_old(cell.rows, cell.shares)
        new = measure_new(cell.rows, cell.shares)
        influence = cell.by_person(new.influence - old.influence)
        influence = with_unseen_row(influence, typical_size(influence))
        change = interval(new.value - old.value, influence, (1 - confidence_level) / 2)
        return old.value, new.value, *change

    def _by_attribute(self) -> dict[Hashable, tuple[Comparison, Comparison]]:
        """Return what the metric reads of both models, unless it means another thing for each."""
        served = self._model.decisions_outside
        if served is not None and self.selected_before is not None:
            # The two are compared as they really decide.
            is_high = self.selected_before
            if served.rule.favorable == "low":
                is_high = ~is_high
            with held_warnings():
                old = replace(served, values=is_high[:, None].astype(float)).split()
            new = served
        elif self._shares_metric():
            old = self.outputs.metric_input
            new = self._model.metric_input
        else:
            return {}
        return {
            name: (old.of_attribute(index), new.of_attribute(index))
            for index, name in enumerate(new.encoded.names)
        }

    def _shares_metric(self) -> bool:
        """Tell whether the rule's metric means the same for both models' outputs."""
        new = self._model.metric_input
        if new.rule.needs.units or new.quantity == "Loss":
            return self.is_same_scale
        if new.rule.needs.direction:
            return not self.lacks_range
        is_old_hard = self.outputs.metric_input.predictions.hard or self._are_decisions
        return new.predictions.hard == is_old_hard


def has_rate_range(rule: Rule) -> bool:
    return rule.selection_rate is not None and np.ptp(rule.rate_range) > 0


def _match_share(fixed: Outputs, free: Outputs) -> None:
    """If only `fixed` has a threshold for the rule's share, let `free` select as many rows.

    That threshold was placed on the training rows, and selects a little more or less of these.
    """
    if not _has_own_threshold(fixed) or _has_own_threshold(free):
        return
    with held_warnings():
        selected = fixed.selected()
    if selected is not None:
        free.share = float(np.average(selected, weights=fixed.scores.weights))


def _has_own_threshold(outputs: Outputs) -> bool:
    return outputs.threshold is not None or outputs.decisions_outside is not None


def _count(flags: np.ndarray, terms: Terms, cell: Cell) -> float:
    """Count a cell's flagged rows. For an estimated group, return the expected number."""
    if terms.membership is None:
        members = np.ones(len(cell.rows), dtype=int)
    else:
        members = terms.membership[cell.rows, cell.group]
    return max(members @ flags[cell.rows], 0)
