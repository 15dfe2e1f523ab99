"""Split a search's rows, train candidates on each fold, and score them."""

import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib.parallel import get_active_backend
from sklearn import model_selection
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import check_scoring, d2_tweedie_score, make_scorer
from sklearn.model_selection import PredefinedSplit, check_cv
from sklearn.utils.parallel import Parallel

from fairipm._core import Budget
from fairipm._core.sklearn import for_scorer, innermost, last_step, transformed
from fairipm._core.warnings import held_warnings
from fairipm._data.groups import EncodedGroups
from fairipm._data.problem import Data, Metadata
from fairipm._estimators.base import SearchSubset
from fairipm._input.checks import check_count, count_rows, take_rows, with_class_weights
from fairipm._input.labels import positions_among
from fairipm._measure.models import regression_loss_of, respond
from fairipm._measure.predictions import log_losses, read_regression, row_losses
from fairipm._measure.rule import Rule
from fairipm._objective.losses import Deviance, Loss, regression_loss
from fairipm._selection.path import PreparedPath

Split = tuple[np.ndarray, np.ndarray]
Scoring = str | Callable[..., float] | None


def for_counted_rows(cv: Any, X: Any, data: Data, counted: np.ndarray | None) -> Any:
    """Return a `cv` for `data`, which holds only the rows of `X` at the positions `counted`.

    A splitter may rely on sizes or positions, so it splits all the rows, as in scikit-learn.
    """
    if counted is None or cv is None or isinstance(cv, Integral):
        return within(cv, len(data.y), np.arange(len(data.y)))
    n_rows = count_rows(X)
    if not _names_positions(cv):
        # A row of weight zero may lack a target or a cluster, so it borrows its neighbour's.
        neighbour = np.minimum(np.searchsorted(counted, np.arange(n_rows)), len(counted) - 1)
        cv = list(check_cv(cv).split(X, data.y[neighbour], take_rows(data.clusters, neighbour)))
    return within(cv, n_rows, counted)


def _names_positions(cv: Any) -> bool:
    return isinstance(cv, PredefinedSplit) or np.iterable(cv)


def within(cv: Any, n_rows: int, rows: np.ndarray) -> Any:
    """Return a `cv` for some of the rows, if the given one names positions among all of them."""
    if not _names_positions(cv):
        return cv
    among_rows = np.full(n_rows, -1)
    among_rows[rows] = np.arange(len(rows))
    parts = ((among_rows[train], among_rows[test]) for train, test in check_cv(cv).split())
    splits = [(train[train >= 0], test[test >= 0]) for train, test in parts]
    splits = [(train, test) for train, test in splits if len(train) and len(test)]
    if not splits:
        raise ValueError(
            "No split of cv has both training and validation rows, once those of weight zero and "
            "those held out to certify are left out. Give the splits more rows."
        )
    return splits


def runs_forward(cv: Any, data: Data) -> bool:
    """Tell whether every split validates on later rows than it trains on, as a time series' do."""
    if cv is None or isinstance(cv, Integral):
        return False
    splits = check_cv(cv).split(data.X, data.y, data.clusters)
    return all(np.max(train) < np.min(test) for train, test in splits)


