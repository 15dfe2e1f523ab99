"""What `FairClassifier` and `FairRegressor` share. JAX is imported only to train."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import is_regressor
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fairipm._core import Columns, MatrixLike
from fairipm._core.docs import documented
from fairipm._core.state import derived, fitted_parameters, unchanged_on_failure
from fairipm._data.design import Design
from fairipm._data.effects import SLOPE, effects_table
from fairipm._data.far import find_bulks, warn_of_leverage
from fairipm._data.features import Features
from fairipm._data.groups import (
    SENSITIVE,
    Attribute,
    as_table,
    check_not_continuous,
    factorize,
    read_attributes,
    with_references,
)
from fairipm._data.problem import Metadata, Problem
from fairipm._data.special import blanked
from fairipm._data.strata import Strata
from fairipm._data.table import Schema
from fairipm._data.terms import cell_codes, cell_name
from fairipm._estimators.base import FairEstimator, SearchSubset, swept_value
from fairipm._estimators.offset import OFFSET, is_model
from fairipm._grouping import Grouping, check_grouping
from fairipm._input.checks import as_shares, check_alignment, check_target, quoted
from fairipm._input.labels import absent_from, label_array, positions_among
from fairipm._train import Trainer, progress_bar
from fairipm._train.network import errors
from fairipm._train.network.bands import Bands, choose_bands
from fairipm._train.network.context import NetworkContext
from fairipm._train.network.direct import LinearBudgetTrainer
from fairipm._train.network.layers import Network, raw_output
from fairipm._train.network.progress import Progress
from fairipm._train.network.settings import (
    MOST_TO_FINISH,
    NetworkSettings,
    network_settings,
    optimiser_of,
)

# partial_fit cannot continue a model after a change to one of these.
_STRUCTURAL = (
    *("criterion", "standardize", "n_strata", "pos_label"),
    *("loss", "power", "offset", "max_bins", "special_values"),
)
_FEWEST_ROWS_TO_MEASURE = 10


def can_stream(estimator: FairEstimator) -> bool:
    if estimator.max_unfairness is not None:
        raise AttributeError("A budget needs all the rows at once. Use fit, or a fairness_weight.")
    if is_model(estimator.offset):
        raise AttributeError(
            "A stream's offset must be a column of X. Use fit, or add that column."
        )
    return True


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
        and the curves count the solver's steps.
    """

    __metadata_request__partial_fit = {"sensitive_features": True, "control_features": True}

    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    _seen: dict[str, int]  # the steps and rows trained on
    _has_levels = True

    @available_if(can_stream)
    @documented(FairEstimator.fit)
    def partial_fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *,
        sensitive_features: Columns | None = None,
        control_features: None = None,
        group_labels: ArrayLike | None = None,
    ) -> Self:
        """Continue training on the next rows of a stream. A rejected chunk changes nothing.

        A batch closes once it holds `batch_size` rows and two of every cell; leftover rows wait
        for the next call. The first call, or an earlier `fit`, fixes the groups, categories,
        scaling and strata.

        Parameters
        ----------
        control_features : None
            Refused, as are several attributes, membership probabilities and `min_size`: a stream
            cannot train on them without bias.
        group_labels : list, default=None
            Every group that the stream will hold. Needed if the first call lacks some.

        Returns
        -------
        self
        """
        with unchanged_on_failure(self):
            self._learn_chunk(X, y, Metadata(sensitive_features, control_features), group_labels)
        return self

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
        design, names = design_of(self), self._feature_names()
        outputs = zip(self.coefs_[0].T, self.intercepts_[0], strict=True)
        errors = self._evidence.get("errors")
        tables = [effects_table(design, *each, errors, names) for each in outputs]
        if len(tables) > 1:
            by_class = pd.concat(tables, keys=vars(self)["classes_"], names=["class"])
            return by_class.reset_index("class").reset_index(drop=True)
        (table,) = tables
        if self._offset_column is not None:
            name = self._column_names()[self._offset_column]
            table.loc[len(table)] = name, SLOPE, 1.0, 1.0, np.nan, np.nan, 0.0
        elif hasattr(self, "offset_"):
            table.loc[len(table)] = OFFSET, SLOPE, 1.0, 1.0, np.nan, np.nan, 0.0
        if self._loss().link == "log":
            table["relativity"] = np.exp(table["effect"])
        return table

    def _learn_design(
        self, problem: Problem, *, is_final: bool, measures: bool = True
    ) -> tuple[Design, Bands]:
        """`is_final` is as in `choose_bands`. Unless it `measures`, no value counts as far."""
        schema, X = Schema.from_state(self._schema), problem.X
        bands = choose_bands(
            problem, schema, self._loss(), self._monotonic(), self.max_bins, is_final=is_final
        )
        amounts = blanked(X, schema.special)
        slopes = np.delete(np.arange(X.shape[1]), list(bands.edges))
        bulks = find_bulks(amounts, slopes) if measures else {}
        if not np.size(self.hidden_layer_sizes):  # which is a GLM, and stays one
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
        of_bands = replace(problem, terms=()) if self.fairness_weight == 0 else problem
        design, bands = self._learn_design(of_bands, is_final=is_linear)
        if is_linear and not len(design.slopes):
            self._evidence = errors.observed(design, problem)
        signs = self._monotonic()
        context = NetworkContext(problem, design, bands, signs, self._objective(), settings)
        if self.max_unfairness is None:
            from fairipm._train.network.fit import NetworkTrainer

            return NetworkTrainer(context)
        scaling = context.units.scaling
        aim = self._aim(problem, subset, scaling.y_center, scaling.y_scale)
        if not settings.hidden_layer_sizes:
            return LinearBudgetTrainer(context, *aim)
        from fairipm._train.network.budget import NetworkBudgetTrainer

        return NetworkBudgetTrainer(context, *aim)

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
        return self._seen["steps"] >= 100

    def _check_linear(self, name: str) -> None:
        check_is_fitted(self)
        if len(self.coefs_) > 1:
            raise AttributeError(
                f"{name} exists only for a linear model, hidden_layer_sizes=(). A network has "
                "coefs_ and intercepts_."
            )

    def _linear_layer(self) -> tuple[np.ndarray, np.ndarray]:
        self._check_linear("coef_, with intercept_,")
        if not design_of(self).is_plain:
            raise AttributeError(
                "With categories, bands, or missing or special values, a column has more than one "
                "coefficient, so there is no coef_ or intercept_. Use effects_."
            )
        return self._with_offset_column(self.coefs_[0].T, 1.0), self.intercepts_[0]

    def _learn_chunk(self, X: Any, y: Any, metadata: Metadata, group_labels: Any) -> None:
        """Do the work of `partial_fit`."""
        from fairipm._train.network.stream import Stream, StreamCells

        check_alignment(X=X, y=y, **metadata.given())
        fresh = not self.__sklearn_is_fitted__()
        grouping = check_grouping(self.grouping)
        if not fresh:
            self._check_unchanged(group_labels)
        for name in "max_unfairness", "monotonic_cst", "class_weight":
            values = getattr(self, name, None), fitted_parameters(self).get(name)
            if any(value is not None for value in values):
                raise ValueError(
                    f"partial_fit cannot keep {name}, which needs all the rows at once. Use fit, "
                    "or stream a model that has none, with a fairness_weight."
                )
        self._begin()
        features = self._learn_X(X) if fresh else self._read_X(X)
        target = self._encode_target(check_target(y, features.X.shape[0], type(self).__name__))
        chunk = read_chunk(metadata, grouping, len(target))
        if fresh:
            self._start_stream(features, target, first_labels(chunk, group_labels))
        self._check_has_groups("partial_fit")

        labels, strata = self._labels(), Strata.from_state(self._strata)
        if chunk is not None:
            chunk = recoded(chunk, labels, grouping)
        elif labels:
            raise ValueError(
                "This model has groups, so every call to partial_fit needs sensitive_features."
            )
        chunk = chunk or Attribute(None, [], np.full(len(target), -1))
        names = [cell_name(stratum, label) for stratum in strata.names for label in labels]
        cells = StreamCells((len(strata.names), len(labels)), names, chunk.reference)
        stream = Stream(self._objective(), network_settings(self.__dict__), cells)
        rows = Problem(design_of(self).inputs(features.X), features.offset, target)
        progress = stream.start(rows) if fresh else Progress.from_state(self.__dict__)
        codes = cell_codes(strata.of_rows(target, len(target)), chunk)
        with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
            progress = stream.learn(progress, rows, codes, swept_value(self), tick)
        self.__dict__.update(progress.state())
        self._evidence = {}  # which spoke of other rows
        if len(target) >= _FEWEST_ROWS_TO_MEASURE:
            self._warn_if_collapsed(features, target)

    def _start_stream(self, rows: Features, target: np.ndarray, labels: list[Any] | None) -> None:
        self._check_offset(rows.offset, target, None)
        # Without `standardize`, the first chunk is like any other.
        self._learn_design(Problem(*rows, target), is_final=False, measures=self.standardize)
        needs = {
            "the scaling; or pass standardize=False and scale the data yourself": self.standardize,
            "the quantile bins of y": self.criterion == "equalized_odds" and is_regressor(self),
        }
        for what, needed in needs.items():
            if needed and len(target) < _FEWEST_ROWS_TO_MEASURE:
                raise ValueError(
                    f"The first call to partial_fit has {len(target)} sample(s). Pass at least "
                    f"{_FEWEST_ROWS_TO_MEASURE}, ideally hundreds, since it fixes {what}."
                )
        self.group_labels_, self._coverage = None if labels is None else label_array(labels), None
        self._has_people = False
        self._learn_strata(target, None)

    def _check_unchanged(self, group_labels: Any) -> None:
        before = _structure(fitted_parameters(self))
        for name, value in _structure(self.__dict__).items():
            if value != before[name]:
                raise ValueError(
                    f"{name} is {value!r}, but the model was trained with "
                    f"{before[name]!r}. Restore it, or start again with a clone."
                )
        if self._coverage and self._coverage["control_levels"] is not None:
            raise ValueError("partial_fit cannot continue a fit that had control_features.")
        if isinstance(self.group_labels_, dict):
            raise ValueError("partial_fit cannot continue a fit of several separate attributes.")
        labels = self._labels()
        if group_labels is not None and set(declared_labels(group_labels)) != set(labels):
            raise ValueError(
                f"group_labels differs from the groups that are already fixed, {labels}. "
                "Leave it out, or start again with a clone."
            )

    def _labels(self) -> list[Any]:
        return [] if self.group_labels_ is None else self.group_labels_.tolist()


