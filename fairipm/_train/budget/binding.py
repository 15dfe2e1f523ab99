"""Make the table `binding_`, which says whom the rule raised or lowered, and at which rates.

It comes after the method's last solve, and lists the cells of the comparisons that had a price.
"""

from typing import Any

import numpy as np

from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.final_state import FinalState

_COLUMNS = "attribute", "stratum", "group", "direction", "rate_low", "rate_high", "margin"
# A comparison is left out if it ends with less than this share of its attribute's strongest pull.
_FADED = 0.01

# For each (attribute, whether lowered, cell), the rate and the margin of each of its comparisons.
_Moved = dict[tuple[int, bool, int], list[tuple[float, float]]]


def binding_table(constraint: Constraint, final_state: FinalState) -> dict[str, list[Any]]:
    """Return the table's columns. Within an attribute, the cells that were raised come first."""
    pairs = constraint.pairs
    moved = _moved_cells(constraint, final_state)
    table: dict[str, list[Any]] = {name: [] for name in _COLUMNS}
    for attribute, is_lowered, cell in sorted(moved):
        terms = pairs.terms[attribute]
        rates, margins = np.transpose(moved[attribute, is_lowered, cell])
        table["attribute"].append(terms.attribute.name)
        table["stratum"].append(terms.stratum_names[pairs.stratum[cell]])
        table["group"].append(terms.attribute.labels[pairs.group[cell]])
        table["direction"].append("lowered" if is_lowered else "raised")
        table["rate_low"].append(float(rates.min()))
        table["rate_high"].append(float(rates.max()))
        table["margin"].append(float(margins.max()))
    return table


def _moved_cells(constraint: Constraint, final_state: FinalState) -> _Moved:
    """Collect the cells that the priced comparisons pulled on."""
    gaps = final_state.gaps
    rates = final_state.position.selection_rates()
    moved: _Moved = {}
    for line, place in np.argwhere(final_state.is_priced):
        attribute = constraint.attribute_of_line[line]
        pulls = constraint.pulls(gaps, line, place)
        if _has_faded(constraint, final_state, attribute, pulls):
            continue
        margin = max(constraint.budgets[attribute] - gaps.allowed[line, place], 0)
        for cell, place_of_cell in np.argwhere(pulls):
            is_lowered = bool(pulls[cell, place_of_cell] > 0)
            found = moved.setdefault((attribute, is_lowered, cell), [])
            found.append((rates[place_of_cell], margin))
    return moved


def _has_faded(
    constraint: Constraint, final_state: FinalState, attribute: int, pulls: np.ndarray
) -> bool:
    """Tell whether next to nothing is left, at the end, of the comparison that has these pulls.

    A step that overshoots gives the opposite comparison a price, which soon fades.
    """
    assert final_state.pulls is not None
    is_own = constraint.pairs.attribute_of_cell == attribute
    strengths = np.abs(final_state.pulls) * is_own[:, None]
    left = (final_state.pulls * np.sign(pulls)).sum()
    return bool(strengths.any() and left < _FADED * strengths.max())
