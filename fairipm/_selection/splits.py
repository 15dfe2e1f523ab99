"""A search's rows, and how they are split."""

import warnings
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.model_selection import (
    KFold,
    PredefinedSplit,
    StratifiedGroupKFold,
    StratifiedKFold,
    check_cv,
)
from sklearn.utils import indexable
from sklearn.utils.validation import column_or_1d

from fairipm._data.attributes import EncodedGroups
from fairipm._data.checks import as_array, check_count, check_length, check_values
from fairipm._data.frames import count_rows, take_rows
from fairipm._data.metadata import Metadata, drop_weightless

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Data:
    """The arguments of `fit`, in containers that can be split by position."""

    X: Any
    y: np.ndarray
    metadata: Metadata
    clusters: np.ndarray | None  # the splitter's `groups`, which are not the protected ones

    @classmethod
    def checked(
        cls, X: Any, y: ArrayLike | None, metadata: Metadata, clusters: ArrayLike | None = None
    ) -> "Data":
        """Validate the rows of positive weight at once, since a fold hides a wrong length."""
        metadata, (X, y, clusters) = drop_weightless(metadata, X=X, y=y, groups=clusters)
        metadata.require_groups()
        if y is None:
            raise ValueError("The search requires y to be passed, but the target y is None.")
        (X,) = indexable(X)
        target = check_values("y", column_or_1d(as_array(y), warn=True))
        check_length("y", len(target), count_rows(X))
        if len(target) == 1:
            raise ValueError("A search needs rows for its folds, but got 1 sample.")
        metadata = metadata.as_tables(len(target))
        if isinstance(X, pd.DataFrame | pd.Series):
            tables = metadata.without(["sample_weight"]).given()
            metadata = replace(metadata, **{k: v.set_axis(X.index) for k, v in tables.items()})
        codes = None if clusters is None else check_values("groups", clusters)
        if codes is not None:
            check_length("groups", len(codes), len(target))
        return cls(X=X, y=target, metadata=metadata, clusters=codes)

    def take(self, rows: np.ndarray) -> "Data":
        return Data(
            X=take_rows(self.X, rows),
            y=self.y[rows],
            metadata=self.metadata.take(rows),
            clusters=take_rows(self.clusters, rows),
        )


def for_counted_rows(cv: Any, X: Any, data: Data, counted: np.ndarray | None) -> Any:
    """Return a `cv` for `data`, which holds only the rows of `X` at the positions `counted`.

    A splitter may rely on sizes or positions, so it splits all the rows, as in scikit-learn.
    """
    if counted is None or cv is None or isinstance(cv, Integral):
        return within(cv, len(data.y), np.arange(len(data.y)))
    n_rows = count_rows(X)
    if not _names_positions(cv):
        # A row of weight zero may lack a target or a cluster, so it borrows its neighbour's.
        neighbour = np.minimum(np.searchsorted(counted, np.arange(n_rows)), len(counted) - 1)
        cv = list(check_cv(cv).split(X, data.y[neighbour], take_rows(data.clusters, neighbour)))
    return within(cv, n_rows, counted)


def _names_positions(cv: Any) -> bool:
    return isinstance(cv, PredefinedSplit) or np.iterable(cv)


def within(cv: Any, n_rows: int, rows: np.ndarray) -> Any:
    """Return a `cv` for some of the rows, if the given one names positions among all of them."""
    if not _names_positions(cv):
        return cv
    among_rows = np.full(n_rows, -1)
    among_rows[rows] = np.arange(len(rows))
    parts = ((among_rows[train], among_rows[test]) for train, test in check_cv(cv).split())
    splits = [(train[train >= 0], test[test >= 0]) for train, test in parts]
    splits = [(train, test) for train, test in splits if len(train) and len(test)]
    if not splits:
        raise ValueError(
            "No split of cv has both training and validation rows, once those of weight zero and "
            "those held out to certify are left out. Give the splits more rows."
        )
    return splits


def shrunk(cv: Any, n_rows: int, n_left: int) -> Any:
    """Scale splits that name positions down to fewer rows, in the same proportions.

    Cutting the last rows off a time series' splits would leave them little or nothing to validate.
    """
    return within(cv, n_rows, np.arange(n_left) * n_rows // n_left)


def runs_forward(cv: Any, data: Data) -> bool:
    """Tell whether every split validates on later rows than it trains on, as a time series' do."""
    if cv is None or isinstance(cv, Integral):
        return False
    splits = check_cv(cv).split(data.X, data.y, data.clusters)
    return all(np.max(train) < np.min(test) for train, test in splits)


def make_splits(
    cv: Any, data: Data, encoded: EncodedGroups, *, by_class: bool, seed: int
) -> list[Split]:
    """Return the positions of each fold's training and validation rows."""
    positions = np.arange(len(data.y))
    if cv is not None and not isinstance(cv, Integral):
        splits = check_cv(cv).split(data.X, data.y, data.clusters)
        return [(positions[train], positions[test]) for train, test in splits]  # masks too
    n_splits = 5 if cv is None else cv
    check_count("cv", n_splits, low=2)
    # Class first, so that a rare class is spread over the folds too.
    key = pd.factorize(data.y, sort=True)[0] if by_class else np.zeros(len(data.y), dtype=int)
    for attribute in encoded.attributes:
        if len(attribute.labels) * (key.max() + 1) < 10_000:
            key = pd.factorize(key * (len(attribute.labels) + 1) + attribute.codes, sort=True)[0]
    clusters = None
    if data.clusters is not None:
        # Shuffled by renaming, since the splitter's own shuffle loses stratification before 1.8.
        codes, names = pd.factorize(data.clusters)
        clusters = np.random.default_rng(seed).permutation(len(names))[codes]
        splitter = StratifiedGroupKFold(n_splits)
    else:
        kind = KFold if np.bincount(key).max() < n_splits else StratifiedKFold
        splitter = kind(n_splits, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        # scikit-learn would call a small cell a class of y. Training names it properly.
        warnings.filterwarnings("ignore", "The least populated class")
        return list(splitter.split(positions, key, clusters))
