"""What all the models trained on one problem share. Each part is made when first needed."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fairipm._data.checks import make_rng
from fairipm._data.problem import Problem
from fairipm._data.table import Schema
from fairipm._train import Objective
from fairipm._train.trees import backend, export
from fairipm._train.trees.settings import (
    Constraints,
    TreeSettings,
    auto_settings,
    lightgbm_settings,
)
from fairipm._train.trees.smoothing import (
    Signal,
    Smoother,
    Table,
    columns_of_small_levels,
    encoded_table,
    group_signals,
)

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
        self.problem, self.objective, self._settings = problem, objective, settings
        self._schema, self._constraints = schema, constraints
        self._names = export.feature_names(names)
        loss, weights = objective.loss, problem.weights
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
        self.small_levels = columns_of_small_levels(problem.X, schema)
        self.hidden: list[int] = []  # the columns that no tree may split on
        self._tables: dict[bool, Table] = {}
        self._datasets: dict[bool, Dataset] = {}
        self._expected: dict[int, np.ndarray | None] = {}

    def grower(self, sees_groups: bool) -> backend.Grower:
        sees_groups = sees_groups and bool(self.small_levels)
        table = self._table(sees_groups)
        params = self._params | self._constraints.as_params(table.sources)
        params["num_threads"] = self._n_threads
        if self.hidden:
            params["feature_contri"] = [float(k not in self.hidden) for k in table.sources]
        if sees_groups not in self._datasets:
            self._datasets[sees_groups] = backend.make_dataset(table.X, table.categorical, params)
        return backend.Grower(self._datasets[sees_groups], params)

    def expected(self, attribute: int) -> np.ndarray | None:
        """Return the rows' expected membership of each group, or None if they are not smoothed."""
        if self._settings.smooth_groups and attribute not in self._expected:
            table = self._table(sees_groups=True)
            smoother = Smoother(
                replace(self.problem, X=table.X),
                table.categorical,
                self.objective.penalise_loss,
                self._n_threads,
                self._params["seed"],
            )
            self._expected[attribute] = smoother.memberships(attribute)
        return self._expected.get(attribute)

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
            if not self.small_levels:
                return self.center + self.scale * raw.astype(float)
            return self.output_of(build(intercepts))

        problem = self.problem
        shift = self.objective.loss.final_shift(output, problem.target, problem.weights)
        return build(intercepts + shift)

    def output_of_trees(self, text: str, trees: list[str]) -> np.ndarray:
        booster = self._standalone(text, trees, True, 1.0, 0 * self._constant)
        return backend.raw_output(booster, self.problem.X, self._n_threads).astype(np.float32)

    def _standalone(
        self,
        text: str,
        trees: list[str],
        sees_groups: bool,
        scales: np.ndarray | float,
        intercepts: np.ndarray,
    ) -> "Booster":
        encodings = self._table(sees_groups).encodings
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
        other.hidden = [*self.hidden, self._table(sees_groups=True).sources[gains.argmax()]]
        return other

    def output_of(self, booster: "Booster") -> np.ndarray:
        """Predict the training rows, whose small levels training saw only through other rows."""
        own = backend.raw_output(booster, self.problem.X, self._n_threads)
        return own if self.problem.offset is None else own + self.problem.offset

    def _table(self, sees_groups: bool) -> Table:
        if sees_groups not in self._tables:
            signals = self._outcome_signals if self.small_levels else []
            if sees_groups and self.small_levels:
                of_groups = (group_signals(terms) for terms in self.problem.terms)
                signals = signals + [signal for each in of_groups for signal in each]
            self._tables[sees_groups] = encoded_table(
                self.problem.X, self._schema, self.small_levels, signals, self._params["seed"]
            )
        return self._tables[sees_groups]

    @cached_property
    def _outcome_signals(self) -> list[Signal]:
        first, second = self.objective.loss.derivatives(self.start.astype(float), self.target)
        weights = 1.0 if self.weights is None else self.weights
        return [Signal(-g * weights, h * weights) for g, h in zip(first, second, strict=True)]

    @property
    def _n_threads(self) -> int:
        # Not stored, since this can be sent to a worker that has fewer cores.
        return backend.count_threads(self._settings.n_jobs, self.problem.X)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_datasets": {}}
