"""The numbers in plain words. Everything here is text, which the page escapes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.groups import label_text
from fairipm._grouping import check_grouping
from fairipm.audit._contents import Contents
from fairipm.audit._numbers import FEWEST_ROWS, Attribute, Findings, Scope, is_baseline
from fairipm.audit._searches import SearchRecord
from fairipm.metrics._group_report import MISSING

RULE_OF_THUMB = 0.8
METRICS = {
    "kolmogorov": "the largest gap between groups",
    "wasserstein": "the Wasserstein distance between groups",
    "lp": "the Lp distance between groups",
    "kernel": "the kernel distance between groups",
    "total_variation": "the total variation between groups",
    "ratio": "1 minus the lowest impact ratio",
}
_ASSUMPTIONS = {
    "linear": "the probabilities are accurate, and say nothing about a row's result beyond its "
    "group. If they do say more, differences tend to be overstated",
    "weighted": "the probabilities are accurate, and were estimated from everything that the model "
    "sees. If they were not, differences are understated",
}


def number(value: float) -> str:
    """Return three decimals, unless the value's size calls for fewer or more."""
    if not np.isfinite(value):
        return "–" if np.isnan(value) else "∞"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.2g}" if 1e-12 < abs(value) < 0.001 else f"{value:z.3f}"


def percent(share: float) -> str:
    if np.isnan(share):
        return "–"
    return f"{100 * share:.2g}%" if 1e-6 < share < 0.01 else f"{share:z.1%}"


def span(low: float, high: float) -> str:
    return f"{number(low)} to {number(high)}"


def quote(label: Any) -> str:
    return f"“{label_text(label)}”"


def count(n: float, noun: str) -> str:
    return f"{n:,.0f} {noun}" + "s" * (round(n) != 1)


def stratum_text(stratum: str) -> str:
    """Round the edges of a bin of y, which are some row's own outcome to ten digits."""
    edge = r"-?\d[\d.]*(?:e[-+]\d+)?"
    pattern = rf"(?<=\by ≤ ){edge}|{edge}(?= < y\b)"
    return re.sub(pattern, lambda match: f"{float(f'{float(match[0]):.4g}'):,.10g}", stratum)


def plural(scope: Scope) -> str:
    return "errors" if scope.quantity == "loss" else f"{scope.quantity}s"


def measured(scope: Scope) -> Iterator[str]:
    weighted = ", each counted by its weight" * scope.is_weighted
    yield (
        f"This page compares a model’s {plural(scope)} between groups, on {scope.n_rows:,} rows"
        f"{weighted}. {_predictions(scope)} {_criterion(scope)}"
    )
    yield " ".join(map(_attribute, scope.attributes))
    grouping = check_grouping(scope.options.grouping)
    if estimated := [quote(each.name) for each in scope.attributes if each.is_estimated]:
        yield (
            f"The groups of {_joined(estimated)} are not known, but estimated from probabilities. "
            f"Their figures assume that {_ASSUMPTIONS[grouping.proxy]}. These rows cannot test "
            "that assumption, and the ranges do not allow for it."
        )
    if scope.n_levels:
        names = _joined(list(map(quote, scope.control_names))) or "the control features"
        overall = "worst level" if grouping.over_controls == "worst" else "average over levels"
        yield (
            f"Groups are compared only within each of the {scope.n_levels:,} levels of {names}, "
            f"and overall figures take the {overall}. A difference that comes from groups being "
            "spread differently over those levels is not counted."
        )
    else:
        yield (
            "No control features were used: the comparison does not allow for any other difference "
            "between groups, such as occupation. A model that was trained to treat groups alike "
            "only within such categories was asked a different question, and can show a gap here."
        )
    yield _outcome(scope)


