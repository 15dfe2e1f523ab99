"""What all the models trained on one problem share. Each part is made when first needed."""

from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fairipm._data.checks import make_rng
from fairipm._data.problem import Problem
from fairipm._train import Objective
from fairipm._train.losses import LossOfRows
from fairipm._train.trees import backend, export
from fairipm._train.trees.settings import TreeColumns, TreeSettings, lightgbm_settings
from fairipm._train.trees.smoothing import MOST_SMOOTHED_GROUPS, Smoother

if TYPE_CHECKING:
    from lightgbm import Booster, Dataset

# Under a link, a leaf's hessian can be next to nothing, and its Newton step absurd.
_LONGEST_STEP = 5.0


class TreeContext:
    """Training sees `(raw - center) / scale`, where `raw` is in the user's units."""

    def __init__(
        self, problem: Problem, objective: Objective, settings: TreeSettings, columns: TreeColumns
    ) -> None:
        self.problem, self.objective, self._columns = problem, objective, columns
        loss, weights = objective.loss, problem.loss_weights
        self.center, self.scale = loss.units(problem.target, weights)
        _, target, _ = fit = LossOfRows.of(loss, problem, self.center, self.scale)
        self.target = target.astype(np.float32)
        self.weights = None if weights is None else (weights / weights.mean()).astype(np.float32)
        offset = None if problem.offset is None else problem.offset / self.scale
        self._constant = loss.best_intercept(target, weights, offset)
        start = self._constant[:, None] + (0 if offset is None else offset)
        self.start = np.broadcast_to(start.astype(np.float32), (loss.n_outputs, len(target)))

        self.n_rounds, self._params = lightgbm_settings(settings, loss, target, weights)
        self.learning_rate: float = self._params["learning_rate"]
        self._params["seed"] = int(make_rng(settings.random_state).integers(2**31 - 1))
        self._params["num_class"] = loss.n_outputs
        self._params["max_delta_step"] = 0.0 if loss.link == "identity" else _LONGEST_STEP
        seed, most = self._params["seed"], MOST_SMOOTHED_GROUPS * settings.smooth_groups
        schema, signals = columns.schema, fit.signals(offset)
        self.smoother = Smoother(problem, schema, objective, signals, seed, settings.n_jobs, most)
        self.hidden: list[int] = []  # the columns that no tree may split on
        self._datasets: dict[bool, Dataset] = {}

    def grower(self, sees_groups: bool) -> backend.Grower:
        sees_groups = sees_groups and bool(self.smoother.small_levels)
        table = self.smoother.table(sees_groups)
        params = self._params | self._columns.constraints(table.sources)
        params["num_threads"] = self.smoother.n_threads
        if self.hidden:
            params["feature_contri"] = [float(k not in self.hidden) for k in table.sources]
        if sees_groups not in self._datasets:
            self._datasets[sees_groups] = backend.make_dataset(table.X, table.categorical, params)
        return backend.Grower(self._datasets[sees_groups], params)

    def to_booster(self, header: str, stage: export.Stage, sees_groups: bool) -> "Booster":
        """Return a plain model in the user's units."""
        scales = self.scale * stage.factors
        build = partial(self._standalone, header, stage.trees, sees_groups, scales)
        intercepts = self.center + self.scale * (self._constant + stage.shifts)

        def output() -> np.ndarray:
            if not self.smoother.small_levels:
                return self.center + self.scale * stage.raw.astype(float)
            return self.output_of(build(intercepts))

        return build(intercepts + self.objective.loss.final_shift(output, self.problem))

    def output_of_trees(self, header: str, trees: list[str]) -> np.ndarray:
        booster = self._standalone(header, trees, True, 1.0, 0 * self._constant)
        raw = backend.raw_output(booster, self.problem.X, self.smoother.n_threads)
        return raw.astype(np.float32)

    def _standalone(
        self, header: str, trees: list[str], sees_groups: bool, scales: Any, intercepts: np.ndarray
    ) -> "Booster":
        encodings, loss = self.smoother.table(sees_groups).encodings, self.objective.loss
        served = export.Served(self._columns, encodings, loss.lightgbm_objective)
        return backend.from_text(export.standalone(header, trees, served, scales, intercepts))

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
