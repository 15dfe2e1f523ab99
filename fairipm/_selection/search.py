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

from fairipm._core import Budget, Seed
from fairipm._core.progress import Tick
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
from fairipm._input.containers import as_mapping, take_rows
from fairipm._input.parameters import make_rng
from fairipm._measure.models import settings_to_train
from fairipm._measure.rule import Rule
from fairipm._selection.candidates import Candidate, Candidates, best_of
from fairipm._selection.certificate import Certifier
from fairipm._selection.evaluator import Evaluator, FunctionEvaluator
from fairipm._selection.folds import make_splits, runs_forward
from fairipm._selection.path import PreparedPipeline, given_weights
from fairipm._selection.proposals import (
    next_budgets,
    next_reductions,
    next_weights,
    next_weights_within_score,
    rounded,
)
from fairipm._selection.scoring import scores_for_all_classes
from fairipm._selection.steps import fair_step
from fairipm._selection.validation import (
    OuterFolds,
    OwnFolds,
    Plan,
    refit,
    runs_in_this_process,
    score_of_whole,
)
from fairipm._train.budget.copies import N_FOLDS
from fairipm._train.budget.gaps import read_margin
from fairipm.metrics._scorers import FairnessScorer

# The first candidate to be certified must pass, or none can. It leaves this many times the
# bound's expected slack below the budget.
_SAFE = 2.25
# The slack may take at most this share of the budget. With far too few rows, aiming lower would
# only ruin the model.
_MOST_SLACK = 0.8
# A search within a tolerance has no budget to keep, so its candidates need no room below theirs.
# A margin of exactly 0 would have them measure the rule on rows that they have memorised.
_NO_ROOM = 0.01


def _integer_seed(random_state: Seed) -> int:
    if random_state is None:
        return 0
    return int(make_rng(random_state).integers(2**31))


def _make_evaluator(settings: Any, rule: Rule, data: Data) -> Evaluator:
    """Return what measures the search's rule on these rows."""
    has_budget = settings.max_score_loss is None
    unwanted: set[str] = set()
    if isinstance(settings.metric, FairnessScorer):
        unwanted = declined(settings.metric, "score")
    # A tolerance ignores the estimator's budgets, but not which attributes they leave free.
    free = [] if has_budget else _free_attributes(settings.estimator)
    kind = FunctionEvaluator if callable(rule.metric) else Evaluator
    evaluator = kind(rule, data, unwanted, free)
    if has_budget and np.isinf(evaluator.budgets).all():
        raise ValueError("FairSearchCV needs a finite max_unfairness, for some attribute.")
    return evaluator


def _free_attributes(estimator: BaseEstimator) -> list[Any]:
    """Return the attributes to which the estimator gives an infinite budget by name."""
    budgets = as_mapping(fair_step(estimator).max_unfairness)
    if not isinstance(budgets, Mapping):
        return []
    return [name for name, budget in budgets.items() if budget == np.inf]


def _with_controls_of_metric(data: Data, evaluator: Evaluator) -> Data:
    """Add the control_columns that the metric reads, since the model must train within them."""
    if evaluator.encoded.controls is None or data.metadata.control_features is not None:
        return data
    controls = evaluator.metadata.control_features
    return data._replace(metadata=replace(data.metadata, control_features=controls))


def _estimator_to_train(settings: Any, rule: Rule) -> BaseEstimator:
    """Return a clone of the search's estimator, with what the search decides for it."""
    estimator = clone(settings.estimator)
    fair = fair_step(estimator)
    if swept_parameter(fair) == "fairness_weight":  # so that λ acts on what the search measures
        fair.set_params(**settings_to_train(fair, rule))
    elif settings.margin != "auto":
        fair.set_params(margin=settings.margin)
    elif settings.max_score_loss is not None and read_margin(fair.margin):
        fair.set_params(margin=_NO_ROOM)
    return estimator


def _can_judge_on_own_rows(fair: Any, rule: Rule, margin: float) -> bool:
    """Tell whether a refit's unfairness on its training rows counts against the budget.

    A model fits its own rows' outcomes, so they mislead a criterion that reads those. An offset
    that is fitted here may even have memorised them.
    """
    fits_offset = is_model(fair.offset) and not isinstance(fair.offset, FrozenEstimator)
    if fits_offset:
        return False
    return rule.criterion == "statistical_parity" or margin == 0


