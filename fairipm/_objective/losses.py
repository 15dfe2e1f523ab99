"""The losses: all that differs between classifying, and predicting numbers, counts or amounts.

A model's *raw* output has the shape (..., outputs, rows). The link turns it into a prediction. The
*scores* are what the penalty compares. A target holds numbers, or each label's position among the
classes. Methods that take `ops` also run on JAX arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from scipy import optimize, special

from fairipm._core.warnings import warn
from fairipm._data.features import describe_columns
from fairipm._data.problem import Problem
from fairipm._input.checks import reject_rows
from fairipm._input.parameters import check_number, check_option
from fairipm._input.weights import as_shares

Array: TypeAlias = Any  # of NumPy, JAX or PyTorch, whichever the accompanying `xp` is

_MOST_LOG_MEAN = 700  # Within this, a prediction is positive and finite in float64.
_MOST_EXPONENT = 30  # Beyond this, `_exp` follows its tangent.
# One row is extreme if it holds over this share of the total of at least this many amounts.
_EXTREME_SHARE = 0.25
_MANY_AMOUNTS = 500
_ORDINARY_SHARE = 0.99  # The dispersion caps the positive amounts just below this quantile.
_MOST_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-6


class Ops(NamedTuple):
    """The functions that a loss needs from NumPy or JAX."""

    xp: Any  # numpy or jax.numpy
    sigmoid: Callable[..., Array]
    softplus: Callable[..., Array]
    log_softmax: Callable[..., Array]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    # This is several times faster than scipy.special.expit, which is not vectorised.
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _softplus(x: np.ndarray) -> np.ndarray:
    # np.log1p is vectorised on few processors. The last term restores what rounding `total` lost.
    small = np.exp(-np.abs(x))
    total = 1 + small
    return np.maximum(x, 0) + np.log(total) + (small - (total - 1)) / total


NUMPY = Ops(np, _sigmoid, _softplus, special.log_softmax)
RowWeights = np.ndarray | None  # the rows' weights
Offset = np.ndarray | None
Back = Callable[[np.ndarray], np.ndarray]  # turns slopes in a result into slopes in its argument


class Loss(ABC):
    """A loss and its link. Each is a frozen value, so that it can select a compiled program.

    The rest of the package relies on two things, which the tests check of every listed loss:

    - The loss estimates the mean of the target. A fit to a budget shifts its scores until their
      mean is the target's, which would undo a robust loss or a quantile.
    - Rescaling the target only multiplies the loss by a constant. Training evaluates it in rescaled
      units, while searches and metrics do so in the user's, so it may have no scale of its own.
    """

    # The loss over the negative log-likelihood: 2 for a deviance, such as the squared error.
    multiple: ClassVar[float] = 2.0
    # Whether the scores are probabilities, so that their range does not depend on the target.
    bounded: ClassVar[bool] = False
    link: ClassVar[str]
    raw_units: ClassVar[str]  # those of the raw output, for messages

    @property
    def n_outputs(self) -> int:
        return 1

    @property
    def lightgbm_objective(self) -> str:
        """The line of a LightGBM model's text that makes it apply this loss's link."""
        return "regression"

    @abstractmethod
    def evaluate(self, raw: Array, target: Array, ops: Ops = NUMPY) -> tuple[Array, Array]:
        """Return the scores, shaped like `raw`, and each row's loss, of shape (..., rows)."""

    @abstractmethod
    def derivatives(self, raw: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first derivative of each row's loss in `raw`, and a positive second one."""

    def best_constant(self, target: np.ndarray, weights: RowWeights) -> np.ndarray:
        """Return the raw output of the best constant model, of shape (outputs,)."""
        return np.array([np.average(target.astype(float), weights=weights)])

    def best_intercept(self, target: np.ndarray, weights: RowWeights, offset: Offset) -> np.ndarray:
        """Return the best constant to add to an offset."""
        constant = self.best_constant(target, weights)
        if offset is None:
            return constant

        def slope(value: float) -> float:
            first, _ = self.derivatives(value + offset[None], target)
            return float(np.average(first[0], weights=weights))

        low = constant.item() - offset.max() - 1
        high = constant.item() - offset.min() + 1
        return np.array([optimize.brentq(slope, low, high)])

    def expand(self, raw: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return what `evaluate` and `derivatives` do, perhaps sooner and less precisely."""
        return *self.evaluate(raw, target), *self.derivatives(raw, target)

    def pull_back(self, scores: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Turn a function's slopes in the scores into its slopes in the raw output."""
        return slopes

    def predict(self, raw: np.ndarray) -> np.ndarray:
        """Apply the inverse link: the result has the shape (rows,), or (rows, classes)."""
        return raw[0]

    def means(self, raw: np.ndarray) -> tuple[np.ndarray, Back]:
        """Return the predictions, shaped like `raw`, and a map from their slopes to `raw`'s."""
        return raw, lambda slopes: slopes

    def check_target(self, target: np.ndarray) -> None:  # noqa: B027
        """Raise if the target lies outside the loss's range."""

    def warn_of_extremes(self, target: np.ndarray, weights: RowWeights) -> None:  # noqa: B027
        """Warn if one row would decide `final_shift`."""

    def units(self, target: np.ndarray, weights: RowWeights) -> tuple[float, float]:
        """Return a centre and a scale for the raw output that free λ of the target's units."""
        return 0.0, 1.0

    def dispersion(self, target: np.ndarray, weights: RowWeights) -> float:
        """Return how many times noisier the gradients are than their hessians imply, or else 1."""
        return 1.0

    def rescaled(self, target: np.ndarray, center: float, scale: float) -> np.ndarray:
        """Return the target of a model whose raw output is `(raw - center) / scale`."""
        return (target - center) / scale

    def final_shift(self, raw: Callable[[], np.ndarray], problem: Problem) -> float:
        """Return what to add to a trained model's raw output, which `raw()` computes."""
        return 0.0

    def relative_spread(self, raw: np.ndarray, target: np.ndarray) -> float:
        """Return the spread of the predictions as a share of the target's."""
        spread = target.std()
        return float(self.predict(raw).std() / spread) if spread else 1.0

    def constant_loss(self, target: np.ndarray, weights: RowWeights, offset: Offset) -> float:
        """Return the mean loss of the best model that is constant, apart from the offset."""
        raw = self.best_intercept(target, weights, offset)[:, None]
        if offset is not None:
            raw = raw + offset
        _, losses = self.evaluate(raw, target)
        return float(np.average(losses, weights=weights))


@dataclass(frozen=True)
class SquaredError(Loss):
    link = "identity"
    raw_units = "in the units of y"

    def evaluate(self, raw: Array, target: Array, ops: Ops = NUMPY) -> tuple[Array, Array]:
        return raw, (raw[..., 0, :] - _lifted(target, raw)) ** 2

    def derivatives(self, raw: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 2 * (raw - target), np.full_like(raw, 2)

    def units(self, target: np.ndarray, weights: RowWeights) -> tuple[float, float]:
        moments = describe_columns("y", target[:, None], weights)
        return moments.mean.item(), moments.std.item()


@dataclass(frozen=True)
class Deviance(Loss):
    """The Tweedie deviance with a log link: Poisson at power 1, and Gamma at 2.

    The scores are the log of the prediction. Kolmogorov unfairness is the same on that scale, and
    λ is free of units.
    """

    power: float
    link = "log"
    raw_units = "the logarithm of a factor. An exposure is a sample_weight, or goes in logged"

    @property
    def lightgbm_objective(self) -> str:
        if self.power == 1:
            return "poisson"
        if self.power == 2:
            return "gamma"
        return "tweedie"

    def evaluate(self, raw: Array, target: Array, ops: Ops = NUMPY) -> tuple[Array, Array]:
        xp = ops.xp
        p = self.power
        log_mean = raw[..., 0, :]
        y = _lifted(target, raw)
        log_y = xp.log(xp.where(y > 0, y, 1))
        if p == 1:
            half = y * (log_y - log_mean) - y + _exp(log_mean, xp)
        elif p == 2:
            half = log_mean - log_y + y * _exp(-log_mean, xp) - 1
        else:
            falling = _exp((1 - p) * log_mean, xp) / (1 - p)
            rising = _exp((2 - p) * log_mean, xp) / (2 - p)
            half = y ** (2 - p) / ((1 - p) * (2 - p)) - y * falling + rising
        return raw, 2 * half

    def derivatives(self, raw: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        p = self.power
        rising = _exp((2 - p) * raw, np)
        falling = target * _exp((1 - p) * raw, np)
        return 2 * (rising - falling), 2 * ((2 - p) * rising + (p - 1) * falling)

    def best_constant(self, target: np.ndarray, weights: RowWeights) -> np.ndarray:
        mean = super().best_constant(target, weights)
        if not mean.any():
            raise ValueError(
                "y is 0 in every row, so a loss with a log link has no positive prediction to "
                "learn. Pass rows in which y is above 0 too."
            )
        return np.log(mean)

    def predict(self, raw: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(raw[0], -_MOST_LOG_MEAN, _MOST_LOG_MEAN))

    def means(self, raw: np.ndarray) -> tuple[np.ndarray, Back]:
        means = _exp(raw, np)
        return means, lambda slopes: slopes * means

    def check_target(self, target: np.ndarray) -> None:
        name = f"The {self.lightgbm_objective} loss"
        if self.power == 2:
            remedy = f"{name} needs y above 0. Use loss='tweedie' for amounts that can be 0."
            reject_rows("y", target <= 0, "zero or negative values", remedy)
        remedy = f"{name} needs y of at least 0. Correct those rows, or use loss='squared_error'."
        reject_rows("y", target < 0, "negative values", remedy)

    def warn_of_extremes(self, target: np.ndarray, weights: RowWeights) -> None:
        amounts = target if weights is None else target * weights
        are_many = np.count_nonzero(amounts) >= _MANY_AMOUNTS
        if are_many and amounts.max() > _EXTREME_SHARE * amounts.sum():
            warn(
                f"One row, with y = {target[amounts.argmax()]:.4g}, holds "
                f"{amounts.max() / amounts.sum():.0%} of the total of y. The predictions are "
                "scaled to add up to that total, so it raises them all. Cap such amounts, and "
                "price the excess apart."
            )

    def units(self, target: np.ndarray, weights: RowWeights) -> tuple[float, float]:
        return self.best_constant(target, weights).item(), 1.0

    def dispersion(self, target: np.ndarray, weights: RowWeights) -> float:
        # A few huge claims are not noise in the other rows, and must not hold those rows back.
        positive = np.sort(target[target > 0])
        rank = max(int(_ORDINARY_SHARE * len(positive)) - 2, len(positive) // 2)
        target = target.clip(max=positive[rank])
        constant = np.full((1, len(target)), self.best_constant(target, weights).item())
        first, second = self.derivatives(constant, target)
        noise = np.average((first[0] / self.multiple) ** 2, axis=0, weights=weights)
        curvature = np.average(second[0] / self.multiple, axis=0, weights=weights)
        return max(float(noise / curvature), 1.0)

    def rescaled(self, target: np.ndarray, center: float, scale: float) -> np.ndarray:
        return target * np.exp(-center)

    def final_shift(self, raw: Callable[[], np.ndarray], problem: Problem) -> float:
        # The predicted total then equals the observed one, and the scores' order is unchanged.
        predicted = np.average(self.predict(raw()), weights=problem.weights)
        return float(np.log(np.average(problem.target, weights=problem.weights) / predicted))

    def relative_spread(self, raw: np.ndarray, target: np.ndarray) -> float:
        # A rate over a short exposure varies wildly, so the log's own spread is the better guide.
        return max(super().relative_spread(raw, target), float(raw.std()))


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """Two classes have one output, the second's logit. More have one logit a class."""

    n_classes: int
    multiple = 1.0
    bounded = True
    link = "logit"
    raw_units = "the log-odds of classes_[1], the label that sorts last, whatever pos_label is"

    @property
    def n_outputs(self) -> int:
        return 1 if self.n_classes == 2 else self.n_classes

    @property
    def lightgbm_objective(self) -> str:
        if self.n_classes == 2:
            return "binary sigmoid:1"
        return f"multiclass num_class:{self.n_classes}"

    def evaluate(self, raw: Array, target: Array, ops: Ops = NUMPY) -> tuple[Array, Array]:
        target = _lifted(target, raw)
        if self.n_classes == 2:
            logit = raw[..., 0, :]
            return ops.sigmoid(raw), ops.softplus(logit) - target * logit
        log_proba = ops.log_softmax(raw, axis=-2)
        classes = _lifted(ops.xp.arange(self.n_classes, dtype=target.dtype), raw)
        is_target = classes[..., :, None] == target[..., None, :]
        return ops.xp.exp(log_proba), -ops.xp.where(is_target, log_proba, 0).sum(axis=-2)

    def derivatives(self, raw: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.n_classes == 2:
            proba = NUMPY.sigmoid(raw)
            return proba - target, proba * (1 - proba)
        proba = special.softmax(raw, axis=0)
        is_target = np.arange(self.n_classes)[:, None] == target
        return proba - is_target, proba * (1 - proba)

    def expand(self, raw: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, ...]:
        if self.n_classes > 2:
            return super().expand(raw, target)
        proba = NUMPY.sigmoid(raw)
        errors = proba - target
        softplus = np.maximum(raw, 0) - np.log(np.maximum(proba, 1 - proba))
        return proba, (softplus - target * raw)[0], errors, proba * (1 - proba)

    def best_constant(self, target: np.ndarray, weights: RowWeights) -> np.ndarray:
        mass = np.bincount(target.astype(int), weights)
        log_share = np.log(mass / mass.sum())
        return np.diff(log_share) if self.n_classes == 2 else log_share - log_share.mean()

    def pull_back(self, scores: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        if self.n_classes == 2:
            return scores * (1 - scores) * slopes
        return scores * (slopes - (scores * slopes).sum(axis=0))

    def means(self, raw: np.ndarray) -> tuple[np.ndarray, Back]:
        proba = NUMPY.sigmoid(raw) if self.n_classes == 2 else special.softmax(raw, axis=0)
        return proba, lambda slopes: self.pull_back(proba, slopes)

    def predict(self, raw: np.ndarray) -> np.ndarray:
        if self.n_classes == 2:
            return special.expit(raw.T * [-1, 1])
        return special.softmax(raw.T, axis=1)

    def relative_spread(self, raw: np.ndarray, target: np.ndarray) -> float:
        share = np.bincount(target) / len(target)
        variance = share @ (1 - share)
        return float(np.sqrt(self.predict(raw).var(axis=0).sum() / variance)) if variance else 1.0


class Signal(NamedTuple):
    """A level's effect is about the sum of its rows' residuals over the sum of their masses."""

    residuals: np.ndarray
    masses: np.ndarray


class LossOfRows(NamedTuple):
    """The mean negative log-likelihood, as a function of the raw output in training's units."""

    loss: Loss
    target: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, loss: Loss, problem: Problem, center: float, scale: float) -> "LossOfRows":
        shares = as_shares(problem.loss_weights, len(problem.target))
        return cls(loss, loss.rescaled(problem.target, center, scale), shares)

    def __call__(self, raw: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean loss, and its slope in each row's raw output."""
        _, losses, first, _ = self.loss.expand(raw, self.target)
        shares = self.shares / self.loss.multiple
        return float((losses * shares).sum()), first * shares

    def signals(self, offset: np.ndarray | None) -> list[Signal]:
        """Return each output's signal, at the best model that is constant apart from the offset."""
        start = self.loss.best_intercept(self.target, self.shares, offset)[:, None]
        if offset is None:
            offset = np.zeros(len(self.target))
        first, second = self.loss.derivatives(start + offset, self.target)
        residuals = -(first * self.shares)
        masses = second * self.shares
        return [Signal(*of_output) for of_output in zip(residuals, masses, strict=True)]

    def curvature(self, raw: np.ndarray) -> np.ndarray:
        """Return the second derivative in each row's raw output."""
        _, second = self.loss.derivatives(raw, self.target)
        return second * (self.shares / self.loss.multiple)

    def of_constant(self) -> float:
        """Return the loss of the best constant."""
        return self.loss.constant_loss(self.target, self.shares, None) / self.loss.multiple

    def levelled(self, raw: np.ndarray) -> tuple[np.ndarray, Back]:
        """Return the shifts that make the mean prediction the mean outcome, by Newton's method.

        The second result turns slopes in the shifted output into slopes in `raw`.
        """
        constant = self.loss.best_constant(self.target, self.shares)
        mean_outcomes, _ = self.loss.means(constant[:, None])
        # These are the slopes of each output's mean in all the predictions.
        of_means = np.eye(len(raw))[:, :, None] * self.shares
        shifts = np.zeros(len(raw))
        for _ in range(_MOST_NEWTON_STEPS):
            means, back = self.loss.means(raw + shifts[:, None])
            gradients = np.array([back(slopes) for slopes in of_means])
            inverse = np.linalg.pinv(gradients.sum(axis=2), rcond=1e-10)
            step = inverse @ (mean_outcomes[:, 0] - means @ self.shares)
            shifts += step / max(np.abs(step).max(), 1)  # A link bends within about 1.
            if np.abs(step).max() < _NEWTON_TOLERANCE:
                break

        def to_raw(slopes: np.ndarray) -> np.ndarray:
            return slopes - np.tensordot(slopes.sum(axis=1) @ inverse, gradients, axes=1)

        return shifts, to_raw


# What a regressor's `loss` may name. Each takes the regressor's `power`. The help in
# `_estimators/tasks.py` and `_measure/rule.py` lists these names too. A search scores by R², unless
# the loss is a `Deviance`.
REGRESSION_LOSSES: dict[str, Callable[[float], Loss]] = {
    "squared_error": lambda power: SquaredError(),
    "poisson": lambda power: Deviance(1.0),
    "gamma": lambda power: Deviance(2.0),
    "tweedie": Deviance,
}


def regression_loss(name: str, power: float) -> Loss:
    check_option("loss", name, REGRESSION_LOSSES)
    check_number("power", power, low=1)
    if power > 2:
        raise ValueError(f"power must lie between 1 (Poisson) and 2 (Gamma); got {power!r}.")
    return REGRESSION_LOSSES[name](float(power))


def has_log_link(name: object) -> bool:
    """Tell whether `name`, which need not be valid, is that of a loss with a log link."""
    if not isinstance(name, str) or name not in REGRESSION_LOSSES:
        return False
    return REGRESSION_LOSSES[name](1.5).link == "log"  # The link does not depend on the power.


def _lifted(values: Array, raw: Array) -> Array:
    """Give a vector the leading axes of `raw`, since JAX can be told to refuse rank promotion."""
    return values.reshape((1,) * (raw.ndim - 2) + values.shape)


def _exp(x: Array, xp: Array) -> Array:
    """Return `exp(x)`, continued by its tangent where one outlying row would overflow float32."""
    capped = xp.minimum(x, _MOST_EXPONENT)
    return xp.exp(capped) * (1 + (x - capped))
