"""The metric that is made of the ratios of favourable rates."""

import numpy as np

from fairipm._data.checks import listed
from fairipm._types import SelectionRate
from fairipm._warnings import warn
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._decision import Cuts, Decision, NobodySelected
from fairipm.metrics._distances import Gap
from fairipm.metrics._measures import Grid, Measure, Pairs, Statistic
from fairipm.metrics._panel import Panel
from fairipm.metrics._target_type import Needs


def shortfall(rate: np.ndarray, other: np.ndarray, to_reference: bool) -> np.ndarray:
    """Return 1 minus the ratio to the other rate if it is the reference's, else to the higher."""
    top = np.maximum(rate, other)
    bottom = rate if to_reference else np.minimum(rate, other)
    return 1 - np.divide(bottom, top, out=np.ones_like(top), where=top > 0)


class Ratio(Statistic):
    def __init__(self, cuts: Cuts, panel: Panel) -> None:
        self.range, self.to_reference = cuts, panel.reference is not None
        self.cuts = np.array([cuts.low, cuts.high])

    def exact(self, panel: Panel, pair: tuple[int, int], gap: Gap) -> float:
        cuts = self.range.among(gap.points)
        rate, other = (self.range.rates(panel.samples[k].at(cuts)) for k in pair)
        return float(shortfall(rate, other, self.to_reference).max())

    def on_grid(self, cdfs: np.ndarray, grid: Grid, pairs: Pairs) -> np.ndarray:
        rates = self.range.rates(grid.at(cdfs, self.range.among(grid.tops)))
        return shortfall(rates[:, pairs[0]], rates[:, pairs[1]], self.to_reference).max(axis=-1)


def ratio(
    threshold: float | None = None, selection_rate: SelectionRate = None, favorable: str = "high"
) -> Measure:
    decision = Decision(threshold, selection_rate, favorable)

    def statistics(comparison: Comparison) -> list[Statistic]:
        cuts = decision.cuts(comparison)
        for index, name in enumerate(comparison.encoded.names):
            panels = [panel for panel in comparison.panels if panel.attribute == index]
            values = np.concatenate([panel.values for panel in panels])
            selected = cuts.selects(values)
            if not selected.any():
                raise NobodySelected(
                    f"Nobody is selected among the rows compared by {name!r}, so there is no ratio "
                    f"of selection rates. Check the cut-off, pos_label and favorable={favorable!r}."
                )
            if selected.all() and cuts.low == cuts.high and np.ptp(values):
                warn("Everybody is selected, so the rates cannot differ. Check the cut-off.")
            if comparison.encoded.over_controls == "mean":
                _warn_of_idle_levels(panels, cuts)
        return [Ratio(cuts, panel) for panel in comparison.panels]

    return Measure(
        statistics=statistics, needs=Needs(direction=True, labels=not decision.has_cut_off)
    )


def _warn_of_idle_levels(panels: list[Panel], cuts: Cuts) -> None:
    level = panels[0].terms.level
    busy = {level[panel.stratum] for panel in panels if cuts.selects(panel.values).any()}
    if idle := [panel.title for panel in panels if level[panel.stratum] not in busy]:
        warn(
            f"Nobody is selected where {listed(idle)}. The rates there are equal, so they count as "
            "0 in the mean over control levels, and lower it."
        )
