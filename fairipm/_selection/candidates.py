"""What a search knows of each candidate, and how it chooses among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from sklearn.base import BaseEstimator

from fairipm._budget import check_any_usable
from fairipm._selection.evaluator import Evaluator
from fairipm._selection.folds import Result
from fairipm._types import Budget
from fairipm._warnings import held_warnings
from fairipm.metrics._decision import NobodySelected


@dataclass(eq=False, kw_only=True)
class Candidate:
    """Each array of unfairness has an entry for each attribute, and is NaN until measured."""

    value: Budget  # of λ, or of the training budget
    scores: np.ndarray  # one a fold
    loss: float
    y_pred: np.ndarray  # for the validation rows of all folds
    validation: np.ndarray
    training: np.ndarray  # of the refitted model, on its own rows
    bound: np.ndarray
    held_out: np.ndarray
    model: BaseEstimator | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def unfairness(self) -> np.ndarray:
        """Validation sees overfitting, but only the refit sees the model that would be returned."""
        return self.validation if self.model is None else np.maximum(self.validation, self.training)


class Candidates:
    """Tables of unfairness have the shape (candidates, attributes)."""

    def __init__(
        self, evaluator: Evaluator, budgets: np.ndarray, validated: list[np.ndarray]
    ) -> None:
        """`validated` holds each fold's validation rows, as positions among the evaluator's."""
        self.evaluator, self.budgets, self._validated = evaluator, budgets, validated
        self._rows = np.concatenate(validated)
        # A row that is validated in several splits is still one observation.
        self._once = np.unique(self._rows, return_index=True)[1]
        self.all: list[Candidate] = []

    def add(self, value: Budget, results: Sequence[Result]) -> None:
        by_fold, unknown = [each.y_pred for each in results], np.full(len(self.budgets), np.nan)
        y_pred = np.concatenate(by_fold)
        with held_warnings() as messages:
            pooled = self.evaluator.unfairness(self._rows, y_pred)
        with held_warnings():
            within = self.evaluator.beyond_noise(list(zip(self._validated, by_fold, strict=True)))
        candidate = Candidate(
            value=value,
            scores=np.array([each.score for each in results]),
            loss=float(np.mean([each.loss for each in results])),
            y_pred=y_pred,
            validation=np.maximum(pooled, within),
            training=unknown,
            bound=unknown,
            held_out=unknown,
            warnings=messages,
        )
        self.all.append(candidate)

    def validated_once(self, candidate: Candidate) -> tuple[np.ndarray, np.ndarray]:
        """Return each validation row once, and the candidate's scores for those rows."""
        return self._rows[self._once], candidate.y_pred[self._once]

    def unfairness(self) -> np.ndarray:
        return np.reshape([each.unfairness for each in self.all], (-1, len(self.budgets)))

    def expected_unfairness(self) -> np.ndarray:
        """Suppose that each refit adds as much as the refits so far did."""
        added = [c.unfairness - c.validation for c in self.all if c.model is not None]
        typical = np.nan_to_num(np.mean(added or [0], axis=0))
        return self.unfairness() + np.outer([each.model is None for each in self.all], typical)

    def aims(self) -> np.ndarray:
        """Return the budgets, raised to the noise floor, below which a search would chase noise."""
        if not self.all or not self.evaluator.has_fixed_floor:
            return self.budgets
        return np.fmax(self.budgets, self._first_floors)

    @cached_property
    def _first_floors(self) -> np.ndarray:
        return self.noise_floors(self.all[0])[:-1]

    def noise_floors(self, candidate: Candidate) -> np.ndarray:
        """Return the floor of each attribute, and then that of the worst."""
        if np.isnan(candidate.validation).any():
            return np.full(len(self.budgets) + 1, np.nan)
        with held_warnings():
            return self.evaluator.noise_floors(*self.validated_once(candidate))

    def choose(self, unfairness: np.ndarray) -> Candidate:
        """Take the best of those that meet the most budgets.

        Where they miss one, they must be within the noise floor, or within noise of the fairest.
        """
        if np.isnan(unfairness).any(axis=1).all():
            raise NobodySelected(
                "No candidate selects anybody, so none has a ratio of selection rates. Give the "
                "metric a threshold or a selection_rate that the scores can reach."
            )
        scores = np.array([each.scores.mean() for each in self.all])
        is_usable = check_any_usable(scores, unfairness.max(axis=1))
        n_met = np.where(is_usable, (unfairness <= self.budgets).sum(axis=1), -1)
        shortlist = np.flatnonzero(n_met == n_met.max())
        if n_met.max() < len(self.budgets):
            ratios = unfairness[shortlist] / self.aims()
            fairest = shortlist[ratios.max(axis=1).argmin()]
            with held_warnings():
                errors = self.evaluator.standard_errors(*self.validated_once(self.all[fairest]))
            is_beyond = unfairness[fairest] > self.aims()
            allowed = np.where(is_beyond, unfairness[fairest] + errors, self.aims())
            shortlist = shortlist[(unfairness[shortlist] <= allowed).all(axis=1)]
        return best_of([self.all[index] for index in shortlist])

    def is_score_uninformative(self) -> bool:
        """Tell whether all scores tie, although the models are far from equally good."""
        losses, scores = np.transpose([(each.loss, each.scores.mean()) for each in self.all])
        all_tie = len(tied_for_best(self.all)) == len(self.all) and np.ptp(scores) < 0.002
        are_distinct = (
            np.ptp(losses) > 0 if np.ptp(scores) == 0 else losses.max() > 1.02 * losses.min()
        )
        return all_tie and are_distinct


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
