"""Adjust terms for controls: by least squares for means, and by weighting for rates."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from fairipm._data.balance import BalanceCheck, Unbalanced, within_overlap
from fairipm._data.groups import EncodedGroups
from fairipm._data.regression import Residuals, regress
from fairipm._data.terms import SMALL_CELL, NothingToCompare, Terms, named

_MOST_PAIRS = 300  # that are adjusted one by one
_NO_COUNTERPARTS = "they leave a group no counterparts in the others"


def adjusted_for_means(terms: Terms, level: np.ndarray, encoded: EncodedGroups) -> Terms:
    if terms.attribute.probabilities is not None:
        is_used = (terms.stratum >= 0) & (terms.attribute.codes >= 0)
    else:
        is_used = np.append((terms.size > 0) & ~terms.set_aside, False)[terms.cells]
    weights = is_used * (1.0 if terms.weights is None else terms.weights)
    columns = encoded.covariates and encoded.covariates.linear()
    residuals = Residuals(terms.stratum, level, columns, weights)
    adjusted = _regressed(terms, residuals, encoded, is_of_overlap=False)
    assert adjusted.adjustment is not None
    if encoded.covariates is not None and (confounded := adjusted.adjustment.confounded).any():
        raise NothingToCompare(
            f"control_features predict who is in {named(terms, confounded)} perfectly, "
            "so no gap is left to measure. Drop the control that gives the group away."
        )
    return replace(adjusted, unadjusted=terms)


def adjusted_for_rates(for_means: Terms, level: np.ndarray, encoded: EncodedGroups) -> Terms:
    if for_means.n_groups > 2 and for_means.attribute.probabilities is None:
        return _pair_by_pair(for_means, level, encoded)
    assert for_means.adjustment is not None
    residuals, balance = for_means.adjustment.residuals, None
    if (covariates := encoded.covariates) is not None:
        sizes = for_means.n_compared[for_means.compared.any(axis=1)]
        columns = covariates.flexible(level, (sizes.sum(axis=1) - sizes.max(axis=1)).mean())
        indicators = for_means.indicators()
        weights = residuals.weights * for_means.in_shared_level
        residuals_of = partial(Residuals, for_means.stratum, level, columns)
        residuals = within_overlap(indicators, weights, residuals_of)
        balance = BalanceCheck(indicators, residuals, covariates)
    terms = _regressed(for_means, residuals, encoded, is_of_overlap=True)
    if (terms.compared != for_means.compared).any():
        return replace(for_means, least_squares=for_means, obstacle=_NO_COUNTERPARTS)
    return replace(terms, least_squares=for_means, balance=balance)


def _pair_by_pair(for_means: Terms, level: np.ndarray, encoded: EncodedGroups) -> Terms:
    """Two groups are compared where those two overlap, wherever the others are."""
    groups = np.flatnonzero(for_means.compared.any(axis=0)).tolist()
    reference = for_means.attribute.reference
    pairs = [pair for pair in combinations(groups, 2) if reference in (None, *pair)]
    whole = replace(for_means, least_squares=for_means)
    if len(pairs) > _MOST_PAIRS:
        return replace(whole, obstacle=f"the groups make over {_MOST_PAIRS} pairs")
    found, sizes = {}, {}
    for pair in pairs:
        with suppress(NothingToCompare):
            terms = adjusted_for_means(_of_pair(for_means, pair), level, encoded)
            if terms.compared.any():
                terms = adjusted_for_rates(terms, level, encoded)
                if terms.obstacle is None:
                    found[pair], sizes[pair] = terms, terms.n_compared.sum(axis=0).min()
    by_size = sorted(found, key=sizes.__getitem__, reverse=True)
    largest = [next((pair for pair in by_size if group in pair), None) for group in groups]
    if None in largest:
        return replace(whole, obstacle=_NO_COUNTERPARTS)
    # Two groups that hardly meet would show only noise, and each is compared elsewhere.
    kept = [terms for pair, terms in found.items() if sizes[pair] >= SMALL_CELL or pair in largest]
    return replace(whole, by_pair=tuple(kept))


def _of_pair(terms: Terms, pair: tuple[int, int]) -> Terms:
    attribute, positions = terms.attribute, np.full(terms.n_groups + 1, -1)
    positions[list(pair)] = 0, 1
    own = attribute._replace(
        labels=[attribute.labels[group] for group in pair],
        codes=positions[attribute.codes],
        reference=None if attribute.reference is None else pair.index(attribute.reference),
    )
    return replace(terms.unadjusted or terms, attribute=own)


def _regressed(
    terms: Terms, residuals: Residuals, encoded: EncodedGroups, *, is_of_overlap: bool
) -> Terms:
    attribute, indicators = terms.attribute, terms.indicators()
    adjustment = regress(
        indicators,
        residuals,
        (terms.size > 0) & ~terms.set_aside,
        attribute.reference,
        as_shares=attribute.probabilities is not None and encoded.grouping.proxy == "weighted",
        is_of_overlap=is_of_overlap,
    )
    return replace(terms, membership=adjustment.memberships(indicators), adjustment=adjustment)


def check_balance(terms: Terms, values: np.ndarray) -> None:
    if terms.least_squares is not None and any(
        terms.is_unbalanced(values[rows], rows) for _, rows in terms.rows_by_stratum()
    ):
        raise Unbalanced(unbalanced_text(terms))


def check_has_ratios(terms: Terms) -> None:
    if not terms.has_ratios:
        raise Unbalanced(
            "A ratio between more than two estimated groups cannot be adjusted for controls, since "
            "nothing shows where each pair of them overlaps. Compare two groups, use the gap in "
            "points, or use Grouping(over_controls='worst')."
        )


def unbalanced_text(terms: Terms) -> str:
    why = terms.obstacle or "they tell the groups apart in a way that no weighting undoes"
    return (
        f"The controls cannot be balanced between the groups of {terms.attribute.name!r}: {why}. "
        "So no rate or distance can be adjusted for them. Use fewer controls or groups, or join "
        "controls that act together into one column of levels. The gap in means needs no balance."
    )
