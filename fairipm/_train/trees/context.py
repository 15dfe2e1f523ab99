"""What all the models trained on one problem share. Each part is made when first needed."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fairipm._data.checks import make_rng
from fairipm._data.problem import Problem
from fairipm._data.table import Schema
from fairipm._train import Objective
from fairipm._train.losses import LossOfRows
from fairipm._train.trees import backend, export
from fairipm._train.trees.settings import (
    Constraints,
    TreeSettings,
    auto_settings,
    lightgbm_settings,
)
from fairipm._train.trees.smoothing import MOST_SMOOTHED_GROUPS, Smoother

if TYPE_CHECKING:
    from lightgbm import Booster, Dataset

# Under a link, a leaf's hessian can be next to nothing, and its Newton step absurd.
_LONGEST_STEP = 5.0


class TreeContext:
    """Training sees `(raw - center) / scale`, where `raw` is in the user's units."""

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        settings: TreeSettings,
        schema: Schema,
        constraints: Constraints,
        names: Sequence[str],
    ) -> None:
        self.problem, self.objective = problem, objective
        self._schema, self._constraints = schema, constraints
        self._names = export.feature_names(names)
        loss, weights = objective.loss, problem.loss_weights
        self.center, self.scale = loss.units(problem.target, weights)
        target = loss.rescaled(problem.target, self.center, self.scale)
        self.target = target.astype(np.float32)
        self.weights = None if weights is None else (weights / weights.mean()).astype(np.float32)
        offset = None if problem.offset is None else problem.offset / self.scale
        self._constant = loss.best_intercept(target, weights, offset)
        start = self._constant[:, None] + (0 if offset is None else offset)
        self.start = np.broadcast_to(start.astype(np.float32), (loss.n_outputs, len(target)))

        auto = auto_settings(loss, target, weights)
        self.n_rounds, self._params = lightgbm_settings(settings, len(target), auto)
        self.learning_rate: float = self._params["learning_rate"]
        self._params["seed"] = int(make_rng(settings.random_state).integers(2**31 - 1))
        self._params["num_class"] = loss.n_outputs
        self._params["max_delta_step"] = 0.0 if loss.link == "identity" else _LONGEST_STEP
        fit = LossOfRows.of(loss, problem, self.center, self.scale)
        seed, most = self._params["seed"], MOST_SMOOTHED_GROUPS * settings.smooth_groups
        self.smoother = Smoother(
            problem, schema, objective, fit.signals(offset), seed, settings.n_jobs, most
        )
        self.hidden: list[int] = []  # the columns that no tree may split on
        self._datasets: dict[bool, Dataset] = {}

    def grower(self, sees_groups: bool) -> backend.Grower:
        sees_groups = sees_groups and bool(self.smoother.small_levels)
        table = self.smoother.table(sees_groups)
        params = self._params | self._constraints.as_params(table.sources)
        params["num_threads"] = self.smoother.n_threads
        if self.hidden:
            params["feature_contri"] = [float(k not in self.hidden) for k in table.sources]
        if sees_groups not in self._datasets:
            self._datasets[sees_groups] = backend.make_dataset(table.X, table.categorical, params)
        return backend.Grower(self._datasets[sees_groups], params)

    def to_booster(
        self,
        text: str,
        trees: list[str],
        raw: np.ndarray,
        sees_groups: bool,
        factors: np.ndarray | float,
        shifts: np.ndarray | float,
    ) -> "Booster":
        """Return a plain model in the user's units, given the trees and their training output."""
        build = partial(self._standalone, text, trees, sees_groups, self.scale * factors)
        intercepts = self.center + self.scale * (self._constant + shifts)

        def output() -> np.ndarray:
            if not self.smoother.small_levels:
                return self.center + self.scale * raw.astype(float)
            return self.output_of(build(intercepts))

        problem = self.problem
        shift = self.objective.loss.final_shift(output, problem.target, problem.weights)
        return build(intercepts + shift)

    def output_of_trees(self, text: str, trees: list[str]) -> np.ndarray:
        booster = self._standalone(text, trees, True, 1.0, 0 * self._constant)
        return backend.raw_output(booster, self.problem.X, self.smoother.n_threads).astype(
            np.float32
        )

    def _standalone(
        self,
        text: str,
        trees: list[str],
        sees_groups: bool,
        scales: np.ndarray | float,
        intercepts: np.ndarray,
    ) -> "Booster":
        encodings = self.smoother.table(sees_groups).encodings
        columns = export.ModelColumns(names=self._names, schema=self._schema, encodings=encodings)
        objective = self.objective.loss.lightgbm_objective
        model = export.standalone(
            text, trees, columns, objective=objective, scales=scales, intercepts=intercepts
        )
        return backend.from_text(model)

    def without_best_predictor_of(self, members: np.ndarray) -> "TreeContext | None":
        """Return a context in which the trees may not split on that column, if there is one."""
        grower = self.grower(sees_groups=True)
        gradient = np.broadcast_to(members.mean() - members, self.start.shape).astype(np.float32)
        for sign in 1, -1:  # since a monotone column can serve only one of them
            grower.grow(sign * gradient, np.ones_like(gradient))
        if not (gains := grower.gains()).any():
            return None
        other = copy(self)
        other.hidden = [*self.hidden, self.smoother.table(sees_groups=True).sources[gains.argmax()]]
        return other

    def output_of(self, booster: "Booster") -> np.ndarray:
        """Predict the training rows, whose small levels training saw only through other rows."""
        own = backend.raw_output(booster, self.problem.X, self.smoother.n_threads)
        return own if self.problem.offset is None else own + self.problem.offset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_datasets": {}}
