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
from fairipm._input.checks import as_classes
from fairipm._input.containers import column_names, to_pandas
from fairipm._input.labels import absent_from, spelling
from fairipm._input.messages import quoted
from fairipm._measure.comparison import Comparison, compare
from fairipm._measure.rule import OF_DECISION, SHARED, Rule, merged

# An estimator's parameters that state a part of its rule, and what each is when it states nothing.
_UNSTATED = {"criterion": "statistical_parity", "grouping": None, "n_strata": 4, "pos_label": None}
# A model's `predict` has its own cut-off, so this rule states that there is no other.
_OWN_DECISIONS = Rule().but(threshold=None, selection_rate=None)


def complete_rule(model: BaseEstimator, *stated: Rule, classes: np.ndarray | None = None) -> Rule:
    """Return the whole rule for a model. This is the package's one order of precedence.

    First come the caller's rules in their order, which is arguments and then a scorer. Next is what
    the model states, from its outermost wrapper inward, and last the defaults. `classes` serves a
    model that is not fitted yet.
    """
    outputs = _rule_of_outputs(model, classes)
    own = list(_rules_of(model))
    asked = merged(*stated)
    inherits_cut_off = not asked.has_cut_off and asked.response_method != "predict"
    if asked.pos_label is not None and inherits_cut_off and len(outputs.classes or []) == 2:
        own_label = merged(*own, outputs).positive_label
        if spelling(asked.pos_label) != spelling(own_label):
            own = [rule.for_other_class() for rule in own]
    rules = []
    for rule in (*stated, *own):
        if rule.response_method == "predict" and is_classifier(model):
            rule = merged(rule, _OWN_DECISIONS)
        rules.append(rule)
    return merged(*rules, outputs)


def _rules_of(model: BaseEstimator) -> Iterator[Rule]:
    """Yield what each layer of a model states, less what the layers around it make untrue."""
    is_rescaled = False
    is_cut = False
    for step in nested(model):
        if isinstance(step, TransformedTargetRegressor | CalibratedClassifierCV):
            is_rescaled = True
        if isinstance(step, THRESHOLD_WRAPPERS):
            is_cut = True
            yield Rule.of(pos_label=getattr(step, "pos_label", None)).but(**_OWN_DECISIONS.stated)
        rule = rule_of_estimator(step) if is_fair(step) else rule_of_search(step)
        if rule is None:
            continue
        names = rule.given
        if is_cut and rule.response_method != "predict":
            names -= {"response_method"}
        if is_rescaled and rule.depends_on_scale:  # The rule speaks of scores that are not served.
            names &= {*_UNSTATED, "favorable"}
        yield Rule().but(**{name: getattr(rule, name) for name in names})


def rule_of_estimator(estimator: BaseEstimator) -> Rule:
    """Return what one of the four estimators was fitted for or, before any fit, will be."""
    parameters = fitted_parameters(estimator)
    own = {
        name: parameters[name]
        for name, unstated in _UNSTATED.items()
        if name in parameters and parameters[name] != unstated
    }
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
    if "_rule" in _attributes(search):
        return Rule().but(**vars(search)["_rule"])
    refit = budget_refit_of(search)
    if refit is None or not isinstance(search.scorer_, dict):
        return None
    rule = getattr(search.scorer_.get(refit.unfairness), "rule", None)
    if rule is None:
        return None
    return rule.but(max_unfairness=refit.max_unfairness)


def settings_to_train(estimator: BaseEstimator, rule: Rule) -> dict[str, Any]:
    """Return the parameters that an estimator leaves unstated, as a search's rule has them."""
    own = estimator.get_params(deep=False)
    names = {name for name, unstated in _UNSTATED.items() if name in own and own[name] == unstated}
    if rule.sensitive_columns is not None:  # Its grouping is of other columns than training gets.
        names.discard("grouping")
    return {name: getattr(rule, name) for name in names & rule.given}


def _rule_of_outputs(model: BaseEstimator, classes: np.ndarray | None) -> Rule:
    """Return the part of the rule that says what the model's predictions are."""
    if not hasattr(model, "__sklearn_tags__"):
        raise TypeError(
            f"A {type(model).__name__} is not a scikit-learn estimator. Predict with it, and "
            "pass its scores to from_predictions or to a metric."
        )
    if is_classifier(model):
        if classes is None:
            classes = model.classes_
        return Rule.of(
            labels=np.asarray(classes).tolist(),
            pos_label=_named_pos_label(model),
            target_type="classification",
        )
    loss, power = regression_loss_of(model)
    target_type = "regression" if is_regressor(model) else None
    if loss == "squared_error":
        return Rule.of(target_type=target_type)
    return Rule.of(target_type=target_type, loss=loss, power=power)


