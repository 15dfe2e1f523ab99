"""What a finished search warns of."""

import numpy as np

from fairipm._budget import UNINFORMATIVE_SCORE, missed_budget
from fairipm._core.warnings import held_warnings, warn
from fairipm._selection.candidates import Candidate, Candidates
from fairipm._selection.search import Search
from fairipm._train.budget.outcome import offset_is_unfair, too_few_rows

# A refit is far under its folds if it lacks this share of their score, and this many standard
# errors of it.
_POOR_REFIT = 0.05
_BEYOND_NOISE = 3


def warn_of_choice(search: Search, chosen: Candidate, floors: np.ndarray) -> None:
    """Issue all warnings about the chosen candidate. `floors` has each attribute's noise floor."""
    budgets = search.candidates.budgets
    warn(*chosen.warnings)
    if search.candidates.is_score_uninformative():
        how = "validation loss" if search.max_score_loss is None else "unfairness alone"
        warn(f"{UNINFORMATIVE_SCORE} The choice was made by {how}.")
    _warn_of_poor_refit(chosen.scores, search.scores_of_refit(chosen.model))
    if search.certifier is None:
        _warn_of_budgets(search, chosen, floors)
    elif not chosen.is_certified(budgets):
        warn(search.certifier.refusal(chosen.bound, chosen.held_out, budgets))


def _warn_of_poor_refit(of_folds: np.ndarray, of_refit: np.ndarray) -> None:
    """Warn if the refit scores far under the folds' models, on validation rows that it has seen.

    Both arguments hold a score for each fold.
    """
    shortfalls = of_folds - of_refit
    error = shortfalls.std() / np.sqrt(max(len(shortfalls) - 1, 1))
    if shortfalls.mean() > max(_POOR_REFIT * abs(of_folds.mean()), _BEYOND_NOISE * error):
        warn(
            f"The refitted model scores {of_refit.mean():.4g} on the validation rows, although it "
            f"has seen them, and the folds' models scored {of_folds.mean():.4g}. So best_score_ "
            "does not describe the model that is returned. Score it on new rows before you use "
            "it, or try a slightly different budget."
        )


def _warn_of_budgets(search: Search, chosen: Candidate, floors: np.ndarray) -> None:
    """Give each attribute that has a problem a warning of its own."""
    candidates = search.candidates
    is_missed = chosen.unfairness > candidates.budgets
    of_offset = search.unfairness_of_offset(chosen.model) if is_missed.any() else None
    for index, (budget, floor) in enumerate(zip(candidates.budgets, floors, strict=True)):
        sentences = []
        if is_missed[index]:
            sentences += _describe_miss(candidates, chosen, index)

        if budget < floor:
            sentences.append(
                f"{_budget_text(candidates, index)} is below the noise floor, {floor:.3g}, which "
                "even a perfectly fair model exceeds one time in twenty on this data."
            )
            sentences.append(_too_few(candidates, chosen, index, floor / 2, floor / budget))
        elif not is_missed[index]:
            sentences += _doubts(candidates, chosen, index)
        elif of_offset is not None and of_offset[index] > budget:
            sentences.append(offset_is_unfair(of_offset[index]))
        else:
            if not np.isnan(floor):
                sentences.append(f"The noise floor is {floor:.3g}.")
            sentences.append("Try a larger budget, a more flexible model, or more features.")

        if sentences:
            warn(" ".join(sentences))


def _for_attribute(candidates: Candidates, index: int) -> str:
    """Return the words that name an attribute, or nothing if it is the only one."""
    names = candidates.evaluator.names
    return f" for {names[index]!r}" if len(names) > 1 else ""


def _budget_text(candidates: Candidates, index: int) -> str:
    return f"max_unfairness={candidates.budgets[index]:.3g}{_for_attribute(candidates, index)}"


def _describe_miss(candidates: Candidates, chosen: Candidate, index: int) -> list[str]:
    """Say that the chosen candidate misses an attribute's budget, and how the others did."""
    budget = candidates.budgets[index]
    lowest = np.nanmin([each.unfairness[index] for each in candidates.all])
    own = chosen.unfairness[index]
    if lowest <= budget:
        suspects = [chosen]
        sentences = [
            f"No candidate meets {_budget_text(candidates, index)} together with the other "
            f"budgets. The chosen one has {own:.3g}."
        ]
    else:
        suspects = candidates.all
        sentences = [missed_budget(budget, lowest, own, _for_attribute(candidates, index))]
    if any(each.validation[index] <= budget for each in suspects):
        sentences.append(
            "Some met it in validation, but not when refitted, as happens when many rows "
            "share a score: a threshold beside that score separates the groups."
        )
    return sentences


def _doubts(candidates: Candidates, chosen: Candidate, index: int) -> list[str]:
    """Say why a budget that was met may not hold on new rows."""
    budget = candidates.budgets[index]
    error = chosen.errors[index]
    margin = candidates.margin * error
    if chosen.unfairness[index] + margin / 2 <= budget and margin <= budget:
        return []
    why = "No candidate left room for the noise of these rows."
    if chosen.margins[index] < margin:
        why = _too_few(candidates, chosen, index, error, margin / budget)
    return [f"{_budget_text(candidates, index)} was met, but may not hold on new rows. {why}"]


def _too_few(
    candidates: Candidates, chosen: Candidate, index: int, error: float, shortage: float
) -> str:
    """Say that an attribute's smallest cell has too few rows."""
    rows, y_pred = candidates.validated_once(chosen)
    with held_warnings():
        terms = candidates.evaluator.compare(rows, y_pred).terms[index]
    sizes = np.where(terms.compared, terms.effective_size, np.inf)
    smallest = np.unravel_index(sizes.argmin(), sizes.shape)
    return too_few_rows(terms, smallest, error, shortage)
