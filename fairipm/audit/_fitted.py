"""Ask a fitted model and its baseline for what the audit needs: scores, decisions and drivers."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier

from fairipm._core.sklearn import innermost, is_calibrated
from fairipm._core.warnings import held_warnings
from fairipm._data.problem import Metadata
from fairipm._input.containers import as_mapping, to_pandas
from fairipm._measure import models
from fairipm._measure.rule import CUT_OFF, Rule
from fairipm.audit._baseline import Baseline
from fairipm.audit._contributions import (
    are_of_columns,
    contributions_of,
    link_of,
    read_contributions,
)
from fairipm.audit._evidence import Evidence
from fairipm.audit._movers import reversed_features
from fairipm.audit._outputs import Outputs


def predict_model(
    estimator: BaseEstimator, evidence: Evidence, rule: Rule, stated: Rule
) -> Outputs:
    """Return the audited model's outputs. `stated` is the part of the rule that the caller gave."""
    X = evidence.columns["X"]
    scores, decisions = _scores_and_decisions(estimator, X, evidence.metadata, rule)
    model = Outputs(scores, decisions, evidence, rule, models.served_threshold(estimator, rule))
    if _decides_by_itself(estimator, model, stated):
        by_labels = rule.but(threshold=None, response_method="predict")
        served = models.respond(estimator, X, by_labels, evidence.metadata)
        model.add_served(served, is_rule_inherited=not stated.has_cut_off)
    return model


def predict_baseline(baseline: Any, model: Outputs, evidence: Evidence, stated: Rule) -> Baseline:
    """Return the baseline's outputs, at its own cut-off if it has one and the caller named none."""
    if not hasattr(baseline, "predict"):
        raise ValueError(
            "In from_estimator, baseline must be a fitted model. If you have only its scores, pass "
            "both models' scores to from_predictions."
        )
    complete = _complete_rule_of_baseline(baseline, model, stated)
    threshold = models.served_threshold(baseline, complete)
    own_rule = _at_own_cut_off(complete, model.rule)
    rule = _with_offered_method(baseline, model.rule if own_rule is None else own_rule)
    X = _columns_for(baseline, evidence.columns["X"])
    scores, decisions = _scores_and_decisions(baseline, X, evidence.metadata, rule)
    return Baseline(model, scores, decisions, evidence, own_rule, threshold)


def model_contributions(
    estimator: BaseEstimator, model: Outputs, evidence: Evidence, seed: int
) -> pd.DataFrame | None:
    """Return the contributions that the caller gave, or else the model's own if it has any."""
    X = evidence.columns["X"]
    given = evidence.columns["contributions"]
    if given is None:
        return contributions_of(estimator, X, evidence.metadata, model.scores, seed)
    margins = estimator.decision_function(X) if hasattr(estimator, "decision_function") else None
    return read_contributions(given, model.scores, margins, X)


def baseline_contributions(
    estimator: BaseEstimator,
    baseline: BaseEstimator,
    model: Outputs,
    evidence: Evidence,
    of_model: pd.DataFrame | None,
    seed: int,
) -> pd.DataFrame | None:
    """Return the baseline's contributions, if they have the units and names of the model's."""
    X = evidence.columns["X"]
    if link_of(estimator) != link_of(baseline) or not are_of_columns(of_model, X):
        return None
    own_columns = _columns_for(baseline, X)
    contributions = contributions_of(baseline, own_columns, evidence.metadata, model.scores, seed)
    return contributions if are_of_columns(contributions, X) else None


def reversals(
    estimator: BaseEstimator,
    baseline: BaseEstimator,
    model: Outputs,
    evidence: Evidence,
    table: pd.DataFrame,
    seed: int,
) -> list[Hashable]:
    """Return the features whose effect runs the other way in the model than in the baseline."""
    if len(model.scores.column_names) != 1:
        return []
    new_scores_of = partial(_probe, estimator, model, evidence.metadata)
    old_scores_of = partial(_probe, baseline, model, evidence.metadata)
    return reversed_features(evidence.columns["X"], table, new_scores_of, old_scores_of, seed)


