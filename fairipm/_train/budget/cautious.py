"""What trees and linear models share of the cautious model, which has no effects of noise.

This is the method's section "The cautious model".
"""

from collections.abc import Hashable, Sequence

import numpy as np

from fairipm._input.messages import quoted
from fairipm._train import Fitted
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.ranking import Ranking
from fairipm._train.budget.reading import Reader
from fairipm._train.budget.solver import Point
from fairipm._train.noise import noise_of


def gain_by_chance(reader: Reader, raw: np.ndarray, n_columns: int) -> float:
    """Return twice the most that an effect of pure noise is likely to take off the loss at `raw`.

    For one such effect that is the noise times a squared normal, and the largest of `m` squared
    normals is seldom above `2 log m`. Here `m` is the number of cells in the table, since it cannot
    be split in more ways.
    """
    _, slopes = reader.fit(raw)
    outputs = zip(slopes, reader.fit.curvature(raw), strict=True)
    noise = max(noise_of(first, second, reader.problem.people) for first, second in outputs)
    return noise * 2 * float(np.log(raw.shape[1] * n_columns))


def is_better(constraint: Constraint, cautious: Point, solved: Point) -> bool:
    """Tell whether the cautious model comes closer to keeping the rule, and also ranks first."""
    if cautious.gaps.excess.max() >= solved.gaps.excess.max():
        return False
    ranking = Ranking(constraint, solved.gaps, constraint.highest_price)
    return ranking.rank(cautious.loss, cautious.gaps) < ranking.rank(solved.loss, solved.gaps)


def with_unused_columns(fitted: Fitted, names: Sequence[Hashable]) -> Fitted:
    """Add a caution that names the columns, if any, which a cautious model does not use."""
    if not names:
        return fitted
    caution = (
        f"The model does not use these columns: {quoted(names)}. It has only the effects that "
        "clearly beat chance, because that keeps the rule better than using them all."
    )
    return fitted._replace(cautions=[*fitted.cautions, caution])
