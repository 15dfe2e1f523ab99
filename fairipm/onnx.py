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
from fairipm._input.messages import quoted
from fairipm._measure.models import regression_loss_of
from fairipm._objective.losses import has_log_link
from fairipm._regressor import FairRegressor
from fairipm._search import FairSearchCV
from fairipm._tree_bins import TreeBinEncoder

if TYPE_CHECKING:
    from skl2onnx.common._container import ModelComponentContainer as Container
    from skl2onnx.common._topology import Operator, Scope, Variable

__all__ = ["register"]

# onnxmltools runs out of stack on trees that have a column of more categories than this.
_MOST_ONNX_LEVELS = 300
# ONNX's codes for these types.
_INT64 = 7
_DOUBLE = 11
_LABEL_ENCODER = {"default_float": np.nan, "op_domain": "ai.onnx.ml", "op_version": 2}
_THEIR_PARSERS: dict[type, Any] = {}  # skl2onnx's, as they were before the first `register`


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
    add(FairRegressor, _regressor_shapes, _convert_regressor)
    add(TreeBinEncoder, _encoder_shapes, _convert_encoder)
    add(FairSearchCV, _unused_shapes, _unused_converter, options=options, parser=_parse_search)
    for kind in FairBoostingClassifier, FairBoostingRegressor:
        add(kind, _unused_shapes, _unused_converter, options=options, parser=_refuse_trees)
    for kind in Pipeline, CalibratedClassifierCV, *THRESHOLD_WRAPPERS:
        _guard_parser(kind)


def _unused_shapes(operator: Operator) -> None:
    """Do nothing. This goes with `_unused_converter`."""


def _unused_converter(scope: Scope, operator: Operator, container: Container) -> None:
    """Do nothing. A parser does all the work, but only a model with a converter takes options."""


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
    """Refuse a wrapper that skl2onnx would convert wrongly, or not at all."""
    if isinstance(model, THRESHOLD_WRAPPERS):
        raise ValueError(
            f"skl2onnx cannot keep the threshold of {type(model).__name__}, so the graph's labels "
            "would differ. Convert its estimator_, and apply the threshold yourself."
        )
    if not isinstance(model, CalibratedClassifierCV):
        return
    if model.method != "sigmoid" or len(inputs) > 1 or isinstance(model.estimator, FrozenEstimator):
        raise ValueError(
            "skl2onnx converts a calibrator only with method='sigmoid', around a model that is not "
            "frozen, and from a sample that is an array of float32."
        )


def _in_fitted_order(model: Any, inputs: list[Variable]) -> list[Variable]:
    """Return the inputs in the order of the columns that the model was fitted on.

    A sample frame gives an input for each column, and a model reads them by position.
    """
    names = list(getattr(model, "feature_names_in_", []))
    if len(inputs) == 1 or not names:
        return inputs
    unknown = [each.raw_name for each in inputs if each.raw_name not in names]
    if unknown:
        raise ValueError(
            f"The sample has the columns {quoted(unknown)}, but the model was fitted on "
            f"{quoted(names)}. Pass a sample of the table that predict takes."
        )
    return sorted(inputs, key=lambda each: names.index(each.raw_name))


class _Graph:
    """Adds one operator's nodes to the model. A tensor is known by its name."""

    def __init__(self, scope: Scope, container: Container) -> None:
        self.scope = scope
        self.container = container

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
        texts = texts or {}
        given_as_text = [
            column for column, each in enumerate(inputs) if _has_type(each, "StringTensorType")
        ]
        has_input_a_column = len(inputs) == operator.raw_operator.n_features_in_
        if given_as_text != sorted(texts) or (texts and not has_input_a_column):
            raise ValueError(
                f"The model reads text in the columns {sorted(texts)}, and numbers in the others. "
                "Pass a sample that is such a data frame, or initial_types with one input a column."
            )
        names = [each.full_name for each in inputs]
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


