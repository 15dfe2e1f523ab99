"""Read a baseline's outputs, which need not be of the audited model's kind or scale."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special

from fairipm._input.checks import check_values, runs_against
from fairipm._input.containers import to_pandas
from fairipm._input.labels import spelled_as
from fairipm._measure.comparison import Comparison
from fairipm._measure.predictions import Predictions, is_numeric, use_container_hints
from fairipm._measure.rule import Rule
from fairipm.audit._evidence import Evidence
from fairipm.audit._outputs import Outputs

# Models of different samples or years differ by less, and a weight on a class by more.
_MOST_ODDS_APART = 1.5
# Chances and rates are kept this far from 0 and 1, so that a shift within these bounds exists.
_LEAST_CHANCE = 1e-6
_LEAST_RATE = 1e-9
_LARGEST_SHIFT = 40
# Predictions of an outcome can miss its mean by chance, by their own spread and by this share.
_STANDARD_ERRORS = 3
_SHARE_OF_MEAN = 0.1
# They can be spread this many times as widely as the outcome.
_MOST_SPREAD = 2


class Reading(NamedTuple):
    """A baseline's outputs, and how they relate to the audited model's."""

    outputs: Outputs
    are_decisions: bool
    is_same_scale: bool


def read_baseline(
    model: Outputs, scores: Any, decisions: Any, evidence: Evidence, own_rule: Rule | None
) -> Reading:
    """Read the baseline under the model's rule, unless it has a cut-off in a rule of its own."""
    rule = model.rule if own_rule is None else own_rule
    shares_threshold = own_rule is None and rule.fixed_threshold is not None
    new = model.scores.predictions

    ranks = _ranks_of_bands(scores, evidence, rule)
    if ranks is not None:
        if shares_threshold:
            raise ValueError(
                "The baseline's bands have only an order, so no threshold can be shared with them. "
                "Use selection_rate, or pass the baseline's decisions."
            )
        scores = ranks
    values = check_values("baseline", scores)
    if values.ndim == 1 and not is_numeric(values):
        values = spelled_as(values, new.classes or [])

    are_decisions = _are_decisions(values, new)
    if are_decisions:
        scores, rule = _as_decisions(values, new, rule)
    else:
        rule = _rule_for_scores(values, new, rule, has_decisions=decisions is not None)
        if values.ndim == 1 and is_numeric(values):
            # This must come before `Outputs`, which may take them for the other class's scores.
            _check_direction(new, values, evidence)
    try:
        outputs = Outputs(scores, decisions, evidence, rule)
    except ValueError as error:
        advice = " Or use selection_rate." if shares_threshold else ""
        raise ValueError(f"The baseline cannot be read like y_pred. {error}{advice}") from None
    old = outputs.scores.predictions
    _check_direction(new, old.scores_of(new.positive), evidence)

    if are_decisions or new.hard or old.hard or ranks is not None:
        is_same_scale = new.hard and old.hard
    else:
        is_same_scale = _is_on_scale(new, evidence) and _is_on_scale(old, evidence)
    if shares_threshold and not (is_same_scale or are_decisions):
        raise ValueError(
            f"The baseline's scores run from {old.scores.min():.3g} to {old.scores.max():.3g}, "
            f"and the model's from {new.scores.min():.3g} to {new.scores.max():.3g}, and "
            "nothing shows that one threshold serves both. Use selection_rate, which gives "
            "each its own cut-off, or pass the baseline's decisions, with 1 for a high score."
        )
    if is_same_scale and _are_odds_apart(outputs.scores, model.scores, evidence):
        is_same_scale = False
    return Reading(outputs, are_decisions, is_same_scale)


def _ranks_of_bands(scores: Any, evidence: Evidence, rule: Rule) -> np.ndarray | None:
    """Return each row's rank if the scores are ordered bands, such as grades."""
    if not isinstance(getattr(to_pandas(scores), "dtype", None), pd.CategoricalDtype):
        return None
    ranks = use_container_hints(evidence.y_true, scores, rule.but(labels=None))[1]
    if not isinstance(ranks, np.ndarray):
        return None
    return ranks + 0.5  # Whole ranks could pass for classes.


def _are_decisions(values: np.ndarray, new: Predictions) -> bool:
    """Tell whether the values are one column of 0 and 1, or of the model's classes."""
    if values.ndim != 1:
        return False
    distinct = set(pd.unique(values))
    return distinct <= {0, 1} or distinct <= set(new.classes or [])


