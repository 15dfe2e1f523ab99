"""An offset that is another model: fit or cross-fit it, and read it on the scale of our loss."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted, has_fit_parameter
from threadpoolctl import threadpool_limits

from fairipm._core.sklearn import is_routing_on, requested
from fairipm._core.warnings import warn
from fairipm._data.features import dense
from fairipm._data.problem import Data, Problem
from fairipm._input.checks import quoted, reject_rows, runs_against
from fairipm._input.labels import positions_among
from fairipm._objective.losses import CLEAR, Loss
from fairipm._train.folds import make_folds

OFFSET = "(offset)"  # its name among the columns of `contributions`, and in `effects_`
_N_FOLDS = 5
# A model that has seen the rows leaves less than this share of what one that has not leaves.
_TOO_GOOD = 0.85
_MOST_VALUES = 10**6  # of `X`, on which that other model is fitted


def is_model(offset: object) -> bool:
    return hasattr(offset, "fit") and hasattr(offset, "get_params")


def refuse_offset_model(model: object, purpose: str) -> None:
    """`purpose` is the subject of the sentence."""
    if hasattr(model, "offset_"):
        raise ValueError(
            f"{purpose} cannot include the offset's model. Serve the whole as a pickle. Or add "
            "that model's score to X as a column (log-odds for a classifier, a logarithm under a "
            "log link), fit with that column's name as offset, and supply it wherever you serve."
        )


def warn_if_fitted(offset: Any) -> None:
    """A user who passes a fitted model may not expect it to be replaced."""
    if not is_model(offset) or isinstance(offset, FrozenEstimator):
        return
    try:
        check_is_fitted(offset)
    except NotFittedError:
        return
    warn(
        "The offset is a fitted model, but a clone of it is fitted anew on these rows. To correct "
        "the model as it is, pass offset=sklearn.frozen.FrozenEstimator(model)."
    )


class OffsetScale(NamedTuple):
    """Turns another model's predictions into our raw output."""

    loss: Loss
    classes: list[Any] | None

    def predictions(self, model: Any, X: Any) -> np.ndarray:
        """Return a row of predictions, or the probabilities of our two classes in two rows."""
        if self.classes is None:
            predictions = self._of_regressor(model, X)
        else:
            predictions = self._of_classifier(model, X, self.classes)
        is_bad = ~np.isfinite(predictions).all(axis=0)
        remedy = "Give that model rows that it can predict."
        reject_rows("The offset's prediction", is_bad, "missing or infinite values", remedy)
        return predictions

    def _of_regressor(self, model: Any, X: Any) -> np.ndarray:
        if hasattr(model, "classes_"):
            raise ValueError(
                "The offset is a classifier, so correct it with FairClassifier or "
                "FairBoostingClassifier. Or add its score to X, and name that column as offset."
            )
        return np.asarray(model.predict(X), dtype=float).reshape(1, -1)

    def _of_classifier(self, model: Any, X: Any, classes: list[Any]) -> np.ndarray:
        if not (hasattr(model, "predict_proba") and hasattr(model, "classes_")):
            raise ValueError(
                "A classifier's offset must be a classifier with predict_proba. Wrap one that has "
                "none in CalibratedClassifierCV, and correct a regressor with a fair regressor."
            )
        its_classes = np.asarray(model.classes_).tolist()
        columns = positions_among(classes, its_classes)
        if len(its_classes) != len(classes) or (columns < 0).any():
            raise ValueError(
                f"The offset's model has the classes {quoted(its_classes)}, but y has "
                f"{quoted(classes)}. Code y as it was for that model."
            )
        return np.asarray(model.predict_proba(X), dtype=float).T[columns]

    def floors(self, predictions: np.ndarray, target: np.ndarray) -> list[float]:
        """Return what stands for a prediction of 0, whose logarithm is infinite.

        It is the mean outcome of the rows that got one, but stays below every other prediction.
        """
        if self.loss.link == "identity":
            return []
        outcomes = [target] if self.classes is None else [target == 0, target == 1]
        floors = []
        for predicted, outcome in zip(predictions, outcomes, strict=True):
            is_zero = predicted <= 0
            if is_zero.all():
                raise ValueError(
                    "The offset's model predicts 0 or less for every row, which has no logarithm. "
                    "Check that it is a model of this y."
                )
            highest = predicted[~is_zero].min() / 2
            observed = (outcome[is_zero].sum() + highest) / (is_zero.sum() + 1)
            floors.append(float(min(observed, highest)))
        return floors

    def raw(self, predictions: np.ndarray, floors: list[float]) -> np.ndarray:
        if self.loss.link == "identity":
            return predictions[0]
        logs = np.log(np.where(predictions > 0, predictions, np.array(floors)[:, None]))
        return logs[0] if self.classes is None else logs[1] - logs[0]


