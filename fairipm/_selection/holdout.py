"""Choose the rows that a certificate rests on."""

import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._data.frames import to_pandas
from fairipm._selection.splits import Data


def lottery(data: Data, seed: int) -> tuple[np.ndarray, np.random.Generator]:
    """Return a random rank for each row, and a generator. Neither depends on the rows' order.

    Fixed positions would hold out a biased part of every table that is sorted in the same way. So
    the rows are first ordered by their contents, which also seed the shuffle.
    """
    keys = _fingerprints(data)
    rng = np.random.default_rng([seed, int(keys.sum())])
    ranks = np.empty(len(keys), dtype=int)
    ranks[np.argsort(keys, kind="stable")] = rng.permutation(len(keys))
    return ranks, rng


def _fingerprints(data: Data) -> np.ndarray:
    X = to_pandas(data.X)
    if sparse.issparse(X):
        X = X @ np.random.default_rng(0).random(X.shape[1])
    elif not isinstance(X, pd.DataFrame | pd.Series):
        X = np.asarray(X, dtype=None if hasattr(X, "dtype") else object).reshape(len(data.y), -1)
    keys = np.zeros(len(data.y), np.uint64)
    for part in X, data.y, *data.metadata.given().values():
        for _, column in pd.DataFrame(part).infer_objects().items():
            # Numbers are widened, and the rest is text, so that the container does not matter.
            if column.dtype.kind in "biuf":
                values = column.astype(float)
            else:
                values = column.astype(object).map(str, na_action="ignore").astype(object)
            keys = keys * np.uint64(1_000_003) + pd.util.hash_array(values.to_numpy())
    return keys


def held_out(clusters: np.ndarray, share: float) -> np.ndarray:
    """Flag the rows of the last clusters, which are numbered from 0."""
    n_clusters = clusters.max() + 1
    is_held = clusters >= n_clusters - round(share * n_clusters)
    if is_held.all() or not is_held.any():
        raise ValueError(
            f"certify_size={share} of {n_clusters} rows or groups leaves one part empty."
        )
    return is_held


def independent_rows(
    clusters: np.ndarray, weights: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Flag rows that are independent, unweighted draws from the weighted population.

    This is rejection sampling: each cluster gives at most one row, with a chance of that row's
    weight over the heaviest cluster's.
    """
    weights = np.ones(len(clusters)) if weights is None else weights
    totals = np.bincount(clusters, weights)
    mark = (rng.random(len(totals)) * totals.max())[clusters]
    ends = pd.Series(weights).groupby(clusters).cumsum().to_numpy()
    return (ends - weights <= mark) & (mark < ends)


def numbered_clusters(
    data: Data, order: np.ndarray, *, at_random: np.random.Generator | None
) -> np.ndarray:
    """Number the clusters, or else the rows, as they first appear in `order`, or at random."""
    clusters = np.empty(len(order), dtype=int)
    names = order if data.clusters is None else data.clusters[order]
    clusters[order] = pd.factorize(names)[0]
    # A large cluster tends to appear early, so the order of appearance is not itself random.
    return clusters if at_random is None else at_random.permutation(clusters.max() + 1)[clusters]
