"""Adjust terms for controls: by least squares for means, and by weighting for rates."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from fairipm._data.balance import BalanceCheck, Unbalanced, within_overlap
from fairipm._data.cell_checks import named
from fairipm._data.groups import EncodedGroups
from fairipm._data.regression import Residuals, regress
from fairipm._data.terms import SMALL_CELL, NothingToCompare, Terms

# Each pair of groups needs regressions of its own, so no more than this many are adjusted.
_MOST_PAIRS = 300
_NO_COUNTERPARTS = "they leave a group no counterparts in the others"


def adjusted_for_means(terms: Terms, level: np.ndarray, encoded: EncodedGroups) -> Terms:
    """Return the terms as least squares adjusts them. `level` is each row's control level."""
    if terms.attribute.probabilities is not None:
        is_used = (terms.stratum >= 0) & (terms.attribute.codes >= 0)
    else:
        is_used = np.append(terms.populated, False)[terms.cells]  # the last entry serves cell -1
    weights = is_used.astype(float) if terms.weights is None else is_used * terms.weights
    columns = None if encoded.covariates is None else encoded.covariates.linear()
    residuals = Residuals(terms.stratum, level, columns, weights)
    adjusted = _regressed(terms, residuals, encoded, is_of_overlap=False)
    assert adjusted.adjustment is not None
    confounded = adjusted.adjustment.confounded
    if encoded.covariates is not None and confounded.any():
        raise NothingToCompare(
            f"control_features predict who is in {named(terms, confounded)} perfectly, "
            "so no gap is left to measure. Drop the control that gives the group away."
        )
    return replace(adjusted, unadjusted=terms)


def adjusted_for_rates(for_means: Terms, level: np.ndarray, encoded: EncodedGroups) -> Terms:
    """Return the terms as overlap weights adjust them, starting from those adjusted for means."""
    if for_means.n_groups > 2 and for_means.attribute.probabilities is None:
        return _pair_by_pair(for_means, level, encoded)
    assert for_means.adjustment is not None
    residuals = for_means.adjustment.residuals
    covariates = encoded.covariates
    balance = None
    if covariates is not None:
        sizes = for_means.n_compared[for_means.compared.any(axis=1)]
        n_outside_largest = sizes.sum(axis=1) - sizes.max(axis=1)
        columns = covariates.flexible(level, n_outside_largest.mean())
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
    """Adjust each pair of groups where those two overlap, wherever the others are."""
    groups = np.flatnonzero(for_means.compared.any(axis=0)).tolist()
    pairs = list(combinations(groups, 2))
    reference = for_means.attribute.reference
    if reference is not None:
        pairs = [pair for pair in pairs if reference in pair]
    whole = replace(for_means, least_squares=for_means)
    if len(pairs) > _MOST_PAIRS:
        return replace(whole, obstacle=f"the groups make over {_MOST_PAIRS} pairs")

    adjusted = {}
    for pair in pairs:
        terms = _adjusted_pair(for_means, pair, level, encoded)
        if terms is not None:
            adjusted[pair] = terms
    sizes = {pair: terms.n_compared.sum(axis=0).min() for pair, terms in adjusted.items()}

    # Two groups that hardly meet would show only noise, but each group keeps its largest pair.
    kept = {pair for pair, size in sizes.items() if size >= SMALL_CELL}
    for group in groups:
        own_pairs = [pair for pair in adjusted if group in pair]
        if not own_pairs:
            return replace(whole, obstacle=_NO_COUNTERPARTS)
        kept.add(max(own_pairs, key=lambda pair: sizes[pair]))
    return replace(whole, by_pair=tuple(terms for pair, terms in adjusted.items() if pair in kept))


def _adjusted_pair(
    for_means: Terms, pair: tuple[int, int], level: np.ndarray, encoded: EncodedGroups
) -> Terms | None:
    """Return the terms of two groups as adjusted for rates, or None if they cannot be."""
    try:
        terms = adjusted_for_means(_of_pair(for_means, pair), level, encoded)
        if not terms.compared.any():
            return None
        terms = adjusted_for_rates(terms, level, encoded)
    except NothingToCompare:
        return None
    return terms if terms.obstacle is None else None


def _of_pair(terms: Terms, pair: tuple[int, int]) -> Terms:
    """Return the unadjusted terms of two groups, in which the other rows have no group."""
    attribute = terms.attribute
    positions = np.full(terms.n_groups + 1, -1)  # the last entry serves code -1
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
    """Return the terms with a regression's signed weights in place of the groups' indicators."""
    attribute = terms.attribute
    indicators = terms.indicators()
    adjustment = regress(
        indicators,
        residuals,
        terms.populated,
        attribute.reference,
        as_shares=attribute.probabilities is not None and encoded.grouping.proxy == "weighted",
        is_of_overlap=is_of_overlap,
    )
    return replace(terms, membership=adjustment.memberships(indicators), adjustment=adjustment)


def check_balance(terms: Terms, values: np.ndarray) -> None:
    """Raise if terms are adjusted for rates, but the controls still explain a gap in the values."""
    if terms.least_squares is None:
        return
    for _, rows in terms.rows_by_stratum():
        if terms.is_unbalanced(values[rows], rows):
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
