"""A group's own figures, and its gaps and impact ratio against the reference, with intervals."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import ndtr, ndtri, stdtrit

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
from fairipm.metrics._bounds import lower_limit, upper_limit, weighted_upper_limit
from fairipm.metrics._resampling import Resampler, Resampling, critical_value

MISSING = "(missing)"
_OF_PAIR = {*with_ends("gap"), *with_ends("impact_ratio"), "selection_rate", "reference_rate"}


class Cell(NamedTuple):
    group: int  # -1 for the rows whose group is missing
    label: Any
    size: float
    rows: np.ndarray
    shares: np.ndarray  # of those rows. They sum to 1, and are signed if the groups are estimated.
    people: np.ndarray | None = None  # of all the rows, if some have several

    @property
    def n_people(self) -> float:
        return count_people(self.rows, self.people, self.size)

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
        size = self.size * total if len(self.rows) > self.size else own.sum()
        return self._replace(size=size, rows=self.rows[own], shares=self.shares[own] / total)


def cells_of(terms: Terms, stratum: int, rows: np.ndarray) -> Iterator[Cell]:
    """Yield each group that has some of a stratum's rows."""
    codes = terms.attribute.codes[rows]
    weights = np.ones(len(rows)) if terms.weights is None else terms.weights[rows]
    for group in np.flatnonzero(terms.size[stratum]).tolist():
        label, size = terms.attribute.labels[group], terms.size[stratum, group]
        mass = terms.mass[stratum, group] if terms.mass[stratum, group] > 0 else np.nan
        if terms.membership is None:
            own = codes == group
            yield Cell(group, label, int(size), rows[own], weights[own] / mass, terms.people)
        else:
            shares = weights * terms.membership[rows, group] / mass
            yield Cell(group, label, size, rows, shares, terms.people)
    if (own := codes < 0).any():
        shares = weights[own] / weights[own].sum()
        yield Cell(-1, MISSING, int(own.sum()), rows[own], shares, terms.people)


def overall_cells(comparison: Comparison) -> Iterator[tuple[Terms, Cell]]:
    """Yield each group whole, whatever the criterion's strata, the controls and `min_size`."""
    encoded, rows = comparison.encoded, np.arange(len(comparison.values))
    encoded = encoded._replace(controls=None, grouping=replace(encoded.grouping, min_size=0))
    with held_warnings():
        all_terms = make_terms(encoded, NO_STRATA, None, comparison.weights)
    for terms in all_terms:
        yield from ((terms, cell) for cell in cells_of(terms, 0, rows) if cell.group >= 0)


class CellDescriber:
    """Gives any cell's figures for one column of a comparison."""

    def __init__(self, comparison: Comparison, column: int, level: float) -> None:
        self._predictions = predictions = comparison.predictions
        self._values, self._level = comparison.values[:, column], level
        self._known = comparison.known
        self._cuts_scores = comparison.quantity != "Loss"
        label = column if len(comparison.column_names) > 1 else predictions.positive
        self._scores, self._truth = predictions.scores_of(label), None
        if predictions.target is not None:
            self._truth = predictions.truth_of(label)
            errors = self._scores - self._truth
            rows = slice(None) if self._known is None else self._known
            errors, people = errors[rows] - errors[rows].mean(), comparison.encoded.people
            if people is not None:
                errors = by_person(errors, people[rows]) / np.bincount(people[rows]).clip(1)
            self._typical_error = typical_size(errors)

    def __call__(self, cell: Cell, cut: Cuts | None) -> dict[str, float]:
        record = {"mean_score": cell.shares @ self._scores[cell.rows]}
        if cut is not None:
            is_selected = cut.selects(self._values[cell.rows])
            record["selection_rate"] = rate = np.clip(_rate(cell.shares, is_selected), 0, 1)
            is_estimated = len(cell.rows) > cell.size
            record["n_selected"] = rate * cell.size if is_estimated else is_selected.sum()
        cell = cell.among(self._known)
        if self._truth is None or not len(cell.rows):
            return record
        scores, truth, shares = self._scores[cell.rows], self._truth[cell.rows], cell.shares
        hard = self._predictions.hard
        predicted = scores > 0.5 if hard else None
        if cut is not None and self._cuts_scores:
            predicted = self._values[cell.rows] > cut.low
        record["mean_target"] = shares @ truth
        if self._predictions.estimates_target:
            record |= self._calibration(scores - truth, cell).named("calibration_gap")
        if self._predictions.classes is None:
            return record | {"mae": shares @ np.abs(scores - truth)}
        if not hard:
            record["auc"] = _if_possible(auc(scores, truth, shares).value)
        if predicted is not None:
            record["tpr"] = _if_possible(_rate(shares * truth, predicted))
            record["fpr"] = _if_possible(_rate(shares * ~truth, predicted))
            record["precision"] = _if_possible(_rate(shares * predicted, truth))
        return record

    def _calibration(self, errors: np.ndarray, cell: Cell) -> Estimate:
        value = cell.shares @ errors
        unseen = typical_size(cell.by_person(cell.shares)) * self._typical_error
        influence = with_unseen_row(cell.by_person(cell.shares * (errors - value)), unseen)
        return interval(value, influence, (1 - self._level) / 2)


