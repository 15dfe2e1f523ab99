"""A network's parameters, what "auto" means, and what its first rows fix for all later training."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.linear_model import RidgeCV

from fairipm._core import Auto, Seed
from fairipm._data.features import describe_columns
from fairipm._data.problem import Problem
from fairipm._input.checks import check_count, check_number, check_option
from fairipm._objective.losses import Loss
from fairipm._train.network.layers import Scaling

# In fit, the automatic learning rate is divided by 1 + DAMPING * λ. The penalty's noise grows with
# λ, and at the full rate it walks the weights to where the loss is too weak to pull them back.
DAMPING = 0.2
MOST_TO_FINISH = 2_000_000  # rows, times classes if there are over two, that L-BFGS takes on


@dataclass(eq=False, repr=False, kw_only=True)
class NetworkSettings:
    """The networks' parameters of these names.

    Parameters
    ----------
    hidden_layer_sizes : tuple of int, default=(32,)
        The widths of the ReLU layers. `()` is a linear model.
    max_bins : int or None, default=None
        Cut each numeric column into at most this many bands, at round edges. A linear model is
        then a scorecard or a rating table, in which neighbouring bands that are alike are merged.
    standardize : bool, default=True
        Rescale the features and a numeric target internally, so that the defaults and λ suit any
        units. Weights and predictions are always in your units.
    alpha : float or "auto", default="auto"
        The objective includes `alpha / 2` times the sum of the squared (rescaled) weights. In a
        linear model, "auto" smooths each column's bands as far as the data suggest.
    solver : {"auto", "adam", "sgd"}, default="auto"
        Adam, or plain stochastic gradient descent. "auto" is Adam, after which `fit` finishes a
        linear model by L-BFGS on all rows, so that its coefficients do not depend on the seed.
    learning_rate : float or "auto", default="auto"
        In `fit`, the peak of a cosine schedule. In `partial_fit`, a number is held constant and
        "auto" decreases.
    batch_size : int or "auto", default="auto"
        Rows a step. In `partial_fit` a batch grows if it must, to hold two rows of every cell.
    max_iter : int or "auto", default="auto"
        The number of epochs in `fit`.
    unbiased : bool, default=True
        False trains on the biased plug-in estimate of the penalty, as a baseline.
    random_state : int, RandomState or None, default=None
        Seeds the initial weights and the batches. The same integer gives the same model.
    """

    hidden_layer_sizes: Sequence[int] = (32,)
    max_bins: int | None = None
    standardize: bool = True
    alpha: float | Auto = "auto"
    solver: Literal["auto", "adam", "sgd"] = "auto"
    learning_rate: float | Auto = "auto"
    batch_size: int | Auto = "auto"
    max_iter: int | Auto = "auto"
    unbiased: bool = True
    random_state: Seed = None


def network_settings(parameters: dict[str, Any]) -> NetworkSettings:
    """Return a checked copy of an estimator's settings."""
    settings = NetworkSettings(**{k.name: parameters[k.name] for k in fields(NetworkSettings)})
    sizes: Any = settings.hidden_layer_sizes
    settings.hidden_layer_sizes = list(sizes) if np.iterable(sizes) else [sizes]
    for size in settings.hidden_layer_sizes:
        check_count("hidden_layer_sizes", size)
    if len(settings.hidden_layer_sizes) > 100:
        raise ValueError("hidden_layer_sizes must have at most 100 layers.")
    if settings.max_bins is not None:
        check_count("max_bins", settings.max_bins, low=2)
    check_option("standardize", settings.standardize, (True, False))
    check_number("alpha", settings.alpha, also="auto")
    check_option("solver", settings.solver, ("auto", "adam", "sgd"))
    check_number("learning_rate", settings.learning_rate, strict=True, also="auto")
    check_count("batch_size", settings.batch_size, also="auto")
    check_count("max_iter", settings.max_iter, also="auto")
    check_option("unbiased", settings.unbiased, (True, False))
    return settings


def optimiser_of(settings: NetworkSettings) -> Literal["adam", "sgd"]:
    """Name what takes the stochastic steps."""
    return "adam" if settings.solver == "auto" else settings.solver


class Units(NamedTuple):
    scaling: Scaling
    varies: np.ndarray  # flags each column that is not constant
    variance: float  # of all the rescaled columns together


