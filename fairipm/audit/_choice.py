"""Sentences on what a search chose, and on what it certified."""

from collections.abc import Iterator, Mapping

from fairipm.audit._searches import SearchRecord
from fairipm.audit._words import METRICS, count, joined, number, quote


def choice(search: SearchRecord) -> Iterator[str]:
    tried = f"{search.kind} tried {count(len(search.alternatives), 'alternative')}"
    score = f"validation score ({search.score_name})"
    if search.rule == "custom":
        yield f"{tried}, and chose by a rule of the modeller’s own, which this page cannot read."
    elif search.rule == "score":
        yield f"{tried}, and chose the best {score}. No fairness budget took part in the choice."
    else:
        meaning = f" Unfairness here is {METRICS[search.metric]}." if search.metric else ""
        yield (
            f"{tried}, looking for the best {score} with an unfairness of at most "
            f"{_budget(search)}.{meaning} The last column says why the others were passed over."
        )
    if search.certificate is not None:
        yield (
            "To be certified, an alternative needs an upper bound on its unfairness that is within "
            "the budget, on rows kept out of training. The search tested a safe alternative first, "
            "then ever more accurate ones, and stopped at the first that failed."
        )
    weight = " A larger fairness weight (λ) pushes harder for equal treatment in training."
    yield (
        "These figures were measured during the search, so they can differ from those above."
        + weight * ("fairness weight" in search.alternatives)
    )


def result(search: SearchRecord) -> Iterator[str]:
    """Yield what the summary must say of a search."""
    if not search.meets_budget:
        yield (
            f"The search missed its budget of {_budget(search)}. It chose one of the fairest "
            "alternatives, although that was over the budget on the search’s own rows."
        )
    if search.certificate is None:
        return
    is_certified, bound, level, share = search.certificate
    worst = ", at its worst attribute," * isinstance(search.budget, Mapping)
    basis = (
        f"On the {100 * share:g}% of its data that it kept out of training, the upper bound on the "
        f"chosen model’s unfairness{worst} was {number(bound)}, at {100 * level:g}% confidence."
    )
    if is_certified:
        yield (
            f"The search certified its budget of {_budget(search)}. {basis} The chance that a "
            f"model over the budget gets such a certificate is at most {100 * (1 - level):.4g}%. "
            "It is a statistical statement about new rows from the same population, with the "
            "groups, controls and weights that the search was given."
        )
    else:
        yield f"The search could not certify its budget of {_budget(search)}. {basis}"


def differences(changed: list[str]) -> str:
    return (
        f"This audit differs from the search in {joined(changed)}. What the search found about its "
        "budget, and any certificate, need not apply to what is measured here."
    )


def _budget(search: SearchRecord) -> str:
    if isinstance(search.budget, Mapping):
        return joined(f"{each:g} by {quote(name)}" for name, each in search.budget.items())
    return f"{search.budget:g}"
