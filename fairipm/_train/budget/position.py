"""The comparisons at one raw output: each one's exact value, and slopes with which to lower it."""

from functools import cached_property

import numpy as np
from scipy import sparse

from fairipm._objective.losses import NUMPY
from fairipm._train.budget.gaps import Gaps, GapTable
from fairipm._train.budget.pairs import rates_of

# A sigmoid of this width stands for the exact rate, to say how far a drift of the scores moves it.
SHARP = 0.1
# The deviation of the logistic distribution, times the spread of a standard normal one.
_SIGMOID_OVER_SPREAD = np.sqrt(2 * np.pi / 3)
# Two models differ by about this many standard errors on any sample, even if not in the population.
# Their difference is measured in whole groups, so these are the errors of whole groups.
QUIRK_NOISE = 0.5


class Position:
    """`width` is the scale of the sigmoid that smooths a rate, in spreads of ordinary scores."""

    def __init__(self, comparisons: GapTable, raw: np.ndarray, width: float) -> None:
        self._comparisons, self.raw, self._width = comparisons, raw, width
        self._reader, self._pairs = comparisons.reader, comparisons.pairs
        self._reading = self._reader.read(raw)
        self._n_segments = comparisons.cut_offs.n_segments
        self._densities: dict[int, np.ndarray] = {}

    @cached_property
    def _cuts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each column's cut-offs and anchors."""
        values, _, threshold = self._reading
        return [self._comparisons.cut_offs.among(each, threshold) for each in values]

    def selected(self) -> np.ndarray:
        """Return the share of all rows that is selected at each place's anchor."""
        if self._reader.compares_means:
            return np.full(self._comparisons.shape[1], np.nan)
        columns = zip(self._reading.values, self._cuts, strict=True)
        shares = self._reader.shares
        return np.array([shares @ (own > k) for own, (_, anchors) in columns for k in anchors])

    def slopes(self, pulls: np.ndarray) -> np.ndarray:
        """Return the slopes, in the raw output, of the smoothed rates times the pulls."""
        slopes, pool = np.zeros(self._reading.values.shape), self._comparisons.cut_offs.pool
        for place in np.flatnonzero(pulls.any(axis=0)).tolist():
            density = self._density(place)
            own = density * (pulls[:, place] @ self._pairs.shares)
            if self._cut_offs_move:  # so to raise every row changes nothing
                own -= own.sum() * pool * density / (pool @ density)
            slopes[place // self._n_segments] += own
        return self._reading.back(slopes)

    def stiffness(self, slopes: np.ndarray) -> np.ndarray:
        """Return about how fast these slopes change with the raw output, as the sigmoid bends."""
        if self._reader.compares_means:
            return np.zeros(slopes.shape)
        width = self._width * np.mean(self._comparisons.spreads) / self._reader.scale
        return np.abs(slopes) / (2 * width)

    def measure(self, drift: np.ndarray | None = None, quirks: np.ndarray | None = None) -> Gaps:
        """Measure every comparison exactly, and add what a small drift of the raw output would.

        `quirks` are further gaps, in the shape (pairs, places, cut-offs of a segment). They count
        as far as they exceed their noise.
        """
        comparisons, values = self._comparisons, self._reading.values
        moved = None if drift is None else self._reader.read(self.raw + drift).values - values
        by_column = [self._measure_column(column, moved) for column in range(len(values))]
        gap, error, base = (np.concatenate(each, axis=1) for each in zip(*by_column, strict=True))
        if quirks is not None:
            noise = QUIRK_NOISE * error * self._pairs.error_of_whole_groups[:, None, None]
            gap += quirks - quirks.clip(-noise, noise)

        # Each of these has the shape (pairs, places, cut-offs of a segment).
        budgets = comparisons.budgets[self._pairs.attribute, None, None]
        excess = gap - self._allowed(budgets, error, comparisons.chance[..., None] * error)
        if comparisons.is_averaged or np.isinf(budgets).all():
            excess = gap
        largest = gap.max(axis=(1, 2))
        worst = excess.argmax(axis=2)[..., None]
        gap, error, base = (np.take_along_axis(k, worst, 2)[..., 0] for k in (gap, error, base))
        if comparisons.is_averaged:
            return self._averaged(gap, error, base)
        unfairness = np.zeros(len(comparisons.budgets))
        np.maximum.at(unfairness, self._pairs.attribute, largest)
        allowed = self._allowed(budgets[..., 0], error, comparisons.chance * error)
        return Gaps(gap, error, allowed, unfairness, gap, base, None)

    def gaps_like(self, other: "Position", usual: "Position") -> np.ndarray:
        """Return what the gaps would gain if these scores changed as from `usual` to `other`.

        The change is taken in whole groups, so that memorised outcomes have no part in it. A cell
        feels it as far as its rows lie near the cut-off. The shape is that of `quirks` above.
        """
        gains = []
        for column, own in enumerate(self._tables):
            change = other.of_whole_groups[column] - usual.of_whole_groups[column]
            changed = own + self._nearness[column] * change
            gains.append(self._compare(changed)[0] - self._compare(own)[0])
        return np.concatenate(gains, axis=1)

    @cached_property
    def _tables(self) -> list[np.ndarray]:
        return self._tables_of(self._pairs.shares)

    @cached_property
    def of_whole_groups(self) -> list[np.ndarray]:
        whole = self._pairs.whole_groups
        return self._tables if whole is self._pairs.shares else self._tables_of(whole)

    @cached_property
    def _nearness(self) -> np.ndarray:
        """How densely each cell lies at each cut-off, over how densely its whole group does."""
        pairs, (n_cells, n_places) = self._pairs, self._comparisons.shape
        if pairs.whole_groups is pairs.shares:
            return np.ones(len(self._tables))
        densities = np.transpose([self._density(place) for place in range(n_places)])
        ratios = (abs(pairs.shares) @ densities) / (abs(pairs.whole_groups) @ densities + 1e-300)
        by_column = ratios.reshape(n_cells, -1, self._n_segments).swapaxes(0, 1)
        return by_column @ self._comparisons.cut_offs.interpolation

    def _allowed(self, budget: np.ndarray, error: np.ndarray, floor: np.ndarray) -> np.ndarray:
        """Leave the margin, but never ask for less than a fair model would show by chance."""
        margin = self._comparisons.margin
        if not margin:
            return np.broadcast_to(budget, error.shape)
        return np.maximum(budget - margin * error, floor)

    def _measure_column(self, column: int, moved: np.ndarray | None) -> list[np.ndarray]:
        """Return the gaps, their errors and their bases, in the shape (pairs, segments, cuts)."""
        table = self._tables[column]
        n_each = table.shape[1] // self._n_segments
        variances, inflation = self._noise(column, table)
        inflation = inflation.repeat(n_each, axis=1)
        error = self._pairs.errors(
            variances.clip(0), inflation, self._comparisons.factors_at_budget
        )
        if moved is not None:
            table = table + self._changes(column, moved[column])
        gap, base = self._compare(table)
        return [gap, error.reshape(gap.shape) / base, base]

    def _tables_of(self, shares: sparse.csr_array) -> list[np.ndarray]:
        """Return for each column each cell's rate at every cut-off, or its mean."""
        if self._reader.compares_means:
            return [(shares @ values)[:, None] for values in self._reading.values]
        columns = zip(self._reading.values, self._cuts, strict=True)
        return [rates_of(shares, values, cuts) for values, (cuts, _) in columns]

    def _compare(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's gaps, and what the metric divides them by."""
        pairs, rule = self._pairs, self._reader.rule
        table = table.reshape(len(table), self._n_segments, -1)
        if rule.metric == "ratio":  # estimated groups can have rates beyond these
            table = table.clip(0, 1)
        ahead, behind = table[pairs.ahead], table[pairs.behind]
        if not rule.is_relative:
            return ahead - behind, np.ones(ahead.shape)
        if not table.any():  # to select nobody at all is no way to keep a rule
            return np.ones(ahead.shape), np.ones(ahead.shape)
        base = np.maximum(ahead, behind)
        if rule.metric == "mean":
            base = np.where(pairs.reference[:, None, None] < 0, base, table[pairs.reference])
        base = np.where(base > 0, base, np.inf)  # rates of 0 are equal
        return (ahead - behind) / base, base

    def _noise(self, column: int, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance of one row of each cell, and its inflation in each segment."""
        pairs, values = self._pairs, self._reading.values[column]
        if not self._reader.compares_means:
            by_anchor = [pairs.inflation(values > anchor) for anchor in self._cuts[column][1]]
            return table * (1 - table), np.transpose(by_anchor)
        variances, inflation = np.zeros((2, len(table)))
        for index, terms in enumerate(pairs.terms):
            residuals, own = values - values.mean(), pairs.attribute_of_cell == index
            if terms.adjustment is not None:
                residuals = terms.adjustment.residuals(values[:, None])[:, 0]
            variances[own] = (pairs.shares @ residuals**2 - (pairs.shares @ residuals) ** 2)[own]
            inflation[own] = pairs.inflation(residuals)[own]
        return variances[:, None], inflation[:, None]

    def _changes(self, column: int, moved: np.ndarray) -> np.ndarray:
        """Return how far each cell's rate at every cut-off, or its mean, moves with the values.

        The rates are smoothed a little, or the slightest drift would split every tie by group.
        """
        shares, cut_offs = self._pairs.shares, self._comparisons.cut_offs
        if self._reader.compares_means:
            return (shares @ moved)[:, None]
        changes, width = [], SHARP * self._comparisons.spreads[column]
        for anchor in self._cuts[column][1]:
            above = self._reading.values[column] - anchor
            before, after = NUMPY.sigmoid(above / width), NUMPY.sigmoid((above + moved) / width)
            change = after - before
            if self._cut_offs_move:
                density = before * (1 - before)
                change -= density * (cut_offs.pool @ change) / (cut_offs.pool @ density)
            changes.append(shares @ change)
        return np.transpose(changes) @ cut_offs.interpolation

    def _averaged(self, gap: np.ndarray, error: np.ndarray, base: np.ndarray) -> Gaps:
        """Make each attribute one comparison: the mean, over control levels, of a level's worst."""
        comparisons, pairs = self._comparisons, self._pairs
        level_mass = pairs.terms[0].level_mass
        family = pairs.attribute * len(level_mass) + comparisons.level
        order = np.lexsort((-gap.max(axis=1), family))
        worst = order[np.unique(family[order], return_index=True)[1]]
        attribute, masses = pairs.attribute[worst], level_mass[comparisons.level[worst]]
        shares = masses / np.bincount(attribute, masses)[attribute]
        positions = worst * gap.shape[1] + gap[worst].argmax(axis=1)
        averaging = sparse.csr_array(
            (shares, (attribute, positions)), (attribute.max() + 1, gap.size)
        )

        mean = averaging @ gap.clip(0).reshape(-1, 1)
        floor = averaging @ (comparisons.chance * error).reshape(-1, 1)
        error = np.sqrt(averaging.power(2) @ (error**2).reshape(-1, 1))
        allowed = self._allowed(comparisons.budgets[:, None], error, floor)
        return Gaps(mean, error, allowed, mean[:, 0], gap, base, averaging)

    @property
    def _cut_offs_move(self) -> bool:
        return not (self._reader.compares_means or self._reader.has_threshold)

    def _density(self, place: int) -> np.ndarray:
        """Return the slope of each row's smoothed selection at a place. A mean's slope is 1."""
        column, segment = divmod(place, self._n_segments)
        values = self._reading.values[column]
        if self._reader.compares_means:
            return np.ones(len(values))
        if place not in self._densities:
            width = self._width * self._comparisons.spreads[column]
            decay = np.exp(np.abs(values - self._cuts[column][1][segment]) / -width)
            # Smoothing spreads the rows out, and so understates how fast the exact rate moves.
            # This undoes that for normal scores, and a price then means the same at any width.
            widening = np.hypot(1, _SIGMOID_OVER_SPREAD * self._width)
            self._densities[place] = widening * decay / (width * (1 + decay) ** 2)
        return self._densities[place]
