"""Train one network on a stream, one chunk of rows a call."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fairipm._data.checks import listed, make_rng
from fairipm._data.features import extremes
from fairipm._data.offsets import Features
from fairipm._network import defaults
from fairipm._network.engine import stream
from fairipm._network.engine.chunks import make_chunk
from fairipm._network.engine.loop import State, diverged, initial_state, steps_per_chunk, train
from fairipm._network.engine.objective import Batch, Rates, Spec
from fairipm._network.engine.rows import make_rows
from fairipm._network.layers import Layer, Scaling, initial_layers
from fairipm._network.settings import NetworkSettings, measure_units
from fairipm._objective import Objective
from fairipm._trainer import Tick
from fairipm._warnings import warn

AUTO_BATCH_SIZE = 64
# Counted beyond batch_size. The first applies while nothing at all is being trained.
IDLE_ROWS_WARNING = 200
WAITING_ROWS_WARNING = 5_000
WAITING_ROWS_CAP = 50_000
CURVE_LENGTH = 100


class Progress(NamedTuple):
    """The fitted attributes that a stream goes on from, in plain containers."""

    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    loss_curve_: list[float]
    penalty_curve_: list[float]
    n_iter_: int
    scaling: dict[str, Any]
    variance: float
    seen: dict[str, int]  # the steps and rows trained on
    stream: dict[str, Any] | None  # the optimiser's state and the waiting rows; None after `fit`


class Waiting(NamedTuple):
    """Rows in the model's units, whose batch has not yet closed."""

    X: Any
    target: np.ndarray
    cells: np.ndarray
    offset: np.ndarray | None

    def after(self, start: int) -> "Waiting":
        X, target, cells = (part[start:].copy() for part in (self.X, self.target, self.cells))
        return Waiting(
            X, target, cells, None if self.offset is None else self.offset[start:].copy()
        )

    def then(self, more: "Waiting") -> "Waiting":
        if not len(self.target):
            return more
        X, target, cells = map(_stack, self[:3], more[:3])
        return Waiting(
            X, target, cells, None if self.offset is None else _stack(self.offset, more.offset)
        )


class StreamCells(NamedTuple):
    """The cells of which a batch needs two rows each."""

    shape: tuple[int, int]  # (strata, groups)
    names: list[str]
    reference: int | None


