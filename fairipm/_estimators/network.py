"""What `FairClassifier` and `FairRegressor` share. JAX is imported only to train."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from fairipm._core.state import derived
from fairipm._data.design import Design
from fairipm._data.effects import SLOPE, effects_table
from fairipm._data.far import find_bulks, warn_of_leverage
from fairipm._data.problem import Problem
from fairipm._data.special import blanked
from fairipm._data.table import Schema
from fairipm._estimators.base import FairEstimator, SearchSubset
from fairipm._estimators.offset import OFFSET
from fairipm._input.weights import as_shares
from fairipm._train import Trainer
from fairipm._train.network import errors
from fairipm._train.network.bands import Bands, choose_bands
from fairipm._train.network.context import NetworkContext
from fairipm._train.network.direct import LinearBudgetTrainer
from fairipm._train.network.layers import Network, raw_output
from fairipm._train.network.settings import (
    MOST_TO_FINISH,
    NetworkSettings,
    network_settings,
    optimiser_of,
)

# Before this many steps, nearly constant scores may only mean that training has hardly begun.
_FEWEST_STEPS_TO_JUDGE = 100


class NetworkEstimator(NetworkSettings, FairEstimator):
    """What the two network estimators share.

    Attributes
    ----------
    coefs_, intercepts_ : list of arrays
        Each layer's weights, of shape (inputs, outputs), and biases. An offset is no input.
        Categories, bands and missing values make further inputs.
    effects_ : DataFrame
        A linear model as a table: a row for each `feature` and `level`, with its `effect` on the
        raw output and its `share` of the training rows. A level is a category, a band, a special
        value, "(missing)", or "(slope)", whose effect is multiplied by the value. One row is the
        "(intercept)". A band has its edges, `low` and `high`. `std_error` is that of a slope, or of
        an effect against its feature's average. Under a log link each row has its `relativity`,
        and with over two classes its `class`.
    loss_curve_, penalty_curve_ : list of float
        The loss and D², in rescaled units: the mean of each epoch after `fit`, and the value on
        each of the last 100 batches after `partial_fit`.
    n_iter_ : int
        Epochs run by `fit`, or batches run by `partial_fit`. For a linear model under a budget, it
        and the curves count the solver's steps that led to the model.
    """

    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    _seen: dict[str, int]  # the steps and rows trained on
    _has_levels = True

    def _check_params(self) -> None:
        super()._check_params()
        if network_settings(self.__dict__).hidden_layer_sizes and self.monotonic_cst is not None:
            raise ValueError(
                "monotonic_cst needs a linear model. Pass hidden_layer_sizes=(), with max_bins for "
                "curved effects, or use the boosted trees."
            )

    @property
    def effects_(self) -> pd.DataFrame:
        """A linear model as a table, whose rows add up to the raw output."""
        self._check_linear("effects_")
        design = design_of(self)
        names = self._feature_names()
        standard_errors = self._evidence.get("errors")
        tables = [
            effects_table(design, weights, intercept, standard_errors, names)
            for weights, intercept in zip(self.coefs_[0].T, self.intercepts_[0], strict=True)
        ]
        if len(tables) > 1:
            by_class = pd.concat(tables, keys=vars(self)["classes_"], names=["class"])
            return by_class.reset_index("class").reset_index(drop=True)
        (table,) = tables
        if self._offset_column is not None:
            table.loc[len(table)] = _offset_row(self._column_names()[self._offset_column])
        elif hasattr(self, "offset_"):
            table.loc[len(table)] = _offset_row(OFFSET)
        if self._loss().link == "log":
            table["relativity"] = np.exp(table["effect"])
        return table

    def _learn_design(
        self, problem: Problem, *, is_final: bool, finds_far_values: bool = True
    ) -> tuple[Design, Bands]:
        """Record and return how the columns become the first layer's inputs, with their bands.

        `is_final` is as in `choose_bands`.
        """
        schema = Schema.from_state(self._schema)
        X = problem.X
        bands = choose_bands(
            problem, schema, self._loss(), self._monotonic(), self.max_bins, is_final=is_final
        )
        amounts = blanked(X, schema.special)
        slopes = np.delete(np.arange(X.shape[1]), list(bands.edges))
        bulks = find_bulks(amounts, slopes) if finds_far_values else {}
        if not np.size(self.hidden_layer_sizes):  # a GLM stays one, so no value is drawn in
            warn_of_leverage(amounts, bulks, self._feature_names())
            bulks = {}
        shares = as_shares(problem.weights, X.shape[0])
        design = Design.of_rows(X, shares, schema, bands.edges, bulks)
        self._design: dict[str, Any] = design.state()
        self._evidence: dict[str, np.ndarray] = {}  # by level: standard errors, rows and outcomes
        return design, bands

    def _make_trainer(self, problem: Problem, subset: SearchSubset | None) -> Trainer:
        settings = network_settings(self.__dict__)
        if subset is not None and subset.n_all_rows * self._loss().n_outputs > MOST_TO_FINISH:
            settings.solver = optimiser_of(settings)  # a fold must train what the refit trains
        is_linear = not settings.hidden_layer_sizes
        # The bands of a model with no rule do not depend on the groups.
        for_bands = replace(problem, terms=()) if self.fairness_weight == 0 else problem
        design, bands = self._learn_design(for_bands, is_final=is_linear)
        if is_linear and not len(design.slopes):
            self._evidence = errors.observed(design, problem)
        signs = self._monotonic()
        context = NetworkContext(problem, design, bands, signs, self._objective(), settings)
        if self.max_unfairness is None:
            from fairipm._train.network.fit import NetworkTrainer

            return NetworkTrainer(context)
        scaling = context.units.scaling
        reader, margin = self._reader_and_margin(problem, subset, scaling.y_center, scaling.y_scale)
        if is_linear:
            return LinearBudgetTrainer(context, self._feature_names(), reader, margin)
        from fairipm._train.network.budget import NetworkBudgetTrainer

        return NetworkBudgetTrainer(context, reader, margin)

    def _describe(self, trainer: Any) -> None:
        has_one_table = len(self.coefs_) == 1 and len(self.intercepts_[0]) == 1
        if has_one_table and len(self.coefs_[0]) <= errors.MOST_INPUTS:
            model = Network(self.coefs_, self.intercepts_)
            found = errors.standard_errors(trainer.context, design_of(self), model)
            self._evidence = self._evidence | {"errors": found}

    def _forward(self, X: Any) -> np.ndarray:
        X, first = design_of(self).first_layer(X, self.coefs_[0])
        return raw_output([first, *self.coefs_[1:]], self.intercepts_, X)

    def _contributions(self, X: Any) -> np.ndarray:
        self._check_linear("contributions")
        design = design_of(self)
        return np.stack([design.contributions(X, weights) for weights in self.coefs_[0].T], axis=1)

    def _has_left_the_start(self) -> bool:
        return self._seen["steps"] >= _FEWEST_STEPS_TO_JUDGE

    def _check_linear(self, name: str) -> None:
        """Refuse the attribute of this name if the model has hidden layers."""
        check_is_fitted(self)
        if len(self.coefs_) > 1:
            raise AttributeError(
                f"{name} exists only for a linear model, hidden_layer_sizes=(). A network has "
                "coefs_ and intercepts_."
            )

    def _linear_layer(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a linear model's coefficients, with a row for each output, and its intercepts."""
        self._check_linear("coef_, with intercept_,")
        if not design_of(self).is_plain:
            raise AttributeError(
                "With categories, bands, or missing or special values, a column has more than one "
                "coefficient, so there is no coef_ or intercept_. Use effects_."
            )
        return self._with_offset_column(self.coefs_[0].T, 1.0), self.intercepts_[0]


def _offset_row(name: Hashable) -> tuple[Any, ...]:
    """Return the offset's row of `effects_`: a slope of exactly 1, which all rows have."""
    return name, SLOPE, 1.0, 1.0, np.nan, np.nan, 0.0


def design_of(model: NetworkEstimator) -> Design:
    """Return how a fitted model turns its columns into the inputs of its first layer."""
    state = vars(model)
    schema = Schema.from_state(state["_schema"])
    return derived(model, "_design", lambda: Design.from_state(schema, state["_design"]))


def evidence_of(model: NetworkEstimator) -> dict[str, np.ndarray]:
    """Return what `fit` saw in each level, as far as it is known."""
    return vars(model)["_evidence"]
