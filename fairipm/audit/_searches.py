"""What a model's search tried, and why it chose as it did."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV

from fairipm._budget import budget_refit_of, frontier
from fairipm._core.sklearn import innermost, nested
from fairipm._core.state import fitted_parameters, is_fair
from fairipm._input.containers import as_mapping
from fairipm._measure.models import rule_of_estimator, rule_of_search
from fairipm._measure.rule import Rule, merged
from fairipm._search import FairSearchCV
from fairipm._selection.scoring import score_name
from fairipm.audit._differences import question_of
from fairipm.audit._settings import keywords_text
from fairipm.metrics._scorers import FairnessScorer
from fairipm.plot._frontier import FrontierDisplay, read_frontier

_GENERIC_WORDS = "true", "false", "yes", "no", "y", "n"


def find_search(estimator: BaseEstimator) -> Any:
    """Return the outermost fitted search in a model, or None."""
    for step in nested(estimator):
        is_search = isinstance(step, FairSearchCV | GridSearchCV | RandomizedSearchCV)
        if is_search and "cv_results_" in vars(step):
            return step
    return None


class SearchRecord:
    """A fitted search's alternatives, as the page tells of them."""

    def __init__(self, search: Any) -> None:
        is_ours = isinstance(search, FairSearchCV)
        rule = rule_of_search(search)
        self.kind = type(search).__name__
        self.best_index = search.best_index_
        self.warnings = list(getattr(search, "fit_warnings_", []))
        self.metric = None if rule is None else rule.metric_name
        self.tried_to_certify = not np.isnan(getattr(search, "unfairness_bound_", np.nan))
        self.was_certified = vars(search).get("_certified", False)
        self.certificate = getattr(search, "certificate_", None)

        self.frontier: FrontierDisplay | None = None
        self.budget = None
        self.meets_budget = True
        if is_ours or budget_refit_of(search) is not None:
            self.frontier = read_frontier(search)
            budget = search.refit.max_unfairness if rule is None else rule.max_unfairness
            self.budget = as_mapping(budget)
            unfairness = np.take(self.frontier.unfairness, self.best_index)
            is_over = unfairness > (self.frontier.max_unfairness or np.inf)
            self.meets_budget = self.was_certified or not is_over

        self.chose_by = _chose_by(search, self.frontier)
        self.score_name = _score_name(search, self.frontier)
        self.tolerance = None
        if self.chose_by == "tolerance":
            self.tolerance = fitted_parameters(search)["max_score_loss"]

        self.mixes_rules = not is_ours and _mixes_rules(search)
        if is_ours:
            columns = _columns_of_fair_search(search.cv_results_, self.tried_to_certify)
        else:
            columns = _columns_of_grid(search)
            columns["outcome"] = self._outcomes_of_grid(search)
        self.alternatives = pd.DataFrame(columns)

    def _outcomes_of_grid(self, search: Any) -> list[str]:
        """Return why each candidate was or was not chosen. The first reason that applies wins."""
        results = search.cv_results_
        is_chosen = np.arange(len(results["params"])) == self.best_index
        reasons = {"chosen": is_chosen}
        if self.frontier is not None:
            scores, unfairness = frontier(results, search.refit.score, search.refit.unfairness)
            reasons["has no score"] = np.isnan(scores + unfairness)
            reasons["over the budget in validation"] = unfairness > self.budget
            reasons["same score, but no fairer"] = scores == scores[self.best_index]
        elif self.chose_by == "custom":
            reasons["not picked by the rule"] = ~is_chosen
        else:
            name = search.refit if search.multimetric_ else "score"
            scores = results[f"mean_test_{name}"]
            reasons["has no score"] = np.isnan(scores)
            reasons["same score, but listed later"] = scores == scores[self.best_index]
        return np.select(list(reasons.values()), list(reasons), default="lower score").tolist()

    @property
    def is_anonymous(self) -> bool:
        """Whether a certified column had no name, and only labels that any column might have."""
        certificate = self.certificate or {}
        labelled = [(each["columns"], each["groups"]) for each in certificate["attributes"]]
        if certificate["control_levels"] is not None:
            labelled.append((certificate["control_columns"], certificate["control_levels"]))
        return any(not names and all(map(_is_generic, labels)) for names, labels in labelled)


