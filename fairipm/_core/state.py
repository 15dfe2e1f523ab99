"""Guard an estimator's fitted state: against a failed fit, later changes, and across releases."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator, clone

from fairipm._core import migrations

_KEY = "_fairipm_format"
_DERIVED: WeakKeyDictionary[BaseEstimator, dict[str, tuple[Any, Any]]] = WeakKeyDictionary()
Value = TypeVar("Value")


class VersionedEstimator(BaseEstimator):
    """An estimator that updates a state saved by an earlier release, and refuses a later one."""

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), _KEY: migrations.FORMAT_VERSION}
        state.pop("_fit_rows", None)  # a callback may save the model that it is shown
        for parameters in state, state.get("_parameters", {}):
            if isinstance(parameters.get("class_weight"), dict):
                parameters["class_weight"] = _without_boolean_keys(parameters["class_weight"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop(_KEY)
        super().__setstate__(migrations.migrated(self, state, version))


def _without_boolean_keys(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Replace boolean keys, which skops cannot read back, with the integers that equal them."""
    return {
        int(key) if isinstance(key, bool | np.bool_) else key: value
        for key, value in mapping.items()
    }


def cut_class(model: object) -> int | None:
    """Return the position of the class that a fitted classifier gives from its `threshold_` up."""
    return getattr(model, "_cut_class", None)


def is_fair(step: object) -> bool:
    """Tell whether this is one of the four estimators."""
    return isinstance(step, VersionedEstimator) and hasattr(step, "fairness_weight")


def remember_parameters(estimator: BaseEstimator) -> None:
    """Keep the parameters that a fit used. Nothing fitted reads a live parameter again."""
    parameters = estimator.get_params(deep=False)
    for name, value in parameters.items():
        can_change_in_place = name in ("estimator", "offset") or isinstance(value, dict | list)
        if can_change_in_place:
            parameters[name] = clone(value, safe=False)
    vars(estimator)["_parameters"] = parameters


def fitted_parameters(estimator: BaseEstimator) -> dict[str, Any]:
    """Return the parameters that the fit used, or the live ones if there has been no fit."""
    return getattr(estimator, "_parameters", None) or estimator.get_params(deep=False)


def derived(estimator: BaseEstimator, attribute: str, make: Callable[[], Value]) -> Value:
    """Return what `make` derives from a fitted attribute, and keep it until that is replaced.

    It is kept outside the estimator, so that predicting changes nothing that is saved or compared.
    """
    source = vars(estimator)[attribute]
    kept = _DERIVED.setdefault(estimator, {})
    if attribute in kept:
        kept_source, value = kept[attribute]
        if kept_source is source:
            return value
    value = make()
    kept[attribute] = source, value
    return value


@contextmanager
def unchanged_on_failure(estimator: Any) -> Iterator[None]:
    """Restore the estimator's attributes if the block fails.

    The block must rebind attributes, since a change in place cannot be undone.
    """
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise
