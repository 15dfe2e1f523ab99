"""Compare groups by a regression that has a constant for each control level.

A group's coefficient is linear in the outcome, so it is a set of signed row weights. Those stand in
for the group's 0/1 indicator, and every metric, kernel and budget then applies unchanged.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components


@dataclass(frozen=True, kw_only=True)
class Adjustment:
    """A *block* is one control level within one of the criterion's strata."""

    stratum: np.ndarray
    block: np.ndarray
    weights: np.ndarray  # 0 for a row that is left out of the regression
    identified: np.ndarray  # (strata, groups): linked to the other groups through shared levels
    solutions: np.ndarray  # (strata, groups, groups): from centred indicators to stand-ins

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Subtract from each row of `values`, of shape (rows, columns), the mean of its block."""
        return _centred(values, self.block, self.weights)

    def memberships(self, indicators: np.ndarray) -> np.ndarray:
        """Return the stand-ins for `indicators`, or for their expectations: (rows, groups).

        A mean under them is the stratum's mean, plus the group's coefficient less the average one.
        """
        centred, result = self.centred(indicators), np.zeros(indicators.shape)
        for stratum, solution in enumerate(self.solutions):
            rows = (self.stratum == stratum) & (self.weights > 0)
            result[rows] = (1 + centred[rows] @ solution) * self.identified[stratum]
        return result


def regress(
    indicators: np.ndarray,
    stratum: np.ndarray,
    level: np.ndarray,
    weights: np.ndarray,
    *,
    usable: np.ndarray,
    reference: int | None,
    as_shares: bool,
) -> Adjustment:
    """`as_shares` counts a row in each group by its probability, in place of regressing on that."""
    n_strata, n_groups = usable.shape
    block = np.maximum(stratum, 0) * (level.max() + 1) + level
    centred = _centred(indicators, block, weights)
    identified, solutions = np.zeros_like(usable), np.zeros((n_strata, n_groups, n_groups))
    for index in np.flatnonzero(usable.any(axis=1)):
        rows = (stratum == index) & (weights > 0)
        own, own_weights = centred[rows], weights[rows, None]
        gram, mass = own.T @ (own_weights * own), weights[rows] @ indicators[rows]
        if as_shares:
            gram += np.diag(mass) - indicators[rows].T @ (own_weights * indicators[rows])
        _, component = connected_components(np.abs(gram) > 1e-12 * mass.sum())
        is_anchored = reference is not None and usable[index, reference]
        main = component[reference] if is_anchored else np.bincount(component, mass).argmax()
        identified[index] = usable[index] & (component == main)
        inverse = np.linalg.pinv(gram, rcond=1e-10, hermitian=True)
        share = mass * identified[index] / (mass[identified[index]].sum() or 1)
        solutions[index] = mass.sum() * (inverse - (inverse @ share)[:, None])
    return Adjustment(
        stratum=stratum, block=block, weights=weights, identified=identified, solutions=solutions
    )


def _centred(values: np.ndarray, block: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shares = weights / np.maximum(np.bincount(block, weights), 1e-300)[block]
    averaging = sparse.csr_array((shares, (block, np.arange(len(block)))))
    return values - (averaging @ values)[block]
