"""From the rows' groups, controls and strata to their terms."""

from typing import Any

import numpy as np

from fairipm._data.adjusted import adjusted_for_means, adjusted_for_rates
from fairipm._data.cell_checks import check_cells
from fairipm._data.groups import EncodedGroups
from fairipm._data.proxies import memberships
from fairipm._data.strata import ALL_ROWS, Strata
from fairipm._data.terms import Terms
from fairipm._input.labels import label_text


def make_terms(
    encoded: EncodedGroups,
    strata: Strata,
    target: np.ndarray | None,
    weights: np.ndarray | None,
    counted: np.ndarray | None = None,
    *,
    of_means: bool = False,
) -> list[Terms]:
    """Return each attribute's terms. Raise if one has none, and warn of cells that mislead.

    `counted` flags the rows that have the outcome which the criterion needs, if some lack it.
    `of_means` says that only means will be compared, for which least squares adjusts the groups.
    """
    n_rows = len(encoded.attributes[0].codes)
    stratum = strata.of_rows(target, n_rows)
    if counted is not None:
        stratum = np.where(counted, stratum, -1)
    names = strata.names
    short_names = strata.short_names
    level = np.zeros(len(names), dtype=int)
    level_mass = np.ones(1)
    controls = encoded.controls
    if controls is not None and not encoded.is_adjusted:
        # Each control level gets its own copy of the criterion's strata.
        stratum = np.where(stratum < 0, -1, controls.codes * len(names) + stratum)
        level = np.repeat(np.arange(len(controls.labels)), len(names))
        level_mass = np.bincount(controls.codes, weights, len(controls.labels)).astype(float)
        names = _within(controls.labels, names)
        short_names = _within(controls.labels, short_names)
    min_size = _in_rows(encoded.grouping.min_size, n_rows)
    people = encoded.people
    if people is not None and np.bincount(people).max() == 1:
        people = None

    result = []
    for attribute in encoded.attributes:
        membership = None
        probabilities = attribute.probabilities
        if probabilities is not None and probabilities.any():
            membership = memberships(probabilities, weights, encoded.grouping.proxy)
        terms = Terms(
            attribute=attribute,
            weights=weights,
            stratum=stratum,
            membership=membership,
            people=people,
            stratum_names=names,
            short_names=short_names,
            level=level,
            level_mass=level_mass,
            min_size=min_size,
        )
        if controls is not None and encoded.is_adjusted:
            terms = adjusted_for_means(terms, controls.codes, encoded)
        check_cells(terms, encoded, strata)
        if controls is not None and encoded.is_adjusted and not of_means:
            terms = adjusted_for_rates(terms, controls.codes, encoded)
        result.append(terms)
    return result


def _in_rows(min_size: float, n_rows: int) -> float:
    """Return `min_size` as a number of rows, if it is a share of them."""
    if min_size >= 1:
        return min_size
    # Rounding must not set aside a cell that has exactly this share.
    return min_size * n_rows * (1 - 1e-12)


def _within(levels: list[Any], names: list[str]) -> list[str]:
    """Return the name of each stratum within each control level."""
    endings = ["" if name == ALL_ROWS else f", {name}" for name in names]
    return [f"control = {label_text(level)}{ending}" for level in levels for ending in endings]
