"""The groups of a stream's chunk, which must be among those that the first chunk fixed."""

from typing import Any

import numpy as np

from fairipm._data.attributes import Attribute, read_attributes, with_references
from fairipm._data.checks import quoted
from fairipm._data.groups import SENSITIVE, as_table, check_not_continuous, factorize
from fairipm._data.labels import Labelled, absent_from, positions_among
from fairipm._data.metadata import Metadata
from fairipm._grouping import Grouping


def read_chunk(metadata: Metadata, grouping: Grouping, n_rows: int) -> Attribute | None:
    """Encode a chunk's groups, and refuse the comparisons that a stream cannot make unbiased."""
    sources = grouping.attributes.values() if isinstance(grouping.attributes, dict) else []
    attributes = []
    if metadata.sensitive_features is not None:
        attributes = read_attributes(metadata.sensitive_features, grouping, n_rows)
    refused = {
        "control_features": metadata.control_features is not None,
        "min_size": grouping.min_size > 0,
        "membership probabilities": any(isinstance(source, dict) for source in sources),
        "several separate attributes": len(attributes) > 1,
    }
    for what, is_used in refused.items():
        if is_used:
            raise ValueError(
                f"partial_fit cannot train on {what} without bias: a stream's batch closes on two "
                "rows of every cell of one attribute, and the cells' sizes are unknown. Use fit."
            )
    return attributes[0] if attributes else None


def first_labels(chunk: Attribute | None, group_labels: Any) -> list[Any] | None:
    if group_labels is not None:
        return declared_labels(group_labels)
    if chunk is None:
        return None
    if len(chunk.labels) < 2:
        raise ValueError(
            "The first call to partial_fit fixes the groups, but sensitive_features holds only "
            "one group. Pass them all as group_labels=[...]."
        )
    check_not_continuous(Labelled(chunk.codes, chunk.labels), SENSITIVE)
    return chunk.labels


def declared_labels(group_labels: Any) -> list[Any]:
    if isinstance(group_labels, set | frozenset):
        group_labels = list(group_labels)
    role = SENSITIVE._replace(argument="group_labels", if_missing="Leave them out.")
    labels = factorize(as_table(group_labels, role.argument), role).labels
    if len(labels) < 2:
        raise ValueError(f"group_labels must name at least two groups; got {labels}.")
    return labels


def recoded(chunk: Attribute, known: list[Any], grouping: Grouping) -> Attribute:
    """Return the chunk's attribute with the `known` groups, which must cover every row."""
    if unseen := absent_from(chunk.labels, known):
        raise ValueError(
            f"sensitive_features holds the unseen group(s) {quoted(unseen)}; the known groups "
            f"are {quoted(known)}. Declare every group with group_labels= in the first call to "
            "partial_fit."
        )
    codes = np.append(positions_among(chunk.labels, known), -1)[chunk.codes]
    return with_references([Attribute(chunk.name, known, codes)], grouping)[0]
