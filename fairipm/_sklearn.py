"""Every private scikit-learn name that the package uses, each with the reason it is needed."""

from abc import abstractmethod
from collections.abc import Callable
from inspect import signature
from typing import Any

from sklearn import get_config

# ScoringMonitor takes a bare scorer only if it derives from this. Any other must return a dict.
from sklearn.metrics._scorer import _BaseScorer

# Documented for developers despite its name. It takes rows of arrays, lists and pandas objects.
from sklearn.utils import _safe_indexing as indexed
from sklearn.utils.metadata_routing import get_routing_for_object

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:  # callbacks exist from scikit-learn 1.9

    class CallbackSupportMixin:  # type: ignore[no-redef]
        pass

    def with_callbacks(method: Any) -> Any:
        return method


__all__ = [
    "CallbackSupportMixin",
    "Scorer",
    "callback_context",
    "callbacks_take_weights",
    "has_callbacks",
    "indexed",
    "takes_sample_weight",
    "with_callbacks",
]


def has_callbacks(estimator: Any) -> bool:
    # `set_callbacks` has no getter.
    return bool(getattr(estimator, "_skl_callbacks", None))


def callback_context(estimator: Any) -> Any:
    # The documented way for an estimator to start its callbacks.
    return estimator._init_callback_context(max_subtasks=None) if has_callbacks(estimator) else None


def callbacks_take_weights(estimator: Any, hook: str) -> bool:
    # From 1.10 a hook's metadata is routed, and any that no callback asked for is an error.
    if not (
        hasattr(estimator, "_add_callback_routing") and get_config()["enable_metadata_routing"]
    ):
        return True
    routers = map(get_routing_for_object, estimator._skl_callbacks)
    return any(router.consumes(hook, ["sample_weight"]) for router in routers)


def takes_sample_weight(scorer: Callable[..., float]) -> bool:
    # A scorer from make_scorer takes any keyword. Only the metric inside it tells.
    inner = scorer._score_func if isinstance(scorer, _BaseScorer) else scorer
    return any(
        name == "sample_weight" or parameter.kind is parameter.VAR_KEYWORD
        for name, parameter in signature(inner).parameters.items()
    )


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