def _rate(shares: np.ndarray, event: np.ndarray) -> float:
    hits, misses = shares @ event, shares @ ~event  # so that none is exactly 0, and all exactly 1
    return hits / (hits + misses) if hits + misses > 0 else np.nan


def _if_possible(share: float) -> float:
    """Signed weights can give a share beyond 0 or 1, which to clip would be to show as certain."""
    return np.clip(share, 0, 1) if -1e-9 < share < 1 + 1e-9 else np.nan


class Accuracy(NamedTuple):
    value: float
    influence: np.ndarray  # each row's part in its sampling error


def auc(scores: np.ndarray, truth: np.ndarray, shares: np.ndarray) -> Accuracy:
    """Unlike `roc_auc_score`, this takes the signed shares of estimated groups.

    A row's influence is its *placement* among the other class, as in DeLong's test.
    """
    positives, negatives = shares * truth, shares * ~truth
    if not (positives.sum() > 0 and negatives.sum() > 0):
        return Accuracy(np.nan, np.zeros(len(scores)))
    positives, negatives = positives / positives.sum(), negatives / negatives.sum()
    index = np.unique(scores, return_inverse=True)[1]
    ahead, behind = np.bincount(index, positives), np.bincount(index, negatives)
    beats, is_beaten = np.cumsum(behind) - behind / 2, 1 - np.cumsum(ahead) + ahead / 2
    value = float(ahead @ beats)
    influence = positives * (beats[index] - value) + negatives * (is_beaten[index] - value)
    return Accuracy(value, influence)


def most_favoured(panel: Panel, cut: Cuts | None, favorable: str) -> int:
    """Return the position of the group with the highest rate or, among equals, the best mean."""
    sign = 1 if favorable == "high" else -1
    means = [sign * sample.values @ np.diff(sample.cdf) for sample in panel.samples]
    return int(np.lexsort(np.array([means] if cut is None else [means, panel.rates(cut)]))[-1])


