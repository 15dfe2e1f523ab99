"""What a finished search records, and what it warns of."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from fairipm._budget import UNINFORMATIVE_SCORE, missed_budget
from fairipm._core.sklearn import fit_mark
from fairipm._core.warnings import held_warnings, warn
from fairipm._measure.models import coverage_of
from fairipm._selection.candidates import Candidate, best_of, tied_for_best
from fairipm._selection.search import Search
from fairipm._train.budget.outcome import offset_is_unfair, too_few_rows

# A refit is far under its folds if it lacks this share of their score, beyond their noise.
_POOR_REFIT = 0.05


def record(search: Search, chosen: Candidate, parameter: str) -> dict[str, Any]:
    """`parameter` is the name under which the whole estimator takes a candidate's value."""
    candidates, certifier = search.candidates, search.certifier
    budgets, floors = candidates.budgets, candidates.noise_floors(chosen)
    is_certified = bool((chosen.bound <= budgets).all())
    warn(*chosen.warnings)
    if candidates.is_score_uninformative():
        how = "validation loss" if search.max_score_loss is None else "unfairness alone"
        warn(f"{UNINFORMATIVE_SCORE} The choice was made by {how}.")
    _warn_of_poor_refit(chosen.scores, search.scores_of_refit(chosen.model))
    if certifier is None:
        _warn_of_budgets(search, chosen, floors[:-1])
    elif not is_certified:
        warn(certifier.refusal(chosen.bound, chosen.held_out, budgets))

    rows, evaluator = _in_order(search), candidates.evaluator
    certificate = None if certifier is None else certifier.terms()
    is_held_out = not np.isnan(chosen.held_out).any()
    return {
        "cv_results_": _cv_results(search, rows, chosen, parameter),
        "best_estimator_": chosen.model,
        "best_index_": rows.index(chosen),
        "best_params_": {parameter: chosen.value},
        "best_score_": float(chosen.scores.mean()),
        "best_unfairness_": float((chosen.held_out if is_held_out else chosen.unfairness).max()),
        "noise_floor_": float(floors[-1]),
        "_certified": is_certified,
        "certificate_": certificate,
        "_coverage": certificate or coverage_of(evaluator.encoded, evaluator.weights),
        "_rule": {k: v for k, v in deepcopy(evaluator.rule.stated).items() if k != "labels"},
        "_lowest_score": None if search.max_score_loss is None else search.lowest_score,
        "_fit_mark": fit_mark(chosen.model),
        "unfairness_bound_": float(chosen.bound.max()),
    }


def _warn_of_poor_refit(of_folds: np.ndarray, of_refit: np.ndarray) -> None:
    """Both hold a score for each fold's validation rows. A refit has seen those, so should win."""
    shortfalls = of_folds - of_refit
    error = shortfalls.std() / np.sqrt(max(len(shortfalls) - 1, 1))
    if shortfalls.mean() > max(_POOR_REFIT * abs(of_folds.mean()), 3 * error):
        warn(
            f"The refitted model scores {of_refit.mean():.4g} on the validation rows, although it "
            f"has seen them, and the folds' models scored {of_folds.mean():.4g}. So best_score_ "
            "does not describe the model that is returned. Score it on new rows before you use "
            "it, or try a slightly different budget."
        )


def _in_order(search: Search) -> list[Candidate]:
    """List given values as they were given, and others from the ordinary model to the fairest."""
    if search.given_weights is not None:
        return search.candidates.all
    sign = 1 if search.parameter == "fairness_weight" else -1

    def strength(each: Candidate) -> float:
        values = each.value.values() if isinstance(each.value, Mapping) else [each.value]
        return sign * float(np.mean([v for v in values if v != np.inf] or np.inf))

    return sorted(search.candidates.all, key=strength)


