"""Split the training rows into folds that depend on neither a seed nor the order of the rows."""

import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._core.hashing import hash_values
from fairipm._data.problem import Problem


def make_folds(problem: Problem, n_folds: int) -> np.ndarray:
    """Return each row's fold. People are sorted by class and group, and then dealt out in turn."""
    keys = [_fingerprints(problem), *(terms.attribute.codes for terms in problem.terms)]
    has_classes = problem.target.dtype.kind == "i"
    if has_classes:
        keys.append(problem.target)
    order = np.lexsort(keys)
    turns = np.empty(len(order), int)
    if problem.clusters is None or not problem.clusters.any():  # one site cannot be left out
        turns[order] = np.arange(len(order))
    else:
        turns[order] = pd.factorize(problem.clusters[order])[0]
    return turns % n_folds


def _fingerprints(problem: Problem) -> np.ndarray:
    """Hash each row's values, which shuffles the rows. Dense and sparse rows hash alike."""
    X = sparse.csr_array(problem.X, dtype=np.float32, copy=True)
    X.eliminate_zeros()
    of_columns = pd.util.hash_array(np.arange(X.shape[1]) + 1)  # 0 would hash to 0
    of_values = pd.util.hash_array(X.data) * of_columns[X.indices]
    sums = np.append(np.uint64(0), np.cumsum(of_values))
    fingerprints = np.diff(sums[X.indptr])

    others = [problem.target, problem.offset, problem.weights]
    if problem.encoded is not None and problem.encoded.controls is not None:
        others.append(problem.encoded.controls.codes)
    for column in others:
        if column is not None:
            fingerprints += hash_values(column)
    return fingerprints
