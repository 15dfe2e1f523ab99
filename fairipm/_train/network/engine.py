"""The compiled loop. The host assembles chunks of batches while the device trains on them.

A compiled program sees only a chunk of fixed shape, never the data set. It therefore serves any
number of rows, and Python regains control between chunks for progress reports and Ctrl-C.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

try:
    import jax
    import jax.numpy as jnp
    import optax
    from jax import Array
except ImportError as error:
    raise ImportError(
        f"Training a network needs JAX and optax, which could not be loaded ({error}). Install "
        "them with `pip install jax optax`, or use FairBoostingClassifier or "
        "FairBoostingRegressor, which need neither."
    ) from error

from fairipm._objective.kernels import KERNELS, pair_weights
from fairipm._objective.losses import Loss, Ops
from fairipm._train import Objective
from fairipm._train.network.layers import Layer

_IN_BOUNDS = "promise_in_bounds"
SOLVERS = {"adam": optax.scale_by_adam(), "sgd": optax.identity()}
# A compiled program holds a few megabytes. A search needs only those of its present candidate.
_MOST_PROGRAMS = 32
_SMALL_STEP = 2**20  # rows times weights, up to which a step stays on one thread
# A chunk has at most so many batches, so many values, and so many multiplications to train on.
_MOST_CHUNK_STEPS = 512
_MOST_CHUNK_VALUES = 2**20
_MOST_CHUNK_WORK = 2**31
_WORK_OF_UPDATE = 50  # what the update of one weight counts for, in multiplications

Tree = TypeVar("Tree")


class SparseRows(NamedTuple):
    """A batch as a dense `block` of a few columns, plus coordinates, minus `offset` in every row.

    Both the block and the coordinates are padded with zero values.
    """

    block: Any
    block_columns: Any
    row: Any
    column: Any
    value: Any
    offset: Any


class IndexedRows(NamedTuple):
    """A batch as positions in a table that stays on the device."""

    table: Any
    position: Any


def forward(layers: Sequence[Layer], x: Array | IndexedRows | SparseRows, n_rows: int) -> Array:
    """Return the raw outputs, of shape (models, outputs, rows).

    Rows come last so that every elementwise step runs along a long, contiguous axis, and the
    models' first layers lie side by side so that they share one matrix product.
    """
    if isinstance(x, SparseRows):
        return _sparse_forward(layers, x)
    first = layers[0]
    weight = first.weight.reshape(-1, first.weight.shape[-1])
    if isinstance(x, IndexedRows):
        x = x.table.at[x.position].get(mode=_IN_BOUNDS)
    out = (weight @ x.T).reshape(*first.bias.shape, n_rows) + first.bias[:, :, None]
    for layer in layers[1:]:
        out = jnp.einsum("moi,mir->mor", layer.weight, jax.nn.relu(out)) + layer.bias[:, :, None]
    return out


def _sparse_forward(layers: Sequence[Layer], x: SparseRows) -> Array:
    """Return the raw outputs of sparse rows, in the same shape as `forward` does.

    The units come last until the end, since a stored value touches one input of every unit. Moving
    the rows last after the first layer would cost more than its product does.
    """
    first = layers[0]
    weight = jnp.moveaxis(first.weight, -1, 0).reshape(-1, first.bias.size)
    terms = weight.at[x.column].get(mode=_IN_BOUNDS) * x.value[:, None]
    product = x.block @ weight.at[x.block_columns].get(mode=_IN_BOUNDS)
    product = product.at[x.row].add(terms, mode=_IN_BOUNDS)
    out = product + (first.bias.ravel() - x.offset @ weight)[None]
    out = out.reshape(-1, *first.bias.shape).swapaxes(0, 1)
    for layer in layers[1:]:
        out = jnp.einsum("mri,moi->mro", jax.nn.relu(out), layer.weight) + layer.bias[:, None]
    return out.swapaxes(1, 2)


_JAX = Ops(jnp, jax.nn.sigmoid, jax.nn.softplus, jax.nn.log_softmax)


class Spec(NamedTuple):
    """The choices that select a compiled program. Everything else is an array."""

    loss: Loss
    penalise_loss: bool  # compare the rows' losses instead of their scores
    kernel: str
    unbiased: bool
    solver: str

    @classmethod
    def of(cls, goal: Objective, unbiased: bool, solver: str) -> "Spec":
        return cls(goal.loss, goal.penalise_loss, goal.kernel, bool(unbiased), solver)


class Layout(NamedTuple):
    """The arguments of `pair_weights`: which cell each row of a block belongs to."""

    group: Any
    stratum: Any
    size: Any
    n_groups: Any
    reference: Any = None

    @classmethod
    def of_two_samples(cls, n_each: int) -> "Layout":
        """Lay every block of a chunk out as `n_each` rows of one sample, and then of another."""
        group = np.repeat(np.arange(2, dtype=np.int32), n_each)[None]
        size = np.full(group.shape, n_each, np.float32)
        return cls(group, np.zeros_like(group), size, np.array([2], np.float32))

    def pair_weights(self, unbiased: bool) -> Array:
        return pair_weights(*self, unbiased, jnp)


class Blocks(NamedTuple):
    """Says that a batch starts with `len(weight)` blocks of rows, all laid out alike.

    The penalty is the weighted sum of the blocks' estimates.
    """

    weight: Any
    layout: Layout


class Rates(NamedTuple):
    """The numbers that follow a schedule."""

    learning_rate: Any
    alpha: Any
    easing: Any = 1.0  # a λ above 1 is raised to this power
    damping: Any = 0.0  # the learning rate is divided by 1 + damping * λ

    def eased(self, fairness_weights: Array) -> Array:
        return jnp.minimum(fairness_weights, fairness_weights**self.easing)


class Batch(NamedTuple):
    """One batch or, with a leading axis on every array, a chunk of consecutive batches.

    In a chunk, an array whose leading axis has length 1 serves every batch.
    """

    x: Any
    target: Any  # a number, or a class's position
    loss_weight: Any
    blocks: Blocks | None  # None trains without a penalty
    rates: Rates
    offset: Any = None
    # The next three serve a budget. `seen` is each model's weight on each row, as (models, rows).
    seen: Any = None
    # A parabola in each row's raw output stands for the priced comparisons. These are its slope at
    # 0 and its second derivative, as (models, outputs, rows).
    slope_at_zero: Any = None
    stiffness: Any = None
    signs: Any = None  # (1, 1, inputs): those that a linear model's weights must keep


def objective(
    layers: Sequence[Layer],
    batch: Batch,
    pairs: Array | None,
    fairness_weights: Array,
    bandwidth: Array,
    spec: Spec,
) -> tuple[Array, Array]:
    """Return the sum of the models' objectives, and their (loss, penalty) as shape (2, models).

    `pairs` holds the pair weights for the layout of the batch's blocks.
    """
    out = forward(layers, batch.x, len(batch.target))
    if batch.offset is not None:
        out = out + batch.offset[None, None, :]
    scores, losses = spec.loss.evaluate(out, batch.target, _JAX)
    if batch.seen is not None:
        losses = losses * batch.seen
    loss = losses @ batch.loss_weight
    penalty = jnp.zeros_like(loss)
    if batch.blocks is not None and pairs is not None:
        quantity = losses[:, None, :] if spec.penalise_loss else scores
        penalty = _penalty(quantity, batch.blocks.weight, pairs, spec.kernel, bandwidth)
    squares = sum((layer.weight**2).sum() for layer in layers)
    total = (loss + fairness_weights * penalty).sum() + batch.rates.alpha / 2 * squares
    if batch.slope_at_zero is not None:
        total += (out * (batch.slope_at_zero + batch.stiffness * out / 2)).sum()
    return total, jnp.stack([loss, penalty])


def _penalty(
    quantity: Array, block_weight: Array, pairs: Array, kernel: str, bandwidth: Array
) -> Array:
    """Return each model's D², with its gradient worked out by hand in one pass over the pairs."""
    n_models, n_columns, _ = quantity.shape
    values = quantity[:, :, : len(block_weight) * len(pairs)].reshape(-1, len(pairs))
    row_weight = jnp.tile(jnp.repeat(block_weight / n_columns, len(pairs)), n_columns)

    def total(by_row: Array) -> Array:
        return by_row.reshape(n_models, -1) @ row_weight

    fixed = jax.lax.stop_gradient(values)
    own = fixed[:, None, :]
    other = fixed[:, :, None]
    gaps = own - other
    steep = pairs[None] * KERNELS[kernel].slope(jnp.abs(gaps), bandwidth, jnp)
    # Not `gaps > 0`: XLA fuses the subtraction with the multiplication that made the values, after
    # which a row drawn twice no longer ties with itself, and the gradient is biased.
    slope = 2 * jnp.where(own > other, steep, jnp.where(own < other, -steep, 0)).sum(axis=1)
    if KERNELS[kernel].is_distance:  # homogeneous of degree one, so the slopes give the value too
        return total(slope * values)
    value = (pairs[None] * KERNELS[kernel].value(gaps, bandwidth, jnp)).sum(axis=1)
    return total(value + slope * (values - fixed))