def _named_pos_label(model: BaseEstimator) -> Any:
    """Return the `pos_label` of the outermost layer that has one."""
    for step in nested(model):
        parameters = fitted_parameters(step) if is_fair(step) else _attributes(step)
        if parameters.get("pos_label") is not None:
            return parameters["pos_label"]
    return None


def _attributes(step: Any) -> dict[str, Any]:
    """Return an object's own attributes, without those that a wrapper forwards from inside."""
    return getattr(step, "__dict__", {})


def regression_loss_of(model: BaseEstimator) -> tuple[str, float]:
    """Return the loss and power of the fair regressor inside, or else the squared error."""
    # Behind a transformed target, the inner model's loss is not in the units of y.
    is_transformed = any(isinstance(step, TransformedTargetRegressor) for step in nested(model))
    last = innermost(model)
    parameters = fitted_parameters(last) if is_fair(last) and not is_transformed else {}
    return parameters.get("loss", "squared_error"), parameters.get("power", 1.5)


def method_of(rule: Rule, estimator: BaseEstimator) -> str:
    """Return the name of the estimator's method that gives the scores.

    "auto" never takes `decision_function`, whose values have no loss, and an arbitrary scale.
    """
    if rule.response_method != "auto":
        return rule.response_method
    has_probabilities = hasattr(estimator, "predict_proba") and not is_regressor(estimator)
    return "predict_proba" if has_probabilities and not rule.needs.labels else "predict"


def served_threshold(model: BaseEstimator, rule: Rule) -> float | None:
    """Return the threshold by which a model's `predict` stands for this rule's selection rate."""
    own = complete_rule(model, Rule.of(pos_label=rule.positive_label))
    is_same = all(np.all(getattr(own, name) == getattr(rule, name)) for name in OF_DECISION)
    if not is_same or rule.selection_rate is None:
        return None
    fair = innermost(model)
    position = cut_class(fair)
    if position is None:
        return None
    is_other_class = spelling(fair.classes_.tolist()[position]) != spelling(own.pos_label)
    if len(fair.classes_) > 2 and (is_other_class or is_calibrated(model)):
        return None
    # The outermost threshold counts, because a scorecard has its own.
    threshold = next(step.threshold_ for step in nested(model) if hasattr(step, "threshold_"))
    if is_calibrated(model):  # A calibrator has its own `predict`.
        threshold = 0.5
    if is_other_class:
        threshold = 1 - threshold
    return special.logit(threshold) if rule.response_method == "decision_function" else threshold


def compare_model(
    model: BaseEstimator, X: Any, y_true: Any, metadata: Metadata, rule: Rule
) -> Comparison:
    """Predict rows of positive weight, and split them into what a bound rule compares."""
    y_pred = respond(model, X, rule, metadata)
    y_pred, rule = with_all_classes(y_true, y_pred, rule)
    comparison = compare(y_true, y_pred, metadata, rule)
    absent_groups(model, comparison)
    return comparison


def metadata_for(
    model: BaseEstimator, X: Any, given: Metadata, rule: Rule, stated: Rule
) -> Metadata:
    """Complete a call's groups and controls. `stated` is the caller's own part of the rule."""
    found = given.given()
    fit_rows = _attributes(model).get(
        "_fit_rows"
    )  # A model shows these to a callback during `fit`.
    if given.sensitive_features is None and fit_rows and fit_rows[0] is X:
        found |= fit_rows[1].without(["sample_weight", *rule.columns]).given()
    for name, keys in rule.columns.items():
        argument = name.replace("features", "columns")
        if name in found and name in stated.columns:
            raise ValueError(f"This scorer reads {argument}, but also got {name}. Use only one.")
        if name not in found:
            # A search inside a pipeline saw the columns that reach it.
            is_inner = name not in stated.columns and rule_of_search(last_step(model)) is not None
            table = transformed(model, X, given) if is_inner else X
            found[name] = take_columns(table, keys, argument)
    if "sensitive_features" not in found:
        raise _no_groups_error()
    if "control_features" not in found:
        _check_controls_can_be_left_out(model, stated)
    return replace(given, **found)


def _no_groups_error() -> ValueError:
    how = "sensitive_features= here, to the search's fit, or in params= to cross_validate"
    if not is_routing_on():
        how += "; for the last two, call sklearn.set_config(enable_metadata_routing=True) first"
    return ValueError(
        f"The metric got no sensitive_features. Pass {how}. Or, if the groups are "
        "in X, use make_fairness_scorer(sensitive_columns=...), which needs no routing."
    )


