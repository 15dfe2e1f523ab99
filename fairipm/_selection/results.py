"""A finished search as fitted attributes, and its warnings."""

from typing import Any

import numpy as np

from fairipm._budget import UNINFORMATIVE_SCORE, missed_budget
from fairipm._selection.candidates import Candidate, Candidates, best_of, tied_for_best
from fairipm._selection.certificate import Certifier
from fairipm._warnings import warn


def record(
    candidates: Candidates,
    chosen: Candidate,
    certifier: Certifier | None,
    parameter: str,
    sort: bool,
) -> dict[str, Any]:
    """`parameter` is the name of λ, and `sort` lists the candidates in its order."""
    rows = sorted(candidates.all, key=lambda each: each.fairness_weight) if sort else candidates.all
    budgets, floors = candidates.budgets, candidates.noise_floors(chosen)
    is_certified = bool((chosen.bound <= budgets).all())
    warn(*chosen.warnings)
    if candidates.is_score_uninformative():
        warn(f"{UNINFORMATIVE_SCORE} The choice was made by validation loss.")
    if certifier is None:
        _warn_of_budget(candidates, chosen, floors[:-1])
    elif not is_certified:
        warn(certifier.refusal(chosen.bound, chosen.held_out, budgets))

    scores, unfairness = (
        np.array([getattr(each, name) for each in rows]) for name in ("scores", "unfairness")
    )
    by_attribute = zip(candidates.gauge.people.names, unfairness.T, strict=True)
    results = {
        "fairness_weight": np.array([each.fairness_weight for each in rows], dtype=float),
        "params": [{parameter: each.fairness_weight} for each in rows],
        "unfairness": unfairness.max(axis=1),
        **({f"unfairness_{name}": each for name, each in by_attribute} if len(budgets) > 1 else {}),
        "validation_unfairness": np.array([each.validation.max() for each in rows]),
        "training_unfairness": np.array([each.training.max() for each in rows]),
        "unfairness_bound": np.array([each.bound.max() for each in rows]),
        "mean_test_score": scores.mean(axis=1),
        "std_test_score": scores.std(axis=1),
        **{f"split{index}_test_score": each for index, each in enumerate(scores.T)},
        "mean_test_loss": np.array([each.loss for each in rows]),
        "outcome": [_outcome(each, chosen, budgets, certifier is not None) for each in rows],
    }
    is_held_out = not np.isnan(chosen.held_out).any()
    return {
        "cv_results_": results,
        "best_estimator_": chosen.model,
        "best_index_": rows.index(chosen),
        "best_params_": {parameter: chosen.fairness_weight},
        "best_score_": float(chosen.scores.mean()),
        "best_unfairness_": float((chosen.held_out if is_held_out else chosen.unfairness).max()),
        "noise_floor_": float(floors[-1]),
        "certified_": is_certified,
        "unfairness_bound_": float(chosen.bound.max()),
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


def _warn_of_budget(candidates: Candidates, chosen: Candidate, floors: np.ndarray) -> None:
    budgets, names, problems = candidates.budgets, candidates.gauge.people.names, []

    def shown(values: np.ndarray) -> str:
        each = [f"{value:.3g} for {name!r}" for name, value in zip(names, values, strict=True)]
        return f"{values[0]:.3g}" if len(names) == 1 else " and ".join(each)

    if (chosen.unfairness > budgets).any():
        fairest = candidates.all[int(np.nanargmin(candidates.loads()))]
        problems.append(
            missed_budget(*map(shown, (budgets, fairest.unfairness, chosen.unfairness)))
        )
        if any((each.validation <= budgets).all() for each in candidates.all):
            problems.append(
                "Some met it in validation, but not when refitted, as happens when many rows share "
                "a score: a threshold beside that score separates the groups."
            )
    if (budgets < floors).any():
        problems.append(
            f"max_unfairness={shown(budgets)} is below the noise floor, {shown(floors)}, which "
            "even a perfectly fair model exceeds one time in twenty on this data. Raise the "
            "budget, merge small groups or use more rows."
        )
    elif problems:
        problems.append(
            f"The noise floor is {shown(floors)}. Try a larger budget, a more flexible model, more "
            "features, or larger fairness_weights."
        )
    if problems:
        warn(" ".join(problems))
