"""What `keras.ops` cannot say: every backend branch of the layers and the search is here."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
from keras import ops

from keras_transformer.errors import InputError

Tensor: TypeAlias = Any
Shape: TypeAlias = Sequence[int | None]
State = TypeVar("State")

BACKEND: str = keras.backend.backend()
if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax

# The axis along which decoding caches grow: (batch, heads, positions, size).
GROWING_AXIS = 2

_inside_xla = contextvars.ContextVar("inside_xla", default=False)


def xla_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function of tensors, once for each set of shapes. PyTorch has no XLA."""
    if BACKEND == "tensorflow":
        return _tensorflow_xla_function(function)
    return jax.jit(function) if BACKEND == "jax" else function


def _tensorflow_xla_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Inside another such function it is inlined: XLA fails on nested gradients in a loop."""

    @tf.function(jit_compile=True, autograph=False)
    def compiled(*arguments: Any) -> Any:
        token = _inside_xla.set(True)
        try:
            return function(*arguments)
        finally:
            _inside_xla.reset(token)

    return lambda *arguments: (function if _inside_xla.get() else compiled)(*arguments)


def check_at_most(count: Any, limit: int, message: str) -> None:
    """Raises `message` and the count if it is over the limit; in a TensorFlow graph, when run."""
    if BACKEND == "tensorflow" and tf.is_symbolic_tensor(count):
        tf.debugging.Assert(count <= limit, [message, count])
    elif not (BACKEND == "jax" and isinstance(count, jax.core.Tracer)) and count > limit:
        raise InputError(f"{message}{int(count)}.")


def replica_seed(seed: Tensor) -> Tensor:
    """Makes a seed of shape (2,) differ between the replicas of a distribution strategy."""
    context = tf.distribute.get_replica_context() if BACKEND == "tensorflow" else None
    if context is None or context.num_replicas_in_sync == 1:
        return seed
    replica = tf.cast(context.replica_id_in_sync_group, seed.dtype)
    return seed + replica * tf.constant([1_000_003, 0], seed.dtype)


def random_keep_mask(like: Tensor, rate: float, seed: Tensor) -> Tensor:
    """A boolean tensor in the shape of `like`, False with probability `rate`."""
    if BACKEND != "tensorflow":
        return keras.random.uniform(ops.shape(like), dtype="float32", seed=seed) >= rate
    # Random bits are most of dropout's cost, and 16 a value set the rate to within 1e-5.
    count = tf.size(like)
    words = tf.random.stateless_uniform([(count + 1) // 2], seed, None, None, tf.int32)
    halves = tf.reshape(tf.bitcast(words, tf.int16), [-1])[:count]
    return tf.reshape(halves, tf.shape(like)) >= int(rate * 2**16) - 2**15


def softmax(scores: Tensor) -> Tensor:
    """Over the last axis. `ops.softmax` warns when that has size 1, as it may in decoding."""
    if BACKEND == "tensorflow":
        return tf.nn.softmax(scores)
    return jax.nn.softmax(scores) if BACKEND == "jax" else scores.softmax(-1)


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, without the ops that `ops.take` spends on negative indices."""
    return tf.gather(tensor, rows) if BACKEND == "tensorflow" else ops.take(tensor, rows, axis=0)


def take_per_row(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[b, indices[b, k]]`: (batch, n, ...) and (batch, k) give (batch, k, ...)."""
    if BACKEND == "tensorflow":
        return tf.gather(tensor, indices, batch_dims=1)
    trailing = (1,) * (len(tensor.shape) - 2)
    return ops.take_along_axis(tensor, ops.reshape(indices, (*indices.shape, *trailing)), axis=1)


def write_at(buffer: Tensor, values: Tensor, start: Tensor) -> Tensor:
    """Overwrites `buffer` with `values`, from `start` along the growing axis."""
    if BACKEND == "jax":
        return jax.lax.dynamic_update_slice_in_dim(buffer, values, start, GROWING_AXIS)
    # TensorFlow's slice update is an XLA op, which TF Serving cannot run.
    count = ops.shape(values)[GROWING_AXIS]
    offsets = ops.arange(ops.shape(buffer)[GROWING_AXIS], dtype="int32") - start
    spread = ops.take(values, ops.clip(offsets, 0, count - 1), axis=GROWING_AXIS)
    written = ops.logical_and(offsets >= 0, offsets < count)
    trailing = (1,) * (len(buffer.shape) - GROWING_AXIS - 1)
    return ops.where(ops.reshape(written, (-1, *trailing)), spread, buffer)


def while_loop(
    condition: Callable[[State], Tensor],
    body: Callable[[State], State],
    state: State,
    *,
    resizable: bool = False,
    lanes: int = 1,
) -> State:
    """A loop in the graph. If `resizable`, the batch axis and the growing axis may change size.

    In TensorFlow up to `lanes` iterations overlap, and hold their tensors at the same time.
    """
    state = keras.tree.map_structure(ops.convert_to_tensor, state)
    if BACKEND == "jax" and not resizable:
        return jax.lax.while_loop(condition, body, state)
    if BACKEND != "tensorflow" or tf.executing_eagerly():
        while condition(state):
            state = body(state)
        return state

    free_axes = (0, GROWING_AXIS) if resizable else ()

    def invariant(tensor: Tensor) -> Any:
        sizes = enumerate(tensor.shape)
        return tf.TensorShape([None if axis in free_axes else size for axis, size in sizes])

    shapes = tf.nest.map_structure(invariant, state)
    return tf.while_loop(
        condition,
        lambda current: (tf.nest.map_structure(_with_static_shape, body(current), shapes),),
        (state,),
        shape_invariants=(shapes,),
        parallel_iterations=lanes,
    )[0]


def _with_static_shape(tensor: Tensor, shape: Any) -> Tensor:
    tensor = tf.convert_to_tensor(tensor)
    tensor.set_shape(shape)
    return tensor
