"""The cautious linear model: the ordinary one, on only the columns whose effects beat chance."""

from typing import Any, NamedTuple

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
    used: set[int]  # the columns that it keeps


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
    # The intercept takes over the mean effect of the other columns, which for a date is huge.
    start[:, -1] += (scores.at(ordinary) - fewer.at(start)) @ context.fit.shares
    model = Linear(context.fit, fewer.at(start), X, Weights(start[:, :-1], signs, ridge))
    steps, shifts, _ = model.at(model.minimise_loss().x)
    optimum = start + np.column_stack([steps, shifts])
    optimum[np.append(signs, 0) * optimum < 0] = 0  # rounding can leave a weight beyond its bound

    solver = Solver(constraint, fewer, ridge, signs, constraint.highest_price)
    point = solver.point_at(optimum, np.zeros(constraint.shape))
    weights = np.zeros(ordinary.shape)
    weights[:, with_intercept] = optimum
    used = set(context.input_columns[is_used].tolist())
    return CautiousModel(point._replace(weights=weights), used)


def _beats_chance(
    columns: np.ndarray, constraint: Constraint, scores: Scores, weights: np.ndarray
) -> np.ndarray:
    """Flag the inputs of each column whose effects are too large for noise.

    `columns` has each input's column. A column must pass both in the ordinary model and alone,
    because two columns of noise that are nearly alike get large effects that cancel.
    """
    reader = constraint.reader
    inputs = np.arange(len(columns))
    effects = [  # by output, each row's effect from each column
        X @ sparse.csr_array((of_inputs, (inputs, columns)))
        for X, of_inputs in zip(scores.matrices, weights[:, :-1], strict=True)
    ]
    n_columns = effects[0].shape[1]

    # In the ordinary model, twice a column's gain is about the variance of its effects.
    ordinary = scores.at(weights)
    gains = _variances(effects, reader.fit.curvature(ordinary))
    passes_in_model = gains > gain_by_chance(reader, ordinary, n_columns)

    # Alone, it is the squared slope of a constant's loss along those effects, over their variance.
    shifts, _ = reader.fit.levelled(scores.base)
    constant = scores.base + shifts[:, None]
    _, slopes = reader.fit(constant)
    centred = slopes - slopes.sum(axis=1, keepdims=True) * reader.fit.shares
    along = sum(of_rows @ effect for of_rows, effect in zip(centred, effects, strict=True))
    variances = _variances(effects, reader.fit.curvature(constant))
    n_weights = len(effects) * np.bincount(columns).clip(1)
    passes_alone = along**2 > variances * gain_by_chance(reader, constant, n_columns, n_weights)
    return (passes_in_model & passes_alone)[columns]


def _variances(effects: list[Any], curvatures: np.ndarray) -> np.ndarray:
    """Return the variance of each column's effects, as the loss weighs the rows."""
    total = np.zeros(effects[0].shape[1])
    for effect, of_rows in zip(effects, curvatures, strict=True):
        total += of_rows @ safe_sqr(effect) - (of_rows @ effect) ** 2 / of_rows.sum()
    return total
