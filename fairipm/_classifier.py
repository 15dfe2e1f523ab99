"""The fair network classifier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from fairipm._data.checks import check_values
from fairipm._data.metadata import Metadata
from fairipm._grouping import Grouping
from fairipm._network_base import NetworkEstimator
from fairipm._state import unchanged_on_failure
from fairipm._tasks import Classifying
from fairipm._types import (
    Auto,
    Columns,
    Criterion,
    Label,
    MatrixLike,
    Seed,
)


class FairClassifier(Classifying, NetworkEstimator):
    """A linear model or MLP whose probabilities have the same distribution in every group.

    It minimises `cross-entropy + λ D²`, where D is a kernel distance between the groups'
    distributions, so it is fair at every threshold. Predicting needs no sensitive attribute.

    Parameters
    ----------
    fairness_weight : float, default=1.0
        λ, the weight of the penalty. 0 trains an ordinary model; `FairSearchCV` chooses it.
    criterion : str, default="statistical_parity"
        What must have the same distribution in every group: the probability
        ("statistical_parity"), the probability among positives ("equal_opportunity") or within
        each class ("equalized_odds"), or the cross-entropy ("risk_parity").
    grouping : Grouping, default=None
        Which groups are compared. By default, every pair of the columns' intersections.
    offset : str, int or None, default=None
        A column of `X`, by name or position, that is added to the raw output with a coefficient of
        1: log-odds, such as those of a model in use. It needs two classes.
        It is not a feature. Fairness holds for the final prediction.
    kernel : {"energy", "gaussian", "laplacian", "linear"}, default="energy"
        The kernel that defines the distance D. "linear" matches only the groups' means.
    bandwidth : float, default=0.1
        The kernel's width, in units of probability. Only Gaussian and Laplacian kernels have one.
    hidden_layer_sizes : tuple of int, default=(32,)
        The widths of the ReLU layers. `()` is logistic regression.
    standardize : bool, default=True
        Rescale the features internally, so that the defaults and λ suit any units.
        Weights and predictions are always in your units.
    alpha : float or "auto", default="auto"
        The objective includes `alpha / 2` times the sum of the squared (rescaled) weights.
    solver : {"auto", "adam", "sgd"}, default="auto"
        Adam, or plain stochastic gradient descent. "auto" is Adam, after which `fit` finishes a
        linear model by L-BFGS on all rows, so that its coefficients do not depend on the seed.
    learning_rate : float or "auto", default="auto"
        In `fit`, the peak of a cosine schedule. In `partial_fit`, a number is held constant and
        "auto" decreases.
    batch_size : int or "auto", default="auto"
        Rows a step. A batch grows if it must, to hold two rows of every cell.
    max_iter : int or "auto", default="auto"
        The number of epochs in `fit`.
    unbiased : bool, default=True
        False trains on the biased plug-in estimate of the penalty, as a baseline.
    pos_label : label or None, default=None
        The positive class for equal opportunity. Usual labels need none.
    random_state : int, RandomState or None, default=None
        Seeds the initial weights and the batches. The same integer gives the same model.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    classes_ : array
        The sorted labels.
    group_labels_ : array, dict of arrays or None
        The sorted groups, as tuples if columns were crossed, and by attribute if there are several.
        None without groups.
    coefs_, intercepts_ : list of arrays
        Each layer's weights, of shape (inputs, outputs), and biases. An offset is no input.
    loss_curve_, penalty_curve_ : list of float
        The loss and D², in rescaled units: the mean of each epoch after `fit`, and the value on
        each of the last 100 batches after `partial_fit`.
    n_iter_ : int
        Epochs run by `fit`, or batches run by `partial_fit`.

    See Also
    --------
    FairBoostingClassifier : Boosted trees under the same penalty, for raw tables.
    FairSearchCV : Chooses `fairness_weight` to meet a budget.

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
        criterion: Criterion = "statistical_parity",
        grouping: Grouping | None = None,
        offset: str | int | None = None,
        kernel: str = "energy",
        bandwidth: float = 0.1,
        hidden_layer_sizes: Sequence[int] = (32,),
        standardize: bool = True,
        alpha: float | Auto = "auto",
        solver: Literal["auto", "adam", "sgd"] = "auto",
        learning_rate: float | Auto = "auto",
        batch_size: int | Auto = "auto",
        max_iter: int | Auto = "auto",
        unbiased: bool = True,
        pos_label: Label = None,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.fairness_weight = fairness_weight
        self.criterion = criterion
        self.grouping = grouping
        self.offset = offset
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
        X: MatrixLike,
        y: ArrayLike,
        *,
        sensitive_features: Columns | None = None,
        control_features: None = None,
        group_labels: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> Self:
        """Continue training on the next rows of a stream.

        A batch closes once it holds `batch_size` rows and two of every cell; leftover rows wait
        for the next call. The first call, or an earlier `fit`, fixes the groups, classes
        and scaling. A rejected chunk changes nothing.

        Parameters
        ----------
        X, y, sensitive_features
            As in `fit`.
        control_features : None
            Refused, as are several attributes, membership probabilities and `min_size`: a stream
            cannot train on them without bias.
        group_labels : list, default=None
            Every group that the stream will hold. Needed if the first call lacks some.
        classes : list, default=None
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
            metadata = Metadata(
                sensitive_features=sensitive_features, control_features=control_features
            )
            self._learn_chunk(X, y, metadata, group_labels)
        return self

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights: a row if binary, else a row a class. An offset's is 1."""
        return self._linear_layer()[0]

    @property
    def intercept_(self) -> np.ndarray:
        """A linear model's intercepts, one for each row of `coef_`."""
        return self._linear_layer()[1]
