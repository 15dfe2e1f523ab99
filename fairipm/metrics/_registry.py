"""The one list of metrics, with all that the rest of the package must know of each."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np

from fairipm._data.metadata import Metadata
from fairipm.metrics import _measures
from fairipm.metrics._comparison import compare
from fairipm.metrics._means import mean
from fairipm.metrics._measures import Measure, unfairness_by_attribute
from fairipm.metrics._ratios import ratio
from fairipm.metrics._specification import Specification


@dataclass(frozen=True, kw_only=True)
class Metric:
    make: Callable[..., Measure]  # takes the arguments that are the metric's own
    title: str  # for a reader who is not a statistician
    is_distance: bool = True  # between whole distributions, so `unfairness_report` lists it
    can_certify: bool = False
    can_train: bool = False  # as a budget on the boosting estimators

    @property
    def parameters(self) -> list[str]:
        return list(signature(self.make).parameters)


METRICS = {
    "kolmogorov": Metric(
        make=_measures.kolmogorov, title="largest gap", can_certify=True, can_train=True
    ),
    "wasserstein": Metric(make=_measures.wasserstein, title="average shift (Wasserstein)"),
    "lp": Metric(make=_measures.lp, title="Lp distance"),
    "kernel": Metric(make=_measures.kernel, title="kernel distance"),
    "total_variation": Metric(make=_measures.total_variation, title="total variation"),
    "ratio": Metric(
        make=ratio, title="lowest impact ratio", is_distance=False, can_certify=True, can_train=True
    ),
    "mean": Metric(make=mean, title="gap between averages", is_distance=False, can_train=True),
}


def metric_of(specification: Specification, purpose: str = "This") -> Metric:
    """`purpose` starts the sentence with which a user's own function is refused."""
    if not isinstance(specification.metric, str):
        raise ValueError(
            f"{purpose} needs one of the metrics {list(METRICS)}, because nothing is known of how "
            f"your own function {specification.metric_name!r} behaves. Pass one of those as metric."
        )
    return METRICS[specification.metric]


def own_params(specification: Specification) -> dict[str, Any]:
    """Return the arguments that only this metric takes."""
    wanted = metric_of(specification).parameters
    of_decision = {k: value for k, value in vars(specification.decision).items() if k in wanted}
    return specification.metric_params | of_decision


def measure_of(specification: Specification) -> Measure:
    return metric_of(specification).make(**own_params(specification))


def unfairness(y_true: Any, y_pred: Any, metadata: Metadata, specification: Specification) -> float:
    measure = measure_of(specification)
    comparison = compare(y_true, y_pred, metadata, specification, measure.needs)
    return float(unfairness_by_attribute(comparison, measure).max())


def budgets_of(
    specification: Specification, names: Sequence[Hashable], *, finite: bool = True
) -> np.ndarray:
    """Return each attribute's budget, and refuse one that was typed as a percentage."""
    budgets = specification.budgets(names, finite=finite)
    if isinstance(specification.metric, str) and ((budgets > 1) & np.isfinite(budgets)).any():
        are_probabilities = (
            specification.target_type == "classification"
            and specification.response_method != "decision_function"
            and specification.criterion != "risk_parity"
        )
        is_relative = specification.metric_params.get("relative")
        if are_probabilities or is_relative or not measure_of(specification).needs.units:
            raise ValueError(
                f"max_unfairness={specification.max_unfairness!r} limits nothing, because this "
                "metric is a share, from 0 to 1. For 5%, pass 0.05."
            )
    return budgets
