"""A language model's compiled search, over prompts of different lengths."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from keras import ops

from keras_transformer.backend.basics import Index, Tensor
from keras_transformer.backend.checks import check_at_most
from keras_transformer.backend.compiling import Programs, rounded_up, rows_of
from keras_transformer.backend.hardware import decodes_under_xla, is_out_of_memory
from keras_transformer.backend.loops import while_loop
from keras_transformer.backend.tensors import stable_argsort, take_per_row
from keras_transformer.decoding.beam_search import search_with_rows
from keras_transformer.decoding.config import NO_TOKEN, DecodingConfig, check_input_length
from keras_transformer.decoding.loop import decoding_loop
from keras_transformer.decoding.sampling import seeds_of
from keras_transformer.decoding.step import SearchResult, Start, Step, without_nan
from keras_transformer.errors import InputError
from keras_transformer.layers.attention.performer import Performer
from keras_transformer.layers.masks import all_of
from keras_transformer.layers.positional_encoding import check_positions
from keras_transformer.layers.projection import reshape_rows
from keras_transformer.models.embeddings import running_count
from keras_transformer.models.stack import Cache

if TYPE_CHECKING:
    from keras_transformer.models.language_model import LanguageModel

TOKENS_A_READ = 512  # Of a prompt. Reading it in parts keeps attention's scores small.

# Like `Decoder.step`: from (batch, n) ids, a cache and an index to their states and the new cache
Read: TypeAlias = Callable[[Tensor, Cache, Index], tuple[Tensor, Cache]]


def continue_prompts(
    model: "LanguageModel",
    programs: Programs,
    token_ids: Tensor,
    mask: Tensor | None,
    config: DecodingConfig,
    seed: Any,
) -> Tensor:
    """The (batch, max_new_tokens) ids that follow (batch, length) prompts."""
    if not isinstance(model.attention_method, Performer):  # It alone reads a prompt linearly.
        check_input_length("token_ids", token_ids)
    real, count = _real_tokens(token_ids, mask, model.pad_token_id), config.max_new_tokens
    lengths = ops.sum(ops.cast(real, "int32"), axis=1)
    empty = ops.sum(ops.cast(ops.equal(lengths, 0), "int32"))
    check_at_most(empty, 0, "Each row of `token_ids` needs a real token. Rows without one: ")
    if limit := model.decoder_stack.max_length:
        needed = ops.max(lengths, initial=0) + count - 1
        check_positions(needed, limit, "token_ids` and `max_new_tokens")

    xla, width = decodes_under_xla(model), token_ids.shape[1]
    shape, numbers = config.without_numbers(xla)
    # At least one column of padding, so that there is always something to read before the loop.
    padding = rounded_up(width + 1) - width if xla and width else 1
    prompt = ops.where(real, token_ids, NO_TOKEN)
    prompt = ops.pad(prompt, [(0, 0), (padding, 0)], constant_values=NO_TOKEN)
    seeds = seeds_of(ops.shape(prompt)[0], 0 if config.temperature is None else seed)

    prompts = rows_of(prompt)
    key = (shape, tuple(prompt.shape) if xla else prompts.shape)  # XLA's programs count too.

    def search(prompt: Tensor, numbers: Tensor, seeds: Tensor) -> SearchResult:
        return search_prompts(model, shape.with_numbers(numbers), xla, prompt, seeds[0])

    program = programs.get(key, search, (prompts, "float32", "int32"), xla)
    try:
        return without_nan(program(prompt, numbers, seeds[None])).token_ids[:, :count]
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"Memory ran out for `token_ids` of shape {tuple(token_ids.shape)}. Give fewer or "
            "shorter prompts at a time, or lower `max_new_tokens` or `num_beams`."
        ) from None


def search_prompts(
    model: "LanguageModel", config: DecodingConfig, xla: bool, prompt: Tensor, seeds: Tensor
) -> SearchResult:
    """The whole search as one graph. NO_TOKEN pads the (batch, length) `prompt`."""
    decoder, read = model.decoder_stack, functools.partial(read_padded, model)
    step = step_of(model, decoder.step, has_many_rows=prompt.shape[0] != 1)
    # With all padding moved to the left, each row's last token is in the last column.
    prompt = take_per_row(prompt, stable_argsort(ops.cast(prompt > NO_TOKEN, "int32")))
    (batch, length), before = ops.shape(prompt), prompt[:, :-1]
    cache = decoder.init_cache(batch, length + config.length if xla else None)
    cache = read(before, cache, 0)[1] if xla else read_in_parts(read, before, cache, 0)
    start = Start(step, prompt[:, -1], cache, length - 1, {"prompt": prompt}, cache_grows=not xla)
    if config.num_beams == 1:
        return decoding_loop(start, config, seeds)
    token_ids, scores = search_with_rows(start, config)
    return SearchResult(token_ids[:, 0], scores[:, 0])


def step_of(model: "LanguageModel", read: Read, has_many_rows: bool) -> Step:
    """A search's step, which turns the states that `read` gives into logits."""
    to_logits = model.head.for_search(has_many_rows=has_many_rows)

    def step(token_ids: Tensor, cache: Cache, index: Index) -> tuple[Tensor, Cache]:
        states, cache = read(token_ids, cache, index)
        logits = to_logits(ops.reshape(states, (-1, model.hidden_dim)))
        return reshape_rows(logits, states, 1, (model.vocabulary_size,)), cache

    return step


def read_in_parts(read: Read, token_ids: Tensor, cache: Cache, index: Index) -> Cache:
    """A growing cache of `index` slots, once it has also read these (batch, n) ids."""

    def read_part(state: tuple[Tensor, Cache]) -> tuple[Tensor, Cache]:
        count, cache = state
        part = token_ids[:, count : count + TOKENS_A_READ]
        return count + TOKENS_A_READ, read(part, cache, index + count)[1]

    length = ops.shape(token_ids)[1]
    return while_loop(lambda now: now[0] < length, read_part, (0, cache), resizable=True)[1]


def read_padded(
    model: "LanguageModel", token_ids: Tensor, cache: Cache, index: Index
) -> tuple[Tensor, Cache]:
    """`Decoder.step` on (batch, n) ids that NO_TOKEN pads."""
    return model.decoder_stack.step(ops.maximum(token_ids, 0), cache, index, token_ids > NO_TOKEN)


def _real_tokens(token_ids: Tensor, mask: Tensor | None, pad_id: int | None) -> Tensor:
    """Without a mask, all from a row's first token that is not `pad_id` to its last."""
    if mask is not None or pad_id is None:
        return all_of(ops.ones_like(token_ids, "bool"), mask)
    is_text = ops.not_equal(token_ids, pad_id)
    so_far = running_count(is_text)
    return ops.logical_and(so_far > 0, ops.logical_or(is_text, so_far < so_far[:, -1:]))