def design_of(model: NetworkEstimator) -> Design:
    state = vars(model)
    schema = Schema.from_state(state["_schema"])
    return derived(model, "_design", lambda: Design.from_state(schema, state["_design"]))


def evidence_of(model: NetworkEstimator) -> dict[str, np.ndarray]:
    """Return what `fit` saw in each level, as far as it is known."""
    return vars(model)["_evidence"]


def _structure(parameters: dict[str, Any]) -> dict[str, Any]:
    settings = network_settings(parameters)
    shape = {"hidden_layer_sizes": settings.hidden_layer_sizes, "solver": optimiser_of(settings)}
    return {name: parameters.get(name) for name in _STRUCTURAL} | shape


def read_chunk(metadata: Metadata, grouping: Grouping, n_rows: int) -> Attribute | None:
    """Encode a chunk's groups, and refuse the comparisons that a stream cannot make unbiased."""
    sources = grouping.attributes.values() if isinstance(grouping.attributes, dict) else []
    attributes = []
    if metadata.sensitive_features is not None:
        attributes = read_attributes(metadata.sensitive_features, grouping, n_rows)
    refused = {
        "control_features": metadata.control_features is not None,
        "min_size": grouping.min_size > 0,
        "membership probabilities": any(isinstance(source, dict) for source in sources),
        "several separate attributes": len(attributes) > 1,
    }
    for what, is_used in refused.items():
        if is_used:
            raise ValueError(
                f"partial_fit cannot train on {what} without bias: a stream's batch closes on two "
                "rows of every cell of one attribute, and the cells' sizes are unknown. Use fit."
            )
    return attributes[0] if attributes else None


