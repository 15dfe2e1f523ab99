"""A network's parameters, and what its first rows fix for all later training."""

from typing import Any, NamedTuple

import numpy as np

from fairipm._data.checks import check_count, check_number, check_option
from fairipm._data.features import describe_columns
from fairipm._network import defaults
from fairipm._network.layers import Scaling
from fairipm._objective.losses import Loss


class NetworkSettings(NamedTuple):
    """The estimator's parameters of the same names."""

    hidden_layer_sizes: list[int]
    standardize: bool
    alpha: float | str
    solver: str
    learning_rate: float | str
    batch_size: int | str
    max_iter: int | str
    unbiased: bool
    random_state: Any

    @property
    def optimiser(self) -> str:
        """What takes the stochastic steps."""
        return "adam" if self.solver == "auto" else self.solver

    def check(self) -> None:
        for size in self.hidden_layer_sizes:
            check_count("hidden_layer_sizes", size)
        if len(self.hidden_layer_sizes) > 100:
            raise ValueError("hidden_layer_sizes must have at most 100 layers.")
        check_option("standardize", self.standardize, (True, False))
        check_number("alpha", self.alpha, also="auto")
        check_option("solver", self.solver, ("auto", "adam", "sgd"))
        check_number("learning_rate", self.learning_rate, strict=True, also="auto")
        check_count("batch_size", self.batch_size, also="auto")
        check_count("max_iter", self.max_iter, also="auto")
        check_option("unbiased", self.unbiased, (True, False))

    def peak_rate(self, variance: float, loss: Loss) -> float:
        if not isinstance(self.learning_rate, str):
            return self.learning_rate
        linear = not self.hidden_layer_sizes
        return defaults.learning_rate(self.optimiser, variance, loss.bounded, linear)

    def l2_weight(self, n_rows: np.ndarray | float, variance: float, loss: Loss) -> Any:
        if not isinstance(self.alpha, str):
            return self.alpha
        return defaults.alpha(n_rows, variance, loss.bounded)


class Units(NamedTuple):
    scaling: Scaling
    varies: np.ndarray  # flags each column that is not constant
    variance: float  # of all the rescaled columns together

    def fitted(self) -> dict[str, Any]:
        # Plain containers, so that a saved model names no class but the estimator's own.
        return {"scaling": self.scaling._asdict(), "variance": self.variance}


def measure_units(
    X: Any, target: np.ndarray, weights: np.ndarray | None, loss: Loss, standardize: bool
) -> Units:
    n_features = X.shape[1]
    if not standardize:
        scaling = Scaling(np.zeros(n_features), np.ones(n_features))
        return Units(scaling, np.ones(n_features, bool), defaults.assumed_variance(n_features))
    center, std, scale, varies = describe_columns("X", X, weights)
    variance = max(float(((std / scale)[varies] ** 2).sum()), 1)
    return Units(Scaling(center, scale, *loss.units(target, weights)), varies, variance)
