"""Numbers, labels and lists as a reader should see them."""

import re
from collections.abc import Hashable, Iterable

import numpy as np

from fairipm._data.groups import label_text

RULE_OF_THUMB = 0.8
METRICS = {
    "kolmogorov": "the largest gap between groups",
    "wasserstein": "the Wasserstein distance between groups",
    "lp": "the Lp distance between groups",
    "kernel": "the kernel distance between groups",
    "total_variation": "the total variation between groups",
    "ratio": "1 minus the lowest impact ratio",
}


def number(value: float) -> str:
    """Return three decimals, unless the value's size calls for fewer or more."""
    if not np.isfinite(value):
        return "–" if np.isnan(value) else "∞" if value > 0 else "-∞"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:#.2g}" if 1e-12 < abs(value) < 0.01 else f"{value:z.3f}"


def percent(share: float) -> str:
    if np.isnan(share):
        return "–"
    return f"{100 * share:.2g}%" if 1e-6 < share < 0.01 else f"{share:z.1%}"


def span(low: float, high: float) -> str:
    return f"{number(low)} to {number(high)}"


def plausibly(value: float, low: float, high: float) -> str:
    return f"{number(value)} (plausibly {span(low, high)})"


def quote(label: Hashable) -> str:
    return f"“{label_text(label)}”"


def count(n: float, noun: str) -> str:
    return f"{n:,.0f} {noun}" + "s" * (round(n) != 1)


def joined(texts: Iterable[str], most: int = 20) -> str:
    items = list(texts)
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def round_edges(text: str) -> str:
    """Round the edges of a bin of y, which are some row's own outcome to ten digits."""
    edge = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
    pattern = rf"(?<=\by ≤ ){edge}|{edge}(?= < y\b)"
    return re.sub(pattern, lambda match: f"{float(f'{float(match[0]):.4g}'):,.10g}", text)


def stratum_text(stratum: str) -> str:
    """Return a stratum's name, which is blank if it holds all rows."""
    return round_edges(stratum.removeprefix("all rows").removeprefix(", "))
