"""The metrics as scikit-learn scorers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from typing import Any, Self, TypeAlias

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest

from fairipm._data.checks import check_option
from fairipm._data.metadata import Metadata, drop_weightless
from fairipm._grouping import check_grouping
from fairipm._sklearn import Scorer
from fairipm._types import ColumnKeys, Columns, MatrixLike, ResponseMethod
from fairipm._warnings import warn
from fairipm._wrappers import inner_value, trained_with
from fairipm.metrics import _unfairness
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._measures import unfairness_by_attribute
from fairipm.metrics._own_metric import call_own_metric, takes
from fairipm.metrics._registry import METRICS, measure_of, unfairness
from fairipm.metrics._responses import (
    compare_model,
    describe,
    from_columns,
    needs_positive_class,
    respond,
    with_columns,
)
from fairipm.metrics._specification import OF_DECISION, SHARED, Specification, resolve

MetricLike: TypeAlias = str | Callable[..., float]  # a name, a metric function, or our scorer
_ROUTED = [each.name for each in fields(Metadata)]


class FairnessScorer(Scorer):
    """Scores an estimator by its negated unfairness. Build one with `make_fairness_scorer`."""

    def __init__(
        self,
        metric: MetricLike,
        response_method: str,
        sensitive_columns: ColumnKeys,
        params: dict[str, Any],
        control_columns: ColumnKeys = None,
    ) -> None:
        self.metric = metric
        self.response_method = response_method
        self.sensitive_columns = sensitive_columns
        self.control_columns = control_columns
        self.params = params
        columns = from_columns(resolve(self.settings))
        self._requests = {name: True for name in _ROUTED if name not in columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "control_columns" not in state:  # saved in format 1
            requests = {"control_features": True, **state["_requests"]}
            state = {**state, "control_columns": None, "_requests": requests}
        self.__dict__.update(state)

    def __call__(
        self,
        estimator: BaseEstimator,
        X: MatrixLike,
        y_true: ArrayLike | None = None,
        *,
        sensitive_features: Columns | None = None,
        control_features: Columns | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        metadata = Metadata(
            sensitive_features=sensitive_features,
            control_features=control_features,
            sample_weight=sample_weight,
        )
        specification = resolve(describe(estimator), self.settings)
        if isinstance(self.metric, str):
            comparison = self.compare(estimator, X, y_true, metadata)
            return -float(unfairness_by_attribute(comparison, measure_of(specification)).max())
        metadata = with_columns(X, metadata, specification)
        metadata, (X, y_true) = drop_weightless(metadata, X=X, y_true=y_true)
        y_pred = respond(estimator, X, specification, metadata)
        return -call_own_metric(y_true, y_pred, metadata, specification)

    @property
    def settings(self) -> dict[str, Any]:
        """What this scorer says of a `Specification`, and nothing that it leaves open."""
        shared = {
            name: self.params[name] for name in (*SHARED, *OF_DECISION) if name in self.params
        }
        return shared | {
            "metric": self.metric,
            "metric_params": {k: value for k, value in self.params.items() if k not in shared},
            "response_method": self.response_method,
            "sensitive_columns": self.sensitive_columns,
            "control_columns": self.control_columns,
        }

    def compare(
        self, estimator: BaseEstimator, X: MatrixLike, y_true: ArrayLike | None, metadata: Metadata
    ) -> Comparison:
        """Predict, and split the rows into what the metric compares."""
        specification = resolve(describe(estimator), self.settings)
        comparison = compare_model(estimator, X, y_true, metadata, specification)
        if inner_value(estimator, "group_labels_") is not None:
            self._warn_of_defaults(resolve(*model_settings(estimator)), comparison)
        return comparison

    def _warn_of_defaults(self, trained: Specification, comparison: Comparison) -> None:
        """Say so if a default, and not the caller, asks another question than the model's own."""
        grouping, attribute = check_grouping(trained.grouping), comparison.encoded.attributes[0]
        is_crossed = isinstance(attribute.labels[0], tuple)
        has_reference = grouping.reference in attribute.labels
        contradicts = {
            "criterion": trained.criterion != "statistical_parity",
            "n_strata": comparison.strata.is_binned and trained.n_strata != Specification.n_strata,
            "grouping": (is_crossed and grouping.attributes is not None)
            or (has_reference and (len(attribute.labels) > 2 or self.metric == "ratio"))
            or comparison.encoded.over_controls not in (None, grouping.over_controls),
        }
        for name, is_contradicted in contradicts.items():
            if is_contradicted and self.params.get(name) is None:
                own, default = getattr(trained, name), getattr(Specification, name)
                default = check_grouping(default) if name == "grouping" else default
                warn(
                    f"The model was trained with {name}={own!r}, but this measures with the "
                    f"default, {name}={default!r}. Pass the one that you mean as {name}= to "
                    "make_fairness_scorer, or to the plot."
                )

    def metric_of_decisions(self, y_true: Any, y_pred: Any, **metadata: Any) -> float:
        """Serve `TunedThresholdClassifierCV`, which shows its scorer neither `X` nor the model."""
        if metadata.get("sensitive_features") is None or self.control_columns is not None:
            raise ValueError(
                "TunedThresholdClassifierCV hides X from its scorer, so the groups must be routed: "
                "call sklearn.set_config(enable_metadata_routing=True), pass sensitive_features= "
                "to fit, and leave sensitive_columns and control_columns unset."
            )
        specification = resolve({"target_type": "classification"}, self.settings)
        if needs_positive_class(specification) and specification.pos_label is None:
            raise ValueError(
                "TunedThresholdClassifierCV hides the estimator's pos_label from its scorer. Pass "
                "pos_label= to make_fairness_scorer."
            )
        measured = unfairness if isinstance(self.metric, str) else call_own_metric
        return measured(y_true, y_pred, Metadata(**metadata), specification)

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """Change how the three keywords are routed. Each starts as True."""
        for name in requests:
            check_option("A routed name", name, _ROUTED)
        self._requests = {**self._requests, **requests}  # type: ignore[dict-item]
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        """Return what this scorer asks scikit-learn to route to it."""
        request = MetadataRequest(owner=repr(self))
        for name, alias in self._requests.items():
            request.score.add_request(param=name, alias=alias)
        return request

    def __repr__(self) -> str:
        options = {
            "response_method": None if self.response_method == "auto" else self.response_method,
            "sensitive_columns": self.sensitive_columns,
            "control_columns": self.control_columns,
        }
        shown = {name: value for name, value in options.items() if value is not None} | self.params
        extra = "".join(f", {name}={value!r}" for name, value in shown.items())
        metric = getattr(self.metric, "__name__", repr(self.metric))
        return f"make_fairness_scorer({metric}{extra})"


