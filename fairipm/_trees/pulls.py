"""Measure a budget's violations on binned values, and turn the multipliers into rows' gradients."""

import numpy as np

from fairipm._objective.bins import bin_scores
from fairipm._objective.cells import Cells
from fairipm._trees.multipliers import Band, Multipliers, Response
from fairipm._trees.rule import Reading, Rule

_N_CUT_OFFS = 40  # over all the rows; a range of rates has its share of them
_N_CANDIDATES = 10  # places that each cut-off may take, of which it takes the worst
_REACH = 0.2  # of a cut-off's pull, in standard deviations of the values
_AIM = 0.96  # of the budget, since the model wavers around its aim
_CORRECTION = 0.2  # the share of a miss by which the aim moves in a round
_MOST_HASTE = 3.0


class Histogram:
    """One reading in one round, as all attributes see it. A *cut* `b` selects bins `b` and up."""

    def __init__(
        self, reading: Reading, hessian: np.ndarray, weights: np.ndarray | None, n_bins: int
    ) -> None:
        self.codes, self.centers = bin_scores(reading.values, n_bins)
        self.cut = None
        if reading.threshold is not None:  # which must not lie inside a bin
            self.cut = int(np.clip(np.searchsorted(self.centers, reading.threshold), 1, n_bins - 1))
            is_high = reading.values >= reading.threshold
            above, below = np.maximum(self.codes, self.cut), np.minimum(self.codes, self.cut - 1)
            self.codes = np.where(is_high, above, below)
        keys = self.codes.astype(np.intp)
        mass = np.bincount(keys, weights, n_bins)
        self.mass = mass / mass.sum()
        own = hessian[reading.outputs]
        self.hessians = np.bincount(keys, own[0] if len(own) == 1 else own.sum(axis=0), n_bins)
        if np.ndim(reading.slopes) == 0:
            self.sensitivities = mass * reading.slopes**2
        else:
            squares = np.atleast_2d(reading.slopes**2).sum(axis=0)
            self.sensitivities = np.bincount(
                keys, squares * (1 if weights is None else weights), n_bins
            )


