"""What all four estimators share: the route from `fit`'s arguments to a trainer, and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy, deepcopy
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import ThreadpoolController

from fairipm._core import Auto, Budget, Columns, Criterion, MatrixLike
from fairipm._core.docs import documented
from fairipm._core.sklearn import (
    CallbackSupportMixin,
    callback_context,
    callbacks_take_weights,
    has_callbacks,
    is_routing_on,
    with_callbacks,
)
from fairipm._core.state import remember_parameters, unchanged_on_failure
from fairipm._core.warnings import warn
from fairipm._data.adjusted import check_balance
from fairipm._data.features import Features
from fairipm._data.make_terms import make_terms
from fairipm._data.people import people_among, read_clusters, warn_of_sites
from fairipm._data.problem import Data, Metadata, Problem, drop_weightless
from fairipm._data.strata import CRITERIA, Strata
from fairipm._data.table import read_monotonic
from fairipm._estimators.columns import TableEstimator
from fairipm._estimators.offset import (
    OFFSET,
    OffsetScale,
    check_frozen,
    fit_offset,
    is_model,
    warn_if_fitted,
)
from fairipm._grouping import Grouping, check_grouping, for_subset
from fairipm._input.checks import check_number, check_option, check_target, check_weights
from fairipm._measure.comparison import strata_of
from fairipm._measure.models import complete_rule, coverage_of
from fairipm._measure.rule import MetricLike, Rule
from fairipm._objective.kernels import KERNELS
from fairipm._objective.losses import Loss
from fairipm._train import Fitted, Objective, Run, Tick, Trainer, progress_bar
from fairipm._train.budget.gaps import standard_errors
from fairipm._train.budget.reading import Reader

# Scores that vary less than this, relative to the target, are as good as constant.
_COLLAPSED = 0.05
# Attributes that only some fits have, and that must not outlive them.
_OF_SOME_FITS = (
    "training_unfairness_",
    "expected_unfairness_",
    "_binding",
    "offset_",
    "_offset_floors",
    "_left_to_offset",
)


class SearchSubset(NamedTuple):
    """Marks a fit on a fold or on the refit rows."""

    n_all_rows: int  # among which a `min_size` counts, so that every part sets the same cells aside
    rule: Rule  # the search's, by whose cut-off its candidates decide
    is_fold: bool = False


@dataclass(eq=False, repr=False)
class FairEstimator(CallbackSupportMixin, TableEstimator, ABC):
    """A subclass joins a task, which reads `y`, to a kind of model, which reads `X`.

    Each part declares and documents its own parameters, and a public class gathers them.

    Parameters
    ----------
    fairness_weight : float or "auto", default="auto"
        λ, the weight of the penalty. 0 trains an ordinary model; `FairSearchCV` chooses it. "auto"
        is 1, and is the only value that goes with a budget, which needs no penalty.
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
    expected_unfairness_ : float
        Under a budget, the estimate of the metric on new rows, at the worst attribute that has a
        budget. It comes from scores that the model had not fitted. With `margin=0` it is
        `training_unfairness_`.
    training_unfairness_ : float
        The same metric on the training rows. The model has partly memorised those, so this can be
        over the budget unless `margin` is 0.
    binding_ : DataFrame
        Under a budget, a row for each `attribute`, `stratum` and `group` that held the model back:
        the `direction` in which it was moved, and from which cut-off to which, as shares of the
        rows selected (`rate_low`, `rate_high`), and its largest `margin`, in the metric's units.
    """

    __metadata_request__fit = {"sensitive_features": True, "control_features": True, "groups": True}

    fairness_weight: float | Auto = "auto"
    _: KW_ONLY
    max_unfairness: Budget | None = None
    metric: MetricLike = "kolmogorov"
    margin: float | Auto = "auto"
    criterion: Criterion = "statistical_parity"
    grouping: Grouping | None = None
    kernel: str = "energy"
    bandwidth: float = 0.1
    verbose: bool = False

    if TYPE_CHECKING:
        n_iter_: int
        _binding: dict[str, list[Any]]

    # The task.

    @abstractmethod
    def _loss(self) -> Loss: ...

    def _learn_target(self, y: np.ndarray) -> None:
        """Record what a fresh model must know of `y` before it can encode it."""

    def _learn_cut_off(self, rule: Rule, problem: Problem, raw: np.ndarray | None) -> None:
        """Record how a trained model turns its scores into decisions."""

    def _loss_weights(self, target: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        return weights

    def _rising_sign(self) -> int:
        """Return -1 if what `monotonic_cst` speaks of falls as the raw output rises."""
        return 1

    @abstractmethod
    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        """Return `y` as numbers: itself, or each label's position in `classes_`."""

    # The model.

    @abstractmethod
    def _make_trainer(self, problem: Problem, subset: SearchSubset | None) -> Trainer: ...

    def _describe(self, trainer: Any) -> None:
        """Record what else a reader may ask of the trained model. A fold's model needs none."""

    @abstractmethod
    def _forward(self, X: Any) -> np.ndarray:
        """Return the raw output for a checked `X`, without the offset, of shape (outputs, rows)."""

    @abstractmethod
    def _contributions(self, X: Any) -> np.ndarray:
        """Split `_forward` by column, in the shape (rows, outputs, columns)."""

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
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train a new model. If this fails or is interrupted, the previous one is kept.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,)
        groups : array of shape (n_samples,), default=None
            Whose row it is, such as a patient's ID, if people have several rows. These are not the
            sensitive groups. Folds keep a person's rows together, and a margin counts people.

        Returns
        -------
        self
        """
        metadata = Metadata(sensitive_features, control_features, sample_weight)
        return self._fit(Data(X, y, metadata, groups), None)

    @available_if(lambda self: not np.size(getattr(self, "hidden_layer_sizes", ())))
    def contributions(self, X: MatrixLike) -> pd.DataFrame:
        """Return how far each column moves each row's raw output from the training rows' mean.

        With a constant they add up to the raw output: `decision_function`, the prediction, or under
        a log link its logarithm. For two classes they therefore speak for `classes_[1]`. They are a
        linear model's effects, or the trees' SHAP values, and an offset's is the offset itself. A
        network with hidden layers has none.

        Returns
        -------
        contributions : DataFrame of shape (n_samples, n_features)
            An offset that is an estimator has one more column, "(offset)". With over two classes,
            the columns are pairs of a class and a feature.
        """
        check_is_fitted(self)
        features = self._features(X)
        values = self._contributions(features.X)
        names = self._column_names()
        if features.offset is not None:
            position = self._offset_column
            if position is None:
                position = len(names)
                names.append(OFFSET)
            values = np.insert(values, position, features.offset[:, None], axis=-1)
        columns = pd.Index(names)
        if values.shape[1] > 1:
            columns = pd.MultiIndex.from_product([vars(self)["classes_"], columns])
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(values.reshape(len(values), -1), index, columns)

    @property
    def binding_(self) -> pd.DataFrame:
        """Which attributes, groups and cut-offs held the model back. Only under a budget."""
        check_is_fitted(self)
        if not hasattr(self, "_binding"):
            raise AttributeError("binding_ exists only for a model fitted with max_unfairness.")
        return pd.DataFrame(self._binding)

    @with_callbacks
    def _fit(self, data: Data, subset: SearchSubset | None) -> Self:
        # The context is opened first because scikit-learn tears it down even after a failure.
        context = callback_context(self)
        with unchanged_on_failure(self), blas_for(self):
            problem = self._prepare(data, subset)
            trainer = self._make_trainer(problem, subset)
            run = trainer.start([swept_value(self)])
            with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
                if context is None:
                    run.advance(run.n_rounds, tick)
                else:
                    self._train_with_callbacks(run, tick, context, data)
            self._adopt(run.fitted(0), problem, trainer, subset)
        return self

    def _prepare(self, data: Data, subset: SearchSubset | None) -> Problem:
        """Validate everything, and record the parameters, columns, classes, groups and strata."""
        self._begin()
        arrays = {"X": data.X, "y": data.y, "groups": data.clusters}
        metadata, (table, y, groups) = drop_weightless(data.metadata, **arrays)
        X, offset = self._learn_X(table)
        y = check_target(y, X.shape[0], type(self).__name__)
        weights = check_weights(metadata.sample_weight, len(y))
        self._learn_target(y)
        target = self._encode_target(y)
        if subset is None or not subset.is_fold:  # a search decides once, on all its rows
            self._check_offset(offset, target, weights)
        self._loss().warn_of_extremes(target, weights)
        strata = self._learn_strata(target, weights)
        clusters = read_clusters(groups, len(y))
        self.group_labels_: Any = None
        self._coverage, encoded, terms = None, None, []
        if metadata.sensitive_features is not None:
            grouping = for_subset(complete_rule(self).grouping, subset and subset.n_all_rows)
            encoded = metadata.encoded(grouping, len(y))
            self.group_labels_ = encoded.group_labels()
            self._coverage = coverage_of(encoded, weights)
            terms = make_terms(encoded, strata, target, weights, of_means=self._compares_means())
            terms = [part for each in terms for part in each.parts]
            for each in terms:
                check_balance(each, target)  # or training would add a gap, to cancel a false one
        elif metadata.control_features is not None:
            raise ValueError("control_features needs sensitive_features: the groups to compare.")
        self._check_has_groups("fit")
        self._has_people = people_among(clusters, encoded) is not None
        if self.max_unfairness is not None and encoded is not None:
            warn_of_sites(
                clusters,
                encoded,
                "Folds keep a site together if there are several, but the margin counts rows, and "
                "so does not cover a new site.",
            )
        loss_weights = self._loss_weights(target, weights)
        problem = Problem(X, offset, target, weights, loss_weights, encoded, terms, clusters)
        if is_model(self.offset):
            return self._with_offset_model(problem, Data(table, y, metadata), subset)
        return problem

    def _with_offset_model(
        self, problem: Problem, data: Data, subset: SearchSubset | None
    ) -> Problem:
        """Record the model that is the offset, and return the problem with that model's scores."""
        self._check_has_one_output()
        warn_if_fitted(self.offset)
        scale = self._offset_scale()
        # With no margin, the rule speaks of the very scores that these rows will be served.
        cross_fit = self.margin != 0
        self.offset_, predictions = fit_offset(
            self.offset, scale, data, problem, cross_fit=cross_fit
        )
        self._offset_floors = scale.floors(predictions, problem.target)
        problem = replace(problem, offset=scale.raw(predictions, self._offset_floors))
        if isinstance(self.offset, FrozenEstimator) and (subset is None or not subset.is_fold):
            check_frozen(self._loss(), problem, predictions)
        return problem

    def _offset_scale(self) -> OffsetScale:
        classes = getattr(self, "classes_", None)
        return OffsetScale(self._loss(), None if classes is None else classes.tolist())

    def _compares_means(self) -> bool:
        if self.max_unfairness is None:
            return self.kernel == "linear"
        return complete_rule(self).metric == "mean"

    def _begin(self) -> None:
        self._check_params()
        remember_parameters(self)
        self._stated_budget = None  # which only a search sets
        for name in _OF_SOME_FITS:
            self.__dict__.pop(name, None)

    def _learn_strata(self, target: np.ndarray, weights: np.ndarray | None) -> Strata:
        rule = complete_rule(self)
        strata = strata_of(rule, target, weights, rule.classes)
        self._strata = strata.state()
        return strata

    def _objective(self) -> Objective:
        by_loss = complete_rule(self).criterion == "risk_parity"
        return Objective(self._loss(), self.kernel, self.bandwidth, by_loss)

    def _aim(
        self, problem: Problem, subset: SearchSubset | None, center: float, scale: float
    ) -> tuple[Reader, float]:
        """Return what a budget limits, and its margin, which a fold shares with its refit."""
        share = 1 if subset is None else len(problem.target) / subset.n_all_rows
        reader = Reader(problem, self._loss(), complete_rule(self), center, scale)
        if subset is not None:  # its ordinary candidate has no budget, but the user has
            is_limited = np.isfinite(subset.rule.budgets([k.attribute.name for k in problem.terms]))
            reader.watched = is_limited | ~is_limited.any()
        return reader, standard_errors(self.margin) * share**0.5

    def _monotonic(self) -> np.ndarray:
        """Return the direction in which each column but the offset's may move the raw output."""
        signs = read_monotonic(self.monotonic_cst, self._column_names())
        sign = self._rising_sign() if signs.any() else 1
        if self._offset_column is not None and sign * signs[self._offset_column] < 0:
            raise ValueError(
                "monotonic_cst asks the raw output to fall with the offset, whose coefficient is "
                "1. Leave that column free, or negate it."
            )
        return sign * self._directions()

    def _train_with_callbacks(self, run: Run, tick: Tick, context: Any, data: Data) -> None:
        X, y, metadata, _ = data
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

    def _adopt(
        self, fitted: Fitted, problem: Problem, trainer: Trainer, subset: SearchSubset | None
    ) -> None:
        self.__dict__.update(fitted.attributes)
        if subset is None or not subset.is_fold:
            self._describe(trainer)
        self._learn_cut_off(
            complete_rule(self) if subset is None else subset.rule, problem, fitted.raw
        )
        if subset is None:
            warn(*fitted.misses)
        else:  # the search takes this away, and checks it against the user's budget
            self._self_check = fitted.self_check
        warn(*fitted.cautions)
        self._warn_if_collapsed(Features(problem.X, problem.offset), problem.target)

    def _check_params(self) -> None:
        check_number("fairness_weight", self.fairness_weight, also="auto")
        check_option("criterion", self.criterion, CRITERIA)
        check_grouping(self.grouping)
        check_option("kernel", self.kernel, KERNELS)
        check_number("bandwidth", self.bandwidth, strict=True)
        Rule.of_metric(self.metric)
        standard_errors(self.margin)
        for name in "metric", "margin":
            if self.max_unfairness is None and getattr(self, name) != getattr(type(self), name):
                raise ValueError(
                    f"{name} goes with max_unfairness, but that is None, so the {name} would be "
                    f"ignored. Pass max_unfairness too, or give the {name} to FairSearchCV."
                )
        for name in "fairness_weight", "kernel", "bandwidth":
            if self.max_unfairness is not None and getattr(self, name) != getattr(type(self), name):
                raise ValueError(
                    f"max_unfairness replaces the penalty and its {name}, so pass only one of "
                    f"them; got {name}={getattr(self, name)!r}."
                )

    def _raw_output(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._output(self._features(X))

    def _features(self, X: Any) -> Features:
        """Return `X` as numbers, and the offset, whether that is a column or a model."""
        features = self._read_X(X)
        if not hasattr(self, "offset_"):
            return features
        scale = self._offset_scale()
        offset = scale.raw(scale.predictions(self.offset_, X), self._offset_floors)
        return Features(features.X, offset)

    def _output(self, features: Features) -> np.ndarray:
        raw = self._forward(features.X)
        return raw if features.offset is None else raw + features.offset

    def _warn_if_collapsed(self, features: Features, target: np.ndarray) -> None:
        if self.group_labels_ is None or not self.fairness_weight or not self._has_left_the_start():
            return
        if self.max_unfairness is not None:  # whose fit reports what the rule cost
            return
        rows = np.linspace(0, len(target) - 1, min(len(target), 1000)).astype(int)
        spread = self._loss().relative_spread(self._output(features.take(rows)), target[rows])
        if spread < _COLLAPSED:
            warn(
                f"With fairness_weight={swept_value(self)!r} the scores have collapsed: their "
                f"spread is {spread:.1%} of the target's, so the model is nearly constant, and "
                "useless; "
                "a threshold may still separate the groups. Ask for less. "
                "If an ordinary model's spread is as small, the features do not predict the target."
            )

    def _check_offset(
        self, offset: np.ndarray | None, target: np.ndarray, weights: np.ndarray | None
    ) -> None:
        if offset is None:
            return
        self._check_has_one_output()
        loss = self._loss()
        both_vary = np.ptp(offset) > 0 and np.ptp(target) > 0
        if both_vary and (fault := loss.offset_fault(offset, target, weights)):
            raise ValueError(
                f"The offset {self.offset!r} runs from {offset.min():.3g} to {offset.max():.3g}, "
                f"and {fault}."
            )

    def _check_has_one_output(self) -> None:
        if (n_classes := self._loss().n_outputs) > 1:
            raise ValueError(
                f"offset is one number a row, so it needs two classes, but y has {n_classes}. Pass "
                "those scores as features, with offset=None, or fit one class against the rest."
            )

    def _check_has_groups(self, method: str) -> None:
        has_penalty = self.fairness_weight and self.max_unfairness is None  # a budget has its check
        if self.group_labels_ is not None or not has_penalty:
            return
        how = f"Call {method}(X, y, sensitive_features=...)"
        if is_routing_on():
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
        if swept_value(self) != 1:  # scikit-learn's checks fit the default with no groups
            raise ValueError(message)
        warn(message)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_iter_")


class Path:
    """An estimator made ready for some rows, so that each further model costs only its training."""

    def __init__(self, estimator: Any, data: Data, subset: SearchSubset | None) -> None:
        self._template, self._subset, self._trainer = clone(estimator), subset, None
        if has_callbacks(estimator):  # each model needs its own hooks, and may be stopped by them
            self._data = data
        else:
            if self._template.max_unfairness is None:  # so that it is made ready for any λ
                self._template.set_params(fairness_weight="auto")
            self._problem = self._template._prepare(data, subset)
            self._trainer = self._template._make_trainer(self._problem, subset)
        # Whether one call for many values costs much less than a call for each.
        self.stacks = self._trainer is not None and self._trainer.stacks
        # Each row's fold, if the fits measure their rule on scores from copies that left it out.
        self.folds = getattr(self._trainer, "folds", None) if estimator.margin != 0 else None

    def fit(self, values: Sequence[Any]) -> list[Any]:
        """Return a fitted estimator for each value of λ, or each budget if it has one."""
        template, name = self._template, swept_parameter(self._template)
        models = [clone(template).set_params(**{name: value}) for value in values]
        if self._trainer is None:
            return [model._fit(self._data, self._subset) for model in models]
        learned = {k: value for k, value in vars(template).items() if k not in vars(models[0])}
        shared = {"offset_": learned.pop("offset_")} if "offset_" in learned else {}
        stacks = [models] if self.stacks else [[model] for model in models]
        with (
            progress_bar(type(template).__name__, bool(template.verbose)) as tick,
            blas_for(template),
        ):
            for stack in stacks:
                run = self._trainer.start(list(map(swept_value, stack)))
                run.advance(run.n_rounds, lambda share: tick(share / len(stacks)))
                for index, model in enumerate(stack):
                    vars(model).update(deepcopy(learned), **shared)
                    remember_parameters(model)
                    model._adopt(run.fitted(index), self._problem, self._trainer, self._subset)
        return models


def blas_for(estimator: FairEstimator) -> AbstractContextManager[Any]:
    """Under a budget, give BLAS one thread.

    Its products are small there. More threads would compete with LightGBM's and JAX's, and would
    make the rounding, and so the model, depend on the number of cores.
    """
    return nullcontext() if estimator.max_unfairness is None else _blas().limit(limits=1)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def swept_parameter(estimator: object) -> str:
    """Name the parameter that says how fair the model must be."""
    has_budget = getattr(estimator, "max_unfairness", None) is not None
    return "max_unfairness" if has_budget else "fairness_weight"


def swept_value(estimator: object) -> Any:
    """Return the budget, or else λ."""
    value = getattr(estimator, swept_parameter(estimator))
    return 1.0 if isinstance(value, str) and value == "auto" else value


def raw_scores(model: FairEstimator, X: Any) -> np.ndarray:
    """Return the scores before any link, of shape (outputs, rows), with the offset."""
    return model._raw_output(X)


def features_of(model: FairEstimator, X: Any) -> Features:
    """Return `X` as the numbers that the model reads, and the offset."""
    return model._features(X)


def with_raw_scores(model: FairEstimator, raw: np.ndarray) -> FairEstimator:
    """Return a stand-in that predicts and decides from these raw scores, whatever `X` it gets."""
    stand_in: Any = copy(model)
    vars(stand_in)["_raw_output"] = lambda X: raw
    return stand_in


def offset_column(model: object) -> int | None:
    """Return the position in `X` of a fitted model's offset, if it is ours and has one."""
    return getattr(model, "_offset_column", None)
