"""Minimise the loss under a budget, over weights in which the scores are linear.

`Solver.solve` is the method's `solve`.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.copies import served_quirks
from fairipm._train.budget.curvature import Curvature
from fairipm._train.budget.gaps import Gaps
from fairipm._train.budget.position import Position
from fairipm._train.budget.program import Slacks, solve_program
from fairipm._train.budget.ranking import Ranking

MOST_STEPS = 150  # a few dozen are usual
# The steps have settled when one moves the scores by less than this share of their spread.
TOLERANCE = 0.004
# No step moves them by more than this share, since the slopes hold only near the present scores.
LONGEST_STEP = 1.0
# An exact rate moves in jumps, so steps aim this many standard errors inside what is allowed.
INSIDE = 0.1
# A step heeds the comparisons that had a price in the last, and this many of the worst others.
WORKING_SET = 8
# The Hessian is computed again once the rows' curvatures have changed by this share.
STALE = 0.25
# The share of a step grows by the first factor while the steps keep their direction. With no
# margin, it grows by the second when the steps are stuck at a jump of an exact rate.
_SHARE_GROWTH = 1.5
_SHARE_GROWTH_AT_JUMP = 4


class Status(Enum):
    CONVERGED = auto()
    # The steps settled with a comparison still over: its price is at the bound, or it only jumps.
    OUT_OF_REACH = auto()
    UNSETTLED = auto()  # still moving after the last step


class Scores(NamedTuple):
    """A raw output that is linear in some weights, of shape (outputs, columns + 1).

    Each output has a matrix, and its weights end with an intercept.
    """

    base: np.ndarray  # (outputs, rows)
    matrices: Sequence[Any]

    def at(self, weights: np.ndarray) -> np.ndarray:
        outputs = zip(self.matrices, weights, strict=True)
        return self.base + np.array([X @ own[:-1] + own[-1] for X, own in outputs])

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        """Turn slopes in the raw output into slopes in the weights."""
        outputs = zip(self.matrices, slopes, strict=True)
        return np.array([np.append(own @ X, own.sum()) for X, own in outputs])


class OtherCopies(NamedTuple):
    """What gives the quirks, if the scores come from the copies that left each row out."""

    seen: Scores  # for each row, from a copy that saw it
    served: Scores


class Point(NamedTuple):
    """Some weights, and all that is measured of them."""

    weights: np.ndarray
    pulls: np.ndarray  # the comparisons times their prices, which hold the weights here
    raw: np.ndarray
    loss: float  # with the ridge
    gradient: np.ndarray  # of that, in the weights
    position: Position
    gaps: Gaps


class Step(NamedTuple):
    """The answer of the quadratic program."""

    direction: np.ndarray  # in the weights
    pulls: np.ndarray
    is_held: np.ndarray  # flags the weights that the step takes to their bound
    is_priced: np.ndarray  # flags the comparisons that have a price
    gives_way: np.ndarray  # flags the lines that are left over what is allowed
    is_at_bound: np.ndarray  # flags the lines whose price is at its bound


class Solution(NamedTuple):
    best: Point  # the one whose loss and excess together cost the least, short of a collapse
    last: Point
    status: Status
    is_priced: np.ndarray  # flags the comparisons that held the model back
    is_at_bound: np.ndarray  # as in the last step
    losses: list[float]  # after each step


class Solver:
    """Minimises the loss of `scores`, plus a ridge, under a constraint.

    `signs` has 1 for a column whose weight may not be negative, and -1 if not positive. `others`
    is needed if the scores come from copies that left each row out. `curvatures` saves measuring
    them, if another solver has started from the same weights.
    """

    def __init__(
        self,
        constraint: Constraint,
        scores: Scores,
        ridge: np.ndarray,
        signs: np.ndarray,
        highest_price: np.ndarray,
        others: OtherCopies | None = None,
        curvatures: Sequence[Curvature] = (),
    ) -> None:
        self._constraint = constraint
        self._fit = constraint.reader.fit
        self._scores = scores
        self._others = others
        # The rule is measured on these scores. With no margin, they are the served model's.
        self._judged = scores
        if others is not None and not constraint.margin:
            self._judged = others.served
        # The intercept has neither a ridge nor a sign.
        self._ridge = np.append(ridge, 0)
        self._signs = np.append(signs, 0)
        self._highest_price = highest_price
        self.curvatures = list(curvatures)  # one for each output
        self._free_curvatures = self.curvatures  # among the weights that are not at a bound
        self._row_curvatures = np.array([each.of_rows for each in curvatures])

    def solve(self, weights: np.ndarray, pulls: np.ndarray, most_steps: int) -> Solution:
        point = self.point_at(weights, pulls)
        best = point
        ranking = Ranking(self._constraint, point.gaps, self._highest_price)
        is_priced = np.zeros(point.gaps.gap.shape, dtype=bool)
        was_ever_priced = np.zeros_like(is_priced)
        share = 1.0
        inside = INSIDE
        last_move = np.zeros(point.raw.shape)
        losses: list[float] = []

        for _ in range(most_steps):
            step = self._step(point, is_priced, inside, ranking.slacks)
            is_priced = step.is_priced
            was_ever_priced |= is_priced
            move = self._scores.at(point.weights + step.direction) - point.raw
            has_turned = self._inner(move, last_move) < 0
            share = share / 2 if has_turned else min(_SHARE_GROWTH * share, 1)
            length = np.sqrt(self._inner(move, move) / self._constraint.variance) + 1e-300
            share = self._line_search(point, step, move, min(share, LONGEST_STEP / length))
            last_move = move

            status = _status(point, step, share * length)
            if status is not Status.UNSETTLED:
                point = point._replace(pulls=step.pulls)  # which can change while no weight does
                break
            if share * length < TOLERANCE:  # stuck at a jump of an exact rate, so aim beyond it
                inside = min(inside + INSIDE, 1)
                if inside < 1 and not self._constraint.margin:  # where a near miss will not do
                    share = min(_SHARE_GROWTH_AT_JUMP * share, 1)
            point = self._moved(point, step, share)
            if ranking.rank(point.loss, point.gaps) < ranking.rank(best.loss, best.gaps):
                best = point
            losses.append(point.loss)
        return Solution(best, point, status, was_ever_priced, step.is_at_bound, losses)

    def point_at(self, weights: np.ndarray, pulls: np.ndarray) -> Point:
        """Measure some weights, after renewing the curvatures if those have gone stale."""
        constraint = self._constraint
        raw = self._scores.at(weights)
        loss, slopes = self._fit(raw)
        loss += self._ridge_cost(weights)
        gradient = self._scores.gradient(slopes) + self._ridge * weights
        of_rows = self._fit.curvature(raw)
        if not self._are_curvatures_fresh(of_rows):
            self._renew_curvatures(of_rows)

        judged = raw if self._judged is self._scores else self._judged.at(weights)
        position = constraint.at(judged, constraint.width_at(loss))
        if constraint.margin:
            drift = self._drift(weights, slopes + position.slopes(pulls))
            gaps = position.measure(drift, self._quirks(weights, position))
        else:
            gaps = position.measure()
        return Point(weights, pulls, raw, loss, gradient, position, gaps)

    def _ridge_cost(self, weights: np.ndarray) -> float:
        return (self._ridge * weights**2).sum() / 2

    def _drift(self, weights: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Return how far each row's output would move, had its person been left out of the solve.

        `slopes` are those of the loss plus the priced comparisons, in the raw output.
        """
        is_free = (self._signs == 0) | (weights != 0)
        # These are kept, since the same weights are usually at their bounds in the next step.
        outputs = zip(self._free_curvatures, is_free[:, :-1], strict=True)
        self._free_curvatures = [curvature.among(own) for curvature, own in outputs]
        outputs = zip(self._free_curvatures, slopes, strict=True)
        return np.array([curvature.drift(own) for curvature, own in outputs])

    def _quirks(self, weights: np.ndarray, position: Position) -> np.ndarray | None:
        """Return what the served copy adds to the gaps, or None if there are no copies."""
        if self._others is None:
            return None
        seen = self._others.seen.at(weights)
        served = self._others.served.at(weights)
        return served_quirks(self._constraint, position, seen, served)

    def _moved(self, point: Point, step: Step, share: float) -> Point:
        """Return the point that a share of the step leads to."""
        weights = point.weights + share * step.direction
        # A share of a step would leave a weight a hair from its bound, and so part tied rows.
        deviations = np.array([each.deviations() for each in self.curvatures])
        is_near = np.abs(weights) * deviations < TOLERANCE * np.sqrt(self._constraint.variance)
        weights[(step.is_held & is_near) | (self._signs * weights < 0)] = 0
        return self.point_at(weights, point.pulls + share * (step.pulls - point.pulls))

    def _are_curvatures_fresh(self, of_rows: np.ndarray) -> bool:
        """Tell whether there are Hessians, and they rest on rows' curvatures close to these."""
        if not self.curvatures:
            return False
        change = np.abs(of_rows - self._row_curvatures).sum()
        return bool(change <= STALE * self._row_curvatures.sum())

    def _renew_curvatures(self, of_rows: np.ndarray) -> None:
        people = self._constraint.reader.problem.people
        outputs = zip(self._scores.matrices, of_rows, strict=True)
        self.curvatures = [Curvature(X, own, self._ridge[:-1], people) for X, own in outputs]
        self._free_curvatures = self.curvatures
        self._row_curvatures = of_rows

    def _inner(self, first: np.ndarray, second: np.ndarray) -> float:
        """Multiply two changes of the raw output, as the loss weighs them."""
        return float((self._row_curvatures * first * second).sum())

    def _gradient_of(self, point: Point, pulls: np.ndarray) -> np.ndarray:
        """Return the slopes, in the weights, of the smoothed rates times the pulls."""
        return self._judged.gradient(point.position.slopes(pulls))

    def _line_search(self, point: Point, step: Step, move: np.ndarray, share: float) -> float:
        """Halve the share of the step until it lowers the loss plus the priced comparisons."""
        priced_change = (self._gradient_of(point, step.pulls) * step.direction).sum()
        while share > TOLERANCE**3:
            loss, _ = self._fit(point.raw + share * move)
            loss += self._ridge_cost(point.weights + share * step.direction)
            if loss + share * priced_change <= point.loss:
                break
            share /= 2
        return share

    def _step(self, point: Point, was_priced: np.ndarray, inside: float, slacks: Slacks) -> Step:
        """Minimise `g·d + d·H d / 2`, with `excess + J d ≤ slack` and the weights' signs."""
        constraint = self._constraint
        gaps = point.gaps
        lines, places = np.nonzero(was_priced | worst_comparisons(constraint, gaps))
        comparisons = zip(lines.tolist(), places.tolist(), strict=True)
        unit_pulls = [constraint.pulls(gaps, line, place) for line, place in comparisons]
        slopes = [self._gradient_of(point, pulls) for pulls in unit_pulls]
        excess = (gaps.excess + inside * gaps.error)[lines, places]

        # A sign is one more inequality, which has no slack.
        outputs, columns = np.nonzero(np.broadcast_to(self._signs, point.weights.shape))
        bounds = np.zeros((len(columns), *point.weights.shape))
        bounds[np.arange(len(columns)), outputs, columns] = -self._signs[columns]
        beyond = -(self._signs * point.weights)[outputs, columns]

        matrix = self._whiten(np.concatenate([slopes, bounds]))
        gradient = self._whiten(point.gradient[None])[0]
        answer = solve_program(gradient, matrix, np.append(excess, beyond), lines, slacks)

        prices, of_bounds = np.split(answer.prices, [len(lines)])
        is_priced = np.zeros_like(was_priced)
        is_priced[lines, places] = prices > 0
        is_held = np.zeros(point.weights.shape, dtype=bool)
        is_held[outputs, columns] = of_bounds > 0
        return Step(
            direction=self._direction(answer.x),
            pulls=np.tensordot(prices, unit_pulls, 1),
            is_held=is_held,
            is_priced=is_priced,
            gives_way=answer.gives_way,
            is_at_bound=answer.is_at_bound,
        )

    def _whiten(self, gradients: np.ndarray) -> np.ndarray:
        """Take gradients of the shape (count, outputs, weights) to rows of one matrix."""
        outputs = zip(self.curvatures, gradients.swapaxes(0, 1), strict=True)
        return np.hstack([curvature.whiten(own) for curvature, own in outputs])

    def _direction(self, whitened: np.ndarray) -> np.ndarray:
        """Take an answer of the quadratic program to a change in the weights."""
        outputs = zip(self.curvatures, np.split(whitened, len(self.curvatures)), strict=True)
        return np.array([curvature.step(own) for curvature, own in outputs])


def _status(point: Point, step: Step, size: float) -> Status:
    """Test for convergence. `size` is how far the next step would move the scores."""
    is_over = (point.gaps.excess > 0).any(axis=1)
    if (is_over & ~step.gives_way).any():  # the step still hopes to meet such a line
        return Status.OUT_OF_REACH if size < TOLERANCE**2 else Status.UNSETTLED
    if size >= TOLERANCE:
        return Status.UNSETTLED
    return Status.OUT_OF_REACH if (is_over & step.is_at_bound).any() else Status.CONVERGED


def worst_comparisons(constraint: Constraint, gaps: Gaps) -> np.ndarray:
    """Flag the comparisons that are furthest over, or nearly so, relative to the largest gap."""
    excess = gaps.excess / constraint.largest_gap[:, None]
    flags = np.zeros(excess.size, dtype=bool)
    flags[np.argsort(-excess, axis=None, kind="stable")[:WORKING_SET]] = True
    return flags.reshape(excess.shape)