def _has_type(variable: Variable, name: str) -> bool:
    return type(variable.type).__name__ == name


def _raw_output(graph: _Graph, operator: Operator) -> str:
    """Add the nodes of a network and its offset, and return its scores before any link."""
    model = operator.raw_operator
    refuse_offset_model(model, "An ONNX graph")
    design = design_of(model)
    columns = np.arange(model.n_features_in_, dtype=np.int64)
    offset = offset_column(model)
    feature_columns = columns if offset is None else np.delete(columns, offset)

    texts = {}  # the codes of the categories that are text, by column of X
    numbered = {}  # the categories that are numbers, by feature
    for feature, labels in enumerate(design.schema.categories):
        if not labels:
            continue
        if any(isinstance(label, str) for label in labels):
            texts[int(feature_columns[feature])] = design.schema.codes_by_spelling(feature)
        else:
            numbered[feature] = labels
    _refuse_category_none(model, texts)

    X = graph.read(operator, texts)
    out = graph.node("Gather", X, feature_columns, axis=1)
    if design.is_plain and _has_encoder(graph.scope):
        # A NaN that the encoder refuses must stay NaN.
        out = graph.node("MatMul", out, model.coefs_[0])
    else:
        out = _first_layer(graph, out, design, numbered, model.coefs_[0])
    out = graph.node("Add", out, model.intercepts_[0])
    for coef, intercept in zip(model.coefs_[1:], model.intercepts_[1:], strict=True):
        # This is not a Relu node, which a runtime may let turn NaN into 0.
        out = graph.node("Where", graph.node("Less", out, 0.0), 0.0, out)
        out = graph.node("Add", graph.node("MatMul", out, coef), intercept)
    if offset is None:
        return out
    return graph.node("Add", out, graph.node("Gather", X, columns[[offset]], axis=1))


def _refuse_category_none(model: Any, texts: dict[int, dict[str, float]]) -> None:
    unclear = [column for column, codes in texts.items() if "None" in codes]
    if unclear:
        names = getattr(model, "feature_names_in_", np.arange(model.n_features_in_))
        raise ValueError(
            f"The column(s) {quoted(names[unclear].tolist())} have a category 'None', and "
            "onnxruntime sends a missing value as that same text, so a graph could not tell them "
            "apart. Rename the category, as to 'no cover', and fit again."
        )


def _has_encoder(scope: Scope) -> bool:
    """Tell whether any step that is being converted is a `TreeBinEncoder`."""
    return any(isinstance(step.raw_operator, TreeBinEncoder) for step in scope.operators.values())


def _first_layer(
    graph: _Graph, X: str, design: Design, numbered: dict[int, list[Any]], coef: np.ndarray
) -> str:
    """Add up the weights of each row's levels. `numbered` has the categories that are numbers."""
    weights = design.coding @ coef
    width = design.width
    as_missing = dict(map(tuple, design.schema.as_missing))
    # A column that has more than a slope and a missing level gets nodes of its own.
    apart = [*design.edges, *design.special, *design.bulks, *as_missing]
    is_apart = np.isin(np.arange(width), apart)

    # Two products serve all the other columns.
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
        missing_level = width + column
        special = dict(design.special.get(column, {}))
        for code in as_missing.get(column, []):
            special[code] = missing_level
        for code, level in special.items():
            for value in with_rounded([code]):
                term = graph.node("Where", graph.node("Equal", x, value), weights[level], term)
        terms.append(graph.node("Where", graph.node("IsNaN", x), weights[missing_level], term))
    return graph.node("Sum", *terms)


def _position(graph: _Graph, x: str, labels: list[Any]) -> str:
    """Return the position of each number among these categories, or NaN."""
    flags = graph.node("Where", graph.node("Equal", x, np.array(labels, float)), 1.0, 0.0)
    from_one = graph.node("MatMul", flags, np.arange(len(labels))[:, None] + 1.0)
    is_unknown = graph.node("Equal", from_one, 0.0)
    return graph.node("Where", is_unknown, np.nan, graph.node("Sub", from_one, 1.0))


