"""A decoder's step with a row for each sequence, and the cache that it keeps."""

from typing import Any

from keras import ops

from keras_transformer.backend import GROWING_AXIS, Tensor
from keras_transformer.layers.attention.cache import FixedCache, GrowingCache
from keras_transformer.layers.masks import padding_mask_of
from keras_transformer.models.stack import Stack
from keras_transformer.models.tokens import id_matrix, positions_of_real


def empty_cache(
    stack: Stack,
    batch_size: Any,
    max_length: Any,
    memory: Tensor | None = None,
    source_mask: Tensor | None = None,
) -> dict[str, Any]:
    layers = stack.init_caches(batch_size, max_length, memory)
    cache = {"layers": layers, "count": ops.zeros((batch_size, 1), "int32")}  # Of real tokens
    if isinstance(own := layers[0]["self_attention"], FixedCache | GrowingCache):
        cache["real"] = ops.zeros((batch_size, 1, ops.shape(own.key)[GROWING_AXIS]), "bool")
    return cache if source_mask is None else cache | {"source_mask": source_mask}


def decoding_step(
    stack: Stack, token_ids: Tensor, cache: dict[str, Any], index: Any, mask: Tensor | None = None
) -> tuple[Tensor, dict[str, Any]]:
    """The (batch, n, width) states of new tokens. Padding takes a slot, but no position."""
    token_ids = id_matrix("token_ids", token_ids)
    real = ops.ones_like(token_ids, "bool")
    real = real if mask is None else ops.logical_and(real, padding_mask_of(real, padding_mask=mask))
    counts = cache["count"] + ops.cumsum(ops.cast(real, "int32"), axis=1)
    positions = key_positions = ops.maximum(counts - 1, 0)
    visible, changes = ops.expand_dims(real, 1), {"count": counts[:, -1:]}
    if "real" in cache:  # A method with a state of its own has no slots.
        write = cache["layers"][0]["self_attention"].write
        visible = changes["real"] = write(cache["real"], visible, index)
        key_positions = positions_of_real(visible[:, 0])
    states, changes["layers"] = stack.step(
        token_ids,
        cache["layers"],
        index,
        visible,
        (positions, key_positions),
        cache.get("source_mask"),
    )
    return states, cache | changes
