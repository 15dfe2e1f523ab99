"""A group's own figures, and its gaps and impact ratio against the reference, with intervals."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from fairipm._core.warnings import held_warnings
from fairipm._data.make_terms import make_terms
from fairipm._data.people import by_person, count_people
from fairipm._data.strata import NO_STRATA
from fairipm._data.terms import Terms
from fairipm._measure.cdfs import Cuts, Panel, Sample
from fairipm._measure.comparison import Comparison
from fairipm._measure.distances import lp_norm, snapped
from fairipm._measure.statistics import (
    Estimate,
    GroupMeans,
    interval,
    typical_size,
    with_ends,
    with_unseen_row,
)
from fairipm.metrics._binomial import upper_limit
from fairipm.metrics._rates import (
    difference_interval,
    rate_intervals,
    ratio_interval,
    risk_at_each_cut,
    sizes_of_people,
)
from fairipm.metrics._resampling import Resampler, Resampling, critical_value

MISSING = "(missing)"
# If the groups are adjusted pair by pair, these figures come from each pair's own panel.
_OF_PAIR = {*with_ends("gap"), *with_ends("impact_ratio"), "selection_rate", "reference_rate"}
# The upper quantiles of Kuiper's statistic are under this many times those of the largest error.
_KUIPER_FACTOR = 1.5


class Cell(NamedTuple):
    """The rows of one group in one stratum."""

    group: int  # -1 for the rows whose group is missing
    label: Any
    size: float
    rows: np.ndarray
    shares: np.ndarray  # of those rows. They sum to 1, and are signed if the groups are estimated.
    people: np.ndarray | None = None  # of all the rows, if some have several

    @property
    def n_people(self) -> float:
        return count_people(self.rows, self.people, self.size)

    @property
    def is_estimated(self) -> bool:
        """Whether the cell has more rows than its size, because they only may be of its group."""
        return len(self.rows) > self.size

    def by_person(self, values: np.ndarray) -> np.ndarray:
        """Sum the values of this cell's rows by person."""
        return by_person(values, None if self.people is None else self.people[self.rows])

    def among(self, kept: np.ndarray | None) -> "Cell":
        """Return the cell of the flagged rows alone."""
        if kept is None:
            return self
        own = kept[self.rows]
        total = self.shares[own].sum()
        if not total > 0:
            return self._replace(size=0, rows=self.rows[:0], shares=self.shares[:0])
        size = self.size * total if self.is_estimated else own.sum()
        return self._replace(size=size, rows=self.rows[own], shares=self.shares[own] / total)


def cells_of(terms: Terms, stratum: int, rows: np.ndarray) -> Iterator[Cell]:
    """Yield each group that has some of a stratum's rows."""
    codes = terms.attribute.codes[rows]
    weights = np.ones(len(rows)) if terms.weights is None else terms.weights[rows]
    for group in np.flatnonzero(terms.size[stratum]).tolist():
        label = terms.attribute.labels[group]
        size = terms.size[stratum, group]
        mass = terms.mass[stratum, group] if terms.mass[stratum, group] > 0 else np.nan
        if terms.membership is None:
            own = codes == group
            yield Cell(group, label, int(size), rows[own], weights[own] / mass, terms.people)
        else:
            shares = weights * terms.membership[rows, group] / mass
            yield Cell(group, label, size, rows, shares, terms.people)
    is_missing = codes < 0
    if is_missing.any():
        shares = weights[is_missing] / weights[is_missing].sum()
        yield Cell(-1, MISSING, int(is_missing.sum()), rows[is_missing], shares, terms.people)


def overall_cells(comparison: Comparison) -> Iterator[tuple[Terms, Cell]]:
    """Yield each group whole, whatever the criterion's strata, the controls and `min_size`."""
    grouping = replace(comparison.encoded.grouping, min_size=0)
    encoded = comparison.encoded._replace(controls=None, grouping=grouping)
    with held_warnings():
        all_terms = make_terms(encoded, NO_STRATA, None, comparison.weights)
    rows = np.arange(len(comparison.values))
    for terms in all_terms:
        for cell in cells_of(terms, 0, rows):
            if cell.group >= 0:
                yield terms, cell