def make_splits(
    cv: Any, data: Data, encoded: EncodedGroups, *, by_class: bool, seed: int
) -> list[Split]:
    """Return the positions of each fold's training and validation rows."""
    positions = np.arange(len(data.y))
    if cv is not None and not isinstance(cv, Integral):
        splits = check_cv(cv).split(data.X, data.y, data.clusters)
        return [(positions[train], positions[test]) for train, test in splits]  # masks too
    n_splits = 5 if cv is None else cv
    check_count("cv", n_splits, low=2)
    # Class first, so that a rare class is spread over the folds too.
    key = pd.factorize(data.y, sort=True)[0] if by_class else np.zeros(len(data.y), dtype=int)
    for attribute in encoded.attributes:
        if len(attribute.labels) * (key.max() + 1) < 10_000:
            key = pd.factorize(key * (len(attribute.labels) + 1) + attribute.codes, sort=True)[0]
    clusters = None
    if data.clusters is not None:
        # Shuffled by renaming, since the splitter's own shuffle loses stratification before 1.8.
        codes, names = pd.factorize(data.clusters)
        clusters = np.random.default_rng(seed).permutation(len(names))[codes]
        splitter = model_selection.StratifiedGroupKFold(n_splits)
    else:
        is_tiny = np.bincount(key).max() < n_splits
        kind = model_selection.KFold if is_tiny else model_selection.StratifiedKFold
        splitter = kind(n_splits, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        # scikit-learn would call a small cell a class of y. Training names it properly.
        warnings.filterwarnings("ignore", "The least populated class")
        return list(splitter.split(positions, key, clusters))


def score(scoring: Scoring, model: BaseEstimator, X: Any, y: Any, metadata: Metadata) -> float:
    """By default the model's own score, or under a log link the share of deviance explained."""
    if scoring is None and isinstance(loss := _loss(model), Deviance):
        scoring = make_scorer(d2_tweedie_score, power=loss.power)
    scorer = check_scoring(model, scoring)
    return float(scorer(model, X, y, **for_scorer(scorer, metadata.given())))


def score_name(scoring: Scoring, model: BaseEstimator) -> str:
    if scoring is not None:
        return scoring if isinstance(scoring, str) else "score"
    if is_classifier(model):
        return "accuracy"
    return "deviance explained (D²)" if isinstance(_loss(model), Deviance) else "R²"


def _loss(model: BaseEstimator) -> Loss:
    return regression_loss(*regression_loss_of(model))


def scores_for_all_classes(model: BaseEstimator, X: Any, metadata: Metadata, rule: Rule) -> Any:
    """Return what the rule measures, with 0 for a class that the model's training rows lacked."""
    y_pred, classes = np.asarray(respond(model, X, rule, metadata)), rule.classes or []
    if not is_classifier(model) or y_pred.ndim == 1:
        return y_pred
    filled = np.zeros((len(y_pred), len(classes)))
    filled[:, positions_among(model.classes_.tolist(), classes)] = y_pred
    return filled


def mean_loss(model: BaseEstimator, X: Any, y: np.ndarray, weights: Any) -> float:
    if not is_classifier(model):
        predictions = read_regression(y.astype(float), model.predict(X))
        losses = row_losses(predictions, *regression_loss_of(model))
        return float(np.average(losses, weights=weights))
    is_true = model.classes_ == y[:, None]
    losses = log_losses((model.predict_proba(X) * is_true).sum(axis=1))
    by_class, classes = innermost(model).class_weight, model.classes_.tolist()
    weights = with_class_weights(by_class, classes, is_true.argmax(axis=1), weights)
    return float(np.average(losses, weights=weights))


class Result(NamedTuple):
    """One model on one fold's validation rows."""

    score: float
    loss: float
    y_pred: np.ndarray


class Fold(NamedTuple):
    """What a worker needs to train and score candidates on one split."""

    estimator: BaseEstimator
    scoring: Scoring
    data: Data
    subset: SearchSubset
    split: Split
    path: PreparedPath | None = None

    def run(self, values: Sequence[Budget], keep: bool) -> tuple[PreparedPath | None, list[Result]]:
        (train, rows), results = self.split, []
        test = self.data.take(rows)
        # What matters in a fold's warnings comes up again in the refit.
        with held_warnings():
            path = self.path or PreparedPath(self.estimator, self.data.take(train), self.subset)
            X = transformed(path.template, test.X, test.metadata)
            for fair in path.fit(values):
                whole = path.whole(fair)
                model = last_step(whole)
                # A callable scorer may read the raw columns. A named one needs none.
                scored = (whole, test.X) if callable(self.scoring) else (model, X)
                result = Result(
                    score(self.scoring, *scored, test.y, test.metadata),
                    mean_loss(model, X, test.y, test.metadata.sample_weight),
                    scores_for_all_classes(model, X, test.metadata, self.subset.rule),
                )
                results.append(result)
        return path if keep else None, results


def as_they_finish(n_jobs: int | None) -> Parallel:
    streams = get_active_backend()[0].supports_return_generator  # which not every backend does
    return Parallel(n_jobs, return_as="generator" if streams else "list")
