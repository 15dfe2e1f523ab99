"""A Lagrange multiplier for each cell and cut-off of one attribute. docs/method.md derives them.

At one cut-off, a budget holds if the rates of a stratum's cells lie in a band. What sticks out of
the nearest band is each cell's violation, so the cost does not grow with the number of pairs.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fairipm._core.warnings import held_warnings
from fairipm._data.strata import positive_class
from fairipm._measure.cdfs import NobodySelected
from fairipm._measure.comparison import compare_rows
from fairipm._measure.rule import METRICS, Rule
from fairipm._measure.statistics import unfairness
from fairipm._train.losses import REGRESSION_LOSSES, regression_loss
from fairipm._train.penalty import Cells, bin_scores
from fairipm._train.trees.context import TreeContext

# Shares of a Newton step that a round adds to the multipliers, and that it pulls with on top.
_INTEGRAL_GAIN, _PROPORTIONAL_GAIN = 0.08, 0.36
# In standard deviations of the scores: the most by which a multiplier may move its own group.
_MOST_SHIFT = 15.0
_FEW_ROWS = 100  # a smaller cell's gap is mostly noise, and may move the model much less
_LEAST_EXPLAINED = 0.01  # of the variance of membership, or a step would have no limit
_N_CUT_OFFS = 40  # over all the rows; a range of rates has its share of them
_N_CANDIDATES = 10  # places that each cut-off may take, of which it takes the worst
_REACH = 0.2  # of a cut-off's pull, in standard deviations of the values
_AIM = 0.96  # of the budget, since the model wavers around its aim
_CORRECTION = 0.2  # the share of a miss by which the aim moves in a round
_MOST_HASTE = 3.0


class Reading(NamedTuple):
    """One quantity that must be fair, on a scale on which a high value is favourable."""

    values: np.ndarray
    outputs: slice  # the raw outputs that move it
    slopes: np.ndarray | float  # in those outputs
    threshold: float | None = None


class Reader:
    def __init__(self, context: TreeContext, rule: Rule) -> None:
        self._context, self._loss = context, context.objective.loss
        self.rule = rule
        self._labels = rule.classes
        _check_metric(rule)
        self._method = rule.response_method
        if self._labels is None or (rule.needs.labels and self._method == "auto"):
            self._method = "predict"
        self._is_decision = self._labels is not None and self._method == "predict"
        self.compares_means = rule.metric == "mean" and not self._is_decision
        self.is_ratio = rule.metric == "ratio" or bool(rule.metric_params.get("relative"))
        self._check()
        encoded = context.problem.encoded
        self.averages_levels = encoded is not None and encoded.over_controls == "mean"
        self._positive = 1
        if self._labels is not None and (self.is_ratio or rule.pos_label is not None):
            self._positive = positive_class(self._labels, rule.pos_label)

    def _check(self) -> None:
        rule, n_classes = self.rule, len(self._labels or [])
        by_loss = rule.criterion == "risk_parity"
        refused = {
            "sensitive_columns or control_columns: pass the groups to fit": bool(rule.columns),
            "the decisions among over two classes: give the metric probabilities": (
                self._is_decision and n_classes > 2
            ),
            "the logits of over two classes: give the metric probabilities": (
                self._method == "decision_function" and n_classes > 2
            ),
            "risk parity of decisions or logits: give the metric probabilities": (
                by_loss and n_classes > 0 and self._method in ("predict", "decision_function")
            ),
            "another target_type or, under risk parity, another loss than the model's own": (
                (rule.target_type == "classification") != self._loss.bounded
                or (by_loss and not _is_own_loss(rule, self._context))
            ),
        }
        for what, is_used in refused.items():
            if is_used:
                raise ValueError(f"A budget on the estimator cannot train on {what}.")

    def readings(self, raw: np.ndarray) -> list[Reading]:
        """The scale is that of the raw output, unless the budget is on means."""
        if self.rule.criterion == "risk_parity":
            readings = [self._of_losses(raw)]
        elif self._labels is None:
            readings = [self._of_numbers(raw)]
        elif len(self._labels) == 2:
            readings = [self._of_two_classes(raw)]
        else:
            readings = self._of_many_classes(raw)
        if self.rule.metric != "ratio" or self.rule.favorable == "high":
            return readings
        return [
            Reading(-values, outputs, -slopes, None if threshold is None else -threshold)
            for values, outputs, slopes, threshold in readings
        ]

    @property
    def _threshold(self) -> float | None:
        return self.rule.threshold if self.rule.metric == "ratio" else None

    def _of_numbers(self, raw: np.ndarray) -> Reading:
        values, threshold = self._context.in_user_units(raw)[0], self._threshold
        if self._loss.link == "log" and self.compares_means:
            values = np.exp(values)
            return Reading(values, slice(1), values)
        if self._loss.link == "log" and threshold is not None:
            threshold = np.log(max(threshold, 1e-300))
        return Reading(values, slice(1), self._context.scale, threshold)

    def _of_two_classes(self, raw: np.ndarray) -> Reading:
        sign = 1.0 if self._positive == 1 else -1.0
        logits = sign * raw[0]
        if self._is_decision:
            return Reading(logits, slice(1), sign, 0.0)
        if self._method == "decision_function":
            return Reading(logits, slice(1), sign, self._threshold)
        return self._of_logits(logits, slice(1), sign)

    def _of_many_classes(self, raw: np.ndarray) -> list[Reading]:
        logits = special.logit(
            np.clip(special.softmax(raw.astype(float), axis=0), 1e-15, 1 - 1e-15)
        )
        classes = [self._positive] if self.rule.metric == "ratio" else range(len(raw))
        return [self._of_logits(logits[k], slice(k, k + 1), 1.0) for k in classes]

    def _of_logits(self, logits: np.ndarray, outputs: slice, sign: float) -> Reading:
        if self.compares_means:
            proba = special.expit(logits)
            return Reading(proba, outputs, sign * proba * (1 - proba))
        if self._threshold is None:
            return Reading(logits, outputs, sign)
        return Reading(
            logits, outputs, sign, special.logit(np.clip(self._threshold, 1e-15, 1 - 1e-15))
        )

    def _of_losses(self, raw: np.ndarray) -> Reading:
        context = self._context
        _, losses, first, _ = self._loss.expand(context.in_user_units(raw), context.problem.target)
        if self.compares_means:
            return Reading(losses, slice(None), first * context.scale)
        # Most losses are near 0, and their roots are spread more evenly.
        roots = np.sqrt(np.maximum(losses, 1e-12 * losses.mean()))
        threshold = None if self._threshold is None else np.sqrt(max(self._threshold, 0))
        return Reading(roots, slice(None), first * context.scale / (2 * roots), threshold)

    def unfairness(self, raw: np.ndarray) -> np.ndarray:
        """Return each attribute's exact value, or NaN if nobody is selected."""
        raw = self._context.in_user_units(raw)
        problem, rule = self._context.problem, self.rule
        assert problem.encoded is not None
        y_true, y_pred = problem.target, self._loss.predict(raw)
        if self._labels is not None:
            labels = np.array(self._labels)
            y_true = labels[problem.target]
            if self._is_decision:
                y_pred = labels[(raw[0] > 0).astype(int)]
            elif self._method == "decision_function":
                y_pred = np.column_stack([-raw[0], raw[0]])
        with held_warnings():
            try:
                comparison = compare_rows(y_true, y_pred, problem.encoded, problem.weights, rule)
                return unfairness(comparison)
            except NobodySelected:
                return np.full(len(problem.terms), np.nan)