def contrasts(
    panel: Panel,
    cut: Cuts | None,
    among: Cuts | None,
    favorable: str,
    resampling: Resampling,
    chosen: int | None = None,
) -> dict[int, dict[str, Any]]:
    """Return the figures of each group that the panel compares, by its code.

    `cut` is the worst of the range `among`, and so is partly the unluckiest. `chosen` is the
    position of the most favoured group, if other panels have shown which that is.
    """
    reference, risk = panel.reference, 1 - resampling.confidence_level
    favourite = most_favoured(panel, cut, favorable) if chosen is None else chosen
    if reference is None:
        # The most favoured group in a sample is partly the luckiest, so allow for any being it.
        reference, risk = favourite, risk / (len(panel.groups) - 1)
    is_decision = np.isin(panel.values, [0, 1]).all()
    margins = None if is_decision else _gap_margins(panel, reference, resampling)
    means, sign = GroupMeans(panel, panel.values), 1 if favorable == "high" else -1
    ratio_risk = risk if among is None else risk_at_each_cut(panel, among, risk)

    result = {}
    for position, group in enumerate(panel.groups):
        pair = [position, reference]
        gap, mean_gap, ratio = Estimate(0, 0, 0), Estimate(0, 0, 0), Estimate(1, 1, 1)
        if position != reference:
            if margins is None:
                gap = _difference(*rate_limits(panel, pair, Cuts(0.5, 0.5, favorable), risk))
            else:
                gap = _signed_gap(panel, pair, sign, margins[position])
            mean_gap = means.gap(position, reference, risk / 2)
            if cut is not None:
                ratio = ratio_limits(*rate_limits(panel, pair, cut, ratio_risk))
            if panel.doubtful[pair].any():
                gap, ratio = Estimate(gap.value, -1, 1), Estimate(ratio.value, 0, np.inf)
            if panel.is_unbalanced:
                gap, ratio = gap._replace(value=np.nan), ratio._replace(value=np.nan)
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
            rates = panel.rates(cut, groups=pair)
            has_no_ratio = panel.impossible[pair].any() or not panel.terms.has_ratios
            if not rates[1] or (position != reference and has_no_ratio):
                ratio = Estimate(np.nan, 0, np.inf)
            figures |= Estimate(*snapped(np.array(ratio, dtype=float))).named("impact_ratio")
            if panel.terms.adjustment is not None:
                figures["selection_rate"] = np.nan if panel.is_unbalanced else float(rates[0])
                figures["reference_rate"] = np.nan if panel.is_unbalanced else float(rates[1])
        result[int(group)] = figures
    return result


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
    return panel, cuts and panel.worst_cut(cuts, by_gap)


def contrasts_by_pair(
    whole: Panel, pairs: list[Panel], worst: Panel, cut: Cuts | None, *settings: Any
) -> dict[int, dict[str, Any]]:
    """Take the means from the panel of all groups, and each group's rates from its own pair's.

    `settings` are the further arguments of `contrasts`.
    """
    among, favorable, resampling = settings
    labels = [whole.label(position) for position in range(len(whole.groups))]
    favourite = worst.label(most_favoured(worst, cut, favorable))
    reference = favourite if whole.reference is None else labels[whole.reference]
    result = contrasts(whole, cut, among, favorable, resampling, labels.index(favourite))
    by_label = {whole.terms.attribute.labels[group]: own for group, own in result.items()}
    for figures in result.values():  # for a group that never meets the reference
        figures |= dict.fromkeys(figures.keys() & _OF_PAIR, np.nan)
    if whole.reference is None:
        risk = (1 - resampling.confidence_level) / (len(labels) - 1)
        resampling = replace(resampling, confidence_level=1 - risk)
    # The worst pair comes last, so that the reference's own rate is the one in that pair.
    for panel in sorted(pairs, key=lambda each: each is worst):
        if reference in (own := panel.terms.attribute.labels):
            found = contrasts(panel, cut, among, favorable, resampling, own.index(reference))
            for group, figures in found.items():
                by_label[own[group]] |= {k: figures[k] for k in figures.keys() & _OF_PAIR}
    return result


