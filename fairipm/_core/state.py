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
        for own in state, state.get("_parameters", {}):
            if isinstance(weights := own.get("class_weight"), dict):
                # skops cannot read back boolean keys, and their integers equal them.
                own["class_weight"] = {
                    int(k) if isinstance(k, bool | np.bool_) else k: v for k, v in weights.items()
                }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        super().__setstate__(migrations.migrated(self, state, state.pop(_KEY)))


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
        if name in ("estimator", "offset") or isinstance(
            value, dict | list
        ):  # which can change in place
            parameters[name] = clone(value, safe=False)
    vars(estimator)["_parameters"] = parameters


def fitted_parameters(estimator: BaseEstimator) -> dict[str, Any]:
    return getattr(estimator, "_parameters", None) or estimator.get_params(deep=False)


def derived(estimator: BaseEstimator, attribute: str, make: Callable[[], Value]) -> Value:
    """Return what `make` derives from a fitted attribute, and keep it until that is replaced.

    It is kept outside the estimator, so that predicting changes nothing that is saved or compared.
    """
    source = vars(estimator)[attribute]
    kept = _DERIVED.setdefault(estimator, {})
    if attribute not in kept or kept[attribute][0] is not source:
        kept[attribute] = source, make()
    return kept[attribute][1]


@contextmanager
def unchanged_on_failure(estimator: Any) -> Iterator[None]:
    """Restore the estimator's attributes if the block fails. It must rebind, never mutate, them."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise
