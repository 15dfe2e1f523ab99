"""What a search knows of each λ, and how it chooses among them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fairipm._budget import eligible
from fairipm._data.checks import check_number, quoted
from fairipm._selection.folds import Result
from fairipm._selection.gauge import Gauge
from fairipm._warnings import held_warnings
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._ratios import NobodySelected
from fairipm.metrics._resampling import bootstrap_draws, fair_draws, noise_floor

_N_RESAMPLES = 200


@dataclass(eq=False)
class Candidate:
    """Each array of unfairness has an entry for each attribute, and is NaN until measured."""

    fairness_weight: float
    scores: np.ndarray  # one a fold
    loss: float
    y_pred: np.ndarray  # for the validation rows of all folds
    validation: np.ndarray
    training: np.ndarray  # of the refitted model, on its own rows
    bound: np.ndarray
    held_out: np.ndarray
    model: Any = None
    warnings: list[str] = field(default_factory=list)

    @property
    def unfairness(self) -> np.ndarray:
        """Validation sees overfitting, but only the refit sees the model that would be returned."""
        return self.validation if self.model is None else np.maximum(self.validation, self.training)


def read_budgets(max_unfairness: Any, names: Sequence[Hashable]) -> np.ndarray:
    if not isinstance(max_unfairness, Mapping):
        max_unfairness = dict.fromkeys(names, max_unfairness)
    if set(max_unfairness) != set(names):
        raise ValueError(
            f"max_unfairness names {quoted(max_unfairness)}, but needs a budget for each of the "
            f"attributes {quoted(names)}. The estimator's grouping defines them."
        )
    for budget in max_unfairness.values():
        check_number("max_unfairness", budget, strict=True)
    return np.array([max_unfairness[name] for name in names], dtype=float)


class Candidates:
    def __init__(self, gauge: Gauge, budgets: np.ndarray, validated: list[np.ndarray]) -> None:
        """`validated` holds each fold's validation rows, as positions among the gauge's."""
        self.gauge, self.budgets, self._validated = gauge, budgets, validated
        self.rows = np.concatenate(validated)
        # A row that is validated in several splits is still one observation.
        self.once = np.unique(self.rows, return_index=True)[1]
        self.all: list[Candidate] = []

    def add(self, fairness_weight: float, results: Sequence[Result]) -> None:
        scores, losses, by_fold = zip(*results, strict=True)
        y_pred, unknown = np.concatenate(by_fold), np.full(len(self.budgets), np.nan)
        with held_warnings() as messages:
            pooled = self.measure(self.rows, y_pred)
        with held_warnings():
            within = self.gauge.beyond_noise(list(zip(self._validated, by_fold, strict=True)))
        measured = np.maximum(pooled, within), unknown, unknown, unknown
        candidate = Candidate(
            fairness_weight, np.array(scores), float(np.mean(losses)), y_pred, *measured
        )
        candidate.warnings = messages
        self.all.append(candidate)

    def measure(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        try:
            return self.gauge.unfairness(self.gauge.compare(rows, y_pred))
        except NobodySelected:
            return np.full(len(self.budgets), np.nan)

    def loads(self, margins: np.ndarray | float = 0) -> np.ndarray:
        """Return each candidate's unfairness over its budget, at its worst attribute."""
        unfairness = np.reshape([each.unfairness for each in self.all], (-1, len(self.budgets)))
        return ((unfairness + margins) / self.budgets).max(axis=1)

    def expected_loads(self) -> np.ndarray:
        """Return the loads, supposing that each refit adds as much as the refits so far did."""
        added = [c.unfairness - c.validation for c in self.all if c.model is not None]
        typical = np.nan_to_num(np.mean(added or [0], axis=0))
        return self.loads(np.outer([each.model is None for each in self.all], typical))

    def choose(self, loads: np.ndarray) -> Candidate:
        """Take the best within the budget or, if there is none, within noise of the fairest."""
        if np.isnan(loads).all():
            raise NobodySelected(
                "No candidate selects anybody, so none has a ratio of selection rates. Give the "
                "metric a threshold or a selection_rate that the scores can reach."
            )
        scores = np.array([each.scores.mean() for each in self.all])
        return best_of([self.all[k] for k in eligible(scores, loads, 1, self._standard_error)])

    def is_score_uninformative(self) -> bool:
        """Tell whether all scores tie, although the models are far from equally good."""
        losses, scores = np.transpose([(each.loss, each.scores.mean()) for each in self.all])
        all_tie = len(tied_for_best(self.all)) == len(self.all) and np.ptp(scores) < 0.002
        return (
            all_tie
            and len(self.all) > 1
            and (np.ptp(scores) == 0 or losses.max() > 1.02 * losses.min())
        )

    def noise_floors(self, candidate: Candidate) -> np.ndarray:
        """Return the floor of each attribute, and then that of the worst."""
        with held_warnings():
            draws = fair_draws(
                self._compare_once(candidate), self.gauge.scorer.measure, _N_RESAMPLES
            )
        return noise_floor(np.vstack([draws, draws.max(axis=0)]).T)

    def _standard_error(self, index: int) -> float:
        with held_warnings():
            comparison = self._compare_once(self.all[index])
            draws = bootstrap_draws(comparison, self.gauge.scorer.measure, _N_RESAMPLES)
        return float((draws / self.budgets[:, None]).max(axis=0).std())

    def _compare_once(self, candidate: Candidate) -> Comparison:
        return self.gauge.compare(self.rows[self.once], candidate.y_pred[self.once])


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    """Among the scores that tie for best, take the lowest validation loss."""
    return min(tied_for_best(candidates), key=lambda each: (each.loss, each.unfairness.max()))


def tied_for_best(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return those whose score is within two standard errors of the best, fold by fold."""
    scores = np.array([each.scores for each in candidates])
    behind = scores[np.nan_to_num(scores.mean(axis=1), nan=-np.inf).argmax()] - scores
    n_folds = scores.shape[1]
    error = behind.std(axis=1) / np.sqrt(max(n_folds - 1, 1))
    return [
        each
        for each, tied in zip(candidates, behind.mean(axis=1) <= 2 * error, strict=True)
        if tied
    ]
