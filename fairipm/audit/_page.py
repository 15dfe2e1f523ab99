"""Prepare the page's sections, and lay them out with templates that escape every string."""

from functools import cache
from typing import Any

import jinja2
import pandas as pd

from fairipm._data.terms import SMALL_CELL
from fairipm._input.labels import label_text
from fairipm.audit import _formats
from fairipm.audit._attributes import FEWEST_ROWS
from fairipm.audit._context import Context
from fairipm.audit._curves import MOST_CURVES
from fairipm.audit._figures import line_style
from fairipm.audit._findings import Findings
from fairipm.audit._periods import period_text
from fairipm.audit._sections.about import About
from fairipm.audit._sections.baseline import BaselineSection
from fairipm.audit._sections.calibration import CalibrationSection
from fairipm.audit._sections.curves import CurvesSection
from fairipm.audit._sections.distances import distance_rows
from fairipm.audit._sections.drivers import DriversSection
from fairipm.audit._sections.groups import GroupsSection
from fairipm.audit._sections.levels import levels_by_attribute
from fairipm.audit._sections.movers import MoversSection
from fairipm.audit._sections.periods import periods_by_attribute
from fairipm.audit._sections.search import SearchSection
from fairipm.audit._sections.summary import Summary


def render_page(
    found: Findings, drivers: pd.DataFrame | None, context: Context, versions: dict[str, str]
) -> str:
    about = About(found)
    template = _environment().get_template("page.html")
    return template.render(
        _prepare_sections(found, about, drivers, context),
        found=found,
        rule=found.rule,
        about=about,
        context=context,
        versions=versions,
    )


def render_document(title: str, page: str) -> str:
    """Wrap a rendered page in a whole HTML document."""
    return _environment().get_template("document.html").render(title=title, page=page)


def _prepare_sections(
    found: Findings, about: About, drivers: pd.DataFrame | None, context: Context
) -> dict[str, Any]:
    """Return what each template lays out, under its name. None leaves a section out."""
    sections: dict[str, Any] = dict.fromkeys(
        ["baseline", "movers", "levels", "periods", "calibration", "drivers", "curves", "search"]
    )
    if found.baseline is not None:
        sections["baseline"] = BaselineSection(found, found.baseline, about)
    if context.movers is not None and context.movers["is_large"].any():
        sections["movers"] = MoversSection(context.movers, about)
    if found.levels is not None:
        sections["levels"] = levels_by_attribute(found, found.levels, about)
    if found.periods is not None:
        sections["periods"] = periods_by_attribute(found, found.periods, about)
    if found.calibration is not None:
        sections["calibration"] = CalibrationSection(found, found.calibration)
    if drivers is not None:
        sections["drivers"] = DriversSection(found, drivers, context.offset)
    if not about.are_labels:
        sections["curves"] = CurvesSection(found, about)
    if context.search is not None:
        sections["search"] = SearchSection(context.search)
    sections["summary"] = Summary(found, about, context)
    sections["groups"] = GroupsSection(found, about)
    sections["distances"] = distance_rows(found, about)
    return sections


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fairipm.audit"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        budget=_formats.budget,
        joined=_formats.joined,
        label=label_text,
        measure_name=_formats.measure_name,
        number=_formats.number,
        percent=_formats.percent,
        period=period_text,
        points=_formats.points,
        quote=_formats.quote,
        remaining_percent=_formats.remaining_percent,
        short=_formats.short,
        short_percent=_formats.short_percent,
        signed=_formats.signed,
        upper_first=_formats.upper_first,
        whole=_formats.whole,
    )
    environment.tests.update(known=pd.notna)
    environment.globals.update(
        FEWEST_ROWS=FEWEST_ROWS,
        MOST_CURVES=MOST_CURVES,
        SMALL_CELL=SMALL_CELL,
        line_style=line_style,
    )
    return environment
