"""A rule as an augmented Lagrangian: a smooth function of the raw output, with multipliers.

Each comparison is a difference of two smoothed rates, or of two means, plus a shift. `observe` sets
the shifts so that the smoothed comparisons agree with the exact ones. docs/method.md has the rest.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse, special

from fairipm._train.margins import Comparisons
from fairipm._train.penalty import Cells
from fairipm._train.reading import Back, Reader

# Standardised values are squeezed into this grid, so that a long tail cannot leave it.
_EDGE, _N_POINTS = 4.0, 129
_GRID, _STEP = np.linspace(-_EDGE, _EDGE, _N_POINTS, retstep=True)
# How far each point is above each cut-off. Student's long tails let a pull reach distant rows,
# without which it would press ever harder on the few beside the cut-off.
_ABOVE = special.stdtr(2, (_GRID[:, None] - _GRID) / 0.14)
_HIGHEST_PRICE = 10.0  # of closing a gap of 1, in units of twice the loss that the model saves

# Says by how much one step of training would lower a function that has these slopes.
Response = Callable[[np.ndarray], float]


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
        self._center = threshold
        if threshold is None and not self._reader.compares_means:
            self._center = np.quantile(values[:: len(values) // 4096 + 1], 1 - own.levels.mean())
        self._shift = self.excess * self.room - self._pairs @ self._smoothed(values)[0]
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

    def violation(self, values: np.ndarray) -> tuple[np.ndarray, Back]:
        table, back = self._smoothed(values)
        shift = self._shift + self.caution * self.room
        return self._pairs @ table + shift, lambda pulls: back(self._totals @ pulls)

    def pulls(self, violation: np.ndarray, share: float) -> np.ndarray:
        """Return the multipliers after a share of a step."""
        return np.clip(self.multipliers + share * self.stiffness * violation, 0, self.highest)

    def tune(self, values: np.ndarray, response: Response, memory: float) -> None:
        """Size the multipliers' step so that it would about remove a violation."""
        error = self.gaps.error
        error = np.maximum(error, 0.3 * error.max(axis=1, keepdims=True))
        error = np.maximum(error, 1e-3 * self.room.max())
        is_active = (self.excess >= min(self.excess.max(), 0)) | (self.multipliers > 0)
        # A pair that is pulled both ways would seem to have no effect.
        is_active &= self.gaps.gap >= min(self.gaps.gap[is_active].max(), 0)
        now = response(self.violation(values)[1](is_active / error)) / is_active.sum()
        self._response = max(now, memory * self._response, 1e-30)
        self.stiffness = 1 / (self._response * error**2)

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

    def _smoothed(self, values: np.ndarray) -> tuple[np.ndarray, Back]:
        if not self._reader.compares_means:
            return self._rates(values)

        def back(table: np.ndarray) -> np.ndarray:
            slopes = np.zeros(len(values))
            self.carriers.add_slopes(table, np.zeros(len(values), np.int32), slopes)
            return slopes

        return self.carriers.means(values), back

    def _rates(self, values: np.ndarray) -> tuple[np.ndarray, Back]:
        """The cut-offs and their width move with the values, or stretching those would pay."""
        own, is_fixed = self.comparisons, self._reader.has_threshold
        deviations = values - dot(own.pool, values)
        signs = np.copysign(1.25 * own.pool, deviations)
        spread = max(dot(signs, deviations), 1e-12)  # a standard deviation, less moved by outliers
        standard = (values - self._center) / spread
        squeeze = 1 / (1 + np.abs(standard) / _EDGE)
        position = (standard * squeeze + _EDGE) / _STEP
        codes = np.minimum(position.astype(np.int32), _N_POINTS - 2)
        beyond = position - codes
        shares = own.cells.histograms(codes, _N_POINTS)
        shares -= np.diff(own.cells.histograms(codes, _N_POINTS, beyond), prepend=0)
        # The outer segments are pulled at their outer ends, so that no rows gather just inside.
        levels = np.linspace(own.levels.min(), own.levels.max(), len(own.levels))
        places = (_EDGE - levels) / _STEP
        if not is_fixed:
            pooled = np.bincount(codes, own.pool, _N_POINTS)
            pooled -= np.diff(np.bincount(codes, own.pool * beyond, _N_POINTS), prepend=0)
            if len(levels) == 1 or not own.levels.min():
                levels = own.levels.mean(axis=1)
            places = np.interp(-levels, -(pooled @ _ABOVE), np.arange(_N_POINTS))
        below = np.minimum(places.astype(int), _N_POINTS - 2)
        moving = _ABOVE[:, below + 1] - _ABOVE[:, below]
        above = _ABOVE[:, below] + (places - below) * moving

        def back(table: np.ndarray) -> np.ndarray:
            slopes, steps = np.zeros(len(values)), np.diff(above.T) / (_STEP * spread)
            if not table.any():
                return slopes
            self.carriers.add_slopes(table @ steps, codes, slopes)
            if not is_fixed:
                held = (table * (shares @ moving)).sum(axis=0) / (pooled @ moving)
                slopes -= own.pool * (held @ steps)[codes]
            slopes *= squeeze**2
            return slopes - dot(slopes, standard) * (signs - own.pool * signs.sum())

        return shares @ above, back


