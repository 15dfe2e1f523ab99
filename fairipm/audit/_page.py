"""The page's sections, in the order in which they are read."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import pandas as pd

from fairipm._data.groups import label_text
from fairipm._data.terms import SMALL_CELL
from fairipm.audit import _choice, _figures, _found, _measured, _tables
from fairipm.audit._cells import of_attribute
from fairipm.audit._curves import MOST_CURVES, Curves
from fairipm.audit._html import STYLE, Html, bullets, image, note, paragraphs, tag
from fairipm.audit._numbers import Findings, Scope
from fairipm.audit._searches import SearchRecord
from fairipm.audit._words import RULE_OF_THUMB, round_edges, stratum_text


class Contents(NamedTuple):
    """All that a page is made from."""

    title: str
    findings: Findings
    warnings: list[str]
    settings: dict[str, str]
    versions: dict[str, str]
    budget: pd.DataFrame | None = None
    search: SearchRecord | None = None


def document(contents: Contents) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", contents.title),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', fragment(contents)), lang='en')}"


def fragment(contents: Contents) -> Html:
    findings, search = contents.findings, contents.search
    left_out, warnings = list(_measured.left_out(findings)), list(contents.warnings)
    warnings += [f"During the search: {text}" for text in search.warnings] if search else []
    versions = ", ".join(f"{name} {version}" for name, version in contents.versions.items())
    with _figures.house_style():
        sections = {
            "What was measured": paragraphs(_measured.measured(findings.scope)),
            "What was found": list(_summary(contents, bool(left_out), len(warnings))),
            "Results by group": list(_tables.groups(findings)),
            "Accuracy by group": list(_tables.accuracy(findings)),
            "Distances between groups": list(_tables.distances(findings)),
            f"How each group’s {findings.scope.things} are spread": list(_cdfs(findings)),
            "The impact ratio at each cut-off": list(_ratios(findings)),
            "Alternatives that were tried": list(_alternatives(search)) if search else [],
            "What was set aside or ignored": [bullets(left_out or ["Nothing."])],
            "Warnings": [bullets(map(round_edges, warnings or ["None."]))],
            "Settings and versions": [_tables.settings(contents.settings), note(versions)],
        }
    return tag(
        "div",
        tag("style", Html(STYLE)),
        tag("h1", contents.title),
        *(tag("section", tag("h2", name), *parts) for name, parts in sections.items() if parts),
        # The last two keep a notebook from reading the text between dollar signs as a formula.
        class_="fairipm-audit tex2jax_ignore mathjax_ignore",
    )


def _summary(contents: Contents, is_partial: bool, n_warnings: int) -> Iterator[Html]:
    findings, scope, search = contents.findings, contents.findings.scope, contents.search
    key = [_found.overall(findings)]
    key += [] if contents.budget is None else _found.budgets(contents.budget)
    if search is not None:
        key += _choice.result(search)
        key += [_choice.differences(search.changed)] * bool(search.changed)
    yield tag("div", *paragraphs(key), class_="key")
    for attribute in scope.attributes:
        yield from _tables.attribute_heading(scope, attribute)
        yield bullets(_found.by_attribute(scope, of_attribute(findings.groups, attribute.name)))
    caveats = ["the list of what was set aside"] * is_partial
    caveats += ["the warning" + "s" * (n_warnings > 1)] * bool(n_warnings)
    if caveats:
        yield tag("p", f"Read this with {' and '.join(caveats)}, at the end.")
    yield note(
        "Other rows from the same population would give somewhat different figures. A plausible "
        f"range is a {100 * scope.confidence_level:g}% confidence interval for the true one, if "
        "the model was not trained on these rows. This page describes differences. It does not say "
        "what causes them or whether they are justified, and it is not legal advice."
    )


def _cdfs(findings: Findings) -> Iterator[Html]:
    if not findings.curves:
        return
    text = (
        "Each curve shows how much of a group lies at or below each value. Curves that coincide "
        "mean groups that are alike, and a curve further to the right means higher "
        f"{findings.scope.things}."
    )
    if findings.scope.decision.threshold is not None:
        text += " The upright line is the cut-off."
    yield tag("p", text, class_="intro")
    yield from _panels(findings, _figures.cdf_figure, "Each group’s cumulative distribution")
    yield note(
        "So as to give away no row’s own value, curves join points on a coarse grid and leave out "
        f"groups of under {SMALL_CELL} rows. A gap can therefore look smaller than in the tables."
    )


def _ratios(findings: Findings) -> Iterator[Html]:
    if not (curves := [each for each in findings.curves if each.ratios]):
        return
    text = (
        "A stricter cut-off, to the left, selects fewer rows. Each curve shows a group’s share "
        "selected, divided by that of the reference group or else of the group selected most, "
        f"among those of {SMALL_CELL} rows or more. The level line is at {RULE_OF_THUMB}, a common "
        "rule of thumb."
    )
    if findings.scope.decision.selection_rate is not None:
        text += " Shading marks the share that was audited."
    yield tag("p", text, class_="intro")
    description = "Each group’s impact ratio against the share selected"
    yield from _panels(findings._replace(curves=curves), _figures.ratio_figure, description)


def _panels(
    findings: Findings,
    draw: Callable[[Curves, list[Hashable], Scope, bool], bytes],
    description: str,
) -> Iterator[Html]:
    scope = findings.scope
    for attribute in scope.attributes:
        if not (own := [each for each in findings.curves if each.attribute == attribute.name]):
            continue
        legend = [label for label in attribute.labels if any(label in each.cdfs for each in own)]
        parts = _tables.attribute_heading(scope, attribute)
        for each in own:
            caption = tag("figcaption", stratum_text(each.stratum))
            svg = draw(each, legend, scope, len(own) == 1)
            parts.append(tag("figure", caption, image(svg, description)))
        parts.append(_figures.legend(list(map(label_text, legend))))
        n_strata = of_attribute(findings.groups, attribute.name)["stratum"].nunique()
        if len(own) < n_strata:
            parts.append(note(f"Drawn: the {len(own)} of {n_strata:,} with the clearest gaps."))
        if len(attribute.labels) > MOST_CURVES:
            which = "those furthest from the baseline"
            parts.append(note(f"Drawn: at most {MOST_CURVES} groups, {which}."))
        yield tag("div", *parts, class_="panels")


def _alternatives(search: SearchRecord) -> Iterator[Html]:
    yield from paragraphs(_choice.choice(search))
    yield _tables.alternatives(search)
    if search.frontier is None:
        return
    is_relative = isinstance(search.budget, Mapping) and len(set(search.budget.values())) > 1
    svg = _figures.frontier_figure(search.frontier, is_relative)
    figure = tag("figure", image(svg, "Each alternative’s score against its unfairness"))
    text = "Each point is an alternative: higher is more accurate, and further left is fairer."
    if search.frontier.get("noise_floor") is not None:
        text += " Within the noise floor, chance alone could explain the unfairness."
    yield tag("div", figure, note(text), class_="panels")
