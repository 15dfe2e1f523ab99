"""Keep the trees from memorising a small group, or the few rows of a level such as a postcode.

A score depends on `X` alone, so in the gradient a row's membership can be replaced by its
expectation given `X` and the stratum. Likewise a level is described by its shrunken mean residual
and share of each group, and a split on those is a split on a set of levels. No row's estimate comes
from a model that saw that row.
"""

from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from fairipm._data.problem import Problem
from fairipm._data.small_levels import columns_of_small_levels, level_codes, prior_mass
from fairipm._data.table import Schema
from fairipm._data.terms import Terms
from fairipm._objective.losses import Signal
from fairipm._train import Objective
from fairipm._train.folds import make_folds
from fairipm._train.signals import group_signals
from fairipm._train.trees import backend
from fairipm._train.trees.export import Encoding

MOST_SMOOTHED_GROUPS = 32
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
_N_FOLDS = 10
_LEAST_STEP = 0.06  # between two values of an encoding, as a share of one row's noise


class Smoother:
    """Makes each estimate when first needed. `signals` are those of the outcome."""

    def __init__(
        self,
        problem: Problem,
        schema: Schema,
        objective: Objective,
        signals: list[Signal],
        seed: int,
        n_jobs: int | None,
        most_groups: int = MOST_SMOOTHED_GROUPS,
    ) -> None:
        self._problem, self._schema, self._objective = problem, schema, objective
        self._seed, self._n_jobs, self._most_groups = seed, n_jobs, most_groups
        self.small_levels = columns_of_small_levels(problem.X, schema)
        self._signals = signals if self.small_levels else []
        self._tables: dict[bool, Table] = {}
        self._expected: dict[int, np.ndarray] = {}

    @property
    def n_threads(self) -> int:
        # Not stored, since this can be sent to a worker that has fewer cores.
        return backend.count_threads(self._n_jobs, self._problem.X)

    def table(self, sees_groups: bool) -> "Table":
        if sees_groups not in self._tables:
            self._tables[sees_groups] = self.table_of(slice(None), sees_groups)
        return self._tables[sees_groups]

    def table_of(self, rows: np.ndarray | slice, sees_groups: bool) -> "Table":
        """Encode some rows by themselves.

        The first signal takes each column's place. The others follow the columns, in order.
        """
        schema, columns = self._schema, self.small_levels
        if not columns:
            return Table(self._problem.X, schema.unordered, {})
        signals = list(self._signals)
        for terms in self._problem.terms if sees_groups else []:
            signals += group_signals(terms)
        X, folds, encodings = self._problem.X[rows], self._folds[rows], {}
        table = np.empty((len(X), X.shape[1] + len(columns) * (len(signals) - 1)), order="F")
        table[:, : X.shape[1]] = X
        positions = [*columns, *range(X.shape[1], table.shape[1])]
        for position, (signal, column) in zip(positions, product(signals, columns), strict=True):
            codes, labels = level_codes(X, column, schema), schema.categories[column] or []
            own = Signal(signal.residuals[rows], signal.masses[rows])
            table[:, position], values = _effects(codes, len(labels) + 1, own, folds)
            encodings[position] = Encoding(column, values)
        return Table(table, [k for k in schema.unordered if k not in columns], encodings)

    @cached_property
    def _folds(self) -> np.ndarray:
        # Sites are not kept together here, since a site may hold all the rows of its levels.
        return make_folds(replace(self._problem, clusters=self._problem.people), _N_FOLDS)

    def expected(self, attribute: int) -> np.ndarray | None:
        """Return the expected memberships, of shape (groups, rows), or None for too many groups."""
        terms = self._problem.terms[attribute]
        if terms.n_groups <= self._most_groups and attribute not in self._expected:
            rng = np.random.default_rng([self._seed, attribute])
            self._expected[attribute] = self._memberships(terms, rng)
        return self._expected.get(attribute)

    def _memberships(self, terms: Terms, rng: np.random.Generator) -> np.ndarray:
        if terms.n_groups == 2:
            chance = self._chance(terms, 1, rng).astype(np.float32)
            expected = np.stack([1 - chance, chance])
        else:
            chances = [self._chance(terms, group, rng) for group in range(terms.n_groups)]
            expected = np.array(chances, np.float32)
            expected /= np.maximum(expected.sum(axis=0), 1e-30)
        probabilities = terms.attribute.probabilities
        if probabilities is None or terms.adjustment is not None:
            return expected
        # Under either reading, the memberships are a linear function of the probabilities.
        moments = probabilities.T @ probabilities, probabilities.T @ terms.membership
        return np.linalg.lstsq(*moments)[0].T.astype(np.float32) @ expected

    @cached_property
    def _most_rows(self) -> int:
        sizes = [k.n_groups for k in self._problem.terms if k.n_groups <= self._most_groups]
        n_models = sum(1 if size == 2 else size for size in sizes)
        return max(min(_ROWS, 2 * len(self._problem.target)) // n_models, _FEWEST_ROWS)

    def _chance(self, terms: Terms, group: int, rng: np.random.Generator) -> np.ndarray:
        """Return each row's cross-fitted probability of being in one group."""
        codes, label, counted = terms.attribute.codes, terms.chance_of(group), terms.stratum >= 0
        known = counted & (codes >= 0)
        rows, weights = self._sample(known, codes == group, rng)
        table, block = self.table(sees_groups=True), terms.block
        has_blocks = np.ptp(block[counted]) > 0
        categorical = table.categorical + [table.X.shape[1]] * bool(has_blocks)
        # The score depends on an offset too, and a loss on the target.
        target = self._problem.target if self._objective.penalise_loss else None
        context = [block if has_blocks else None, self._problem.offset, target]
        features = partial(_features, table.X, [each for each in context if each is not None])
        # Trees would need many leaves to learn the make-up of hundreds of strata.
        members, sizes = np.bincount(block, label * known), np.bincount(block, known)
        overall = (members.sum() + 0.5) / (sizes.sum() + 1)
        logits = special.logit((members + 20 * overall) / (sizes + 20))[block]

        n_folds = int(np.clip(self._most_rows // (2 * len(rows)), 2, 5))
        size = np.interp(len(rows), [30_000, _ROWS], [1, 2])
        params = _PARAMS | {"num_threads": self.n_threads, "seed": self._seed}
        params["num_leaves"] = round(8 * size)
        folds = rng.integers(n_folds, size=len(codes), dtype=np.int8)
        start = logits[rows]
        for fold in range(n_folds):
            seen = folds[rows] != fold
            if np.count_nonzero(seen) < 40:  # too few for any split
                continue
            own = rows[seen]
            fields = {"label": label[own], "weight": weights[seen], "init_score": start[seen]}
            dataset = backend.make_dataset(features(own), categorical, params, **fields)
            model = backend.train(dataset, params, round(30 * size))
            unseen = np.flatnonzero(counted & (folds == fold))
            for first in range(0, len(unseen), _CHUNK):
                chunk = unseen[first : first + _CHUNK]
                logits[chunk] += backend.raw_output(model, features(chunk), self.n_threads)[0]
        return special.expit(logits)

    def _sample(
        self, known: np.ndarray, is_member: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return some known rows, with all that fit of the rarer side, and weights to undo that."""
        rare, common = sorted(map(np.flatnonzero, (known & is_member, known & ~is_member)), key=len)
        n_rare = min(len(rare), self._most_rows // 2)
        sides = [(rare, n_rare), (common, min(len(common), self._most_rows - n_rare))]
        rows = np.concatenate([rng.choice(side, n, replace=False) for side, n in sides])
        weights = np.concatenate([np.full(n, len(side) / max(n, 1)) for side, n in sides])
        if self._problem.weights is not None:
            weights *= self._problem.weights[rows]
        order = np.argsort(rows)
        return rows[order], weights[order] / weights.mean()


def _features(X: Any, context: list[np.ndarray], rows: np.ndarray) -> Any:
    if not context:
        return X[rows]
    parts = [X[rows], np.column_stack([column[rows] for column in context]).astype(X.dtype)]
    return sparse.hstack(parts, "csr") if sparse.issparse(X) else np.hstack(parts)


class Table(NamedTuple):
    """The columns that the trees see."""

    X: Any
    categorical: list[int]
    encodings: dict[int, Encoding]

    @property
    def sources(self) -> list[int]:
        """For each of these columns, the user's column that it comes from."""
        columns = range(self.X.shape[1])
        return [self.encodings[k].column if k in self.encodings else k for k in columns]

    def as_served(self, X: np.ndarray) -> np.ndarray:
        """Encode some of the user's rows as the finished trees will."""
        table = X[:, self.sources].astype(float)
        for position, (_, values) in self.encodings.items():
            codes = np.nan_to_num(table[:, position], nan=len(values) - 1)
            table[:, position] = values[codes.astype(np.intp)]
        return table


def _effects(
    codes: np.ndarray, n_levels: int, signal: Signal, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's effect as the other folds estimate it, and each level's from all rows."""
    residuals, masses = signal
    keys, shape = folds * n_levels + codes, (_N_FOLDS, n_levels)
    sums = np.bincount(keys, residuals, _N_FOLDS * n_levels).reshape(shape)
    sizes = np.bincount(keys, masses, _N_FOLDS * n_levels).reshape(shape)
    total, size = sums.sum(axis=0), sizes.sum(axis=0)
    dispersion, prior = residuals @ residuals / masses.sum(), prior_mass(codes, *signal)
    from_others = ((total - sums) / (size - sizes + prior))[folds, codes]
    # Finer values would single out levels, and a row's outcome shows in its neighbours' values.
    step = max(from_others.std() / 2, _LEAST_STEP * np.sqrt(dispersion / masses.mean()))
    step = step or 1.0
    return np.rint(from_others / step), np.rint(total / (size + prior) / step)
