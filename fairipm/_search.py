"""Choose λ by cross-validation against a fairness budget."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from joblib.parallel import get_active_backend
from sklearn.base import MetaEstimatorMixin, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted

from fairipm._budget import missed_budget, select
from fairipm._data.checks import check_alignment, check_number
from fairipm._progress import progress_bar
from fairipm._selection.folds import Data, OutOfFold, fit_fold, make_splits, score_model
from fairipm._selection.path import fair_step, fairness_path, resolve_weights
from fairipm._state import VersionedEstimator, unchanged_on_failure
from fairipm._warnings import warn
from fairipm.metrics._scorers import FairnessScorer, make_fairness_scorer


def _estimator_has(name: str) -> Callable[[Any], bool]:
    return lambda search: hasattr(search.estimator, name)


class FairSearchCV(MetaEstimatorMixin, VersionedEstimator):
    """Find the best model whose unfairness is within a budget, and refit it on all the data.

    Each fold trains every λ in one pass. Unfairness is measured under the estimator's own
    criterion on the pooled out-of-fold predictions, which is less noisy than a mean over folds.
    Where the folds' scores lie apart, as those of nearly constant models do, pooling would hide a
    gap, so the mean over folds counts if it is larger. Ties go to the fairer model. If nothing
    meets the budget, the search warns and takes the best score within one standard error of the
    lowest unfairness.

    Parameters
    ----------
    estimator : FairClassifier, FairRegressor, or a pipeline that ends in one
    max_unfairness : float
        The budget, above 0.
    metric : str or fairness scorer
        A metric's name, or a scorer from `make_fairness_scorer`. A scorer's `criterion` and
        `sensitive_columns`, if it has them, decide what is measured.
    fairness_weights : int or list of float
        The values of λ, or their count: 0 and a log grid from 0.05 to 50.
    scoring : str, scorer or None
        The score to maximise; by default accuracy or R².
    cv : int, splitter or list of splits
        A count gives shuffled folds, with a fixed seed, stratified by group and class. They keep
        each of `groups` whole, if `fit` gets those.
    n_jobs : int or None
        The number of folds to run at once, through joblib.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    best_estimator_ : estimator
        The chosen model, refitted on all rows.
    best_params_ : dict
        Its `fairness_weight`, under the name that `set_params` takes.
    best_index_ : int
        Its position in `cv_results_`.
    best_score_, best_unfairness_ : float
        Its mean validation score, and its pooled unfairness as a positive number.
    noise_floor_ : float
        The unfairness that a fair model would exceed one time in twenty on these rows.
    cv_results_ : dict of arrays
        An entry for each λ under `fairness_weight`, `params`, `unfairness`, `mean_test_score`,
        `std_test_score` and `split<k>_test_score`.

    Examples
    --------
    >>> from fairipm import FairRegressor
    >>> from fairipm.datasets import make_hiring
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> search = FairSearchCV(FairRegressor(random_state=0), max_unfairness=0.1, cv=3)
    >>> search.fit(X, y, sensitive_features=group).best_unfairness_ <= 0.1
    True
    """

    __metadata_request__fit = {"sensitive_features": True, "groups": True}

    def __init__(
        self,
        estimator: Any,
        *,
        max_unfairness: float,
        metric: Any = "kolmogorov",
        fairness_weights: Any = 16,
        scoring: Any = None,
        cv: Any = 5,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.max_unfairness = max_unfairness
        self.metric = metric
        self.fairness_weights = fairness_weights
        self.scoring = scoring
        self.cv = cv
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sensitive_features: Any,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Run the search, with metadata routing on or off.

        Parameters
        ----------
        X, y, sensitive_features
            As in the estimator's `fit`.
        sample_weight : array of shape (n_samples,)
            Weighs training, the score and the unfairness.
        groups : array of shape (n_samples,)
            The splitter's groups, such as a customer's ID, whose rows stay in one fold. These are
            not the sensitive groups.

        Returns
        -------
        self
        """
        check_number("max_unfairness", self.max_unfairness, strict=True)
        if isinstance(self.scoring, list | tuple | set | dict):
            raise ValueError(f"scoring must be a single name or scorer; got {self.scoring!r}.")
        final, scorer = fair_step(self.estimator), self._fairness_scorer()
        final._check_params()
        weights = resolve_weights(self.fairness_weights)
        data = Data.checked(X, y, sensitive_features, sample_weight)
        check_alignment(X=X, y=y, groups=groups)
        measured = data
        if scorer.sensitive_columns is not None:
            measured = Data.checked(X, y, scorer._groups(X, None), sample_weight)
        splits = make_splits(self.cv, data, groups, is_classifier(final))
        task = self.estimator, weights, self.scoring, scorer.response_method, data

        with (
            unchanged_on_failure(self),
            progress_bar(type(self).__name__, len(splits) + 1, bool(self.verbose)) as advance,
        ):
            folds = []
            for fold in Parallel(self.n_jobs, return_as=_return_as())(
                delayed(fit_fold)(*task, train, test) for train, test in splits
            ):
                folds.append(fold)
                advance(1)
            pooled = OutOfFold(folds, measured, scorer, final)
            self._record(weights, np.array([fold.scores for fold in folds]), pooled)
            (self.best_estimator_,) = fairness_path(
                self.estimator,
                X,
                y,
                sensitive_features=sensitive_features,
                fairness_weights=[weights[self.best_index_]],
                sample_weight=sample_weight,
            )
            advance(1)
        return self

    def _fairness_scorer(self) -> FairnessScorer:
        if isinstance(self.metric, FairnessScorer):
            return self.metric
        return make_fairness_scorer(self.metric)

    def _record(self, weights: list[float], scores: np.ndarray, pooled: OutOfFold) -> None:
        unfairness = np.array([pooled.unfairness(index) for index in range(len(weights))])
        name = _weight_name(self.estimator)
        self.cv_results_: dict[str, Any] = {
            "fairness_weight": np.array(weights, dtype=float),
            "params": [{name: weight} for weight in weights],
            "unfairness": unfairness,
            "mean_test_score": scores.mean(axis=0),
            "std_test_score": scores.std(axis=0),
            **{f"split{index}_test_score": row for index, row in enumerate(scores)},
        }
        budget = self.max_unfairness
        self.best_index_ = best = select(scores.mean(0), unfairness, budget, pooled.standard_error)
        self.best_params_ = {name: weights[best]}
        self.best_score_ = float(scores.mean(axis=0)[best])
        self.best_unfairness_ = float(unfairness[best])
        self.noise_floor_ = pooled.noise_floor(best)

        problems = [missed_budget(budget, unfairness, best)] if unfairness[best] > budget else []
        if budget < self.noise_floor_:
            problems.append(
                f"max_unfairness={budget:g} is below the noise floor, {self.noise_floor_:.3g}, "
                "which even a perfectly fair model exceeds one time in twenty on this data. "
                "Raise the budget, merge small groups or use more rows."
            )
        elif problems:
            problems.append(
                f"The noise floor is {self.noise_floor_:.3g}. Try larger fairness_weights, or a "
                "larger network."
            )
        if problems:
            warn(" ".join(problems))

    def predict(self, X: Any) -> np.ndarray:
        """Return the chosen model's predictions."""
        return self._best().predict(X)

    @available_if(_estimator_has("predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the chosen model's probabilities."""
        return self._best().predict_proba(X)

    @available_if(_estimator_has("decision_function"))
    def decision_function(self, X: Any) -> np.ndarray:
        """Return the chosen model's logits."""
        return self._best().decision_function(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the chosen model's score under `scoring`."""
        return score_model(self.scoring, self._best(), X, y, sample_weight)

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

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)


def _weight_name(estimator: Any) -> str:
    if isinstance(estimator, Pipeline):
        return f"{estimator.steps[-1][0]}__{_weight_name(estimator[-1])}"
    return "fairness_weight"


def _return_as() -> str:
    """Receive folds as they finish, on the joblib backends that can deliver them so."""
    backend, _ = get_active_backend()
    return "generator" if backend.supports_return_generator else "list"