class State(NamedTuple):
    layers: list[Layer]
    moments: list[Any]  # the solver's state, flattened to arrays


_device_owner: int | None = None  # the process in which training started JAX's threads


def claim_device() -> None:
    """Record that this process uses JAX's device, or raise in a fork, which would hang on it."""
    global _device_owner
    if _device_owner not in (None, os.getpid()):
        raise RuntimeError(
            "This process is a fork of one that has already trained a network. JAX's threads do "
            'not survive a fork, so training would hang. Start workers with the "spawn" or '
            '"forkserver" method, e.g. multiprocessing.get_context("spawn"), or use joblib\'s '
            "default backend."
        )
    _device_owner = os.getpid()


def on_device(table: np.ndarray) -> Array:
    claim_device()
    return jax.device_put(table)


def initial_state(layers: list[Layer], solver: str) -> State:
    # Both solvers start from zeros. Making them in NumPy saves a compilation for each shape.
    shapes = jax.tree.leaves(jax.eval_shape(SOLVERS[solver].init, layers))
    return State(layers, [np.zeros(leaf.shape, leaf.dtype) for leaf in shapes])


def steps_per_chunk(layers: Sequence[Layer], n_rows: int, row_size: int, sent_size: int) -> int:
    """Return how many batches fit a few megabytes, and train in a fraction of a second."""
    n_weights = [layer.weight.size for layer in layers]
    n_first_units = n_weights[0] // layers[0].weight.shape[-1]
    work_per_row = n_first_units * row_size + sum(n_weights[1:])
    work_per_step = n_rows * work_per_row + _WORK_OF_UPDATE * sum(n_weights)
    by_memory = _MOST_CHUNK_VALUES // (n_rows * sent_size)
    by_time = _MOST_CHUNK_WORK // work_per_step
    return max(1, min(_MOST_CHUNK_STEPS, by_memory, by_time))


