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
from fairipm._core.progress import progress_bar
from fairipm._core.sklearn import (
    CallbackSupportMixin,
    callback_context,
    has_callbacks,
    with_callbacks,
)
from fairipm._core.state import remember_parameters, unchanged_on_failure
from fairipm._core.warnings import warn
from fairipm._data.adjusted import check_balance
from fairipm._data.features import Features
from fairipm._data.groups import EncodedGroups
from fairipm._data.make_terms import make_terms
from fairipm._data.people import people_among, read_clusters, warn_of_sites
from fairipm._data.problem import Data, Metadata, Problem, drop_weightless
from fairipm._data.strata import Strata
from fairipm._data.table import read_monotonic
from fairipm._data.terms import Terms
from fairipm._estimators.callbacks import train_with_callbacks
from fairipm._estimators.checks import (
    check_fairness_parameters,
    report_missing_groups,
    warn_of_small_spread,
)
from fairipm._estimators.columns import TableEstimator
from fairipm._estimators.offset import (
    OFFSET,
    OffsetScale,
    check_frozen,
    check_has_one_output,
    check_offset_column,
    fit_offset,
    is_model,
    warn_if_fitted,
)
from fairipm._grouping import Grouping, for_subset
from fairipm._input.checks import check_target
from fairipm._input.weights import check_weights
from fairipm._measure.comparison import strata_of
from fairipm._measure.models import complete_rule, coverage_of
from fairipm._measure.rule import MetricLike, Rule
from fairipm._objective.losses import Loss
from fairipm._train import Fitted, Objective, Trainer
from fairipm._train.budget.gaps import read_margin
from fairipm._train.budget.reading import Reader

# The most rows that are predicted to see whether the scores have collapsed.
_MOST_ROWS_FOR_SPREAD = 1000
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


def _is_fold(subset: SearchSubset | None) -> bool:
    return subset is not None and subset.is_fold


