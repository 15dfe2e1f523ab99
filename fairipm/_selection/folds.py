"""Split a search's rows into folds."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn import model_selection
from sklearn.model_selection import PredefinedSplit, check_cv

from fairipm._data.groups import EncodedGroups
from fairipm._data.problem import Data
from fairipm._input.checks import check_count, count_rows, take_rows

Split = tuple[np.ndarray, np.ndarray]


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
        splitter = model_selection.StratifiedGroupKFold(n_splits)
    else:
        is_tiny = np.bincount(key).max() < n_splits
        kind = model_selection.KFold if is_tiny else model_selection.StratifiedKFold
        splitter = kind(n_splits, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        # scikit-learn would call a small cell a class of y. Training names it properly.
        warnings.filterwarnings("ignore", "The least populated class")
        return list(splitter.split(positions, key, clusters))
