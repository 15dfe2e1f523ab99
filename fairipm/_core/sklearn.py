"""Look inside scikit-learn's wrappers and routing. Only this module uses its private names."""

from abc import abstractmethod
from collections.abc import Iterator
from inspect import Parameter, signature
from itertools import takewhile
from typing import Any

from sklearn import get_config
from sklearn.calibration import CalibratedClassifierCV

# ScoringMonitor takes a bare scorer only if it derives from this. Any other must return a dict.
from sklearn.metrics._scorer import _BaseScorer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline

# Documented for developers despite its name. It takes rows of arrays, lists and pandas objects.
from sklearn.utils import _safe_indexing as indexed  # noqa: F401
from sklearn.utils.metadata_routing import get_routing_for_object

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:  # callbacks exist from scikit-learn 1.9

    class CallbackSupportMixin:  # type: ignore[no-redef]
        pass

    def with_callbacks(method: Any) -> Any:
        return method


# Where meta-estimators keep the one model that they wrap. A fitted one comes first.
_INNER = ("best_estimator_", "regressor_", "estimator_", "regressor", "estimator")
THRESHOLD_WRAPPERS = FixedThresholdClassifier, TunedThresholdClassifierCV


def has_callbacks(estimator: Any) -> bool:
    # `set_callbacks` has no getter.
    return bool(getattr(estimator, "_skl_callbacks", None))


def callback_context(estimator: Any) -> Any:
    # The documented way for an estimator to start its callbacks.
    return estimator._init_callback_context(max_subtasks=None) if has_callbacks(estimator) else None


def callbacks_take_weights(estimator: Any, hook: str) -> bool:
    # From 1.10 a hook's metadata is routed, and any that no callback asked for is an error.
    if not (hasattr(estimator, "_add_callback_routing") and is_routing_on()):
        return True
    routers = map(get_routing_for_object, estimator._skl_callbacks)
    return any(router.consumes(hook, ["sample_weight"]) for router in routers)


class Scorer(_BaseScorer):
    """Answers the private calls that scikit-learn makes on a scorer of a quantity to minimise."""

    @abstractmethod
    def metric_of_decisions(self, y_true: Any, y_pred: Any, **metadata: Any) -> float:
        """Return the metric, not negated, without the estimator."""

    # TunedThresholdClassifierCV takes a scorer apart into these three.
    _sign = -1
    _kwargs = property(lambda self: {})
    _score_func = property(lambda self: self.metric_of_decisions)

    # A dict of scorers reads the first to plan a cache, which we do not use, and calls the second.
    _response_method = "predict"

    def _score(self, cached_call: Any, *args: Any, **metadata: Any) -> float:
        return self(*args, **metadata)

    # With routing off, a search passes weights only to a scorer that says this.
    def _accept_sample_weight(self) -> bool:
        return True

    # Some versions of the router ask for this in place of `get_metadata_routing`.
    def _get_metadata_request(self) -> Any:
        return self.get_metadata_routing()


def nested(estimator: Any) -> Iterator[Any]:
    """Yield an estimator, then the one that it wraps or ends in, and so on inward."""
    while estimator is not None:
        yield estimator
        if isinstance(estimator, Pipeline):
            estimator = estimator.steps[-1][1]
        else:
            own = getattr(estimator, "__dict__", {})
            if "calibrated_classifiers_" in own:  # a calibrator's `estimator` is never fitted
                own = vars(own["calibrated_classifiers_"][0])
            estimator = next((own[name] for name in _INNER if name in own), None)


def innermost(estimator: Any) -> Any:
    return list(nested(estimator))[-1]


def is_calibrated(estimator: Any) -> bool:
    return any(isinstance(step, CalibratedClassifierCV) for step in nested(estimator))


def fit_mark(model: Any) -> list[float]:
    """Return figures that any other fit of the model would change, and that saving does not."""
    fair = innermost(model)
    return [*fair.loss_curve_[-3:], *fair.penalty_curve_[-3:]]


def last_step(estimator: Any) -> Any:
    """Return what takes the output of `transformed`."""
    return next(step for step in nested(estimator) if not isinstance(step, Pipeline))


def transformed(estimator: Any, X: Any, metadata: Any) -> Any:
    """Apply the transformers of a pipeline, however nested."""
    for pipeline in takewhile(lambda step: isinstance(step, Pipeline), nested(estimator)):
        X = transformed_once(pipeline, X, metadata)
    return X


def transformed_once(pipeline: Pipeline, X: Any, metadata: Any) -> Any:
    for _, step in pipeline.steps[:-1]:
        if step is not None and step != "passthrough" and not hasattr(step, "fit_resample"):
            X = step.transform(X, **requested(step, "transform", metadata.given()))
    return X


def accepts(function: Any, keyword: str) -> bool:
    parameters = signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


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
    # A scorer from make_scorer takes any keyword. Only the metric inside it tells.
    if accepts(scorer._score_func if isinstance(scorer, _BaseScorer) else scorer, "sample_weight"):
        names |= {"sample_weight"} - declined(scorer, "score")
    return {name: value for name, value in metadata.items() if name in names}


def only_predicts(scoring: Any) -> bool:
    """Tell whether a `scoring` argument is sure to use `X` for nothing but predicting it."""
    is_from_make_scorer = isinstance(scoring, _BaseScorer) and not isinstance(scoring, Scorer)
    return is_from_make_scorer or not callable(scoring)


def declined(consumer: Any, method: str) -> set[str]:
    """Return the names that a method has asked not to get, or to get only under another name."""
    if not is_routing_on():
        return set()
    routing = get_routing_for_object(consumer)
    routing = getattr(routing, "_self_request", None) or routing  # from 1.10, ours are routers
    requests = getattr(routing, method).requests if hasattr(routing, method) else {}
    return {name for name, wish in requests.items() if wish not in (None, True, name)}
