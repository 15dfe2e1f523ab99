"""Weigh the rows so that the groups have the same controls, and check that they do.

A straight line makes the groups' controls equal only on average. That adjusts a mean, but not a
rate or a distance. docs/method.md derives the *overlap weights* that do.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from fairipm._data.covariates import Covariates
from fairipm._data.regression import Residuals, overlap

# Rows are dropped until the negative weights are this share of the positive ones.
_NEGLIGIBLE = 0.002
_MOST_PASSES = 30
# A gap that the controls still explain counts if it is over two points and three standard errors.
_LARGEST_LEFT = 0.02
_STANDARD_ERRORS = 3
_CHECKED_QUANTILES = 0.1, 0.3, 0.5, 0.7, 0.9
_MOST_CHECKED_ROWS = 20_000
# With this many trees every row is left out by some, which then predict it.
_N_TREES = 30


class Unbalanced(ValueError):
    """The controls cannot be balanced, so no rate or distance can be adjusted for them."""


def within_overlap(
    indicators: np.ndarray, weights: np.ndarray, residuals_of: Callable[[np.ndarray], Residuals]
) -> Residuals:
    """Fit the groups on the controls, among the rows that have counterparts in another group.

    Where one group is alone, its fitted chance passes 1, and its rows would weigh less than
    nothing. They are dropped, and the others are fitted again. `residuals_of` takes row weights.
    """
    for _ in range(_MOST_PASSES):
        residuals = residuals_of(weights)
        overlap_weights = weights * overlap(indicators, residuals(indicators))
        negative_mass = -overlap_weights[overlap_weights < 0].sum()
        positive_mass = overlap_weights[overlap_weights > 0].sum()
        if negative_mass <= _NEGLIGIBLE * positive_mass:
            break
        weights = weights * (overlap_weights >= 0)
    return residuals


class BalanceCheck:
    """Looks with a forest for what the controls say of the groups beyond what was balanced."""

    def __init__(
        self, indicators: np.ndarray, residuals: Residuals, covariates: Covariates
    ) -> None:
        self._residuals = residuals
        self._covariates = covariates
        self._centred = residuals(indicators)

    @cached_property
    def _missed(self) -> tuple[np.ndarray, np.ndarray]:
        """Some rows, and how far each one's chance of each group lies from the fitted chance."""
        residuals = self._residuals
        covariates = self._covariates
        controls = np.column_stack([residuals.block, covariates.factors, covariates.ranks()])
        rows = np.lexsort(controls.T)
        rows = rows[residuals.weights[rows] > 0]
        rows = rows[:: 1 + len(rows) // _MOST_CHECKED_ROWS]
        forest = ExtraTreesRegressor(
            _N_TREES, min_samples_leaf=10, bootstrap=True, oob_score=True, random_state=0
        )
        forest.fit(controls[rows], self._centred[rows])
        return rows, forest.oob_prediction_

    def fails(self, values: np.ndarray, rows: np.ndarray) -> bool:
        """Tell whether what the balance missed would show as a gap in one stratum's values."""
        weights = np.zeros(len(self._centred))
        weights[rows] = self._residuals.weights[rows]
        is_above = np.zeros((len(weights), len(_CHECKED_QUANTILES)))
        is_above[rows] = values[:, None] > np.quantile(values, _CHECKED_QUANTILES)
        unexplained = self._unexplained(is_above, weights)

        checked, missed = self._missed
        weights = weights[checked, None]
        centred = self._centred[checked]
        unexplained = unexplained[checked]
        scale = (weights * centred**2).sum(axis=0)[:, None]
        gaps = (weights * missed).T @ unexplained
        errors = np.sqrt(((weights * centred) ** 2).T @ unexplained**2)
        tolerated = np.maximum(_LARGEST_LEFT * scale, _STANDARD_ERRORS * errors)
        return bool((np.abs(gaps) > tolerated + 1e-9 * weights.sum()).any())

    def _unexplained(self, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the columns less what the balanced controls and the groups themselves explain."""
        centred = self._centred
        left = self._residuals(columns)
        weighted = centred.T * weights
        left -= centred @ np.linalg.lstsq(weighted @ centred, weighted @ left, rcond=1e-10)[0]
        return left
