"""Train a search's candidates, and score each on rows that it has not seen."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from joblib import effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn.base import BaseEstimator
from sklearn.utils.parallel import Parallel, delayed

from fairipm._core import Budget
from fairipm._core.progress import Tick
from fairipm._core.sklearn import last_step, only_predicts, transformed
from fairipm._core.state import is_fair
from fairipm._core.warnings import held_warnings
from fairipm._data.problem import Data, Metadata
from fairipm._estimators.base import SearchSubset, raw_scores, with_raw_scores
from fairipm._measure.rule import Rule
from fairipm._selection.folds import Split
from fairipm._selection.path import PreparedPipeline
from fairipm._selection.scoring import Scoring, mean_loss, score, scores_for_all_classes
from fairipm._train import SelfCheck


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


# One candidate's result on each fold, and its refit if validating it took one.
Validation = tuple[Sequence[Result], Refit | None]


def refit(prepared: PreparedPipeline, value: Budget) -> Refit:
    """Fit one candidate on all the training rows, and hold back its warnings."""
    with held_warnings() as messages:
        (fair,) = prepared.fit([value])
    return Refit(fair, vars(fair).pop("_self_check"), messages)


class OwnFolds:
    """A fit to a budget has cross-validated itself, so it is both a candidate and its refit."""

    def __init__(
        self, prepared: PreparedPipeline, data: Data, scoring: Scoring, rule: Rule
    ) -> None:
        assert prepared.folds is not None
        self._prepared = prepared
        self._data = data
        self._scoring = scoring
        self._rule = rule
        folds = prepared.folds
        self.validation_rows = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]

    def validate(self, values: Sequence[Budget], tick: Tick) -> list[Validation]:
        """Return each value's results on the folds, and its refit."""
        validations: list[Validation] = []
        for value in values:
            fitted = refit(self._prepared, value)
            results = [self._result(fitted, rows) for rows in self.validation_rows]
            validations.append((results, fitted))
            tick(1 / len(values))
        return validations

    def _result(self, fitted: Refit, rows: np.ndarray) -> Result:
        """Score a fold's rows by the raw output of the fit's copy that had not seen them."""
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
    # Whether to spend memory on each fold's prepared rows, so that its next round is faster.
    keeps_prepared: bool


class OuterFolds:
    """Fits each candidate on each split, as scikit-learn's searches do."""

    def __init__(self, plan: Plan, data: Data, splits: list[Split], n_jobs: int | None) -> None:
        self._plan = plan
        self._data = data
        self._splits = splits
        self._n_jobs = n_jobs
        self.validation_rows = [test for _, test in splits]
        self._prepared: list[PreparedPipeline | None] = [None] * len(splits)

    def validate(self, values: Sequence[Budget], tick: Tick) -> list[Validation]:
        """Return each value's results on the folds. No value has a refit yet."""
        X, y, metadata, clusters = self._data
        # Each array is an argument of its own, since those are what joblib maps or scatters.
        arrays = metadata.given()
        tasks = [
            delayed(_run_fold)(self._plan, values, prepared, train, test, X, y, clusters, **arrays)
            for prepared, (train, test) in zip(self._prepared, self._splits, strict=True)
        ]
        by_fold = []
        parallel = _parallel(self._n_jobs)
        for fold, (prepared, results) in enumerate(parallel(tasks)):
            self._prepared[fold] = prepared
            by_fold.append(results)
            tick(1 / len(tasks))
        return [(results, None) for results in zip(*by_fold, strict=True)]


def _run_fold(
    plan: Plan,
    values: Sequence[Budget],
    prepared: PreparedPipeline | None,
    train: np.ndarray,
    test: np.ndarray,
    X: Any,
    y: np.ndarray,
    clusters: np.ndarray | None,
    **metadata: Any,
) -> tuple[PreparedPipeline | None, list[Result]]:
    """Return the fold's prepared pipeline, if the plan keeps it, and each value's result."""
    data = Data(X, y, Metadata(**metadata), clusters)
    unseen = data.take(test)
    with held_warnings():  # what matters in these comes up again in the refit
        if prepared is None:
            prepared = PreparedPipeline(plan.estimator, data.take(train), plan.subset)
        features = transformed(prepared.template, unseen.X, unseen.metadata)
        results = [
            _scored(prepared.whole(fair), features, unseen, plan.scoring, plan.subset.rule)
            for fair in prepared.fit(values)
        ]
    if plan.keeps_prepared:
        return prepared, results
    return None, results


def _scored(whole: Any, features: Any, test: Data, scoring: Scoring, rule: Rule) -> Result:
    """Return a model's result on a fold. `features` is `test.X` after its transformers."""
    model = last_step(whole)
    if is_fair(model):  # it then predicts once, and not for each field of the result
        model = with_raw_scores(model, raw_scores(model, features))
    if only_predicts(scoring):
        whole = model
    return Result(
        score=score_of_whole(scoring, whole, features, test),
        loss=mean_loss(model, features, test.y, test.metadata.sample_weight),
        y_pred=scores_for_all_classes(model, features, test.metadata, rule),
    )


def score_of_whole(scoring: Scoring, whole: Any, features: Any, test: Data) -> float:
    """Return the score on `test`, from its transformed `features` where that is safe."""
    if not only_predicts(scoring):  # such a scorer may read the raw columns
        return score(scoring, whole, test.X, test.y, test.metadata)
    return score(scoring, last_step(whole), features, test.y, test.metadata)


def runs_in_this_process(n_jobs: int | None) -> bool:
    """Tell whether joblib would run the folds without copying them to other processes."""
    backend, _ = get_active_backend()
    has_threads = getattr(backend, "supports_sharedmem", False)
    return has_threads or effective_n_jobs(n_jobs) == 1


def _parallel(n_jobs: int | None) -> Parallel:
    """Return a `Parallel` that yields each result when it is ready, if the backend can."""
    backend, _ = get_active_backend()
    return Parallel(n_jobs, return_as="generator" if backend.supports_return_generator else "list")