def make_fairness_scorer(
    metric: MetricLike = "kolmogorov",
    *,
    response_method: ResponseMethod = "auto",
    sensitive_columns: ColumnKeys = None,
    control_columns: ColumnKeys = None,
    **metric_params: object,
) -> FairnessScorer:
    """Make a scorer that returns the negated unfairness of any estimator, so higher is fairer.

    Parameters
    ----------
    metric : str or function, default="kolmogorov"
        "kolmogorov", "ratio", "mean", "wasserstein", "lp", "kernel" or "total_variation", or the
        function of that name. Your own function, `f(y_true, y_pred, *, sensitive_features, ...)`,
        must return 0 for a fair model and more for an unfair one. Of two classes' scores it gets
        the positive one's. It has no interval, certificate or noise floor.
    response_method : {"auto", "predict_proba", "decision_function", "predict"}, default="auto"
        "auto" uses probabilities if the estimator has them, and `predict` otherwise. For the ratio
        without a cut-off it uses `predict`.
    sensitive_columns : column name or position, or a list of them, default=None
        Read the groups from these columns of `X`, which needs no metadata routing. By default the
        scorer asks for `sensitive_features` to be routed to it.
    control_columns : column name or position, or a list of them, default=None
        Likewise for `control_features`.
    **metric_params
        Passed to the metric, such as `criterion` or `grouping`. `labels`, `pos_label` and
        `target_type` are filled in from the estimator, as is a fair regressor's `loss`. Its
        `criterion` and `grouping` are not, and a default that contradicts them draws a warning. A
        grouping's positions count among the `sensitive_columns`.

    Returns
    -------
    scorer : callable
        `scorer(estimator, X, y_true)`, with the keywords `sensitive_features`, `control_features`
        and `sample_weight`.

    Examples
    --------
    >>> make_fairness_scorer("wasserstein", criterion="equalized_odds")
    make_fairness_scorer('wasserstein', criterion='equalized_odds')
    """
    ours = (name for name in METRICS if metric is getattr(_unfairness, f"{name}_unfairness"))
    metric = next(ours, metric)
    # Checked now, because a search would turn a later error into NaN.
    if callable(metric):
        for parameter in "sensitive_features", *metric_params:
            if not takes(metric, parameter):
                raise ValueError(
                    f"metric must be one of {list(METRICS)}, or a function of y_true and y_pred "
                    f"that takes the keyword {parameter}; got {metric!r}."
                )
    else:
        check_option("metric", metric, METRICS)
        allowed = [*SHARED, *METRICS[metric].parameters]
        for parameter in metric_params:
            check_option(f"A parameter of the {metric} metric", parameter, allowed)
    scorer = FairnessScorer(
        metric, response_method, sensitive_columns, metric_params, control_columns
    )
    if not callable(metric):
        measure_of(resolve(scorer.settings))
    return scorer


def metric_settings(metric: MetricLike | None) -> dict[str, Any]:
    """Return what the `metric` of an estimator, a search or an audit says of a `Specification`."""
    if metric is None or isinstance(metric, FairnessScorer):
        return {} if metric is None else metric.settings
    return {"metric": make_fairness_scorer(metric).metric}


def model_settings(estimator: BaseEstimator) -> list[dict[str, Any]]:
    """Return the layers of settings that the fair estimator inside was trained for."""
    trained = trained_with(estimator)
    layers = [{name: trained.get(name) for name in ("criterion", "grouping", "n_strata")}]
    if (budget := trained.get("max_unfairness")) is not None:
        layers.append(metric_settings(trained["metric"]) | {"max_unfairness": budget})
    return layers


kolmogorov_scorer = make_fairness_scorer("kolmogorov")
"""The negated `kolmogorov_unfairness`, for statistical parity."""
wasserstein_scorer = make_fairness_scorer("wasserstein")
"""The negated `wasserstein_unfairness`, for statistical parity."""
lp_scorer = make_fairness_scorer("lp")
"""The negated `lp_unfairness`, for statistical parity."""
kernel_scorer = make_fairness_scorer("kernel")
"""The negated `kernel_unfairness`, for statistical parity."""
total_variation_scorer = make_fairness_scorer("total_variation")
"""The negated `total_variation_unfairness`, for statistical parity."""
ratio_scorer = make_fairness_scorer("ratio")
"""The negated `ratio_unfairness` of the estimator's decisions, for statistical parity."""
mean_scorer = make_fairness_scorer("mean")
"""The negated `mean_unfairness`, for statistical parity."""
