"""The section "Which control levels stand out?"."""

import numpy as np
import pandas as pd

from fairipm.audit._attributes import of_attribute
from fairipm.audit._findings import Findings
from fairipm.audit._sections.about import About
from fairipm.audit._sections.rows import rows_of

_MOST_LEVELS = 12


class AttributeLevels:
    """One attribute's control levels whose gap is beyond chance, or over the budget."""

    def __init__(self, found: Findings, levels: pd.DataFrame, index: int, about: About) -> None:
        self.name = found.attributes[index].name
        own = of_attribute(levels, self.name)
        # These gaps are between means, so a budget on another metric says nothing of them.
        self.budget = np.nan
        if found.rule.metric == "mean":
            self.budget = found.verdicts["budget"].iloc[index]
        allowed = self.budget * own["higher_mean"] if about.is_relative_mean else self.budget
        is_over = own["gap"] > allowed
        is_clear = own["gap_low"] > 0
        self.n_looked_at = own["level"].nunique()
        self.n_clear = own["level"][is_clear].nunique()
        self.n_by_chance = len(own) * (1 - found.confidence_level)
        self.n_over = own["level"][is_over].nunique()

        standing_out = own[is_over | is_clear]
        self.is_cut_short = len(standing_out) > _MOST_LEVELS
        self.rows = rows_of(standing_out.head(_MOST_LEVELS))
        if about.is_relative_mean:
            for row in self.rows:
                row["relative_gap"] = row["gap"] / row["higher_mean"]


def levels_by_attribute(
    found: Findings, levels: pd.DataFrame, about: About
) -> list[AttributeLevels]:
    return [AttributeLevels(found, levels, index, about) for index in range(len(found.attributes))]