class CellDescriber:
    """Gives any cell's figures for one column of a comparison."""

    def __init__(self, comparison: Comparison, column: int, level: float) -> None:
        predictions = comparison.predictions
        label = column if len(comparison.column_names) > 1 else predictions.positive
        self._predictions = predictions
        self._values = comparison.values[:, column]
        self._level = level
        self._known = comparison.known
        self._cuts_scores = comparison.quantity != "Loss"
        self._scores = predictions.scores_of(label)
        self._truth = None
        if predictions.target is not None:
            self._truth = predictions.truth_of(label)
            self._typical_error = _typical_error(self._scores - self._truth, comparison)

    def __call__(self, cell: Cell, cut: Cuts | None) -> dict[str, float]:
        record = {"mean_score": cell.shares @ self._scores[cell.rows]}
        if cut is not None:
            is_selected = cut.selects(self._values[cell.rows])
            rate = np.clip(_rate(cell.shares, is_selected), 0, 1)
            record["selection_rate"] = rate
            record["n_selected"] = rate * cell.size if cell.is_estimated else is_selected.sum()
        return record | self._accuracy(cell.among(self._known), cut)

    def _accuracy(self, cell: Cell, cut: Cuts | None) -> dict[str, float]:
        """Return the figures that need a target, for a cell whose rows all have one."""
        if self._truth is None or not len(cell.rows):
            return {}
        scores = self._scores[cell.rows]
        truth = self._truth[cell.rows]
        shares = cell.shares
        record = {"mean_target": shares @ truth}
        if self._predictions.estimates_target:
            record |= self._calibration(scores - truth, cell).named("calibration_gap")
        if self._predictions.classes is None:
            return record | {"mae": shares @ np.abs(scores - truth)}
        if not self._predictions.hard:
            record["auc"] = _if_possible(auc(scores, truth, shares).value)

        if cut is not None and self._cuts_scores:
            predicted = self._values[cell.rows] > cut.low
        elif self._predictions.hard:
            predicted = scores > 0.5
        else:
            return record
        record["tpr"] = _if_possible(_rate(shares * truth, predicted))
        record["fpr"] = _if_possible(_rate(shares * ~truth, predicted))
        record["precision"] = _if_possible(_rate(shares * predicted, truth))
        return record

    def _calibration(self, errors: np.ndarray, cell: Cell) -> Estimate:
        """Return a cell's mean error, with its interval."""
        value = cell.shares @ errors
        unseen = typical_size(cell.by_person(cell.shares)) * self._typical_error
        influence = with_unseen_row(cell.by_person(cell.shares * (errors - value)), unseen)
        return interval(value, influence, (1 - self._level) / 2)


def _typical_error(errors: np.ndarray, comparison: Comparison) -> float:
    """Return the typical size of a person's centred mean error, over the rows with a target."""
    rows = slice(None) if comparison.known is None else comparison.known
    errors = errors[rows] - errors[rows].mean()
    people = comparison.encoded.people
    if people is not None:
        errors = by_person(errors, people[rows]) / np.bincount(people[rows]).clip(1)
    return typical_size(errors)


def _rate(shares: np.ndarray, event: np.ndarray) -> float:
    """Return the weighted share of the rows that have the event."""
    # Summing both sides makes a rate of none exactly 0, and a rate of all exactly 1.
    hits = shares @ event
    misses = shares @ ~event
    return hits / (hits + misses) if hits + misses > 0 else np.nan


def _if_possible(share: float) -> float:
    """Return the share, or NaN if it lies beyond 0 or 1 by more than rounding.

    Signed weights can give such a share, and clipping it would show it as certain.
    """
    return np.clip(share, 0, 1) if -1e-9 < share < 1 + 1e-9 else np.nan


