"""`partial_fit`: train a network on a stream, one chunk of rows at a time."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_regressor
from sklearn.utils.metaestimators import available_if

from fairipm._core import Columns, MatrixLike
from fairipm._core.docs import documented
from fairipm._core.progress import progress_bar
from fairipm._core.state import fitted_parameters, unchanged_on_failure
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
from fairipm._data.strata import Strata
from fairipm._data.terms import cell_codes, cell_name
from fairipm._estimators.base import FairEstimator, swept_value
from fairipm._estimators.network import NetworkEstimator, design_of
from fairipm._estimators.offset import check_offset_column, is_model
from fairipm._grouping import Grouping, check_grouping
from fairipm._input.checks import check_alignment, check_target
from fairipm._input.labels import absent_from, label_array, positions_among
from fairipm._input.messages import quoted
from fairipm._train.network.progress import Progress
from fairipm._train.network.settings import (
    network_settings,
    optimiser_of,
)

# partial_fit cannot continue a model after a change to one of these parameters.
_STRUCTURAL = (
    "criterion",
    "standardize",
    "n_strata",
    "pos_label",
    "loss",
    "power",
    "offset",
    "max_bins",
    "special_values",
)
# A smaller chunk is not used to fix the scaling or the bins, or to judge the scores' spread.
_FEWEST_ROWS_TO_MEASURE = 10


def can_stream(estimator: FairEstimator) -> bool:
    """Return True if the estimator offers `partial_fit`, or else raise the reason why not."""
    if estimator.max_unfairness is not None:
        raise AttributeError("A budget needs all the rows at once. Use fit, or a fairness_weight.")
    if is_model(estimator.offset):
        raise AttributeError(
            "A stream's offset must be a column of X. Use fit, or add that column."
        )
    return True


class StreamingEstimator(NetworkEstimator):
    """A network estimator that can also learn from a stream."""

    __metadata_request__partial_fit = {"sensitive_features": True, "control_features": True}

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

    def _learn_chunk(self, X: Any, y: Any, metadata: Metadata, group_labels: Any) -> None:
        """Do the work of `partial_fit`."""
        check_alignment(X=X, y=y, **metadata.given())
        is_first = not self.__sklearn_is_fitted__()
        grouping = check_grouping(self.grouping)
        if not is_first:
            self._check_can_continue(group_labels)
        self._check_nothing_needs_all_rows()
        self._begin()

        features = self._learn_X(X) if is_first else self._read_X(X)
        y = check_target(y, features.X.shape[0], type(self).__name__)
        target = self._encode_target(y)
        attribute = _read_attribute(metadata, grouping, len(target))
        if is_first:
            self._start_stream(features, target, _first_labels(attribute, group_labels))
        self._check_has_groups("partial_fit")

        if attribute is not None:
            attribute = _recoded(attribute, self._known_groups(), grouping)
        elif self._known_groups():
            raise ValueError(
                "This model has groups, so every call to partial_fit needs sensitive_features."
            )
        else:  # no row is in any group
            attribute = Attribute(None, [], np.full(len(target), -1))
        self._train_on_chunk(features, target, attribute, is_first=is_first)
        if len(target) >= _FEWEST_ROWS_TO_MEASURE:
            self._warn_if_collapsed(features, target)

    def _train_on_chunk(
        self, features: Features, target: np.ndarray, attribute: Attribute, *, is_first: bool
    ) -> None:
        """Train on checked rows, and record the model with the rows that wait for a batch."""
        from fairipm._train.network.stream import Stream, StreamCells

        labels = self._known_groups()
        strata = Strata.from_state(self._strata)
        names = [cell_name(stratum, label) for stratum in strata.names for label in labels]
        cells = StreamCells((len(strata.names), len(labels)), names, attribute.reference)
        stream = Stream(self._objective(), network_settings(self.__dict__), cells)
        rows = Problem(design_of(self).inputs(features.X), features.offset, target)
        progress = stream.start(rows) if is_first else Progress.from_state(self.__dict__)
        codes = cell_codes(strata.of_rows(target, len(target)), attribute)
        with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
            progress = stream.learn(progress, rows, codes, swept_value(self), tick)
        self.__dict__.update(progress.state())
        self._evidence = {}  # what an earlier `fit` saw no longer describes the model

    def _start_stream(self, rows: Features, target: np.ndarray, labels: list[Any] | None) -> None:
        """Record what the first chunk fixes: the design, the groups and the strata."""
        if rows.offset is not None:
            check_offset_column(self.offset, self._loss(), rows.offset, target, None)
        # Without `standardize`, the first chunk is like any other.
        problem = Problem(rows.X, rows.offset, target)
        self._learn_design(problem, is_final=False, finds_far_values=self.standardize)
        if self.standardize:
            scaling = "the scaling; or pass standardize=False and scale the data yourself"
            _check_enough_rows(len(target), scaling)
        if self.criterion == "equalized_odds" and is_regressor(self):
            _check_enough_rows(len(target), "the quantile bins of y")
        self.group_labels_ = None if labels is None else label_array(labels)
        self._coverage = None
        self._has_people = False
        self._learn_strata(target, None)

    def _check_can_continue(self, group_labels: Any) -> None:
        """Refuse a fitted model that a stream cannot take further, or whose structure changed."""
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
        labels = self._known_groups()
        if group_labels is not None and set(_declared_labels(group_labels)) != set(labels):
            raise ValueError(
                f"group_labels differs from the groups that are already fixed, {labels}. "
                "Leave it out, or start again with a clone."
            )

    def _check_nothing_needs_all_rows(self) -> None:
        for name in "max_unfairness", "monotonic_cst", "class_weight":
            is_set = getattr(self, name, None) is not None
            was_set = fitted_parameters(self).get(name) is not None
            if is_set or was_set:
                raise ValueError(
                    f"partial_fit cannot keep {name}, which needs all the rows at once. Use fit, "
                    "or stream a model that has none, with a fairness_weight."
                )

    def _known_groups(self) -> list[Any]:
        return [] if self.group_labels_ is None else self.group_labels_.tolist()


def _structure(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the values that must stay the same throughout a stream."""
    settings = network_settings(parameters)
    structure = {name: parameters.get(name) for name in _STRUCTURAL}
    structure["hidden_layer_sizes"] = settings.hidden_layer_sizes
    structure["solver"] = optimiser_of(settings)
    return structure


