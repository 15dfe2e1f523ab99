"""Permutation and bootstrap draws of a panel's statistics, for all pairs of groups at once.

A draw needs only each group's CDF on a grid, so its cost is linear in the rows. With few distinct
values the grid holds them all, and nothing is approximated. A large panel is first reduced to
histograms, from which each draw is much cheaper.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fairipm._core import Seed
from fairipm._data.problem import Metadata, MetadataOfPeople
from fairipm._data.regression import Residuals
from fairipm._input.parameters import check_count, check_share, make_rng
from fairipm._measure.cdfs import Panel
from fairipm._measure.comparison import Comparison
from fairipm._measure.distances import Grid, Statistic
from fairipm._measure.rule import OF_DECISION, SHARED, Rule
from fairipm._measure.statistics import MOST_LEVERAGE, statistics_of
from fairipm.metrics._binomial import lower_limit, upper_limit

# Histograms pay from this many rows for each group. With more groups, they take too much memory.
_MANY_ROWS = 4000
_FEW_GROUPS = 16
_N_BUCKETS = 512  # The people of a large panel share this many multipliers.
_BUCKETED_DRAWS_AT_ONCE = 32

# A grid has at most this many quantiles. It has fewer if the rows come in parts, or if there are
# many pairs, but neither takes it below its own floor.
_MOST_BINS = 2048
_FEWEST_BINS_A_PART = 256
_FEWEST_BINS = 128
_MOST_BINS_OF_ALL_PAIRS = 2**21
_QUANTILES_AN_EVEN_BIN = 8  # A grid adds one bin of even width for this many quantiles.

_NUMBERS_AT_ONCE = 2**19  # This limits the memory of a batch of draws.
_TINY = 1e-300  # This keeps a divisor above zero.


@dataclass(frozen=True)
class Resampling:
    """How a report's intervals are made.

    Parameters
    ----------
    n_resamples : int, default=200
        The number of permutations, and of bootstrap samples, behind the interval of a gap in
        scores. Intervals for rates and their ratios come from exact binomial limits.
    confidence_level : float, default=0.95
        Each interval, taken by itself, holds the true value at least this often, given at least
        `1 / (1 - confidence_level)` resamples.
    random_state : int, RandomState or None, default=None
        Seeds the resampling. The same int gives the same result, and the same page, byte for byte.
    """

    n_resamples: int = 200
    confidence_level: float = 0.95
    random_state: Seed = None
    most_bins: int = _MOST_BINS

    def __post_init__(self) -> None:
        check_count("n_resamples", self.n_resamples)
        check_share("confidence_level", self.confidence_level)

    @cached_property
    def seed(self) -> int:
        return int(make_rng(self.random_state).integers(2**31))

    def shared_by(self, n_parts: int) -> Resampling:
        """Return a coarser grid, for each of several parts of the rows."""
        return replace(self, most_bins=max(self.most_bins // n_parts, _FEWEST_BINS_A_PART))


# The keywords of the public functions, as `takes` wants them.
_OF_ROWS = "control_features", "sample_weight"
ROW_KEYWORDS = Metadata, _OF_ROWS
OF_INTERVALS = "n_resamples", "confidence_level", "random_state"
REPORT_KEYWORDS = (
    ROW_KEYWORDS,
    (MetadataOfPeople, ("groups",)),
    (Rule, SHARED + OF_DECISION),
    (Resampling, OF_INTERVALS),
)


def sorted_keywords(
    sensitive_features: Any, params: dict[str, Any]
) -> tuple[MetadataOfPeople, Resampling, dict[str, Any]]:
    """Sort a public function's keywords into those of the rows, the intervals and the rule."""
    rest = dict(params)
    of_rows = {name: rest.pop(name) for name in (*_OF_ROWS, "groups") if name in rest}
    of_intervals = {name: rest.pop(name) for name in OF_INTERVALS if name in rest}
    return MetadataOfPeople(sensitive_features, **of_rows), Resampling(**of_intervals), rest


