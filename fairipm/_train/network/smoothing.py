"""Estimate each column's effect on fine bands, as smoothly as the data suggest.

This is an additive model, fitted one column at a time. docs/method.md has its prior.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from fairipm._train.noise import noise_of

# All the columns are fitted this many times. Their effects only place edges and priors, so they
# need not settle fully.
N_SWEEPS = 10
# A step has a Student prior. Its long tails let one step be large while its neighbours stay flat.
DEGREES_OF_FREEDOM = 2
# The prior variance of a missing or a special value, in log-odds, logs or variances of the target.
VARIANCE_OF_EXTRAS = 1.0
# A prior's variance is at least this, over the column's whole mass. That shows in no effect, and
# lets a column come back once the others have been fitted.
_LEAST_VARIANCE = 1e-3
# Takes the raw output, and returns the first and second derivatives of the mean loss in each row's.
Derivatives = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass
class Column:
    """One column as codes."""

    codes: np.ndarray  # of each row
    size: int  # so many codes are bands or categories, and the rest missing or special values
    is_ordered: bool
    sign: int  # the monotone direction, or 0


@dataclass
class Curve:
    """One column's effects on one signal, and the prior that they were estimated under."""

    effects: np.ndarray  # of each code
    masses: np.ndarray = field(default_factory=lambda: np.zeros(0))  # their inverse variances
    variance: float = 0.01  # of a typical step, or of a category's effect
    factors: np.ndarray | float = 1.0  # on that variance, for each step


class AdditiveFit(NamedTuple):
    curves: list[Curve]  # one for each column
    raw: np.ndarray  # the sum of the columns' effects on each row
    noise: float  # as `noise_of` gives it


def smoothed(
    columns: Sequence[Column], derivatives: Derivatives, n_rows: int, people: np.ndarray | None
) -> AdditiveFit:
    """Fit the columns' effects to the loss that has these derivatives."""
    curves = [Curve(np.zeros(max(each.codes.max() + 1, each.size))) for each in columns]
    raw = np.zeros(n_rows)
    for _ in range(N_SWEEPS):
        first, second = derivatives(raw)
        noise = noise_of(first, second, people)
        for column, curve in zip(columns, curves, strict=True):
            before = curve.effects
            n_codes = len(before)
            curve.masses = np.bincount(column.codes, second, n_codes) / noise
            totals = curve.masses * before - np.bincount(column.codes, first, n_codes) / noise
            # A link bends within about 1, so a longer Newton step would overshoot.
            change = (_posterior(column, curve, totals) - before).clip(-1, 1)
            curve.effects = before + change
            moved = change[column.codes]
            raw += moved
            first = first + second * moved
    return AdditiveFit(curves, raw, noise)


def _posterior(column: Column, curve: Curve, totals: np.ndarray) -> np.ndarray:
    """Return a column's effects, and renew the curve's prior.

    `totals` has each code's unsmoothed effect times its mass.
    """
    usual = slice(column.size)
    masses = curve.masses[usual] + 1e-12
    mean = totals[usual].sum() / masses.sum()
    centred = totals - curve.masses * mean
    effects = centred / (curve.masses + 1 / VARIANCE_OF_EXTRAS)
    if column.size > 1:
        estimate = _of_steps if column.is_ordered else _of_categories
        for _ in range(2):  # the first pass renews the prior for the second
            effects[usual] = estimate(curve, masses, centred[usual])
    if column.sign:
        result = optimize.isotonic_regression(
            effects[usual], weights=masses, increasing=column.sign > 0
        )
        effects[usual] = result.x
    return mean + effects


def _of_categories(curve: Curve, masses: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the shrunken effects of some categories, and renew the curve's prior."""
    effects = totals / (masses + 1 / curve.variance)
    freedom = masses / (masses + 1 / curve.variance) * (1 - masses / masses.sum())
    curve.variance = _renewed(effects @ effects, freedom.sum(), masses)
    return effects


def _of_steps(curve: Curve, masses: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the smoothed effects of some bands, and renew the curve's prior."""
    variances = curve.variance * curve.factors * np.ones(len(masses) - 1)
    # The posterior's precision is tridiagonal: the masses, and a spring for each step.
    before = np.append(0, 1 / variances)
    after = np.append(1 / variances, 0)
    covariance = linalg.solveh_banded([-before, masses + before + after], np.eye(len(masses)))
    effects = covariance @ totals
    steps = np.diff(effects)
    of_effects = covariance.diagonal()
    posterior_variances = of_effects[1:] + of_effects[:-1] - 2 * covariance.diagonal(1)  # of steps

    squares = (steps**2 + posterior_variances) / curve.variance
    freedom = np.sum(1 - posterior_variances / variances)
    curve.variance = _renewed(np.sum(steps**2 / curve.factors), freedom, masses)
    curve.factors = (DEGREES_OF_FREEDOM + squares) / (DEGREES_OF_FREEDOM + 1)
    return effects


def _renewed(squares: float, freedom: float, masses: np.ndarray) -> float:
    """Return a prior variance of higher marginal likelihood, by Fellner and Schall's update."""
    return float(max(squares / max(freedom, 1e-12), _LEAST_VARIANCE / masses.sum()))
