"""Choose λ by cross-validation against a fairness budget."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fairipm._data.checks import check_share
from fairipm._data.problem import Metadata
from fairipm._progress import progress_bar
from fairipm._selection.candidates import read_budgets
from fairipm._selection.certificate import Certifier
from fairipm._selection.gauge import Gauge, measured_as
from fairipm._selection.path import resolve_fairness_weights
from fairipm._selection.pipelines import fair_step, fairness_weight_name, last_step, transformed
from fairipm._selection.results import record
from fairipm._selection.scoring import score
from fairipm._selection.search import Search
from fairipm._selection.splits import Data
from fairipm._state import VersionedEstimator, unchanged_on_failure
from fairipm._types import Auto, Columns, MatrixLike
from fairipm._warnings import held_warnings, warn
from fairipm.metrics._scorers import FairnessScorer, MetricName, as_scorer


def _estimator_has(name: str) -> Callable[[Any], bool]:
    return lambda search: hasattr(search.estimator, name)


class FairSearchCV(MetaEstimatorMixin, VersionedEstimator):
    """Find the best model whose unfairness is within a budget.

    Unfairness is measured under the estimator's own criterion and grouping: first on the folds'
    validation rows, and then on the refitted model itself. The larger figure counts, and a model
    that turns out to be over the budget gives way to the next best. Scores that differ only by
    noise are ranked by validation loss. If nothing meets the budget, the search warns and takes the
    best score within one standard error of the lowest unfairness.

    That makes the budget an estimate. With `confidence_level` it becomes a guarantee.

    Parameters
    ----------
    estimator : fair estimator, or a pipeline or TransformedTargetRegressor that ends in one
    max_unfairness : float or dict
        The budget, above 0, or `{attribute: budget}` for every attribute of the grouping.
    metric : str or fairness scorer, default="kolmogorov"
        A metric's name, or a scorer from `make_fairness_scorer`. A scorer's `criterion`,
        `grouping` and columns, if it has them, decide what is measured.
    fairness_weights : "auto", int or list of float, default="auto"
        "auto" places the values of λ where the budget is crossed, and goes up to 10,000 as long as
        that helps. A count gives 0 and a log grid from 0.05 to 50.
    scoring : str, scorer or None, default=None
        The score to maximise. By default it is accuracy, R², or under a Poisson, Gamma or Tweedie
        loss the share of deviance explained. A scorer gets the weights if it takes them, and the
        groups if it asks for them.
    cv : int, splitter or list of splits, default=5
        A count gives shuffled folds, with a fixed seed, stratified by group and class. They keep
        each of `groups` whole, if `fit` gets those.
    confidence_level : float, default=None
        Certify the budget on rows that the returned model never trained on. The chance that a
        model is certified while its true unfairness is over the budget is at most 1 minus this, at
        any sample size. It needs the Kolmogorov or ratio metric, and known groups.
    certify_size : float, default=0.25
        The share of the rows, or of `groups`, that is held out to certify.
    n_jobs : int or None, default=None
        The number of folds to run at once, through joblib.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    best_estimator_ : estimator
        The chosen model, refitted on all rows but any held out to certify.
    best_params_ : dict
        Its `fairness_weight`, under the name that `set_params` takes.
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
    unfairness_bound_ : float
        The chosen model's upper confidence bound at the worst attribute, or NaN if there is none.
    fit_metadata_ : list of str or None
        Which of `sensitive_features`, `control_features` and `sample_weight` were passed to `fit`.
        None for a search that was saved in format 1.
    fit_warnings_ : list of str
        The fairness warnings that `fit` issued.
    cv_results_ : dict of arrays
        An entry for each λ under these keys:

        - `fairness_weight`, `params`, and `outcome`, which says why it was or was not chosen;
        - `mean_test_score`, `std_test_score`, `split<k>_test_score` and `mean_test_loss`;
        - `validation_unfairness`, `training_unfairness` (NaN unless it was refitted), and
          `unfairness`, the larger of the two. With several attributes, each also has its
          `unfairness_<attribute>`;
        - `unfairness_bound`, which is NaN unless it was tested on the rows held out.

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

    best_estimator_: Any
    fit_warnings_: list[str]

    def __init__(
        self,
        estimator: BaseEstimator,
        *,
        max_unfairness: float | Mapping[Hashable, float],
        metric: MetricName | FairnessScorer = "kolmogorov",
        fairness_weights: Auto | int | Sequence[float] = "auto",
        scoring: str | Callable[..., float] | None = None,
        cv: int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] | None = 5,
        confidence_level: float | None = None,
        certify_size: float = 0.25,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.max_unfairness = max_unfairness
        self.metric = metric
        self.fairness_weights = fairness_weights
        self.scoring = scoring
        self.cv = cv
        self.confidence_level = confidence_level
        self.certify_size = certify_size
        self.n_jobs = n_jobs
        self.verbose = verbose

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
        X, y, sensitive_features, control_features
            As in the estimator's `fit`.
        sample_weight : array of shape (n_samples,), default=None
            Weighs training, the score and the unfairness.
        groups : array of shape (n_samples,), default=None
            The splitter's groups, such as a customer's ID, whose rows stay in one fold. These are
            not the sensitive groups.

        Returns
        -------
        self
        """
        metadata = Metadata(sensitive_features, control_features, sample_weight)
        with unchanged_on_failure(self):
            with held_warnings() as messages:
                search, certifier = self._set_up(Data.checked(X, y, metadata, groups))
                with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
                    chosen = search.run(tick)
                name, is_sorted = (
                    fairness_weight_name(self.estimator),
                    isinstance(self.fairness_weights, str),
                )
                self.__dict__.update(record(search.candidates, chosen, certifier, name, is_sorted))
            self.fit_metadata_, self.fit_warnings_ = list(metadata.given()), messages
            warn(*messages)
        return self

    def _set_up(self, data: Data) -> tuple[Search, Certifier | None]:
        if isinstance(self.scoring, list | tuple | set | dict):
            raise ValueError(f"scoring must be a single name or scorer; got {self.scoring!r}.")
        is_auto = isinstance(self.fairness_weights, str) and self.fairness_weights == "auto"
        fixed = None if is_auto else resolve_fairness_weights(self.fairness_weights)
        check_share("certify_size", self.certify_size)
        defaults = measured_as(fair_step(self.estimator))
        gauge, certifier = Gauge(as_scorer(self.metric), defaults, self.estimator, data), None
        if gauge.people.controls is not None and data.metadata.control_features is None:
            warn(
                "The metric compares the groups within its control_columns, but the model trains "
                "without them, toward parity over all rows. Pass control_features= to fit as well."
            )
        budgets = read_budgets(self.max_unfairness, gauge.people.names)
        if self.confidence_level is not None:
            check_share("confidence_level", self.confidence_level)
            certifier = Certifier(gauge, data.clusters, self.certify_size, self.confidence_level)
        options: dict[str, Any] = {"scoring": self.scoring, "cv": self.cv, "n_jobs": self.n_jobs}
        search = Search(
            self.estimator, data, gauge, budgets, certifier, fairness_weights=fixed, **options
        )
        return search, certifier

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        if version < 2:
            state = {"confidence_level": None, "certify_size": 0.25, **state}
            if "best_estimator_" in state:
                state |= {"certified_": False, "unfairness_bound_": np.nan}
                state |= {"fit_metadata_": None, "fit_warnings_": []}
        return state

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
        model, metadata = (
            self._best(),
            Metadata(sensitive_features, control_features, sample_weight),
        )
        if not callable(self.scoring):  # so that no transformer need have declared its weights
            model, X = last_step(model), transformed(model, X, metadata)
        return score(self.scoring, model, X, y, metadata)

    @property
    def classes_(self) -> np.ndarray:
        """The chosen classifier's labels."""
        return self._best().classes_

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
        return self.best_estimator_

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)
