"""All calls to LightGBM, which is imported on first use."""

import multiprocessing
import os
import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import joblib
import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

from fairipm._data.features import dense

if TYPE_CHECKING:
    from lightgbm import Booster, Dataset

Params = dict[str, Any]

_ALWAYS: Params = {
    "verbosity": -1,
    "metric": "None",
    "objective": "none",
    "feature_pre_filter": False,  # or constant features are fatal
    "deterministic": True,
    "force_col_wise": True,
}
# With fewer values than this, threads spend longer waiting for each other than they save.
_WORTH_THREADS = 50_000
# A forked child would wait for ever for the OpenMP threads of its parent, whichever library started
# them. This covers a worker that imports fairipm after the fork, and the hook covers all others.
_forked = (
    multiprocessing.parent_process() is not None
    and multiprocessing.get_start_method(allow_none=True) == "fork"
)


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _lightgbm() -> Any:
    """Import LightGBM, or say how to install it."""
    try:
        import lightgbm
    except (ImportError, OSError) as error:  # an OSError means that OpenMP is missing
        raise ImportError(
            f"The boosting estimators need LightGBM, which could not be loaded ({error}). Install "
            "it with `pip install lightgbm`. It also needs OpenMP: `brew install libomp` on "
            "macOS, or `apt-get install libgomp1` on Debian."
        ) from error
    return lightgbm


@cache
def _openmp() -> ThreadpoolController:
    _lightgbm()  # the controller sees only libraries that are already loaded
    return ThreadpoolController().select(user_api="openmp")


def count_threads(n_jobs: int | None, X: Any) -> int:
    """Return the number of threads with which to work on `X`."""
    if _forked:
        return 1
    if n_jobs is not None:
        cores = joblib.cpu_count()
        if n_jobs > 0:
            return min(int(n_jobs), cores)
        return max(cores + 1 + int(n_jobs), 1)  # as in joblib, -1 means all the cores
    if X.size < _WORTH_THREADS:
        return 1
    limits = [library["num_threads"] for library in _openmp().info()]
    return min([joblib.cpu_count(only_physical_cores=True), *limits])


def make_dataset(X: Any, categorical: Sequence[int], params: Params, **fields: Any) -> "Dataset":
    """Bin the features. `fields` are those of a Dataset, such as `label`."""
    options = {"categorical_feature": list(categorical), "params": _ALWAYS | params}
    dataset = _lightgbm().Dataset(as_matrix(X), **options, **fields).construct()
    if not any(map(dataset.feature_num_bin, range(X.shape[1]))):
        raise ValueError("X has no column to split on: each is all zero, or names single rows.")
    return dataset


def subset(dataset: "Dataset", rows: np.ndarray) -> "Dataset":
    """Take some rows, in the same bins."""
    return dataset.subset(rows.tolist()).construct()


def like(dataset: "Dataset", X: np.ndarray) -> "Dataset":
    """Put other rows into the same bins."""
    return dataset.create_valid(X, params=dataset.params).construct()


def train(dataset: "Dataset", params: Params, n_rounds: int) -> "Booster":
    """Train under one of LightGBM's own objectives."""
    booster = _lightgbm().Booster(_ALWAYS | params, dataset)
    for _ in range(n_rounds):
        booster.update()
    return booster


class Grower:
    """Grows trees from given gradients. All arrays have the shape (outputs, rows).

    `predicted` holds further rows, which the trees predict and do not learn from.
    """

    def __init__(
        self, dataset: "Dataset", params: Params, predicted: "Dataset | None" = None
    ) -> None:
        self._booster = _lightgbm().Booster(_ALWAYS | params, dataset)
        if predicted is not None:
            self._booster.add_valid(predicted, "predicted")

    def grow(self, gradient: np.ndarray, hessian: np.ndarray) -> None:
        """Add one round of trees."""
        derivatives = _rows_first(gradient), _rows_first(hessian)
        self._booster.update(fobj=lambda raw, dataset: derivatives)

    def output(self, start: np.ndarray) -> np.ndarray:
        """Return `start` plus the sum of the trees on the training rows, in the type of `start`."""
        output = _read(self._booster.eval_train, start.dtype)
        output += start
        return output

    def predicted_output(self) -> np.ndarray:
        """Return the sum of the trees on the rows of `predicted`."""
        return _read(self._booster.eval_valid, np.float32)

    def text(self) -> str:
        return self._booster.model_to_string()

    def header(self) -> str:
        """Return the text of a model with these columns and parameters, and at most one round."""
        return self._booster.model_to_string(num_iteration=1)


def _rows_first(values: np.ndarray) -> np.ndarray:
    """Take (outputs, rows) to LightGBM's shape, which is a vector if there is one output."""
    return values.T if len(values) > 1 else values[0]


def _read(evaluate: Any, dtype: Any) -> np.ndarray:
    """Return the outputs that a booster's method of evaluation hands to a metric.

    A metric is the only public way to read a data set's outputs without predicting afresh.
    """
    outputs = []

    def keep(raw: np.ndarray, dataset: "Dataset") -> list[Any]:
        outputs.append(np.atleast_2d(raw.T).astype(dtype))
        return []

    evaluate(keep)
    return outputs[0]


def raw_output(booster: "Booster", X: Any, n_threads: int) -> np.ndarray:
    """Return the sum of the trees, of shape (outputs, rows)."""
    raw = booster.predict(as_matrix(X), raw_score=True, num_threads=n_threads)
    return np.atleast_2d(np.asarray(raw).T)


def shap_values(booster: "Booster", X: Any, n_threads: int) -> np.ndarray:
    """Return each column's contribution, of shape (rows, outputs, columns)."""
    values = np.asarray(booster.predict(dense(X), pred_contrib=True, num_threads=n_threads))
    return values.reshape(X.shape[0], -1, X.shape[1] + 1)[:, :, :-1]  # without the base value


def count_leaves(booster: "Booster") -> int:
    # A tree has one more leaf than it has splits.
    return int(booster.feature_importance("split").sum()) + booster.num_trees()


def from_text(text: str) -> "Booster":
    # Given the trees' sizes, LightGBM trusts them and parses in parallel. Editing a tree makes
    # them wrong, and threads would hang a forked process.
    booster = _lightgbm().Booster(model_str=re.sub(r"(?m)^tree_sizes=.*\n", "", text, count=1))
    # LightGBM 4.6 leaves this out, and SHAP would then take a classifier for a regressor.
    booster.params["objective"] = text.split("\nobjective=", 1)[1].split(maxsplit=1)[0]
    return booster


def to_text(booster: "Booster") -> str:
    if _forked:  # writing takes its number of threads from whichever call came last
        raw_output(booster, np.zeros((1, booster.num_feature())), 1)
    return booster.model_to_string()


def as_matrix(X: Any) -> Any:
    """Give a sparse `X` the class that LightGBM expects."""
    return sparse.csr_matrix(X) if sparse.issparse(X) else X
