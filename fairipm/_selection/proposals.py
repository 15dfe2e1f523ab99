"""Which candidates a search tries next: values of λ, or budgets for the training rows."""

from collections.abc import Hashable, Sequence
from typing import Protocol

import numpy as np

from fairipm._selection import weights
from fairipm._types import Budget


class Proposer(Protocol):
    parameter: str
    share_of_work: float  # of what is left, that one round of candidates stands for

    def __call__(
        self, tried: Sequence[Budget], unfairness: np.ndarray, aims: np.ndarray
    ) -> list[Budget]:
        """`unfairness` has a row for each value tried. Return nothing to end the search."""


class GivenWeights:
    parameter, share_of_work = "fairness_weight", 0.9

    def __init__(self, values: list[float]) -> None:
        self._values = values

    def __call__(
        self, tried: Sequence[Budget], unfairness: np.ndarray, aims: np.ndarray
    ) -> list[Budget]:
        return [] if tried else list(self._values)


class PlacedWeights:
    parameter = "fairness_weight"

    def __init__(self, stacks: bool) -> None:
        self._stacks, self.share_of_work = stacks, 0.5 if stacks else 0.2

    def __call__(
        self, tried: Sequence[Budget], unfairness: np.ndarray, aims: np.ndarray
    ) -> list[Budget]:
        ratios, values = unfairness / aims, np.array(tried, dtype=float)
        proposed = weights.propose(values, ratios.max(axis=1), self._stacks)
        if proposed or len(aims) == 1 or (ratios <= 1).all(axis=1).any():
            return list(proposed)
        # Some attribute is out of reach, so look for the λ that meets the others' budgets.
        alone = (weights.propose(values, column, self._stacks) for column in ratios.T)
        return list(next(filter(None, alone), []))


class TrainingBudgets:
    """Starts from the ordinary model, and tightens each budget by what validation added to it."""

    parameter, share_of_work = "max_unfairness", 0.35
    _MOST = 4
    _TARGET, _CONTENT = 0.94, 0.82  # shares of a budget: to aim at, and not to improve on

    def __init__(self, names: list[Hashable]) -> None:
        self._names = names

    def __call__(
        self, tried: Sequence[Budget], unfairness: np.ndarray, aims: np.ndarray
    ) -> list[Budget]:
        if not tried:
            return [np.inf]
        is_met = np.all(unfairness <= aims, axis=1)
        most = self._MOST if is_met.any() else self._MOST + 2
        if is_met[0] or len(tried) >= most:
            return []
        if (is_met & (unfairness >= self._CONTENT * aims).any(axis=1)).any():
            return []
        budgets = np.array([self.as_array(value) for value in tried])
        each = zip(budgets[1:].T, unfairness.T, aims, strict=True)
        proposed = np.array([self._next(own, seen[1:], seen[0], aim) for own, seen, aim in each])
        if np.isclose(budgets, proposed, rtol=0.02, atol=0).all(axis=1).any():
            return []
        rounded = [float(f"{budget:.3g}") for budget in proposed]
        return [
            rounded[0] if len(set(rounded)) == 1 else dict(zip(self._names, rounded, strict=True))
        ]

    def as_array(self, value: Budget) -> np.ndarray:
        if isinstance(value, dict):
            return np.array([value[name] for name in self._names])
        return np.full(len(self._names), value)

    def _next(self, budgets: np.ndarray, seen: np.ndarray, ordinary: float, aim: float) -> float:
        target = self._TARGET * aim
        if not len(budgets):  # new rows nearly always add a little
            return aim if ordinary <= aim else 0.85 * aim
        is_within = seen <= aim
        if is_within[-1] and (seen[-1] >= self._CONTENT * aim or budgets[-1] >= aim):
            return budgets[-1]
        if is_within.any() and not is_within.all():
            low, high = budgets[is_within].argmax(), budgets[~is_within].argmin()
            points = [seen[is_within][low], seen[~is_within][high]]
            return np.interp(target, points, [budgets[is_within][low], budgets[~is_within][high]])
        slope = 0.8
        if len(budgets) > 1 and budgets[-1] != budgets[-2]:
            slope = np.clip((seen[-1] - seen[-2]) / (budgets[-1] - budgets[-2]), 0.4, 1)
        step = np.nan_to_num(target - seen[-1]) / slope
        return np.clip(budgets[-1] + step, max(budgets[-1] / 2.5, aim / 10), aim)
