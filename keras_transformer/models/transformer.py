"""The encoder-decoder model: Figure 1 of the paper."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras import ops

from keras_transformer.backend import BACKEND, Tensor
from keras_transformer.backend.compiling import no_gradients
from keras_transformer.decoding.rules import Rules
from keras_transformer.decoding.step import SearchResult
from keras_transformer.layers.base import register
from keras_transformer.layers.masks import all_of, padding_mask_of
from keras_transformer.layers.options import LayerOptions
from keras_transformer.models.decoding_step import decoding_step, empty_cache
from keras_transformer.models.options import OutputOptions, StackOptions
from keras_transformer.models.presets import preset_named
from keras_transformer.models.token_model import TokenModel
from keras_transformer.models.tokens import Tokens, named_inputs, read_tokens
from keras_transformer.models.translation_search import search_translations
from keras_transformer_runtime.errors import InputError, check_at_least
from keras_transformer_runtime.options import takes
from keras_transformer_runtime.search_options import MAX_EXTRA_TOKENS, SearchOptions

_OPTIONAL_INPUTS = tuple(
    f"{side}_{name}" for side in ("encoder", "decoder") for name in ("padding_mask", "position_ids")
)


@register
class Transformer(TokenModel):
    """The Transformer of "Attention Is All You Need". The defaults are its base model.

    Call it with `{"encoder_token_ids": (batch, source length), "decoder_token_ids": (batch,
    length)}`. It returns float32 logits, (batch, length, vocabulary_size). Either side may also
    have a `_padding_mask`, True at real tokens, and `_position_ids`, in which each 0 starts
    another packed sequence.

    >>> model = kt.Transformer.from_preset("tiny", vocabulary_size=100)
    >>> ids = np.array([[5, 6, 3]])
    >>> tuple(model({"encoder_token_ids": ids, "decoder_token_ids": ids}).shape)
    (1, 3, 100)
    """

    input_names = ("encoder_token_ids", "decoder_token_ids")

    @takes(LayerOptions)
    @takes(OutputOptions)
    @takes(StackOptions)
    def __init__(
        self,
        vocabulary_size: int,
        *,
        num_decoder_layers: int | None = None,
        start_token_id: int = 2,
        end_token_id: int = 3,
        **kwargs: Any,
    ) -> None:
        """Makes the model and its weights. An `attention_method` applies to the encoder.

        Args:
            vocabulary_size: The number of tokens, shared by source, target and output.
            num_decoder_layers: The depth of the decoder, if not `num_layers`.
            start_token_id: The decoder's first input.
            end_token_id: The last token of a source and of a translation.
        """
        super().__init__(vocabulary_size, **kwargs)
        check_at_least(1, num_decoder_layers=num_decoder_layers)
        self._check_ids(start_token_id=start_token_id, end_token_id=end_token_id)
        self.num_decoder_layers = num_decoder_layers or self.num_layers
        self.start_token_id = start_token_id
        self.end_token_id = end_token_id
        self.build()

    @classmethod
    def from_preset(cls, name: str, vocabulary_size: int, **overrides: Any) -> "Transformer":
        """An untrained model in a preset's shape, with any argument changed."""
        return cls(vocabulary_size, recipe=name, **preset_named(name).model | overrides)

    def _add_sublayers(self) -> None:
        self._add_embedding(self.tie_embeddings)
        self._add_side("encoder", self.num_layers)
        memory_shape = (None, None, self.hidden_dim)
        self._add_side("decoder", self.num_decoder_layers, memory_shape, attention_method=None)
        self._add_dropout()
        self._add_head()
        self.encoder_stack, self.decoder_stack = self._stack("encoder"), self._stack("decoder")

    def _final_states(self, inputs: Any, training: bool | None) -> Tensor:
        source, target = self._both_sides(inputs)
        memory, _ = self.encoder_stack(source, training)
        return self.decoder_stack(target, training, memory, source)[0]

    def encode(
        self,
        encoder_token_ids: Tensor,
        encoder_padding_mask: Tensor | None = None,
        *,
        training: bool | None = None,
    ) -> Tensor:
        """(batch, source length) ids -> (batch, source length, hidden_dim)."""
        return self.encoder_stack(self._source(encoder_token_ids, encoder_padding_mask), training)[
            0
        ]

    def decode(
        self,
        decoder_token_ids: Tensor,
        encoder_sequence: Tensor,
        encoder_padding_mask: Tensor | None = None,
        *,
        training: bool | None = None,
    ) -> Tensor:
        """Logits for (batch, length) ids, given `encode`'s result and where the source is real."""
        target = self._target({"decoder_token_ids": decoder_token_ids})
        source = Tokens(None, encoder_padding_mask, None)
        return self.head.logits(self.decoder_stack(target, training, encoder_sequence, source)[0])

    def attention_scores(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """(batch, layers, heads, queries, keys) weights under "encoder", "decoder" and "cross".

        An encoder with an `attention_method` has none.
        """
        source, target = self._both_sides(inputs)
        has_weights = not self.attention_method
        memory, encoder = self.encoder_stack(source, False, return_scores=has_weights)
        _, decoder = self.decoder_stack(target, False, memory, source, return_scores=True)
        return ({"encoder": ops.stack(encoder, axis=1)} if has_weights else {}) | {
            "decoder": ops.stack([layer["self_attention"] for layer in decoder], axis=1),
            "cross": ops.stack([layer["cross_attention"] for layer in decoder], axis=1),
        }

    def init_cache(
        self,
        encoder_token_ids: Tensor,
        max_length: Any = None,
        encoder_padding_mask: Tensor | None = None,
    ) -> dict[str, Any]:
        """Encodes (batch, source length) ids, with room to decode `max_length` tokens.

        Without `max_length` the cache grows at each step, which a compiled loop does not allow.
        """
        source = self._source(encoder_token_ids, encoder_padding_mask)
        memory, _ = self.encoder_stack(source, False)
        return empty_cache(
            self.decoder_stack, ops.shape(memory)[0], max_length, memory, source.mask
        )

    def call_with_cache(
        self, token_ids: Tensor, cache: dict[str, Any], index: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """The logits of (batch, n) tokens from slot `index`, and the cache: a search's `step`."""
        states, cache = decoding_step(self.decoder_stack, token_ids, cache, index)
        return self.head.logits(states), cache

    def generate(self, encoder_token_ids: Tensor, **options: Any) -> Tensor:
        """The best translation that `search` finds: (batch, length) ids, end token, padding."""
        return self.search(encoder_token_ids, **options).token_ids[:, 0]

    @takes(SearchOptions, without=("target_prefix",))
    def search(
        self,
        encoder_token_ids: Tensor,
        *,
        encoder_padding_mask: Tensor | None = None,
        prefix_token_ids: Tensor | None = None,
        max_extra_tokens: int = MAX_EXTRA_TOKENS,
        suppressed_token_ids: Sequence[int] = (),
        fixed_shapes: bool = BACKEND == "jax",
        **options: Any,
    ) -> SearchResult:
        """Beam search. One beam is greedy search.

        Args:
            encoder_token_ids: (batch, source length).
            encoder_padding_mask: The same shape, True at real tokens; by default from the ids.
            prefix_token_ids: (batch, length) ids that each output starts with, then padding.
            max_extra_tokens: How much longer than source and prefix a translation may be.
            suppressed_token_ids: Tokens never to produce, beside padding and the start token.
            fixed_shapes: Keep every shape constant, which is slower on a CPU but what XLA needs.

        Returns:
            `token_ids` (batch, num_beams, length), best first, and `scores` (batch, num_beams).
        """
        check_at_least(1, max_extra_tokens=max_extra_tokens)
        search = SearchOptions(**options)
        no_text = {self.pad_token_id, self.start_token_id} - {self.end_token_id, None}
        rules = Rules(
            search,
            self.end_token_id,
            self.end_token_id if self.pad_token_id is None else self.pad_token_id,
            (*no_text, *suppressed_token_ids),
            min_tokens=1,
            force_end=search.max_new_tokens is None,
        )
        source = self._source(encoder_token_ids, encoder_padding_mask)
        with no_gradients():
            return search_translations(
                self.encoder_stack,
                self.decoder_stack,
                self.head,
                self.start_token_id,
                source,
                prefix_token_ids,
                rules,
                max_extra_tokens,
                fixed_shapes,
            )

    def _both_sides(self, inputs: Any) -> tuple[Tokens, Tokens]:
        inputs = named_inputs(inputs, self.input_names, _OPTIONAL_INPUTS)
        source, target = read_tokens(inputs, "encoder_", self.pad_token_id), self._target(inputs)
        if (source.sequences is None) != (target.sequences is None):
            raise InputError(
                "Give `position_ids` for both sides, so that packed sequences pair up."
            )
        return source, target

    def _source(self, token_ids: Tensor, mask: Tensor | None) -> Tokens:
        inputs = {"encoder_token_ids": token_ids, "encoder_padding_mask": mask}
        return read_tokens(inputs, "encoder_", self.pad_token_id)

    def _target(self, inputs: Mapping) -> Tokens:
        """Where padding doubles as the start token, the causal mask alone hides later padding."""
        pad_id = None if self.pad_token_id == self.start_token_id else self.pad_token_id
        return read_tokens(inputs, "decoder_", pad_id)

    def _real_targets(self, inputs: Any, targets: Tensor) -> Tensor:
        mask = inputs.get("decoder_padding_mask") if isinstance(inputs, Mapping) else None
        given = padding_mask_of(targets, decoder_padding_mask=mask)
        return all_of(super()._real_targets(inputs, targets), given)