def _has_no_hidden_layers(estimator: FairEstimator) -> bool:
    return not np.size(getattr(estimator, "hidden_layer_sizes", ()))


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
        the true unfairness is within the budget about nine times in ten. An audit says "holds" only
        if its whole interval is, which takes many rows or a larger margin. 0 meets the budget on
        the rows given, which suits rows that are the whole population, such as a payroll.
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
        Under a budget, a row for each `attribute`, `stratum` and `group` whose gap to another
        group reached its limit. Its `direction` is "raised" if it is behind in that gap, and
        "lowered" if it is ahead. The cut-offs run from `rate_low` to `rate_high`, as shares of the
        rows selected, and `margin` is the largest that was kept, in the metric's units. It is
        empty if the model was trained with no rule, as the cautious model is.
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
    def _loss(self) -> Loss:
        """Return the loss that training minimises."""

    def _learn_target(self, y: np.ndarray) -> None:
        """Record what a fresh model must know of `y` before it can encode it."""

    def _learn_cut_off(self, rule: Rule, problem: Problem, raw: np.ndarray | None) -> None:
        """Record how a trained model turns its scores into decisions."""

    def _loss_weights(self, target: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        """Return the rows' weights in the loss, which may differ from those in the groups."""
        return weights

    def _rising_sign(self) -> int:
        """Return -1 if what `monotonic_cst` speaks of falls as the raw output rises."""
        return 1

    @abstractmethod
    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        """Return `y` as numbers: itself, or each label's position in `classes_`."""

    # The model.

    @abstractmethod
    def _make_trainer(self, problem: Problem, subset: SearchSubset | None) -> Trainer:
        """Return the trainer that suits the parameters, ready for this problem."""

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

    # The public methods.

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

    @available_if(_has_no_hidden_layers)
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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_iter_")

    # Fitting: prepare the problem, train, and adopt what the trainer returns.

    @with_callbacks
    def _fit(self, data: Data, subset: SearchSubset | None) -> Self:
        # The context is opened first because scikit-learn tears it down even after a failure.
        context = callback_context(self)
        with unchanged_on_failure(self), _limited_blas(self):
            problem = self._prepare(data, subset)
            trainer = self._make_trainer(problem, subset)
            training = trainer.start([swept_value(self)])
            with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
                if context is None:
                    training.advance(training.n_rounds, tick)
                else:
                    train_with_callbacks(self, training, tick, context, data)
            self._adopt(training.fitted(0), problem, trainer, subset)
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
        if offset is not None and not _is_fold(subset):  # a search checks once, on all its rows
            check_offset_column(self.offset, self._loss(), offset, target, weights)
        self._loss().warn_of_extremes(target, weights)

        strata = self._learn_strata(target, weights)
        clusters = read_clusters(groups, len(y))
        encoded, terms = self._learn_groups(metadata, strata, target, weights, subset)
        self._check_has_groups("fit")
        self._learn_people(clusters, encoded)

        loss_weights = self._loss_weights(target, weights)
        problem = Problem(X, offset, target, weights, loss_weights, encoded, terms, clusters)
        if is_model(self.offset):
            return self._learn_offset_model(problem, Data(table, y, metadata), subset)
        return problem

    def _begin(self) -> None:
        """Check and remember the parameters, and forget what only an earlier fit had."""
        self._check_params()
        remember_parameters(self)
        self._stated_budget = None  # only a search sets this
        for name in _OF_SOME_FITS:
            self.__dict__.pop(name, None)

    def _check_params(self) -> None:
        check_fairness_parameters(self)

    def _learn_strata(self, target: np.ndarray, weights: np.ndarray | None) -> Strata:
        """Record and return the strata, within each of which the groups are compared."""
        rule = complete_rule(self)
        strata = strata_of(rule, target, weights, rule.classes)
        self._strata = strata.state()
        return strata

    def _learn_groups(
        self,
        metadata: Metadata,
        strata: Strata,
        target: np.ndarray,
        weights: np.ndarray | None,
        subset: SearchSubset | None,
    ) -> tuple[EncodedGroups | None, list[Terms]]:
        """Record the groups. Return them encoded, with the terms that compare them."""
        self.group_labels_: Any = None
        self._coverage = None
        if metadata.sensitive_features is None:
            if metadata.control_features is not None:
                raise ValueError(
                    "control_features needs sensitive_features: the groups to compare."
                )
            return None, []

        n_all_rows = None if subset is None else subset.n_all_rows
        grouping = for_subset(complete_rule(self).grouping, n_all_rows)
        encoded = metadata.encoded(grouping, len(target))
        self.group_labels_ = encoded.group_labels()
        self._coverage = coverage_of(encoded, weights)
        by_attribute = make_terms(encoded, strata, target, weights, of_means=self._compares_means())
        terms = [part for each in by_attribute for part in each.parts]
        for each in terms:
            check_balance(each, target)  # or training would add a gap, to cancel a false one
        return encoded, terms

    def _compares_means(self) -> bool:
        """Tell whether training compares only the groups' means, and not their distributions."""
        if self.max_unfairness is None:
            return self.kernel == "linear"
        return complete_rule(self).metric == "mean"

    def _has_penalty(self) -> bool:
        return bool(self.fairness_weight) and self.max_unfairness is None

    def _check_has_groups(self, method: str) -> None:
        """Report a penalty that has no groups to compare. A budget has a check of its own."""
        if self.group_labels_ is None and self._has_penalty():
            report_missing_groups(type(self).__name__, method, swept_value(self))

    def _learn_people(self, clusters: np.ndarray | None, encoded: EncodedGroups | None) -> None:
        """Record whether `groups` names people, and warn if it names sites."""
        self._has_people = people_among(clusters, encoded) is not None
        if self.max_unfairness is not None and encoded is not None:
            warn_of_sites(
                clusters,
                encoded,
                "Folds keep a site together if there are several, but the margin counts rows, and "
                "so does not cover a new site.",
            )

    def _learn_offset_model(
        self, problem: Problem, data: Data, subset: SearchSubset | None
    ) -> Problem:
        """Record the model that is the offset, and return the problem with that model's scores."""
        check_has_one_output(self._loss())
        warn_if_fitted(self.offset)
        scale = self._offset_scale()
        # With no margin, the rule speaks of the very scores that these rows will be served.
        cross_fit = self.margin != 0
        self.offset_, predictions = fit_offset(
            self.offset, scale, data, problem, cross_fit=cross_fit
        )
        self._offset_floors = scale.floors(predictions, problem.target)
        problem = replace(problem, offset=scale.raw(predictions, self._offset_floors))
        if isinstance(self.offset, FrozenEstimator) and not _is_fold(subset):
            check_frozen(self._loss(), problem, predictions)
        return problem

    def _adopt(
        self, fitted: Fitted, problem: Problem, trainer: Trainer, subset: SearchSubset | None
    ) -> None:
        """Take over a trained model's attributes, and issue its warnings."""
        self.__dict__.update(fitted.attributes)
        if not _is_fold(subset):
            self._describe(trainer)
        if subset is None:
            self._learn_cut_off(complete_rule(self), problem, fitted.raw)
            warn(*fitted.misses)
        else:
            self._learn_cut_off(subset.rule, problem, fitted.raw)
            # The search takes this away, and checks it against the user's budget.
            self._self_check = fitted.self_check
        warn(*fitted.cautions)
        self._warn_if_collapsed(Features(problem.X, problem.offset), problem.target)

    def _warn_if_collapsed(self, features: Features, target: np.ndarray) -> None:
        """Warn if the penalty left nearly constant scores. A budget's fit reports its own cost."""
        is_penalised = self.group_labels_ is not None and self._has_penalty()
        if not (is_penalised and self._has_left_the_start()):
            return
        n_rows = min(len(target), _MOST_ROWS_FOR_SPREAD)
        rows = np.linspace(0, len(target) - 1, n_rows).astype(int)
        spread = self._loss().relative_spread(self._output(features.take(rows)), target[rows])
        warn_of_small_spread(spread, swept_value(self))

    # What a subclass hands to its trainer.

    def _objective(self) -> Objective:
        penalise_loss = complete_rule(self).criterion == "risk_parity"
        return Objective(self._loss(), self.kernel, self.bandwidth, penalise_loss)

    def _reader_and_margin(
        self, problem: Problem, subset: SearchSubset | None, center: float, scale: float
    ) -> tuple[Reader, float]:
        """Return the reader of what a budget limits, and the margin in standard errors."""
        margin = read_margin(self.margin)
        watched = None
        if subset is not None:
            # A search's ordinary candidate has no budget, so it watches the user's attributes.
            names = [terms.attribute.name for terms in problem.terms]
            is_limited = np.isfinite(subset.rule.budgets(names))
            watched = is_limited if is_limited.any() else None
            # A fold has larger standard errors than its refit, but must leave the same room.
            margin *= (len(problem.target) / subset.n_all_rows) ** 0.5
        return Reader(problem, self._loss(), complete_rule(self), center, scale, watched), margin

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

    # Predicting.

    def _raw_output(self, X: Any) -> np.ndarray:
        """Return the scores before any link, for `X` as the user gave it."""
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

    def _offset_scale(self) -> OffsetScale:
        classes = getattr(self, "classes_", None)
        return OffsetScale(self._loss(), None if classes is None else classes.tolist())

    def _output(self, features: Features) -> np.ndarray:
        """Return the scores before any link, with the offset, for rows that are already read."""
        raw = self._forward(features.X)
        return raw if features.offset is None else raw + features.offset


class PreparedEstimator:
    """An estimator made ready for some rows, so that each further model costs only its training.

    It takes the steps of `FairEstimator._fit`, but prepares once and then trains many times.
    """

    def __init__(self, estimator: Any, data: Data, subset: SearchSubset | None) -> None:
        self._template = clone(estimator)
        self._subset = subset
        self._trainer: Trainer | None = None
        # Whether one call for many values costs much less than a call for each.
        self.stacks = False
        # Each row's fold, if the fits measure their rule on scores from copies that left it out.
        self.folds: np.ndarray | None = None
        if has_callbacks(estimator):  # each model needs its own hooks, and may be stopped by them
            self._data = data
            return

        if self._template.max_unfairness is None:  # so that it is made ready for any λ
            self._template.set_params(fairness_weight="auto")
        self._problem = self._template._prepare(data, subset)
        trainer = self._template._make_trainer(self._problem, subset)
        self._trainer = trainer
        self.stacks = trainer.stacks
        if estimator.margin != 0:
            self.folds = getattr(trainer, "folds", None)

    def fit(self, values: Sequence[Any]) -> list[Any]:
        """Return a fitted estimator for each value of λ, or each budget if it has one."""
        template = self._template
        parameter = swept_parameter(template)
        models = [clone(template).set_params(**{parameter: value}) for value in values]
        if self._trainer is None:
            return [model._fit(self._data, self._subset) for model in models]

        stacks = [models] if self.stacks else [[model] for model in models]
        with (
            progress_bar(type(template).__name__, bool(template.verbose)) as tick,
            _limited_blas(template),
        ):
            for stack in stacks:
                training = self._trainer.start([swept_value(model) for model in stack])
                training.advance(training.n_rounds, lambda share: tick(share / len(stacks)))
                for index, model in enumerate(stack):
                    self._copy_preparation(model)
                    model._adopt(training.fitted(index), self._problem, self._trainer, self._subset)
        return models

    def _copy_preparation(self, model: Any) -> None:
        """Give a fresh clone what the template learned. Only the offset's model is shared."""
        state = vars(model)
        learned = {name: value for name, value in vars(self._template).items() if name not in state}
        offset_model = learned.pop("offset_", None)
        state.update(deepcopy(learned))
        if offset_model is not None:
            state["offset_"] = offset_model
        remember_parameters(model)


def _limited_blas(estimator: FairEstimator) -> AbstractContextManager[Any]:
    """Under a budget, give BLAS one thread.

    Its products are small there. More threads would compete with LightGBM's and JAX's, and would
    make the rounding, and so the model, depend on the number of cores.
    """
    if estimator.max_unfairness is None:
        return nullcontext()
    return _blas().limit(limits=1)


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
    is_auto = isinstance(value, str) and value == "auto"
    return 1.0 if is_auto else value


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
