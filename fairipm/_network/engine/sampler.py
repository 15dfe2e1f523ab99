"""Batches from a data set: a fixed number of rows from every cell, drawn with replacement.

A batch starts with blocks that each hold `run` rows of one cell and `run` of another in the same
stratum. A round is a random pairing of every stratum's cells, so the mean over blocks is unbiased
for the mean over all pairs, at a cost that does not grow with the number of groups. The remaining
rows only enter the loss, and top up the cells that are large in the data.

Drawing with replacement makes the blocks' U-statistic unbiased for the plug-in D² of the training
set. Without replacement its target would be negative for a fair model, and reward spread.
"""

import numpy as np

from fairipm._network.engine.chunks import Draw
from fairipm._network.engine.objective import Blocks, Layout

# Longer runs cost more time and remove little more noise. The plug-in baseline's bias falls with
# the run, so it gets the longest that is affordable.
_LONGEST_RUN = {True: 32, False: 256}


class Sampler:
    """Draws batches whose gradient is unbiased for the weighted training set's objective.

    Shapes depend on which cells exist but not on their sizes, so folds share a compilation.
    """

    def __init__(
        self,
        cells: np.ndarray,
        n_groups: int,
        weights: np.ndarray | None,
        batch_size: int,
        unbiased: bool,
    ) -> None:
        # A bucket is a cell that has rows, or the rows in no cell.
        sizes = np.bincount(cells + 1)
        masses = np.bincount(cells + 1, weights)[sizes > 0]
        stratum = (np.flatnonzero(sizes) - 1) // n_groups
        self._sizes = sizes[sizes > 0]
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._order = np.argsort(cells.astype(np.min_scalar_type(-len(sizes))), kind="stable")
        self._cumulative = None
        if weights is not None:  # bucket b spans [b, b + 1)
            self._cumulative = np.cumsum(weights[self._order] / np.repeat(masses, self._sizes))
        members = (np.flatnonzero(stratum == value) for value in np.unique(stratum))
        self._strata = [buckets for buckets in members if len(buckets) > 1]
        self._allocate(masses / masses.sum(), batch_size, unbiased)
        self._blocks = self._describe_blocks()

    def _allocate(self, shares: np.ndarray, batch_size: int, unbiased: bool) -> None:
        runs = np.zeros(len(shares), dtype=int)  # of each bucket, in one round
        for buckets in self._strata:
            runs[buckets] = _laps(buckets)
        reserved = 2 * (runs == 0)
        n_runs = int(runs.sum())
        self.batch_size = int(max(batch_size, 2 * n_runs + reserved.sum()))
        room = self.batch_size - int(reserved.sum())
        self._run = self._n_rounds = 0
        if n_runs:
            longest = room // (2 * n_runs if unbiased else n_runs)
            self._run = min(max(longest, 2), _LONGEST_RUN[unbiased])
            # Blocks fill half the batch, and more as far as the cells are balanced anyway.
            balance = (shares[runs > 0] * n_runs / runs[runs > 0]).min()
            most = room // (n_runs * self._run)
            self._n_rounds = max(1, round(most * (1 + balance) / 2))
        counts = runs * self._run * self._n_rounds + reserved
        shortfall = np.cumsum(np.maximum(shares * self.batch_size - counts, 1e-9))
        spare = self.batch_size - counts.sum()
        top_up = np.diff(np.rint(spare * shortfall / shortfall[-1]).astype(int), prepend=0)
        self._unpaired = np.repeat(np.arange(len(shares)), reserved + top_up)
        self._loss_weight = (shares / (counts + top_up)).astype(np.float32)

    def draw(self, rng: np.random.Generator, n_steps: int) -> Draw:
        """Draw `n_steps` batches. Two calls give the same batches as one call for them all."""
        n_keys = self._n_rounds * sum(map(len, self._strata))
        random = rng.random((n_steps, n_keys + self.batch_size))
        pieces, start = [], 0
        for buckets in self._strata:
            stop = start + self._n_rounds * len(buckets)
            keys = random[:, start:stop].reshape(n_steps, self._n_rounds, -1)
            pairing = np.tile(buckets[keys.argsort()], _laps(buckets))
            pieces.append(np.repeat(pairing.reshape(n_steps, -1), self._run, axis=1))
            start = stop
        bucket = np.hstack([*pieces, np.tile(self._unpaired, (n_steps, 1))])

        position = positions(
            random[:, n_keys:], bucket, self._starts, self._sizes, self._cumulative
        )
        return Draw(self._order[position], self._loss_weight[bucket], self._blocks, False)

    def _describe_blocks(self) -> Blocks | None:
        if not self._strata:
            return None
        counts = np.array([self._n_rounds * len(b) * _laps(b) // 2 for b in self._strata])
        weight = np.zeros(self.batch_size // (2 * self._run), np.float32)
        weight[: counts.sum()] = np.repeat(1 / (counts * len(counts)), counts)
        return Blocks(weight[None], Layout.of_two_runs(self._run))


def positions(
    uniform: np.ndarray,
    bucket: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    cumulative: np.ndarray | None,
) -> np.ndarray:
    """Draw a position in each bucket. Bucket b spans [b, b + 1) of the cumulative weights."""
    first, size = starts[bucket], sizes[bucket]
    if cumulative is None:
        return first + (uniform * size).astype(np.intp)
    return np.searchsorted(cumulative, bucket + uniform, side="right").clip(first, first + size - 1)


def _laps(buckets: np.ndarray) -> int:
    """Pairing off an odd number of cells takes two laps: (a b) (c a) (b c)."""
    return 1 + len(buckets) % 2
