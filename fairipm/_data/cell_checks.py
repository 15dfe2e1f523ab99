"""Raise if an attribute has nothing to compare, and warn of the cells that would mislead.

In every function here, `of` is the part of a message that names the attribute, such as " of 'sex'".
It is empty if there is only one attribute.
"""

import numpy as np

from fairipm._core.warnings import warn
from fairipm._data.groups import EncodedGroups
from fairipm._data.proxies import WEAK
from fairipm._data.strata import Strata
from fairipm._data.terms import SMALL_CELL, NothingToCompare, Terms
from fairipm._input.labels import Labelled, label_text
from fairipm._input.messages import listed

# A message names this many cells, as `listed` does, and only counts the others.
_MOST_NAMED = 6


def check_cells(terms: Terms, encoded: EncodedGroups, strata: Strata) -> None:
    of = f" of {terms.attribute.name!r}" if len(encoded.attributes) > 1 else ""
    if not terms.compared.any():
        raise _nothing_to_compare(terms, encoded, of)
    _check_strata_have_groups(terms, strata, of)
    _warn_of_weak_cells(terms)
    _warn_of_unreadable_cells(terms, of)
    # A stratum with no rows at all is a class that did not occur, not a gap between groups.
    occurs = terms.size.sum(axis=1) > 0
    if encoded.controls is not None and terms.adjustment is None:
        is_lone = _lone_levels(terms, occurs)
        _warn_of_lone_levels(terms, encoded.controls, is_lone, of)
        occurs &= ~is_lone[terms.level]
    _warn_of_empty_cells(terms, occurs, of)
    _warn_of_absent_reference(terms, occurs, of)
    _warn_of_small_cells(terms, occurs, of)


def named(terms: Terms, cells: np.ndarray) -> str:
    """Name the first few of the flagged cells, of which there can be a million."""
    places = np.argwhere(cells)
    return listed([terms.cell_name(*cell) for cell in places[:_MOST_NAMED]], total=len(places))


def _nothing_to_compare(terms: Terms, encoded: EncodedGroups, of: str) -> NothingToCompare:
    """Return the error for an attribute that has no terms, with the remedies that could apply."""
    remedies = ["choose another criterion"]
    if (terms.set_aside & (terms.size > 0)).any():
        remedies.append("lower min_size")
    if terms.attribute.reference is not None:
        remedies.append("choose another reference")
    if encoded.controls is not None:
        remedies.append("use coarser control_features")
    return NothingToCompare(
        f"sensitive_features has only one group{of}, or none, with rows of positive weight among "
        f"{listed(terms.short_names)}, so there is nothing to compare. Pass rows from at least "
        f"two groups there, or {', or '.join(remedies)}."
    )


def _check_strata_have_groups(terms: Terms, strata: Strata, of: str) -> None:
    """Raise if one of the criterion's strata has rows, but none whose group is known."""
    n_strata = len(strata.names)
    n_rows = np.bincount(terms.stratum[terms.stratum >= 0] % n_strata, minlength=n_strata)
    n_with_groups = terms.size.reshape(-1, n_strata, terms.n_groups).sum(axis=(0, 2))
    lost = (n_rows > 0) & (n_with_groups == 0)
    if lost.any():
        raise NothingToCompare(
            f"The group{of} is missing in every row where {strata.short_names[lost.argmax()]}, so "
            "that part of the criterion cannot be measured. Find those rows' groups, or choose a "
            "criterion that does not need them."
        )


def _warn_of_weak_cells(terms: Terms) -> None:
    if terms.weak.any():
        warn(
            f"The probabilities of {terms.attribute.name!r} say almost nothing about who is in "
            f"{named(terms, terms.weak)}: they explain under {WEAK:.0%} of the variance of "
            "membership. The true gap could be anything, whatever is measured. Use a better proxy, "
            "or merge that group with another."
        )


def _warn_of_unreadable_cells(terms: Terms, of: str) -> None:
    if not terms.unreadable.any():
        return
    if terms.adjustment is not None:
        warn(
            f"No control level links {named(terms, terms.unreadable)}{of} to the other groups. "
            "Such a cell is left out, and its true gap could be anything. Use coarser "
            "control_features."
        )
    else:
        warn(
            f"The linear reading cannot estimate {named(terms, terms.unreadable)}{of}: the rows "
            "there are too few, or the probabilities depend on the stratum. Such a cell is left "
            "out, and its true gap could be anything. Use coarser strata, or "
            "Grouping(proxy='weighted')."
        )


def _lone_levels(terms: Terms, occurs: np.ndarray) -> np.ndarray:
    """Flag the control levels that have rows but no term. `occurs` flags the strata with rows."""
    has_rows = np.bincount(terms.level, occurs) > 0
    has_terms = np.bincount(terms.level, terms.compared.any(axis=1)) > 0
    return has_rows & ~has_terms


def _warn_of_lone_levels(terms: Terms, controls: Labelled, is_lone: np.ndarray, of: str) -> None:
    if not is_lone.any():
        return
    labels = [label_text(controls.labels[level]) for level in np.flatnonzero(is_lone)]
    n_rows = is_lone[controls.codes].sum()
    if terms.attribute.reference is None:
        lack = f"two groups{of} to compare"
    else:
        lack = f"group{of} to compare with the reference"
    warn(
        f"{len(labels)} of the {len(is_lone)} control levels, with {n_rows} rows, hold no {lack}: "
        f"{listed(labels)}. They are left out, so the result says nothing about them."
    )


def _warn_of_empty_cells(terms: Terms, occurs: np.ndarray, of: str) -> None:
    empty = (terms.size == 0) & ~terms.set_aside & occurs[:, None]
    if empty.any():
        warn(f"No rows for {named(terms, empty)}{of}. Such an empty cell is not compared.")


def _warn_of_absent_reference(terms: Terms, occurs: np.ndarray, of: str) -> None:
    reference = terms.attribute.reference
    if reference is None:
        return
    orphaned = ~terms.usable[:, reference] & terms.usable.any(axis=1) & occurs
    if orphaned.any():
        names = [terms.short_names[stratum] for stratum in np.flatnonzero(orphaned)]
        warn(
            f"The reference{of} is absent or set aside where {listed(names)}, so none is compared "
            "there."
        )


def _warn_of_small_cells(terms: Terms, occurs: np.ndarray, of: str) -> None:
    sizes = np.minimum(terms.effective_size, terms.n_people)
    is_small = sizes < SMALL_CELL * (1 - 1e-9)
    places = np.argwhere(is_small & terms.usable & ~terms.weak & occurs[:, None])
    if not len(places):
        return
    names = [_with_size(terms, stratum, group) for stratum, group in places[:_MOST_NAMED]]
    warn(
        f"Very few rows for {listed(names, total=len(places))}{of}. Such a small cell is used, "
        "but is mostly noise and can dominate the result; merge small groups, cap extreme "
        "weights, or set small cells aside with Grouping(min_size=...)."
    )


def _with_size(terms: Terms, stratum: int, group: int) -> str:
    """Name a cell, and say how large it is."""
    size = terms.size[stratum, group]
    effective = terms.effective_size[stratum, group]
    text = f"{size:.0f} rows"
    if terms.people is not None:
        text += f" of {terms.n_people[stratum, group]:.0f} people"
    if round(size) != round(effective):
        text += f", whose weights give an effective size of {effective:.1f}"
    return f"{terms.cell_name(stratum, group)} ({text})"
