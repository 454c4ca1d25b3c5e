"""In a training step on TensorFlow, layers that differ only in their weights share one trace.

The wait for the first step is the time to build its graph, which would grow with the depth.
"""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import keras

from keras_transformer.backend.basics import BACKEND, Tensor
from keras_transformer.layers.keras_masks import keras_mask_of

if BACKEND == "tensorflow":
    import tensorflow as tf

    from keras_transformer.backend.two_passes import Calls, TwoPasses, is_watched

FEWEST_ALIKE = 3  # A shared trace takes about as long as two plain ones.

# These attributes differ between the layers of a stack, but not in what a call computes.
_IDLE = {"name", "_path", "_parent_path", "build", "_build_shapes_dict", "_auto_config", "_called"}
_IDLE |= {"_tracker", "_tracked", "_inbound_nodes", "_outbound_nodes", "_losses", "_loss_ids"}
_IDLE |= {"seed", "_trainable", "_call_signature", "_input_spec", "_layers"}
_KERAS_LAYERS = (keras.layers.Dense, keras.layers.EinsumDense)

_sharing = contextvars.ContextVar["_Sharing | None"]("sharing", default=None)


def shared_trace(layer: keras.Layer) -> Callable[..., Any]:
    """The layer or, inside `sharing_traces`, a function that gives the same results."""
    sharing = _sharing.get()
    return functools.partial(sharing.call, layer) if sharing else layer


@contextlib.contextmanager
def sharing_traces(layers: Iterable[keras.Layer], calls: "Calls") -> Iterator[None]:
    """For a pass through the layers, of which only first derivatives will be taken."""
    token = _sharing.set(None if tf.executing_eagerly() else _Sharing(layers, calls))
    try:
        yield
    finally:
        _sharing.reset(token)


class _Sharing:
    def __init__(self, layers: Iterable[keras.Layer], calls: "Calls") -> None:
        self._graph, self._calls = tf.compat.v1.get_default_graph(), calls
        alike = collections.defaultdict(list)
        for layer in layers:
            alike[kind_of(layer)].append(layer)
        groups = [group for group in alike.values() if len(group) >= FEWEST_ALIKE]
        self._kinds = {id(layer): kind for kind, group in enumerate(groups) for layer in group}
        # Inside a model's call, `value` would be cast for mixed precision.
        self._variables = {
            id(layer): [each.value for each in layer.variables]
            for group in groups
            for layer in group
        }
        self._traces: dict[Hashable, TwoPasses] = {}

    def call(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if not self._can_share(layer, args, kwargs):
            return layer(*args, **kwargs)
        variables, leaves = self._variables[id(layer)], tf.nest.flatten((args, kwargs))
        given = list(filter(tf.is_tensor, leaves))
        inputs = [*given, *map(tf.convert_to_tensor, variables)]
        watched = [place for place, tensor in enumerate(inputs) if is_watched(tensor)]
        if watched:  # Else a stack's first layer, over frozen embeddings, would be another kind.
            watched = sorted({0, *watched})
        specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs)
        key = (self._kinds[id(layer)], _described((args, kwargs), {}), specs, tuple(watched))
        if key not in self._traces:
            pure = functools.partial(_pure_call, layer, (args, kwargs))
            self._traces[key] = TwoPasses(pure, specs, watched, self._calls)
        if not self._traces[key].is_usable:
            return layer(*args, **kwargs)
        outputs, states = self._traces[key](inputs)
        for place, state in states.items():
            variables[place].assign(state)
        return outputs

    def _can_share(self, layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> bool:
        if id(layer) not in self._kinds or kwargs.get("return_attention_scores"):
            return False
        with keras.StatelessScope() as probe:
            has_other_weights = probe.original_scope is not None
        # In an inner loop or function, the tape cannot tell what will need a gradient.
        is_inside = tf.compat.v1.get_default_graph() is not self._graph
        return not (has_other_weights or is_inside) and all(
            keras_mask_of(each) is None for each in args
        )


def _pure_call(
    layer: keras.Layer, arguments: tuple, inputs: list[Tensor]
) -> tuple[Tensor, dict[int, Tensor]]:
    """The outputs for these tensors and then variables, and the new seeds by their places."""
    remaining, variables = iter(inputs), layer.variables
    args, kwargs = tf.nest.map_structure(
        lambda leaf: next(remaining) if tf.is_tensor(leaf) else leaf, arguments
    )
    with keras.StatelessScope(list(zip(variables, remaining, strict=True))) as scope:
        before = [scope.get_current_value(each) for each in variables]
        outputs = layer(*args, **kwargs)
    after = enumerate(scope.get_current_value(each) for each in variables)
    return outputs, {place: value for place, value in after if value is not before[place]}


def kind_of(layer: keras.Layer) -> Hashable:
    """It is equal for two layers only if each, given the other's variables, computes the same."""
    return _described(layer, {id(each): place for place, each in enumerate(layer.variables)})


def _described(value: Any, places: dict[int, int]) -> Any:
    """What is not known to be harmless counts by its identity, and so at worst costs a trace."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, keras.Variable):
        return places.get(id(value), id(value)), value.shape, value.dtype
    if isinstance(value, keras.Layer):
        is_ours = type(value).__module__.startswith("keras_transformer.")
        adds_losses = value.activity_regularizer or getattr(value, "_activity_regularizer", None)
        if adds_losses or not (is_ours or type(value) in _KERAS_LAYERS):
            return id(value)
        names = [name for name in vars(value) if not _is_idle(name)]
        return type(value), _described({name: vars(value)[name] for name in names}, places)
    if isinstance(value, Mapping):
        return tuple((name, _described(value[name], places)) for name in sorted(value, key=str))
    if isinstance(value, list | tuple):
        return tuple(_described(each, places) for each in value)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, keras.random.SeedGenerator):
        return _described(value.state, places)
    if isinstance(value, keras.DTypePolicy):
        return value.name
    if tf.is_tensor(value):  # Those of a call are inputs of the trace.
        return id(value) if places else tf.Tensor
    return value if isinstance(value, Hashable) else id(value)


def _is_idle(name: str) -> bool:
    """TensorFlow's own attributes start with "_self_", and no call reads those of the weights."""
    is_for_weights = name.endswith(("_initializer", "_regularizer", "_constraint"))
    return name in _IDLE or name.startswith("_self_") or is_for_weights
