"""The steps of a search: try values of λ, choose one, refit it, and check what was refitted."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier

from fairipm._data.people import encode_people
from fairipm._selection.candidates import Candidate, Candidates, best_of
from fairipm._selection.certificate import Certifier
from fairipm._selection.folds import Folds
from fairipm._selection.gauge import Gauge
from fairipm._selection.path import PreparedPath
from fairipm._selection.pipelines import fair_step, last_step, transformed
from fairipm._selection.proposals import propose
from fairipm._selection.splits import Data, make_splits, within
from fairipm._trainer import Tick
from fairipm._warnings import held_warnings

# The first candidate to be certified must pass, or none can. It leaves this many times the
# bound's expected slack below the budget.
_SAFE = 2.25


class Search:
    def __init__(
        self,
        estimator: Any,
        data: Data,
        gauge: Gauge,
        budgets: np.ndarray,
        certifier: Certifier | None,
        *,
        fairness_weights: list[float] | None,
        scoring: Any,
        cv: Any,
        n_jobs: int | None,
    ) -> None:
        """`fairness_weights=None` lets the search place them."""
        self._data, self._gauge, self._certifier = data, gauge, certifier
        self._fixed = fairness_weights
        self._rows = np.arange(len(data.y)) if certifier is None else certifier.training_rows
        training = data if certifier is None else data.take(self._rows)
        self._grouping, estimator = fair_step(estimator).grouping, clone(estimator)
        fair_step(estimator).grouping = grouping = gauge.for_folds(self._grouping)
        self._estimator, self._training = estimator, training
        people = encode_people(
            training.metadata.sensitive_features, None, grouping, len(training.y)
        )
        if certifier is not None:
            cv = within(cv, data, self._rows)
        splits = make_splits(cv, training, people, is_classifier(estimator))
        self._folds = Folds(estimator, scoring, training, gauge, splits, n_jobs)
        self.candidates = Candidates(gauge, budgets, [self._rows[test] for _, test in splits])
        self._slacks: list[np.ndarray] = []

    def run(self, tick: Tick) -> Candidate:
        """Return the chosen candidate, with its model."""
        if self._certifier is not None:
            self._explore(self._propose_to_certify, tick)
            return self._certify(self._certifier)
        while True:  # a refit can show a candidate to be over the budget after all
            self._explore(lambda: self._propose(self.candidates.expected_loads()), tick)
            chosen = self.candidates.choose(self.candidates.loads())
            if chosen.model is not None:
                return chosen
            self._refit(chosen)

    def _explore(self, next_values: Callable[[], list[float]], tick: Tick) -> None:
        is_one_by_one = self._fixed is None and not self._path.stacks
        while values := next_values():
            # A placed search has no known end, so each round takes a part of what is left.
            part = 0.9 if self._fixed else 0.2 if is_one_by_one else 0.5
            part *= (1 - part) ** (len(self.candidates.all) // len(values))
            by_fold = []
            for results in self._folds.run(values, keep=is_one_by_one):
                by_fold.append(results)
                tick(part / len(self._folds.splits))
            for value, results in zip(values, zip(*by_fold, strict=True), strict=True):
                self.candidates.add(value, results)

    def _propose(self, loads: np.ndarray) -> list[float]:
        tried = [candidate.fairness_weight for candidate in self.candidates.all]
        if self._fixed is not None:
            return [] if tried else self._fixed
        return propose(np.array(tried), loads, self._path.stacks)

    def _refit(self, candidate: Candidate) -> np.ndarray:
        """Fit the candidate on all training rows, and return its scores for all rows."""
        with held_warnings() as messages:
            (fair,) = self._path.fit([candidate.fairness_weight])
            candidate.model = self._path.whole(fair.set_params(grouping=self._grouping))
            y_pred = self._gauge.respond(
                last_step(candidate.model), self._features, self._data.metadata
            )
        with held_warnings() as doubts:
            candidate.training = self.candidates.measure(self._rows, y_pred[self._rows])
        candidate.warnings = [*messages, *doubts, *candidate.warnings]
        return y_pred

    @cached_property
    def _path(self) -> PreparedPath:
        return PreparedPath(self._estimator, *self._training[:3])

    @cached_property
    def _features(self) -> Any:
        return transformed(self._path.template, self._data.X, self._data.metadata)

    def _loads_with_slack(self, times: float) -> np.ndarray:
        assert self._certifier is not None
        rows, once = self.candidates.rows, self.candidates.once
        for candidate in self.candidates.all[len(self._slacks) :]:
            self._slacks.append(self._certifier.expected_slack(rows[once], candidate.y_pred[once]))
        slacks = np.reshape(self._slacks, (-1, len(self.candidates.budgets)))
        # With far too few rows, aiming below a fifth of the budget would only ruin the model.
        return self.candidates.loads(np.minimum(times * slacks, 0.8 * self.candidates.budgets))

    def _propose_to_certify(self) -> list[float]:
        safe = self._loads_with_slack(_SAFE)
        values = [] if (safe <= 1).any() else self._propose(safe)
        return values or self._propose(self._loads_with_slack(1))

    def _certify(self, certifier: Certifier) -> Candidate:
        """Test ever better models until one fails. The held-out rows cannot affect the order."""
        candidates, loads = self.candidates, self.candidates.loads()
        safe = self._loads_with_slack(_SAFE)
        order = [candidates.choose(safe)]
        for index in np.argsort(loads):
            better = best_of([order[-1], candidates.all[index]])
            if loads[index] <= 1 and better not in order:
                order.append(better)
        chosen = order[0]
        for candidate in order:
            y_pred = self._refit(candidate)
            with held_warnings():
                strata = self._gauge.compare(self._rows, y_pred[self._rows]).strata
            candidate.bound, candidate.held_out = certifier.bound(y_pred, strata)
            if not (candidate.bound <= candidates.budgets).all():
                break
            chosen = candidate
        return chosen
