"""From a metric's arguments to the samples that it compares."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fairipm._data.checks import (
    check_alignment,
    check_count,
    check_length,
    check_option,
    check_values,
    few_whole_numbers,
)
from fairipm._data.people import People
from fairipm._data.problem import Counted, Metadata, read_metadata
from fairipm._data.strata import CRITERIA, Strata, make_strata, positive_class
from fairipm._data.terms import Terms, make_terms
from fairipm._grouping import Grouping, check_grouping
from fairipm._objective.losses import has_log_link
from fairipm._warnings import warn
from fairipm.metrics import _kinds
from fairipm.metrics._distances import Sample, make_sample
from fairipm.metrics._predictions import (
    LOSSES,
    Predictions,
    read_classification,
    read_regression,
    row_losses,
)


class Options(NamedTuple):
    """The arguments that all metrics share, apart from the data."""

    criterion: str = "statistical_parity"
    grouping: Grouping | None = None
    pos_label: Any = None
    labels: Any = None
    target_type: str = "auto"
    n_strata: int = 4
    loss: str = "auto"
    power: float = 1.5

    def check(self) -> None:
        check_option("criterion", self.criterion, CRITERIA)
        check_grouping(self.grouping)
        check_option("target_type", self.target_type, ("auto", "classification", "regression"))
        check_count("n_strata", self.n_strata)
        check_option("loss", self.loss, LOSSES)


class Needs(NamedTuple):
    """What a metric asks of the predictions, which decides when a guess about them matters."""

    units: bool = False  # its value depends on how far apart the scores are
    direction: bool = False  # it must know which class the scores speak for, and takes only that
    labels: bool = False  # it has no cut-off, so whole numbers must be decisions


@dataclass(frozen=True)
class Panel:
    """One quantity in one stratum, whose distribution must not depend on one attribute."""

    terms: Terms
    attribute: int
    stratum: int
    column: int
    rows: np.ndarray
    values: np.ndarray
    title: str

    @cached_property
    def weights(self) -> np.ndarray | None:
        return None if self.terms.weights is None else _take(self.terms.weights, self.rows)

    @cached_property
    def groups(self) -> np.ndarray:
        """The groups that are compared. `pairs` and `samples` go by position in this."""
        return np.flatnonzero(self.terms.compared[self.stratum])

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        first, second = self.terms.pairs(self.stratum)
        return np.searchsorted(self.groups, first), np.searchsorted(self.groups, second)

    @property
    def reference(self) -> int | None:
        """The position of the grouping's reference, if it has one."""
        return None if self.terms.attribute.reference is None else int(self.pairs[1][0])

    @cached_property
    def members(self) -> np.ndarray:
        """Each row's position in `groups`. Not for estimated groups."""
        compared = self.terms.compared[self.stratum]
        codes = _take(self.terms.attribute.codes, self.rows)
        return (codes if compared.all() else (np.cumsum(compared) - 1)[codes]).astype(np.uint8)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each row's share of its group or, if groups are estimated, of each: (groups, rows)."""
        mass = self.terms.mass[self.stratum, self.groups]
        weights = 1.0 if self.weights is None else self.weights
        if self.terms.membership is None:
            return weights / mass[self.members]
        return weights * self.terms.membership[self.rows][:, self.groups].T / mass[:, None]

    @cached_property
    def samples(self) -> list[Sample]:
        if self.terms.membership is not None:
            order = np.argsort(self.values)
            return [make_sample(self.values[order], share[order]) for share in self.shares]
        stops = np.cumsum(self.terms.size[self.stratum, self.groups].astype(int))
        samples = []
        for index in np.split(np.argsort(self.members, kind="stable"), stops[:-1]):
            if self.weights is None:
                values = self.values.take(index)
                values.sort()
                samples.append(make_sample(values, None))
            else:
                index = index[np.argsort(self.values[index])]
                samples.append(make_sample(self.values[index], self.weights[index]))
        return samples

    @cached_property
    def noise(self) -> np.ndarray:
        """Each pair's `√(1/n_a + 1/n_b)`, with effective sizes, and allowing for shared rows."""
        first, second = self.pairs
        if self.terms.membership is None:
            variance = 1 / self.terms.effective_size[self.stratum, self.groups]
            return np.sqrt(variance[first] + variance[second])
        gram = self.shares @ self.shares.T
        variance = gram[first, first] + gram[second, second] - 2 * gram[first, second]
        return np.sqrt(np.maximum(variance, 1e-24))

    def label(self, position: int | np.integer) -> Any:
        return self.terms.attribute.labels[self.groups[position]]


class Comparison(NamedTuple):
    panels: list[Panel]
    terms: list[Terms]
    people: People
    predictions: Predictions
    strata: Strata
    values: np.ndarray  # what is compared, for all rows: (rows, columns)
    column_names: list[str]  # for titles; blank if there is one column
    weights: np.ndarray | None
    quantity: str
    dtype: np.dtype  # of `y_pred` as it came

    def by_attribute(self, by_panel: np.ndarray) -> np.ndarray:
        """Reduce the first axis from panels to attributes: the worst, or the mean over levels."""
        attribute = np.array([panel.attribute for panel in self.panels])
        level = np.array([panel.terms.level[panel.stratum] for panel in self.panels])
        results = []
        for index, terms in enumerate(self.terms):
            values, own = by_panel[attribute == index], level[attribute == index]
            if self.people.grouping.over_controls == "worst":
                results.append(values.max(axis=0))
            else:
                levels, starts = np.unique(own, return_index=True)
                worst = np.maximum.reduceat(values, starts, axis=0)
                results.append(np.average(worst, axis=0, weights=terms.level_mass[levels]))
        return np.array(results)


