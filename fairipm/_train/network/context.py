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
from fairipm._input.checks import effective_size
from fairipm._objective.losses import LossOfRows
from fairipm._objective.penalty import Penalty
from fairipm._train import Objective
from fairipm._train.linear import Addition, Linear, Weights
from fairipm._train.network import settings as auto
from fairipm._train.network.bands import Bands
from fairipm._train.network.layers import Network, raw_output
from fairipm._train.network.progress import Progress
from fairipm._train.network.settings import NetworkSettings, measure_units
from fairipm._train.network.smoothing import VARIANCE_OF_EXTRAS

_MOST_ALPHA = 0.2
_FINISH = {"maxiter": 1000, "maxcor": 30, "gtol": 1e-7}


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
        self.signs = np.append(monotonic, 0)[design.input_sources]
        self.problem, self.objective, self.settings = problem, objective, settings
        loss = objective.loss
        self.units = units = measure_units(problem, loss, settings.standardize)
        self.fit = LossOfRows.of(loss, problem, units.scaling.y_center, units.scaling.y_scale)
        self.offset = units.scaling.rescaled_offset(problem.offset)
        n_effective = effective_size(problem.loss_weights, len(problem.target))
        if settings.hidden_layer_sizes and problem.people is not None:  # whom it could memorise
            of_people = np.bincount(problem.people, problem.loss_weights)
            n_effective = effective_size(of_people, len(of_people))
        self.alpha = auto.l2_weight(settings, n_effective, units.variance, loss)
        if isinstance(settings.alpha, str):
            self._suit_alpha(table.X, design)
        # The L2 penalty on each of a linear model's weights, beside the loss of `fit`.
        self.ridge = self.alpha / loss.multiple * units.scaling.scale**2
        if isinstance(settings.alpha, str) and not settings.hidden_layer_sizes and bands.variances:
            self._smooth(design, bands)

    def _smooth(self, design: Design, bands: Bands) -> None:
        """Give the bands and categories their own priors, in place of the common one."""
        ridge, sources = self.ridge.copy(), design.input_sources
        ridge[sources < 0] = bands.noise / VARIANCE_OF_EXTRAS
        for column, variances in bands.variances.items():
            ridge[sources == column] = bands.noise / np.maximum(variances, 1e-12)
        # Stochastic steps have one `alpha`, and feel a tighter prior through a smaller input.
        self.units.scaling.scale[:] *= np.sqrt(np.maximum(ridge / self.ridge, 1))
        self.ridge = ridge

    def _suit_alpha(self, X: Any, design: Design) -> None:
        """Allow for the target's noise, and rescale a column such as a postcode for its effects."""
        (loss, target, shares), signals = self.fit, self.fit.signals(self.offset)
        if self.settings.hidden_layer_sizes:
            residuals = np.transpose([each.residuals / shares for each in signals])
            factor = auto.tightening(self.problem.X, self.units, residuals, loss)
            self.alpha = min(self.alpha * factor * loss.dispersion(target, shares), _MOST_ALPHA)
        for column in columns_of_small_levels(X, design.schema):
            codes = level_codes(X, column, design.schema)
            prior = min(1, *(prior_mass(codes, *each) for each in signals))
            factor = max(prior / self.alpha, 1) ** 0.5
            self.units.scaling.scale[design.input_sources == column] *= factor

    def output(self, network: Network) -> np.ndarray:
        raw, offset = raw_output(*network, self.problem.X), self.problem.offset
        return raw if offset is None else raw + offset

    def raw(self, network: Network) -> np.ndarray:
        """Return the output on the training rows in the units of training."""
        return (self.output(network) - self.units.scaling.y_center) / self.units.scaling.y_scale

    def moved(self, network: Network, steps: Any = 0.0, shifts: Any = 0.0) -> Network:
        """Add a solution to the last layer, keep its signs exactly, and balance any total."""
        (*coefs, coef), (*intercepts, intercept), scaling = *network, self.units.scaling
        coef = coef + scaling.y_scale * np.transpose(steps)
        intercept = intercept + scaling.y_scale * shifts
        if self.signs.any():  # rounding can leave a weight just beyond its bound
            coef[self.signs[:, None] * coef < 0] = 0
        network = Network([*coefs, coef], [*intercepts, intercept])
        intercept += self.fit.loss.final_shift(partial(self.output, network), self.problem)
        return network

    def optimum(self, network: Network, fairness_weight: float) -> Network:
        """Take a linear model on to its optimum, by L-BFGS on all rows."""
        start = network.coefs[0].T / self.units.scaling.y_scale
        X = self.problem.X.astype(float, copy=False)
        model = Linear(self.fit, self.raw(network), X, Weights(start, self.signs, self.ridge))
        if fairness_weight and self.problem.terms:
            penalty = self._penalty(model.start, fairness_weight / self.fit.loss.multiple)
            # The penalty's slope jumps a little at each row, so its gradient never quite vanishes.
            result = model.minimise(penalty, ftol=1e-10, **_FINISH)
        else:
            result = model.minimise(lambda raw: (0, 0 * raw), ftol=1e-14, **_FINISH)
        is_separated = self.fit.loss.bounded and not self.alpha and result.fun < 1e-5
        if is_separated or result.status == 1 or not np.isfinite(result.fun):
            cause = f"L-BFGS stopped after {result.nit} iterations"
            if is_separated:
                cause = "the classes can be separated, so the coefficients grow without limit"
            warn(
                f"The linear model did not converge: {cause}. Its coefficients are not "
                "reliable. Raise alpha, or drop columns that nearly repeat others.",
                category=ConvergenceWarning,
            )
        return self.moved(network, *model.at(result.x)[:2])

    def _penalty(self, start: np.ndarray, strength: float) -> Addition:
        objective, (loss, target, _) = self.objective, self.fit
        penalty = Penalty(self.problem.terms, objective.kernel, objective.bandwidth)
        grids = list(map(penalty.grid, objective.compared(*loss.expand(start, target)[:3])[0]))

        def addition(raw: np.ndarray) -> tuple[float, np.ndarray]:
            values, back = objective.compared(*loss.expand(raw, target)[:3])
            value, slopes = penalty(values, strength, grids)
            return strength * value, back(slopes)

        return addition

    def attributes(self, network: Network, curves: np.ndarray, n_steps: int) -> dict[str, Any]:
        """`curves` has each epoch's loss and penalty."""
        seen = {"steps": n_steps, "rows": len(self.problem.target)}
        losses, penalties = curves.T.tolist()
        units = self.units.scaling.state(), self.units.variance
        return Progress(*network, losses, penalties, len(curves), *units, seen, None).state()
