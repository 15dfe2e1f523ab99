"""Cross-validation: split, fit each fold, and measure unfairness and its noise over the folds."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import KFold, StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.utils import _safe_indexing, indexable

from fairipm._data.checks import (
    check_alignment,
    check_count,
    check_length,
    check_values,
    check_weights,
)
from fairipm._data.groups import Groups, encode_groups, label_array
from fairipm._selection.path import fit_path, transformed, with_final_step
from fairipm.metrics._comparison import Comparison, unfairness
from fairipm.metrics._measures import Measure
from fairipm.metrics._resampling import Resampler, noise_floor
from fairipm.metrics._scorers import FairnessScorer, final_step, respond, warn_of_absent_groups

_N_RESAMPLES = 200


class Data(NamedTuple):
    X: Any
    y: np.ndarray
    groups: Groups
    weights: np.ndarray | None

    @classmethod
    def checked(cls, X: Any, y: Any, sensitive_features: Any, sample_weight: Any) -> "Data":
        """Validate all rows at once, since a fold no longer shows a wrong length or order."""
        check_alignment(
            X=X, y=y, sensitive_features=sensitive_features, sample_weight=sample_weight
        )
        (X,) = indexable(X)
        y = check_values("y", y)
        check_length("y", len(y), X.shape[0] if hasattr(X, "shape") else len(X))
        weights = None
        if check_weights(sample_weight, len(y)) is not None:
            weights = check_values("sample_weight", sample_weight)  # in the caller's own units
        return cls(X, y, encode_groups(sensitive_features, len(y)), weights)

    def metadata(self, rows: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray | None]:
        """Return the target, the sensitive features and the weights of some rows."""
        labels = pd.Index(label_array(self.groups.labels), tupleize_cols=False)
        groups = pd.Categorical.from_codes(self.groups.codes[rows], labels)
        return self.y[rows], groups, None if self.weights is None else self.weights[rows]


class Fold(NamedTuple):
    rows: np.ndarray
    scores: list[float]  # one for each λ, like the predictions
    predictions: list[np.ndarray]
    described: dict[str, Any]


def make_splits(cv: Any, data: Data, groups: Any, classify: bool) -> list[tuple[Any, Any]]:
    if cv is not None and not isinstance(cv, Integral):
        return list(check_cv(cv).split(data.X, data.y, groups))
    n_splits = 5 if cv is None else cv
    check_count("cv", n_splits, low=2)
    key = data.groups.codes
    if classify:  # class first, so that a rare class is spread over the folds too
        key = pd.factorize(data.y, sort=True)[0] * len(data.groups.labels) + key
    kind = StratifiedKFold if groups is None else StratifiedGroupKFold
    if np.bincount(key).max() < n_splits and groups is None:
        kind = KFold
    with warnings.catch_warnings():
        # scikit-learn would call a small cell a class of y. Training names it properly.
        warnings.filterwarnings("ignore", "The least populated class")
        return list(kind(n_splits, shuffle=True, random_state=0).split(data.X, key, groups))


def score_model(scoring: Any, model: Any, X: Any, y: Any, sample_weight: Any) -> float:
    """Score a fair estimator or pipeline, with weights whether or not they were requested."""
    if scoring is None or isinstance(scoring, str):
        model, X = final_step(model), transformed(model, X)
    weights = {} if sample_weight is None else {"sample_weight": sample_weight}
    return float(check_scoring(model, scoring)(model, X, y, **weights))


def fit_fold(
    estimator: Any,
    weights: Sequence[float],
    scoring: Any,
    response_method: str,
    data: Data,
    train: np.ndarray,
    test: np.ndarray,
) -> Fold:
    train, test = (np.arange(len(data.y))[rows] for rows in (train, test))  # masks too
    template, run = fit_path(
        estimator, _safe_indexing(data.X, train), *data.metadata(train), weights
    )
    raw = _safe_indexing(data.X, test)
    X, (y, _, sample_weight) = transformed(template, raw), data.metadata(test)
    scores, predictions = [], []
    for model in run.estimators():
        # A callable scorer may read the raw columns. A named one can skip the transformers.
        scored = (with_final_step(template, model), raw) if callable(scoring) else (model, X)
        scores.append(score_model(scoring, *scored, y, sample_weight))
        y_pred, described = respond(model, X, response_method)
        predictions.append(y_pred)
    return Fold(test, scores, predictions, described)


class OutOfFold:
    """Each λ's validation predictions, pooled over the folds."""

    def __init__(self, folds: list[Fold], data: Data, scorer: FairnessScorer, final: Any) -> None:
        self._folds, self._data, self._scorer = folds, data, scorer
        self._rows = np.concatenate([fold.rows for fold in folds])
        names = "criterion", "n_strata"
        self._defaults = {name: getattr(final, name) for name in names if hasattr(final, name)}
        self._defaults.update(folds[0].described)
        if "labels" in self._defaults:
            self._defaults["labels"] = np.unique(data.y)
        labels = data.groups.labels
        warn_of_absent_groups(labels, [labels[g] for g in np.unique(data.groups.codes[self._rows])])

    def unfairness(self, index: int) -> float:
        pooled = unfairness(*self._compare(index, slice(None)))
        if not _are_offset([fold.predictions[index] for fold in self._folds]):
            return pooled
        by_fold, stops = [], np.cumsum([len(fold.rows) for fold in self._folds])
        for rows in np.split(np.arange(len(self._rows)), stops[:-1]):
            with suppress(ValueError):  # a fold with no two groups to compare
                by_fold.append(unfairness(*self._compare(index, rows)))
        return max(pooled, float(np.mean(by_fold or [0])))

    def noise_floor(self, index: int) -> float:
        return noise_floor(self._resampler(index).permuted(_N_RESAMPLES)).item()

    def standard_error(self, index: int) -> float:
        return float(self._resampler(index).bootstrapped(_N_RESAMPLES, centred=False).std())

    def _resampler(self, index: int) -> Resampler:
        # A row that is validated in several splits is still one observation.
        _, once = np.unique(self._rows, return_index=True)
        comparison, measure = self._compare(index, once)
        return Resampler(comparison, [measure], np.random.default_rng(0))

    def _compare(self, index: int, subset: Any) -> tuple[Comparison, Measure]:
        y_pred = np.concatenate([self._all_classes(fold, index) for fold in self._folds])
        y, groups, weights = self._data.metadata(self._rows[subset])
        return self._scorer._compare(y, y_pred[subset], groups, weights, self._defaults)

    def _all_classes(self, fold: Fold, index: int) -> np.ndarray:
        """Give probability 0 to a class that a fold's training rows lacked."""
        y_pred = fold.predictions[index]
        if y_pred.ndim == 1:
            return y_pred
        labels = self._defaults["labels"]
        filled = np.zeros((len(y_pred), len(labels)))
        filled[:, np.searchsorted(labels, fold.described["labels"])] = y_pred
        return filled


