"""Reduce the rows to what the page says: its tables, and what it names first or may show at all."""

from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._core.warnings import held_warnings, warn
from fairipm._data.terms import SMALL_CELL, NothingToCompare, Terms
from fairipm._measure.cdfs import Panel
from fairipm._measure.comparison import Comparison
from fairipm._measure.statistics import Estimate, GroupMeans
from fairipm.audit._baseline import Baseline
from fairipm.audit._evidence import Evidence, Outputs, period_text, read_periods
from fairipm.metrics._contrasts import CellDescriber, overall_cells
from fairipm.metrics._limits import limits, verdict
from fairipm.metrics._reports import OF_RATES, distance_table, group_table
from fairipm.metrics._resampling import Resampling

# The figures of a smaller cell are close to being one person's, so the page withholds them.
FEWEST_ROWS = 5
_MOST_TABLE_ROWS = 100  # for each attribute; beyond this, only some strata are listed
_FEW_TABLE_ROWS = 24
_MOST_WARNINGS = 3  # from the periods
_OF_DECISIONS = [*OF_RATES, "tpr", "fpr", "precision", "is_most_favoured", "reference_rate"]


class Findings:
    """The one builder of an audit. The templates read its attributes, and only lay them out."""

    def __init__(
        self,
        evidence: Evidence,
        model: Outputs,
        budgets: dict[Hashable, float],
        resampling: Resampling,
        baseline: Baseline | None,
        incomplete: Collection[Hashable] = (),
    ) -> None:
        """`incomplete` names the attributes of which the rows lack a group."""
        self.evidence, self.model, self.baseline, self.rule = evidence, model, baseline, model.rule
        self._budgets, self._resampling, self._incomplete = budgets, resampling, incomplete
        self.level, scores = resampling.confidence_level, model.scores
        self.groups = self._groups()
        self.attributes = [AttributeFindings(k, self.groups) for k in model.metric_input.terms]
        self.distances = distance_table(model.all_class_scores, resampling)
        self.served, self.covers_served = model.as_served(), model.decisions_outside is not None
        # What a verdict must cover: the rule, and any decisions that the model makes outside it.
        self._covered = [each for each in (model.metric_input, model.decisions_outside) if each]
        # The report's `budget`, and the attributes that have none.
        self.summary = pd.DataFrame(
            self._judged(each.name, self._limits(index, None, resampling, 1))
            for index, each in enumerate(self.attributes)
        )
        has_no_figure = self.summary["value"].isna() & self.summary["ci_high"].notna()
        self.unbalanced = set(self.summary["attribute"][has_no_figure])
        if budgets and self.rule.metric == "kolmogorov" and not self.rule.needs.direction:
            ends = ["ci_low", "ci_high"]  # one figure, so one interval
            self.distances.loc["kolmogorov", ends] = self.summary[ends].max()
        self.periods = None if evidence.columns["period"] is None else self._periods()
        self.levels = _levels(scores, self.level) if scores.encoded.is_adjusted else None
        self.calibration = _calibration(model, baseline, self.level)
        # Under equal opportunity, the share selected is the share of true cases that are found.
        is_of_cases = self.rule.criterion == "equal_opportunity" and self.rule.favorable == "high"
        self.is_sensitivity = is_of_cases and self.rule.metric != "mean"
        self.sensitivities = _sensitivities(model, self.level) if is_of_cases else None
        self.comparison = None if baseline is None else baseline.comparison(resampling)
        self.swaps = None if baseline is None else baseline.swaps(self.level)
        self.baseline_verdicts = baseline and baseline.verdicts(budgets, resampling)

        # What was compared, as the page must describe it.
        self.encoded, self.is_weighted = scores.encoded, scores.weights is not None
        people = scores.encoded.people
        self.n_people = None if people is None else int(people.max()) + 1
        self.unit = "rows" if people is None else "people"  # in which a small group is counted
        self.quantity = scores.quantity.lower()  # "score", "decision" or "loss"
        self.things = "errors" if self.quantity == "loss" else f"{self.quantity}s"
        self.are_labels, self.classes = scores.predictions.hard, scores.predictions.classes
        is_named = self.classes and (len(self.classes) == 2 or self.rule.pos_label is not None)
        self.positive = None  # the class that the tables speak for, unless each is compared
        if self.classes and is_named and len(scores.column_names) == 1:
            self.positive = self.classes[scores.predictions.positive]
        # Whether to be selected is a benefit, as neither an error nor every class can be.
        has_side = not self.classes or self.positive is not None
        self.is_favourable = self.quantity != "loss" and has_side
        labelled = filter(None, (*self.encoded.attributes, self.encoded.controls))
        self.merged = [pair for each in labelled for pair in each.merged]

    def _groups(self) -> pd.DataFrame:
        """A classifier's own decisions can have another most favoured group than its scores."""
        scores, decisions = self.model.scores, self.model.decisions
        groups = of_rates = group_table(scores, self._resampling)
        if decisions is not None and decisions.column_names == scores.column_names:
            of_rates = group_table(decisions, self._resampling)
            groups = groups.assign(**of_rates.filter(_OF_DECISIONS))
        return groups.assign(is_ratio_reference=of_rates["is_reference"])

    @property
    def changes_in_fairness(self) -> dict[str, pd.DataFrame]:
        """The attributes' changes from the baseline, under a heading that is true of each."""
        assert self.comparison is not None
        changes = self.comparison.dropna(subset=["attribute", "change"])
        is_fairer = changes["change"] < 0
        parts = {"What it buys": changes[is_fairer], "No fairer than before": changes[~is_fairer]}
        return {heading: part for heading, part in parts.items() if len(part)}

    def ratio_line(self, name: Hashable) -> float:
        """Return the ratio that an attribute's budget asks for, or else four fifths."""
        has_own = self.rule.metric == "ratio" and name in self._budgets
        return round(1 - self._budgets[name], 12) if has_own else 0.8

    def _limits(
        self, attribute: int, rows: np.ndarray | None, resampling: Resampling, n_tests: int
    ) -> Estimate:
        """Return the worst of all that the verdict covers, on some rows or else on all."""
        estimates = []
        for whole in self._covered:
            own = whole.of_attribute(attribute)
            own = own if rows is None else own.of_rows(rows)
            estimate = limits(own, resampling, n_tests * len(self._covered))
            if (whole.terms[attribute].compared & (own.terms[0].size == 0)).any():
                estimate = estimate._replace(high=self.rule.ceiling)
            estimates.append(estimate)
        of_rule, of_served = estimates[0], estimates[-1]
        if np.isnan(of_served.high) and not np.isnan(of_rule.high):  # it selects nobody
            return of_rule._replace(high=self.rule.ceiling)
        return Estimate(*np.fmax(of_rule, of_served).tolist())

    def _judged(self, name: Hashable, estimate: Estimate) -> dict[str, Any]:
        """Here a budget meets its interval, and becomes the verdict."""
        budget = self._budgets.get(name, np.nan)
        if name in self._incomplete and not np.isnan(estimate.value):
            estimate = estimate._replace(high=self.rule.ceiling)
        record = {"attribute": name, "metric": self.rule.metric, "budget": budget}
        record |= zip(("value", "ci_low", "ci_high"), estimate, strict=True)
        return record | {"verdict": None if np.isnan(budget) else verdict(estimate, budget)}

    def _periods(self) -> pd.DataFrame:
        whole = self.model.metric_input
        codes, labels = read_periods(self.evidence.columns["period"])
        n_tests, records, problems = len(labels) * len(whole.terms), [], []
        resampling = self._resampling.shared_by(len(labels))
        for code, label in enumerate(labels):
            rows = np.flatnonzero(codes == code)
            for index, name in enumerate(whole.encoded.names):
                with held_warnings() as messages:
                    try:
                        estimate = self._limits(index, rows, resampling, n_tests)
                    except NothingToCompare:
                        estimate = Estimate(np.nan, np.nan, np.nan)
                        warn(f"There are no two groups of {name!r} to compare.")
                problems += [f"In the period {period_text(label)}: {text}" for text in messages]
                place = {"period": label, "attribute": name, "n": len(rows)}
                records.append(place | self._judged(name, estimate))
        warn(*problems[:_MOST_WARNINGS])
        if (n_more := len(problems) - _MOST_WARNINGS) > 0:
            warn(f"The periods gave {n_more} more warnings. Use longer ones.")
        return pd.DataFrame(records)


