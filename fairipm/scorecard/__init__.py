"""Turn a linear model into whole points, and into SQL."""

from fairipm.scorecard._card import Scorecard
from fairipm.scorecard._sql import to_sql

__all__ = ["Scorecard", "to_sql"]
