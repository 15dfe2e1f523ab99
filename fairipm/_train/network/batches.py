"""The host's part of training: draw batches, and gather their rows into chunks of a fixed shape."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fairipm._data.features import column_counts, dense, is_wide_sparse, row_slices
from fairipm._data.problem import Problem
from fairipm._data.terms import Terms
from fairipm._input.checks import as_shares
from fairipm._objective.losses import Offset
from fairipm._train.network import engine
from fairipm._train.network.engine import Batch, Blocks, IndexedRows, Layout, Rates, SparseRows

# A table that fits the cache is gathered faster on the device. A larger one is gathered faster on
# the host, where its cache misses overlap with training.
_RESIDENT_SIZE = 2**22
_MOST_EXPANDED = 2**24  # values of a sparse X that are made dense once, and not batch by batch
# In dense columns: the time that one value takes as a coordinate, and that splitting a row takes.
# Rows are split only for a twofold saving, since a small network gains less than a large one.
_COORDINATE_COST, _SPLIT_COST = 24, 192

# Longer runs cost more time and remove little more noise. The plug-in baseline's bias falls with
# the run, so it gets the longest that is affordable.
_LONGEST_RUN = {True: 32, False: 256}


class DenseRows:
    """Serves `(X - center) / scale` in float32, with zero columns added up to `width`."""

    def __init__(self, X: Any, center: np.ndarray, scale: np.ndarray, width: int) -> None:
        self.row_size = self.sent_size = width
        self._units, self._rows = (center, scale), X
        if not sparse.issparse(X) or X.shape[0] * width <= _MOST_EXPANDED:
            self._rows = _standardise(X, center, scale, _aligned((X.shape[0], width)))

    def take(self, index: np.ndarray) -> np.ndarray:
        out = _aligned((*index.shape, self.row_size))
        if sparse.issparse(self._rows):
            _standardise(self._rows[index.ravel()], *self._units, out.reshape(index.size, -1))
        else:
            np.take(self._rows, index, axis=0, out=out, mode="clip")  # "raise" would buffer
        return out


class ResidentRows:
    """Serves the same values as `DenseRows`, from a small table on the device."""

    def __init__(self, X: Any, center: np.ndarray, scale: np.ndarray, width: int) -> None:
        self.row_size, self.sent_size = width, 16
        # One shape for any number of rows. The rest is never read, so its memory stays untouched.
        table = _aligned((_RESIDENT_SIZE // width, width))
        _standardise(X, center, scale, table[: X.shape[0]])
        self._table = engine.on_device(table[None])

    def take(self, index: np.ndarray) -> IndexedRows:
        return IndexedRows(self._table, index.astype(np.uint32))


class SplitRows:
    """Serves the same values as `DenseRows`, expanding only the `common` columns of a sparse `X`.

    The others are sent as coordinates, and their centring is left to the network.
    """

    def __init__(
        self, X: Any, center: np.ndarray, scale: np.ndarray, width: int, common: np.ndarray
    ) -> None:
        # A column whose centre dwarfs its spread must be centred here, in float64.
        common = common | (np.abs(center) > 4 * scale)
        self._rows, self._center, self._scale = X, np.where(common, center, 0), scale
        self._slot = np.where(common, np.cumsum(common) - 1, -1).astype(np.int32)
        padding = -common.sum() % 16  # so that folds share a compilation
        self._columns = np.pad(np.flatnonzero(common), (0, padding)).astype(np.int32)
        self._blank = np.pad((-center / scale)[common], (0, padding)).astype(np.float32)
        self._offset = np.zeros(width, np.float32)
        self._offset[: len(center)] = (center - self._center) / scale
        self._mean_size = column_counts(X)[~common].sum() / X.shape[0]
        self.row_size = self.sent_size = len(self._columns) + int(4 * self._mean_size) + 1

    def take(self, index: np.ndarray) -> SparseRows:
        n_steps, n_rows = index.shape
        taken = self._rows[index.ravel()]
        row, column = np.repeat(np.arange(index.size), np.diff(taken.indptr)), taken.indices
        value = (taken.data - self._center.take(column)) / self._scale.take(column)
        slot = self._slot.take(column)
        common, rare = np.flatnonzero(slot >= 0), np.flatnonzero(slot < 0)

        block = _aligned((*index.shape, len(self._columns)))
        block[:] = self._blank
        block.reshape(-1)[row[common] * len(self._columns) + slot[common]] = value[common]

        step, row = np.divmod(row[rare], n_rows)
        counts = np.bincount(step, minlength=n_steps)
        # Each capacity costs a compilation, so only powers of two occur, with room to spare.
        capacity = 2 ** int(max(counts.max(), 1.1 * self._mean_size * n_rows)).bit_length()
        used = np.arange(capacity) < counts[:, None]

        def padded(values: np.ndarray, dtype: type) -> np.ndarray:
            out: np.ndarray = np.zeros(used.shape, dtype)
            out[used] = values
            return out

        row, column = padded(row, np.int32), padded(column[rare], np.int32)
        value = padded(value[rare], np.float32)
        return SparseRows(block, self._columns[None], row, column, value, self._offset[None])


# `row_size` counts a row's values in training, and `sent_size` what the row adds to a chunk.
RowSource = DenseRows | ResidentRows | SplitRows


def make_rows(
    X: Any, center: np.ndarray, scale: np.ndarray, width: int, *, revisited: bool
) -> RowSource:
    if sparse.issparse(X) and revisited:
        cost = _COORDINATE_COST * column_counts(X) / X.shape[0]
        if is_wide_sparse(X) or _SPLIT_COST + 2 * np.minimum(cost, 1).sum() < width:
            return SplitRows(X, center, scale, width, common=cost > 1)
    elif is_wide_sparse(X):
        # Each call of a stream has densities of its own. To follow them would recompile, and
        # would make the rounding depend on how the stream is cut.
        return SplitRows(X, center, scale, width, common=np.zeros(X.shape[1], bool))
    if revisited and X.shape[0] * width <= _RESIDENT_SIZE:
        return ResidentRows(X, center, scale, width)
    return DenseRows(X, center, scale, width)


def _standardise(X: Any, center: np.ndarray, scale: np.ndarray, out: np.ndarray) -> np.ndarray:
    out[:, X.shape[1] :] = 0
    for rows in row_slices(*X.shape):
        # Centred in float64: in float32 a large offset would swallow a small spread.
        out[rows, : X.shape[1]] = (dense(X[rows]) - center) * (1 / scale)
    return out


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Allocate float32 on a 64-byte boundary, where JAX's CPU backend reads it without a copy."""
    size = int(np.prod(shape))
    buffer = np.empty(size + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)