def _cv_results(
    search: Search, rows: list[Candidate], chosen: Candidate, parameter: str
) -> dict[str, Any]:
    budgets, names = search.candidates.budgets, search.candidates.evaluator.names
    scores = np.array([each.scores for each in rows])
    unfairness = np.array([each.unfairness for each in rows])
    by_attribute = {f"unfairness_{name}": unfairness[:, k] for k, name in enumerate(names)}
    values = [each.value for each in rows]
    no_rule = 0 if search.parameter == "fairness_weight" else np.inf
    ordinary = values.index(no_rule) if no_rule in values else None
    has_dicts = any(isinstance(value, dict) for value in values)
    return {
        # A list, where it holds dicts, since skops cannot save an array of those.
        search.parameter: values if has_dicts else np.array(values, dtype=float),
        "params": [{parameter: value} for value in values],
        "unfairness": unfairness.max(axis=1),
        **(by_attribute if len(names) > 1 else {}),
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


def _outcome(search: Search, each: Candidate, chosen: Candidate) -> str:
    budgets, by_score = search.candidates.budgets, search.max_score_loss is not None
    is_tied = len(tied_for_best([chosen, each])) == 2
    is_better = best_of([chosen, each]) is each
    reasons = {
        "chosen": each is chosen,
        "selects nobody": np.isnan(each.unfairness).any(),
        "has no score": np.isnan(each.scores).any(),
        "loses too much score": by_score and each.scores.mean() < search.lowest_score,
        "less fair": by_score,
        "bound over the budget": (each.bound > budgets).any(),
        "within the budget, but a better model was certified too": (each.bound <= budgets).all(),
        "over the budget in validation": (each.validation > budgets).any(),
        "over the budget when refitted": (each.refitted > budgets).any(),
        "too near the budget to hold on new rows": (each.unfairness + each.margins > budgets).any(),
        "not reached by certification": search.certifier is not None and is_better,
        "same score within noise, but a higher loss": is_tied and each.loss >= chosen.loss,
        "within noise of the chosen model": is_tied,
        "lower score": True,
    }
    return next(reason for reason, holds in reasons.items() if holds)


def _warn_of_budgets(search: Search, chosen: Candidate, floors: np.ndarray) -> None:
    """Give each attribute that has a problem a warning of its own."""
    candidates = search.candidates
    names, is_missed = candidates.evaluator.names, chosen.unfairness > candidates.budgets
    of_offset = search.unfairness_of_offset(chosen.model) if is_missed.any() else None
    for index, (name, budget) in enumerate(zip(names, candidates.budgets, strict=True)):
        of, floor, sentences = f" for {name!r}" if len(names) > 1 else "", floors[index], []
        if is_missed[index]:
            lowest = np.nanmin([each.unfairness[index] for each in candidates.all])
            own = chosen.unfairness[index]
            if lowest <= budget:
                sentences.append(
                    f"No candidate meets max_unfairness={budget:.3g}{of} together with the other "
                    f"budgets. The chosen one has {own:.3g}."
                )
            else:
                sentences.append(missed_budget(budget, lowest, own, of))
            suspects = candidates.all if lowest > budget else [chosen]
            if any(each.validation[index] <= budget for each in suspects):
                sentences.append(
                    "Some met it in validation, but not when refitted, as happens when many rows "
                    "share a score: a threshold beside that score separates the groups."
                )
        if budget < floor:
            sentences.append(
                f"max_unfairness={budget:.3g}{of} is below the noise floor, {floor:.3g}, which "
                "even a perfectly fair model exceeds one time in twenty on this data. "
                + _too_few(search, chosen, index, floor / 2, floor / budget)
            )
        elif sentences and of_offset is not None and of_offset[index] > budget:
            sentences.append(offset_is_unfair(of_offset[index]))
        elif sentences:
            known = "" if np.isnan(floor) else f"The noise floor is {floor:.3g}. "
            sentences += [f"{known}Try a larger budget, a more flexible model, or more features."]
        if not (is_missed[index] or budget < floor):
            sentences += _doubts(search, chosen, index, f"max_unfairness={budget:.3g}{of}")
        if sentences:
            warn(" ".join(sentences))


def _doubts(search: Search, chosen: Candidate, index: int, what: str) -> list[str]:
    """Say why a budget that was met may not hold on new rows."""
    candidates, error = search.candidates, chosen.errors[index]
    budget, margin = candidates.budgets[index], candidates.margin * error
    if chosen.unfairness[index] + margin / 2 <= budget and margin <= budget:
        return []
    why = "No candidate left room for the noise of these rows."
    if chosen.margins[index] < margin:
        why = _too_few(search, chosen, index, error, margin / budget)
    return [f"{what} was met, but may not hold on new rows. {why}"]


def _too_few(search: Search, chosen: Candidate, index: int, error: float, shortage: float) -> str:
    with held_warnings():
        rows = search.candidates.validated_once(chosen)
        terms = search.candidates.evaluator.compare(*rows).terms[index]
    sizes = np.where(terms.compared, terms.effective_size, np.inf)
    return too_few_rows(terms, np.unravel_index(sizes.argmin(), sizes.shape), error, shortage)
