"""What all four estimators share: the route from `fit`'s arguments to a trainer, and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import clone
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_is_fitted

from fairipm._data.checks import (
    as_array,
    check_length,
    check_no_times,
    check_number,
    check_option,
    check_values,
    check_weights,
)
from fairipm._data.frames import to_pandas
from fairipm._data.groups import check_numbered_columns, column_position
from fairipm._data.metadata import Metadata, drop_weightless, fit_in_progress
from fairipm._data.offsets import Features, split_offset
from fairipm._data.problem import Problem
from fairipm._data.strata import CRITERIA, Strata
from fairipm._data.terms import make_terms
from fairipm._grouping import Grouping, check_grouping, for_part
from fairipm._objective import Objective
from fairipm._objective.kernels import KERNELS
from fairipm._objective.losses import Loss
from fairipm._progress import progress_bar
from fairipm._sklearn import (
    CallbackSupportMixin,
    callback_context,
    callbacks_take_weights,
    has_callbacks,
    with_callbacks,
)
from fairipm._state import VersionedEstimator, remember_parameters, unchanged_on_failure
from fairipm._trainer import Run, Tick, Trainer
from fairipm._types import Columns, MatrixLike
from fairipm._warnings import warn
from fairipm.metrics._comparison import strata_of
from fairipm.metrics._responses import describe
from fairipm.metrics._scorers import model_settings
from fairipm.metrics._specification import Specification, resolve

# Scores that vary less than this, relative to the target, are as good as constant.
_COLLAPSED = 0.05
# The parameters that predictions, scores and audits depend on. A fit keeps its own copy of them.
_REMEMBERED = (
    *("criterion", "grouping", "n_strata", "pos_label"),
    *("loss", "power", "offset", "max_unfairness", "metric"),
)


def attribute_name(name: str) -> str:
    """Of a trainer's fitted values, only those that end in an underscore are public."""
    return name if name.endswith("_") else f"_{name}"


def as_attributes(fitted: dict[str, Any]) -> dict[str, Any]:
    return {attribute_name(name): value for name, value in fitted.items()}


class Path(NamedTuple):
    """An estimator made ready for some data, so that each further model costs only its training."""

    # Takes values of λ, or budgets if the estimator has one, and returns an estimator for each.
    fit: Callable[[Sequence[Any]], list[Any]]
    stacks: bool  # whether one call for many values costs much less than a call for each


class Part(NamedTuple):
    """Says that the rows are some of a search's."""

    n_all_rows: int  # among which a `min_size` counts, so that every part sets the same cells aside
    is_fold: bool  # the models will be measured, and not kept


@dataclass
class _Kept:
    model: FairEstimator
    X: Any = None
    output: np.ndarray = field(default_factory=lambda: np.zeros(0))


_kept: ContextVar[_Kept | None] = ContextVar("kept_output", default=None)


@contextmanager
def last_output_kept(model: FairEstimator) -> Iterator[None]:
    """Let a score, a loss and an unfairness of the very same `X` share one prediction."""
    token = _kept.set(_Kept(model))
    try:
        yield
    finally:
        _kept.reset(token)


def raw_output(model: FairEstimator, X: Any) -> np.ndarray:
    """Return the scores before any link, of shape (outputs, rows), with the offset."""
    return model._raw_output(X)


def offset_column(model: object) -> int | None:
    """Return the position in `X` of a fitted model's offset, if it is ours and has one."""
    return getattr(model, "_offset_column", None)


