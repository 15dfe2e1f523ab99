"""What a finished search records."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from fairipm._core.sklearn import fit_mark
from fairipm._measure.models import coverage_of
from fairipm._selection.candidates import Candidate, best_of, tied_for_best
from fairipm._selection.cautions import warn_of_choice
from fairipm._selection.search import Search


def finish(search: Search, chosen: Candidate, parameter: str) -> dict[str, Any]:
    """Issue the search's warnings, and return the fitted attributes of `FairSearchCV`.

    `parameter` is the name under which the whole estimator takes a candidate's value.
    """
    candidates = search.candidates
    evaluator = candidates.evaluator
    floors = candidates.noise_floors(chosen)
    warn_of_choice(search, chosen, floors[:-1])

    rows = _in_order(search)
    if search.certifier is None:
        certificate = None
        coverage = coverage_of(evaluator.encoded, evaluator.weights)
    else:
        certificate = search.certifier.certificate()
        coverage = certificate
    stated = deepcopy(evaluator.rule.stated)
    is_held_out = not np.isnan(chosen.held_out).any()
    unfairness = chosen.held_out if is_held_out else chosen.unfairness
    return {
        "cv_results_": _cv_results(search, rows, chosen, parameter),
        "best_estimator_": chosen.model,
        "best_index_": rows.index(chosen),
        "best_params_": {parameter: chosen.value},
        "best_score_": float(chosen.scores.mean()),
        "best_unfairness_": float(unfairness.max()),
        "noise_floor_": float(floors[-1]),
        "_certified": chosen.is_certified(candidates.budgets),
        "certificate_": certificate,
        "_coverage": coverage,
        "_rule": {name: value for name, value in stated.items() if name != "labels"},
        "_lowest_score": None if search.max_score_loss is None else search.lowest_score,
        "_fit_mark": fit_mark(chosen.model),
        "unfairness_bound_": float(chosen.bound.max()),
    }


def _in_order(search: Search) -> list[Candidate]:
    """List given values as they were given, and others from the ordinary model to the fairest."""
    if search.given_weights is not None:
        return search.candidates.all
    if search.parameter == "fairness_weight":
        return sorted(search.candidates.all, key=_mean_value)
    return sorted(search.candidates.all, key=_mean_value, reverse=True)


def _mean_value(candidate: Candidate) -> float:
    """Return the candidate's λ, or the mean of its finite budgets, or else infinity."""
    value = candidate.value
    values = value.values() if isinstance(value, Mapping) else [value]
    finite = [each for each in values if each != np.inf]
    return float(np.mean(finite)) if finite else np.inf


def _cv_results(
    search: Search, rows: list[Candidate], chosen: Candidate, parameter: str
) -> dict[str, Any]:
    """Return `cv_results_`, with the candidates in the order of `rows`."""
    budgets = search.candidates.budgets
    names = search.candidates.evaluator.names
    scores = np.array([each.scores for each in rows])
    unfairness = np.array([each.unfairness for each in rows])
    by_attribute = {}
    if len(names) > 1:
        by_attribute = {f"unfairness_{name}": unfairness[:, k] for k, name in enumerate(names)}
    values = [each.value for each in rows]
    no_rule = 0 if search.parameter == "fairness_weight" else np.inf
    ordinary = values.index(no_rule) if no_rule in values else None
    has_dicts = any(isinstance(value, dict) for value in values)
    return {
        # Dicts stay in a list, since skops cannot save an array of those.
        search.parameter: values if has_dicts else np.array(values, dtype=float),
        "params": [{parameter: value} for value in values],
        "unfairness": unfairness.max(axis=1),
        **by_attribute,
        "validation_unfairness": np.array([each.validation.max() for each in rows]),
        "training_unfairness": np.array([each.training.max() for each in rows]),
        "margin": np.array([each.margins[(each.unfairness / budgets).argmax()] for each in rows]),
        "unfairness_bound": np.array([each.bound.max() for each in rows]),
        "mean_test_score": scores.mean(axis=1),
        "std_test_score": scores.std(axis=1),
        **{f"split{index}_test_score": each for index, each in enumerate(scores.T)},
        "mean_test_loss": np.array([each.loss for each in rows]),
        **search.candidates.effects(rows, ordinary),
        "outcome": [_outcome(search, each, chosen) for each in rows],
    }


def _outcome(search: Search, candidate: Candidate, chosen: Candidate) -> str:
    """Say why a candidate was or was not chosen."""
    if candidate is chosen:
        return "chosen"
    if np.isnan(candidate.unfairness).any():
        return "selects nobody"
    if np.isnan(candidate.scores).any():
        return "has no score"

    if search.max_score_loss is not None:
        if candidate.scores.mean() < search.lowest_score:
            return "loses too much score"
        return "less fair"

    budgets = search.candidates.budgets
    if (candidate.bound > budgets).any():
        return "bound over the budget"
    if candidate.is_certified(budgets):
        return "within the budget, but a better model was certified too"
    if (candidate.validation > budgets).any():
        return "over the budget in validation"
    if (candidate.refitted > budgets).any():
        return "over the budget when refitted"
    if (candidate.unfairness + candidate.margins > budgets).any():
        return "too near the budget to hold on new rows"
    if search.certifier is not None and best_of([chosen, candidate]) is candidate:
        return "not reached by certification"

    is_tied = len(tied_for_best([chosen, candidate])) == 2
    if not is_tied:
        return "lower score"
    if candidate.loss >= chosen.loss:
        return "same score within noise, but a higher loss"
    return "within noise of the chosen model"
