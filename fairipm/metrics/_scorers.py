"""The metrics as scikit-learn scorers."""

from collections.abc import Callable, Hashable, Sequence
from inspect import signature
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest

from fairipm._data.checks import check_alignment, check_option
from fairipm._data.groups import column_position
from fairipm._data.problem import Metadata, metadata_of_fit
from fairipm._sklearn import Scorer
from fairipm._types import Columns, MatrixLike, ResponseMethod
from fairipm._warnings import warn
from fairipm._wrappers import inner_value, is_routing_on
from fairipm.metrics._comparison import Comparison, Options, compare
from fairipm.metrics._measures import Measure, unfairness_by_attribute
from fairipm.metrics._responses import (
    RESPONSE_METHODS,
    respond,
    warn_of_absent_groups,
    with_all_classes,
)
from fairipm.metrics._unfairness import MEASURES, METRICS

MetricName = Literal["kolmogorov", "wasserstein", "lp", "kernel", "total_variation", "ratio"]
ColumnKeys = Hashable | Sequence[Hashable]


class FairnessScorer(Scorer):
    """Scores an estimator by its negated unfairness. Build one with `make_fairness_scorer`."""

    def __init__(
        self,
        metric: str,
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
        columns = Metadata(sensitive_columns, control_columns).given()
        self._requests = {name: True for name in Metadata._fields if name not in columns}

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
        metadata = Metadata(sensitive_features, control_features, sample_weight)
        comparison = self.compare(estimator, X, y_true, metadata)
        return -float(unfairness_by_attribute(comparison, self.measure).max())

    @property
    def measure(self) -> Measure:
        return MEASURES[self.metric](**self.own_params)

    @property
    def own_params(self) -> dict[str, Any]:
        """The arguments that only this metric takes."""
        return {name: value for name, value in self.params.items() if name not in Options._fields}

    @property
    def method(self) -> str:
        """The response method, once a metric that needs decisions has had its say."""
        is_free = self.response_method == "auto"
        return "predict" if is_free and self.measure.needs.labels else self.response_method

    def compare(self, estimator: Any, X: Any, y_true: Any, metadata: Metadata) -> Comparison:
        """Predict, and split the rows into what the metric compares."""
        metadata = self.metadata(X, metadata)
        check_alignment(X=X, y_true=y_true, **metadata.given())
        y_pred, described = respond(estimator, X, self.method, metadata)
        y_pred, options = self.options(y_true, y_pred, described)
        comparison = compare(y_true, y_pred, metadata, options, self.measure.needs)
        warn_of_absent_groups(inner_value(estimator, "group_labels_"), comparison)
        return comparison

    def options(self, y_true: Any, y_pred: Any, defaults: dict[str, Any]) -> tuple[Any, Options]:
        """Lay this scorer's arguments over the defaults, and give `y_pred` a column a class."""
        own = {name: value for name, value in self.params.items() if name in Options._fields}
        params = defaults | {name: value for name, value in own.items() if value is not None}
        is_labels = defaults.get("target_type") == "classification" and np.ndim(y_pred) == 1
        reads_labels = params.get("target_type") == "classification"
        has_threshold = self.params.get("threshold") is not None
        if is_labels and reads_labels and has_threshold and own.get("criterion") != "risk_parity":
            raise ValueError(
                "threshold needs scores, but the classifier was asked for its predicted labels. "
                "Leave out threshold, or pass response_method='decision_function' or, if it has "
                "probabilities, 'predict_proba'."
            )
        needs_positive = (
            self.measure.needs.direction or params.get("criterion") == "equal_opportunity"
        )
        y_pred, params = with_all_classes(y_true, y_pred, params, needs_positive)
        return self.as_measured(y_pred), Options(**params)

    def as_measured(self, y_pred: Any) -> Any:
        """Read as a number, a binary classifier's margin is that of its second class."""
        is_number = self.params.get("target_type") == "regression"
        is_margin = self.method == "decision_function" and np.shape(y_pred)[1:] == (2,)
        return np.asarray(y_pred)[:, 1] if is_number and is_margin else y_pred

    def metadata(self, X: Any, given: Metadata) -> Metadata:
        """Add to the call's metadata what this scorer reads from columns of `X`."""
        from_columns = Metadata(self.sensitive_columns, self.control_columns).given()
        result = given.given()
        if given.sensitive_features is None and (fitting := metadata_of_fit(X)):
            own = fitting._replace(sample_weight=None).given()
            result |= {name: own[name] for name in own if name not in from_columns}
        for name, columns in from_columns.items():
            argument = name.replace("features", "columns")
            if name in result:
                raise ValueError(
                    f"This scorer reads {argument}, but also got {name}. Use one or the other."
                )
            result[name] = _take_columns(X, columns, argument)
        if "sensitive_features" not in result:
            raise _no_groups()
        return Metadata(**result)

    def metric_of_decisions(self, y_true: Any, y_pred: Any, **metadata: Any) -> float:
        """Serve `TunedThresholdClassifierCV`, which shows its scorer neither `X` nor the model."""
        if metadata.get("sensitive_features") is None or self.control_columns is not None:
            raise ValueError(
                "TunedThresholdClassifierCV hides X from its scorer, so the groups must be routed: "
                "call sklearn.set_config(enable_metadata_routing=True), pass sensitive_features= "
                "to fit, and leave sensitive_columns and control_columns unset."
            )
        params = {"target_type": "classification", **self.params}
        matters = self.measure.needs.direction or params.get("criterion") == "equal_opportunity"
        if matters and params.get("pos_label") is None:
            warn(
                "TunedThresholdClassifierCV hides the estimator's pos_label from its scorer, so "
                f"{max(np.unique(y_true).tolist())!r} is taken as the positive class. Pass "
                "pos_label= to make_fairness_scorer."
            )
        return METRICS[self.metric](y_true, y_pred, **metadata, **params)

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """Change how the three keywords are routed. Each starts as True."""
        for name in requests:
            check_option("A routed name", name, Metadata._fields)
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
        return f"make_fairness_scorer({self.metric!r}{extra})"


def make_fairness_scorer(
    metric: MetricName | Callable[..., float] = "kolmogorov",
    *,
    response_method: ResponseMethod = "auto",
    sensitive_columns: ColumnKeys = None,
    control_columns: ColumnKeys = None,
    **metric_params: object,
) -> FairnessScorer:
    """Make a scorer that returns the negated unfairness of any estimator, so higher is fairer.

    Parameters
    ----------
    metric : {"kolmogorov", "wasserstein", "lp", "kernel", "total_variation", "ratio"}
        Or the metric function of that name.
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
        `grouping` is not. A grouping's positions count among the `sensitive_columns`.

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
    name = next((name for name, function in METRICS.items() if function is metric), metric)
    check_option("metric", name, MEASURES)
    check_option("response_method", response_method, RESPONSE_METHODS)
    # Checked now, because a search would turn a later error into NaN.
    allowed = [*Options._fields, *signature(MEASURES[str(name)]).parameters]
    for parameter in metric_params:
        check_option(f"A parameter of the {name} metric", parameter, allowed)
    scorer = FairnessScorer(
        str(name), response_method, sensitive_columns, metric_params, control_columns
    )
    scorer.options(None, None, {})[1].check()
    return scorer


def as_scorer(metric: Any) -> FairnessScorer:
    """Return a search's `metric` as a scorer."""
    return metric if isinstance(metric, FairnessScorer) else make_fairness_scorer(metric)


def _no_groups() -> ValueError:
    fix = "Pass sensitive_features= to the search's fit, or in params= to cross_validate"
    if not is_routing_on():
        fix = "Call sklearn.set_config(enable_metadata_routing=True) first. Then p" + fix[1:]
    return ValueError(
        f"The fairness scorer got no sensitive_features. {fix}. Or, if the groups are in X, "
        "use make_fairness_scorer(sensitive_columns=...), which needs no routing."
    )


def _take_columns(X: Any, columns: Any, argument: str) -> Any:
    keys = [columns] if np.ndim(columns) == 0 else list(columns)
    if not hasattr(X, "shape"):
        X = np.array(X, dtype=object)
    names = list(getattr(X, "columns", range(X.shape[1])))
    positions = [column_position(names, key, argument, "X") for key in keys]
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, positions]
    if hasattr(X, "columns"):
        return X[:, positions]
    return X.tocsr()[:, positions].toarray() if hasattr(X, "tocsr") else X[:, positions]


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