class Pair(NamedTuple):
    """Two rows of the table of groups, in one stratum."""

    cell: pd.Series
    other: pd.Series


class AttributeFindings:
    def __init__(self, terms: Terms, groups: pd.DataFrame) -> None:
        attribute, aside = terms.attribute, terms.size - terms.n_compared
        self.name, self.labels = attribute.name, attribute.labels
        self.reference = None if attribute.reference is None else self.labels[attribute.reference]
        self.is_estimated = attribute.probabilities is not None
        self.smallest_cell = terms.n_people[terms.compared].min()
        self.n_missing = int(((attribute.codes < 0) & (terms.stratum >= 0)).sum())
        self.n_compared, self.n_set_aside = terms.n_compared.sum(), round(aside.sum())
        self.set_aside = list(compress(self.labels, aside.sum(axis=0) > 1e-6))

        cells = of_attribute(groups, self.name)
        # A comparison with a tiny reference would give that reference's figures away.
        is_reference = cells["is_reference"] | cells["is_ratio_reference"]
        sizes = cells["n_people"]
        n_reference = sizes.where(is_reference).groupby(cells["stratum"]).transform("min")
        is_shown = ~cells["set_aside"] & (np.minimum(sizes, n_reference) >= FEWEST_ROWS)
        self.cells = cells = cells.assign(n_reference=n_reference, is_shown=is_shown)
        ratios = -cells.get("impact_ratio", pd.Series(np.nan, cells.index))
        self.lowest_ratio = _worst(cells, ratios, "is_ratio_reference")
        if "selection_rate" in cells:
            rates = cells["selection_rate"].where(cells["is_ratio_reference"])
            rates = cells["reference_rate"].fillna(rates.groupby(cells["stratum"]).transform("max"))
            gaps = cells["selection_rate"] - rates
            self.widest_rates = _worst(cells, gaps.abs(), "is_ratio_reference")
        self.largest_gap = _worst(cells, cells["gap"].abs(), "is_reference")
        self.largest_mean_gap = _worst(cells, cells["mean_gap"].abs(), "is_reference")
        self.extremes = None if terms.by_pair else _extreme_rates(cells)  # whatever the reference
        ahead = cells[cells["is_most_favoured"] & ~is_reference & is_shown]
        # The most favoured group, where that is not the named reference.
        is_passed = self.reference is not None and len(ahead)
        self.favourite = ahead.loc[ahead["n"].idxmax()] if is_passed else None
        pairs = self.lowest_ratio, self.largest_gap, self.largest_mean_gap, self.extremes
        self.listed = _listed(cells, [pair.cell["stratum"] for pair in pairs if pair])

    @property
    def usual_reference(self) -> Hashable:
        """The reference of the strata that hold the most rows."""
        cells = self.cells[~self.cells["set_aside"]]
        codes, references = pd.factorize(cells["reference"])
        return references.tolist()[np.bincount(codes, cells["n"]).argmax()]


