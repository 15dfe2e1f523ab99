"""The quadratic program of one step, in which a comparison can give way at a price.

This is the line of the method's `solve` that finds `d` and the prices. The cost of the slacks
follows its section "Prices".
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.gaps import Gaps

# A high price on a noisy gap mostly teaches the model that noise. So a line starts to give way once
# a standard error of it would cost this share of the gain.
PRICE_OF_NOISE = 0.1
# Beyond its bound a price still rises, by this share of it over the largest gap. That keeps the
# program strictly convex.
_RISE_BEYOND_BOUND = 0.01
# A standard error counts as at least this share of the largest gap, since prices divide by it.
_LEAST_ERROR = 1e-6
_STEPS_PER_INEQUALITY = 50  # the limit for non-negative least squares


class Slacks(NamedTuple):
    """Each line has two slacks, which its comparisons share. Arrays have the shape (2, lines).

    The first gives way to noise, and the second bounds the price.
    """

    first_price: np.ndarray
    rise: np.ndarray  # of the price, with the slack

    def cost(self, excess: np.ndarray) -> float:
        """Return what this excess of each line costs, by the cheaper of its slacks."""
        return float((self.first_price * excess + self.rise * excess**2 / 2).min(axis=0).sum())


def slack_prices(constraint: Constraint, gaps: Gaps, highest: np.ndarray) -> Slacks:
    """Return what it costs each line to give way. `highest` has the bounds on the prices."""
    beyond_bound = _RISE_BEYOND_BOUND * highest / constraint.largest_gap
    if not constraint.margin:  # the rows given are all that counts, so no gap is noise
        return Slacks(np.array([highest, highest]), np.array([beyond_bound, beyond_bound]))
    errors = np.maximum(gaps.error.max(axis=1), _LEAST_ERROR * constraint.largest_gap)
    of_noise = np.minimum(PRICE_OF_NOISE * constraint.line_gain / errors, highest)
    # An excess of two standard errors is hardly noise, and doubles the price.
    beyond_noise = of_noise / (2 * errors)
    return Slacks(np.array([of_noise, highest]), np.array([beyond_noise, beyond_bound]))


class Answer(NamedTuple):
    x: np.ndarray
    prices: np.ndarray  # of the inequalities
    gives_way: np.ndarray  # flags the lines that use a slack
    is_at_bound: np.ndarray  # flags the lines whose price is at its bound


def solve_program(
    gradient: np.ndarray, matrix: np.ndarray, values: np.ndarray, lines: np.ndarray, slacks: Slacks
) -> Answer:
    """Minimise `gradient·x + x·x / 2`, plus the slacks' cost, with `values + matrix @ x ≤ slack`.

    The first inequalities belong to `lines`, and the others have no slack.
    """
    used, position = np.unique(lines, return_inverse=True)
    is_of_line = np.zeros((len(values), len(used)))
    is_of_line[np.arange(len(lines)), position] = 1
    # In these units the slacks curve as `x` does. They follow it, and may not be negative.
    units = slacks.rise[:, used].ravel() ** -0.5
    whole_matrix = np.block(
        [
            [matrix, -np.tile(is_of_line, 2) * units],
            [np.zeros((len(units), len(gradient))), -np.diag(units)],
        ]
    )
    whole_gradient = np.append(gradient, slacks.first_price[:, used].ravel() * units)
    whole_values = np.pad(values, (0, len(units)))
    x, whole_prices = nearest_within(-whole_gradient, whole_matrix, whole_values)
    prices, of_slacks = np.split(whole_prices, [len(values)])
    # A slack is positive where the inequality that keeps it from being negative has no price.
    is_positive = np.zeros(slacks.rise.shape, dtype=bool)
    is_positive[:, used] = of_slacks.reshape(2, -1) == 0
    is_noise, is_at_bound = is_positive
    return Answer(x[: len(gradient)], prices, is_noise | is_at_bound, is_at_bound)


def nearest_within(
    target: np.ndarray, matrix: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `x` nearest to `target` with `values + matrix @ x ≤ 0`, and the multipliers.

    This is Lawson and Hanson's reduction of a least distance to non-negative least squares.
    """
    norms = linalg.norm(matrix, axis=1)
    norms[norms == 0] = 1
    excess = (values + matrix @ target) / norms
    if excess.max() <= 0:
        return target, np.zeros(len(values))
    scale = excess.max()
    system = np.vstack([matrix.T / norms, excess / scale])
    goal = np.append(np.zeros(len(target)), 1)
    found, residual = optimize.nnls(system, goal, maxiter=_STEPS_PER_INEQUALITY * len(values))
    multipliers = scale * found / residual**2 / norms
    return target - multipliers @ matrix, multipliers
