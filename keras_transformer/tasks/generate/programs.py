"""The compiled parts of a step that Python drives.

The model and the choice of tokens are separate programs, so other options do not trace the model
again.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend.basics import GROWING_AXIS, Tensor
from keras_transformer.backend.compiling import Input, Programs, rounded_up
from keras_transformer.backend.hardware import decodes_under_xla
from keras_transformer.backend.tensors import indices, matrix_product, take_per_row
from keras_transformer.decoding.config import NO_TOKEN, DecodingConfig
from keras_transformer.decoding.loop import State, first_state
from keras_transformer.layers.attention.method import AttentionMethod
from keras_transformer.layers.attention.pieces import Pieces
from keras_transformer.models.continuation import TOKENS_A_READ, read_padded
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.tasks.generate.caches import FlatCache


class StepPrograms:
    """Those of one call.

    Attributes:
        fixed_shapes: XLA needs a cache of one size, and a CPU is faster with one that grows.
        has_slots: Whether the cache can be cut back and shared. Performer's sums cannot.
        takes_pieces: Whether it may be in `Pieces`, which a user's own method would not expect.
        drafts: Whether a row that is alone gets drafts.
    """

    def __init__(self, model: LanguageModel, programs: Programs, config: DecodingConfig) -> None:
        self._model, self._programs = model, programs
        self._config, self._numbers = config.without_numbers(False)
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self.fixed_shapes = decodes_under_xla(model)
        cache = model.init_cache(1, 1 if self.fixed_shapes else None)
        self._layout = keras.tree.map_structure(lambda _: 0, cache)
        self._leaves = keras.tree.flatten(cache["layers"])
        self.has_slots = "seen" in cache
        self.drafts = config.drafts and self.has_slots and not self.fixed_shapes
        method = type(model.attention_method or AttentionMethod())
        is_plain = method.attend_with_cache is AttentionMethod.attend_with_cache
        self.takes_pieces = is_plain and self.has_slots and not self.fixed_shapes

    def empty_cache(self, rows: int, columns: int = 0) -> FlatCache:
        """If shapes are fixed, it has room for more than so many `columns`."""
        room = 1 << columns.bit_length() if self.fixed_shapes else 0
        if self.has_slots:  # One tensor serves all layers, which is far quicker to make.
            zeros = functools.cache(ops.zeros)
            layers = [zeros((rows, a.shape[1], room, a.shape[3]), a.dtype) for a in self._leaves]
        else:
            layers = keras.tree.flatten(self._model.init_cache(rows, room or None)["layers"])
        return FlatCache(0, np.zeros((rows, 1), "int32"), np.zeros((rows, 1, room), bool), layers)

    def first_state(self, token_ids: np.ndarray, *others: np.ndarray) -> State:
        """The loop's `first_state`."""
        inputs, key = (token_ids, *others), ("first", self.fixed_shapes and token_ids.shape)
        return self._program(key, first_state, map(_any_size, inputs))(*inputs)

    def read(
        self, token_ids: np.ndarray, cache: FlatCache, wanted: int = 1
    ) -> tuple[Tensor, FlatCache]:
        """The logits after the last `wanted` of (rows, n) ids that NO_TOKEN pads, and the cache."""
        room = cache.seen.shape[GROWING_AXIS] if self.fixed_shapes else 0
        while left := token_ids.shape[1]:
            # The first part is the short one, so that the last holds a whole draft.
            count = (left - 1) % TOKENS_A_READ + 1
            ids, token_ids = token_ids[:, :count], token_ids[:, count:]
            if room and count > 1:  # The next tokens overwrite this padding's slots.
                more = min(rounded_up(count), room - cache.slots) - count
                ids = np.pad(ids, [(0, 0), (0, more)], constant_values=NO_TOKEN)
            places = np.arange(count, dtype="int32")[None, -wanted:].repeat(len(ids), 0)
            inputs = (ids, places, np.array([[cache.slots]], "int32"), cache.count, cache.seen)
            tensors = (*cache.shared, *cache.settled, *cache.layers)
            logits, counts, seen, *layers = self._reader(ids, cache, room)(*inputs, *tensors)
            cache = cache._replace(
                slots=cache.slots + count, count=counts, seen=seen, layers=layers
            )
        return logits, cache

    def run(self, part: Callable[..., Any], state: State, *tensors: Tensor) -> Any:
        """A `Driver`'s `run`."""
        config, own = self._config, state[:-1]  # The cache is the last field.
        count, key = len(own), (part, config, self.fixed_shapes and tuple(state.token_ids.shape))

        def flat(numbers: Tensor, *inputs: Tensor) -> Any:
            return part(config.with_numbers(numbers), State(*inputs[:count]), *inputs[count:])

        flat.__name__ = part.__name__
        inputs = (self._numbers, *own, *tensors)
        specs = (_any_size(each) if n else "float32" for n, each in enumerate(inputs))
        return self._program(key, flat, specs)(*inputs)

    def rewind(self, cache: FlatCache, slots: Tensor) -> FlatCache:
        """A `Driver`'s `rewind`, for one row without padding."""

        def rewind(slots: Tensor, *tensors: Tensor) -> list[Tensor]:
            return [ops.reshape(slots, (1, 1)), *(each[:, :, :slots] for each in tensors)]

        tensors = (cache.seen, *cache.layers)
        program = self._program("rewind", rewind, [_any_size(slots), *self._specs(tensors, 1)])
        count, seen, *layers = program(slots, *tensors)
        return FlatCache(int(ops.convert_to_numpy(slots)), count, seen, layers)

    def fingerprint(self) -> Hashable:
        """It changes with any of the model's weights, and when it gets other ones."""
        weights = self._model.weights
        program = self._program("weights", functools.partial(_mixed_columns, weights), [])
        return tuple(map(id, weights)), ops.convert_to_numpy(program()).tobytes()

    def _reader(self, ids: np.ndarray, cache: FlatCache, room: int) -> Callable[..., Any]:
        # A program that knows that it gets one token of one row has far fewer ops.
        size = 1 if ids.shape == (1, 1) and not cache.shared else None
        key = ("read", size, bool(cache.shared), room and (room, *ids.shape))
        if key in self._compiled:
            return self._compiled[key]
        ids_spec, count_spec = (keras.InputSpec("int32", (size, n)) for n in (size, 1))
        specs: list[Input] = [ids_spec, ids_spec, "int32", count_spec]
        specs += [keras.InputSpec("bool", (size, 1, None)), *self._specs(cache.shared, 1)]
        specs += self._specs([*cache.settled, *cache.layers], size)
        return self._program(key, _reader(self._model, self._layout), specs, bool(cache.shared))

    def _specs(self, tensors: Sequence[Tensor], rows: int | None) -> list[keras.InputSpec]:
        specs = []
        for tensor in tensors:
            shape = [rows, *tensor.shape[1:]]
            if self.has_slots:
                shape[GROWING_AXIS] = None
            specs.append(keras.InputSpec(keras.backend.standardize_dtype(tensor.dtype), shape))
        return specs

    def _program(
        self,
        key: Hashable,
        function: Callable[..., Any],
        inputs: Iterable[Input],
        is_of_batch: bool = False,
    ) -> Callable[..., Any]:
        """`Programs` looks for new weights whenever it is asked, and once a call is enough.

        It outlives the call, so the function must not refer to that.
        """
        if key not in self._compiled:
            self._compiled[key] = self._programs.get(
                key, function, list(inputs), self.fixed_shapes, has_large_ops=is_of_batch
            )
        return self._compiled[key]


