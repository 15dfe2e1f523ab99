"""A cell's own figures, which compare it with no other: its rates, accuracy and calibration."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fairipm._data.strata import NO_STRATA
from fairipm._data.terms import Terms, make_terms
from fairipm._warnings import held_warnings
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._decision import Cuts
from fairipm.metrics._means import Estimate, interval, typical_size, with_unseen_row

MISSING = "(missing)"


class Cell(NamedTuple):
    group: int  # -1 for the rows whose group is missing
    label: Any
    size: float
    rows: np.ndarray
    shares: np.ndarray  # of those rows. They sum to 1, and are signed if the groups are estimated.

    def among(self, kept: np.ndarray | None) -> "Cell":
        """Return the cell of the flagged rows alone."""
        if kept is None:
            return self
        own = kept[self.rows]
        total = self.shares[own].sum()
        if not total > 0:
            return self._replace(size=0, rows=self.rows[:0], shares=self.shares[:0])
        size = self.size * total if len(self.rows) > self.size else own.sum()
        return self._replace(size=size, rows=self.rows[own], shares=self.shares[own] / total)


def cells_of(terms: Terms, stratum: int, rows: np.ndarray) -> Iterator[Cell]:
    """Yield each group that has some of a stratum's rows."""
    codes = terms.attribute.codes[rows]
    weights = np.ones(len(rows)) if terms.weights is None else terms.weights[rows]
    for group in np.flatnonzero(terms.size[stratum]).tolist():
        label, size = terms.attribute.labels[group], terms.size[stratum, group]
        mass = terms.mass[stratum, group] if terms.mass[stratum, group] > 0 else np.nan
        if terms.membership is None:
            own = codes == group
            yield Cell(group, label, int(size), rows[own], weights[own] / mass)
        else:
            yield Cell(group, label, size, rows, weights * terms.membership[rows, group] / mass)
    if (own := codes < 0).any():
        yield Cell(-1, MISSING, int(own.sum()), rows[own], weights[own] / weights[own].sum())


def overall_cells(comparison: Comparison) -> Iterator[tuple[Terms, Cell]]:
    """Yield each group whole, whatever the criterion's strata, the controls and `min_size`."""
    encoded, rows = comparison.encoded, np.arange(len(comparison.values))
    encoded = encoded._replace(controls=None, grouping=replace(encoded.grouping, min_size=0))
    with held_warnings():
        all_terms = make_terms(encoded, NO_STRATA, None, comparison.weights)
    for terms in all_terms:
        yield from ((terms, cell) for cell in cells_of(terms, 0, rows) if cell.group >= 0)


class CellDescriber:
    """Gives any cell's figures for one column of a comparison."""

    def __init__(self, comparison: Comparison, column: int, level: float) -> None:
        self._predictions = predictions = comparison.predictions
        self._values, self._level = comparison.values[:, column], level
        self._known = comparison.known
        self._cuts_scores = comparison.quantity != "Loss"
        label = column if len(comparison.column_names) > 1 else predictions.positive
        self._scores, self._truth = predictions.scores_of(label), None
        if predictions.target is not None:
            self._truth = predictions.truth_of(label)
            errors = self._scores - self._truth
            if self._known is not None:
                errors = errors[self._known]
            self._typical_error = typical_size(errors - errors.mean())

    def __call__(self, cell: Cell, cut: Cuts | None) -> dict[str, float]:
        record = {"mean_score": cell.shares @ self._scores[cell.rows]}
        if cut is not None:
            rate = _rate(cell.shares, cut.selects(self._values[cell.rows]))
            record["selection_rate"] = np.clip(rate, 0, 1)
        cell = cell.among(self._known)
        if self._truth is None or not len(cell.rows):
            return record
        scores, truth, shares = self._scores[cell.rows], self._truth[cell.rows], cell.shares
        hard = self._predictions.hard
        predicted = scores > 0.5 if hard else None
        if cut is not None and self._cuts_scores:
            predicted = self._values[cell.rows] > cut.low
        record["mean_target"] = shares @ truth
        if self._predictions.estimates_target:
            record |= self._calibration(scores - truth, shares).named("calibration_gap")
        if self._predictions.classes is None:
            return record | {"mae": shares @ np.abs(scores - truth)}
        if not hard:
            record["auc"] = _if_possible(auc(scores, shares * truth, shares * ~truth))
        if predicted is not None:
            record["tpr"] = _if_possible(_rate(shares * truth, predicted))
            record["fpr"] = _if_possible(_rate(shares * ~truth, predicted))
            record["precision"] = _if_possible(_rate(shares * predicted, truth))
        return record

    def _calibration(self, errors: np.ndarray, shares: np.ndarray) -> Estimate:
        value, unseen = shares @ errors, typical_size(shares) * self._typical_error
        influence = with_unseen_row(shares * (errors - value), unseen)
        return interval(value, influence, (1 - self._level) / 2)


def _rate(shares: np.ndarray, event: np.ndarray) -> float:
    hits, misses = shares @ event, shares @ ~event  # so that none is exactly 0, and all exactly 1
    return hits / (hits + misses) if hits + misses > 0 else np.nan


def _if_possible(share: float) -> float:
    """Signed weights can give a share beyond 0 or 1, which to clip would be to show as certain."""
    return np.clip(share, 0, 1) if -1e-9 < share < 1 + 1e-9 else np.nan


def auc(scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> float:
    """Unlike `roc_auc_score`, this takes the signed weights of estimated groups."""
    if not (positives.sum() > 0 and negatives.sum() > 0):
        return np.nan
    _, index = np.unique(scores, return_inverse=True)
    above, below = (np.bincount(index, mass) / mass.sum() for mass in (positives, negatives))
    return above @ (np.cumsum(below) - below / 2)
