"""Look inside scikit-learn's wrappers and routing. Only this module uses its private names."""

from abc import abstractmethod
from collections.abc import Iterator
from inspect import Parameter, signature
from typing import Any

from sklearn import get_config
from sklearn.calibration import CalibratedClassifierCV

# ScoringMonitor takes a bare scorer only if it derives from this. Any other must return a dict.
from sklearn.metrics._scorer import _BaseScorer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline

# Despite its name, this is documented. It takes rows of arrays, lists and pandas objects.
from sklearn.utils import _safe_indexing as indexed  # noqa: F401
from sklearn.utils.metadata_routing import get_routing_for_object

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:  # callbacks exist from scikit-learn 1.9

    class CallbackSupportMixin:  # type: ignore[no-redef]
        pass

    def with_callbacks(method: Any) -> Any:
        return method


# Meta-estimators keep the one model that they wrap under these names. A fitted one comes first.
_INNER = ("best_estimator_", "regressor_", "estimator_", "regressor", "estimator")
THRESHOLD_WRAPPERS = FixedThresholdClassifier, TunedThresholdClassifierCV


def has_callbacks(estimator: Any) -> bool:
    # `set_callbacks` has no getter.
    return bool(getattr(estimator, "_skl_callbacks", None))


def callback_context(estimator: Any) -> Any:
    """Start an estimator's callbacks and return their context, or None if it has no callbacks."""
    if not has_callbacks(estimator):
        return None
    # Despite its name, this is the documented way to start them.
    return estimator._init_callback_context(max_subtasks=None)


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

    @property
    def _kwargs(self) -> dict[str, Any]:
        return {}

    @property
    def _score_func(self) -> Any:
        return self.metric_of_decisions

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
        estimator = _wrapped_by(estimator)


def _wrapped_by(estimator: Any) -> Any:
    """Return the estimator that this one wraps or ends in, or None."""
    if isinstance(estimator, Pipeline):
        return estimator.steps[-1][1]
    attributes = getattr(estimator, "__dict__", {})
    if "calibrated_classifiers_" in attributes:  # a calibrator's `estimator` is never fitted
        attributes = vars(attributes["calibrated_classifiers_"][0])
    for name in _INNER:
        if name in attributes:
            return attributes[name]
    return None


def innermost(estimator: Any) -> Any:
    return list(nested(estimator))[-1]


def is_calibrated(estimator: Any) -> bool:
    return any(isinstance(step, CalibratedClassifierCV) for step in nested(estimator))


def fit_mark(model: Any) -> list[float]:
    """Return figures that any other fit of the model would change, and that saving does not."""
    fair = innermost(model)
    return [*fair.loss_curve_[-3:], *fair.penalty_curve_[-3:]]


def last_step(estimator: Any) -> Any:
    """Return the outermost estimator that is no pipeline. It takes the output of `transformed`."""
    return next(step for step in nested(estimator) if not isinstance(step, Pipeline))


def transformed(estimator: Any, X: Any, metadata: Any) -> Any:
    """Apply the transformers of a pipeline, however nested."""
    for step in nested(estimator):
        if not isinstance(step, Pipeline):
            break
        X = transformed_once(step, X, metadata)
    return X


def transformed_once(pipeline: Pipeline, X: Any, metadata: Any) -> Any:
    """Apply every step of one pipeline but its last. A resampler acts only in `fit`."""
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
    metric = scorer._score_func if isinstance(scorer, _BaseScorer) else scorer
    if accepts(metric, "sample_weight"):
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
    # From scikit-learn 1.10, our estimators are routers, which keep their own requests inside.
    routing = getattr(routing, "_self_request", None) or routing
    if not hasattr(routing, method):
        return set()
    requests = getattr(routing, method).requests
    return {name for name, wish in requests.items() if wish not in (None, True, name)}