class Accuracy(NamedTuple):
    value: float
    influence: np.ndarray  # each row's part in its sampling error


def auc(scores: np.ndarray, truth: np.ndarray, shares: np.ndarray) -> Accuracy:
    """Return the area under the ROC curve. Unlike `roc_auc_score`, this takes signed shares.

    A row's influence is its *placement* among the other class, as in DeLong's test.
    """
    positives = shares * truth
    negatives = shares * ~truth
    if not (positives.sum() > 0 and negatives.sum() > 0):
        return Accuracy(np.nan, np.zeros(len(scores)))
    positives = positives / positives.sum()
    negatives = negatives / negatives.sum()
    _, index = np.unique(scores, return_inverse=True)
    positives_at = np.bincount(index, positives)
    negatives_at = np.bincount(index, negatives)
    # A tie counts as half a win.
    beats = np.cumsum(negatives_at) - negatives_at / 2
    is_beaten = 1 - np.cumsum(positives_at) + positives_at / 2
    value = float(positives_at @ beats)
    influence = positives * (beats[index] - value) + negatives * (is_beaten[index] - value)
    return Accuracy(value, influence)


def most_favoured(panel: Panel, cut: Cuts | None, favorable: str) -> int:
    """Return the position of the group with the highest rate or, among equals, the best mean."""
    sign = 1 if favorable == "high" else -1
    means = [sign * sample.values @ np.diff(sample.cdf) for sample in panel.samples]
    keys = [means] if cut is None else [means, panel.rates(cut)]  # The last key sorts first.
    return int(np.lexsort(np.array(keys))[-1])


def contrasts(
    panel: Panel,
    cut: Cuts | None,
    among: Cuts | None,
    favorable: str,
    resampling: Resampling,
    favourite: int | None = None,
) -> dict[int, dict[str, Any]]:
    """Return the figures of each group that the panel compares, by its code.

    `cut` is the worst of the range `among`, and so is partly the unluckiest. `favourite` is the
    position of the most favoured group, if other panels have shown which that is.
    """
    if favourite is None:
        favourite = most_favoured(panel, cut, favorable)
    risk = 1 - resampling.confidence_level
    reference = panel.reference
    if reference is None:
        # The most favoured group in a sample is partly the luckiest, so allow for any being it.
        reference = favourite
        risk = risk / (len(panel.groups) - 1)
    is_decision = np.isin(panel.values, [0, 1]).all()
    margins = None if is_decision else _gap_margins(panel, reference, resampling)
    means = GroupMeans(panel, panel.values)
    ratio_risk = risk if among is None else risk_at_each_cut(panel, among, risk)

    result = {}
    for position, group in enumerate(panel.groups):
        pair = [position, reference]
        if position == reference:
            gap = Estimate(0.0, 0.0, 0.0)
            mean_gap = Estimate(0, 0, 0)
        else:
            margin = None if margins is None else margins[position]
            gap = _largest_gap(panel, pair, favorable, margin, risk)
            mean_gap = means.gap(position, reference, risk / 2)
        figures = {
            "reference": panel.label(reference),
            "is_reference": position == reference,
            "is_most_favoured": position == favourite,
            **Estimate(*snapped(np.clip(gap, -1.0, 1.0))).named("gap"),
            **mean_gap.named("mean_gap"),
            **_median_gap(panel, pair, risk).named("median_gap"),
            "relative_gap": mean_gap.value / (means.own[reference] or np.nan),
        }
        if cut is not None:
            ratio = _impact_ratio(panel, pair, cut, ratio_risk)
            figures |= Estimate(*snapped(np.array(ratio, dtype=float))).named("impact_ratio")
            figures |= _adjusted_rates(panel, pair, cut)
        result[int(group)] = figures
    return result


