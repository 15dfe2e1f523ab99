"""`fit`: train on a data set, for one value of λ or for a stack of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from fairipm._base import BaseFairEstimator, spaced_rows
from fairipm._data.checks import check_alignment, check_weights, make_rng
from fairipm._data.groups import encode_groups
from fairipm._data.strata import Strata, check_cells
from fairipm._network import defaults
from fairipm._network.engine.chunks import make_chunk
from fairipm._network.engine.loop import State, diverged, initial_state, steps_per_chunk, train
from fairipm._network.engine.objective import Batch, Rates
from fairipm._network.engine.rows import make_rows
from fairipm._network.engine.sampler import Sampler
from fairipm._network.layers import Layer, Scaling, initial_layers
from fairipm._progress import CallbackSupportMixin, progress_bar, with_callbacks
from fairipm._state import unchanged_on_failure


class FitMixin(CallbackSupportMixin, BaseFairEstimator):
    __metadata_request__fit = {"sensitive_features": True}

    @with_callbacks
    def fit(
        self, X: Any, y: Any, *, sensitive_features: Any = None, sample_weight: Any = None
    ) -> Self:
        """Train a new model. If this fails or is interrupted, the previous one is kept.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,)
        sensitive_features : array or data frame of shape (n_samples,) or (n_samples, n_columns)
            Each row's group. Several columns mean their intersections. Without it there is no
            penalty.
        sample_weight : array of shape (n_samples,)
            Weighs rows in the loss and in the groups' distributions alike. Only ratios matter.

        Returns
        -------
        self
        """
        # The context is opened first because scikit-learn tears it down even after a failure.
        context = None
        if getattr(self, "_skl_callbacks", None):
            context = self._init_callback_context(max_subtasks=None)
        with unchanged_on_failure(self):
            run = Run(self, X, y, sensitive_features, sample_weight, [self.fairness_weight])
            with run.progress_bar() as advance:
                if context is None:
                    run.train(run.n_epochs, advance)
                else:
                    data = {"X": X, "y": y, "metadata": None}
                    if sample_weight is not None:
                        data["metadata"] = {"sample_weight": sample_weight}
                    self._train_with_callbacks(run, context, advance, data)
            self.__dict__.update(run.attributes(0))
            self._warn_if_collapsed(*run.probe)
        return self

    def _train_with_callbacks(
        self, run: "Run", context: Any, advance: Callable[[int], None], data: dict[str, Any]
    ) -> None:
        hook = {"estimator": self, "reconstruction_attributes": lambda: run.attributes(0), **data}
        context.max_subtasks = run.n_epochs
        context.call_on_fit_task_begin(**hook)
        for _ in range(run.n_epochs):
            epoch = context.subcontext(task_name="epoch").call_on_fit_task_begin(**hook)
            run.train(1, advance)
            if epoch.call_on_fit_task_end(**hook):
                break
        context.call_on_fit_task_end(**hook)


class Run:
    """Validates the data, sets `estimator` up for it, and trains one model for each λ."""

    def __init__(
        self,
        estimator: BaseFairEstimator,
        X: Any,
        y: Any,
        sensitive_features: Any,
        sample_weight: Any,
        fairness_weights: Sequence[float],
    ) -> None:
        estimator._check_params()
        self._estimator, self._fairness_weights = estimator, fairness_weights
        check_alignment(
            X=X, y=y, sensitive_features=sensitive_features, sample_weight=sample_weight
        )
        X = estimator._check_X(X, reset=True)
        y = estimator._check_y(y, X.shape[0])
        weights = check_weights(sample_weight, len(y))
        codes, labels = np.zeros(len(y), dtype=int), None
        if sensitive_features is not None:
            codes, labels = encode_groups(sensitive_features, len(y))
        if weights is not None and not weights.all():
            keep = weights > 0
            X, y, codes = X[keep], y[keep], codes[keep]
            weights = check_weights(weights[keep], len(y))
        estimator._learn_target(y)
        target = estimator._encode_target(y)
        varies = estimator._set_up(X, target, weights, labels)
        if labels is not None:
            strata = Strata(**estimator._strata)
            codes = strata.cells(target, codes, len(labels))
            check_cells(codes, labels, strata)
        elif max(fairness_weights) > 0:
            estimator._warn_of_no_groups("fit")

        self.probe = spaced_rows(X, target)
        self._target = estimator._scale_target(target)
        self._plan(X, codes, len(labels or [None]), weights)
        self._start(X, varies, weights)

    def _plan(self, X: Any, cells: np.ndarray, n_groups: int, weights: np.ndarray | None) -> None:
        """Resolve the "auto" parameters."""
        model, (n_rows, n_features) = self._estimator, X.shape
        batch_size, n_epochs = model.batch_size, model.max_iter
        if isinstance(batch_size, str):
            n_cells = int(np.count_nonzero(np.bincount(cells + 1)))
            batch_size = defaults.batch_size(n_rows, n_cells, n_features)
        self._sampler = Sampler(cells, n_groups, weights, batch_size, bool(model.unbiased))
        self._epoch = math.ceil(n_rows / self._sampler.batch_size)
        if isinstance(n_epochs, str):
            n_epochs = defaults.epochs(n_rows, self._epoch, model.solver)
        self.n_epochs = int(n_epochs)
        # Unequal weights carry the information of fewer rows (Kish's effective sample size).
        n_effective = n_rows if weights is None else weights.sum() ** 2 / (weights @ weights)
        self._rate, self._alpha = model._peak_rate(), model._l2_weight(n_effective)
        damped = isinstance(model.learning_rate, str) and n_groups > 1
        self._damping = defaults.DAMPING if damped else 0.0

    def _start(self, X: Any, varies: np.ndarray, weights: np.ndarray | None) -> None:
        model, (n_rows, n_features) = self._estimator, X.shape
        self._scaling = Scaling(**model._scaling)
        # Padding lets folds share a compilation when one lacks a rare one-hot column. On large
        # data the memory matters more.
        padding = -n_features % 16 if n_rows * n_features < 2**26 else 0
        self._rows = make_rows(
            X, self._scaling.center, self._scaling.scale, n_features + padding, revisited=True
        )
        self._rng = make_rng(model.random_state)
        bias, self._constant_loss = model._best_constant(self._target, weights)
        sizes = [n_features, *model._hidden_sizes(), model._n_outputs]
        layers = initial_layers(self._rng, sizes, varies, bias)
        layers[0] = layers[0]._replace(
            weight=np.pad(layers[0].weight, [(0, 0)] * 2 + [(0, padding)])
        )
        n_models = len(self._fairness_weights)
        stack = [Layer(*(np.repeat(part, n_models, axis=0) for part in layer)) for layer in layers]
        self._state: State = initial_state(stack, model.solver)
        self._curves = np.zeros((0, 2, n_models))

    def progress_bar(self) -> Any:
        model = self._estimator
        return progress_bar(type(model).__name__, self.n_epochs * self._epoch, bool(model.verbose))

    def train(self, n_epochs: int, advance: Callable[[int], None]) -> None:
        model, first = self._estimator, len(self._curves) * self._epoch
        chunks = self._chunks(first, first + n_epochs * self._epoch)
        self._state, history = train(
            self._state, chunks, self._fairness_weights, model.bandwidth, model._spec(), advance
        )
        by_epoch = history.reshape(n_epochs, self._epoch, 2, -1).mean(axis=1, dtype=float)
        self._curves = np.concatenate([self._curves, by_epoch])
        # Adam's bounded steps can ruin a model without ever overflowing.
        finished = len(self._curves) == self.n_epochs
        last_loss = np.minimum(history[-1, 0], by_epoch[-1, 0])  # one batch may hold an outlier
        if finished and last_loss.max() > 100 * self._constant_loss + 10:
            raise diverged()

    def _chunks(self, start: int, stop: int) -> Iterator[tuple[Batch, int]]:
        capacity = steps_per_chunk(self._state.layers, self._sampler.batch_size, self._rows)
        n_steps = self.n_epochs * self._epoch
        for first in range(start, stop, capacity):
            steps = np.arange(first, min(first + capacity, stop))
            rate = self._rate * defaults.fit_schedule(steps, n_steps)
            rates = Rates(rate, self._alpha, defaults.easing(steps, n_steps), self._damping)
            draw = self._sampler.draw(self._rng, len(steps))
            yield make_chunk(draw, self._rows, self._target, rates, capacity)

    def attributes(self, model: int) -> dict[str, Any]:
        """Return what training has so far added to one model's fitted attributes."""
        coefs, intercepts = self._scaling.to_user(self._state.layers, model)
        return {
            "coefs_": coefs,
            "intercepts_": intercepts,
            "loss_curve_": self._curves[:, 0, model].tolist(),
            "penalty_curve_": self._curves[:, 1, model].tolist(),
            "n_iter_": len(self._curves),
            "_seen": {"steps": len(self._curves) * self._epoch, "rows": len(self._target)},
            "_stream": None,
        }

    def estimators(self) -> list[Any]:
        """Return an independent fitted estimator for each λ."""
        template = self._estimator
        unfitted = vars(clone(template))
        set_up = {name: value for name, value in vars(template).items() if name not in unfitted}
        models = [clone(template).set_params(fairness_weight=w) for w in self._fairness_weights]
        for index, model in enumerate(models):
            vars(model).update(deepcopy(set_up), **self.attributes(index))
        return models
