"""The page's tables, each with the note that explains it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from fairipm._data.groups import label_text
from fairipm.audit._cells import (
    FEWEST_ROWS,
    clearest_strata,
    extreme_rates,
    largest_gap,
    lowest_ratio,
    of_attribute,
)
from fairipm.audit._found import pair_text
from fairipm.audit._html import Html, Table, note, tag
from fairipm.audit._numbers import Attribute, Findings, Scope
from fairipm.audit._searches import SearchRecord
from fairipm.audit._words import number, percent, quote, span, stratum_text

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


def attribute_heading(scope: Scope, attribute: Attribute) -> list[Html]:
    return [tag("h3", f"By {quote(attribute.name)}")] * (len(scope.attributes) > 1)


def groups(findings: Findings) -> Iterator[Html]:
    scope, has_rates = findings.scope, "selection_rate" in findings.groups
    has_scores, is_high = not scope.are_labels, scope.decision.favorable == "high"

    def figures(cell: Any) -> list[str]:
        shown = [number(cell.mean_score)] if has_scores else []
        shown += [percent(cell.selection_rate)] if has_rates else []
        if not cell.is_shown:
            return shown
        if has_rates:
            limits = span(cell.impact_ratio_low, cell.impact_ratio_high)
            shown += [number(cell.impact_ratio), "baseline" if cell.is_ratio_baseline else limits]
        limits = "baseline" if cell.is_gap_baseline else span(cell.gap_low, cell.gap_high)
        return [*shown, number(cell.gap), limits]

    headings = ["Average score"] * has_scores
    headings += ["Selected", "Impact ratio", "Plausible range"] * has_rates
    yield from _by_group(findings, [*headings, "Gap", "Plausible range"], figures)
    baseline, negative = "the most favoured", "the group is less favoured"
    if scope.quantity == "loss":
        baseline = f"the one with the {'largest' if is_high else 'smallest'} errors"
        negative = f"the group’s errors are {'smaller' if is_high else 'larger'}"
    text = f"The baseline is the reference group if one was named, and otherwise {baseline}. "
    if has_rates:
        text += (
            "The impact ratio is the group’s share selected, divided by the baseline’s: 1 means "
            "the same share, and 0.5 half of it. "
        )
    if scope.are_labels:
        text += "The gap is the difference between those two shares. "
    else:
        text += (
            "The gap is the largest difference, at any cut-off, between the share of the group and "
            "the share of the baseline above it. "
        )
    text += f"It is negative if {negative}."
    if any(each.is_estimated for each in scope.attributes):
        text += " An estimated group’s rows are an expected number."
    yield note(text)


def accuracy(findings: Findings) -> Iterator[Html]:
    scope, table = findings.scope, findings.groups
    columns = {k: v for k, v in _ACCURACY.items() if k in table and table[k].notna().any()}
    # Within a true outcome, most of these figures are undefined or repeat the selection rate.
    if not columns or (scope.classes and scope.options.criterion.startswith("equal")):
        return
    yield from _by_group(
        findings,
        [heading for heading, _, _ in columns.values()],
        lambda cell: [show(getattr(cell, name)) for name, (_, show, _) in columns.items()],
    )
    text = [] if scope.positive is None else [f"The class is {quote(scope.positive)}."]
    if "tpr" in columns and scope.decision.has_cut_off and scope.quantity == "score":
        text.append("A row counts as predicted in the class if its score reaches the cut-off.")
    yield note(" ".join([*text, *(f"{name}: {meaning}." for name, _, meaning in columns.values())]))


def _by_group(
    findings: Findings, headings: list[str], figures: Callable[[Any], list[str]]
) -> Iterator[Html]:
    """Yield a table for each attribute. `figures` gives what follows a group's name and size."""
    for attribute in findings.scope.attributes:
        cells = of_attribute(findings.groups, attribute.name)
        table, listed = Table(["Group", "Rows", *headings]), _listed(cells)
        for stratum, own in listed.groupby("stratum", sort=False):
            if heading := stratum_text(stratum):
                table.add_heading(heading)
            for cell in own.itertuples():
                start = [label_text(cell.group), f"{cell.n:,.0f}"]
                if cell.n < FEWEST_ROWS:
                    table.add(start, remark="too few rows to show")
                else:
                    why = "set aside: not compared" if cell.set_aside else "baseline too small"
                    table.add(start + figures(cell), remark=why)
        yield from attribute_heading(findings.scope, attribute)
        if len(listed) < len(cells):
            yield note(
                f"Of {cells['stratum'].nunique():,} sets of rows that were compared, this lists "
                f"{listed['stratum'].nunique()}: those with the lowest ratio and the clearest "
                "gaps. The report’s “groups” table, in Python, has them all."
            )
        yield table.html()


def _listed(cells: pd.DataFrame) -> pd.DataFrame:
    """Cut a long table down to the strata that the summary names, and the clearest others."""
    if len(cells) <= _MOST_TABLE_ROWS:
        return cells
    notable = [lowest_ratio(cells), largest_gap(cells), *(extreme_rates(cells) or [])]
    named = [cell["stratum"] for cell in notable if cell is not None]
    sizes = cells["stratum"].value_counts()[clearest_strata(cells)]
    clearest = sizes.index[sizes.cumsum() - sizes < _FEW_TABLE_ROWS]
    return cells[cells["stratum"].isin([*named, *clearest])]


def distances(findings: Findings) -> Iterator[Html]:
    scope, headings = findings.scope, ["Value", "Plausible range", "By chance, up to", "p-value"]
    table = Table(["Measure", *headings, "Furthest apart"], text=(0, 5))
    for metric, row in findings.distances.iterrows():
        # In the scores' units, the distance to a group of one would give that person's score.
        is_telling = min(row["n_a"], row["n_b"]) < FEWEST_ROWS and not scope.is_averaged
        if is_telling and metric != "kolmogorov":
            table.add([_DISTANCES[metric]], remark=f"rests on a group of under {FEWEST_ROWS} rows")
            continue
        value, floor, p_value = map(number, row[["value", "noise_floor", "p_value"]])
        limits = span(row["ci_low"], row["ci_high"])
        table.add([_DISTANCES[metric], value, limits, floor, p_value, pair_text(scope, row)])
    yield table.html()
    yield note(
        "These are five ways to measure how far apart two groups are, and each is 0 if they are "
        f"alike. The first and last run up to 1; the others depend on the units of the "
        f"{scope.things}. If groups made no difference, a value would exceed “by chance” one time "
        "in twenty. The p-value is how often chance alone gives so clear a difference, allowing "
        "for the sizes of the groups."
    )


def alternatives(search: SearchRecord) -> Html:
    columns = search.alternatives.columns.tolist()
    text = [index for index, name in enumerate(columns) if name in ("parameters", "outcome")]
    table = Table([name[0].upper() + name[1:] for name in columns], text)
    for first, *figures, outcome in search.alternatives.to_numpy(object):
        cells = [first if isinstance(first, str) else f"{first:,.5g}", *map(number, figures)]
        table.add([*cells, outcome], is_marked=outcome == "chosen")
    return table.html()


def settings(values: Mapping[str, str]) -> Html:
    table = Table(["Setting", "Value"], text=(0, 1))
    for name, value in values.items():
        table.add([name, value])
    return tag("div", table.html(), class_="settings")
