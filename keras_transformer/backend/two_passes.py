"""A function that is traced once, and then used many times in a graph, forward and backward.

TensorFlow's own gradient of a `tf.function` would compute that of each frozen kernel, and keep
whole tensors of which it needs only the shape. So both passes are traced here as one graph, which
is then cut in two.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager.record import record_operation, should_record_backprop

from keras_transformer.backend.basics import Tensor

_READS_ONLY_SHAPES = ("Shape", "ShapeN", "Size", "Rank")


class Calls(NamedTuple):
    """How the passes run."""

    inline: bool  # If False they stay functions, which TensorFlow optimizes just once.
    in_one_thread: bool = False  # This is quicker if the other cores have work of their own.


def is_watched(tensor: Tensor) -> bool:
    """Whether a gradient tape may be asked for a gradient that passes through the tensor."""
    return tensor.dtype.is_floating and should_record_backprop([tensor])


class TwoPasses:
    """Traces `function`, which gives an output and some new states for a list of tensors.

    Only the output has a gradient, of the first order, for the inputs at the places `watched`.
    """

    def __init__(
        self,
        function: Callable[[list[Tensor]], tuple[Tensor, dict[int, Tensor]]],
        specs: Sequence[tf.TensorSpec],
        watched: Sequence[int],
        calls: Calls,
    ) -> None:
        self._watched = watched
        ends: list[Any] = []

        def both_passes(*inputs: Tensor) -> None:
            sources = [inputs[place] for place in watched]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                output, states = function(list(inputs))
            upstream = tf.identity(output)  # It only marks where the backward pass starts.
            gradients = tape.gradient(output, sources, upstream, "zero") if sources else []
            ends.extend([output, states, upstream, list(map(tf.convert_to_tensor, gradients))])

        whole = tf.function(both_passes, autograph=False).get_concrete_function(*specs)
        graph, (output, states, upstream, gradients) = whole.graph, ends
        has_effects = any(op.op_def.is_stateful for op in graph.get_operations())
        self.is_usable = not (has_effects or graph.as_graph_def().library.function)
        if not self.is_usable:  # A check would be cut off, and a loop cannot be cut at all.
            return

        self._captured = whole.captured_inputs
        kept = _kept_for(gradients, upstream, output, graph.inputs)
        self._forward = _Part(graph.inputs, [output, *kept], calls)
        self._backward = _Part([*graph.inputs, *kept, upstream], gradients, calls)
        # Apart from the output, so that the next user of a state need not wait for that.
        self._advance = _Part(graph.inputs, list(states.values()), Calls(inline=True))
        self._state_keys = list(states)

    def __call__(self, inputs: list[Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        given = [*inputs, *self._captured]
        output, *kept = self._forward(given)

        def backward(upstream: Tensor) -> list[Tensor]:
            return self._backward([*given, *kept, tf.convert_to_tensor(upstream)])

        record_operation("TwoPasses", [output], [inputs[at] for at in self._watched], backward)
        return output, dict(zip(self._state_keys, self._advance(given), strict=True))


class _Part:
    """The ops of a graph from some of its tensors to others, as a function of its own."""

    def __init__(self, starts: list[Tensor], ends: list[Tensor], calls: Calls) -> None:
        self._executor = "SINGLE_THREADED_EXECUTOR" if calls.in_one_thread else ""
        ops = _ops_behind(ends, starts)
        read = {tensor.ref() for tensor in (*ends, *_inputs_of(ops))}
        self._places = [place for place, tensor in enumerate(starts) if tensor.ref() in read]
        used = [starts[place] for place in self._places]

        def copy(*inputs: Tensor) -> list[Tensor]:
            known = {tensor.name: each for tensor, each in zip(used, inputs, strict=True)}
            for op in ops:
                outputs = _copied(op, [known[tensor.name] for tensor in op.inputs])
                for tensor, each in zip(op.outputs, outputs, strict=True):
                    known.setdefault(tensor.name, each)
            return [known[tensor.name] for tensor in ends]

        attributes = {} if calls.inline else {"_noinline": True}
        function = tf.function(copy, autograph=False, experimental_attributes=attributes)
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in used]
        self._function = function.get_concrete_function(*specs) if ends else None

    def __call__(self, starts: list[Tensor]) -> list[Tensor]:
        if self._function is None:
            return []
        # The function's own call would check each input again, and register a gradient.
        with tf.experimental.function_executor_type(self._executor):
            return list(self._function.inference_fn.call_flat(*(starts[at] for at in self._places)))


def _kept_for(
    gradients: list[Tensor], upstream: Tensor, output: Tensor, inputs: list[Tensor]
) -> list[Tensor]:
    """What the forward pass must hand to the backward pass, which has the inputs already."""
    varying = {tensor.ref() for tensor in inputs}  # Each pass has its own constants.
    computed: dict[Any, Tensor] = {}

    def add(ops: Iterable[tf.Operation]) -> None:
        for op in ops:
            if any(tensor.ref() in varying for tensor in op.inputs):
                computed.update((tensor.ref(), tensor) for tensor in op.outputs)
                varying.update(tensor.ref() for tensor in op.outputs)

    def backward_ops() -> list[tf.Operation]:
        return _ops_behind(gradients, [*inputs, *computed.values(), upstream])

    add(_ops_behind([output], inputs))
    add(op for op in backward_ops() if op.type in _READS_ONLY_SHAPES)
    read = {tensor.ref() for tensor in _inputs_of(backward_ops())}
    return [tensor for key, tensor in computed.items() if key in read]


def _ops_behind(ends: list[Tensor], starts: list[Tensor]) -> list[tf.Operation]:
    """The ops that compute `ends` from `starts`, in the order in which they were traced."""
    known, needed, waiting = {tensor.ref() for tensor in starts}, set(), list(ends)
    while waiting:
        tensor = waiting.pop()
        if tensor.ref() not in known and tensor.op not in needed:
            needed.add(tensor.op)
            waiting.extend(tensor.op.inputs)
    return [op for op in ends[0].graph.get_operations() if op in needed] if ends else []


def _inputs_of(ops: list[tf.Operation]) -> list[Tensor]:
    return [tensor for op in ops for tensor in op.inputs]


def _copied(op: tf.Operation, inputs: list[Tensor]) -> list[Tensor]:
    """The outputs of a copy of the op in the present graph."""
    if op.type == "IdentityN":  # It carried a written-out gradient, and would hold its inputs.
        return inputs
    attributes = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
    graph = tf.compat.v1.get_default_graph()
    outputs = graph.create_op(op.type, inputs, name=op.name, attrs=attributes).outputs
    for tensor, each in zip(op.outputs, outputs, strict=True):
        each.set_shape(tensor.shape)
    return outputs