def _median_gap(panel: Panel, pair: list[int], risk: float) -> Estimate:
    """Each median lies where its CDF is within noise of a half, which is Woodruff's interval."""
    if panel.terms.adjustment is not None:
        return Estimate(np.nan, np.nan, np.nan)
    if pair[0] == pair[1]:
        return Estimate(0, 0, 0)
    shares, medians = panel.shares_of(pair), []
    sizes = np.linalg.norm(shares, axis=1)
    # The rows that estimated groups share add noise.
    inflation = max(np.linalg.norm(shares[0] - shares[1]) / np.hypot(*sizes), 1)
    if panel.people is not None:
        middles = [_quantiles(panel.samples[group], 0.5) for group in pair]
        sizes = sizes_of_people(panel, pair, panel.values <= np.array(middles)[:, None], risk)
        sizes = sizes**-0.5
    for group, size in zip(pair, sizes, strict=True):
        sample, reach = panel.samples[group], (size**2 - ndtri(risk / 2) * size * inflation) / 2
        levels = 0.5 + np.array([-1e-10, 1e-10, -reach, reach])
        below, above, low, high = _quantiles(sample, levels)
        medians.append(Estimate((below + above) / 2, low, high))
    gap = _difference(*medians)
    return Estimate(gap.value, -np.inf, np.inf) if panel.doubtful[pair].any() else gap


def _quantiles(sample: Sample, levels: Any) -> np.ndarray:
    places = np.searchsorted(np.maximum.accumulate(sample.cdf), levels)
    return np.r_[-np.inf, sample.values, np.inf][places]


def _gap_margins(panel: Panel, reference: int, resampling: Resampling) -> np.ndarray:
    """Bound each group's error against the reference, whichever group turned out to be that."""
    resampler, (first, second) = Resampler(panel, [lp_norm(np.inf)], resampling.seed), panel.pairs
    n_resamples, level = resampling.n_resamples, resampling.confidence_level
    sources = resampler.permuted(n_resamples), resampler.errors(n_resamples)
    gaps = np.array([np.concatenate(list(map(resampler.values, draws))) for draws in sources])
    scaled = gaps[..., 0] / panel.noise
    reach = resampler.binomial_reach(level).max(axis=1, initial=0)
    reach = np.maximum(reach, upper_limit(0, panel.effective_people, 1 - level))
    margins = np.zeros(len(panel.groups))
    for pair in np.flatnonzero((first == reference) | (second == reference)):
        group = first[pair] + second[pair] - reference
        largest = scaled[..., (first == group) | (second == group)].max(axis=-1)
        critical = critical_value(largest, level)
        margins[group] = max(critical * panel.noise[pair], np.hypot(reach[group], reach[reference]))
    return margins


def _signed_gap(panel: Panel, pair: list[int], sign: int, margin: float) -> Estimate:
    """Where the CDFs cross and both gaps are about as large, the sign too is in doubt.

    To flip it, the error's range must make up their difference. That is Kuiper's statistic, whose
    upper quantiles are under 1.5 times those of the largest error, which is the margin.
    """
    advantage = np.clip(-sign * panel.gap(*pair).height, -1, 1)
    ahead, behind = advantage.max(initial=0), -advantage.min(initial=0)
    value = ahead if ahead >= behind else -behind
    if abs(ahead - behind) <= 1.5 * margin:
        return Estimate(value, -behind - margin, ahead + margin)
    return Estimate(value, value - margin, value + margin)


def rate_limits(panel: Panel, groups: list[int], cuts: Cuts, risk: float) -> list[Estimate]:
    """Return some groups' favourable rates with exact limits at their effective sizes."""
    shares = panel.shares_of(groups)
    selected = cuts.rates(panel.values <= cuts.low)
    rates, sizes = np.clip(shares @ selected, 0, 1), 1 / (shares**2).sum(axis=1)
    # Weights that go with the outcome, and the rows that estimated groups share, add noise.
    errors = shares * (selected - rates[:, None])
    covariances = errors @ errors.T
    inflated = covariances.diagonal() - np.minimum(covariances.min(axis=1), 0)
    implied = np.divide(rates * (1 - rates), inflated, out=sizes.copy(), where=inflated > 1e-30)
    sizes = np.clip(implied, 1, np.maximum(sizes, 1))
    if panel.people is not None:
        sizes = np.minimum(sizes, sizes_of_people(panel, groups, selected, risk))
    low, high = (limit(rates, sizes, risk / 2) for limit in (lower_limit, upper_limit))
    if panel.weights is not None and panel.terms.membership is None:
        sides = [[own[(own > 1e-150) & (selected == side)] for side in (1, 0)] for own in shares]
        for k, (hits, misses) in enumerate(sides):
            # A constant cell cannot show how heavy the other outcome is, but the others can.
            seen = [np.concatenate(side) for side in zip(*sides[:k], *sides[k + 1 :], strict=True)]
            heavier = seen[0].mean() / seen[1].mean() if all(map(len, seen)) else 1
            low[k] = min(low[k], 1 - weighted_upper_limit(misses, hits, risk / 2, 1 / heavier))
            high[k] = max(high[k], weighted_upper_limit(hits, misses, risk / 2, heavier))
    return [Estimate(*each) for each in zip(rates, low, high, strict=True)]


