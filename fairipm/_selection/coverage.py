"""What a certificate covers, as a search records it, and whether it covers other rows' groups."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fairipm._data.labels import absent_from, label_text
from fairipm.metrics._comparison import Comparison


def covered(comparison: Comparison) -> dict[str, Any]:
    """Describe the attributes, cells and bins of a comparison, in plain containers."""
    controls = comparison.encoded.controls
    attributes = [
        {
            "name": terms.attribute.name,
            "columns": list(terms.attribute.columns),
            "groups": [terms.attribute.labels[k] for k in np.flatnonzero(terms.compared.any(0))],
            "cells": [list(cell) for cell in _cells(comparison, index)],
        }
        for index, terms in enumerate(comparison.terms)
    ]
    return {
        "attributes": attributes,
        "control_columns": None if controls is None else list(controls.columns),
        "control_levels": None if controls is None else list(controls.labels),
        "bin_edges": comparison.strata.edges.tolist() if comparison.strata.is_binned else None,
        "is_weighted": comparison.weights is not None,
    }


def uncovered(certificate: dict[str, Any], comparison: Comparison) -> Iterator[str]:
    """Name each thing in the comparison that the certificate does not speak for."""
    now = covered(comparison)
    if (now["control_columns"], now["control_levels"] is None) != (
        certificate["control_columns"],
        certificate["control_levels"] is None,
    ):
        yield "the controls"
        return
    if absent_from(now["control_levels"] or [], certificate["control_levels"] or []):
        yield "the control levels"
        return
    if now["is_weighted"] != certificate["is_weighted"]:
        yield "the weights"
    known = {each["name"]: each for each in certificate["attributes"]}
    for attribute, terms in zip(now["attributes"], comparison.terms, strict=True):
        before = known.get(attribute["name"])
        if before is None or before["columns"] != attribute["columns"]:
            yield f"the attribute “{label_text(attribute['name'])}”"
        elif new := absent_from(attribute["groups"], before["groups"]):
            yield f"the group “{label_text(new[0])}”"
        elif new := absent_from(*(list(map(tuple, each["cells"])) for each in (attribute, before))):
            place = terms.short_names[terms.stratum_names.index(new[0][0])]
            yield f"the group “{label_text(new[0][1])}” where {place}"


def is_anonymous(certificate: dict[str, Any]) -> bool:
    """Tell whether some column had no name, and only labels such as 0 and 1 that any could have."""
    sets = [(each["columns"], each["groups"]) for each in certificate["attributes"]]
    if certificate["control_levels"] is not None:
        sets.append((certificate["control_columns"], certificate["control_levels"]))
    return any(not columns and all(map(_is_generic, labels)) for columns, labels in sets)


def _is_generic(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_generic, label))
    return not isinstance(label, str) or label.lower() in ("true", "false", "yes", "no", "y", "n")


def _cells(comparison: Comparison, index: int) -> Iterator[tuple[str, Any]]:
    terms = comparison.terms[index]
    for stratum, group in np.argwhere(terms.compared):
        yield terms.stratum_names[stratum], terms.attribute.labels[group]