class Pull:
    """Holds one attribute to its budget on one reading."""

    def __init__(
        self,
        rule: Rule,
        cells: Cells,
        budget: float,
        learning_rate: float,
        at_threshold: bool,
        n_rounds: int,
    ) -> None:
        self._rule, self._budget, self.cells = rule, budget, cells
        self._allowed = _AIM * budget
        self._rounds_left, self._last_rounds = n_rounds, 0.4 * n_rounds
        self.levels = np.zeros((1, 1))  # each cut-off's candidates, as shares selected
        if not (rule.compares_means or at_threshold):
            low, high = rule.specification.decision.rate_range if rule.is_ratio else (0, 1)
            n_cut_offs = max(round(_N_CUT_OFFS * (high - low)), 1)
            self.levels = np.linspace(low, high, n_cut_offs * _N_CANDIDATES).reshape(n_cut_offs, -1)
        self.multipliers = Multipliers(cells, len(self.levels), learning_rate)
        self.unfairness = np.inf
        self.selected = np.full(len(self.levels), np.nan)  # the share of all rows, at each cut-off

    @property
    def _band(self) -> Band:
        has_ceiling = self._rule.specification.metric != "ratio"
        if self._rule.is_ratio:
            return Band(max(1 - self._allowed, 1e-6), 0.0, has_ceiling)
        return Band(1.0, self._allowed, has_ceiling)

    def add(
        self, reading: Reading, histogram: Histogram | None, hessian: np.ndarray, pulls: np.ndarray
    ) -> None:
        """Update the multipliers, and add to each row the slope of the constraints in its value."""
        if histogram is None:
            codes = np.zeros(len(pulls), np.int32)
            witness = self._on_means(reading, hessian)
        else:
            codes, witness = histogram.codes, self._on_rates(histogram)
        if witness.any():
            self.cells.add_slopes(witness * len(pulls), codes, pulls)

    def _on_means(self, reading: Reading, hessian: np.ndarray) -> np.ndarray:
        means = self.cells.histograms(np.zeros(len(reading.values), np.int32), 1, reading.values)
        self._observe(means)
        response = Response(means, np.ones(means.shape), np.ones((1, 1)), reading.values.std())
        squares = np.broadcast_to(reading.slopes**2, hessian[reading.outputs].shape)
        stiffness = hessian[reading.outputs].sum() / squares.sum()
        return self.multipliers.update(response, self._band) * stiffness

    def _on_rates(self, histogram: Histogram) -> np.ndarray:
        cells, centers = self.cells, histogram.centers
        shares = cells.histograms(histogram.codes, len(centers))
        pooled = cells.total(shares * self.multipliers.share[:, None]).clip(0)
        strata = cells.terms.share[np.unique(cells.stratum)]
        if histogram.cut is not None:
            cuts = np.array([[histogram.cut]])
        else:  # a selection rate counts all rows; a Kolmogorov gap can lie among any compared rows
            cuts = _cuts_at(histogram.mass if self._rule.is_ratio else strata @ pooled, self.levels)
        rates = _selected(shares)[:, cuts]
        if self._rule.is_ratio:
            rates = rates.clip(0, 1)
        self._observe(rates.reshape(cells.size, -1))
        worst = self.multipliers.excess(rates, self._band).argmax(axis=-1)
        rates = np.take_along_axis(rates, worst[cells.family, :, None], axis=-1)[..., 0]

        middle = cuts[:, cuts.shape[1] // 2]
        self.selected = _selected(histogram.mass)[middle]
        deviations = np.abs(centers - (pooled @ centers)[:, None])
        spread = 1.25 * strata @ (pooled * deviations).sum(axis=1)
        if not spread > 0:
            return np.zeros(shares.shape)
        reach = _REACH * spread
        # A pull that stopped at the edge of a range would leave the rows just beyond it unmoved.
        bells = np.exp(-0.5 * ((centers - centers[middle, None]) / reach) ** 2)
        densities = (shares.clip(0) + pooled[cells.family]) @ bells.T / (2 * 2.5 * reach)
        response = Response(rates, np.maximum(densities, 0.02 / spread), bells[:, middle], spread)
        stiffness = bells @ histogram.hessians / np.maximum(bells @ histogram.sensitivities, 1e-300)
        return (self.multipliers.update(response, self._band) * stiffness) @ bells

    def _observe(self, rates: np.ndarray) -> None:
        """Record the metric, as these rates or means give it."""
        cells, terms = self.cells, self.cells.terms
        if cells.reference is None:
            base = cells.total(rates, np.maximum)
            gaps = base - cells.total(rates, np.minimum)
        else:
            base, gaps = rates[np.unique(cells.reference)], rates[cells.reference] - rates
            gaps = cells.total(np.abs(gaps) if self._band.has_ceiling else gaps, np.maximum)
        by_stratum = (gaps / np.maximum(base, 1e-300) if self._rule.is_ratio else gaps).max(axis=1)
        self.unfairness = by_stratum.max()
        if self._rule.averages_levels:
            level = terms.level[np.unique(cells.stratum)]
            levels, starts = np.unique(level, return_index=True)
            worst = np.maximum.reduceat(by_stratum, starts)
            self.unfairness = np.average(worst, weights=terms.level_mass[levels])
        self._steer(by_stratum.max())

    def _steer(self, worst: float) -> None:
        """Hurry the multipliers while the budget is missed, and correct what they aim at."""
        aim, multipliers = _AIM * self._budget, self.multipliers
        haste = multipliers.haste * (1.1 if self.unfairness > self._budget else 1 / 1.1)
        multipliers.haste = min(max(haste, 1), _MOST_HASTE)
        # Neighbouring cut-offs settle their shares slowly, so late in training all are tightened.
        # Under a mean over levels, they share an allowance that moves until the mean is met.
        self._rounds_left -= 1
        if self._rounds_left < self._last_rounds or self._rule.averages_levels:
            most = max(worst, aim) if self._rule.averages_levels else aim
            allowed = self._allowed + _CORRECTION * (aim - self.unfairness)
            self._allowed = min(max(allowed, 0.75 * aim), most)


def _selected(shares: np.ndarray) -> np.ndarray:
    """Return the share that each cut selects, along the last axis."""
    return shares[..., ::-1].cumsum(axis=-1)[..., ::-1]


def _cuts_at(mass: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the strictest cut that selects at least each share."""
    from_top = mass[::-1].cumsum()
    found = np.searchsorted(from_top, np.maximum(levels * (1 - 1e-9), 1e-12) * from_top[-1])
    return len(mass) - 1 - found
