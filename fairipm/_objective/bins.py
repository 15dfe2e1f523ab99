"""Bin scores in linear time, finely where the rows are crowded."""

from typing import NamedTuple

import numpy as np

_SAMPLE = 512


class Bins(NamedTuple):
    codes: np.ndarray  # each row's bin; equal scores share one
    centers: np.ndarray  # increasing


def bin_scores(scores: np.ndarray, n_bins: int) -> Bins:
    """Cut `sign(u) log(1 + |u|)` evenly, where `u` is the robustly standardised score.

    Even bins of the scores themselves would put most rows in one, given a single outlier or the
    probabilities of a rare event. Quantile bins would need a search for every row.
    """
    lowest, highest = scores.min(), scores.max()
    sample = np.sort(scores[:: len(scores) // _SAMPLE | 1])
    median = sample[len(sample) // 2]
    width = float(highest) - float(lowest)
    if width < 1e-20:
        return Bins(np.zeros(len(scores), np.int32), np.full(n_bins, float(median)))
    deviations = np.sort(np.abs(sample[sample != median] - median))
    spread = float(deviations[len(deviations) // 2]) if len(deviations) else width
    spread = max(spread, 1e-15 * width)  # so that `u` fits in single precision

    ends = (np.array([lowest, sample[0], sample[-1], highest], float) - median) / spread
    low, sample_low, sample_high, high = (np.sign(ends) * np.log1p(np.abs(ends))).tolist()
    low, high = max(low, sample_low - 1), min(high, sample_high + 1)
    step = (high - low) / (n_bins - 1)
    # Each line is one pass over the rows, in place.
    centred = scores - median
    position = np.abs(centred)
    position *= 1 / spread
    position += 1
    np.copysign(np.log(position, out=position), centred, out=position)
    position *= 1 / step
    position += 0.5 - low / step
    index = position.clip(0, n_bins - 1, out=position).astype(np.int32)
    grid = low + step * np.arange(n_bins)
    return Bins(index, median + spread * np.sign(grid) * np.expm1(np.abs(grid)))
