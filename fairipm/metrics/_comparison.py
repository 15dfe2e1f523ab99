"""From a metric's arguments to the samples that it compares."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fairipm._data.attributes import EncodedGroups
from fairipm._data.checks import (
    check_length,
    check_values,
    check_weights,
    listed,
)
from fairipm._data.metadata import Metadata, drop_weightless
from fairipm._data.strata import (
    ALL_ROWS,
    Strata,
    binned_strata,
    make_strata,
    positive_class,
)
from fairipm._data.terms import Terms, make_terms
from fairipm._warnings import warn
from fairipm.metrics._panel import Panel, take
from fairipm.metrics._predictions import (
    Predictions,
    check_direction,
    read_classification,
    read_regression,
    row_losses,
)
from fairipm.metrics._specification import Specification
from fairipm.metrics._target_type import Needs, is_classification, use_container_hints


@dataclass(frozen=True, kw_only=True)
class Comparison:
    panels: list[Panel]
    terms: list[Terms]
    encoded: EncodedGroups
    predictions: Predictions
    strata: Strata
    values: np.ndarray  # what is compared, for all rows: (rows, columns)
    column_names: list[str]  # for titles; blank if there is one column
    weights: np.ndarray | None
    quantity: str
    dtype: np.dtype  # of `y_pred` as it came
    known: np.ndarray | None = None  # flags the rows that have a target, if some have a stand-in
    counted: np.ndarray | None = None  # the same, if the criterion needs the target

    @property
    def value_weights(self) -> np.ndarray | None:
        """The weights of all `values`, among which a row with no outcome has no loss."""
        if self.quantity != "Loss" or self.known is None:
            return self.weights
        return self.known * (1.0 if self.weights is None else self.weights)

    def by_attribute(self, by_panel: np.ndarray) -> np.ndarray:
        """Reduce the first axis from panels to attributes: the worst, or the mean over levels."""
        attribute = np.array([panel.attribute for panel in self.panels])
        level = np.array([panel.terms.level[panel.stratum] for panel in self.panels])
        results = []
        for index, terms in enumerate(self.terms):
            values, own = by_panel[attribute == index], level[attribute == index]
            if self.encoded.over_controls != "mean":
                results.append(values.max(axis=0))
            else:
                levels, starts = np.unique(own, return_index=True)
                worst = np.maximum.reduceat(values, starts, axis=0)
                results.append(np.average(worst, axis=0, weights=terms.level_mass[levels]))
        return np.array(results)

    def of_attribute(self, index: int) -> "Comparison":
        return replace(
            self,
            panels=[replace(p, attribute=0) for p in self.panels if p.attribute == index],
            terms=[self.terms[index]],
            encoded=self.encoded._replace(attributes=[self.encoded.attributes[index]]),
        )

    def of_rows(self, rows: np.ndarray) -> "Comparison":
        """Compare some of the rows, in the same strata."""
        encoded, predictions = self.encoded.take(rows), self.predictions.take(rows)
        weights = None if self.weights is None else self.weights[rows]
        counted = None if self.counted is None else self.counted[rows]
        terms = make_terms(encoded, self.strata, predictions.target, weights, counted)
        values = self.values[rows]
        return replace(
            self,
            panels=_panels(terms, values, self.column_names),
            terms=terms,
            encoded=encoded,
            predictions=predictions,
            values=values,
            weights=weights,
            known=None if self.known is None else self.known[rows],
            counted=counted,
        )

    def place(self, terms: Terms, stratum: int, column: int) -> str:
        """Name a stratum and a class as a page should, or return "" if that is all the rows."""
        parts = [] if terms.short_names[stratum] == ALL_ROWS else [terms.short_names[stratum]]
        if len(self.column_names) > 1:
            parts.append(f"class = {(self.predictions.classes or [])[column]!r}")
        return ", ".join(parts)


def compare(
    y_true: Any,
    y_pred: Any,
    metadata: Metadata,
    specification: Specification,
    needs: Needs,
    known: np.ndarray | None = None,
) -> Comparison:
    """Validate a metric's arguments, and split the rows into panels."""
    metadata, (y_true, y_pred) = drop_weightless(metadata, y_true=y_true, y_pred=y_pred)
    y_true, y_pred, labels = use_container_hints(y_true, y_pred, specification)
    y_pred = check_values("y_pred", y_pred)
    if y_true is not None:
        y_true = check_values("y_true", y_true)
        check_length("y_true", len(y_true), len(y_pred))
    elif specification.criterion != "statistical_parity":
        raise ValueError(f"criterion={specification.criterion!r} needs y_true, but it is None.")
    weights = check_weights(metadata.sample_weight, len(y_pred))
    encoded = metadata.encoded(specification.grouping, len(y_pred))
    specification = replace(specification, labels=labels)
    return compare_rows(y_true, y_pred, encoded, weights, specification, needs, known)