def first_labels(chunk: Attribute | None, group_labels: Any) -> list[Any] | None:
    if group_labels is not None:
        return declared_labels(group_labels)
    if chunk is None:
        return None
    if len(chunk.labels) < 2:
        raise ValueError(
            "The first call to partial_fit fixes the groups, but sensitive_features holds only "
            "one group. Pass them all as group_labels=[...]."
        )
    check_not_continuous(chunk)
    return chunk.labels


def declared_labels(group_labels: Any) -> list[Any]:
    if isinstance(group_labels, set | frozenset):
        group_labels = list(group_labels)
    role = SENSITIVE._replace(argument="group_labels", if_missing="Leave them out.")
    labels = factorize(as_table(group_labels, role.argument), role).labels
    if len(labels) < 2:
        raise ValueError(f"group_labels must name at least two groups; got {labels}.")
    return labels


def recoded(chunk: Attribute, known: list[Any], grouping: Grouping) -> Attribute:
    """Return the chunk's attribute with the `known` groups, which must cover every row."""
    if unseen := absent_from(chunk.labels, known):
        raise ValueError(
            f"sensitive_features holds the unseen group(s) {quoted(unseen)}; the known groups "
            f"are {quoted(known)}. Declare every group with group_labels= in the first call to "
            "partial_fit."
        )
    codes = np.append(positions_among(chunk.labels, known), -1)[chunk.codes]
    return with_references([Attribute(chunk.name, known, codes)], grouping)[0]
