"""The section "Results by group"."""

from fairipm.audit._attributes import AttributeFindings, Pair
from fairipm.audit._findings import Findings
from fairipm.audit._sections.about import About
from fairipm.audit._sections.rows import Row, group_rows

_MEASURES = "auc", "mae", "tpr", "fpr", "precision"


class GroupsSection:
    def __init__(self, found: Findings, about: About) -> None:
        groups = found.groups
        self.has_rates = "selection_rate" in groups
        self.is_by_means = found.rule.metric == "mean" or about.is_adjusted
        self.tables = [GroupTable(attribute, found, about) for attribute in found.attributes]

        self.measures = [
            name for name in _MEASURES if name in groups and groups[name].notna().any()
        ]
        if about.classes and about.is_within_outcomes:
            # Within a true outcome, most of them are undefined or repeat the share selected.
            self.measures = []
        self.predicts_by_cut_off = (
            "tpr" in self.measures and found.rule.has_cut_off and about.quantity == "score"
        )


class GroupTable:
    """The listed cells of one attribute."""

    def __init__(self, attribute: AttributeFindings, found: Findings, about: About) -> None:
        self.name = attribute.name
        self.is_cut_short = len(attribute.listed_cells) < len(attribute.cells)
        self.n_strata = attribute.cells["stratum"].nunique()
        self.n_listed_strata = attribute.listed_cells["stratum"].nunique()

        # The summary has the interval of the worst comparison, which allows for its being the
        # worst. The table then points there, so that one figure does not get two intervals.
        is_summary_of_mean_gap = (
            found.rule.metric == "mean"
            and not about.is_relative_mean
            and about.over_controls != "mean"
        )
        summarised_ratio = attribute.lowest_ratio if about.is_ratio else None
        summarised_mean_gap = attribute.largest_mean_gap if is_summary_of_mean_gap else None
        self.cells = group_rows(attribute.listed_cells)
        for cell in self.cells:
            cell["is_ratio_in_summary"] = _is_cell_of(summarised_ratio, cell)
            cell["is_mean_gap_in_summary"] = _is_cell_of(summarised_mean_gap, cell)


def _is_cell_of(pair: Pair | None, cell: Row) -> bool:
    if pair is None:
        return False
    return (cell["stratum"], cell["group"]) == (pair.cell["stratum"], pair.cell["group"])
