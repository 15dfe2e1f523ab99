"""The argument `groups`: whose row each is. These are not the protected groups."""

import sys
from typing import Any

import numpy as np
import pandas as pd

from fairipm._core.warnings import warn
from fairipm._data.groups import EncodedGroups, Role, as_table, factorize

CLUSTERS = Role(
    "groups",
    noun="people",
    most=sys.maxsize,
    if_missing="Give each such row an ID of its own.",
    cases="apart",
)
# Fewer IDs than this are taken for sites, if most of them hold several protected groups.
FEWEST_PEOPLE = 30


def read_clusters(groups: Any, n_rows: int) -> np.ndarray | None:
    """Return `groups` as codes from 0."""
    if groups is None:
        return None
    return factorize(as_table(groups, CLUSTERS.argument, n_rows), CLUSTERS).codes


def are_sites(clusters: np.ndarray, encoded: EncodedGroups | None) -> bool:
    """Tell a few sites, such as hospitals, from people, each of whom is in one group."""
    n_clusters = clusters.max() + 1
    if n_clusters >= FEWEST_PEOPLE:
        return False
    if encoded is None:
        return True
    codes = pd.DataFrame({k: each.codes for k, each in enumerate(encoded.attributes)})
    is_mixed = (codes.groupby(clusters).nunique() > 1).any(axis=1)
    return bool(is_mixed.mean() > 0.5)


def people_among(clusters: np.ndarray | None, encoded: EncodedGroups | None) -> np.ndarray | None:
    """Return whose row each is, or None if every row counts as a person of its own."""
    if clusters is None:
        return None
    are_all_distinct = clusters.max() + 1 == len(clusters)
    if are_all_distinct or are_sites(clusters, encoded):
        return None
    return clusters


def warn_of_sites(clusters: np.ndarray | None, encoded: EncodedGroups, consequence: str) -> None:
    if clusters is not None and are_sites(clusters, encoded):
        warn(
            f"groups holds only {clusters.max() + 1} value(s), which are taken as sites and not as "
            f"people. {consequence}"
        )


def by_person(values: np.ndarray, people: np.ndarray | None, n_people: int = 0) -> np.ndarray:
    """Sum each person's values. Sums are independent of each other, where rows are not."""
    return values if people is None else np.bincount(people, values, n_people)


def count_people(rows: np.ndarray, people: np.ndarray | None, size: float) -> float:
    """Count the people of a cell that has `size` rows.

    If groups are estimated, `rows` holds more than that, and the count is an expected number.
    """
    if people is None or not len(rows):
        return size
    return len(np.unique(people[rows])) * size / len(rows)
