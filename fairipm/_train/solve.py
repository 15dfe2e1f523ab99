"""Minimise a loss under a rule, by rounds of an augmented Lagrangian."""

from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from fairipm._train.constraint import Constraint
from fairipm._train.linear import Linear, Solution

_MOST_ROUNDS = 20
_OF_A_ROUND = {"maxiter": 20, "maxfun": 40, "ftol": 1e-7, "gtol": 1e-6}
_STIFFNESS, _STIFFENING = 10.0, 1.3  # in steps that would remove a violation; and for each round
_NEAR = 0.02  # of the budget: how near its aim a comparison must end


class Solver:
    def __init__(self, constraint: Constraint, model: Linear) -> None:
        self._constraint, self._model, self._fit = constraint, model, constraint.reader.fit
        constant = self._fit.loss.best_constant(self._fit.target, self._fit.shares)
        self._mean, self._balance = self._fit.loss.means(constant[:, None])[0], 0 * model.masses

    def solve(self) -> Solution:
        """Return the first solution that settles, or else the one that comes nearest."""
        constraint, model = self._constraint, self._model
        point, raw, tried = model.origin, model.start, []
        with _blas().limit(limits=1):  # or the model would depend on the number of threads
            constraint.observe(raw)
            for done in range(_MOST_ROUNDS):
                self._stiffness = _STIFFNESS * _STIFFENING**done
                constraint.tune(self._response)
                point = model.minimise(point, self._addition, **_OF_A_ROUND).x
                point = model.shifted(point, self._fit.levelling(model.at(point).raw))
                raw = (solution := model.at(point)).raw
                constraint(raw, keep=1.0)
                self._balance = self._balanced(raw)[1]
                miss, is_settled = self._review(raw, done)
                if is_settled:
                    return solution
                tried.append((miss, -done, point))
            return model.at(min(tried)[2])

    def _review(self, raw: np.ndarray, done: int) -> tuple[float, bool]:
        """Return the cost of the miss and the loss, and whether more rounds could gain nothing."""
        constraint, exact = self._constraint, self._constraint.reader.unfairness(raw)
        constraint.observe(raw)
        miss, is_settled = self._fit(raw)[0] / (constraint.worth + 1e-300), done > 0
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
                self._model.inertia /= 2  # which may be what stops it
                is_settled = False
            is_settled &= excess.max() <= (0 if is_over else _NEAR)
            is_settled &= is_spent.any() or not is_over
            is_settled &= done >= 6 or not (excess[limit.multipliers > 0] < -2 * _NEAR).any()
            if done >= 2:  # an exact rate moves in jumps, which could go on for ever
                limit.caution += 0.25 * np.clip(excess, 0, 0.05)
            miss += is_over + (limit.excess.clip(0) * limit.resolution**4).max()
        return miss, is_settled

    def _addition(self, raw: np.ndarray) -> tuple[float, np.ndarray]:
        (value, slopes), (of_balance, _, balancing) = self._constraint(raw), self._balanced(raw)
        return value + of_balance, slopes + balancing

    def _balanced(self, raw: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Hold the mean prediction to the mean outcome: a value, a multiplier and slopes."""
        means, back = self._fit.loss.means(raw)
        error = (means @ self._fit.shares)[:, None] - self._mean
        pull = self._balance + _STIFFNESS * error / self._model.masses
        value = (error * (pull + self._balance)).sum() / 2
        return float(value), pull, back(pull * self._fit.shares)

    def _response(self, slopes: np.ndarray) -> float:
        return (self._model.gradient(slopes) ** 2).sum() / self._stiffness


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
