"""Train one network on a stream. A batch closes at `batch_size` rows and two of every cell."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fairipm._core.progress import Tick
from fairipm._core.warnings import warn
from fairipm._data.features import extremes
from fairipm._data.problem import Problem
from fairipm._input.messages import listed
from fairipm._input.parameters import make_rng
from fairipm._train import Objective
from fairipm._train.network import engine
from fairipm._train.network import settings as auto
from fairipm._train.network.batches import make_chunk
from fairipm._train.network.engine import Batch, Rates, Spec, State
from fairipm._train.network.layers import Layer, Network, Scaling, initial_layers
from fairipm._train.network.progress import Progress
from fairipm._train.network.rows import make_rows
from fairipm._train.network.settings import NetworkSettings, measure_units, optimiser_of
from fairipm._train.network.stream_batches import (
    WINDOW,
    batch_ends,
    equal_ranges,
    lay_out,
    padded_lengths,
)

AUTO_BATCH_SIZE = 64
# These limits count the waiting rows beyond batch_size. The first applies while nothing at all is
# being trained.
IDLE_ROWS_WARNING = 200
WAITING_ROWS_WARNING = 5_000
WAITING_ROWS_CAP = 50_000
CURVE_LENGTH = 100  # the number of recent batches whose loss and penalty are kept
# The saved keys of the fields of `Waiting`.
_WAITING_KEYS = "X", "target", "cells", "offset"
# The rule for alpha assumes at least so many rows, or it would crush a model that has seen few.
_FEWEST_ROWS_FOR_ALPHA = 1000
# In the model's units, a value beyond the first gives a warning, and beyond the second an error.
_FAR_VALUE = 300
_LARGEST_VALUE = 1e8
_DIVERGED_WEIGHT = 1e4


class Waiting(NamedTuple):
    """Rows in the model's units, whose batch has not yet closed."""

    X: Any
    target: np.ndarray
    cells: np.ndarray
    offset: np.ndarray | None

    def after(self, start: int) -> "Waiting":
        """Return a copy of the rows from `start` on."""
        return Waiting._make(None if part is None else part[start:].copy() for part in self)

    def then(self, more: "Waiting") -> "Waiting":
        """Return these rows, followed by some more."""
        if not len(self.target):
            return more
        return Waiting._make(map(_stack, self, more))


class Wait(NamedTuple):
    """The longest time for which one batch stayed open in a call."""

    cells: np.ndarray  # of the rows that waited
    n_earlier: int  # how many of those rows came in earlier calls
    is_only_batch: bool  # whether the call closed no batch at all


class StreamCells(NamedTuple):
    """The cells of which a batch needs two rows each."""

    shape: tuple[int, int]  # (strata, groups)
    names: list[str]
    reference: int | None