def of_attribute(table: pd.DataFrame, name: Hashable) -> pd.DataFrame:
    return table[[each == name for each in table["attribute"]]]  # pandas would unpack a tuple


def _worst(cells: pd.DataFrame, badness: pd.Series, is_reference: str) -> Pair | None:
    badness = badness[cells["is_shown"] & ~cells[is_reference]].dropna()
    if not len(badness):
        return None
    cell = cells.loc[badness.idxmax()]
    others = cells[(cells["stratum"] == cell["stratum"]) & cells[is_reference]]
    other = others.iloc[0].copy()
    if pd.notna(cell["reference_rate"]):  # an adjusted rate depends on whom it is compared with
        other["selection_rate"] = cell["reference_rate"]
    return Pair(cell, other)


def _extreme_rates(cells: pd.DataFrame) -> Pair | None:
    """Take the stratum where they differ most, and pass over groups that are mostly noise."""
    if "selection_rate" not in cells:
        return None
    large = cells[~cells["set_aside"] & (cells["n_people"] >= SMALL_CELL)]
    rates = large["selection_rate"].groupby(large["stratum"], sort=False)
    ratios = rates.min() / rates.max()
    if not (ratios < 1).any():
        return None
    worst = rates.get_group(ratios.idxmin())
    return Pair(cells.loc[worst.idxmin()], cells.loc[worst.idxmax()])


def clearest_strata(cells: pd.DataFrame) -> list[str]:
    """Rank strata by the gap less its margin. By the gap itself, tiny ones would lead."""
    outer = cells["gap_high"].where(cells["gap"] > 0, cells["gap_low"]).abs()
    sure = (2 * cells["gap"].abs() - outer).where(outer < 1, -1).mask(cells["is_reference"])
    by_stratum = sure.mask(cells["set_aside"]).groupby(cells["stratum"], sort=False).max()
    return by_stratum.sort_values(ascending=False, kind="stable").index.tolist()