def _predictions(scope: Scope) -> str:
    if scope.quantity == "loss":
        loss = scope.options.loss
        if loss == "auto":
            loss = "zero_one" if scope.are_labels else "log_loss"
            loss = loss if scope.classes else "squared_error"
        return f"A row’s error is how far its prediction is from the truth, by the loss “{loss}”."
    if scope.classes is None:
        return "A score is the number that the model predicts."
    if scope.positive is None:
        return f"Each of the {len(scope.classes)} classes is compared by itself."
    if scope.are_labels:
        return f"A decision is whether the model predicts {quote(scope.positive)}."
    return f"A higher score means that the model finds {quote(scope.positive)} more likely."


def _criterion(scope: Scope) -> str:
    criterion, things = scope.options.criterion, plural(scope)
    same = "the same true outcome" if scope.classes else "a similar true outcome"
    question = {
        "statistical_parity": f"the groups get similar {things}, whatever their true outcomes",
        "equal_opportunity": f"the groups get similar {things}, among the rows whose true outcome "
        f"(y) is {quote(scope.positive)}",
        "equalized_odds": f"the groups get similar {things}, among rows with {same} (y)",
        "risk_parity": "the model is about as accurate for each group",
    }[criterion]
    return f"The question is whether {question}. This is called {criterion.replace('_', ' ')}."


def _attribute(attribute: Attribute) -> str:
    name, labels, reference, _ = attribute
    listed = f": {_joined(list(map(quote, labels)))}" if len(labels) <= 6 else ""
    against = "" if reference is None else f" Each is compared with {quote(reference)}."
    return f"By {quote(name)} there are {len(labels)} groups{listed}.{against}"


def _outcome(scope: Scope) -> str:
    decision, is_high = scope.decision, scope.decision.favorable == "high"
    thing = "error" if scope.quantity == "loss" else "score"
    if scope.are_labels and scope.quantity == "loss":
        return f"Here “selected” means that the decision is {'wrong' if is_high else 'right'}."
    if scope.are_labels or scope.has_own_decisions:
        label = "the class in question" if scope.positive is None else quote(scope.positive)
        rule = f"the model’s own decision is {'not ' * (not is_high)}{label}"
    elif decision.threshold is not None:
        rule = f"its {thing} is {'at least' if is_high else 'below'} {decision.threshold:g}"
    elif decision.selection_rate is not None:
        low, high = (f"{100 * rate:g}%" for rate in decision.rate_range)
        rule = f"its {thing} is among the {'highest' if is_high else 'lowest'} {low}"
        rule += " of all rows"
        if low != high:
            rule += f", or any other share up to {high}. Rates are given at the worst such cut-off"
    else:
        taken = f"{'Higher' if is_high else 'Lower'} scores are taken to be favourable. "
        return taken * (thing == "score") + "No cut-off was given, so there are no selection rates."
    if thing == "error" and not scope.has_own_decisions:
        return f"Here a row counts as “selected” if {rule}."
    return f"A row is “selected”, meaning that it gets the favourable outcome, if {rule}."


def overall(findings: Findings) -> str:
    scope, row = findings.scope, findings.distances.loc["kolmogorov"]
    is_mean = scope.n_levels and check_grouping(scope.options.grouping).over_controls == "mean"
    is_clear = row["p_value"] <= 1 - scope.confidence_level + 1e-12
    lead = f"The groups’ {plural(scope)} differ by more than chance would explain."
    if not is_clear:
        lead = (
            f"The groups’ {plural(scope)} differ by no more than chance could explain, which does "
            "not prove that they are treated alike."
        )
    return (
        f"{lead} The largest gap{', averaged over the levels,' * bool(is_mean)} is "
        f"{number(row['value'])} (plausibly {span(row['ci_low'], row['ci_high'])}), on a scale "
        "from 0 for no difference to 1 for no overlap. If groups made no difference, chance alone "
        f"could give up to about {number(row['noise_floor'])}."
    )


def worst_cells(rows: pd.DataFrame) -> tuple[pd.Series | None, pd.Series | None]:
    """Return the cells that the summary names, for the lowest ratio and for the largest gap."""
    rows, ratio = rows[rows["gap"].notna() & (rows["n"] >= FEWEST_ROWS)], None
    if "impact_ratio" in rows:
        ratios = rows["impact_ratio"][rows["impact_ratio_low"] != 1].dropna()
        ratio = rows.loc[ratios.idxmin()] if len(ratios) else None
    gaps = rows["gap"][~is_baseline(rows)].abs()
    return ratio, rows.loc[gaps.idxmax()] if len(gaps) else None


