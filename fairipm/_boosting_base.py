"""What `FairBoostingClassifier` and `FairBoostingRegressor` share."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from fairipm._base import FairEstimator
from fairipm._data.problem import Problem
from fairipm._trainer import Trainer
from fairipm._trees import backend
from fairipm._trees.constraints import Constraints, read_interactions, read_monotonic
from fairipm._trees.fit import TreeTrainer
from fairipm._trees.settings import Settings
from fairipm._trees.table import Schema, as_features, encode, learn_schema

if TYPE_CHECKING:
    from lightgbm import Booster


class BoostingEstimator(FairEstimator):
    monotonic_cst: Any
    interaction_cst: Any
    n_jobs: int | None

    booster_: "Booster"

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the gain of all splits, in the loss and the penalty together."""
        check_is_fitted(self)
        gains = self.booster_.feature_importance("gain")
        return gains / (gains.sum() or 1)

    def _settings(self) -> Settings:
        return Settings(*(getattr(self, name) for name in Settings._fields))

    def _check_params(self) -> None:
        super()._check_params()
        self._settings().check()

    def _column_names(self) -> list[Hashable]:
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _check_X(self, X: Any, *, reset: bool) -> Any:
        table = as_features(X)
        validate_data(self, table, reset=reset, skip_check_array=True)
        if reset:
            monotonic = read_monotonic(self.monotonic_cst, self._column_names())
            # A plain container, which skops trusts.
            self._schema = learn_schema(table, monotonic)._asdict()
        return encode(table, Schema(**self._schema))

    def _monotonic(self) -> np.ndarray:
        """Return the direction in which each column may move the raw output."""
        return read_monotonic(self.monotonic_cst, self._column_names())

    def _make_trainer(self, problem: Problem) -> Trainer:
        names = self._column_names()
        return TreeTrainer(
            problem,
            self._objective(),
            self._settings(),
            Schema(**self._schema),
            Constraints(self._monotonic(), read_interactions(self.interaction_cst, names)),
            [name if isinstance(name, str) else f"Column_{name}" for name in names],
        )

    def _forward(self, X: Any) -> np.ndarray:
        return backend.raw_output(self.booster_, X, backend.count_threads(self.n_jobs, X))

    def _has_left_the_start(self) -> bool:
        return self.n_iter_ >= 20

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
