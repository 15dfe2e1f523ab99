"""Choose the bands: cut finely, smooth the effects, and merge the neighbours that are alike."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairipm._data.design import edges_of_categories
from fairipm._data.edges import even_edges, n_digits
from fairipm._data.features import dense, is_wide_sparse
from fairipm._data.problem import Problem
from fairipm._data.special import is_special_value
from fairipm._data.table import Schema
from fairipm._objective.losses import Loss, LossOfRows, Signal
from fairipm._train.network.smoothing import Column, Curve, Derivatives, smoothed
from fairipm._train.signals import group_signals

# A column is first cut into so many fine bands, which place a step in the data to within half a
# percent of the rows.
FEWEST_FINE, MOST_FINE = 128, 512
# The price of an edge's digit, in squared standard errors. It is small, since the effects are
# already shrunk. It also grows by a share of the error that so few bands leave anyway.
PRICE_OF_DIGIT = 0.3
SHARE_FOR_DIGIT = 0.03


class Bands(NamedTuple):
    edges: dict[int, np.ndarray]  # by column, if it has no slope
    # By column, the prior variance of each step between two bands, or of each category's effect.
    variances: dict[int, np.ndarray]
    noise: float  # as `noise_of` gives it, by which a variance becomes a ridge


def choose_bands(
    problem: Problem,
    schema: Schema,
    loss: Loss,
    signs: np.ndarray,
    max_bins: int | None,
    *,
    is_final: bool,
) -> Bands:
    """Return the edges of the columns that have bands, and the priors of their effects.

    `is_final` says that a band can serve only through its own effect on these rows. Otherwise, as
    for hidden layers or a stream, bands that look alike are kept up to `max_bins`.
    The groups' effects count too, if the problem has terms.
    """
    edges = edges_of_categories(schema)
    has_ordered = len(edges) > len(schema.unordered)
    if max_bins is None and not (has_ordered and is_final):
        return Bands(edges, {}, 0.0)
    if is_wide_sparse(problem.X):
        raise ValueError("max_bins would make this wide, sparse X dense. Bin its numbers before.")

    n_fine = int(np.clip(2 * (max_bins or 0), FEWEST_FINE, MOST_FINE))
    columns, fine_edges = _fine_columns(problem, schema, signs, edges, n_fine)
    by_signal, noise = _curves(problem, loss, columns)

    variances = {}
    for k, column in enumerate(columns):
        curves = [of_signal[k] for of_signal in by_signal]
        effects = np.array([each.effects[: column.size] for each in curves])
        masses = curves[0].masses[: column.size] + 1e-12
        if not column.is_ordered:
            if max_bins is not None:
                variances[k] = np.full(column.size, sum(each.variance for each in curves))
        elif k in edges:
            variances[k] = _variances(effects)
        elif max_bins is not None:
            starts = _merged(effects, masses, fine_edges[k], max_bins, is_final)
            edges[k] = fine_edges[k][starts[1:] - 1]
            totals = np.add.reduceat(effects * masses, starts, axis=1)
            variances[k] = _variances(totals / np.add.reduceat(masses, starts))
    return Bands(dict(sorted(edges.items())), variances, noise)


def _fine_columns(
    problem: Problem, schema: Schema, signs: np.ndarray, given: dict[int, np.ndarray], n_fine: int
) -> tuple[list[Column], list[np.ndarray]]:
    """Return each column as codes, and its edges. Those that are not `given` are cut evenly."""
    special = dict(map(tuple, schema.special))
    columns = []
    fine_edges = []
    for k, sign in enumerate(signs):
        values = dense(problem.X[:, [k]]).ravel()
        extra = _extra_codes(values, special.get(k, []))
        edges = given[k] if k in given else even_edges(values[extra == 0], n_fine)
        codes = np.where(extra, len(edges) + extra, np.searchsorted(edges, values))
        columns.append(Column(codes, len(edges) + 1, k not in schema.unordered, sign))
        fine_edges.append(edges)
    return columns, fine_edges


def _extra_codes(values: np.ndarray, special: list[float]) -> np.ndarray:
    """Return 0 for a usual value, 1 for a missing one, and from 2 on for each special one."""
    codes = np.isnan(values).astype(int)
    for number, code in enumerate(special, start=2):
        codes[is_special_value(values, [code])] = number
    return codes


def _curves(problem: Problem, loss: Loss, columns: list[Column]) -> tuple[list[list[Curve]], float]:
    """Return the columns' curves for each output and then for each group, and the noise.

    A group's curves are scaled to what a rule may add to the output.
    """
    n_rows = len(problem.target)
    people = problem.people
    fits = [smoothed(columns, each, n_rows, people) for each in _of_outputs(problem, loss)]
    by_signal = [fit.curves for fit in fits]
    unsigned = [Column(each.codes, each.size, each.is_ordered, sign=0) for each in columns]
    for terms in problem.terms:
        for signal in group_signals(terms):
            curves, chance, _ = smoothed(unsigned, _of_signal(signal), n_rows, people)
            factor = max(_correction(signal, chance, fit.raw) for fit in fits)
            for curve in curves:
                curve.effects = factor * curve.effects
                curve.variance = factor**2 * curve.variance
            by_signal.append(curves)
    return by_signal, float(np.mean([fit.noise for fit in fits]))


def _of_outputs(problem: Problem, loss: Loss) -> Iterator[Derivatives]:
    """Yield the loss's derivatives in each output, with any others held at their constants."""
    center, scale = loss.units(problem.target, problem.weights)
    _, target, shares = LossOfRows.of(loss, problem, center, scale)
    offset = None if problem.offset is None else problem.offset / scale
    start = loss.best_intercept(target, shares, offset)[:, None]
    start = start + (np.zeros(len(target)) if offset is None else offset)
    for output in range(loss.n_outputs):

        def derivatives(raw: np.ndarray, output: int = output) -> tuple[np.ndarray, np.ndarray]:
            moved = start.copy()
            moved[output] += raw
            first, second = loss.derivatives(moved, target)
            return first[output] * shares / loss.multiple, second[output] * shares / loss.multiple

        yield derivatives


