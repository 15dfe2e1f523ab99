"""The section "Whose scores move the most?"."""

from collections.abc import Hashable
from typing import NamedTuple

import pandas as pd

from fairipm._input.labels import label_text
from fairipm.audit._sections.about import About
from fairipm.audit._sections.rows import Row, rows_of

_MOST_MOVES = 4  # in each direction


class Move(NamedTuple):
    """How one category or band of a feature moves."""

    condition: str  # such as "job = clerk" or "age > 50"
    kind: str  # of the size: a change in the share "selected", or a "relative" or "absolute" one
    size: float
    row: Row


class MoversSection:
    def __init__(self, movers: pd.DataFrame, about: About) -> None:
        large = movers[movers["is_large"]]
        self.n_levels = len(large)
        self.has_change = bool(large["change"].notna().any())
        self.has_gains = bool(large["gained"].notna().any())
        direction = large["change"] if self.has_change else large["gained"] - large["lost"]
        rises = large[direction > 0].head(_MOST_MOVES)
        falls = large[direction < 0].head(_MOST_MOVES)
        self.moves = [_move(row, about) for row in rows_of(rises) + rows_of(falls)]


def largest_moves(movers: pd.DataFrame, about: About) -> dict[str, Move]:
    """Return the largest "rise" and the largest "fall" in scores, as far as there are any."""
    large = movers[movers["is_large"]]
    rises = large[large["change"] > 0]
    falls = large[large["change"] < 0]
    moves = {}
    for direction, table in ("rise", rises), ("fall", falls):
        if not table.empty:
            largest = rows_of(table.head(1))[0]
            moves[direction] = _move(largest, about)
    return moves


def _move(row: Row, about: About) -> Move:
    condition = _condition(row["feature"], row["level"])
    if pd.isna(row["change"]):
        return Move(condition, "selected", (row["gained"] - row["lost"]) / row["n"], row)
    are_amounts = not about.classes and row["baseline"] > 0 and row["model"] > 0
    if are_amounts and about.is_proportional:
        return Move(condition, "relative", row["change"] / row["baseline"], row)
    return Move(condition, "absolute", row["change"], row)


def _condition(feature: Hashable, level: Hashable) -> str:
    """Say which rows a level holds. The name of a band, such as "x > 50", has x for the feature."""
    if isinstance(level, str):
        is_band = "x" in level.split() and ("≤" in level or ">" in level)
        if is_band:
            return level.replace("x", label_text(feature))
    return f"{label_text(feature)} = {label_text(level)}"
