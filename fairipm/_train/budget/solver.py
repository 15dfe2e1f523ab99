"""Minimise the loss under a budget, over weights in which the scores are linear."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.copies import served_quirks
from fairipm._train.budget.curvature import Curvature
from fairipm._train.budget.gaps import Gaps
from fairipm._train.budget.position import Position
from fairipm._train.budget.program import Slacks, slack_prices, solve_program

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
    priced: np.ndarray  # flags the comparisons that have a price
    gives_way: np.ndarray  # flags the lines that are left over what is allowed
    is_spent: np.ndarray  # flags the lines whose price is at its bound


class Solution(NamedTuple):
    best: Point  # the one whose loss and excess together cost the least, short of a collapse
    last: Point
    status: Status
    priced: np.ndarray  # flags the comparisons that held the model back
    is_spent: np.ndarray  # as in the last step
    losses: list[float]  # after each step


class Solver:
    """`signs` has 1 for a column whose weight may not be negative, and -1 if not positive.

    The loss is that of `scores`. If those come from copies that left each row out, `others` has
    the scores from copies that saw it, and then those of the model that is served. `curvatures`
    saves measuring them, if another solver has started from the same weights.
    """

    def __init__(
        self,
        constraint: Constraint,
        scores: Scores,
        ridge: np.ndarray,
        signs: np.ndarray,
        highest_price: np.ndarray,
        others: tuple[Scores, Scores] | None = None,
        curvatures: Sequence[Curvature] = (),
    ) -> None:
        self._constraint, self._fit = constraint, constraint.reader.fit
        self._scores, self._others = scores, others
        self._judged = scores if others is None or constraint.margin else others[1]
        self._ridge, self._signs = np.append(ridge, 0), np.append(signs, 0)
        self._highest_price = highest_price
        self.curvatures = list(curvatures)  # one for each output
        self._of_free = self.curvatures  # the same, among the weights that are not at a bound
        self._of_rows = np.array([each.of_rows for each in curvatures])

    def solve(self, weights: np.ndarray, pulls: np.ndarray, most_steps: int) -> Solution:
        point = best = self.point(weights, pulls)
        # Fixed at the start, so that a step cannot seem cheap by making the gaps noisier.
        allowed = point.gaps.allowed
        slacks = slack_prices(self._constraint, point.gaps, self._highest_price)
        priced = ever_priced = np.zeros(allowed.shape, dtype=bool)
        share, inside, last_move = 1.0, INSIDE, np.zeros(point.raw.shape)
        losses: list[float] = []

        def cost(each: Point) -> tuple[bool, float]:
            excess = each.gaps.gap - allowed
            if not self._constraint.margin:  # with nothing to spare, a hair over is a real miss
                excess = np.where(excess > 0, excess + each.gaps.error, 0)
            total = each.loss + slacks.cost(excess.max(axis=1).clip(0))
            return self._constraint.has_collapsed(each.loss), total

        for _ in range(most_steps):
            step = self._step(point, priced, inside, slacks)
            priced, ever_priced = step.priced, ever_priced | step.priced
            move = self._scores.at(point.weights + step.direction) - point.raw
            has_turned = self._inner(move, last_move) < 0
            share = share / 2 if has_turned else min(1.5 * share, 1)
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
                    share = min(4 * share, 1)
            point = self._moved(point, step, share)
            best = min(best, point, key=cost)
            losses.append(point.loss)
        return Solution(best, point, status, ever_priced, step.is_spent, losses)

    def point(self, weights: np.ndarray, pulls: np.ndarray) -> Point:
        constraint, raw = self._constraint, self._scores.at(weights)
        loss, slopes = self._fit(raw)
        loss += (self._ridge * weights**2).sum() / 2
        gradient = self._scores.gradient(slopes) + self._ridge * weights
        self._renew_curvatures(raw)

        judged = raw if self._judged is self._scores else self._judged.at(weights)
        position = constraint.at(judged, constraint.width_at(loss))
        if not constraint.margin:
            return Point(weights, pulls, raw, loss, gradient, position, position.measure())

        # These weights are fitted to the rows, so ask where each row would be without its own part.
        is_free = (self._signs == 0) | (weights != 0)
        self._of_free = list(map(Curvature.among, self._of_free, is_free[:, :-1]))
        drift = np.array(list(map(Curvature.drift, self._of_free, slopes + position.slopes(pulls))))
        quirks = None
        if self._others is not None:
            seen, served = (each.at(weights) for each in self._others)
            quirks = served_quirks(constraint, position, seen, served)
        return Point(weights, pulls, raw, loss, gradient, position, position.measure(drift, quirks))

    def _moved(self, point: Point, step: Step, share: float) -> Point:
        weights = point.weights + share * step.direction
        # A share of a step would leave a weight a hair from its bound, and so part tied rows.
        deviations = np.array([each.deviations() for each in self.curvatures])
        is_near = np.abs(weights) * deviations < TOLERANCE * np.sqrt(self._constraint.variance)
        weights[(step.is_held & is_near) | (self._signs * weights < 0)] = 0
        return self.point(weights, point.pulls + share * (step.pulls - point.pulls))

    def _renew_curvatures(self, raw: np.ndarray) -> None:
        of_rows = self._fit.curvature(raw)
        if self.curvatures and np.abs(of_rows - self._of_rows).sum() <= STALE * self._of_rows.sum():
            return
        people = self._constraint.reader.problem.people
        outputs = zip(self._scores.matrices, of_rows, strict=True)
        self.curvatures = [Curvature(X, own, self._ridge[:-1], people) for X, own in outputs]
        self._of_free = self.curvatures
        self._of_rows = of_rows

    def _inner(self, first: np.ndarray, second: np.ndarray) -> float:
        """Multiply two changes of the raw output, as the loss weighs them."""
        return float((self._of_rows * first * second).sum())

    def _line_search(self, point: Point, step: Step, move: np.ndarray, share: float) -> float:
        """Halve the share of the step until it lowers the loss plus the priced comparisons."""
        pull = (self._judged.gradient(point.position.slopes(step.pulls)) * step.direction).sum()
        while share > TOLERANCE**3:
            weights = point.weights + share * step.direction
            loss = self._fit(point.raw + share * move)[0] + (self._ridge * weights**2).sum() / 2
            if loss + share * pull <= point.loss:
                break
            share /= 2
        return share

    def _step(self, point: Point, priced: np.ndarray, inside: float, slacks: Slacks) -> Step:
        """Minimise `g·d + d·H d / 2`, with `excess + J d ≤ slack` and the weights' signs."""
        constraint, gaps = self._constraint, point.gaps
        lines, places = np.nonzero(priced | worst_comparisons(constraint, gaps))
        tables = [constraint.pulls(gaps, *each) for each in np.column_stack([lines, places])]
        slopes = [self._judged.gradient(point.position.slopes(table)) for table in tables]
        excess = (gaps.excess + inside * gaps.error)[lines, places]

        # A sign is one more inequality, which has no slack.
        outputs, columns = np.nonzero(np.broadcast_to(self._signs, point.weights.shape))
        bounds = np.zeros((len(columns), *point.weights.shape))
        bounds[np.arange(len(columns)), outputs, columns] = -self._signs[columns]
        beyond = -(self._signs * point.weights)[outputs, columns]

        matrix = self._whiten(np.concatenate([slopes, bounds]))
        gradient = self._whiten(point.gradient[None])[0]
        answer = solve_program(gradient, matrix, np.append(excess, beyond), lines, slacks)
        whitened = np.split(answer.x, len(self.curvatures))
        prices, of_bounds = np.split(answer.prices, [len(lines)])
        priced, is_held = np.zeros_like(priced), np.zeros(point.weights.shape, dtype=bool)
        priced[lines, places], is_held[outputs, columns] = prices > 0, of_bounds > 0
        return Step(
            direction=np.array(list(map(Curvature.step, self.curvatures, whitened))),
            pulls=np.tensordot(prices, tables, 1),
            is_held=is_held,
            priced=priced,
            gives_way=answer.gives_way,
            is_spent=answer.is_spent,
        )

    def _whiten(self, gradients: np.ndarray) -> np.ndarray:
        """Take gradients of the shape (count, outputs, weights) to rows of one matrix."""
        return np.hstack(list(map(Curvature.whiten, self.curvatures, gradients.swapaxes(0, 1))))


def _status(point: Point, step: Step, size: float) -> Status:
    """The test of convergence. `size` is how far the next step would move the scores."""
    is_over = (point.gaps.excess > 0).any(axis=1)
    if (is_over & ~step.gives_way).any():  # the step still hopes to meet it
        return Status.OUT_OF_REACH if size < TOLERANCE**2 else Status.UNSETTLED
    if size >= TOLERANCE:
        return Status.UNSETTLED
    return Status.OUT_OF_REACH if (is_over & step.is_spent).any() else Status.CONVERGED


def worst_comparisons(constraint: Constraint, gaps: Gaps) -> np.ndarray:
    """Flag the comparisons that are furthest over, or nearest to it, in whole gaps."""
    excess = gaps.excess / constraint.whole_gap[:, None]
    flags = np.zeros(excess.size, dtype=bool)
    flags[np.argsort(-excess, axis=None, kind="stable")[:WORKING_SET]] = True
    return flags.reshape(excess.shape)
