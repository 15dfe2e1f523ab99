"""What all the models trained on one problem share. Costly things are made when first needed."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fairipm._data.problem import Problem
from fairipm._input.parameters import make_rng
from fairipm._objective.losses import LossOfRows
from fairipm._train import Objective
from fairipm._train.trees import backend, export
from fairipm._train.trees.levels import Table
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
        self.problem = problem
        self.objective = objective
        self.columns = columns
        loss = objective.loss
        weights = problem.loss_weights
        self.center, self.scale = loss.units(problem.target, weights)
        fit = LossOfRows.of(loss, problem, self.center, self.scale)
        self.target = fit.target.astype(np.float32)
        self.weights = None if weights is None else (weights / weights.mean()).astype(np.float32)
        offset = None if problem.offset is None else problem.offset / self.scale
        self._constant = loss.best_intercept(fit.target, weights, offset)
        start = self._constant[:, None] + (0 if offset is None else offset)
        self.start = np.broadcast_to(start.astype(np.float32), (loss.n_outputs, len(fit.target)))

        self.n_rounds, self._params = lightgbm_settings(settings, loss, fit.target, weights)
        seed = int(make_rng(settings.random_state).integers(2**31 - 1))
        self._params["seed"] = seed
        self._params["data_random_seed"] = 0  # or the bins of large data would follow the seed
        self._params["num_class"] = loss.n_outputs
        self._params["max_delta_step"] = 0.0 if loss.link == "identity" else _LONGEST_STEP

        most_groups = MOST_SMOOTHED_GROUPS if settings.smooth_groups else 0
        signals = fit.signals(offset)
        self.smoother = Smoother(
            problem, columns.schema, objective, signals, seed, settings.n_jobs, most_groups
        )
        self._datasets: dict[bool, Dataset] = {}

    def params_for(self, table: Table, run: int = 0) -> backend.Params:
        """Return LightGBM's parameters for these columns.

        Each run has a seed of its own, so that it draws other columns under `max_features`.
        """
        own = {"num_threads": self.smoother.n_threads, "seed": self._params["seed"] ^ run}
        return self._params | self.columns.constraints(table.sources) | own

    def dataset(self, table: Table) -> "Dataset":
        return backend.make_dataset(table.X, table.categorical, self.params_for(table))

    def shared_dataset(self, sees_groups: bool) -> "Dataset":
        """Return the data set of all the rows, which is binned only once."""
        if not self.smoother.small_levels:  # only their encodings show the groups
            sees_groups = False
        if sees_groups not in self._datasets:
            self._datasets[sees_groups] = self.dataset(self.smoother.table(sees_groups))
        return self._datasets[sees_groups]

    def attributes(
        self, header: str, stage: export.Stage, encodings: dict[int, export.Encoding]
    ) -> dict[str, Any]:
        """Return the fitted attributes, with a plain LightGBM model in the user's units."""
        loss = self.objective.loss
        served = export.Served(self.columns, encodings, loss.lightgbm_objective)
        intercepts = self.center + self.scale * (self._constant + stage.shifts)

        def build(intercepts: np.ndarray) -> "Booster":
            scales = self.scale * stage.factors
            text = export.standalone(header, stage.trees, served, scales, intercepts)
            return backend.from_text(text)

        def output() -> np.ndarray:
            if not encodings:
                return self.center + self.scale * stage.raw.astype(float)
            return self.output_of(build(intercepts))

        return {
            "booster_": build(intercepts + loss.final_shift(output, self.problem)),
            "loss_curve_": list(stage.losses),
            "penalty_curve_": list(stage.penalties),
            "n_iter_": len(stage.losses),
        }

    def output_of(self, booster: "Booster") -> np.ndarray:
        """Predict the training rows, whose small levels training saw only through other rows."""
        own = backend.raw_output(booster, self.problem.X, self.smoother.n_threads)
        return own if self.problem.offset is None else own + self.problem.offset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_datasets": {}}  # LightGBM's data sets cannot be pickled
