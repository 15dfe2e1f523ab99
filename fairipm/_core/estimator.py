"""What all four estimators share: the route from `fit`'s arguments to a trainer, and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from copy import copy, deepcopy
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fairipm._core import Columns, Criterion, MatrixLike
from fairipm._core.docs import documented
from fairipm._core.sklearn import (
    CallbackSupportMixin,
    callback_context,
    callbacks_take_weights,
    has_callbacks,
    with_callbacks,
)
from fairipm._core.state import (
    VersionedEstimator,
    fitted_parameters,
    remember_parameters,
    unchanged_on_failure,
)
from fairipm._core.warnings import warn
from fairipm._data.checks import (
    as_array,
    check_length,
    check_no_times,
    check_number,
    check_option,
    check_values,
    check_weights,
    to_pandas,
)
from fairipm._data.features import Features, split_offset
from fairipm._data.groups import column_position
from fairipm._data.problem import Metadata, Problem, drop_weightless
from fairipm._data.strata import CRITERIA, Strata
from fairipm._data.terms import make_terms
from fairipm._grouping import Grouping, check_grouping, for_subset
from fairipm._measure.binding import bind, coverage_of
from fairipm._measure.comparison import strata_of
from fairipm._measure.rule import Rule
from fairipm._train import Fitted, Objective, Run, Tick, Trainer, progress_bar
from fairipm._train.kernels import KERNELS
from fairipm._train.losses import Loss

# Scores that vary less than this, relative to the target, are as good as constant.
_COLLAPSED = 0.05
_OF_COLUMNS = "offset", "monotonic_cst", "interaction_cst"


class SearchSubset(NamedTuple):
    """Marks a fit on a fold or on the refit rows."""

    n_all_rows: int  # among which a `min_size` counts, so that every part sets the same cells aside
    rule: Rule  # the search's, by whose cut-off its candidates decide


@dataclass(eq=False, repr=False)
class FairEstimator(CallbackSupportMixin, VersionedEstimator, ABC):
    """A subclass joins a task, which reads `y`, to a kind of model, which reads `X`.

    Each part declares and documents its own parameters, and a public class gathers them.

    Parameters
    ----------
    fairness_weight : float, default=1.0
        λ, the weight of the penalty. 0 trains an ordinary model; `FairSearchCV` chooses it.
    grouping : Grouping, default=None
        Which groups are compared. By default, every pair of the columns' intersections.
    kernel : {"energy", "gaussian", "laplacian", "linear"}, default="energy"
        The kernel that defines the distance D. "linear" matches only the groups' means.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    group_labels_ : array, dict of arrays or None
        The sorted groups, as tuples if columns were crossed, and by attribute if there are several.
        None without groups.
    n_features_in_ : int
        The number of columns of `X`.
    feature_names_in_ : array of shape (n_features,)
        Their names, if all are strings.
    """

    __metadata_request__fit = {"sensitive_features": True, "control_features": True}

    fairness_weight: float = 1.0
    _: KW_ONLY
    criterion: Criterion = "statistical_parity"
    grouping: Grouping | None = None
    offset: str | int | None = None
    kernel: str = "energy"
    bandwidth: float = 0.1
    verbose: bool = False

    if TYPE_CHECKING:
        n_features_in_: int
        n_iter_: int
        _offset_column: int | None

    # The task.

    @abstractmethod
    def _loss(self) -> Loss: ...

    def _learn_target(self, y: np.ndarray) -> None:
        """Record what a fresh model must know of `y` before it can encode it."""

    def _learn_cut_off(self, rule: Rule, problem: Problem) -> None:
        """Record how a trained model turns its scores into decisions."""

    @abstractmethod
    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        """Return `y` as numbers: itself, or each label's position in `classes_`."""

    # The model.

    @abstractmethod
    def _read_X(self, X: Any, *, reset: bool) -> Features:
        """Return a numeric array or CSR matrix, and the offset. If `reset`, record the columns."""

    @abstractmethod
    def _make_trainer(self, problem: Problem, subset: SearchSubset | None) -> Trainer: ...

    @abstractmethod
    def _forward(self, X: Any) -> np.ndarray:
        """Return the raw output for a checked `X`, without the offset, of shape (outputs, rows)."""

    @abstractmethod
    def _has_left_the_start(self) -> bool:
        """Tell whether training ran long enough for constant scores to mean something."""

    @documented(Metadata)
    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *,
        sensitive_features: Columns | None = None,
        control_features: Columns | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Train a new model. If this fails or is interrupted, the previous one is kept.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,)

        Returns
        -------
        self
        """
        return self._fit(X, y, Metadata(sensitive_features, control_features, sample_weight), None)

    @with_callbacks
    def _fit(self, X: Any, y: Any, metadata: Metadata, subset: SearchSubset | None) -> Self:
        # The context is opened first because scikit-learn tears it down even after a failure.
        context = callback_context(self)
        with unchanged_on_failure(self):
            problem = self._prepare(X, y, metadata, subset)
            run = self._make_trainer(problem, subset).start([getattr(self, swept_parameter(self))])
            with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
                if context is None:
                    run.advance(run.n_rounds, tick)
                else:
                    self._train_with_callbacks(run, tick, context, X, y, metadata)
            self._adopt(run.fitted(0), problem, subset)
        return self

    def _prepare(self, X: Any, y: Any, metadata: Metadata, subset: SearchSubset | None) -> Problem:
        """Validate everything, and record the parameters, columns, classes, groups and strata."""
        self._begin()
        metadata, (X, y) = drop_weightless(metadata, X=X, y=y)
        X, offset = self._check_X(X, reset=True)
        y = self._check_y(y, X.shape[0])
        weights = check_weights(metadata.sample_weight, len(y))
        self._learn_target(y)
        target = self._encode_target(y)
        self._check_offset(offset, target, weights)
        self._loss().warn_of_extremes(target, weights)
        strata = self._learn_strata(target, weights)
        self.group_labels_: Any = None
        self._coverage, encoded, terms = None, None, []
        if metadata.sensitive_features is not None:
            grouping = for_subset(bind(self).grouping, subset and subset.n_all_rows)
            encoded = metadata.encoded(grouping, len(y))
            self.group_labels_, self._coverage = (
                encoded.group_labels(),
                coverage_of(encoded, weights),
            )
            terms = make_terms(encoded, strata, target, weights)
        elif metadata.control_features is not None:
            raise ValueError("control_features needs sensitive_features: the groups to compare.")
        self._check_has_groups("fit")
        return Problem(
            X=X, offset=offset, target=target, weights=weights, encoded=encoded, terms=terms
        )

    def _begin(self) -> None:
        self._check_params()
        remember_parameters(self)
        self._stated_budget = None  # which only a search sets

    def _learn_strata(self, target: np.ndarray, weights: np.ndarray | None) -> Strata:
        rule = bind(self)
        strata = strata_of(rule, target, weights, rule.classes)
        self._strata = strata.state()
        return strata

    def _objective(self) -> Objective:
        by_loss = bind(self).criterion == "risk_parity"
        return Objective(self._loss(), self.kernel, self.bandwidth, by_loss)

    def _train_with_callbacks(
        self, run: Run, tick: Tick, context: Any, X: Any, y: Any, metadata: Metadata
    ) -> None:
        # A monitor hands all metadata to all its scorers, so only the weights can go that way. Our
        # scorers find the groups on the model that they are shown.
        weights = Metadata(sample_weight=metadata.sample_weight).given() or None
        hook = {"estimator": self, "X": X, "y": y}
        rows = {"_fit_rows": (X, metadata)}
        hook["reconstruction_attributes"] = lambda: run.fitted(0).attributes | rows
        begin, end = (
            hook | {"metadata": weights if callbacks_take_weights(self, name) else None}
            for name in ("on_fit_task_begin", "on_fit_task_end")
        )
        context.max_subtasks = run.n_rounds
        context.call_on_fit_task_begin(**begin)
        for _ in range(run.n_rounds):
            epoch = context.subcontext(task_name="epoch").call_on_fit_task_begin(**begin)
            run.advance(1, tick)
            if epoch.call_on_fit_task_end(**end):
                break
        context.call_on_fit_task_end(**end)

    def _adopt(self, fitted: Fitted, problem: Problem, subset: SearchSubset | None) -> None:
        self.__dict__.update(fitted.attributes)
        self._learn_cut_off(bind(self) if subset is None else subset.rule, problem)
        if subset is None:  # a search checks the user's budget, and not its own
            warn(*fitted.misses)
        self._warn_if_collapsed(Features(problem.X, problem.offset), problem.target)

    def _check_params(self) -> None:
        check_number("fairness_weight", self.fairness_weight)
        check_option("criterion", self.criterion, CRITERIA)
        check_grouping(self.grouping)
        check_option("kernel", self.kernel, KERNELS)
        check_number("bandwidth", self.bandwidth, strict=True)
        if isinstance(self.offset, bool) or not isinstance(self.offset, str | Integral | None):
            raise ValueError(
                "offset must be the name or the position of a column of X, and not the values "
                f"themselves; got a {type(self.offset).__name__}. Add them to X as a column."
            )

    def _raw_output(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._output(self._check_X(X, reset=False))

    def _output(self, features: Features) -> np.ndarray:
        raw = self._forward(features.X)
        return raw if features.offset is None else raw + features.offset

    def _warn_if_collapsed(self, features: Features, target: np.ndarray) -> None:
        if self.group_labels_ is None or not self.fairness_weight or not self._has_left_the_start():
            return
        if hasattr(self, "_binding") and not self._binding["group"]:  # the ordinary model
            return
        rows = np.linspace(0, len(target) - 1, min(len(target), 1000)).astype(int)
        spread = self._loss().relative_spread(self._output(features.take(rows)), target[rows])
        if spread < _COLLAPSED:
            name = swept_parameter(self)
            warn(
                f"With {name}={getattr(self, name)!r} the scores have collapsed: their spread is "
                f"{spread:.1%} of the target's, so the model is nearly constant, and useless; "
                "a threshold may still separate the groups. Ask for less. "
                "If an ordinary model's spread is as small, the features do not predict the target."
            )

    def _check_X(self, X: Any, *, reset: bool) -> Features:
        X, offset = to_pandas(X), fitted_parameters(self)["offset"]
        check_no_times(X)
        if offset is not None and not reset and np.shape(X)[1:] == (self.n_features_in_ - 1,):
            raise ValueError(
                f"X has one column too few. The model was fitted with offset={offset!r}, so it "
                "needs that column to predict too, in the same place."
            )
        if reset and isinstance(X, pd.DataFrame) and pd.api.types.is_integer_dtype(X.columns):
            names_columns = any(getattr(self, name, None) is not None for name in _OF_COLUMNS)
            if names_columns and list(X.columns) != list(range(X.shape[1])):
                raise ValueError(
                    "The columns of X are labelled by numbers that are not their positions, so a "
                    "parameter that names one is ambiguous. Use X.rename(columns=str), and names."
                )
        return self._read_X(X, reset=reset)

    def _split_offset(self, table: Any, *, reset: bool) -> Features:
        """Call this once scikit-learn has recorded, or checked, the columns."""
        key = fitted_parameters(self)["offset"]
        if reset and key is None:
            self._offset_column = None
        elif reset:
            self._offset_column = column_position(self._column_names(), key, "offset", "X")
        return split_offset(table, self._offset_column, key)

    def _column_names(self) -> list[Hashable]:
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _with_offset_column(self, by_feature: np.ndarray, value: float) -> np.ndarray:
        """Make room for the offset, so that the last axis runs over all the columns of `X`."""
        if self._offset_column is None:
            return by_feature
        return np.insert(by_feature, self._offset_column, value, axis=-1)

    def _check_offset(
        self, offset: np.ndarray | None, target: np.ndarray, weights: np.ndarray | None
    ) -> None:
        if offset is None:
            return
        if (loss := self._loss()).n_outputs > 1:
            raise ValueError(
                f"offset is one number a row, so it needs two classes, but y has {loss.n_outputs}. "
                "Pass that column as a feature, with offset=None."
            )
        both_vary = np.ptp(offset) > 0 and np.ptp(target) > 0
        if both_vary and (fault := loss.offset_fault(offset, target, weights)):
            raise ValueError(
                f"The offset {self.offset!r} runs from {offset.min():.3g} to {offset.max():.3g}, "
                f"and {fault}."
            )

    def _check_y(self, y: Any, n_rows: int) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = check_values("y", column_or_1d(as_array(y), warn=True))
        check_length("y", len(y), n_rows)
        return y

    def _check_has_groups(self, method: str) -> None:
        if self.group_labels_ is not None or self.fairness_weight == 0:
            return
        if swept_parameter(self) == "max_unfairness":  # A budget without groups is refused.
            return
        how = f"Call {method}(X, y, sensitive_features=...)"
        if get_config()["enable_metadata_routing"]:
            how += ", with that same name on a pipeline or a search"
        else:
            how += (
                f"; on a pipeline, spell it {type(self).__name__.lower()}__sensitive_features=..., "
                "with the step's name before the underscores"
            )
        message = (
            f"{type(self).__name__} got no sensitive_features, so it has no fairness penalty. "
            f"{how}. Set fairness_weight=0 if no penalty is wanted."
        )
        if self.fairness_weight != 1:  # scikit-learn's checks fit the default with no groups
            raise ValueError(message)
        warn(message)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_iter_")


class Path:
    """An estimator made ready for some rows, so that each further model costs only its training."""

    def __init__(
        self, estimator: Any, X: Any, y: Any, metadata: Metadata, subset: SearchSubset | None
    ) -> None:
        self._template, self._subset, self._trainer = clone(estimator), subset, None
        if has_callbacks(estimator):  # each model needs its own hooks, and may be stopped by them
            self._rows = X, y, metadata
        else:
            self._problem = self._template._prepare(X, y, metadata, subset)
            self._trainer = self._template._make_trainer(self._problem, subset)
        # Whether one call for many values costs much less than a call for each.
        self.stacks = self._trainer is not None and self._trainer.stacks

    def fit(self, values: Sequence[Any]) -> list[Any]:
        """Return a fitted estimator for each value of λ, or each budget if it has one."""
        template, name = self._template, swept_parameter(self._template)
        models = [clone(template).set_params(**{name: value}) for value in values]
        if self._trainer is None:
            return [model._fit(*self._rows, self._subset) for model in models]
        learned = {k: value for k, value in vars(template).items() if k not in vars(models[0])}
        stacks = [models] if self.stacks else [[model] for model in models]
        with progress_bar(type(template).__name__, bool(template.verbose)) as tick:
            for stack in stacks:
                run = self._trainer.start([getattr(model, name) for model in stack])
                run.advance(run.n_rounds, lambda share: tick(share / len(stacks)))
                for index, model in enumerate(stack):
                    vars(model).update(deepcopy(learned))
                    remember_parameters(model)
                    model._adopt(run.fitted(index), self._problem, self._subset)
        return models


def swept_parameter(estimator: object) -> str:
    """Name the parameter that says how fair the model must be."""
    has_budget = getattr(estimator, "max_unfairness", None) is not None
    return "max_unfairness" if has_budget else "fairness_weight"


def raw_scores(model: FairEstimator, X: Any) -> np.ndarray:
    """Return the scores before any link, of shape (outputs, rows), with the offset."""
    return model._raw_output(X)


def offset_column(model: object) -> int | None:
    """Return the position in `X` of a fitted model's offset, if it is ours and has one."""
    return getattr(model, "_offset_column", None)


def offset_alone(model: FairEstimator, X: Any) -> FairEstimator:
    """Return a stand-in that gives this model's mean output on `X`, plus each row's offset."""
    constant, stand_in = model._forward(model._check_X(X, reset=False).X).mean(), copy(model)
    stand_in.__dict__["_forward"] = lambda X: np.full((1, X.shape[0]), constant)
    return stand_in