class Resampler:
    """Draws the CDFs of one panel's groups. Bins, bandwidths and cut-offs stay as observed."""

    def __init__(
        self, panel: Panel, statistics: Sequence[Statistic], seed: int, most_bins: int = _MOST_BINS
    ) -> None:
        self._panel = panel
        self._statistics = statistics
        self._adjustment = panel.terms.adjustment
        # A stratum's columns hold the same rows, which must be resampled alike.
        self._seed = [seed, panel.attribute, panel.stratum]
        n_pairs = len(panel.pairs[0])
        cuts = np.concatenate([statistic.cuts for statistic in statistics])
        n_bins = min(max(_MOST_BINS_OF_ALL_PAIRS // n_pairs, _FEWEST_BINS), most_bins)
        self.grid, self._bins = _make_grid(panel.values, cuts, n_bins)
        self.cdfs = self._cdfs(self._bins[None])
        numbers_a_draw = max(len(panel.values), self.cdfs.size * 4, n_pairs * 8)
        self._draws_at_once = max(1, _NUMBERS_AT_ONCE // numbers_a_draw)
        # Each row's person, as a code from 0. A person's rows are resampled together.
        if panel.people is None:
            self._person = np.arange(len(panel.values))
        else:
            _, self._person = np.unique(panel.people, return_inverse=True)
        self._n_people = self._person.max() + 1
        n_groups = len(panel.groups)
        has_many_rows = self._n_people >= _MANY_ROWS * n_groups
        self._is_large = self._adjustment is None and n_groups <= _FEW_GROUPS and has_many_rows

    @property
    def pooled(self) -> np.ndarray:
        """The CDF of all the groups together."""
        sizes = self._panel.terms.effective_size[self._panel.stratum, self._panel.groups]
        return np.average(np.clip(self.cdfs[0], 0, 1), axis=0, weights=sizes)

    def values(self, cdfs: np.ndarray) -> np.ndarray:
        """Return the statistics of some draws' CDFs, of shape (draws, pairs, statistics)."""
        pairs = self._panel.pairs
        values = [statistic.on_grid(cdfs, self.grid, pairs) for statistic in self._statistics]
        return np.stack(values, axis=-1)

    def worst_values(self, cdfs: np.ndarray) -> np.ndarray:
        """Return each draw's largest value, over the pairs and the statistics."""
        return self.values(cdfs).max(axis=(1, 2))

    def sources(self, n_resamples: int) -> list[Iterator[np.ndarray]]:
        """Return both sources of draws: the permutations, and then the sampling errors."""
        return [self.permuted(n_resamples), self.errors(n_resamples)]

    def permuted(self, n_resamples: int) -> Iterator[np.ndarray]:
        """Yield the CDFs of a fair model, by shuffling the values within the stratum.

        A weight stays with its group, since a group's weights decide how noisy its CDF is. No
        shuffle keeps what a regression's controls explain, or how alike a person's rows are, so
        there the sampling errors serve.
        """
        panel = self._panel
        if self._adjustment is not None or panel.people is not None:
            for errors in self._errors(n_resamples, self.pooled):
                yield self.pooled + errors
            return
        rng = np.random.default_rng([*self._seed, 0])
        are_rows_alike = panel.weights is None and panel.terms.membership is None
        if self._is_large and are_rows_alike and panel.is_only_column:
            totals = np.bincount(self._bins, minlength=len(self.grid.tops))
            for _ in range(n_resamples):
                yield self._dealt(rng, totals)[None]
            return
        for n_draws in self._batches(n_resamples):
            yield self._cdfs(rng.permuted(np.tile(self._bins, (n_draws, 1)), axis=1))

    def _dealt(self, rng: np.random.Generator, totals: np.ndarray) -> np.ndarray:
        """Shuffle without the rows: each group in turn draws its counts from what is left."""
        sizes = self._panel.sizes
        left = totals
        counts = []
        for size in sizes[:-1]:
            counts.append(rng.multivariate_hypergeometric(left, size))
            left = left - counts[-1]
        return np.cumsum([*counts, left], axis=1) / sizes[:, None]

    def errors(self, n_resamples: int) -> Iterator[np.ndarray]:
        """Yield the CDFs' sampling errors, by giving each person a normal multiplier."""
        return self._errors(n_resamples, self.cdfs)

    def _errors(self, n_resamples: int, truth: np.ndarray) -> Iterator[np.ndarray]:
        """Yield sampling errors, in which a person errs by how far their rows lie from `truth`."""
        rng = np.random.default_rng([*self._seed, 1])
        widening = self._widening()
        if self._is_large:
            for sums in self._bucketed_sums(rng, n_resamples):
                yield (sums - truth * sums[..., -1:]) * widening
            return
        for n_draws in self._batches(n_resamples):
            multipliers = rng.standard_normal((n_draws, self._n_people), dtype=np.float32)
            if self._panel.people is not None:
                multipliers = multipliers[:, self._person]
            if self._adjustment is not None:
                residuals = self._adjustment.residuals
                yield np.array([self._adjusted_errors(residuals, each) for each in multipliers])
            else:
                sums = self._sums(np.broadcast_to(self._bins, multipliers.shape), multipliers)
                yield (sums - truth * sums[..., -1:]) * widening

    def _bucketed_sums(self, rng: np.random.Generator, n_resamples: int) -> Iterator[np.ndarray]:
        """Yield what `_sums` would, with one multiplier for all the people of a random bucket.

        So the rows are summed only once. Each person's random sign keeps the covariance unbiased.
        """
        buckets = rng.integers(_N_BUCKETS, size=self._n_people)[self._person]
        signs = rng.choice([-1.0, 1.0], self._n_people)[self._person]
        histograms = self._histograms(self._bins, signs, buckets, _N_BUCKETS)
        multipliers = rng.standard_normal((n_resamples, _N_BUCKETS))
        for some in np.array_split(multipliers, 1 + n_resamples // _BUCKETED_DRAWS_AT_ONCE):
            yield np.tensordot(some, histograms, axes=1).cumsum(axis=-1)

    def _adjusted_errors(self, residuals: Residuals, multipliers: np.ndarray) -> np.ndarray:
        """Return one draw's errors, in which a row errs only by what its controls don't predict."""
        rows = self._panel.rows
        weights = residuals.weights[rows]
        pulls = np.zeros((len(residuals.weights), len(self._panel.groups)))
        widening = (1 - np.minimum(residuals.leverage[rows], MOST_LEVERAGE)) ** -0.5
        pulls[rows] = (self._panel.shares * (multipliers * widening / weights.clip(_TINY))).T
        left = residuals(pulls)[rows].T * weights
        n_bins = len(self.grid.tops)
        return np.array([np.bincount(self._bins, of_group, n_bins).cumsum() for of_group in left])

    def binomial_reach(self, level: float) -> np.ndarray:
        """Return how far each CDF's exact binomial limits lie from it, at all but the last bin.

        No resampling sees variation in a constant cell, but these limits allow for it.
        """
        panel = self._panel
        cdfs = np.clip(self.cdfs[0, :, :-1], 0, 1)
        sizes = panel.terms.effective_size[panel.stratum, panel.groups, None]
        high = upper_limit(cdfs, sizes, 1 - level)
        low = lower_limit(cdfs, sizes, 1 - level)
        return np.maximum(high - cdfs, cdfs - low)

    def _widening(self) -> np.ndarray | float:
        """Return the factor by which each CDF's error grows with one more row on either side.

        Where a few heavy rows carry a rate, a sample that has too few of them also shows too
        little noise. Cells of equal weights need none of this: permutations see their noise.
        """
        panel = self._panel
        cdfs = self.cdfs
        if panel.weights is None or panel.terms.membership is not None:
            return 1.0
        squares_below = self._sums(self._bins[None], panel.shares[None])
        squares_above = squares_below[..., -1:] - squares_below
        variance = np.zeros_like(cdfs)
        extra = np.zeros_like(cdfs)
        for mass, squares in [(cdfs, squares_below), (1 - cdfs, squares_above)]:
            typical = np.minimum(squares / np.maximum(mass, _TINY), mass)
            variance += (1 - mass) ** 2 * squares
            extra += (1 - mass) ** 2 * typical**2
        is_uneven = panel.terms.is_uneven[panel.stratum, panel.groups, None]
        # One more row at most doubles the variance, whatever rounding says of a constant CDF.
        return np.sqrt(1 + is_uneven * extra / np.maximum(np.maximum(variance, extra), _TINY))

    def _batches(self, n_resamples: int) -> list[int]:
        """Return the number of draws in each batch."""
        size = self._draws_at_once
        return [min(size, n_resamples - start) for start in range(0, n_resamples, size)]

    def _cdfs(self, bins: np.ndarray) -> np.ndarray:
        """Return the groups' CDFs, given each row's bin in each draw."""
        sums = self._sums(bins, np.ones((1, 1)))
        return sums / sums[..., -1:]  # Shares sum to 1 only up to rounding, which would be a gap.

    def _sums(self, bins: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        """Return the running sums of shares times multipliers, of shape (draws, groups, bins)."""
        draws = np.arange(len(bins))[:, None]
        return self._histograms(bins, multipliers, draws, len(bins)).cumsum(axis=-1)

    def _histograms(
        self, bins: np.ndarray, multipliers: np.ndarray, layers: np.ndarray, n_layers: int
    ) -> np.ndarray:
        """Add each row's share, times its multiplier, into an array of (layers, groups, bins)."""
        panel = self._panel
        n_groups = len(panel.groups)
        n_bins = len(self.grid.tops)
        keys = bins + layers * (n_groups * n_bins)

        def histogram(groups: np.ndarray | int, shares: np.ndarray) -> np.ndarray:
            weights = np.broadcast_to(multipliers * shares, keys.shape).ravel()
            cells = keys + np.multiply(groups, n_bins, dtype=np.intp)
            return np.bincount(cells.ravel(), weights, n_layers * n_groups * n_bins)

        if panel.terms.membership is None:
            total = histogram(panel.members, panel.shares)
        else:
            by_group = [histogram(group, shares) for group, shares in enumerate(panel.shares)]
            total = np.sum(by_group, axis=0)
        return np.reshape(total, (n_layers, n_groups, n_bins))


def has_uneven_weights(comparison: Comparison) -> bool:
    """Say whether shuffling can understate a fair model's noise, so that errors must count too.

    A shuffle parts each value from its weight, so it misses that rare values may be the heavy ones.
    """
    return comparison.weights is not None and any(
        terms.is_uneven.any() or terms.membership is not None for terms in comparison.terms
    )


def fair_draws(comparison: Comparison, n_resamples: int, seed: int = 0) -> np.ndarray:
    """Return a perfectly fair model's unfairness, of shape (attributes, n_resamples)."""

    def around_pooled(resampler: Resampler) -> Iterator[np.ndarray]:
        return (resampler.pooled + errors for errors in resampler.errors(n_resamples))

    permuted = _draws(comparison, seed, lambda resampler: resampler.permuted(n_resamples))
    if not has_uneven_weights(comparison):
        return permuted
    bootstrapped = _draws(comparison, seed, around_pooled)
    is_noisier = noise_floor(bootstrapped.T) > noise_floor(permuted.T)
    return np.where(is_noisier[:, None], bootstrapped, permuted)


def bootstrap_draws(comparison: Comparison, n_resamples: int) -> np.ndarray:
    """Return the unfairness on bootstrap samples, of shape (attributes, n_resamples)."""

    def around_observed(resampler: Resampler) -> Iterator[np.ndarray]:
        return (resampler.cdfs + errors for errors in resampler.errors(n_resamples))

    return _draws(comparison, 0, around_observed)


def noise_floor(fair: np.ndarray) -> np.ndarray:
    """Return what a fair model exceeds one time in twenty, from draws along the first axis."""
    return np.quantile(fair, 0.95, axis=0)


def critical_value(draws: np.ndarray, level: float) -> np.ndarray:
    """Return what one more draw from any of the sources stays within, at this level.

    `draws` starts with the axes (sources, draws). One more exceeds the k-th smallest of n draws
    with a chance of `1 - k / (n + 1)`.
    """
    n_draws = draws.shape[1]
    rank = min(int(np.ceil(level * (n_draws + 1) * (1 - 1e-12))), n_draws)
    return np.sort(draws, axis=1)[:, rank - 1].max(axis=0)


def _draws(
    comparison: Comparison, seed: int, source: Callable[[Resampler], Iterator[np.ndarray]]
) -> np.ndarray:
    """Return each attribute's unfairness on the CDFs that `source` draws for each panel."""
    draws = []
    for panel, statistic in zip(comparison.panels, statistics_of(comparison), strict=True):
        resampler = Resampler(panel, [statistic], seed)
        draws.append(np.concatenate([resampler.worst_values(cdfs) for cdfs in source(resampler)]))
    return comparison.by_attribute(np.minimum(draws, comparison.rule.ceiling))


def _make_grid(values: np.ndarray, cuts: np.ndarray, n_bins: int) -> tuple[Grid, np.ndarray]:
    """Return the grid and each value's bin."""
    tops = np.unique(values)
    if np.isin(tops, [0, 1]).all():  # Decisions could have gone either way, even if none did.
        return Grid(np.arange(2.0), np.arange(2.0)), values.astype(np.intp)
    if len(tops) > n_bins:
        # Equal counts serve Kolmogorov, and equal widths keep a long tail from sharing one bin.
        quantiles = np.sort(values)[np.linspace(0, len(values) - 1, n_bins).astype(int)]
        even = np.linspace(tops[0], tops[-1], n_bins // _QUANTILES_AN_EVEN_BIN)
        ends = np.concatenate([quantiles, even, cuts])
        tops = np.unique(tops[np.maximum(np.searchsorted(tops, ends, side="right") - 1, 0)])
    bins = np.searchsorted(tops, values)
    points = tops + np.bincount(bins, values - tops[bins]) / np.bincount(bins)
    return Grid(tops, points), bins
