"""Keep what is known of a search's candidates, and choose among them."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress

import numpy as np
from sklearn.base import BaseEstimator

from fairipm._budget import check_any_usable
from fairipm._core import Budget
from fairipm._core.warnings import held_warnings
from fairipm._measure.cdfs import NobodySelected
from fairipm._selection.evaluator import Evaluator
from fairipm._selection.validation import Refit, Result
from fairipm._train.budget.outcome import MOST_MARGIN

# A candidate whose unfairness is over this multiple of every aim gets no margin.
_FAR_OVER = 1.5
# A score is uninformative if it varies by less than `_SAME_SCORE` among the candidates, while the
# largest loss is over `_WORSE_LOSS` times the smallest.
_SAME_SCORE = 0.002
_WORSE_LOSS = 1.02
_TIED_WITHIN = 2  # standard errors of the best score


class Candidate:
    """One value of λ or of the training budget, with what has been measured of it.

    Each array of unfairness has an entry for each attribute.
    """

    def __init__(
        self, value: Budget, results: Sequence[Result], refit: Refit | None, n_attributes: int
    ) -> None:
        self.value = value  # of λ, or of the training budget
        self.refit = refit  # if validating it took one
        self.scores = np.array([each.score for each in results])  # one a fold
        self.loss = float(np.mean([each.loss for each in results]))
        self.y_pred = np.concatenate([each.y_pred for each in results])
        # These four are NaN until they are measured.
        self.validation = np.full(n_attributes, np.nan)  # the unfairness on the validation rows
        self.training = np.full(n_attributes, np.nan)  # the refitted model's, on its own rows
        self.held_out = np.full(n_attributes, np.nan)  # that model's, on the rows held out
        self.bound = np.full(n_attributes, np.nan)  # the upper bound on `held_out`
        self.refitted = np.zeros(n_attributes)  # what the refitted model shows of itself
        self.errors = np.zeros(n_attributes)  # the standard errors of `validation`
        self.margins = np.zeros(n_attributes)  # the room to leave below the budgets
        self.model: BaseEstimator | None = None
        self.warnings: list[str] = []

    @property
    def unfairness(self) -> np.ndarray:
        """The larger of the figures from validation and from the refit.

        Validation sees overfitting, but only the refit sees the model that would be returned.
        """
        return np.maximum(self.validation, self.refitted)

    def is_certified(self, budgets: np.ndarray) -> bool:
        """Tell whether it was tested on the rows held out, and every bound was within budget."""
        return bool((self.bound <= budgets).all())


class Candidates:
    """The candidates so far. Tables of unfairness have the shape (candidates, attributes)."""

    def __init__(
        self, evaluator: Evaluator, validation_rows: list[np.ndarray], margin: float
    ) -> None:
        """`validation_rows` holds each fold's rows, as positions among the evaluator's."""
        self.evaluator = evaluator
        self.budgets = evaluator.budgets
        self.margin = margin
        self.all: list[Candidate] = []
        self._rows_by_fold = validation_rows
        self._rows = np.concatenate(validation_rows)
        # A row that is validated in several splits is still one observation.
        _, self._once = np.unique(self._rows, return_index=True)

    def add(self, value: Budget, results: Sequence[Result], refit: Refit | None) -> None:
        """Measure a value's results on the folds, and keep it as a candidate."""
        candidate = Candidate(value, results, refit, len(self.budgets))
        with held_warnings() as messages:
            pooled = self.evaluator.unfairness(self._rows, candidate.y_pred)
        candidate.warnings = messages
        y_preds = [each.y_pred for each in results]
        folds = list(zip(self._rows_by_fold, y_preds, strict=True))
        with held_warnings():
            candidate.validation = np.maximum(pooled, self.evaluator.beyond_noise(folds))
        self.all.append(candidate)
        if self.margin and (candidate.validation <= _FAR_OVER * self.aims()).any():
            self._set_margins(candidate)

    def _set_margins(self, candidate: Candidate) -> None:
        """Record the candidate's standard errors, and the room that it must leave for them."""
        rows, y_pred = self.validated_once(candidate)
        with held_warnings():
            candidate.errors = self.evaluator.standard_errors(rows, y_pred)
            by_chance = self.evaluator.by_chance(rows, y_pred)
        # No model can be asked to show less than a fair one does.
        largest = np.clip(self.budgets - by_chance, 0, MOST_MARGIN * self.budgets)
        candidate.margins = np.minimum(self.margin * candidate.errors, largest)

    def validated_once(self, candidate: Candidate) -> tuple[np.ndarray, np.ndarray]:
        """Return each validation row once, and the candidate's scores for those rows."""
        return self._rows[self._once], candidate.y_pred[self._once]

    def effects(self, listed: Sequence[Candidate], ordinary: int | None) -> dict[str, np.ndarray]:
        """Return the columns of `cv_results_` that say what these candidates do to people."""
        y_preds = [each.y_pred[self._once] for each in listed]
        return self.evaluator.effects(self._rows[self._once], y_preds, ordinary)

    def unfairness_with_margins(self) -> np.ndarray:
        """Return each candidate's unfairness plus its margin, which must be within the budget."""
        padded = [each.unfairness + each.margins for each in self.all]
        return np.reshape(padded, (-1, len(self.budgets)))

    def expected_unfairness(self) -> np.ndarray:
        """Return the unfairness with margins, if each refit adds as much as those so far did."""
        added = [each.unfairness - each.validation for each in self.all if each.model is not None]
        typical = np.nan_to_num(np.mean(added or [0], axis=0))
        awaits_refit = [each.model is None for each in self.all]
        return self.unfairness_with_margins() + np.outer(awaits_refit, typical)

    def aims(self) -> np.ndarray:
        """Return the budgets, raised to the noise floor, below which a search would chase noise."""
        # The floor of a metric that has units shrinks with the scores.
        if not self.all or self.evaluator.rule.needs.units:
            return self.budgets
        return np.fmax(self.budgets, self._first_floors)

    @cached_property
    def _first_floors(self) -> np.ndarray:
        """Each attribute's noise floor, for the first candidate."""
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
        n_met = np.where(self.usable(), (unfairness <= self.budgets).sum(axis=1), -1)
        shortlist = np.flatnonzero(n_met == n_met.max())
        if n_met.max() < len(self.budgets):
            shortlist = self._nearest_to_budgets(shortlist, unfairness)
        return best_of([self.all[index] for index in shortlist])

    def _nearest_to_budgets(self, shortlist: np.ndarray, unfairness: np.ndarray) -> np.ndarray:
        """Narrow the positions of candidates that all miss a budget to those that miss it least."""
        aims = self.aims()
        ratios = unfairness[shortlist] / aims
        fairest = shortlist[ratios.max(axis=1).argmin()]
        with held_warnings():
            errors = self.evaluator.standard_errors(*self.validated_once(self.all[fairest]))
        is_beyond = unfairness[fairest] > aims
        allowed = np.where(is_beyond, unfairness[fairest] + errors, aims)
        shortlist = shortlist[(unfairness[shortlist] <= allowed).all(axis=1)]
        # Of those, prefer the ones that meet the most budgets without their margins.
        n_met = np.array([(self.all[k].unfairness <= self.budgets).sum() for k in shortlist])
        return shortlist[n_met == n_met.max()]

    def usable(self) -> np.ndarray:
        """Flag the candidates that have a score and an unfairness. Raise if none has."""
        unfairness = self.unfairness_with_margins().max(axis=1)
        if np.isnan(unfairness).all():
            raise NobodySelected(
                "No candidate selects anybody, so none has selection rates to compare. Give the "
                "metric a threshold or a selection_rate that the scores can reach."
            )
        return check_any_usable(np.array([each.scores.mean() for each in self.all]), unfairness)

    def is_score_uninformative(self) -> bool:
        """Tell whether all scores tie, although the models are far from equally good."""
        losses = np.array([each.loss for each in self.all])
        spread = np.ptp([each.scores.mean() for each in self.all])
        all_tie = len(tied_for_best(self.all)) == len(self.all) and spread < _SAME_SCORE
        if not all_tie:
            return False
        if spread == 0:  # then any difference in the loss is one that the score misses
            return losses.max() > losses.min()
        return losses.max() > _WORSE_LOSS * losses.min()


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    """Among the scores that tie for best, take the lowest validation loss."""
    return min(tied_for_best(candidates), key=lambda each: (each.loss, each.unfairness.max()))


def tied_for_best(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return those whose score is within two standard errors of the best, fold by fold."""
    scores = np.array([each.scores for each in candidates])
    best = np.nan_to_num(scores.mean(axis=1), nan=-np.inf).argmax()
    behind = scores[best] - scores
    n_folds = scores.shape[1]
    error = behind.std(axis=1) / np.sqrt(max(n_folds - 1, 1))
    return list(compress(candidates, behind.mean(axis=1) <= _TIED_WITHIN * error))
