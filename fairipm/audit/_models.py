"""Settle what to ask of a fitted model, and ask it.

Arguments override the search's settings, which override the estimator's.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.linear_model import GammaRegressor, PoissonRegressor, TweedieRegressor

from fairipm._base import last_output_kept, offset_column
from fairipm._data.checks import check_option
from fairipm._data.frames import to_pandas
from fairipm._data.metadata import Metadata
from fairipm._objective.losses import has_log_link
from fairipm._selection.pipelines import transformed
from fairipm._wrappers import nested, trained_with
from fairipm.audit._searches import find_search, searched_for
from fairipm.audit._settings import keywords_text, setting_text
from fairipm.metrics._responses import describe, from_columns, respond, with_columns
from fairipm.metrics._scorers import model_settings
from fairipm.metrics._specification import OF_DECISION, SHARED, Specification, resolve


def specify(
    estimator: BaseEstimator, given: Metadata, arguments: dict[str, Any], params: dict[str, Any]
) -> Specification:
    for name in params:
        check_option("A parameter of from_estimator", name, [*SHARED, *OF_DECISION])
    search = find_search(estimator)
    searched, layers = searched_for(search), [describe(estimator)]
    # scikit-learn's searches tell their scorer nothing about the estimator's criterion.
    if searched is None:
        layers += model_settings(estimator)
    else:
        layers.append(vars(searched) | {"labels": None})
    inherited = resolve(*layers)
    if inherited.max_unfairness == np.inf:
        inherited = replace(inherited, max_unfairness=None)
    if arguments.get("response_method") == "predict" and is_classifier(estimator):
        inherited = replace(inherited, threshold=None, selection_rate=None)
    specification = resolve(vars(inherited), arguments, params)
    if given.sensitive_features is not None:
        specification = replace(specification, sensitive_columns=None)
    if given.control_features is not None:
        specification = replace(specification, control_columns=None)
    return specification


def with_searched_columns(
    estimator: BaseEstimator, X: Any, given: Metadata, specification: Specification
) -> Metadata:
    """Add the groups and controls that the metric reads from the table that its search saw."""
    if "sensitive_features" not in from_columns(specification):
        given.require_groups()
    if not from_columns(specification):
        return given
    seen = X if find_search(estimator) is None else transformed(estimator, X, given)
    return with_columns(seen, given, specification)


def predicting_once(estimator: BaseEstimator) -> AbstractContextManager[None]:
    """Let a fair model's scores, decisions and drivers share one pass over the rows."""
    *_, model = nested(estimator)
    return last_output_kept(model)


def outputs(
    estimator: BaseEstimator, X: Any, metadata: Metadata, specification: Specification
) -> tuple[Any, Any]:
    """Return a model's scores and, if no cut-off turns those into decisions, a classifier's own."""
    scores = _scores(estimator, X, metadata, specification)
    if specification.response_method != "auto" and specification.metric == "ratio":
        return scores, None
    return scores, _decisions(estimator, X, metadata, specification, scores)


def _scores(estimator: BaseEstimator, X: Any, metadata: Metadata, asked: Specification) -> Any:
    return respond(estimator, X, replace(asked, metric="kolmogorov", metric_params={}), metadata)


def _decisions(
    estimator: BaseEstimator, X: Any, metadata: Metadata, asked: Specification, scores: Any
) -> Any:
    if asked.decision.has_cut_off or not is_classifier(estimator) or np.ndim(scores) == 1:
        return None
    return respond(estimator, X, replace(asked, response_method="predict"), metadata)


def baseline_outputs(
    baseline: BaseEstimator, X: Any, metadata: Metadata, specification: Specification
) -> tuple[Any, Any]:
    """The model in use may give other kinds of score than its challenger."""
    if not hasattr(baseline, "predict"):
        raise ValueError(
            "In from_estimator, baseline must be a fitted model. If you have only its scores, pass "
            "both models' scores to from_predictions."
        )
    own, labels = describe(baseline).get("labels"), specification.classes
    if own is not None and labels is not None and own != labels:
        raise ValueError(
            f"The baseline's classes are {own}, but the model's are {specification.labels}. Pass "
            "both models' scores for the same class to from_predictions."
        )
    methods = [specification.response_method, "predict_proba", "decision_function", "predict"]
    method = next(name for name in methods if hasattr(baseline, name))
    scores = _scores(baseline, X, metadata, replace(specification, response_method=method))
    return scores, _decisions(baseline, X, metadata, specification, scores)


def columns_for(baseline: BaseEstimator, X: Any) -> Any:
    """Return the columns that the model in use was fitted on, since a challenger may have more."""
    names, table = getattr(baseline, "feature_names_in_", None), to_pandas(X)
    if names is None or not isinstance(table, pd.DataFrame) or list(names) == list(table.columns):
        return X
    return table[list(names)] if set(names) <= set(table.columns) else X


def offset_name(estimator: BaseEstimator) -> str | None:
    """Return what the table of drivers calls the model's offset."""
    *_, model = nested(estimator)
    if (position := offset_column(model)) is None:
        return None
    names = getattr(model, "feature_names_in_", None)
    return f"x{position}" if names is None else names[position]


def has_same_link(model: BaseEstimator, baseline: BaseEstimator) -> bool:
    """Tell whether two models' raw scores are in the same units, given that their scores are."""
    return _link(model) == _link(baseline)


def _link(estimator: BaseEstimator) -> str:
    *_, model = nested(estimator)
    if is_classifier(model):
        return "logit" if hasattr(model, "predict_proba") else "margin"
    if isinstance(model, TweedieRegressor):
        is_log = model.link == "log" or (model.link == "auto" and model.power > 0)
    else:
        is_glm = isinstance(model, PoissonRegressor | GammaRegressor)
        is_log = is_glm or has_log_link(trained_with(model).get("loss"))
    return "log" if is_log else "identity"


def model_settings_text(estimator: BaseEstimator, baseline: BaseEstimator | None) -> dict[str, str]:
    settings = {"model": setting_text(estimator)}
    if (search := find_search(estimator)) is not None:
        settings["chosen"] = keywords_text(search.best_params_)
    if baseline is not None:
        settings["baseline"] = setting_text(baseline)
    return settings
