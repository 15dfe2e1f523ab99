"""The fair boosted-tree estimators."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from fairipm._core import MatrixLike
from fairipm._core.docs import documented
from fairipm._core.warnings import warn
from fairipm._data.features import Features
from fairipm._data.problem import Problem
from fairipm._data.table import Schema
from fairipm._estimators.base import FairEstimator, SearchSubset
from fairipm._estimators.tasks import Classifying, Regressing
from fairipm._input.containers import to_pandas
from fairipm._input.labels import plain
from fairipm._train import Trainer
from fairipm._train.trees import backend
from fairipm._train.trees.budget import TreeBudgetTrainer
from fairipm._train.trees.context import TreeContext
from fairipm._train.trees.forest import PenaltyTrainer
from fairipm._train.trees.settings import (
    TreeColumns,
    TreeSettings,
    read_interactions,
    tree_settings,
)

if TYPE_CHECKING:
    from lightgbm import Booster

Interactions: TypeAlias = (
    Literal["pairwise", "no_interactions"] | Collection[Collection[str | int]] | None
)
# Before this many rounds, nearly constant scores may only mean that training has hardly begun.
_FEWEST_ROUNDS_TO_JUDGE = 20


@dataclass(eq=False, repr=False, kw_only=True)
class BoostingEstimator(TreeSettings, FairEstimator):
    """What the two boosting estimators share.

    Parameters
    ----------
    interaction_cst : list of lists, {"pairwise", "no_interactions"} or None, default=None
        The sets of columns, by name or position, that may share a branch. Columns that are not
        listed form one more set.

    Attributes
    ----------
    booster_ : lightgbm.Booster
        A plain LightGBM model that gives the same predictions without fairipm, from
        `booster_input(X)`. It leaves out any offset.
    feature_importances_ : array of shape (n_features,)
        Each column's share of the gain of all splits.
    loss_curve_, penalty_curve_ : list of float
        The loss and D² (0 under a budget) of the training rows after each round, in rescaled units.
    n_iter_ : int
        The number of rounds for which the model was trained. Under a budget, `booster_` leaves out
        those that ended with no weight.
    """

    interaction_cst: Interactions = None

    _has_levels = False

    def booster_input(self, X: MatrixLike) -> np.ndarray | sparse.csr_matrix:
        """Return the table of numbers that `booster_` takes, for any `X` that the model accepts.

        Categories become their codes, and a missing value, a special value or a new category
        becomes NaN. Any offset is left out: add it to the booster's raw score.
        """
        check_is_fitted(self)
        return backend.as_matrix(self._read_X(X).X)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the gain of all splits, in the loss and the penalty together."""
        check_is_fitted(self)
        gains = self.booster_.feature_importance("gain")
        return self._with_offset_column(gains / (gains.sum() or 1), 0.0)

    def _check_params(self) -> None:
        super()._check_params()
        tree_settings(self.__dict__)  # refuses an invalid setting

    def _learn_X(self, X: Any) -> Features:
        features = super()._learn_X(X)
        table = to_pandas(X)
        for name, labels in zip(self._feature_names(), self._schema["categories"], strict=True):
            if labels is not None and isinstance(table, pd.DataFrame):
                _warn_if_unstorable(name, table.iloc[:, self._column_names().index(name)])
        return features

    def _make_trainer(self, problem: Problem, subset: SearchSubset | None) -> Trainer:
        sets = read_interactions(self.interaction_cst, self._column_names(), self._offset_column)
        schema = Schema.from_state(self._schema)
        columns = TreeColumns(self._feature_names(), schema, self._monotonic(), sets)
        context = TreeContext(problem, self._objective(), tree_settings(self.__dict__), columns)
        if self.max_unfairness is None:
            return PenaltyTrainer(context)
        reader, margin = self._reader_and_margin(problem, subset, context.center, context.scale)
        return TreeBudgetTrainer(context, reader, margin)

    def _contributions(self, X: Any) -> np.ndarray:
        return backend.shap_values(self.booster_, X, backend.count_threads(self.n_jobs, X))

    def _forward(self, X: Any) -> np.ndarray:
        return backend.raw_output(self.booster_, X, backend.count_threads(self.n_jobs, X))

    def _has_left_the_start(self) -> bool:
        return self.n_iter_ >= _FEWEST_ROUNDS_TO_JUDGE

    def __getstate__(self) -> dict[str, Any]:
        # As text, a saved model names no class but the estimator's own.
        state = super().__getstate__()
        if "booster_" in state:
            state["booster_"] = backend.to_text(state["booster_"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "booster_" in state:
            self.booster_: Booster = backend.from_text(state["booster_"])


def _warn_if_unstorable(name: Hashable, column: pd.Series) -> None:
    """Warn of a column whose categories a LightGBM model cannot store as they are."""
    labels = column.dropna().drop_duplicates().tolist()
    changed = [label for label in labels if isinstance(label, tuple) or plain(label) != label]
    if changed:
        warn(
            f"The column {name!r} of X holds labels such as {changed[0]!r}, which a LightGBM model "
            "cannot store, so booster_ would read them as missing. Give it model.booster_input(X), "
            "for SHAP too, or convert the labels to text. The estimator itself reads them rightly."
        )


@documented()
@dataclass(eq=False, repr=False)
class FairBoostingClassifier(Classifying, BoostingEstimator):
    """Boosted trees whose probabilities have the same distribution in every group.

    It minimises `cross-entropy + λ D²`, where D is a kernel distance between the groups'
    distributions, so it is fair at every threshold. Predicting needs no sensitive attribute.

    `X` may be a raw table, with text, categoricals and missing values. A category that `fit` did
    not see counts as missing.

    See Also
    --------
    FairBoostingRegressor : The same for numbers, counts and amounts.
    FairClassifier : A linear model or MLP under the same penalty.
    FairSearchCV : Makes a budget hold on new rows.

    Examples
    --------
    >>> from fairipm.datasets import make_hiring
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> model = FairBoostingClassifier(10, monotonic_cst=[1, 0], random_state=0)
    >>> model.fit(X, y > 0.5, sensitive_features=group).predict([[0.1, 1], [0.9, 1]])
    array([False,  True])
    """


@documented()
@dataclass(eq=False, repr=False)
class FairBoostingRegressor(Regressing, BoostingEstimator):
    """Boosted trees whose predictions have the same distribution in every group.

    It minimises `mean loss + λ D²`, where D is a kernel distance between the groups'
    distributions. The target is rescaled internally, so λ suits any units. Predicting needs no
    sensitive attribute.

    `X` may be a raw table, with text, categoricals and missing values. A category that `fit` did
    not see counts as missing.

    See Also
    --------
    FairBoostingClassifier : The same for labels.
    FairRegressor : A linear model or MLP under the same penalty.
    FairSearchCV : Makes a budget hold on new rows.

    Examples
    --------
    >>> from fairipm.datasets import make_hiring
    >>> from fairipm.metrics import kolmogorov_unfairness
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> model = FairBoostingRegressor(10, random_state=0).fit(X, y, sensitive_features=group)
    >>> kolmogorov_unfairness(y, model.predict(X), sensitive_features=group) < 0.1
    True
    """
