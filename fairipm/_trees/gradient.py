"""The objective's derivatives in each row's raw output, on the scale that LightGBM expects."""

from typing import NamedTuple

import numpy as np

from fairipm._objective import Objective
from fairipm._objective.penalty import Penalty


class Point(NamedTuple):
    """The objective at some raw output. Arrays have the shape (outputs, rows).

    Derivatives are multiplied by `rows / loss.multiple`. The loss's are then those of each row's
    negative log-likelihood, so that `l2_regularization` means what it does in scikit-learn.
    """

    raw: np.ndarray
    loss: float
    penalty: float
    loss_gradient: np.ndarray
    penalty_gradient: np.ndarray | float
    hessian: np.ndarray  # of the loss alone

    def gradient(self, fairness_weight: float) -> np.ndarray:
        if not fairness_weight:
            return self.loss_gradient
        return self.loss_gradient + fairness_weight * self.penalty_gradient


class Gradient(NamedTuple):
    objective: Objective
    target: np.ndarray
    weights: np.ndarray | None  # of mean 1
    penalty: Penalty | None

    def at(self, raw: np.ndarray) -> Point:
        loss = self.objective.loss
        with np.errstate(over="ignore", invalid="ignore"):
            scores, row_losses, first, second = loss.expand(raw, self.target)
            mean_loss = float(
                (row_losses if self.weights is None else row_losses * self.weights).mean()
            )
        if not mean_loss < 1e15:
            raise ValueError(
                "Training diverged: the loss has grown without bound. Lower learning_rate or "
                "fairness_weight."
            )
        penalty = 0.0
        slopes: np.ndarray | float = 0.0
        if self.penalty is not None:
            scale = len(self.target) / loss.multiple
            if self.objective.penalise_loss:
                penalty, in_losses = self.penalty(row_losses[None], scale)
                slopes = in_losses * first
            else:
                penalty, in_scores = self.penalty(scores, scale)
                slopes = loss.pull_back(scores, in_scores)
        if self.weights is not None or loss.multiple != 1:
            factor = (1.0 if self.weights is None else self.weights) / loss.multiple
            first, second = first * factor, second * factor
        first = first.astype(raw.dtype, copy=False)
        second = second.astype(raw.dtype, copy=False)
        return Point(raw, mean_loss, penalty, first, slopes, second)