def _are_offset(predictions: list[np.ndarray]) -> bool:
    """Tell whether the folds' scores lie apart, compared with their spread.

    Nearly constant models do. Pooling them would blur a gap that every one of them has.
    """
    if predictions[0].dtype.kind != "f" or min(map(len, predictions)) < 30:
        return False
    columns = [scores.reshape(len(scores), -1)[:, -1] for scores in predictions]
    between = np.var([scores.mean() for scores in columns])
    # Sampling alone gives the means a variance of 1 / n of the scores'.
    return bool(between > np.mean([scores.var() * (0.05 + 4 / len(scores)) for scores in columns]))


def mean_fold_noise_floor(
    search: Any, scorer: FairnessScorer, X: Any, y: Any, sensitive_features: Any, groups: Any
) -> float:
    """Return the noise floor of a scikit-learn search's unfairness, which is a mean over folds."""
    data = Data.checked(X, y, scorer._groups(X, sensitive_features), None)
    y_pred, described = respond(search.best_estimator_, X, scorer.response_method)
    splitter = check_cv(search.cv, data.y, classifier=is_classifier(search))
    rng, draws = np.random.default_rng(0), []
    for _, test in splitter.split(data.X, data.y, groups):
        y_true, sensitive, _ = data.metadata(test)
        comparison, measure = scorer._compare(y_true, y_pred[test], sensitive, None, described)
        draws.append(Resampler(comparison, [measure], rng).permuted(_N_RESAMPLES))
    return noise_floor(np.mean(draws, axis=0)).item()
