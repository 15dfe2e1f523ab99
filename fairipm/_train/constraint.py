"""A rule as an augmented Lagrangian: a smooth function of the raw output, with multipliers.

Each comparison is a difference of two smoothed rates, or of two means, plus a shift. `observe` sets
the shifts so that the smoothed comparisons agree with the exact ones. docs/method.md has the rest.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
from scipy import sparse, special

from fairipm._train.margins import Comparisons
from fairipm._train.penalty import Cells
from fairipm._train.reading import Reader, Reading

# Standardised values are squeezed into this grid, so that a long tail cannot leave it.
_EDGE, _N_POINTS = 4.0, 129
_GRID, _STEP = np.linspace(-_EDGE, _EDGE, _N_POINTS, retstep=True)
# How far each point is above each cut-off. Student's long tails let a pull reach distant rows,
# without which it would press ever harder on the few beside the cut-off.
_ABOVE = special.stdtr(2, (_GRID[:, None] - _GRID) / 0.14)
_HIGHEST_PRICE = 10.0  # of closing a gap of 1, in units of twice the loss that the model saves

# Says by how much one step of training would lower a function that has these slopes.
Response = Callable[[np.ndarray], float]
# Gives an attribute's smoothed memberships, which then carry its slopes.
Expected = Callable[[int], np.ndarray | None]


class Spread:
    """One column's values on the grid. It moves with their spread, or to stretch would pay."""

    def __init__(self, values: np.ndarray, pool: np.ndarray, center: float) -> None:
        deviations = values - dot(pool, values)
        self._pool, self._signs = pool, np.copysign(1.25 * pool, deviations)
        self.width = max(dot(self._signs, deviations), 1e-12)  # a deviation that outliers move less
        self._standard = (values - center) / self.width
        self._squeeze = 1 / (1 + np.abs(self._standard) / _EDGE)
        position = (self._standard * self._squeeze + _EDGE) / _STEP
        self.codes = np.minimum(position.astype(np.intp), _N_POINTS - 2)
        self.beyond = position - self.codes
        self._pooled = self._histogram(pool)

    def pooled(self, pool: np.ndarray) -> np.ndarray:
        return self._pooled if pool is self._pool else self._histogram(pool)

    def _histogram(self, pool: np.ndarray) -> np.ndarray:
        whole, moved = (np.bincount(self.codes, k, _N_POINTS) for k in (pool, pool * self.beyond))
        return whole - np.diff(moved, prepend=0)

    def back(self, slopes: np.ndarray) -> np.ndarray:
        """Turn slopes along the grid into slopes in the values."""
        slopes = slopes * self._squeeze**2 / (_STEP * self.width)
        return slopes - dot(slopes, self._standard) * (self._signs - self._pool * self._signs.sum())


