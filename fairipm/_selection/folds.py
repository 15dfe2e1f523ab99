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
from fairipm._input.containers import count_rows, take_rows
from fairipm._input.parameters import check_count

Split = tuple[np.ndarray, np.ndarray]  # the training rows, and the validation rows

_DEFAULT_FOLDS = 5
# An attribute that would make this many cells, with the class and the attributes before it, does
# not stratify the folds.
_TOO_MANY_CELLS = 10_000


def for_counted_rows(cv: Any, X: Any, data: Data, counted: np.ndarray | None) -> Any:
    """Return a `cv` for `data`, which holds only the rows of `X` at the positions `counted`.

    A splitter may rely on sizes or positions, so it splits all the rows, as in scikit-learn.
    """
    if counted is None or _is_count(cv):
        return within(cv, len(data.y), np.arange(len(data.y)))
    n_rows = count_rows(X)
    if not _names_positions(cv):
        # A row of weight zero may lack a target or a cluster, so it borrows its neighbour's.
        neighbour = np.minimum(np.searchsorted(counted, np.arange(n_rows)), len(counted) - 1)
        cv = list(check_cv(cv).split(X, data.y[neighbour], take_rows(data.clusters, neighbour)))
    return within(cv, n_rows, counted)


def _is_count(cv: Any) -> bool:
    """Tell whether `cv` gives at most the number of folds, so that the search makes them."""
    return cv is None or isinstance(cv, Integral)


def _names_positions(cv: Any) -> bool:
    """Tell whether `cv` lists particular rows, and so cannot split just any table."""
    return isinstance(cv, PredefinedSplit) or np.iterable(cv)


def within(cv: Any, n_rows: int, rows: np.ndarray) -> Any:
    """Return a `cv` for some of the rows, if the given one names positions among all of them."""
    if not _names_positions(cv):
        return cv
    new_position = np.full(n_rows, -1)
    new_position[rows] = np.arange(len(rows))
    splits = []
    for old_train, old_test in check_cv(cv).split():
        train = new_position[old_train]
        test = new_position[old_test]
        train = train[train >= 0]
        test = test[test >= 0]
        if len(train) and len(test):
            splits.append((train, test))
    if not splits:
        raise ValueError(
            "No split of cv has both training and validation rows, once those of weight zero and "
            "those held out to certify are left out. Give the splits more rows."
        )
    return splits


def runs_forward(cv: Any, data: Data) -> bool:
    """Tell whether every split validates on later rows than it trains on, as a time series' do."""
    if _is_count(cv):
        return False
    splits = check_cv(cv).split(data.X, data.y, data.clusters)
    return all(np.max(train) < np.min(test) for train, test in splits)


def make_splits(
    cv: Any, data: Data, encoded: EncodedGroups, *, by_class: bool, seed: int
) -> list[Split]:
    """Return the positions of each fold's training and validation rows."""
    positions = np.arange(len(data.y))
    if not _is_count(cv):
        splits = check_cv(cv).split(data.X, data.y, data.clusters)
        # Indexing turns a splitter's masks into positions.
        return [(positions[train], positions[test]) for train, test in splits]
    n_splits = _DEFAULT_FOLDS if cv is None else cv
    check_count("cv", n_splits, low=2)
    cells = _cells_to_spread(data.y, encoded, by_class=by_class)
    clusters = None
    if data.clusters is not None:
        # Renaming the clusters shuffles them. The splitter's own shuffle loses the stratification
        # before scikit-learn 1.8.
        codes, names = pd.factorize(data.clusters)
        clusters = np.random.default_rng(seed).permutation(len(names))[codes]
        splitter = model_selection.StratifiedGroupKFold(n_splits)
    elif np.bincount(cells).max() < n_splits:  # too few rows to stratify
        splitter = model_selection.KFold(n_splits, shuffle=True, random_state=seed)
    else:
        splitter = model_selection.StratifiedKFold(n_splits, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        # scikit-learn would call a small cell a class of y. Training names it properly.
        warnings.filterwarnings("ignore", "The least populated class")
        return list(splitter.split(positions, cells, clusters))


def _cells_to_spread(y: np.ndarray, encoded: EncodedGroups, *, by_class: bool) -> np.ndarray:
    """Number each row's combination of class and groups, by which the folds are stratified."""
    cells = np.zeros(len(y), dtype=int)
    if by_class:  # the class comes first, so that a rare class is spread over the folds too
        cells, _ = pd.factorize(y, sort=True)
    for attribute in encoded.attributes:
        n_groups = len(attribute.labels)
        if n_groups * (cells.max() + 1) < _TOO_MANY_CELLS:
            cells, _ = pd.factorize(cells * (n_groups + 1) + attribute.codes, sort=True)
    return cells