def measure_units(problem: Problem, loss: Loss, standardize: bool) -> Units:
    target, weights, n_features = problem.target, problem.weights, problem.X.shape[1]
    if not standardize:
        # The total variance goes unmeasured, so the number of features stands in for it.
        scaling = Scaling(np.zeros(n_features), np.ones(n_features))
        return Units(scaling, np.ones(n_features, bool), min(n_features, 100))
    center, std, scale, varies = describe_columns("X", problem.X, weights)
    variance = max(float(((std / scale)[varies] ** 2).sum()), 1)
    return Units(Scaling(center, scale, *loss.units(target, weights)), varies, variance)


def batch_size(settings: NetworkSettings, problem: Problem) -> int:
    """Choose a power of two from a few wide bands, so that folds rarely differ and recompile."""
    if not isinstance(settings.batch_size, str):
        return settings.batch_size
    n_rows, n_features = problem.X.shape
    n_cells = sum(int(terms.compared.sum()) for terms in problem.terms)
    by_rows = 256 if n_rows < 500_000 else 1024
    # Every step updates all the weights, which only a large batch repays when X is very wide.
    wanted = max(by_rows, 32 * min(n_cells, 16), min(n_features // 32, n_rows // 16, 4096))
    return 1 << (wanted - 1).bit_length()


def n_epochs(settings: NetworkSettings, n_rows: int, steps_per_epoch: int) -> int:
    if not isinstance(settings.max_iter, str):
        return int(settings.max_iter)
    steps = min(max(25 * math.sqrt(n_rows), 1000), 20_000) * (4 if settings.solver == "sgd" else 1)
    return max(2, math.ceil(steps / steps_per_epoch))


def l2_weight(settings: NetworkSettings, n_rows: Any, variance: float, loss: Loss) -> Any:
    """A normal prior on the weights, tighter as the rescaled features' total `variance` grows.

    Keeping the scores' prior variance fixed takes the power 1 for a linear model and 1/2 for one
    hidden layer; validation rows favoured a power in between. The cap stops the prior from
    switching off every hidden unit when there are more features than rows.
    """
    if not isinstance(settings.alpha, str):
        return settings.alpha
    return np.minimum((0.6 if loss.bounded else 1.5) * variance**0.75 / n_rows, 0.07)


def tightening(X: Any, units: Units, residuals: np.ndarray, loss: Loss) -> float:
    """Return the factor on "auto" `alpha` for hidden layers, which would memorise a noisy target.

    It follows the share of the residuals that a ridge regression leaves, on rows that it left out.
    """
    step = len(residuals) // 1000 + 1
    X = X[::step] @ sparse.diags_array(units.varies / units.scaling.scale)
    residuals = residuals[::step]
    if len(residuals) < 10 or not residuals.var(axis=0).any():
        return 1.0
    ridge = RidgeCV(len(residuals) * np.geomspace(1e-3, 10, 5)).fit(X, residuals)
    left = -ridge.best_score_ / residuals.var(axis=0).mean()
    return max((2.5 if loss.bounded else 4.5) * min(left, 1), 1)


def peak_rate(settings: NetworkSettings, variance: float, loss: Loss) -> float:
    if not isinstance(settings.learning_rate, str):
        return settings.learning_rate
    bounded, linear = loss.bounded, not settings.hidden_layer_sizes
    if optimiser_of(settings) == "adam":
        # Adam moves each weight by about the rate, and logistic regression's must go farthest.
        return (0.05 if linear and bounded else 0.01) * min(1, 4 / math.sqrt(variance))
    # Plain SGD is stable below 2 / curvature, and the curvature is at most about the variance.
    # That of the cross-entropy is at most an eighth of the squared error's.
    return min(0.05, 0.5 / variance) * (4 if bounded else 1)


def fit_schedule(step: np.ndarray, n_steps: int) -> np.ndarray:
    """Warm up over the first 2% of the steps, then follow a cosine down to zero."""
    warm_up = np.minimum((step + 1) / (0.02 * n_steps), 1)
    return warm_up * (1 + np.cos(np.pi * step / n_steps)) / 2


def easing(step: np.ndarray, n_steps: int) -> np.ndarray:
    """The power that takes a large λ from 1 to its full value over the first 70% of the steps.

    At full weight from the start, the penalty's noise drowns the loss before the network has
    found its features.
    """
    return np.minimum((step + 1) / (0.7 * n_steps), 1)


def stream_schedule(step: np.ndarray) -> np.ndarray:
    """Decrease as 1 / sqrt(step), since a stream has no known end."""
    return 1 / np.sqrt(1 + step / 200)
