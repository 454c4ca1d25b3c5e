"""The Transformer of "Attention Is All You Need" as Keras 3 layers, from text to a served model.

Each name is imported on first use. So the layers need nothing but Keras, a CTranslate2 export runs
without Keras, and `tune_for_cpu` can come before TensorFlow loads.
"""

import importlib
from typing import TYPE_CHECKING

import wrapt

if TYPE_CHECKING:
    from keras_transformer import callbacks as callbacks
    from keras_transformer.data.masked_tokens import mask_tokens as mask_tokens
    from keras_transformer.decoding.beam_search import beam_search as beam_search
    from keras_transformer.decoding.sampling import greedy_search as greedy_search, sample as sample
    from keras_transformer.errors import InputError as InputError, TrainingError as TrainingError
    from keras_transformer.export.ctranslate2 import export_ctranslate2 as export_ctranslate2
    from keras_transformer.export.saved_model import export_saved_model as export_saved_model
    from keras_transformer.export.transformers import export_transformers as export_transformers
    from keras_transformer.layers import attention as attention
    from keras_transformer.layers.attention.attention import (
        scaled_dot_product_attention as scaled_dot_product_attention,
    )
    from keras_transformer.layers.decoder_layer import DecoderLayer as DecoderLayer
    from keras_transformer.layers.encoder_layer import EncoderLayer as EncoderLayer
    from keras_transformer.layers.feed_forward import FeedForward as FeedForward
    from keras_transformer.layers.multi_head_attention import (
        MultiHeadAttention as MultiHeadAttention,
    )
    from keras_transformer.layers.positional_encoding import (
        LearnedPositionalEncoding as LearnedPositionalEncoding,
        PositionalEncoding as PositionalEncoding,
    )
    from keras_transformer.layers.rotary_scaling import RotaryScaling as RotaryScaling
    from keras_transformer.layers.speech_embedding import SpeechEmbedding as SpeechEmbedding
    from keras_transformer.machine import tune_for_cpu as tune_for_cpu
    from keras_transformer.models.classifiers import (
        SequenceClassifier as SequenceClassifier,
        TokenClassifier as TokenClassifier,
    )
    from keras_transformer.models.embedding_model import EmbeddingModel as EmbeddingModel
    from keras_transformer.models.encoder_model import EncoderModel as EncoderModel
    from keras_transformer.models.image_encoder import ImageEncoder as ImageEncoder
    from keras_transformer.models.language_model import LanguageModel as LanguageModel
    from keras_transformer.models.masked_language_model import (
        MaskedLanguageModel as MaskedLanguageModel,
    )
    from keras_transformer.models.sharding import model_parallel as model_parallel
    from keras_transformer.models.transformer import Transformer as Transformer
    from keras_transformer.optimization.loss import TokenCrossEntropy as TokenCrossEntropy
    from keras_transformer.optimization.schedule import TransformerSchedule as TransformerSchedule
    from keras_transformer.options.training import TrainingConfig as TrainingConfig
    from keras_transformer.pretrained.heads import from_pretrained as from_pretrained
    from keras_transformer.pretrained.peft_files import (
        load_adapter as load_adapter,
        save_adapter as save_adapter,
    )
    from keras_transformer.tasks.classify.classifier import Classifier as Classifier
    from keras_transformer.tasks.corpus import Corpus as Corpus
    from keras_transformer.tasks.embed.embedder import Embedder as Embedder
    from keras_transformer.tasks.encoder.plots import plot_confusion as plot_confusion
    from keras_transformer.tasks.generate.generator import Generator as Generator
    from keras_transformer.tasks.masked.masked_encoder import MaskedEncoder as MaskedEncoder
    from keras_transformer.tasks.tag.tagger import Tagger as Tagger
    from keras_transformer.tasks.task import load as load
    from keras_transformer.tasks.translate.data import translation_dataset as translation_dataset
    from keras_transformer.tasks.translate.plots import plot_attention as plot_attention
    from keras_transformer.tasks.translate.translator import Translator as Translator
    from keras_transformer.tokenizers.tokenizer import Tokenizer as Tokenizer
    from keras_transformer.tokenizers.tokenizer_layer import TokenizerLayer as TokenizerLayer
    from keras_transformer.training.run import train as train

__version__ = "0.1.0"

# Those with classes that a `.keras` file may hold, and their public names
_KERAS_MODULES = {
    "decoding.beam_search": ["beam_search"],
    "decoding.sampling": ["greedy_search", "sample"],
    "layers.attention.attention": ["scaled_dot_product_attention"],
    "layers.decoder_layer": ["DecoderLayer"],
    "layers.encoder_layer": ["EncoderLayer"],
    "layers.feed_forward": ["FeedForward"],
    "layers.multi_head_attention": ["MultiHeadAttention"],
    "layers.positional_encoding": ["LearnedPositionalEncoding", "PositionalEncoding"],
    "layers.rotary_scaling": ["RotaryScaling"],
    "layers.speech_embedding": ["SpeechEmbedding"],
    "models.classifiers": ["SequenceClassifier", "TokenClassifier"],
    "models.embedding_model": ["EmbeddingModel"],
    "models.encoder_model": ["EncoderModel"],
    "models.image_encoder": ["ImageEncoder"],
    "models.language_model": ["LanguageModel"],
    "models.masked_language_model": ["MaskedLanguageModel"],
    "models.sharding": ["model_parallel"],
    "models.transformer": ["Transformer"],
    "optimization.loss": ["TokenCrossEntropy"],
    "optimization.schedule": ["TransformerSchedule"],
    "tokenizers.tokenizer_layer": ["TokenizerLayer"],
}
_OTHER_MODULES = {
    "tasks.corpus": ["Corpus"],
    "data.masked_tokens": ["mask_tokens"],
    "errors": ["InputError", "TrainingError"],
    "export.ctranslate2": ["export_ctranslate2"],
    "export.saved_model": ["export_saved_model"],
    "export.transformers": ["export_transformers"],
    "machine": ["tune_for_cpu"],
    "options.training": ["TrainingConfig"],
    "pretrained.heads": ["from_pretrained"],
    "pretrained.peft_files": ["load_adapter", "save_adapter"],
    "tasks.classify.classifier": ["Classifier"],
    "tasks.embed.embedder": ["Embedder"],
    "tasks.generate.generator": ["Generator"],
    "tasks.masked.masked_encoder": ["MaskedEncoder"],
    "tasks.encoder.plots": ["plot_confusion"],
    "tasks.translate.plots": ["plot_attention"],
    "tasks.task": ["load"],
    "tasks.tag.tagger": ["Tagger"],
    "tasks.translate.data": ["translation_dataset"],
    "tasks.translate.translator": ["Translator"],
    "tokenizers.tokenizer": ["Tokenizer"],
    "training.run": ["train"],
}
_NAMESPACES = {"attention": "layers.attention", "callbacks": "callbacks"}
_MODULE_OF = _NAMESPACES | {
    name: module for module, names in (_KERAS_MODULES | _OTHER_MODULES).items() for name in names
}

__all__ = sorted(_MODULE_OF)


@wrapt.when_imported("keras")
def _register_with_keras(keras: object) -> None:
    """Keras loads only the classes that it has been told of, so they come as soon as it does.

    That must not happen halfway through one of their modules, so their packages import Keras first.
    """
    for module in _KERAS_MODULES:
        importlib.import_module(f"{__name__}.{module}")


if not TYPE_CHECKING:  # A type checker that saw this would accept any name, however misspelled.

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
        return module if name in _NAMESPACES else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