class Limit:
    """Holds one column to one attribute's comparisons. Tables have the shape (pairs, segments)."""

    def __init__(self, reader: Reader, attribute: int, column: int, own: Comparisons) -> None:
        self._reader, self.attribute, self.column, self.comparisons = reader, attribute, column, own
        self.carriers = own.cells  # which say whose rows get the slopes
        identity = sparse.eye_array(own.cells.size, format="csr")
        self._pairs = identity[own.ahead] - identity[own.behind]
        self._totals = self._pairs.T.tocsr()
        self.multipliers = np.zeros((len(own.ahead), len(own.levels)))
        self.has_pulled = np.zeros(self.multipliers.shape, dtype=bool)
        self.caution = np.full(self.multipliers.shape, 0.005)  # how far inside to aim, in budgets
        self._response = 0.0

    def observe(self, values: np.ndarray, threshold: float | None, worth: float) -> None:
        own = self.comparisons
        self.gaps = gaps = own.measure(values, threshold)
        self.room = own.budget * gaps.base
        self.excess = (gaps.gap - gaps.allowed) / self.room
        # Each pair's budget over two standard errors, up to 1.
        self.resolution = (self.room / np.maximum(2 * gaps.error, self.room)).min(1, keepdims=True)
        self.highest = _HIGHEST_PRICE * worth * self._shares_of_price()
        if self._reader.compares_means:
            self.highest /= values.std() + 1e-100

    def _shares_of_price(self) -> np.ndarray:
        """Gaps that are mostly noise may cost little, so that they cannot spoil the others."""
        gap, error = self.gaps.gap.clip(0), self.gaps.error
        clarity = np.maximum(self.resolution, gap / np.maximum(3 * error, gap + 1e-100))
        clarity = np.maximum(clarity, self.comparisons.least_clarity)
        # Nor may many comparisons cost more than a few. The clear ones have a purse of their own.
        is_active, is_clear = (self.excess > 0) | (self.multipliers > 0), self.resolution > 0.75
        n_clear, n_others = (is_active & is_clear).sum() / 8, (is_active & ~is_clear).any(1).sum()
        counts = np.where(is_clear, n_clear, n_others**1.2)
        return clarity**4 / np.maximum(counts, 1)

    def align(self) -> None:
        """Shift the smoothed comparisons to agree with the exact ones."""
        self._shift = self.excess * self.room - self._pairs @ self._table

    def violation(self) -> np.ndarray:
        return self._pairs @ self._table + self._shift + self.caution * self.room

    def add_slopes(self, pulls: np.ndarray, slopes: np.ndarray) -> None:
        """Add those of the violations times the pulls. For rates they run along the grid."""
        if not pulls.any():
            return
        table, spread = self._totals @ pulls, self._spread
        if spread is None:
            self.carriers.add_slopes(table, np.zeros(len(slopes), np.int32), slopes)
            return
        self.carriers.add_slopes(table @ self._steps, spread.codes, slopes)
        if not self._reader.has_threshold:  # the cut-offs move too
            held = (table * self._by_cut_off).sum(axis=0)
            slopes -= self.comparisons.pool * (held @ self._steps)[spread.codes]

    def pulls(self, violation: np.ndarray, share: float) -> np.ndarray:
        """Return the multipliers after a share of a step."""
        return np.clip(self.multipliers + share * self.stiffness * violation, 0, self.highest)

    def probe(self) -> np.ndarray:
        """Return pulls, on the comparisons that matter now, whose effect sizes the steps."""
        error = self.gaps.error
        error = np.maximum(error, 0.3 * error.max(axis=1, keepdims=True))
        self._error = np.maximum(error, 1e-3 * self.room.max())
        is_active = (self.excess >= min(self.excess.max(), 0)) | (self.multipliers > 0)
        # A pair that is pulled both ways would seem to have no effect.
        is_active &= self.gaps.gap >= min(self.gaps.gap[is_active].max(), 0)
        return is_active / self._error / np.sqrt(is_active.sum())

    def tune(self, response: float, memory: float) -> None:
        """Size the multipliers' step to about remove a violation, given the probe's effect."""
        self._response = max(response, memory * self._response, 1e-30)
        self.stiffness = 1 / (self._response * self._error**2)

    def inherit(self, wide: "Limit") -> None:
        """Start from the multipliers of the same limit with more cut-offs."""
        distances = wide.comparisons.selected[:, None] - self.comparisons.selected
        np.add.at(self.multipliers.T, np.abs(distances).argmin(axis=1), wide.multipliers.T)
        self.has_pulled = self.multipliers > 0

    def members_of_most_raised(self) -> np.ndarray:
        """Return each row's chance of being in the group that is pulled up the hardest."""
        own = self.comparisons
        cell = own.behind[self.multipliers.sum(axis=1).argmax()]
        return own.cells.terms.chance_of(own.cells.group[cell])

    def smooth(self, values: np.ndarray, spread: Spread | None) -> None:
        """Measure each cell's mean, or its smoothed rates, from which the violations follow."""
        own, self._spread = self.comparisons, spread
        if spread is None:
            self._table = self.carriers.means(values)
            return
        shares = own.cells.histograms(spread.codes, _N_POINTS)
        shares -= np.diff(own.cells.histograms(spread.codes, _N_POINTS, spread.beyond), prepend=0)
        # The outer segments are pulled at their outer ends, so that no rows gather just inside.
        levels = np.linspace(own.levels.min(), own.levels.max(), len(own.levels))
        places, pooled = (_EDGE - levels) / _STEP, spread.pooled(own.pool)
        if not self._reader.has_threshold:
            if len(levels) == 1 or not own.levels.min():
                levels = own.levels.mean(axis=1)
            places = np.interp(-levels, -(pooled @ _ABOVE), np.arange(_N_POINTS))
        below = np.minimum(places.astype(int), _N_POINTS - 2)
        moving = _ABOVE[:, below + 1] - _ABOVE[:, below]
        above = _ABOVE[:, below] + (places - below) * moving
        self._table, self._steps = shares @ above, np.diff(above.T)
        self._by_cut_off = shares @ moving / (pooled @ moving)


