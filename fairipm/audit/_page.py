"""The page's sections, in the order in which they are read."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from fairipm._data.groups import label_text
from fairipm._data.terms import SMALL_CELL
from fairipm.audit import _figures, _sentences
from fairipm.audit._contents import Contents
from fairipm.audit._html import STYLE, Html, Table, bullets, image, note, paragraphs, tag
from fairipm.audit._numbers import (
    FEWEST_ROWS,
    MOST_CURVES,
    Curves,
    Findings,
    Scope,
    clearest_strata,
    is_baseline,
    of_attribute,
)
from fairipm.audit._searches import SearchRecord
from fairipm.audit._sentences import number, percent, plural, quote, span, stratum_text

_MOST_TABLE_ROWS = 100  # for each attribute; beyond this, only some strata are listed
_FEW_TABLE_ROWS = 24
_DISTANCES = {
    "kolmogorov": "Largest gap (Kolmogorov)",
    "wasserstein": "Average shift (Wasserstein)",
    "lp": "L2 distance",
    "kernel": "Energy distance",
    "total_variation": "Share that differs (total variation)",
}
# A column's heading, its format and its meaning.
_ACCURACY: dict[str, tuple[str, Callable[[float], str], str]] = {
    "mean_target": ("True outcome", number, "the group’s average, or its share in the class"),
    "mae": ("Average error", number, "how far a prediction is from the truth, either way"),
    "auc": ("AUC", number, "how well the scores rank the group, from 0.5 for a guess to 1"),
    "tpr": ("True positive rate", percent, "of the rows in the class, the share predicted in it"),
    "fpr": ("False positive rate", percent, "of the other rows, the share predicted in it"),
    "precision": ("Precision", percent, "of the rows predicted in it, the share that are in it"),
}


def document(contents: Contents, title: str) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", str(title)),
    )
    return (
        f"<!DOCTYPE html>\n{tag('html', head, tag('body', fragment(contents, title)), lang='en')}"
    )


def fragment(contents: Contents, title: str) -> Html:
    findings, search = contents.findings, contents.search
    with _figures.house_style():
        sections = {
            "What was measured": paragraphs(_sentences.measured(findings.scope)),
            "What was found": list(_summary(contents)),
            "Results by group": list(_groups(findings)),
            "Accuracy by group": list(_accuracy(findings)),
            "Distances between groups": list(_distances(findings)),
            f"How each group’s {plural(findings.scope)} are spread": list(_cdfs(findings)),
            "The impact ratio at other cut-offs": list(_ratios(findings)),
            "Alternatives that were tried": [] if search is None else list(_alternatives(search)),
            "What was set aside or ignored": [
                bullets(list(_sentences.left_out(findings)) or ["Nothing."])
            ],
            "Warnings": list(_warnings(contents)),
            "Settings and versions": list(_settings(contents)),
        }
    return tag(
        "div",
        tag("style", Html(STYLE)),
        tag("h1", str(title)),
        *(tag("section", tag("h2", name), *parts) for name, parts in sections.items() if parts),
        # The last two keep a notebook from reading the text between dollar signs as a formula.
        class_="fairipm-audit tex2jax_ignore mathjax_ignore",
    )


def _summary(contents: Contents) -> Iterator[Html]:
    findings, search = contents.findings, contents.search
    key = [_sentences.overall(findings), *_sentences.budget(contents)]
    key += [] if search is None else _sentences.certificate(search)
    yield tag("div", *paragraphs(key), class_="key")
    for heading, rows in _attributes(findings):
        yield from heading
        yield bullets(_sentences.found(findings.scope, rows))
    if n_warnings := len(contents.warnings) + len(search.warnings if search else []):
        yield tag("p", f"Read this with the {_sentences.count(n_warnings, 'warning')} at the end.")
    yield note(
        "Other rows from the same population would give somewhat different figures. A plausible "
        f"range is a {100 * findings.scope.confidence_level:g}% confidence interval for the true "
        "one. This page describes differences. It does not say what causes them or whether they "
        "are justified, and it is not legal advice."
    )


def _attributes(findings: Findings) -> Iterator[tuple[list[Html], pd.DataFrame]]:
    """Yield each attribute's heading, if there are several, and its rows of the group table."""
    attributes = findings.scope.attributes
    for attribute in attributes:
        heading = [tag("h3", f"By {quote(attribute.name)}")] * (len(attributes) > 1)
        yield heading, of_attribute(findings.groups, attribute.name)


def _listed(rows: pd.DataFrame) -> pd.DataFrame:
    """Cut a long table down to the strata that the summary names, and the clearest others."""
    if len(rows) <= _MOST_TABLE_ROWS:
        return rows
    named = [cell["stratum"] for cell in _sentences.worst_cells(rows) if cell is not None]
    sizes = rows["stratum"].value_counts()[clearest_strata(rows)]
    clearest = sizes.index[sizes.cumsum() - sizes < _FEW_TABLE_ROWS]
    return rows[rows["stratum"].isin([*named, *clearest])]


