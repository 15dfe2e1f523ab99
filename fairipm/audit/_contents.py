"""All that a page is made from."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from fairipm.audit._numbers import Findings
from fairipm.audit._searches import SearchRecord


class Contents(NamedTuple):
    findings: Findings
    warnings: list[str]
    settings: dict[str, str]
    versions: dict[str, str]
    budget: pd.DataFrame | None = None
    search: SearchRecord | None = None
    changed: Sequence[str] = ()  # the arguments that differ from those of the search's budget