class Constraint:
    """The budgets of all attributes. Its value is added to the mean negative log-likelihood."""

    def __init__(
        self, reader: Reader, budgets: np.ndarray, margin: float, is_wide: bool = False
    ) -> None:
        self.reader, self.budgets, self.worth = reader, budgets, 0.0
        self._centers: dict[int, float] = {}
        self.limits: list[Limit] = []
        for index, column in product(np.flatnonzero(np.isfinite(budgets)).tolist(), reader.columns):
            own = Comparisons(reader, reader.problem.terms[index], budgets[index], margin, is_wide)
            self.limits.append(Limit(reader, index, column, own))

    def observe(self, raw: np.ndarray) -> float:
        """Measure every comparison exactly, and return the worst excess, in budgets."""
        reader, reading = self.reader, self.reader.read(raw)
        second = reader.loss.derivatives(raw, reader.fit.target)[1] / reader.loss.multiple
        worth = (second * (raw - raw.mean(axis=1, keepdims=True)) ** 2).sum(axis=0)
        self.worth = max(self.worth, dot(reader.fit.shares, worth))
        for limit in self.limits:
            values, levels = reading.values[limit.column], limit.comparisons.levels
            limit.observe(values, reading.threshold, self.worth)
            center = reading.threshold
            if center is None:
                center = np.quantile(values[:: len(values) // 4096 + 1], 1 - levels.mean())
            self._centers[limit.column] = center
        self._smooth(raw, reading)
        for limit in self.limits:
            limit.align()
        return max((limit.excess.max() for limit in self.limits), default=-1.0)

    def tune(self, response: Response, memory: float = 0.0) -> None:
        """Follows `observe`. `memory` is the share of the last response that still counts."""
        for limit in self.limits:
            limit.tune(response(self._slopes({limit: limit.probe()})), memory)

    def follow(self, raw: np.ndarray, hessian: np.ndarray, rate: float, expected: Expected) -> None:
        """Observe and tune during training, which takes `rate` of each row's own Newton step."""

        def response(slopes: np.ndarray) -> float:
            sizes = np.abs(slopes)
            typical = (sizes * hessian).sum() / (sizes.sum() + 1e-300) + 1e-30
            return rate * slopes.shape[1] * (slopes**2).sum() / typical

        self.observe(raw)
        for limit in self.limits:  # smoothing takes time, so it waits until it is needed
            if limit.carriers is limit.comparisons.cells and limit.excess.max() > -0.1:
                limit.carriers = Cells(limit.carriers.terms, expected(limit.attribute))
        self.tune(response, memory=0.8)

    def inherit(self, wide: "Constraint", raw: np.ndarray) -> None:
        """Start from the multipliers with which training reached this output."""
        self.observe(raw)
        for limit, other in zip(self.limits, wide.limits, strict=True):
            limit.inherit(other)

    def __call__(
        self, raw: np.ndarray, pull: float = 1.0, keep: float = 0.0
    ) -> tuple[float, np.ndarray]:
        """Add `keep` of a step to the multipliers. Return the value and slopes `pull` beyond."""
        if raw is not self._raw:
            self._smooth(raw, self.reader.read(raw))
        value, all_pulls = 0.0, {}
        for limit in self.limits:
            violation = limit.violation()
            if keep:
                limit.multipliers = limit.pulls(violation, keep)
            all_pulls[limit] = pulls = limit.pulls(violation, pull)
            moved = (pulls - limit.multipliers) ** 2 / (2 * pull * limit.stiffness)
            value += float((pulls * violation - moved).sum())
        return value, self._slopes(all_pulls)

    def _smooth(self, raw: np.ndarray, reading: Reading) -> None:
        self._raw, self._reading, self._spreads = raw, reading, dict[int, Spread]()
        for limit in self.limits:
            column, pool = limit.column, limit.comparisons.pool
            values = reading.values[column]
            if column not in self._spreads and not self.reader.compares_means:
                self._spreads[column] = Spread(values, pool, self._centers[column])
            limit.smooth(values, self._spreads.get(column))

    def _slopes(self, all_pulls: dict[Limit, np.ndarray]) -> np.ndarray:
        slopes = np.zeros(self._reading.values.shape)
        for limit, pulls in all_pulls.items():
            limit.add_slopes(pulls, slopes[limit.column])
        for column in self._spreads.keys() & {limit.column for limit in all_pulls}:
            slopes[column] = self._spreads[column].back(slopes[column])
        return self._reading.back(slopes)


def dot(first: np.ndarray, second: np.ndarray) -> float:
    # The threads of BLAS would compete with LightGBM's, and change the rounding.
    return float(np.einsum("n,n->", first, second))
