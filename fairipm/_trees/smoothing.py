"""Estimate each row's groups from what the model sees, so that trees cannot memorise a group.

Given the true groups, trees reach parity on the training rows by singling out the members of a
small one, and new rows gain nothing. A score depends on `X` alone, so in the gradient a row's
membership can be replaced by its expectation given `X` and the stratum. No row's estimate comes
from a model that saw that row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, special

from fairipm._data.problem import Problem
from fairipm._data.terms import Terms
from fairipm._trees import backend

MOST_GROUPS = 32
_ROWS = 120_000  # the most that all the models together learn from
_FEWEST_ROWS = 4000  # that a model is cut down to
_CHUNK = 2**16  # rows copied at a time
_PARAMS = {
    "objective": "cross_entropy",
    "learning_rate": 0.25,
    "lambda_l2": 10.0,
    "max_delta_step": 3.0,
    "bin_construct_sample_cnt": 20_000,
    "max_cat_threshold": 128,
    "min_data_per_group": 20,
}


class Smoother:
    """`with_target` suits a penalty on the rows' losses, which depend on the target too."""

    def __init__(
        self,
        problem: Problem,
        categorical: Sequence[int],
        with_target: bool,
        n_threads: int,
        seed: int,
    ) -> None:
        self._problem, self._categorical = problem, list(categorical)
        self._params: dict[str, Any] = _PARAMS | {"num_threads": n_threads, "seed": seed}
        self._context, stratum = [], problem.terms[0].stratum
        adjustment = problem.terms[0].adjustment
        self._block = np.maximum(stratum, 0) if adjustment is None else adjustment.block
        if np.ptp(self._block[stratum >= 0]):
            self._context.append(self._block)
            self._categorical.append(problem.X.shape[1])
        if problem.offset is not None:  # the score depends on it, although no tree sees it
            self._context.append(problem.offset)
        if with_target:
            self._context.append(problem.target)
        sizes = [terms.n_groups for terms in problem.terms if terms.n_groups <= MOST_GROUPS]
        n_models = sum(1 if size == 2 else size for size in sizes)
        self._most_rows = max(min(_ROWS, 2 * len(stratum)) // max(n_models, 1), _FEWEST_ROWS)

    def memberships(self, attribute: int) -> np.ndarray | None:
        """Return the expected memberships, of shape (groups, rows), or None for too many groups."""
        terms = self._problem.terms[attribute]
        if terms.n_groups > MOST_GROUPS:
            return None
        self._rng = np.random.default_rng([self._params["seed"], attribute])
        expected = np.empty((terms.n_groups, len(terms.stratum)), np.float32)
        if terms.n_groups == 2:
            expected[1] = self._chance(terms, 1)
            expected[0] = 1 - expected[1]
        else:
            for group in range(terms.n_groups):
                expected[group] = self._chance(terms, group)
            expected /= np.maximum(expected.sum(axis=0), 1e-30)
        probabilities = terms.attribute.probabilities
        if probabilities is None or terms.adjustment is not None:
            return expected
        # Under either reading, the memberships are a linear function of the probabilities.
        moments = probabilities.T @ probabilities, probabilities.T @ terms.membership
        return np.linalg.lstsq(*moments)[0].T.astype(np.float32) @ expected

    def _chance(self, terms: Terms, group: int) -> np.ndarray:
        """Return each row's cross-fitted probability of being in one group."""
        codes, label, counted = terms.attribute.codes, terms.chance_of(group), terms.stratum >= 0
        known = counted & (codes >= 0)
        rows, weights = self._sample(known, codes == group)
        # Trees would need many leaves to learn the make-up of hundreds of strata.
        members, sizes = np.bincount(self._block, label * known), np.bincount(self._block, known)
        overall = (members.sum() + 0.5) / (sizes.sum() + 1)
        logits = special.logit((members + 20 * overall) / (sizes + 20))[self._block]

        n_folds = int(np.clip(self._most_rows // (2 * len(rows)), 2, 5))
        size = np.interp(len(rows), [30_000, _ROWS], [1, 2])
        params = self._params | {"num_leaves": round(8 * size)}
        folds = self._rng.integers(n_folds, size=len(codes), dtype=np.int8)
        start = logits[rows]
        for fold in range(n_folds):
            seen = folds[rows] != fold
            if np.count_nonzero(seen) < 40:  # too few for any split
                continue
            fields = {
                "label": label[rows[seen]],
                "weight": weights[seen],
                "init_score": start[seen],
            }
            features = self._features(rows[seen])
            dataset = backend.make_dataset(features, self._categorical, self._params, **fields)
            model = backend.train(dataset, params, round(30 * size))
            unseen = np.flatnonzero(counted & (folds == fold))
            for first in range(0, len(unseen), _CHUNK):
                chunk = unseen[first : first + _CHUNK]
                n_threads = self._params["num_threads"]
                logits[chunk] += backend.raw_output(model, self._features(chunk), n_threads)[0]
        return special.expit(logits)

    def _sample(self, known: np.ndarray, is_member: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return some known rows, with all that fit of the rarer side, and weights to undo that."""
        rare, common = sorted(
            (np.flatnonzero(known & side) for side in (is_member, ~is_member)), key=len
        )
        n_rare = min(len(rare), self._most_rows // 2)
        sides = [(rare, n_rare), (common, min(len(common), self._most_rows - n_rare))]
        rows = np.concatenate([self._rng.choice(side, n, replace=False) for side, n in sides])
        weights = np.concatenate([np.full(n, len(side) / max(n, 1)) for side, n in sides])
        if self._problem.weights is not None:
            weights *= self._problem.weights[rows]
        order = np.argsort(rows)
        return rows[order], weights[order] / weights.mean()

    def _features(self, rows: np.ndarray) -> Any:
        X = self._problem.X[rows]
        if not self._context:
            return X
        context = np.column_stack([column[rows] for column in self._context]).astype(X.dtype)
        return sparse.hstack([X, context], "csr") if sparse.issparse(X) else np.hstack([X, context])
