"""What all the networks and linear models trained on one problem share. None of it needs JAX."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fairipm._core.warnings import warn
from fairipm._data.design import Design
from fairipm._data.problem import Problem
from fairipm._data.small_levels import columns_of_small_levels, level_codes, prior_mass
from fairipm._input.weights import effective_size
from fairipm._objective.losses import Back, LossOfRows, Signal
from fairipm._objective.penalty import Penalty
from fairipm._train import Objective
from fairipm._train.linear import Addition, Linear, Weights
from fairipm._train.network import settings as auto
from fairipm._train.network.bands import Bands
from fairipm._train.network.layers import Network, raw_output
from fairipm._train.network.progress import Progress
from fairipm._train.network.settings import NetworkSettings, measure_units
from fairipm._train.network.smoothing import VARIANCE_OF_EXTRAS

_MOST_ALPHA = 0.2  # the cap on "auto" `alpha`, once it has been raised for a noisy target
_OUT_OF_ITERATIONS = 1  # a status of L-BFGS
_SEPARATED_LOSS = 1e-5  # below which a classifier with no ridge has separated its classes


class NetworkContext:
    """The inputs, their units and the L2 penalty. Training sees the output in rescaled units."""

    def __init__(
        self,
        table: Problem,
        design: Design,
        bands: Bands,
        monotonic: np.ndarray,
        objective: Objective,
        settings: NetworkSettings,
    ) -> None:
        problem = replace(table, X=design.inputs(table.X))
        self.input_columns = design.input_columns
        self.signs = np.append(monotonic, 0)[design.input_sources]
        self.problem = problem
        self.objective = objective
        self.settings = settings
        loss = objective.loss
        self.units = measure_units(problem, loss, settings.standardize)
        scaling = self.units.scaling
        self.fit = LossOfRows.of(loss, problem, scaling.y_center, scaling.y_scale)
        self.offset = scaling.rescaled_offset(problem.offset)

        is_auto = isinstance(settings.alpha, str)
        self.alpha = auto.l2_weight(settings, self._effective_size(), self.units.variance, loss)
        if is_auto:
            signals = self.fit.signals(self.offset)
            if settings.hidden_layer_sizes:
                self.alpha = self._alpha_for_noise(signals)
            self._rescale_small_levels(table.X, design, signals)
        # The L2 penalty on each of a linear model's weights, beside the loss of `fit`.
        self.ridge = self.alpha / loss.multiple * scaling.scale**2
        if is_auto and not settings.hidden_layer_sizes and bands.variances:
            self._smooth(design, bands)

    def _effective_size(self) -> float:
        """Return the effective number of rows, or of people if hidden layers can memorise them."""
        problem = self.problem
        if self.settings.hidden_layer_sizes and problem.people is not None:
            of_people = np.bincount(problem.people, problem.loss_weights)
            return effective_size(of_people, len(of_people))
        return effective_size(problem.loss_weights, len(problem.target))

    def _smooth(self, design: Design, bands: Bands) -> None:
        """Give the bands and categories their own priors, in place of the common one."""
        ridge = self.ridge.copy()
        sources = design.input_sources
        ridge[sources < 0] = bands.noise / VARIANCE_OF_EXTRAS
        for column, variances in bands.variances.items():
            ridge[sources == column] = bands.noise / np.maximum(variances, 1e-12)
        # Stochastic steps have one `alpha`, and feel a tighter prior through a smaller input.
        self.units.scaling.scale[:] *= np.sqrt(np.maximum(ridge / self.ridge, 1))
        self.ridge = ridge

    def _alpha_for_noise(self, signals: list[Signal]) -> float:
        """Return `alpha`, raised as far as hidden layers would memorise the target's noise."""
        loss, target, shares = self.fit
        residuals = np.transpose([each.residuals / shares for each in signals])
        factor = auto.tightening(self.problem.X, self.units, residuals, loss)
        return min(self.alpha * factor * loss.dispersion(target, shares), _MOST_ALPHA)

    def _rescale_small_levels(self, X: Any, design: Design, signals: list[Signal]) -> None:
        """Shrink the inputs of a column such as a postcode, so that `alpha` suits its effects."""
        for column in columns_of_small_levels(X, design.schema):
            codes = level_codes(X, column, design.schema)
            prior = min(1, *(prior_mass(codes, *each) for each in signals))
            factor = max(prior / self.alpha, 1) ** 0.5
            self.units.scaling.scale[design.input_sources == column] *= factor

    def output(self, network: Network) -> np.ndarray:
        """Return the output on the training rows in the user's units, with any offset."""
        raw = raw_output(network.coefs, network.intercepts, self.problem.X)
        offset = self.problem.offset
        return raw if offset is None else raw + offset

    def raw(self, network: Network) -> np.ndarray:
        """Return the output on the training rows in the units of training."""
        return (self.output(network) - self.units.scaling.y_center) / self.units.scaling.y_scale

    def moved(self, network: Network, steps: Any = 0.0, shifts: Any = 0.0) -> Network:
        """Add a solution to the last layer, keep its signs exactly, and balance any total."""
        y_scale = self.units.scaling.y_scale
        coef = network.coefs[-1] + y_scale * np.transpose(steps)
        intercept = network.intercepts[-1] + y_scale * shifts
        if self.signs.any():  # rounding can leave a weight just beyond its bound
            coef[self.signs[:, None] * coef < 0] = 0
        network = Network([*network.coefs[:-1], coef], [*network.intercepts[:-1], intercept])
        network.intercepts[-1] += self.fit.loss.final_shift(
            partial(self.output, network), self.problem
        )
        return network

    def optimum(self, network: Network, fairness_weight: float) -> Network:
        """Take a linear model on to its optimum, by L-BFGS on all rows."""
        start = network.coefs[0].T / self.units.scaling.y_scale
        X = self.problem.X.astype(float, copy=False)
        model = Linear(self.fit, self.raw(network), X, Weights(start, self.signs, self.ridge))
        if fairness_weight and self.problem.terms:
            penalty = self._penalty(model.start, fairness_weight / self.fit.loss.multiple)
            # The penalty's slope jumps a little at each row, so its gradient never quite vanishes.
            result = model.minimise(penalty, ftol=1e-10)
        else:
            result = model.minimise_loss()
        self._warn_unless_converged(result)
        steps, shifts, _ = model.at(result.x)
        return self.moved(network, steps, shifts)

    def _warn_unless_converged(self, result: Any) -> None:
        """Warn if SciPy's result is not an optimum that can be relied on."""
        if self.fit.loss.bounded and not self.alpha and result.fun < _SEPARATED_LOSS:
            cause = "the classes can be separated, so the coefficients grow without limit"
        elif result.status == _OUT_OF_ITERATIONS or not np.isfinite(result.fun):
            cause = f"L-BFGS stopped after {result.nit} iterations"
        else:
            return
        warn(
            f"The linear model did not converge: {cause}. Its coefficients are not "
            "reliable. Raise alpha, or drop columns that nearly repeat others.",
            category=ConvergenceWarning,
        )

    def _penalty(self, start: np.ndarray, strength: float) -> Addition:
        """Return the penalty times `strength`, on grids that the output `start` fixes."""
        objective = self.objective
        penalty = Penalty(self.problem.terms, objective.kernel, objective.bandwidth)

        def compared(raw: np.ndarray) -> tuple[np.ndarray, Back]:
            scores, losses, first, _ = self.fit.loss.expand(raw, self.fit.target)
            return objective.compared(scores, losses, first)

        at_start, _ = compared(start)
        grids = [penalty.grid(column) for column in at_start]

        def addition(raw: np.ndarray) -> tuple[float, np.ndarray]:
            values, back = compared(raw)
            value, slopes = penalty(values, strength, grids)
            return strength * value, back(slopes)

        return addition

    def attributes(self, network: Network, curves: np.ndarray, n_steps: int) -> dict[str, Any]:
        """Return a model's fitted attributes. `curves` has each epoch's loss and penalty."""
        losses, penalties = curves.T.tolist()
        progress = Progress(
            coefs_=network.coefs,
            intercepts_=network.intercepts,
            loss_curve_=losses,
            penalty_curve_=penalties,
            n_iter_=len(curves),
            scaling=self.units.scaling.state(),
            variance=self.units.variance,
            seen={"steps": n_steps, "rows": len(self.problem.target)},
            stream=None,
        )
        return progress.state()
