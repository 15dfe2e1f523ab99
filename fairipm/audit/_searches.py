"""How the model came about: its settings, and what its search tried and why it chose as it did."""

import platform
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from inspect import isclass, isroutine, signature
from numbers import Integral, Number
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV

from fairipm._budget import BudgetRule, budget_refit_of, frontier
from fairipm._core.sklearn import innermost, last_step, nested
from fairipm._core.state import fitted_parameters, is_fair
from fairipm._grouping import Grouping, check_grouping
from fairipm._input.checks import as_mapping
from fairipm._input.labels import absent_from, label_text
from fairipm._measure.comparison import Comparison
from fairipm._measure.models import (
    complete_rule,
    fitted_coverage,
    method_of,
    rule_of_estimator,
    rule_of_search,
)
from fairipm._measure.rule import OF_DECISION, SHARED, Rule, merged
from fairipm._search import FairSearchCV, was_refitted
from fairipm._selection.certificate import certified_coverage
from fairipm._selection.scoring import score_name
from fairipm.metrics._resampling import OF_INTERVALS, Resampling
from fairipm.metrics._scorers import FairnessScorer
from fairipm.plot._frontier import read_frontier

_LIBRARIES = "fairipm", "numpy", "scipy", "pandas", "scikit-learn", "jax", "lightgbm"
_MOST_ITEMS = 12


class SearchRecord:
    """A fitted search's alternatives, as the page tells of them."""

    def __init__(self, search: Any) -> None:
        self.kind, self.best_index = type(search).__name__, search.best_index_
        self.warnings, rule = list(getattr(search, "fit_warnings_", [])), rule_of_search(search)
        self.metric = rule and rule.metric_name
        self.chose_by, self.budget, self.frontier = "budget", None, None
        self.tried_to_certify = not np.isnan(getattr(search, "unfairness_bound_", np.nan))
        self.was_certified = vars(search).get("_certified", False)
        self.certificate = getattr(search, "certificate_", None)
        self.meets_budget = True
        if isinstance(search, FairSearchCV) or budget_refit_of(search) is not None:
            self.frontier = read_frontier(search)
            self.budget = as_mapping((rule or search.refit).max_unfairness)
            self.score_name = self.frontier.score_name
            chosen = np.take(self.frontier.unfairness, self.best_index)
            is_over = chosen > (self.frontier.max_unfairness or np.inf)
            self.meets_budget = self.was_certified or not is_over
            if self.frontier.lowest_score is not None:
                self.chose_by = "tolerance"
                self.tolerance = fitted_parameters(search)["max_score_loss"]
        self.mixes_rules = not isinstance(search, FairSearchCV) and _mixes_rules(search)
        read = self._of_fair_search if isinstance(search, FairSearchCV) else self._of_grid
        self.alternatives = pd.DataFrame(read(search))

    def _of_fair_search(self, search: Any) -> dict[str, Any]:
        results = search.cv_results_
        titles = {"fairness_weight": "fairness weight", "max_unfairness": "training budget"}
        columns = {title: results[key] for key, title in titles.items() if key in results}
        columns |= {"score": results["mean_test_score"], "unfairness": results["unfairness"]}
        for key in results:
            if key.startswith("unfairness_") and key != "unfairness_bound":
                columns[f"unfairness: {key.removeprefix('unfairness_')}"] = results[key]
        if results["margin"].any():
            columns["margin"] = np.where(results["margin"] > 0, results["margin"], np.nan)
        if self.tried_to_certify:
            columns["upper bound"] = results["unfairness_bound"]
        if "decisions_changed" in results:
            columns["decisions changed"] = results["decisions_changed"]
        if "outcome_of_selected" in results:
            columns["mean outcome of the selected"] = results["outcome_of_selected"]
        return columns | {"outcome": results["outcome"]}

    def _of_grid(self, search: Any) -> dict[str, Any]:
        results, best, refit = search.cv_results_, search.best_index_, search.refit
        # One function may give all the scores, and then there are no scorers by name.
        scorers = search.scorer_ if isinstance(search.scorer_, dict) else {}
        columns: dict[str, Any] = {"parameters": list(map(keywords_text, results["params"]))}
        for key in (k.removeprefix("mean_test_") for k in results if k.startswith("mean_test_")):
            is_ours = isinstance(scorers.get(key, search.scorer_), FairnessScorer)
            if is_ours or key == getattr(refit, "unfairness", None):
                columns[f"unfairness: {key}"] = -results[f"mean_test_{key}"]
            else:
                columns[f"score: {key}" if search.multimetric_ else "score"] = results[
                    f"mean_test_{key}"
                ]
        reasons = {"chosen": np.arange(len(results["params"])) == best}
        if self.frontier is not None:
            scores, values = frontier(results, refit.score, refit.unfairness)
            reasons["has no score"] = np.isnan(scores + values)
            reasons["over the budget in validation"] = values > self.budget
            reasons["same score, but no fairer"] = scores == scores[best]
        elif callable(refit):
            self.chose_by, reasons["not picked by the rule"] = "custom", ~reasons["chosen"]
        else:
            self.chose_by, self.score_name, key = "score", refit, refit
            if not search.multimetric_:
                self.score_name, key = score_name(search.scoring, search.best_estimator_), "score"
            scores = results[f"mean_test_{key}"]
            reasons["has no score"] = np.isnan(scores)
            reasons["same score, but listed later"] = scores == scores[best]
        outcomes = np.select(list(reasons.values()), list(reasons), "lower score")
        return columns | {"outcome": outcomes.tolist()}

    @property
    def is_anonymous(self) -> bool:
        """Whether a certified column had no name, and labels such as 0 and 1 that any has."""
        record = self.certificate or {}
        sets = [(each["columns"], each["groups"]) for each in record["attributes"]]
        if record["control_levels"] is not None:
            sets.append((record["control_columns"], record["control_levels"]))
        return any(not columns and all(map(_is_generic, labels)) for columns, labels in sets)


