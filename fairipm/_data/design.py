"""Turn a table's numbers and codes into a network's inputs, and a linear model into its effects.

Each value falls in one *level* of its column: a category, a band, "missing", or else the column's
slope, which counts as often as the value says. Levels are numbered with all columns' slopes first,
then their missing levels, and then the bands and categories.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from fairipm._data.checks import as_shares
from fairipm._data.features import dense, extremes, is_wide_sparse, row_slices
from fairipm._data.problem import Problem
from fairipm._data.strata import bin_names
from fairipm._data.table import Schema

_FEWEST_IN_BAND = 20  # rows
_CLEAR = 4.0  # standard errors, which the best edge of a column of noise hardly ever reaches
_MANY_LEVELS, _SMALL_LEVEL = 32, 200
_SHARE_IN_SMALL_LEVELS = 0.15
_MOST_CODES = 3  # at each end of a column
_FAR = 10  # times the span of the other values
_FEWEST_ROWS = 50  # that can show what the real values are
_SAMPLE = 10_000  # rows in which codes are looked for


@dataclass(frozen=True)
class Design:
    schema: Schema
    edges: dict[int, np.ndarray]  # by column, if it has no slope. Codes are cut halfway.
    totals: np.ndarray  # each level's mean count in the training rows

    def state(self) -> dict[str, Any]:
        """Return the saved form, in plain containers, which skops trusts."""
        return {"columns": [*self.edges], "edges": [*self.edges.values()], "totals": self.totals}

    @classmethod
    def from_state(cls, schema: Schema, state: dict[str, Any]) -> "Design":
        edges = dict(zip(state["columns"], state["edges"], strict=True))
        return cls(schema, edges, state["totals"])

    @property
    def width(self) -> int:
        return len(self.schema.categories)

    @cached_property
    def sources(self) -> np.ndarray:
        """Each level's column."""
        columns = np.arange(self.width)
        banded = ([column] * (len(edges) + 1) for column, edges in self.edges.items())
        return np.concatenate([columns, columns, *banded])

    @cached_property
    def levels(self) -> dict[int, slice]:
        """The bands or categories of each column that has no slope."""
        ends = np.cumsum([2 * self.width, *(len(edges) + 1 for edges in self.edges.values())])
        return dict(zip(self.edges, map(slice, ends, ends[1:]), strict=True))

    @property
    def slopes(self) -> np.ndarray:
        return np.delete(np.arange(self.width), list(self.edges))

    @property
    def is_plain(self) -> bool:
        """Whether the inputs are just the columns."""
        return not self.edges and len(self.schema.complete) == self.width

    def counts(self, X: Any) -> sparse.csr_array:
        """Return how often each row counts in each level."""
        n_rows, width = X.shape
        if sparse.issparse(X) and not self.edges:
            values, levels, starts = X.data.astype(float), X.indices, X.indptr
        else:
            values, levels = dense(X).astype(float), np.tile(np.arange(width), (n_rows, 1))
            starts = width * np.arange(n_rows + 1)
        is_missing = np.isnan(values)
        for column, edges in self.edges.items():
            bands = self.levels[column].start + np.searchsorted(edges, values[:, column])
            levels[:, column], values[:, column] = np.where(is_missing[:, column], column, bands), 1
        values[is_missing], levels = 1, levels + width * is_missing
        shape = n_rows, len(self.sources)
        return sparse.csr_array((values.ravel(), levels.ravel(), starts), shape)

    @cached_property
    def coding(self) -> sparse.csr_array:
        """Each level's inputs. Bands are steps from the commonest, so signs make them monotone.

        A missing value starts from the mean or the commonest band, and has an input of its own if
        training saw one.
        """
        width = self.width
        identity = sparse.eye_array(width, format="csc")
        means = self.totals[:width] / np.maximum(1 - self.totals[width : 2 * width], 1e-300)
        of_slopes = sparse.vstack([identity, identity * means]).tocsc()[:, self.slopes]
        of_missing = sparse.vstack([0 * identity, identity]).tocsc()[:, self._gappy]
        blocks = [sparse.hstack([of_slopes, of_missing])]
        for column, levels in self.levels.items():
            size = levels.stop - levels.start
            if column in self.schema.unordered:
                blocks.append(sparse.eye_array(size))
            else:
                steps = np.tri(size, size - 1, -1)
                blocks.append(sparse.csr_array(steps - steps[self.totals[levels].argmax()]))
        return sparse.block_diag(blocks, "csr")

    @property
    def _gappy(self) -> np.ndarray:
        return np.delete(np.arange(self.width), self.schema.complete)

    @property
    def input_sources(self) -> np.ndarray:
        """Each input's column, or -1 if it stands for a missing value."""
        own = ([k] * (len(edges) + (k in self.schema.unordered)) for k, edges in self.edges.items())
        return np.concatenate([self.slopes, np.full(len(self._gappy), -1), *own]).astype(int)

    def inputs(self, X: Any) -> Any:
        if self.is_plain and not np.isnan(X.sum()):
            return X
        inputs = (self.counts(X) @ self.coding).sorted_indices()
        is_dense = not sparse.issparse(X) and 3 * len(self.slopes) > inputs.shape[1]
        return inputs.toarray() if is_dense else inputs

    def effects(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each level's effect, and each column's mean effect on the training rows."""
        effects = self.coding @ weights
        return effects, np.bincount(self.sources, self.totals * effects)

    def contributions(self, X: Any, weights: np.ndarray) -> np.ndarray:
        (effects, means), levels = self.effects(weights), np.arange(len(self.sources))
        by_column = sparse.csr_array((effects, (levels, self.sources)))
        return (self.counts(X) @ by_column).toarray() - means

    def table(self, weights: np.ndarray, intercept: float, names: list[Hashable]) -> pd.DataFrame:
        """Bands and categories are centred, so that each one's effect is its contribution."""
        width, (effects, means) = len(names), self.effects(weights)
        means[self.slopes] = 0
        effects, shares = effects - means[self.sources], self.totals.copy()
        shares[:width] = 1 - shares[width : 2 * width]
        rows: list[tuple[Any, ...]] = [("(intercept)", "", intercept + means.sum(), 1.0)]
        for column, name in enumerate(names):
            labels, levels = ["(slope)"], np.r_[self.levels.get(column, column), width + column]
            if column in self.edges:
                labels = self.schema.categories[column] or band_names(self.edges[column])
            own = zip([*labels, "(missing)"], effects[levels], shares[levels], strict=True)
            rows += [(name, *each) for each in own]
        return pd.DataFrame(rows, columns=["feature", "level", "effect", "share"])


def learn_design(
    problem: Problem, schema: Schema, signs: np.ndarray, max_bins: int | None, is_wary: bool
) -> Design:
    """`signs` has each column's monotone direction.

    Edges that follow the outcome in a column of noise memorise it. With `is_wary`, a column that
    shows no clear effect is cut into even bands instead.
    """
    X, n_rows, edges = problem.X, len(problem.target), {}
    if max_bins is not None and is_wide_sparse(X):
        raise ValueError("max_bins would make this wide, sparse X dense. Bin its numbers before.")
    tree, target = make_tree(problem.target, has_classes=problem.target.dtype.kind == "i")
    fewest = max(_FEWEST_IN_BAND, n_rows // (max_bins or 1) ** 2)  # few bands leave no slivers
    tree.set_params(min_samples_leaf=min(fewest, n_rows // 20 + 1))
    for column, labels in enumerate(schema.categories):
        if labels is not None:
            edges[column] = np.arange(len(labels) - 1) + 0.5
        elif max_bins is not None:
            values = dense(X[:, [column]]).ravel()
            tree.set_params(monotonic_cst=[signs[column]] if signs[column] else None)
            splits = find_splits(tree, values, target, problem.loss_weights, max_bins)
            if is_wary and not _has_clear_effect(values, splits, problem):
                even = DecisionTreeRegressor(min_samples_leaf=tree.min_samples_leaf, random_state=0)
                splits = find_splits(
                    even, values, pd.Series(values).rank().to_numpy(), None, max_bins
                )
            edges[column] = readable_edges(values, *splits)
    design, shares = Design(schema, edges, np.zeros(0)), as_shares(problem.weights, n_rows)
    if design.is_plain:  # which then needs no copy of X
        means = sum(shares[rows] @ X[rows] for rows in row_slices(n_rows, 16))
        return replace(design, totals=np.append(means, np.zeros(X.shape[1])))
    return replace(design, totals=shares @ design.counts(X))


def _has_clear_effect(
    column: np.ndarray, splits: tuple[np.ndarray, np.ndarray], problem: Problem
) -> bool:
    """Tell whether the mean outcome differs across one of the edges by more than chance allows."""
    values, positions = splits
    is_known = ~np.isnan(column)
    known, outcome = column[is_known], problem.target[is_known].astype(float)
    if len(positions) == 0 or not np.ptp(outcome):
        return False
    above = (known > edge for edge in values[positions])
    return max(abs(np.corrcoef(k, outcome)[0, 1]) for k in above) * len(known) ** 0.5 > _CLEAR


def make_tree(target: np.ndarray, has_classes: bool) -> tuple[Any, np.ndarray]:
    """Return a tree that suits the target, and the target as it should get it."""
    if has_classes:
        return DecisionTreeClassifier(random_state=0), np.unique(target, return_inverse=True)[1]
    # Standardised, because a tree's sums of squares lose a spread under an offset.
    return DecisionTreeRegressor(random_state=0), (target - target.mean()) / (target.std() or 1)


def find_splits(
    tree: Any, column: np.ndarray, target: np.ndarray, weights: np.ndarray | None, most_bands: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's distinct values, and the position of the last in each band but the top."""
    known = np.flatnonzero(~np.isnan(column))
    # Trees work in float32, which would merge close values such as timestamps. Ranks survive it.
    values, ranks = np.unique(column[known].astype(float), return_inverse=True)
    first, last = real_range(values, np.bincount(ranks))
    splits = [*range(first), *range(last, len(values) - 1)][: most_bands - 1]
    if first < last and most_bands - len(splits) > 1:
        is_real = (first <= ranks) & (ranks <= last)
        rows = known[is_real]
        tree.set_params(max_leaf_nodes=most_bands - len(splits))
        tree.fit(ranks[is_real, None], target[rows], None if weights is None else weights[rows])
        splits += tree.tree_.threshold[tree.tree_.feature == 0].tolist()
    return values, np.unique(np.array(splits, dtype=int))


def readable_edges(column: np.ndarray, values: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Round each split as far as moves under a twentieth of the smaller band beside it."""
    ordered = np.sort(column[~np.isnan(column)]).astype(float)
    stops = np.searchsorted(ordered, values[splits], side="right")
    sizes = np.diff([0, *stops, len(ordered)])
    leeway = np.minimum(sizes[:-1], sizes[1:]) // 20
    windows = zip(ordered[stops - 1 - leeway], ordered[stops + leeway], strict=True)
    return np.array([_roundest(low, high, values) for low, high in windows])


def _roundest(low: float, high: float, values: np.ndarray) -> float:
    """Return the shortest number from `low` to below `high` that float32 moves no row across."""
    # Beside a code, the edge stays near the real values.
    reach = min(high - low, max(min(abs(low), abs(high)), 1))
    middle = low + reach / 2 if abs(low) < abs(high) else high - reach / 2
    for digits in range(-int(np.log10(max(-low, high, 1e-300))) - 1, 330):
        edge = round(float(middle), digits)
        is_safe = edge.is_integer() or edge not in values
        for each in round(float(low), digits), edge:
            if low <= each < high and (each.is_integer() or (each == edge and is_safe)):
                return each + 0.0
    return low


def real_range(values: np.ndarray, counts: np.ndarray) -> tuple[int, int]:
    """Return the first and last position, among distinct values, that is no code such as 9999.

    Codes lie far beyond the other values, and hold nearly all of the column's variance.
    """
    last = len(values) - 1
    for first, n_high in product(range(_MOST_CODES, -1, -1), repeat=2):
        real = slice(first, last + 1 - n_high)
        if not 0 < first + n_high < len(values) - first - n_high:
            continue
        low, high = values[real][[0, -1]]
        gaps = [*(low - values[:first]), *(values[real.stop :] - high)]
        if min(gaps) > _FAR * (high - low) and counts.sum() >= _FEWEST_ROWS:
            unit = (values - low) / max(gaps)
            within, whole = (np.cov(unit[k], fweights=counts[k]) for k in (real, slice(None)))
            if within < 0.05 * whole:
                return first, last - n_high
    return 0, last


def check_no_codes(X: Any, columns: np.ndarray, names: list[Hashable]) -> None:
    """Refuse a column with one slope whose codes would flatten it, unless another flags them."""
    if is_wide_sparse(X):
        return
    sample = np.arange(0, X.shape[0], X.shape[0] // _SAMPLE + 1)
    ends = extremes(X) if sparse.issparse(X) else [f.reduce(X) for f in (np.fmin, np.fmax)]
    gaps = np.nan_to_num(np.diff(np.sort(np.vstack([dense(X[sample]), *ends]), axis=0), axis=0))
    is_suspect = (gaps.max(axis=0) > gaps.sum(axis=0) / 3) & (np.count_nonzero(gaps, axis=0) > 1)
    for position in columns[is_suspect[columns]]:
        column = dense(X[:, [position]]).ravel()
        values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        low, high = values[list(real_range(values, counts))]
        for is_code in filter(np.any, [column < low, column > high]):
            rows = np.append(is_code.argmax(), sample)
            others = np.delete(dense(X[rows]), position, axis=1)
            is_binary = ((others == 0) | (others == 1)).all(axis=0)
            others = others[:, is_binary]
            if not ((others == others[0]) == is_code[rows, None]).all(axis=0).any():
                raise ValueError(
                    f"The column {names[position]!r} of X runs from {low:,.6g} to {high:,.6g}, but "
                    f"{is_code.sum():,} row(s) hold a code such as {column[rows[0]]:,.12g}, which "
                    "would flatten the effect of the rest. Make a code NaN, cap an outlier, "
                    "or pass max_bins to give it a band of its own."
                )


def band_names(edges: np.ndarray) -> list[str]:
    texts = [np.format_float_positional(edge, trim="-") for edge in edges]
    *lower, top = (name.replace("y", "x") for name in bin_names(texts))
    return [*lower, f"x > {texts[-1]}" if texts else top]


def columns_of_small_levels(X: Any, schema: Schema) -> list[int]:
    """Find the columns that are like a postcode, whose levels a model could memorise."""
    found = []
    for column in schema.unordered:
        sizes = np.bincount(level_codes(X, column, schema))[: len(schema.categories[column] or [])]
        in_small_levels = sizes[sizes < _SMALL_LEVEL].sum()
        if len(sizes) > _MANY_LEVELS and in_small_levels > _SHARE_IN_SMALL_LEVELS * len(X):
            found.append(column)
    return found


def level_codes(X: np.ndarray, column: int, schema: Schema) -> np.ndarray:
    """A missing value counts as one more level."""
    return np.nan_to_num(X[:, column], nan=len(schema.categories[column] or [])).astype(np.intp)


def prior_mass(codes: np.ndarray, residuals: np.ndarray, masses: np.ndarray) -> float:
    """Return what to add to a level's mass, to shrink its effect as far as the data suggest.

    This is empirical Bayes: products of two residuals of one level show the effects' variance.
    """
    size = np.maximum(np.bincount(codes, masses), 1e-300)
    products = (np.bincount(codes, residuals) ** 2 - np.bincount(codes, residuals**2)) / size
    pairs = size - np.bincount(codes, masses**2) / size
    if not (products.sum() > 0 and pairs.sum() > 0):
        return np.inf
    return residuals @ residuals / masses.sum() / (products.sum() / pairs.sum())
