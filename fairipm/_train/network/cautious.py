"""The cautious linear model: the ordinary one, on only the columns whose effects beat chance."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import safe_sqr

from fairipm._train.budget.cautious import gain_by_chance
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.solver import Point, Scores, Solver
from fairipm._train.linear import Linear, Weights
from fairipm._train.network.context import NetworkContext


class CautiousModel(NamedTuple):
    point: Point  # with a weight for every input
    unused: list[int]  # the columns that it leaves out


def cautious_model(
    context: NetworkContext, constraint: Constraint, scores: Scores, ordinary: np.ndarray
) -> CautiousModel | None:
    """Fit and measure the model, or return None if it would keep every column or none.

    `ordinary` has the weights of the ordinary model, whose output is given by `scores`.
    """
    is_used = _beats_chance(context.input_columns, constraint, scores, ordinary)
    if is_used.all() or not is_used.any():
        return None
    X = scores.matrices[0][:, is_used]
    ridge = context.ridge[is_used]
    signs = context.signs[is_used]
    fewer = Scores(scores.base, [X] * len(ordinary))

    with_intercept = np.append(is_used, True)
    start = ordinary[:, with_intercept]
    model = Linear(context.fit, fewer.at(start), X, Weights(start[:, :-1], signs, ridge))
    steps, shifts, _ = model.at(model.minimise_loss().x)
    optimum = start + np.column_stack([steps, shifts])
    optimum[np.append(signs, 0) * optimum < 0] = 0  # rounding can leave a weight beyond its bound

    solver = Solver(constraint, fewer, ridge, signs, constraint.highest_price)
    point = solver.point_at(optimum, np.zeros(constraint.shape))
    weights = np.zeros(ordinary.shape)
    weights[:, with_intercept] = optimum
    unused = np.unique(context.input_columns[~is_used]).tolist()
    return CautiousModel(point._replace(weights=weights), unused)


def _beats_chance(
    columns: np.ndarray, constraint: Constraint, scores: Scores, weights: np.ndarray
) -> np.ndarray:
    """Flag the inputs of each column whose effects are too large for noise.

    `columns` has each input's column.
    """
    raw = scores.at(weights)
    curvatures = constraint.reader.fit.curvature(raw)
    inputs = np.arange(len(columns))
    # Twice a column's gain is about the variance of its effects, as the loss weighs the rows.
    gains = np.zeros(columns.max() + 1)
    for X, of_inputs, of_rows in zip(scores.matrices, weights[:, :-1], curvatures, strict=True):
        effects = X @ sparse.csr_array((of_inputs, (inputs, columns)))
        gains += of_rows @ safe_sqr(effects) - (of_rows @ effects) ** 2 / of_rows.sum()
    return gains[columns] > gain_by_chance(constraint.reader, raw, len(gains))
