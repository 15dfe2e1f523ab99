"""Adjust groups for controls by least squares.

A group's coefficient is linear in the outcome. So it is a set of signed row weights, which stand in
for the group's 0/1 indicator.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

# A direction whose eigenvalue is below this, among columns of unit size, is taken as redundant.
_SMALLEST_EIGENVALUE = 1e-10
# An entry of the groups' Gram matrix under this share of the total weight is only rounding.
_ROUNDING = 1e-12
# A gap is confounded if the regression cannot recover more than this share of it.
_MOST_LOST = 1e-4


class Residuals:
    """What least squares on the controls leaves. A *block* is one control level in one stratum.

    The blocks' constants are taken out as means, so only the other controls need a dense system.
    """

    def __init__(
        self, stratum: np.ndarray, level: np.ndarray, covariates: Any, weights: np.ndarray
    ) -> None:
        """Prepare the regression within each stratum. A row of weight 0 is left out of it."""
        self.stratum = np.maximum(stratum, 0)
        self.weights = weights
        self.block = self.stratum * (level.max() + 1) + level
        masses = np.maximum(np.bincount(self.block, weights), 1e-300)
        self.leverage = weights / masses[self.block]
        self._averaging = sparse.csr_array((self.leverage, (self.block, np.arange(len(level)))))
        self._parts: list[tuple[Any, np.ndarray]] = []
        if covariates is None:
            return
        for index in np.unique(self.stratum):
            columns = self._unit_columns(covariates, index)
            basis = self._orthonormal_basis(columns, masses)
            self._parts.append((columns, basis))
            # This treats the columns as orthogonal, but makes the leverages add up to their rank.
            leverage = weights * columns.power(2).sum(axis=1)
            rank = basis.shape[1]
            self.leverage = self.leverage + leverage * rank / (leverage.sum() or 1)

    def _unit_columns(self, covariates: Any, stratum: int) -> Any:
        """Return the covariates with zeros outside one stratum, each scaled to a norm of 1."""
        is_inside = self.stratum == stratum
        columns = sparse.diags_array(is_inside.astype(float)) @ covariates
        squared_norms = self.weights @ columns.power(2)
        return columns @ sparse.diags_array((squared_norms + 1e-300) ** -0.5)

    def _orthonormal_basis(self, columns: Any, masses: np.ndarray) -> np.ndarray:
        """Return combinations of the columns that are orthonormal once the blocks' means are out.

        `masses` holds each block's total weight.
        """
        means = self._averaging @ columns
        gram = columns.T @ (columns * self.weights[:, None]) - means.T @ (means * masses[:, None])
        values, vectors = np.linalg.eigh(gram.toarray())
        is_kept = values > _SMALLEST_EIGENVALUE
        return vectors[:, is_kept] / np.sqrt(values[is_kept])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of `values`, which have the shape (rows, columns)."""
        left = values - (self._averaging @ values)[self.block]
        for columns, basis in self._parts:
            coordinates = basis.T @ (columns.T @ (self.weights[:, None] * left))
            fitted = columns @ (basis @ coordinates)
            left = left - fitted + (self._averaging @ fitted)[self.block]
        return left


class Adjustment(NamedTuple):
    """The regression of the groups' indicators on the controls, stratum by stratum."""

    residuals: Residuals
    identified: np.ndarray  # (strata, groups): linked to the other groups through shared levels
    confounded: np.ndarray  # (strata, groups): some gap of its own is all in the controls
    solutions: np.ndarray  # (strata, groups, groups): from the indicators' residuals to stand-ins
    is_of_overlap: bool  # whether the adjusted figures speak of the rows where the groups overlap

    def memberships(self, indicators: np.ndarray) -> np.ndarray:
        """Return the stand-ins for `indicators`, or for their expectations: (rows, groups).

        A mean under them is a population's mean, plus the group's coefficient less the average one.
        """
        residuals = self.residuals
        result = np.zeros(indicators.shape)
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
    """Return each row's weight in the population that the adjusted figures speak of."""
    return overlap(indicators, centred) if is_of_overlap else np.ones(len(indicators))


def regress(
    indicators: np.ndarray,
    residuals: Residuals,
    populated: np.ndarray,
    reference: int | None,
    *,
    as_shares: bool,
    is_of_overlap: bool,
) -> Adjustment:
    """Solve for the groups' stand-ins in each stratum, among the `populated` cells.

    `as_shares` counts a row in each group by its probability, in place of regressing on that.
    """
    n_strata, n_groups = populated.shape
    centred = residuals(indicators)
    population = _population(indicators, centred, is_of_overlap)
    identified = np.zeros_like(populated)
    confounded = np.zeros_like(populated)
    solutions = np.zeros((n_strata, n_groups, n_groups))
    for index in np.flatnonzero(populated.any(axis=1)):
        rows = (residuals.stratum == index) & (residuals.weights > 0)
        weights = residuals.weights[rows]
        gram = centred[rows].T @ (weights[:, None] * centred[rows])
        mass = weights @ indicators[rows]
        if as_shares:
            gram += np.diag(mass) - indicators[rows].T @ (weights[:, None] * indicators[rows])
        inverse = linalg.pinvh(gram, atol=_ROUNDING * mass.sum(), rtol=1e-10)
        identified[index] = _identified(gram, mass, populated[index], reference)
        confounded[index] = populated[index] & _confounded(gram, inverse, mass)
        in_population = (weights * population[rows]) @ indicators[rows] * identified[index]
        share = in_population / (in_population.sum() or 1)
        solutions[index] = mass.sum() * (inverse - (inverse @ share)[:, None])
    return Adjustment(residuals, identified, confounded, solutions, is_of_overlap)


def _identified(
    gram: np.ndarray, mass: np.ndarray, populated: np.ndarray, reference: int | None
) -> np.ndarray:
    """Flag the populated groups that shared levels link to the reference, or to most weight."""
    _, component = connected_components(np.abs(gram) > _ROUNDING * mass.sum())
    if reference is not None and populated[reference]:
        main = component[reference]
    else:
        main = np.bincount(component, mass).argmax()
    return populated & (component == main)


def _confounded(gram: np.ndarray, inverse: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Flag the groups whose gap to the largest group the regression cannot recover."""
    lost = np.eye(len(gram)) - inverse @ gram
    return np.abs(lost - lost[mass.argmax()]).max(axis=1) > _MOST_LOST
