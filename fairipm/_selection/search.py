"""The steps of a search: try candidates, choose one, refit it, and check what was refitted."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.utils.parallel import delayed

from fairipm._core import Budget
from fairipm._core.sklearn import declined, last_step, transformed
from fairipm._core.warnings import held_warnings
from fairipm._data.features import split_offset
from fairipm._data.problem import Data
from fairipm._data.table import as_features
from fairipm._estimators.base import SearchSubset, offset_column, raw_scores, swept_parameter
from fairipm._input.checks import as_mapping, make_rng, to_pandas
from fairipm._measure.models import settings_to_train
from fairipm._measure.rule import Rule
from fairipm._selection.candidates import Candidate, Candidates, Evaluator, OwnEvaluator, best_of
from fairipm._selection.certificate import Certifier
from fairipm._selection.folds import (
    Fold,
    as_they_finish,
    make_splits,
    runs_forward,
    scores_for_all_classes,
)
from fairipm._selection.path import PreparedPath, fair_step, given_weights
from fairipm._selection.proposals import next_budgets, next_strengths, next_weights
from fairipm._train import Tick
from fairipm._train.budget.gaps import standard_errors
from fairipm.metrics._scorers import FairnessScorer

# The first candidate to be certified must pass, or none can. It leaves this many times the
# bound's expected slack below the budget.
_SAFE = 2.25
_MOST_TIGHTENING = 64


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


class Search:
    def __init__(self, settings: Any, rule: Rule, data: Data, cv: Any) -> None:
        """`settings` has the parameters of `FairSearchCV`, and `cv` splits the rows of `data`."""
        self.given_weights = given_weights(settings.fairness_weights)
        self.max_score_loss, self._n_jobs = settings.max_score_loss, settings.n_jobs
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

        estimator = clone(settings.estimator)
        fair = fair_step(estimator)
        self.parameter = swept_parameter(fair)
        if self.parameter == "fairness_weight":  # so that λ acts on what the search measures
            fair.set_params(**settings_to_train(fair, rule))
        margin = standard_errors(fair.margin if settings.margin == "auto" else settings.margin)
        if settings.margin != "auto" and self.parameter == "max_unfairness":
            fair.set_params(margin=settings.margin)
        # A model fits its own rows' outcomes, so they mislead a criterion that reads those.
        self._own_rows_count = evaluator.rule.criterion == "statistical_parity" or not margin
        subset = SearchSubset(len(data.y), evaluator.rule)
        with held_warnings() as self._path_warnings:
            self._path = PreparedPath(estimator, training, subset)
        encoded = evaluator.encoded.take(self._rows)
        splits = make_splits(cv, training, encoded, by_class=is_classifier(estimator), seed=seed)
        of_fold = subset._replace(is_fold=True)
        self._folds = [Fold(estimator, settings.scoring, training, of_fold, k) for k in splits]
        # A certificate has a slack of its own, and a tolerance on the score has no budget to keep.
        margin = margin if self.certifier is None and self.max_score_loss is None else 0.0
        self.candidates = Candidates(evaluator, [self._rows[test] for _, test in splits], margin)
        self._strengths: list[float] = []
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
        """A strength is a λ, or the factor less 1 by which a budget divides the ordinary gap."""
        tried, strengths = self.candidates.all, self._strengths
        if self.given_weights is not None:
            return [] if tried else [0.0, *(each for each in self.given_weights if each)]
        new = next_strengths(np.array(strengths), self._keeps_score(), self._path.stacks)
        if self.parameter == "fairness_weight":
            strengths += new
            return [*new]
        if not tried:
            strengths.append(0.0)
            return [np.inf]
        ordinary = float(np.nan_to_num(tried[0].validation.max(), nan=1.0))
        new = [each for each in new if each <= _MOST_TIGHTENING and ordinary > 0]
        strengths += new
        return [self._as_budget(self._evaluator.budgets.clip(max=ordinary / (1 + k))) for k in new]

    def _explore(self, next_values: Callable[[], list[Budget]], tick: Tick) -> None:
        while values := next_values():
            # A placed search has no known end, so each round takes a share of what is left.
            share = 0.9 if self.given_weights else 0.5 if len(values) > 1 else 0.25
            share *= (1 - share) ** (len(self.candidates.all) // len(values))
            # Keeping a fold's path spends memory to make its next run start faster.
            by_fold, keep = [], self.given_weights is None and not self._path.stacks
            runs = [delayed(fold.run)(values, keep) for fold in self._folds]
            for index, (path, results) in enumerate(as_they_finish(self._n_jobs)(runs)):
                self._folds[index] = self._folds[index]._replace(path=path)
                by_fold.append(results)
                tick(share / len(runs))
            for value, results in zip(values, zip(*by_fold, strict=True), strict=True):
                self.candidates.add(value, results)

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
        with held_warnings() as messages:
            (fair,) = self._path.fit([candidate.value])
            candidate.model = self._path.whole(fair)
        if self.parameter == "max_unfairness":  # the training budget is the search's own device
            vars(fair)["_stated_budget"] = self._evaluator.rule.max_unfairness
        with held_warnings():  # about rows held out, or repeats of the fit's
            y_pred = self._respond(candidate.model)
        with held_warnings() as doubts:
            candidate.training = self._evaluator.unfairness(self._rows, y_pred[self._rows])
        measured = vars(fair).pop("_measured")
        if self.parameter == "max_unfairness":
            candidate.refitted = np.array([measured[name] for name in self._evaluator.names])
        elif self._own_rows_count:
            candidate.refitted = candidate.training
        candidate.warnings = [*self._path_warnings, *messages, *doubts, *candidate.warnings]
        return y_pred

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
        if (column := offset_column(fair)) is None or last_step(model) is not fair:
            return None
        raw = split_offset(as_features(to_pandas(self._features)), column, None).offset
        raw = raw + np.mean(raw_scores(fair, self._features) - raw, keepdims=True)
        stand_in = copy(fair)
        vars(stand_in)["_raw_output"] = lambda X: raw
        with held_warnings():
            y_pred = self._respond(stand_in)
            return self._evaluator.unfairness(np.arange(len(y_pred)), y_pred)