def _mixes_rules(search: Any) -> bool:
    """Tell whether a grid varied a part of the rule that a fairness scorer left to the model."""
    scorers = search.scorer_.values() if isinstance(search.scorer_, dict) else [search.scorer_]
    rules = [each.rule for each in scorers if isinstance(each, FairnessScorer)]
    questions = set()
    for parameters in search.cv_results_["params"] if rules else []:
        model = clone(search.estimator).set_params(**clone(parameters, safe=False))
        with suppress(ValueError):  # a candidate that could not be fitted either
            own = rule_of_estimator(innermost(model)) if is_fair(innermost(model)) else Rule()
            questions.add(repr([_question(merged(rule, own), model) for rule in rules]))
    return len(questions) > 1


def _is_generic(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_generic, label))
    return not isinstance(label, str) or label.lower() in ("true", "false", "yes", "no", "y", "n")


def history(
    model: BaseEstimator, baseline: Any, audited: Comparison, rule: Rule, resampling: Resampling
) -> dict[str, Any]:
    """Return what the page says of a fitted model's settings and search."""
    kinds = FairSearchCV, GridSearchCV, RandomizedSearchCV
    searches = (step for step in nested(model) if isinstance(step, kinds))
    search = next((step for step in searches if "cv_results_" in vars(step)), None)
    described = {
        "model": setting_text(model),
        "chosen": search and keywords_text(search.best_params_),
        "baseline": None if baseline is None else setting_text(baseline),
        "response_method": repr(rule.response_method),
    }
    return {
        "settings": {k: v for k, v in described.items() if v} | audit_settings(rule, resampling),
        "search": search and SearchRecord(search),
        "differences": list(dict.fromkeys(_differences(model, search, audited))),
    }


def _differences(estimator: BaseEstimator, search: Any, audited: Comparison) -> Iterator[str]:
    """Name each way in which the audit asks another question than the model's budget did."""
    fitted = innermost(estimator) if search is None else search
    if (
        not (is_fair(fitted) or rule_of_search(fitted))
        or complete_rule(fitted).max_unfairness is None
    ):
        return
    if isinstance(search, FairSearchCV) and was_refitted(search):
        yield "the model, which has been fitted again since"
    before, now = (_question(rule, fitted) for rule in (complete_rule(fitted), audited.rule))
    if before["the metric"] != now["the metric"]:
        yield "the metric"
        return
    yield from (name for name in before | now if repr(before.get(name)) != repr(now.get(name)))
    if search is not None and last_step(estimator) is not search:
        yield "the model, which wraps the search"
    # A scikit-learn search records nothing itself, and its scorer may have read other columns.
    reads_columns = not isinstance(fitted, FairSearchCV) and complete_rule(fitted).columns
    if not reads_columns and (coverage := fitted_coverage(fitted)):
        yield from _uncovered(coverage, audited, getattr(fitted, "certificate_", None) is not None)