def _largest_gap(
    panel: Panel, pair: list[int], favorable: str, margin: float | None, risk: float
) -> Estimate:
    """Return a group's signed Kolmogorov gap to the reference, which is the second of the pair.

    `margin` is None if the values are decisions, whose rates have exact limits.
    """
    if margin is None:
        gap = difference_interval(*rate_intervals(panel, pair, Cuts(0.5, 0.5, favorable), risk))
    else:
        gap = _signed_gap(panel, pair, favorable, margin)
    if panel.is_unbalanced:
        return Estimate(np.nan, -1, 1)
    if panel.doubtful[pair].any():
        return Estimate(gap.value, -1, 1)
    return gap


def _impact_ratio(panel: Panel, pair: list[int], cut: Cuts, risk: float) -> Estimate:
    """Return a group's rate over that of the reference, which is the second of the pair."""
    group, reference = pair
    unknown = Estimate(np.nan, 0, np.inf)
    if panel.rates(cut, groups=[reference]).item() == 0:
        return unknown
    if group == reference:
        return Estimate(1, 1, 1)
    if panel.is_unbalanced or panel.impossible[pair].any() or not panel.terms.has_ratios:
        return unknown
    ratio = ratio_interval(*rate_intervals(panel, pair, cut, risk))
    if panel.doubtful[pair].any():
        return Estimate(ratio.value, 0, np.inf)
    return ratio


def _adjusted_rates(panel: Panel, pair: list[int], cut: Cuts) -> dict[str, float]:
    """Return the pair's rates if they are adjusted for controls, and so are not the cells' own."""
    if panel.terms.adjustment is None:
        return {}
    if panel.is_unbalanced:
        return {"selection_rate": np.nan, "reference_rate": np.nan}
    rate, reference_rate = panel.rates(cut, groups=pair)
    return {"selection_rate": float(rate), "reference_rate": float(reference_rate)}


def worst_pair(pairs: list[Panel], cuts: Cuts | None, by_gap: bool) -> tuple[Panel, Cuts | None]:
    """Of panels of two groups each, return the least equal one, and its worst cut-off."""

    def inequality(panel: Panel) -> float:
        if cuts is None:
            return float(np.abs(panel.gap(0, 1).height).max())
        cut = panel.worst_cut(cuts, by_gap)
        if by_gap:
            return float(np.ptp(panel.rates(cut)))
        return float(1 - np.nan_to_num(panel.ratios(cut, np.array([cut.low])), nan=1).min())

    panel = max(pairs, key=inequality)
    if cuts is None:
        return panel, None
    return panel, panel.worst_cut(cuts, by_gap)


def contrasts_by_pair(
    whole: Panel,
    pairs: list[Panel],
    worst: Panel,
    cut: Cuts | None,
    among: Cuts | None,
    favorable: str,
    resampling: Resampling,
) -> dict[int, dict[str, Any]]:
    """Take the means from the panel of all groups, and each group's rates from its own pair's.

    The last four arguments are as in `contrasts`.
    """
    labels = [whole.label(position) for position in range(len(whole.groups))]
    favourite = worst.label(most_favoured(worst, cut, favorable))
    reference = favourite if whole.reference is None else labels[whole.reference]
    result = contrasts(whole, cut, among, favorable, resampling, labels.index(favourite))
    by_label = {whole.terms.attribute.labels[group]: own for group, own in result.items()}
    # These figures stay NaN for a group that never meets the reference.
    for figures in result.values():
        figures |= dict.fromkeys(figures.keys() & _OF_PAIR, np.nan)
    if whole.reference is None:
        risk = (1 - resampling.confidence_level) / (len(labels) - 1)
        resampling = replace(resampling, confidence_level=1 - risk)
    # The worst pair comes last, so that the reference's own rate is the one in that pair.
    for panel in sorted(pairs, key=lambda each: each is worst):
        pair_labels = panel.terms.attribute.labels
        if reference not in pair_labels:
            continue
        found = contrasts(panel, cut, among, favorable, resampling, pair_labels.index(reference))
        for group, figures in found.items():
            of_pair = {name: figures[name] for name in figures.keys() & _OF_PAIR}
            by_label[pair_labels[group]] |= of_pair
    return result


