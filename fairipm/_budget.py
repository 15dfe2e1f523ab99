"""The rule that picks the best model within a fairness budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fairipm._core.migrations import OnceText
from fairipm._core.warnings import held_warnings, warn
from fairipm._input.parameters import check_number

UNINFORMATIVE_SCORE = (
    "The score cannot tell the candidates apart. If it is accuracy, which ties when one class is "
    "rare, use one that reads the probabilities, such as 'roc_auc' or 'neg_log_loss'."
)
# Scores tell the candidates apart only if their range is over this share of the chosen score.
_NEGLIGIBLE_RANGE = 1e-3


def check_any_usable(scores: np.ndarray, unfairness: np.ndarray) -> np.ndarray:
    """Flag the candidates that have both a score and an unfairness, and raise if none has."""
    usable = ~np.isnan(scores + unfairness)
    if not usable.any():
        raise ValueError(
            "Every candidate's score or unfairness is NaN, so none can be chosen; the warnings "
            "above say why. A fairness scorer needs sklearn.set_config(enable_metadata_routing="
            "True) with sensitive_features= passed to fit, or else sensitive_columns=."
        )
    return usable


def missed_budget(budget: float, lowest: float, chosen: float, of: str = "") -> str:
    """Return the warning that no candidate meets the budget."""
    return (
        f"No candidate meets max_unfairness={budget:.3g}{of}: the lowest unfairness is "
        f"{lowest:.3g}. The best score within noise of that was chosen, at {chosen:.3g}."
    )


def frontier(
    cv_results: Mapping[str, Any], score: str | None, unfairness: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's mean score and positive mean unfairness from `cv_results_`."""
    names = [key.removeprefix("mean_test_") for key in cv_results if key.startswith("mean_test_")]
    if score not in names or unfairness not in names:
        raise ValueError(
            f"score={score!r} and unfairness={unfairness!r} must be keys of the search's scoring "
            f"dict, which has {names}."
        )
    scores = np.asarray(cv_results[f"mean_test_{score}"], float)
    negated = np.asarray(cv_results[f"mean_test_{unfairness}"], float)
    if (negated > 0).any():
        raise ValueError(
            f"The scorer {unfairness!r} gave positive values, but must return the negated "
            "unfairness. Use make_fairness_scorer, or make_scorer with greater_is_better=False."
        )
    return scores, -negated


@dataclass(eq=False, repr=False)
class BudgetRule(OnceText):
    """A `refit` callable that equals the score's name, by which a search's `score` looks it up.

    It is no `str`, because skops would save it as one, and a reloaded search would have no budget.
    """

    score: str
    unfairness: str
    max_unfairness: float

    def __eq__(self, other: object) -> bool:
        if isinstance(other, BudgetRule):
            return vars(self) == vars(other)
        return self.score == other

    def __hash__(self) -> int:
        return hash(self.score)

    def __radd__(self, prefix: str) -> str:
        return prefix + self.score

    def __str__(self) -> str:
        return self.score

    def __call__(self, cv_results: dict[str, Any]) -> int:
        scores, unfairness = frontier(cv_results, self.score, self.unfairness)
        usable = check_any_usable(scores, unfairness)
        if unfairness[usable].max() <= 1 < self.max_unfairness:
            raise ValueError(
                f"max_unfairness={self.max_unfairness!r} limits nothing, because no candidate's "
                "unfairness is over 1. For 5%, pass 0.05."
            )
        fairest = int(np.where(usable, unfairness, np.inf).argmin())
        limit = self.max_unfairness
        if unfairness[fairest] > limit:
            limit = unfairness[fairest] + self._standard_error(cv_results, fairest)
        within = np.flatnonzero(usable & (unfairness <= limit))
        best_then_fairest = np.lexsort((unfairness[within], -scores[within]))
        chosen = int(within[best_then_fairest[0]])
        if unfairness[chosen] > self.max_unfairness:
            missed = missed_budget(self.max_unfairness, unfairness[fairest], unfairness[chosen])
            warn(
                f"{missed} Small folds have a high noise floor; FairSearchCV pools them, which "
                "lowers it."
            )
        n_tied = np.count_nonzero(scores[within] == scores[chosen])
        score_range = np.nanmax(scores) - np.nanmin(scores)
        if n_tied > 1 and score_range <= _NEGLIGIBLE_RANGE * abs(scores[chosen]):
            warn(f"{UNINFORMATIVE_SCORE} The fairest of {n_tied} tied candidates was chosen.")
        return chosen

    def _standard_error(self, cv_results: Mapping[str, Any], index: int) -> float:
        """Return the standard error of one candidate's mean unfairness over the splits."""
        suffix = f"_test_{self.unfairness}"
        n_splits = sum(key.startswith("split") and key.endswith(suffix) for key in cv_results)
        # The stored deviation divides by the number of splits, not by one less.
        return cv_results[f"std{suffix}"][index] / np.sqrt(max(n_splits - 1, 1))

    def __repr__(self) -> str:
        return (
            f"best_within_budget(score={self.score!r}, unfairness={self.unfairness!r}, "
            f"max_unfairness={self.max_unfairness!r})"
        )


def budget_refit_of(search: Any) -> BudgetRule | None:
    """Return the `BudgetRule` by which a fitted search chose its model, or None."""
    attributes = getattr(search, "__dict__", {})
    if not isinstance(attributes.get("refit"), BudgetRule) or "best_index_" not in attributes:
        return None
    # `refit` may have been replaced since the fit, which shows if it would now choose another.
    with held_warnings():
        chosen = search.refit(search.cv_results_)
    return search.refit if chosen == search.best_index_ else None


def best_within_budget(*, score: str, unfairness: str, max_unfairness: float) -> BudgetRule:
    """Make a `refit` rule for scikit-learn's searches: the best score within a fairness budget.

    It skips NaN and breaks ties toward the fairer model. If nothing meets the budget, it warns
    and takes the best score within one standard error of the lowest unfairness. It also warns if
    all scores tie. It sees only the folds' results, so unlike `FairSearchCV` it cannot check the
    refitted model.

    Parameters
    ----------
    score, unfairness : str
        Keys of the search's `scoring` dict: the score to maximise, and a fairness scorer.
    max_unfairness : float
        The budget, as a positive number, although the scorer is negated.

    Examples
    --------
    >>> rule = best_within_budget(score="r2", unfairness="ks", max_unfairness=0.05)
    >>> rule({"mean_test_r2": [0.9, 0.8, 0.7], "mean_test_ks": [-0.2, -0.04, -0.01]})
    1
    """
    check_number("max_unfairness", max_unfairness, strict=True)
    return BudgetRule(score, unfairness, max_unfairness)
