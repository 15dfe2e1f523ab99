"""What a fit to a budget reports: its unfairness, what held it back, and what it could not do."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fairipm._data.terms import Terms
from fairipm._train import Fitted
from fairipm._train.constraint import Constraint, Limit
from fairipm._train.margins import MOST_MARGIN

_BINDING = "attribute", "stratum", "group", "direction", "rate_low", "rate_high", "margin"


def outcome(constraint: Constraint, attributes: dict[str, Any], raw: np.ndarray) -> Fitted:
    """Judge a finished model, given its attributes and its output in the user's units."""
    reader, budgets = constraint.reader, constraint.budgets
    constraint.observe(rescaled := (raw - reader.center) / reader.scale)
    unfairness = reader.unfairness(rescaled)
    rows = [row for limit in constraint.limits for row in _binding(limit)]
    limited = unfairness[np.isfinite(budgets) | np.isinf(budgets).all()]
    attributes = attributes | {
        "training_unfairness_": float(limited.max()),
        "_binding": {name: [row[k] for row in rows] for k, name in enumerate(_BINDING)},
    }
    misses: list[str] = []
    for index in np.flatnonzero(np.isfinite(budgets)):
        limits = [limit for limit in constraint.limits if limit.attribute == index]
        misses += _misses(constraint, limits, unfairness[index])
    return Fitted(attributes, misses, raw, bool((unfairness > budgets).any()))


def worst_resolved(constraint: Constraint) -> Limit | None:
    """Return the limit that is furthest over its budget where the rows are enough to tell."""

    def excess(limit: Limit) -> float:
        over = limit.gaps.gap / np.maximum(limit.room, limit.gaps.allowed) - 1
        is_over = limit.comparisons.unfairness > limit.comparisons.budget
        return float((over * (limit.resolution == 1)).max() * is_over)

    return max((k for k in constraint.limits if excess(k) > 0), key=excess, default=None)


def _binding(limit: Limit) -> Iterator[tuple[Any, ...]]:
    own, terms = limit.comparisons, limit.comparisons.cells.terms
    pairs, segments = np.nonzero(limit.has_pulled | (limit.multipliers > 0))
    margins = own.margins(limit.gaps.noise[pairs, segments])
    for direction, cells in ("raised", own.behind[pairs]), ("lowered", own.ahead[pairs]):
        for cell in np.unique(cells):
            rates = own.selected[segments[cells == cell]]
            yield (
                terms.attribute.name,
                terms.stratum_names[own.cells.stratum[cell]],
                terms.attribute.labels[own.cells.group[cell]],
                direction,
                *map(float, (rates.min(), rates.max(), margins[cells == cell].max())),
            )


def _misses(constraint: Constraint, limits: list[Limit], value: float) -> Iterator[str]:
    own = limits[0].comparisons
    name, budget = own.cells.terms.attribute.name, own.budget
    if np.isnan(value):
        yield (
            f"Nobody is selected among the training rows of {name!r}, so its budget could not be "
            "checked. Check the metric's threshold, pos_label and favorable."
        )
        return
    noisiest = max(limits, key=lambda limit: _doubts(limit).max())
    what = f"budget of {budget:g} for {name!r}"
    if value > budget:
        alone = constraint.reader.unfairness_of_offset()[limits[0].attribute]
        advice = _OUT_OF_REACH if worst_resolved(constraint) in limits else _too_few(noisiest)
        advice = offset_is_unfair(alone) if alone > budget else advice
        yield f"The training rows do not meet the {what}: the unfairness is {value:.4g}. {advice}"
    elif own.margin * _doubts(noisiest).max() > MOST_MARGIN * budget:
        yield f"The {what} may not hold on new rows. {_too_few(noisiest)}"
    elif any(map(_lacks_margin, limits)):
        yield (
            f"The {what} is met, but may not hold on new rows: no model of these features was "
            "found that also leaves the margin."
        )


def _lacks_margin(limit: Limit) -> bool:
    margin = 1 - limit.gaps.allowed / limit.room
    return bool(((limit.excess > 0.75 * margin) & (margin > 0.05) & (limit.resolution == 1)).any())


_OUT_OF_REACH = (
    "No model of these features was found that meets it and is worth having. Either they predict y "
    "only by telling the groups apart, or too many rows share a score. Add features that tell the "
    "rows of one group apart."
)


def _doubts(limit: Limit) -> np.ndarray:
    """Return the standard error of each comparison that noise could put over the budget."""
    gaps = limit.gaps
    is_near = gaps.gap / gaps.base + 2 * gaps.noise > limit.comparisons.budget
    return np.where(is_near, gaps.noise, 0).max(axis=1)


def _too_few(limit: Limit) -> str:
    own, cells, doubts = limit.comparisons, limit.comparisons.cells, _doubts(limit)
    pairs = doubts == doubts.max()
    involved = np.append(own.ahead[pairs], own.behind[pairs])
    places = cells.stratum[involved], cells.group[involved]
    place = tuple(each[cells.terms.effective_size[places].argmin()] for each in places)
    error = max(own.margin, 2) * doubts.max()
    return too_few_rows(cells.terms, place, doubts.max(), error / own.budget)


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
