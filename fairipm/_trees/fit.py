"""Boost on `loss + λ D²`: each round gives LightGBM the gradient of all rows."""

from collections.abc import Sequence
from typing import Any

from fairipm._objective.kernels import KERNELS
from fairipm._objective.penalty import Penalty
from fairipm._trainer import Tick
from fairipm._trees import steps
from fairipm._trees.context import TreeContext
from fairipm._trees.forest import Forest


class PenaltyTrainer:
    stacks = False

    def __init__(self, context: TreeContext) -> None:
        self._context = context

    def start(self, fairness_weights: Sequence[float]) -> "PenaltyRun":
        (fairness_weight,) = fairness_weights
        return PenaltyRun(self._context, fairness_weight if self._context.problem.terms else 0.0)


class PenaltyRun:
    def __init__(self, context: TreeContext, fairness_weight: float) -> None:
        self._fairness_weight, self.n_rounds = float(fairness_weight), context.n_rounds
        objective, terms, penalty = context.objective, context.problem.terms, None
        if terms:
            expected = [context.expected(k) for k in range(len(terms))] if fairness_weight else None
            penalty = Penalty(terms, objective.kernel, objective.bandwidth, expected)
        self._forest = Forest(context, sees_groups=fairness_weight > 0, penalty=penalty)
        self._steepness = KERNELS[objective.kernel].steepness(objective.bandwidth)
        self._damping = 1.0

    def advance(self, n_rounds: int, tick: Tick) -> None:
        for _ in range(n_rounds):
            self._grow()
            tick(1 / self.n_rounds)

    def _grow(self) -> None:
        forest = self._forest
        strength = steps.eased(self._fairness_weight, self._steepness, forest.size, self.n_rounds)
        raw, before = forest.point.raw, forest.point.gradient(strength)
        forest.grow(before, self._damping)
        if strength:
            after = forest.point.gradient(strength)
            damping = steps.next_damping(self._damping, forest.point.raw - raw, before, after)
            # A step so short that still overshoots has met a kink, and must be let past it.
            self._damping = min(damping, 1 + 10 * strength * self._steepness)

    def fitted(self, model: int) -> dict[str, Any]:
        return self._forest.fitted(self._forest.stage())
