"""What a fit to a budget reports: its unfairness, what held it back, and what it could not do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fairipm._data.terms import Terms
from fairipm._train import Fitted, SelfCheck
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.gaps import FULL_SIZE, Gaps
from fairipm._train.budget.position import Position
from fairipm._train.budget.solver import Solution, Status

# A margin that would take more of the budget than this leaves no room for the noise of training.
MOST_MARGIN = 0.85
_BINDING = "attribute", "stratum", "group", "direction", "rate_low", "rate_high", "margin"


class Verdict(NamedTuple):
    """The rule as training last measured it."""

    position: Position
    gaps: Gaps
    status: Status
    priced: np.ndarray  # flags the comparisons that held the model back
    pulls: np.ndarray | None  # with which it ended
    loss: float | None  # on the same scores, unless this is the ordinary model

    @classmethod
    def of(cls, solution: Solution) -> "Verdict":
        point = solution.best
        return cls(
            point.position, point.gaps, solution.status, solution.priced, point.pulls, point.loss
        )

    @classmethod
    def of_ordinary(cls, position: Position, gaps: Gaps) -> "Verdict":
        return cls(
            position, gaps, Status.CONVERGED, np.zeros(gaps.gap.shape, dtype=bool), None, None
        )


def outcome(
    constraint: Constraint, verdict: Verdict, attributes: dict[str, Any], raw: np.ndarray
) -> Fitted:
    """Judge a finished model, given its attributes and its output in the user's units."""
    training = constraint.reader.unfairness(raw)[constraint.attributes]
    measured = expected = training
    if constraint.margin:
        measured = np.minimum(verdict.gaps.unfairness, constraint.reader.rule.ceiling)
        measured[np.isnan(training)] = np.nan
        expected = np.maximum(measured, _expected_worst(constraint, verdict.gaps))
    rows = list(_binding(constraint, verdict))
    attributes = attributes | {
        "training_unfairness_": float(training.max()),
        "expected_unfairness_": float(expected.max()),
        "_binding": {name: [row[k] for row in rows] for k, name in enumerate(_BINDING)},
    }
    limited = np.flatnonzero(np.isfinite(constraint.budgets)).tolist()
    misses = [_miss(constraint, verdict, index, measured[index]) for index in limited]
    names = [terms.attribute.name for terms in constraint.pairs.terms]
    by_name = {name: float(measured[[k == name for k in names]].max()) for name in names}
    return Fitted(
        attributes,
        list(filter(None, dict.fromkeys(misses))),
        raw,
        _cost(constraint, verdict),
        SelfCheck(by_name, constraint.reader.as_served(verdict.position.raw)),
    )


def _expected_worst(constraint: Constraint, gaps: Gaps) -> np.ndarray:
    """Return the mean of each attribute's largest true gap, if each is normal around its measure.

    Training holds several gaps at their limit, and on new rows one of them will be the unluckiest.
    """
    worst = gaps.gap.argmax(axis=1)[:, None]
    gap, error = (np.take_along_axis(each, worst, 1) for each in (gaps.gap, gaps.error))
    result = []
    for attribute in range(len(constraint.budgets)):
        own = constraint.attribute == attribute
        top = min((gap[own] + 4 * error[own]).max(), constraint.reader.rule.ceiling)
        values = max(top, 0) * (np.arange(200) + 0.5) / 200
        all_below = special.ndtr((values - gap[own]) / (error[own] + 1e-100)).prod(axis=0)
        result.append(max(top, 0) * (1 - all_below).mean())
    return np.array(result)


def _binding(constraint: Constraint, verdict: Verdict) -> Iterator[tuple[Any, ...]]:
    pairs, gaps, selected = constraint.pairs, verdict.gaps, verdict.position.selected()
    found: dict[tuple[int, str, int], list[tuple[float, float]]] = {}
    for line, place in np.argwhere(verdict.priced):
        attribute = constraint.attribute[line]
        margin = max(constraint.budgets[attribute] - gaps.allowed[line, place], 0)
        pulls = constraint.pulls(gaps, line, place)
        assert verdict.pulls is not None
        at_end = np.abs(verdict.pulls) * (pairs.attribute_of_cell == attribute)[:, None]
        # A step that overshoots gives the opposite comparison a price, which soon fades.
        if at_end.any() and (verdict.pulls * np.sign(pulls)).sum() < 0.01 * at_end.max():
            continue
        for cell, own_place in np.argwhere(pulls):
            direction = "lowered" if pulls[cell, own_place] > 0 else "raised"
            found.setdefault((attribute, direction, cell), []).append((selected[own_place], margin))
    for attribute, direction, cell in sorted(found, key=lambda k: (k[0], k[1] != "raised", k[2])):
        terms = pairs.terms[attribute]
        rates, margins = np.transpose(found[attribute, direction, cell])
        yield (
            terms.attribute.name,
            terms.stratum_names[pairs.stratum[cell]],
            terms.attribute.labels[pairs.group[cell]],
            direction,
            *map(float, (rates.min(), rates.max(), margins.max())),
        )


