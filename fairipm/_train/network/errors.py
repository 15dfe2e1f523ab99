"""What a linear model's table says beside its effects: standard errors, rows and outcomes."""

from typing import Any

import numpy as np

from fairipm._data.design import Design
from fairipm._data.features import row_slices
from fairipm._data.problem import Problem
from fairipm._input.weights import as_shares
from fairipm._train.budget.curvature import Curvature
from fairipm._train.network.context import NetworkContext
from fairipm._train.network.layers import Network
from fairipm._train.noise import noise_of

MOST_INPUTS = 10_000  # beyond which the errors would take longer than the fit


def standard_errors(context: NetworkContext, design: Design, model: Network) -> np.ndarray:
    """Return the standard error of each slope, and of each other level's effect.

    Such a level is measured against its column's average. The errors come from the curvature of
    the loss and the ridge, so they allow for the smoothing's bias.
    """
    loss, target, shares = context.fit
    first, second = loss.derivatives(context.raw(model), target)
    first = first[0] * shares / loss.multiple
    second = second[0] * shares / loss.multiple
    is_free = (context.signs == 0) | (model.coefs[0][:, 0] != 0)
    curvature = Curvature(context.problem.X, second, context.ridge).among(is_free)
    averages = design.by_column(design.totals).T @ design.coding
    is_centred = np.arange(len(design.sources)) >= design.width
    sizes = np.empty(len(design.sources))
    for levels in row_slices(len(sizes), max(len(is_free) // 16, 1)):
        centring = averages[design.sources[levels]].toarray() * is_centred[levels, None]
        contrasts = np.pad(design.coding[levels].toarray() - centring, [(0, 0), (0, 1)])
        sizes[levels] = np.linalg.norm(curvature.whiten(contrasts), axis=1)
    noise = noise_of(first, second, context.problem.people)
    return context.units.scaling.y_scale * np.sqrt(noise) * sizes


def observed(design: Design, problem: Problem) -> dict[str, Any]:
    """Return each level's number of rows, and its share of the weighted sum of the target."""
    counts = design.counts(problem.X)
    n_rows = len(problem.target)
    return {
        "rows": np.ones(n_rows) @ counts,
        "outcomes": (as_shares(problem.weights, n_rows) * problem.target) @ counts,
    }
