"""Boost on `loss + λ D²`: each round gives LightGBM the gradient of all rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fairipm._data.checks import make_rng
from fairipm._data.problem import Problem
from fairipm._objective import Objective
from fairipm._objective.kernels import KERNELS
from fairipm._trainer import Tick
from fairipm._trees import backend, export, steps
from fairipm._trees.constraints import Constraints
from fairipm._trees.defaults import auto_settings
from fairipm._trees.gradient import Gradient
from fairipm._trees.penalty import Penalty
from fairipm._trees.settings import Settings
from fairipm._trees.smoothing import Smoother
from fairipm._trees.table import Schema

if TYPE_CHECKING:
    from lightgbm import Booster, Dataset

# Under a link, a leaf's hessian can be next to nothing, and its Newton step absurd.
_LONGEST_STEP = 5.0


class TreeTrainer:
    """Bins the features and smooths the groups when a run first needs them, and only once."""

    stacks = False

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        settings: Settings,
        schema: Schema,
        constraints: Constraints,
        names: Sequence[str],
    ) -> None:
        self.problem, self.objective, self._settings = problem, objective, settings
        self._schema, self._names = schema, export.feature_names(names)
        loss, weights = objective.loss, problem.weights
        self._center, self._scale = loss.units(problem.target, weights)
        target = loss.rescaled(problem.target, self._center, self._scale)
        self.target = target.astype(np.float32)
        self.weights = None if weights is None else (weights / weights.mean()).astype(np.float32)
        self.constant = loss.best_constant(target, weights).astype(np.float32)

        auto = auto_settings(loss, target, weights)
        self.n_rounds, self._params = settings.resolved(len(target), auto)
        self._params["seed"] = int(make_rng(settings.random_state).integers(2**31 - 1))
        self._params["num_class"] = loss.n_outputs
        self._params["max_delta_step"] = 0.0 if loss.link == "identity" else _LONGEST_STEP
        if constraints.monotonic.any():
            self._params["monotone_constraints"] = constraints.monotonic.tolist()
        if constraints.interactions:
            self._params["interaction_constraints"] = constraints.interactions

    def start(self, fairness_weights: Sequence[float]) -> "TreeRun":
        (fairness_weight,) = fairness_weights
        penalty = None
        if self.problem.terms:
            smooth = self._settings.smooth_groups and fairness_weight > 0
            kernel = self.objective.kernel, self.objective.bandwidth
            penalty = Penalty(self.problem.terms, *kernel, self._smoothed if smooth else None)
        gradient = Gradient(self.objective, self.target, self.weights, penalty)
        grower = backend.Grower(self._dataset, self._params | {"num_threads": self._n_threads})
        return TreeRun(self, grower, gradient, float(fairness_weight))

    def to_booster(self, text: str, raw: np.ndarray) -> "Booster":
        """Return a plain model in the user's units, given the trees and their training output."""
        loss, problem = self.objective.loss, self.problem
        shift = loss.final_shift(
            lambda: self._center + self._scale * raw.astype(float), problem.target, problem.weights
        )
        intercepts = self._center + self._scale * self.constant.astype(float) + shift
        categories = [labels for labels in self._schema.categories if labels is not None]
        return backend.from_text(
            export.standalone(text, loss.lightgbm_objective, self._scale, intercepts, categories)
        )

    @property
    def _n_threads(self) -> int:
        # Not stored, since a trainer can be sent to a worker that has fewer cores.
        return backend.count_threads(self._settings.n_jobs, self.problem.X)

    @cached_property
    def _dataset(self) -> "Dataset":
        params = self._params | {"num_threads": self._n_threads}
        X, categorical = self.problem.X, self._schema.unordered
        return backend.make_dataset(X, categorical, params, feature_name=self._names)

    @cached_property
    def _smoothed(self) -> list[np.ndarray | None]:
        smoother = Smoother(
            self.problem,
            self._schema.unordered,
            self.objective.penalise_loss,
            self._n_threads,
            self._params["seed"],
        )
        return [smoother.memberships(terms) for terms in self.problem.terms]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_dataset"}


class TreeRun:
    def __init__(
        self,
        trainer: TreeTrainer,
        grower: backend.Grower,
        gradient: Gradient,
        fairness_weight: float,
    ) -> None:
        self._trainer, self._grower, self._gradient = trainer, grower, gradient
        self._fairness_weight = fairness_weight if trainer.problem.terms else 0.0
        self.n_rounds, objective = trainer.n_rounds, trainer.objective
        self._steepness = 1.0 if KERNELS[objective.kernel].is_distance else 1 / objective.bandwidth
        self._point = gradient.at(grower.output(trainer.constant))
        self._damping = 1.0
        self._losses: list[float] = []
        self._penalties: list[float] = []

    def advance(self, n_rounds: int, tick: Tick) -> None:
        for _ in range(n_rounds):
            self._grow()
            tick(1 / self.n_rounds)

    def _grow(self) -> None:
        strength = steps.eased(
            self._fairness_weight, self._steepness, len(self._losses), self.n_rounds
        )
        raw, before = self._point.raw, self._point.gradient(strength)
        self._grower.grow(before, self._point.hessian * self._damping)
        del self._point  # frees its arrays before the next are made
        self._point = point = self._gradient.at(self._grower.output(self._trainer.constant))
        if strength:
            after = point.gradient(strength)
            damping = steps.next_damping(self._damping, point.raw - raw, before, after)
            # A step so short that still overshoots has met a kink, and must be let past it.
            self._damping = min(damping, 1 + 10 * strength * self._steepness)
        self._losses.append(point.loss)
        self._penalties.append(point.penalty)

    def fitted(self, model: int) -> dict[str, Any]:
        return {
            "booster_": self._trainer.to_booster(self._grower.text(), self._point.raw),
            "loss_curve_": list(self._losses),
            "penalty_curve_": list(self._penalties),
            "n_iter_": len(self._losses),
        }
