"""Minimise a loss under a rule, for a model that is linear in some weights."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import optimize
from threadpoolctl import ThreadpoolController

from fairipm._train.constraint import Constraint

_MOST_ROUNDS = 20
_OF_A_ROUND = {"maxiter": 20, "maxfun": 40, "ftol": 1e-7, "gtol": 1e-6}
_STIFFNESS, _STIFFENING = 10.0, 1.3  # in steps that would remove a violation; and for each round
_NEAR = 0.02  # of the budget: how near its aim a comparison must end


class Solution(NamedTuple):
    steps: np.ndarray  # (outputs, columns): what is added to the weights
    shifts: np.ndarray  # (outputs,): and to the intercepts
    raw: np.ndarray


class Solver:
    """Output `k` is `start[k] + steps[k] @ matrix[k] + shifts[k]`, with no step below `lowest`.

    A step costs `ridge` times what the loss charges for that of a typical column.
    """

    def __init__(
        self,
        constraint: Constraint,
        start: np.ndarray,
        matrix: np.ndarray,
        *,
        ridge: float,
        lowest: float,
    ) -> None:
        self._constraint, self._start, self._matrix = constraint, start.astype(float), matrix
        self._reader = reader = constraint.reader
        self._shares = reader.shares / reader.loss.multiple
        curvature = reader.loss.derivatives(self._start, reader.target)[1] * self._shares
        self._masses = curvature.sum(axis=1, keepdims=True)
        # L-BFGS-B sees columns that are centred and scaled, and the intercepts last.
        self._centers = np.einsum("kcn,kn->kc", matrix, curvature) / self._masses
        squares = np.einsum("kcn,kcn,kn->kc", matrix, matrix, curvature)
        squares = np.maximum(squares - self._masses * self._centers**2, 0)
        self._ridge = ridge * np.median(squares) + 1e-12
        self._units = np.hstack([squares + self._ridge, self._masses]) ** -0.5
        lower = np.append(np.full(matrix.shape[1], lowest), -np.inf) / self._units
        self._bounds = optimize.Bounds(lower.ravel(), np.inf)
        constant = reader.loss.best_constant(reader.target, reader.problem.weights)
        self._mean, self._balance = reader.loss.means(constant[:, None])[0], 0 * self._masses

    def solve(self) -> Solution:
        """Return the first solution that settles, or else the one that comes nearest."""
        constraint, point, raw = self._constraint, np.zeros(self._units.size), self._start
        nearest: tuple[float, Solution] | None = None
        with _blas().limit(limits=1):  # or the model would depend on the number of threads
            constraint.observe(raw)
            for done in range(_MOST_ROUNDS):
                self._stiffness = _STIFFNESS * _STIFFENING**done
                constraint.tune(raw, self._response)
                point = optimize.minimize(
                    self._objective,
                    point,
                    jac=True,
                    method="L-BFGS-B",
                    bounds=self._bounds,
                    options=_OF_A_ROUND,
                ).x
                point = self._levelled(point)
                raw = (solution := self._at(point)).raw
                constraint(raw, keep=1.0)
                self._balance = self._balanced(raw)[1]
                miss, is_settled = self._review(raw, done)
                if is_settled:
                    return solution
                if nearest is None or miss <= nearest[0]:
                    nearest = miss, solution
        assert nearest is not None
        return nearest[1]

    def _levelled(self, point: np.ndarray) -> np.ndarray:
        """Make the mean exact, however the round ended. A log link's is made so afterwards."""
        loss, point = self._reader.loss, point.reshape(self._units.shape).copy()
        raw = self._at(point).raw
        for _ in range(30 * loss.bounded + (loss.link == "identity")):
            first, second = (k @ self._shares for k in loss.derivatives(raw, self._reader.target))
            if (np.abs(first) <= 1e-3 * second).all():
                break
            step = np.clip(-first / (second + 1e-300), -1, 1) / min(len(raw), 2)
            raw += step[:, None]
            point[:, -1] += step / self._units[:, -1]
        return point.ravel()

    def _review(self, raw: np.ndarray, done: int) -> tuple[float, bool]:
        """Return the cost of the miss and the loss, and whether more rounds could gain nothing."""
        constraint, exact = self._constraint, self._reader.unfairness(raw)
        constraint.observe(raw)
        miss, is_settled = self._reader.mean_loss(raw) / (constraint.worth + 1e-300), done > 0
        for limit in constraint.limits:
            own, is_open = limit.comparisons, limit.multipliers < 0.99 * limit.highest
            others = (k.comparisons for k in constraint.limits if k.attribute == limit.attribute)
            hidden = exact[limit.attribute] - max(each.unfairness for each in others)
            is_over = exact[limit.attribute] > own.budget
            if is_over and hidden > 0:  # between the cut-offs
                own.aim = max(min(own.aim, own.budget - hidden), 0.8 * own.budget)
            excess = limit.excess * is_open
            is_spent = (limit.excess > 0) & ~is_open
            has_full_price = np.maximum(limit.resolution, own.least_clarity) == 1
            if done < 8 and (is_spent & has_full_price).any():
                self._ridge, is_settled = self._ridge / 2, False  # which may be what stops it
            is_settled &= excess.max() <= (0 if is_over else _NEAR)
            is_settled &= is_spent.any() or not is_over
            is_settled &= done >= 6 or not (excess[limit.multipliers > 0] < -2 * _NEAR).any()
            if done >= 2:  # an exact rate moves in jumps, which could go on for ever
                limit.caution += 0.25 * np.clip(excess, 0, 0.05)
            miss += is_over + (limit.excess.clip(0) * limit.resolution**4).max()
        return miss, is_settled

    def _at(self, point: np.ndarray) -> Solution:
        scaled = point.reshape(self._units.shape) * self._units
        steps = scaled[:, :-1]
        shifts = scaled[:, -1] - (steps * self._centers).sum(axis=1)
        moved = (steps[:, None].astype(self._matrix.dtype) @ self._matrix)[:, 0]
        return Solution(steps, shifts, self._start + moved + shifts[:, None])

    def _objective(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        steps, _, raw = self._at(point)
        _, losses, first, _ = self._reader.loss.expand(raw, self._reader.target)
        value, slopes = self._constraint(raw)
        of_balance, _, balancing = self._balanced(raw)
        value += of_balance + losses @ self._shares + self._ridge * (steps**2).sum() / 2
        gradient = self._gradient(slopes + balancing + first * self._shares)
        gradient[:, :-1] += self._ridge * steps
        return value, (gradient * self._units).ravel()

    def _balanced(self, raw: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Hold the mean prediction to the mean outcome: a value, a multiplier and slopes."""
        means, back = self._reader.loss.means(raw)
        error = (means @ self._reader.shares)[:, None] - self._mean
        pull = self._balance + _STIFFNESS * error / self._masses
        value = (error * (pull + self._balance)).sum() / 2
        return float(value), pull, back(pull * self._reader.shares)

    def _gradient(self, slopes: np.ndarray) -> np.ndarray:
        total = slopes.sum(axis=1, keepdims=True)
        products = (self._matrix @ slopes[..., None].astype(self._matrix.dtype))[..., 0]
        return np.hstack([products - total * self._centers, total])

    def _response(self, slopes: np.ndarray) -> float:
        return ((self._gradient(slopes) * self._units) ** 2).sum() / self._stiffness


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