def compare(
    y_true: Any, y_pred: Any, metadata: Metadata, options: Options, needs: Needs
) -> Comparison:
    """Validate a metric's arguments, and split the rows into panels."""
    options.check()
    check_alignment(y_true=y_true, y_pred=y_pred, **metadata.given())
    y_true, y_pred, labels = _kinds.use_container_hints(
        y_true, y_pred, options.labels, options.pos_label, options.target_type
    )
    y_pred = check_values("y_pred", y_pred)
    if y_true is not None:
        y_true = check_values("y_true", y_true)
        check_length("y_true", len(y_true), len(y_pred))
    elif options.criterion != "statistical_parity":
        raise ValueError(f"criterion={options.criterion!r} needs y_true, but it is None.")
    if metadata.sensitive_features is None:
        raise ValueError("sensitive_features is None. Pass each row's group.")
    counted = read_metadata(metadata, options.grouping, len(y_pred))
    return compare_rows(y_true, y_pred, counted, options._replace(labels=labels), needs)


def compare_rows(
    y_true: np.ndarray | None,
    y_pred: np.ndarray,
    counted: Counted,
    options: Options,
    needs: Needs,
    strata: Strata | None = None,
) -> Comparison:
    """Split checked rows into panels, under their own strata unless others are given."""
    _, people, weights = counted
    assert people is not None
    predictions = _read(counted.of(y_true), counted.of(y_pred), options, needs)
    values, target, classes, positive, hard = predictions
    quantity, names = "Decision" if hard else "Score", [""]
    if options.criterion == "risk_parity":
        values, quantity = row_losses(predictions, options.loss, options.power)[:, None], "Loss"
    elif values.shape[1] > 1 and needs.direction:
        values = values[:, [positive]]
    elif classes and values.shape[1] > 1:
        names = [f", class {label!r}" for label in classes]
    if (values == values[0]).all() and quantity != "Loss":
        warn(
            f"Every row gets the same {quantity.lower()}, so the groups cannot differ. An "
            "unfairness of 0 then says nothing about the model; check its scores and its cut-off."
        )
    strata = strata or make_strata(
        options.criterion,
        target,
        weights,
        classes=classes,
        pos_label=options.pos_label,
        n_strata=options.n_strata,
    )
    all_terms, panels = make_terms(people, strata, target, weights), []
    for index, terms in enumerate(all_terms):
        prefix = f"{terms.attribute.name}: " if len(all_terms) > 1 else ""
        for stratum, rows in terms.rows_by_stratum():
            for column, name in enumerate(names):
                title = prefix + terms.stratum_names[stratum] + name
                panels.append(
                    Panel(
                        terms, index, stratum, column, rows, _take(values[:, column], rows), title
                    )
                )
    return Comparison(
        panels,
        all_terms,
        people,
        predictions,
        strata,
        values,
        names,
        weights,
        quantity,
        y_pred.dtype,
    )


def _take(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Index by increasing positions, with no copy if they are all of them."""
    return values if len(rows) == len(values) else values[rows]


def _read(
    y_true: np.ndarray | None, y_pred: np.ndarray, options: Options, needs: Needs
) -> Predictions:
    if y_pred.ndim > 2 or (y_true is not None and y_true.ndim > 1):
        raise ValueError(
            "y_true must have one column, and y_pred one column or one a class. "
            "Measure several outputs one at a time."
        )
    by_loss = options.criterion == "risk_parity"
    declared = options.target_type == "classification" or options.labels is not None
    if options.target_type != "auto":
        classify = options.target_type == "classification"
    elif declared or options.pos_label is not None:
        classify = True
    elif has_log_link(options.loss):
        classify = False
    elif needs.labels and y_pred.ndim == 1 and _kinds.is_numeric(y_pred) and needs.direction:
        classify = few_whole_numbers(y_pred) is not None
    elif needs.labels and y_pred.ndim == 1 and _kinds.is_numeric(y_pred) and y_true is None:
        # A table can do without decisions, so it reads deciles as the distances do.
        predicted = few_whole_numbers(y_pred)
        classify = predicted is not None and len(predicted) <= 2
        classify = classify or _kinds.looks_like_classification(None, y_pred, needs.units)
    else:
        # Equal opportunity exists only for classes, so two amounts can only be two classes.
        in_units = (needs.units or by_loss) and options.criterion != "equal_opportunity"
        classify = _kinds.looks_like_classification(y_true, y_pred, in_units)
    if not classify:
        return read_regression(y_true, y_pred)
    declared |= needs.labels and needs.direction and options.pos_label is not None
    predictions = read_classification(y_true, y_pred, options.labels, options.pos_label, declared)
    # One column of scores speaks for the positive class, whichever that is. Its loss, and the
    # choice of a column, depend on which.
    is_one_column = y_pred.ndim == 1 and not predictions.hard
    if (by_loss and is_one_column) or (needs.direction and not (by_loss or is_one_column)):
        positive_class(predictions.classes or [], options.pos_label)
    return predictions
