"""The host's part of training: draw batches, and gather their rows into chunks of a fixed shape."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairipm._data.problem import Problem
from fairipm._data.terms import Terms
from fairipm._input.weights import as_shares
from fairipm._objective.losses import Offset
from fairipm._train.network.engine import Batch, Blocks, Layout, Rates
from fairipm._train.network.rows import RowSource

# A block takes at most this many rows from each of its samples. More would cost time and remove
# little more noise.
_MOST_PER_SAMPLE = 32
# The plug-in baseline's bias falls with that number, so it gets the most that is affordable.
_MOST_PER_SAMPLE_IF_BIASED = 256
_SMALLEST_BLOCK = 4  # two rows of each sample
# A batch keeps this many places outside the blocks, if some rows of the data are in no term.
_RESERVED_ROWS = 2
_LEAST_MASS = 1e-9  # below which a signed term counts as having no rows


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

    index = padded(draw.rows)
    blocks = draw.blocks
    if blocks is not None and draw.layout_varies:
        layout = Layout._make(None if each is None else padded(each) for each in blocks.layout)
        blocks = Blocks(blocks.weight, layout)
    table = np.stack(np.broadcast_arrays(*rates), dtype=np.float32)
    rates = Rates(*map(padded, table))
    offset = None if offset is None else offset[index]
    weights = padded(draw.loss_weight)
    return Batch(rows.take(index), target[index], weights, blocks, rates, offset), index


class Sample(NamedTuple):
    """One side of a term."""

    rows: np.ndarray
    weights: np.ndarray | None


class Family(NamedTuple):
    """Samples whose pairs are terms of equal weight: all pairs, or all with the first sample."""

    samples: list[Sample]
    has_reference: bool  # if so, it is the first sample
    weight: float  # of all its terms together

    def chances(self) -> np.ndarray:
        """Return each sample's chance to be in a term drawn from this family."""
        n = len(self.samples)
        if self.has_reference:
            return np.append(1, np.full(n - 1, 1 / (n - 1)))
        return np.full(n, 2 / n)


