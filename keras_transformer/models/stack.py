"""The two columns of the paper's Figure 1: embeddings, positions, N layers, and any final norm.

A stack is no Keras layer. The model owns the layers, since its attribute names key stored weights.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import keras
import numpy as np
from keras import ops

from keras_transformer.backend.basics import GROWING_AXIS, Index, Tensor
from keras_transformer.backend.tensors import indices
from keras_transformer.layers.attention.cache import FixedCache, GrowingCache, OpenCache
from keras_transformer.layers.decoder_layer import DecoderLayer
from keras_transformer.layers.encoder_layer import EncoderLayer, rows_at
from keras_transformer.layers.masks import all_of
from keras_transformer.layers.multi_head_attention import with_weights
from keras_transformer.layers.positional_encoding import (
    LearnedPositionalEncoding,
    PositionalEncoding,
    check_positions,
    positions_of,
)
from keras_transformer.layers.relative_positions import BucketedPositions
from keras_transformer.layers.residual import LayerNorm, ReplicaDropout
from keras_transformer.layers.shared_traces import shared_trace
from keras_transformer.models.embeddings import StackInput, positions_of_real, running_count

Embedder: TypeAlias = Callable[[StackInput], Tensor]  # It gives (batch, length, width).
Positions: TypeAlias = PositionalEncoding | LearnedPositionalEncoding | BucketedPositions | None
Cache: TypeAlias = dict[str, Any]
Layer = TypeVar("Layer", EncoderLayer, DecoderLayer)

NO_SOURCE = StackInput(None)


@dataclasses.dataclass
class Record:
    """What a stack computed on its way, for a caller who wants to look inside."""

    has_scores: bool = False
    norms_last_state: bool = True
    # These are the input of each layer, and then the stack's output.
    states: list[Tensor] = dataclasses.field(default_factory=list)
    scores: list[Any] = dataclasses.field(default_factory=list)  # Each layer's attention weights

    def stacked_scores(self, kind: str | None = None) -> Tensor:
        """(batch, layers, heads, queries, keys). A decoder's layers have them by `kind`."""
        return ops.stack([each[kind] if kind else each for each in self.scores], axis=1)


class Stack(Generic[Layer]):
    """What the encoder and the decoder do before and after their layers."""

    def __init__(
        self,
        embedder: Embedder,
        positions: Positions,
        embedding_norm: LayerNorm | None,
        dropout: ReplicaDropout,
        layers: list[Layer],
        norm: LayerNorm | None,
        position_bias: BucketedPositions | None = None,
    ) -> None:
        self.embedder = embedder
        if isinstance(positions, BucketedPositions):
            positions, position_bias = None, positions
        self.positions = positions
        self.position_bias = position_bias
        # Only learned positions have a limit.
        self.max_length: int | None = getattr(positions, "max_length", None)
        self.embedding_norm = embedding_norm
        self.dropout = dropout
        self.layers: list[Layer] = layers
        self.norm = norm

    def _run(
        self,
        tokens: StackInput,
        training: bool | None,
        record: Record | None,
        *memory: Tensor | None,
        last: dict[str, Any] | None = None,  # What the last layer takes in place of the usual
        **masks: Tensor | None,
    ) -> Tensor:
        x = self._embed(tokens, training)
        flags = {
            "training": training,
            "return_attention_scores": bool(record and record.has_scores),
        }
        for layer, positions in self._placed_layers(x, tokens):
            arguments = masks | positions | (last if last and layer is self.layers[-1] else {})
            outputs, weights = with_weights(shared_trace(layer)(x, *memory, **arguments, **flags))
            if record:
                record.states.append(x)
                record.scores.append(weights)
            x = outputs
        outputs = self._final_norm(x, training)
        if record:
            record.states.append(outputs if record.norms_last_state else x)
        return outputs

    def _embed(self, tokens: StackInput, training: bool | None) -> Tensor:
        x = self.embedder(tokens)
        if self.max_length and isinstance(x.shape[1], int) and not tokens.has_gaps:
            check_positions(x.shape[1], self.max_length, "inputs")  # XLA could not say so later.
        if self.positions:
            x = self.positions(x, position_ids=tokens.positions)
        if self.embedding_norm:
            x = self.embedding_norm(x, training=training)
        return self.dropout(x, training=training)

    def _placed_layers(
        self, x: Tensor, tokens: StackInput, key_positions: Tensor | None = None, beams: int = 1
    ) -> Iterator[tuple[Layer, dict[str, Any]]]:
        """Each layer, with the arguments that tell it of positions. Those are computed once."""
        # Exact attention depends on distances alone, so without gaps it can count the columns.
        given = tokens.positions if tokens.has_gaps or self.layers[0].attention_method else None
        places, bias = _columns(x) if given is None else given, None
        if self.position_bias:
            bias = self.position_bias(places, places if key_positions is None else key_positions)
        turns = places if beams == 1 else places[:, :1]  # Beams are all at one position.
        rotation_by = functools.cache(lambda rotary: rotary.rotation(turns, x.dtype))
        for layer in self.layers:
            rotary = layer.self_attention.rotary
            rotation = rotation_by(rotary) if rotary else None
            yield layer, {"position_ids": given, "attention_bias": bias, "rotation": rotation}

    def _final_norm(self, x: Tensor, training: bool | None) -> Tensor:
        return self.norm(x, training=training) if self.norm else x


