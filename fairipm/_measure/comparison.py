"""From a metric's arguments to the samples that it compares."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fairipm._core.warnings import warn
from fairipm._data.adjusted import unbalanced_text
from fairipm._data.balance import Unbalanced
from fairipm._data.groups import EncodedGroups
from fairipm._data.make_terms import make_terms
from fairipm._data.problem import Metadata, drop_weightless
from fairipm._data.strata import ALL_ROWS, Strata, binned_strata, make_strata
from fairipm._data.terms import Terms
from fairipm._input.checks import check_length, check_values
from fairipm._input.containers import take_rows
from fairipm._input.messages import listed
from fairipm._input.weights import check_weights
from fairipm._measure.cdfs import Cuts, Panel, cut_at, take
from fairipm._measure.predictions import (
    Predictions,
    check_direction,
    read_predictions,
    row_losses,
    use_container_hints,
)
from fairipm._measure.rule import ABOVE_MEDIAN, Needs, Rule

# How far ties may push the share of selected rows past the requested one without a warning.
TIE_TOLERANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Some predictions, split into a panel for each attribute, stratum and class of a rule."""

    rule: Rule
    encoded: EncodedGroups
    predictions: Predictions
    strata: Strata
    values: np.ndarray  # what is compared, for all rows: (rows, columns)
    column_names: list[str]  # for titles; blank if there is one column
    weights: np.ndarray | None
    quantity: str
    dtype: np.dtype  # of `y_pred` as it came
    known: np.ndarray | None = None  # flags the rows that have a target, if some have a stand-in
    of_means: bool = False  # only means are compared, so least squares adjusts for any controls
    terms: list[Terms] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)

    def split(self) -> "Comparison":
        """Return a copy with the terms and the panels, which follow from the other fields."""
        counted = None if self.rule.criterion == "statistical_parity" else self.known
        target = self.predictions.target
        terms = make_terms(
            self.encoded, self.strata, target, self.weights, counted, of_means=self.of_means
        )
        return replace(self, terms=terms, panels=_panels(terms, self.values, self.column_names))

    def whole_panels(self) -> list[Panel]:
        """Return panels that each hold all the groups, as a comparison of means needs."""
        if not any(terms.by_pair for terms in self.terms):
            return self.panels
        whole = [replace(terms, by_pair=()) for terms in self.terms]
        return _panels(whole, self.values, self.column_names)

    @property
    def value_weights(self) -> np.ndarray | None:
        """The weights of all `values`, among which a row with no outcome has no loss."""
        if self.quantity != "Loss" or self.known is None:
            return self.weights
        if self.weights is None:
            return self.known.astype(float)
        return self.known * self.weights

    @property
    def has_decision(self) -> bool:
        return self.rule.has_cut_off or self.predictions.hard

    def unbalanced(self) -> list[str]:
        """Return a message for each attribute whose controls cannot be balanced."""
        indices = {panel.attribute for panel in self.panels if panel.is_unbalanced}
        return [unbalanced_text(self.terms[index]) for index in sorted(indices)]

    def check_balance(self) -> None:
        if causes := self.unbalanced():
            raise Unbalanced(causes[0])

    def cuts(self, column: int = 0) -> Cuts:
        """Place the rule's cut-offs among all the rows, whichever of them are compared."""
        values = self.values[:, column]
        self._check_cut_off()
        if self.rule.threshold == ABOVE_MEDIAN:
            return self._cuts_at_median(values)
        if self.rule.selection_rate is None:
            return self._cuts_at_threshold()
        return self._cuts_at_rates(values)

    def _check_cut_off(self) -> None:
        """Refuse scores that have no cut-off, and labels that have one."""
        if not self.has_decision:
            raise ValueError(
                "y_pred holds scores, so the ratio needs a cut-off. Pass threshold=, or "
                "selection_rate= as the share of all rows that get the favourable outcome."
            )
        threshold = self.rule.fixed_threshold
        parts_zero_from_one = (
            self.predictions.classes == [0, 1] and threshold is not None and 0 < threshold <= 1
        )
        if self.predictions.hard and self.rule.has_cut_off and not parts_zero_from_one:
            raise ValueError(
                "y_pred is read as class labels, which need no cut-off. Leave out threshold and "
                "selection_rate or, if it holds scores, pass target_type='regression'."
            )

    def _cuts_at_median(self, values: np.ndarray) -> Cuts:
        if self.rule.favorable == "low":
            raise ValueError(
                "threshold='above_median' selects the high scores, but favorable is 'low'. "
                "Negate the scores and pass favorable='high', or use selection_rate=0.5."
            )
        median, _ = cut_at(values, self.value_weights, 0.5, "low")
        return Cuts(median.item(), median.item(), "high")

    def _cuts_at_threshold(self) -> Cuts:
        """Return the cut just below the threshold, since a score that equals it counts as high."""
        threshold = self.rule.fixed_threshold
        if threshold is None:  # The values are labels, as 0 and 1.
            threshold = 0.5
        if self.dtype in (np.float16, np.float32) and self.quantity == "Score":
            threshold = self.dtype.type(threshold)  # A float32 0.7 lies below 0.7.
        cut = np.nextafter(float(threshold), -np.inf)
        return Cuts(cut, cut, self.rule.favorable)

    def _cuts_at_rates(self, values: np.ndarray) -> Cuts:
        rule = self.rule
        ends, reached = cut_at(values, self.value_weights, rule.rate_range, rule.favorable)
        if reached[0] > rule.rate_range[1] + max(TIE_TOLERANCE, 1 / len(values)):
            warn(
                f"Many rows share a score, so no cut-off gives selection_rate={rule.selection_rate}"
                f". The nearest one that selects at least that share selects {reached[0]:.1%}."
            )
        return Cuts(ends.min(), ends.max(), rule.favorable)

    def by_attribute(self, by_panel: np.ndarray) -> np.ndarray:
        """Reduce the first axis from panels to attributes: the worst, or the mean over levels."""
        attribute = np.array([panel.attribute for panel in self.panels])
        level = np.array([panel.terms.level[panel.stratum] for panel in self.panels])
        results = []
        for index, terms in enumerate(self.terms):
            is_own = attribute == index
            values = by_panel[is_own]
            if self.encoded.over_controls != "mean":
                results.append(values.max(axis=0))
            else:
                levels, starts = np.unique(level[is_own], return_index=True)
                worst = np.maximum.reduceat(values, starts, axis=0)
                results.append(np.average(worst, axis=0, weights=terms.level_mass[levels]))
        return np.array(results)

    def of_attribute(self, index: int) -> "Comparison":
        """Compare the groups of one attribute alone."""
        return replace(
            self,
            panels=[replace(p, attribute=0) for p in self.panels if p.attribute == index],
            terms=[self.terms[index]],
            encoded=self.encoded._replace(attributes=[self.encoded.attributes[index]]),
        )

    def of_rows(self, rows: np.ndarray) -> "Comparison":
        """Compare some of the rows, in the same strata."""
        return replace(
            self,
            values=take_rows(self.values, rows),
            weights=take_rows(self.weights, rows),
            known=take_rows(self.known, rows),
            encoded=self.encoded.take(rows),
            predictions=self.predictions.take(rows),
        ).split()

    def place(self, terms: Terms, stratum: int, column: int) -> str:
        """Name a stratum and a class as a page should, or return "" if that is all the rows."""
        name = terms.short_names[stratum]
        if self.rule.criterion == "equal_opportunity":  # A page names its one outcome in words.
            name = name.removesuffix(self.strata.short_names[0]).removesuffix(", ")
        parts = [] if name in (ALL_ROWS, "") else [name]
        if len(self.column_names) > 1:
            classes = self.predictions.classes or []
            parts.append(f"class = {classes[column]!r}")
        return ", ".join(parts)