def train(
    state: State,
    chunks: Iterable[tuple[Batch, int]],
    fairness_weights: Sequence[float],
    bandwidth: float,
    spec: Spec,
    advance: Callable[[int], None],
) -> tuple[State, np.ndarray]:
    """Train on the first `n_steps` batches of each `(chunk, n_steps)`.

    Return the new state and each step's loss and penalty, of shape (steps, 2, models).
    """
    claim_device()
    settings = np.asarray(fairness_weights, np.float32), np.float32(bandwidth)
    history = [np.zeros((0, 2, len(fairness_weights)), np.float32)]

    def collect(values: Array, n_steps: int) -> None:
        history.append(np.asarray(values)[:n_steps])
        if not np.isfinite(history[-1]).all():
            raise diverged()
        advance(n_steps)

    running = None  # the values and the steps of the chunk that the device is working on
    turns = 0
    # A GPU would otherwise multiply in reduced precision, and optax mixes integers with floats.
    with jax.default_matmul_precision("float32"), jax.numpy_dtype_promotion("standard"):
        for chunk, n_steps in chunks:
            if running is None:
                turns = _turns(chunk)
                state = _turned(state, turns)
            state, values = _run_chunk(state, chunk, spec, np.int32(n_steps), *settings)
            # Waiting for the previous chunk only keeps the device busy and the queue short.
            if running is not None:
                collect(*running)
            running = values, n_steps
    if running is not None:
        collect(*running)
    state = _turned(jax.device_get(state), -turns)
    state = jax.tree.map(partial(np.array, order="C"), state)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
        raise diverged()
    return state, np.concatenate(history)


def diverged() -> ValueError:
    return ValueError(
        "Training diverged. Lower learning_rate (or fairness_weight, if it is huge), and keep "
        "standardize=True unless the data is already scaled."
    )


