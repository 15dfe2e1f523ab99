"""The fair regressor."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from fairipm._data.checks import check_count, check_values
from fairipm._data.strata import Strata, make_strata
from fairipm._network.fit import FitMixin
from fairipm._network.stream import StreamMixin
from fairipm._state import unchanged_on_failure


class FairRegressor(RegressorMixin, FitMixin, StreamMixin):
    """A linear model or MLP whose predictions have the same distribution in every group.

    It minimises `mean squared error + λ D²`, where D is a kernel distance between the groups'
    distributions. Predicting needs no sensitive attribute.

    Parameters
    ----------
    fairness_weight : float
        λ, the weight of the penalty. 0 trains an ordinary model; `FairSearchCV` chooses it.
    criterion : str
        What must have the same distribution in every group: the prediction
        ("statistical_parity"), the prediction within each bin of y ("equalized_odds"), or the
        squared error ("risk_parity").
    kernel : {"energy", "gaussian", "laplacian"}
        The kernel that defines the distance D.
    bandwidth : float
        The kernel's width, in units of the rescaled target. The energy kernel ignores it.
    hidden_layer_sizes : tuple of int
        The widths of the ReLU layers. `()` is linear regression.
    standardize : bool
        Rescale the features and the target internally, so that the defaults and λ suit any units.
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
    n_strata : int
        The number of quantile bins of y for equalized odds.
    random_state : int, RandomState or None
        Seeds the initial weights and the batches. The same integer gives the same model.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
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
    >>> model = FairRegressor(10, random_state=0).fit(X, y, sensitive_features=group)
    >>> model.predict([[0.9, 0], [0.9, 1]]).round(1)
    array([0.7, 0.7])
    """

    def __init__(
        self,
        fairness_weight: float = 1.0,
        *,
        criterion: str = "statistical_parity",
        kernel: str = "energy",
        bandwidth: float = 0.5,
        hidden_layer_sizes: Sequence[int] = (32,),
        standardize: bool = True,
        alpha: float | str = "auto",
        solver: str = "adam",
        learning_rate: float | str = "auto",
        batch_size: int | str = "auto",
        max_iter: int | str = "auto",
        unbiased: bool = True,
        n_strata: int = 4,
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
        self.n_strata = n_strata
        self.random_state = random_state
        self.verbose = verbose

    def partial_fit(
        self, X: Any, y: Any, *, sensitive_features: Any = None, group_labels: Any = None
    ) -> Self:
        """Continue training on the next rows of a stream.

        A batch closes once it holds `batch_size` rows and two of every cell; leftover rows wait
        for the next call. The first call, or an earlier `fit`, fixes the groups, scaling
        and strata. A rejected chunk changes nothing.

        Parameters
        ----------
        X, y, sensitive_features
            As in `fit`.
        group_labels : list
            Every group that the stream will hold. Needed if the first call lacks some.

        Returns
        -------
        self
        """
        with unchanged_on_failure(self):
            self._learn_chunk(X, y, sensitive_features, group_labels)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions, of shape (n_samples,)."""
        return self._raw_output(X)[:, 0]

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights, of shape (n_features,)."""
        return self._linear_layer()[0][0]

    @property
    def intercept_(self) -> float:
        """A linear model's intercept."""
        return self._linear_layer()[1][0]

    def _check_params(self) -> None:
        super()._check_params()
        check_count("n_strata", self.n_strata)

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        try:
            numbers = y.astype(float, copy=False)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"y must be numeric ({error}). For labels, use FairClassifier."
            ) from None
        return check_values("y", numbers)

    def _make_strata(self, target: np.ndarray, weights: np.ndarray | None) -> Strata:
        return make_strata(self.criterion, target, weights, classes=None, n_strata=self.n_strata)

    def _best_constant(
        self, target: np.ndarray, weights: np.ndarray | None
    ) -> tuple[np.ndarray, float]:
        mean = np.average(target.astype(float), weights=weights)
        return np.array([mean]), float(np.average((target - mean) ** 2, weights=weights))

    def _relative_spread(self, X: Any, target: np.ndarray) -> float:
        spread = target.std()
        return float(self._forward(X).std() / spread) if spread else 1.0
