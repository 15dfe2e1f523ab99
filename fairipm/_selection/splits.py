"""A search's rows, and how they are split."""

import warnings
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import (
    KFold,
    PredefinedSplit,
    StratifiedGroupKFold,
    StratifiedKFold,
    check_cv,
)
from sklearn.utils import indexable

from fairipm._data.checks import (
    check_alignment,
    check_count,
    check_length,
    check_values,
    check_weights,
)
from fairipm._data.groups import as_table
from fairipm._data.people import People
from fairipm._data.problem import Metadata
from fairipm._sklearn import take_rows


class Data(NamedTuple):
    """The arguments of `fit`, in containers that can be split by position."""

    X: Any
    y: np.ndarray
    metadata: Metadata
    clusters: np.ndarray | None  # the splitter's `groups`, which are not the protected ones

    @classmethod
    def checked(cls, X: Any, y: Any, metadata: Metadata, clusters: Any = None) -> "Data":
        """Validate all rows at once, since a fold no longer shows a wrong length or order."""
        check_alignment(X=X, y=y, groups=clusters, **metadata.given())
        if metadata.sensitive_features is None:
            raise ValueError("sensitive_features is None. Pass each row's group.")
        (X,) = indexable(X)
        y = check_values("y", y)
        check_length("y", len(y), X.shape[0] if hasattr(X, "shape") else len(X))
        given = metadata.given()
        for name in given.keys() - {"sample_weight"}:
            table = as_table(given[name], name, len(y))
            table = table.set_axis(X.index) if isinstance(X, pd.DataFrame | pd.Series) else table
            # A column that had no name is called 0, which fairlearn's scorers refuse.
            column = table.iloc[:, 0].rename(getattr(given[name], "name", table.columns[0] or None))
            given[name] = column if table.shape[1] == 1 else table
        if "sample_weight" in given:
            check_weights(given["sample_weight"], len(y))
            given["sample_weight"] = check_values("sample_weight", given["sample_weight"])
        if clusters is not None:
            clusters = check_values("groups", clusters)
            check_length("groups", len(clusters), len(y))
        return cls(X, y, Metadata(**given), clusters)

    def take(self, rows: np.ndarray) -> "Data":
        def of(values: Any) -> Any:
            return None if values is None else take_rows(values, rows)

        return Data(of(self.X), self.y[rows], Metadata(*map(of, self.metadata)), of(self.clusters))


def within(cv: Any, data: Data, rows: np.ndarray) -> Any:
    """Return a `cv` for some of the rows, if the given one names positions among all of them."""
    if not (isinstance(cv, PredefinedSplit) or np.iterable(cv)):
        return cv
    positions = np.arange(len(data.y))
    return [
        tuple(np.flatnonzero(np.isin(rows, positions[part])) for part in split)
        for split in check_cv(cv).split(data.X, data.y)
    ]


def make_splits(
    cv: Any, data: Data, people: People, by_class: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the positions of each fold's training and validation rows."""
    positions = np.arange(len(data.y))
    if cv is not None and not isinstance(cv, Integral):
        splits = check_cv(cv).split(data.X, data.y, data.clusters)
        return [(positions[train], positions[test]) for train, test in splits]  # masks too
    n_splits = 5 if cv is None else cv
    check_count("cv", n_splits, low=2)
    # Class first, so that a rare class is spread over the folds too.
    key = pd.factorize(data.y, sort=True)[0] if by_class else np.zeros(len(data.y), dtype=int)
    for attribute in people.attributes:
        if len(attribute.labels) * (key.max() + 1) < 10_000:
            key = pd.factorize(key * (len(attribute.labels) + 1) + attribute.codes, sort=True)[0]
    clusters = None
    if data.clusters is not None:
        # Shuffled by renaming, since the splitter's own shuffle loses stratification before 1.8.
        codes, names = pd.factorize(data.clusters)
        clusters = np.random.default_rng(0).permutation(len(names))[codes]
        splitter = StratifiedGroupKFold(n_splits)
    else:
        kind = KFold if np.bincount(key).max() < n_splits else StratifiedKFold
        splitter = kind(n_splits, shuffle=True, random_state=0)
    with warnings.catch_warnings():
        # scikit-learn would call a small cell a class of y. Training names it properly.
        warnings.filterwarnings("ignore", "The least populated class")
        return list(splitter.split(positions, key, clusters))
