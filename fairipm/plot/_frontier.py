"""A search's candidates: score against unfairness."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from fairipm._budget import BudgetRule, frontier
from fairipm._data.frames import as_mapping
from fairipm._data.metadata import Metadata
from fairipm._search import FairSearchCV
from fairipm._selection.evaluator import mean_fold_noise_floor
from fairipm._selection.scoring import score_name
from fairipm._selection.splits import Data
from fairipm._types import Columns, MatrixLike
from fairipm.metrics._responses import with_columns
from fairipm.metrics._scorers import FairnessScorer
from fairipm.metrics._specification import resolve
from fairipm.plot._matplotlib import AS_TYPED, pyplot

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class FrontierDisplay:
    """Score against unfairness, with the budget, the noise floor and the chosen model.

    Build one with `from_estimator`.

    Parameters
    ----------
    scores, unfairness : arrays of shape (n_candidates,)
    fairness_weights : array of shape (n_candidates,) or None
        Each candidate's λ. If they are distinct, the points are joined in their order.
    max_unfairness, noise_floor : float or None
    best_index : int or None
    score_name, unfairness_name : str
    bounds : array of shape (n_candidates,) or None
        The upper confidence bounds of a search that certifies, with NaN where there is none.
    ordinary_index : int or None
        Where the candidates are budgets, the position of the model that has none.

    Attributes
    ----------
    figure_ : matplotlib Figure
    ax_ : matplotlib Axes
    """

    bounds: Sequence[float] | None = None  # for a display that was saved without them
    ordinary_index: int | None = None

    def __init__(
        self,
        *,
        scores: Sequence[float],
        unfairness: Sequence[float],
        fairness_weights: Sequence[float] | None = None,
        max_unfairness: float | None = None,
        noise_floor: float | None = None,
        best_index: int | None = None,
        score_name: str = "score",
        unfairness_name: str = "unfairness",
        bounds: Sequence[float] | None = None,
        ordinary_index: int | None = None,
    ) -> None:
        self.scores = np.asarray(scores)
        self.unfairness = np.asarray(unfairness)
        self.fairness_weights = fairness_weights
        self.max_unfairness = max_unfairness
        self.noise_floor = noise_floor
        self.best_index = best_index
        self.score_name = score_name
        self.unfairness_name = unfairness_name
        self.bounds = bounds
        self.ordinary_index = ordinary_index

    @classmethod
    def from_estimator(
        cls,
        search: BaseEstimator,
        X: MatrixLike | None = None,
        y: ArrayLike | None = None,
        *,
        sensitive_features: Columns | None = None,
        control_features: Columns | None = None,
        groups: ArrayLike | None = None,
        score: str | None = None,
        unfairness: str | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Plot a fitted `FairSearchCV`, `GridSearchCV` or `RandomizedSearchCV`.

        Parameters
        ----------
        search : fitted search
            A `FairSearchCV` needs no other argument.
        X, y, sensitive_features, control_features, groups
            The search's training data. Only with these does a scikit-learn search get a noise
            floor: that of its mean over folds, without lambdas.
        score, unfairness : str
            Keys of a scikit-learn search's `scoring`. By default, those of `best_within_budget`.
        ax : matplotlib Axes
        """
        check_is_fitted(search, "cv_results_")
        arguments = read_frontier(search, score, unfairness)
        if X is not None and not isinstance(search, FairSearchCV):
            scorer = search.scorer_[unfairness or search.refit.unfairness]
            if not isinstance(scorer, FairnessScorer):
                raise ValueError(
                    "The noise floor needs a scorer from make_fairness_scorer. Leave out X."
                )
            metadata = Metadata(
                sensitive_features=sensitive_features, control_features=control_features
            )
            data = Data.checked(X, y, with_columns(X, metadata, resolve(scorer.settings)), groups)
            arguments["noise_floor"] = mean_fold_noise_floor(search, scorer, data)
        return cls(**arguments).plot(ax=ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or else on a new figure."""
        if ax is None:
            _, ax = pyplot().subplots(layout="constrained")
        lambdas, best = self.fairness_weights, self.best_index
        joined = lambdas is not None and len(set(lambdas)) == len(lambdas)
        order = np.arange(len(self.scores)) if lambdas is None else np.argsort(lambdas)
        ax.plot(
            self.unfairness[order], self.scores[order], "o-" if joined else "o", label="Candidates"
        )
        if self.bounds is not None:  # these, and not the points, had to be within the budget
            ax.hlines(self.scores, self.unfairness, self.bounds, color="0.4", linestyle=":")
            ax.plot(self.bounds, self.scores, "|", color="0.4", ms=10, label="Upper bound")
        if self.noise_floor is not None:
            label = f"Noise floor, {self.noise_floor:.2g}"
            ax.axvspan(0, self.noise_floor, color="0.5", alpha=0.25, lw=0, zorder=0, label=label)
        if self.max_unfairness is not None:
            label = f"Budget, {self.max_unfairness:g}"
            ax.axvline(self.max_unfairness, color="tab:red", linestyle="--", label=label)
        if self.ordinary_index is not None:
            point = self.unfairness[self.ordinary_index], self.scores[self.ordinary_index]
            ax.plot(*point, "s", color="0.2", ms=8, label="Ordinary model")
        if best is not None:
            label = "Chosen" if lambdas is None else f"Chosen, λ = {lambdas[best]:g}"
            point = self.unfairness[best], self.scores[best]
            ax.plot(*point, "*", color="tab:orange", ms=16, label=label)
        ax.set_xlim(left=0)
        ax.set_xlabel(f"Validation {self.unfairness_name}", **AS_TYPED)
        ax.set_ylabel(f"Validation {self.score_name}", **AS_TYPED)
        ax.legend(loc="best")
        self.figure_, self.ax_ = ax.figure, ax
        return self


def read_frontier(
    search: Any, score: str | None = None, unfairness: str | None = None
) -> dict[str, Any]:
    """Return the arguments of a `FrontierDisplay`."""
    if isinstance(search, FairSearchCV):
        return _read_fair_search(search)
    results, budget = search.cv_results_, None
    if isinstance(search.refit, BudgetRule):
        score, unfairness = score or search.refit.score, unfairness or search.refit.unfairness
        budget = search.refit.max_unfairness if unfairness == search.refit.unfairness else None
    scores, values = frontier(results, score, unfairness)
    swept = [key for key in results if key.endswith("_fairness_weight")]
    lambdas = np.ma.filled(results[swept[0]].astype(float), np.nan).tolist() if swept else None
    return {
        "scores": scores,
        "unfairness": values,
        "fairness_weights": lambdas,
        "max_unfairness": budget,
        "best_index": getattr(search, "best_index_", None),
        "score_name": str(score),
        "unfairness_name": f"unfairness ({unfairness})",
    }


def _read_fair_search(search: FairSearchCV) -> dict[str, Any]:
    specification, scoring = search.__fair_search__()
    results, budget = search.cv_results_, as_mapping(specification.max_unfairness)
    values, floor = results["unfairness"], search.noise_floor_
    metric = specification.metric_name
    name = f"unfairness ({'1 − impact ratio' if metric == 'ratio' else metric})"
    bounds = results.get("unfairness_bound")
    bounds = None if bounds is None or np.isnan(bounds).all() else bounds
    if isinstance(budget, Mapping) and len(set(budget.values())) > 1:
        # Unequal budgets share an axis only as multiples of each one's own.
        values = np.max(
            [results[f"unfairness_{key}"] / each for key, each in budget.items()], axis=0
        )
        budget, floor, bounds, name = 1.0, None, None, f"{name}, as a multiple of its budget"
    elif isinstance(budget, Mapping):
        budget = max(budget.values())
    return {
        "scores": results["mean_test_score"],
        "unfairness": values,
        "fairness_weights": results.get("fairness_weight"),
        "ordinary_index": 0 if "max_unfairness" in results else None,
        "max_unfairness": budget,
        "noise_floor": None if floor is None or np.isnan(floor) else floor,
        "best_index": search.best_index_,
        "score_name": score_name(scoring, search.best_estimator_),
        "unfairness_name": name,
        "bounds": bounds,
    }
