"""Call a user's own function in place of one of our metrics."""

from inspect import signature
from typing import Any

import numpy as np

from fairipm._data.metadata import Metadata
from fairipm._data.strata import positive_class
from fairipm.metrics._specification import OF_DECISION, SHARED, Specification


def call_own_metric(
    y_true: Any, y_pred: Any, metadata: Metadata, specification: Specification
) -> float:
    """Pass it the rows' metadata, and those of the metrics' other arguments that it takes."""
    function, name = specification.metric, specification.metric_name
    assert callable(function)
    if (labels := specification.classes) is not None and np.shape(y_pred)[1:] == (2,):
        # As in scikit-learn. The mean of both columns would be a half in every group.
        y_pred = np.asarray(y_pred)[:, positive_class(labels, specification.pos_label)]
    if refused := [key for key in metadata.given() if not takes(function, key)]:
        raise ValueError(
            f"The metric {name!r} takes no {refused[0]}, and would ignore it. Give it that "
            "keyword argument, or leave it out."
        )
    changed = specification.changed()
    options = {
        k: changed[k] for k in (*SHARED, *OF_DECISION) if k in changed and takes(function, k)
    }
    value = function(y_true, y_pred, **metadata.given(), **options, **specification.metric_params)
    if np.ndim(value) != 0 or value < 0:
        raise ValueError(
            f"The metric {name!r} must return one number, which is 0 for a fair model and larger "
            f"for an unfair one; got {value!r}."
        )
    return float(value)


def takes(function: Any, keyword: str) -> bool:
    parameters = signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
