"""Train a search's candidates, and score each on rows that it has not seen."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from joblib import effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn.base import BaseEstimator
from sklearn.utils.parallel import Parallel, delayed

from fairipm._core import Budget
from fairipm._core.sklearn import last_step, only_predicts, transformed
from fairipm._core.state import is_fair
from fairipm._core.warnings import held_warnings
from fairipm._data.problem import Data, Metadata
from fairipm._estimators.base import SearchSubset, raw_scores, with_raw_scores
from fairipm._measure.rule import Rule
from fairipm._selection.folds import Split
from fairipm._selection.path import PreparedPath
from fairipm._selection.scoring import Scoring, mean_loss, score, scores_for_all_classes
from fairipm._train import SelfCheck, Tick


class Result(NamedTuple):
    """One model on one fold's validation rows."""

    score: float
    loss: float
    y_pred: np.ndarray


class Refit(NamedTuple):
    """A candidate's fair step, fitted on all the training rows."""

    fair: Any
    self_check: SelfCheck
    warnings: list[str]


def refit(path: PreparedPath, value: Budget) -> Refit:
    with held_warnings() as messages:
        (fair,) = path.fit([value])
    return Refit(fair, vars(fair).pop("_self_check"), messages)


class OwnFolds:
    """A fit to a budget has cross-validated itself, so it is both a candidate and its refit."""

    def __init__(self, path: PreparedPath, data: Data, scoring: Scoring, rule: Rule) -> None:
        assert path.folds is not None
        self._path = path
        self._data = data
        self._scoring = scoring
        self._rule = rule
        self.validated = [np.flatnonzero(path.folds == fold) for fold in np.unique(path.folds)]

    def validate(
        self, values: Sequence[Budget], tick: Tick
    ) -> list[tuple[Sequence[Result], Refit | None]]:
        """Return each value's results on the folds, and its refit."""
        validated: list[tuple[Sequence[Result], Refit | None]] = []
        for value in values:
            fitted = refit(self._path, value)
            results = [self._result(fitted, rows) for rows in self.validated]
            validated.append((results, fitted))
            tick(1 / len(values))
        return validated

    def _result(self, fitted: Refit, rows: np.ndarray) -> Result:
        assert fitted.self_check.unseen is not None
        model = with_raw_scores(fitted.fair, fitted.self_check.unseen[:, rows])
        test = self._data.take(rows)
        with held_warnings():
            return _scored(model, test.X, test, self._scoring, self._rule)


class Plan(NamedTuple):
    """What all folds have in common, apart from the data."""

    estimator: BaseEstimator
    scoring: Scoring
    subset: SearchSubset
    keeps_paths: bool  # spend memory on each fold's prepared rows, so that its next round is faster


class OuterFolds:
    """Fits each candidate on each split, as scikit-learn's searches do."""

    def __init__(self, plan: Plan, data: Data, splits: list[Split], n_jobs: int | None) -> None:
        self._plan = plan
        self._data = data
        self._splits = splits
        self._n_jobs = n_jobs
        self.validated = [test for _, test in splits]
        self._paths: list[PreparedPath | None] = [None] * len(splits)

    def validate(
        self, values: Sequence[Budget], tick: Tick
    ) -> list[tuple[Sequence[Result], Refit | None]]:
        """Return each value's results on the folds. None has a refit yet."""
        X, y, metadata, clusters = self._data
        # Each array is an argument of its own, since those are what joblib maps or scatters.
        tasks = [
            delayed(_run_fold)(self._plan, values, path, *split, X, y, clusters, **metadata.given())
            for path, split in zip(self._paths, self._splits, strict=True)
        ]
        by_fold = []
        for fold, (path, results) in enumerate(_as_they_finish(self._n_jobs)(tasks)):
            self._paths[fold] = path
            by_fold.append(results)
            tick(1 / len(tasks))
        return [(results, None) for results in zip(*by_fold, strict=True)]


def _run_fold(
    plan: Plan,
    values: Sequence[Budget],
    path: PreparedPath | None,
    train: np.ndarray,
    test: np.ndarray,
    X: Any,
    y: np.ndarray,
    clusters: np.ndarray | None,
    **metadata: Any,
) -> tuple[PreparedPath | None, list[Result]]:
    data = Data(X, y, Metadata(**metadata), clusters)
    unseen = data.take(test)
    with held_warnings():  # what matters in these comes up again in the refit
        path = path or PreparedPath(plan.estimator, data.take(train), plan.subset)
        features = transformed(path.template, unseen.X, unseen.metadata)
        results = [
            _scored(path.whole(fair), features, unseen, plan.scoring, plan.subset.rule)
            for fair in path.fit(values)
        ]
    return path if plan.keeps_paths else None, results


def _scored(whole: Any, features: Any, test: Data, scoring: Scoring, rule: Rule) -> Result:
    """`features` is `test.X` after the transformers of the whole estimator."""
    model = last_step(whole)
    if is_fair(model):  # which then predicts once, and not for each of the three
        model = with_raw_scores(model, raw_scores(model, features))
    if only_predicts(scoring):
        whole = model
    return Result(
        score=score_of_whole(scoring, whole, features, test),
        loss=mean_loss(model, features, test.y, test.metadata.sample_weight),
        y_pred=scores_for_all_classes(model, features, test.metadata, rule),
    )


def score_of_whole(scoring: Scoring, whole: Any, features: Any, test: Data) -> float:
    if not only_predicts(scoring):  # and so may read the raw columns
        return score(scoring, whole, test.X, test.y, test.metadata)
    return score(scoring, last_step(whole), features, test.y, test.metadata)


def runs_in_this_process(n_jobs: int | None) -> bool:
    has_threads = getattr(get_active_backend()[0], "supports_sharedmem", False)
    return has_threads or effective_n_jobs(n_jobs) == 1


def _as_they_finish(n_jobs: int | None) -> Parallel:
    streams = get_active_backend()[0].supports_return_generator  # which not every backend does
    return Parallel(n_jobs, return_as="generator" if streams else "list")
