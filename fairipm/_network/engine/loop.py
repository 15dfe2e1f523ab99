"""The compiled loop. The host assembles chunks of batches while the device trains on them.

A compiled program sees only a chunk of fixed shape, never the data set. It therefore serves any
number of rows, and Python regains control between chunks for progress reports and Ctrl-C.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fairipm._network.engine.network import SparseRows
from fairipm._network.engine.objective import Batch, Spec, objective
from fairipm._network.engine.rows import Rows, claim_device
from fairipm._network.layers import Layer

SOLVERS = {"adam": optax.scale_by_adam(), "sgd": optax.identity()}
# Each holds a few megabytes. A search needs only those of the candidate that it is fitting.
_MOST_PROGRAMS = 32
_SMALL_STEP = 2**20  # rows times weights

Tree = TypeVar("Tree")


class State(NamedTuple):
    layers: list[Layer]
    moments: list[Any]  # the solver's state, flattened to arrays


def initial_state(layers: list[Layer], solver: str) -> State:
    # Both solvers start from zeros. Making them in NumPy saves a compilation for each shape.
    shapes = jax.tree.leaves(jax.eval_shape(SOLVERS[solver].init, layers))
    return State(layers, [np.zeros(leaf.shape, leaf.dtype) for leaf in shapes])


def steps_per_chunk(layers: Sequence[Layer], n_rows: int, rows: Rows) -> int:
    """Fit a chunk into a few megabytes, and its training into a fraction of a second."""
    n_weights = [layer.weight.size for layer in layers]
    per_row = n_weights[0] // layers[0].weight.shape[-1] * rows.row_size + sum(n_weights[1:])
    work = n_rows * per_row + 50 * sum(n_weights)
    return max(1, min(512, 2**20 // (n_rows * rows.sent_size), 2**31 // work))


def train(
    state: State,
    chunks: Iterable[tuple[Batch, int]],
    fairness_weights: Sequence[float],
    bandwidth: float,
    spec: Spec,
    advance: Callable[[int], None] = lambda n_steps: None,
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

    running, turns = None, 0
    # A GPU would otherwise multiply in reduced precision, and optax mixes integers with floats.
    with jax.default_matmul_precision("float32"), jax.numpy_dtype_promotion("standard"):
        for chunk, n_steps in chunks:
            if running is None:
                turns = _turns(chunk)
                state = _turned(state, turns)
            state, values = _run_chunk(state, chunk, np.int32(n_steps), *settings, spec)
            # Waiting for the previous chunk only keeps the device busy and the queue short.
            if running is not None:
                collect(*running)
            running = values, n_steps
    if running is not None:
        collect(*running)
    state = jax.tree.map(partial(np.array, order="C"), _turned(jax.device_get(state), -turns))
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
        raise diverged()
    return state, np.concatenate(history)


def diverged() -> ValueError:
    return ValueError(
        "Training diverged. Lower learning_rate (or fairness_weight, if it is huge), and keep "
        "standardize=True unless the data is already scaled."
    )


def _run_chunk(
    state: State,
    chunk: Batch,
    n_steps: np.int32,
    fairness_weights: np.ndarray,
    bandwidth: np.float32,
    spec: Spec,
) -> tuple[State, Array]:
    leaves, structure = jax.tree.flatten((state, chunk))
    n_weights = sum(layer.weight.size for layer in state.layers)
    small = chunk.target.shape[1] * n_weights <= _SMALL_STEP
    program = _program(spec, small, (structure, *map(np.shape, leaves)))
    return program(state, chunk, n_steps, fairness_weights, bandwidth)


@lru_cache(_MOST_PROGRAMS)
def _program(spec: Spec, small: bool, shapes: Hashable) -> Callable[..., tuple[State, Array]]:
    """Make a function of its own for each of `shapes`.

    JAX keeps what it has traced and compiled for as long as the function lives, so dropping the
    function is the way to free one program and leave the user's alone.
    """
    options = None
    if small and jax.default_backend() == "cpu":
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
    solver = SOLVERS[spec.solver]
    structure = jax.tree.structure(jax.eval_shape(solver.init, state.layers))

    def pairs_at(index: Array | int) -> Array | None:
        if chunk.blocks is None:
            return None
        return _select(chunk.blocks.layout, index).pair_weights(spec.unbiased)

    # XLA would recompute a constant layout's weights for every block of every step.
    constant = chunk.blocks is None or len(chunk.blocks.layout.size) == 1
    first_pairs, turns = pairs_at(0), _turns(chunk)

    def step(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        (layers, moments), history = carry
        batch = _select(chunk, index)
        pairs = first_pairs if constant else pairs_at(index)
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
        history = jax.lax.dynamic_update_index_in_dim(history, values, index, 0)
        return State(layers, jax.tree.leaves(moments)), history

    history = jnp.zeros((len(chunk.target), 2, len(fairness_weights)), jnp.float32)
    return jax.lax.fori_loop(jnp.uint32(0), n_steps.astype(jnp.uint32), step, (state, history))


def _turns(chunk: Batch) -> int:
    """Sparse rows pick weights by input, so the loop holds them as (inputs, models, outputs).

    XLA keeps the layout that a loop's state arrives in, and would transpose it at every step.
    """
    return int(isinstance(chunk.x, SparseRows))


def _turned(tree: Tree, turns: int) -> Tree:
    """Roll the axes of the weights in `tree`, and of the solver's moments for them."""
    axes = np.roll(range(3), turns).tolist()
    return jax.tree.map(lambda leaf: leaf.transpose(axes) if leaf.ndim == 3 else leaf, tree)


def _select(arrays: Any, index: Array | int) -> Any:
    def one(array: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(array, index if len(array) > 1 else 0, keepdims=False)

    return jax.tree.map(one, arrays)
