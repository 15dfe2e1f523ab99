"""Look inside pipelines and other meta-estimators, and ask what metadata they want."""

from collections.abc import Iterator
from inspect import Parameter, signature
from typing import Any

from sklearn import get_config
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object

from fairipm._sklearn import takes_sample_weight

# Where meta-estimators keep the one model that they wrap. A fitted one comes first.
_INNER = ("best_estimator_", "regressor_", "estimator_", "regressor", "estimator")


def nested(estimator: Any) -> Iterator[Any]:
    """Yield an estimator, then the one that it wraps or ends in, and so on inward."""
    while estimator is not None:
        yield estimator
        if isinstance(estimator, Pipeline):
            estimator = estimator.steps[-1][1]
        else:
            own = getattr(estimator, "__dict__", {})
            estimator = next((own[name] for name in _INNER if name in own), None)


def inner_value(estimator: Any, name: str) -> Any:
    """Return the outermost attribute of this name that is not None, as it was when fitted."""
    for step in nested(estimator):
        settings = step.__fair_settings__() if hasattr(step, "__fair_path__") else {}
        if (value := settings.get(name, getattr(step, name, None))) is not None:
            return value
    return None


def trained_with(estimator: Any) -> dict[str, Any]:
    """Return the parameters that say what the fair estimator inside was trained for, if any."""
    inner = next((step for step in nested(estimator) if hasattr(step, "__fair_path__")), None)
    return {} if inner is None else inner.__fair_settings__()


def is_routing_on() -> bool:
    return get_config()["enable_metadata_routing"]


def requested(consumer: Any, method: str, metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata that a method has requested, or cannot be called without."""
    names = set()
    if is_routing_on():
        names = get_routing_for_object(consumer).consumes(method, list(metadata))
    if hasattr(consumer, method):
        parameters = signature(getattr(consumer, method)).parameters
        names |= {name for name, each in parameters.items() if each.default is Parameter.empty}
    return {name: value for name, value in metadata.items() if name in names}


def for_scorer(scorer: Any, metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the groups if a scorer asks for them, and the weights unless it cannot or will not."""
    if hasattr(scorer, "get_metadata_routing"):
        names = get_routing_for_object(scorer).consumes("score", list(metadata))
    else:
        names = set(signature(scorer).parameters)
    if takes_sample_weight(scorer):
        names |= {"sample_weight"} - declined(scorer, "score")
    return {name: value for name, value in metadata.items() if name in names}


def declined(consumer: Any, method: str) -> set[str]:
    """Return the names that a method has asked not to get, or to get only under another name."""
    if not is_routing_on():
        return set()
    routing = get_routing_for_object(consumer)
    requests = getattr(routing, method).requests if hasattr(routing, method) else {}
    return {name for name, wish in requests.items() if wish not in (None, True, name)}
