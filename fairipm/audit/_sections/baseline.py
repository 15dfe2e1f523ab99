"""The section "Is it better than the model in use?"."""

from collections.abc import Hashable
from typing import NamedTuple

from fairipm.audit._accuracy import is_higher_better
from fairipm.audit._baseline import Baseline
from fairipm.audit._curves import Line, lowest_ratio_curves
from fairipm.audit._figures import draw_ratios
from fairipm.audit._findings import Findings
from fairipm.audit._sections.about import About
from fairipm.audit._sections.changes import changes_in_accuracy, changes_in_fairness, judge
from fairipm.audit._sections.rows import Row, group_rows_by_attribute


class RatioFigure(NamedTuple):
    attribute: Hashable
    source: str
    ratio_line: float


class BaselineSection:
    def __init__(self, found: Findings, baseline: Baseline, about: About) -> None:
        self.is_same_scale = baseline.is_same_scale
        self.has_own_cut_off = baseline.has_own_cut_off
        self.lacks_range = baseline.lacks_range and about.is_of_rates
        self.unequal_shares = baseline.unequal_shares()
        self.accuracy = changes_in_accuracy(found)
        self.fairness = changes_in_fairness(found, about)

        # The table of who gains and who loses has up to three sets of columns.
        swaps = found.swaps
        assert swaps is not None
        self.has_gains = bool(swaps["gained"].notna().any())
        self.has_mean_change = bool(swaps["mean_change"].notna().any())
        self.group_measure = swaps["measure"].iloc[0] if "measure" in swaps else None
        self.has_swaps = self.has_gains or self.has_mean_change or self.group_measure is not None
        self.swaps = {
            name: [self._with_derived(row, found) for row in rows]
            for name, rows in group_rows_by_attribute(found, swaps).items()
        }
        # The share that both models select, if each has its own cut-off for the rule's rate.
        self.common_share = None
        shares_rate = about.cut_off == "rate" and not baseline.has_own_cut_off
        if self.has_gains and shares_rate and self.unequal_shares is None:
            self.common_share = baseline.share_selected

        self.figures = _ratio_figures(found, baseline) if about.is_selection else []

    def _with_derived(self, row: Row, found: Findings) -> Row:
        """Add the shares that gain and lose to a group's row, and judge its change in accuracy."""
        if row["is_withheld"]:
            return row
        row = row | {
            "share_gained": row["gained"] / row["n"],
            "share_lost": row["lost"] / row["n"],
            "net": row["gained"] - row["lost"],
        }
        if self.group_measure is not None:
            row["judgement"] = judge(row, is_higher_better(self.group_measure, found.rule))
        return row


def _ratio_figures(found: Findings, baseline: Baseline) -> list[RatioFigure]:
    """Draw both models' lowest impact ratios, for each attribute where both have them."""
    new = lowest_ratio_curves(found.model.scores)
    old = lowest_ratio_curves(baseline.outputs.scores)
    names = [name for name in new if name in old]
    figures = []
    for name in names:
        # The model's line is drawn last, so that it lies on top.
        lines: dict[Hashable, Line] = {"baseline": old[name], "model": new[name]}
        ratio_line = found.ratio_line(name)
        source = draw_ratios(lines, ["model", "baseline"], found.rule, ratio_line, len(names) == 1)
        figures.append(RatioFigure(name, source, ratio_line))
    return figures