class Search:
    """One run of `FairSearchCV.fit`.

    It has one of three goals: to meet a budget, to stay within a tolerance on the score, or to
    certify a budget. `parameter` names what it varies, which is λ or the training budget.
    """

    def __init__(self, settings: Any, rule: Rule, data: Data, cv: Any) -> None:
        """`settings` has the parameters of `FairSearchCV`, and `cv` splits the rows of `data`."""
        self.given_weights = given_weights(settings.fairness_weights)
        self.max_score_loss = settings.max_score_loss
        self._scoring = settings.scoring
        seed = _integer_seed(settings.random_state)
        self._evaluator = _make_evaluator(settings, rule, data)
        self._data = _with_controls_of_metric(data, self._evaluator)
        training, cv = self._hold_out_rows(settings, cv, seed)

        warn_if_fitted(fair_step(settings.estimator).offset)
        estimator = _estimator_to_train(settings, rule)
        fair = fair_step(estimator)
        self.parameter = swept_parameter(fair)
        margin = read_margin(fair.margin if settings.margin == "auto" else settings.margin)
        self._judges_on_own_rows = _can_judge_on_own_rows(fair, self._evaluator.rule, margin)
        subset = SearchSubset(len(data.y), self._evaluator.rule)
        with held_warnings() as messages:
            self._prepared = PreparedPipeline(estimator, training, subset)
        self._preparation_warnings = messages

        self._folds = self._make_folds(estimator, training, cv, seed, settings.n_jobs)
        self._validation_rows = [self._training_rows[rows] for rows in self._folds.validation_rows]
        # A certificate has a slack of its own, and a tolerance on the score has no budget to keep.
        if self.certifier is not None or self.max_score_loss is not None:
            margin = 0.0
        self.candidates = Candidates(self._evaluator, self._validation_rows, margin)
        self._reductions: list[float] = []  # of each candidate, under a tolerance
        self._slacks: list[np.ndarray] = []  # of each candidate, when certifying

    def _hold_out_rows(self, settings: Any, cv: Any, seed: int) -> tuple[Data, Any]:
        """Set aside any rows to certify on. Return the other rows, and a `cv` that splits them."""
        self.certifier: Certifier | None = None
        self._training_rows = np.arange(len(self._data.y))
        if settings.confidence_level is None:
            return self._data, cv
        holds_last_rows = runs_forward(cv, self._data)
        self.certifier = Certifier(self._evaluator, self._data, settings, seed, holds_last_rows)
        self._training_rows = self.certifier.training_rows
        cv = self.certifier.for_training_rows(cv)
        return self._data.take(self._training_rows), cv

    def _make_folds(
        self, estimator: BaseEstimator, training: Data, cv: Any, seed: int, n_jobs: int | None
    ) -> OwnFolds | OuterFolds:
        """Return the folds of the fit itself if they can serve, and otherwise new ones."""
        rule = self._evaluator.rule
        if cv is None and self.parameter == "max_unfairness":
            cv = N_FOLDS
        has_usual_folds = isinstance(cv, Integral) and cv == N_FOLDS
        # A transformer that is fitted on all the rows could leak them into the fit's own folds.
        is_bare = estimator is fair_step(estimator) and only_predicts(self._scoring)
        if self._prepared.folds is not None and has_usual_folds and is_bare:
            return OwnFolds(self._prepared, training, self._scoring, rule)

        encoded = self._evaluator.encoded.take(self._training_rows)
        splits = make_splits(cv, training, encoded, by_class=is_classifier(estimator), seed=seed)
        has_rounds = self.given_weights is None and not self._prepared.stacks
        keeps_prepared = has_rounds and runs_in_this_process(n_jobs)
        subset = SearchSubset(len(self._data.y), rule, is_fold=True)
        plan = Plan(estimator, self._scoring, subset, keeps_prepared)
        return OuterFolds(plan, training, splits, n_jobs)

    def run(self, tick: Tick) -> Candidate:
        """Return the chosen candidate, with its model."""
        if self.certifier is not None:
            self._explore(self._propose_to_certify, tick)
            return self._certify(self.certifier)
        while True:  # a refit can show a candidate to be less fair after all
            if self.max_score_loss is None:
                self._explore(self._propose_within_budget, tick)
                chosen = self.candidates.choose(self.candidates.unfairness_with_margins())
            else:
                self._explore(self._propose_within_score, tick)
                chosen = self._fairest_within_score()
            if chosen.model is not None:
                return chosen
            self._refit(chosen)

    def _explore(self, propose: Callable[[], list[Budget]], tick: Tick) -> None:
        """Validate candidates, a round at a time, until no more are proposed."""
        while values := propose():
            self._validate(values, tick)

    def _validate(self, values: list[Budget], tick: Tick) -> None:
        """Score these values on the folds, and add them to the candidates."""
        share = self._share_of_progress(len(values))
        validations = self._folds.validate(values, lambda done: tick(share * done))
        for value, (results, fitted) in zip(values, validations, strict=True):
            self.candidates.add(value, results, fitted)

    def _share_of_progress(self, n_values: int) -> float:
        """Return how much of the progress bar the next round fills.

        A search that places its own values has no known end, so each round takes a share of what
        is left.
        """
        if self.given_weights is not None:
            share = 0.9
        elif n_values > 1:
            share = 0.5
        else:
            share = 0.25
        n_rounds_done = len(self.candidates.all) // n_values
        return share * (1 - share) ** n_rounds_done

    # Within a budget.

    def _propose_within_budget(self) -> list[Budget]:
        return self._propose(self.candidates.expected_unfairness(), self.candidates.aims())

    def _propose(self, unfairness: np.ndarray, aims: np.ndarray) -> list[Budget]:
        """Return the next values to try, so as to bring each attribute's unfairness to its aim."""
        tried = [each.value for each in self.candidates.all]
        if self.given_weights is not None:
            return [] if tried else list(self.given_weights)
        if self.parameter == "fairness_weight":
            return list(next_weights(np.array(tried), unfairness / aims, self._prepared.stacks))
        tried_budgets = np.array([self._by_attribute(budget) for budget in tried])
        return [self._as_budget(each) for each in next_budgets(tried_budgets, unfairness, aims)]

    def _by_attribute(self, budget: Budget) -> list[Any]:
        """Return what a `max_unfairness` allows each attribute that the search limits."""
        if isinstance(budget, dict):
            return [budget[name] for name in self._evaluator.names]
        return [budget for _ in self._evaluator.names]

    def _as_budget(self, budgets: np.ndarray) -> Budget:
        """Return the attributes' budgets as a `max_unfairness`: one number, if they all agree."""
        by_name = dict(zip(self._evaluator.names, map(rounded, budgets), strict=True))
        by_name |= dict.fromkeys(self._evaluator.free_names, np.inf)
        distinct = set(by_name.values())
        return by_name if len(distinct) > 1 else distinct.pop()

    # Within a tolerance on the score.

    @property
    def lowest_score(self) -> float:
        """The least that the tolerance allows. The ordinary model is always tried first."""
        ordinary = self.candidates.all[0]
        return float(ordinary.scores.mean() - (self.max_score_loss or 0))

    def _is_within_score(self) -> np.ndarray:
        """Flag the candidates whose score is within the tolerance."""
        flags = [each.scores.mean() >= self.lowest_score for each in self.candidates.all]
        return np.array(flags, dtype=bool)

    def _fairest_within_score(self) -> Candidate:
        is_allowed = self.candidates.usable() & self._is_within_score()
        allowed = compress(self.candidates.all, is_allowed)
        return min(allowed, key=lambda each: (each.unfairness.max(), each.loss))

    def _propose_within_score(self) -> list[Budget]:
        """Return the next values to try, from the ordinary model to beyond the tolerance."""
        tried = self.candidates.all
        if self.given_weights is not None:
            if tried:
                return []
            return [0.0, *(weight for weight in self.given_weights if weight != 0)]
        unfairness = np.array([each.validation.max() for each in tried])
        if self.parameter == "max_unfairness":
            return self._propose_reductions(unfairness)
        weights = np.array([each.value for each in tried])
        is_within = self._is_within_score()
        return list(
            next_weights_within_score(weights, unfairness, is_within, self._prepared.stacks)
        )

    def _propose_reductions(self, unfairness: np.ndarray) -> list[Budget]:
        """Return budgets that remove shares of the ordinary model's unfairness, and note those."""
        if not self.candidates.all:
            self._reductions.append(0.0)
            return [np.inf]
        ordinary = np.nan_to_num(unfairness[0], nan=1.0)
        if ordinary <= 0:
            return []
        reductions = next_reductions(np.array(self._reductions), self._is_within_score())
        self._reductions += reductions
        n_attributes = len(self._evaluator.names)
        budgets = [(1 - reduction) * ordinary for reduction in reductions]
        return [self._as_budget(np.full(n_attributes, budget)) for budget in budgets]

    # With a certificate.

    def _unfairness_with_slack(self, times: float) -> np.ndarray:
        """Return the candidates' unfairness, plus a multiple of what a bound would add to it."""
        assert self.certifier is not None
        candidates = self.candidates
        for each in candidates.all[len(self._slacks) :]:  # each slack is computed only once
            rows, y_pred = candidates.validated_once(each)
            self._slacks.append(self.certifier.expected_slack(rows, y_pred))
        slacks = np.reshape(self._slacks, (-1, len(candidates.budgets)))
        added = np.minimum(times * slacks, _MOST_SLACK * candidates.budgets)
        return candidates.unfairness_with_margins() + added

    def _propose_to_certify(self) -> list[Budget]:
        """Return values that seek a safe candidate, and then one that would only just pass."""
        budgets = self.candidates.budgets
        with_safe_slack = self._unfairness_with_slack(_SAFE)
        has_safe_candidate = (with_safe_slack <= budgets).all(axis=1).any()
        if not has_safe_candidate:
            values = self._propose(with_safe_slack, budgets)
            if values:
                return values
        return self._propose(self._unfairness_with_slack(1), budgets)

    def _order_of_tests(self) -> list[Candidate]:
        """Return a safe candidate, and then ever better ones that are within the budget."""
        candidates = self.candidates
        ratios = (candidates.unfairness_with_margins() / candidates.budgets).max(axis=1)
        order = [candidates.choose(self._unfairness_with_slack(_SAFE))]
        for index in np.argsort(ratios):
            better = best_of([order[-1], candidates.all[index]])
            if ratios[index] <= 1 and better not in order:
                order.append(better)
        return order

    def _certify(self, certifier: Certifier) -> Candidate:
        """Test ever better models until one fails. The held-out rows cannot affect the order."""
        order = self._order_of_tests()
        chosen = order[0]
        for candidate in order:
            y_pred = self._refit(candidate)
            candidate.bound, candidate.held_out = certifier.bound(y_pred)
            if not candidate.is_certified(self.candidates.budgets):
                break
            chosen = candidate
        return chosen

    # The refitted model.

    def _refit(self, candidate: Candidate) -> np.ndarray:
        """Fit the candidate on all training rows, and return its predictions for all rows."""
        fitted = candidate.refit
        if fitted is None:
            fitted = refit(self._prepared, candidate.value)
        candidate.model = self._prepared.whole(fitted.fair)
        if self.parameter == "max_unfairness":  # the training budget is the search's own device
            vars(fitted.fair)["_stated_budget"] = self._evaluator.rule.max_unfairness
        with held_warnings():  # these would be about rows held out, or repeat those of the fit
            y_pred = self._respond(candidate.model)
        rows = self._training_rows
        with held_warnings() as doubts:
            candidate.training = self._evaluator.unfairness(rows, y_pred[rows])
        if self.parameter == "max_unfairness":
            by_name = fitted.self_check.unfairness
            candidate.refitted = np.array([by_name[name] for name in self._evaluator.names])
        elif self._judges_on_own_rows:
            candidate.refitted = candidate.training
        candidate.warnings = [
            *self._preparation_warnings,
            *fitted.warnings,
            *doubts,
            *candidate.warnings,
        ]
        return y_pred

    def scores_of_refit(self, model: BaseEstimator) -> np.ndarray:
        """Return a refitted model's score on each fold's validation rows, which it has seen."""
        scores = []
        with held_warnings():
            for rows in self._validation_rows:
                features = take_rows(self._features, rows)
                scores.append(score_of_whole(self._scoring, model, features, self._data.take(rows)))
        return np.array(scores)

    def unfairness_of_offset(self, model: BaseEstimator) -> np.ndarray | None:
        """Return the unfairness of the model's offset plus a constant, if it has an offset."""
        fair = fair_step(model)
        if fair.offset is None or last_step(model) is not fair:
            return None
        with held_warnings():
            offset = features_of(fair, self._features).offset
            raw = offset + np.mean(raw_scores(fair, self._features) - offset, keepdims=True)
            y_pred = self._respond(with_raw_scores(fair, raw))
            return self._evaluator.unfairness(np.arange(len(y_pred)), y_pred)

    def _respond(self, model: BaseEstimator) -> np.ndarray:
        """Return the model's predictions for all rows, in the form that the rule measures."""
        rule = self._evaluator.rule
        return scores_for_all_classes(last_step(model), self._features, self._data.metadata, rule)

    @cached_property
    def _features(self) -> Any:
        """All rows of `X`, after the transformers that the refits share."""
        return transformed(self._prepared.template, self._data.X, self._data.metadata)