def _miss(constraint: Constraint, verdict: Verdict, attribute: int, value: float) -> str | None:
    """Say why an attribute's budget is not met, or may not hold, if that is so."""
    name, budget = constraint.pairs.terms[attribute].attribute.name, constraint.budgets[attribute]
    if np.isnan(value):
        return (
            f"Nobody is selected among the training rows of {name!r}, so its budget could not be "
            "checked. Check the metric's threshold, pos_label and favorable."
        )
    gaps, margin, what = verdict.gaps, constraint.margin, f"budget of {budget:g} for {name!r}"
    is_own = (constraint.attribute == attribute)[:, None]
    lacks_half_margin = is_own & (gaps.gap + margin / 2 * gaps.error > budget)
    # The model is at fault only where the rows were enough to ask more of it.
    has_rows = (gaps.allowed + margin * gaps.error <= budget * (1 + 1e-9)).all(axis=1)
    is_far_over = gaps.excess > 2 * margin * gaps.error
    is_large = constraint.sizes >= FULL_SIZE
    is_at_fault = lacks_half_margin & is_large[:, None] & (has_rows[:, None] | is_far_over)
    is_near = is_own & (gaps.gap + margin * gaps.error > budget)
    is_noisy = lacks_half_margin | (is_near & (margin * gaps.error > MOST_MARGIN * budget))

    if is_at_fault.any():
        cause = _cause(constraint, verdict.status, attribute)
    elif is_noisy.any():
        cause = _too_few(constraint, np.where(is_noisy, gaps.error, -1).max(axis=1), attribute)
    elif value > budget:  # between two of the cut-offs that training measures
        cause = _cause(constraint, Status.UNSETTLED, attribute)
    else:
        return None
    if value <= budget:
        return f"The {what} may not hold on new rows: its margin could not be kept. {cause}"
    rows = "rows that the model had not seen" if margin else "the training rows"
    return f"The {what} is not met: the unfairness is {value:.4g} on {rows}. {cause}"


def _cause(constraint: Constraint, status: Status, attribute: int) -> str:
    alone = constraint.reader.unfairness_of_offset()[constraint.attributes[attribute]]
    if alone > constraint.budgets[attribute]:
        return offset_is_unfair(alone)
    if status is Status.UNSETTLED:
        return (
            "The solver did not settle, so a model that meets it may well exist. Try a slightly "
            "different budget, or another kind of model."
        )
    return (
        "No model of these features was found that meets it and is worth having. Either they "
        "predict y only by telling the groups apart, or too many rows share a score. Add features "
        "that tell the rows of one group apart, or leave out a column that gives the group away."
    )


def _too_few(constraint: Constraint, errors: np.ndarray, attribute: int) -> str:
    """Name the smallest cell of the noisiest line."""
    pairs, line = constraint.pairs, errors.argmax()
    cells = np.array([pairs.ahead[line], pairs.behind[line]])
    if constraint.is_averaged:
        cells = np.flatnonzero(pairs.attribute_of_cell == attribute)
    cell = cells[pairs.sizes[cells].argmin()]
    shortage = max(constraint.margin, 2) * errors[line] / constraint.budgets[attribute]
    place = pairs.stratum[cell], pairs.group[cell]
    return too_few_rows(pairs.terms[attribute], place, errors[line], shortage)


def _cost(constraint: Constraint, verdict: Verdict) -> list[str]:
    """Say so if the rule costs most of what the ordinary model gains over a constant."""
    gain = constraint.constant_loss - constraint.ordinary_loss
    if verdict.loss is None or gain <= 0:
        return []
    share = (verdict.loss - constraint.ordinary_loss) / gain
    if share <= 0.5:
        return []
    return [
        f"The rule costs {min(share, 1):.0%} of what the ordinary model gains over a constant, "
        "in the loss. Check that what is left is worth serving. Features that tell the rows of "
        "one group apart would lower the cost, and so would more rows, which need less margin."
    ]


def too_few_rows(terms: Terms, cell: tuple[Any, ...], error: float, shortage: float) -> str:
    """`shortage` is the margin that is wanted, over the budget."""
    size = terms.size[cell]
    needed = float(f"{size * max(shortage / MOST_MARGIN, 1.2) ** 2:.2g}")
    return (
        f"The rows are too few to resolve it: {terms.cell_name(*cell)} has {size:,.0f}, which "
        f"leaves a standard error of {error:.2g}. It would need about {needed:,.0f}, with the "
        "other groups in proportion. Or merge small groups, set them aside with min_size, or "
        "raise the budget."
    )


def offset_is_unfair(unfairness: float) -> str:
    return (
        f"The offset alone has an unfairness of {unfairness:.3g}. The model cannot see it, and so "
        "can cancel it only through features that predict the groups. Raise the budget, or pass a "
        "copy of the offset as a feature."
    )