class Draw(NamedTuple):
    rows: np.ndarray  # positions in the data, of shape (steps, batch size)
    loss_weight: np.ndarray
    blocks: Blocks | None
    layout_varies: bool  # if not, `blocks` holds one layout for all steps


def make_chunk(
    draw: Draw, rows: RowSource, target: np.ndarray, offset: Offset, rates: Rates, capacity: int
) -> tuple[Batch, np.ndarray]:
    """Return a chunk of `capacity` batches, padded by repeating the last, and their rows."""

    def padded(array: np.ndarray) -> np.ndarray:
        return array if len(array) == capacity else array.take(range(capacity), axis=0, mode="clip")

    index, blocks = padded(draw.rows), draw.blocks
    if blocks is not None and draw.layout_varies:
        layout = Layout(*(a if a is None else padded(a) for a in blocks.layout))
        blocks = Blocks(blocks.weight, layout)
    table = np.stack(np.broadcast_arrays(*rates), dtype=np.float32)
    rates = Rates(*map(padded, table))
    offset = None if offset is None else offset[index]
    weights = padded(draw.loss_weight)
    return Batch(rows.take(index), target[index], weights, blocks, rates, offset), index


class Pool(NamedTuple):
    rows: np.ndarray
    weights: np.ndarray | None


class Family(NamedTuple):
    """Samples whose pairs are terms of equal weight: all pairs, or all with the first sample."""

    samples: list[Pool]
    anchored: bool
    weight: float  # of all its terms together

    def chances(self) -> np.ndarray:
        """Return each sample's chance to be in a term drawn from this family."""
        n = len(self.samples)
        return np.append(1, np.full(n - 1, 1 / (n - 1))) if self.anchored else np.full(n, 2 / n)


