"""The comparisons that one attribute's budget makes, with the exact gap and the margin of each.

A *comparison* says that one cell may be only so far ahead of another, in its mean or in its rate
above any cut-off of a *segment*. docs/method.md derives the margins.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fairipm._core import Auto
from fairipm._data.checks import check_number
from fairipm._data.terms import Terms
from fairipm._measure.cdfs import cut_at
from fairipm._train.penalty import Cells
from fairipm._train.reading import Reader

MOST_MARGIN = 0.85  # of the budget
_N_SEGMENTS = 32  # over all the rows; a range of rates has its share of them
_MOST_CUT_OFFS = 24  # in a segment
# A widened rule reaches this many more rows of its smallest cell, within these limits in log-odds.
_EXTRA_ROWS, _REACH = 100, (0.1, 0.45)


def standard_errors(margin: float | Auto) -> float:
    check_number("margin", margin, also="auto")
    return 2.0 if margin == "auto" else float(margin)


class Gaps(NamedTuple):
    """Each has the shape (pairs, segments). The first three are in the units of rates or means."""

    gap: np.ndarray  # at the segment's worst cut-off
    error: np.ndarray  # its standard error
    allowed: np.ndarray
    base: np.ndarray  # what the metric divides a gap by
    noise: np.ndarray  # the standard error of the metric


class Comparisons:
    """`is_wide` also holds the cut-offs beside the rule's, which cannot be met by memorising."""

    def __init__(
        self, reader: Reader, terms: Terms, budget: float, margin: float, is_wide: bool
    ) -> None:
        self._reader, self.budget, self.margin = reader, budget, margin
        self.cells = cells = Cells(terms)
        self.ahead, self.behind = _ordered_pairs(cells, one_sided=reader.rule.metric == "ratio")
        self._squares = _squared_shares(cells, self.ahead, self.behind)
        self.aim = self._allowance = budget
        reach = is_wide * _EXTRA_ROWS / terms.effective_size[terms.compared].min()
        self.pool = reader.shares  # the rows among which a cut-off selects its share
        # Each segment's cut-offs, as shares selected or as standard deviations below a threshold.
        if reader.compares_means:
            self.levels = np.zeros((1, 1))
        elif reader.has_threshold:
            self.levels = np.unique(np.array([-1, 0, 1]) * min(3 * reach, 0.25))[:, None]
        elif reader.rule.has_cut_off and reader.rule.needs.direction:
            ends = np.array(reader.rule.rate_range)
            odds = is_wide * np.clip(reach / (ends * (1 - ends) + 1e-9), *_REACH) * [-1, 1]
            self.levels = self._segments(*special.expit(special.logit(ends) + odds))
        else:  # a gap can lie among any of the rows that are compared, however few those are
            self.levels = self._segments(0, 1)
            masses = np.bincount(terms.stratum + 1, reader.shares, len(terms.share) + 1)
            factors = np.append(0, terms.share) / (masses + 1e-300)
            self.pool = self.pool * factors[terms.stratum + 1]
        # Only at many cut-offs is a small gap hard to close, unless a cell is tiny.
        sizes = terms.effective_size[cells.stratum, cells.group]
        fewest = np.minimum(sizes[self.ahead], sizes[self.behind])[:, None]
        self.least_clarity = np.clip(fewest / 200 * (self.levels.size == 1), 0.5, 1)
        self.selected = np.full(len(self.levels), np.nan)  # each segment's share of all rows

    def _segments(self, low: float, high: float) -> np.ndarray:
        if low == high:
            return np.full((1, 1), low)
        # A range needs a pull at each end. One in its middle would gather the rows there.
        n_segments = max(round(_N_SEGMENTS * (high - low)), 2)
        n_cut_offs = np.clip(2**21 // (len(self.ahead) * n_segments), 2, _MOST_CUT_OFFS)
        return np.linspace(low, high, n_segments * n_cut_offs).reshape(n_segments, -1)

    def margins(self, noise: np.ndarray) -> np.ndarray:
        return np.minimum(self.margin * noise, MOST_MARGIN * self.budget)

    def measure(self, values: np.ndarray, threshold: float | None) -> Gaps:
        """Also set `unfairness`, the metric as far as these cut-offs show it."""
        means, variances = self._moments(values, threshold)
        rule, ahead, behind = self._reader.rule, self.ahead, self.behind
        gap, ratio = means[ahead] - means[behind], 1.0
        base = np.ones(gap.shape)
        if rule.is_relative:
            base, ratio = np.maximum(means[ahead], means[behind]), max(1 - self.budget, 0)
            if rule.metric == "mean" and self.cells.reference is not None:
                base = means[self.cells.reference[ahead]]
            base = np.maximum(base, 1e-100)
        own, other, shared = self._squares
        first, second = ratio * np.sqrt(variances[ahead]), np.sqrt(variances[behind])
        error = np.sqrt(np.abs(own * first**2 + other * second**2 - 2 * shared * first * second))
        allowed, noise = self._allowed(gap / base, error / base)
        gaps = Gaps(gap, error, allowed * base, base, np.broadcast_to(noise, gap.shape))
        shape = len(gap), *self.levels.shape
        worst = (gap - gaps.allowed).reshape(shape).argmax(axis=-1, keepdims=True)
        return Gaps(*(np.take_along_axis(a.reshape(shape), worst, -1)[..., 0] for a in gaps))

    def _moments(self, values: np.ndarray, threshold: float | None) -> tuple[np.ndarray, ...]:
        """Return each cell's mean or rates, and the variance of one of its rows."""
        cells, adjustment = self.cells, self.cells.terms.adjustment
        if self._reader.compares_means:
            means, residuals = cells.means(values), values - values.mean()
            if adjustment is not None:
                residuals = adjustment.residuals(values[:, None])[:, 0]
            variances = cells.means(residuals**2) - cells.means(residuals) ** 2
        else:
            if threshold is None:
                cuts = cut_at(values, self.pool, self.levels.ravel(), "high")[0]
            else:
                cuts = np.nextafter(threshold - values.std() * self.levels.ravel(), -np.inf)
            codes = np.searchsorted(-cuts, -values, side="right")  # the cuts that a row misses
            selected = np.bincount(codes, self._reader.shares, len(cuts) + 1).cumsum()[:-1]
            self.selected = selected.reshape(self.levels.shape).mean(axis=1)
            means = cells.histograms(codes, len(cuts) + 1).cumsum(axis=1)[:, :-1]
            means = means.clip(0, 1) if self._reader.rule.is_relative else means
            variances = means * (1 - means)
        # A small cell can show no variance by chance, so half of it comes from its stratum.
        sizes = cells.terms.effective_size[cells.stratum, cells.group, None]
        pooled = cells.total(sizes * variances.clip(0)) / cells.total(sizes)
        return means, (variances.clip(0) + pooled[cells.family]) / 2

    def _allowed(self, gap: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what each gap may be and the standard error that counts, in the metric's units."""
        encoded, terms = self._reader.problem.encoded, self.cells.terms
        if encoded is None or encoded.over_controls != "mean":
            self.unfairness = gap.max()
            # Rates at many cut-offs are jagged, and only memorising could bring them all nearer.
            jagged = 0.8 * noise * (self.levels.shape[1] > 1)
            return np.maximum(self.aim - self.margins(noise), jagged), noise
        # All control levels share one limit, which moves until the mean of their gaps is met.
        levels, starts = np.unique(terms.level[self.cells.stratum[self.ahead]], return_index=True)
        shares = terms.level_mass[levels] / terms.level_mass[levels].sum()
        worst, errors = (np.maximum.reduceat(a.max(axis=1).clip(0), starts) for a in (gap, noise))
        self.unfairness, noise = shares @ worst, np.sqrt(shares**2 @ errors**2)
        aim = 0.99 * self.aim - self.margins(noise)
        moved = min(self._allowance, worst.max()) + aim - self.unfairness
        self._allowance = max(moved, aim / 2)
        return np.asarray(self._allowance), noise


def _ordered_pairs(cells: Cells, one_sided: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells that may not be far ahead, and those that they are compared with."""
    if cells.reference is None:
        families = np.split(np.arange(cells.size), np.flatnonzero(np.diff(cells.family)) + 1)
        ahead, behind = np.hstack([np.reshape(np.meshgrid(f, f), (2, -1)) for f in families])
    else:
        ahead, behind = cells.reference, np.arange(cells.size)
        if not one_sided:
            ahead, behind = np.append(ahead, behind), np.append(behind, ahead)
    return ahead[ahead != behind], behind[ahead != behind]


def _squared_shares(cells: Cells, first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Return the sums over rows of the squares of two cells' shares, and of their product."""
    terms, stratum, group = cells.terms, cells.stratum, cells.group
    squares, shared = 1 / terms.effective_size[stratum, group], np.zeros(len(first))
    if (members := terms.membership) is not None:
        weights = 1.0 if terms.weights is None else terms.weights**2
        products = np.array([terms.totals(weights * each, members) for each in members.T])
        mass = terms.mass[stratum, group]
        shared = products[group[first], stratum[first], group[second]] / mass[first] / mass[second]
    return [each[:, None] for each in (squares[first], squares[second], shared)]
