"""The change in unfairness from one model to another, with an interval from the same rows.

A largest gap is not smooth in the CDFs, so its bootstrap depends on where the truth is: near zero,
noise only adds. The interval therefore covers the bootstrap both at the observed CDFs and at the
fairest that the rows allow.
"""

import numpy as np

from fairipm.metrics._comparison import Comparison
from fairipm.metrics._means import Estimate
from fairipm.metrics._measures import Measure, unfairness_by_attribute
from fairipm.metrics._resampling import Resampler, Resampling


class _Draws:
    """One model's bootstrap errors. The seed decides each row's multiplier, which pairs them."""

    def __init__(self, comparison: Comparison, measure: Measure, resampling: Resampling) -> None:
        self._comparison = comparison
        self.value = unfairness_by_attribute(comparison, measure).item()
        statistics = measure.statistics(comparison)
        self._resamplers = [
            Resampler(panel, [statistic], resampling.seed)
            for panel, statistic in zip(comparison.panels, statistics, strict=True)
        ]
        self._errors = [
            np.concatenate(list(each.errors(resampling.n_resamples)), dtype=np.float32)
            for each in self._resamplers
        ]

    def errors(self, kept: float) -> np.ndarray:
        """Return the estimate's errors, were the true gaps this share of those observed."""
        by_panel = []
        for resampler, errors in zip(self._resamplers, self._errors, strict=True):
            truth = resampler.pooled + kept * (resampler.cdfs - resampler.pooled)
            pieces = [truth, *(truth + errors[k : k + 16] for k in range(0, len(errors), 16))]
            by_panel.append(np.concatenate([resampler.values(p).max(axis=(1, 2)) for p in pieces]))
        true, *estimates = self._comparison.by_attribute(np.array(by_panel))[0]
        return np.array(estimates) - true


def change_in_unfairness(
    comparisons: tuple[Comparison, Comparison],
    measures: tuple[Measure, Measure],
    resampling: Resampling,
) -> tuple[float, float, Estimate]:
    """Return one attribute's unfairness before and after, and the change."""
    old, new = (_Draws(*each, resampling) for each in zip(comparisons, measures, strict=True))
    change, risk = new.value - old.value, 1 - resampling.level
    if any(p.doubtful.any() for comparison in comparisons for p in comparison.panels):
        return old.value, new.value, Estimate(change, -measures[1].ceiling, measures[1].ceiling)

    observed = [old.errors(1), new.errors(1)]
    # Two models that nearly agree have nearly the same truth, so one cannot be far the fairer.
    apart = 3 * np.quantile(np.abs(observed[1] - observed[0]), resampling.level) + abs(change)
    choices = []
    for draws, errors in zip((old, new), observed, strict=True):
        scale = max(draws.value, 1e-300)
        least = max(1 - np.quantile(draws.errors(0), resampling.level) / scale, 0)
        choices.append((errors, draws.errors(least), draws.errors(min(least + apart / scale, 1))))
    (old_seen, old_least, old_near), (new_seen, new_least, new_near) = choices
    differences = [
        new_seen - old_seen,
        new_least - old_least,
        new_least - old_near,
        new_near - old_least,
    ]
    ends = np.quantile(differences, [risk / 2, 1 - risk / 2], axis=1, method="weibull")
    # Near a tie between pairs or cut-offs, the plain percentile interval is the better of the two.
    below, above = max(ends[1].max(), -ends[0, 0]), max(-ends[0].min(), ends[1, 0])
    return old.value, new.value, Estimate(change, change - max(below, 0), change + max(above, 0))
