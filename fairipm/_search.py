"""Find by cross-validation the best model whose unfairness is within a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fairipm._core import Auto, Budget, Columns, MatrixLike, Seed
from fairipm._core.docs import documented
from fairipm._core.progress import progress_bar
from fairipm._core.sklearn import fit_mark, innermost, last_step, transformed
from fairipm._core.state import (
    VersionedEstimator,
    fitted_parameters,
    remember_parameters,
    unchanged_on_failure,
)
from fairipm._core.warnings import held_warnings, warn
from fairipm._data.problem import Data, Metadata, drop_weightless
from fairipm._estimators.base import FairEstimator, swept_parameter
from fairipm._input.checks import as_classes
from fairipm._input.parameters import check_number, check_share
from fairipm._measure.models import complete_rule, rule_of_estimator
from fairipm._measure.rule import MetricLike, Rule
from fairipm._selection.folds import for_counted_rows
from fairipm._selection.path import given_weights
from fairipm._selection.results import finish
from fairipm._selection.scoring import Scoring, score
from fairipm._selection.search import Search
from fairipm._selection.steps import fair_step, parameter_name


def _estimator_has(name: str) -> Callable[[Any], bool]:
    """Return a test of whether the chosen model, or else the estimator, has this method."""
    return lambda search: hasattr(getattr(search, "best_estimator_", search.estimator), name)


@dataclass(eq=False, repr=False)
class FairSearchCV(MetaEstimatorMixin, VersionedEstimator):
    """Find the best model whose unfairness is within a budget.

    Around an estimator that has a `max_unfairness`, it tightens that training budget until the real
    one holds on validation rows, with a margin for new ones. Around any other it searches λ.

    Unfairness is measured under the estimator's own criterion and grouping: first on the folds'
    validation rows, and then on the refitted model, as far as it can be judged on the rows that it
    was fitted on. The larger figure counts. Scores that differ only by noise are ranked by
    validation loss. If a budget cannot be met, the search warns, and takes the best model that
    meets the other budgets and comes nearest to that one.

    That makes the budget an estimate. With `confidence_level` it becomes a guarantee.

    Parameters
    ----------
    estimator : fair estimator, or a pipeline or TransformedTargetRegressor that ends in one
    max_unfairness : float, dict or None, default=None
        The budget, above 0, or `{attribute: budget}` for every attribute of the grouping. By
        default it is the estimator's. An attribute whose budget is infinite is left free.
    metric : str, fairness scorer, function or None, default=None
        A metric as in `make_fairness_scorer`, or a scorer from it, whose `criterion`, `grouping`
        and columns then decide what is measured. The estimator trains for that criterion and
        grouping, unless it has its own. By default it is the estimator's, or else "kolmogorov".
    margin : float or "auto", default="auto"
        How far inside the budget the validation unfairness must be, in standard errors. "auto"
        takes the estimator's, or else makes the budget hold on new rows about nine times in ten.
        A number replaces the estimator's too. A certificate needs none.
    max_score_loss : float or None, default=None
        Return instead the fairest candidate whose validation score is within this of the ordinary
        model's. The candidates are spread evenly from the ordinary model to beyond this loss. The
        estimator's metric says what is measured, and its budget and margin are ignored. It cannot
        be certified.
    fairness_weights : "auto", int or list of float, default="auto"
        "auto" places the values of λ where the budget is crossed, and goes up to 10,000 as long as
        that helps. A count gives 0 and a log grid from 0.05 to 50. Only for a search of λ.
    scoring : str, scorer or None, default=None
        The score to maximise. By default it is accuracy, R², or under a Poisson, Gamma or Tweedie
        loss the share of deviance explained. A scorer gets the weights if it takes them, and the
        groups if it asks for them.
    cv : int, splitter, list of splits or None, default=None
        A count gives shuffled folds, stratified by group and class. They keep each of `groups`
        whole, if `fit` gets those. None means 3 if the estimator has a budget, and 5 otherwise.
        Trees and networks with a budget already cross-validate themselves on three folds, and the
        search then uses those, unless they are in a pipeline or `scoring` is your own function.
    confidence_level : float, default=None
        Certify the budget on rows that the returned model never trained on. The chance that a
        model is certified while its true unfairness is over the budget is at most 1 minus this, at
        any sample size. It needs the Kolmogorov or ratio metric, and known groups.
    certify_size : float, default=0.25
        The share of the rows, or of `groups`, that is held out to certify. If `cv` only looks
        forward, as `TimeSeriesSplit` does, these are the last rows.
    n_jobs : int or None, default=None
        The number of folds to run at once, through joblib.
    random_state : int, RandomState or None, default=None
        Seeds the search's own folds, and the rows held out. None is a fixed seed. Which rows are
        held out does not depend on their order.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    best_estimator_ : estimator
        The chosen model, refitted on all rows but any held out to certify.
    best_params_ : dict
        Its `fairness_weight` or its training `max_unfairness`, under the name that `set_params`
        takes. A budget of infinity is the ordinary model.
    best_index_ : int
        Its position in `cv_results_`.
    best_score_ : float
        Its mean validation score.
    best_unfairness_ : float
        Its unfairness at the worst attribute, as a positive number. When certifying, this is
        measured on the rows held out.
    noise_floor_ : float
        The unfairness that a fair model would exceed one time in twenty on the validation rows.
    certified_ : bool
        Whether the budget is certified. It is False without `confidence_level`.
    certificate_ : dict or None
        With `confidence_level`, what a certificate covers: the `attributes` with their `groups`,
        the `control_levels`, and the `bin_edges` of a numeric target.
    unfairness_bound_ : float
        The bound that was tested against the budget, at the worst attribute, or NaN. The model was
        chosen by it, so what is guaranteed is the budget, and not this smaller figure.
    fit_metadata_ : list of str or None
        Which of `sensitive_features`, `control_features` and `sample_weight` were passed to `fit`.
        None for a search that was saved in format 1.
    fit_warnings_ : list of str
        The fairness warnings that `fit` issued.
    cv_results_ : dict of arrays
        An entry for each candidate under these keys:

        - `fairness_weight` or `max_unfairness`, `params`, and `outcome`, which says why it was or
          was not chosen;
        - `mean_test_score`, `std_test_score`, `split<k>_test_score` and `mean_test_loss`;
        - `validation_unfairness`, and `unfairness`, which is larger if a refit showed more. With
          several attributes, each also has its `unfairness_<attribute>`;
        - `training_unfairness`, of the refit on its own rows, or NaN if there was none;
        - `margin`, which `unfairness` had to leave below the budget, or 0 if it was far over;
        - `unfairness_bound`, which is NaN unless it was tested on the rows held out;
        - `decisions_changed`, the share of validation rows that it decides otherwise than the
          ordinary model does, and `outcome_of_selected`, the mean outcome of those that it selects;
        - `selection_rate: <attribute> = <group>` for each group of at least ten rows or, for a
          regressor whose rule has no cut-off, `mean_prediction: <attribute> = <group>`.

    See Also
    --------
    fairness_path : The models themselves, at given values of λ.
    best_within_budget : The same budget for scikit-learn's searches, over any model.

    Examples
    --------
    >>> from fairipm import FairRegressor
    >>> from fairipm.datasets import make_hiring
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> search = FairSearchCV(FairRegressor(random_state=0), max_unfairness=0.1, cv=3)
    >>> search.fit(X, y, sensitive_features=group).best_unfairness_ <= 0.1
    True
    """

    __metadata_request__fit = {"sensitive_features": True, "control_features": True, "groups": True}
    __metadata_request__score = {"sensitive_features": True, "control_features": True}

    estimator: BaseEstimator
    _: KW_ONLY
    max_unfairness: Budget | None = None
    metric: MetricLike | None = None
    margin: float | Auto = "auto"
    max_score_loss: float | None = None
    fairness_weights: Auto | int | Sequence[float] = "auto"
    scoring: Scoring = None
    cv: int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] | None = None
    confidence_level: float | None = None
    certify_size: float = 0.25
    n_jobs: int | None = None
    random_state: Seed = None
    verbose: bool = False

    @documented(FairEstimator.fit)
    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *,
        sensitive_features: Columns,
        control_features: Columns | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Run the search, with metadata routing on or off.

        Parameters
        ----------
        sample_weight : array of shape (n_samples,), default=None
            Weighs training, the score and the unfairness.
        groups : array of shape (n_samples,), default=None
            The splitter's groups, such as a customer's ID, whose rows stay in one fold. The margin
            counts people, and the estimator gets them too. These are not the sensitive groups.

        Returns
        -------
        self
        """
        metadata = Metadata(sensitive_features, control_features, sample_weight)
        with unchanged_on_failure(self):
            with held_warnings() as messages:
                data = Data.checked(X, y, metadata, groups)
                cv = for_counted_rows(self.cv, X, data, metadata.counted_rows())
                classes = np.unique(data.y) if is_classifier(self.estimator) else None
                search = Search(self, self._checked_rule(classes), data, cv)
                with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
                    chosen = search.run(tick)
                name = parameter_name(self.estimator, search.parameter)
                self.__dict__.update(finish(search, chosen, name))
            remember_parameters(self)
            self.fit_metadata_ = list(metadata.given())
            self.fit_warnings_ = messages
            warn(*messages)
        return self

    @property
    def certified_(self) -> bool:
        """Whether the budget is certified for `best_estimator_`, as that now is."""
        return not was_refitted(self) and vars(self)["_certified"]

    def _checked_rule(self, classes: np.ndarray | None) -> Rule:
        """Check the parameters, and return the rule that the search measures."""
        if isinstance(self.scoring, list | tuple | set | dict):
            raise ValueError(f"scoring must be a single name or scorer; got {self.scoring!r}.")
        check_share("certify_size", self.certify_size)
        estimator = clone(self.estimator)  # the original may have been fitted with other parameters
        budget = Rule.of(max_unfairness=self.max_unfairness)
        fair = fair_step(estimator)
        if self.max_score_loss is not None:
            self._check_max_score_loss()
            budget = Rule.of(max_unfairness=np.inf)
        rule = complete_rule(estimator, budget, Rule.of_metric(self.metric), classes=classes)
        if swept_parameter(fair) == "max_unfairness":
            _check_budget_is_in_units_of_y(estimator)
            trained_rule = complete_rule(estimator, budget, classes=classes)
            if rule != trained_rule or given_weights(self.fairness_weights) is not None:
                raise ValueError(
                    "The estimator has a budget, so the search takes its metric and varies that "
                    "budget. Move the search's metric to the estimator, and leave out "
                    "fairness_weights. Or, to search λ, move the budget to the search."
                )
        if rule.max_unfairness is None:
            raise ValueError(
                "FairSearchCV needs a budget. Pass max_unfairness to it, or to the estimator. Or "
                "pass max_score_loss."
            )
        # The budget belongs to its metric, so that counts as stated even if it is the default.
        return rule.but(metric=rule.metric)

    def _check_max_score_loss(self) -> None:
        check_number("max_score_loss", self.max_score_loss)
        has_budget = self.max_unfairness is not None
        if has_budget or self.confidence_level is not None or self.margin != "auto":
            raise ValueError(
                "max_score_loss finds the fairest model that is accurate enough, so there is "
                "no budget to meet or certify. Leave out the search's max_unfairness, margin "
                "and confidence_level."
            )

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the chosen model's predictions."""
        return self._best().predict(X)

    @available_if(_estimator_has("predict_proba"))
    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Return the chosen model's probabilities."""
        return self._best().predict_proba(X)

    @available_if(_estimator_has("decision_function"))
    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Return the chosen model's logits."""
        return self._best().decision_function(X)

    def score(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        sensitive_features: Columns | None = None,
        control_features: Columns | None = None,
    ) -> float:
        """Return the chosen model's score under `scoring`, which gets the groups if it asks."""
        model = self._best()
        scoring = fitted_parameters(self)["scoring"]
        metadata = Metadata(sensitive_features, control_features, sample_weight)
        metadata, (X, y) = drop_weightless(metadata, X=X, y=y)
        if is_classifier(model):
            y = as_classes(y, model.classes_.tolist())
        if not callable(scoring):  # so that no transformer need have declared its weights
            X = transformed(model, X, metadata)
            model = last_step(model)
        return score(scoring, model, X, y, metadata)

    @property
    def classes_(self) -> np.ndarray:
        """The chosen classifier's labels."""
        return self._best().classes_

    @property
    def threshold_(self) -> float:
        """The chosen classifier's cut-off on the probability of the positive class."""
        return innermost(self._best()).threshold_

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen in `fit`."""
        return self._best().n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns seen in `fit`, if it got a data frame."""
        return self._best().feature_names_in_

    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return vars(self)["best_estimator_"]

    def __sklearn_tags__(self) -> Tags:
        return get_tags(getattr(self, "best_estimator_", self.estimator))


def _check_budget_is_in_units_of_y(estimator: BaseEstimator) -> None:
    fair = fair_step(estimator)
    transforms_target = last_step(estimator) is not fair
    if rule_of_estimator(fair).depends_on_scale and transforms_target:
        raise ValueError(
            "The estimator's budget is in the units of the transformed target, but the "
            "search would measure in those of y. Fit y itself, as with loss='gamma', or "
            "give the budget and the metric to the search alone."
        )


def was_refitted(search: FairSearchCV) -> bool:
    """Tell whether `best_estimator_` is no longer the model that the search measured."""
    return fit_mark(search._best()) != vars(search)["_fit_mark"]
