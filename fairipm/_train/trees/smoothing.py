"""Keep the trees from memorising a small group, or the few rows of a level such as a postcode.

A score depends on `X` alone, so in the gradient a row's membership can be replaced by its
expectation given `X` and the stratum. Likewise a level is described by its shrunken mean residual
and share of each group, and a split on those is a split on a set of levels. No row's estimate comes
from a model that saw that row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from fairipm._data.problem import Problem
from fairipm._data.table import Schema
from fairipm._data.terms import Terms
from fairipm._train.trees import backend
from fairipm._train.trees.export import Encoding

_MOST_SMOOTHED_GROUPS = 32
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
_MANY_LEVELS = 32
_SMALL_LEVEL = 200  # rows
_SHARE_IN_SMALL_LEVELS = 0.15
_N_FOLDS = 10
_LEAST_STEP = 0.06  # between two values of an encoding, as a share of one row's noise
_MOST_GROUP_SIGNALS = 8  # of one attribute whose shares are given, the largest first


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
        sizes = [
            terms.n_groups for terms in problem.terms if terms.n_groups <= _MOST_SMOOTHED_GROUPS
        ]
        n_models = sum(1 if size == 2 else size for size in sizes)
        self._most_rows = max(min(_ROWS, 2 * len(stratum)) // max(n_models, 1), _FEWEST_ROWS)

    def memberships(self, attribute: int) -> np.ndarray | None:
        """Return the expected memberships, of shape (groups, rows), or None for too many groups."""
        terms = self._problem.terms[attribute]
        if terms.n_groups > _MOST_SMOOTHED_GROUPS:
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


class Signal(NamedTuple):
    """A level's effect is about the sum of its rows' residuals over the sum of their masses."""

    residuals: np.ndarray
    masses: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Table:
    """The columns that the trees see."""

    X: Any
    categorical: list[int]
    encodings: dict[int, Encoding]

    @property
    def sources(self) -> list[int]:
        """For each of these columns, the user's column that it comes from."""
        columns = range(self.X.shape[1])
        return [self.encodings[k].column if k in self.encodings else k for k in columns]


def columns_of_small_levels(X: Any, schema: Schema) -> list[int]:
    found = []
    for column in schema.unordered:
        sizes = np.bincount(_codes(X, column, schema))[: len(schema.categories[column] or [])]
        in_small_levels = sizes[sizes < _SMALL_LEVEL].sum()
        if len(sizes) > _MANY_LEVELS and in_small_levels > _SHARE_IN_SMALL_LEVELS * len(X):
            found.append(column)
    return found


def encoded_table(
    X: Any, schema: Schema, columns: list[int], signals: list[Signal], seed: int
) -> Table:
    """The first signal takes each column's place. The others follow the columns, in their order."""
    if not columns:
        return Table(X=X, categorical=schema.unordered, encodings={})
    table = np.empty((len(X), X.shape[1] + len(columns) * (len(signals) - 1)), order="F")
    table[:, : X.shape[1]] = X
    folds, encodings = np.random.default_rng(seed).permutation(len(X)) % _N_FOLDS, {}
    positions = iter([*columns, *range(X.shape[1], table.shape[1])])
    for signal in signals:
        for column in columns:
            position = next(positions)
            n_levels = len(schema.categories[column] or []) + 1
            table[:, position], values = _effects(
                _codes(X, column, schema), n_levels, signal, folds
            )
            encodings[position] = Encoding(column, values)
    categorical = [column for column in schema.unordered if column not in columns]
    return Table(X=table, categorical=categorical, encodings=encodings)


def group_signals(terms: Terms) -> Iterator[Signal]:
    plain = terms.unadjusted or terms
    is_known = (terms.attribute.codes >= 0) & (terms.stratum >= 0)
    masses = is_known * (1.0 if terms.weights is None else terms.weights / terms.weights.mean())
    block = np.maximum(terms.stratum, 0) if terms.adjustment is None else terms.adjustment.block
    n_given = 1 if terms.n_groups == 2 else _MOST_GROUP_SIGNALS
    for group in np.argsort(-plain.size.sum(axis=0), kind="stable")[:n_given]:
        members = terms.chance_of(group)
        usual = np.bincount(block, masses * members) / np.maximum(
            np.bincount(block, masses), 1e-300
        )
        yield Signal(masses * (members - usual[block]), masses)


def _codes(X: np.ndarray, column: int, schema: Schema) -> np.ndarray:
    """A missing value counts as one more level."""
    return np.nan_to_num(X[:, column], nan=len(schema.categories[column] or [])).astype(np.intp)


def _effects(
    codes: np.ndarray, n_levels: int, signal: Signal, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's effect as the other folds estimate it, and each level's from all rows."""
    residuals, masses = signal
    keys, shape = folds * n_levels + codes, (_N_FOLDS, n_levels)
    sums = np.bincount(keys, residuals, _N_FOLDS * n_levels).reshape(shape)
    sizes = np.bincount(keys, masses, _N_FOLDS * n_levels).reshape(shape)
    total, size = sums.sum(axis=0), sizes.sum(axis=0)
    # Empirical Bayes: products of two residuals of one level show the variance of the effects.
    products = (total**2 - np.bincount(codes, residuals**2, n_levels)) / np.maximum(size, 1e-300)
    pairs = size - np.bincount(codes, masses**2, n_levels) / np.maximum(size, 1e-300)
    if not (products.sum() > 0 and pairs.sum() > 0):
        return np.zeros(len(codes)), np.zeros(n_levels)
    dispersion = residuals @ residuals / masses.sum()
    prior_mass = dispersion / (products.sum() / pairs.sum())
    from_others = ((total - sums) / (size - sizes + prior_mass))[folds, codes]
    # Finer values would single out levels, and a row's outcome shows in its neighbours' values.
    step = max(from_others.std() / 2, _LEAST_STEP * np.sqrt(dispersion / masses.mean()))
    return np.rint(from_others / step), np.rint(total / (size + prior_mass) / step)