def _by_group(
    findings: Findings, headings: list[str], cells: Callable[[Any], list[str]]
) -> Iterator[Html]:
    """Yield a table for each attribute. `cells` gives what follows a group's name and size."""
    for heading, rows in _attributes(findings):
        table, listed = Table(["Group", "Rows", *headings]), _listed(rows)
        listed = listed.assign(is_baseline=is_baseline(listed))
        for stratum, own in listed.groupby("stratum", sort=False):
            if stratum != "all rows":
                table.add_heading(stratum_text(stratum))
            for row in own.itertuples():
                start = [label_text(row.group), f"{row.n:,.0f}"]
                if row.n < FEWEST_ROWS:
                    table.add(start, remark="too few rows to show")
                else:
                    table.add(start + cells(row), remark="set aside: not compared")
        yield from heading
        if len(listed) < len(rows):
            yield note(
                f"Of {rows['stratum'].nunique():,} sets of rows that were compared, this lists "
                f"{listed['stratum'].nunique()}: any named above, and those with the clearest "
                "gaps. The report’s “groups” table, in Python, has them all."
            )
        yield table.html()


def _groups(findings: Findings) -> Iterator[Html]:
    scope, has_rates = findings.scope, "selection_rate" in findings.groups
    has_scores, is_high = not scope.are_labels, scope.decision.favorable == "high"

    def cells(row: Any) -> list[str]:
        shown = [number(row.mean_score)] if has_scores else []
        shown += [percent(row.selection_rate)] if has_rates else []
        if row.set_aside:
            return shown
        if has_rates:
            limits = span(row.impact_ratio_low, row.impact_ratio_high)
            shown += [number(row.impact_ratio), "baseline" if row.impact_ratio_low == 1 else limits]
        limits = "baseline" if row.is_baseline else span(row.gap_low, row.gap_high)
        return [*shown, number(row.gap), limits]

    headings = ["Average score"] * has_scores
    headings += ["Selected", "Impact ratio", "Plausible range"] * has_rates
    yield from _by_group(findings, [*headings, "Gap", "Plausible range"], cells)
    baseline, negative = "the most favoured", "the group is less favoured"
    if scope.quantity == "loss":
        baseline = f"the one with the {'largest' if is_high else 'smallest'} errors"
        negative = f"the group’s errors are {'smaller' if is_high else 'larger'}"
    ratio = (
        " The impact ratio is the group’s share selected, divided by the baseline’s: 1 means the "
        "same share, and 0.5 half of it."
    )
    yield note(
        f"The baseline is the reference group if one was named, and otherwise {baseline}."
        f"{ratio * has_rates} The gap is the largest difference, at any cut-off, between the share "
        f"of the group and the share of the baseline above it. It is negative if {negative}."
        + " An estimated group’s rows are an expected number."
        * any(each.is_estimated for each in scope.attributes)
    )


def _accuracy(findings: Findings) -> Iterator[Html]:
    groups, positive = findings.groups, findings.scope.positive
    columns = {k: v for k, v in _ACCURACY.items() if k in groups and groups[k].notna().any()}
    # Within a true outcome, most of these figures are undefined or repeat the selection rate.
    if findings.scope.classes and findings.scope.options.criterion.startswith("equal"):
        return
    if columns:
        yield from _by_group(
            findings,
            [heading for heading, _, _ in columns.values()],
            lambda row: [show(getattr(row, name)) for name, (_, show, _) in columns.items()],
        )
        lead = "" if positive is None else f"The class is {quote(positive)}. "
        yield note(lead + " ".join(f"{name}: {meaning}." for name, _, meaning in columns.values()))


def _distances(findings: Findings) -> Iterator[Html]:
    headings = ["Value", "Plausible range", "By chance, up to", "p-value"]
    table = Table(["Measure", *headings, "Furthest apart"], text=(0, 5))
    for row in findings.distances.itertuples():
        pair = f"{quote(row.group_a)} and {quote(row.group_b)}"
        pair += f" ({label_text(row.attribute)})" * (len(findings.scope.attributes) > 1)
        pair += f"; {stratum_text(row.stratum)}" * (row.stratum != "all rows")
        figures = [number(row.value), span(row.ci_low, row.ci_high), number(row.noise_floor)]
        table.add([_DISTANCES[row.Index], *figures, number(row.p_value), pair])
    yield table.html()
    yield note(
        "These are five ways to measure how far apart two groups are, and each is 0 if they are "
        f"alike. The first and last run up to 1; the others depend on the units of the "
        f"{plural(findings.scope)}. If groups made no difference, a value would exceed “by chance” "
        "one time in twenty. The p-value is how often chance alone gives so clear a difference."
    )