def _check_metric(rule: Rule) -> None:
    if not rule.kind("A budget on the estimator").can_train:
        trainable = [name for name, metric in METRICS.items() if metric.can_train]
        raise ValueError(
            f"A budget on the estimator takes the metrics {trainable}; got "
            f"{rule.metric!r}. For another, give FairSearchCV the budget and the "
            "metric, and leave the estimator's max_unfairness at None."
        )


def _is_own_loss(rule: Rule, context: TreeContext) -> bool:
    loss = context.objective.loss
    if loss.bounded:
        return rule.loss in ("auto", "log_loss")
    name = "squared_error" if rule.loss == "auto" else rule.loss
    return name in REGRESSION_LOSSES and regression_loss(name, rule.power) == loss


class Band(NamedTuple):
    """Every rate must be at least `ratio` times the top of the band, less `width`."""

    ratio: float
    width: float
    has_ceiling: bool  # whether a group may be too far above a reference, too


class Response(NamedTuple):
    """The cells' rates, and how they answer a pull. Tables have the shape (cells, cut-offs)."""

    rates: np.ndarray
    densities: np.ndarray  # by how much a rate rises if the cell's values rise by 1
    overlaps: np.ndarray  # (cut-offs, cut-offs): how much of one's pull another feels
    spread: float  # of the values