def _chose_by(search: Any, display: FrontierDisplay | None) -> str:
    """Return how a search chose: by a "budget", a "tolerance", a "custom" rule or the "score"."""
    if display is not None:
        return "budget" if display.lowest_score is None else "tolerance"
    return "custom" if callable(search.refit) else "score"


def _score_name(search: Any, display: FrontierDisplay | None) -> str | None:
    """Return the name of the score by which a search chose, unless a custom rule did."""
    if display is not None:
        return display.score_name
    if callable(search.refit):
        return None
    if search.multimetric_:
        return search.refit
    return score_name(search.scoring, search.best_estimator_)


def _columns_of_fair_search(results: dict[str, Any], has_bounds: bool) -> dict[str, Any]:
    columns = {}
    if "fairness_weight" in results:
        columns["fairness weight"] = results["fairness_weight"]
    if "max_unfairness" in results:
        columns["training budget"] = results["max_unfairness"]
    columns["score"] = results["mean_test_score"]
    columns["unfairness"] = results["unfairness"]
    for key in results:
        if key.startswith("unfairness_") and key != "unfairness_bound":
            columns[f"unfairness: {key.removeprefix('unfairness_')}"] = results[key]
    if results["margin"].any():
        columns["margin"] = np.where(results["margin"] > 0, results["margin"], np.nan)
    if has_bounds:
        columns["upper bound"] = results["unfairness_bound"]
    if "decisions_changed" in results:
        columns["decisions changed"] = results["decisions_changed"]
    if "outcome_of_selected" in results:
        columns["mean outcome of the selected"] = results["outcome_of_selected"]
    columns["outcome"] = results["outcome"]
    return columns


def _columns_of_grid(search: Any) -> dict[str, Any]:
    """Return each candidate's parameters and scores. A fairness scorer's are negated back."""
    results = search.cv_results_
    # One function may give all the scores, and then there are no scorers by name.
    scorers = search.scorer_ if isinstance(search.scorer_, dict) else {}
    columns: dict[str, Any] = {"parameters": [keywords_text(each) for each in results["params"]]}
    for key, values in results.items():
        if not key.startswith("mean_test_"):
            continue
        name = key.removeprefix("mean_test_")
        is_ours = isinstance(scorers.get(name, search.scorer_), FairnessScorer)
        if is_ours or name == getattr(search.refit, "unfairness", None):
            columns[f"unfairness: {name}"] = -values
        elif search.multimetric_:
            columns[f"score: {name}"] = values
        else:
            columns["score"] = values
    return columns


def _mixes_rules(search: Any) -> bool:
    """Tell whether a grid varied a part of the rule that a fairness scorer left to the model."""
    scorers = search.scorer_.values() if isinstance(search.scorer_, dict) else [search.scorer_]
    rules = [scorer.rule for scorer in scorers if isinstance(scorer, FairnessScorer)]
    if not rules:
        return False
    questions = set()
    for parameters in search.cv_results_["params"]:
        candidate = clone(search.estimator).set_params(**clone(parameters, safe=False))
        with suppress(ValueError):  # A candidate with a bad rule could not be fitted either.
            model = innermost(candidate)
            own = rule_of_estimator(model) if is_fair(model) else Rule()
            questions.add(repr([question_of(merged(rule, own), candidate) for rule in rules]))
    return len(questions) > 1


def _is_generic(label: Any) -> bool:
    """Tell whether a label, such as 0 or "yes", says nothing of the column that it is from."""
    if isinstance(label, tuple):
        return any(map(_is_generic, label))
    return not isinstance(label, str) or label.lower() in _GENERIC_WORDS
