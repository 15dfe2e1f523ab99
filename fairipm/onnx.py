"""Export the networks and `TreeBinEncoder` to ONNX, through skl2onnx."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from fairipm._boosting import FairBoostingClassifier, FairBoostingRegressor
from fairipm._classifier import FairClassifier
from fairipm._core.sklearn import THRESHOLD_WRAPPERS, nested
from fairipm._core.state import cut_class
from fairipm._data.design import Design
from fairipm._data.far import Bulk
from fairipm._data.special import with_rounded
from fairipm._estimators.base import offset_column
from fairipm._estimators.network import design_of
from fairipm._estimators.offset import refuse_offset_model
from fairipm._input.checks import quoted
from fairipm._measure.models import regression_loss_of
from fairipm._objective.losses import has_log_link
from fairipm._regressor import FairRegressor
from fairipm._search import FairSearchCV
from fairipm._tree_bins import TreeBinEncoder

if TYPE_CHECKING:
    from skl2onnx.common._container import ModelComponentContainer as Container
    from skl2onnx.common._topology import Operator, Scope, Variable

__all__ = ["register"]

_MOST_ONNX_LEVELS = 300  # in a column of the trees
_INT64, _DOUBLE = 7, 11  # ONNX's codes for these types
_LABEL_ENCODER = {"default_float": np.nan, "op_domain": "ai.onnx.ml", "op_version": 2}
_THEIR_PARSERS: dict[type, Any] = {}  # as they were before the first `register`


def register() -> None:
    """Teach skl2onnx to convert fairipm's networks and `TreeBinEncoder`.

    Afterwards `skl2onnx.to_onnx` and `skl2onnx.convert_sklearn` accept a fitted `FairClassifier`,
    `FairRegressor` or `TreeBinEncoder`, alone or in a pipeline. A fitted `FairSearchCV` is
    converted as its `best_estimator_`. Calling this again does no harm. Boosted trees are refused,
    with the way to convert their `booster_`.

    Raises
    ------
    ImportError
        If skl2onnx is not installed. The extra `onnx` brings it.

    Notes
    -----
    The outputs follow skl2onnx's conventions. A classifier gives labels and probabilities, and
    takes the options `zipmap`, `output_class_labels` and `raw_scores`. Labels that are not text
    come back as integers. A regressor gives one column.

    Each of our steps computes in float64, as it does in Python, and rounds its result to the type
    of its input. So the runtime must support float64, even for float32 input. ONNX's maps hold
    float32 only, so pass `options={"zipmap": False}` to get probabilities in float64.

    A graph matches a category only in the spellings that `fit` saw, and reads others as missing.
    Send a missing text as "". A model with a category "None" is refused. A graph
    cannot raise an error, so where `TreeBinEncoder` refuses a NaN, it gives NaN.

    Examples
    --------
    >>> import fairipm.onnx
    >>> from fairipm.datasets import make_hiring
    >>> from onnxruntime import InferenceSession
    >>> from skl2onnx import to_onnx
    >>> X, y, group = make_hiring(500, random_state=0)
    >>> model = fairipm.FairRegressor(random_state=0).fit(X, y, sensitive_features=group)
    >>> fairipm.onnx.register()
    >>> runtime = InferenceSession(to_onnx(model, X[:1]).SerializeToString())
    >>> (predictions,) = runtime.run(None, {"X": X})
    >>> np.allclose(predictions[:, 0], model.predict(X))
    True
    """
    try:
        from skl2onnx import update_registered_converter
    except ImportError as error:
        raise ImportError(
            "Export to ONNX needs skl2onnx. Install it with `pip install skl2onnx`, or install the "
            'fairipm[onnx] extra: `pip install ".[onnx]"` in a clone.'
        ) from error

    options = {
        "zipmap": [True, False, "columns"],
        "output_class_labels": [False, True],
        "raw_scores": [False, True],  # by which a calibrator asks for `decision_function`
        "nocl": [False],  # skl2onnx's ZipMap asks every classifier for it
    }

    def add(kind: type, shapes: Any, converter: Any, **extras: Any) -> None:
        update_registered_converter(kind, f"Fairipm{kind.__name__}", shapes, converter, **extras)

    add(FairClassifier, _classifier_shapes, _convert_classifier, options=options)
    add(FairRegressor, lambda operator: _set_width(operator, 1), _convert_regressor)
    add(TreeBinEncoder, _encoder_shapes, _convert_encoder)
    # The parser replaces the search, so these never run. But only a converter may take options.
    unused = lambda operator: None, lambda scope, operator, container: None
    add(FairSearchCV, *unused, options=options, parser=_parse_search)
    for kind in FairBoostingClassifier, FairBoostingRegressor:
        add(kind, *unused, options=options, parser=_refuse_trees)
    for kind in Pipeline, CalibratedClassifierCV, *THRESHOLD_WRAPPERS:
        _guard_parser(kind)


def _guard_parser(kind: type) -> None:
    """Check a wrapper that holds a model of ours, before skl2onnx converts it in its own way."""
    from skl2onnx import update_registered_parser
    from skl2onnx._parse import _parse_sklearn_simple_model, sklearn_parsers_map

    current = sklearn_parsers_map.get(kind, _parse_sklearn_simple_model)
    theirs = _THEIR_PARSERS.setdefault(kind, current)

    def parse(scope: Scope, model: Any, inputs: list[Variable], **options: Any) -> list[Variable]:
        if any(type(step).__module__.startswith("fairipm.") for step in nested(model)):
            _check_wrapper(model, inputs)
            inputs = _in_fitted_order(model, inputs)
        return theirs(scope, model, inputs, **options)

    update_registered_parser(kind, parse)


def _check_wrapper(model: Any, inputs: list[Variable]) -> None:
    if isinstance(model, THRESHOLD_WRAPPERS):
        raise ValueError(
            f"skl2onnx cannot keep the threshold of {type(model).__name__}, so the graph's labels "
            "would differ. Convert its estimator_, and apply the threshold yourself."
        )
    if isinstance(model, CalibratedClassifierCV) and (
        model.method != "sigmoid" or len(inputs) > 1 or isinstance(model.estimator, FrozenEstimator)
    ):
        raise ValueError(
            "skl2onnx converts a calibrator only with method='sigmoid', around a model that is not "
            "frozen, and from a sample that is an array of float32."
        )


def _in_fitted_order(model: Any, inputs: list[Variable]) -> list[Variable]:
    """A sample frame gives an input for each column, and a model reads them by position."""
    names = list(getattr(model, "feature_names_in_", []))
    if len(inputs) == 1 or not names:
        return inputs
    if unknown := [each.raw_name for each in inputs if each.raw_name not in names]:
        raise ValueError(
            f"The sample has the columns {quoted(unknown)}, but the model was fitted on "
            f"{quoted(names)}. Pass a sample of the table that predict takes."
        )
    return sorted(inputs, key=lambda each: names.index(each.raw_name))


class _Graph:
    """Adds one operator's nodes to the model. A tensor is known by its name."""

    def __init__(self, scope: Scope, container: Container) -> None:
        self.scope, self.container = scope, container

    def node(self, kind: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add a node whose inputs are names or constants, and return the name of its output."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = self.scope.get_unique_variable_name(kind.lower())
        self.container.add_node(kind, names, [output], **attributes)
        return output

    def read(self, operator: Operator, texts: dict[int, dict[str, float]] | None = None) -> str:
        """Join the inputs, of which a data frame has one a column, in a float64 matrix.

        `texts` gives, for each column of text, the code of each spelling that `fit` saw.
        """
        # In float32, a threshold can round onto the value beside it, and a column's offset swamps
        # the sum that the intercept is meant to cancel.
        inputs = _in_fitted_order(operator.raw_operator, operator.inputs)
        names, texts = [each.full_name for each in inputs], texts or {}
        are_text = [type(each.type).__name__ == "StringTensorType" for each in inputs]
        is_whole = not texts or len(inputs) == operator.raw_operator.n_features_in_
        if np.flatnonzero(are_text).tolist() != sorted(texts) or not is_whole:
            raise ValueError(
                f"The model reads text in the columns {sorted(texts)}, and numbers in the others. "
                "Pass a sample that is such a data frame, or initial_types with one input a column."
            )
        for column, codes in texts.items():
            table = {"keys_strings": [*codes], "values_floats": [*codes.values()]}
            names[column] = self.node("LabelEncoder", names[column], **table, **_LABEL_ENCODER)
        parts = [self.node("Cast", name, to=_DOUBLE) for name in names]
        return self.node("Concat", *parts, axis=1)

    def write(self, name: str, output: Variable) -> None:
        """Make a tensor the operator's output, in the type declared for that."""
        to = output.type.to_onnx_type().tensor_type.elem_type
        self.container.add_node("Cast", [name], [output.full_name], to=to)

    def _constant(self, values: ArrayLike) -> str:
        from onnx.helper import np_dtype_to_tensor_dtype

        name = self.scope.get_unique_variable_name("constant")
        array = np.asarray(values)
        kind = np_dtype_to_tensor_dtype(array.dtype)
        self.container.add_initializer(name, kind, array.shape, array.ravel().tolist())
        return name


def _raw_output(graph: _Graph, operator: Operator) -> str:
    model = operator.raw_operator
    refuse_offset_model(model, "An ONNX graph")
    design, columns = design_of(model), np.arange(model.n_features_in_, dtype=np.int64)
    position = offset_column(model)
    own = columns if position is None else np.delete(columns, position)
    categories = {k: labels for k, labels in enumerate(design.schema.categories) if labels}
    texts = [k for k, labels in categories.items() if any(isinstance(x, str) for x in labels)]
    codes = {int(own[k]): design.schema.codes_by_spelling(k) for k in texts}
    if unclear := [column for column, own_codes in codes.items() if "None" in own_codes]:
        names = getattr(model, "feature_names_in_", columns)[unclear].tolist()
        raise ValueError(
            f"The column(s) {quoted(names)} have a category 'None', and onnxruntime sends a "
            "missing value as that same text, so a graph could not tell them apart. Rename the "
            "category, as to 'no cover', and fit again."
        )
    X = graph.read(operator, codes)
    numbered = {k: labels for k, labels in categories.items() if k not in texts}
    out, steps = graph.node("Gather", X, own, axis=1), graph.scope.operators.values()
    if design.is_plain and any(isinstance(step.raw_operator, TreeBinEncoder) for step in steps):
        out = graph.node("MatMul", out, model.coefs_[0])  # a NaN that it refuses must stay NaN
    else:
        out = _first_layer(graph, out, design, numbered, model.coefs_[0])
    out = graph.node("Add", out, model.intercepts_[0])
    for coef, intercept in zip(model.coefs_[1:], model.intercepts_[1:], strict=True):
        # Not Relu, which a runtime may let turn NaN into 0.
        out = graph.node("Where", graph.node("Less", out, 0.0), 0.0, out)
        out = graph.node("Add", graph.node("MatMul", out, coef), intercept)
    if position is None:
        return out
    return graph.node("Add", out, graph.node("Gather", X, columns[[position]], axis=1))


def _first_layer(
    graph: _Graph, X: str, design: Design, numbered: dict[int, list[Any]], coef: np.ndarray
) -> str:
    """Add up the weights of each row's levels. `numbered` has the categories that are numbers."""
    weights, width = design.coding @ coef, design.width
    as_missing = dict(map(tuple, design.schema.as_missing))
    is_apart = np.isin(
        np.arange(width), [*design.edges, *design.special, *design.bulks, *as_missing]
    )
    is_missing = graph.node("IsNaN", X)
    filled = graph.node("Where", graph.node("Or", is_missing, is_apart), 0.0, X)
    of_missing = weights[width : 2 * width] * ~is_apart[:, None]
    terms = [
        graph.node("MatMul", filled, weights[:width]),
        graph.node("MatMul", graph.node("Where", is_missing, 1.0, 0.0), of_missing),
    ]
    for column in np.flatnonzero(is_apart).tolist():
        x = graph.node("Gather", X, np.array([column]), axis=1)
        if column in numbered:
            x = _position(graph, x, numbered[column])
        term = _usual_levels(graph, x, design, column, weights)
        special = design.special.get(column, {}) | dict.fromkeys(
            as_missing.get(column, []), width + column
        )
        for code, level in special.items():
            for value in with_rounded([code]):
                term = graph.node("Where", graph.node("Equal", x, value), weights[level], term)
        terms.append(graph.node("Where", graph.node("IsNaN", x), weights[width + column], term))
    return graph.node("Sum", *terms)


def _position(graph: _Graph, x: str, labels: list[Any]) -> str:
    """Return the position of each number among these categories, or NaN."""
    flags = graph.node("Where", graph.node("Equal", x, np.array(labels, float)), 1.0, 0.0)
    count = graph.node("MatMul", flags, np.arange(len(labels))[:, None] + 1.0)
    return graph.node(
        "Where", graph.node("Equal", count, 0.0), np.nan, graph.node("Sub", count, 1.0)
    )


def _usual_levels(graph: _Graph, x: str, design: Design, column: int, weights: np.ndarray) -> str:
    """Return the weights of one column's band, category or slope."""
    if column in design.edges:
        flags = graph.node("Greater", x, np.append(design.edges[column], np.inf))
        ones = np.ones(len(design.edges[column]) + 1)
        band = graph.node("MatMul", graph.node("Where", flags, 1.0, 0.0), ones)
        return graph.node(
            "Gather", weights[design.levels[column]], graph.node("Cast", band, to=_INT64)
        )
    bulk = design.bulks.get(column, Bulk(0, 0, 0, 0))
    for end, gap, sign in bulk.sides():  # as in `Bulk.drawn_in`
        beyond = graph.node("Mul", graph.node("Sub", x, end), sign)
        share = graph.node("Div", beyond, graph.node("Add", beyond, gap))
        drawn_in = graph.node("Add", graph.node("Mul", share, sign * bulk.reach), end)
        x = graph.node("Where", graph.node("Greater", beyond, 0.0), drawn_in, x)
    return graph.node("Mul", x, weights[column])


def _convert_classifier(scope: Scope, operator: Operator, container: Container) -> None:
    graph, classes = _Graph(scope, container), operator.raw_operator.classes_
    logits = _raw_output(graph, operator)
    margins = logits
    if len(classes) == 2:  # the logistic function of z is the softmax of (0, z)
        margins = graph.node("Mul", logits, [-1.0, 1.0])
        logits = graph.node("Mul", logits, [0.0, 1.0])
    ranks, model = logits, operator.raw_operator
    if cut_class(model) is not None:
        proba, position = graph.node("Softmax", logits, axis=1), np.array([cut_class(model)])
        is_low = graph.node("Less", graph.node("Gather", proba, position, axis=1), model.threshold_)
        is_own = np.arange(len(classes)) == position
        ranks = graph.node("Where", is_own, graph.node("Where", is_low, -1.0, 2.0), proba)
    best = graph.node("ArgMax", ranks, axis=1, keepdims=0)
    labels = classes.astype(object if _is_text(classes) else np.int64)
    graph.write(graph.node("Gather", labels, best), operator.outputs[0])
    is_raw = container.get_options(operator.raw_operator, {"raw_scores": False})["raw_scores"]
    if _is_calibrated(scope, operator.raw_operator):
        is_raw = True
        if type(operator.inputs[0].type).__name__ == "DoubleTensorType":
            raise ValueError("skl2onnx converts a calibrator only for float32. Pass such a sample.")
    graph.write(margins if is_raw else graph.node("Softmax", logits, axis=1), operator.outputs[1])


def _is_calibrated(scope: Scope, model: FairClassifier) -> bool:
    """A calibrator takes logits, but asks for them only from the model that it wraps directly."""
    return any(
        model in nested(fitted.estimator)
        for operator in scope.operators.values()
        for fitted in getattr(operator.raw_operator, "calibrated_classifiers_", [])
    )


def _convert_regressor(scope: Scope, operator: Operator, container: Container) -> None:
    graph = _Graph(scope, container)
    out = _raw_output(graph, operator)
    inverse = "Exp" if has_log_link(regression_loss_of(operator.raw_operator)[0]) else "Identity"
    graph.write(graph.node(inverse, out), operator.outputs[0])


def _convert_encoder(scope: Scope, operator: Operator, container: Container) -> None:
    graph, encoder = _Graph(scope, container), operator.raw_operator
    X = graph.read(operator)
    missing = graph.node("IsNaN", X)
    values = graph.node("Div", graph.node("Sub", X, encoder.mean_), encoder.scale_)
    values = graph.node("Where", graph.node("And", missing, encoder.has_missing_), 0.0, values)

    # Build the output in three blocks, then sort its columns by the input column they come from.
    columns = np.arange(encoder.n_features_in_, dtype=np.int64)
    split = np.repeat(columns, [len(thresholds) for thresholds in encoder.thresholds_])
    gappy = columns[encoder.has_missing_]
    thresholds = np.concatenate(encoder.thresholds_)
    steps = graph.node("Greater", graph.node("Gather", X, split, axis=1), thresholds)
    flags = graph.node("Concat", steps, graph.node("Gather", missing, gappy, axis=1), axis=1)
    blocks = graph.node("Concat", values, graph.node("Where", flags, 1.0, 0.0), axis=1)
    order = np.argsort(np.concatenate([columns, split, gappy]), kind="stable")
    graph.write(graph.node("Gather", blocks, order, axis=1), operator.outputs[0])


def _classifier_shapes(operator: Operator) -> None:
    from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType

    classes, n_rows = operator.raw_operator.classes_, operator.inputs[0].get_first_dimension()
    label_type = StringTensorType if _is_text(classes) else Int64TensorType
    operator.outputs[0].type = label_type([n_rows])
    _set_width(operator, len(classes))
    if operator.scope_inst.get_options(operator.raw_operator, {"zipmap": True})["zipmap"] is True:
        operator.outputs[1].type = FloatTensorType([n_rows, len(classes)])  # ZipMap has no float64


def _encoder_shapes(operator: Operator) -> None:
    _set_width(operator, len(operator.raw_operator.get_feature_names_out()))


def _set_width(operator: Operator, width: int) -> None:
    """Give the last output its shape, and the type of float that the input has by now."""
    from skl2onnx.common.data_types import guess_tensor_type

    first = operator.inputs[0]
    kind = type(guess_tensor_type(first.type))
    operator.outputs[-1].type = kind([first.get_first_dimension(), width])


def _parse_search(scope: Scope, search: Any, inputs: list[Variable], **more: Any) -> list[Variable]:
    from skl2onnx._parse import _parse_sklearn

    if options := scope.get_options(search):
        scope.add_options(id(search.best_estimator_), options)
    return _parse_sklearn(scope, search.best_estimator_, inputs, **more)


def _refuse_trees(scope: Scope, model: Any, inputs: list[Variable], **options: Any) -> NoReturn:
    way = (
        "onnxmltools converts its booster: onnxmltools.convert_lightgbm(model.booster_, "
        "initial_types=...). Feed that graph model.booster_input(X)"
    )
    if max(map(len, model.booster_.pandas_categorical), default=0) > _MOST_ONNX_LEVELS:
        way = (
            "onnxmltools runs out of stack on a column of so many categories. Serve the LightGBM "
            "file that model.booster_.save_model(...) writes"
        )
    if cut_class(model) is not None:
        way += ", and compare its probabilities with model.threshold_, in place of its labels"
    raise ValueError(
        f"skl2onnx cannot convert a {type(model).__name__}; {way}. The manual's page on saving and "
        "serving has an example."
    )


def _is_text(classes: np.ndarray) -> bool:
    return isinstance(classes[0], str)
