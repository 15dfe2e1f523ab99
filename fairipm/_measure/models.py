"""Bind the rule to a fitted model, and get that model's scores and rows as the rule reads them."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor

from fairipm._budget import budget_refit_of
from fairipm._core.sklearn import (
    THRESHOLD_WRAPPERS,
    accepts,
    innermost,
    is_calibrated,
    is_routing_on,
    last_step,
    nested,
    requested,
    transformed,
)
from fairipm._core.state import cut_class, fitted_parameters, is_fair
from fairipm._core.warnings import warn
from fairipm._data.groups import EncodedGroups, column_position
from fairipm._data.problem import Metadata
from fairipm._data.strata import positive_class
from fairipm._grouping import Grouping
from fairipm._input.checks import as_classes, column_names, quoted, to_pandas
from fairipm._input.labels import absent_from, spelling
from fairipm._measure.comparison import Comparison, compare
from fairipm._measure.rule import OF_DECISION, SHARED, Rule, merged

# An estimator's parameters that state a part of its rule, and what each is when it states nothing.
_UNSTATED = {"criterion": "statistical_parity", "grouping": None, "n_strata": 4, "pos_label": None}


def complete_rule(model: BaseEstimator, *stated: Rule, classes: np.ndarray | None = None) -> Rule:
    """Return the whole rule for a model. This is the package's one order of precedence.

    First come the caller's rules in their order, which is arguments and then a scorer. Next is what
    the model states, from its outermost wrapper inward, and last the defaults. `classes` serves a
    model that is not fitted yet.
    """
    outputs = _rule_of_outputs(model, classes)
    own, asked = list(_rules_of(model)), merged(*stated)
    inherits_cut_off = not asked.has_cut_off and asked.response_method != "predict"
    if asked.pos_label is not None and inherits_cut_off and len(outputs.classes or []) == 2:
        is_other = spelling(asked.pos_label) != spelling(merged(*own, outputs).positive_label)
        own = [rule.for_other_class() if is_other else rule for rule in own]
    rules = [*stated, *own]
    if is_classifier(model):  # whose decisions have their own cut-off
        rules = [merged(r, _OWN_DECISIONS) if r.response_method == "predict" else r for r in rules]
    return merged(*rules, outputs)


_OWN_DECISIONS = Rule().but(threshold=None, selection_rate=None)


def _rules_of(model: BaseEstimator) -> Iterator[Rule]:
    is_rescaled = is_cut = False
    for step in nested(model):
        is_rescaled |= isinstance(step, TransformedTargetRegressor | CalibratedClassifierCV)
        if isinstance(step, THRESHOLD_WRAPPERS):
            is_cut = True
            yield Rule.of(pos_label=getattr(step, "pos_label", None)).but(**_OWN_DECISIONS.stated)
        rule = rule_of_estimator(step) if is_fair(step) else rule_of_search(step)
        if rule is not None:
            names = rule.given
            if is_cut and rule.response_method != "predict":
                names -= {"response_method"}
            if is_rescaled and rule.depends_on_scale:  # it speaks of scores that are not served
                names &= {*_UNSTATED, "favorable"}
            yield Rule().but(**{name: getattr(rule, name) for name in names})


def rule_of_estimator(estimator: BaseEstimator) -> Rule:
    """Return what one of the four estimators was fitted for or, before any fit, will be."""
    parameters = fitted_parameters(estimator)
    own = {k: parameters[k] for k, none in _UNSTATED.items() if parameters.get(k, none) != none}
    if parameters.get("max_unfairness") is None:
        return Rule.of(**own)
    of_metric = Rule.of_metric(parameters["metric"])
    for name in own.keys() & of_metric.given:
        if own[name] != getattr(of_metric, name):
            raise ValueError(
                f"The estimator has {name}={own[name]!r}, but its metric has {name}="
                f"{getattr(of_metric, name)!r}. State it once."
            )
    # A search trains to a budget of its own, and leaves the user's here.
    budget = vars(estimator).get("_stated_budget") or parameters["max_unfairness"]
    return merged(Rule.of(max_unfairness=budget, **own), of_metric)


def rule_of_search(search: Any) -> Rule | None:
    """Return what a fitted search measured against a budget, or None if it is no such search."""
    if "_rule" in getattr(search, "__dict__", {}):
        return Rule().but(**vars(search)["_rule"])
    if (refit := budget_refit_of(search)) is None or not isinstance(search.scorer_, dict):
        return None
    rule = getattr(search.scorer_.get(refit.unfairness), "rule", None)
    return rule and rule.but(max_unfairness=refit.max_unfairness)


def settings_to_train(estimator: BaseEstimator, rule: Rule) -> dict[str, Any]:
    """Return the parameters that an estimator leaves unstated, as a search's rule has them."""
    own = estimator.get_params(deep=False)
    names = {name for name, none in _UNSTATED.items() if name in own and own[name] == none}
    if rule.sensitive_columns is not None:  # its grouping is of other columns than training gets
        names.discard("grouping")
    return {name: getattr(rule, name) for name in names & rule.given}