def _usual_levels(graph: _Graph, x: str, design: Design, column: int, weights: np.ndarray) -> str:
    """Return the weights of one column's band, category or slope."""
    if column in design.edges:
        # A value's band is the number of edges below it.
        edges = np.append(design.edges[column], np.inf)
        flags = graph.node("Where", graph.node("Greater", x, edges), 1.0, 0.0)
        n_below = graph.node("MatMul", flags, np.ones(len(edges)))
        band = graph.node("Cast", n_below, to=_INT64)
        return graph.node("Gather", weights[design.levels[column]], band)
    if column in design.bulks:
        x = _drawn_in(graph, x, design.bulks[column])
    return graph.node("Mul", x, weights[column])


def _drawn_in(graph: _Graph, x: str, bulk: Bulk) -> str:
    """Bring the far values near the bulk, as `Bulk.drawn_in` does."""
    for end, gap, sign in bulk.sides():
        beyond = graph.node("Mul", graph.node("Sub", x, end), sign)
        share = graph.node("Div", beyond, graph.node("Add", beyond, gap))
        drawn_in = graph.node("Add", graph.node("Mul", share, sign * bulk.reach), end)
        x = graph.node("Where", graph.node("Greater", beyond, 0.0), drawn_in, x)
    return x


def _convert_classifier(scope: Scope, operator: Operator, container: Container) -> None:
    graph = _Graph(scope, container)
    model = operator.raw_operator
    raw = _raw_output(graph, operator)
    if len(model.classes_) == 2:
        raw_scores = graph.node("Mul", raw, [-1.0, 1.0])
        logits = graph.node("Mul", raw, [0.0, 1.0])  # the logistic of z is the softmax of (0, z)
    else:
        raw_scores = raw
        logits = raw
    graph.write(_predicted_labels(graph, model, logits), operator.outputs[0])

    wants_raw_scores = container.get_options(model, {"raw_scores": False})["raw_scores"]
    is_calibrated = _is_calibrated(scope, model)
    if is_calibrated and _has_type(operator.inputs[0], "DoubleTensorType"):
        raise ValueError("skl2onnx converts a calibrator only for float32. Pass such a sample.")
    if wants_raw_scores or is_calibrated:
        graph.write(raw_scores, operator.outputs[1])
    else:
        graph.write(graph.node("Softmax", logits, axis=1), operator.outputs[1])


def _predicted_labels(graph: _Graph, model: FairClassifier, logits: str) -> str:
    """Return the labels that `predict` gives, from a logit for each class."""
    classes = model.classes_
    ranks = logits
    if cut_class(model) is not None:
        position = np.array([cut_class(model)])
        proba = graph.node("Softmax", logits, axis=1)
        is_low = graph.node("Less", graph.node("Gather", proba, position, axis=1), model.threshold_)
        # No probability is above 2 or below -1, so the cut-off alone decides for its class.
        by_cut_off = graph.node("Where", is_low, -1.0, 2.0)
        ranks = graph.node("Where", np.arange(len(classes)) == position, by_cut_off, proba)
    best = graph.node("ArgMax", ranks, axis=1, keepdims=0)
    labels = classes.astype(object if _is_text(classes) else np.int64)
    return graph.node("Gather", labels, best)


def _is_calibrated(scope: Scope, model: FairClassifier) -> bool:
    """Tell whether the model lies inside a calibrator.

    A calibrator takes logits, but asks for them only from the model that it wraps directly.
    """
    return any(
        model in nested(fitted.estimator)
        for operator in scope.operators.values()
        for fitted in getattr(operator.raw_operator, "calibrated_classifiers_", [])
    )


def _convert_regressor(scope: Scope, operator: Operator, container: Container) -> None:
    graph = _Graph(scope, container)
    out = _raw_output(graph, operator)
    loss, _ = regression_loss_of(operator.raw_operator)
    inverse_link = "Exp" if has_log_link(loss) else "Identity"
    graph.write(graph.node(inverse_link, out), operator.outputs[0])


