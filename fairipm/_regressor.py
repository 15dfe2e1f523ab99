"""The fair network regressor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from fairipm._data.metadata import Metadata
from fairipm._grouping import Grouping
from fairipm._network_base import NetworkEstimator
from fairipm._state import unchanged_on_failure
from fairipm._tasks import Regressing
from fairipm._types import (
    Auto,
    Columns,
    Criterion,
    MatrixLike,
    Seed,
)


class FairRegressor(Regressing, NetworkEstimator):
    """A linear model or MLP whose predictions have the same distribution in every group.

    It minimises `mean loss + λ D²`, where D is a kernel distance between the groups'
    distributions. Predicting needs no sensitive attribute.

    Parameters
    ----------
    fairness_weight : float, default=1.0
        λ, the weight of the penalty. 0 trains an ordinary model; `FairSearchCV` chooses it.
    loss : {"squared_error", "poisson", "gamma", "tweedie"}, default="squared_error"
        The last three are deviances with a log link, for counts, positive amounts, and amounts
        that are often zero. Their predictions are positive, and after `fit` their weighted total
        equals the target's. With an exposure, pass the rate as `y` and the exposure as
        `sample_weight`.
    power : float, default=1.5
        The power of the Tweedie loss, from 1 (Poisson) to 2 (Gamma).
    criterion : str, default="statistical_parity"
        What must have the same distribution in every group: the prediction
        ("statistical_parity"), the prediction within each bin of y ("equalized_odds"), or the
        loss ("risk_parity").
    grouping : Grouping, default=None
        Which groups are compared. By default, every pair of the columns' intersections.
    offset : str, int or None, default=None
        A column of `X`, by name or position, that is added to the raw output with a coefficient of
        1: in the target's units or, under a log link, the log of a factor.
        It is not a feature. Fairness holds for the final prediction.
    kernel : {"energy", "gaussian", "laplacian", "linear"}, default="energy"
        The kernel that defines the distance D. "linear" matches only the groups' means.
    bandwidth : float, default=0.5
        The kernel's width, in units of the rescaled target, or of the prediction's log under a
        log link. Only Gaussian and Laplacian kernels have one.
    hidden_layer_sizes : tuple of int, default=(32,)
        The widths of the ReLU layers. `()` is linear regression.
    standardize : bool, default=True
        Rescale the features and the target internally, so that the defaults and λ suit any units.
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
    n_strata : int, default=4
        The number of quantile bins of y for equalized odds.
    random_state : int, RandomState or None, default=None
        Seeds the initial weights and the batches. The same integer gives the same model.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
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
    FairBoostingRegressor : Boosted trees under the same penalty, for raw tables.
    FairSearchCV : Chooses `fairness_weight` to meet a budget.

    Examples
    --------
    >>> from fairipm.datasets import make_hiring
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> model = FairRegressor(10, random_state=0).fit(X, y, sensitive_features=group)
    >>> model.predict([[0.9, 0], [0.9, 1]]).round(1)
    array([0.7, 0.7])
    """

    def __init__(
        self,
        fairness_weight: float = 1.0,
        *,
        loss: str = "squared_error",
        power: float = 1.5,
        criterion: Criterion = "statistical_parity",
        grouping: Grouping | None = None,
        offset: str | int | None = None,
        kernel: str = "energy",
        bandwidth: float = 0.5,
        hidden_layer_sizes: Sequence[int] = (32,),
        standardize: bool = True,
        alpha: float | Auto = "auto",
        solver: Literal["auto", "adam", "sgd"] = "auto",
        learning_rate: float | Auto = "auto",
        batch_size: int | Auto = "auto",
        max_iter: int | Auto = "auto",
        unbiased: bool = True,
        n_strata: int = 4,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.fairness_weight = fairness_weight
        self.loss = loss
        self.power = power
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
        self.n_strata = n_strata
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
    ) -> Self:
        """Continue training on the next rows of a stream.

        A batch closes once it holds `batch_size` rows and two of every cell; leftover rows wait
        for the next call. The first call, or an earlier `fit`, fixes the groups, scaling
        and strata. A rejected chunk changes nothing.

        Parameters
        ----------
        X, y, sensitive_features
            As in `fit`.
        control_features : None
            Refused, as are several attributes, membership probabilities and `min_size`: a stream
            cannot train on them without bias.
        group_labels : list, default=None
            Every group that the stream will hold. Needed if the first call lacks some.

        Returns
        -------
        self
        """
        with unchanged_on_failure(self):
            metadata = Metadata(
                sensitive_features=sensitive_features, control_features=control_features
            )
            self._learn_chunk(X, y, metadata, group_labels)
        return self

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights, of shape (n_features,), before any link. An offset's is 1."""
        return self._linear_layer()[0][0]

    @property
    def intercept_(self) -> float:
        """A linear model's intercept."""
        return self._linear_layer()[1][0]

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        if version < 2:
            added = {"loss": "squared_error", "power": 1.5}
            state = {**added, **state}
            if "_trained_as" in state:
                state["_trained_as"] = {**added, **state["_trained_as"]}
        return super()._migrate(state, version)
