"""Measures of accuracy, each with every row's influence, from which a change gets its interval."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fairipm._measure.predictions import Predictions, read_regression, row_losses
from fairipm._measure.rule import Rule
from fairipm._objective.losses import has_log_link
from fairipm.audit._outputs import Outputs
from fairipm.metrics._contrasts import Accuracy, auc

# A measure takes some rows, and their shares, which sum to 1.
Measure = Callable[[np.ndarray, np.ndarray], Accuracy]
# `row_losses` asks for a power, although only the Tweedie loss reads it.
_UNUSED_POWER = 1.5


def measures_of(outputs: Outputs, rule: Rule) -> dict[str, Measure]:
    """Return the measures that suit these outputs, the most telling first."""
    predictions = outputs.scores.predictions
    if predictions.target is None:
        return {}
    measures: dict[str, Measure] = {}
    if predictions.classes is None:
        if has_log_link(rule.loss) and predictions.scores.min() > 0:
            measures["d2"] = partial(_explained, predictions, rule.loss, rule.power)
        measures["r2"] = partial(_explained, predictions, "squared_error", rule.power)
        measures["mae"] = partial(_mean, np.abs(predictions.scores[:, 0] - predictions.target))
        return measures
    if len(predictions.classes) == 2 and not predictions.hard:
        truth = predictions.truth_of(predictions.positive)
        measures["auc"] = lambda rows, shares: auc(predictions.scores[rows, 0], truth[rows], shares)
    if predictions.estimates_target:
        measures["log_loss"] = partial(_mean, row_losses(predictions, "log_loss", _UNUSED_POWER))
    decided = outputs.decisions_or_scores.predictions
    if decided.hard:
        measures["accuracy"] = partial(_mean, 1 - row_losses(decided, "zero_one", _UNUSED_POWER))
    return measures


def is_higher_better(measure: str, rule: Rule) -> bool:
    if measure == "positives_among_selected":
        return rule.favorable == "high"
    return measure not in ("log_loss", "mae")


def positives_among_selected(
    truth: np.ndarray, selected: np.ndarray, rows: np.ndarray, shares: np.ndarray
) -> Accuracy:
    """Return the share of the selected rows that are in the positive class, such as defaults."""
    shares = shares * selected[rows]
    if shares.sum() > 0:
        return _mean(truth, rows, shares / shares.sum())
    return Accuracy(np.nan, np.zeros(len(rows)))


def _mean(values: np.ndarray, rows: np.ndarray, shares: np.ndarray) -> Accuracy:
    value = shares @ values[rows]
    return Accuracy(value, shares * (values[rows] - value))


def _explained(
    predictions: Predictions, loss: str, power: float, rows: np.ndarray, shares: np.ndarray
) -> Accuracy:
    """Return the share of the best constant's loss that the predictions remove."""
    assert predictions.target is not None
    target = predictions.target[rows]
    mean = shares @ target
    if np.ptp(target) == 0 or (has_log_link(loss) and mean <= 0):
        return Accuracy(np.nan, np.zeros(len(rows)))
    of_model = row_losses(read_regression(target, predictions.scores[rows, 0]), loss, power)
    of_constant = row_losses(read_regression(target, np.full(len(rows), mean)), loss, power)
    unexplained = (shares @ of_model) / (shares @ of_constant)
    influence = -shares * (of_model - unexplained * of_constant) / (shares @ of_constant)
    return Accuracy(1 - unexplained, influence)