def _check_controls_can_be_left_out(model: BaseEstimator, stated: Rule) -> None:
    """Refuse to measure a model without its controls, unless the caller states a new grouping."""
    coverage = fitted_coverage(model)
    if coverage is None or coverage.get("control_levels") is None:
        return
    if stated.grouping == Grouping():
        return
    # A grouping that only repeats the model's own is no wish to leave its controls out.
    if stated.grouping in (None, complete_rule(model).grouping):
        raise ValueError(
            "The model was fitted to compare the groups within control_features, and without them "
            "this would answer another question. Pass them too or, for the overall gap, pass "
            "grouping=Grouping()."
        )


def call_own_metric(y_true: Any, y_pred: Any, metadata: Metadata, rule: Rule) -> float:
    """Call the user's own metric with the rows' metadata, and the rule's keywords that it takes."""
    function = rule.metric
    name = rule.metric_name
    assert callable(function)
    labels = rule.classes
    if labels is not None and np.shape(y_pred)[1:] == (2,):
        # scikit-learn does the same. The mean of both columns would be a half in every group.
        y_pred = np.asarray(y_pred)[:, positive_class(labels, rule.pos_label)]
    for keyword in metadata.given():
        if not accepts(function, keyword):
            raise ValueError(
                f"The metric {name!r} takes no {keyword}, and would ignore it. Give it that "
                "keyword argument, or leave it out."
            )
    options = {
        keyword: rule.stated[keyword]
        for keyword in (*SHARED, *OF_DECISION)
        if rule.stated.get(keyword) is not None and accepts(function, keyword)
    }
    value = function(y_true, y_pred, **metadata.given(), **options, **rule.metric_params)
    if np.ndim(value) != 0 or value < 0:
        raise ValueError(
            f"The metric {name!r} must return one number, which is 0 for a fair model and larger "
            f"for an unfair one; got {value!r}."
        )
    return float(value)


def take_columns(X: Any, columns: Any, argument: str) -> Any:
    """Return some columns of `X`, by name or position. `argument` names them in errors."""
    X = to_pandas(X) if hasattr(X, "shape") else np.array(X, dtype=object)
    keys = [columns] if np.ndim(columns) == 0 else list(columns)
    positions = [column_position(column_names(X), key, argument, "X") for key in keys]
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, positions]
    if hasattr(X, "tocsr"):
        return X.tocsr()[:, positions].toarray()
    return X[:, positions]


def absent_groups(estimator: BaseEstimator, comparison: Comparison) -> list[Hashable]:
    """Warn of the groups that the model knows and the rows lack, and return their attributes."""
    trained_on = getattr(innermost(estimator), "group_labels_", None)
    if trained_on is None:
        return []
    names = []
    for terms in comparison.terms:
        name = terms.attribute.name
        labels = terms.attribute.labels
        known = trained_on.get(name, []) if isinstance(trained_on, dict) else trained_on
        known = np.asarray(known).tolist()
        absent = absent_from(known, labels)
        # A model may be audited on other groups than it was trained on, and that is fine.
        if absent and not absent_from(labels, known):
            names.append(name)
            warn(
                f"No rows for group {quoted(absent)} among those scored, so the score says nothing "
                "about it. Stratify folds by group."
            )
    return names


def with_all_classes(y_true: Any, y_pred: Any, rule: Rule) -> tuple[Any, Rule]:
    """Add to `labels` the classes of `y_true` that the model never saw, each with a score of 0."""
    labels = rule.classes
    if y_true is None or labels is None:
        return y_pred, rule
    true_classes = pd.unique(as_classes(y_true, labels)).tolist()
    unseen = absent_from(true_classes, labels)
    if not unseen:
        return y_pred, rule
    pos_label = rule.pos_label
    if rule.needs_positive_class and len(labels) == 2:
        pos_label = labels[positive_class(labels, pos_label)]
    if np.ndim(y_pred) == 2:
        y_pred = np.pad(y_pred, [(0, 0), (0, len(unseen))])
    return y_pred, rule.but(labels=labels + unseen, pos_label=pos_label)


def respond(estimator: BaseEstimator, X: Any, rule: Rule, metadata: Metadata) -> Any:
    """Return the estimator's scores or labels, from the method that the rule asks for."""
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
    levels: list[Any] | None
    if controls is None:
        levels = None
    elif encoded.over_controls == "regression":  # Its gap is not tied to the levels that it saw.
        levels = []
    else:
        levels = list(controls.labels)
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
    return any(_attributes(step).get("_has_people") for step in nested(model))


def fitted_coverage(model: BaseEstimator) -> dict[str, Any] | None:
    """Return the coverage of the outermost fit that recorded one."""
    for step in nested(model):
        if coverage := _attributes(step).get("_coverage"):
            return coverage
    return None
