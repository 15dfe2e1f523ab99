"""Settings and versions as text. A plain `repr` would print any table that a model holds."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from inspect import Parameter, isclass, isroutine, signature
from numbers import Integral, Number
from typing import Any

import numpy as np
import pandas as pd

from fairipm._budget import BudgetRule
from fairipm._grouping import Grouping
from fairipm._state import fitted_parameters
from fairipm.metrics._registry import own_params
from fairipm.metrics._scorers import FairnessScorer
from fairipm.metrics._specification import OF_DECISION, SHARED, Specification

_LIBRARIES = "fairipm", "numpy", "scipy", "pandas", "scikit-learn", "jax", "lightgbm"
_MOST_ITEMS = 12


def setting_text(value: Any) -> str:
    """Write out what is known to be a setting, and give only the type of anything else."""
    value = value.item() if isinstance(value, np.generic) else value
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


def audit_settings(specification: Specification, **resampling: object) -> dict[str, str]:
    settings = {name: getattr(specification, name) for name in (*SHARED, *OF_DECISION)} | resampling
    if specification.labels is not None:
        settings["labels"] = pd.Index(specification.labels).tolist()
    shown = {name: setting_text(value) for name, value in settings.items() if value is not None}
    if specification.max_unfairness is not None or specification.metric != "kolmogorov":
        own = {k: value for k, value in own_params(specification).items() if value is not None}
        shown = {"metric": f"{specification.metric}({keywords_text(own)})", **shown}
    if not isinstance(resampling["random_state"], Integral):
        shown["random_state"] = "no fixed seed, so the intervals can differ a little between runs"
    return shown


def keywords_text(keywords: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={setting_text(value)}" for name, value in keywords.items())


def _changed_parameters(model: Any) -> dict[str, object]:
    """Return the parameters of an estimator or a splitter that are not at their defaults."""
    defaults = {name: each.default for name, each in signature(type(model)).parameters.items()}
    if hasattr(model, "get_params"):
        values = fitted_parameters(model)
    else:
        values = {name: getattr(model, name) for name in defaults if hasattr(model, name)}
    return {
        name: value
        for name, value in values.items()
        if defaults.get(name) is Parameter.empty
        or setting_text(value) != setting_text(defaults.get(name))
    }


def installed_versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
