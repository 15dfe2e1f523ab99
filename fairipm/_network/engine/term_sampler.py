"""Batches for any terms: several attributes, control levels, a reference or estimated groups.

There can be far more cells than a batch has rows, so each block draws one term at random, with a
chance in proportion to the term's weight, and then `run` rows from each of its two samples. The
mean over blocks is then unbiased for the whole penalty. The other rows are drawn from all the data.
Every row also enters the loss, divided by how often a batch is expected to hold it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fairipm._data.terms import Terms
from fairipm._network.engine.chunks import Draw
from fairipm._network.engine.objective import Blocks, Layout
from fairipm._network.engine.sampler import positions

_LONGEST_RUN = {True: 16, False: 256}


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


class TermSampler:
    """Draws batches whose gradient is unbiased for the weighted training set's objective."""

    def __init__(self, terms: Sequence[Terms], batch_size: int, unbiased: bool) -> None:
        weights, n_rows = terms[0].weights, len(terms[0].stratum)
        families = [family for attribute in terms for family in _families(attribute)]
        self.batch_size = max(batch_size, 6)
        self._run = min(max(self.batch_size // 4, 2), _LONGEST_RUN[unbiased])
        self._n_blocks = max(1, 3 * self.batch_size // (8 * self._run)) if families else 0

        total = sum(family.weight for family in families)
        self._total = total / len(terms)
        self._family_ends = np.cumsum([family.weight / total for family in families])
        self._family_size = np.array([len(family.samples) for family in families], dtype=int)
        self._family_start = 1 + np.cumsum(self._family_size) - self._family_size
        self._anchored = np.array([family.anchored for family in families], dtype=bool)

        # Sample 0 is all the rows. Sample k spans [k, k + 1) of the cumulative chances.
        samples = [Pool(np.arange(n_rows), weights), *(s for f in families for s in f.samples)]
        self._rows = np.concatenate([sample.rows for sample in samples])
        self._sizes = np.array([len(sample.rows) for sample in samples])
        self._starts = np.cumsum(self._sizes) - self._sizes
        within = np.concatenate([_normalised(sample) for sample in samples])
        is_uniform = all(sample.weights is None for sample in samples)
        self._cumulative = None if is_uniform else np.cumsum(within)

        paired = self._n_blocks * self._run
        counts = [[self.batch_size - 2 * paired]]
        counts += [paired * family.weight / total * family.chances() for family in families]
        expected = np.bincount(self._rows, np.repeat(np.concatenate(counts), self._sizes) * within)
        self._loss_weight = (within[:n_rows] / expected).astype(np.float32)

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

        rows = self._rows[positions(uniform, sample, self._starts, self._sizes, self._cumulative)]
        return Draw(rows, self._loss_weight[rows], self._blocks(), False)

    def _blocks(self) -> Blocks | None:
        if not self._n_blocks:
            return None
        weight = np.full((1, self._n_blocks), self._total / self._n_blocks, np.float32)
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


def _normalised(sample: Pool) -> np.ndarray:
    weights = np.ones(len(sample.rows)) if sample.weights is None else sample.weights
    return weights / weights.sum()