def _check_enough_rows(n_rows: int, what: str) -> None:
    """Refuse a first chunk that is too small to fix `what`."""
    if n_rows < _FEWEST_ROWS_TO_MEASURE:
        raise ValueError(
            f"The first call to partial_fit has {n_rows} sample(s). Pass at least "
            f"{_FEWEST_ROWS_TO_MEASURE}, ideally hundreds, since it fixes {what}."
        )


def _read_attribute(metadata: Metadata, grouping: Grouping, n_rows: int) -> Attribute | None:
    """Encode a chunk's groups, and refuse the comparisons that a stream cannot make unbiased."""
    sources = grouping.attributes.values() if isinstance(grouping.attributes, dict) else []
    attributes = []
    if metadata.sensitive_features is not None:
        attributes = read_attributes(metadata.sensitive_features, grouping, n_rows)
    if metadata.control_features is not None:
        raise _biased_error("control_features")
    if grouping.min_size > 0:
        raise _biased_error("min_size")
    if any(isinstance(source, dict) for source in sources):
        raise _biased_error("membership probabilities")
    if len(attributes) > 1:
        raise _biased_error("several separate attributes")
    return attributes[0] if attributes else None


def _biased_error(what: str) -> ValueError:
    return ValueError(
        f"partial_fit cannot train on {what} without bias: a stream's batch closes on two "
        "rows of every cell of one attribute, and the cells' sizes are unknown. Use fit."
    )


def _first_labels(attribute: Attribute | None, group_labels: Any) -> list[Any] | None:
    """Return the groups that the first call fixes: those declared, or else those in its chunk."""
    if group_labels is not None:
        return _declared_labels(group_labels)
    if attribute is None:
        return None
    if len(attribute.labels) < 2:
        raise ValueError(
            "The first call to partial_fit fixes the groups, but sensitive_features holds only "
            "one group. Pass them all as group_labels=[...]."
        )
    check_not_continuous(attribute)
    return attribute.labels


def _declared_labels(group_labels: Any) -> list[Any]:
    """Check `group_labels`, and return the distinct groups in it."""
    if isinstance(group_labels, set | frozenset):
        group_labels = list(group_labels)
    role = SENSITIVE._replace(argument="group_labels", if_missing="Leave them out.")
    labels = factorize(as_table(group_labels, role.argument), role).labels
    if len(labels) < 2:
        raise ValueError(f"group_labels must name at least two groups; got {labels}.")
    return labels


def _recoded(attribute: Attribute, known: list[Any], grouping: Grouping) -> Attribute:
    """Return the chunk's attribute with the `known` groups, which must cover every row."""
    if unseen := absent_from(attribute.labels, known):
        raise ValueError(
            f"sensitive_features holds the unseen group(s) {quoted(unseen)}; the known groups "
            f"are {quoted(known)}. Declare every group with group_labels= in the first call to "
            "partial_fit."
        )
    # The appended -1 keeps the code of a row that is in no group.
    codes = np.append(positions_among(attribute.labels, known), -1)[attribute.codes]
    return with_references([Attribute(attribute.name, known, codes)], grouping)[0]
