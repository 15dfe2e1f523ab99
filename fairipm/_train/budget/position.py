"""The comparisons at one raw output: each one's exact value, and slopes with which to lower it.

`Position.measure` is the method's `measure(w)`, and `Position.slopes` gives its `J`. Where a rule
compares means, a cell's mean takes the place of its rates here.
"""

from functools import cached_property
from typing import NamedTuple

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


class _AtCutOffs(NamedTuple):
    """Each pair's gaps at every cut-off, in the shape (pairs, places, cut-offs of a segment)."""

    gap: np.ndarray
    error: np.ndarray
    base: np.ndarray  # what the metric has divided the gap by


class Position:
    """A table of comparisons at one raw output.

    `width` is the scale of the sigmoid that smooths a rate, in spreads of the ordinary scores.
    """

    def __init__(self, table: GapTable, raw: np.ndarray, width: float) -> None:
        self._table = table
        self.raw = raw
        self._width = width
        self._reader = table.reader
        self._pairs = table.pairs
        self._reading = self._reader.read(raw)
        self._n_segments = table.cut_offs.n_segments
        self._densities: dict[int, np.ndarray] = {}

    @cached_property
    def _cuts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each column's cut-offs and anchors."""
        values, _, threshold = self._reading
        return [self._table.cut_offs.among(each, threshold) for each in values]

    def _anchors(self, column: int) -> np.ndarray:
        _, anchors = self._cuts[column]
        return anchors

    def selection_rates(self) -> np.ndarray:
        """Return the share of all rows that is selected at each place's anchor."""
        if self._reader.compares_means:
            return np.full(self._table.shape[1], np.nan)
        rates = []
        for column, values in enumerate(self._reading.values):
            rates += [self._reader.shares @ (values > anchor) for anchor in self._anchors(column)]
        return np.array(rates)

    def slopes(self, pulls: np.ndarray) -> np.ndarray:
        """Return the slopes, in the raw output, of the smoothed rates times the pulls."""
        slopes = np.zeros(self._reading.values.shape)
        pool = self._table.cut_offs.pool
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
        width = self._width * np.mean(self._table.spreads) / self._reader.scale
        return np.abs(slopes) / (2 * width)

    def measure(self, drift: np.ndarray | None = None, quirks: np.ndarray | None = None) -> Gaps:
        """Measure every comparison exactly, and add what a small drift of the raw output would.

        `quirks` are further gaps, in the shape (pairs, places, cut-offs of a segment). They count
        as far as they exceed their noise.
        """
        table = self._table
        gap, error, base = self._measure_all(drift)
        if quirks is not None:
            noise = QUIRK_NOISE * error * self._pairs.error_of_whole_groups[:, None, None]
            gap += quirks - quirks.clip(-noise, noise)
        largest = gap.max(axis=(1, 2))

        worst = self._worst_cut_offs(gap, error)
        gap = np.take_along_axis(gap, worst, 2)[..., 0]
        error = np.take_along_axis(error, worst, 2)[..., 0]
        base = np.take_along_axis(base, worst, 2)[..., 0]
        if table.is_averaged:
            return self._averaged(gap, error, base)
        unfairness = np.zeros(len(table.budgets))
        np.maximum.at(unfairness, self._pairs.attribute, largest)
        budgets = table.budgets[self._pairs.attribute, None]
        allowed = self._allowed(budgets, error, table.errors_by_chance * error)
        return Gaps(gap, error, allowed, unfairness, of_pairs=gap, base=base, averaging=None)

    def _worst_cut_offs(self, gap: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Return where in its segment each pair is furthest over, as (pairs, places, 1)."""
        table = self._table
        budgets = table.budgets[self._pairs.attribute, None, None]
        if table.is_averaged or np.isinf(budgets).all():  # no pair has a limit of its own
            return gap.argmax(axis=2)[..., None]
        allowed = self._allowed(budgets, error, table.errors_by_chance[..., None] * error)
        return (gap - allowed).argmax(axis=2)[..., None]

    def gaps_like(self, other: "Position", usual: "Position") -> np.ndarray:
        """Return what the gaps would gain if these scores changed as from `usual` to `other`.

        The change is taken in whole groups, so that memorised outcomes have no part in it. A cell
        feels it as far as its rows lie near the cut-off. The shape is that of `quirks` above.
        """
        by_column = []
        for column, rates in enumerate(self._rates):
            change = other.rates_of_whole_groups[column] - usual.rates_of_whole_groups[column]
            after, _ = self._compare(rates + self._nearness[column] * change)
            before, _ = self._compare(rates)
            by_column.append(after - before)
        return np.concatenate(by_column, axis=1)

    @cached_property
    def _rates(self) -> list[np.ndarray]:
        return self._rates_of(self._pairs.shares)

    @cached_property
    def rates_of_whole_groups(self) -> list[np.ndarray]:
        whole = self._pairs.whole_groups
        return self._rates if whole is self._pairs.shares else self._rates_of(whole)

    @cached_property
    def _nearness(self) -> np.ndarray:
        """How densely each cell lies at each cut-off, over how densely its whole group does."""
        pairs = self._pairs
        if pairs.whole_groups is pairs.shares:
            return np.ones(len(self._rates))
        n_cells, n_places = self._table.shape
        densities = np.transpose([self._density(place) for place in range(n_places)])
        ratios = (abs(pairs.shares) @ densities) / (abs(pairs.whole_groups) @ densities + 1e-300)
        by_column = ratios.reshape(n_cells, -1, self._n_segments).swapaxes(0, 1)
        return by_column @ self._table.cut_offs.interpolation

    def _allowed(self, budget: np.ndarray, error: np.ndarray, floor: np.ndarray) -> np.ndarray:
        """Return the budget less the margin, but at least the `floor` that chance alone shows."""
        margin = self._table.margin
        if not margin:
            return np.broadcast_to(budget, error.shape)
        return np.maximum(budget - margin * error, floor)

    def _measure_all(self, drift: np.ndarray | None) -> _AtCutOffs:
        """Measure the pairs in all the columns, with the drift if there is one."""
        values = self._reading.values
        moved = None if drift is None else self._reader.read(self.raw + drift).values - values
        by_column = [self._measure_column(column, moved) for column in range(len(values))]
        return _AtCutOffs(
            gap=np.concatenate([each.gap for each in by_column], axis=1),
            error=np.concatenate([each.error for each in by_column], axis=1),
            base=np.concatenate([each.base for each in by_column], axis=1),
        )

    def _measure_column(self, column: int, moved: np.ndarray | None) -> _AtCutOffs:
        """Measure the pairs in one column. `moved` is how far the drift moves all the values."""
        rates = self._rates[column]
        n_each = rates.shape[1] // self._n_segments
        variances, inflation = self._noise(column, rates)
        inflation = inflation.repeat(n_each, axis=1)
        error = self._pairs.errors(variances.clip(0), inflation, self._table.factors_at_budget)
        if moved is not None:
            rates = rates + self._changes(column, moved[column])
        gap, base = self._compare(rates)
        return _AtCutOffs(gap, error.reshape(gap.shape) / base, base)

    def _rates_of(self, shares: sparse.csr_array) -> list[np.ndarray]:
        """Return for each column each cell's rate at every cut-off, or its mean."""
        if self._reader.compares_means:
            return [(shares @ values)[:, None] for values in self._reading.values]
        columns = zip(self._reading.values, self._cuts, strict=True)
        return [rates_of(shares, values, cuts) for values, (cuts, _) in columns]

    def _compare(self, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's gaps, and what the metric divides them by."""
        pairs = self._pairs
        rule = self._reader.rule
        rates = rates.reshape(len(rates), self._n_segments, -1)
        if rule.metric == "ratio":  # estimated groups can have rates below 0 or above 1
            rates = rates.clip(0, 1)
        ahead = rates[pairs.ahead]
        behind = rates[pairs.behind]
        if not rule.is_relative:
            return ahead - behind, np.ones(ahead.shape)
        if not rates.any():  # to select nobody at all is no way to keep a rule
            return np.ones(ahead.shape), np.ones(ahead.shape)
        base = np.maximum(ahead, behind)
        if rule.metric == "mean":
            base = np.where(pairs.reference[:, None, None] < 0, base, rates[pairs.reference])
        base = np.where(base > 0, base, np.inf)  # rates of 0 are equal
        return (ahead - behind) / base, base

    def _noise(self, column: int, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance of one row of each cell, and its inflation in each segment."""
        pairs = self._pairs
        values = self._reading.values[column]
        if not self._reader.compares_means:
            by_anchor = [pairs.inflation(values > anchor) for anchor in self._anchors(column)]
            return rates * (1 - rates), np.transpose(by_anchor)
        variances = np.zeros(len(rates))
        inflation = np.zeros(len(rates))
        for attribute, terms in enumerate(pairs.terms):
            if terms.adjustment is None:
                residuals = values - values.mean()
            else:
                residuals = terms.adjustment.residuals(values[:, None])[:, 0]
            own = pairs.attribute_of_cell == attribute
            variances[own] = (pairs.shares @ residuals**2 - (pairs.shares @ residuals) ** 2)[own]
            inflation[own] = pairs.inflation(residuals)[own]
        return variances[:, None], inflation[:, None]

    def _changes(self, column: int, moved: np.ndarray) -> np.ndarray:
        """Return how far each cell's rate at every cut-off, or its mean, moves with the values.

        The rates are smoothed a little, or the slightest drift would split every tie by group.
        """
        shares = self._pairs.shares
        if self._reader.compares_means:
            return (shares @ moved)[:, None]
        cut_offs = self._table.cut_offs
        width = SHARP * self._table.spreads[column]
        changes = []
        for anchor in self._anchors(column):
            above = self._reading.values[column] - anchor
            before = NUMPY.sigmoid(above / width)
            after = NUMPY.sigmoid((above + moved) / width)
            change = after - before
            if self._cut_offs_move:
                density = before * (1 - before)
                change -= density * (cut_offs.pool @ change) / (cut_offs.pool @ density)
            changes.append(shares @ change)
        return np.transpose(changes) @ cut_offs.interpolation

    def _averaged(self, gap: np.ndarray, error: np.ndarray, base: np.ndarray) -> Gaps:
        """Make each attribute one comparison: the mean, over control levels, of a level's worst."""
        table = self._table
        averaging = self._averaging(gap)
        mean = averaging @ gap.clip(0).reshape(-1, 1)
        floor = averaging @ (table.errors_by_chance * error).reshape(-1, 1)
        error = np.sqrt(averaging.power(2) @ (error**2).reshape(-1, 1))
        allowed = self._allowed(table.budgets[:, None], error, floor)
        return Gaps(mean, error, allowed, mean[:, 0], of_pairs=gap, base=base, averaging=averaging)

    def _averaging(self, gap: np.ndarray) -> sparse.csr_array:
        """Return the matrix that takes the flattened gaps to each attribute's mean over levels."""
        pairs = self._pairs
        level = self._table.level_of_pair
        level_mass = pairs.terms[0].level_mass
        keys = pairs.attribute * len(level_mass) + level
        order = np.lexsort((-gap.max(axis=1), keys))
        _, firsts = np.unique(keys[order], return_index=True)
        worst = order[firsts]  # the worst pair of each attribute at each level

        attribute = pairs.attribute[worst]
        masses = level_mass[level[worst]]
        shares = masses / np.bincount(attribute, masses)[attribute]
        positions = worst * gap.shape[1] + gap[worst].argmax(axis=1)
        return sparse.csr_array((shares, (attribute, positions)), (attribute.max() + 1, gap.size))

    @property
    def _cut_offs_move(self) -> bool:
        """Whether the cut-offs select fixed shares of the rows, and so move with the scores."""
        return not (self._reader.compares_means or self._reader.has_threshold)

    def _density(self, place: int) -> np.ndarray:
        """Return the slope of each row's smoothed selection at a place. A mean's slope is 1."""
        column, segment = divmod(place, self._n_segments)
        values = self._reading.values[column]
        if self._reader.compares_means:
            return np.ones(len(values))
        if place not in self._densities:
            width = self._width * self._table.spreads[column]
            decay = np.exp(np.abs(values - self._anchors(column)[segment]) / -width)
            # Smoothing spreads the rows out, and so understates how fast the exact rate moves.
            # This undoes that for normal scores, and a price then means the same at any width.
            widening = np.hypot(1, _SIGMOID_OVER_SPREAD * self._width)
            self._densities[place] = widening * decay / (width * (1 + decay) ** 2)
        return self._densities[place]