def _run_chunk(state: State, chunk: Batch, spec: Spec, *numbers: Any) -> tuple[State, Array]:
    """Start the compiled program that suits a chunk's shapes. `numbers` go on to `_steps`."""
    leaves, structure = jax.tree.flatten((state, chunk))
    n_weights = sum(layer.weight.size for layer in state.layers)
    is_small = chunk.target.shape[1] * n_weights <= _SMALL_STEP
    shapes = (structure, *map(np.shape, leaves))
    program = _program(spec, is_small, shapes)
    return program(state, chunk, *numbers)


@lru_cache(_MOST_PROGRAMS)
def _program(spec: Spec, is_small: bool, shapes: Hashable) -> Callable[..., tuple[State, Array]]:
    """Return a jitted function, which is a separate one for each value of `shapes`.

    JAX keeps what it has traced and compiled for as long as the function lives, so dropping the
    function is the way to free one program and leave the user's alone.
    """
    options = None
    if is_small and jax.default_backend() == "cpu":
        # XLA would share out the gathering of a batch, which takes less than waking a thread.
        options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return jax.jit(partial(_steps, spec=spec), compiler_options=options)


def _steps(
    state: State,
    chunk: Batch,
    n_steps: Array,
    fairness_weights: Array,
    bandwidth: Array,
    spec: Spec,
) -> tuple[State, Array]:
    """Train on a chunk's first `n_steps` batches, and return the state and each step's values."""
    solver = SOLVERS[spec.solver]
    structure = jax.tree.structure(jax.eval_shape(solver.init, state.layers))

    def pairs_at(index: Array | int) -> Array | None:
        if chunk.blocks is None:
            return None
        return _select(chunk.blocks.layout, index).pair_weights(spec.unbiased)

    # XLA would recompute a constant layout's weights for every block of every step.
    is_constant = chunk.blocks is None or len(chunk.blocks.layout.size) == 1
    first_pairs = pairs_at(0)
    turns = _turns(chunk)

    def step(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        (layers, moments), history = carry
        batch = _select(chunk, index)
        pairs = first_pairs if is_constant else pairs_at(index)
        eased = batch.rates.eased(fairness_weights)
        gradient, values = jax.grad(objective, has_aux=True)(
            _turned(layers, -turns), batch, pairs, eased, bandwidth, spec
        )
        gradient = _turned(gradient, turns)
        direction, moments = solver.update(gradient, jax.tree.unflatten(structure, moments))
        rate = batch.rates.learning_rate / (1 + batch.rates.damping * eased)
        rates = _turned(Layer(rate[:, None, None], rate[:, None]), turns)
        layers = [
            Layer(old.weight - rates.weight * d.weight, old.bias - rates.bias * d.bias)
            for old, d in zip(layers, direction, strict=True)
        ]
        if batch.signs is not None:
            is_wrong = _turned(batch.signs, turns) * layers[0].weight < 0
            layers[0] = layers[0]._replace(weight=jnp.where(is_wrong, 0, layers[0].weight))
        history = jax.lax.dynamic_update_index_in_dim(history, values, index, 0)
        return State(layers, jax.tree.leaves(moments)), history

    history = jnp.zeros((len(chunk.target), 2, len(fairness_weights)), jnp.float32)
    return jax.lax.fori_loop(jnp.uint32(0), n_steps.astype(jnp.uint32), step, (state, history))


def _turns(chunk: Batch) -> int:
    """Return how far the loop rolls the axes of the weights.

    Sparse rows pick weights by input, so the loop holds them as (inputs, models, outputs). XLA
    keeps the layout that a loop's state arrives in, and would transpose it at every step.
    """
    return 1 if isinstance(chunk.x, SparseRows) else 0


def _turned(tree: Tree, turns: int) -> Tree:
    """Roll the axes of the weights in `tree`, and of the solver's moments for them."""
    axes = np.roll(range(3), turns).tolist()
    return jax.tree.map(lambda leaf: leaf.transpose(axes) if leaf.ndim == 3 else leaf, tree)


def _select(arrays: Any, index: Array | int) -> Any:
    """Take one batch out of a chunk's arrays. An array of length 1 serves every batch."""

    def one(array: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(array, index if len(array) > 1 else 0, keepdims=False)

    return jax.tree.map(one, arrays)