def _listed(cells: pd.DataFrame, named: list[str]) -> pd.DataFrame:
    """Cut a long table down to the strata that the summary names, and the clearest others."""
    if len(cells) <= _MOST_TABLE_ROWS:
        return cells
    sizes = cells["stratum"].value_counts()[clearest_strata(cells)]
    clearest = sizes.index[sizes.cumsum() - sizes < _FEW_TABLE_ROWS]
    return cells[cells["stratum"].isin([*named, *clearest])]


def _levels(comparison: Comparison, level: float) -> pd.DataFrame | None:
    """Return the gaps in means within the control levels, which an adjusted gap pools."""
    encoded, records = comparison.encoded, []
    if not encoded.controls or len(encoded.controls.labels) < 2 or comparison.column_names[1:]:
        return None
    grouping = replace(encoded.grouping, over_controls="worst", min_size=FEWEST_ROWS)
    by_level = replace(comparison, encoded=encoded._replace(grouping=grouping))
    for index in range(len(encoded.names)):
        with held_warnings(), suppress(NothingToCompare):
            records += [_widest_gap(k, level) for k in by_level.of_attribute(index).split().panels]
    records = [each for each in records if each["fewest_people"] >= FEWEST_ROWS]
    return pd.DataFrame(records).sort_values("gap_low", ascending=False) if records else None


def _widest_gap(panel: Panel, level: float) -> dict[str, Any]:
    terms, means, pairs = panel.terms, GroupMeans(panel, panel.values), np.transpose(panel.pairs)
    pair = pairs[np.abs(np.diff(means.means[pairs])).argmax()]
    low, high = sorted(pair, key=lambda k: means.means[k])
    return {
        "attribute": terms.attribute.name,
        "level": terms.level[panel.stratum],
        "place": terms.short_names[panel.stratum].removeprefix("control = "),
        "lower": panel.label(low),
        "higher": panel.label(high),
        "n": terms.size[panel.stratum, panel.groups[pair]].sum(),
        "fewest_people": terms.n_people[panel.stratum, panel.groups[pair]].min(),
        "base": means.means[high],
        **means.gap(high, low, (1 - level) / 2 / len(pairs)).named("gap"),  # it is the worst of all
    }


def _sensitivities(model: Outputs, level: float) -> pd.DataFrame | None:
    """Describe each whole group's decisions, at both ends of any range of cut-offs."""
    comparison, records = model.decisions or model.scores, []
    if not comparison.has_decision:
        return None
    with held_warnings():  # which the table of groups gives
        cuts = comparison.cuts()
    describe, predictions = CellDescriber(comparison, 0, level), comparison.predictions
    is_case = predictions.truth_of(predictions.positive)
    if comparison.known is not None:
        is_case = is_case & comparison.known
    for cut in map(cuts.only, dict.fromkeys([cuts.high, cuts.low])):
        share = np.average(cut.selects(comparison.values[:, 0]), weights=comparison.weights)
        for terms, cell in overall_cells(comparison):
            cases = cell.among(is_case)
            record = {"attribute": terms.attribute.name, "group": cell.label, "n": cell.size}
            record |= {"n_cases": cases.size, "n_people": cases.n_people, "share": share}
            records.append(record | {"tpr": np.nan, "precision": np.nan} | describe(cell, cut))
    return pd.DataFrame(records)


def _calibration(model: Outputs, baseline: Baseline | None, level: float) -> pd.DataFrame | None:
    """Take each group whole: within one true outcome, no score can be calibrated."""
    if not _can_calibrate(model.scores):
        return None
    describe, describe_old = CellDescriber(model.scores, 0, level), None
    if baseline is not None and baseline.is_same_scale and _can_calibrate(baseline.outputs.scores):
        describe_old = CellDescriber(baseline.outputs.scores, 0, level)
    records = []
    for terms, cell in overall_cells(model.scores):
        known = cell.among(model.scores.known)
        if len(known.rows):
            record = {"attribute": terms.attribute.name, "group": cell.label, "n": known.size}
            record |= {"n_people": known.n_people} | describe(known, None)
            if describe_old is not None:
                record["baseline_gap"] = describe_old(known, None)["calibration_gap"]
            records.append(record)
    return pd.DataFrame(records) if records else None


def _can_calibrate(comparison: Comparison) -> bool:
    predictions = comparison.predictions
    is_one_class = len(comparison.column_names) == 1 and comparison.quantity != "Loss"
    has_one_score = predictions.scores.shape[1] == 1 or is_one_class
    return predictions.target is not None and predictions.estimates_target and has_one_score