def _rule_of_outputs(model: BaseEstimator, classes: np.ndarray | None) -> Rule:
    """Say what the model's predictions are."""
    if not hasattr(model, "__sklearn_tags__"):
        raise TypeError(
            f"A {type(model).__name__} is not a scikit-learn estimator. Predict with it, and "
            "pass its scores to from_predictions or to a metric."
        )
    if is_classifier(model):
        named = (_parameters(step).get("pos_label") for step in nested(model))
        return Rule.of(
            labels=np.asarray(model.classes_ if classes is None else classes).tolist(),
            pos_label=next((label for label in named if label is not None), None),
            target_type="classification",
        )
    loss, power = regression_loss_of(model)
    own_loss = {} if loss == "squared_error" else {"loss": loss, "power": power}
    return Rule.of(target_type="regression" if is_regressor(model) else None, **own_loss)


def _parameters(step: Any) -> dict[str, Any]:
    return fitted_parameters(step) if is_fair(step) else getattr(step, "__dict__", {})


def regression_loss_of(model: BaseEstimator) -> tuple[str, float]:
    """Return the loss and power of the fair regressor inside, or else the squared error."""
    # Behind a transformed target, the inner model's loss is not in the units of y.
    is_transformed = any(isinstance(step, TransformedTargetRegressor) for step in nested(model))
    last = innermost(model)
    parameters = fitted_parameters(last) if is_fair(last) and not is_transformed else {}
    return parameters.get("loss", "squared_error"), parameters.get("power", 1.5)


def method_of(rule: Rule, estimator: BaseEstimator) -> str:
    """Resolve "auto". It never takes a margin, which has no loss, and an arbitrary scale."""
    if rule.response_method != "auto":
        return rule.response_method
    has_probabilities = hasattr(estimator, "predict_proba") and not is_regressor(estimator)
    return "predict_proba" if has_probabilities and not rule.needs.labels else "predict"


def served_threshold(model: BaseEstimator, rule: Rule) -> float | None:
    """Return the threshold by which a model's `predict` stands for this rule's selection rate."""
    own, fair = complete_rule(model, Rule.of(pos_label=rule.positive_label)), innermost(model)
    is_same = all(np.all(getattr(own, name) == getattr(rule, name)) for name in OF_DECISION)
    if not is_same or rule.selection_rate is None or (position := cut_class(fair)) is None:
        return None
    is_other = spelling(fair.classes_.tolist()[position]) != spelling(own.pos_label)
    if len(fair.classes_) > 2 and (is_other or is_calibrated(model)):
        return None
    # A calibrator has its own predict, and a scorecard its own threshold.
    threshold = next(step.threshold_ for step in nested(model) if hasattr(step, "threshold_"))
    threshold = 0.5 if is_calibrated(model) else threshold
    threshold = 1 - threshold if is_other else threshold
    return special.logit(threshold) if rule.response_method == "decision_function" else threshold


