"""A criterion's partition of the rows, for training and metrics alike.

A stratum is a set of rows among which groups are compared. A cell is one group within one
stratum, numbered `stratum * n_groups + group`. Rows that the criterion ignores are in cell -1.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fairipm._data.checks import listed
from fairipm._warnings import warn

CRITERIA = ("statistical_parity", "equal_opportunity", "equalized_odds", "risk_parity")
CONDITIONAL_CRITERIA = ("equal_opportunity", "equalized_odds")
SMALL_CELL = 10


class Strata(NamedTuple):
    """The rule that takes a target, or a class's position, to its stratum.

    The target falls in a bin between `edges`, closed on the right; `of_bin` names its stratum.
    """

    edges: np.ndarray
    of_bin: np.ndarray
    names: list[str]

    def cells(self, target: np.ndarray | None, groups: np.ndarray, n_groups: int) -> np.ndarray:
        if target is None or not len(self.edges):
            return groups
        stratum = self.of_bin[np.searchsorted(self.edges, target)]
        return np.where(stratum < 0, -1, stratum * n_groups + groups)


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
        return Strata(np.zeros(0), np.zeros(1, dtype=int), ["all rows"])
    if classes is None:
        if criterion == "equal_opportunity":
            raise ValueError(
                "criterion='equal_opportunity' needs a positive class, which regression does not "
                "have. Use criterion='equalized_odds', which compares groups in bins of y."
            )
        return _quantile_strata(target, weights, n_strata)
    positions = np.arange(len(classes))
    names = [f"y = {label!r}" for label in classes]
    if criterion == "equalized_odds":
        return Strata(positions[:-1], positions, names)
    positive = positive_class(classes, pos_label)
    return Strata(positions[:-1], np.where(positions == positive, 0, -1), [names[positive]])


def positive_class(classes: Sequence[Any], pos_label: Any) -> int:
    """Return the position of the positive class: `pos_label`, or else the second of two."""
    if pos_label is None and len(classes) == 2:
        return 1
    if pos_label not in classes:
        raise ValueError(
            f"pos_label must name the positive class among {listed([repr(c) for c in classes])}; "
            f"got {pos_label!r}."
        )
    return list(classes).index(pos_label)


def quantile_edges(values: np.ndarray, weights: np.ndarray | None, n_bins: int) -> np.ndarray:
    """Return inner edges for bins of about equal weight, closed on the right and never empty."""
    below_top = values[values < values.max()]
    if not len(below_top):
        return np.zeros(0)
    order = np.argsort(values)
    total = np.cumsum(np.ones(len(values)) if weights is None else weights[order])
    # Cross-multiplied, so that whole weights give exactly the edges that repeated rows would.
    edges = values[order[np.searchsorted(total * n_bins, total[-1] * np.arange(1, n_bins))]]
    return np.unique(np.minimum(edges, below_top.max()))


def check_cells(cells: np.ndarray, labels: Sequence[Any], strata: Strata) -> None:
    """Warn of empty and very small cells, and raise if no stratum holds two groups."""
    shape = len(strata.names), len(labels)
    counts = np.bincount(cells + 1, minlength=shape[0] * shape[1] + 1)[1:].reshape(shape)
    if ((counts > 0).sum(axis=1) < 2).all():
        raise ValueError(
            "sensitive_features has only one group, or none, with rows of positive weight among "
            f"{listed(strata.names)}, so there is nothing to compare. Pass rows from at least two "
            "groups there, or choose another criterion."
        )
    # A stratum with no rows at all is a class that did not occur, not a gap between groups.
    empty = np.flatnonzero((counts == 0) & counts.any(axis=1, keepdims=True))
    if len(empty):
        names = [cell_name(cell, labels, strata) for cell in empty]
        warn(f"No rows for {listed(names)}. Such an empty cell is left out of the comparison.")
    small = np.flatnonzero((counts > 0) & (counts < SMALL_CELL))
    if len(small):
        names = [f"{cell_name(c, labels, strata)} ({counts.flat[c]} rows)" for c in small]
        warn(
            f"Very few rows for {listed(names)}. Such a small cell is used, but is mostly noise "
            "and can dominate the result; consider merging small groups."
        )


def cell_name(cell: int | np.integer, labels: Sequence[Any], strata: Strata) -> str:
    stratum, group = divmod(int(cell), len(labels))
    where = f" where {strata.names[stratum]}" if len(strata.edges) else ""
    return f"group {labels[group]!r}{where}"


def _quantile_strata(target: np.ndarray, weights: np.ndarray | None, n_strata: int) -> Strata:
    edges = quantile_edges(target, weights, n_strata)
    bounds = [f"{edge:.10g}" for edge in edges]
    names = [
        (f"{low} < y" if low else "y") + (f" ≤ {high}" if high else "")
        for low, high in zip(["", *bounds], [*bounds, ""], strict=True)
    ]
    return Strata(edges, np.arange(len(names)), names if bounds else ["all rows"])
