"""A finished search as fitted attributes, and its warnings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fairipm._budget import UNINFORMATIVE_SCORE, missed_budget
from fairipm._selection.candidates import Candidate, best_of, tied_for_best
from fairipm._selection.proposals import GivenWeights
from fairipm._selection.search import Search
from fairipm._trees.budget import offset_is_unfair
from fairipm._warnings import warn


def record(search: Search, chosen: Candidate, parameter: str) -> dict[str, Any]:
    """`parameter` is the name under which the whole estimator takes a candidate's value."""
    candidates, certifier = search.candidates, search.certifier
    budgets, floors = candidates.budgets, candidates.noise_floors(chosen)
    is_certified = bool((chosen.bound <= budgets).all())
    warn(*chosen.warnings)
    if candidates.is_score_uninformative():
        warn(f"{UNINFORMATIVE_SCORE} The choice was made by validation loss.")
    if certifier is None:
        _warn_of_budgets(search, chosen, floors[:-1])
    elif not is_certified:
        warn(certifier.refusal(chosen.bound, chosen.held_out, budgets))

    rows = _in_order(search)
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
        "certificate_": None if certifier is None else certifier.terms(),
        "unfairness_bound_": float(chosen.bound.max()),
    }


def _in_order(search: Search) -> list[Candidate]:
    """List given values as they were given, and others from the ordinary model to the fairest."""
    if isinstance(search.proposer, GivenWeights):
        return search.candidates.all
    sign = 1 if search.proposer.parameter == "fairness_weight" else -1

    def strength(each: Candidate) -> float:
        values = list(each.value.values()) if isinstance(each.value, Mapping) else [each.value]
        return sign * float(np.mean(values))

    return sorted(search.candidates.all, key=strength)


def _cv_results(
    search: Search, rows: list[Candidate], chosen: Candidate, parameter: str
) -> dict[str, Any]:
    budgets, names = search.candidates.budgets, search.candidates.evaluator.names
    scores = np.array([each.scores for each in rows])
    unfairness = np.array([each.unfairness for each in rows])
    by_attribute = {
        f"unfairness_{name}": each for name, each in zip(names, unfairness.T, strict=True)
    }
    values = [each.value for each in rows]
    has_dicts = any(isinstance(value, dict) for value in values)
    return {
        # A list, where it holds dicts, since skops cannot save an array of those.
        search.proposer.parameter: values if has_dicts else np.array(values, dtype=float),
        "params": [{parameter: value} for value in values],
        "unfairness": unfairness.max(axis=1),
        **(by_attribute if len(names) > 1 else {}),
        "validation_unfairness": np.array([each.validation.max() for each in rows]),
        "training_unfairness": np.array([each.training.max() for each in rows]),
        "unfairness_bound": np.array([each.bound.max() for each in rows]),
        "mean_test_score": scores.mean(axis=1),
        "std_test_score": scores.std(axis=1),
        **{f"split{index}_test_score": each for index, each in enumerate(scores.T)},
        "mean_test_loss": np.array([each.loss for each in rows]),
        "outcome": [_outcome(each, chosen, budgets, search.certifier is not None) for each in rows],
    }


def _outcome(each: Candidate, chosen: Candidate, budgets: np.ndarray, certifying: bool) -> str:
    is_tied = len(tied_for_best([chosen, each])) == 2
    is_better = best_of([chosen, each]) is each
    reasons = {
        "chosen": each is chosen,
        "selects nobody": np.isnan(each.unfairness).any(),
        "has no score": np.isnan(each.scores).any(),
        "bound over the budget": (each.bound > budgets).any(),
        "within the budget, but a better model was certified too": (each.bound <= budgets).all(),
        "over the budget in validation": (each.validation > budgets).any(),
        "over the budget when refitted": (each.training > budgets).any(),
        "not reached by certification": certifying and is_better,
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
            lowest, own = np.nanmin(candidates.unfairness()[:, index]), chosen.unfairness[index]
            if lowest <= budget:
                sentences.append(
                    f"No candidate meets max_unfairness={budget:.3g}{of} together with the other "
                    f"budgets. The chosen one has {own:.3g}."
                )
            else:
                sentences.append(missed_budget(budget, lowest, own, of))
            if chosen.validation[index] <= budget or (
                lowest > budget and any(each.validation[index] <= budget for each in candidates.all)
            ):
                sentences.append(
                    "Some met it in validation, but not when refitted, as happens when many rows "
                    "share a score: a threshold beside that score separates the groups."
                )
        if budget < floor:
            sentences.append(
                f"max_unfairness={budget:.3g}{of} is below the noise floor, {floor:.3g}, which "
                "even a perfectly fair model exceeds one time in twenty on this data. Raise the "
                "budget, merge small groups or use more rows."
            )
        elif sentences and of_offset is not None and of_offset[index] > budget:
            sentences.append(offset_is_unfair(of_offset[index]))
        elif sentences:
            known = "" if np.isnan(floor) else f"The noise floor is {floor:.3g}. "
            sentences.append(
                f"{known}Try a larger budget, a more flexible model, or more features."
            )
        if sentences:
            warn(" ".join(sentences))
