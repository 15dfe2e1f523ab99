"""Reduce the rows to the audit's tables and verdicts."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import pandas as pd

from fairipm._core.warnings import held_warnings, warn
from fairipm._data.terms import NothingToCompare
from fairipm._measure.statistics import Estimate
from fairipm.audit._attributes import AttributeFindings
from fairipm.audit._baseline import Baseline
from fairipm.audit._evidence import Evidence
from fairipm.audit._outputs import Outputs
from fairipm.audit._periods import period_text, read_periods
from fairipm.audit._tables import calibration_table, level_table, sensitivity_table
from fairipm.metrics._intervals import unfairness_interval, verdict
from fairipm.metrics._reports import OF_RATES, distance_table, group_table
from fairipm.metrics._resampling import Resampling

_MOST_PERIOD_WARNINGS = 3
_FOUR_FIFTHS = 0.8
_OF_DECISIONS = [*OF_RATES, "tpr", "fpr", "precision", "is_most_favoured", "reference_rate"]


class Findings:
    """Everything that an audit measures. The page's sections choose from it what they say.

    `incomplete` names the attributes of which the audited rows lack a group.
    """

    def __init__(
        self,
        evidence: Evidence,
        model: Outputs,
        budgets: dict[Hashable, float],
        resampling: Resampling,
        baseline: Baseline | None,
        incomplete: Collection[Hashable] = (),
    ) -> None:
        self.evidence = evidence
        self.model = model
        self.baseline = baseline
        self.rule = model.rule
        self.confidence_level = resampling.confidence_level
        self._budgets = budgets
        self._resampling = resampling
        self._incomplete = incomplete
        # A verdict must cover the rule, and any decisions that the model makes outside it.
        self._covered = [model.metric_input]
        if model.decisions_outside is not None:
            self._covered.append(model.decisions_outside)

        self.groups = self._group_table()
        self.attributes = [
            AttributeFindings(terms, self.groups) for terms in model.metric_input.terms
        ]
        self.distances = distance_table(model.all_class_scores, resampling)
        self.served = model.describe_served()

        # This is the report's `budget`, but it also has the attributes that have none.
        self.verdicts = self._verdict_table()
        has_no_figure = self.verdicts["value"].isna() & self.verdicts["ci_high"].notna()
        self.unbalanced = set(self.verdicts["attribute"][has_no_figure])
        if budgets and self.rule.metric == "kolmogorov" and not self.rule.needs.direction:
            # Both tables hold the same figure, so they must give it the same interval.
            ends = ["ci_low", "ci_high"]
            self.distances.loc["kolmogorov", ends] = self.verdicts[ends].max()

        self.periods = None if evidence.columns["period"] is None else self._period_table()
        self.levels = level_table(model.scores, self.confidence_level)
        self.calibration = calibration_table(model, baseline, self.confidence_level)

        # Under equal opportunity, the share selected is the share of true cases that are found.
        self.selects_cases = (
            self.rule.criterion == "equal_opportunity" and self.rule.favorable == "high"
        )
        self.sensitivities: pd.DataFrame | None = None
        if self.selects_cases:
            self.sensitivities = sensitivity_table(model, self.confidence_level)

        self.comparison: pd.DataFrame | None = None
        self.swaps: pd.DataFrame | None = None
        self.baseline_verdicts: dict[Hashable, str] = {}
        if baseline is not None:
            self.comparison = baseline.comparison(resampling)
            self.swaps = baseline.swaps(self.confidence_level)
            self.baseline_verdicts = baseline.verdicts(budgets, resampling)

    def ratio_line(self, name: Hashable) -> float:
        """Return the ratio that an attribute's budget asks for, or else four fifths."""
        if self.rule.metric == "ratio" and name in self._budgets:
            return round(1 - self._budgets[name], 12)
        return _FOUR_FIFTHS

    def _group_table(self) -> pd.DataFrame:
        """Return the table of groups, with the rates of a classifier's own decisions if it has any.

        Those decisions can have another most favoured group, and so reference, than its scores.
        """
        scores = self.model.scores
        decisions = self.model.decisions
        groups = group_table(scores, self._resampling)
        if decisions is None or decisions.column_names != scores.column_names:
            return groups.assign(is_ratio_reference=groups["is_reference"])
        of_decisions = group_table(decisions, self._resampling)
        groups = groups.assign(**of_decisions.filter(_OF_DECISIONS))
        return groups.assign(is_ratio_reference=of_decisions["is_reference"])

    def _verdict_table(self) -> pd.DataFrame:
        records = []
        for index, attribute in enumerate(self.attributes):
            estimate = self._limits(index, None, self._resampling, n_tests=1)
            records.append(self._judge(attribute.name, estimate))
        return pd.DataFrame(records)

    def _period_table(self) -> pd.DataFrame:
        codes, labels = read_periods(self.evidence.columns["period"])
        names = self.model.metric_input.encoded.names
        n_tests = len(labels) * len(names)
        resampling = self._resampling.shared_by(len(labels))
        records = []
        problems = []
        for code, label in enumerate(labels):
            rows = np.flatnonzero(codes == code)
            for index, name in enumerate(names):
                with held_warnings() as messages:
                    try:
                        estimate = self._limits(index, rows, resampling, n_tests)
                    except NothingToCompare:
                        estimate = Estimate(np.nan, np.nan, np.nan)
                        warn(f"There are no two groups of {name!r} to compare.")
                problems += [f"In the period {period_text(label)}: {text}" for text in messages]
                record = {"period": label, "attribute": name, "n": len(rows)}
                records.append(record | self._judge(name, estimate))
        warn(*problems[:_MOST_PERIOD_WARNINGS])
        n_more = len(problems) - _MOST_PERIOD_WARNINGS
        if n_more > 0:
            warn(f"The periods gave {n_more} more warnings. Use longer ones.")
        return pd.DataFrame(records)

    def _limits(
        self, attribute: int, rows: np.ndarray | None, resampling: Resampling, n_tests: int
    ) -> Estimate:
        """Return the worst of all that the verdict covers, on some rows or else on all."""
        estimates = []
        for whole in self._covered:
            own = whole.of_attribute(attribute)
            if rows is not None:
                own = own.of_rows(rows)
            estimate = unfairness_interval(own, resampling, n_tests * len(self._covered))
            lacks_a_cell = (whole.terms[attribute].compared & (own.terms[0].size == 0)).any()
            if lacks_a_cell:
                estimate = estimate._replace(high=self.rule.ceiling)
            estimates.append(estimate)
        of_rule = estimates[0]
        of_served = estimates[-1]
        serves_nobody = np.isnan(of_served.high) and not np.isnan(of_rule.high)
        if serves_nobody:
            return of_rule._replace(high=self.rule.ceiling)
        return Estimate(*np.fmax(of_rule, of_served).tolist())

    def _judge(self, name: Hashable, estimate: Estimate) -> dict[str, Any]:
        """Return an attribute's budget, its interval, and the verdict that follows from them."""
        budget = self._budgets.get(name, np.nan)
        if name in self._incomplete and not np.isnan(estimate.value):
            estimate = estimate._replace(high=self.rule.ceiling)
        return {
            "attribute": name,
            "metric": self.rule.metric,
            "budget": budget,
            "value": estimate.value,
            "ci_low": estimate.low,
            "ci_high": estimate.high,
            "verdict": None if np.isnan(budget) else verdict(estimate, budget),
        }
