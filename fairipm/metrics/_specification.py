"""What is measured: the one record that metrics, scorers, searches, audits and budgets share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fairipm._data.checks import check_count, check_number, check_option, quoted
from fairipm._data.frames import as_mapping
from fairipm._data.strata import CRITERIA
from fairipm._grouping import Grouping, check_grouping
from fairipm._types import RESPONSE_METHODS, Budget, ColumnKeys, Label, SelectionRate
from fairipm.metrics._decision import Decision
from fairipm.metrics._predictions import LOSSES

# The arguments that every metric takes, and those that say who gets the favourable outcome.
SHARED = (
    *("criterion", "grouping", "pos_label", "labels"),
    *("target_type", "n_strata", "loss", "power"),
)
OF_DECISION = "threshold", "selection_rate", "favorable"
_OF_BINS = "criterion", "n_strata"


@dataclass(frozen=True, kw_only=True)
class Specification:
    """Most fields are the public arguments of the same names.

    `vars` of one holds no class of ours but the user's own `Grouping`, so a model can save that.
    """

    metric: str | Callable[..., float] = "kolmogorov"
    metric_params: dict[str, Any] = field(default_factory=dict)  # such as the `p` of "lp"
    response_method: str = "auto"
    sensitive_columns: ColumnKeys = None
    control_columns: ColumnKeys = None

    criterion: str = "statistical_parity"
    grouping: Grouping | None = None
    n_strata: int = 4
    bin_edges: list[float] | None = None  # of a numeric target, in place of `n_strata` quantiles
    loss: str = "auto"
    power: float = 1.5

    target_type: str = "auto"
    labels: ArrayLike | None = None
    pos_label: Label = None

    threshold: float | None = None
    selection_rate: SelectionRate = None
    favorable: str = "high"

    max_unfairness: Budget | None = None

    def __post_init__(self) -> None:
        check_option("response_method", self.response_method, RESPONSE_METHODS)
        check_option("criterion", self.criterion, CRITERIA)
        check_grouping(self.grouping)
        check_option("target_type", self.target_type, ("auto", "classification", "regression"))
        check_count("n_strata", self.n_strata)
        check_option("loss", self.loss, LOSSES)
        self.decision.check()

    @property
    def decision(self) -> Decision:
        return Decision(self.threshold, self.selection_rate, self.favorable)

    @property
    def classes(self) -> list[Any] | None:
        """`labels` as a list of plain values."""
        return None if self.labels is None else np.asarray(self.labels).tolist()

    @property
    def metric_name(self) -> str:
        if isinstance(self.metric, str):
            return self.metric
        return getattr(self.metric, "__name__", type(self.metric).__name__)

    def changed(self) -> dict[str, Any]:
        """Return the settings that are not at their defaults."""
        defaults = vars(Specification())
        return {k: value for k, value in vars(self).items() if repr(value) != repr(defaults[k])}

    def budgets(self, names: Sequence[Hashable], *, finite: bool = True) -> np.ndarray:
        """Return the budget of each of these attributes."""
        budgets = as_mapping(self.max_unfairness)
        if not isinstance(budgets, Mapping):
            budgets = dict.fromkeys(names, budgets)
        if set(budgets) != set(names):
            raise ValueError(
                f"max_unfairness names {quoted(budgets)}, but needs a budget for each of the "
                f"attributes {quoted(names)}. The grouping defines them."
            )
        for budget in budgets.values():
            if finite or budget != np.inf:
                check_number("max_unfairness", budget, strict=True)
        return np.array([budgets[name] for name in names], dtype=float)


def resolve(*layers: Mapping[str, Any]) -> Specification:
    """Merge settings, of which the later override the earlier. None counts as left out.

    The usual order is the estimator's, its search's, and then the caller's arguments.
    """
    known = {each.name for each in fields(Specification)}
    merged: dict[str, Any] = {}
    for layer in layers:
        given = {name: value for name, value in layer.items() if name in known}
        given = {name: value for name, value in given.items() if value is not None}
        # What replaces a setting also replaces those that only made sense beside it.
        stale = set()
        if given.keys() & {"threshold", "selection_rate"}:
            stale |= {"threshold", "selection_rate"}
        replaced = {
            name
            for name in ("metric", *_OF_BINS)
            if name in given and given[name] != merged.get(name)
        }
        if "metric" in replaced and "metric" in merged:
            stale |= {"metric_params", "max_unfairness"}
        if replaced.intersection(_OF_BINS):
            stale.add("bin_edges")
        merged = {name: value for name, value in merged.items() if name not in stale} | given
    return Specification(**merged)
