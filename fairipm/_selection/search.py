"""The steps of a search: try candidates, choose one, refit it, and check what was refitted."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import compress
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.frozen import FrozenEstimator

from fairipm._core import Budget
from fairipm._core.sklearn import declined, last_step, only_predicts, transformed
from fairipm._core.warnings import held_warnings
from fairipm._data.problem import Data
from fairipm._estimators.base import (
    SearchSubset,
    features_of,
    raw_scores,
    swept_parameter,
    with_raw_scores,
)
from fairipm._estimators.offset import is_model, warn_if_fitted
from fairipm._input.checks import as_mapping, make_rng, take_rows
from fairipm._measure.models import settings_to_train
from fairipm._measure.rule import Rule
from fairipm._selection.candidates import Candidate, Candidates, Evaluator, OwnEvaluator, best_of
from fairipm._selection.certificate import Certifier
from fairipm._selection.folds import make_splits, runs_forward
from fairipm._selection.path import PreparedPath, fair_step, given_weights
from fairipm._selection.proposals import (
    next_budgets,
    next_reductions,
    next_weights,
    next_weights_within_score,
)
from fairipm._selection.scoring import scores_for_all_classes
from fairipm._selection.validation import (
    OuterFolds,
    OwnFolds,
    Plan,
    refit,
    runs_in_this_process,
    score_of_whole,
)
from fairipm._train import Tick
from fairipm._train.budget.copies import N_FOLDS
from fairipm._train.budget.gaps import standard_errors
from fairipm.metrics._scorers import FairnessScorer

# The first candidate to be certified must pass, or none can. It leaves this many times the
# bound's expected slack below the budget.
_SAFE = 2.25
# A search within a tolerance has no budget to keep, so its candidates need no room below theirs.
# A margin of exactly 0 would have them measure the rule on rows that they have memorised.
_NO_ROOM = 0.01


def _make_evaluator(settings: Any, rule: Rule, data: Data) -> Evaluator:
    metric, has_budget = settings.metric, settings.max_score_loss is None
    unwanted = declined(metric, "score") if isinstance(metric, FairnessScorer) else set()
    # A tolerance ignores the estimator's budgets, but not which attributes they leave free.
    own = None if has_budget else as_mapping(fair_step(settings.estimator).max_unfairness)
    free = [name for name in own if own[name] == np.inf] if isinstance(own, Mapping) else []
    evaluator = (OwnEvaluator if callable(rule.metric) else Evaluator)(rule, data, unwanted, free)
    if has_budget and np.isinf(evaluator.budgets).all():
        raise ValueError("FairSearchCV needs a finite max_unfairness, for some attribute.")
    return evaluator


def _estimator_to_train(settings: Any, rule: Rule) -> BaseEstimator:
    """Return a clone of the search's estimator, with what the search decides for it."""
    estimator = clone(settings.estimator)
    fair = fair_step(estimator)
    if swept_parameter(fair) == "fairness_weight":  # so that λ acts on what the search measures
        fair.set_params(**settings_to_train(fair, rule))
    elif settings.margin != "auto":
        fair.set_params(margin=settings.margin)
    elif settings.max_score_loss is not None and standard_errors(fair.margin):
        fair.set_params(margin=_NO_ROOM)
    return estimator


