"""Generating with a Keras model. Python drives the steps, so that it can stream and chat."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.data.preprocessor import Preprocessor, Row
from keras_transformer.data.shapes import BatchShape
from keras_transformer.decoding.config import DecodingConfig
from keras_transformer.decoding.step import SearchResult, without_nan
from keras_transformer.errors import InputError
from keras_transformer.models.embeddings import StackInput
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.optimization.loss import smoothed_cross_entropy
from keras_transformer.options.generation import GenerationOptions
from keras_transformer.tasks.generate.beginnings import Beginnings
from keras_transformer.tasks.generate.completion import Completion
from keras_transformer.tasks.generate.groups import LEAST_SAVING
from keras_transformer.tasks.generate.programs import StepPrograms
from keras_transformer.tasks.generate.scheduler import Scheduler
from keras_transformer.tasks.keras_engine import KerasEngine, Runner
from keras_transformer.tokenizers.vocabulary import Vocabulary

_SCORED_AT_ONCE = 1024  # In tokens
COLDEST = 1e-6  # Below this temperature, float32 overflows.


def is_exact(model: LanguageModel) -> bool:
    """Whether its text is the same however many tokens a step reads. Fewer bits round too much."""
    is_quantized = any(
        keras.backend.is_int_dtype(each) for each in {a.dtype for a in model.weights}
    )
    return model.compute_dtype not in ("bfloat16", "float16") and not is_quantized


def decoding_config(
    options: GenerationOptions, end_token_ids: Sequence[int], model: LanguageModel
) -> DecodingConfig:
    """It has no `max_new_tokens`, since each row has a limit of its own."""
    may_draft = options.draft == "prompt" or is_exact(model)
    config = DecodingConfig(
        repetition_penalty=options.repetition_penalty,
        no_repeat_ngram_size=options.no_repeat_ngram_size,
        end_token_id=next(iter(end_token_ids), None),
        other_end_ids=tuple(end_token_ids[1:]),
        drafts=options.draft != "none" and may_draft,
    )
    if not options.temperature:
        return config
    top_p = None if options.top_p == 1 else options.top_p
    return config.sampling(max(options.temperature, COLDEST), options.top_k or None, top_p)


class KerasGenerator(KerasEngine[LanguageModel]):
    model_type = LanguageModel

    def __init__(self, model: LanguageModel, tokenizer: Vocabulary) -> None:
        super().__init__(model, tokenizer)
        if tokenizer.vocabulary_size > model.vocabulary_size:
            raise InputError(
                f"`tokenizer` has {tokenizer.vocabulary_size} pieces, "
                f"but `model` has a vocabulary of {model.vocabulary_size}."
            )
        self._runner = Runner(model, model.decoder_stack.max_length)
        self._beginnings = Beginnings()

    def losses(self, rows: list[Row], preprocessor: Preprocessor) -> list[float]:
        """For each row, the sum in nats over the tokens that count."""

        def losses(token_ids: Tensor, targets: Tensor) -> Tensor:
            logits = self.model.head.logits(self.model.decoder_stack(StackInput(token_ids), False))
            each = smoothed_cross_entropy(logits, ops.maximum(targets, 0), 0.0)
            return ops.sum(ops.where(targets < 0, 0.0, each), axis=1)

        program = self._runner.program("losses", losses, ("int32", "int32"))

        def of_batch(indices: np.ndarray, shape: BatchShape) -> np.ndarray:
            return program(*preprocessor.batch([rows[index] for index in indices], shape))

        found = self._runner.map_rows(of_batch, [len(ids) - 1 for ids, _ in rows], _SCORED_AT_ONCE)
        without_nan(SearchResult(None, ops.convert_to_tensor(np.array(found))))
        return found

    def complete(self, completions: list[Completion], options: GenerationOptions) -> Iterator[None]:
        """Adds tokens until each is done, and yields after each step."""
        config = decoding_config(options, (), self.model)
        programs = StepPrograms(self.model, self._runner.programs, config)
        beginnings = self._beginnings_for(completions, programs)
        return Scheduler(programs, beginnings).steps(completions)

    def _beginnings_for(self, completions: list[Completion], programs: StepPrograms) -> Beginnings:
        """Those of earlier calls, if the weights are the same, and else an empty store.

        Nothing in Keras announces that weights have changed, and to look costs about a step.
        """
        in_chat = completions[0].memory is not None
        is_long = sum(len(each.prompt) for each in completions) >= LEAST_SAVING
        if not programs.has_slots or not (in_chat or is_long):
            return Beginnings()
        if not is_exact(self.model):  # An earlier call would then change the text.
            return Beginnings(programs.fingerprint() if in_chat else None)
        kept, weights = self._beginnings, programs.fingerprint()
        if kept.weights != weights:
            kept = self._beginnings = Beginnings(weights)
        return kept