def _as_decisions(values: np.ndarray, new: Predictions, rule: Rule) -> tuple[np.ndarray, Rule]:
    """Return the baseline's decisions in the model's terms, and the rule that reads them.

    Unless it is itself a class, 1 stands for the positive class, or for a high score.
    """
    rule = rule.but(threshold=None, selection_rate=None)
    if new.classes is None and new.target is not None:
        return values.astype(float), rule.but(target_type="regression", threshold=0.5)
    classes = new.classes or []
    if values.dtype == bool and len(classes) > 2:
        raise ValueError(
            f"The baseline holds True and False, but there are {len(classes)} classes. Pass "
            "the class that it predicted for each row."
        )
    if len(classes) == 2 and not set(pd.unique(values)) <= set(classes):
        values = np.where(values, classes[new.positive], classes[1 - new.positive])
    return values, rule.but(target_type="classification", labels=new.classes)


def _rule_for_scores(values: np.ndarray, new: Predictions, rule: Rule, has_decisions: bool) -> Rule:
    """Return the rule that reads the baseline's scores like the model's."""
    if new.hard and rule.needs.labels and not has_decisions:
        raise ValueError(
            "The model gave decisions, so there is no cut-off for the baseline's scores. Pass "
            "the baseline's decisions, as the model's are spelled, or both models' scores."
        )
    if new.classes is None and values.ndim == 1:
        return rule.but(target_type="regression")
    labels = rule.labels if values.ndim > 1 else new.classes
    return rule.but(target_type="classification", labels=labels)


def _check_direction(new: Predictions, old_scores: np.ndarray, evidence: Evidence) -> None:
    """Refuse a baseline whose high scores mean the opposite of the model's.

    The outcomes decide if they can, since a fair model may itself disagree with a baseline.
    """
    is_reversed = runs_against(old_scores, new.scores_of(new.positive))
    if new.target is not None:
        scores = old_scores[evidence.has_outcome]
        truth = new.truth_of(new.positive)[evidence.has_outcome]
        if runs_against(scores, truth):
            is_reversed = True
        elif is_reversed and runs_against(-scores, truth):
            is_reversed = False
    if is_reversed:
        raise ValueError(
            "The baseline runs the other way from the model's scores, as a scorecard's points do "
            "beside a risk. Negate its scores or swap its decisions, so that a high value means "
            "the same for both."
        )


def _is_on_scale(predictions: Predictions, evidence: Evidence) -> bool:
    """Tell whether scores are probabilities or predict the outcome. Points share no scale."""
    if predictions.classes is not None or predictions.target is None:
        return predictions.are_shares
    scores = predictions.scores[evidence.has_outcome, 0]
    target = predictions.target[evidence.has_outcome]
    by_chance = _STANDARD_ERRORS * target.std() / np.sqrt(len(target))
    allowed = by_chance + scores.std() + _SHARE_OF_MEAN * abs(target.mean())
    has_like_mean = abs(scores.mean() - target.mean()) <= allowed
    has_like_spread = scores.std() <= _MOST_SPREAD * target.std()
    return bool(has_like_mean and has_like_spread)


def _are_odds_apart(baseline: Comparison, model: Comparison, evidence: Evidence) -> bool:
    """Tell whether one model's probabilities are on another level, as weights on the classes cause.

    Each model's odds need some factor to match the rate of the outcome or, if that is not known,
    the mean of the audited scores. Two models of one scale need about the same factor.
    """
    old = baseline.predictions
    new = model.predictions
    if new.hard or old.hard or not (new.are_shares and old.are_shares):
        return False
    has_outcomes = new.target is not None
    rows = evidence.has_outcome if has_outcomes else slice(None)
    weights = None if model.weights is None else model.weights[rows]
    n_columns = new.scores.shape[1]
    positions = range(n_columns) if n_columns > 1 else [new.positive]
    for position in positions:
        anchor = new.truth_of(position) if has_outcomes else new.scores_of(position)
        rate = float(np.average(anchor[rows], weights=weights))
        new_shift = _shift_to(rate, new.scores_of(position)[rows], weights)
        old_shift = _shift_to(rate, old.scores_of(position)[rows], weights)
        if 0 < rate < 1 and abs(new_shift - old_shift) > np.log(_MOST_ODDS_APART):
            return True
    return False


def _shift_to(rate: float, chances: np.ndarray, weights: np.ndarray | None) -> float:
    """Return what must be added to the log-odds for the mean chance to be this rate."""
    logits = special.logit(chances.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE))
    rate = np.clip(rate, _LEAST_RATE, 1 - _LEAST_RATE)

    def excess(shift: float) -> float:
        return np.average(special.expit(logits + shift), weights=weights) - rate

    return optimize.brentq(excess, -_LARGEST_SHIFT, _LARGEST_SHIFT)
