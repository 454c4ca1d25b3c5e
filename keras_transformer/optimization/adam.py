"""Adam in one TensorFlow op a variable, which is quicker to trace and to run."""

from typing import Any, NamedTuple

import keras

from keras_transformer.backend.basics import BACKEND, Tensor
from keras_transformer.layers.base import register

if BACKEND == "tensorflow":
    import tensorflow as tf


class _Factors(NamedTuple):
    """The numbers that all variables share in one update, named as the op names them."""

    lr: Tensor
    beta1: Tensor
    beta2: Tensor
    beta1_power: Tensor
    beta2_power: Tensor
    epsilon: Tensor


@register
class FusedAdam(keras.optimizers.Adam):
    """Keras's Adam, with its results and its state. Its own update takes 12 passes a variable."""

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Any) -> None:
        if not isinstance(learning_rate, _Factors):
            return super().update_step(gradient, variable, learning_rate)
        index = self._get_variable_index(variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            grad=tf.convert_to_tensor(gradient),
            **learning_rate._asdict(),
        )
        return None

    def _backend_update_step(self, grads: list, variables: list, learning_rate: Any) -> None:
        """Computes the factors once, and hands them to each `update_step` in place of the rate."""
        if self._can_fuse(variables):
            step = tf.cast(self.iterations + 1, tf.float32)
            beta_1, beta_2, epsilon = (
                tf.cast(number, tf.float32) for number in (self.beta_1, self.beta_2, self.epsilon)
            )
            rate = tf.cast(learning_rate, tf.float32)
            learning_rate = _Factors(rate, beta_1, beta_2, beta_1**step, beta_2**step, epsilon)
        super()._backend_update_step(grads, variables, learning_rate)

    def _clip_gradients(self, grads: list) -> list:
        """Keras would square each gradient into a copy, to find the norm of them all."""
        limit = self.global_clipnorm
        if not (limit and limit > 0 and self._can_fuse(grads)):
            return super()._clip_gradients(grads)
        norm = tf.sqrt(2 * tf.add_n([tf.raw_ops.L2Loss(t=gradient) for gradient in grads]))
        scale = tf.minimum(limit / norm, 1.0) + (norm - norm)  # An infinite norm gives NaN.
        return [tf.raw_ops.Mul(x=gradient, y=scale) for gradient in grads]

    def _apply_weight_decay(self, variables: list) -> None:
        """Keras would write the whole schedule into the graph again for each variable."""
        if self.weight_decay is None or not self._can_fuse(variables):
            return super()._apply_weight_decay(variables)
        decaying = [variable.value for variable in variables if self._use_weight_decay(variable)]

        def decay(variable: Any, share: Tensor) -> None:
            variable.assign_sub(tf.raw_ops.Mul(x=variable, y=share), read_value=False)

        def decay_all(strategy: Any) -> None:
            share = tf.cast(self.weight_decay, tf.float32) * tf.cast(self.learning_rate, tf.float32)
            for variable in decaying:
                strategy.extended.update(variable, decay, args=(share,), group=False)

        tf.__internal__.distribute.interim.maybe_merge_call(decay_all, self._distribution_strategy)
        return None

    def _can_fuse(self, variables: list) -> bool:
        are_float32 = all(variable.dtype == "float32" for variable in variables)
        return BACKEND == "tensorflow" and are_float32 and not self.amsgrad


def fused(optimizer: keras.Optimizer) -> keras.Optimizer:
    """For Keras's own built Adam or AdamW, a `FusedAdam` that updates the very same state."""
    if (
        type(optimizer) not in (keras.optimizers.Adam, keras.optimizers.AdamW)
        or not optimizer.built
    ):
        return optimizer
    twin: Any = object.__new__(FusedAdam)
    vars(twin).update(vars(optimizer))
    return twin