def _convert_encoder(scope: Scope, operator: Operator, container: Container) -> None:
    graph = _Graph(scope, container)
    encoder = operator.raw_operator
    X = graph.read(operator)
    missing = graph.node("IsNaN", X)
    values = graph.node("Div", graph.node("Sub", X, encoder.mean_), encoder.scale_)
    values = graph.node("Where", graph.node("And", missing, encoder.has_missing_), 0.0, values)

    # Build the output in three blocks, then sort its columns by the input column they come from.
    columns = np.arange(encoder.n_features_in_, dtype=np.int64)
    split = np.repeat(columns, [len(thresholds) for thresholds in encoder.thresholds_])
    incomplete = columns[encoder.has_missing_]
    thresholds = np.concatenate(encoder.thresholds_)
    steps = graph.node("Greater", graph.node("Gather", X, split, axis=1), thresholds)
    flags = graph.node("Concat", steps, graph.node("Gather", missing, incomplete, axis=1), axis=1)
    blocks = graph.node("Concat", values, graph.node("Where", flags, 1.0, 0.0), axis=1)
    order = np.argsort(np.concatenate([columns, split, incomplete]), kind="stable")
    graph.write(graph.node("Gather", blocks, order, axis=1), operator.outputs[0])


def _classifier_shapes(operator: Operator) -> None:
    from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType

    classes = operator.raw_operator.classes_
    n_rows = operator.inputs[0].get_first_dimension()
    label_type = StringTensorType if _is_text(classes) else Int64TensorType
    operator.outputs[0].type = label_type([n_rows])
    _set_width(operator, len(classes))
    options = operator.scope_inst.get_options(operator.raw_operator, {"zipmap": True})
    if options["zipmap"] is True:
        operator.outputs[1].type = FloatTensorType([n_rows, len(classes)])  # ZipMap has no float64


def _regressor_shapes(operator: Operator) -> None:
    _set_width(operator, 1)


def _encoder_shapes(operator: Operator) -> None:
    _set_width(operator, len(operator.raw_operator.get_feature_names_out()))


def _set_width(operator: Operator, width: int) -> None:
    """Give the last output its shape, and the type of float that the input has by now."""
    from skl2onnx.common.data_types import guess_tensor_type

    first = operator.inputs[0]
    kind = type(guess_tensor_type(first.type))
    operator.outputs[-1].type = kind([first.get_first_dimension(), width])


def _parse_search(scope: Scope, search: Any, inputs: list[Variable], **more: Any) -> list[Variable]:
    """Convert a search as its chosen model, with the options that were given for the search."""
    from skl2onnx._parse import _parse_sklearn

    if options := scope.get_options(search):
        scope.add_options(id(search.best_estimator_), options)
    return _parse_sklearn(scope, search.best_estimator_, inputs, **more)


def _refuse_trees(scope: Scope, model: Any, inputs: list[Variable], **options: Any) -> NoReturn:
    """Raise an error that says how to serve boosted trees instead."""
    most_levels = max(map(len, model.booster_.pandas_categorical), default=0)
    if most_levels > _MOST_ONNX_LEVELS:
        way = (
            "onnxmltools runs out of stack on a column of so many categories. Serve the LightGBM "
            "file that model.booster_.save_model(...) writes"
        )
    else:
        way = (
            "onnxmltools converts its booster: onnxmltools.convert_lightgbm(model.booster_, "
            "initial_types=...). Feed that graph model.booster_input(X)"
        )
    if cut_class(model) is not None:
        way += ", and compare its probabilities with model.threshold_, in place of its labels"
    raise ValueError(
        f"skl2onnx cannot convert a {type(model).__name__}; {way}. The manual's page on saving and "
        "serving has an example."
    )


def _is_text(classes: np.ndarray) -> bool:
    return isinstance(classes[0], str)