def _question(rule: Rule, model: BaseEstimator) -> dict[str, Any]:
    return {
        "the metric": rule.metric,
        **{name: getattr(rule, name) for name in ("criterion", "n_strata", "loss", "power")},
        "grouping": check_grouping(rule.grouping),
        "response_method": method_of(rule, model),
        "the cut-offs": rule.needs.direction,
        **rule.own_keywords,
        "pos_label": rule.positive_label,
    }


def _uncovered(before: dict[str, Any], audited: Comparison, is_certificate: bool) -> Iterator[str]:
    """A certificate covers only the very columns and cells that it names."""
    now = certified_coverage(audited)

    def are_alike(old: list[str] | None, new: list[str] | None) -> bool:
        has_no_names = [] in (old, new) and None not in (old, new)
        return old == new or (has_no_names and not is_certificate)

    if not are_alike(before["control_columns"], now["control_columns"]):
        yield "the controls"
        return
    if before["control_levels"] and absent_from(now["control_levels"], before["control_levels"]):
        yield "the control levels"
        return
    if before["is_weighted"] not in (None, now["is_weighted"]):
        yield "the weights"
    if not before["attributes"]:
        return
    for new, terms in zip(now["attributes"], audited.terms, strict=True):
        alike = [k for k in before["attributes"] if are_alike(k["columns"], new["columns"])]
        old = next((each for each in alike if each["name"] == new["name"]), None)
        if old is None and not is_certificate:
            old = next((k for k in alike if not absent_from(new["groups"], k["groups"])), None)
        if old is None:
            yield f"the attribute “{label_text(new['name'])}”"
        elif groups := absent_from(new["groups"], old["groups"]):
            yield f"the group “{label_text(groups[0])}”"
        elif is_certificate and (cells := absent_from(_cells(new), _cells(old))):
            place = terms.short_names[terms.stratum_names.index(cells[0][0])]
            yield f"the group “{label_text(cells[0][1])}” where {place}"


def _cells(attribute: dict[str, Any]) -> list[Any]:
    return list(map(tuple, attribute["cells"]))


def audit_settings(rule: Rule, resampling: Resampling) -> dict[str, str]:
    settings = {name: getattr(rule, name) for name in (*SHARED, *OF_DECISION)}
    settings["labels"] = rule.classes
    settings |= {name: getattr(resampling, name) for name in OF_INTERVALS}
    shown = {name: setting_text(value) for name, value in settings.items() if value is not None}
    if rule.max_unfairness is not None or rule.metric != "kolmogorov":
        shown = {"metric": f"{rule.metric}({keywords_text(rule.own_keywords)})", **shown}
    if not isinstance(resampling.random_state, Integral):
        shown["random_state"] = "no fixed seed, so the intervals can differ a little between runs"
    return shown


def setting_text(value: Any) -> str:
    """Write out what is known to be a setting, and give only the type of anything else."""
    value = value.item() if isinstance(value, np.generic) else value
    kind = type(value).__name__
    if value is None or isinstance(value, Number | str | Grouping | FairnessScorer | BudgetRule):
        return repr(value)
    if isclass(value) or isroutine(value):
        return value.__name__
    if hasattr(value, "get_params") or hasattr(value, "get_n_splits"):
        return f"{kind}({keywords_text(_changed_parameters(value))})"
    if not isinstance(value, dict | list | tuple):
        return f"<{kind}>"
    if len(value) > _MOST_ITEMS:
        return f"<{kind} of {len(value):,}>"
    if isinstance(value, dict):
        pairs = (f"{setting_text(key)}: {setting_text(each)}" for key, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    items = ", ".join(map(setting_text, value))
    return f"[{items}]" if isinstance(value, list) else f"({items})"


def keywords_text(keywords: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={setting_text(value)}" for name, value in keywords.items())


def _changed_parameters(model: Any) -> dict[str, object]:
    """Return the parameters of an estimator or a splitter that are not at their defaults."""
    defaults = {name: each.default for name, each in signature(type(model)).parameters.items()}
    if hasattr(model, "get_params"):
        values = fitted_parameters(model)
    else:
        values = {name: getattr(model, name) for name in defaults if hasattr(model, name)}
    usual = {name: setting_text(each) for name, each in defaults.items()}
    # XGBoost's signature hides its parameters, and leaves those that are not set at None.
    return {k: each for k, each in values.items() if setting_text(each) != usual.get(k, "None")}


def installed_versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