def _reader(model: LanguageModel, layout: dict[str, Any]) -> Callable[..., list[Tensor]]:
    """The model's step on flat tensors: one for each leaf of the layers' cache, or three pieces."""
    leaves = len(keras.tree.flatten(layout["layers"]))

    def read(
        ids: Tensor, places: Tensor, index: Tensor, count: Tensor, seen: Tensor, *tensors: Tensor
    ) -> list[Tensor]:
        pieces = len(tensors) // leaves
        flat = [Pieces(*tensors[n::leaves]) for n in range(leaves)] if pieces > 1 else list(tensors)
        cache = {"layers": keras.tree.pack_sequence_as(layout["layers"], flat), "count": count}
        cache |= {"seen": seen} if "seen" in layout else {}
        states, cache = read_padded(model, ids, cache, index[0, 0])
        states = ops.reshape(take_per_row(states, places), (-1, model.hidden_dim))
        logits = model.head.for_search(has_many_rows=False)(states)
        grown = keras.tree.flatten(cache["layers"])[pieces - 1 :: pieces]
        return [logits, cache["count"], cache.get("seen", seen), *grown]

    return read


def _mixed_columns(weights: Sequence[keras.Variable]) -> Tensor:
    """A sum of each weight's rows. Each row has another factor, so that their order counts too."""

    @functools.cache
    def factors(rows: int) -> Tensor:
        waves = ops.cos(ops.cast(indices(rows), "float32"))[None]
        return waves + ops.sign(waves)

    sums = []
    for weight in weights:
        *leading, last = weight.shape or (1,)
        rows = math.prod(leading) if last >= max(leading, default=0) else leading[0]
        matrix = ops.reshape(ops.cast(weight, "float32"), (rows, -1))
        sums.append(matrix if rows == 1 else matrix_product(factors(rows), matrix))
    return ops.concatenate(sums, axis=1)


def _any_size(tensor: Tensor) -> keras.InputSpec:
    """Only logits, the one matrix of floats, keep a size: that of the vocabulary."""
    dtype, rank = keras.backend.standardize_dtype(tensor.dtype), len(tensor.shape)
    is_logits = (dtype, rank) == ("float32", 2)
    return keras.InputSpec(dtype, (None, tensor.shape[1]) if is_logits else (None,) * rank)
