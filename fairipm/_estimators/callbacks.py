"""Train one round at a time, and show each round's model to scikit-learn's callbacks."""

from typing import Any

from fairipm._core.progress import Tick
from fairipm._core.sklearn import callbacks_take_weights
from fairipm._data.problem import Data, Metadata
from fairipm._train import Training


def train_with_callbacks(
    estimator: Any, training: Training, tick: Tick, context: Any, data: Data
) -> None:
    """Advance the run until it ends, or until a callback stops it."""
    at_begin = _hook_arguments(estimator, training, data, "on_fit_task_begin")
    at_end = _hook_arguments(estimator, training, data, "on_fit_task_end")
    context.max_subtasks = training.n_rounds
    context.call_on_fit_task_begin(**at_begin)
    for _ in range(training.n_rounds):
        epoch = context.subcontext(task_name="epoch").call_on_fit_task_begin(**at_begin)
        training.advance(1, tick)
        should_stop = epoch.call_on_fit_task_end(**at_end)
        if should_stop:
            break
    context.call_on_fit_task_end(**at_end)


def _hook_arguments(estimator: Any, training: Training, data: Data, hook: str) -> dict[str, Any]:
    """Return what the callbacks get in the hook of this name."""

    def attributes_so_far() -> dict[str, Any]:
        return training.fitted(0).attributes | {"_fit_rows": (data.X, data.metadata)}

    # A monitor hands all metadata to all its scorers, so only the weights can go that way. Our
    # scorers find the groups on the model that they are shown, in `_fit_rows`.
    metadata = None
    if callbacks_take_weights(estimator, hook):
        metadata = Metadata(sample_weight=data.metadata.sample_weight).given() or None
    return {
        "estimator": estimator,
        "X": data.X,
        "y": data.y,
        "reconstruction_attributes": attributes_so_far,
        "metadata": metadata,
    }
