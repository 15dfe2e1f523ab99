"""The summary: the verdicts, the change from the baseline, who is behind, and what else to know."""

from collections.abc import Hashable
from typing import NamedTuple

import pandas as pd

from fairipm._data.terms import SMALL_CELL
from fairipm._measure.statistics import Estimate
from fairipm.audit._attributes import AttributeFindings, Pair, of_attribute
from fairipm.audit._baseline import Baseline
from fairipm.audit._context import Context
from fairipm.audit._findings import Findings
from fairipm.audit._sections.about import About
from fairipm.audit._sections.calibration import miscalibrated_rows
from fairipm.audit._sections.changes import changes_in_accuracy, changes_in_fairness
from fairipm.audit._sections.movers import largest_moves
from fairipm.audit._sections.rows import group_rows_by_attribute, rows_of

# A p-value that equals 1 minus the confidence level counts as small, despite rounding.
_ROUNDING = 1e-12


class Summary:
    def __init__(self, found: Findings, about: About, context: Context) -> None:
        are_decisions = found.model.metric_input.predictions.hard
        self.things = "decisions" if are_decisions and not about.is_loss else about.things
        self.cut_off = _cut_off_of_metric(found, about)
        self.is_for_any_class = about.scores_many_classes and not about.is_of_rates
        self.verdicts = _verdicts(found, about)
        self.is_beyond_chance = _is_beyond_chance(found)

        self.against_baseline = None
        if found.baseline is not None:
            self.against_baseline = AgainstBaseline(found, found.baseline, about, context)
        self.sensitivities = None
        if found.sensitivities is not None:
            self.sensitivities = group_rows_by_attribute(found, found.sensitivities)
        self.standings = [Standing(attribute, found, about) for attribute in found.attributes]
        self.notes = Notes(found, about, context)


def _cut_off_of_metric(found: Findings, about: About) -> str | None:
    """Return the kind of cut-off at which the metric is taken, or "any" for the largest gap."""
    if about.is_of_rates and about.cut_off is not None:
        return about.cut_off
    if found.rule.metric == "kolmogorov" and not found.model.metric_input.predictions.hard:
        return "any"
    return None


def _is_beyond_chance(found: Findings) -> bool | None:
    """Tell whether the largest gap is more than chance would explain, or None if it is unknown."""
    p_value = found.distances.loc["kolmogorov", "p_value"]
    if pd.isna(p_value):
        return None
    return bool(p_value <= 1 - found.confidence_level + _ROUNDING)


class Verdict(NamedTuple):
    """A row of the summary's table, with its figures as the page shows them."""

    attribute: AttributeFindings
    limit: float  # NaN if there is no budget
    estimate: Estimate
    is_unbalanced: bool
    is_withheld: bool
    word: str | None


def _verdicts(found: Findings, about: About) -> list[Verdict]:
    return [
        Verdict(
            attribute=attribute,
            limit=about.shown_value(row["budget"]),
            estimate=about.shown_estimate(row),
            is_unbalanced=attribute.name in found.unbalanced,
            is_withheld=about.would_reveal_scores(attribute),
            word=row["verdict"],
        )
        for attribute, row in zip(found.attributes, rows_of(found.verdicts), strict=True)
    ]


class Gain(NamedTuple):
    group: Hashable
    size: float  # negative for a loss
    is_share: bool  # It is a change in the share selected, and not in the mean score.


class AgainstBaseline:
    """The summary's part "Against the model in use"."""

    def __init__(self, found: Findings, baseline: Baseline, about: About, context: Context) -> None:
        # The price is told by the most telling measure, and by the outcomes among the selected.
        accuracy = changes_in_accuracy(found)
        self.price = accuracy[0] if accuracy else None
        self.among_selected = None
        for change in accuracy[1:]:
            if change.measure == "positives_among_selected":
                self.among_selected = change

        fairness = [
            each for each in changes_in_fairness(found, about) if each.judgement != "unknown"
        ]
        self.fairer = [each for each in fairness if each.is_fairer]
        self.no_fairer = [each for each in fairness if not each.is_fairer]

        self.unequal_shares = baseline.unequal_shares()
        has_own_threshold = found.model.threshold is not None
        self.moves_cut_off = has_own_threshold and about.is_of_rates and not about.covers_served
        decides_elsewhere = found.served is not None and found.served.is_outside_rule
        self.must_name_cut_off = decides_elsewhere and bool(fairness)

        assert found.swaps is not None
        self.gains = [gain for each in found.attributes for gain in _gains(found.swaps, each)]
        self.largest_moves = {}
        if context.movers is not None:
            self.largest_moves = largest_moves(context.movers, about)


