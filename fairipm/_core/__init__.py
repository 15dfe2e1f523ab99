"""The base of everything: warnings, docstrings, saved state and, in this file, the types."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

# Data frames and series count as ArrayLike, since they convert to arrays.
MatrixLike: TypeAlias = Union[ArrayLike, "sparray", "spmatrix"]
Columns: TypeAlias = ArrayLike | Mapping[Hashable, ArrayLike]
ColumnKeys: TypeAlias = Hashable | Sequence[Hashable]
Label: TypeAlias = Hashable
Budget: TypeAlias = float | Mapping[Hashable, float]
Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None

Auto: TypeAlias = Literal["auto"]
Criterion: TypeAlias = Literal[
    "statistical_parity", "equal_opportunity", "equalized_odds", "risk_parity"
]
TargetType: TypeAlias = Literal["auto", "classification", "regression"]
ResponseMethod: TypeAlias = Literal["auto", "predict_proba", "decision_function", "predict"]
Favorable: TypeAlias = Literal["high", "low"]
SelectionRate: TypeAlias = float | tuple[float, float] | None
