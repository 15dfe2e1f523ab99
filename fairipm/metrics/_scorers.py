"""The metrics as scikit-learn scorers."""

from __future__ import annotations

from dataclasses import fields
from typing import Any, Self

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest

from fairipm._core import ColumnKeys, Columns, MatrixLike, ResponseMethod
from fairipm._core.docs import documented
from fairipm._core.migrations import scorer_state
from fairipm._core.sklearn import Scorer, accepts
from fairipm._data.problem import Metadata, drop_weightless
from fairipm._input.parameters import check_option
from fairipm._measure import models
from fairipm._measure.comparison import compare
from fairipm._measure.rule import (
    ABOVE_MEDIAN,
    METRICS,
    OF_DECISION,
    SHARED,
    MetricLike,
    Rule,
    merged,
)
from fairipm._measure.statistics import statistic_maker, unfairness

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
        self.params = params
        self.sensitive_columns = sensitive_columns
        self.control_columns = control_columns
        self._requests = {name: True for name in _ROUTED if name not in self.rule.columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(scorer_state(state))

    @property
    def rule(self) -> Rule:
        """What this scorer states, and nothing that it leaves to the model."""
        return Rule.of_metric(self.metric, **self.params).but(**self._reading())

    def _reading(self) -> dict[str, Any]:
        """Return the settings that say how to get the scores and the groups."""
        method = None if self.response_method == "auto" else self.response_method
        return Rule.of(
            response_method=method,
            sensitive_columns=self.sensitive_columns,
            control_columns=self.control_columns,
        ).stated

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
        stated = self.rule
        rule = models.complete_rule(estimator, stated)
        given = Metadata(sensitive_features, control_features, sample_weight)
        metadata = models.metadata_for(estimator, X, given, rule, stated)
        metadata, (X, y_true) = drop_weightless(metadata, X=X, y_true=y_true)
        if callable(rule.metric):
            y_pred = models.respond(estimator, X, rule, metadata)
            return -models.call_own_metric(y_true, y_pred, metadata, rule)
        comparison = models.compare_model(estimator, X, y_true, metadata, rule)
        return -float(unfairness(comparison).max())

    def metric_of_decisions(self, y_true: Any, y_pred: Any, **metadata: Any) -> float:
        """Serve `TunedThresholdClassifierCV`, which shows its scorer neither `X` nor the model."""
        if metadata.get("sensitive_features") is None or self.control_columns is not None:
            raise ValueError(
                "TunedThresholdClassifierCV hides X from its scorer, so the groups must be routed: "
                "call sklearn.set_config(enable_metadata_routing=True), pass sensitive_features= "
                "to fit, and leave sensitive_columns and control_columns unset."
            )
        rule = merged(self.rule, Rule.of(target_type="classification"))
        rows = Metadata(**metadata)
        if rule.needs_positive_class and rule.pos_label is None:
            raise ValueError(
                "TunedThresholdClassifierCV hides the estimator's pos_label from its scorer. Pass "
                "pos_label= to make_fairness_scorer."
            )
        if callable(rule.metric):
            return models.call_own_metric(y_true, y_pred, rows, rule)
        return float(unfairness(compare(y_true, y_pred, rows, rule)).max())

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
        shown = self._reading() | self.params
        extra = "".join(f", {name}={value!r}" for name, value in shown.items())
        metric = getattr(self.metric, "__name__", repr(self.metric))
        return f"make_fairness_scorer({metric}{extra})"


@documented(Rule)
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
    sensitive_columns : column name or position, or a list of them, default=None
        Read the groups from these columns of `X`, which needs no metadata routing. By default the
        scorer asks for `sensitive_features` to be routed to it.
    control_columns : column name or position, or a list of them, default=None
        Likewise for `control_features`.
    **metric_params
        Passed to the metric, such as `criterion` or `grouping`. What you leave out comes from
        the model's own rule, so state here whatever a grid varies. A grouping's positions count
        among the `sensitive_columns`.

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
    # Everything is checked now, because a search would turn a later error into NaN.
    if isinstance(metric, FairnessScorer):
        raise TypeError(f"{metric!r} is a scorer already. Use it as it is, or pass a name.")
    metric = Rule.of_metric(metric).metric
    for name in metric_params:
        _check_keyword(metric, name)
    scorer = FairnessScorer(
        metric, response_method, sensitive_columns, metric_params, control_columns
    )
    if scorer.rule.threshold == ABOVE_MEDIAN:
        raise ValueError("A scorer takes selection_rate=0.5 in place of threshold='above_median'.")
    if isinstance(metric, str) and metric != "ratio":
        statistic_maker(scorer.rule)  # This checks the values of the metric's own keywords.
    return scorer


def _check_keyword(metric: MetricLike, name: str) -> None:
    """Refuse a keyword that the metric does not take."""
    if isinstance(metric, str):
        allowed = [*SHARED, *METRICS[metric].keywords]
        if metric in ("ratio", "kolmogorov"):
            allowed += OF_DECISION
        check_option(f"A parameter of the {metric} metric", name, allowed)
    elif not accepts(metric, name):
        raise ValueError(f"The metric must take the keyword {name}; got {metric!r}.")


kolmogorov_scorer = make_fairness_scorer("kolmogorov")
"""The negated `kolmogorov_unfairness`, under the model's own rule."""
wasserstein_scorer = make_fairness_scorer("wasserstein")
"""The negated `wasserstein_unfairness`, under the model's own rule."""
lp_scorer = make_fairness_scorer("lp")
"""The negated `lp_unfairness`, under the model's own rule."""
kernel_scorer = make_fairness_scorer("kernel")
"""The negated `kernel_unfairness`, under the model's own rule."""
total_variation_scorer = make_fairness_scorer("total_variation")
"""The negated `total_variation_unfairness`, under the model's own rule."""
ratio_scorer = make_fairness_scorer("ratio")
"""The negated `ratio_unfairness` under the model's own rule, or else of its decisions."""
mean_scorer = make_fairness_scorer("mean")
"""The negated `mean_unfairness`, under the model's own rule."""
