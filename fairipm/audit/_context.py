"""What the page tells beside the findings."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import pandas as pd

from fairipm.audit._searches import SearchRecord


class Context(NamedTuple):
    """How the audit was made. Only a fitted model gives the fields that have a default."""

    title: str
    warnings: list[str]
    settings: dict[str, str]
    search: SearchRecord | None = None
    differences: Sequence[str] = ()  # between the audit's question and that of the model's budget
    offset: str | None = None  # its name among the drivers
    movers: pd.DataFrame | None = None
    reversals: Sequence[Hashable] = ()  # the features whose effect has turned round
    is_reweighted: bool = False
