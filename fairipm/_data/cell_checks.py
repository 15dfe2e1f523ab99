"""Refuse terms that compare nobody, and warn of cells that make a result mislead."""

from typing import TYPE_CHECKING

import numpy as np

from fairipm._data import proxies
from fairipm._data.attributes import EncodedGroups
from fairipm._data.checks import listed
from fairipm._data.labels import Labelled, label_text
from fairipm._data.strata import Strata
from fairipm._warnings import warn

if TYPE_CHECKING:
    from fairipm._data.terms import Terms

SMALL_CELL = 10


class NothingToCompare(ValueError):
    """No stratum holds two groups, as can happen in a small part of the rows."""


def check_cells(terms: "Terms", encoded: EncodedGroups, strata: Strata) -> None:
    of = f" of {terms.attribute.name!r}" if len(encoded.attributes) > 1 else ""
    if not terms.compared.any():
        raise _nothing_to_compare(terms, encoded, of)
    n_strata = len(strata.names)
    occurring = np.bincount(terms.stratum[terms.stratum >= 0] % n_strata, minlength=n_strata)
    with_groups = terms.size.reshape(-1, n_strata, terms.n_groups).sum(axis=(0, 2))
    if (lost := (occurring > 0) & (with_groups == 0)).any():
        raise NothingToCompare(
            f"The group{of} is missing in every row where {strata.short_names[lost.argmax()]}, so "
            "that part of the criterion cannot be measured. Find those rows' groups, or choose a "
            "criterion that does not need them."
        )
    if terms.weak.any():
        warn(
            f"The probabilities of {terms.attribute.name!r} say almost nothing about who is in "
            f"{named(terms, terms.weak)}: they explain under {proxies.WEAK:.0%} of the variance of "
            "membership. The true gap could be anything, whatever is measured. Use a better proxy, "
            "or merge that group with another."
        )
    if terms.unreadable.any() and terms.adjustment is not None:
        warn(
            f"No control level links {named(terms, terms.unreadable)}{of} to the other groups. "
            "Such a cell is left out, and its true gap could be anything. Use coarser "
            "control_features."
        )
    elif terms.unreadable.any():
        warn(
            f"The linear reading cannot estimate {named(terms, terms.unreadable)}{of}: the rows "
            "there are too few, or the probabilities depend on the stratum. Such a cell is left "
            "out, and its true gap could be anything. Use coarser strata, or "
            "Grouping(proxy='weighted')."
        )
    # A stratum with no rows at all is a class that did not occur, not a gap between groups.
    occurs = terms.size.sum(axis=1) > 0
    if encoded.controls is not None and terms.adjustment is None:
        occurs &= ~_lone_levels(terms, encoded.controls, occurs, of)[terms.level]
    _warn_of_gaps(terms, occurs, of)
    _warn_of_small_cells(terms, occurs, of)


def named(terms: "Terms", cells: np.ndarray) -> str:
    """Name the first few of the flagged cells, of which there can be a million."""
    places = np.argwhere(cells)
    return listed([terms.cell_name(*cell) for cell in places[:6]], total=len(places))


def _nothing_to_compare(terms: "Terms", encoded: EncodedGroups, of: str) -> NothingToCompare:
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


def _lone_levels(terms: "Terms", controls: Labelled, occurs: np.ndarray, of: str) -> np.ndarray:
    """Flag the control levels that have rows but no term, and warn of them."""
    has_terms = np.bincount(terms.level, terms.compared.any(axis=1)) > 0
    lone = (np.bincount(terms.level, occurs) > 0) & ~has_terms
    if lone.any():
        labels = [label_text(controls.labels[k]) for k in np.flatnonzero(lone)]
        lack = f"two groups{of} to compare"
        if terms.attribute.reference is not None:
            lack = f"group{of} to compare with the reference"
        warn(
            f"{len(labels)} of the {len(lone)} control levels, with {lone[controls.codes].sum()} "
            f"rows, hold no {lack}: {listed(labels)}. They are left out, so the result says "
            "nothing about them."
        )
    return lone


def _warn_of_gaps(terms: "Terms", occurs: np.ndarray, of: str) -> None:
    empty = (terms.size == 0) & ~terms.set_aside & occurs[:, None]
    if empty.any():
        warn(
            f"No rows for {named(terms, empty)}{of}. Such an empty cell is left out of the "
            "comparison."
        )
    if (reference := terms.attribute.reference) is not None:
        orphaned = ~terms.usable[:, reference] & terms.usable.any(axis=1) & occurs
        if names := [terms.short_names[k] for k in np.flatnonzero(orphaned)]:
            warn(
                f"The reference{of} is absent or set aside where {listed(names)}, so none is "
                "compared there."
            )


def _warn_of_small_cells(terms: "Terms", occurs: np.ndarray, of: str) -> None:
    small = terms.usable & ~terms.weak & occurs[:, None]
    places = np.argwhere(small & (terms.effective_size < SMALL_CELL * (1 - 1e-9)))
    names = []
    for cell in map(tuple, places[:6]):
        size, effective = terms.size[cell], terms.effective_size[cell]
        text = f"{size:.0f} rows"
        if round(size) != round(effective):
            text += f", whose weights give an effective size of {effective:.1f}"
        names.append(f"{terms.cell_name(*cell)} ({text})")
    if names:
        warn(
            f"Very few rows for {listed(names, total=len(places))}{of}. Such a small cell is used, "
            "but is mostly noise and can dominate the result; merge small groups, cap extreme "
            "weights, or set small cells aside with Grouping(min_size=...)."
        )
