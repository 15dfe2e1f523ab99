"""Sentences on what was measured, and on what was left out."""

from collections.abc import Iterator

import numpy as np

from fairipm._grouping import check_grouping
from fairipm.audit._cells import FEWEST_ROWS, of_attribute
from fairipm.audit._numbers import Attribute, Findings, Scope
from fairipm.audit._words import count, joined, quote
from fairipm.metrics._group_report import MISSING

_ASSUMPTIONS = {
    "linear": "the probabilities are accurate, and say nothing about a row’s result beyond its "
    "group. If they do say more, differences tend to be overstated",
    "weighted": "the probabilities are accurate, and were estimated from everything that the model "
    "sees. If they were not, differences are understated",
}


def measured(scope: Scope) -> Iterator[str]:
    weighted = ", each counted by its weight" * scope.is_weighted
    yield (
        f"This page compares a model’s {scope.things} between groups, on {scope.n_rows:,} rows"
        f"{weighted}. {_predictions(scope)} {_criterion(scope)}"
    )
    yield " ".join(map(_attribute, scope.attributes))
    grouping = check_grouping(scope.options.grouping)
    if estimated := [quote(each.name) for each in scope.attributes if each.is_estimated]:
        yield (
            f"The groups of {joined(estimated)} are not known, but estimated from probabilities. "
            f"Their figures assume that {_ASSUMPTIONS[grouping.proxy]}. These rows cannot test "
            "that assumption, and the ranges do not allow for it."
        )
    if scope.n_levels:
        names = joined(list(map(quote, scope.control_names))) or "the control features"
        overall = "average over levels" if scope.is_averaged else "worst level"
        yield (
            f"Groups are compared only within each of the {scope.n_levels:,} levels of {names} "
            f"(called “control” below), and overall figures take the {overall}. A difference that "
            "comes from groups being spread differently over those levels is not counted."
        )
    else:
        yield (
            "The comparison does not allow for other differences between the groups, such as "
            "occupation. A model that treats groups alike only within such categories can "
            "therefore show a gap here."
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
        return (
            f"None of the {len(scope.classes)} classes was named as the favourable one, so each is "
            "compared in turn, as if it were."
        )
    if scope.are_labels:
        return f"A decision is whether the model predicts {quote(scope.positive)}."
    return f"A higher score means that the model finds {quote(scope.positive)} more likely."


def _criterion(scope: Scope) -> str:
    criterion, things = scope.options.criterion, scope.things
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
    listed = f": {joined(list(map(quote, labels)))}" if len(labels) <= 6 else ""
    against = "" if reference is None else f" Each is compared with {quote(reference)}."
    return f"By {quote(name)} there are {len(labels)} groups{listed}.{against}"


def _outcome(scope: Scope) -> str:
    decision, is_high = scope.decision, scope.decision.favorable == "high"
    thing = "error" if scope.quantity == "loss" else "score"
    if scope.are_labels and scope.quantity == "loss":
        rule = f"the model’s decision is {'wrong' if is_high else 'right'}"
    elif scope.are_labels or scope.has_own_decisions:
        label = "the class in question" if scope.positive is None else quote(scope.positive)
        rule = f"the model’s own decision is {'not ' * (not is_high)}{label}"
    elif decision.threshold is not None:
        rule = f"its {thing} is {'at least' if is_high else 'below'} {decision.threshold:,.10g}"
    elif decision.selection_rate is not None:
        low, high = (f"{100 * rate:g}%" for rate in decision.rate_range)
        rule = f"its {thing} is among the {'highest' if is_high else 'lowest'} {low} of all rows"
        if low != high:
            rule += f", or any other share up to {high}. Rates are given at the worst such cut-off"
    else:
        taken = f"{'Higher' if is_high else 'Lower'} scores are taken to be favourable. "
        return taken * scope.is_favourable + "With no cut-off, there are no selection rates."
    meaning = ", which is taken to be the favourable outcome," * scope.is_favourable
    return f"A row counts as “selected”{meaning} if {rule}."


def left_out(findings: Findings) -> Iterator[str]:
    scope, groups = findings.scope, findings.groups
    if scope.n_weightless:
        yield f"Counted nowhere, for a weight of zero: {count(scope.n_weightless, 'row')}."
    if scope.options.criterion == "equal_opportunity":
        yield f"Rows whose true outcome is not {quote(scope.positive)} are not compared."
    n_copies = len(scope.classes or []) if scope.positive is None else 1
    n_copies = 1 if scope.quantity == "loss" else max(n_copies, 1)  # a cell is listed once a class
    for name, *_ in scope.attributes:
        rows = of_attribute(groups, name)
        rows = rows[rows["set_aside"]]
        is_missing = np.array([label == MISSING for label in rows["group"]], dtype=bool)
        if n := rows["n"][is_missing].sum() / n_copies:
            yield f"Ignored by {quote(name)}, for a missing group: {count(n, 'row')}."
        if len(aside := rows[~is_missing]):
            labels = list(dict.fromkeys(map(quote, aside["group"])))
            yield (
                f"Set aside by {quote(name)}, as too few or with nobody to compare with: "
                f"{count(aside['n'].sum() / n_copies, 'row')} of {joined(labels)}."
            )
    if (groups["n"] < FEWEST_ROWS).any():
        yield (
            f"The figures of a group of under {FEWEST_ROWS} rows, and comparisons with it, are "
            "withheld from the tables, since they would describe individuals."
        )