def is_reweighted(estimator: BaseEstimator) -> bool:
    """Tell whether class weights move a model's probabilities, and no calibrator undoes it."""
    weights = as_mapping(getattr(innermost(estimator), "class_weight", None))
    return not is_calibrated(estimator) and weights is not None


def _scores_and_decisions(
    estimator: BaseEstimator, X: Any, metadata: Metadata, rule: Rule
) -> tuple[Any, Any]:
    """Return a model's scores and, if no cut-off turns those into decisions, a classifier's own."""
    scores = models.respond(estimator, X, rule.of_whole_distributions(), metadata)
    if rule.has_cut_off or not is_classifier(estimator) or np.ndim(scores) == 1:
        return scores, None
    return scores, models.respond(estimator, X, rule.but(response_method="predict"), metadata)


def _decides_by_itself(estimator: BaseEstimator, model: Outputs, stated: Rule) -> bool:
    """Tell whether the rule is at a classifier's own cut-offs, which its `predict` may not keep."""
    rule = model.rule
    is_own = not stated.has_cut_off or model.threshold is not None
    selects_people = rule.needs.direction and rule.criterion != "risk_parity"
    return is_classifier(estimator) and rule.has_cut_off and is_own and selects_people


def _complete_rule_of_baseline(baseline: BaseEstimator, model: Outputs, stated: Rule) -> Rule:
    """Return the rule under which the baseline would itself be audited, for the model's class."""
    predictions = model.scores.predictions
    if predictions.classes is not None and len(predictions.classes) == 2:
        # A cut-off of the baseline's own may be on the other class's score.
        stated = stated.but(pos_label=predictions.classes[predictions.positive])
    rule = models.complete_rule(baseline, stated)
    old_classes = rule.classes
    new_classes = model.rule.classes
    if old_classes is not None and new_classes is not None and old_classes != new_classes:
        raise ValueError(
            f"The baseline's classes are {old_classes}, but the model's are {new_classes}. Pass "
            "both models' scores for the same class to from_predictions."
        )
    return rule


def _at_own_cut_off(old: Rule, new: Rule) -> Rule | None:
    """Return the model's rule at the baseline's cut-off, or None if it has none of its own."""
    if old.given.isdisjoint(CUT_OFF):
        return None
    cut_off = {name: getattr(old, name) for name in (*CUT_OFF, "response_method")}
    if old.selection_rate is not None and old.favorable != new.favorable:
        # These are the same cut-offs, counted from the other end.
        low, high = old.rate_range
        cut_off["selection_rate"] = round(1 - high, 12), round(1 - low, 12)
    rule = new.but(**cut_off)
    return rule if rule != new else None


def _with_offered_method(estimator: BaseEstimator, rule: Rule) -> Rule:
    """Return the rule with a response method that the model has, since a baseline's may differ."""
    for method in (rule.response_method, "predict_proba", "decision_function"):
        if hasattr(estimator, method):
            return rule.but(response_method=method)
    return rule.but(response_method="predict")


def _probe(
    estimator: BaseEstimator, audited: Outputs, metadata: Metadata, X: Any, rows: np.ndarray
) -> np.ndarray:
    """Return one number for each row of `X`, which rises with the audited score."""
    rule = _with_offered_method(estimator, audited.rule).but(threshold=None)
    predictions = audited.scores.predictions
    with held_warnings():
        metadata = metadata.as_tables(len(predictions.scores)).take(rows)
        scores = np.asarray(models.respond(estimator, _columns_for(estimator, X), rule, metadata))
    if scores.ndim > 1 and scores.shape[1] > 1:
        return scores[:, predictions.positive]
    if is_classifier(estimator) and predictions.classes:
        return (scores == predictions.classes[predictions.positive]).astype(float)
    return scores.ravel()


def _columns_for(estimator: BaseEstimator, X: Any) -> Any:
    """Return the columns that a model was fitted on, since its challenger may have more."""
    names = getattr(estimator, "feature_names_in_", None)
    table = to_pandas(X)
    if names is None or not isinstance(table, pd.DataFrame) or list(names) == list(table.columns):
        return X
    return table[list(names)] if set(names) <= set(table.columns) else X