class Stream(NamedTuple):
    """Its methods take the progress so far, and return the next."""

    objective: Objective
    settings: NetworkSettings
    cells: StreamCells

    @property
    def batch_size(self) -> int:
        size = self.settings.batch_size
        return AUTO_BATCH_SIZE if isinstance(size, str) else int(size)

    def start(self, features: Features, target: np.ndarray) -> Progress:
        """Return an untrained model, in the units of the first chunk."""
        loss, settings = self.objective.loss, self.settings
        units = measure_units(features.X, target, None, loss, settings.standardize)
        offset = units.scaling.rescaled_offset(features.offset)
        # A classifier's offset is a score already, but a regressor's centre has the target's mean.
        bias = 0.0
        if offset is not None and settings.standardize and not loss.bounded:
            bias = -float(offset.mean())
        sizes = [features.X.shape[1], *settings.hidden_layer_sizes, loss.n_outputs]
        layers = initial_layers(make_rng(settings.random_state), sizes, units.varies, bias)
        coefs, intercepts = units.scaling.to_user(layers, 0)
        return Progress(
            coefs_=coefs,
            intercepts_=intercepts,
            seen={"steps": 0, "rows": 0},
            **units.fitted(),
            **self._empty(layers, features.X),
        )

    def learn(
        self,
        progress: Progress,
        features: Features,
        target: np.ndarray,
        cells: np.ndarray,
        fairness_weight: float,
        tick: Tick,
    ) -> Progress:
        """Train on every batch that these rows close, and keep the rest waiting."""
        scaling = Scaling(**progress.scaling)
        if progress.stream is None:  # the stream continues a `fit`
            layers = scaling.to_engine(progress.coefs_, progress.intercepts_)
            progress = progress._replace(**self._empty(layers, features.X))
        target = self.objective.loss.rescaled(target, scaling.y_center, scaling.y_scale)
        self._check_range(features.X, target, scaling)
        saved, seen = progress.stream or {}, progress.seen
        offset = scaling.rescaled_offset(features.offset)
        waited = Waiting(saved["X"], saved["target"], saved["cells"], saved.get("offset"))
        rows = waited.then(Waiting(features.X, target.astype(np.float32), cells, offset))
        bounds = np.append(0, stream.batch_ends(rows.cells, len(self.cells.names), self.batch_size))
        self._check_waiting(rows.cells, bounds, len(waited.cells), progress.n_iter_)

        lengths, used = np.diff(bounds), int(bounds[-1])
        state = State([Layer(*layer) for layer in saved["layers"]], saved["moments"])
        if used:
            state, history = train(
                state,
                self._chunks(progress, state, rows, bounds, saved["recent_lengths"]),
                [fairness_weight],
                self.objective.bandwidth,
                Spec.of(self.objective, self.settings.unbiased, self.settings.optimiser),
                lambda n_steps: tick(n_steps / len(lengths)),
            )
            self._check_weights(state.layers)
            losses, penalties = history[-CURVE_LENGTH:, :, 0].T.tolist()
            coefs, intercepts = scaling.to_user(state.layers, 0)
            progress = progress._replace(
                coefs_=coefs,
                intercepts_=intercepts,
                loss_curve_=(progress.loss_curve_ + losses)[-CURVE_LENGTH:],
                penalty_curve_=(progress.penalty_curve_ + penalties)[-CURVE_LENGTH:],
            )
        recent_lengths = np.append(saved["recent_lengths"], lengths)[-stream.WINDOW :].copy()
        return progress._replace(
            n_iter_=progress.n_iter_ + len(lengths),
            seen={"steps": seen["steps"] + len(lengths), "rows": seen["rows"] + used},
            stream=_saved(state, recent_lengths, rows.after(used)),
        )

    def _empty(self, layers: list[Layer], X: Any) -> dict[str, Any]:
        state = initial_state(layers, self.settings.optimiser)
        recent = np.zeros(stream.WINDOW, int)
        nobody = Waiting(X[:0].copy(), np.zeros(0, np.float32), np.zeros(0, int), None)
        saved = _saved(state, recent, nobody)
        return {"stream": saved, "loss_curve_": [], "penalty_curve_": [], "n_iter_": 0}

    def _chunks(
        self,
        progress: Progress,
        state: State,
        waiting: Waiting,
        bounds: np.ndarray,
        recent: np.ndarray,
    ) -> Iterator[tuple[Batch, int]]:
        scaling, X = Scaling(**progress.scaling), waiting.X[: bounds[-1]]
        rows = make_rows(X, scaling.center, scaling.scale, X.shape[1], revisited=False)
        starts, lengths = bounds[:-1], np.diff(bounds)
        padded = stream.padded_lengths(lengths, recent, self.batch_size)
        for run in stream.equal_runs(padded):
            length = int(padded[run.start])
            capacity = steps_per_chunk(state.layers, length, rows)
            # Rounded down, since a sparse row's size varies from call to call.
            capacity = 1 << (capacity.bit_length() - 1)
            for first in run[::capacity]:
                steps = np.arange(first, min(first + capacity, run.stop))
                draw = stream.lay_out(
                    waiting.cells,
                    starts[steps],
                    lengths[steps],
                    length,
                    shape=self.cells.shape,
                    batch_size=self.batch_size,
                    unbiased=bool(self.settings.unbiased),
                    reference=self.cells.reference,
                )
                rates = self._rates(progress, steps, bounds[steps + 1])
                yield make_chunk(draw, rows, waiting.target, waiting.offset, rates, capacity)

    def _rates(self, progress: Progress, steps: np.ndarray, ends: np.ndarray) -> Rates:
        """Follow the schedules by the batches' place in the whole stream, not in this call."""
        seen, variance, loss = progress.seen, progress.variance, self.objective.loss
        rate = np.full(len(steps), self.settings.peak_rate(variance, loss), dtype=float)
        if isinstance(self.settings.learning_rate, str):
            rate *= defaults.stream_schedule(seen["steps"] + steps)
        # The rule for alpha would crush a model that has seen only a handful of rows.
        n_rows = np.maximum(seen["rows"] + ends, 1000)
        return Rates(rate, self.settings.l2_weight(n_rows, variance, loss))

    def _check_range(self, X: Any, target: np.ndarray, scaling: Scaling) -> None:
        """Stop a row that would overflow now, before it waits and spoils every later call."""
        of_columns = np.abs(np.array(extremes(X)) - scaling.center).max(axis=0) / scaling.scale
        reach = np.append(of_columns, np.abs(target).max())
        worst = int(reach.argmax())
        name = "y" if worst == X.shape[1] else f"Column {worst} of X"
        problem = f"{name} reaches {reach[worst]:.3g} in the model's units"
        remedy = "Check it for errors, scale it, or start with a first chunk that shows its range."
        if reach[worst] > 1e8:
            raise ValueError(f"{problem}, which is too large to train on. {remedy}")
        if self.settings.standardize and reach[worst] > 300:
            warn(f"{problem}, far beyond the rows that fixed the scaling. {remedy}")

    def _check_weights(self, layers: list[Layer]) -> None:
        # Training can ruin a model without overflowing. Only a raw target can justify such weights.
        has_no_units = self.settings.standardize or self.objective.loss.link != "identity"
        if has_no_units and max(np.abs(layer.weight).max() for layer in layers) > 1e4:
            raise diverged()

    def _check_waiting(
        self, cells: np.ndarray, bounds: np.ndarray, n_waited: int, n_batches: int
    ) -> None:
        """Object to a batch that stays open too long, even if this chunk goes on to close it."""
        # A batch's last row never waits.
        waits = np.diff(bounds, append=len(cells) + 1) - 1
        longest = int(waits.argmax())
        overrun = waits[longest] - self.batch_size
        earlier = (n_waited if longest == 0 else 0) - self.batch_size
        is_idle = len(bounds) == 1 and (
            len(cells) - n_waited - self.batch_size > IDLE_ROWS_WARNING
            or (n_batches == 0 and earlier <= IDLE_ROWS_WARNING < overrun)
        )
        if not (is_idle or earlier <= WAITING_ROWS_WARNING < overrun or overrun > WAITING_ROWS_CAP):
            return
        waiting = cells[bounds[longest] :][: waits[longest]]
        counts = np.bincount(waiting + 1, minlength=len(self.cells.names) + 1)[1:]
        names = [self.cells.names[cell] for cell in np.flatnonzero(counts < 2)]
        problem = f"{len(waiting)} rows are waiting for two rows of {listed(names)}"
        remedy = "Send rows of it, shuffle the stream, or start again with that group merged."
        if overrun > WAITING_ROWS_CAP:
            raise ValueError(
                f"{problem}, which is over the cap of batch_size + {WAITING_ROWS_CAP} waiting "
                f"rows, so this chunk is rejected. {remedy}"
            )
        warn(f"{problem}, and training pauses until they arrive. {remedy}")


def _saved(state: State, recent_lengths: np.ndarray, waiting: Waiting) -> dict[str, Any]:
    return {
        "layers": [list(layer) for layer in state.layers],
        "moments": state.moments,
        "recent_lengths": recent_lengths,
        **waiting._asdict(),
    }


def _stack(first: Any, second: Any) -> Any:
    if sparse.issparse(first) or sparse.issparse(second):
        return sparse.vstack([sparse.csr_array(first), sparse.csr_array(second)], format="csr")
    return np.concatenate([first, second])