def found(scope: Scope, rows: pd.DataFrame) -> Iterator[str]:
    """Describe one attribute, given its rows of the group table."""
    ratio, gap = worst_cells(rows)
    if ratio is not None:
        yield _lowest_ratio(scope, ratio, rows[rows["stratum"] == ratio["stratum"]])
    elif "impact_ratio" in rows and gap is not None:
        yield "There is no impact ratio, because the baseline group has nobody selected."
    if gap is not None and (ratio is None or not scope.are_labels):
        yield _largest_gap(scope, gap, rows[rows["stratum"] == gap["stratum"]])
    compared = rows[rows["gap"].notna() & ~is_baseline(rows)]
    if len(compared) > 5:
        n_clear = ((compared["gap_low"] > 0) | (compared["gap_high"] < 0)).sum()
        yield (
            f"The worst of {len(compared):,} comparisons is partly bad luck, above all in a small "
            f"group. The gap’s plausible range excludes 0 in {n_clear:,} of them."
        )
    if n_small := (rows["gap"].notna() & (rows["n"] < FEWEST_ROWS)).sum():
        yield (
            f"This passes over {count(n_small, 'group')} of under {FEWEST_ROWS} rows, which the "
            "overall figures do include."
        )


def _lowest_ratio(scope: Scope, row: pd.Series, peers: pd.DataFrame) -> str:
    base = peers[peers["impact_ratio_low"] == 1].iloc[0]
    low, high = row["impact_ratio_low"], row["impact_ratio_high"]
    rate = percent(base["selection_rate"]) if base["n"] >= FEWEST_ROWS else "a withheld share"
    text = (
        f"{_place(row)}{percent(row['selection_rate'])} of {quote(row['group'])} are selected, "
        f"against {rate} of {quote(base['group'])}. That is an impact ratio of "
        f"{number(row['impact_ratio'])} (plausibly {span(low, high)})"
        f"{', the lowest of any group' * (len(peers) > 2)}."
    )
    if scope.quantity == "loss" and not scope.has_own_decisions:
        return text
    side = "below" if high < RULE_OF_THUMB else "above" if low > RULE_OF_THUMB else "either side of"
    return f"{text} The range lies {side} {RULE_OF_THUMB}, a common rule of thumb."


def _largest_gap(scope: Scope, row: pd.Series, peers: pd.DataFrame) -> str:
    group, base = quote(row["group"]), quote(peers["group"][is_baseline(peers)].iloc[0])
    is_lower = (row["gap"] < 0) == (scope.decision.favorable == "high")
    lead = f"tend to be {'lower' if is_lower else 'higher'} than"
    if row["gap_low"] <= 0 <= row["gap_high"]:
        lead = "are not clearly higher or lower than"
    text = (
        f"{_place(row)}the {plural(scope)} of {group} {lead} those of {base}. Where they differ "
        f"most, the shares of the two groups above a cut-off are {100 * abs(row['gap']):.1f} "
        "percentage points apart."
    )
    return text[0].upper() + text[1:]


def _place(row: pd.Series) -> str:
    stratum = stratum_text(row["stratum"])
    if stratum.startswith("all rows"):
        return "" if stratum == "all rows" else f"For {stratum.removeprefix('all rows, ')}, "
    return f"Where {stratum}, "


