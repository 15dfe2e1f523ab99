"""What a trainer learns from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fairipm._data.attributes import EncodedGroups
from fairipm._data.terms import Terms


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Validated rows, each of positive weight."""

    X: Any  # a numeric array or CSR matrix, without the offset's column
    offset: np.ndarray | None  # added to the raw output, in the user's units
    target: np.ndarray  # numbers in the user's units, or each label's position among the classes
    weights: np.ndarray | None
    encoded: EncodedGroups | None
    terms: list[Terms]  # for each attribute; empty if there are no groups
