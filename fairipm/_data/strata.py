"""A criterion's partition of the rows by their target, for training and metrics alike."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, get_args

import numpy as np

from fairipm._core import Criterion
from fairipm._input.labels import positions_among, spelling
from fairipm._input.messages import quoted

ALL_ROWS = "all rows"
CRITERIA = get_args(Criterion)
CONDITIONAL_CRITERIA = ("equal_opportunity", "equalized_odds")
# A short name rounds an edge by at most the narrowest bin's width divided by this.
_ROUNDING_STEPS_IN_BIN = 20
# In each of these pairs of labels, everyone takes the second as positive.
_USUAL_PAIRS = [
    ("0", "1"),
    ("-1", "1"),
    ("false", "true"),
    ("n", "y"),
    ("no", "yes"),
    ("negative", "positive"),
]


class Strata(NamedTuple):
    """The rule that takes a target, or a class's position, to its stratum.

    The target falls in a bin between `edges`, closed on the right; `of_bin` names its stratum, or
    is -1 if the criterion ignores such rows.
    """

    edges: np.ndarray
    of_bin: np.ndarray
    names: list[str]
    is_binned: bool = False  # the target is a number, and the edges are some rows' own values

    def state(self) -> dict[str, Any]:
        """Return the saved form, in plain containers, which skops trusts."""
        return self._asdict()

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Strata":
        return cls(state["edges"], state["of_bin"], state["names"], state["is_binned"])

    @property
    def short_names(self) -> list[str]:
        """The names for messages and pages, with no more digits than tell the edges apart."""
        if not self.is_binned:
            return self.names
        narrowest = np.diff(self.edges).min(initial=np.inf)
        for digits in range(4, 18):  # 17 digits give any float64 exactly
            rounded = [float(f"{edge:.{digits}g}") for edge in self.edges]
            errors = np.abs(rounded - self.edges)
            if errors.max(initial=0) <= narrowest / _ROUNDING_STEPS_IN_BIN:
                break
        return bin_names([f"{edge:,.15g}" for edge in rounded])

    def of_rows(self, target: np.ndarray | None, n_rows: int) -> np.ndarray:
        """Return each row's stratum, or -1 if the criterion ignores the row."""
        if target is None or not len(self.edges):
            return np.zeros(n_rows, dtype=int)
        return self.of_bin[np.searchsorted(self.edges, target)]


NO_STRATA = Strata(np.zeros(0), np.zeros(1, dtype=int), [ALL_ROWS])


def make_strata(
    criterion: str,
    target: np.ndarray | None,
    weights: np.ndarray | None,
    *,
    classes: Sequence[Any] | None,
    pos_label: Any = None,
    n_strata: int = 4,
) -> Strata:
    """Build the rule for a criterion. `classes` is None for regression."""
    if criterion not in CONDITIONAL_CRITERIA or target is None:
        return NO_STRATA
    if classes is None:
        if criterion == "equal_opportunity":
            raise ValueError(
                "criterion='equal_opportunity' needs a positive class, which regression does not "
                "have. Use criterion='equalized_odds', which compares groups in bins of y."
            )
        return binned_strata(quantile_edges(target, weights, n_strata))
    positions = np.arange(len(classes))
    names = [f"y = {label!r}" for label in classes]
    if criterion == "equalized_odds":
        return Strata(positions[:-1], positions, names)
    positive = positive_class(classes, pos_label)
    return Strata(positions[:-1], np.where(positions == positive, 0, -1), [names[positive]])


def usual_positive(classes: Sequence[Any]) -> int | None:
    """Return the position of the class that everyone takes as positive, if there is one."""
    spelled = list(map(spelling, classes))
    for negative, positive in _USUAL_PAIRS:
        if spelled in ([negative, positive], [positive, negative]):
            return spelled.index(positive)
    return None


def positive_class(classes: Sequence[Any], pos_label: Any) -> int:
    """Return the position of `pos_label`, or else of the positive one of a usual pair.

    Call it only where the choice matters, since it refuses to guess.
    """
    if pos_label is None:
        position = usual_positive(classes)
    else:
        position = positions_among([pos_label], classes).item()
    if position is not None and position >= 0:
        return position
    raise ValueError(
        f"pos_label must name the positive class among {quoted(classes)}; got {pos_label!r}. It is "
        "the class whose score is measured, and whose rows equal opportunity compares."
    )


def quantile_edges(values: np.ndarray, weights: np.ndarray | None, n_bins: int) -> np.ndarray:
    """Return inner edges for bins of about equal weight, closed on the right and never empty."""
    below_top = values[values < values.max()]
    if not len(below_top):
        return np.zeros(0)
    order = np.argsort(values)
    sorted_weights = np.ones(len(values)) if weights is None else weights[order]
    total = np.cumsum(sorted_weights)
    # Nothing is divided, so that whole weights give exactly the edges that repeated rows would.
    ranks = np.searchsorted(total * n_bins, total[-1] * np.arange(1, n_bins))
    edges = values[order[ranks]]
    return np.unique(np.minimum(edges, below_top.max()))


def binned_strata(edges: np.ndarray) -> Strata:
    names = bin_names([f"{edge:.10g}" for edge in edges])
    return Strata(edges, np.arange(len(names)), names, is_binned=True)


def bin_names(edges: list[str]) -> list[str]:
    if not edges:
        return [ALL_ROWS]
    inner = [f"{low} < y ≤ {high}" for low, high in pairwise(edges)]
    return [f"y ≤ {edges[0]}", *inner, f"{edges[-1]} < y"]
