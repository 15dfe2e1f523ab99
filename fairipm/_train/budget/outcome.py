"""What a fit to a budget reports: its unfairness, and a sentence on what it could not do.

This follows the method's `fit`. It gives `expected_unfairness_`, and the warning that follows from
how the solver ended.
"""

from typing import Any

import numpy as np
from scipy import special

from fairipm._data.terms import Terms
from fairipm._train import Fitted, SelfCheck
from fairipm._train.budget.binding import binding_table
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.final_state import FinalState
from fairipm._train.budget.gaps import FULL_SIZE, Gaps
from fairipm._train.budget.solver import Status

# A margin that would take more of the budget than this leaves no room for the noise of training.
MOST_MARGIN = 0.85
# The mean of a largest gap is a sum over so many points, up to so many standard errors above it.
_N_POINTS = 200
_REACH = 4
# The user is told of a rule that costs more than this share of the ordinary model's gain.
_COSTLY = 0.5
# Advice to get more rows allows for a margin of at least so many standard errors, and asks for
# enough rows to divide the standard error by at least so much.
_LEAST_ADVISED_MARGIN = 2
_LEAST_ADVISED_SHRINKING = 1.2


def outcome(
    constraint: Constraint, final_state: FinalState, attributes: dict[str, Any], raw: np.ndarray
) -> Fitted:
    """Judge a finished model, given its attributes and its output in the user's units."""
    reader = constraint.reader
    training = reader.unfairness(raw)[constraint.attributes]
    if constraint.margin:
        measured = np.minimum(final_state.gaps.unfairness, reader.rule.ceiling)
        measured[np.isnan(training)] = np.nan
        expected = np.maximum(measured, _expected_worst(constraint, final_state.gaps))
    else:
        measured = training
        expected = training
    attributes = attributes | {
        "training_unfairness_": float(training.max()),
        "expected_unfairness_": float(expected.max()),
        "_binding": binding_table(constraint, final_state),
    }
    misses = _misses(constraint, final_state, measured)
    # An attribute that is adjusted pair by pair has several terms of one name.
    names = [terms.attribute.name for terms in constraint.pairs.terms]
    by_name = {}
    for name in names:
        is_own = [other == name for other in names]
        by_name[name] = float(measured[is_own].max())
    return Fitted(
        attributes,
        misses,
        raw,
        cautions=_cautions(constraint, final_state, raw),
        self_check=SelfCheck(by_name, reader.as_served(final_state.position.raw)),
    )


def _expected_worst(constraint: Constraint, gaps: Gaps) -> np.ndarray:
    """Return the mean of each attribute's largest true gap, if each is normal around its measure.

    Training holds several gaps at their limit, and on new rows one of them will be the unluckiest.
    """
    worst = gaps.gap.argmax(axis=1)[:, None]
    gap = np.take_along_axis(gaps.gap, worst, 1)
    error = np.take_along_axis(gaps.error, worst, 1)
    result = []
    for attribute in range(len(constraint.budgets)):
        own = constraint.attribute_of_line == attribute
        top = min((gap[own] + _REACH * error[own]).max(), constraint.reader.rule.ceiling)
        top = max(top, 0)
        values = top * (np.arange(_N_POINTS) + 0.5) / _N_POINTS
        all_below = special.ndtr((values - gap[own]) / (error[own] + 1e-100)).prod(axis=0)
        result.append(top * (1 - all_below).mean())
    return np.array(result)


def _misses(constraint: Constraint, final_state: FinalState, measured: np.ndarray) -> list[str]:
    """Return a sentence for each budget that is not met, or may not hold, without repeats."""
    misses = []
    for attribute in np.flatnonzero(np.isfinite(constraint.budgets)).tolist():
        miss = _miss(constraint, final_state, attribute, measured[attribute])
        if miss is not None and miss not in misses:
            misses.append(miss)
    return misses


