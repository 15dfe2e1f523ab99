"""What `FairBoostingClassifier` and `FairBoostingRegressor` share."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from fairipm._base import FairEstimator, Part
from fairipm._data.offsets import Features
from fairipm._data.problem import Problem
from fairipm._trainer import Trainer
from fairipm._trees import backend, export
from fairipm._trees.budget import BudgetTrainer
from fairipm._trees.constraints import Constraints, named_in, read_interactions, read_monotonic
from fairipm._trees.context import TreeContext
from fairipm._trees.fit import PenaltyTrainer
from fairipm._trees.settings import TreeSettings
from fairipm._trees.table import Schema, as_features, encode, learn
from fairipm._types import Budget, MatrixLike
from fairipm.metrics._scorers import MetricLike, metric_settings

if TYPE_CHECKING:
    from lightgbm import Booster


class BoostingEstimator(FairEstimator):
    monotonic_cst: Any
    interaction_cst: Any
    n_jobs: int | None
    max_unfairness: Budget | None
    metric: MetricLike

    booster_: Booster
    _binding: dict[str, list[Any]]

    def booster_input(self, X: MatrixLike) -> np.ndarray | sparse.csr_matrix:
        """Return the table of numbers that `booster_` takes, for any `X` that the model accepts.

        Categories become their codes, and a missing value or a new category becomes NaN. The
        offset's column is left out: add it to the booster's raw score.
        """
        check_is_fitted(self)
        return backend.as_matrix(self._check_X(X, reset=False).X)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the gain of all splits, in the loss and the penalty together."""
        check_is_fitted(self)
        gains = self.booster_.feature_importance("gain")
        return self._with_offset_column(gains / (gains.sum() or 1), 0.0)

    @property
    def binding_(self) -> pd.DataFrame:
        """Which attributes, groups and cut-offs held the model back. Only under a budget."""
        check_is_fitted(self)
        if not hasattr(self, "_binding"):
            raise AttributeError("binding_ exists only for a model fitted with max_unfairness.")
        return pd.DataFrame(self._binding)

    def _settings(self) -> TreeSettings:
        return TreeSettings(**{name: getattr(self, name) for name in TreeSettings._fields})

    def _check_params(self) -> None:
        super()._check_params()
        self._settings().check()
        metric_settings(self.metric)
        if self.max_unfairness is None and self.metric != "kolmogorov":
            raise ValueError(
                "metric says what max_unfairness limits, but that is None, so the metric would be "
                "ignored. Pass max_unfairness too, or give the metric to FairSearchCV."
            )
        if self.max_unfairness is not None and self.fairness_weight != 1:
            raise ValueError(
                "max_unfairness replaces fairness_weight, so pass only one of them; got "
                f"fairness_weight={self.fairness_weight!r}."
            )

    def _read_X(self, X: Any, *, reset: bool) -> Features:
        table = as_features(X)
        validate_data(self, table, reset=reset, skip_check_array=True)
        table, offset = self._split_offset(table, reset=reset)
        if not reset:
            return Features(encode(table, Schema(**self._schema), self._feature_names()), offset)
        monotonic = read_monotonic(self.monotonic_cst, self._column_names())
        is_feature = [k != self._offset_column for k in range(self.n_features_in_)]
        X, schema = learn(table, monotonic[is_feature], self._feature_names())
        self._schema: dict[str, Any] = vars(schema)  # a plain container, which skops trusts
        return Features(X, offset)

    def _column_keys(self) -> list[Any]:
        return [self.offset, *named_in(self.monotonic_cst, self.interaction_cst)]

    def _feature_names(self) -> list[Hashable]:
        return [name for k, name in enumerate(self._column_names()) if k != self._offset_column]

    def _monotonic(self) -> np.ndarray:
        """Return the direction in which each column may move the raw output."""
        return read_monotonic(self.monotonic_cst, self._column_names())

    def _make_trainer(self, problem: Problem, part: Part | None) -> Trainer:
        interactions = read_interactions(self.interaction_cst, self._column_names())
        context = TreeContext(
            problem,
            self._objective(),
            self._settings(),
            Schema(**self._schema),
            Constraints(self._monotonic(), interactions).without(self._offset_column),
            [name if isinstance(name, str) else f"Column_{name}" for name in self._feature_names()],
        )
        for name in "training_unfairness_", "_binding":  # of an earlier fit
            self.__dict__.pop(name, None)
        if self.max_unfairness is None:
            return PenaltyTrainer(context)
        return BudgetTrainer(context, self._specification())

    def _forward(self, X: Any) -> np.ndarray:
        return backend.raw_output(self.booster_, X, backend.count_threads(self.n_jobs, X))

    def _has_left_the_start(self) -> bool:
        return self.n_iter_ >= 20

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        if version >= 3:
            return state
        state = {"max_unfairness": None, "metric": "kolmogorov", **state}
        if text := state.get("booster_"):
            gaps = {"reads_nan_as_zero": export.reading_nan_as_zero(text)}
            state["_schema"] = vars(Schema(**state["_schema"] | gaps))
            # `loss` may have been changed after the fit, but the trees know their own.
            objective = backend.objective_of(text)
            if "loss" in state and (objective == "regression") != (
                state["loss"] == "squared_error"
            ):
                loss = "squared_error" if objective == "regression" else objective
                state["_trained_as"] = {"loss": loss}
        return super()._migrate(state, version)

    def __getstate__(self) -> dict[str, Any]:
        # As text, a saved model names no class but the estimator's own.
        state = super().__getstate__()
        if "booster_" in state:
            state["booster_"] = backend.to_text(state["booster_"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "booster_" in state:
            self.booster_ = backend.from_text(state["booster_"])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