class Multipliers:
    """A multiplier is in the units of the values, and is positive if its cell is held down."""

    def __init__(self, cells: Cells, n_cut_offs: int, learning_rate: float) -> None:
        self.cells, self._learning_rate = cells, learning_rate
        self.values = np.zeros((cells.size, n_cut_offs))
        terms = cells.terms.unadjusted or cells.terms
        mass = terms.mass[cells.stratum, cells.group]
        self.share = mass / cells.total(mass)[cells.family]
        level_share = (terms.level_mass / terms.level_mass.sum())[terms.level[cells.stratum]]
        total = len(terms.stratum) if terms.weights is None else terms.weights.sum()
        # The share of its level that a cell's stratum holds, which is below 1 for a true outcome.
        of_level = cells.total(mass)[cells.family] / (total * level_share)
        # A pull on the rows of one outcome is resisted by the others that look like them.
        mobility = self._measure_mobility() * of_level
        self._mobility = np.maximum(mobility, _LEAST_EXPLAINED / (self.share * level_share))
        # The fewer rows carry a pull, the more of it goes into memorising them.
        self._limit = _MOST_SHIFT * self.share * level_share * np.sqrt(of_level)
        self._limit *= np.minimum(terms.size[cells.stratum, cells.group] / _FEW_ROWS, 1) ** 2
        self.haste = 1.0  # a factor on the steps that are kept

    def _measure_mobility(self) -> np.ndarray:
        """Return how far a pull of 1 moves each cell, which is little if `X` hides the cell."""
        cells, terms = self.cells, self.cells.terms
        n_rows = len(terms.stratum)
        codes, mobility = np.zeros(n_rows, np.int32), np.zeros(cells.size)
        for group in np.unique(cells.group):
            is_own, carried = cells.group == group, np.zeros(n_rows)
            cells.add_slopes(self.centred(is_own[:, None] * 1.0), codes, carried)
            mobility[is_own] = cells.histograms(codes, 1, carried)[is_own, 0]
        return n_rows * mobility / (1 - self.share)

    def centred(self, table: np.ndarray) -> np.ndarray:
        """Remove the part of a pull that would move all of a stratum's rows alike."""
        return table - self.share[:, None] * self.cells.total(table)[self.cells.family]

    def excess(self, rates: np.ndarray, band: Band) -> np.ndarray:
        """Return by how much each stratum's rates are too far apart: (strata, ...)."""
        cells = self.cells
        if cells.reference is None:
            highest, lowest = cells.total(rates, np.maximum), cells.total(rates, np.minimum)
            return band.ratio * highest - band.width - lowest
        reference = rates[cells.reference]
        beyond = band.ratio * reference - band.width - rates
        if band.has_ceiling:
            beyond = np.maximum(beyond, rates - (2 - band.ratio) * reference - band.width)
        return cells.total(beyond, np.maximum)

    def update(self, response: Response, band: Band) -> np.ndarray:
        """Move the multipliers, and return what to pull with in this round."""
        cells, rates = self.cells, response.rates
        is_active = (self.excess(rates, band) > 0) | (cells.total(np.abs(self.values)) > 0)
        crowding = np.maximum(is_active @ response.overlaps, 1)[cells.family]
        effect = response.densities * self._mobility[:, None] * crowding
        limit = response.spread * self._limit[:, None] / crowding

        def stepped(share: float) -> np.ndarray:
            per_rate = share / (self._learning_rate * effect)
            unheld = rates + self.values / per_rate
            return self._bounded(per_rate * (unheld - self._nearest(unheld, per_rate, band)), limit)

        self.values = stepped(self.haste * _INTEGRAL_GAIN)
        return self.centred(stepped(_PROPORTIONAL_GAIN))

    def _bounded(self, values: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """Where one side of a comparison reaches its limit, the other eases off as much."""
        if (np.abs(values) <= limit).all():
            return values
        total, family = self.cells.total, self.cells.family
        sides = np.maximum(values, 0), np.maximum(-values, 0)
        down, up = (np.minimum(side, limit) for side in sides)
        of_down, of_up = (
            (total(clipped) + 1e-300) / (total(side) + 1e-300)
            for clipped, side in zip((down, up), sides, strict=True)
        )
        kept = np.minimum(of_down, of_up)
        return down * (kept / of_down)[family] - up * (kept / of_up)[family]

    def _nearest(self, rates: np.ndarray, weights: np.ndarray, band: Band) -> np.ndarray:
        """Return the nearest rates that lie in a band, by Newton's method on the band's place."""
        cells = self.cells
        low_slope, low = np.full((cells.size, 1), band.ratio), np.full((cells.size, 1), -band.width)
        high_slope, high = np.ones((cells.size, 1)), np.zeros((cells.size, 1))
        if cells.reference is None:  # the place is the band's top
            highest, lowest = cells.total(rates, np.maximum), cells.total(rates, np.minimum)
            place = (highest + (lowest + band.width) / band.ratio) / 2
        else:  # the place is the reference's rate
            own = np.unique(cells.reference)
            high_slope += 1 - band.ratio
            high += band.width if band.has_ceiling else 1e30
            low_slope[own], high_slope[own], low[own], high[own], place = 1, 1, 0, 0, rates[own]

        def edges(place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return low_slope * place[cells.family] + low, high_slope * place[cells.family] + high

        for _ in range(4):
            floor, ceiling = edges(place)
            slopes = low_slope * (rates <= floor) + high_slope * (rates > ceiling)
            beyond = rates - np.minimum(np.maximum(rates, floor), ceiling)
            curvature = cells.total(weights * slopes**2)
            place = place + cells.total(weights * slopes * beyond) / np.maximum(curvature, 1e-300)
        floor, ceiling = edges(place)
        return np.minimum(np.maximum(rates, floor), ceiling)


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
        reader: Reader,
        cells: Cells,
        budget: float,
        learning_rate: float,
        at_threshold: bool,
        n_rounds: int,
    ) -> None:
        self._reader, self._budget, self.cells = reader, budget, cells
        self._allowed = _AIM * budget
        self._rounds_left, self._last_rounds = n_rounds, 0.4 * n_rounds
        self.levels = np.zeros((1, 1))  # each cut-off's candidates, as shares selected
        if not (reader.compares_means or at_threshold):
            low, high = reader.rule.rate_range if reader.is_ratio else (0, 1)
            n_cut_offs = max(round(_N_CUT_OFFS * (high - low)), 1)
            self.levels = np.linspace(low, high, n_cut_offs * _N_CANDIDATES).reshape(n_cut_offs, -1)
        self.multipliers = Multipliers(cells, len(self.levels), learning_rate)
        self.unfairness = np.inf
        self.selected = np.full(len(self.levels), np.nan)  # the share of all rows, at each cut-off

    @property
    def _band(self) -> Band:
        has_ceiling = self._reader.rule.metric != "ratio"
        if self._reader.is_ratio:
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
            cuts = _cuts_at(
                histogram.mass if self._reader.is_ratio else strata @ pooled, self.levels
            )
        rates = _selected(shares)[:, cuts]
        if self._reader.is_ratio:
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
        by_stratum = (gaps / np.maximum(base, 1e-300) if self._reader.is_ratio else gaps).max(
            axis=1
        )
        self.unfairness = by_stratum.max()
        if self._reader.averages_levels:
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
        if self._rounds_left < self._last_rounds or self._reader.averages_levels:
            most = max(worst, aim) if self._reader.averages_levels else aim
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
