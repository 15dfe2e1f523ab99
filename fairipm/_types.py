"""Type aliases for the public signatures."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Literal, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

# Data frames and series count as ArrayLike, since they convert to arrays.
MatrixLike: TypeAlias = Union[ArrayLike, "sparray", "spmatrix"]
Columns: TypeAlias = ArrayLike | Mapping[Hashable, ArrayLike]
Label: TypeAlias = Hashable
Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None

Auto: TypeAlias = Literal["auto"]
Criterion: TypeAlias = Literal[
    "statistical_parity", "equal_opportunity", "equalized_odds", "risk_parity"
]
KernelName: TypeAlias = Literal["energy", "gaussian", "laplacian"]
RegressionLoss: TypeAlias = Literal["squared_error", "poisson", "gamma", "tweedie"]
RowLoss: TypeAlias = Auto | RegressionLoss | Literal["absolute_error", "log_loss", "zero_one"]
TargetType: TypeAlias = Literal["auto", "classification", "regression"]
ResponseMethod: TypeAlias = Literal["auto", "predict_proba", "decision_function", "predict"]
Favorable: TypeAlias = Literal["high", "low"]
SelectionRate: TypeAlias = float | tuple[float, float] | None
