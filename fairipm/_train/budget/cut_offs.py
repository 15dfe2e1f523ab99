"""Where a rule compares the groups' rates.

These are the segments of the method's section "Comparisons and margins". Rates are measured exactly
at many *cut-offs*. Neighbouring cut-offs form a *segment*, on which training pulls at one *anchor*.
"""

from functools import cached_property

import numpy as np

from fairipm._measure.cdfs import cut_at
from fairipm._train.budget.reading import Reader

# All the rows make this many segments. The smoothing is about as wide as a tenth of the rows, so
# more segments would pull alike.
N_SEGMENTS = 10
# A gap that hides between two of so many cut-offs is far smaller than any margin.
CUT_OFFS_IN_SEGMENT = 24
_LARGEST_TABLE = 2**20  # pairs times cut-offs, which bounds the memory


class CutOffs:
    """Cut-offs and anchors are kept as shares of the rows selected, and so move with the scores.

    A threshold, or a comparison of means, has one segment.
    """

    def __init__(self, reader: Reader, n_pairs: int, margin: float) -> None:
        self.pool = reader.shares  # the rows among which a cut-off selects its share
        self._has_margin = bool(margin)
        rule = reader.rule
        if reader.compares_means or reader.has_threshold:
            self._rates = np.full((1, 1), np.nan)
            self._anchors = np.full(1, np.nan)
            return
        if rule.has_cut_off and rule.needs.direction:
            low, high = rule.rate_range
            n_segments = 1 if low == high else max(round(N_SEGMENTS * (high - low)), 2)
            # A range is pulled at its very ends, or rows would gather just inside them.
            self._anchors = np.linspace(low, high, n_segments)
            low, high = _widened(low, high, margin, self.pool)
        else:
            low, high = 0.0, 1.0
            n_segments = N_SEGMENTS
            self._anchors = (np.arange(n_segments) + 0.5) / n_segments
            self.pool = _compared_rows(reader)

        most_each = max(_LARGEST_TABLE // (n_pairs * n_segments), 2)
        if margin:
            self._n_each = min(CUT_OFFS_IN_SEGMENT, most_each)
            self._rates = np.linspace(low, high, n_segments * self._n_each).reshape(n_segments, -1)
        else:  # each segment's two ends, between which `_at_every_row` puts the cut-offs
            ends = np.linspace(low, high, n_segments + 1)
            self._rates = np.column_stack([ends[:-1], ends[1:]])
            self._n_each = min(_most_rows(self.pool, ends[1] - ends[0]) + 2, most_each)

    @property
    def n_segments(self) -> int:
        return len(self._anchors)

    @cached_property
    def interpolation(self) -> np.ndarray:
        """The matrix that takes values at the anchors to values at the cut-offs."""
        if self.n_segments == 1:
            return np.ones((1, self._rates.size))
        rates = self._rates.ravel()
        return np.array([np.interp(rates, self._anchors, each) for each in np.eye(self.n_segments)])

    def among(self, values: np.ndarray, threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the falling cut-offs and the anchors, as values above which a row is selected."""
        if threshold is not None:
            cut = np.full(1, np.nextafter(threshold, -np.inf))
            return cut, cut
        cuts = cut_at(values, self.pool, np.append(self._rates, self._anchors), "high")[0]
        cuts, anchors = np.split(cuts, [self._rates.size])
        if not self._has_margin:
            cuts = self._at_every_row(values, cuts.reshape(self._rates.shape))
        return cuts, anchors

    def _at_every_row(self, values: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return a cut-off for each row between a segment's ends, however light the row is.

        With no margin, no gap may hide between two cut-offs. Every segment has the same number of
        them, so one with fewer rows repeats some.
        """
        just_below = np.nextafter(values[self.pool > 0], -np.inf)
        rising = np.union1d(just_below, ends)
        firsts, lasts = np.searchsorted(rising, ends).T
        positions = np.linspace(firsts, lasts, self._n_each, axis=1).round().astype(int)
        return rising[positions.ravel()]


def _most_rows(pool: np.ndarray, share: float) -> int:
    """Return how many rows can lie in this share of the pool, which is if they are the lightest."""
    lightest_first = np.sort(pool[pool > 0])
    return int(np.searchsorted(lightest_first.cumsum(), share, side="right"))


def _widened(low: float, high: float, margin: float, shares: np.ndarray) -> tuple[float, float]:
    """Widen a range of selection rates by `margin` standard errors of each end.

    On new rows a rate falls at a slightly different score, perhaps beyond a tie.
    """
    per_deviation = margin * np.sqrt(shares @ shares)
    low = max(low - per_deviation * np.sqrt(low * (1 - low)), low / 2)
    high = min(high + per_deviation * np.sqrt(high * (1 - high)), 1)
    return low, high


def _compared_rows(reader: Reader) -> np.ndarray:
    """Return shares of the rows under which each stratum weighs as much as it does in the rule.

    A gap can lie among a stratum's rows, however few they are.
    """
    pool = np.zeros(len(reader.shares))
    for terms in reader.problem.terms:
        masses = np.bincount(terms.stratum + 1, reader.shares, len(terms.share) + 1)
        factors = np.append(0, terms.share) / (masses + 1e-300)
        pool += reader.shares * factors[terms.stratum + 1]
    return pool / pool.sum()
