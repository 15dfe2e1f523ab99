"""Train one network on a stream. A batch closes at `batch_size` rows and two of every cell."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from fairipm._core.warnings import warn
from fairipm._data.features import extremes
from fairipm._data.problem import Problem
from fairipm._input.checks import listed, make_rng
from fairipm._train import Objective, Tick
from fairipm._train.network import engine
from fairipm._train.network import settings as auto
from fairipm._train.network.batches import Draw, make_chunk, make_rows
from fairipm._train.network.engine import Batch, Blocks, Layout, Rates, Spec, State
from fairipm._train.network.layers import Layer, Scaling, initial_layers
from fairipm._train.network.progress import Progress
from fairipm._train.network.settings import NetworkSettings, measure_units, optimiser_of

AUTO_BATCH_SIZE = 64
# Counted beyond batch_size. The first applies while nothing at all is being trained.
IDLE_ROWS_WARNING = 200
WAITING_ROWS_WARNING = 5_000
WAITING_ROWS_CAP = 50_000
CURVE_LENGTH = 100
# The saved keys of the fields of `Waiting`.
_WAITING_KEYS = "X", "target", "cells", "offset"
WINDOW = 64
# The penalty is quadratic in its rows, so a longer batch lends it only this many.
_LONGEST_BLOCK = 1024


class Waiting(NamedTuple):
    """Rows in the model's units, whose batch has not yet closed."""

    X: Any
    target: np.ndarray
    cells: np.ndarray
    offset: np.ndarray | None

    def after(self, start: int) -> "Waiting":
        return Waiting._make(None if part is None else part[start:].copy() for part in self)

    def then(self, more: "Waiting") -> "Waiting":
        return Waiting._make(map(_stack, self, more)) if len(self.target) else more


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

    def start(self, first: Problem) -> Progress:
        """Return an untrained model, in the units of the first chunk."""
        loss, settings = self.objective.loss, self.settings
        units = measure_units(first, loss, settings.standardize)
        offset = units.scaling.rescaled_offset(first.offset)
        # A classifier's offset is a score already, but a regressor's centre has the target's mean.
        bias = 0.0
        if offset is not None and settings.standardize and not loss.bounded:
            bias = -float(offset.mean())
        sizes = [first.X.shape[1], *settings.hidden_layer_sizes, loss.n_outputs]
        layers = initial_layers(make_rng(settings.random_state), sizes, units.varies, bias)
        network, seen = units.scaling.to_user(layers, 0), {"steps": 0, "rows": 0}
        saved = self._empty(layers, first.X)
        return Progress(*network, [], [], 0, units.scaling.state(), units.variance, seen, saved)

    def learn(
        self, progress: Progress, chunk: Problem, cells: np.ndarray, strength: float, tick: Tick
    ) -> Progress:
        """Train on every batch that these rows close, and keep the rest waiting."""
        scaling = Scaling.from_state(progress.scaling)
        if progress.stream is None:  # the stream continues a `fit`
            layers = scaling.to_engine(progress.coefs_, progress.intercepts_)
            saved = self._empty(layers, chunk.X)
            progress = progress._replace(stream=saved, loss_curve_=[], penalty_curve_=[], n_iter_=0)
        target = self.objective.loss.rescaled(chunk.target, scaling.y_center, scaling.y_scale)
        self._check_range(chunk.X, target, scaling)
        saved, seen = progress.stream or {}, progress.seen
        offset = scaling.rescaled_offset(chunk.offset)
        waited = Waiting(*(saved[key] for key in _WAITING_KEYS))
        rows = waited.then(Waiting(chunk.X, target.astype(np.float32), cells, offset))
        bounds = np.append(0, batch_ends(rows.cells, len(self.cells.names), self.batch_size))
        self._check_waiting(rows.cells, bounds, len(waited.cells), progress.n_iter_)

        lengths, total, used = np.diff(bounds), len(bounds) - 1, int(bounds[-1])
        state = State([Layer(*layer) for layer in saved["layers"]], saved["moments"])
        if used:
            chunks = self._chunks(progress, state, rows, bounds)
            spec = Spec.of(self.objective, self.settings.unbiased, optimiser_of(self.settings))
            state, history = engine.train(
                state, chunks, [strength], self.objective.bandwidth, spec, lambda n: tick(n / total)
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
        recent_lengths = np.append(saved["recent_lengths"], lengths)[-WINDOW:].copy()
        return progress._replace(
            n_iter_=progress.n_iter_ + len(lengths),
            seen={"steps": seen["steps"] + len(lengths), "rows": seen["rows"] + used},
            stream=_saved(state, recent_lengths, rows.after(used)),
        )

    def _empty(self, layers: list[Layer], X: Any) -> dict[str, Any]:
        state = engine.initial_state(layers, optimiser_of(self.settings))
        nobody = Waiting(X[:0].copy(), np.zeros(0, np.float32), np.zeros(0, int), None)
        return _saved(state, np.zeros(WINDOW, int), nobody)

    def _chunks(
        self, progress: Progress, state: State, waiting: Waiting, bounds: np.ndarray
    ) -> Iterator[tuple[Batch, int]]:
        scaling, X = Scaling.from_state(progress.scaling), waiting.X[: bounds[-1]]
        rows = make_rows(X, scaling.center, scaling.scale, X.shape[1], revisited=False)
        starts, lengths = bounds[:-1], np.diff(bounds)
        padded = padded_lengths(lengths, (progress.stream or {})["recent_lengths"], self.batch_size)
        options: dict[str, Any] = {"shape": self.cells.shape, "reference": self.cells.reference}
        options |= {"batch_size": self.batch_size, "unbiased": self.settings.unbiased}
        for run in equal_runs(padded):
            length = int(padded[run.start])
            capacity = engine.steps_per_chunk(state.layers, length, rows.row_size, rows.sent_size)
            # Rounded down, since a sparse row's size varies from call to call.
            capacity = 1 << (capacity.bit_length() - 1)
            for first in run[::capacity]:
                steps = np.arange(first, min(first + capacity, run.stop))
                draw = lay_out(waiting.cells, starts[steps], lengths[steps], length, **options)
                rates = self._rates(progress, steps, bounds[steps + 1])
                chunk, _ = make_chunk(draw, rows, waiting.target, waiting.offset, rates, capacity)
                yield chunk, len(steps)

    def _rates(self, progress: Progress, steps: np.ndarray, ends: np.ndarray) -> Rates:
        """Follow the schedules by the batches' place in the whole stream, not in this call."""
        seen, variance, loss = progress.seen, progress.variance, self.objective.loss
        rate = np.full(len(steps), auto.peak_rate(self.settings, variance, loss), dtype=float)
        if isinstance(self.settings.learning_rate, str):
            rate *= auto.stream_schedule(seen["steps"] + steps)
        # The rule for alpha would crush a model that has seen only a handful of rows.
        n_rows = np.maximum(seen["rows"] + ends, 1000)
        return Rates(rate, auto.l2_weight(self.settings, n_rows, variance, loss))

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
            raise engine.diverged()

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
    saved = {"layers": [list(layer) for layer in state.layers], "moments": state.moments}
    return saved | dict(zip(_WAITING_KEYS, waiting, strict=True), recent_lengths=recent_lengths)


def _stack(first: Any, second: Any) -> Any:
    if first is None:
        return None
    if sparse.issparse(first) or sparse.issparse(second):
        return sparse.vstack([sparse.csr_array(first), sparse.csr_array(second)], format="csr")
    return np.concatenate([first, second])


def batch_ends(cells: np.ndarray, n_cells: int, batch_size: int) -> np.ndarray:
    """Return the position after each batch's last row. Rows past the last of them must wait."""
    n_rows = len(cells)
    sizes = np.bincount(cells + 1, minlength=n_cells + 1)
    if n_rows < batch_size or (sizes[1:] < 2).any():
        return np.zeros(0, dtype=int)
    order = np.argsort(cells, kind="stable")[sizes[0] :]
    firsts = np.cumsum(sizes[1:]) - sizes[1:]
    # Once a batch starts after row i, it needs the second row after i of i's cell.
    needs = np.zeros(n_rows + 1, dtype=int)
    needs[0] = order[firsts + 1].max(initial=0)
    needs[order + 1] = n_rows
    needs[order[:-2] + 1] = np.where(cells[order[2:]] == cells[order[:-2]], order[2:], n_rows)
    end = np.maximum(np.maximum.accumulate(needs) + 1, np.arange(n_rows + 1) + batch_size)
    # Follow start -> end from row 0, doubling the stride each time. n_rows + 1 means "never".
    jump = np.minimum(np.append(end, n_rows + 1), n_rows + 1)
    ends = jump[:1]
    while ends[-1] <= n_rows:
        ends, jump = np.concatenate([ends, jump[ends]]), jump[jump]
    return ends[ends <= n_rows]


def padded_lengths(lengths: np.ndarray, recent: np.ndarray, batch_size: int) -> np.ndarray:
    """Choose each batch's padded length from the longest of it and the `WINDOW` before it.

    Few lengths occur and they seldom change, so there are few compilations and few calls. They
    depend on the stream alone, so not even rounding depends on how it is cut into chunks.
    """
    longest = sliding_window_view(np.concatenate([recent, lengths]), WINDOW + 1).max(axis=1)
    ladder = max(batch_size, 16) * 4 ** np.arange(12)
    return ladder[np.searchsorted(ladder, longest)]


def equal_runs(values: np.ndarray) -> Iterator[range]:
    """Yield the ranges over which `values` stays the same."""
    bounds = [0, *(np.flatnonzero(np.diff(values)) + 1), len(values)]
    return map(range, bounds[:-1], bounds[1:])


def loss_weights(cells: np.ndarray, lengths: np.ndarray, batch_size: int) -> np.ndarray:
    """Return the weights that make the loss unbiased, for batches padded to rows of `cells`.

    A batch that overran `batch_size` ended with the second row of some cell, which the stopping
    rule over-represents. That cell's two rows share the weight of one.
    """
    length = lengths[:, None]
    closing = np.take_along_axis(cells, length - 1, axis=1)
    corrected = np.where(cells == closing, 0.5, 1) / np.maximum(length - 1, 1)
    weights = np.where(length > batch_size, corrected, 1 / length)
    return np.where(np.arange(cells.shape[1]) < length, weights, 0)


def lay_out(
    cells: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    padded_length: int,
    *,
    shape: tuple[int, int],
    batch_size: int,
    unbiased: bool,
    reference: int | None = None,
) -> Draw:
    """Pad batches to one length, as one block each. `shape` is (strata, groups)."""
    n_strata, n_groups = shape
    offset = np.arange(padded_length)
    real = offset < lengths[:, None]
    index = starts[:, None] + np.where(real, offset, 0)
    cell = np.where(real, cells[index], -1)
    weight = loss_weights(cell, lengths, batch_size) if unbiased else real / lengths[:, None]
    if not n_groups:
        return Draw(index, weight.astype(np.float32), None, layout_varies=False)

    n_cells = n_strata * n_groups
    block = max(_LONGEST_BLOCK, 2 * n_cells)
    if padded_length > block:
        # Deal the cells' rows to the front in turn. The order depends on the cells alone, so the
        # rows that reach the block are still a fair sample of each.
        order = np.argsort(np.where(cell < 0, padded_length, _ranks(cell)), kind="stable")
        index, weight, cell = (np.take_along_axis(a, order, axis=1) for a in (index, weight, cell))
        cell = cell[:, :block]
    key = cell + 1 + (n_cells + 1) * np.arange(len(cell))[:, None]
    size = np.where(cell < 0, 0, np.bincount(key.ravel())[key])
    stratum, group = np.divmod(cell.astype(np.int32), np.int32(n_groups))
    layout = Layout(group, stratum, size.astype(np.float32), np.array([n_groups], np.float32))
    if reference is not None:
        layout = layout._replace(reference=np.array([reference], np.int32))
    blocks = Blocks(np.array([[1 / n_strata]], np.float32), layout)
    return Draw(index, weight.astype(np.float32), blocks, layout_varies=True)


def _ranks(cell: np.ndarray) -> np.ndarray:
    """Count, along each batch, the earlier rows of the same cell."""
    order = np.argsort(cell, kind="stable")
    position = np.arange(cell.shape[1])
    is_first = np.diff(np.take_along_axis(cell, order, axis=1), prepend=-2) != 0
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, position - np.maximum.accumulate(position * is_first, 1), 1)
    return ranks
