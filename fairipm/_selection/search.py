"""The steps of a search: try candidates, choose one, refit it, and check what was refitted."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier

from fairipm._base import Part
from fairipm._selection.candidates import Candidate, Candidates, best_of
from fairipm._selection.certificate import Certifier
from fairipm._selection.evaluator import Evaluator
from fairipm._selection.folds import Folds, Task
from fairipm._selection.path import PreparedPath
from fairipm._selection.pipelines import fair_step, last_step, transformed
from fairipm._selection.proposals import GivenWeights, PlacedWeights, Proposer, TrainingBudgets
from fairipm._selection.scoring import Scoring
from fairipm._selection.splits import Data, make_splits, shrunk, within
from fairipm._trainer import Tick
from fairipm._trees.budget import MISSED_IN_TRAINING
from fairipm._types import Budget
from fairipm._warnings import held_warnings
from fairipm.metrics._registry import budgets_of

# The first candidate to be certified must pass, or none can. It leaves this many times the
# bound's expected slack below the budget.
_SAFE = 2.25


class Search:
    def __init__(
        self,
        estimator: BaseEstimator,
        data: Data,
        evaluator: Evaluator,
        certifier: Certifier | None,
        *,
        fairness_weights: list[float] | None,
        scoring: Scoring,
        cv: Any,
        n_jobs: int | None,
        seed: int,
    ) -> None:
        """`fairness_weights=None` lets the search place its candidates."""
        self._data, self._evaluator, self.certifier = data, evaluator, certifier
        self._rows = np.arange(len(data.y)) if certifier is None else certifier.training_rows
        training = data if certifier is None else data.take(self._rows)
        part = Part(n_all_rows=len(data.y), is_fold=False)
        with held_warnings() as self._path_warnings:
            self._path = PreparedPath(
                estimator, training.X, training.y, training.metadata, part, training.clusters
            )
        self.proposer: Proposer = PlacedWeights(self._path.stacks)
        if fairness_weights is not None:
            self.proposer = GivenWeights(fairness_weights)
        elif getattr(fair_step(estimator), "max_unfairness", None) is not None:
            self.proposer = TrainingBudgets(evaluator.names)

        if certifier is not None and certifier.holds_last_rows:
            cv = shrunk(cv, len(data.y), len(self._rows))
        elif certifier is not None:
            cv = within(cv, len(data.y), self._rows)
        encoded = evaluator.encoded.take(self._rows)
        splits = make_splits(cv, training, encoded, by_class=is_classifier(estimator), seed=seed)
        task = Task(
            estimator=estimator,
            scoring=scoring,
            data=training,
            evaluator=evaluator,
            part=part._replace(is_fold=True),
        )
        self._folds = Folds(task, splits, n_jobs)
        self._keeps_folds = fairness_weights is None and not self._path.stacks
        budgets = budgets_of(evaluator.specification, evaluator.names)
        self.candidates = Candidates(evaluator, budgets, [self._rows[test] for _, test in splits])
        self._slacks: list[np.ndarray] = []

    def run(self, tick: Tick) -> Candidate:
        """Return the chosen candidate, with its model."""
        candidates = self.candidates
        if self.certifier is not None:
            self._explore(self._propose_to_certify, tick)
            return self._certify(self.certifier)
        while True:  # a refit can show a candidate to be over the budget after all
            self._explore(
                lambda: self._propose(candidates.expected_unfairness(), candidates.aims()), tick
            )
            chosen = candidates.choose(candidates.unfairness())
            if chosen.model is not None:
                return chosen
            self._refit(chosen)

    def _explore(self, next_values: Callable[[], list[Budget]], tick: Tick) -> None:
        while values := next_values():
            # A placed search has no known end, so each round takes a share of what is left.
            share = self.proposer.share_of_work
            share *= (1 - share) ** (len(self.candidates.all) // len(values))
            by_fold = []
            for results in self._folds.run(values, keep=self._keeps_folds):
                by_fold.append(results)
                tick(share / len(self._folds.splits))
            for value, results in zip(values, zip(*by_fold, strict=True), strict=True):
                self.candidates.add(value, results)

    def _propose(self, unfairness: np.ndarray, aims: np.ndarray) -> list[Budget]:
        return self.proposer([each.value for each in self.candidates.all], unfairness, aims)

    def _refit(self, candidate: Candidate) -> np.ndarray:
        """Fit the candidate on all training rows, and return its scores for all rows."""
        with held_warnings() as messages:
            (fair,) = self._path.fit([candidate.value])
            candidate.model = self._path.whole(fair)
        with held_warnings():  # about rows held out, or repeats of the fit's
            y_pred = self._respond(candidate.model, self._features)
        with held_warnings() as doubts:
            candidate.training = self._evaluator.unfairness(self._rows, y_pred[self._rows])
        # A training budget is the search's own device, and the real one is checked here.
        messages = [each for each in messages if not each.startswith(MISSED_IN_TRAINING)]
        candidate.warnings = [*self._path_warnings, *messages, *doubts, *candidate.warnings]
        return y_pred

    def _respond(self, model: BaseEstimator, X: Any) -> np.ndarray:
        return self._evaluator.respond(last_step(model), X, self._data.metadata)

    @cached_property
    def _features(self) -> Any:
        return transformed(self._path.template, self._data.X, self._data.metadata)

    def _with_slack(self, times: float) -> np.ndarray:
        """Return the candidates' unfairness, plus a multiple of what a bound would add to it."""
        assert self.certifier is not None
        candidates = self.candidates
        for candidate in candidates.all[len(self._slacks) :]:
            self._slacks.append(
                self.certifier.expected_slack(*candidates.validated_once(candidate))
            )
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
        if fair.__fair_settings__()["offset"] is None or last_step(model) is not fair:
            return None
        with held_warnings():
            y_pred = self._respond(fair.__offset_alone__(self._features), self._features)
            return self._evaluator.unfairness(np.arange(len(y_pred)), y_pred)
