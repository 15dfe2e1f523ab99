"""Check an offset. If it is another model, fit it, and read it on the scale of our loss."""

from dataclasses import replace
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
from fairipm._input.checks import reject_rows, runs_against
from fairipm._input.labels import positions_among
from fairipm._input.messages import quoted
from fairipm._objective.losses import Loss
from fairipm._objective.offset_scale import CLEAR, find_fault
from fairipm._train.folds import make_folds

OFFSET = "(offset)"  # the offset's name among the columns of `contributions`, and in `effects_`
_N_FOLDS = 5  # in which the offset's model is cross-fitted
# A model has seen the rows if its unexplained variance is under this share of that of
# cross-validated trees.
_TOO_GOOD = 0.85
_MOST_VALUES = 10**6  # the most entries of `X` on which those trees are fitted
# Errors whose variance is under this share of the predictions' count as no errors at all.
_EXACT = 1e-6


def is_model(offset: object) -> bool:
    """Tell whether the offset is an estimator, and not the name or position of a column."""
    return hasattr(offset, "fit") and hasattr(offset, "get_params")


def check_has_one_output(loss: Loss) -> None:
    if loss.n_outputs > 1:
        raise ValueError(
            f"offset is one number a row, so it needs two classes, but y has {loss.n_outputs}. "
            "Pass those scores as features, with offset=None, or fit one class against the rest."
        )


def check_offset_column(
    name: object, loss: Loss, offset: np.ndarray, target: np.ndarray, weights: np.ndarray | None
) -> None:
    """Refuse a column whose values do not suit the loss as an offset for this target."""
    check_has_one_output(loss)
    both_vary = np.ptp(offset) > 0 and np.ptp(target) > 0
    if not both_vary:
        return
    fault = find_fault(loss, offset, target, weights)
    if fault:
        raise ValueError(
            f"The offset {name!r} runs from {offset.min():.3g} to {offset.max():.3g}, and {fault}."
        )


def refuse_offset_model(model: object, purpose: str) -> None:
    """Refuse to export a model whose offset is a model. `purpose` is the message's subject."""
    if hasattr(model, "offset_"):
        raise ValueError(
            f"{purpose} cannot include the offset's model. Serve the whole as a pickle. Or add "
            "that model's score to X as a column (log-odds for a classifier, a logarithm under a "
            "log link), fit with that column's name as offset, and supply it wherever you serve."
        )


def warn_if_fitted(offset: Any) -> None:
    """Warn a user who passes a fitted model, and may not expect it to be replaced."""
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
        """Return the predictions on the scale of our raw output, with `floors` in place of 0."""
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
        check_is_fitted(offset.estimator)
        return offset, scale.predictions(offset, data.X)
    # Only the ratios of our weights matter, but another model may be regularised by their size.
    weights = None if problem.weights is None else problem.weights / problem.weights.mean()
    metadata = replace(data.metadata, sample_weight=weights).as_tables(len(data.y))
    data = data._replace(metadata=metadata)
    arguments = _fit_arguments(offset, data)
    takes_weights = any(name.endswith("sample_weight") for name in arguments)
    if problem.weights is not None and not takes_weights:
        warn("The offset's model takes no sample_weight, so it is fitted without the weights.")
    try:
        model = clone(offset).fit(data.X, data.y, **arguments)
    except Exception as error:
        error.add_note("This came from fitting the model that was passed as offset.")
        raise
    predictions = scale.predictions(model, data.X)
    if cross_fit:
        folds = make_folds(problem, _N_FOLDS)
        for fold in np.unique(folds):
            predictions[:, folds == fold] = _of_unseen_rows(offset, scale, data, folds == fold)
    return model, predictions


def _of_unseen_rows(
    offset: Any, scale: OffsetScale, data: Data, is_unseen: np.ndarray
) -> np.ndarray:
    """Return the predictions for some rows, from a clone that is fitted on the others."""
    seen = data.take(np.flatnonzero(~is_unseen))
    unseen = data.take(np.flatnonzero(is_unseen))
    try:
        model = clone(offset).fit(seen.X, seen.y, **_fit_arguments(offset, seen))
        return scale.predictions(model, unseen.X)
    except Exception as error:
        error.add_note(
            "This came from cross-fitting the model that was passed as offset. It must predict "
            "rows that it has not seen, so give any encoder in it handle_unknown='ignore'."
        )
        raise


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
    offset = problem.offset
    target = problem.target
    assert offset is not None
    if np.ptp(offset) == 0 or np.ptp(target) == 0:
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
    """Tell whether the model that made these predictions has memorised the rows.

    On such rows every prediction leans toward its own outcome, so the errors rise with the
    predictions. So do the errors of a model that is merely timid, but that one does not also beat
    a model which is cross-validated on these rows.
    """
    target = problem.target.astype(float)
    errors = target - predicted
    if errors.var() <= _EXACT * predicted.var():
        return True
    if np.corrcoef(errors, predicted)[0, 1] <= CLEAR / np.sqrt(len(target)):
        return False
    return _beats_cross_validated_trees(problem.X, target, predicted)


def _beats_cross_validated_trees(X: Any, target: np.ndarray, predicted: np.ndarray) -> bool:
    """Tell whether the predictions explain far more of the target than small trees can."""
    step = 1 + int(np.prod(X.shape)) // _MOST_VALUES
    X = dense(X[::step])
    target = target[::step]
    trees = HistGradientBoostingRegressor(max_iter=50, max_leaf_nodes=8, random_state=0)
    folds = KFold(3, shuffle=True, random_state=0)
    with threadpool_limits(1, "openmp"):  # its threads crawl if the cores are busy
        unseen = cross_val_predict(trees, np.nan_to_num(X, nan=-1e30), target, cv=folds)
    with np.errstate(invalid="ignore", divide="ignore"):  # if either is constant
        correlations = np.corrcoef([target, predicted[::step], unseen])[0, 1:]
    left_by_model, left_by_trees = 1 - correlations**2
    return bool(left_by_model < _TOO_GOOD * left_by_trees)
