"""The audit's arguments and the models' parameters as text, without any data among them."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from inspect import isclass, isroutine, signature
from numbers import Integral, Number
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fairipm._budget import BudgetRule
from fairipm._core.state import fitted_parameters
from fairipm._grouping import Grouping
from fairipm._measure.rule import OF_DECISION, SHARED, Rule
from fairipm.metrics._resampling import OF_INTERVALS, Resampling
from fairipm.metrics._scorers import FairnessScorer

_LIBRARIES = "fairipm", "numpy", "scipy", "pandas", "scikit-learn", "jax", "lightgbm"
# A longer list or dict may be data, so only its length is given.
_MOST_ITEMS = 12


def model_settings(
    estimator: BaseEstimator, search: Any, baseline: BaseEstimator | None, rule: Rule
) -> dict[str, str]:
    settings = {"model": setting_text(estimator)}
    if search is not None and search.best_params_:
        settings["chosen"] = keywords_text(search.best_params_)
    if baseline is not None:
        settings["baseline"] = setting_text(baseline)
    settings["response_method"] = repr(rule.response_method)
    return settings


def audit_settings(rule: Rule, resampling: Resampling) -> dict[str, str]:
    values = {name: getattr(rule, name) for name in (*SHARED, *OF_DECISION)}
    values["labels"] = rule.classes
    values |= {name: getattr(resampling, name) for name in OF_INTERVALS}
    settings = {}
    if rule.max_unfairness is not None or rule.metric != "kolmogorov":
        settings["metric"] = f"{rule.metric}({keywords_text(rule.own_keywords)})"
    settings |= {name: setting_text(value) for name, value in values.items() if value is not None}
    if not isinstance(resampling.random_state, Integral):
        settings["random_state"] = (
            "no fixed seed, so the intervals can differ a little between runs"
        )
    return settings


def setting_text(value: Any) -> str:
    """Write out what is known to be a setting, and give only the type of anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    kind = type(value).__name__
    if value is None or isinstance(value, Number | str | Grouping | FairnessScorer | BudgetRule):
        return repr(value)
    if isclass(value) or isroutine(value):
        return value.__name__
    if hasattr(value, "get_params") or hasattr(value, "get_n_splits"):
        return f"{kind}({keywords_text(_changed_parameters(value))})"
    if not isinstance(value, dict | list | tuple):
        return f"<{kind}>"
    if len(value) > _MOST_ITEMS:
        return f"<{kind} of {len(value):,}>"
    if isinstance(value, dict):
        pairs = (f"{setting_text(key)}: {setting_text(each)}" for key, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    items = ", ".join(map(setting_text, value))
    return f"[{items}]" if isinstance(value, list) else f"({items})"


def keywords_text(keywords: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={setting_text(value)}" for name, value in keywords.items())


def _changed_parameters(model: Any) -> dict[str, object]:
    """Return the parameters of an estimator or a splitter that are not at their defaults."""
    defaults = {name: each.default for name, each in signature(type(model)).parameters.items()}
    if hasattr(model, "get_params"):
        values = fitted_parameters(model)
    else:
        values = {name: getattr(model, name) for name in defaults if hasattr(model, name)}
    # XGBoost's signature hides its parameters, and leaves those that are not set at None.
    return {
        name: value
        for name, value in values.items()
        if setting_text(value) != setting_text(defaults.get(name))
    }


def installed_versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
