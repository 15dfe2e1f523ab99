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
from fairipm._input.checks import check_count, check_share, make_rng
from fairipm._measure.cdfs import Panel
from fairipm._measure.comparison import Comparison
from fairipm._measure.distances import Grid, Statistic
from fairipm._measure.rule import OF_DECISION, SHARED, Rule
from fairipm._measure.statistics import statistics_of
from fairipm.metrics._bounds import lower_limit, upper_limit

# Histograms pay from this many rows for each group. With more groups, they take too much memory.
_MANY_ROWS, _FEW_GROUPS = 4000, 16
_N_BUCKETS = 512
_MOST_BINS = 2048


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
        return replace(self, most_bins=max(self.most_bins // n_parts, 256))


# The keywords of the public functions, as `takes` wants them.
ROW_KEYWORDS = Metadata, ("control_features", "sample_weight")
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
    of_rows = {name: rest.pop(name) for name in (*ROW_KEYWORDS[1], "groups") if name in rest}
    of_intervals = {name: rest.pop(name) for name in OF_INTERVALS if name in rest}
    return MetadataOfPeople(sensitive_features, **of_rows), Resampling(**of_intervals), rest


class Resampler:
    """Bins, bandwidths and cut-offs stay as observed."""

    def __init__(
        self, panel: Panel, statistics: Sequence[Statistic], seed: int, most_bins: int = _MOST_BINS
    ) -> None:
        self._panel, self._statistics = panel, statistics
        # A stratum's columns hold the same rows, which must be resampled alike.
        self._seed = [seed, panel.attribute, panel.stratum]
        n_pairs = len(panel.pairs[0])
        cuts = np.concatenate([statistic.cuts for statistic in statistics])
        n_bins = min(max(2**21 // n_pairs, 128), most_bins)
        self.grid, self._bins = _make_grid(panel.values, cuts, n_bins)
        self._adjustment = adjustment = panel.terms.adjustment
        self.cdfs = self._cdfs(self._bins[None])
        self._at_once = max(1, 2**19 // max(len(panel.values), self.cdfs.size * 4, n_pairs * 8))
        # Each row's person, as a code from 0. A person's rows are resampled together.
        self._person = np.arange(len(panel.values))
        if panel.people is not None:
            self._person = np.unique(panel.people, return_inverse=True)[1]
        self._n_people, n_groups = self._person.max() + 1, len(panel.groups)
        has_many_rows = self._n_people >= _MANY_ROWS * n_groups
        self._is_large = adjustment is None and n_groups <= _FEW_GROUPS and has_many_rows

    @property
    def pooled(self) -> np.ndarray:
        """The CDF of all the groups together."""
        sizes = self._panel.terms.effective_size[self._panel.stratum, self._panel.groups]
        return np.average(np.clip(self.cdfs[0], 0, 1), axis=0, weights=sizes)

    def values(self, cdfs: np.ndarray) -> np.ndarray:
        """Return the statistics of some draws' CDFs, of shape (draws, pairs, statistics)."""
        each = [s.on_grid(cdfs, self.grid, self._panel.pairs) for s in self._statistics]
        return np.stack(each, axis=-1)

    def permuted(self, n_resamples: int) -> Iterator[np.ndarray]:
        """Yield the CDFs of a fair model, by shuffling the values within the stratum.

        A weight stays with its group, since a group's weights decide how noisy its CDF is. No
        shuffle keeps what a regression's controls explain, or how alike a person's rows are, so
        there the sampling errors serve.
        """
        rng, panel = np.random.default_rng([*self._seed, 0]), self._panel
        if self._adjustment is not None or panel.people is not None:
            yield from (self.pooled + errors for errors in self._errors(n_resamples, self.pooled))
            return
        are_rows_alike = panel.weights is None and panel.terms.membership is None
        if self._is_large and are_rows_alike and panel.is_only_column:
            totals = np.bincount(self._bins, minlength=len(self.grid.tops))
            yield from (self._dealt(rng, totals)[None] for _ in range(n_resamples))
            return
        for n_draws in self._batches(n_resamples):
            yield self._cdfs(rng.permuted(np.tile(self._bins, (n_draws, 1)), axis=1))

    def _dealt(self, rng: np.random.Generator, totals: np.ndarray) -> np.ndarray:
        """Shuffle without the rows: each group in turn draws its counts from what is left."""
        left, sizes, counts = totals, self._panel.sizes, []
        for size in sizes[:-1]:
            counts.append(rng.multivariate_hypergeometric(left, size))
            left = left - counts[-1]
        return np.cumsum([*counts, left], axis=1) / sizes[:, None]

    def errors(self, n_resamples: int) -> Iterator[np.ndarray]:
        """Yield the CDFs' sampling errors, by giving each person a normal multiplier."""
        return self._errors(n_resamples, self.cdfs)

    def _errors(self, n_resamples: int, truth: np.ndarray) -> Iterator[np.ndarray]:
        """A person errs by how far their rows lie from the CDFs that are taken as the truth."""
        rng, widening = np.random.default_rng([*self._seed, 1]), self._widening()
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
        """Let the people of a random bucket share a multiplier, each with a random sign.

        The signs keep the covariance unbiased, and the rows are summed only once.
        """
        buckets = rng.integers(_N_BUCKETS, size=self._n_people)[self._person]
        signs = rng.choice([-1.0, 1.0], self._n_people)[self._person]
        histograms = self._histograms(self._bins, signs, buckets, _N_BUCKETS)
        multipliers = rng.standard_normal((n_resamples, _N_BUCKETS))
        for some in np.array_split(multipliers, 1 + n_resamples // 32):
            yield np.tensordot(some, histograms, axes=1).cumsum(axis=-1)

    def _adjusted_errors(self, residuals: Residuals, multipliers: np.ndarray) -> np.ndarray:
        """A row errs only by how far it lies from what its controls predict."""
        rows, weights = self._panel.rows, residuals.weights[self._panel.rows]
        pulls = np.zeros((len(residuals.weights), len(self._panel.groups)))
        widening = (1 - np.minimum(residuals.leverage[rows], 0.9)) ** -0.5
        pulls[rows] = (self._panel.shares * (multipliers * widening / weights.clip(1e-300))).T
        left = residuals(pulls)[rows].T * weights
        return np.array([np.bincount(self._bins, k, len(self.grid.tops)).cumsum() for k in left])

    def binomial_reach(self, level: float) -> np.ndarray:
        """Return how far each CDF's exact binomial limits lie from it, at all but the last bin.

        No resampling sees variation in a constant cell, but these limits allow for it.
        """
        panel, cdfs = self._panel, np.clip(self.cdfs[0, :, :-1], 0, 1)
        sizes = panel.terms.effective_size[panel.stratum, panel.groups, None]
        above, below = upper_limit(cdfs, sizes, 1 - level), lower_limit(cdfs, sizes, 1 - level)
        return np.maximum(above - cdfs, cdfs - below)

    def _widening(self) -> np.ndarray | float:
        """Return the factor by which each CDF's error grows with one more row on either side.

        Where a few heavy rows carry a rate, a sample that has too few of them also shows too
        little noise. Cells of equal weights need none of this: permutations see their noise.
        """
        panel, cdfs = self._panel, self.cdfs
        if panel.weights is None or panel.terms.membership is not None:
            return 1.0
        below = self._sums(self._bins[None], panel.shares[None])
        variance, extra = np.zeros_like(cdfs), np.zeros_like(cdfs)
        for mass, squares in (cdfs, below), (1 - cdfs, below[..., -1:] - below):
            typical = np.minimum(squares / np.maximum(mass, 1e-300), mass)
            variance += (1 - mass) ** 2 * squares
            extra += (1 - mass) ** 2 * typical**2
        is_uneven = panel.terms.is_uneven[panel.stratum, panel.groups, None]
        # One more row at most doubles the variance, whatever rounding says of a constant CDF.
        return np.sqrt(1 + is_uneven * extra / np.maximum(np.maximum(variance, extra), 1e-300))

    def _batches(self, n_resamples: int) -> list[int]:
        return [min(self._at_once, n_resamples - k) for k in range(0, n_resamples, self._at_once)]

    def _cdfs(self, bins: np.ndarray) -> np.ndarray:
        sums = self._sums(bins, np.ones((1, 1)))
        return sums / sums[..., -1:]  # shares sum to 1 only up to rounding, which would be a gap

    def _sums(self, bins: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        draws = np.arange(len(bins))[:, None]
        return self._histograms(bins, multipliers, draws, len(bins)).cumsum(axis=-1)

    def _histograms(
        self, bins: np.ndarray, multipliers: np.ndarray, layers: np.ndarray, n_layers: int
    ) -> np.ndarray:
        """Add each row's share, times its multiplier, into an array of (layers, groups, bins)."""
        panel = self._panel
        n_groups, n_bins = len(panel.groups), len(self.grid.tops)
        keys = bins + layers * (n_groups * n_bins)

        def histogram(groups: np.ndarray | int, shares: np.ndarray) -> np.ndarray:
            weights = np.broadcast_to(multipliers * shares, keys.shape).ravel()
            cells = keys + np.multiply(groups, n_bins, dtype=np.intp)
            return np.bincount(cells.ravel(), weights, n_layers * n_groups * n_bins)

        if panel.terms.membership is None:
            total = histogram(panel.members, panel.shares)
        else:
            total = np.sum([histogram(*each) for each in enumerate(panel.shares)], axis=0)
        return np.reshape(total, (n_layers, n_groups, n_bins))


def has_uneven_weights(comparison: Comparison) -> bool:
    """Say whether shuffling can understate a fair model's noise, so that errors must count too.

    It parts each value from its weight, and so misses that rare values may be the heavy ones.
    """
    return comparison.weights is not None and any(
        terms.is_uneven.any() or terms.membership is not None for terms in comparison.terms
    )


def fair_draws(comparison: Comparison, n_resamples: int, seed: int = 0) -> np.ndarray:
    """Return a perfectly fair model's unfairness, of shape (attributes, n_resamples)."""
    permuted = _draws(comparison, seed, lambda each: each.permuted(n_resamples))
    if not has_uneven_weights(comparison):
        return permuted
    errors = _draws(comparison, seed, lambda k: (k.pooled + e for e in k.errors(n_resamples)))
    return np.where((noise_floor(errors.T) > noise_floor(permuted.T))[:, None], errors, permuted)


def bootstrap_draws(comparison: Comparison, n_resamples: int) -> np.ndarray:
    """Return the unfairness on bootstrap samples, of shape (attributes, n_resamples)."""
    return _draws(comparison, 0, lambda each: (each.cdfs + e for e in each.errors(n_resamples)))


def noise_floor(fair: np.ndarray) -> np.ndarray:
    """Return what a fair model exceeds one time in twenty, from draws along the first axis."""
    return np.quantile(fair, 0.95, axis=0)


def critical_value(draws: np.ndarray, level: float) -> np.ndarray:
    """Return what one more draw stays within at this level, from either source: (sources, draws).

    It exceeds the k-th smallest of n draws with a chance of `1 - k / (n + 1)`.
    """
    n_draws = draws.shape[1]
    rank = min(int(np.ceil(level * (n_draws + 1) * (1 - 1e-12))), n_draws)
    return np.sort(draws, axis=1)[:, rank - 1].max(axis=0)


def _draws(
    comparison: Comparison, seed: int, source: Callable[[Resampler], Iterator[np.ndarray]]
) -> np.ndarray:
    draws = []
    for panel, statistic in zip(comparison.panels, statistics_of(comparison), strict=True):
        resampler = Resampler(panel, [statistic], seed)
        values = map(resampler.values, source(resampler))
        draws.append(np.concatenate([each.max(axis=(1, 2)) for each in values]))
    return comparison.by_attribute(np.minimum(draws, comparison.rule.ceiling))


def _make_grid(values: np.ndarray, cuts: np.ndarray, n_bins: int) -> tuple[Grid, np.ndarray]:
    """Return the grid and each value's bin."""
    tops = np.unique(values)
    if np.isin(tops, [0, 1]).all():  # decisions could have gone either way, even if none did
        return Grid(np.arange(2.0), np.arange(2.0)), values.astype(np.intp)
    if len(tops) > n_bins:
        # Equal counts serve Kolmogorov, and equal widths keep a long tail from sharing one bin.
        quantiles = np.sort(values)[np.linspace(0, len(values) - 1, n_bins).astype(int)]
        ends = np.concatenate([quantiles, np.linspace(tops[0], tops[-1], n_bins // 8), cuts])
        tops = np.unique(tops[np.maximum(np.searchsorted(tops, ends, side="right") - 1, 0)])
    bins = np.searchsorted(tops, values)
    points = tops + np.bincount(bins, values - tops[bins]) / np.bincount(bins)
    return Grid(tops, points), bins
