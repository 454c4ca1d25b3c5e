"""Beam search over a `Transformer`, with a cache that is never reordered.

A sentence's beams sit side by side as query positions. They share one copy of the source's keys,
and one self-attention cache with a slot for each beam at each step. When beams swap or fork, only
`lineage` changes: a mask of the slots that make up each beam's history.
"""

from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend import GROWING_AXIS, Tensor
from keras_transformer.backend.tensors import indices, take_per_row
from keras_transformer.decoding.beam_search import run_beams
from keras_transformer.decoding.beam_update import first_beams
from keras_transformer.decoding.rules import NO_TOKEN, Rules
from keras_transformer.decoding.step import SearchResult
from keras_transformer.models.output_head import OutputHead
from keras_transformer.models.stack import Stack
from keras_transformer.models.tokens import Tokens, id_matrix


class _Cache(NamedTuple):
    layers: list[dict[str, Any]]
    lineage: Tensor  # (batch, beams, slots)
    source_mask: Tensor  # (batch, source length)


def search_translations(
    encoder: Stack,
    decoder: Stack,
    head: OutputHead,
    start_token_id: int,
    source: Tokens,
    prefix_ids: Tensor | None,
    rules: Rules,
    max_extra_tokens: int,
    fixed_shapes: bool,
) -> SearchResult:
    """(batch, beams, length) ids and their scores."""
    (batch, length), count = ops.shape(source.ids), rules.options.num_beams
    everywhere = ops.ones_like(source.ids, "bool")
    source_mask = everywhere if source.mask is None else ops.logical_and(everywhere, source.mask)
    limits, max_length = _count(source_mask) + max_extra_tokens, length + max_extra_tokens
    given = {}
    if prefix_ids is not None:
        prefix_ids = id_matrix("prefix_token_ids", prefix_ids) + 0 * source.ids[:, :1]
        is_forced = ops.not_equal(prefix_ids, rules.pad_token_id)
        given["prefix"] = ops.where(is_forced, prefix_ids, NO_TOKEN)
        limits, max_length = limits + _count(is_forced), max_length + ops.shape(prefix_ids)[1]
    if rules.options.max_new_tokens:
        max_length = rules.options.max_new_tokens
        limits = ops.full_like(limits, max_length)
    if decoder.max_length:
        limits = ops.minimum(limits, decoder.max_length)
    limits = ops.where(ops.any(source_mask, axis=1), limits, 0)

    slots = max_length * count if fixed_shapes else None
    cache = _Cache(
        decoder.init_caches(batch, slots, encoder(source, False)[0]),
        ops.zeros((batch, count, slots if fixed_shapes else 0), "bool"),
        source_mask,
    )
    write, to_logits = cache.layers[0]["self_attention"].write, head.for_loop()

    def step(token_ids: Tensor, cache: _Cache, position: Tensor) -> tuple[Tensor, _Cache]:
        own_slots = ops.tile(ops.eye(count, dtype="bool")[None], (ops.shape(token_ids)[0], 1, 1))
        lineage = write(cache.lineage, own_slots, position * count)
        slot_positions = indices(ops.shape(lineage)[GROWING_AXIS])[None] // count
        positions = (ops.zeros((1, count), "int32") + position, slot_positions)
        states, layers = decoder.step(
            token_ids, cache.layers, position * count, lineage, positions, cache.source_mask
        )
        logits = to_logits(ops.reshape(states, (-1, states.shape[-1])))
        return logits, _Cache(layers, lineage, cache.source_mask)

    def reorder(cache: _Cache, parents: Tensor) -> _Cache:
        return cache._replace(lineage=take_per_row(cache.lineage, parents))

    start_ids = ops.full((batch,), start_token_id, "int32")
    beams = first_beams(start_ids, limits, max_length, given, rules)
    return run_beams(
        step, reorder, beams, cache, rules, cache_grows=not fixed_shapes, drop_finished=True
    )


def _count(mask: Tensor) -> Tensor:
    return ops.sum(ops.cast(mask, "int32"), axis=1)
