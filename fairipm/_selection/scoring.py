"""A model's score, its loss, and the predictions that a search's rule measures."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import check_scoring, d2_tweedie_score, make_scorer

from fairipm._core.sklearn import for_scorer, innermost
from fairipm._data.problem import Metadata
from fairipm._input.labels import positions_among
from fairipm._input.weights import with_class_weights
from fairipm._measure.models import regression_loss_of, respond
from fairipm._measure.predictions import log_losses, read_regression, row_losses
from fairipm._measure.rule import Rule
from fairipm._objective.losses import Deviance, Loss, regression_loss

Scoring = str | Callable[..., float] | None


def score(scoring: Scoring, model: BaseEstimator, X: Any, y: Any, metadata: Metadata) -> float:
    """Return the score: by default the model's own, or under a log link the deviance explained."""
    if scoring is None:
        loss = _loss(model)
        if isinstance(loss, Deviance):
            scoring = make_scorer(d2_tweedie_score, power=loss.power)
    scorer = check_scoring(model, scoring)
    return float(scorer(model, X, y, **for_scorer(scorer, metadata.given())))


def score_name(scoring: Scoring, model: BaseEstimator) -> str:
    """Say in words what `score` returns."""
    if scoring is not None:
        return scoring if isinstance(scoring, str) else "score"
    if is_classifier(model):
        return "accuracy"
    return "deviance explained (D²)" if isinstance(_loss(model), Deviance) else "R²"


def _loss(model: BaseEstimator) -> Loss:
    return regression_loss(*regression_loss_of(model))


def scores_for_all_classes(model: BaseEstimator, X: Any, metadata: Metadata, rule: Rule) -> Any:
    """Return what the rule measures, with 0 for a class that the model's training rows lacked."""
    y_pred = np.asarray(respond(model, X, rule, metadata))
    if not is_classifier(model) or y_pred.ndim == 1:
        return y_pred
    classes = rule.classes or []
    filled = np.zeros((len(y_pred), len(classes)))
    filled[:, positions_among(model.classes_.tolist(), classes)] = y_pred
    return filled


def mean_loss(model: BaseEstimator, X: Any, y: np.ndarray, weights: Any) -> float:
    """Return the weighted mean of the loss that the model was trained on."""
    if not is_classifier(model):
        predictions = read_regression(y.astype(float), model.predict(X))
        losses = row_losses(predictions, *regression_loss_of(model))
        return float(np.average(losses, weights=weights))
    is_true = model.classes_ == y[:, None]
    losses = log_losses((model.predict_proba(X) * is_true).sum(axis=1))
    class_weight = innermost(model).class_weight
    classes = model.classes_.tolist()
    weights = with_class_weights(class_weight, classes, is_true.argmax(axis=1), weights)
    return float(np.average(losses, weights=weights))
