"""A fitted model's score and loss on some rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import check_scoring, d2_tweedie_score, make_scorer

from fairipm._data.metadata import Metadata
from fairipm._objective.losses import Deviance, Loss, regression_loss
from fairipm._wrappers import for_scorer
from fairipm.metrics._predictions import log_losses, read_regression, row_losses
from fairipm.metrics._responses import regression_loss_of

Scoring = str | Callable[..., float] | None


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


def mean_loss(model: BaseEstimator, X: Any, y: np.ndarray, sample_weight: Any) -> float:
    if is_classifier(model):
        losses = log_losses((model.predict_proba(X) * (model.classes_ == y[:, None])).sum(axis=1))
    else:
        predictions = read_regression(y.astype(float), model.predict(X))
        losses = row_losses(predictions, *regression_loss_of(model))
    return float(np.average(losses, weights=sample_weight))