def _gains(swaps: pd.DataFrame, attribute: AttributeFindings) -> list[Gain]:
    """Return the groups that gain most and least, among those that are large and were compared."""
    own = of_attribute(swaps, attribute.name)
    is_large = own["n_people"] >= SMALL_CELL
    own = own[is_large & own["group"].isin(attribute.compared_cells["group"])]
    is_share = bool(own["gained"].notna().any())
    sizes = (own["gained"] - own["lost"]) / own["n"] if is_share else own["mean_change"]
    sizes = sizes.dropna()
    if sizes.empty:
        return []
    most = sizes.idxmax()
    least = sizes.idxmin()
    ends = [most] if most == least else [most, least]
    return [Gain(own["group"][end], sizes[end], is_share) for end in ends]


class Standing:
    """What the summary's part "Who is behind" says of one attribute."""

    def __init__(self, attribute: AttributeFindings, found: Findings, about: About) -> None:
        self.attribute = attribute
        self.kind, self.pair = _leading_pair(attribute, found, about)
        self.is_below = False  # Fewer of the group's scores than the reference's are high.
        self.may_turn = False  # The interval of that gap includes zero.
        if self.kind == "gap" and self.pair is not None:
            cell = self.pair.cell
            self.is_below = cell["gap"] < 0 if about.is_high else cell["gap"] > 0
            self.may_turn = cell["gap_low"] <= 0 <= cell["gap_high"]

        compared = attribute.compared_cells
        self.is_unbalanced = attribute.name in found.unbalanced
        self.lacks_ratios = "impact_ratio" in compared and compared["impact_ratio"].isna().any()
        self.favourite = attribute.favourite if about.is_favourable else None
        self.has_small_group = attribute.smallest_cell < SMALL_CELL
        self.is_partly_matched = about.over_controls is not None and attribute.n_set_aside != 0

        # If the reference is small or is not ahead, a ratio to it can hide a lower one.
        is_reference_small = (compared["n_reference"] < SMALL_CELL).any()
        self.extremes = None
        self.extreme_ratio = None
        if attribute.extremes and (attribute.favourite is not None or is_reference_small):
            lowest, highest = attribute.extremes
            self.extremes = attribute.extremes
            self.extreme_ratio = lowest["selection_rate"] / highest["selection_rate"]


def _leading_pair(
    attribute: AttributeFindings, found: Findings, about: About
) -> tuple[str | None, Pair | None]:
    """Return the kind of comparison that best shows the rule's metric, and the pair to name."""
    if found.rule.metric == "mean" and attribute.largest_mean_gap is not None:
        return "means", attribute.largest_mean_gap
    if attribute.lowest_ratio is not None:
        if about.is_ratio:
            return "rates", attribute.lowest_ratio
        if about.is_of_rates:
            return "rates", attribute.widest_rates
        return "rates and ratio", attribute.lowest_ratio
    if attribute.largest_gap is None:
        return None, None
    if attribute.largest_gap.cell["gap"] == 0:
        return "no gap", attribute.largest_gap
    return "gap", attribute.largest_gap


class Tally(NamedTuple):
    """One attribute's verdicts over the periods."""

    attribute: Hashable
    failed: list[Hashable]
    n_held: int
    n_undecided: int
    unmeasured: list[Hashable]


class Notes:
    """The summary's part "What else to know"."""

    def __init__(self, found: Findings, about: About, context: Context) -> None:
        self.served_value = None
        if found.served is not None and pd.notna(found.served.unfairness):
            self.served_value = about.shown_value(found.served.unfairness)

        self.n_periods = 0
        self.tallies = []
        if found.periods is not None:
            self.n_periods = found.periods["period"].nunique()
            with_budget = found.verdicts.dropna(subset="budget")["attribute"]
            self.tallies = [_tally(found.periods, name) for name in with_budget]

        self.is_reweighted = context.is_reweighted and not about.are_labels
        miscalibrated = [] if found.calibration is None else miscalibrated_rows(found.calibration)
        self.most_miscalibrated = miscalibrated[0] if miscalibrated else None
        self.other_miscalibrated = [row["group"] for row in miscalibrated[1:]]

        self.missed_budget = context.search is not None and not context.search.meets_budget
        self.certificate = _state_of_certificate(context)
        self.n_warnings = len(context.warnings)
        if context.search is not None:
            self.n_warnings += len(context.search.warnings)
        self.leaves_rows_out = any(each.n_set_aside or each.n_missing for each in found.attributes)


def _tally(periods: pd.DataFrame, name: Hashable) -> Tally:
    own = of_attribute(periods, name)
    return Tally(
        attribute=name,
        failed=list(own["period"][own["verdict"] == "fails"]),
        n_held=(own["verdict"] == "holds").sum(),
        n_undecided=(own["verdict"] == "undecided").sum(),
        unmeasured=list(own["period"][own["value"].isna()]),
    )


def _state_of_certificate(context: Context) -> str | None:
    """Return what can be said of the search's certificate, or None if none was sought."""
    search = context.search
    if search is None or not search.tried_to_certify:
        return None
    if not search.was_certified:
        return "failed"
    if search.certificate is None:
        return "not recorded"
    if context.differences:
        return "for another question"
    if search.is_anonymous:
        return "anonymous"
    return "applies"
