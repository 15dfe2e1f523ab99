"""The quadratic program of one step, in which a comparison can give way at a price."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.gaps import Gaps

# A high price on a noisy gap mostly teaches the model that noise. So a line starts to give way once
# a standard error of it would cost this share of the gain.
PRICE_OF_NOISE = 0.1
# Beyond its bound a price still rises, by this share of it over a whole gap. That keeps the
# program strictly convex.
_GIVE = 0.01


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
    stiff = _GIVE * highest / constraint.whole_gap
    if not constraint.margin:  # the rows given are all that counts, so no gap is noise
        return Slacks(np.array([highest, highest]), np.array([stiff, stiff]))
    errors = np.maximum(gaps.error.max(axis=1), 1e-6 * constraint.whole_gap)
    first = np.minimum(PRICE_OF_NOISE * constraint.gain / errors, highest)
    # An excess of two standard errors is hardly noise, and doubles the price.
    return Slacks(np.array([first, highest]), np.array([first / (2 * errors), stiff]))


class Answer(NamedTuple):
    x: np.ndarray
    prices: np.ndarray  # of the inequalities
    gives_way: np.ndarray  # flags the lines that use a slack
    is_spent: np.ndarray  # and those whose price is at its bound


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
    x, prices = nearest_within(-whole_gradient, whole_matrix, np.pad(values, (0, len(units))))
    is_positive = np.zeros(slacks.rise.shape, dtype=bool)
    is_positive[:, used] = prices[len(values) :].reshape(2, -1) == 0
    is_noise, is_spent = is_positive
    return Answer(x[: len(gradient)], prices[: len(values)], is_noise | is_spent, is_spent)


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
    found, residual = optimize.nnls(system, goal, maxiter=50 * len(values))
    multipliers = scale * found / residual**2 / norms
    return target - multipliers @ matrix, multipliers