class Search:
    def __init__(self, settings: Any, rule: Rule, data: Data, cv: Any) -> None:
        """`settings` has the parameters of `FairSearchCV`, and `cv` splits the rows of `data`."""
        self.given_weights = given_weights(settings.fairness_weights)
        self.max_score_loss = settings.max_score_loss
        seed = settings.random_state
        seed = 0 if seed is None else int(make_rng(seed).integers(2**31))
        self._evaluator = evaluator = _make_evaluator(settings, rule, data)
        if evaluator.encoded.controls is not None and data.metadata.control_features is None:
            # The model must train within the control_columns that the metric reads.
            controls = evaluator.metadata.control_features
            data = data._replace(metadata=replace(data.metadata, control_features=controls))
        self._data, training, self._rows = data, data, np.arange(len(data.y))
        self.certifier: Certifier | None = None
        if settings.confidence_level is not None:
            self.certifier = Certifier(evaluator, data, settings, seed, runs_forward(cv, data))
            self._rows = self.certifier.training_rows
            cv, training = self.certifier.for_training_rows(cv), data.take(self._rows)

        self._scoring = settings.scoring
        warn_if_fitted(fair_step(settings.estimator).offset)
        estimator = _estimator_to_train(settings, rule)
        fair = fair_step(estimator)
        self.parameter = swept_parameter(fair)
        margin = standard_errors(fair.margin if settings.margin == "auto" else settings.margin)
        # A model fits its own rows' outcomes, so they mislead a criterion that reads those. An
        # offset that is fitted here may even have memorised them.
        fits_offset = is_model(fair.offset) and not isinstance(fair.offset, FrozenEstimator)
        is_parity = evaluator.rule.criterion == "statistical_parity"
        self._own_rows_count = not fits_offset and (is_parity or not margin)
        subset = SearchSubset(len(data.y), evaluator.rule)
        with held_warnings() as self._path_warnings:
            self._path = PreparedPath(estimator, training, subset)

        self._folds: OwnFolds | OuterFolds
        if cv is None and self.parameter == "max_unfairness":
            cv = N_FOLDS
        has_usual_folds = isinstance(cv, Integral) and cv == N_FOLDS
        # A transformer that is fitted on all the rows could leak them into the fit's own folds.
        is_bare = estimator is fair and only_predicts(settings.scoring)
        if self._path.folds is not None and has_usual_folds and is_bare:
            self._folds = OwnFolds(self._path, training, settings.scoring, evaluator.rule)
        else:
            encoded = evaluator.encoded.take(self._rows)
            by_class = is_classifier(estimator)
            splits = make_splits(cv, training, encoded, by_class=by_class, seed=seed)
            has_rounds = self.given_weights is None and not self._path.stacks
            keeps_paths = has_rounds and runs_in_this_process(settings.n_jobs)
            plan = Plan(estimator, settings.scoring, subset._replace(is_fold=True), keeps_paths)
            self._folds = OuterFolds(plan, training, splits, settings.n_jobs)

        # A certificate has a slack of its own, and a tolerance on the score has no budget to keep.
        if self.certifier is not None or self.max_score_loss is not None:
            margin = 0.0
        self._validated = [self._rows[rows] for rows in self._folds.validated]
        self.candidates = Candidates(evaluator, self._validated, margin)
        self._reductions: list[float] = []
        self._slacks: list[np.ndarray] = []

    def run(self, tick: Tick) -> Candidate:
        """Return the chosen candidate, with its model."""
        candidates = self.candidates
        if self.certifier is not None:
            self._explore(self._propose_to_certify, tick)
            return self._certify(self.certifier)
        while True:  # a refit can show a candidate to be less fair after all
            if self.max_score_loss is None:
                self._explore(self._propose_within_budget, tick)
                chosen = candidates.choose(candidates.unfairness())
            else:
                self._explore(self._propose_within_score, tick)
                within_score = compress(candidates.all, candidates.usable() & self._keeps_score())
                chosen = min(within_score, key=lambda each: (each.unfairness.max(), each.loss))
            if chosen.model is not None:
                return chosen
            self._refit(chosen)

    @property
    def lowest_score(self) -> float:
        """The least that the tolerance allows. The ordinary model is always tried first."""
        return float(self.candidates.all[0].scores.mean() - (self.max_score_loss or 0))

    def _keeps_score(self) -> np.ndarray:
        return np.array([c.scores.mean() >= self.lowest_score for c in self.candidates.all], bool)

    def _propose_within_score(self) -> list[Budget]:
        tried = self.candidates.all
        if self.given_weights is not None:
            return [] if tried else [0.0, *(each for each in self.given_weights if each)]
        unfairness = np.array([each.validation.max() for each in tried])
        if self.parameter == "fairness_weight":
            weights = np.array([each.value for each in tried])
            is_within = self._keeps_score()
            return [*next_weights_within_score(weights, unfairness, is_within, self._path.stacks)]
        if not tried:
            self._reductions.append(0.0)
            return [np.inf]
        ordinary = np.nan_to_num(unfairness[0], nan=1.0)
        if not ordinary > 0:
            return []
        reductions = next_reductions(np.array(self._reductions), self._keeps_score())
        self._reductions += reductions
        n_attributes = len(self._evaluator.names)
        return [self._as_budget(np.full(n_attributes, (1 - k) * ordinary)) for k in reductions]

    def _explore(self, next_values: Callable[[], list[Budget]], tick: Tick) -> None:
        while values := next_values():
            # A placed search has no known end, so each round takes a share of what is left.
            share = 0.5 if len(values) > 1 else 0.25
            if self.given_weights:
                share = 0.9
            share *= (1 - share) ** (len(self.candidates.all) // len(values))
            validated = self._folds.validate(values, lambda done, share=share: tick(share * done))  # type: ignore[misc]
            for value, (results, fitted) in zip(values, validated, strict=True):
                self.candidates.add(value, results, fitted)

    def _propose_within_budget(self) -> list[Budget]:
        return self._propose(self.candidates.expected_unfairness(), self.candidates.aims())

    def _propose(self, unfairness: np.ndarray, aims: np.ndarray) -> list[Budget]:
        tried, names = [each.value for each in self.candidates.all], self._evaluator.names
        if self.given_weights is not None:
            return [] if tried else list(self.given_weights)
        if self.parameter == "fairness_weight":
            return [*next_weights(np.array(tried), unfairness / aims, self._path.stacks)]
        rows = [[v[name] if isinstance(v, dict) else v for name in names] for v in tried]
        return list(map(self._as_budget, next_budgets(np.array(rows), unfairness, aims)))

    def _as_budget(self, budgets: np.ndarray) -> Budget:
        rounded = (float(f"{budget:.3g}") for budget in budgets)
        by_name = dict(zip(self._evaluator.names, rounded, strict=True))
        by_name |= dict.fromkeys(self._evaluator.free_names, np.inf)
        return by_name if len(set(by_name.values())) > 1 else by_name.popitem()[1]

    def _refit(self, candidate: Candidate) -> np.ndarray:
        """Fit the candidate on all training rows, and return its scores for all rows."""
        fair, self_check, messages = candidate.refit or refit(self._path, candidate.value)
        candidate.model = self._path.whole(fair)
        if self.parameter == "max_unfairness":  # the training budget is the search's own device
            vars(fair)["_stated_budget"] = self._evaluator.rule.max_unfairness
        with held_warnings():  # about rows held out, or repeats of the fit's
            y_pred = self._respond(candidate.model)
        with held_warnings() as doubts:
            candidate.training = self._evaluator.unfairness(self._rows, y_pred[self._rows])
        if self.parameter == "max_unfairness":
            candidate.refitted = np.array([self_check.unfairness[k] for k in self._evaluator.names])
        elif self._own_rows_count:
            candidate.refitted = candidate.training
        candidate.warnings = [*self._path_warnings, *messages, *doubts, *candidate.warnings]
        return y_pred

    def scores_of_refit(self, model: BaseEstimator) -> np.ndarray:
        """Return a refitted model's score on each fold's validation rows, which it has seen."""
        with held_warnings():
            return np.array([self._score_on(model, rows) for rows in self._validated])

    def _score_on(self, model: BaseEstimator, rows: np.ndarray) -> float:
        features = take_rows(self._features, rows)
        return score_of_whole(self._scoring, model, features, self._data.take(rows))

    def _respond(self, model: BaseEstimator) -> np.ndarray:
        rule, metadata = self._evaluator.rule, self._data.metadata
        return scores_for_all_classes(last_step(model), self._features, metadata, rule)

    @cached_property
    def _features(self) -> Any:
        return transformed(self._path.template, self._data.X, self._data.metadata)

    def _with_slack(self, times: float) -> np.ndarray:
        """Return the candidates' unfairness, plus a multiple of what a bound would add to it."""
        assert self.certifier is not None
        candidates = self.candidates
        for each in candidates.all[len(self._slacks) :]:
            self._slacks.append(self.certifier.expected_slack(*candidates.validated_once(each)))
        slacks = np.reshape(self._slacks, (-1, len(candidates.budgets)))
        # With far too few rows, aiming below a fifth of the budget would only ruin the model.
        return candidates.unfairness() + np.minimum(times * slacks, 0.8 * candidates.budgets)

    def _propose_to_certify(self) -> list[Budget]:
        safe, budgets = self._with_slack(_SAFE), self.candidates.budgets
        values = [] if (safe <= budgets).all(axis=1).any() else self._propose(safe, budgets)
        return values or self._propose(self._with_slack(1), budgets)

    def _certify(self, certifier: Certifier) -> Candidate:
        """Test ever better models until one fails. The held-out rows cannot affect the order."""
        candidates = self.candidates
        ratios = (candidates.unfairness() / candidates.budgets).max(axis=1)
        order = [candidates.choose(self._with_slack(_SAFE))]
        for index in np.argsort(ratios):
            better = best_of([order[-1], candidates.all[index]])
            if ratios[index] <= 1 and better not in order:
                order.append(better)
        chosen = order[0]
        for candidate in order:
            candidate.bound, candidate.held_out = certifier.bound(self._refit(candidate))
            if not (candidate.bound <= candidates.budgets).all():
                break
            chosen = candidate
        return chosen

    def unfairness_of_offset(self, model: BaseEstimator) -> np.ndarray | None:
        """Return that of a model which adds only a constant to its offset, if it has one."""
        fair = fair_step(model)
        if fair.offset is None or last_step(model) is not fair:
            return None
        with held_warnings():
            offset = features_of(fair, self._features).offset
            raw = offset + np.mean(raw_scores(fair, self._features) - offset, keepdims=True)
            y_pred = self._respond(with_raw_scores(fair, raw))
            return self._evaluator.unfairness(np.arange(len(y_pred)), y_pred)