def _median_gap(panel: Panel, pair: list[int], risk: float) -> Estimate:
    """Return the first group's median less the second's.

    Each median lies where its CDF is within noise of a half, which is Woodruff's interval.
    """
    if panel.terms.adjustment is not None:
        return Estimate(np.nan, np.nan, np.nan)
    if pair[0] == pair[1]:
        return Estimate(0, 0, 0)
    shares = panel.shares_of(pair)
    noises = np.linalg.norm(shares, axis=1)  # 1 / √n, at each group's effective size
    # The rows that estimated groups share add noise.
    inflation = max(np.linalg.norm(shares[0] - shares[1]) / np.hypot(*noises), 1)
    if panel.people is not None:
        middles = np.array([_quantiles(panel.samples[group], 0.5) for group in pair])
        noises = sizes_of_people(panel, pair, panel.values <= middles[:, None], risk) ** -0.5
    medians = []
    for group, noise in zip(pair, noises, strict=True):
        reach = (noise**2 - ndtri(risk / 2) * noise * inflation) / 2
        # Where the CDF is exactly a half, the median lies midway between two values.
        levels = 0.5 + np.array([-1e-10, 1e-10, -reach, reach])
        below, above, low, high = _quantiles(panel.samples[group], levels)
        medians.append(Estimate((below + above) / 2, low, high))
    gap = difference_interval(*medians)
    return Estimate(gap.value, -np.inf, np.inf) if panel.doubtful[pair].any() else gap


def _quantiles(sample: Sample, levels: Any) -> np.ndarray:
    """Return where the CDF first reaches each level, which is infinite beyond its range."""
    places = np.searchsorted(np.maximum.accumulate(sample.cdf), levels)
    return np.r_[-np.inf, sample.values, np.inf][places]


def _gap_margins(panel: Panel, reference: int, resampling: Resampling) -> np.ndarray:
    """Return the margin of each group's gap to the reference, whichever turned out to be that."""
    level = resampling.confidence_level
    resampler = Resampler(panel, [lp_norm(np.inf)], resampling.seed)
    gaps = [
        np.concatenate([resampler.values(cdfs) for cdfs in source])
        for source in resampler.sources(resampling.n_resamples)
    ]
    scaled = np.array(gaps)[..., 0] / panel.noise
    reach = resampler.binomial_reach(level).max(axis=1, initial=0)
    reach = np.maximum(reach, upper_limit(0, panel.effective_people, 1 - level))
    first, second = panel.pairs
    margins = np.zeros(len(panel.groups))
    for pair in np.flatnonzero((first == reference) | (second == reference)):
        group = first[pair] if second[pair] == reference else second[pair]
        largest = scaled[..., (first == group) | (second == group)].max(axis=-1)
        critical = critical_value(largest, level)
        margins[group] = max(critical * panel.noise[pair], np.hypot(reach[group], reach[reference]))
    return margins


def _signed_gap(panel: Panel, pair: list[int], favorable: str, margin: float) -> Estimate:
    """Return the largest gap between two CDFs, which is negative if the first group is behind.

    Where the CDFs cross and both gaps are about as large, the sign too is in doubt. To flip it, the
    range of the error must make up their difference, and that range is Kuiper's statistic.
    """
    height = panel.gap(*pair).height
    advantage = np.clip(-height if favorable == "high" else height, -1, 1)
    ahead = advantage.max(initial=0)
    behind = -advantage.min(initial=0)
    value = ahead if ahead >= behind else -behind
    if abs(ahead - behind) <= _KUIPER_FACTOR * margin:
        return Estimate(value, -behind - margin, ahead + margin)
    return Estimate(value, value - margin, value + margin)