def compare(
    y_true: Any,
    y_pred: Any,
    metadata: Metadata,
    rule: Rule,
    needs: Needs | None = None,
    known: np.ndarray | None = None,
) -> Comparison:
    """Validate a metric's arguments, and split the rows into panels. `needs` replaces the rule's.

    Parameters
    ----------
    y_true : array of shape (n_samples,) or None
        The true labels or targets. May be None for statistical parity.
    y_pred : array of shape (n_samples,) or (n_samples, n_classes)
        Scores, probabilities or predicted labels.
    """
    metadata, (y_true, y_pred) = drop_weightless(metadata, y_true=y_true, y_pred=y_pred)
    y_true, y_pred, labels = use_container_hints(y_true, y_pred, rule)
    y_pred = check_values("y_pred", y_pred)
    if y_true is not None:
        y_true = check_values("y_true", y_true)
        check_length("y_true", len(y_true), len(y_pred))
    elif rule.criterion != "statistical_parity":
        raise ValueError(f"criterion={rule.criterion!r} needs y_true, but it is None.")
    weights = check_weights(metadata.sample_weight, len(y_pred))
    encoded = metadata.encoded(rule.grouping, len(y_pred))
    rule = replace(rule, labels=labels)
    return compare_rows(y_true, y_pred, encoded, weights, rule, needs, known)


