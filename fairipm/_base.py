"""What all four estimators share: the route from `fit`'s arguments to a trainer, and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import clone
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_is_fitted

from fairipm._data.checks import (
    as_array,
    check_alignment,
    check_length,
    check_number,
    check_option,
    check_values,
)
from fairipm._data.problem import Metadata, Problem, fit_in_progress, read_metadata
from fairipm._data.strata import CRITERIA, Strata
from fairipm._data.terms import make_terms
from fairipm._grouping import Grouping, check_grouping
from fairipm._objective import Objective
from fairipm._objective.kernels import KERNELS
from fairipm._objective.losses import Loss
from fairipm._progress import progress_bar
from fairipm._sklearn import CallbackSupportMixin, callback_context, has_callbacks, with_callbacks
from fairipm._state import VersionedEstimator, unchanged_on_failure
from fairipm._trainer import Run, Tick, Trainer
from fairipm._types import Columns, MatrixLike
from fairipm._warnings import warn

# Scores that vary less than this, relative to the target, are as good as constant.
_COLLAPSED = 0.05


def attribute_name(name: str) -> str:
    """Of a trainer's fitted values, only those that end in an underscore are public."""
    return name if name.endswith("_") else f"_{name}"


def as_attributes(fitted: dict[str, Any]) -> dict[str, Any]:
    return {attribute_name(name): value for name, value in fitted.items()}


class Path(NamedTuple):
    """An estimator made ready for some data, so that each further λ costs only its training."""

    fit: Callable[[Sequence[float]], list[Any]]  # returns an independent estimator for each λ
    stacks: bool  # whether one call for many values costs much less than a call for each


