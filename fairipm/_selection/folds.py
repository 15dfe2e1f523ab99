"""Train values of λ on each fold, and predict its validation rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed

from fairipm._selection.gauge import Gauge
from fairipm._selection.path import PreparedPath
from fairipm._selection.pipelines import last_step, transformed
from fairipm._selection.scoring import mean_loss, score
from fairipm._selection.splits import Data
from fairipm._warnings import held_warnings


class Result(NamedTuple):
    """One model on one fold's validation rows."""

    score: float
    loss: float
    y_pred: np.ndarray


class Folds:
    def __init__(
        self,
        estimator: Any,
        scoring: Any,
        data: Data,
        gauge: Gauge,
        splits: list[tuple[np.ndarray, np.ndarray]],
        n_jobs: int | None,
    ) -> None:
        self.splits, self._n_jobs = splits, n_jobs
        self._task = estimator, scoring, data, gauge
        self._paths: list[PreparedPath | None] = [None] * len(splits)

    def run(self, fairness_weights: Sequence[float], keep: bool) -> Iterator[list[Result]]:
        """Yield each fold's results. `keep` spends memory to make the next run start faster."""
        # Not every joblib backend can deliver folds as they finish.
        streams = get_active_backend()[0].supports_return_generator
        outcomes = Parallel(self._n_jobs, return_as="generator" if streams else "list")(
            delayed(_run_fold)(*self._task, split, path, fairness_weights, keep)
            for split, path in zip(self.splits, list(self._paths), strict=True)
        )
        for index, (path, results) in enumerate(outcomes):
            self._paths[index] = path
            yield results


def _run_fold(
    estimator: Any,
    scoring: Any,
    data: Data,
    gauge: Gauge,
    split: tuple[np.ndarray, np.ndarray],
    path: PreparedPath | None,
    fairness_weights: Sequence[float],
    keep: bool,
) -> tuple[PreparedPath | None, list[Result]]:
    raw, y, metadata, _ = data.take(split[1])
    results = []
    # What matters in a fold's warnings comes up again in the refit, and is then about the result.
    with held_warnings():
        path = path or PreparedPath(estimator, *data.take(split[0])[:3])
        X = transformed(path.template, raw, metadata)
        for fair in path.fit(fairness_weights):
            whole = path.whole(fair)
            model = last_step(whole)
            # A callable scorer may read the raw columns. A named one can skip the transformers.
            scored = (whole, raw) if callable(scoring) else (model, X)
            results.append(
                Result(
                    score(scoring, *scored, y, metadata),
                    mean_loss(model, X, y, metadata.sample_weight),
                    gauge.respond(model, X, metadata),
                )
            )
    return path if keep else None, results