class Constraint:
    """The budgets of all attributes. Its value is added to the mean negative log-likelihood."""

    def __init__(
        self, reader: Reader, budgets: np.ndarray, margin: float, is_wide: bool = False
    ) -> None:
        self.reader, self.budgets, self.worth = reader, budgets, 0.0
        self.limits = [
            Limit(
                reader, index, column, Comparisons(reader, terms, budgets[index], margin, is_wide)
            )
            for index, terms in enumerate(reader.problem.terms)
            for column in reader.columns
            if np.isfinite(budgets[index])
        ]

    def observe(self, raw: np.ndarray) -> float:
        """Measure every comparison exactly, and return the worst excess, in budgets."""
        reader, (values, _, threshold) = self.reader, self.reader.read(raw)
        second = reader.loss.derivatives(raw, reader.fit.target)[1] / reader.loss.multiple
        worth = (second * (raw - raw.mean(axis=1, keepdims=True)) ** 2).sum(axis=0)
        self.worth = max(self.worth, dot(reader.fit.shares, worth))
        for limit in self.limits:
            limit.observe(values[limit.column], threshold, self.worth)
        return max((limit.excess.max() for limit in self.limits), default=-1.0)

    def tune(self, raw: np.ndarray, response: Response, memory: float = 0.0) -> None:
        """`memory` is the share of the last response that still counts."""
        values, back, _ = self.reader.read(raw)

        def of_column(column: int, slopes: np.ndarray) -> float:
            return response(back((np.arange(len(values)) == column)[:, None] * slopes))

        for limit in self.limits:
            limit.tune(values[limit.column], partial(of_column, limit.column), memory)

    def follow(
        self,
        raw: np.ndarray,
        hessian: np.ndarray,
        rate: float,
        expected: Callable[[int], np.ndarray | None],
    ) -> None:
        """Observe and tune during training, which takes `rate` of each row's own Newton step.

        `expected` gives an attribute's smoothed memberships, which then carry its slopes.
        """

        def response(slopes: np.ndarray) -> float:
            sizes = np.abs(slopes)
            typical = (sizes * hessian).sum() / (sizes.sum() + 1e-300) + 1e-30
            return rate * slopes.shape[1] * (slopes**2).sum() / typical

        self.observe(raw)
        for limit in self.limits:  # smoothing takes time, so it waits until it is needed
            if limit.carriers is limit.comparisons.cells and limit.excess.max() > -0.1:
                limit.carriers = Cells(limit.carriers.terms, expected(limit.attribute))
        self.tune(raw, response, memory=0.8)

    def inherit(self, wide: "Constraint", raw: np.ndarray) -> None:
        """Start from the multipliers with which training reached this output."""
        self.observe(raw)
        for limit, other in zip(self.limits, wide.limits, strict=True):
            limit.inherit(other)

    def __call__(
        self, raw: np.ndarray, pull: float = 1.0, keep: float = 0.0
    ) -> tuple[float, np.ndarray]:
        """Add `keep` of a step to the multipliers. Return the value and slopes `pull` beyond."""
        values, back, _ = self.reader.read(raw)
        value, slopes = 0.0, np.zeros(values.shape)
        for limit in self.limits:
            violation, back_to_values = limit.violation(values[limit.column])
            if keep:
                limit.multipliers = limit.pulls(violation, keep)
            pulls = limit.pulls(violation, pull)
            moved = (pulls - limit.multipliers) ** 2 / (2 * pull * limit.stiffness)
            value += float((pulls * violation - moved).sum())
            slopes[limit.column] += back_to_values(pulls)
        return value, back(slopes)


def dot(first: np.ndarray, second: np.ndarray) -> float:
    # The threads of BLAS would compete with LightGBM's, and change the rounding.
    return float(np.einsum("n,n->", first, second))
