"""Sentences on what was found in the audited rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fairipm._data.terms import SMALL_CELL
from fairipm.audit._cells import FEWEST_ROWS, extreme_rates, largest_gap, lowest_ratio
from fairipm.audit._numbers import Findings, Scope
from fairipm.audit._words import (
    METRICS,
    RULE_OF_THUMB,
    count,
    number,
    percent,
    plausibly,
    quote,
    stratum_text,
)


def overall(findings: Findings) -> str:
    scope, groups, row = findings.scope, findings.groups, findings.distances.loc["kolmogorov"]
    is_significant = findings.distances["p_value"] <= 1 - scope.confidence_level + 1e-12
    is_clear = is_significant["kolmogorov"]
    excludes_parity = (groups["gap_low"] > 0) | (groups["gap_high"] < 0)
    if "impact_ratio" in groups:
        excludes_parity |= (groups["impact_ratio_low"] > 1) | (groups["impact_ratio_high"] < 1)
    if is_clear:
        text = f"The groups’ {scope.things} differ by more than chance would explain."
    elif is_significant.any() or excludes_parity.any():
        text = (
            f"The evidence is mixed: the largest gap between the groups’ {scope.things} could be "
            "chance, but some other figures on this page suggest a difference."
        )
    else:
        text = (
            f"The groups’ {scope.things} differ by no more than chance could explain, which does "
            "not prove that they are treated alike."
        )
    which = "averaged over the levels" if scope.is_averaged else f"between {pair_text(scope, row)}"
    text += (
        f" The largest gap, {which}, is {plausibly(row['value'], row['ci_low'], row['ci_high'])}, "
        "on a scale from 0 for no difference to 1 for no overlap."
    )
    if not scope.is_averaged and (n := min(row["n_a"], row["n_b"])) < SMALL_CELL:
        text += f" One of those two has only {count(n, 'row')}, so that figure says little."
    # The test allows for each pair's size, and the floor does not, so a small group parts them.
    if is_clear == (row["value"] > row["noise_floor"]):
        text += f" Chance alone could give up to about {number(row['noise_floor'])}."
    return text


def pair_text(scope: Scope, distance: pd.Series) -> str:
    """Name the worst pair of a row of `unfairness_report`."""
    attribute = f"by {quote(distance['attribute'])}" * (len(scope.attributes) > 1)
    place = "; ".join(filter(None, [attribute, stratum_text(distance["stratum"])]))
    pair = f"{quote(distance['group_a'])} and {quote(distance['group_b'])}"
    return f"{pair} ({place})" if place else pair


def budgets(table: pd.DataFrame) -> Iterator[str]:
    for name, metric, limit, value, low, high in table.itertuples(index=False):
        lead = f"By {quote(name)}, the budget of {limit:g}"
        if np.isnan(value):
            yield f"{lead} cannot be checked on these rows, because nobody is selected."
            continue
        holds = value <= limit + 1e-12  # 1 - 0.7 is a little over 0.3
        verdict = "holds on these rows" if holds else "is exceeded on these rows"
        if high <= limit or low > limit:
            verdict += ", even allowing for chance"
        else:
            verdict += f", but allowing for chance it may {'not ' * bool(holds)}hold on others"
        asks = f", so it asks for a ratio of at least {1 - limit:g}" * (metric == "ratio")
        yield (
            f"{lead} {verdict}. It limits {METRICS[metric]}{asks}. Here the unfairness is "
            f"{plausibly(value, low, high)}."
        )


def by_attribute(scope: Scope, cells: pd.DataFrame) -> Iterator[str]:
    ratio, gap, extremes = lowest_ratio(cells), largest_gap(cells), extreme_rates(cells)
    compared = cells[~cells["set_aside"]]
    has_small_baseline = (compared["n_baseline"] < SMALL_CELL).any()
    if ratio is not None:
        yield _ratio(scope, ratio, cells)
    if "impact_ratio" in cells and compared["impact_ratio"].isna().any():
        yield "Where nobody in the baseline group is selected, there is no impact ratio."
    if extremes is not None:
        least, most = extremes
        value = least["selection_rate"] / most["selection_rate"]
        is_news = ratio is None or not np.isclose(value, ratio["impact_ratio"])
        # A reference that is itself the worst off would otherwise read as a clean result.
        if is_news and (has_small_baseline or value < RULE_OF_THUMB):
            yield (
                f"{_rates(scope, least, most)} Those are the lowest and highest shares of groups "
                f"with {SMALL_CELL} rows or more, and the ratio between them is {number(value)}."
            )
    if gap is not None and gap["gap"] != 0 and not scope.are_labels:
        yield _gap(scope, gap, cells)
    if (n_compared := (~compared["is_gap_baseline"]).sum()) > 5:
        yield f"There are {n_compared:,} comparisons, and the worst of so many is partly bad luck."
    if has_small_baseline:
        yield (
            f"A baseline group has under {SMALL_CELL} rows, so comparisons with it say little. An "
            "audit with a larger reference group, or with small groups set aside, would say more."
        )
    if n_hidden := (~compared["is_shown"]).sum():
        yield (
            f"This passes over {count(n_hidden, 'line')} of the table, where the group or its "
            f"baseline has under {FEWEST_ROWS} rows. The overall figures do include them."
        )


def _ratio(scope: Scope, cell: pd.Series, cells: pd.DataFrame) -> str:
    base = cells[(cells["stratum"] == cell["stratum"]) & cells["is_ratio_baseline"]].iloc[0]
    others = cells[cells["is_shown"] & ~cells["is_ratio_baseline"]]
    low, high = cell["impact_ratio_low"], cell["impact_ratio_high"]
    text = (
        f"{_rates(scope, cell, base)} That is an impact ratio of "
        f"{plausibly(cell['impact_ratio'], low, high)}"
        f"{', the lowest in the table' * (len(others) > 1)}."
    )
    if not scope.is_favourable:
        return text
    side = "below" if high < RULE_OF_THUMB else "above" if low > RULE_OF_THUMB else "either side of"
    text += f" The range lies {side} {RULE_OF_THUMB}, a common rule of thumb"
    is_doubtful = side == "above" and (others["impact_ratio_low"] < RULE_OF_THUMB).any()
    return text + (", but another range in the table reaches below it." if is_doubtful else ".")


def _rates(scope: Scope, cell: pd.Series, other: pd.Series) -> str:
    verb, is_high = "are selected", scope.decision.favorable == "high"
    if scope.quantity == "loss" and scope.are_labels:
        verb = f"get the {'wrong' if is_high else 'right'} decision"
    elif scope.quantity == "loss":
        verb = f"have an error {'above' if is_high else 'below'} the cut-off"
    return (
        f"{_place(cell)}{percent(cell['selection_rate'])} of {quote(cell['group'])} {verb}, "
        f"against {percent(other['selection_rate'])} of {quote(other['group'])}."
    )


def _gap(scope: Scope, cell: pd.Series, cells: pd.DataFrame) -> str:
    """Speak of one cut-off only: where curves cross, neither group is lower throughout."""
    base = cells[(cells["stratum"] == cell["stratum"]) & cells["is_gap_baseline"]].iloc[0]
    is_lower = (cell["gap"] < 0) == (scope.decision.favorable == "high")
    text = (
        f"{_place(cell)}the share of {quote(cell['group'])} with {scope.things} above a cut-off is "
        f"{100 * abs(cell['gap']):.1f} percentage points {'smaller' if is_lower else 'larger'} "
        f"than that of {quote(base['group'])}, at the cut-off where they differ most."
    )
    if cell["gap_low"] <= 0 <= cell["gap_high"]:
        text += " On other rows, the largest gap might point the other way."
    return text[0].upper() + text[1:]


def _place(cell: pd.Series) -> str:
    stratum = stratum_text(cell["stratum"])
    return stratum and f"{'For' if stratum.startswith('class') else 'Where'} {stratum}, "
