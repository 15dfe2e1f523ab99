"""A Lagrange multiplier for each cell and cut-off of one attribute. docs/method.md derives them.

At one cut-off, a budget holds if the rates of a stratum's cells lie in a band. What sticks out of
the nearest band is each cell's violation, so the cost does not grow with the number of pairs.
"""

from typing import NamedTuple

import numpy as np

from fairipm._objective.cells import Cells

# Shares of a Newton step that a round adds to the multipliers, and that it pulls with on top.
_KEPT, _PULLED = 0.08, 0.36
# In standard deviations of the scores: the most by which a multiplier may move its own group.
_MOST_SHIFT = 15.0
_FEW_ROWS = 100  # a smaller cell's gap is mostly noise, and may move the model much less
_LEAST_EXPLAINED = 0.01  # of the variance of membership, or a step would have no limit


class Band(NamedTuple):
    """Every rate must be at least `ratio` times the top of the band, less `width`."""

    ratio: float
    width: float
    has_ceiling: bool  # whether a group may be too far above a reference, too


class Response(NamedTuple):
    """The cells' rates, and how they answer a pull. Tables have the shape (cells, cut-offs)."""

    rates: np.ndarray
    densities: np.ndarray  # by how much a rate rises if the cell's values rise by 1
    overlaps: np.ndarray  # (cut-offs, cut-offs): how much of one's pull another feels
    spread: float  # of the values


class Multipliers:
    """A multiplier is in the units of the values, and is positive if its cell is held down."""

    def __init__(self, cells: Cells, n_cut_offs: int, learning_rate: float) -> None:
        self.cells, self._learning_rate = cells, learning_rate
        self.values = np.zeros((cells.size, n_cut_offs))
        terms = cells.terms.unadjusted or cells.terms
        mass = terms.mass[cells.stratum, cells.group]
        self.share = mass / cells.total(mass)[cells.family]
        level_share = (terms.level_mass / terms.level_mass.sum())[terms.level[cells.stratum]]
        total = len(terms.stratum) if terms.weights is None else terms.weights.sum()
        # The share of its level that a cell's stratum holds, which is below 1 for a true outcome.
        of_level = cells.total(mass)[cells.family] / (total * level_share)
        # A pull on the rows of one outcome is resisted by the others that look like them.
        mobility = self._measure_mobility() * of_level
        self._mobility = np.maximum(mobility, _LEAST_EXPLAINED / (self.share * level_share))
        # The fewer rows carry a pull, the more of it goes into memorising them.
        self._limit = _MOST_SHIFT * self.share * level_share * np.sqrt(of_level)
        self._limit *= np.minimum(terms.size[cells.stratum, cells.group] / _FEW_ROWS, 1) ** 2
        self.haste = 1.0  # a factor on the steps that are kept

    def _measure_mobility(self) -> np.ndarray:
        """Return how far a pull of 1 moves each cell, which is little if `X` hides the cell."""
        cells, terms = self.cells, self.cells.terms
        n_rows = len(terms.stratum)
        codes, mobility = np.zeros(n_rows, np.int32), np.zeros(cells.size)
        for group in np.unique(cells.group):
            is_own, carried = cells.group == group, np.zeros(n_rows)
            cells.add_slopes(self.centred(is_own[:, None] * 1.0), codes, carried)
            mobility[is_own] = cells.histograms(codes, 1, carried)[is_own, 0]
        return n_rows * mobility / (1 - self.share)

    def centred(self, table: np.ndarray) -> np.ndarray:
        """Remove the part of a pull that would move all of a stratum's rows alike."""
        return table - self.share[:, None] * self.cells.total(table)[self.cells.family]

    def excess(self, rates: np.ndarray, band: Band) -> np.ndarray:
        """Return by how much each stratum's rates are too far apart: (strata, ...)."""
        cells = self.cells
        if cells.reference is None:
            highest, lowest = cells.total(rates, np.maximum), cells.total(rates, np.minimum)
            return band.ratio * highest - band.width - lowest
        reference = rates[cells.reference]
        beyond = band.ratio * reference - band.width - rates
        if band.has_ceiling:
            beyond = np.maximum(beyond, rates - (2 - band.ratio) * reference - band.width)
        return cells.total(beyond, np.maximum)

    def update(self, response: Response, band: Band) -> np.ndarray:
        """Move the multipliers, and return what to pull with in this round."""
        cells, rates = self.cells, response.rates
        is_active = (self.excess(rates, band) > 0) | (cells.total(np.abs(self.values)) > 0)
        crowding = np.maximum(is_active @ response.overlaps, 1)[cells.family]
        effect = response.densities * self._mobility[:, None] * crowding
        limit = response.spread * self._limit[:, None] / crowding

        def stepped(share: float) -> np.ndarray:
            per_rate = share / (self._learning_rate * effect)
            unheld = rates + self.values / per_rate
            return self._bounded(per_rate * (unheld - self._nearest(unheld, per_rate, band)), limit)

        self.values = stepped(self.haste * _KEPT)
        return self.centred(stepped(_PULLED))

    def _bounded(self, values: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """Where one side of a comparison reaches its limit, the other eases off as much."""
        if (np.abs(values) <= limit).all():
            return values
        total, family = self.cells.total, self.cells.family
        sides = np.maximum(values, 0), np.maximum(-values, 0)
        down, up = (np.minimum(side, limit) for side in sides)
        of_down, of_up = (
            (total(clipped) + 1e-300) / (total(side) + 1e-300)
            for clipped, side in zip((down, up), sides, strict=True)
        )
        kept = np.minimum(of_down, of_up)
        return down * (kept / of_down)[family] - up * (kept / of_up)[family]

    def _nearest(self, rates: np.ndarray, weights: np.ndarray, band: Band) -> np.ndarray:
        """Return the nearest rates that lie in a band, by Newton's method on the band's place."""
        cells = self.cells
        low_slope, low = np.full((cells.size, 1), band.ratio), np.full((cells.size, 1), -band.width)
        high_slope, high = np.ones((cells.size, 1)), np.zeros((cells.size, 1))
        if cells.reference is None:  # the place is the band's top
            highest, lowest = cells.total(rates, np.maximum), cells.total(rates, np.minimum)
            place = (highest + (lowest + band.width) / band.ratio) / 2
        else:  # the place is the reference's rate
            own = np.unique(cells.reference)
            high_slope += 1 - band.ratio
            high += band.width if band.has_ceiling else 1e30
            low_slope[own], high_slope[own], low[own], high[own], place = 1, 1, 0, 0, rates[own]

        def edges(place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return low_slope * place[cells.family] + low, high_slope * place[cells.family] + high

        for _ in range(4):
            floor, ceiling = edges(place)
            slopes = low_slope * (rates <= floor) + high_slope * (rates > ceiling)
            beyond = rates - np.minimum(np.maximum(rates, floor), ceiling)
            curvature = cells.total(weights * slopes**2)
            place = place + cells.total(weights * slopes * beyond) / np.maximum(curvature, 1e-300)
        floor, ceiling = edges(place)
        return np.minimum(np.maximum(rates, floor), ceiling)