def compare_model(
    model: BaseEstimator, X: Any, y_true: Any, metadata: Metadata, rule: Rule
) -> Comparison:
    """Predict rows of positive weight, and split them into what a bound rule compares."""
    y_pred, rule = with_all_classes(y_true, respond(model, X, rule, metadata), rule)
    comparison = compare(y_true, y_pred, metadata, rule)
    absent_groups(model, comparison)
    return comparison


def metadata_for(
    model: BaseEstimator, X: Any, given: Metadata, rule: Rule, stated: Rule
) -> Metadata:
    """Complete a call's groups and controls. `stated` is the caller's own part of the rule."""
    found = given.given()
    fitting = getattr(model, "__dict__", {}).get("_fit_rows")  # shown to a callback during `fit`
    if given.sensitive_features is None and fitting and fitting[0] is X:
        found |= fitting[1].without(["sample_weight", *rule.columns]).given()
    for name, keys in rule.columns.items():
        argument = name.replace("features", "columns")
        if name in found and name in stated.columns:
            raise ValueError(f"This scorer reads {argument}, but also got {name}. Use only one.")
        if name not in found:  # a search inside a pipeline saw the columns that reach it
            is_inner = name not in stated.columns and rule_of_search(last_step(model)) is not None
            table = transformed(model, X, given) if is_inner else X
            found[name] = take_columns(table, keys, argument)
    if "sensitive_features" not in found:
        how = "sensitive_features= here, to the search's fit, or in params= to cross_validate"
        routing = "call sklearn.set_config(enable_metadata_routing=True) first"
        raise ValueError(
            f"The metric got no sensitive_features. Pass {how}"
            f"{'' if is_routing_on() else f'; for the last two, {routing}'}. Or, if the groups are "
            "in X, use make_fairness_scorer(sensitive_columns=...), which needs no routing."
        )
    had_controls = (fitted_coverage(model) or {}).get("control_levels") is not None
    if had_controls and "control_features" not in found and not _asks_anew(model, stated):
        raise ValueError(
            "The model was fitted to compare the groups within control_features, and without them "
            "this would answer another question. Pass them too or, for the overall gap, pass "
            "grouping=Grouping()."
        )
    return replace(given, **found)


def _asks_anew(model: BaseEstimator, stated: Rule) -> bool:
    """A grouping that only repeats the model's own is no wish to leave its controls out."""
    return stated.grouping == Grouping() or stated.grouping not in (
        None,
        complete_rule(model).grouping,
    )


def call_own_metric(y_true: Any, y_pred: Any, metadata: Metadata, rule: Rule) -> float:
    """Pass it the rows' metadata, and those of the metrics' other arguments that it takes."""
    function, name = rule.metric, rule.metric_name
    assert callable(function)
    if (labels := rule.classes) is not None and np.shape(y_pred)[1:] == (2,):
        # As in scikit-learn. The mean of both columns would be a half in every group.
        y_pred = np.asarray(y_pred)[:, positive_class(labels, rule.pos_label)]
    if refused := [key for key in metadata.given() if not accepts(function, key)]:
        raise ValueError(
            f"The metric {name!r} takes no {refused[0]}, and would ignore it. Give it that "
            "keyword argument, or leave it out."
        )
    shared = (name for name in (*SHARED, *OF_DECISION) if rule.stated.get(name) is not None)
    options = {name: rule.stated[name] for name in shared if accepts(function, name)}
    value = function(y_true, y_pred, **metadata.given(), **options, **rule.metric_params)
    if np.ndim(value) != 0 or value < 0:
        raise ValueError(
            f"The metric {name!r} must return one number, which is 0 for a fair model and larger "
            f"for an unfair one; got {value!r}."
        )
    return float(value)


