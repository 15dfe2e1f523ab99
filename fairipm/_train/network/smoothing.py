"""Estimate each column's effect on fine bands, as smoothly as the data suggest.

This is an additive model, fitted one column at a time. docs/method.md has its prior.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import linalg, optimize

from fairipm._data.people import by_person

# Over all the columns. These effects only place edges and priors, so they need not settle fully.
N_SWEEPS = 10
# Of the prior on a step. Its long tails let one step be large while its neighbours stay flat.
DEGREES_OF_FREEDOM = 2
# Of the prior on a missing or a special value, in log-odds, logs or variances of the target.
VARIANCE_OF_EXTRAS = 1.0
# Takes the raw output, and returns the first and second derivatives of the mean loss in each row's.
Derivatives = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass
class Column:
    """Its first `size` codes are bands or categories, and the others missing or special values."""

    codes: np.ndarray  # of each row
    size: int
    is_ordered: bool
    sign: int  # the monotone direction, or 0


@dataclass
class Curve:
    """One column's effects on one signal, and the prior that they were estimated under."""

    effects: np.ndarray  # of each code
    masses: np.ndarray = field(default_factory=lambda: np.zeros(0))  # their inverse variances
    variance: float = 0.01  # of a typical step, or of a category's effect
    factors: np.ndarray | float = 1.0  # on that, for each step


def noise_of(first: np.ndarray, second: np.ndarray, people: np.ndarray | None) -> float:
    """Return the variance of the loss's slope over its curvature.

    That is 1 over the number of rows, but for weights, overdispersion and a person's likeness.
    """
    variance = max(first @ first, np.sum(by_person(first, people) ** 2))
    return float(max(variance / (second.sum() + 1e-300), 1e-12 / len(first)))


def smoothed(
    columns: Sequence[Column], derivatives: Derivatives, n_rows: int, people: np.ndarray | None
) -> tuple[list[Curve], np.ndarray, float]:
    """Return each column's curve, the sum of their effects on each row, and the noise."""
    curves = [Curve(np.zeros(max(each.codes.max() + 1, each.size))) for each in columns]
    raw = np.zeros(n_rows)
    for _ in range(N_SWEEPS):
        first, second = derivatives(raw)
        noise = noise_of(first, second, people)
        for column, curve in zip(columns, curves, strict=True):
            before, n_codes = curve.effects, len(curve.effects)
            curve.masses = np.bincount(column.codes, second, n_codes) / noise
            pulls = curve.masses * before - np.bincount(column.codes, first, n_codes) / noise
            # A link bends within about 1, so a longer Newton step would overshoot.
            change = (_posterior(column, curve, pulls) - before).clip(-1, 1)
            curve.effects = before + change
            moved = change[column.codes]
            raw += moved
            first = first + second * moved
    return curves, raw, noise


def _posterior(column: Column, curve: Curve, pulls: np.ndarray) -> np.ndarray:
    """Return the effects, given each code's raw estimate times its mass. This renews the prior."""
    usual = slice(column.size)
    masses = curve.masses[usual] + 1e-12
    mean = pulls[usual].sum() / masses.sum()
    centred = pulls - curve.masses * mean
    effects = centred / (curve.masses + 1 / VARIANCE_OF_EXTRAS)
    if column.size > 1:
        estimate = _of_steps if column.is_ordered else _of_categories
        for _ in range(2):  # the first renews the prior for the second
            effects[usual] = estimate(curve, masses, centred[usual])
    if column.sign:
        result = optimize.isotonic_regression(
            effects[usual], weights=masses, increasing=column.sign > 0
        )
        effects[usual] = result.x
    return mean + effects


def _of_categories(curve: Curve, masses: np.ndarray, pulls: np.ndarray) -> np.ndarray:
    effects = pulls / (masses + 1 / curve.variance)
    freedom = masses / (masses + 1 / curve.variance) * (1 - masses / masses.sum())
    curve.variance = _renewed(effects @ effects, freedom.sum(), masses)
    return effects


def _of_steps(curve: Curve, masses: np.ndarray, pulls: np.ndarray) -> np.ndarray:
    variances = curve.variance * curve.factors * np.ones(len(masses) - 1)
    # The posterior's precision is tridiagonal: the masses, and a spring for each step.
    before, after = np.append(0, 1 / variances), np.append(1 / variances, 0)
    covariance = linalg.solveh_banded([-before, masses + before + after], np.eye(len(masses)))
    effects, own = covariance @ pulls, covariance.diagonal()
    steps, doubts = np.diff(effects), own[1:] + own[:-1] - 2 * covariance.diagonal(1)

    squares = (steps**2 + doubts) / curve.variance
    freedom = np.sum(1 - doubts / variances)
    curve.variance = _renewed(np.sum(steps**2 / curve.factors), freedom, masses)
    curve.factors = (DEGREES_OF_FREEDOM + squares) / (DEGREES_OF_FREEDOM + 1)
    return effects


def _renewed(squares: float, freedom: float, masses: np.ndarray) -> float:
    """Raise the marginal likelihood, by Fellner and Schall's update.

    The floor shows in no effect, and lets a column come back once the others have been fitted.
    """
    return float(max(squares / max(freedom, 1e-12), 1e-3 / masses.sum()))
