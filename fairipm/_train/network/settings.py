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
from fairipm._input.parameters import check_count, check_number, check_option
from fairipm._objective.losses import Loss
from fairipm._train.network.layers import Scaling

# In fit, the automatic learning rate is divided by 1 + DAMPING * λ. The penalty's noise grows with
# λ, and at the full rate it walks the weights to where the loss is too weak to pull them back.
DAMPING = 0.2
MOST_TO_FINISH = 2_000_000  # rows, times classes if there are over two, that L-BFGS takes on
_MOST_LAYERS = 100
_MOST_ASSUMED_VARIANCE = 100  # of all the columns together, where they are not standardized

# An "auto" batch has the first size, or the second from `_MANY_ROWS` rows of data on.
_SMALL_BATCH, _LARGE_BATCH = 256, 1024
_MANY_ROWS = 500_000
# It has at least so many rows for each cell, of at most so many cells.
_ROWS_PER_CELL = 32
_MOST_COUNTED_CELLS = 16
# It also has a row for every so many columns, as long as that leaves so many batches in an epoch.
_COLUMNS_PER_ROW = 32
_FEWEST_BATCHES = 16
_LARGEST_BATCH = 4096

# "auto" takes this many steps times the root of the number of rows, within these limits.
_STEPS_PER_ROOT = 25
_FEWEST_STEPS, _MOST_STEPS = 1000, 20_000
_MORE_STEPS_FOR_SGD = 4  # times as many as Adam takes

_MOST_L2_WEIGHT = 0.07
# The ridge regression that measures a target's noise takes at most so many rows, and needs so many.
_MOST_RIDGE_ROWS = 1000
_FEWEST_RIDGE_ROWS = 10

_WARM_UP = 0.02  # the share of the steps over which the learning rate rises
_EASING = 0.7  # the share of the steps over which a large λ rises
_STREAM_DECAY = 200  # the steps after which a stream's rate has fallen by a factor of √2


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
    if len(settings.hidden_layer_sizes) > _MOST_LAYERS:
        raise ValueError(f"hidden_layer_sizes must have at most {_MOST_LAYERS} layers.")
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
    """Return the scaling that these rows fix for all later training."""
    n_features = problem.X.shape[1]
    if not standardize:
        # The total variance goes unmeasured, so the number of features stands in for it.
        scaling = Scaling(np.zeros(n_features), np.ones(n_features))
        return Units(scaling, np.ones(n_features, bool), min(n_features, _MOST_ASSUMED_VARIANCE))
    center, std, scale, varies = describe_columns("X", problem.X, problem.weights)
    variance = max(float(((std / scale)[varies] ** 2).sum()), 1)
    y_center, y_scale = loss.units(problem.target, problem.weights)
    return Units(Scaling(center, scale, y_center, y_scale), varies, variance)


def batch_size(settings: NetworkSettings, problem: Problem) -> int:
    """Choose a power of two from a few wide bands, so that folds rarely differ and recompile."""
    if not isinstance(settings.batch_size, str):
        return settings.batch_size
    n_rows, n_features = problem.X.shape
    n_cells = sum(int(terms.compared.sum()) for terms in problem.terms)
    by_rows = _SMALL_BATCH if n_rows < _MANY_ROWS else _LARGE_BATCH
    by_cells = _ROWS_PER_CELL * min(n_cells, _MOST_COUNTED_CELLS)
    # Every step updates all the weights, which only a large batch repays when X is very wide.
    by_width = min(n_features // _COLUMNS_PER_ROW, n_rows // _FEWEST_BATCHES, _LARGEST_BATCH)
    wanted = max(by_rows, by_cells, by_width)
    return 1 << (wanted - 1).bit_length()


def n_epochs(settings: NetworkSettings, n_rows: int, steps_per_epoch: int) -> int:
    if not isinstance(settings.max_iter, str):
        return int(settings.max_iter)
    steps = min(max(_STEPS_PER_ROOT * math.sqrt(n_rows), _FEWEST_STEPS), _MOST_STEPS)
    if settings.solver == "sgd":
        steps *= _MORE_STEPS_FOR_SGD
    return max(2, math.ceil(steps / steps_per_epoch))


def l2_weight(settings: NetworkSettings, n_rows: Any, variance: float, loss: Loss) -> Any:
    """Return `alpha`. "auto" is a normal prior that tightens as the features' `variance` grows.

    Keeping the scores' prior variance fixed takes the power 1 for a linear model and 1/2 for one
    hidden layer; validation rows favoured a power in between. The cap stops the prior from
    switching off every hidden unit when there are more features than rows.
    """
    if not isinstance(settings.alpha, str):
        return settings.alpha
    strength = 0.6 if loss.bounded else 1.5
    return np.minimum(strength * variance**0.75 / n_rows, _MOST_L2_WEIGHT)


def tightening(X: Any, units: Units, residuals: np.ndarray, loss: Loss) -> float:
    """Return the factor on "auto" `alpha` for hidden layers, which would memorise a noisy target.

    It follows the share of the residuals that a ridge regression leaves, on rows that it left out.
    """
    step = len(residuals) // _MOST_RIDGE_ROWS + 1
    X = X[::step] @ sparse.diags_array(units.varies / units.scaling.scale)
    residuals = residuals[::step]
    if len(residuals) < _FEWEST_RIDGE_ROWS or not residuals.var(axis=0).any():
        return 1.0
    ridge = RidgeCV(len(residuals) * np.geomspace(1e-3, 10, 5)).fit(X, residuals)
    share_left = -ridge.best_score_ / residuals.var(axis=0).mean()
    for_pure_noise = 2.5 if loss.bounded else 4.5
    return max(for_pure_noise * min(share_left, 1), 1)


def peak_rate(settings: NetworkSettings, variance: float, loss: Loss) -> float:
    """Return the learning rate that a schedule multiplies."""
    if not isinstance(settings.learning_rate, str):
        return settings.learning_rate
    if optimiser_of(settings) == "adam":
        # Adam moves each weight by about the rate, and logistic regression's must go farthest.
        is_logistic = loss.bounded and not settings.hidden_layer_sizes
        rate = 0.05 if is_logistic else 0.01
        return rate * min(1, 4 / math.sqrt(variance))
    # Plain SGD is stable below 2 / curvature, and the curvature is at most about the variance.
    rate = min(0.05, 0.5 / variance)
    # The cross-entropy's curvature is at most an eighth of the squared error's.
    return 4 * rate if loss.bounded else rate


def fit_schedule(step: np.ndarray, n_steps: int) -> np.ndarray:
    """Return the factor on the learning rate, which warms up and then follows a cosine to 0."""
    warm_up = np.minimum((step + 1) / (_WARM_UP * n_steps), 1)
    return warm_up * (1 + np.cos(np.pi * step / n_steps)) / 2


def easing(step: np.ndarray, n_steps: int) -> np.ndarray:
    """Return the power that takes a large λ from 1 to its full value.

    At full weight from the start, the penalty's noise drowns the loss before the network has
    found its features.
    """
    return np.minimum((step + 1) / (_EASING * n_steps), 1)


def stream_schedule(step: np.ndarray) -> np.ndarray:
    """Return a factor that falls as 1 / sqrt(step), since a stream has no known end."""
    return 1 / np.sqrt(1 + step / _STREAM_DECAY)