def _miss(
    constraint: Constraint, final_state: FinalState, attribute: int, value: float
) -> str | None:
    """Say why an attribute's budget is not met, or may not hold, if that is so."""
    name = constraint.pairs.terms[attribute].attribute.name
    budget = constraint.budgets[attribute]
    if np.isnan(value):
        return (
            f"Nobody is selected among the training rows of {name!r}, so its budget could not be "
            "checked. Check the metric's threshold, pos_label and favorable."
        )
    is_at_fault, is_noisy = _doubtful_comparisons(constraint, final_state.gaps, attribute)
    if is_at_fault.any():
        cause = _cause(constraint, final_state.status, attribute)
    elif is_noisy.any():
        errors = np.where(is_noisy, final_state.gaps.error, -1).max(axis=1)
        cause = _too_few(constraint, errors, attribute)
    elif value > budget:  # between two of the cut-offs that training measures
        cause = _cause(constraint, Status.UNSETTLED, attribute)
    else:
        return None
    what = f"budget of {budget:g} for {name!r}"
    if value <= budget:
        return f"The {what} may not hold on new rows: its margin could not be kept. {cause}"
    rows = "rows that the model had not seen" if constraint.margin else "the training rows"
    return f"The {what} is not met: the unfairness is {value:.4g} on {rows}. {cause}"


def _doubtful_comparisons(
    constraint: Constraint, gaps: Gaps, attribute: int
) -> tuple[np.ndarray, np.ndarray]:
    """Flag an attribute's comparisons in which the model is at fault, and those that are noisy."""
    budget = constraint.budgets[attribute]
    margin = constraint.margin
    is_own = (constraint.attribute_of_line == attribute)[:, None]
    lacks_half_margin = is_own & (gaps.gap + margin / 2 * gaps.error > budget)
    lacks_margin = is_own & (gaps.gap + margin * gaps.error > budget)

    # The model is at fault only where the rows were enough to ask more of it.
    has_rows = (gaps.allowed + margin * gaps.error <= budget * (1 + 1e-9)).all(axis=1)
    is_far_over = constraint.is_far_over(gaps)
    is_large = constraint.line_sizes >= FULL_SIZE
    is_at_fault = lacks_half_margin & is_large[:, None] & (has_rows[:, None] | is_far_over)

    has_wide_margin = margin * gaps.error > MOST_MARGIN * budget
    return is_at_fault, lacks_half_margin | (lacks_margin & has_wide_margin)


def _cause(constraint: Constraint, status: Status, attribute: int) -> str:
    """Say why the model missed a budget that the rows could resolve."""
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
        "that tell the rows of one group apart, or leave out a column that gives the group away. "
        "Another kind of model, or a search of fairness_weight, may also succeed."
    )


def _too_few(constraint: Constraint, errors: np.ndarray, attribute: int) -> str:
    """Say that the rows are too few, and name the smallest cell of the noisiest line."""
    pairs = constraint.pairs
    line = errors.argmax()
    if constraint.is_averaged:
        cells = np.flatnonzero(pairs.attribute_of_cell == attribute)
    else:
        cells = np.array([pairs.ahead[line], pairs.behind[line]])
    smallest = cells[pairs.sizes[cells].argmin()]
    margin = max(constraint.margin, _LEAST_ADVISED_MARGIN)
    shortage = margin * errors[line] / constraint.budgets[attribute]
    cell = pairs.stratum[smallest], pairs.group[smallest]
    return too_few_rows(pairs.terms[attribute], cell, errors[line], shortage)


def _cautions(constraint: Constraint, final_state: FinalState, raw: np.ndarray) -> list[str]:
    """Say so if the rule costs most of what the ordinary model gains, or leaves a constant."""
    if final_state.loss is None:
        return []
    if constraint.gain <= 0:
        if np.ptp(raw, axis=1).any():
            return []
        return [
            "The model gives every row the same score. Even with no rule, it did no better than "
            "a constant on rows that it had not seen. It needs more rows, or features that say "
            "more about y."
        ]
    share = (final_state.loss - constraint.ordinary_loss) / constraint.gain
    if share <= _COSTLY:
        return []
    return [
        f"The rule costs {min(share, 1):.0%} of what the ordinary model gains over a constant, "
        "in the loss. Check that what is left is worth serving. Features that tell the rows of "
        "one group apart would lower the cost, and so would more rows, which need less margin."
    ]


def too_few_rows(terms: Terms, cell: tuple[Any, ...], error: float, shortage: float) -> str:
    """Say how many rows a cell would need. `shortage` is the margin wanted, over the budget."""
    size = terms.size[cell]
    shrinking = max(shortage / MOST_MARGIN, _LEAST_ADVISED_SHRINKING)
    needed = float(f"{size * shrinking**2:.2g}")  # rounded to two digits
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
