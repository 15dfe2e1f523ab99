"""`partial_fit`: train on a stream, one chunk of rows a call."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier

from fairipm._base import BaseFairEstimator, spaced_rows
from fairipm._data.checks import check_alignment, listed, make_rng
from fairipm._data.features import extremes
from fairipm._data.groups import encode_groups, factorize_groups, recode_groups
from fairipm._data.strata import Strata, cell_name
from fairipm._network import defaults
from fairipm._network.engine import stream
from fairipm._network.engine.chunks import make_chunk
from fairipm._network.engine.loop import State, diverged, initial_state, steps_per_chunk, train
from fairipm._network.engine.objective import Batch, Rates
from fairipm._network.engine.rows import make_rows
from fairipm._network.layers import Layer, Scaling, initial_layers
from fairipm._progress import progress_bar
from fairipm._warnings import warn

AUTO_BATCH_SIZE = 64
FEWEST_ROWS_TO_MEASURE = 10
# Counted beyond batch_size.
WAITING_ROWS_WARNING = 5_000
WAITING_ROWS_CAP = 50_000
CURVE_LENGTH = 100


class StreamMixin(BaseFairEstimator):
    __metadata_request__partial_fit = {"sensitive_features": True}

    _stream: dict[str, Any] | None
    loss_curve_: list[float]
    penalty_curve_: list[float]

    def _learn_chunk(self, X: Any, y: Any, sensitive_features: Any, group_labels: Any) -> None:
        self._check_params()
        check_alignment(X=X, y=y, sensitive_features=sensitive_features)
        fresh = not self.__sklearn_is_fitted__()
        X = self._check_X(X, reset=fresh)
        target = self._encode_target(self._check_y(y, X.shape[0]))
        if fresh:
            self._start_model(
                X, target, _first_labels(sensitive_features, group_labels, len(target))
            )
        else:
            self._check_unchanged(group_labels)
        cells = self._chunk_cells(sensitive_features, target)
        if self._stream is None:
            layers = Scaling(**self._scaling).to_engine(self.coefs_, self.intercepts_)
            self._start_stream(layers, X)
        self._check_range(X, target)
        self._consume(X, self._scale_target(target), cells)
        if len(target) >= FEWEST_ROWS_TO_MEASURE:
            self._warn_if_collapsed(*spaced_rows(X, target))

    def _start_model(self, X: Any, target: np.ndarray, labels: list[Any] | None) -> None:
        needs = {
            "the scaling; or pass standardize=False and scale the data yourself": self.standardize,
            "the quantile bins of y": self.criterion == "equalized_odds"
            and not is_classifier(self),
        }
        for what, needed in needs.items():
            if needed and len(target) < FEWEST_ROWS_TO_MEASURE:
                raise ValueError(
                    f"The first call to partial_fit has {len(target)} sample(s). Pass at least "
                    f"{FEWEST_ROWS_TO_MEASURE}, ideally hundreds, since it fixes {what}."
                )
        varies = self._set_up(X, target, None, labels)
        sizes = [X.shape[1], *self._hidden_sizes(), self._n_outputs]
        self._start_stream(initial_layers(make_rng(self.random_state), sizes, varies, 0.0), X)
        self._seen = {"steps": 0, "rows": 0}

    def _start_stream(self, layers: list[Layer], X: Any) -> None:
        self._stream = {
            "layers": [list(layer) for layer in layers],
            "moments": initial_state(layers, self.solver).moments,
            "recent_lengths": np.zeros(stream.WINDOW, dtype=int),
            "X": X[:0].copy(),
            "target": np.zeros(0, np.float32),
            "cells": np.zeros(0, dtype=int),
        }
        self.loss_curve_, self.penalty_curve_, self.n_iter_ = [], [], 0

    def _check_unchanged(self, group_labels: Any) -> None:
        for name, value in self._structure().items():
            if value != self._trained_as[name]:
                raise ValueError(
                    f"{name} is {value!r}, but the model was trained with "
                    f"{self._trained_as[name]!r}. Restore it, or start again with a clone."
                )
        if group_labels is not None and set(_declared(group_labels)) != set(self._labels()):
            raise ValueError(
                f"group_labels differs from the groups that are already fixed, {self._labels()}. "
                "Leave it out, or start again with a clone."
            )

    def _labels(self) -> list[Any]:
        return [] if self.group_labels_ is None else self.group_labels_.tolist()

    def _chunk_cells(self, sensitive_features: Any, target: np.ndarray) -> np.ndarray:
        labels = self._labels()
        if sensitive_features is not None:
            groups = factorize_groups(sensitive_features, len(target))
            return Strata(**self._strata).cells(target, recode_groups(groups, labels), len(labels))
        if labels:
            raise ValueError(
                "This model has groups, so every call to partial_fit needs sensitive_features."
            )
        if self.fairness_weight > 0:
            self._warn_of_no_groups("partial_fit")
        return np.full(len(target), -1)

    def _check_range(self, X: Any, target: np.ndarray) -> None:
        """Stop a row that would overflow now, before it waits and spoils every later call."""
        center, scale, y_center, y_scale = Scaling(**self._scaling)
        reach = np.append(
            np.abs(np.array(extremes(X)) - center).max(axis=0) / scale,
            np.abs(target - y_center).max() / y_scale,
        )
        worst = int(reach.argmax())
        name = "y" if worst == X.shape[1] else f"Column {worst} of X"
        problem = f"{name} reaches {reach[worst]:.3g} in the model's units"
        remedy = "Check it for errors, scale it, or start with a first chunk that shows its range."
        if reach[worst] > 1e8:
            raise ValueError(f"{problem}, which is too large to train on. {remedy}")
        if self.standardize and reach[worst] > 300:
            warn(f"{problem}, far beyond the rows that fixed the scaling. {remedy}")

    def _check_weights(self, layers: list[Layer]) -> None:
        # Training can ruin a model without overflowing. Only a raw target can justify such weights.
        bounded = self.standardize or is_classifier(self)
        if bounded and max(np.abs(layer.weight).max() for layer in layers) > 1e4:
            raise diverged()

    def _stream_batch_size(self) -> int:
        return AUTO_BATCH_SIZE if isinstance(self.batch_size, str) else int(self.batch_size)

    def _consume(self, X: Any, target: np.ndarray, cells: np.ndarray) -> None:
        """Train on every batch that these rows close, and keep the rest waiting."""
        saved, batch_size = self._stream, self._stream_batch_size()
        assert saved is not None
        X = _stack(saved["X"], X)
        target = np.concatenate([saved["target"], target])
        cells = np.concatenate([saved["cells"], cells])
        n_cells = len(self._strata["names"]) * len(self._labels())
        bounds = np.concatenate([[0], stream.batch_ends(cells, n_cells, batch_size)])
        self._check_waiting(cells, bounds, n_cells, n_waited=len(saved["cells"]))

        lengths, used = np.diff(bounds), int(bounds[-1])
        state = State([Layer(*layer) for layer in saved["layers"]], saved["moments"])
        if used:
            with progress_bar(type(self).__name__, len(lengths), bool(self.verbose)) as advance:
                padded = stream.padded_lengths(lengths, saved["recent_lengths"], batch_size)
                chunks = self._chunks(state, X[:used], target, cells, bounds, padded)
                state, history = train(
                    state, chunks, [self.fairness_weight], self.bandwidth, self._spec(), advance
                )
            self._check_weights(state.layers)
            losses, penalties = history[-CURVE_LENGTH:, :, 0].T.tolist()
            self.loss_curve_ = (self.loss_curve_ + losses)[-CURVE_LENGTH:]
            self.penalty_curve_ = (self.penalty_curve_ + penalties)[-CURVE_LENGTH:]
        if used or not self.__sklearn_is_fitted__():
            self.coefs_, self.intercepts_ = Scaling(**self._scaling).to_user(state.layers, 0)
        self.n_iter_ += len(lengths)
        self._seen = {
            "steps": self._seen["steps"] + len(lengths),
            "rows": self._seen["rows"] + used,
        }
        self._stream = {
            "layers": [list(layer) for layer in state.layers],
            "moments": state.moments,
            "recent_lengths": np.append(saved["recent_lengths"], lengths)[-stream.WINDOW :].copy(),
            "X": X[used:].copy(),
            "target": target[used:].copy(),
            "cells": cells[used:].copy(),
        }

    def _chunks(
        self,
        state: State,
        X: Any,
        target: np.ndarray,
        cells: np.ndarray,
        bounds: np.ndarray,
        padded: np.ndarray,
    ) -> Iterator[tuple[Batch, int]]:
        rows = make_rows(
            X, self._scaling["center"], self._scaling["scale"], X.shape[1], revisited=False
        )
        starts, lengths = bounds[:-1], np.diff(bounds)
        for run in stream.equal_runs(padded):
            length = int(padded[run.start])
            capacity = steps_per_chunk(state.layers, length, rows)
            # Rounded down, since a sparse row's size varies from call to call.
            capacity = 1 << (capacity.bit_length() - 1)
            for first in run[::capacity]:
                steps = slice(first, min(first + capacity, run.stop))
                draw = stream.lay_out(
                    cells,
                    starts[steps],
                    lengths[steps],
                    length,
                    shape=(len(self._strata["names"]), len(self._labels())),
                    batch_size=self._stream_batch_size(),
                    unbiased=bool(self.unbiased),
                )
                rates = self._rates(np.arange(steps.start, steps.stop), bounds[1:][steps])
                yield make_chunk(draw, rows, target, rates, capacity)

    def _rates(self, steps: np.ndarray, ends: np.ndarray) -> Rates:
        """Follow the schedules by the batches' place in the whole stream, not in this call."""
        rate = np.full(len(steps), self._peak_rate(), dtype=float)
        if isinstance(self.learning_rate, str):
            rate *= defaults.stream_schedule(self._seen["steps"] + steps)
        # The rule for alpha would crush a model that has seen only a handful of rows.
        return Rates(rate, self._l2_weight(np.maximum(self._seen["rows"] + ends, 1000)))

    def _check_waiting(
        self, cells: np.ndarray, bounds: np.ndarray, n_cells: int, n_waited: int
    ) -> None:
        """Object to a batch that stays open too long, even if this chunk goes on to close it."""
        # A batch's last row never waits.
        waits = np.diff(bounds, append=len(cells) + 1) - 1
        longest = int(waits.argmax())
        overrun = waits[longest] - self._stream_batch_size()
        warned = longest == 0 and n_waited - self._stream_batch_size() > WAITING_ROWS_WARNING
        if overrun <= (WAITING_ROWS_CAP if warned else WAITING_ROWS_WARNING):
            return
        waiting = cells[bounds[longest] :][: waits[longest]]
        short = np.flatnonzero(np.bincount(waiting + 1, minlength=n_cells + 1)[1:] < 2)
        names = [cell_name(cell, self._labels(), Strata(**self._strata)) for cell in short]
        problem = f"{len(waiting)} rows are waiting for two rows of {listed(names)}"
        remedy = "Send rows of it, shuffle the stream, or start again with that group merged."
        if overrun > WAITING_ROWS_CAP:
            raise ValueError(
                f"{problem}, which is over the cap of batch_size + {WAITING_ROWS_CAP} waiting "
                f"rows, so this chunk is rejected. {remedy}"
            )
        warn(f"{problem}, and training pauses until they arrive. {remedy}")


def _first_labels(sensitive_features: Any, group_labels: Any, n_rows: int) -> list[Any] | None:
    if group_labels is not None:
        return _declared(group_labels)
    if sensitive_features is None:
        return None
    if len(factorize_groups(sensitive_features, n_rows).labels) < 2:
        raise ValueError(
            "The first call to partial_fit fixes the groups, but sensitive_features holds only "
            "one group. Pass them all as group_labels=[...]."
        )
    return encode_groups(sensitive_features, n_rows).labels


def _declared(group_labels: Any) -> list[Any]:
    if isinstance(group_labels, set | frozenset):
        group_labels = list(group_labels)
    labels = factorize_groups(group_labels, None, "group_labels").labels
    if len(labels) < 2:
        raise ValueError(f"group_labels must name at least two groups; got {labels}.")
    return labels


def _stack(waiting: Any, X: Any) -> Any:
    if not waiting.shape[0]:
        return X
    if sparse.issparse(X) or sparse.issparse(waiting):
        return sparse.vstack([sparse.csr_array(waiting), sparse.csr_array(X)], format="csr")
    return np.concatenate([waiting, X])