class FairEstimator(CallbackSupportMixin, VersionedEstimator, ABC):
    """A subclass joins a task, which reads `y`, to a kind of model, which reads `X`."""

    __metadata_request__fit = {"sensitive_features": True, "control_features": True}

    fairness_weight: float
    criterion: str
    grouping: Grouping | None
    kernel: str
    bandwidth: float
    verbose: bool

    group_labels_: Any
    n_features_in_: int
    n_iter_: int

    # The task.

    @abstractmethod
    def _loss(self) -> Loss: ...

    def _learn_target(self, y: np.ndarray) -> None:
        """Record what a fresh model must know of `y` before it can encode it."""

    @abstractmethod
    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        """Return `y` as numbers: itself, or each label's position in `classes_`."""

    @abstractmethod
    def _make_strata(self, target: np.ndarray, weights: np.ndarray | None) -> Strata: ...

    # The model.

    @abstractmethod
    def _check_X(self, X: Any, *, reset: bool) -> Any:
        """Return a numeric array or CSR matrix. If `reset`, record its columns."""

    @abstractmethod
    def _make_trainer(self, problem: Problem) -> Trainer: ...

    @abstractmethod
    def _forward(self, X: Any) -> np.ndarray:
        """Return the raw output for a checked `X`, of shape (outputs, rows)."""

    @abstractmethod
    def _has_left_the_start(self) -> bool:
        """Tell whether training ran long enough for constant scores to mean something."""

    @with_callbacks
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
        # The context is opened first because scikit-learn tears it down even after a failure.
        context = callback_context(self)
        metadata = Metadata(sensitive_features, control_features, sample_weight)
        with unchanged_on_failure(self):
            problem = self._prepare(X, y, metadata)
            self._warn_if_no_groups("fit", self.fairness_weight)
            run = self._make_trainer(problem).start([self.fairness_weight])
            with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
                if context is None:
                    run.advance(run.n_rounds, tick)
                else:
                    self._train_with_callbacks(run, tick, context, X, y, metadata)
            self.__dict__.update(as_attributes(run.fitted(0)))
            self._warn_if_collapsed(problem.X, problem.target)
        return self

    def __fair_path__(self, X: Any, y: Any, metadata: Metadata) -> Path:
        """Do the work that all values of λ share, leaving this estimator unchanged."""
        template = clone(self)
        if has_callbacks(self):  # each model needs its own hooks, and may be stopped on its own
            return Path(partial(template._fit_each, X, y, metadata), False)
        problem = template._prepare(X, y, metadata)
        trainer = template._make_trainer(problem)
        return Path(partial(template._fit_path, problem, trainer), trainer.stacks)

    def _fit_each(
        self, X: Any, y: Any, metadata: Metadata, fairness_weights: Sequence[float]
    ) -> list[Self]:
        models = (clone(self).set_params(fairness_weight=value) for value in fairness_weights)
        return [model.fit(X, y, **metadata.given()) for model in models]

    def _fit_path(
        self, problem: Problem, trainer: Trainer, fairness_weights: Sequence[float]
    ) -> list[Self]:
        self._warn_if_no_groups("fit", max(fairness_weights))
        stacks = [fairness_weights] if trainer.stacks else [[value] for value in fairness_weights]
        unfitted, models = vars(clone(self)), []
        set_up = {name: value for name, value in vars(self).items() if name not in unfitted}
        with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
            for stack in stacks:
                run = trainer.start(stack)
                run.advance(run.n_rounds, lambda share: tick(share / len(stacks)))
                for index, value in enumerate(stack):
                    models.append(clone(self).set_params(fairness_weight=value))
                    vars(models[-1]).update(deepcopy(set_up), **as_attributes(run.fitted(index)))
        for model in models:
            model._warn_if_collapsed(problem.X, problem.target)
        return models

    def _prepare(self, X: Any, y: Any, metadata: Metadata) -> Problem:
        """Validate everything, and record the columns, classes, groups and strata."""
        self._check_params()
        check_alignment(X=X, y=y, **metadata.given())
        X = self._check_X(X, reset=True)
        y = self._check_y(y, X.shape[0])
        counted = read_metadata(metadata, self.grouping, len(y))
        X, y, (_, people, weights) = counted.of(X), counted.of(y), counted
        self._learn_target(y)
        target = self._encode_target(y)
        strata = self._make_strata(target, weights)
        self._strata = strata._asdict()  # a plain container, which skops trusts
        self.group_labels_ = people and people.group_labels()
        terms = make_terms(people, strata, target, weights) if people else []
        return Problem(X, target, weights, terms)

    def _train_with_callbacks(
        self, run: Run, tick: Tick, context: Any, X: Any, y: Any, metadata: Metadata
    ) -> None:
        # A monitor hands all metadata to all its scorers, so only the weights can go that way.
        weights = Metadata(sample_weight=metadata.sample_weight).given() or None
        hook = {"estimator": self, "X": X, "y": y, "metadata": weights}
        hook["reconstruction_attributes"] = lambda: as_attributes(run.fitted(0))
        context.max_subtasks = run.n_rounds
        with fit_in_progress(X, metadata):
            context.call_on_fit_task_begin(**hook)
            for _ in range(run.n_rounds):
                epoch = context.subcontext(task_name="epoch").call_on_fit_task_begin(**hook)
                run.advance(1, tick)
                if epoch.call_on_fit_task_end(**hook):
                    break
            context.call_on_fit_task_end(**hook)

    def _check_params(self) -> None:
        check_number("fairness_weight", self.fairness_weight)
        check_option("criterion", self.criterion, CRITERIA)
        check_grouping(self.grouping)
        check_option("kernel", self.kernel, KERNELS)
        check_number("bandwidth", self.bandwidth, strict=True)

    def _check_y(self, y: Any, n_rows: int) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = check_values("y", column_or_1d(as_array(y), warn=True))
        check_length("y", len(y), n_rows)
        return y

    def _objective(self) -> Objective:
        return Objective(self._loss(), self.kernel, self.bandwidth, self.criterion == "risk_parity")

    def _raw_output(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._forward(self._check_X(X, reset=False))

    def _warn_if_no_groups(self, method: str, fairness_weight: float) -> None:
        if self.group_labels_ is not None or fairness_weight == 0:
            return
        how = f"Call {method}(X, y, sensitive_features=...)"
        if get_config()["enable_metadata_routing"]:
            how += ", with that same name on a pipeline or a search"
        else:
            how += (
                f"; on a pipeline, spell it {type(self).__name__.lower()}__sensitive_features=..., "
                "with the step's name before the underscores"
            )
        warn(
            f"{type(self).__name__} got no sensitive_features, so it trains with no fairness "
            f"penalty. {how}. Set fairness_weight=0 if no penalty is wanted."
        )

    def _warn_if_collapsed(self, X: Any, target: np.ndarray) -> None:
        if (
            self.group_labels_ is None
            or self.fairness_weight == 0
            or not self._has_left_the_start()
        ):
            return
        rows = np.linspace(0, len(target) - 1, min(len(target), 2000)).astype(int)
        spread = self._loss().relative_spread(self._forward(X[rows]), target[rows])
        if spread < _COLLAPSED:
            warn(
                f"With fairness_weight={self.fairness_weight:g} the scores have collapsed: their "
                f"spread is {spread:.1%} of the target's, so the model is nearly constant, and "
                "fair only because it is useless; a threshold may still separate the groups. Lower "
                "fairness_weight. If the spread stays this small at 0, the features do not predict "
                "the target."
            )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_iter_")