def take_columns(X: Any, columns: Any, argument: str) -> Any:
    X = to_pandas(X) if hasattr(X, "shape") else np.array(X, dtype=object)
    keys = [columns] if np.ndim(columns) == 0 else list(columns)
    positions = [column_position(column_names(X), key, argument, "X") for key in keys]
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, positions]
    return X.tocsr()[:, positions].toarray() if hasattr(X, "tocsr") else X[:, positions]


def absent_groups(estimator: BaseEstimator, comparison: Comparison) -> list[Hashable]:
    """Warn of the groups that the model knows and the rows lack, and return their attributes."""
    trained_on, names = getattr(innermost(estimator), "group_labels_", None), []
    for terms in comparison.terms if trained_on is not None else []:
        name, labels = terms.attribute.name, terms.attribute.labels
        known = trained_on.get(name, []) if isinstance(trained_on, dict) else trained_on
        known = np.asarray(known).tolist()
        # A model may be audited on other groups than it was trained on, and that is fine.
        if (absent := absent_from(known, labels)) and not absent_from(labels, known):
            names.append(name)
            warn(
                f"No rows for group {quoted(absent)} among those scored, so the score says nothing "
                "about it. Stratify folds by group."
            )
    return names


def with_all_classes(y_true: Any, y_pred: Any, rule: Rule) -> tuple[Any, Rule]:
    """Add to `labels` the classes of `y_true` that the model never saw, each with a score of 0."""
    labels, pos_label = rule.classes, rule.pos_label
    if y_true is None or labels is None:
        return y_pred, rule
    if not (unseen := absent_from(pd.unique(as_classes(y_true, labels)).tolist(), labels)):
        return y_pred, rule
    if rule.needs_positive_class and len(labels) == 2:
        pos_label = labels[positive_class(labels, pos_label)]
    if np.ndim(y_pred) == 2:
        y_pred = np.pad(y_pred, [(0, 0), (0, len(unseen))])
    return y_pred, rule.but(labels=labels + unseen, pos_label=pos_label)


def respond(estimator: BaseEstimator, X: Any, rule: Rule, metadata: Metadata) -> Any:
    method = method_of(rule, estimator)
    reads_classes = is_classifier(estimator) and rule.target_type == "classification"
    cuts_scores = rule.threshold is not None and rule.criterion != "risk_parity"
    if reads_classes and cuts_scores and method == "predict":
        raise ValueError(
            "threshold needs scores, but the classifier was asked for its predicted labels. "
            "Leave out threshold, or pass response_method='decision_function' or, if it has "
            "probabilities, 'predict_proba'."
        )
    y_pred = getattr(estimator, method)(X, **requested(estimator, method, metadata.given()))
    if reads_classes and method == "decision_function" and np.ndim(y_pred) == 1:
        return np.column_stack([-y_pred, y_pred])  # a margin for each class
    return y_pred


def coverage_of(encoded: EncodedGroups, weights: np.ndarray | None) -> dict[str, Any]:
    """Describe whom a fit compared, in plain containers, for an audit to check itself against."""
    controls = encoded.controls
    # A regression's gap is not tied to the levels that it saw.
    levels = controls and ([] if encoded.over_controls == "regression" else list(controls.labels))
    return {
        "attributes": [
            {"name": each.name, "columns": list(each.columns), "groups": list(each.labels)}
            for each in encoded.attributes
        ],
        "control_columns": None if controls is None else list(controls.columns),
        "control_levels": levels,
        "is_weighted": weights is not None,
    }


def was_fitted_on_people(model: BaseEstimator) -> bool:
    """Tell whether `fit` got `groups` in which some people had several rows."""
    return any(getattr(step, "__dict__", {}).get("_has_people") for step in nested(model))


def fitted_coverage(model: BaseEstimator) -> dict[str, Any] | None:
    """Return the coverage of the outermost fit that recorded one."""
    found = (getattr(step, "__dict__", {}).get("_coverage") for step in nested(model))
    return next(filter(None, found), None)