def fit_offset(
    offset: Any, scale: OffsetScale, data: Data, problem: Problem, *, cross_fit: bool
) -> tuple[Any, np.ndarray]:
    """Return the model to serve, and the predictions that training should see.

    `data` has the same rows as `problem`, with `X` as the user gave it.
    """
    if isinstance(offset, FrozenEstimator):
        return offset, scale.predictions(offset, data.X)
    data = data._replace(metadata=data.metadata.as_tables(len(data.y)))
    arguments = _fit_arguments(offset, data)
    if problem.weights is not None and not any(k.endswith("sample_weight") for k in arguments):
        warn("The offset's model takes no sample_weight, so it is fitted without the weights.")
    model = clone(offset).fit(data.X, data.y, **arguments)
    predictions = scale.predictions(model, data.X)
    if cross_fit:
        folds = make_folds(problem, _N_FOLDS)
        for fold in np.unique(folds):
            seen = data.take(np.flatnonzero(folds != fold))
            unseen = np.flatnonzero(folds == fold)
            of_fold = clone(offset).fit(seen.X, seen.y, **_fit_arguments(offset, seen))
            predictions[:, unseen] = scale.predictions(of_fold, data.take(unseen).X)
    return model, predictions


def _fit_arguments(model: Any, data: Data) -> dict[str, Any]:
    """Return the metadata that the model's `fit` takes, under the names by which it does."""
    given = data.metadata.given()
    if isinstance(model, Pipeline) and is_routing_on():
        return requested(model, "fit", given)
    prefix = ""
    while isinstance(model, Pipeline):
        name, model = model.steps[-1]
        prefix += f"{name}__"
    return {prefix + name: each for name, each in given.items() if has_fit_parameter(model, name)}


def check_frozen(loss: Loss, problem: Problem, predictions: np.ndarray) -> None:
    """Refuse a model of the opposite outcome, and warn of one that has plainly seen the rows."""
    offset, target = problem.offset, problem.target
    assert offset is not None
    if not (np.ptp(offset) and np.ptp(target)):
        return
    if loss.bounded and runs_against(offset, target):
        raise ValueError(
            "The offset's model runs against y: its probability of a class is lowest where that "
            "class is commonest. Code y as it was for that model."
        )
    if _has_seen(problem, predictions[-1]):
        warn(
            "The offset's model seems to have been trained on these rows: its scores match their "
            "outcomes better than it claims, and far better than a cross-validated model's do. A "
            "rule that is measured on memorised scores may fail on new rows. Fit on rows that are "
            "new to that model, or pass it unfitted, so that it is cross-fitted."
        )


def _has_seen(problem: Problem, predicted: np.ndarray) -> bool:
    """On rows that a model has memorised, every prediction leans toward its own outcome.

    Its errors then rise with its predictions. So do those of a model that is merely timid, but
    that one does not also beat a model which is cross-validated on these rows.
    """
    target = problem.target.astype(float)
    errors = target - predicted
    if errors.var() <= 1e-6 * predicted.var():
        return True
    if np.corrcoef(errors, predicted)[0, 1] <= CLEAR / np.sqrt(len(target)):
        return False
    step = 1 + int(np.prod(problem.X.shape)) // _MOST_VALUES
    X = dense(problem.X[::step])
    target = target[::step]
    trees = HistGradientBoostingRegressor(max_iter=50, max_leaf_nodes=8, random_state=0)
    folds = KFold(3, shuffle=True, random_state=0)
    with threadpool_limits(1, "openmp"):  # whose threads crawl if the cores are busy
        unseen = cross_val_predict(trees, np.nan_to_num(X, nan=-1e30), target, cv=folds)
    with np.errstate(invalid="ignore", divide="ignore"):  # if either is constant
        correlations = np.corrcoef([target, predicted[::step], unseen])[0, 1:]
    left_by_model, left_by_trees = 1 - correlations**2
    return bool(left_by_model < _TOO_GOOD * left_by_trees)
