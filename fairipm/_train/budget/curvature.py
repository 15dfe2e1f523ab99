"""The Hessian of the loss in one output's weights.

This is the method's `H`. It shapes each step of `solve`, and gives `measure(w)` its drift.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np
from scipy import sparse

from fairipm._data.features import column_counts, dense, row_slices

# So many columns get their full block of the Hessian. Rarer ones get only its diagonal.
_MOST_DENSE = 1024
# A row that decides a weight alone would drift without limit if it were left out.
_MOST_LEVERAGE = 0.9
# Of the Hessian with a diagonal of ones. A direction that curves less counts as changing no score.
_LEAST_EIGENVALUE = 1e-11
_ROW_SIZE = 16  # makes `row_slices` give 4,096 rows at a time


class Curvature:
    """A factor `R` with `RᵀR ≈ H⁻¹`. The weights end with the intercept.

    The columns are centred, which parts them from the intercept. `of_rows` has the second
    derivative of the mean loss in each row's output.
    """

    def __init__(
        self, X: Any, of_rows: np.ndarray, ridge: np.ndarray, people: np.ndarray | None = None
    ) -> None:
        self._X = X
        self.of_rows = of_rows
        self._people = people
        self._mass = of_rows.sum() + 1e-300
        self._centers = of_rows @ X / self._mass
        counts = column_counts(X) if sparse.issparse(X) else np.ones(X.shape[1])
        order = np.argsort(-counts, kind="stable")
        self._common = np.sort(order[:_MOST_DENSE])
        self._rare = np.sort(order[_MOST_DENSE:])

        self._block = np.diag(ridge[self._common])
        self._diagonal = ridge[self._rare].copy()
        for rows in self._slices():
            common, rare = self._split(X[rows])
            common *= np.sqrt(of_rows[rows, None])
            self._block += common.T @ common
            self._diagonal += of_rows[rows] @ rare.power(2)
        self._factorise(np.ones(X.shape[1], dtype=bool))

    def _factorise(self, is_free: np.ndarray) -> None:
        """Compute the factor for the flagged columns, and forget the leverages."""
        self.is_free = is_free
        self._of_rare = _inverse_root(self._diagonal * is_free[self._rare])
        scales = _inverse_root(self._block.diagonal() * is_free[self._common])
        values, vectors = np.linalg.eigh(self._block * scales * scales[:, None])
        # A direction that changes no score, as a full set of one-hot columns has, is left alone.
        values = values * (values > _LEAST_EIGENVALUE)
        self._of_common = scales[:, None] * vectors * _inverse_root(values)
        self._leverages: tuple[np.ndarray, np.ndarray] | None = None

    def among(self, is_free: np.ndarray) -> "Curvature":
        """Return the curvature of a fit in which only some columns' weights can move."""
        if (is_free == self.is_free).all():
            return self
        result = copy(self)
        result._factorise(is_free)
        return result

    def deviations(self) -> np.ndarray:
        """Return the root of the Hessian's diagonal: how far a unit of each weight moves scores."""
        squares = np.full(len(self._centers) + 1, self._mass)
        squares[self._common] = self._block.diagonal()
        squares[self._rare] = self._diagonal
        return np.sqrt(squares)

    def whiten(self, gradients: np.ndarray) -> np.ndarray:
        """Return `R g` for each row of the gradients."""
        of_intercept = gradients[:, -1:]
        centred = gradients[:, :-1] - of_intercept * self._centers
        common = centred[:, self._common] @ self._of_common
        rare = centred[:, self._rare] * self._of_rare
        return np.hstack([common, rare, of_intercept / np.sqrt(self._mass)])

    def step(self, whitened: np.ndarray) -> np.ndarray:
        """Return `Rᵀ x`. So `step(whiten(g))` is `H⁻¹ g`."""
        step = np.empty(len(self._centers))
        step[self._common] = self._of_common @ whitened[: len(self._common)]
        step[self._rare] = self._of_rare * whitened[len(self._common) : -1]
        return np.append(step, whitened[-1] / np.sqrt(self._mass) - self._centers @ step)

    def drift(self, slopes: np.ndarray) -> np.ndarray:
        """Return how far each row's output would move if its person were left out of the fit.

        `slopes` are those of the whole objective, in each row's output.
        """
        if self._leverages is None:
            self._leverages = self._measure_leverages()
        per_slope, leverage = self._leverages
        drift = slopes * per_slope if self._people is None else self._through_person(slopes)
        # To leave a person out also takes their part out of the Hessian.
        return drift / (1 - leverage.clip(0, _MOST_LEVERAGE))

    def _measure_leverages(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `x · H⁻¹ x` for each row, and the share of its output that its person decides."""
        result = np.full(len(self.of_rows), 1 / self._mass)
        for rows in self._slices():
            common, rare = self._split(self._X[rows])
            whitened = common @ self._of_common
            result[rows] += np.einsum("ij,ij->i", whitened, whitened)
            result[rows] += rare.power(2) @ self._of_rare**2
        if self._people is None:
            return result, result * self.of_rows
        return result, self._through_person(self.of_rows)

    def _through_person(self, slopes: np.ndarray) -> np.ndarray:
        """Return `x · H⁻¹ Σ u x` for each row, where the sum runs over its person's rows."""
        assert self._people is not None
        summing = sparse.csr_array((slopes, (self._people, np.arange(len(slopes)))))
        totals = summing @ self._X
        total_slopes = summing.sum(axis=1)
        inverse = self._of_common @ self._of_common.T
        result = total_slopes[self._people] / self._mass
        for rows in self._slices():
            people = self._people[rows]
            common, rare = self._split(self._X[rows])
            all_common, all_rare = self._split(totals[people], total_slopes[people, None])
            result[rows] += np.einsum("ij,ij->i", common @ inverse, all_common)
            result[rows] += rare.multiply(all_rare) @ self._of_rare**2
        return result

    def _split(self, rows: Any, counts: Any = 1.0) -> tuple[np.ndarray, sparse.csr_array]:
        """Split some rows, or sums of `counts` rows, into centred common columns and rare ones."""
        if not len(self._rare):
            return dense(rows) - counts * self._centers, sparse.csr_array((rows.shape[0], 0))
        common = dense(rows[:, self._common]) - counts * self._centers[self._common]
        return common, sparse.csr_array(rows[:, self._rare])

    def _slices(self) -> Iterator[slice]:
        return row_slices(self._X.shape[0], _ROW_SIZE)


def _inverse_root(values: np.ndarray) -> np.ndarray:
    """Return `1 / √value`, or 0 where the value is not positive."""
    return np.where(values > 0, values, np.inf) ** -0.5
