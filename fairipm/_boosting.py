"""The fair boosted-tree estimators."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from fairipm._core import Auto, Budget, MatrixLike
from fairipm._core.docs import documented
from fairipm._core.estimator import FairEstimator, SearchSubset
from fairipm._core.tasks import Classifying, Regressing
from fairipm._data.features import Features
from fairipm._data.problem import Problem
from fairipm._data.strata import positive_class
from fairipm._data.table import Schema, as_features, encode, learn
from fairipm._measure.binding import bind
from fairipm._measure.rule import MetricLike, Rule
from fairipm._train import Trainer
from fairipm._train.margins import standard_errors
from fairipm._train.reading import Reader
from fairipm._train.trees import backend
from fairipm._train.trees.budget import BudgetTrainer
from fairipm._train.trees.context import TreeContext
from fairipm._train.trees.forest import PenaltyTrainer
from fairipm._train.trees.settings import (
    Constraints,
    TreeSettings,
    check_tree_settings,
    read_interactions,
    read_monotonic,
)

if TYPE_CHECKING:
    from lightgbm import Booster

Monotonic: TypeAlias = Mapping[str, int] | Mapping[int, int] | ArrayLike | None
Interactions: TypeAlias = (
    Literal["pairwise", "no_interactions"] | Collection[Collection[str | int]] | None
)


@dataclass(eq=False, repr=False, kw_only=True)
class BoostingEstimator(TreeSettings, FairEstimator):
    """What the two boosting estimators share.

    Parameters
    ----------
    max_unfairness : float, dict or None, default=None
        A budget, or `{attribute: budget}`, which replaces λ: state the real rule, such as
        0.2 for four fifths. One fit meets it with a `margin` for new rows, or warns.
    metric : {"kolmogorov", "ratio", "mean"} or fairness scorer, default="kolmogorov"
        What the budget limits. A scorer from `make_fairness_scorer` can add a cut-off.
        An attribute whose budget is infinite is left free.
    margin : float or "auto", default="auto"
        How far inside the budget training aims, in standard errors of each comparison. With "auto"
        the budget holds on new rows about nine times in ten. 0 meets it on the rows given, which
        suits rows that are the whole population, such as a payroll.
    monotonic_cst : dict, array of shape (n_features,) or None, default=None
        1 if the prediction, or the probability of the positive one of two classes, may only rise
        with a column, -1 if it may only fall, and 0 if it is free; a dict names the columns. It
        holds exactly at every λ. A constrained categorical must be ordered, and is used by rank.
    interaction_cst : list of lists, {"pairwise", "no_interactions"} or None, default=None
        The sets of columns, by name or position, that may share a branch. Columns that are not
        listed form one more set.

    Attributes
    ----------
    booster_ : lightgbm.Booster
        A plain LightGBM model that gives the same predictions without fairipm, from
        `booster_input(X)`. It leaves out any offset.
    training_unfairness_ : float
        Under a budget, the metric on the training rows, at the worst attribute that has one.
    binding_ : DataFrame
        Under a budget, a row for each `attribute`, `stratum` and `group` that held the model back:
        the `direction` in which it was moved, and from which cut-off to which, as shares of the
        rows selected (`rate_low`, `rate_high`), and its largest `margin`, in the metric's units.
    feature_importances_ : array of shape (n_features,)
        Each column's share of the gain of all splits.
    loss_curve_, penalty_curve_ : list of float
        The loss and D² (0 under a budget) of the training rows after each round, in rescaled units.
    n_iter_ : int
        The number of rounds that the model has.
    """

    max_unfairness: Budget | None = None
    metric: MetricLike = "kolmogorov"
    margin: float | Auto = "auto"
    monotonic_cst: Monotonic = None
    interaction_cst: Interactions = None

    if TYPE_CHECKING:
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

    def _check_params(self) -> None:
        super()._check_params()
        check_tree_settings(self)
        Rule.of_metric(self.metric)
        standard_errors(self.margin)
        if self.max_unfairness is None and self.margin != "auto":
            raise ValueError(
                "margin says how far inside max_unfairness to aim, but that is None. Pass it too, "
                "or give the margin to FairSearchCV."
            )
        if self.max_unfairness is None and self.metric != "kolmogorov":
            raise ValueError(
                "metric says what max_unfairness limits, but that is None, so the metric would be "
                "ignored. Pass max_unfairness too, or give the metric to FairSearchCV."
            )
        for name in "fairness_weight", "kernel", "bandwidth":
            if self.max_unfairness is not None and getattr(self, name) != getattr(type(self), name):
                raise ValueError(
                    f"max_unfairness replaces the penalty and its {name}, so pass only one of "
                    f"them; got {name}={getattr(self, name)!r}."
                )

    def _read_X(self, X: Any, *, reset: bool) -> Features:
        table = as_features(X)
        validate_data(self, table, reset=reset, skip_check_array=True)
        table, offset = self._split_offset(table, reset=reset)
        if not reset:
            return Features(
                encode(table, Schema.from_state(self._schema), self._feature_names()), offset
            )
        monotonic = read_monotonic(self.monotonic_cst, self._column_names())
        is_feature = [k != self._offset_column for k in range(self.n_features_in_)]
        X, schema = learn(table, monotonic[is_feature], self._feature_names())
        self._schema: dict[str, Any] = schema.state()
        return Features(X, offset)

    def _feature_names(self) -> list[Hashable]:
        return [name for k, name in enumerate(self._column_names()) if k != self._offset_column]

    def _monotonic(self) -> np.ndarray:
        """Return the direction in which each column may move the raw output."""
        return read_monotonic(self.monotonic_cst, self._column_names())

    def _make_trainer(self, problem: Problem, subset: SearchSubset | None) -> Trainer:
        interactions = read_interactions(self.interaction_cst, self._column_names())
        context = TreeContext(
            problem,
            self._objective(),
            TreeSettings(**{each.name: getattr(self, each.name) for each in fields(TreeSettings)}),
            Schema.from_state(self._schema),
            Constraints(self._monotonic(), interactions).without(self._offset_column),
            [name if isinstance(name, str) else f"Column_{name}" for name in self._feature_names()],
        )
        for name in "training_unfairness_", "_binding":  # of an earlier fit
            self.__dict__.pop(name, None)
        if self.max_unfairness is None:
            return PenaltyTrainer(context)
        reader = Reader(problem, self._loss(), bind(self), context.center, context.scale)
        # A search's folds and its refit then aim at the same point.
        share = 1 if subset is None else len(problem.target) / subset.n_all_rows
        return BudgetTrainer(context, reader, standard_errors(self.margin) * share**0.5)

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
            self.booster_: Booster = backend.from_text(state["booster_"])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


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

    def _monotonic(self) -> np.ndarray:
        signs, classes = super()._monotonic(), self.classes_.tolist()
        if not signs.any():
            return signs
        if len(classes) > 2:
            raise ValueError(
                f"monotonic_cst needs two classes, but y has {len(classes)}. Drop the constraint, "
                "or fit one class against the rest."
            )
        # The raw output is the logit of the second class.
        return signs if positive_class(classes, self.pos_label) == 1 else -signs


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
