"""From a metric's arguments to the samples it compares, and on to the worst pair among them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fairipm._data.checks import (
    check_alignment,
    check_count,
    check_length,
    check_option,
    check_values,
    check_weights,
)
from fairipm._data.groups import encode_groups
from fairipm._data.strata import CRITERIA, check_cells, make_strata
from fairipm.metrics._distances import Sample, cdf_gap, make_sample
from fairipm.metrics._measures import Distance, Measure
from fairipm.metrics._predictions import LOSSES, read_predictions, row_losses, use_pandas_hints


class Panel(NamedTuple):
    """One quantity in one stratum: the values whose distribution must not depend on the group."""

    values: np.ndarray
    weights: np.ndarray | None
    groups: np.ndarray
    rows: np.ndarray  # each value's position among the stratum's rows
    stratum: int
    title: str

    def sorted(self) -> "Panel":
        order = np.argsort(self.values)
        return self._replace(
            values=self.values[order],
            weights=None if self.weights is None else self.weights[order],
            groups=self.groups[order],
            rows=self.rows[order],
        )

    def members(self) -> dict[int, np.ndarray]:
        """Return the positions of each group that is present, in increasing order."""
        sizes = np.bincount(self.groups)
        pieces = np.split(np.argsort(self.groups, kind="stable"), np.cumsum(sizes))
        return {int(group): pieces[group] for group in np.flatnonzero(sizes)}

    def samples(self, is_sorted: bool = False) -> dict[int, Sample]:
        samples = {}
        for group, index in self.members().items():
            if self.weights is not None and not is_sorted:
                index = index[np.argsort(self.values[index])]
            values = self.values[index]
            if self.weights is None and not is_sorted:
                values.sort()
            samples[group] = make_sample(
                values, None if self.weights is None else self.weights[index]
            )
        return samples


class Comparison(NamedTuple):
    panels: list[Panel]
    labels: list[Any]
    quantity: str

    def distances(self, measures: Sequence[Measure]) -> list[list[Distance]]:
        """Return, for each panel, each measure's distance."""
        return [[m(panel.values, panel.weights) for m in measures] for panel in self.panels]


class Worst(NamedTuple):
    value: float
    panel: int
    group_a: int
    group_b: int


def compare(
    y_true: Any,
    y_pred: Any,
    *,
    sensitive_features: Any,
    criterion: str = "statistical_parity",
    sample_weight: Any = None,
    pos_label: Any = None,
    labels: Any = None,
    target_type: str = "auto",
    n_strata: int = 4,
    loss: str = "auto",
) -> Comparison:
    """Validate the arguments that all metrics share, and split the rows into panels."""
    check_option("criterion", criterion, CRITERIA)
    check_option("loss", loss, LOSSES)
    check_count("n_strata", n_strata)
    check_alignment(
        y_true=y_true,
        y_pred=y_pred,
        sensitive_features=sensitive_features,
        sample_weight=sample_weight,
    )
    y_pred, labels = use_pandas_hints(y_true, y_pred, labels)
    y_pred = check_values("y_pred", y_pred)
    if y_true is not None:
        y_true = check_values("y_true", y_true)
        check_length("y_true", len(y_true), len(y_pred))
    elif criterion != "statistical_parity":
        raise ValueError(f"criterion={criterion!r} needs y_true, but it is None.")
    groups, group_labels = encode_groups(sensitive_features, len(y_pred))
    weights = check_weights(sample_weight, len(y_pred))
    if weights is not None and not weights.all():
        keep = weights > 0
        y_true = None if y_true is None else y_true[keep]
        y_pred, groups, weights = y_pred[keep], groups[keep], weights[keep]

    predictions = read_predictions(y_true, y_pred, labels, pos_label, target_type)
    columns, target, classes, _, _ = predictions
    quantity = "Decision" if predictions.hard else "Score"
    if criterion == "risk_parity":
        columns, quantity = row_losses(predictions, loss)[:, None], "Loss"
    strata = make_strata(
        criterion, target, weights, classes=classes, pos_label=pos_label, n_strata=n_strata
    )
    cells = strata.cells(target, groups, len(group_labels))
    check_cells(cells, group_labels, strata)

    groups = groups.astype(np.uint8)  # which NumPy sorts in linear time
    panels = []
    for stratum, name in enumerate(strata.names):
        rows: Any = slice(None)
        if len(strata.edges):
            rows = np.flatnonzero(cells // len(group_labels) == stratum)
        members = groups[rows]
        if not len(members) or members.min() == members.max():
            continue
        shared = None if weights is None else weights[rows], members, np.arange(len(members))
        for index, values in enumerate(columns[rows].T):
            of_class = f", class {classes[index]!r}" if classes and columns.shape[1] > 1 else ""
            panels.append(Panel(values, *shared, stratum, name + of_class))
    return Comparison(panels, group_labels, quantity)


def worst_pairs(
    samples: Iterable[dict[int, Sample]], distances: Sequence[Sequence[Distance]]
) -> list[Worst]:
    """For each measure, find its largest distance over all panels and pairs of groups."""
    worst = [Worst(-np.inf, 0, 0, 0)] * len(distances[0])
    for panel, by_group in enumerate(samples):
        for a, b in combinations(by_group, 2):
            gap = cdf_gap(by_group[a], by_group[b])
            for index, distance in enumerate(distances[panel]):
                value = distance(gap)
                if not np.isfinite(value):
                    raise ValueError("y_pred is too large to measure in float64. Rescale it.")
                if value > worst[index].value:
                    worst[index] = Worst(value, panel, a, b)
    return worst


def unfairness(comparison: Comparison, measure: Measure) -> float:
    samples: Iterator[dict[int, Sample]] = (panel.samples() for panel in comparison.panels)
    return worst_pairs(samples, comparison.distances([measure]))[0].value
