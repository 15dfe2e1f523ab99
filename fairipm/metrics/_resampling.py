"""Permutation and bootstrap draws of the metrics, from values that are sorted only once."""

from collections.abc import Sequence

import numpy as np

from fairipm.metrics._comparison import Comparison, Panel, Worst, worst_pairs
from fairipm.metrics._distances import Sample, make_sample
from fairipm.metrics._measures import Measure


class Resampler:
    """Draws have shape (n_resamples, measures). Bins and bandwidths stay as observed."""

    def __init__(
        self, comparison: Comparison, measures: Sequence[Measure], rng: np.random.Generator
    ) -> None:
        self._rng = rng
        self._distances = comparison.distances(measures)
        # A stratum's panels hold the same rows, which must be resampled together.
        self._strata = {panel.stratum: panel for panel in comparison.panels}
        self._panels = [panel.sorted() for panel in comparison.panels]
        self._members = [panel.members() for panel in self._panels]
        self.samples = [panel.samples(is_sorted=True) for panel in self._panels]

    def observed(self) -> list[Worst]:
        return worst_pairs(self.samples, self._distances)

    def permuted(self, n_resamples: int) -> np.ndarray:
        """Draw the metrics of a fair model, by shuffling the values within each stratum.

        A weight stays with its group, since a group's weights decide how noisy its CDF is.
        """
        draws = []
        for _ in range(n_resamples):
            orders = {key: self._rng.permutation(p.rows) for key, p in self._strata.items()}
            samples = []
            for panel in self._panels:
                source, rows = self._strata[panel.stratum], orders[panel.stratum][panel.rows]
                weights = None if source.weights is None else source.weights[rows]
                shuffled = panel._replace(groups=source.groups[rows], weights=weights)
                samples.append(shuffled.samples(is_sorted=True))
            draws.append(self._values(samples))
        return np.array(draws)

    def bootstrapped(self, n_resamples: int, *, centred: bool) -> np.ndarray:
        """Draw the metrics after resampling each cell with replacement.

        If `centred`, each CDF has the observed one subtracted, so that a draw is the size of the
        sampling error in the gap instead of the size of the gap.
        """
        members = {key: panel.members() for key, panel in self._strata.items()}
        draws = []
        for _ in range(n_resamples):
            counts = {key: self._counts(cells) for key, cells in members.items()}
            parts = zip(self._panels, self._members, self.samples, strict=True)
            draws.append(
                self._values(
                    [_reweighed(*part, counts[part[0].stratum], centred) for part in parts]
                )
            )
        return np.array(draws)

    def _counts(self, members: dict[int, np.ndarray]) -> np.ndarray:
        drawn = np.concatenate([self._rng.choice(rows, len(rows)) for rows in members.values()])
        return np.bincount(drawn, minlength=len(drawn))

    def _values(self, samples: list[dict[int, Sample]]) -> list[float]:
        return [worst.value for worst in worst_pairs(samples, self._distances)]


def noise_floor(permuted: np.ndarray) -> np.ndarray:
    """What a perfectly fair model exceeds only one time in twenty."""
    return np.quantile(permuted, 0.95, axis=0)


def _reweighed(
    panel: Panel,
    members: dict[int, np.ndarray],
    observed: dict[int, Sample],
    counts: np.ndarray,
    centred: bool,
) -> dict[int, Sample]:
    weights = counts[panel.rows] if panel.weights is None else counts[panel.rows] * panel.weights
    samples = {}
    for group, (values, cdf) in observed.items():
        drawn = make_sample(values, weights[members[group]])
        samples[group] = Sample(values, drawn.cdf - cdf) if centred else drawn
    return samples
