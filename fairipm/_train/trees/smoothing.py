"""Keep the trees from memorising a small group, or the few rows of a level such as a postcode.

A score depends on `X` alone, so in the gradient a row's membership can be replaced by its
expectation given `X` and the stratum. Likewise `levels` describes a small level by a few
numbers. No row's estimate comes from a model that saw that row.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse, special

from fairipm._data.problem import Problem
from fairipm._data.small_levels import columns_of_small_levels
from fairipm._data.table import Schema
from fairipm._data.terms import Terms
from fairipm._objective.losses import Signal
from fairipm._train import Objective
from fairipm._train.folds import make_folds
from fairipm._train.signals import group_signals
from fairipm._train.trees import backend
from fairipm._train.trees.levels import N_ENCODING_FOLDS, Table, encode_levels

MOST_SMOOTHED_GROUPS = 32
_MOST_ROWS = 120_000  # that all the models of the groups together learn from
_FEWEST_ROWS = 4000  # that one model is cut down to
_FEWEST_TO_SPLIT = 40  # rows, below which a model could make no split
_FEWEST_FOLDS, _MOST_FOLDS = 2, 5
# A model has so many leaves and rounds up to `_SMALL_ROWS`, and twice as many at `_MOST_ROWS`.
_N_LEAVES = 8
_N_ROUNDS = 30
_SMALL_ROWS = 30_000
# A group's share of a block is drawn toward its overall share, as by this many more rows.
_PRIOR_ROWS = 20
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
    """Makes the trees' columns and the expected memberships, each when it is first needed.

    `signals` are those of the outcome. An attribute of over `most_groups` groups is not smoothed.
    """

    def __init__(
        self,
        problem: Problem,
        schema: Schema,
        objective: Objective,
        signals: list[Signal],
        seed: int,
        n_jobs: int | None,
        most_groups: int,
    ) -> None:
        self._problem = problem
        self._schema = schema
        self._objective = objective
        self._seed = seed
        self._n_jobs = n_jobs
        self._most_groups = most_groups
        self.small_levels = columns_of_small_levels(problem.X, schema)
        self._signals = signals if self.small_levels else []
        self._tables: dict[bool, Table] = {}
        self._expected: dict[int, np.ndarray] = {}

    @property
    def n_threads(self) -> int:
        # The number is not stored, since a smoother can be sent to a worker that has fewer cores.
        return backend.count_threads(self._n_jobs, self._problem.X)

    def table(self, sees_groups: bool) -> Table:
        """Return the columns that the trees see of all the rows."""
        if sees_groups not in self._tables:
            self._tables[sees_groups] = self.table_of(slice(None), sees_groups)
        return self._tables[sees_groups]

    def table_of(self, rows: np.ndarray | slice, sees_groups: bool) -> Table:
        """Encode the small levels of some rows, from those rows alone."""
        if not self.small_levels:
            return Table(self._problem.X, self._schema.unordered, {})
        signals = list(self._signals)
        if sees_groups:
            for terms in self._problem.terms:
                signals += group_signals(terms)
        signals = [Signal(each.residuals[rows], each.masses[rows]) for each in signals]
        X = self._problem.X[rows]
        return encode_levels(X, self._schema, self.small_levels, signals, self._folds[rows])

    @cached_property
    def _folds(self) -> np.ndarray:
        # Sites are not kept together here, since a site may hold all the rows of its levels.
        return make_folds(replace(self._problem, clusters=self._problem.people), N_ENCODING_FOLDS)

    def expected(self, attribute: int) -> np.ndarray | None:
        """Return the expected memberships, of shape (groups, rows), or None for too many groups."""
        terms = self._problem.terms[attribute]
        if terms.n_groups <= self._most_groups and attribute not in self._expected:
            rng = np.random.default_rng([self._seed, attribute])
            self._expected[attribute] = self._memberships(terms, rng)
        return self._expected.get(attribute)

    def _memberships(self, terms: Terms, rng: np.random.Generator) -> np.ndarray:
        """Estimate each row's expected membership of each group of one attribute."""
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
        mapping = np.linalg.lstsq(
            probabilities.T @ probabilities, probabilities.T @ terms.membership
        )[0]
        return mapping.T.astype(np.float32) @ expected

    @cached_property
    def _rows_per_model(self) -> int:
        """The most rows that the model of one group learns from."""
        sizes = [k.n_groups for k in self._problem.terms if k.n_groups <= self._most_groups]
        n_models = sum(1 if size == 2 else size for size in sizes)
        n_rows = min(_MOST_ROWS, 2 * len(self._problem.target))
        return max(n_rows // n_models, _FEWEST_ROWS)

    def _chance(self, terms: Terms, group: int, rng: np.random.Generator) -> np.ndarray:
        """Return each row's cross-fitted probability of being in one group."""
        codes = terms.attribute.codes
        label = terms.chance_of(group)
        is_counted = terms.stratum >= 0
        is_known = is_counted & (codes >= 0)
        rows, weights = self._sample(is_known, codes == group, rng)
        features, categorical = self._predictors(terms)
        # Trees would need many leaves to learn the make-up of hundreds of strata.
        logits = _logits_of_blocks(terms.block, label, is_known)
        start = logits[rows]

        size = np.interp(len(rows), [_SMALL_ROWS, _MOST_ROWS], [1, 2])
        params = _PARAMS | {"num_threads": self.n_threads, "seed": self._seed}
        params["num_leaves"] = round(_N_LEAVES * size)
        n_folds = int(np.clip(self._rows_per_model // (2 * len(rows)), _FEWEST_FOLDS, _MOST_FOLDS))
        folds = rng.integers(n_folds, size=len(codes), dtype=np.int8)
        for fold in range(n_folds):
            is_seen = folds[rows] != fold
            if np.count_nonzero(is_seen) < _FEWEST_TO_SPLIT:
                continue
            seen = rows[is_seen]
            dataset = backend.make_dataset(
                features(seen),
                categorical,
                params,
                label=label[seen],
                weight=weights[is_seen],
                init_score=start[is_seen],
            )
            model = backend.train(dataset, params, round(_N_ROUNDS * size))
            unseen = np.flatnonzero(is_counted & (folds == fold))
            for first in range(0, len(unseen), _CHUNK):
                chunk = unseen[first : first + _CHUNK]
                logits[chunk] += backend.raw_output(model, features(chunk), self.n_threads)[0]
        return special.expit(logits)

    def _predictors(self, terms: Terms) -> tuple[Callable[[np.ndarray], Any], list[int]]:
        """Return what gives some rows' predictors of their group, and the categorical columns."""
        table = self.table(sees_groups=True)
        categorical = list(table.categorical)
        extras = []
        block = terms.block
        if np.ptp(block[terms.stratum >= 0]) > 0:
            categorical.append(table.X.shape[1])
            extras.append(block)
        # The score depends on an offset too, and a loss on the target.
        if self._problem.offset is not None:
            extras.append(self._problem.offset)
        if self._objective.penalise_loss:
            extras.append(self._problem.target)
        return partial(_with_extras, table.X, extras), categorical

    def _sample(
        self, is_known: np.ndarray, is_member: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return some known rows, with all that fit of the rarer side, and weights to undo that."""
        members = np.flatnonzero(is_known & is_member)
        others = np.flatnonzero(is_known & ~is_member)
        rare, common = sorted([members, others], key=len)
        n_rare = min(len(rare), self._rows_per_model // 2)
        n_common = min(len(common), self._rows_per_model - n_rare)
        sides = [(rare, n_rare), (common, n_common)]
        rows = np.concatenate([rng.choice(side, n, replace=False) for side, n in sides])
        weights = np.concatenate([np.full(n, len(side) / max(n, 1)) for side, n in sides])
        if self._problem.weights is not None:
            weights *= self._problem.weights[rows]
        order = np.argsort(rows)
        return rows[order], weights[order] / weights.mean()


def _logits_of_blocks(block: np.ndarray, label: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Return for each row the log-odds of the group's shrunken share of the row's block."""
    members = np.bincount(block, label * is_known)
    sizes = np.bincount(block, is_known)
    overall = (members.sum() + 0.5) / (sizes.sum() + 1)
    return special.logit((members + _PRIOR_ROWS * overall) / (sizes + _PRIOR_ROWS))[block]


def _with_extras(X: Any, extras: list[np.ndarray], rows: np.ndarray) -> Any:
    """Return some rows of `X`, followed by the same rows of the extra columns."""
    if not extras:
        return X[rows]
    parts = [X[rows], np.column_stack([column[rows] for column in extras]).astype(X.dtype)]
    return sparse.hstack(parts, "csr") if sparse.issparse(X) else np.hstack(parts)
