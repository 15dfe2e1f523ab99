"""The rows' groups, controls and weights as given, and the checked problem that a trainer sees."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import indexable

from fairipm._core import Columns
from fairipm._data.groups import EncodedGroups, as_table, encode_groups
from fairipm._data.people import people_among, read_clusters, warn_of_sites
from fairipm._data.terms import Terms
from fairipm._grouping import Grouping, check_grouping
from fairipm._input.checks import check_alignment, check_length, check_target, check_values
from fairipm._input.containers import count_rows, take_rows
from fairipm._input.weights import check_weights


@dataclass(frozen=True)
class Metadata:
    """The arguments of these names, as the caller gave them.

    Parameters
    ----------
    sensitive_features : array or data frame of shape (n_samples,) or (n_samples, n_columns)
        Each row's group. Several columns mean their intersections, unless `grouping` says
        otherwise.
    control_features : array or data frame, default=None
        A legitimate factor, such as occupation. Groups are then compared only within each of its
        levels, which may differ from each other. Several columns are crossed.
    sample_weight : array of shape (n_samples,), default=None
        Weighs the rows in the groups' distributions, and in any loss. Only ratios matter.
    """

    sensitive_features: Columns | None = None
    control_features: Columns | None = None
    sample_weight: ArrayLike | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def without(self, names: Iterable[str]) -> Metadata:
        return replace(self, **dict.fromkeys(names))

    def require_groups(self) -> None:
        if self.sensitive_features is None:
            raise ValueError("sensitive_features is None. Pass each row's group.")

    def encoded(self, grouping: Grouping | None, n_rows: int) -> EncodedGroups:
        self.require_groups()
        grouping = check_grouping(grouping)
        return encode_groups(self.sensitive_features, self.control_features, grouping, n_rows)

    def as_tables(self, n_rows: int) -> Metadata:
        """Return the same values in containers whose rows can be taken by position."""
        given = self.given()
        for name in given.keys() - {"sample_weight"}:
            table = as_table(given[name], name, n_rows)
            if table.shape[1] > 1:
                given[name] = table
            else:  # a column that had no name is called 0, which fairlearn's scorers refuse
                given[name] = table.iloc[:, 0].rename(table.columns[0] or None)
        if "sample_weight" in given:
            check_weights(self.sample_weight, n_rows)
            given["sample_weight"] = check_values("sample_weight", self.sample_weight)
        return replace(self, **given)

    def take(self, rows: np.ndarray) -> Metadata:
        """Return the values of these rows. The metadata must have come from `as_tables`."""
        return replace(self, **{name: take_rows(each, rows) for name, each in self.given().items()})

    def counted_rows(self) -> np.ndarray | None:
        """Return the positions of the rows of positive weight, or None if that is all of them."""
        weights = check_weights(self.sample_weight, None)
        if weights is None or weights.all():
            return None
        return np.flatnonzero(weights)


@dataclass(frozen=True)
class MetadataOfPeople(Metadata):
    """The metadata of a function that gives intervals, which also says whose row each is.

    Parameters
    ----------
    groups : array of shape (n_samples,), default=None
        Whose row it is, such as a patient's ID, if people have several rows. These are not the
        sensitive groups. Every interval, p-value and verdict then counts people. Without it, each
        row is taken to be a different person.
    """

    groups: ArrayLike | None = None

    def encoded(self, grouping: Grouping | None, n_rows: int) -> EncodedGroups:
        clusters = read_clusters(self.groups, n_rows)
        encoded = super().encoded(grouping, n_rows)
        warn_of_sites(clusters, encoded, "The intervals count rows, and do not cover a new site.")
        return encoded._replace(people=people_among(clusters, encoded))


def drop_weightless(metadata: Metadata, **arrays: Any) -> tuple[Metadata, list[Any]]:
    """Check that the arguments line up, and leave out the rows of weight zero.

    This comes before any other check, since such a row often holds 0 / 0, or no group.
    """
    check_alignment(**arrays, **metadata.given())
    rows = metadata.counted_rows()
    if rows is None:
        return metadata, list(arrays.values())
    n_rows = count_rows(metadata.sample_weight)
    for name, values in arrays.items():
        if values is not None:
            check_length(name, count_rows(values), n_rows)
    taken = [take_rows(values, rows) for values in arrays.values()]
    return metadata.as_tables(n_rows).take(rows), taken


@dataclass(frozen=True)
class Problem:
    """Validated rows, each of positive weight."""

    X: Any  # a numeric array or CSR matrix, without the offset's column
    offset: np.ndarray | None  # added to the raw output, in the user's units
    target: np.ndarray  # numbers in the user's units, or each label's position among the classes
    weights: np.ndarray | None = None
    loss_weights: np.ndarray | None = None  # the same, times any weights of the classes
    encoded: EncodedGroups | None = None
    terms: Sequence[Terms] = ()  # for each attribute; empty if there are no groups
    clusters: np.ndarray | None = None  # `groups`, as codes from 0: the rows that share a fold

    @cached_property
    def people(self) -> np.ndarray | None:
        """Whose row each is, or None if every row counts as a person of its own."""
        return people_among(self.clusters, self.encoded)


class Data(NamedTuple):
    """The arguments of `fit`. Once `checked`, they can be split by position."""

    X: Any
    y: Any
    metadata: Metadata
    clusters: Any = None  # the argument `groups`, which are not the protected ones

    @classmethod
    def checked(
        cls, X: Any, y: ArrayLike | None, metadata: Metadata, clusters: ArrayLike | None = None
    ) -> Data:
        """Validate the rows of positive weight at once, since a fold hides a wrong length."""
        metadata, (X, y, clusters) = drop_weightless(metadata, X=X, y=y, groups=clusters)
        metadata.require_groups()
        (X,) = indexable(X)
        target = check_target(y, count_rows(X), "The search")
        if len(target) == 1:
            raise ValueError("A search needs rows for its folds, but got 1 sample.")
        metadata = metadata.as_tables(len(target))
        if isinstance(X, pd.DataFrame | pd.Series):
            tables = metadata.without(["sample_weight"]).given()
            reindexed = {name: table.set_axis(X.index) for name, table in tables.items()}
            metadata = replace(metadata, **reindexed)
        if clusters is not None:
            clusters = check_values("groups", clusters)
            check_length("groups", len(clusters), len(target))
        return cls(X, target, metadata, clusters)

    def take(self, rows: np.ndarray) -> Data:
        X = take_rows(self.X, rows)
        clusters = take_rows(self.clusters, rows)
        return Data(X, self.y[rows], self.metadata.take(rows), clusters)
