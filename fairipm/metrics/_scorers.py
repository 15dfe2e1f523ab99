"""The metrics as scikit-learn scorers."""

from inspect import signature
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from fairipm._data.checks import check_alignment, check_option, listed
from fairipm._data.strata import CRITERIA
from fairipm._warnings import warn
from fairipm.metrics._comparison import Comparison, compare, unfairness
from fairipm.metrics._measures import MEASURES, Measure, make_measure
from fairipm.metrics._unfairness import METRICS

_RESPONSE_METHODS = ("auto", "predict_proba", "decision_function", "predict")
_FROM_THE_CALL = ("y_true", "y_pred", "sensitive_features", "sample_weight")


def final_step(estimator: Any) -> Any:
    """Return the estimator at the end of a pipeline, however nested."""
    return final_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def _chosen_step(estimator: Any) -> Any:
    """Look through searches as well as pipelines."""
    step = final_step(estimator)
    return _chosen_step(step.best_estimator_) if hasattr(step, "best_estimator_") else step


def respond(estimator: Any, X: Any, response_method: str) -> tuple[Any, dict[str, Any]]:
    """Return an estimator's scores, and the metric arguments that say what they are."""
    check_option("response_method", response_method, _RESPONSE_METHODS)
    if response_method == "auto":
        # A margin is left alone: risk parity cannot use it, and its scale is arbitrary.
        has_probabilities = hasattr(estimator, "predict_proba") and not is_regressor(estimator)
        response_method = "predict_proba" if has_probabilities else "predict"
    y_pred = getattr(estimator, response_method)(X)
    if is_classifier(estimator):
        pos_label = getattr(_chosen_step(estimator), "pos_label", None)
        described = {"labels": estimator.classes_, "pos_label": pos_label}
        return y_pred, {**described, "target_type": "classification"}
    return y_pred, {"target_type": "regression"} if is_regressor(estimator) else {}


class FairnessScorer:
    """Scores an estimator by its negated unfairness. Build one with `make_fairness_scorer`."""

    def __init__(
        self, metric: str, response_method: str, sensitive_columns: Any, params: dict[str, Any]
    ) -> None:
        self.metric = metric
        self.response_method = response_method
        self.sensitive_columns = sensitive_columns
        self.params = params
        self._requests: dict[str, Any] = {"sample_weight": True}
        if sensitive_columns is None:
            self._requests["sensitive_features"] = True

    def __call__(
        self,
        estimator: Any,
        X: Any,
        y_true: Any = None,
        *,
        sensitive_features: Any = None,
        sample_weight: Any = None,
    ) -> float:
        groups = self._groups(X, sensitive_features)
        check_alignment(X=X, y_true=y_true, sensitive_features=groups, sample_weight=sample_weight)
        y_pred, described = respond(estimator, X, self.response_method)
        comparison, measure = self._compare(y_true, y_pred, groups, sample_weight, described)
        trained_on = getattr(_chosen_step(estimator), "group_labels_", None)
        if trained_on is not None:
            warn_of_absent_groups(trained_on.tolist(), comparison.labels)
        return -unfairness(comparison, measure)

    def _compare(
        self, y_true: Any, y_pred: Any, groups: Any, sample_weight: Any, defaults: dict[str, Any]
    ) -> tuple[Comparison, Measure]:
        measure, shared = make_measure(self.metric, {**defaults, **self.params})
        data = {"sensitive_features": groups, "sample_weight": sample_weight}
        return compare(y_true, y_pred, **data, **shared), measure

    def _groups(self, X: Any, sensitive_features: Any) -> Any:
        if self.sensitive_columns is not None:
            if sensitive_features is not None:
                raise ValueError(
                    "This scorer reads its groups from sensitive_columns, but was also given "
                    "sensitive_features. Use one or the other."
                )
            return _take_columns(X, self.sensitive_columns)
        if sensitive_features is None:
            raise _no_groups()
        return sensitive_features

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """Change how `sensitive_features` and `sample_weight` are routed. Both start as True."""
        for name in requests:
            check_option("A routed name", name, ("sensitive_features", "sample_weight"))
        self._requests = {**self._requests, **requests}
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        """Return what this scorer asks scikit-learn to route to it."""
        request = MetadataRequest(owner=repr(self))
        for name, alias in self._requests.items():
            request.score.add_request(param=name, alias=alias)
        return request

    def __repr__(self) -> str:
        options = (
            {"response_method": self.response_method} if self.response_method != "auto" else {}
        )
        if self.sensitive_columns is not None:
            options["sensitive_columns"] = self.sensitive_columns
        extra = "".join(f", {key}={value!r}" for key, value in {**options, **self.params}.items())
        return f"make_fairness_scorer({self.metric!r}{extra})"

    # scikit-learn expects these of any scorer: the first in searches with weights, and the
    # others in TunedThresholdClassifierCV, which calls the metric itself on thresholded labels.

    def _accept_sample_weight(self) -> bool:
        return True

    _sign = -1
    _get_metadata_request = get_metadata_routing  # the name that scikit-learn 1.6 asks for

    @property
    def _kwargs(self) -> dict[str, Any]:
        return self.params

    def _score_func(
        self, y_true: Any, y_pred: Any, *, sensitive_features: Any = None, **params: Any
    ) -> float:
        if sensitive_features is None:
            raise ValueError(
                "TunedThresholdClassifierCV hides X from its scorer, so the groups must be routed: "
                "call sklearn.set_config(enable_metadata_routing=True), pass sensitive_features= "
                "to fit, and leave sensitive_columns unset."
            )
        return METRICS[self.metric](y_true, y_pred, sensitive_features=sensitive_features, **params)


