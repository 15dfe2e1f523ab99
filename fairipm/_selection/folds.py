"""Train candidates on each fold, and predict its validation rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from joblib.parallel import get_active_backend
from sklearn.base import BaseEstimator
from sklearn.utils.parallel import Parallel, delayed

from fairipm._base import Part, last_output_kept
from fairipm._selection.evaluator import Evaluator
from fairipm._selection.path import PreparedPath
from fairipm._selection.pipelines import last_step, transformed
from fairipm._selection.scoring import Scoring, mean_loss, score
from fairipm._selection.splits import Data, Split
from fairipm._types import Budget
from fairipm._warnings import held_warnings


class Result(NamedTuple):
    """One model on one fold's validation rows."""

    score: float
    loss: float
    y_pred: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a worker needs to run any fold."""

    estimator: BaseEstimator
    scoring: Scoring
    data: Data
    evaluator: Evaluator
    part: Part

    def run(
        self, split: Split, path: PreparedPath | None, values: Sequence[Budget], keep: bool
    ) -> tuple[PreparedPath | None, list[Result]]:
        test, results = self.data.take(split[1]), []
        # What matters in a fold's warnings comes up again in the refit.
        with held_warnings():
            if path is None:
                train = self.data.take(split[0])
                path = PreparedPath(
                    self.estimator, train.X, train.y, train.metadata, self.part, train.clusters
                )
            X = transformed(path.template, test.X, test.metadata)
            for fair in path.fit(values):
                whole = path.whole(fair)
                model = last_step(whole)
                with last_output_kept(fair):
                    # A callable scorer may read the raw columns. A named one needs none.
                    scored = (whole, test.X) if callable(self.scoring) else (model, X)
                    result = Result(
                        score(self.scoring, *scored, test.y, test.metadata),
                        mean_loss(model, X, test.y, test.metadata.sample_weight),
                        self.evaluator.respond(model, X, test.metadata),
                    )
                results.append(result)
        return path if keep else None, results


class Folds:
    def __init__(self, task: Task, splits: list[Split], n_jobs: int | None) -> None:
        self._task, self.splits, self._n_jobs = task, splits, n_jobs
        self._paths: list[PreparedPath | None] = [None] * len(splits)

    def run(self, values: Sequence[Budget], keep: bool) -> Iterator[list[Result]]:
        """Yield each fold's results. `keep` spends memory to make the next run start faster."""
        # Not every joblib backend can deliver folds as they finish.
        streams = get_active_backend()[0].supports_return_generator
        outcomes = Parallel(self._n_jobs, return_as="generator" if streams else "list")(
            delayed(self._task.run)(split, path, values, keep)
            for split, path in zip(self.splits, list(self._paths), strict=True)
        )
        for index, (path, results) in enumerate(outcomes):
            self._paths[index] = path
            yield results