class Sampler:
    """Draws batches whose gradient is unbiased for the weighted training set's objective.

    There can be far more cells than a batch has rows. So each block draws one term, with a chance
    in proportion to the term's weight, and then `run` rows from each of its two samples. The other
    rows are drawn from all the data. Every row also enters the loss, divided by how often a batch
    is expected to hold it.

    Rows are drawn with replacement. Without, the blocks' U-statistic would estimate a value that is
    negative for a fair model, and that rewards spread.
    """

    def __init__(self, problem: Problem, batch_size: int, unbiased: bool) -> None:
        terms, weights, n_rows = problem.terms, problem.loss_weights, len(problem.target)
        families = [family for attribute in terms for family in _families(attribute)]
        total = sum(family.weight for family in families)
        self._total = total / max(len(terms), 1)
        self._family_ends = np.cumsum([family.weight / total for family in families])
        self._family_size = np.array([len(family.samples) for family in families], dtype=int)
        self._family_start = 1 + np.cumsum(self._family_size) - self._family_size
        self._anchored = np.array([family.anchored for family in families], dtype=bool)

        # Sample 0 is all the rows. Sample k spans [k, k + 1) of the cumulative chances.
        samples = [Pool(np.arange(n_rows), weights), *(s for f in families for s in f.samples)]
        self._rows = np.concatenate([sample.rows for sample in samples])
        self._sizes = np.array([len(sample.rows) for sample in samples])
        self._starts = np.cumsum(self._sizes) - self._sizes
        within = np.concatenate([as_shares(sample.weights, len(sample.rows)) for sample in samples])
        is_uniform = all(sample.weights is None for sample in samples)
        self._cumulative = None if is_uniform else np.cumsum(within)

        # Each row's chance to fill one place in a block.
        chances = [[0], *(f.weight / total * f.chances() / 2 for f in families)]
        in_blocks = np.bincount(self._rows, np.concatenate(chances).repeat(self._sizes) * within)
        shares, reserved = within[:n_rows], 0 if in_blocks.all() else 2
        self.batch_size = max(batch_size, 4 + reserved)
        room, longest = self.batch_size - reserved, _LONGEST_RUN[unbiased]
        if unbiased and len(families) > 1:  # more blocks then reach more of them
            longest //= 2
        self._run = min(max(room // (4 if unbiased else 2), 2), longest)
        # Blocks fill half the batch, and more as far as they draw rows in the right shares anyway.
        balance = (shares / np.maximum(in_blocks, 1e-300)).min()
        n_blocks = max(1, round(room // (2 * self._run) * (1 + balance) / 2))
        self._n_blocks = n_blocks if families else 0
        paired = 2 * self._n_blocks * self._run
        self.expected = paired * in_blocks + (self.batch_size - paired) * shares
        self._loss_weight = (shares / self.expected).astype(np.float32)

    def draw(self, rng: np.random.Generator, n_steps: int) -> Draw:
        """Draw `n_steps` batches. Two calls give the same batches as one call for them all."""
        n_blocks = self._n_blocks
        random = rng.random((n_steps, 1 + 2 * n_blocks + self.batch_size))
        offset, first, second, uniform = np.split(random, [1, 1 + n_blocks, 1 + 2 * n_blocks], 1)
        sample = np.zeros(uniform.shape, dtype=int)
        if n_blocks:
            # Evenly spaced from a random start, so that each batch holds every heavy family.
            points = (offset + np.arange(n_blocks)) / n_blocks
            family = np.searchsorted(self._family_ends[:-1], points, side="right")
            size = self._family_size[family]
            a = np.where(self._anchored[family], 0, (first * size).astype(int))
            b = (a + 1 + (second * (size - 1)).astype(int)) % size
            pairs = self._family_start[family, None] + np.stack([a, b], axis=-1)
            runs = np.repeat(pairs.reshape(n_steps, -1), self._run, axis=1)
            sample[:, : runs.shape[1]] = runs

        start, size = self._starts[sample], self._sizes[sample]
        if self._cumulative is None:
            position = start + (uniform * size).astype(np.intp)
        else:
            position = np.searchsorted(self._cumulative, sample + uniform, side="right")
            position = position.clip(start, start + size - 1)
        rows = self._rows[position]
        return Draw(rows, self._loss_weight[rows], self._blocks(), False)

    def _blocks(self) -> Blocks | None:
        if not self._n_blocks:
            return None
        # Padded, so that the folds of a search share one compilation.
        weight = np.zeros((1, self.batch_size // (2 * self._run)), np.float32)
        weight[:, : self._n_blocks] = self._total / self._n_blocks
        return Blocks(weight, Layout.of_two_runs(self._run))


def _families(terms: Terms) -> Iterator[Family]:
    reference = terms.attribute.reference
    for stratum, rows in terms.rows_by_stratum():
        groups = np.flatnonzero(terms.compared[stratum])
        if reference is not None:
            groups = np.append(reference, groups[groups != reference])
        weights = None if terms.weights is None else terms.weights[rows]
        if terms.membership is None:
            codes = terms.attribute.codes[rows]
            members = (codes == group for group in groups)
            samples = [Pool(rows[m], None if weights is None else weights[m]) for m in members]
            yield Family(samples, reference is not None, terms.share[stratum])
            continue
        columns = terms.membership[rows][:, groups].T / terms.mass[stratum, groups, None]
        columns = columns if weights is None else columns * weights
        # The mean D² over all pairs of m groups is 2 / (m - 1) times their sum of D² to the mean.
        signed = columns - columns.mean(axis=0) if reference is None else columns[1:] - columns[0]
        weight = terms.share[stratum] * (2 if reference is None else 1) / (len(groups) - 1)
        for c in signed:
            # Its positive and negative parts are two samples of equal mass, which scales D.
            if (mass := c[c > 0].sum()) > 1e-9:
                samples = [Pool(rows[side > 0], side[side > 0]) for side in (c, -c)]
                yield Family(samples, False, weight * mass**2)
