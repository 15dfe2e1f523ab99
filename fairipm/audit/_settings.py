"""Settings and versions as text. A plain `repr` would print any table that a model holds."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from inspect import Parameter, isclass, isroutine, signature
from numbers import Number
from typing import Any

import numpy as np

from fairipm._budget import BudgetRule
from fairipm._grouping import Grouping
from fairipm.metrics._scorers import FairnessScorer

_LIBRARIES = "fairipm", "numpy", "scipy", "pandas", "scikit-learn", "matplotlib", "jax", "lightgbm"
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


def keywords_text(keywords: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={setting_text(value)}" for name, value in keywords.items())


def _changed_parameters(model: Any) -> dict[str, object]:
    """Return the parameters of an estimator or a splitter that are not at their defaults."""
    defaults = {name: each.default for name, each in signature(type(model)).parameters.items()}
    if hasattr(model, "get_params"):
        values = model.get_params(deep=False)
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