class Sampler:
    """Draws batches whose gradient is unbiased for the weighted training set's objective.

    There can be far more cells than a batch has rows. So each block draws one term, with a chance
    in proportion to the term's weight, and then some rows from each of its two samples. The other
    rows are drawn from all the data. Every row also enters the loss, divided by how often a batch
    is expected to hold it.

    Rows are drawn with replacement. Without, the blocks' U-statistic would estimate a value that is
    negative for a fair model, and that rewards spread.
    """

    def __init__(self, problem: Problem, batch_size: int, unbiased: bool) -> None:
        n_rows = len(problem.target)
        families = [family for terms in problem.terms for family in _families(terms)]
        total = sum(family.weight for family in families)
        self._mean_weight = total / max(len(problem.terms), 1)  # of an attribute's terms
        self._family_ends = np.cumsum([family.weight / total for family in families])
        self._family_size = np.array([len(family.samples) for family in families], dtype=int)
        self._family_start = 1 + np.cumsum(self._family_size) - self._family_size
        self._has_reference = np.array([family.has_reference for family in families], dtype=bool)

        # Sample 0 is all the rows. Sample k spans [k, k + 1) of the cumulative chances.
        samples = [Sample(np.arange(n_rows), problem.loss_weights)]
        for family in families:
            samples += family.samples
        self._rows = np.concatenate([sample.rows for sample in samples])
        self._sizes = np.array([len(sample.rows) for sample in samples])
        self._starts = np.cumsum(self._sizes) - self._sizes
        within = np.concatenate([as_shares(sample.weights, len(sample.rows)) for sample in samples])
        is_uniform = all(sample.weights is None for sample in samples)
        self._cumulative = None if is_uniform else np.cumsum(within)

        # `in_blocks` is each row's chance to fill one place in a block, and `shares` outside one.
        chances = [[0], *(family.weight / total * family.chances() / 2 for family in families)]
        in_blocks = np.bincount(self._rows, np.concatenate(chances).repeat(self._sizes) * within)
        shares = within[:n_rows]
        n_reserved = 0 if in_blocks.all() else _RESERVED_ROWS
        self.batch_size = max(batch_size, _SMALLEST_BLOCK + n_reserved)
        room = self.batch_size - n_reserved
        self._per_sample = _rows_per_sample(room, unbiased, len(families))
        self._n_blocks = 0
        if families:
            self._n_blocks = _count_blocks(room // (2 * self._per_sample), shares, in_blocks)
        n_in_blocks = 2 * self._n_blocks * self._per_sample
        # How often a batch is expected to hold each row.
        self.expected = n_in_blocks * in_blocks + (self.batch_size - n_in_blocks) * shares
        self._loss_weight = (shares / self.expected).astype(np.float32)

    def draw(self, rng: np.random.Generator, n_steps: int) -> Draw:
        """Draw `n_steps` batches. Two calls give the same batches as one call for them all."""
        n_blocks = self._n_blocks
        random = rng.random((n_steps, 1 + 2 * n_blocks + self.batch_size))
        for_terms, for_rows = np.split(random, [1 + 2 * n_blocks], axis=1)
        sample = np.zeros(for_rows.shape, dtype=int)  # which sample fills each place of a batch
        if n_blocks:
            pairs = self._pick_terms(for_terms)
            of_blocks = np.repeat(pairs.reshape(n_steps, -1), self._per_sample, axis=1)
            sample[:, : of_blocks.shape[1]] = of_blocks
        rows = self._pick_rows(sample, for_rows)
        return Draw(rows, self._loss_weight[rows], self._blocks(), layout_varies=False)

    def _pick_terms(self, uniform: np.ndarray) -> np.ndarray:
        """Turn uniform numbers into each block's two samples, as (steps, blocks, 2)."""
        n_blocks = self._n_blocks
        start, for_first, for_second = np.split(uniform, [1, 1 + n_blocks], axis=1)
        # The points are evenly spaced, so that each batch holds every heavy family.
        points = (start + np.arange(n_blocks)) / n_blocks
        family = np.searchsorted(self._family_ends[:-1], points, side="right")
        size = self._family_size[family]
        first = np.where(self._has_reference[family], 0, (for_first * size).astype(int))
        second = (first + 1 + (for_second * (size - 1)).astype(int)) % size
        return self._family_start[family, None] + np.stack([first, second], axis=-1)

    def _pick_rows(self, sample: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Turn uniform numbers into a row of each of these samples, in proportion to its weight."""
        start = self._starts[sample]
        size = self._sizes[sample]
        if self._cumulative is None:
            position = start + (uniform * size).astype(np.intp)
        else:
            position = np.searchsorted(self._cumulative, sample + uniform, side="right")
            position = position.clip(start, start + size - 1)
        return self._rows[position]

    def _blocks(self) -> Blocks | None:
        if not self._n_blocks:
            return None
        # The weights are padded, so that the folds of a search share one compilation.
        weight = np.zeros((1, self.batch_size // (2 * self._per_sample)), np.float32)
        weight[:, : self._n_blocks] = self._mean_weight / self._n_blocks
        return Blocks(weight, Layout.of_two_samples(self._per_sample))


def _rows_per_sample(room: int, unbiased: bool, n_families: int) -> int:
    """Return how many rows a block takes from each sample, if blocks may fill `room` rows."""
    if not unbiased:
        return min(max(room // 2, 2), _MOST_PER_SAMPLE_IF_BIASED)
    most = _MOST_PER_SAMPLE
    if n_families > 1:  # more blocks then reach more of the families
        most //= 2
    return min(max(room // 4, 2), most)


def _count_blocks(most: int, shares: np.ndarray, in_blocks: np.ndarray) -> int:
    """Return the number of blocks in a batch that has room for `most`.

    Blocks fill half the batch, and more as far as they draw rows in the right shares anyway.
    """
    balance = (shares / np.maximum(in_blocks, 1e-300)).min()
    return max(1, round(most * (1 + balance) / 2))


def _families(terms: Terms) -> Iterator[Family]:
    """Yield the families of one attribute, stratum by stratum."""
    reference = terms.attribute.reference
    for stratum, rows in terms.rows_by_stratum():
        groups = np.flatnonzero(terms.compared[stratum])
        if reference is not None:
            groups = np.append(reference, groups[groups != reference])
        if terms.membership is None:
            yield _family_of_known_groups(terms, stratum, rows, groups)
        else:
            yield from _families_of_signed_terms(terms, stratum, rows, groups)


def _family_of_known_groups(
    terms: Terms, stratum: int, rows: np.ndarray, groups: np.ndarray
) -> Family:
    """Return one stratum's family, in which each group's rows are a sample."""
    codes = terms.attribute.codes[rows]
    samples = []
    for group in groups:
        members = rows[codes == group]
        samples.append(Sample(members, None if terms.weights is None else terms.weights[members]))
    return Family(samples, terms.attribute.reference is not None, terms.share[stratum])


def _families_of_signed_terms(
    terms: Terms, stratum: int, rows: np.ndarray, groups: np.ndarray
) -> Iterator[Family]:
    """Yield a family for each term of one stratum, whose groups are estimated or adjusted."""
    assert terms.membership is not None
    shares = terms.membership[rows][:, groups].T / terms.mass[stratum, groups, None]
    if terms.weights is not None:
        shares = shares * terms.weights[rows]
    if terms.attribute.reference is None:
        # The mean D² over all pairs of m groups is 2 / (m - 1) times their sum of D² to the mean.
        signed = shares - shares.mean(axis=0)
        weight = terms.share[stratum] * 2 / (len(groups) - 1)
    else:
        signed = shares[1:] - shares[0]
        weight = terms.share[stratum] / (len(groups) - 1)
    for term in signed:
        # A term's positive and negative parts are two samples of equal mass, which scales D.
        mass = term[term > 0].sum()
        if mass > _LEAST_MASS:
            samples = [Sample(rows[side > 0], side[side > 0]) for side in (term, -term)]
            yield Family(samples, has_reference=False, weight=weight * mass**2)
