"""Choose the bands: cut finely, smooth the effects, and merge the neighbours that are alike."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairipm._data.design import edges_of_categories
from fairipm._data.edges import even_edges, n_digits
from fairipm._data.features import dense, is_wide_sparse
from fairipm._data.problem import Problem
from fairipm._data.special import is_code
from fairipm._data.table import Schema
from fairipm._objective.losses import Loss, LossOfRows, Signal
from fairipm._train.network.smoothing import Column, Curve, Derivatives, smoothed
from fairipm._train.signals import group_signals

# Fine bands in a column. They place a step in the data to within half a percent of the rows.
FEWEST_FINE, MOST_FINE = 128, 512
# The price of an edge's digit, in squared standard errors. It is small, since the effects are
# already shrunk. It also grows by a share of the error that so few bands leave anyway.
PRICE_OF_DIGIT, SHARE_FOR_DIGIT = 0.3, 0.03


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
    """`is_final` says that a band can serve only through its own effect on these rows.

    Otherwise, as for hidden layers or a stream, bands that look alike are kept up to `max_bins`.
    The groups' effects count too, if the problem has terms.
    """
    edges = edges_of_categories(schema)
    has_ordered = len(edges) > len(schema.unordered)
    if max_bins is None and not (has_ordered and is_final):
        return Bands(edges, {}, 0.0)
    if is_wide_sparse(problem.X):
        raise ValueError("max_bins would make this wide, sparse X dense. Bin its numbers before.")

    n_fine = int(np.clip(2 * (max_bins or 0), FEWEST_FINE, MOST_FINE))
    columns, fine = [], []
    for k in range(len(signs)):
        values = dense(problem.X[:, [k]]).ravel()
        extra = _extra_codes(values, dict(map(tuple, schema.special)).get(k, []))
        fine.append(edges[k] if k in edges else even_edges(values[extra == 0], n_fine))
        codes = np.where(extra, len(fine[k]) + extra, np.searchsorted(fine[k], values))
        columns.append(Column(codes, len(fine[k]) + 1, k not in schema.unordered, signs[k]))
    by_signal, noise = _curves(problem, loss, columns)

    variances = {}
    for k, (column, curves) in enumerate(zip(columns, zip(*by_signal, strict=True), strict=True)):
        effects = np.array([each.effects[: column.size] for each in curves])
        masses = curves[0].masses[: column.size] + 1e-12
        if not column.is_ordered:
            if max_bins is not None:
                variances[k] = np.full(column.size, sum(each.variance for each in curves))
        elif k in edges:
            variances[k] = _variances(effects)
        elif max_bins is not None:
            starts = _merged(effects, masses, fine[k], max_bins, is_final)
            edges[k] = fine[k][starts[1:] - 1]
            totals = np.add.reduceat(effects * masses, starts, axis=1)
            variances[k] = _variances(totals / np.add.reduceat(masses, starts))
    return Bands(dict(sorted(edges.items())), variances, noise)


def _extra_codes(values: np.ndarray, special: list[float]) -> np.ndarray:
    """Return 0 for a usual value, 1 for a missing one, and from 2 on for each special one."""
    codes = np.isnan(values).astype(int)
    for number, code in enumerate(special, start=2):
        codes[is_code(values, [code])] = number
    return codes


def _curves(problem: Problem, loss: Loss, columns: list[Column]) -> tuple[list[list[Curve]], float]:
    """Return the columns' curves for each output, and then for what a rule may add to it."""
    n_rows, people = len(problem.target), problem.people
    fits = [smoothed(columns, each, n_rows, people) for each in _of_outputs(problem, loss)]
    by_signal = [curves for curves, _, _ in fits]
    free = [Column(each.codes, each.size, each.is_ordered, 0) for each in columns]
    for signal in (each for terms in problem.terms for each in group_signals(terms)):
        curves, chance, _ = smoothed(free, _of_signal(signal), n_rows, people)
        factor = max(_correction(signal, chance, raw) for _, raw, _ in fits)
        for curve in curves:
            curve.effects, curve.variance = factor * curve.effects, factor**2 * curve.variance
        by_signal.append(curves)
    return by_signal, float(np.mean([noise for _, _, noise in fits]))


def _of_outputs(problem: Problem, loss: Loss) -> Iterator[Derivatives]:
    """Of several classes, each is fitted with the others held at their constants."""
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
    return lambda raw: (signal.masses * raw - signal.residuals, signal.masses)


def _correction(signal: Signal, chance: np.ndarray, raw: np.ndarray) -> float:
    """Return the multiple of a group's fitted chance that would close its gap in mean output.

    No rule is worth a change that is larger than the output's own spread.
    """
    spreads = [np.sqrt(np.cov(each, aweights=signal.masses, ddof=0)) for each in (raw, chance)]
    closing = abs(signal.residuals @ raw) / max(signal.residuals @ chance, 1e-300)
    return float(min(closing, spreads[0] / max(spreads[1], 1e-12)))


def _merged(
    effects: np.ndarray, masses: np.ndarray, edges: np.ndarray, most: int, is_final: bool
) -> np.ndarray:
    """Return the first fine band of each merged one, by dynamic programming.

    It minimises the squared error of the merged effects, in standard errors, plus the price of
    the edges' digits.
    """
    effects = effects - np.average(effects, axis=1, weights=masses, keepdims=True)
    left_anyway = np.sum(masses * effects**2) / most**2  # of a straight line
    digits = np.array([0, *map(n_digits, edges)])
    prices = (PRICE_OF_DIGIT + SHARE_FOR_DIGIT * left_anyway) * digits
    if not is_final:  # a faint slope spaces the edges evenly where the effects are flat
        ranks = np.cumsum(masses) / masses.sum()
        effects = np.vstack([effects, ranks / np.sqrt(masses.sum())])
        prices = np.zeros(len(digits))

    def from_first_to_last(values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values, axis=-1)
        return sums[..., None, :] - (sums - values)[..., :, None]

    totals, sizes = from_first_to_last(effects * masses), from_first_to_last(masses)
    costs = prices[:, None] - (totals**2).sum(axis=0) / np.maximum(sizes, 1e-12)
    costs[np.tril_indices(len(masses), -1)] = np.inf

    best, choices, ends = costs[0], [], [costs[0, -1]]  # of the bands up to each, in so many parts
    for _ in range(min(most, len(masses)) - 1):
        options = np.append(np.inf, best[:-1])[:, None] + costs
        best = options.min(axis=0)
        choices.append(options.argmin(axis=0))
        ends.append(best[-1])
    starts = [len(masses)]
    for choice in reversed(choices[: np.argmin(ends)]):
        starts.append(choice[starts[-1] - 1])
    return np.array([0, *starts[:0:-1]])


def _variances(effects: np.ndarray) -> np.ndarray:
    """A step's prior follows its own smoothed size, and that of its column's other steps."""
    squares = (np.diff(effects, axis=1) ** 2).sum(axis=0)
    return (squares + squares.sum() / max(len(squares), 1)) / 2
