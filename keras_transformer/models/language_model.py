"""The decoder alone, as in GPT and LLaMA."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_transformer.backend import Tensor
from keras_transformer.decoding.rules import Rules
from keras_transformer.decoding.sampling import Sampler
from keras_transformer.layers.base import register
from keras_transformer.layers.masks import all_of
from keras_transformer.layers.options import LayerOptions
from keras_transformer.models.continuation import Continuation
from keras_transformer.models.decoding_step import decoding_step, empty_cache
from keras_transformer.models.options import OutputOptions, StackOptions
from keras_transformer.models.token_model import TokenModel
from keras_transformer.models.tokens import Tokens, named_inputs, read_tokens
from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.options import takes
from keras_transformer_runtime.search_options import SearchOptions


@register
class LanguageModel(TokenModel):
    """From (batch, length) ids to the float32 logits of each next token.

    Call it with the ids, or with a dictionary of "token_ids" and any of "padding_mask" (True at
    real tokens) and "position_ids", in which each 0 starts a packed sequence. The targets of
    `fit` are the ids one step on; padding and negative ones are not counted.

    >>> model = kt.LanguageModel(100, num_layers=1, hidden_dim=32, intermediate_dim=64)
    >>> tuple(model.generate(np.array([[5, 6, 7], [8, 0, 0]]), max_new_tokens=4).shape)
    (2, 4)
    """

    @takes(LayerOptions)
    @takes(OutputOptions)
    @takes(StackOptions)
    def __init__(
        self, vocabulary_size: int, *, end_token_id: int | None = None, **kwargs: Any
    ) -> None:
        """Makes the model and its weights.

        Args:
            vocabulary_size: The number of tokens.
            end_token_id: The token at which `generate` stops, if there is one.
        """
        super().__init__(vocabulary_size, **kwargs)
        self._check_ids(end_token_id=end_token_id)
        self.end_token_id = end_token_id
        self.build()

    def _add_sublayers(self) -> None:
        if self.attention_method:
            self.attention_method.require("causal")
        self._add_embedding(self.tie_embeddings)
        self._add_side("decoder", self.num_layers)
        self._add_dropout()
        self._add_head()
        self.decoder_stack = self._stack("decoder")
        self._continuation = Continuation(self, self.decoder_stack, self.head)

    def _final_states(self, inputs: Any, training: bool | None) -> Tensor:
        return self.decoder_stack(self._tokens(inputs), training)[0]

    def init_cache(self, batch_size: Any, max_length: Any = None) -> dict[str, Any]:
        """An empty cache for `call_with_cache`, with room for `max_length` tokens.

        Without `max_length` the cache grows at each step, which a compiled loop does not allow.
        """
        return empty_cache(self.decoder_stack, batch_size, max_length)

    def call_with_cache(
        self,
        token_ids: Tensor,
        cache: dict[str, Any],
        index: Any,
        padding_mask: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The logits of (batch, n) tokens from slot `index`, and the cache: a search's `step`."""
        states, cache = decoding_step(self.decoder_stack, token_ids, cache, index, padding_mask)
        return self.head.logits(states), cache

    @takes(SearchOptions, without=("target_prefix",))
    def generate(
        self,
        token_ids: Tensor,
        padding_mask: Tensor | None = None,
        *,
        max_new_tokens: int,
        end_token_id: int | None | str = "auto",
        num_beams: int = 1,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | keras.random.SeedGenerator | None = None,
        **options: Any,
    ) -> Tensor:
        """Continues (batch, length) prompts, padded on either side, in a compiled loop.

        Args:
            token_ids: The prompts.
            padding_mask: True at real tokens. By default, padding at either end is left out.
            max_new_tokens: The most tokens to add.
            end_token_id: The token that finishes a row: the model's, another one, or None.
            num_beams: Above 1, beam search.
            temperature: With this or either of the next two, tokens are drawn as by `sample`.
            top_k: Draw among so many likeliest tokens.
            top_p: Draw among the fewest tokens that hold this share of the probability.
            seed: Fixes the draws.

        Returns:
            (batch, max_new_tokens) new ids. After the end token comes padding or, in a model
            without a padding id, the end token again.
        """
        search = SearchOptions(num_beams=num_beams, max_new_tokens=max_new_tokens or 0, **options)
        sampler = None
        if (temperature, top_k, top_p) != (None, None, None):
            if num_beams > 1:
                raise InputError("Sampling follows one continuation: leave `num_beams` out.")
            sampler = Sampler(1.0 if temperature is None else temperature, top_k, top_p)
        end = self.end_token_id if isinstance(end_token_id, str) else end_token_id
        self._check_ids(end_token_id=end)
        rules = Rules(search, end, (end or 0) if self.pad_token_id is None else self.pad_token_id)
        return self._continuation.generate(token_ids, padding_mask, rules, sampler, seed)

    def _tokens(self, inputs: Any) -> Tokens:
        """The model may itself produce its padding id, so that counts only before the text."""
        inputs = named_inputs(inputs, self.input_names, ("padding_mask", "position_ids"))
        return read_tokens(inputs, "", self.pad_token_id, pads_lead_only=True)

    def _real_targets(self, inputs: Any, targets: Tensor) -> Tensor:
        has_ids = not isinstance(inputs, Mapping) or "token_ids" in inputs
        mask = self._tokens(inputs).mask if has_ids else None
        return all_of(super()._real_targets(inputs, targets), mask)