def compare_rows(
    y_true: np.ndarray | None,
    y_pred: np.ndarray,
    encoded: EncodedGroups,
    weights: np.ndarray | None,
    specification: Specification,
    needs: Needs,
    known: np.ndarray | None = None,
) -> Comparison:
    """Split checked rows, of positive weight, into panels. `known` is as in `Comparison`."""
    predictions = _read(y_true, y_pred, specification, needs)
    values, quantity, names = _quantity(predictions, specification, needs)
    if quantity == "Loss" and y_pred.ndim == 1 and not predictions.hard:
        check_direction(predictions, known)
    if (values == values[0]).all() and quantity != "Loss":
        warn(
            f"Every row gets the same {quantity.lower()}, so the groups cannot differ. An "
            "unfairness of 0 then says nothing about the model; check its scores and its cut-off."
        )
    if quantity == "Score" and specification.response_method != "decision_function":
        _check_threshold(specification.threshold, predictions)
    rows = slice(None) if known is None else known
    target, own = (each if each is None else each[rows] for each in (predictions.target, weights))
    strata = strata_of(specification, target, own, predictions.classes)
    counted = None if specification.criterion == "statistical_parity" else known
    all_terms = make_terms(encoded, strata, predictions.target, weights, counted)
    return Comparison(
        panels=_panels(all_terms, values, names),
        terms=all_terms,
        encoded=encoded,
        predictions=predictions,
        strata=strata,
        values=values,
        column_names=names,
        weights=weights,
        quantity=quantity,
        dtype=y_pred.dtype,
        known=known,
        counted=counted,
    )


def _check_threshold(threshold: float | None, predictions: Predictions) -> None:
    """Refuse a threshold that is on another scale than the scores, and so parts nobody."""
    reach = [predictions.scores.min(), predictions.scores.max()]
    if min(reach) >= 0 and max(reach) <= 1 + 1e-6:
        reach += [0, 1]
    if predictions.classes is None and predictions.target is not None:
        reach += [predictions.target.min(), predictions.target.max()]
    if threshold is not None and not min(reach) <= threshold <= max(reach):
        raise ValueError(
            f"threshold={threshold!r} is beyond the reach of these scores, {min(reach):.4g} to "
            f"{max(reach):.4g}, so it parts nobody. Give it in their units: 0.5 for 50%."
        )


def _panels(all_terms: list[Terms], values: np.ndarray, names: list[str]) -> list[Panel]:
    panels = []
    for index, terms in enumerate(all_terms):
        prefix = f"{terms.attribute.name}: " if len(all_terms) > 1 else ""
        own = [
            Panel(
                terms=terms,
                attribute=index,
                stratum=stratum,
                column=column,
                is_only_column=len(names) == 1,
                rows=rows,
                values=take(values[:, column], rows),
                title=prefix + terms.stratum_names[stratum] + name,
            )
            for stratum, rows in terms.rows_by_stratum()
            for column, name in enumerate(names)
        ]
        _warn_of_impossible_rates(own)
        panels += own
    return panels


def strata_of(
    specification: Specification,
    target: np.ndarray | None,
    weights: np.ndarray | None,
    classes: list[Any] | None,
) -> Strata:
    if specification.bin_edges is not None and classes is None:
        return binned_strata(np.array(specification.bin_edges))
    return make_strata(
        specification.criterion,
        target,
        weights,
        classes=classes,
        pos_label=specification.pos_label,
        n_strata=specification.n_strata,
    )


def _quantity(
    predictions: Predictions, specification: Specification, needs: Needs
) -> tuple[np.ndarray, str, list[str]]:
    """Return the values that are compared, what they are, and the names of their columns."""
    if specification.criterion == "risk_parity":
        losses = row_losses(predictions, specification.loss, specification.power)
        return losses[:, None], "Loss", [""]
    scores, quantity = predictions.scores, "Decision" if predictions.hard else "Score"
    if scores.shape[1] == 1:
        return scores, quantity, [""]
    if needs.direction:
        return scores[:, [predictions.positive]], quantity, [""]
    return scores, quantity, [f", class {label!r}" for label in predictions.classes or []]


def _warn_of_impossible_rates(panels: list[Panel]) -> None:
    cells = {
        panel.terms.cell_name(panel.stratum, group): None
        for panel in panels
        for group in panel.groups[panel.impossible]
    }
    if cells:
        warn(
            f"The linear reading of {panels[0].terms.attribute.name!r} gives {listed(list(cells))} "
            "a rate below 0 or above 1, so its assumption fails on these rows, or they are too "
            "few. The true gap could be anything, whatever is measured. Check it on rows whose "
            "group is known, or use Grouping(proxy='weighted') if its assumption holds."
        )


def _read(
    y_true: np.ndarray | None, y_pred: np.ndarray, specification: Specification, needs: Needs
) -> Predictions:
    if y_pred.ndim > 2 or (y_true is not None and y_true.ndim > 1):
        raise ValueError(
            "y_true must have one column, and y_pred one column or one a class. "
            "Measure several outputs one at a time."
        )
    if not is_classification(y_true, y_pred, specification, needs):
        return read_regression(y_true, y_pred)
    labels, pos_label = specification.labels, specification.pos_label
    declared = specification.target_type == "classification" or labels is not None
    declared |= needs.labels and needs.direction and pos_label is not None
    predictions = read_classification(y_true, y_pred, labels, pos_label, declared)
    # One column of scores speaks for the positive class, whichever that is. Its loss depends on
    # which, and so does the choice among several columns.
    is_one_column = y_pred.ndim == 1 and not predictions.hard
    if specification.criterion == "risk_parity":
        class_matters = is_one_column
    else:
        class_matters = needs.direction and not is_one_column
    if class_matters:
        positive_class(predictions.classes or [], pos_label)
    return predictions
