"""What a fitted search tried, and why it chose as it did."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV

from fairipm._budget import BudgetRule, frontier
from fairipm._data.frames import as_mapping
from fairipm._data.metadata import Metadata
from fairipm._grouping import check_grouping
from fairipm._search import FairSearchCV, was_refitted
from fairipm._selection.coverage import is_anonymous, uncovered
from fairipm._selection.pipelines import last_step
from fairipm._selection.scoring import score_name
from fairipm._types import Budget, Label
from fairipm._warnings import held_warnings
from fairipm._wrappers import nested
from fairipm.audit._evidence import Compared
from fairipm.audit._settings import keywords_text
from fairipm.metrics._registry import own_params
from fairipm.metrics._responses import describe, from_columns, method_of
from fairipm.metrics._scorers import FairnessScorer
from fairipm.metrics._specification import Specification, resolve
from fairipm.plot._frontier import read_frontier

AnySearch: TypeAlias = FairSearchCV | GridSearchCV | RandomizedSearchCV


@dataclass(frozen=True, kw_only=True)
class Certificate:
    is_certified: bool
    record: dict[str, Any] | None  # the search's `certificate_`, which format 2 did not save
    is_anonymous: bool


@dataclass(frozen=True, kw_only=True)
class SearchRecord:
    kind: str
    rule: str  # "budget", "score" or "custom"
    score_name: str
    metric: str | None
    budget: Budget | None
    meets_budget: bool
    alternatives: pd.DataFrame
    best_index: int
    frontier: dict[str, Any] | None  # the arguments of a FrontierDisplay
    certificate: Certificate | None = None
    warnings: list[str]
    changed: list[str]  # how the audit's question differs from the search's


def find_search(estimator: BaseEstimator) -> AnySearch | None:
    fitted = (step for step in nested(estimator) if "cv_results_" in getattr(step, "__dict__", {}))
    return next((step for step in fitted if isinstance(step, AnySearch)), None)


def searched_for(search: AnySearch | None) -> Specification | None:
    """Return what a search measured against its budget, if other rows can be measured so too."""
    if isinstance(search, FairSearchCV):
        return search.__fair_search__()[0]
    if search is None or (rule := _rule_of(search)) is None:
        return None
    scorer = _scorers(search).get(rule.unfairness)
    if not isinstance(scorer, FairnessScorer):
        return None
    return resolve(describe(search), scorer.settings, {"max_unfairness": rule.max_unfairness})


def _rule_of(search: Any) -> BudgetRule | None:
    """`refit` may have been replaced since the fit, which shows if it would now choose another."""
    if not isinstance(search.refit, BudgetRule):
        return None
    with held_warnings():
        return search.refit if search.refit(search.cv_results_) == search.best_index_ else None


def read_search(
    estimator: BaseEstimator, model: Compared, metadata: Metadata
) -> SearchRecord | None:
    if (search := find_search(estimator)) is None:
        return None
    changed = list(dict.fromkeys(_differences(estimator, search, model, metadata)))
    return (_read_fair if isinstance(search, FairSearchCV) else _read_sklearn)(search, changed)


def _differences(
    estimator: BaseEstimator, search: AnySearch, model: Compared, metadata: Metadata
) -> Iterator[str]:
    if (before := searched_for(search)) is None:
        return
    if isinstance(search, FairSearchCV) and was_refitted(search):
        yield "the model, which has been fitted again since"
    now = model.specification
    if before.metric != now.metric:
        yield "the metric"
        return
    earlier, later = (
        {name: getattr(each, name) for name in ("criterion", "n_strata", "loss", "power")}
        | {"grouping": check_grouping(each.grouping), "response_method": method_of(each, search)}
        | own_params(each)
        for each in (before, now)
    )
    yield from (
        name for name in earlier | later if repr(earlier.get(name)) != repr(later.get(name))
    )
    if _positive(before) != _positive(now):
        yield "pos_label"
    if last_step(estimator) is not search:
        yield "the model, which wraps the search"
    if (certificate := getattr(search, "certificate_", None)) is not None:
        yield from uncovered(certificate, model.ruled)
    elif (fitted_with := getattr(search, "fit_metadata_", None)) is not None:
        only_one = {*fitted_with, *from_columns(before)} ^ set(metadata.given())
        names = {"control_features": "the controls", "sample_weight": "the weights"}
        yield from (names[each] for each in names if each in only_one)


def _positive(specification: Specification) -> Label:
    labels = specification.classes or []
    is_implied = specification.pos_label is None and len(labels) == 2
    return labels[1] if is_implied else specification.pos_label


def _scorers(search: Any) -> dict[str, Any]:
    """Return the scorers by name. One function may give all the scores, and then there are none."""
    return search.scorer_ if isinstance(search.scorer_, dict) else {}


def _read_fair(search: Any, changed: list[str]) -> SearchRecord:
    results, best, specification = search.cv_results_, search.best_index_, searched_for(search)
    assert specification is not None
    title, key = "fairness weight", "fairness_weight"
    if key not in results:
        title, key = "training budget", "max_unfairness"
    columns = {
        title: results[key],
        "score": results["mean_test_score"],
        "unfairness": results["unfairness"],
    }
    for key in results:
        if key.startswith("unfairness_") and key != "unfairness_bound":
            columns[f"unfairness: {key.removeprefix('unfairness_')}"] = results[key]
    certificate, record = None, search.certificate_
    if not np.isnan(search.unfairness_bound_):
        columns["upper bound"] = results["unfairness_bound"]
        certificate = Certificate(
            is_certified=vars(search)["_certified"],
            record=record,
            is_anonymous=record is not None and is_anonymous(record),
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
        metric=specification.metric_name,
        budget=as_mapping(specification.max_unfairness),
        meets_budget=search.certified_ or not is_over[best],
        alternatives=pd.DataFrame(columns),
        best_index=best,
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
        means = results[f"mean_test_{key}"]
        if isinstance(scorer, FairnessScorer) or key == getattr(refit, "unfairness", None):
            columns[f"unfairness: {key}"] = -means
        else:
            columns[f"score: {key}" if is_several else "score"] = means

    name = str(refit) if is_several else score_name(search.scoring, search.best_estimator_)
    budget, drawn, is_over = None, None, np.zeros(len(results["params"]), dtype=bool)
    if _rule_of(search) is not None:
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
    searched = searched_for(search)
    return SearchRecord(
        kind=type(search).__name__,
        rule=rule,
        score_name=name,
        metric=None if searched is None else searched.metric_name,
        budget=budget,
        meets_budget=not is_over[best],
        alternatives=pd.DataFrame({**columns, "outcome": _with_chosen(reasons, best)}),
        best_index=best,
        frontier=drawn,
        warnings=[],
        changed=changed,
    )


def _with_chosen(reasons: np.ndarray, best: int) -> list[str]:
    return ["chosen" if index == best else str(reason) for index, reason in enumerate(reasons)]
