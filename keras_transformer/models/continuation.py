"""A language model's compiled search, over prompts of different lengths."""

import dataclasses
import functools
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.checks import check_at_most
from keras_transformer.backend.compiling import Programs
from keras_transformer.backend.hardware import prefers_xla
from keras_transformer.backend.tensors import stable_argsort, take_per_row
from keras_transformer.decoding.beam_search import search_with_rows
from keras_transformer.decoding.rules import NO_TOKEN, Rules
from keras_transformer.decoding.sampling import Sampler, draw, follow, likeliest
from keras_transformer.decoding.step import Start
from keras_transformer.layers.learned_positional_encoding import check_positions
from keras_transformer.layers.masks import padding_mask_of
from keras_transformer.models.decoding_step import decoding_step, empty_cache
from keras_transformer.models.output_head import OutputHead
from keras_transformer.models.stack import Stack
from keras_transformer.models.tokens import id_matrix


class Continuation:
    def __init__(self, model: keras.Model, stack: Stack, head: OutputHead) -> None:
        self._stack, self._head, self._pad_id = stack, head, model.pad_token_id
        self._programs = Programs(model)

    def generate(
        self,
        token_ids: Tensor,
        mask: Tensor | None,
        rules: Rules,
        sampler: Sampler | None,
        seed: Any,
    ) -> Tensor:
        token_ids = id_matrix("token_ids", token_ids)
        real = self._real_tokens(token_ids, mask)
        lengths, count = ops.sum(ops.cast(real, "int32"), axis=1), rules.options.max_new_tokens
        assert count
        empty = ops.sum(ops.cast(ops.equal(lengths, 0), "int32"))
        check_at_most(empty, 0, "Each row of `token_ids` needs a real token. Rows without one: ")
        if self._stack.max_length:
            needed = ops.max(lengths, initial=0) + count - 1
            check_positions(needed, self._stack.max_length, "token_ids` and `max_new_tokens")

        # The draws' shape carries the length in, so that TensorFlow traces once for all lengths.
        batch = ops.shape(token_ids)[0]
        draws = draw(count, batch, seed) if sampler else ops.zeros((count, batch), "float32")
        options = dataclasses.replace(rules.options, max_new_tokens=None)
        rules, xla = dataclasses.replace(rules, options=options), prefers_xla()
        search = functools.partial(self._search, rules=rules, sampler=sampler, xla=xla)
        program = self._programs.get((rules, sampler), search, ("int32", "float32"), xla)
        return program(ops.where(real, token_ids, NO_TOKEN), draws)

    def _real_tokens(self, token_ids: Tensor, mask: Tensor | None) -> Tensor:
        everywhere = ops.ones_like(token_ids, "bool")
        if mask is not None:
            return ops.logical_and(everywhere, padding_mask_of(token_ids, padding_mask=mask))
        if self._pad_id is None:
            return everywhere
        is_text = ops.cast(ops.not_equal(token_ids, self._pad_id), "int32")
        so_far = ops.cumsum(is_text, axis=1)
        return ops.logical_and(so_far > 0, so_far - is_text < so_far[:, -1:])

    def _search(
        self, prompt: Tensor, draws: Tensor, rules: Rules, sampler: Sampler | None, xla: bool
    ) -> Tensor:
        # One more column of padding, so that there is always something to read before the loop.
        prompt = _padded_on_the_left(ops.pad(prompt, [(0, 0), (1, 0)], constant_values=NO_TOKEN))
        (batch, length), count = ops.shape(prompt), ops.shape(draws)[0]
        cache = empty_cache(self._stack, batch, length + count if xla else None)
        before = prompt[:, :-1]
        _, cache = decoding_step(self._stack, ops.maximum(before, 0), cache, 0, before > NO_TOKEN)
        to_logits = self._head.for_loop()

        def step(token_ids: Tensor, cache: Any, index: Tensor) -> tuple[Tensor, Any]:
            states, cache = decoding_step(self._stack, token_ids, cache, index)
            return ops.expand_dims(to_logits(states[:, 0]), 1), cache

        start = Start(step, prompt[:, -1], cache, length - 1, {"prompt": prompt}, count, not xla)
        if rules.options.num_beams > 1:
            return search_with_rows(start, rules).token_ids[:, 0]
        return follow(start, rules, sampler.choosing_by(draws) if sampler else likeliest).token_ids


def _padded_on_the_left(prompt: Tensor) -> Tensor:
    return take_per_row(prompt, stable_argsort(ops.cast(prompt > NO_TOKEN, "int32")))