def _of_signal(signal: Signal) -> Derivatives:
    """Return the derivatives of the squared error in predicting a signal."""
    return lambda raw: (signal.masses * raw - signal.residuals, signal.masses)


def _correction(signal: Signal, chance: np.ndarray, raw: np.ndarray) -> float:
    """Return the multiple of a group's fitted chance that would close its gap in mean output.

    No rule is worth a change that is larger than the output's own spread.
    """
    spread_of_raw = np.sqrt(np.cov(raw, aweights=signal.masses, ddof=0))
    spread_of_chance = np.sqrt(np.cov(chance, aweights=signal.masses, ddof=0))
    closing = abs(signal.residuals @ raw) / max(signal.residuals @ chance, 1e-300)
    return float(min(closing, spread_of_raw / max(spread_of_chance, 1e-12)))


def _merged(
    effects: np.ndarray, masses: np.ndarray, edges: np.ndarray, most: int, is_final: bool
) -> np.ndarray:
    """Return the first fine band of each merged one, by dynamic programming.

    It minimises the squared error of the merged effects, in standard errors, plus the price of
    the edges' digits.
    """
    effects = effects - np.average(effects, axis=1, weights=masses, keepdims=True)
    if is_final:
        left_anyway = np.sum(masses * effects**2) / most**2  # of a straight line
        digits = np.array([0, *map(n_digits, edges)])
        prices = (PRICE_OF_DIGIT + SHARE_FOR_DIGIT * left_anyway) * digits
    else:  # a faint slope spaces the edges evenly where the effects are flat
        ranks = np.cumsum(masses) / masses.sum()
        effects = np.vstack([effects, ranks / np.sqrt(masses.sum())])
        prices = np.zeros(len(edges) + 1)

    totals = _sums_of_ranges(effects * masses)
    sizes = _sums_of_ranges(masses)
    costs = prices[:, None] - (totals**2).sum(axis=0) / np.maximum(sizes, 1e-12)
    costs[np.tril_indices(len(masses), -1)] = np.inf  # no band ends before it starts
    return _cheapest_starts(costs, most)


def _sums_of_ranges(values: np.ndarray) -> np.ndarray:
    """Return at `[..., first, last]` the sum of the values from the first through the last."""
    sums = np.cumsum(values, axis=-1)
    return sums[..., None, :] - (sums - values)[..., :, None]


def _cheapest_starts(costs: np.ndarray, most: int) -> np.ndarray:
    """Return where each merged band starts, in the cheapest way to make at most `most` of them.

    `costs[first, last]` is the cost of merging the fine bands from the first to the last.
    """
    n_fine = len(costs)
    best = costs[0]  # the least cost of the fine bands up to each, with the edges so far
    totals = [best[-1]]  # the least cost of them all, for each number of edges
    choices = []  # for each added edge, where the last band starts, given where it ends
    for _ in range(min(most, n_fine) - 1):
        options = np.append(np.inf, best[:-1])[:, None] + costs
        best = options.min(axis=0)
        choices.append(options.argmin(axis=0))
        totals.append(best[-1])

    n_edges = np.argmin(totals)
    starts = []
    start = n_fine
    for choice in reversed(choices[:n_edges]):
        start = choice[start - 1]
        starts.append(start)
    return np.array([0, *reversed(starts)])


def _variances(effects: np.ndarray) -> np.ndarray:
    """Return each step's prior variance, from its own smoothed size and those of the others."""
    squares = (np.diff(effects, axis=1) ** 2).sum(axis=0)
    return (squares + squares.sum() / max(len(squares), 1)) / 2
