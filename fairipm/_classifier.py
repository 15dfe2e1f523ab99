"""The fair classifier."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from fairipm._data.checks import check_values, listed
from fairipm._data.groups import warn_of_lookalikes
from fairipm._data.strata import Strata, make_strata, positive_class
from fairipm._network.fit import FitMixin
from fairipm._network.stream import StreamMixin
from fairipm._state import unchanged_on_failure


class FairClassifier(ClassifierMixin, FitMixin, StreamMixin):
    """A linear model or MLP whose probabilities have the same distribution in every group.

    It minimises `cross-entropy + λ D²`, where D is a kernel distance between the groups'
    distributions, so it is fair at every threshold. Predicting needs no sensitive attribute.

    Parameters
    ----------
    fairness_weight : float
        λ, the weight of the penalty. 0 trains an ordinary model; `FairSearchCV` chooses it.
    criterion : str
        What must have the same distribution in every group: the probability
        ("statistical_parity"), the probability among positives ("equal_opportunity") or within
        each class ("equalized_odds"), or the cross-entropy ("risk_parity").
    kernel : {"energy", "gaussian", "laplacian"}
        The kernel that defines the distance D.
    bandwidth : float
        The kernel's width, in units of probability. The energy kernel ignores it.
    hidden_layer_sizes : tuple of int
        The widths of the ReLU layers. `()` is logistic regression.
    standardize : bool
        Rescale the features internally, so that the defaults and λ suit any units.
        Weights and predictions are always in your units.
    alpha : float or "auto"
        The objective includes `alpha / 2` times the sum of the squared (rescaled) weights.
    solver : {"adam", "sgd"}
        Adam, or plain stochastic gradient descent.
    learning_rate : float or "auto"
        In `fit`, the peak of a cosine schedule. In `partial_fit`, a number is held constant and
        "auto" decreases.
    batch_size : int or "auto"
        Rows a step. A batch grows if it must, to hold two rows of every cell.
    max_iter : int or "auto"
        The number of epochs in `fit`.
    unbiased : bool
        False trains on the biased plug-in estimate of the penalty, as a baseline.
    pos_label : label or None
        The positive class for equal opportunity; by default, the second of two.
    random_state : int, RandomState or None
        Seeds the initial weights and the batches. The same integer gives the same model.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    classes_ : array
        The sorted labels.
    group_labels_ : array or None
        The sorted groups, as tuples if there were several columns. None without groups.
    coefs_, intercepts_ : list of arrays
        Each layer's weights, of shape (inputs, outputs), and biases.
    loss_curve_, penalty_curve_ : list of float
        The loss and D², in rescaled units: the mean of each epoch after `fit`, and the value on
        each of the last 100 batches after `partial_fit`.
    n_iter_ : int
        Epochs run by `fit`, or batches run by `partial_fit`.

    Examples
    --------
    >>> from fairipm.datasets import make_hiring
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> model = FairClassifier(10, random_state=0).fit(X, y > 0.5, sensitive_features=group)
    >>> model.predict([[0.1, 1], [0.9, 1]])
    array([False,  True])
    """

    def __init__(
        self,
        fairness_weight: float = 1.0,
        *,
        criterion: str = "statistical_parity",
        kernel: str = "energy",
        bandwidth: float = 0.1,
        hidden_layer_sizes: Sequence[int] = (32,),
        standardize: bool = True,
        alpha: float | str = "auto",
        solver: str = "adam",
        learning_rate: float | str = "auto",
        batch_size: int | str = "auto",
        max_iter: int | str = "auto",
        unbiased: bool = True,
        pos_label: Any = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.fairness_weight = fairness_weight
        self.criterion = criterion
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.hidden_layer_sizes = hidden_layer_sizes
        self.standardize = standardize
        self.alpha = alpha
        self.solver = solver
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.unbiased = unbiased
        self.pos_label = pos_label
        self.random_state = random_state
        self.verbose = verbose

    def partial_fit(
        self,
        X: Any,
        y: Any,
        *,
        sensitive_features: Any = None,
        group_labels: Any = None,
        classes: Any = None,
    ) -> Self:
        """Continue training on the next rows of a stream.

        A batch closes once it holds `batch_size` rows and two of every cell; leftover rows wait
        for the next call. The first call, or an earlier `fit`, fixes the groups, classes
        and scaling. A rejected chunk changes nothing.

        Parameters
        ----------
        X, y, sensitive_features
            As in `fit`.
        group_labels : list
            Every group that the stream will hold. Needed if the first call lacks some.
        classes : list
            Every class that the stream will hold. Needed if the first call lacks some.

        Returns
        -------
        self
        """
        with unchanged_on_failure(self):
            declared = None if classes is None else check_values("classes", classes)
            if not self.__sklearn_is_fitted__():
                self._learn_target(check_values("y", y) if declared is None else declared)
            elif declared is not None and set(declared) != set(self.classes_):
                raise ValueError(
                    f"classes differs from the classes that are already fixed, {self.classes_}. "
                    "Leave it out, or start again with a clone."
                )
            self._learn_chunk(X, y, sensitive_features, group_labels)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the logits: of the second class if binary, else one column a class."""
        logits = self._raw_output(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities, with the columns in the order of `classes_`."""
        return _probabilities(self._raw_output(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable labels."""
        logits = self.decision_function(X)
        return self.classes_[(logits > 0).astype(int) if logits.ndim == 1 else logits.argmax(1)]

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights: shape (1, n_features) if binary, else one row a class."""
        return self._linear_layer()[0]

    @property
    def intercept_(self) -> np.ndarray:
        """A linear model's intercepts, one for each row of `coef_`."""
        return self._linear_layer()[1]

    @property
    def _n_outputs(self) -> int:
        return 1 if len(self.classes_) == 2 else len(self.classes_)

    def _learn_target(self, y: np.ndarray) -> None:
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError(
                f"y holds only one class, {self.classes_.tolist()[0]!r}. Pass rows of at least "
                "two classes or, in the first call to partial_fit, declare them with classes=[...]."
            )
        warn_of_lookalikes("y", self.classes_.tolist())
        if self.pos_label is not None:
            positive_class(self.classes_.tolist(), self.pos_label)

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        codes, labels = pd.factorize(y)
        position = {label: index for index, label in enumerate(self.classes_.tolist())}
        if unseen := [repr(label) for label in labels.tolist() if label not in position]:
            raise ValueError(
                f"y holds the unseen label(s) {listed(unseen)}; the classes are {self.classes_}. "
                "Declare every class with classes= in the first call to partial_fit."
            )
        return np.array([position[label] for label in labels.tolist()], dtype=np.int32)[codes]

    def _make_strata(self, target: np.ndarray, weights: np.ndarray | None) -> Strata:
        classes = self.classes_.tolist()
        return make_strata(self.criterion, target, None, classes=classes, pos_label=self.pos_label)

    def _best_constant(
        self, target: np.ndarray, weights: np.ndarray | None
    ) -> tuple[np.ndarray, float]:
        mass = np.bincount(target.astype(int), weights)
        log_share = np.log(mass / mass.sum())
        logits = np.diff(log_share) if len(mass) == 2 else log_share - log_share.mean()
        return logits, float(-np.exp(log_share) @ log_share)

    def _relative_spread(self, X: Any, target: np.ndarray) -> float:
        share = np.bincount(target) / len(target)
        variance = share @ (1 - share)
        scores = _probabilities(self._forward(X))
        return float(np.sqrt(scores.var(axis=0).sum() / variance)) if variance else 1.0


def _probabilities(logits: np.ndarray) -> np.ndarray:
    return expit(logits * [-1, 1]) if logits.shape[1] == 1 else softmax(logits, axis=1)
