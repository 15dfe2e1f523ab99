"""A search's candidates: score against unfairness."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fairipm._budget import BudgetRule, frontier
from fairipm._search import FairSearchCV
from fairipm._selection.folds import mean_fold_noise_floor
from fairipm.metrics._scorers import FairnessScorer
from fairipm.plot._matplotlib import AS_TYPED, pyplot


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

    Attributes
    ----------
    figure_ : matplotlib Figure
    ax_ : matplotlib Axes
    """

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
    ) -> None:
        self.scores = np.asarray(scores)
        self.unfairness = np.asarray(unfairness)
        self.fairness_weights = fairness_weights
        self.max_unfairness = max_unfairness
        self.noise_floor = noise_floor
        self.best_index = best_index
        self.score_name = score_name
        self.unfairness_name = unfairness_name

    @classmethod
    def from_estimator(
        cls,
        search: Any,
        X: Any = None,
        y: Any = None,
        *,
        sensitive_features: Any = None,
        groups: Any = None,
        score: str | None = None,
        unfairness: str | None = None,
        ax: Any = None,
    ) -> Self:
        """Plot a fitted `FairSearchCV`, `GridSearchCV` or `RandomizedSearchCV`.

        Parameters
        ----------
        search : fitted search
            A `FairSearchCV` needs no other argument.
        X, y, sensitive_features, groups
            The search's training data. Only with these does a scikit-learn search get a noise
            floor: that of its mean over folds, without weights.
        score, unfairness : str
            Keys of a scikit-learn search's `scoring`. By default, those of `best_within_budget`.
        ax : matplotlib Axes
        """
        check_is_fitted(search, "cv_results_")
        if isinstance(search, FairSearchCV):
            return cls(**_read_fair_search(search)).plot(ax=ax)
        budget = None
        if isinstance(search.refit, BudgetRule):
            score, unfairness = score or str(search.refit), unfairness or search.refit.unfairness
            budget = search.refit.max_unfairness if unfairness == search.refit.unfairness else None
        results = search.cv_results_
        scores, values = frontier(results, score, unfairness)
        floor = None
        if X is not None:
            scorer = search.scorer_[unfairness]
            if not isinstance(scorer, FairnessScorer):
                raise ValueError(
                    "The noise floor needs a scorer from make_fairness_scorer. Leave out X."
                )
            floor = mean_fold_noise_floor(search, scorer, X, y, sensitive_features, groups)
        swept = [key for key in results if key.endswith("_fairness_weight")]
        return cls(
            scores=scores,
            unfairness=values,
            fairness_weights=np.ma.filled(results[swept[0]].astype(float), np.nan).tolist()
            if swept
            else None,
            max_unfairness=budget,
            noise_floor=floor,
            best_index=getattr(search, "best_index_", None),
            score_name=str(score),
            unfairness_name=f"unfairness ({unfairness})",
        ).plot(ax=ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw on `ax`, or else on a new figure."""
        if ax is None:
            _, ax = pyplot().subplots(layout="constrained")
        weights, best = self.fairness_weights, self.best_index
        joined = weights is not None and len(set(weights)) == len(weights)
        order = np.arange(len(self.scores)) if weights is None else np.argsort(weights)
        ax.plot(
            self.unfairness[order], self.scores[order], "o-" if joined else "o", label="Candidates"
        )
        if self.noise_floor is not None:
            label = f"Noise floor, {self.noise_floor:.2g}"
            ax.axvspan(0, self.noise_floor, color="0.88", zorder=0, label=label)
        if self.max_unfairness is not None:
            label = f"Budget, {self.max_unfairness:g}"
            ax.axvline(self.max_unfairness, color="C3", linestyle="--", label=label)
        if best is not None:
            label = "Chosen" if weights is None else f"Chosen, λ = {weights[best]:g}"
            ax.plot(self.unfairness[best], self.scores[best], "*", color="C1", ms=16, label=label)
        ax.set_xlim(left=0)
        ax.set_xlabel(f"Validation {self.unfairness_name}", **AS_TYPED)
        ax.set_ylabel(f"Validation {self.score_name}", **AS_TYPED)
        ax.legend(loc="best")
        self.figure_, self.ax_ = ax.figure, ax
        return self


def _read_fair_search(search: FairSearchCV) -> dict[str, Any]:
    default = "accuracy" if hasattr(search, "classes_") else "R²"
    name = search.scoring or default
    return {
        "scores": search.cv_results_["mean_test_score"],
        "unfairness": search.cv_results_["unfairness"],
        "fairness_weights": search.cv_results_["fairness_weight"],
        "max_unfairness": search.max_unfairness,
        "noise_floor": search.noise_floor_,
        "best_index": search.best_index_,
        "score_name": name if isinstance(name, str) else "score",
        "unfairness_name": f"unfairness ({search._fairness_scorer().metric})",
    }
