"""One model's scores and decisions on the audited rows."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fairipm._core.warnings import held_warnings
from fairipm._data.balance import Unbalanced
from fairipm._input.messages import quoted
from fairipm._measure.cdfs import Cuts, NobodySelected
from fairipm._measure.comparison import Comparison, compare
from fairipm._measure.models import with_all_classes
from fairipm._measure.rule import Needs, Rule
from fairipm._measure.statistics import unfairness
from fairipm.audit._evidence import Evidence
from fairipm.metrics._reports import compare_for_table


class Served(NamedTuple):
    """What a classifier's `predict` does."""

    share: float  # of the rows that it selects
    unfairness: float
    is_outside_rule: bool  # it selects another share than the rule speaks of


class Outputs:
    """One model's outputs, as the comparisons that the page makes of them.

    A classifier gives `decisions` if the rule has no cut-off. It gives a `threshold` if it has
    placed one for the rule's selection rate.
    """

    def __init__(
        self, scores: Any, decisions: Any, evidence: Evidence, rule: Rule, threshold: Any = None
    ) -> None:
        self._evidence = evidence
        self.threshold = threshold
        # The share that is selected, if it must match another model's and is not the rule's own.
        self.share: float | None = None
        # The decisions of a classifier's `predict`, once `add_served` has been given them.
        self.served: Comparison | None = None
        # The same, if the rule is the model's own and these decisions lie outside its cut-offs.
        self.decisions_outside: Comparison | None = None

        scores, self.rule = with_all_classes(evidence.y_true, scores, rule)
        _check_no_third_class(rule.classes or [], self.rule.classes or [])
        # The tables describe these scores. If a class is named, they are that class's alone.
        self.scores = self._compare_for_table(scores)
        self.decisions: Comparison | None = None
        if decisions is not None and self.scores.quantity == "Score":
            self.decisions = self._compare_for_table(decisions)

        has_many_classes = len(self.scores.predictions.classes or []) > 2
        self.all_class_scores = self.scores
        if has_many_classes and self.rule.pos_label is not None:
            self.all_class_scores = compare(
                evidence.y_true, scores, evidence.metadata, self.rule, Needs(True), evidence.known
            )

        # The rule's metric reads this comparison.
        self.metric_input = self.all_class_scores
        needs = self.rule.needs
        if self.rule.metric == "mean" and self.scores.encoded.is_adjusted:
            self.metric_input = self._compare(scores, self.rule)
        if needs.labels and decisions is not None:
            self.metric_input = self._compare(decisions, self.rule)
        elif needs.labels or (needs.direction and has_many_classes):
            self.metric_input = self._compare(scores, self.rule)

    def _compare(self, y_pred: Any, rule: Rule) -> Comparison:
        evidence = self._evidence
        return compare(evidence.y_true, y_pred, evidence.metadata, rule, known=evidence.known)

    def _compare_for_table(self, y_pred: Any) -> Comparison:
        evidence = self._evidence
        return compare_for_table(
            evidence.y_true, y_pred, evidence.metadata, self.rule, evidence.known
        )

    @property
    def decisions_or_scores(self) -> Comparison:
        """The comparison that says who is selected."""
        return self.scores if self.decisions is None else self.decisions

    def selected(self) -> np.ndarray | None:
        """Flag the rows that get the favourable outcome. For a range of rates, use its middle."""
        outside = self.decisions_outside
        if outside is not None:
            return outside.cuts().selects(outside.values[:, 0])
        comparison = self.decisions_or_scores
        selects_people = comparison.quantity != "Loss" and len(comparison.column_names) == 1
        if not (comparison.has_decision and selects_people):
            return None
        rule = self.rule
        if self.threshold is not None:
            rule = rule.but(selection_rate=None, threshold=self.threshold)
        elif rule.selection_rate is not None:
            middle = sum(rule.rate_range) / 2
            rule = rule.but(selection_rate=self.share or middle)
        return replace(comparison, rule=rule).cuts().selects(comparison.values[:, 0])

    def add_served(self, decisions: Any, is_rule_inherited: bool) -> None:
        """Take a classifier's own decisions, which need not be those of the rule's cut-off."""
        rule = self.rule.but(threshold=None, selection_rate=None)
        with held_warnings():  # The scores have already given the same warnings.
            self.served = self._compare(decisions, rule)
        if not is_rule_inherited:
            return
        served = self.describe_served()
        if served is not None and served.is_outside_rule:
            self.decisions_outside = self.served

    def describe_served(self) -> Served | None:
        if self.served is None:
            return None
        share = share_selected(self.served, self.served.cuts())
        value = np.nan
        with held_warnings():
            with suppress(NobodySelected, Unbalanced):
                value = unfairness(self.served).max()
            cuts = self.metric_input.cuts()
        ends = [share_selected(self.metric_input, cuts.only(cut)) for cut in (cuts.low, cuts.high)]
        # A cut-off for a share of the population selects a little more or less of a sample, so two
        # standard errors are allowed.
        noise = 0.0
        if self.rule.selection_rate is not None:
            noise = 2 * np.sqrt(share * (1 - share) / len(self.served.values))
        is_within_rule = min(ends) - noise <= share <= max(ends) + noise
        return Served(share, value, is_outside_rule=not is_within_rule)


def share_selected(comparison: Comparison, cut: Cuts) -> float:
    return float(np.average(cut.selects(comparison.values[:, 0]), weights=comparison.weights))


def _check_no_third_class(of_model: list[Any], with_outcomes: list[Any]) -> None:
    """Refuse outcomes that add to the two classes of a binary model."""
    if len(of_model) == 2 and len(with_outcomes) > 2:
        raise ValueError(
            f"The outcomes are {quoted(with_outcomes)}, but the model's classes are "
            f"{quoted(of_model)}. Make an outcome that is not known NaN."
        )
