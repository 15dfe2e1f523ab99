"""Measures of how well scores predict, each with every row's part in its sampling error."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fairipm._objective.losses import has_log_link
from fairipm.metrics._predictions import Predictions, read_regression, row_losses
from fairipm.metrics._specification import Specification


class Measured(NamedTuple):
    value: float
    influence: np.ndarray


# Takes some rows, and their shares, which sum to 1.
Accuracy = Callable[[np.ndarray, np.ndarray], Measured]


def accuracies(
    predictions: Predictions, decided: Predictions | None, specification: Specification
) -> dict[str, Accuracy]:
    """Return the measures that suit these predictions, the most telling first."""
    target, measures = predictions.target, {}
    if target is None:
        return {}
    if predictions.classes is None:
        for name, loss in ("d2", specification.loss), ("r2", "squared_error"):
            if name == "r2" or (has_log_link(loss) and predictions.scores.min() > 0):
                measures[name] = partial(_explained, predictions, loss, specification.power)
        return {**measures, "mae": partial(_mean, np.abs(predictions.scores[:, 0] - target))}
    if len(predictions.classes) == 2 and not predictions.hard:
        truth = predictions.truth_of(predictions.positive)
        measures["auc"] = partial(_auc, predictions.scores[:, 0], truth)
    if predictions.estimates_target:
        measures["log_loss"] = partial(_mean, row_losses(predictions, "log_loss", 1.5))
    if (labels := predictions if predictions.hard else decided) is not None:
        measures["accuracy"] = partial(_mean, 1 - row_losses(labels, "zero_one", 1.5))
    return dict(measures)


def among_selected(
    truth: np.ndarray, selected: np.ndarray, rows: np.ndarray, shares: np.ndarray
) -> Measured:
    """Return the share of the selected rows that are in the positive class, such as defaults."""
    shares = shares * selected[rows]
    if not shares.sum() > 0:
        return Measured(np.nan, np.zeros(len(rows)))
    return _mean(truth, rows, shares / shares.sum())


def _mean(values: np.ndarray, rows: np.ndarray, shares: np.ndarray) -> Measured:
    value = shares @ values[rows]
    return Measured(value, shares * (values[rows] - value))


def _explained(
    predictions: Predictions, loss: str, power: float, rows: np.ndarray, shares: np.ndarray
) -> Measured:
    """Return the share of the best constant's loss that the predictions remove."""
    assert predictions.target is not None
    target = predictions.target[rows]
    if not np.ptp(target) or (has_log_link(loss) and shares @ target <= 0):
        return Measured(np.nan, np.zeros(len(rows)))
    own, constant = (
        row_losses(read_regression(target, scores), loss, power)
        for scores in (predictions.scores[rows, 0], np.full(len(rows), shares @ target))
    )
    left = (shares @ own) / (shares @ constant)
    return Measured(1 - left, -shares * (own - left * constant) / (shares @ constant))


def _auc(scores: np.ndarray, truth: np.ndarray, rows: np.ndarray, shares: np.ndarray) -> Measured:
    """A row's part is its *placement* among the other class, as in DeLong's test."""
    truth, index = truth[rows], np.unique(scores[rows], return_inverse=True)[1]
    positives, negatives = shares * truth, shares * ~truth
    if not (positives.sum() > 0 and negatives.sum() > 0):
        return Measured(np.nan, np.zeros(len(rows)))
    positives, negatives = positives / positives.sum(), negatives / negatives.sum()
    ahead, behind = np.bincount(index, positives), np.bincount(index, negatives)
    beats, is_beaten = np.cumsum(behind) - behind / 2, 1 - np.cumsum(ahead) + ahead / 2
    value = float(ahead @ beats)
    return Measured(
        value, positives * (beats[index] - value) + negatives * (is_beaten[index] - value)
    )