def sizes_of_people(panel: Panel, groups: list[int], event: np.ndarray, risk: float) -> np.ndarray:
    """Return the numbers of independent rows that would show the groups' rates as exactly.

    This is Korn and Graubard's rule. It allows for one more person, all of whose rows have the rare
    side of the event, since a small sample may hold no such person.
    """
    shares = panel.shares_of(groups)
    rates = np.clip((shares * event).sum(axis=1), 0, 1)
    errors = np.array([by_person(k, panel.people) for k in shares * (event - rates[:, None])])
    covariances = errors @ errors.T
    variances = covariances.diagonal() - np.minimum(covariances.min(axis=1), 0)
    unseen = np.array([typical_size(by_person(each, panel.people)) for each in shares])
    variances += (unseen * np.maximum(rates, 1 - rates)) ** 2
    fewest = np.maximum(panel.effective_people[groups], 1)
    caution = (ndtri(risk / 2) / stdtrit(np.maximum(fewest - 1, 1), risk / 2)) ** 2
    sizes = np.minimum(caution * rates * (1 - rates) / variances, 1 / (shares**2).sum(axis=1))
    return np.maximum(sizes, fewest)


def risk_at_each_cut(panel: Panel, cuts: Cuts, risk: float) -> float:
    """Return the risk at which intervals hold at every cut of a range at once.

    Against the log odds of the cut, a gap in units of its noise is an Ornstein-Uhlenbeck process.
    It passes ±z with a chance of about `2 Φ(-z) + z φ(z) span` (Miller and Siegmund, 1982).
    """
    n_rows, at = len(panel.values), cuts.among(np.unique(panel.values))
    if len(at) == 1:
        return risk
    below = np.array([np.count_nonzero(panel.values <= cut) for cut in (cuts.low, cuts.high)])
    span = np.ptp(np.log((below + 0.5) / (n_rows - below + 0.5)))
    z = optimize.brentq(
        lambda z: 2 * ndtr(-z) + span * z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) - risk, 0, 20
    )
    return max(2 * ndtr(-z), risk / len(at))


def _difference(a: Estimate, b: Estimate) -> Estimate:
    """Combine two rates' limits by Newcombe's square-and-add rule."""
    value = a.value - b.value
    below = np.hypot(a.value - a.low, b.high - b.value)
    return Estimate(value, value - below, value + np.hypot(a.high - a.value, b.value - b.low))


def ratio_limits(a: Estimate, b: Estimate) -> Estimate:
    """Return the ratios r at which `_difference` of a and r times b just reaches zero."""

    def lowest(top: Estimate, bottom: Estimate) -> float:
        product, own = top.value * bottom.value, top.low * (2 * top.value - top.low)
        root = np.sqrt(max(product**2 - own * bottom.high * (2 * bottom.value - bottom.high), 0))
        return own / (product + root) if own > 0 else 0.0

    inverse = lowest(b, a)
    return Estimate(a.value / (b.value or np.nan), lowest(a, b), 1 / inverse if inverse else np.inf)
