"""A fitted model's score and loss on some rows."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, d2_tweedie_score, make_scorer

from fairipm._data.problem import Metadata
from fairipm._objective.losses import Deviance, Loss, regression_loss
from fairipm._wrappers import for_scorer
from fairipm.metrics._predictions import read_regression, row_losses
from fairipm.metrics._responses import regression_loss_of


def score(scoring: Any, model: Any, X: Any, y: Any, metadata: Metadata) -> float:
    """By default the model's own score, or under a log link the share of deviance explained."""
    if scoring is None and isinstance(loss := _loss(model), Deviance):
        scoring = make_scorer(d2_tweedie_score, power=loss.power)
    scorer = check_scoring(model, scoring)
    return float(scorer(model, X, y, **for_scorer(scorer, metadata.given())))


def score_name(scoring: Any, model: Any) -> str:
    if scoring is not None:
        return scoring if isinstance(scoring, str) else "score"
    if is_classifier(model):
        return "accuracy"
    return "deviance explained (D²)" if isinstance(_loss(model), Deviance) else "R²"


def _loss(model: Any) -> Loss:
    return regression_loss(*regression_loss_of(model))


def mean_loss(model: Any, X: Any, y: np.ndarray, sample_weight: np.ndarray | None) -> float:
    if is_classifier(model):
        of_truth = (model.predict_proba(X) * (model.classes_ == y[:, None])).sum(axis=1)
        losses = -np.log(np.maximum(of_truth, np.finfo(float).eps))
    else:
        predictions = read_regression(y.astype(float), model.predict(X))
        losses = row_losses(predictions, *regression_loss_of(model))
    return float(np.average(losses, weights=sample_weight))