class FairEstimator(CallbackSupportMixin, VersionedEstimator, ABC):
    """A subclass joins a task, which reads `y`, to a kind of model, which reads `X`."""

    __metadata_request__fit = {"sensitive_features": True, "control_features": True}

    fairness_weight: float
    criterion: str
    grouping: Grouping | None
    kernel: str
    bandwidth: float
    offset: str | int | None
    verbose: bool

    group_labels_: Any
    n_features_in_: int
    n_iter_: int
    _trained_as: dict[str, Any]
    _offset_column: int | None

    # The task.

    @abstractmethod
    def _loss(self) -> Loss: ...

    def _learn_target(self, y: np.ndarray) -> None:
        """Record what a fresh model must know of `y` before it can encode it."""

    @abstractmethod
    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        """Return `y` as numbers: itself, or each label's position in `classes_`."""

    # The model.

    @abstractmethod
    def _read_X(self, X: Any, *, reset: bool) -> Features:
        """Return a numeric array or CSR matrix, and the offset. If `reset`, record the columns."""

    @abstractmethod
    def _make_trainer(self, problem: Problem, part: Part | None) -> Trainer: ...

    @abstractmethod
    def _forward(self, X: Any) -> np.ndarray:
        """Return the raw output for a checked `X`, without the offset, of shape (outputs, rows)."""

    @abstractmethod
    def _has_left_the_start(self) -> bool:
        """Tell whether training ran long enough for constant scores to mean something."""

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
        sensitive_features : array or data frame of shape (n_samples,) or (n_samples, n_columns)
            Each row's group. Several columns mean their intersections, unless `grouping` says
            otherwise. Without it there is no penalty.
        control_features : array or data frame, default=None
            A legitimate factor, such as occupation. Groups are then compared only within each of
            its levels, and the levels may differ from each other. Several columns are crossed.
        sample_weight : array of shape (n_samples,), default=None
            Weighs rows in the loss and in the groups' distributions alike. Only ratios matter.

        Returns
        -------
        self
        """
        metadata = Metadata(
            sensitive_features=sensitive_features,
            control_features=control_features,
            sample_weight=sample_weight,
        )
        return self._fit(X, y, metadata, None)

    @with_callbacks
    def _fit(self, X: Any, y: Any, metadata: Metadata, part: Part | None) -> Self:
        # The context is opened first because scikit-learn tears it down even after a failure.
        context = callback_context(self)
        with unchanged_on_failure(self):
            problem = self._prepare(X, y, metadata, part)
            self._check_has_groups("fit")
            run = self._make_trainer(problem, part).start([getattr(self, self._swept)])
            with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
                if context is None:
                    run.advance(run.n_rounds, tick)
                else:
                    self._train_with_callbacks(run, tick, context, X, y, metadata)
            self.__dict__.update(as_attributes(run.fitted(0)))
            self._warn_if_collapsed(Features(problem.X, problem.offset), problem.target)
        return self

    @property
    def _swept(self) -> str:
        """The parameter that says how fair the model must be."""
        has_budget = getattr(self, "max_unfairness", None) is not None
        return "max_unfairness" if has_budget else "fairness_weight"

    def __fair_settings__(self) -> dict[str, Any]:
        """Return what the model was fitted for or, before any fit, what it will be."""
        return self._trained_as if hasattr(self, "_trained_as") else self._current_settings()

    def _current_settings(self) -> dict[str, Any]:
        return {name: deepcopy(getattr(self, name)) for name in _REMEMBERED if hasattr(self, name)}

    def _specification(self) -> Specification:
        return resolve(describe(self), *model_settings(self))

    def __fair_path__(self, X: Any, y: Any, metadata: Metadata, part: Part | None = None) -> Path:
        """Do the work that all the path's models share, leaving this estimator unchanged."""
        template = clone(self)
        if has_callbacks(self):  # each model needs its own hooks, and may be stopped on its own
            return Path(partial(template._fit_each, X, y, metadata, part), False)
        problem = template._prepare(X, y, metadata, part)
        trainer = template._make_trainer(problem, part)
        return Path(partial(template._fit_path, problem, trainer), trainer.stacks)

    def _fit_each(
        self, X: Any, y: Any, metadata: Metadata, part: Part | None, values: Sequence[Any]
    ) -> list[Self]:
        models = (clone(self).set_params(**{self._swept: value}) for value in values)
        return [model._fit(X, y, metadata, part) for model in models]

    def _fit_path(self, problem: Problem, trainer: Trainer, values: Sequence[Any]) -> list[Self]:
        stacks = [values] if trainer.stacks else [[value] for value in values]
        unfitted, models = vars(clone(self)), []
        set_up = {name: value for name, value in vars(self).items() if name not in unfitted}
        with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
            for stack in stacks:
                run = trainer.start(stack)
                run.advance(run.n_rounds, lambda share: tick(share / len(stacks)))
                for index, value in enumerate(stack):
                    model = clone(self).set_params(**{self._swept: value})
                    vars(model).update(deepcopy(set_up), **as_attributes(run.fitted(index)))
                    model._remember_own_value()
                    models.append(model)
        for model in models:
            model._check_has_groups("fit")
            model._warn_if_collapsed(Features(problem.X, problem.offset), problem.target)
        return models

    def _remember_own_value(self) -> None:
        """A path's model shares the template's record, but for its own λ or budget."""
        self._trained_as |= self._current_settings()
        remember_parameters(self)

    def _prepare(self, X: Any, y: Any, metadata: Metadata, part: Part | None) -> Problem:
        """Validate everything, and record the parameters, columns, classes, groups and strata."""
        self._check_params()
        self._trained_as = self._current_settings()
        remember_parameters(self)
        metadata, (X, y) = drop_weightless(metadata, X=X, y=y)
        X, offset = self._check_X(X, reset=True)
        y = self._check_y(y, X.shape[0])
        weights = check_weights(metadata.sample_weight, len(y))
        self._learn_target(y)
        target = self._encode_target(y)
        self._check_offset(offset, target, weights)
        self._loss().warn_of_extremes(target, weights)
        strata = self._learn_strata(target, weights)
        self.group_labels_, encoded, terms = None, None, []
        if metadata.sensitive_features is not None:
            grouping = check_grouping(self._specification().grouping)
            encoded = metadata.encoded(for_part(grouping, part and part.n_all_rows), len(y))
            self.group_labels_ = encoded.group_labels()
            terms = make_terms(encoded, strata, target, weights)
        elif metadata.control_features is not None:
            raise ValueError("control_features needs sensitive_features: the groups to compare.")
        return Problem(
            X=X, offset=offset, target=target, weights=weights, encoded=encoded, terms=terms
        )

    def _learn_strata(self, target: np.ndarray, weights: np.ndarray | None) -> Strata:
        specification = self._specification()
        strata = strata_of(specification, target, weights, specification.classes)
        self._strata = strata._asdict()  # a plain container, which skops trusts
        return strata

    def _check_X(self, X: Any, *, reset: bool) -> Features:
        X, offset = to_pandas(X), self._trained_as["offset"]
        check_no_times(X)
        if offset is not None and not reset and np.shape(X)[1:] == (self.n_features_in_ - 1,):
            raise ValueError(
                f"X has one column too few. The model was fitted with offset={offset!r}, so it "
                "needs that column to predict too, in the same place."
            )
        if reset and isinstance(X, pd.DataFrame):
            check_numbered_columns(list(X.columns), self._column_keys())
        return self._read_X(X, reset=reset)

    def _column_keys(self) -> list[Any]:
        """Return every name or position by which a parameter means a column of `X`."""
        return [self.offset]

    def _split_offset(self, table: Any, *, reset: bool) -> Features:
        """Call this once scikit-learn has recorded, or checked, the columns."""
        key = self._trained_as["offset"]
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

    def _train_with_callbacks(
        self, run: Run, tick: Tick, context: Any, X: Any, y: Any, metadata: Metadata
    ) -> None:
        # A monitor hands all metadata to all its scorers, so only the weights can go that way.
        weights = Metadata(sample_weight=metadata.sample_weight).given() or None
        hook = {"estimator": self, "X": X, "y": y}
        hook["reconstruction_attributes"] = lambda: as_attributes(run.fitted(0))
        begin, end = (
            hook | {"metadata": weights if callbacks_take_weights(self, name) else None}
            for name in ("on_fit_task_begin", "on_fit_task_end")
        )
        context.max_subtasks = run.n_rounds
        with fit_in_progress(X, metadata):
            context.call_on_fit_task_begin(**begin)
            for _ in range(run.n_rounds):
                epoch = context.subcontext(task_name="epoch").call_on_fit_task_begin(**begin)
                run.advance(1, tick)
                if epoch.call_on_fit_task_end(**end):
                    break
            context.call_on_fit_task_end(**end)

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

    def _check_y(self, y: Any, n_rows: int) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = check_values("y", column_or_1d(as_array(y), warn=True))
        check_length("y", len(y), n_rows)
        return y

    def _objective(self) -> Objective:
        by_loss = self._specification().criterion == "risk_parity"
        return Objective(self._loss(), self.kernel, self.bandwidth, by_loss)

    def _raw_output(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        kept = _kept.get()
        if kept is None or kept.model is not self:
            return self._output(self._check_X(X, reset=False))
        if kept.X is not X:
            kept.X, kept.output = X, self._output(self._check_X(X, reset=False))
        return kept.output.copy()

    def __offset_alone__(self, X: Any) -> Self:
        """Return a stand-in that gives this model's mean output on `X`, plus each row's offset."""
        constant = self._forward(self._check_X(X, reset=False).X).mean()
        model = copy(self)
        model.__dict__["_forward"] = lambda X: np.full((1, X.shape[0]), constant)
        return model

    def _output(self, features: Features) -> np.ndarray:
        raw = self._forward(features.X)
        return raw if features.offset is None else raw + features.offset

    def _check_has_groups(self, method: str) -> None:
        if self.group_labels_ is not None or self.fairness_weight == 0:
            return
        if self._swept == "max_unfairness":  # A budget without groups is refused.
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

    def _warn_if_collapsed(self, features: Features, target: np.ndarray) -> None:
        if (
            self.group_labels_ is None
            or self.fairness_weight == 0
            or not self._has_left_the_start()
        ):
            return
        rows = np.linspace(0, len(target) - 1, min(len(target), 1000)).astype(int)
        spread = self._loss().relative_spread(self._output(features.take(rows)), target[rows])
        if spread < _COLLAPSED and self._swept == "fairness_weight":
            warn(
                f"With fairness_weight={self.fairness_weight:g} the scores have collapsed: their "
                f"spread is {spread:.1%} of the target's, so the model is nearly constant, and "
                "fair only because it is useless; a threshold may still separate the groups. Lower "
                "fairness_weight. If the spread stays this small at 0, the features do not predict "
                "the target."
            )
        elif spread < _COLLAPSED:
            warn(
                f"Under this budget the scores have collapsed: their spread is {spread:.1%} of the "
                "target's. Raise max_unfairness, or check that the features predict the target."
            )

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        if version >= 3:
            return state
        state = {"grouping": None, "offset": None, **state}
        if "n_iter_" in state:
            current = {name: state[name] for name in _REMEMBERED if name in state}
            state |= {
                "_trained_as": current | state.get("_trained_as", {}),
                "_offset_column": None,
                "_parameters": None,
            }
        return state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_iter_")
