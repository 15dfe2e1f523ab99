"""What trees and linear models share of the cautious model, which has no effects of noise.

This is the method's section "The cautious model".
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fairipm._input.messages import quoted
from fairipm._train import Fitted
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.gaps import FULL_SIZE
from fairipm._train.budget.ranking import Ranking
from fairipm._train.budget.reading import Reader
from fairipm._train.budget.solver import Point
from fairipm._train.noise import noise_of


def gain_by_chance(reader: Reader, raw: np.ndarray, n_columns: int, n_weights: Any = 1) -> Any:
    """Return twice the most that an effect of pure noise is likely to take off the loss at `raw`.

    For one such effect that is the noise times a squared normal, and the largest of `m` normals is
    seldom above `√(2 log m)`. Here `m` is the rows times the columns, since numbers cannot be split
    in more ways. An effect that has several weights, as categories do, gains more by chance.
    `n_weights` may be an array, with an entry for each effect.
    """
    _, slopes = reader.fit(raw)
    outputs = zip(slopes, reader.fit.curvature(raw), strict=True)
    noise = max(noise_of(first, second, reader.problem.people) for first, second in outputs)
    largest_normal = np.sqrt(2 * np.log(raw.shape[1] * n_columns))
    return noise * (largest_normal + np.sqrt(n_weights - 1)) ** 2


def is_better(constraint: Constraint, cautious: Point, solved: Point) -> bool:
    """Tell whether the cautious model comes near the rule, is the nearer, and also ranks first."""
    if constraint.is_far_over(cautious.gaps)[constraint.line_sizes >= FULL_SIZE].any():
        return False
    ranking = Ranking(constraint, solved.gaps, constraint.highest_price)
    if ranking.cost_of_excess(cautious.gaps) >= ranking.cost_of_excess(solved.gaps):
        return False
    return ranking.rank(cautious.loss, cautious.gaps) < ranking.rank(solved.loss, solved.gaps)


def with_caution(fitted: Fitted, reader: Reader, unused: Sequence[Hashable]) -> Fitted:
    """Say that the cautious model is served, and name any columns that it does not use."""
    caution = (
        "The model has only the effects that clearly beat chance, because that keeps the rule "
        "better than using them all."
    )
    if unused:
        subject = "It" if reader.problem.offset is None else "Apart from its offset, it"
        caution += f" {subject} does not use these columns: {quoted(unused)}."
    return fitted._replace(cautions=[*fitted.cautions, caution])
