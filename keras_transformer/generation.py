"""Beam search over a `Transformer`, with a cache that is never reordered.

A sentence's beams sit side by side as query positions. They share one copy of the source's keys,
and one self-attention cache with a slot for each beam at each step. When beams swap or fork, only
`lineage` changes: a mask of the slots that make up each beam's history.
"""

from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend import Tensor, take_per_row
from keras_transformer.decoding.beam_search import run_beams
from keras_transformer.decoding.beam_update import BeamRules, first_beams
from keras_transformer.decoding.step import SearchResult
from keras_transformer.layers.projection import reverse_look_up
from keras_transformer.token_ids import PAD_ID, START_ID

MAX_EXTRA_TOKENS = 50  # How much longer than its source the paper lets a translation be


class _Cache(NamedTuple):
    layers: list[dict[str, Any]]
    lineage: Tensor  # (batch, beams, slots)
    source_mask: Tensor  # (batch, source length)


def search_translations(
    model: Any, source_ids: Tensor, rules: BeamRules, max_extra_tokens: int, fixed_shapes: bool
) -> SearchResult:
    """(batch, length) ids give (batch, beams, length + max_extra_tokens) ids, and scores."""
    batch, length = ops.shape(source_ids)
    count = rules.num_beams
    source_mask = ops.not_equal(source_ids, PAD_ID)
    source_lengths = ops.sum(ops.cast(source_mask, "int32"), axis=1)
    limits = ops.where(source_lengths > 0, source_lengths + max_extra_tokens, 0)
    max_length = length + max_extra_tokens
    if model.positions == "learned":
        limits = ops.minimum(limits, model.max_length)

    memory = model.encode(source_ids)
    slots = max_length * count if fixed_shapes else None
    cache = _Cache(
        [layer.init_cache(batch, slots, memory) for layer in model.decoder_layers],
        ops.zeros((batch, count, slots if fixed_shapes else 0), "bool"),
        source_mask,
    )
    write = cache.layers[0]["self_attention"].write
    to_logits = reverse_look_up(model.token_embedding)

    def step(token_ids: Tensor, cache: _Cache, position: Tensor) -> tuple[Tensor, _Cache]:
        own_slots = ops.tile(ops.eye(count, dtype="bool")[None], (ops.shape(token_ids)[0], 1, 1))
        lineage = write(cache.lineage, own_slots, position * count)
        x = model._embed(ops.reshape(token_ids, (-1, 1)), model.decoder_positions, position)
        x = ops.reshape(x, (-1, count, model.hidden_dim))
        layer_caches = []
        for layer, layer_cache in zip(model.decoder_layers, cache.layers, strict=True):
            x, layer_cache = layer.call_with_cache(
                x,
                layer_cache,
                position,
                encoder_padding_mask=cache.source_mask,
                decoder_attention_mask=lineage,
                _num_beams=count,
            )
            layer_caches.append(layer_cache)
        x = model.decoder_norm.call(x) if model.normalize_first else x
        logits = ops.cast(to_logits(ops.reshape(x, (-1, model.hidden_dim))), "float32")
        return logits, _Cache(layer_caches, lineage, cache.source_mask)

    def reorder(cache: _Cache, parents: Tensor) -> _Cache:
        return cache._replace(lineage=take_per_row(cache.lineage, parents))

    beams = first_beams(ops.full((batch,), START_ID, "int32"), limits, max_length, count)
    return run_beams(step, reorder, beams, cache, rules, resizable=not fixed_shapes)
