"""The sections with each group's distribution, and with its impact ratio at each cut-off."""

from typing import NamedTuple

from fairipm.audit._attributes import AttributeFindings
from fairipm.audit._curves import MOST_CURVES, Curves, group_curves
from fairipm.audit._figures import draw_cdfs, draw_ratios
from fairipm.audit._findings import Findings
from fairipm.audit._sections.about import About


class Figure(NamedTuple):
    source: str
    place: str


class Gallery:
    """One attribute's figures, one for each stratum that is drawn, which share a legend."""

    def __init__(
        self, found: Findings, attribute: AttributeFindings, curves: list[Curves], of_ratios: bool
    ) -> None:
        self.name = attribute.name
        self.legend = [
            label for label in attribute.labels if any(label in each.cdfs for each in curves)
        ]
        self.n_strata = attribute.cells["stratum"].nunique()
        self.omits_strata = len(curves) < self.n_strata
        self.omits_groups = len(attribute.labels) > MOST_CURVES
        self.ratio_line = found.ratio_line(attribute.name)
        is_wide = len(curves) == 1
        self.figures = []
        for each in curves:
            if of_ratios:
                source = draw_ratios(each.ratios, self.legend, found.rule, self.ratio_line, is_wide)
            else:
                source = draw_cdfs(each.cdfs, self.legend, found.rule, is_wide)
            self.figures.append(Figure(source, each.place))


class CurvesSection:
    def __init__(self, found: Findings, about: About) -> None:
        curves = group_curves(found.model.scores, found.groups)
        self.cdfs = _galleries(found, curves, of_ratios=False)
        self.ratios = []
        if about.is_selection:
            with_ratios = [each for each in curves if each.ratios]
            self.ratios = _galleries(found, with_ratios, of_ratios=True)


def _galleries(found: Findings, curves: list[Curves], of_ratios: bool) -> list[Gallery]:
    galleries = []
    for attribute in found.attributes:
        own = [each for each in curves if each.attribute == attribute.name]
        if own:
            galleries.append(Gallery(found, attribute, own, of_ratios))
    return galleries