class Stream(NamedTuple):
    """Trains on a stream. Its methods take the progress so far, and return the next."""

    objective: Objective
    settings: NetworkSettings
    cells: StreamCells

    @property
    def batch_size(self) -> int:
        size = self.settings.batch_size
        return AUTO_BATCH_SIZE if isinstance(size, str) else int(size)

    def start(self, first: Problem) -> Progress:
        """Return an untrained model, in the units of the first chunk."""
        loss = self.objective.loss
        settings = self.settings
        units = measure_units(first, loss, settings.standardize)
        offset = units.scaling.rescaled_offset(first.offset)
        # A classifier's offset is a score already, but a regressor's centre has the target's mean.
        bias = 0.0
        if offset is not None and settings.standardize and not loss.bounded:
            bias = -float(offset.mean())
        sizes = [first.X.shape[1], *settings.hidden_layer_sizes, loss.n_outputs]
        layers = initial_layers(make_rng(settings.random_state), sizes, units.varies, bias)
        network = units.scaling.to_user(layers, 0)
        return Progress(
            coefs_=network.coefs,
            intercepts_=network.intercepts,
            loss_curve_=[],
            penalty_curve_=[],
            n_iter_=0,
            scaling=units.scaling.state(),
            variance=units.variance,
            seen={"steps": 0, "rows": 0},
            stream=self._empty(layers, first.X),
        )

    def learn(
        self, progress: Progress, chunk: Problem, cells: np.ndarray, strength: float, tick: Tick
    ) -> Progress:
        """Train on every batch that these rows close, and keep the rest waiting."""
        scaling = Scaling.from_state(progress.scaling)
        saved = progress.stream
        if saved is None:  # the stream continues a `fit`
            layers = scaling.to_engine(progress.coefs_, progress.intercepts_)
            saved = self._empty(layers, chunk.X)
            progress = progress._replace(stream=saved, loss_curve_=[], penalty_curve_=[], n_iter_=0)
        target = self.objective.loss.rescaled(chunk.target, scaling.y_center, scaling.y_scale)
        self._check_range(chunk.X, target, scaling)
        offset = scaling.rescaled_offset(chunk.offset)
        waited = Waiting(*(saved[key] for key in _WAITING_KEYS))
        rows = waited.then(Waiting(chunk.X, target.astype(np.float32), cells, offset))
        bounds = np.append(0, batch_ends(rows.cells, len(self.cells.names), self.batch_size))
        self._check_wait(_longest_wait(rows.cells, bounds, len(waited.cells)), progress.n_iter_)

        lengths = np.diff(bounds)
        n_batches = len(lengths)
        n_used = int(bounds[-1])
        state = State([Layer(*layer) for layer in saved["layers"]], saved["moments"])
        if n_used:
            padded = padded_lengths(lengths, saved["recent_lengths"], self.batch_size)
            chunks = self._chunks(progress, state, rows, bounds, padded)
            spec = Spec.of(self.objective, self.settings.unbiased, optimiser_of(self.settings))
            bandwidth = self.objective.bandwidth
            state, history = engine.train(
                state, chunks, [strength], bandwidth, spec, lambda done: tick(done / n_batches)
            )
            self._check_weights(state.layers)
            progress = _with_training(progress, scaling.to_user(state.layers, 0), history)
        seen = progress.seen
        recent_lengths = np.append(saved["recent_lengths"], lengths)[-WINDOW:].copy()
        return progress._replace(
            n_iter_=progress.n_iter_ + n_batches,
            seen={"steps": seen["steps"] + n_batches, "rows": seen["rows"] + n_used},
            stream=_saved(state, recent_lengths, rows.after(n_used)),
        )

    def _empty(self, layers: list[Layer], X: Any) -> dict[str, Any]:
        """Return the saved state of a stream that starts from these layers, with no row waiting."""
        state = engine.initial_state(layers, optimiser_of(self.settings))
        nobody = Waiting(X[:0].copy(), np.zeros(0, np.float32), np.zeros(0, int), None)
        return _saved(state, np.zeros(WINDOW, int), nobody)

    def _chunks(
        self,
        progress: Progress,
        state: State,
        waiting: Waiting,
        bounds: np.ndarray,
        padded: np.ndarray,
    ) -> Iterator[tuple[Batch, int]]:
        """Yield the engine's chunks, each with the number of its batches that count.

        The batches lie between the `bounds`, and `padded` has the length that each is padded to.
        """
        scaling = Scaling.from_state(progress.scaling)
        X = waiting.X[: bounds[-1]]
        rows = make_rows(X, scaling.center, scaling.scale, X.shape[1], revisited=False)
        starts = bounds[:-1]
        lengths = np.diff(bounds)
        for alike in equal_ranges(padded):
            length = int(padded[alike.start])
            capacity = engine.steps_per_chunk(state.layers, length, rows.row_size, rows.sent_size)
            # This rounds down to a power of two, since a sparse row's size varies between calls.
            capacity = 1 << (capacity.bit_length() - 1)
            for first in alike[::capacity]:
                steps = np.arange(first, min(first + capacity, alike.stop))
                draw = lay_out(
                    waiting.cells,
                    starts[steps],
                    lengths[steps],
                    length,
                    shape=self.cells.shape,
                    batch_size=self.batch_size,
                    unbiased=self.settings.unbiased,
                    reference=self.cells.reference,
                )
                rates = self._rates(progress, steps, bounds[steps + 1])
                chunk, _ = make_chunk(draw, rows, waiting.target, waiting.offset, rates, capacity)
                yield chunk, len(steps)

    def _rates(self, progress: Progress, steps: np.ndarray, ends: np.ndarray) -> Rates:
        """Follow the schedules by the batches' place in the whole stream, not in this call."""
        seen = progress.seen
        variance = progress.variance
        loss = self.objective.loss
        rate = np.full(len(steps), auto.peak_rate(self.settings, variance, loss), dtype=float)
        if isinstance(self.settings.learning_rate, str):
            rate *= auto.stream_schedule(seen["steps"] + steps)
        n_rows = np.maximum(seen["rows"] + ends, _FEWEST_ROWS_FOR_ALPHA)
        return Rates(rate, auto.l2_weight(self.settings, n_rows, variance, loss))

    def _check_range(self, X: Any, target: np.ndarray, scaling: Scaling) -> None:
        """Stop a row that would overflow now, before it waits and spoils every later call."""
        of_columns = np.abs(np.array(extremes(X)) - scaling.center).max(axis=0) / scaling.scale
        reach = np.append(of_columns, np.abs(target).max())
        worst = int(reach.argmax())
        name = "y" if worst == X.shape[1] else f"Column {worst} of X"
        problem = f"{name} reaches {reach[worst]:.3g} in the model's units"
        remedy = "Check it for errors, scale it, or start with a first chunk that shows its range."
        if reach[worst] > _LARGEST_VALUE:
            raise ValueError(f"{problem}, which is too large to train on. {remedy}")
        if self.settings.standardize and reach[worst] > _FAR_VALUE:
            warn(f"{problem}, far beyond the rows that fixed the scaling. {remedy}")

    def _check_weights(self, layers: list[Layer]) -> None:
        """Raise if the weights show that training has ruined the model without overflowing."""
        # Only a target in its own units can justify such weights.
        has_no_units = self.settings.standardize or self.objective.loss.link != "identity"
        if has_no_units and max(np.abs(layer.weight).max() for layer in layers) > _DIVERGED_WEIGHT:
            raise engine.diverged()

    def _is_too_long(self, wait: Wait, n_trained: int) -> bool:
        """Tell whether the user must hear of a wait, after `n_trained` batches in earlier calls."""
        overrun = len(wait.cells) - self.batch_size
        earlier_overrun = wait.n_earlier - self.batch_size
        if overrun > WAITING_ROWS_CAP or earlier_overrun <= WAITING_ROWS_WARNING < overrun:
            return True
        if not wait.is_only_batch:
            return False
        is_idle_call = overrun - wait.n_earlier > IDLE_ROWS_WARNING
        is_idle_start = n_trained == 0 and earlier_overrun <= IDLE_ROWS_WARNING < overrun
        return is_idle_call or is_idle_start

    def _check_wait(self, wait: Wait, n_trained: int) -> None:
        """Object to a batch that stays open too long, even if this chunk goes on to close it."""
        if not self._is_too_long(wait, n_trained):
            return
        counts = np.bincount(wait.cells + 1, minlength=len(self.cells.names) + 1)[1:]
        names = [self.cells.names[cell] for cell in np.flatnonzero(counts < 2)]
        problem = f"{len(wait.cells)} rows are waiting for two rows of {listed(names)}"
        remedy = "Send rows of it, shuffle the stream, or start again with that group merged."
        if len(wait.cells) - self.batch_size > WAITING_ROWS_CAP:
            raise ValueError(
                f"{problem}, which is over the cap of batch_size + {WAITING_ROWS_CAP} waiting "
                f"rows, so this chunk is rejected. {remedy}"
            )
        warn(f"{problem}, and training pauses until they arrive. {remedy}")


