"""Turn a table's numbers and codes into a network's inputs, and a linear model into its effects.

Each value falls in one *level* of its column: a category, a band, "missing", a special value, or
else the column's slope, which counts as often as the value says. Levels are numbered with all
columns' slopes first, then their missing levels, then the bands and categories, and last the
special values.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fairipm._data.far import Bulk
from fairipm._data.features import dense, row_slices
from fairipm._data.special import is_code
from fairipm._data.table import Schema


@dataclass(frozen=True)
class Design:
    schema: Schema
    edges: dict[int, np.ndarray]  # by column, if it has no slope. Codes are cut halfway.
    bulks: dict[int, Bulk]  # by column, if its far values are drawn in
    totals: np.ndarray  # each level's mean count in the training rows
    stand_ins: np.ndarray  # each level's count in what stands in for a missing value

    @classmethod
    def of_rows(
        cls,
        X: Any,
        shares: np.ndarray,
        schema: Schema,
        edges: dict[int, np.ndarray],
        bulks: dict[int, Bulk],
    ) -> "Design":
        design = cls(schema, edges, bulks, np.zeros(0), np.zeros(0))
        if design.is_plain:  # which then needs no copy of X
            means = sum(shares[rows] @ X[rows] for rows in row_slices(X.shape[0], 16))
            totals = np.append(means, np.zeros(X.shape[1]))
        else:
            totals = shares @ design.counts(X)
        missing = slice(design.width, 2 * design.width)
        stand_ins = totals / np.maximum(1 - totals[missing], 1e-300)[design.sources]
        stand_ins[missing] = 0
        # A missing category with an input of its own needs no stand-in, which would be dense.
        stand_ins[np.isin(design.sources, np.intersect1d(schema.unordered, design.gappy))] = 0
        return replace(design, totals=totals, stand_ins=stand_ins)

    def state(self) -> dict[str, Any]:
        """Return the saved form, in plain containers, which skops trusts."""
        return {
            "columns": list(self.edges),
            "edges": list(self.edges.values()),
            "bulks": [[column, *bulk] for column, bulk in self.bulks.items()],
            "totals": self.totals,
            "stand_ins": self.stand_ins,
        }

    @classmethod
    def from_state(cls, schema: Schema, state: dict[str, Any]) -> "Design":
        edges = dict(zip(state["columns"], state["edges"], strict=True))
        bulks = {column: Bulk(*bulk) for column, *bulk in state["bulks"]}
        return cls(schema, edges, bulks, state["totals"], state["stand_ins"])

    @property
    def width(self) -> int:
        return len(self.schema.categories)

    @cached_property
    def sources(self) -> np.ndarray:
        """Each level's column."""
        columns = np.arange(self.width)
        banded = (np.full(len(edges) + 1, column) for column, edges in self.edges.items())
        special = (np.full(len(codes), column) for column, codes in self.schema.special)
        return np.concatenate([columns, columns, *banded, *special])

    @cached_property
    def levels(self) -> dict[int, slice]:
        """The bands or categories of each column that has no slope."""
        ends = np.cumsum([2 * self.width, *(len(edges) + 1 for edges in self.edges.values())])
        return dict(zip(self.edges, map(slice, ends, ends[1:]), strict=True))

    @cached_property
    def special(self) -> dict[int, dict[float, int]]:
        """The level of each special value, by column."""
        numbers = iter(range(len(self.sources) - self._n_special, len(self.sources)))
        return {k: {code: next(numbers) for code in codes} for k, codes in self.schema.special}

    @property
    def _n_special(self) -> int:
        return sum(len(codes) for _, codes in self.schema.special)

    @property
    def slopes(self) -> np.ndarray:
        return np.delete(np.arange(self.width), list(self.edges))

    @property
    def gappy(self) -> np.ndarray:
        """The columns in which training saw a missing value."""
        return np.delete(np.arange(self.width), self.schema.complete)

    @property
    def is_plain(self) -> bool:
        """Whether the inputs are just the columns."""
        has_levels = self.edges or self.schema.special or len(self.schema.complete) < self.width
        return not (has_levels or self.bulks)

    def counts(self, X: Any) -> sparse.csr_array:
        """Return how often each row counts in each level."""
        n_rows, width = X.shape
        shape = n_rows, len(self.sources)
        if sparse.issparse(X) and not (self.edges or self.special or self.bulks):
            is_missing = np.isnan(X.data)
            values, levels = np.where(is_missing, 1.0, X.data), X.indices + width * is_missing
            return sparse.csr_array((values, levels, X.indptr), shape, dtype=float)

        X = dense(X)
        values, levels = X.astype(float), np.tile(np.arange(width), (n_rows, 1))
        for column, bulk in self.bulks.items():
            values[:, column] = bulk.drawn_in(values[:, column])
        for column, edges in self.edges.items():
            bands = np.searchsorted(edges, values[:, column])
            levels[:, column], values[:, column] = self.levels[column].start + bands, 1
        for column, by_code in self.special.items():
            for code, level in by_code.items():
                rows = is_code(X[:, column], [code])
                levels[rows, column], values[rows, column] = level, 1
        rows, columns = np.nonzero(np.isnan(X))
        levels[rows, columns], values[rows, columns] = width + columns, 1
        starts = width * np.arange(n_rows + 1)
        return sparse.csr_array((values.ravel(), levels.ravel(), starts), shape)

    @cached_property
    def coding(self) -> sparse.csr_array:
        """Each level's inputs. Bands are steps from the commonest, so signs make them monotone.

        A special value starts from the average of its column's other values, and a missing one
        from its stand-in. Each has an input of its own too, if training saw it.
        """
        identity = sparse.eye_array(self.width, format="csc")
        blocks = [identity[:, self.slopes], identity[:, self.gappy]]
        for column, levels in self.levels.items():
            size = levels.stop - levels.start
            if column in self.schema.unordered:
                blocks.append(sparse.eye_array(size))
            else:
                steps = np.tri(size, size - 1, -1)
                blocks.append(sparse.csr_array(steps - steps[self.totals[levels].argmax()]))
        blocks.append(sparse.csr_array(np.eye(self._n_special)))
        coding = sparse.csr_array(sparse.block_diag(blocks, "csr"))
        coding.resize(len(self.sources), len(self.input_sources))

        numbers = np.arange(len(self.sources))
        is_missing = numbers // self.width == 1
        is_special = numbers >= len(numbers) - self._n_special
        if is_special.any():
            is_other = is_missing | is_special
            usual = 1 - np.bincount(self.sources, self.totals * is_other)
            averages = self.totals * ~is_other / np.maximum(usual, 1e-300)[self.sources]
            coding = coding + self._mixing(is_special, averages) @ coding
        return coding + self._mixing(is_missing, self.stand_ins) @ coding

    def _mixing(self, flags: np.ndarray, counts: np.ndarray) -> sparse.csr_array:
        """Return the matrix that gives each flagged level these counts of its column's levels."""
        return self.by_column(flags * 1.0) @ self.by_column(counts).T

    def by_column(self, values: np.ndarray) -> sparse.csr_array:
        """Put each level's value in its column, in the shape (levels, columns)."""
        levels = np.flatnonzero(values)
        shape = len(self.sources), self.width
        return sparse.csr_array((values[levels], (levels, self.sources[levels])), shape)

    @cached_property
    def input_sources(self) -> np.ndarray:
        """Each input's column, or -1 if it stands for a missing or a special value."""
        own = ([k] * (len(edges) + (k in self.schema.unordered)) for k, edges in self.edges.items())
        missing, special = np.full(len(self.gappy), -1), np.full(self._n_special, -1)
        sources = np.concatenate([self.slopes, missing, *own, special]).astype(int)
        return sources if len(sources) else np.array([-1])  # a constant model gets an input of 0

    def inputs(self, X: Any) -> Any:
        if self.is_plain and not np.isnan(X.sum()):
            return X
        inputs = (self.counts(X) @ self.coding).sorted_indices()
        is_dense = not sparse.issparse(X) and 3 * len(self.slopes) > inputs.shape[1]
        return inputs.toarray() if is_dense else inputs

    def first_layer(self, X: Any, weights: np.ndarray) -> tuple[Any, np.ndarray]:
        """Return two matrices whose product is that of the inputs and the weights."""
        if self.is_plain and not np.isnan(X.sum()):
            return X, weights
        counts = self.counts(X)
        if counts.nnz >= counts.shape[1]:
            return counts, self.coding @ weights
        # A few rows should not pay for every level.
        used, positions = np.unique(counts.indices, return_inverse=True)
        counts = sparse.csr_array((counts.data, positions, counts.indptr), (X.shape[0], len(used)))
        return counts, self.coding[used] @ weights

    def effects(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each level's effect, and each column's mean effect on the training rows."""
        effects = self.coding @ weights
        return effects, np.bincount(self.sources, self.totals * effects)

    def contributions(self, X: Any, weights: np.ndarray) -> np.ndarray:
        effects, means = self.effects(weights)
        return (self.counts(X) @ self.by_column(effects)).toarray() - means


def edges_of_categories(schema: Schema) -> dict[int, np.ndarray]:
    """Cut the codes of each column of categories halfway. Special ones come last, and are left."""
    n_special = {column: len(codes) for column, codes in schema.special}
    return {
        column: np.arange(len(labels) - n_special.get(column, 0) - 1) + 0.5
        for column, labels in enumerate(schema.categories)
        if labels is not None
    }
