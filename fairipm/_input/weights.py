"""Check and combine the weights of rows and of classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fairipm._input.checks import check_length, check_values, reject_rows
from fairipm._input.containers import as_mapping
from fairipm._input.labels import positions_among
from fairipm._input.messages import quoted
from fairipm._input.parameters import check_number


def check_weights(sample_weight: Any, n_rows: int | None) -> np.ndarray | None:
    """Return the weights as floats, or None if they are absent or all equal."""
    if sample_weight is None:
        return None
    weights = check_values("sample_weight", sample_weight)
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        raise ValueError(
            "sample_weight must hold one number a row; "
            f"got shape {weights.shape} and dtype {weights.dtype}."
        )
    if n_rows is not None:
        check_length("sample_weight", len(weights), n_rows)
    reject_rows("sample_weight", weights < 0, "negative values", "Use 0 to leave a row out.")
    if not weights.any():
        raise ValueError("sample_weight is all zero. Give some rows a weight above zero.")
    if (weights == weights[0]).all():
        return None
    # Scaling by a power of two rules out overflow and keeps sums of whole weights exact.
    weights = weights.astype(float)
    _, exponent = np.frexp(weights.max())
    return np.ldexp(weights, -exponent)


def with_class_weights(
    class_weight: Any, classes: list[Any], target: np.ndarray, weights: np.ndarray | None
) -> np.ndarray | None:
    """Multiply each row's weight by its class's. `target` holds positions among the classes."""
    if class_weight is None:
        return weights
    class_weight = as_mapping(class_weight)
    if isinstance(class_weight, Mapping):
        factors = _factors_of_classes(class_weight, classes)
    elif isinstance(class_weight, str) and class_weight == "balanced":
        factors = 1 / np.maximum(np.bincount(target, weights), 1e-300)
    else:
        raise ValueError(f"class_weight must be a dict, 'balanced' or None; got {class_weight!r}.")
    products = factors[target] if weights is None else factors[target] * weights
    return check_weights(products, None)


def _factors_of_classes(class_weight: Mapping[Any, Any], classes: list[Any]) -> np.ndarray:
    """Return each class's weight, which is 1 if the mapping leaves the class out."""
    positions = positions_among(list(class_weight), classes)
    names_another_class = (positions < 0).any()
    leaves_a_class_out = len(set(positions) - {-1}) < len(classes)
    if names_another_class and leaves_a_class_out:
        raise ValueError(
            f"class_weight names {quoted(class_weight)}, but the classes are {quoted(classes)}."
        )
    factors = np.ones(len(classes))
    for position, factor in zip(positions, class_weight.values(), strict=True):
        check_number("Each class_weight", factor, strict=True)
        if position >= 0:
            factors[position] = factor
    return factors


def effective_size(weights: np.ndarray | None, n_rows: int) -> float:
    """Return the number of equally weighted rows that carry as much information (Kish's)."""
    return n_rows if weights is None else float(weights.sum() ** 2 / (weights @ weights))


def as_shares(weights: np.ndarray | None, n_rows: int) -> np.ndarray:
    """Return each row's share of the total weight."""
    return np.full(n_rows, 1 / n_rows) if weights is None else weights / weights.sum()