class Encoder(Stack[EncoderLayer]):
    def __call__(
        self, source: StackInput, training: bool | None, record: Record | None = None
    ) -> Tensor:
        """The (batch, length, width) states."""
        packing = source.sharing_a_sequence(source)
        return self._run(source, training, record, padding_mask=source.mask, attention_mask=packing)

    def at(self, places: Tensor, source: StackInput, training: bool | None) -> Tensor:
        """The (batch, n, width) states of (batch, n) columns. The last layer computes no others."""
        if self.layers[-1].attention_method:
            return rows_at(self(source, training), places)

        def of_queries(values: Tensor | None) -> Tensor | None:  # One row may serve a whole batch.
            return None if values is None else rows_at(values + 0 * places[:, :1], places)

        queries = StackInput(None, sequences=of_queries(source.sequences))
        last = {"places": places, "attention_mask": queries.sharing_a_sequence(source)}
        if self.position_bias:
            keys = positions_of(source.ids, source.positions if source.has_gaps else None)
            last["attention_bias"] = self.position_bias(of_queries(keys), keys)
        masks = {"padding_mask": source.mask, "attention_mask": source.sharing_a_sequence(source)}
        return self._run(source, training, None, last=last, **masks)


class Decoder(Stack[DecoderLayer]):
    def __call__(
        self,
        target: StackInput,
        training: bool | None,
        memory: Tensor | None = None,
        source: StackInput = NO_SOURCE,
        record: Record | None = None,
    ) -> Tensor:
        """(batch, length, width) states. `memory` is the encoder's output for any `source`."""
        masks = {
            "decoder_padding_mask": target.mask,
            "encoder_padding_mask": source.mask,
            "decoder_attention_mask": target.sharing_a_sequence(target),
            "encoder_attention_mask": target.sharing_a_sequence(source),
        }
        return self._run(target, training, record, memory, **masks)

    def init_cache(
        self,
        batch_size: Index,
        max_length: Index | None,
        memory: Tensor | None = None,
        source_mask: Tensor | None = None,
        beams: int = 1,
    ) -> Cache:
        """An empty cache for `step`, with a slot for each of a row's beams at each position.

        "layers" has each layer's keys and values. "seen", (batch, beams, slots), is True at the
        slots that hold each beam's history. Without a source, prompts may be padded, so "count"
        has the number of real tokens in each row.
        """
        room = None if max_length is None else max_length * beams
        cache: Cache = {
            "layers": [each.init_cache(batch_size, room, memory) for each in self.layers]
        }
        if isinstance(cache["layers"][0]["self_attention"], FixedCache | GrowingCache):
            cache["seen"] = ops.zeros((batch_size, beams, 0 if room is None else room), "bool")
        if memory is None:
            cache["count"] = ops.zeros((batch_size, 1), "int32")
        return cache if source_mask is None else cache | {"source_mask": source_mask}

    def step(
        self, token_ids: Tensor, cache: Cache, index: Index, mask: Tensor | None = None
    ) -> tuple[Tensor, Cache]:
        """The decoding step: the (batch, n, width) states of n new tokens, and the new cache.

        They are a row's tokens from position `index` on or, with several beams, each beam's token
        at `index`. Padding, where the (batch, n) `mask` is False, takes a slot but no position.
        """
        cache, beams = dict(cache), cache["seen"].shape[1] if "seen" in cache else 1
        slot = index if beams == 1 else index * beams
        real = all_of(ops.ones_like(token_ids, "bool"), mask)

        # Each beam sees its history and its own new slot.
        seen = ops.logical_and(ops.expand_dims(real, 1), np.eye(beams, dtype=bool))
        if "seen" in cache:  # Performer has no slots, and is only told which new tokens are real.
            write = cache["layers"][0]["self_attention"].write
            seen = cache["seen"] = write(cache["seen"], seen, slot)

        if "count" in cache:
            counts = cache["count"] + running_count(real)
            positions, cache["count"] = ops.maximum(counts - 1, 0), counts[:, -1:]
            key_positions = positions_of_real(seen[:, 0]) if "seen" in cache else positions
        else:
            positions = indices(ops.shape(token_ids)[1])[None] // beams + ops.cast(index, "int32")
            key_positions = indices(ops.shape(seen)[GROWING_AXIS])[None] // beams

        new = StackInput(token_ids, positions=positions, has_gaps=True)
        x, updated = self._embed(new, False), []
        masks = {"decoder_attention_mask": seen, "encoder_padding_mask": cache.get("source_mask")}
        layers = self._placed_layers(x, new, key_positions, beams)
        for (layer, placed), own in zip(layers, cache["layers"], strict=True):
            opened = OpenCache(own["self_attention"], slot, token_ids, positions, key_positions)
            x = layer.call(x, own.get("cross_attention"), cache=opened, **masks, **placed)
            updated.append(own | {"self_attention": opened.state})
        return self._final_norm(x, False), cache | {"layers": updated}


def rewound(cache: Cache, slots: Index) -> Cache:
    """A language model's cache, as it was when it had so many slots."""
    growing = {name: cache[name] for name in ("layers", "seen")}
    kept = keras.tree.map_structure(lambda tensor: tensor[:, :, :slots], growing)
    return kept | {"count": ops.sum(ops.cast(kept["seen"], "int32"), axis=GROWING_AXIS)}


def _columns(x: Tensor) -> Tensor:
    """The positions 0, 1, 2, ... of (batch, length, width): one row for all, where possible."""
    if keras.backend.is_keras_tensor(x):  # Its length may be unknown.
        return ops.cumsum(ops.ones_like(x[:, :, 0], "int32"), axis=1) - 1
    return positions_of(x, None)