def _longest_wait(cells: np.ndarray, bounds: np.ndarray, n_waited: int) -> Wait:
    """Find the batch that stayed open longest. The first `n_waited` rows are of earlier calls."""
    # A batch's last row never waits.
    waits = np.diff(bounds, append=len(cells) + 1) - 1
    longest = int(waits.argmax())
    start = bounds[longest]
    return Wait(
        cells=cells[start : start + waits[longest]],
        n_earlier=n_waited if longest == 0 else 0,
        is_only_batch=len(bounds) == 1,
    )


def _with_training(progress: Progress, network: Network, history: np.ndarray) -> Progress:
    """Return the progress with new weights, and with the engine's history added to its curves."""
    losses, penalties = history[-CURVE_LENGTH:, :, 0].T.tolist()
    return progress._replace(
        coefs_=network.coefs,
        intercepts_=network.intercepts,
        loss_curve_=(progress.loss_curve_ + losses)[-CURVE_LENGTH:],
        penalty_curve_=(progress.penalty_curve_ + penalties)[-CURVE_LENGTH:],
    )


def _saved(state: State, recent_lengths: np.ndarray, waiting: Waiting) -> dict[str, Any]:
    """Return a stream's state in plain containers."""
    return {
        "layers": [list(layer) for layer in state.layers],
        "moments": state.moments,
        **dict(zip(_WAITING_KEYS, waiting, strict=True)),
        "recent_lengths": recent_lengths,
    }


def _stack(first: Any, second: Any) -> Any:
    """Join two arrays of rows, which may be sparse, or both None."""
    if first is None:
        return None
    if sparse.issparse(first) or sparse.issparse(second):
        return sparse.vstack([sparse.csr_array(first), sparse.csr_array(second)], format="csr")
    return np.concatenate([first, second])
