"""Boost on `loss + λ D²`: each round gives LightGBM the gradient of all rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fairipm._core.progress import Tick
from fairipm._objective.kernels import KERNELS
from fairipm._objective.penalty import Penalty
from fairipm._train import Fitted, Objective
from fairipm._train.trees import backend, export
from fairipm._train.trees.context import TreeContext

_DIVERGED_LOSS = 1e15
# The damping is multiplied by one of these after a step that overshot, nearly did, or did neither.
_AFTER_OVERSHOOT = 2
_AFTER_NEAR_OVERSHOOT = 1.2
_AFTER_SHORT_STEP = 0.9
# A step has nearly overshot if less than this share of the slope along it is left.
_NEAR_OVERSHOOT = 0.3
# The damping is at most 1 plus this, times λ, times the kernel's steepness.
_MOST_DAMPING = 10


class Point(NamedTuple):
    """The objective at some raw output. Arrays have the shape (outputs, rows).

    Derivatives are multiplied by `rows / loss.multiple`. The loss's are then those of each row's
    negative log-likelihood, so that `l2_regularization` means what it does in scikit-learn.
    """

    raw: np.ndarray
    loss: float
    penalty: float
    loss_gradient: np.ndarray
    penalty_gradient: np.ndarray | float
    hessian: np.ndarray  # of the loss alone

    def gradient(self, fairness_weight: float) -> np.ndarray:
        if not fairness_weight:
            return self.loss_gradient
        return self.loss_gradient + fairness_weight * self.penalty_gradient


class Gradient(NamedTuple):
    """Computes the objective and its derivatives at any raw output."""

    objective: Objective
    target: np.ndarray
    weights: np.ndarray | None  # of mean 1
    penalty: Penalty | None

    def at(self, raw: np.ndarray) -> Point:
        loss = self.objective.loss
        with np.errstate(over="ignore", invalid="ignore"):
            scores, row_losses, first, second = loss.expand(raw, self.target)
            weighted = row_losses if self.weights is None else row_losses * self.weights
            mean_loss = float(weighted.mean())
        check_not_diverged(mean_loss)
        penalty = 0.0
        slopes: np.ndarray | float = 0.0
        if self.penalty is not None:
            values, back = self.objective.compared(scores, row_losses, first)
            penalty, in_values = self.penalty(values, len(self.target) / loss.multiple)
            slopes = back(in_values)
        if self.weights is not None or loss.multiple != 1:
            factor = (1.0 if self.weights is None else self.weights) / loss.multiple
            first = first * factor
            second = second * factor
        first = first.astype(raw.dtype, copy=False)
        second = second.astype(raw.dtype, copy=False)
        return Point(raw, mean_loss, penalty, first, slopes, second)


def check_not_diverged(mean_loss: float) -> None:
    if not mean_loss < _DIVERGED_LOSS:  # a NaN fails this too
        raise ValueError(
            "Training diverged: the loss has grown without bound. Lower learning_rate or "
            "fairness_weight."
        )


class Forest:
    """Trees that are grown on all the rows, and the objective at their present output.

    `sees_groups` lets the trees split a column of small levels by the groups' shares.
    """

    def __init__(self, context: TreeContext, sees_groups: bool, penalty: Penalty | None) -> None:
        self._context = context
        self._table = context.smoother.table(sees_groups)
        dataset = context.shared_dataset(sees_groups)
        self._grower = backend.Grower(dataset, context.params_for(self._table))
        self._gradient = Gradient(context.objective, context.target, context.weights, penalty)
        self.point = self._gradient.at(context.start)
        self._losses: list[float] = []
        self._penalties: list[float] = []

    @property
    def size(self) -> int:
        """The number of rounds so far."""
        return len(self._losses)

    def grow(self, gradient: np.ndarray, damping: float) -> None:
        hessian = self.point.hessian if damping == 1 else self.point.hessian * damping
        self._grower.grow(gradient, hessian)
        del self.point, hessian  # frees their arrays before the next are made
        self.point = self._gradient.at(self._grower.output(self._context.start))
        self._losses.append(self.point.loss)
        self._penalties.append(self.point.penalty)

    def attributes(self) -> dict[str, Any]:
        trees = export.trees_of(self._grower.text())
        stage = export.Stage(trees, self.point.raw, self._losses, self._penalties)
        return self._context.attributes(self._grower.header(), stage, self._table.encodings)


@dataclass
class PenaltyTrainer:
    context: TreeContext
    stacks: bool = False

    def start(self, fairness_weights: Sequence[float]) -> "PenaltyTraining":
        (fairness_weight,) = fairness_weights
        if not self.context.problem.terms:
            fairness_weight = 0.0
        return PenaltyTraining(self.context, fairness_weight)


class PenaltyTraining:
    def __init__(self, context: TreeContext, fairness_weight: float) -> None:
        self._fairness_weight = float(fairness_weight)
        self.n_rounds = context.n_rounds
        objective = context.objective
        terms = context.problem.terms
        penalty = None
        if terms:
            expected = []
            if fairness_weight:  # at 0 the penalty is only reported, and steers no tree
                expected = [context.smoother.expected(k) for k in range(len(terms))]
            penalty = Penalty(terms, objective.kernel, objective.bandwidth, expected)
        self._forest = Forest(context, sees_groups=fairness_weight > 0, penalty=penalty)
        self._steepness = KERNELS[objective.kernel].steepness(objective.bandwidth)
        self._damping = 1.0

    def advance(self, n_rounds: int, tick: Tick) -> None:
        for _ in range(n_rounds):
            self._grow()
            tick(1 / self.n_rounds)

    def _grow(self) -> None:
        """Add one round, and adapt the damping to how its step went."""
        forest = self._forest
        strength = eased(self._fairness_weight, self._steepness, forest.size, self.n_rounds)
        raw = forest.point.raw
        before = forest.point.gradient(strength)
        forest.grow(before, self._damping)
        if strength:
            after = forest.point.gradient(strength)
            damping = next_damping(self._damping, forest.point.raw - raw, before, after)
            # A step so short that still overshoots has met a kink, and must be let past it.
            self._damping = min(damping, 1 + _MOST_DAMPING * strength * self._steepness)

    def fitted(self, model: int) -> Fitted:
        return Fitted(self._forest.attributes())


def eased(fairness_weight: float, steepness: float, done: int, n_rounds: int) -> float:
    """Return the λ that applies after `done` rounds. It grows geometrically until halfway.

    The first trees give few distinct scores. The penalty has a kink at each, so at full strength
    every step would overshoot, and the damping would freeze the scores as they are. `steepness` is
    the size of the kernel's slope.
    """
    power = min(1.0, 2 * (done + 1) / n_rounds)
    return ((1 + fairness_weight * steepness) ** power - 1) / steepness


def next_damping(damping: float, step: np.ndarray, before: np.ndarray, after: np.ndarray) -> float:
    """Return the next factor on the hessians, from the gradients before and after a step."""
    # Not a dot product: the threads of BLAS would compete with LightGBM's, and change the rounding.
    slope_before = float(np.einsum("kn,kn->", step, before))
    slope_after = float(np.einsum("kn,kn->", step, after))
    share_left = slope_after / slope_before if slope_before < 0 else 1.0
    if share_left < 0:
        return _AFTER_OVERSHOOT * damping
    if share_left < _NEAR_OVERSHOOT:
        return _AFTER_NEAR_OVERSHOOT * damping
    return max(_AFTER_SHORT_STEP * damping, 1.0)
