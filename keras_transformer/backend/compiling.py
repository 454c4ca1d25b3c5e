"""Turning functions of tensors into graphs and XLA programs."""

import contextlib
import contextvars
import inspect
import operator
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import keras

from keras_transformer.backend.basics import BACKEND, Tensor
from keras_transformer.backend.hardware import has_gpu

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax
else:
    import torch

MOST_PROGRAMS = 16  # One model keeps so many, and each takes tens of megabytes.

Input: TypeAlias = str | keras.InputSpec  # A matrix's dtype, or any tensor's dtype and shape

_skips_xla = contextvars.ContextVar("skips_xla", default=False)


def xla_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function of tensors, once for each set of shapes. PyTorch has no XLA."""
    if BACKEND == "tensorflow":
        return _tensorflow_xla_function(function)
    return jax.jit(function) if BACKEND == "jax" else function


def traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of tensors alone that every layer calls. TensorFlow then inlines its graph."""
    return tf.function(function, autograph=False) if BACKEND == "tensorflow" else function


@contextlib.contextmanager
def without_xla() -> Iterator[None]:
    """While it lasts, TensorFlow runs and traces each `xla_function` as a plain function."""
    token = _skips_xla.set(True)
    try:
        yield
    finally:
        _skips_xla.reset(token)


def _tensorflow_xla_function(function: Callable[..., Any]) -> Callable[..., Any]:
    @tf.function(jit_compile=True, autograph=False)
    def compiled(*arguments: Any) -> Any:
        with without_xla():  # Inner ones are inlined: XLA fails on nested gradients in a loop.
            return function(*arguments)

    def call(*arguments: Any) -> Any:
        return (function if _skips_xla.get() or _is_exporting() else compiled)(*arguments)

    return call


def _is_exporting() -> bool:
    """Whether this trace goes into an export, which TF Serving must run without XLA.

    Keras traces a model before TensorFlow starts to save, so only the callers can tell.
    """
    if tf.executing_eagerly():
        return False
    exporters = (keras.Model.export, keras.export.ExportArchive.write_out, tf.saved_model.save)
    codes = [inspect.unwrap(exporter).__code__ for exporter in exporters]
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(None))


def no_gradients() -> contextlib.AbstractContextManager:
    """PyTorch alone records operations unasked."""
    return torch.no_grad() if BACKEND == "torch" else contextlib.nullcontext()


def rounded_up(size: int) -> int:
    """The next of 16, 32, 48, ... in steps of up to a quarter, so that XLA meets few shapes."""
    step = max(1 << (int(size).bit_length() - 1) >> 2, 16)
    return -(-int(size) // step) * step


def rows_of(token_ids: Tensor) -> keras.InputSpec:
    """The spec of these ids. A program that knows that it gets one row has far fewer ops."""
    return keras.InputSpec("int32", (1 if token_ids.shape[0] == 1 else None, None))


class Programs:
    """The most recently used compiled functions of a model, which run on its current weights."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._weights: list[keras.Variable] = []
        self._programs: dict[Hashable, Callable[..., Any]] = {}

    def get(
        self,
        key: Hashable,
        function: Callable[..., Any],
        inputs: Sequence[Input],
        xla: bool,
        has_large_ops: bool = False,
    ) -> Callable[..., Any]:
        """A function of such tensors, compiled once for each key.

        On a CPU its ops run one by one, unless they are large enough to hand between threads.
        """
        weights = self._model.weights
        if len(weights) != len(self._weights) or any(map(operator.is_not, weights, self._weights)):
            self._weights, self._programs = weights, {}  # `quantize` and LoRA bring new ones.
        programs = dict(self._programs)  # Other threads may be here too, so we change a copy.
        program = programs.pop((key, xla), None)
        program = program or _compiled(function, weights, inputs, xla, has_large_ops)
        self._programs = dict([*programs.items(), ((key, xla), program)][-MOST_PROGRAMS:])
        return program


def _compiled(
    function: Callable[..., Any],
    weights: list[keras.Variable],
    inputs: Sequence[Input],
    xla: bool,
    has_large_ops: bool,
) -> Callable[..., Any]:
    if BACKEND == "torch":
        return torch.no_grad()(lambda *arrays: function(*map(keras.ops.convert_to_tensor, arrays)))
    if BACKEND == "tensorflow":
        executor = "" if has_large_ops or has_gpu() else "SINGLE_THREADED_EXECUTOR"
        return xla_function(function) if xla else _tensorflow_graph(function, inputs, executor)

    @jax.jit  # It would otherwise compile the weights of the first call in as constants.
    def pure(values: list[Tensor], *arrays: Tensor) -> Any:
        with keras.StatelessScope(state_mapping=list(zip(weights, values, strict=True))):
            return function(*arrays)

    return lambda *arrays: pure([weight.value for weight in weights], *arrays)


def _tensorflow_graph(
    function: Callable[..., Any], inputs: Sequence[Input], executor: str
) -> Callable[..., Any]:
    signature = [
        tf.TensorSpec([None, None], each)
        if isinstance(each, str)
        else tf.TensorSpec(each.shape, each.dtype)
        for each in inputs
    ]
    with tf.experimental.function_executor_type(executor):
        traced = tf.function(lambda *arrays: function(*arrays), signature, autograph=False)
        graph = traced.get_concrete_function()
    weights = graph.captured_inputs

    @tf.experimental.function_executor_type(executor)
    def call(*arrays: Tensor) -> Any:
        if not tf.executing_eagerly():
            return graph(*arrays)
        # `graph` would first check each part of a cache, and each weight for a gradient tape.
        tensors = [
            each if isinstance(each, tf.Tensor) else tf.constant(each, spec.dtype)
            for each, spec in zip(arrays, signature, strict=True)
        ]
        return graph.inference_fn.call_preflattened([*tensors, *weights])

    return call
