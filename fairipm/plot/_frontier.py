"""A search's candidates: score against unfairness."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils.validation import check_is_fitted

from fairipm._budget import BudgetRule, frontier
from fairipm._core import Columns, MatrixLike
from fairipm._core.state import fitted_parameters
from fairipm._data.problem import Data, Metadata
from fairipm._input.containers import as_mapping
from fairipm._measure.models import complete_rule, metadata_for, respond
from fairipm._measure.rule import Rule
from fairipm._search import FairSearchCV
from fairipm._selection.effects import by_group
from fairipm._selection.evaluator import Evaluator
from fairipm._selection.scoring import score_name
from fairipm.metrics._resampling import fair_draws, noise_floor
from fairipm.metrics._scorers import FairnessScorer
from fairipm.plot._drawing import AS_TYPED, add_legend, pyplot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The groups' lines take the next marker each time that the default colours run out.
_MARKERS = "os^"
_N_COLORS = 10
_MOST_NAMED = 20  # the most groups in the legend
_DRAWS_FOR_FLOOR = 200


@dataclass(eq=False, repr=False, kw_only=True)
class FrontierDisplay:
    """Score against unfairness, with the budget, the noise floor and the chosen model.

    For a `FairSearchCV`, each point is labelled with the share of decisions that it changes, and a
    second panel shows what the candidates do to each group.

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
    lowest_score : float or None
        The least that a search with `max_score_loss` allowed.
    decisions_changed : array of shape (n_candidates,) or None
        The share of rows that each candidate decides otherwise than the ordinary model.
    group_values : dict or None
        Maps each group's name to an array of shape (n_candidates,).
    group_values_name : str
        What those values are.

    Attributes
    ----------
    figure_ : matplotlib Figure
    ax_ : matplotlib Axes
    group_ax_ : matplotlib Axes or None
        The groups' panel, which is drawn only on a new figure.
    """

    scores: ArrayLike
    unfairness: ArrayLike
    fairness_weights: Sequence[float] | None = None
    max_unfairness: float | None = None
    noise_floor: float | None = None
    best_index: int | None = None
    score_name: str = "score"
    unfairness_name: str = "unfairness"
    bounds: Sequence[float] | None = None
    ordinary_index: int | None = None
    lowest_score: float | None = None
    decisions_changed: Sequence[float] | None = None
    group_values: Mapping[str, ArrayLike] | None = None
    group_values_name: str = "share selected"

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
            floor, which is that of its unfairness: a mean over the folds.
        score, unfairness : str
            Keys of a scikit-learn search's `scoring`. By default, those of `best_within_budget`.
        ax : matplotlib Axes
        """
        check_is_fitted(search, "cv_results_")
        display = read_frontier(search, score, unfairness)
        if X is not None and not isinstance(search, FairSearchCV):
            scorer = search.scorer_[unfairness or search.refit.unfairness]
            if not isinstance(scorer, FairnessScorer):
                raise ValueError("A noise floor needs a scorer from make_fairness_scorer. Omit X.")
            given = Metadata(sensitive_features, control_features)
            display.noise_floor = _noise_floor(search, scorer.rule, X, y, given, groups)
        return cls(**vars(display)).plot(ax=ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or else on a new figure."""
        self.group_ax_: Axes | None = None
        if ax is None and self.group_values:
            _, axes = pyplot().subplots(ncols=2, figsize=(12, 4.8), layout="constrained")
            ax, self.group_ax_ = axes
        elif ax is None:
            _, ax = pyplot().subplots(layout="constrained")
        self._draw_scores(ax)
        if self.group_ax_ is not None:
            self._draw_groups(self.group_ax_)
        self.figure_ = ax.figure
        self.ax_ = ax
        return self

    def _draw_scores(self, ax: Axes) -> None:
        """Draw the panel of score against unfairness."""
        points = np.column_stack([self.unfairness, self.scores])
        self._draw_candidates(ax, points)
        self._draw_limits(ax)
        self._mark_ordinary_and_chosen(ax, points)
        ax.margins(x=0.12)  # which leaves room for the last point's label
        ax.set_xlim(left=0)
        ax.set_xlabel(f"Validation {self.unfairness_name}", **AS_TYPED)
        ax.set_ylabel(f"Validation {self.score_name}", **AS_TYPED)
        if self.decisions_changed is None:
            ax.legend(loc="best")
            return
        beside = {"xytext": (5, -11), "textcoords": "offset points", "fontsize": "x-small"}
        for point, share in zip(points, self.decisions_changed, strict=True):
            ax.annotate(f"{share:.1%}", tuple(point), **beside)  # type: ignore[arg-type]
        ax.legend(loc="best", title="Labels: decisions changed")

    def _draw_candidates(self, ax: Axes, points: np.ndarray) -> None:
        """Draw each candidate and its bound. Distinct values of λ are joined in their order."""
        weights = self.fairness_weights
        if weights is None:
            ax.plot(*points.T, "o", label="Candidates")
        else:
            are_distinct = len(set(weights)) == len(weights)
            in_order = points[np.argsort(weights)]
            ax.plot(*in_order.T, "o-" if are_distinct else "o", label="Candidates")
        if self.bounds is not None:  # these, and not the points, had to be within the budget
            ax.hlines(self.scores, self.unfairness, self.bounds, color="0.4", linestyle=":")
            ax.plot(self.bounds, self.scores, "|", color="0.4", ms=10, label="Upper bound")

    def _draw_limits(self, ax: Axes) -> None:
        """Draw the noise floor, the budget and the lowest score allowed."""
        if self.noise_floor is not None:
            label = f"Noise floor, {self.noise_floor:.2g}"
            ax.axvspan(0, self.noise_floor, color="0.5", alpha=0.25, lw=0, zorder=0, label=label)
        if self.max_unfairness is not None:
            label = f"Budget, {self.max_unfairness:g}"
            ax.axvline(self.max_unfairness, color="tab:red", linestyle="--", label=label)
        if self.lowest_score is not None:
            label = f"Lowest score allowed, {self.lowest_score:.4g}"
            ax.axhline(self.lowest_score, color="tab:red", linestyle="--", label=label)

    def _mark_ordinary_and_chosen(self, ax: Axes, points: np.ndarray) -> None:
        if self.ordinary_index is not None:
            ax.plot(*points[self.ordinary_index], "s", color="0.2", ms=8, label="Ordinary model")
        if self.best_index is not None:
            label = "Chosen"
            if self.fairness_weights is not None:
                label += f", λ = {self.fairness_weights[self.best_index]:g}"
            ax.plot(*points[self.best_index], "*", color="tab:orange", ms=16, label=label)

    def _draw_groups(self, ax: Axes) -> None:
        """Draw the panel of what the candidates do to each group."""
        assert self.group_values is not None
        unfairness = np.asarray(self.unfairness)
        order = np.argsort(unfairness)
        lines = []
        for index, values in enumerate(self.group_values.values()):
            marker = _MARKERS[index // _N_COLORS % len(_MARKERS)]
            lines += ax.plot(unfairness[order], np.asarray(values)[order], marker=marker, ms=4)
        if self.best_index is not None:
            ax.axvline(unfairness[self.best_index], color="tab:orange", linestyle=":")
        ax.set_xlabel(f"Validation {self.unfairness_name}", **AS_TYPED)
        ax.set_ylabel(f"Each group's {self.group_values_name}", **AS_TYPED)
        names = list(self.group_values)[:_MOST_NAMED]
        add_legend(ax, lines[:_MOST_NAMED], names, loc="upper left", bbox_to_anchor=(1, 1))


def _noise_floor(search: Any, stated: Rule, X: Any, y: Any, given: Metadata, groups: Any) -> float:
    """Return the noise floor of a scikit-learn search's unfairness, a mean over its folds."""
    model = search.best_estimator_
    rule = complete_rule(model, stated).but(max_unfairness=1)  # an evaluator needs some budget
    data = Data.checked(X, y, metadata_for(model, X, given, rule, stated), groups)
    evaluator = Evaluator(rule, data)
    y_pred = respond(model, data.X, rule, data.metadata)
    splitter = check_cv(search.cv, data.y, classifier=is_classifier(search))
    draws = [
        fair_draws(evaluator.compare(test, y_pred[test]), _DRAWS_FOR_FLOOR, seed).max(axis=0)
        for seed, (_, test) in enumerate(splitter.split(data.X, data.y, data.clusters))
    ]
    return noise_floor(np.mean(draws, axis=0)).item()


def read_frontier(
    search: Any, score: str | None = None, unfairness: str | None = None
) -> FrontierDisplay:
    """Return a fitted search's display, without drawing it."""
    if isinstance(search, FairSearchCV):
        return _read_fair_search(search)
    return _read_sklearn_search(search, score, unfairness)


def _read_sklearn_search(search: Any, score: str | None, unfairness: str | None) -> FrontierDisplay:
    results = search.cv_results_
    budget = None
    if isinstance(search.refit, BudgetRule):
        score = score or search.refit.score
        unfairness = unfairness or search.refit.unfairness
        if unfairness == search.refit.unfairness:
            budget = search.refit.max_unfairness
    scores, values = frontier(results, score, unfairness)
    weight_keys = [key for key in results if key.endswith("_fairness_weight")]
    weights = None
    if weight_keys:
        weights = np.ma.filled(results[weight_keys[0]].astype(float), np.nan).tolist()
    return FrontierDisplay(
        scores=scores,
        unfairness=values,
        fairness_weights=weights,
        max_unfairness=budget,
        best_index=getattr(search, "best_index_", None),
        score_name=str(score),
        unfairness_name=f"unfairness ({unfairness})",
    )


def _read_fair_search(search: Any) -> FrontierDisplay:
    rule = complete_rule(search)
    scoring = fitted_parameters(search)["scoring"]
    results = search.cv_results_
    values = results["unfairness"]
    floor = search.noise_floor_
    bounds = None if np.isnan(results["unfairness_bound"]).all() else results["unfairness_bound"]
    metric = "1 − impact ratio" if rule.metric_name == "ratio" else rule.metric_name
    axis_name = f"unfairness ({metric})"

    budget = as_mapping(rule.max_unfairness)
    if isinstance(budget, Mapping):
        finite = {name: each for name, each in budget.items() if each != np.inf}
        if len(set(finite.values())) > 1:
            # Unequal budgets share an axis only as multiples of each one's own.
            multiples = [results[f"unfairness_{name}"] / each for name, each in finite.items()]
            values = np.max(multiples, axis=0)
            budget = 1.0
            floor = np.nan
            bounds = None
            axis_name += ", as a multiple of its budget"
        else:
            budget = max(finite.values())

    group_values_name, group_values = by_group(results)
    return FrontierDisplay(
        scores=results["mean_test_score"],
        unfairness=values,
        fairness_weights=results.get("fairness_weight"),
        ordinary_index=0 if "max_unfairness" in results else None,
        max_unfairness=None if budget == np.inf else budget,
        lowest_score=vars(search)["_lowest_score"],
        noise_floor=None if np.isnan(floor) else floor,
        best_index=search.best_index_,
        score_name=score_name(scoring, search.best_estimator_),
        unfairness_name=axis_name,
        bounds=bounds,
        decisions_changed=results.get("decisions_changed"),
        group_values=group_values,
        group_values_name=group_values_name,
    )
