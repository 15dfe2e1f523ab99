"""Put several items into the sentence of an error or a warning."""

from collections.abc import Iterable, Sequence
from typing import Any


def listed(items: Sequence[Any], most: int = 6, total: int | None = None) -> str:
    """Join the first few items for a message. `total` counts them, if only some are given."""
    total = len(items) if total is None else total
    rest = f" and {total - most} more" if total > most else ""
    return ", ".join(map(str, items[:most])) + rest


def quoted(items: Iterable[Any], most: int = 6) -> str:
    """Join the first few labels for a message, as they would be typed."""
    if not isinstance(items, list):
        items = list(items)
    return listed([repr(item) for item in items[:most]], most, total=len(items))