def _cdfs(findings: Findings) -> Iterator[Html]:
    if findings.curves:
        line = " The upright line is the cut-off." * (findings.scope.decision.threshold is not None)
        yield tag(
            "p",
            "Each curve shows how much of a group lies at or below each value. Curves that "
            "coincide mean groups that are alike, and a curve further to the right means higher "
            f"{plural(findings.scope)}.{line}",
            class_="intro",
        )
        yield from _panels(findings, _figures.cdf_figure, "Each group’s cumulative distribution")
        yield note(
            "So that no individual can be read from them, curves join points on a coarse grid and "
            f"leave out groups of under {SMALL_CELL} rows. A gap can therefore look smaller than "
            "in the tables."
        )


def _ratios(findings: Findings) -> Iterator[Html]:
    if curves := [each for each in findings.curves if each.ratios]:
        shade = " Shading marks the share that was audited."
        yield tag(
            "p",
            "A stricter cut-off, to the left, selects fewer rows. Each curve shows a group’s share "
            "selected, divided by that of the reference group or else of the group selected most. "
            f"The level line is at {_sentences.RULE_OF_THUMB}, a common rule of thumb."
            + shade
            * (findings.scope.decision.selection_rate is not None),
            class_="intro",
        )
        description = "Each group’s impact ratio against the share selected"
        yield from _panels(findings._replace(curves=curves), _figures.ratio_figure, description)


def _panels(
    findings: Findings, draw: Callable[[Curves, list[Any], Scope, bool], bytes], description: str
) -> Iterator[Html]:
    scope = findings.scope
    for attribute, (heading, rows) in zip(scope.attributes, _attributes(findings), strict=True):
        own = [each for each in findings.curves if each.attribute == attribute.name]
        if not own:
            continue
        legend = [label for label in attribute.labels if any(label in each.cdfs for each in own)]
        parts = list(heading)
        for each in own:
            caption = [tag("figcaption", stratum_text(each.stratum))] * (each.stratum != "all rows")
            svg = draw(each, legend, scope, len(own) == 1)
            parts.append(tag("figure", *caption, image(svg, description)))
        parts.append(_legend(legend))
        if len(own) < (n_strata := rows["stratum"].nunique()):
            parts.append(note(f"Drawn: the {len(own)} of {n_strata:,} with the clearest gaps."))
        if len(attribute.labels) > MOST_CURVES:
            parts.append(note(f"Drawn: at most {MOST_CURVES} groups, those furthest apart."))
        yield tag("div", *parts, class_="panels")


def _legend(labels: list[Any]) -> Html:
    entries = []
    for index, label in enumerate(labels):
        colour, dashes = _figures.line(index, len(labels))
        pattern = " ".join(f"{2 * length:g}" for length in dashes)
        stroke = tag("path", d="M0 4H30", stroke=colour, stroke_width=2.5, stroke_dasharray=pattern)
        swatch = tag("svg", stroke, width=30, height=8)
        entries.append(tag("span", swatch, tag("bdi", label_text(label))))
    return tag("div", *entries, class_="legend")


def _alternatives(search: SearchRecord) -> Iterator[Html]:
    yield from paragraphs(_sentences.choice(search))
    columns = search.alternatives.columns.tolist()
    text = [index for index, name in enumerate(columns) if name in ("parameters", "outcome")]
    table = Table([name[0].upper() + name[1:] for name in columns], text)
    for index, (first, *figures, outcome) in enumerate(search.alternatives.to_numpy(object)):
        cells = [first if isinstance(first, str) else f"{first:,.5g}", *map(number, figures)]
        table.add([*cells, outcome], is_marked=index == search.best_index)
    yield table.html()
    if search.frontier is not None:
        is_relative = isinstance(search.budget, Mapping) and len(set(search.budget.values())) > 1
        svg = _figures.frontier_figure(search.frontier, is_relative)
        figure = tag("figure", image(svg, "Each alternative’s score against its unfairness"))
        floor = " Within the noise floor, chance alone could explain the unfairness."
        meaning = note(
            "Each point is an alternative: higher is more accurate, and further left is fairer."
            + floor * (search.frontier.get("noise_floor") is not None)
        )
        yield tag("div", figure, meaning, class_="panels")


def _warnings(contents: Contents) -> Iterator[Html]:
    of_search = contents.search.warnings if contents.search else []
    texts = [*contents.warnings, *(f"During the search: {text}" for text in of_search)]
    yield bullets(map(stratum_text, texts or ["None."]))


def _settings(contents: Contents) -> Iterator[Html]:
    table = Table(["Setting", "Value"], text=(0, 1))
    for name, value in contents.settings.items():
        table.add([name, value])
    yield table.html()
    yield note(", ".join(f"{name} {version}" for name, version in contents.versions.items()))
