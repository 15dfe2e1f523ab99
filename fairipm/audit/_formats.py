"""Numbers, labels and lists as the page writes them. The templates use these as filters."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from fairipm._core import Budget
from fairipm._input.labels import label_text

# A smaller number, or a smaller share, is only rounding, and is written as zero.
_LEAST_NUMBER = 1e-12
_LEAST_SHARE = 1e-6
_MEASURE_NAMES = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "log_loss": "Log loss",
    "r2": "R²",
    "d2": "Deviance explained",
    "mae": "Average error",
    "positives_among_selected": "Share of the selected with the outcome",
    "tpr": "True positive rate",
    "fpr": "False positive rate",
    "precision": "Precision",
}


def number(value: float) -> str:
    """Return three decimals, unless the value's size calls for fewer or more."""
    if np.isnan(value):
        return "–"
    if np.isinf(value):
        return "∞" if value > 0 else "-∞"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if _LEAST_NUMBER < abs(value) < 0.001:
        return f"{value:#.2g}"
    return f"{value:z.3f}"


def signed(value: float) -> str:
    return f"+{number(value)}" if value > _LEAST_NUMBER else number(value)


def short(value: float) -> str:
    """Write a setting, such as a budget, with no more digits than it has."""
    return f"{value:,.6g}"


def percent(share: float) -> str:
    if np.isnan(share):
        return "–"
    if _LEAST_SHARE < abs(share) < 0.01:
        return f"{100 * share:.2g}%"
    return f"{share:z.1%}"


def short_percent(share: float) -> str:
    return f"{short(100 * share)}%"


def remaining_percent(share: float) -> str:
    """Write what a share leaves of the whole, such as the 5% of a confidence level of 0.95."""
    return f"{short(100 - 100 * share)}%"


def points(difference: float) -> str:
    """Write the size of a difference between two shares in percentage points."""
    return f"{100 * abs(difference):.1f}"


def whole(count: float) -> str:
    return "–" if np.isnan(count) else f"{count:,.0f}"


def quote(label: Hashable) -> str:
    return f"“{label_text(label)}”"


def measure_name(measure: str) -> str:
    return _MEASURE_NAMES[measure]


def upper_first(text: str) -> str:
    return text[0].upper() + text[1:]


def joined(texts: Iterable[str], most: int = 20) -> str:
    """Write "a, b and c". Beyond `most` items, the rest are only counted."""
    items = list(texts)
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most} more"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def budget(value: Budget) -> str:
    if isinstance(value, Mapping):
        return joined(f"{budget(each)} by {label_text(name)}" for name, each in value.items())
    return "none" if np.isinf(value) else f"{value:,.5g}"