def make_fairness_scorer(
    metric: Any = "kolmogorov",
    *,
    response_method: str = "auto",
    sensitive_columns: Any = None,
    **metric_params: Any,
) -> FairnessScorer:
    """Make a scorer that returns the negated unfairness of any estimator, so higher is fairer.

    Parameters
    ----------
    metric : {"kolmogorov", "wasserstein", "lp", "kernel", "total_variation"}
        Or the metric function of that name.
    response_method : {"auto", "predict_proba", "decision_function", "predict"}
        "auto" uses probabilities if the estimator has them, and `predict` otherwise.
    sensitive_columns : column name or position, or a list of them
        Read the groups from these columns of `X`, which needs no metadata routing. By default the
        scorer asks for `sensitive_features` to be routed to it.
    **metric_params
        Passed to the metric, such as `criterion`. `labels`, `pos_label` and `target_type` are
        filled in from the estimator.

    Returns
    -------
    scorer : callable
        `scorer(estimator, X, y_true, *, sensitive_features=None, sample_weight=None)`.

    Examples
    --------
    >>> make_fairness_scorer("wasserstein", criterion="equalized_odds")
    make_fairness_scorer('wasserstein', criterion='equalized_odds')
    """
    metric = next((name for name, function in METRICS.items() if function is metric), metric)
    check_option("metric", metric, MEASURES)
    check_option("response_method", response_method, _RESPONSE_METHODS)
    # Checked now, because a search would turn a later error into NaN.
    allowed = [name for name in signature(METRICS[metric]).parameters if name not in _FROM_THE_CALL]
    for name in metric_params:
        check_option(f"A parameter of the {metric} metric", name, allowed)
    check_option("criterion", metric_params.get("criterion", CRITERIA[0]), CRITERIA)
    make_measure(metric, metric_params)
    return FairnessScorer(metric, response_method, sensitive_columns, metric_params)


def _no_groups() -> ValueError:
    fix = "Pass sensitive_features= to the search's fit, or in params= to cross_validate"
    if not get_config()["enable_metadata_routing"]:
        fix = "Call sklearn.set_config(enable_metadata_routing=True) first. Then p" + fix[1:]
    return ValueError(
        f"The fairness scorer got no sensitive_features. {fix}. Or, if the groups are in X, "
        "use make_fairness_scorer(sensitive_columns=...), which needs no routing."
    )


def _take_columns(X: Any, columns: Any) -> Any:
    keys = [columns] if np.ndim(columns) == 0 else list(columns)
    names = list(getattr(X, "columns", []))
    if not names and not hasattr(X, "shape"):
        X = np.array(X, dtype=object)
    positions = []
    for key in keys:
        if key in names:
            positions.append(names.index(key))
        elif isinstance(key, int | np.integer) and -X.shape[1] <= key < X.shape[1]:
            positions.append(int(key) % X.shape[1])
        else:
            has = f"the columns {listed(names, 20)}" if names else f"{X.shape[1]} unnamed columns"
            raise ValueError(f"sensitive_columns holds {key!r}, but X has {has}.")
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, positions]
    return X.tocsr()[:, positions].toarray() if hasattr(X, "tocsr") else X[:, positions]


def warn_of_absent_groups(known: list[Any], present: list[Any]) -> None:
    # A model may be audited on other groups than it was trained on, which is no cause for alarm.
    if set(present) < set(known):
        absent = [repr(label) for label in known if label not in present]
        warn(
            f"No rows for group {listed(absent)} among those scored, so the score says nothing "
            "about it. Stratify the folds by group."
        )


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
