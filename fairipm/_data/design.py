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
from fairipm._data.special import is_special_value
from fairipm._data.table import Schema

# A dense table's inputs stay dense unless there are at least this many for each slope.
_SPARSE_INPUTS_PER_SLOPE = 3


@dataclass(frozen=True)
class Design:
    """The levels of every column, and how much the training rows counted in each."""

    schema: Schema
    edges: dict[int, np.ndarray]  # by column, if it has no slope; see also `edges_of_categories`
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
        if design.is_plain:  # the totals then need no copy of X
            means = sum(shares[rows] @ X[rows] for rows in row_slices(X.shape[0], 16))
            totals = np.append(means, np.zeros(X.shape[1]))
        else:
            totals = shares @ design.counts(X)
        missing = slice(design.width, 2 * design.width)
        present_shares = np.maximum(1 - totals[missing], 1e-300)
        stand_ins = totals / present_shares[design.sources]
        stand_ins[missing] = 0
        # A missing category with an input of its own needs no stand-in, which would be dense.
        gappy_categories = np.intersect1d(schema.unordered, design.incomplete)
        stand_ins[np.isin(design.sources, gappy_categories)] = 0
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
        levels = {}
        start = 2 * self.width
        for column, edges in self.edges.items():
            stop = start + len(edges) + 1
            levels[column] = slice(start, stop)
            start = stop
        return levels

    @cached_property
    def special(self) -> dict[int, dict[float, int]]:
        """The level of each special value, by column."""
        special = {}
        start = len(self.sources) - self._n_special
        for column, codes in self.schema.special:
            special[column] = {code: level for level, code in enumerate(codes, start)}
            start += len(codes)
        return special

    @property
    def _n_special(self) -> int:
        return sum(len(codes) for _, codes in self.schema.special)

    @property
    def slopes(self) -> np.ndarray:
        """The columns that have a slope, and so neither bands nor categories."""
        return np.delete(np.arange(self.width), list(self.edges))

    @property
    def incomplete(self) -> np.ndarray:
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
            values = np.where(is_missing, 1.0, X.data)
            levels = X.indices + width * is_missing
            return sparse.csr_array((values, levels, X.indptr), shape, dtype=float)

        X = dense(X)
        values = X.astype(float)
        levels = np.tile(np.arange(width), (n_rows, 1))
        for column, bulk in self.bulks.items():
            values[:, column] = bulk.drawn_in(values[:, column])
        for column, edges in self.edges.items():
            bands = np.searchsorted(edges, values[:, column])
            levels[:, column] = self.levels[column].start + bands
            values[:, column] = 1
        for column, by_code in self.special.items():
            for code, level in by_code.items():
                rows = is_special_value(X[:, column], [code])
                levels[rows, column] = level
                values[rows, column] = 1
        rows, columns = np.nonzero(np.isnan(X))
        levels[rows, columns] = width + columns
        values[rows, columns] = 1
        starts = width * np.arange(n_rows + 1)
        return sparse.csr_array((values.ravel(), levels.ravel(), starts), shape)

    @cached_property
    def coding(self) -> sparse.csr_array:
        """Each level's inputs. Bands are steps from the commonest, so signs make them monotone.

        A special value starts from the average of its column's other values, and a missing one
        from its stand-in. Each has an input of its own too, if training saw it.
        """
        coding = self._own_inputs()
        levels = np.arange(len(self.sources))
        is_missing = (self.width <= levels) & (levels < 2 * self.width)
        is_special = levels >= len(levels) - self._n_special
        if is_special.any():
            is_unusual = is_missing | is_special
            usual_shares = 1 - np.bincount(self.sources, self.totals * is_unusual)
            averages = self.totals * ~is_unusual / np.maximum(usual_shares, 1e-300)[self.sources]
            coding = coding + self._mixing(is_special, averages) @ coding
        return coding + self._mixing(is_missing, self.stand_ins) @ coding

    def _own_inputs(self) -> sparse.csr_array:
        """Return each level's inputs, before missing and special values borrow from the others."""
        identity = sparse.eye_array(self.width, format="csc")
        blocks = [identity[:, self.slopes], identity[:, self.incomplete]]
        for column, levels in self.levels.items():
            size = levels.stop - levels.start
            if column in self.schema.unordered:
                blocks.append(sparse.eye_array(size))
            else:
                steps = np.tri(size, size - 1, -1)
                commonest = self.totals[levels].argmax()
                blocks.append(sparse.csr_array(steps - steps[commonest]))
        blocks.append(sparse.csr_array(np.eye(self._n_special)))
        inputs = sparse.csr_array(sparse.block_diag(blocks, "csr"))
        inputs.resize(len(self.sources), len(self.input_sources))
        return inputs

    def _mixing(self, flags: np.ndarray, counts: np.ndarray) -> sparse.csr_array:
        """Return the matrix that gives each flagged level these counts of its column's levels."""
        return self.by_column(flags.astype(float)) @ self.by_column(counts).T

    def by_column(self, values: np.ndarray) -> sparse.csr_array:
        """Put each level's value in its column, in the shape (levels, columns)."""
        levels = np.flatnonzero(values)
        shape = len(self.sources), self.width
        return sparse.csr_array((values[levels], (levels, self.sources[levels])), shape)

    @cached_property
    def input_sources(self) -> np.ndarray:
        """Each input's column, or -1 if it stands for a missing or a special value."""
        banded = []
        for column, edges in self.edges.items():
            # Each category has an input, where bands have one for each step between them.
            n_inputs = len(edges) + 1 if column in self.schema.unordered else len(edges)
            banded.append(np.full(n_inputs, column))
        missing = np.full(len(self.incomplete), -1)
        special = np.full(self._n_special, -1)
        sources = np.concatenate([self.slopes, missing, *banded, special]).astype(int)
        if not len(sources):  # a constant model gets one input, which is always 0
            return np.array([-1])
        return sources

    @cached_property
    def input_columns(self) -> np.ndarray:
        """Each input's column, even if it stands for a missing or a special value."""
        columns = self.input_sources.copy()
        of_special = self.sources[len(self.sources) - self._n_special :]
        of_unusual = np.append(self.incomplete, of_special)
        if len(of_unusual):
            columns[columns < 0] = of_unusual
        return columns.clip(0)  # a constant model's one input has no column

    def inputs(self, X: Any) -> Any:
        """Return the network's inputs for these rows."""
        if self.is_plain and not np.isnan(X.sum()):
            return X
        inputs = (self.counts(X) @ self.coding).sorted_indices()
        if sparse.issparse(X) or inputs.shape[1] >= _SPARSE_INPUTS_PER_SLOPE * len(self.slopes):
            return inputs
        return inputs.toarray()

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
        """Return what each column adds to each row's output, beyond its mean effect."""
        effects, means = self.effects(weights)
        return (self.counts(X) @ self.by_column(effects)).toarray() - means


def edges_of_categories(schema: Schema) -> dict[int, np.ndarray]:
    """Return edges halfway between the codes of each column of categories.

    Special categories come last, and get no edges, since they have levels of their own.
    """
    n_special = {column: len(codes) for column, codes in schema.special}
    return {
        column: np.arange(len(labels) - n_special.get(column, 0) - 1) + 0.5
        for column, labels in enumerate(schema.categories)
        if labels is not None
    }
