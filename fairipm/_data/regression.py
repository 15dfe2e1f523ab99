"""Adjust groups for controls by least squares.

A group's coefficient is linear in the outcome. So it is a set of signed row weights, which stand in
for the group's 0/1 indicator.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components


class Residuals:
    """What least squares on the controls leaves. A *block* is one control level in one stratum.

    The blocks' constants are taken out as means, so only the other controls need a dense system.
    """

    def __init__(
        self, stratum: np.ndarray, level: np.ndarray, covariates: Any, weights: np.ndarray
    ) -> None:
        """A row of weight 0 is left out of the regression."""
        stratum, rows = np.maximum(stratum, 0), np.arange(len(level))
        self.stratum, self.weights = stratum, weights
        self.block = stratum * (level.max() + 1) + level
        masses = np.maximum(np.bincount(self.block, weights), 1e-300)
        self.leverage = weights / masses[self.block]
        self._averaging = sparse.csr_array((self.leverage, (self.block, rows)))
        self._parts = []
        for index in np.unique(stratum) if covariates is not None else []:
            own = sparse.diags_array(1.0 * (stratum == index)) @ covariates
            own = own @ sparse.diags_array((weights @ own.power(2) + 1e-300) ** -0.5)
            means = self._averaging @ own
            gram = own.T @ (own * weights[:, None]) - means.T @ (means * masses[:, None])
            values, vectors = np.linalg.eigh(gram.toarray())
            vectors = vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])
            self._parts.append((own, vectors))
            # As if the columns were orthogonal, but adding up to their rank.
            leverage = weights * own.power(2).sum(axis=1)
            self.leverage = self.leverage + leverage * vectors.shape[1] / (leverage.sum() or 1)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """`values` has the shape (rows, columns)."""
        left = values - (self._averaging @ values)[self.block]
        for own, vectors in self._parts:
            fitted = own @ (vectors @ (vectors.T @ (own.T @ (self.weights[:, None] * left))))
            left = left - fitted + (self._averaging @ fitted)[self.block]
        return left


class Adjustment(NamedTuple):
    residuals: Residuals
    identified: np.ndarray  # (strata, groups): linked to the other groups through shared levels
    confounded: np.ndarray  # (strata, groups): some gap of its own is all in the controls
    solutions: np.ndarray  # (strata, groups, groups): from the indicators' residuals to stand-ins
    is_of_overlap: bool  # whether the adjusted figures speak of the rows where the groups overlap

    def memberships(self, indicators: np.ndarray) -> np.ndarray:
        """Return the stand-ins for `indicators`, or for their expectations: (rows, groups).

        A mean under them is a population's mean, plus the group's coefficient less the average one.
        """
        residuals, result = self.residuals, np.zeros(indicators.shape)
        centred = residuals(indicators)
        population = _population(indicators, centred, self.is_of_overlap)
        for stratum in np.unique(residuals.stratum[residuals.weights > 0]):
            rows = (residuals.stratum == stratum) & (residuals.weights > 0)
            mean = np.average(population[rows], weights=residuals.weights[rows])
            base = population[rows, None] / (mean or 1)
            stand_ins = base + centred[rows] @ self.solutions[stratum]
            result[rows] = stand_ins * self.identified[stratum]
        return result


def overlap(indicators: np.ndarray, centred: np.ndarray) -> np.ndarray:
    """Return the chance that another row with the same controls is in another group."""
    fitted = indicators - centred
    return 1 - (indicators * fitted).sum(axis=1)


def _population(indicators: np.ndarray, centred: np.ndarray, is_of_overlap: bool) -> np.ndarray:
    return overlap(indicators, centred) if is_of_overlap else np.ones(len(indicators))


def regress(
    indicators: np.ndarray,
    residuals: Residuals,
    usable: np.ndarray,
    reference: int | None,
    *,
    as_shares: bool,
    is_of_overlap: bool,
) -> Adjustment:
    """`as_shares` counts a row in each group by its probability, in place of regressing on that."""
    n_strata, n_groups = usable.shape
    centred = residuals(indicators)
    population = _population(indicators, centred, is_of_overlap)
    identified, confounded = np.zeros_like(usable), np.zeros_like(usable)
    solutions = np.zeros((n_strata, n_groups, n_groups))
    for index in np.flatnonzero(usable.any(axis=1)):
        rows = (residuals.stratum == index) & (residuals.weights > 0)
        weights = residuals.weights[rows]
        gram = centred[rows].T @ (weights[:, None] * centred[rows])
        mass = weights @ indicators[rows]
        if as_shares:
            gram += np.diag(mass) - indicators[rows].T @ (weights[:, None] * indicators[rows])
        _, component = connected_components(np.abs(gram) > 1e-12 * mass.sum())
        is_anchored = reference is not None and usable[index, reference]
        main = component[reference] if is_anchored else np.bincount(component, mass).argmax()
        identified[index] = usable[index] & (component == main)
        inverse = linalg.pinvh(gram, atol=1e-12 * mass.sum(), rtol=1e-10)
        lost = np.eye(n_groups) - inverse @ gram  # of a gap to the largest group
        confounded[index] = usable[index] & (np.abs(lost - lost[mass.argmax()]).max(axis=1) > 1e-4)
        in_population = (weights * population[rows]) @ indicators[rows] * identified[index]
        share = in_population / (in_population.sum() or 1)
        solutions[index] = mass.sum() * (inverse - (inverse @ share)[:, None])
    return Adjustment(residuals, identified, confounded, solutions, is_of_overlap)
