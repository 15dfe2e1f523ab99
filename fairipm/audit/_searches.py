"""What a fitted search tried, and why it chose as it did."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV

from fairipm._budget import BudgetRule, frontier
from fairipm._search import FairSearchCV
from fairipm._selection.scoring import score_name
from fairipm._wrappers import nested
from fairipm.audit._settings import keywords_text
from fairipm.metrics._scorers import FairnessScorer, as_scorer
from fairipm.plot._frontier import read_frontier

Budget = float | Mapping[Hashable, float]


class Certificate(NamedTuple):
    is_certified: bool
    bound: float
    confidence_level: float
    held_out: float  # the share of the search's rows


class SearchRecord(NamedTuple):
    kind: str
    rule: str  # "budget", "score" or "custom"
    score_name: str
    metric: str | None
    budget: Budget | None
    meets_budget: bool
    alternatives: pd.DataFrame
    frontier: dict[str, Any] | None  # the arguments of a FrontierDisplay
    certificate: Certificate | None
    warnings: list[str]
    changed: list[str]  # how the audit's question differs from the search's


def find_search(estimator: Any) -> Any:
    kinds = FairSearchCV, GridSearchCV, RandomizedSearchCV
    fitted = (step for step in nested(estimator) if "cv_results_" in getattr(step, "__dict__", {}))
    return next((step for step in fitted if isinstance(step, kinds)), None)


def budget_of(search: Any) -> tuple[FairnessScorer | None, Budget | None]:
    """Return a search's fairness scorer and budget, if they can be measured on other rows."""
    if isinstance(search, FairSearchCV):
        return as_scorer(search.metric), search.max_unfairness
    if search is not None and isinstance(rule := search.refit, BudgetRule):
        scorer = _scorers(search).get(rule.unfairness)
        if isinstance(scorer, FairnessScorer):
            return scorer, rule.max_unfairness
    return None, None


def read_search(search: Any, changed: list[str]) -> SearchRecord:
    return (_read_fair if isinstance(search, FairSearchCV) else _read_sklearn)(search, changed)


def _scorers(search: Any) -> dict[str, Any]:
    """Return the scorers by name. One function may give all the scores, and then there are none."""
    return search.scorer_ if isinstance(search.scorer_, dict) else {}


def _read_fair(search: Any, changed: list[str]) -> SearchRecord:
    results, best, budget = search.cv_results_, search.best_index_, search.max_unfairness
    columns = {
        "fairness weight": results["fairness_weight"],
        "score": results["mean_test_score"],
        "unfairness": results["unfairness"],
    }
    for key in results:
        if key.startswith("unfairness_") and key != "unfairness_bound":
            columns[f"unfairness: {key.removeprefix('unfairness_')}"] = results[key]
    certificate = None
    if search.confidence_level is not None:
        columns["upper bound"] = results["unfairness_bound"]
        certificate = Certificate(
            search.certified_,
            search.unfairness_bound_,
            search.confidence_level,
            search.certify_size,
        )
    drawn = read_frontier(search)
    is_over = drawn["unfairness"] > drawn["max_unfairness"]
    # A search that was saved in format 1 did not record its reasons.
    reasons = np.where(is_over, "over the budget", "within the budget, but not the best")
    columns["outcome"] = results.get("outcome", _with_chosen(reasons, best))
    return SearchRecord(
        kind=type(search).__name__,
        rule="budget",
        score_name=drawn["score_name"],
        metric=as_scorer(search.metric).metric,
        budget=budget,
        meets_budget=search.certified_ or not is_over[best],
        alternatives=pd.DataFrame(columns),
        frontier=drawn,
        certificate=certificate,
        warnings=list(search.fit_warnings_),
        changed=changed,
    )


def _read_sklearn(search: Any, changed: list[str]) -> SearchRecord:
    results, best, refit = search.cv_results_, search.best_index_, search.refit
    is_several = search.multimetric_
    columns: dict[str, Any] = {"parameters": list(map(keywords_text, results["params"]))}
    for key in (k.removeprefix("mean_test_") for k in results if k.startswith("mean_test_")):
        scorer = _scorers(search).get(key, search.scorer_)
        is_negated = isinstance(scorer, FairnessScorer) or key == getattr(refit, "unfairness", None)
        name = f"unfairness: {key}" if is_negated else f"score: {key}" if is_several else "score"
        columns[name] = results[f"mean_test_{key}"] * (-1 if is_negated else 1)

    name = str(refit) if is_several else score_name(search.scoring, search.best_estimator_)
    budget, drawn, is_over = None, None, np.zeros(len(results["params"]), dtype=bool)
    if isinstance(refit, BudgetRule):
        rule, budget, drawn = "budget", refit.max_unfairness, read_frontier(search)
        scores, unfairness = frontier(results, refit.score, refit.unfairness)
        is_over = unfairness > budget
        reasons = np.select(
            [np.isnan(scores + unfairness), is_over, scores == scores[best]],
            ["has no score", "over the budget in validation", "same score, but no fairer"],
            "lower score",
        )
    elif callable(refit):
        rule, name, reasons = "custom", "", np.full(len(is_over), "not picked by the rule")
    else:
        rule, scores = "score", results[f"mean_test_{refit if is_several else 'score'}"]
        reasons = np.select(
            [np.isnan(scores), scores == scores[best]],
            ["has no score", "same score, but listed later"],
            "lower score",
        )
    scorer = budget_of(search)[0]
    return SearchRecord(
        kind=type(search).__name__,
        rule=rule,
        score_name=name,
        metric=None if scorer is None else scorer.metric,
        budget=budget,
        meets_budget=not is_over[best],
        alternatives=pd.DataFrame({**columns, "outcome": _with_chosen(reasons, best)}),
        frontier=drawn,
        certificate=None,
        warnings=[],
        changed=changed,
    )


def _with_chosen(reasons: np.ndarray, best: int) -> list[str]:
    return ["chosen" if index == best else str(reason) for index, reason in enumerate(reasons)]