def budget(contents: Contents) -> Iterator[str]:
    if contents.changed:
        yield (
            f"This audit differs from the search in {_joined(list(contents.changed))}. The search’s"
            " budget, and any certificate, were therefore about a different question."
        )
    if contents.budget is None:
        return
    for name, metric, limit, value, low, high in contents.budget.itertuples(index=False):
        lead = f"By {quote(name)}, the budget of {limit:g}"
        if np.isnan(value):
            yield f"{lead} cannot be checked on these rows, because nobody is selected."
            continue
        if value <= limit:
            verdict = "holds on these rows"
            is_sure, other = high <= limit, "over"
        else:
            verdict = "is exceeded on these rows"
            is_sure, other = low > limit, "within"
        verdict += ", even allowing for chance" if is_sure else ""
        doubt = "" if is_sure else f" With so much uncertainty, the true figure may be {other} it."
        asks = f", so it asks for a ratio of at least {1 - limit:g}" * (metric == "ratio")
        yield (
            f"{lead} {verdict}. It limits {METRICS[metric]}{asks}. Here the unfairness is "
            f"{number(value)} (plausibly {span(low, high)}).{doubt}"
        )


def choice(search: SearchRecord) -> Iterator[str]:
    tried = f"{search.kind} tried {count(len(search.alternatives), 'alternative')}"
    score = f"validation score ({search.score_name})"
    if search.rule == "custom":
        yield f"{tried}, and chose by a rule of the modeller’s own, which this page cannot read."
    elif search.rule == "score":
        yield f"{tried}, and chose the best {score}. No fairness budget took part in the choice."
    else:
        limit = search.budget
        if isinstance(limit, Mapping):
            shown = _joined([f"{each:g} by {quote(name)}" for name, each in limit.items()])
        else:
            shown = f"{limit:g}"
        meaning = f" Unfairness here is {METRICS[search.metric]}." if search.metric else ""
        result = "The last column says why each of the others was passed over."
        if not search.meets_budget:
            result = "None met the budget, so one of the fairest was chosen, although it is over."
        yield (
            f"{tried}, looking for the best {score} with an unfairness of at most {shown}."
            f"{meaning} {result}"
        )
    weight = " A larger fairness weight (λ) pushes harder for equal treatment in training."
    yield (
        "These figures come from the search’s own rows, and not from those audited above."
        + weight * ("fairness weight" in search.alternatives)
    )


def certificate(search: SearchRecord) -> Iterator[str]:
    if search.certificate is None:
        return
    is_certified, bound, level, share = search.certificate
    basis = (
        f"On the {100 * share:g}% of its data that it kept out of training, the upper bound on the "
        f"chosen model’s unfairness was {number(bound)}, at {100 * level:g}% confidence."
    )
    if is_certified:
        yield (
            f"The search certified its budget. {basis} The chance that a model over the budget "
            f"gets such a certificate is at most {100 * (1 - level):.4g}%. It is a statistical "
            "statement, about new rows from the same population as the search’s."
        )
    else:
        yield f"The search could not certify its budget. {basis}"


def left_out(findings: Findings) -> Iterator[str]:
    scope, groups = findings.scope, findings.groups
    if scope.n_weightless:
        yield f"Counted nowhere, for a weight of zero: {count(scope.n_weightless, 'row')}."
    if scope.options.criterion == "equal_opportunity":
        yield f"Rows whose true outcome is not {quote(scope.positive)} are not compared."
    n_copies = len(scope.classes or []) if scope.positive is None else 1
    n_copies = 1 if scope.quantity == "loss" else max(n_copies, 1)  # a cell is listed once a class
    for name, rows in groups[groups["set_aside"]].groupby("attribute", sort=False):
        is_missing = np.array([label == MISSING for label in rows["group"]])
        if n := rows["n"][is_missing].sum() / n_copies:
            yield f"Ignored by {quote(name)}, for a missing group: {count(n, 'row')}."
        if len(aside := rows[~is_missing]):
            labels = list(dict.fromkeys(map(quote, aside["group"])))
            yield (
                f"Set aside by {quote(name)}, as too few or with nobody to compare with: "
                f"{count(aside['n'].sum() / n_copies, 'row')} of {_joined(labels)}."
            )
    if (groups["n"] < FEWEST_ROWS).any():
        yield (
            f"The figures of a group of under {FEWEST_ROWS} rows are withheld from this page, "
            "since they would describe individuals."
        )


def _joined(items: list[str], most: int = 20) -> str:
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