def compare_rows(
    y_true: np.ndarray | None,
    y_pred: np.ndarray,
    encoded: EncodedGroups,
    weights: np.ndarray | None,
    rule: Rule,
    needs: Needs | None = None,
    known: np.ndarray | None = None,
) -> Comparison:
    """Split checked rows, of positive weight, into panels. `known` is as in `Comparison`."""
    of_means = needs is None and rule.metric == "mean"
    needs = needs or rule.needs
    predictions = read_predictions(y_true, y_pred, rule, needs)
    values, quantity, names = _quantity(predictions, rule, needs)
    if quantity == "Loss":
        check_direction(predictions, y_pred, rule, known)
    if (values == values[0]).all() and quantity != "Loss":
        warn(
            f"Every row gets the same {quantity.lower()}, so the groups cannot differ. An "
            "unfairness of 0 then says nothing about the model; check its scores and its cut-off."
        )
    if quantity == "Score" and rule.response_method != "decision_function":
        _check_threshold(rule.fixed_threshold, predictions)
    rows = slice(None) if known is None else known
    known_target = None if predictions.target is None else predictions.target[rows]
    known_weights = None if weights is None else weights[rows]
    strata = strata_of(rule, known_target, known_weights, predictions.classes)
    return Comparison(
        rule=rule,
        encoded=encoded,
        predictions=predictions,
        strata=strata,
        values=values,
        column_names=names,
        weights=weights,
        quantity=quantity,
        dtype=y_pred.dtype,
        known=known,
        of_means=of_means,
    ).split()


def _check_threshold(threshold: float | None, predictions: Predictions) -> None:
    """Refuse a threshold that is on another scale than the scores, and so parts nobody."""
    reach = [predictions.scores.min(), predictions.scores.max()]
    if predictions.are_shares:
        reach += [0, 1]
    if predictions.classes is None and predictions.target is not None:
        reach += [predictions.target.min(), predictions.target.max()]
    if threshold is not None and not min(reach) <= threshold <= max(reach):
        raise ValueError(
            f"threshold={threshold!r} is beyond the reach of these scores, {min(reach):.4g} to "
            f"{max(reach):.4g}, so it parts nobody. Give it in their units: 0.5 for 50%."
        )


def _panels(all_terms: list[Terms], values: np.ndarray, names: list[str]) -> list[Panel]:
    """Return the panels of every attribute. `names` are those of the columns of `values`."""
    panels = []
    for index, terms in enumerate(all_terms):
        prefix = f"{terms.attribute.name}: " if len(all_terms) > 1 else ""
        own = []
        for part in terms.parts:
            for stratum, rows in part.rows_by_stratum():
                for column, name in enumerate(names):
                    title = prefix + terms.stratum_names[stratum] + name + _pair_name(part, terms)
                    panel = Panel(
                        terms=part,
                        attribute=index,
                        stratum=stratum,
                        column=column,
                        is_only_column=len(names) == 1,
                        rows=rows,
                        values=take(values[:, column], rows),
                        title=title,
                    )
                    own.append(panel)
        _warn_of_impossible_rates(own)
        panels += own
    return panels


def _pair_name(part: Terms, whole: Terms) -> str:
    """Return the end of a title, which names the two groups if they are compared by themselves."""
    if part is whole:
        return ""
    labels = part.attribute.labels
    return f", {labels[0]!r} and {labels[1]!r}"


def strata_of(
    rule: Rule, target: np.ndarray | None, weights: np.ndarray | None, classes: list[Any] | None
) -> Strata:
    """Return the strata of the target within which the rule's criterion compares the groups."""
    if rule.bin_edges is not None and classes is None:
        return binned_strata(np.array(rule.bin_edges))
    return make_strata(
        rule.criterion,
        target,
        weights,
        classes=classes,
        pos_label=rule.pos_label,
        n_strata=rule.n_strata,
    )


def _quantity(
    predictions: Predictions, rule: Rule, needs: Needs
) -> tuple[np.ndarray, str, list[str]]:
    """Return the values that are compared, what they are, and the names of their columns."""
    if rule.criterion == "risk_parity":
        losses = row_losses(predictions, rule.loss, rule.power)
        return losses[:, None], "Loss", [""]
    scores = predictions.scores
    quantity = "Decision" if predictions.hard else "Score"
    if scores.shape[1] == 1:
        return scores, quantity, [""]
    if needs.direction:
        return scores[:, [predictions.positive]], quantity, [""]
    return scores, quantity, [f", class {label!r}" for label in predictions.classes or []]


def _warn_of_impossible_rates(panels: list[Panel]) -> None:
    cells = []
    for panel in panels:
        for group in panel.groups[panel.impossible]:
            name = panel.terms.cell_name(panel.stratum, group)
            if name not in cells:
                cells.append(name)
    if cells:
        warn(
            f"The linear reading of {panels[0].terms.attribute.name!r} gives {listed(cells)} "
            "a rate below 0 or above 1, so its assumption fails on these rows, or they are too "
            "few. The true gap could be anything, whatever is measured. Check it on rows whose "
            "group is known, or use Grouping(proxy='weighted') if its assumption holds."
        )
