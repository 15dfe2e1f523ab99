"""Who gets the favourable outcome: a threshold, a share of the rows, or a range of shares."""

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fairipm._data.checks import check_option
from fairipm._types import SelectionRate
from fairipm._warnings import warn

if TYPE_CHECKING:
    from fairipm.metrics._comparison import Comparison

# How far ties may push the share of selected rows past the requested one without a warning.
_TIE_TOLERANCE = 0.05


class NobodySelected(ValueError):
    """No ratio exists. A search passes over such a candidate."""


class Cuts(NamedTuple):
    """Every cut from `low` to `high`. A cut parts the values at or below it from those above."""

    low: float
    high: float
    favorable: str

    def among(self, values: np.ndarray) -> np.ndarray:
        """Return the cuts at which the rates among these values can differ."""
        return np.append(self.low, values[(self.low < values) & (values <= self.high)])

    def selects(self, values: np.ndarray) -> np.ndarray:
        """Flag the values that get the favourable outcome at the most lenient cut."""
        return values <= self.high if self.favorable == "low" else values > self.low

    def rates(self, cdf: np.ndarray) -> np.ndarray:
        """Turn the shares at or below cuts into favourable rates."""
        rates = np.clip(1.0 * cdf if self.favorable == "low" else 1.0 - cdf, 0, 1)
        return np.where(rates < 1e-14, 0, rates)  # a sum of shares can fall short of 1


@dataclass(frozen=True)
class Decision:
    """The caller's rule for who gets the favourable outcome."""

    threshold: float | None = None
    selection_rate: SelectionRate = None
    favorable: str = "high"

    def check(self) -> None:
        check_option("favorable", self.favorable, ("high", "low"))
        if self.threshold is not None and self.selection_rate is not None:
            raise ValueError("Pass one of threshold and selection_rate, not both.")
        if self.threshold is not None and not _is_number(self.threshold):
            raise ValueError(f"threshold must be a finite number; got {self.threshold!r}.")
        if self.selection_rate is not None:
            rates = np.ravel(np.asarray(self.selection_rate, dtype=object))
            is_pair = len(rates) in (1, 2) and all(map(_is_number, rates))
            if not (is_pair and 0 < rates[0] <= rates[-1] <= 1):
                raise ValueError(
                    "selection_rate must be a share above 0 and at most 1, or a (low, high) pair "
                    f"of them, such as (0.3, 0.9); got {self.selection_rate!r}."
                )

    @property
    def has_cut_off(self) -> bool:
        return self.threshold is not None or self.selection_rate is not None

    @property
    def rate_range(self) -> tuple[float, float]:
        rates = np.ravel(np.asarray(self.selection_rate))
        return float(rates[0]), float(rates[-1])

    def applies_to(self, comparison: "Comparison") -> bool:
        return self.has_cut_off or comparison.predictions.hard

    def cuts(self, comparison: "Comparison", column: int = 0) -> Cuts:
        """Place the cut-offs among all the rows, whichever of them are compared."""
        hard, classes = comparison.predictions.hard, comparison.predictions.classes
        if not self.applies_to(comparison):
            raise ValueError(
                "y_pred holds scores, so the ratio needs a cut-off. Pass threshold=, or "
                "selection_rate= as the share of all rows that get the favourable outcome."
            )
        parts_zero_from_one = classes == [0, 1] and 0 < (self.threshold or 0) <= 1
        if hard and self.has_cut_off and not parts_zero_from_one:
            raise ValueError(
                "y_pred is read as class labels, which need no cut-off. Leave out threshold and "
                "selection_rate or, if it holds scores, pass target_type='regression'."
            )
        if self.selection_rate is None:
            threshold = 0.5 if self.threshold is None else self.threshold
            if comparison.dtype in (np.float16, np.float32) and comparison.quantity == "Score":
                threshold = comparison.dtype.type(threshold)  # a float32 0.7 lies below 0.7
            cut = np.nextafter(float(threshold), -np.inf)
            return Cuts(cut, cut, self.favorable)
        values = comparison.values[:, column]
        weights = comparison.value_weights
        cuts, reached = cuts_at_rates(values, weights, self.rate_range, self.favorable)
        if reached[0] > self.rate_range[1] + max(_TIE_TOLERANCE, 1 / len(values)):
            warn(
                f"Many rows share a score, so no cut-off gives selection_rate={self.selection_rate}"
                f". The nearest one that selects at least that share selects {reached[0]:.1%}."
            )
        return cuts


def cuts_at_rates(
    values: np.ndarray, weights: np.ndarray | None, rates: tuple[float, float], favorable: str
) -> tuple[Cuts, np.ndarray]:
    """For each rate, take the strictest cut that selects at least that share. Ties stay together.

    Also return the two shares that are selected.
    """
    sign = 1 if favorable == "low" else -1
    distinct, index = np.unique(sign * values, return_inverse=True)
    selected = np.cumsum(np.bincount(index, weights))
    selected = selected / selected[-1]
    last = np.searchsorted(selected, np.multiply(rates, 1 - 1e-12))
    ends = distinct[last] if sign == 1 else np.nextafter(-distinct[last], -np.inf)
    return Cuts(ends.min(), ends.max(), favorable), selected[last]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and bool(np.isfinite(float(value)))
