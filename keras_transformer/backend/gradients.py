"""Gradients that are written out, because they then take half the passes over memory.

They serve training only, so that exported graphs stay free of custom gradients.
"""

import functools
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_transformer.backend import BACKEND, Tensor
from keras_transformer.backend.tensors import softmax, transposed

if BACKEND == "jax":
    import jax


def with_gradient(function: Callable[..., tuple[Tensor, Callable]]) -> Callable[..., Tensor]:
    """`ops.custom_gradient`, where the gradient takes just the upstream one on every backend."""
    if BACKEND == "jax":
        return functools.partial(_call_with_jax_gradient, function)

    @functools.wraps(function)
    def adapted(*inputs: Tensor) -> tuple[Tensor, Callable]:
        outputs, gradient = function(*inputs)

        def backward(*args: Tensor, upstream: Tensor | None = None) -> Any:
            return gradient(args[0] if upstream is None else upstream)

        return outputs, backward

    return lambda *inputs: ops.custom_gradient(adapted)(*inputs)


def _call_with_jax_gradient(function: Callable[..., tuple], *inputs: Tensor) -> Tensor:
    """Traces both passes now, and makes arguments of the tensors that they close over.

    JAX would trace them only when it differentiates. By then the masks of an inner `jit` or of a
    rematerialised layer are gone.
    """
    backward = []

    def with_residuals(*inputs: Tensor) -> list[Tensor]:
        outputs, gradient = function(*inputs)
        traced = jax.make_jaxpr(gradient)(outputs)
        backward.append(traced.jaxpr)
        return [outputs, *traced.consts]

    forward = jax.make_jaxpr(with_residuals)(*inputs)

    def run(closed_over: list[Tensor], *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        outputs, *residuals = jax.core.eval_jaxpr(forward.jaxpr, closed_over, *inputs)
        return outputs, residuals

    def pull_back(residuals: list[Tensor], upstream: Tensor) -> tuple:
        return None, *jax.core.eval_jaxpr(backward[0], residuals, upstream)

    call = jax.custom_vjp(lambda *arguments: run(*arguments)[0])
    call.defvjp(run, pull_back)
    return call(list(forward.consts), *inputs)


@with_gradient
def softmax_product(scores: Tensor, value: Tensor) -> tuple[Tensor, Callable]:
    """softmax(scores) V, for float32 scores."""
    weights = softmax(scores)
    outputs = ops.matmul(ops.cast(weights, value.dtype), value)

    def gradient(upstream: Tensor) -> tuple[Tensor, Tensor]:
        d_weights = ops.cast(ops.matmul(upstream, transposed(value)), "float32")
        # The softmax needs the weighted mean of `d_weights`, which the outputs already hold.
        mean = ops.sum(ops.cast(upstream, "float32") * ops.cast(outputs, "float32"), axis=-1)
        d_value = ops.matmul(transposed(upstream), ops.cast(weights, value.dtype))
        return (d_weights - mean[..., None]) * weights, transposed(d_value)

    return outputs, gradient


def standardized(inputs: Tensor, epsilon: float, *, center: bool, training: bool | None) -> Tensor:
    """The last axis, less its mean if `center`, over its root mean square."""

    def standardize(inputs: Tensor) -> tuple[Tensor, Callable]:
        centered = inputs - _mean(inputs) if center else inputs
        scale = ops.rsqrt(_mean(centered * centered) + epsilon)
        standard = centered * scale

        def gradient(upstream: Tensor) -> Tensor:
            free = upstream - _mean(upstream) if center else upstream
            return (free - standard * _mean(upstream * standard)) * scale

        return standard, gradient

    return with_gradient(standardize)(inputs) if training else standardize(inputs)[0]


def _mean(tensor: Tensor) -> Tensor:
    return ops.mean(tensor, axis=-1, keepdims=True)
