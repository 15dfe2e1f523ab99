"""Measure a search's candidates, and choose among them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fairipm._budget import check_any_usable
from fairipm._core import Budget
from fairipm._core.warnings import held_warnings
from fairipm._data.groups import EncodedGroups
from fairipm._data.people import people_among, read_clusters
from fairipm._data.problem import Data
from fairipm._grouping import for_subset
from fairipm._input.checks import check_weights
from fairipm._measure.cdfs import NobodySelected
from fairipm._measure.comparison import Comparison, compare_rows
from fairipm._measure.models import call_own_metric, take_columns
from fairipm._measure.predictions import read_predictions
from fairipm._measure.rule import Rule
from fairipm._measure.statistics import unfairness
from fairipm._selection.effects import effects_on_people
from fairipm._selection.validation import Refit, Result
from fairipm._train.budget.outcome import MOST_MARGIN
from fairipm.metrics._resampling import bootstrap_draws, fair_draws, noise_floor

_N_RESAMPLES = 200
Scored = tuple[np.ndarray, np.ndarray]  # some rows, and a model's scores for them


class Evaluator:
    """The search's metric, with the groups of all its rows encoded once.

    Every array of unfairness has an entry for each attribute.
    """

    def __init__(self, rule: Rule, data: Data, declined: Any = (), free: Any = ()) -> None:
        """`declined` names metadata that the scorer does not want, and `free` attributes."""
        self.rule, self._y = rule, data.y
        # A scorer that names columns of X decides for itself what is measured.
        columns = {name: take_columns(data.X, keys, name) for name, keys in rule.columns.items()}
        self.metadata = replace(data.metadata.without(declined), **columns).as_tables(len(data.y))
        self.weights = check_weights(self.metadata.sample_weight, len(data.y))
        encoded = self.metadata.encoded(for_subset(rule.grouping, len(data.y)), len(data.y))
        names = [rule.metric_name] if callable(rule.metric) else encoded.names
        budgets = rule.budgets(names)
        # An attribute with no finite budget takes no part in the search, unless none has one.
        is_limited = np.isfinite(budgets) | np.isinf(budgets).all()
        is_limited &= np.array([name not in free for name in names]) | (len(free) == len(names))
        self.free_names = list(compress(names, ~is_limited))
        self.names, self.budgets = list(compress(names, is_limited)), budgets[is_limited]
        limited = [each for each in encoded.attributes if each.name not in self.free_names]
        people = people_among(read_clusters(data.clusters, len(data.y)), encoded)
        self.encoded = encoded._replace(attributes=limited, people=people)
        self._with_free = encoded

    def effects(
        self, rows: np.ndarray, y_preds: Sequence[np.ndarray], ordinary: int | None
    ) -> dict[str, np.ndarray]:
        """Say what some models' scores for these rows do to people, in free attributes too."""
        rule = self.rule
        predictions = [read_predictions(self._y[rows], each, rule, rule.needs) for each in y_preds]
        weights = None if self.weights is None else self.weights[rows]
        return effects_on_people(predictions, ordinary, rule, self._with_free.take(rows), weights)

    def compare(
        self, rows: np.ndarray, y_pred: np.ndarray, encoded: EncodedGroups | None = None
    ) -> Comparison:
        """`encoded`, if given, replaces the rows' own groups, and they are then unweighted."""
        weights = None if self.weights is None or encoded else self.weights[rows]
        groups = encoded or self.encoded.take(rows)
        return compare_rows(self._y[rows], y_pred, groups, weights, self.rule)

    def unfairness(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """It is NaN if nobody is selected."""
        try:
            return unfairness(self.compare(rows, y_pred))
        except NobodySelected:
            return np.full(len(self.names), np.nan)

    def beyond_noise(self, folds: list[Scored]) -> np.ndarray:
        """Return the folds' mean unfairness less a fair model's, which errs on the low side.

        Pooling the folds blurs a gap when each fold's model puts tied or nearly constant scores in
        another place. Within a fold nothing is blurred.
        """
        values = []
        for seed, (rows, y_pred) in enumerate(folds):
            with suppress(ValueError):  # a fold with no two groups to compare
                comparison = self.compare(rows, y_pred)
                noise = fair_draws(comparison, 8, seed).mean(axis=1)
                values.append(unfairness(comparison) - noise)
        return np.mean(values or [np.zeros(len(self.names))], axis=0)

    def noise_floors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return the floor of each attribute, and then that of the worst."""
        draws = fair_draws(self.compare(rows, y_pred), _N_RESAMPLES)
        return noise_floor(np.vstack([draws, draws.max(axis=0)]).T)

    def standard_errors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        comparison = self.compare(rows, y_pred)
        return np.nan_to_num(np.nanstd(bootstrap_draws(comparison, _N_RESAMPLES // 2), axis=1))

    def by_chance(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return what a fair model shows on average."""
        return fair_draws(self.compare(rows, y_pred), 16).mean(axis=1)


class OwnEvaluator(Evaluator):
    """For a user's own function, which gives one number, and of whose noise nothing is known."""

    def unfairness(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        metadata = self.metadata.take(rows)
        return np.array([call_own_metric(self._y[rows], y_pred, metadata, self.rule)])

    def beyond_noise(self, folds: list[Scored]) -> np.ndarray:
        return np.zeros(1)

    def noise_floors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.full(2, np.nan)

    def standard_errors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.zeros(1)

    by_chance = standard_errors


class Candidate:
    """Each array of unfairness has an entry for each attribute, and is NaN until measured."""

    def __init__(
        self, value: Budget, results: Sequence[Result], refit: Refit | None, n_attributes: int
    ) -> None:
        self.value = value  # of λ, or of the training budget
        self.refit = refit  # if validating it took one
        self.scores = np.array([each.score for each in results])  # one a fold
        self.loss = float(np.mean([each.loss for each in results]))
        self.y_pred = np.concatenate([each.y_pred for each in results])
        # `training` is that of the refitted model, on its own rows.
        self.validation = self.training = self.bound = self.held_out = np.full(n_attributes, np.nan)
        self.refitted = np.zeros(n_attributes)  # what that model shows of itself on new rows
        self.errors = self.margins = np.zeros(n_attributes)  # of `validation`
        self.model: BaseEstimator | None = None
        self.warnings: list[str] = []

    @property
    def unfairness(self) -> np.ndarray:
        """Validation sees overfitting, but only the refit sees the model that would be returned."""
        return np.maximum(self.validation, self.refitted)


class Candidates:
    """Tables of unfairness have the shape (candidates, attributes)."""

    def __init__(self, evaluator: Evaluator, validated: list[np.ndarray], margin: float) -> None:
        """`validated` holds each fold's validation rows, as positions among the evaluator's."""
        self.evaluator, self.budgets, self._validated = evaluator, evaluator.budgets, validated
        self._rows = np.concatenate(validated)
        # A row that is validated in several splits is still one observation.
        self._once = np.unique(self._rows, return_index=True)[1]
        self.all: list[Candidate] = []
        self.margin = margin

    def add(self, value: Budget, results: Sequence[Result], refit: Refit | None = None) -> None:
        candidate = Candidate(value, results, refit, len(self.budgets))
        folds = [(rows, each.y_pred) for rows, each in zip(self._validated, results, strict=True)]
        with held_warnings() as candidate.warnings:
            pooled = self.evaluator.unfairness(self._rows, candidate.y_pred)
        with held_warnings():
            candidate.validation = np.maximum(pooled, self.evaluator.beyond_noise(folds))
        self.all.append(candidate)
        if self.margin and (candidate.validation <= 1.5 * self.aims()).any():
            with held_warnings():
                candidate.errors = self.evaluator.standard_errors(*self.validated_once(candidate))
                by_chance = self.evaluator.by_chance(*self.validated_once(candidate))
            # No model can be asked to show less than a fair one does.
            room = np.clip(self.budgets - by_chance, 0, MOST_MARGIN * self.budgets)
            candidate.margins = np.minimum(self.margin * candidate.errors, room)

    def validated_once(self, candidate: Candidate) -> tuple[np.ndarray, np.ndarray]:
        """Return each validation row once, and the candidate's scores for those rows."""
        return self._rows[self._once], candidate.y_pred[self._once]

    def effects(self, listed: Sequence[Candidate], ordinary: int | None) -> dict[str, np.ndarray]:
        y_preds = [self.validated_once(each)[1] for each in listed]
        return self.evaluator.effects(self._rows[self._once], y_preds, ordinary)

    def unfairness(self) -> np.ndarray:
        """Return each candidate's with its margin, which is what must be within the budget."""
        padded = [each.unfairness + each.margins for each in self.all]
        return np.reshape(padded, (-1, len(self.budgets)))

    def expected_unfairness(self) -> np.ndarray:
        """Suppose that each refit adds as much as the refits so far did."""
        added = [c.unfairness - c.validation for c in self.all if c.model is not None]
        typical = np.nan_to_num(np.mean(added or [0], axis=0))
        return self.unfairness() + np.outer([each.model is None for each in self.all], typical)

    def aims(self) -> np.ndarray:
        """Return the budgets, raised to the noise floor, below which a search would chase noise."""
        if not self.all or self.evaluator.rule.needs.units:  # whose floor shrinks with the scores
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
        is_usable = self.usable()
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
            n_kept = np.array([(self.all[k].unfairness <= self.budgets).sum() for k in shortlist])
            shortlist = shortlist[n_kept == n_kept.max()]  # the budget itself, without its margin
        return best_of([self.all[index] for index in shortlist])

    def usable(self) -> np.ndarray:
        """Flag the candidates that have a score and an unfairness. Raise if none has."""
        unfairness = self.unfairness().max(axis=1)
        if np.isnan(unfairness).all():
            raise NobodySelected(
                "No candidate selects anybody, so none has selection rates to compare. Give the "
                "metric a threshold or a selection_rate that the scores can reach."
            )
        return check_any_usable(np.array([each.scores.mean() for each in self.all]), unfairness)

    def is_score_uninformative(self) -> bool:
        """Tell whether all scores tie, although the models are far from equally good."""
        losses, scores = np.transpose([(each.loss, each.scores.mean()) for each in self.all])
        all_tie = len(tied_for_best(self.all)) == len(self.all) and np.ptp(scores) < 0.002
        return all_tie and losses.max() > (1.02 if np.ptp(scores) else 1) * losses.min()


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    """Among the scores that tie for best, take the lowest validation loss."""
    return min(tied_for_best(candidates), key=lambda each: (each.loss, each.unfairness.max()))


def tied_for_best(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return those whose score is within two standard errors of the best, fold by fold."""
    scores = np.array([each.scores for each in candidates])
    behind = scores[np.nan_to_num(scores.mean(axis=1), nan=-np.inf).argmax()] - scores
    n_folds = scores.shape[1]
    error = behind.std(axis=1) / np.sqrt(max(n_folds - 1, 1))
    return list(compress(candidates, behind.mean(axis=1) <= 2 * error))
