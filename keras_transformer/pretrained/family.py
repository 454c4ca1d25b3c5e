"""What a family of models declares."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from keras_transformer.errors import InputError
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.models.transformer import Transformer
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.numbering import Numbering
from keras_transformer.pretrained.table import Stored, Table, inside, linear
from keras_transformer.tokenizers.tokenizer import Tokenizer

Model: TypeAlias = Transformer | EncoderModel | LanguageModel
OUTPUT_TABLE = "token_embedding.reverse_embeddings"
MASKED = "masked"  # The task of the head with which an encoder was pre-trained
PREPROCESSOR_KEY = "preprocessor_config"  # Under which a model's config keeps that file

_ACTIVATIONS = {name: name for name in ("relu", "gelu", "silu", "tanh", "sigmoid", "mish")}
_ACTIVATIONS |= {"swish": "silu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


class Config(dict[str, Any]):
    """A checkpoint's config.json."""

    def __missing__(self, name: str) -> Any:
        raise InputError(f"its config has no {name}")

    def require(self, **values: Any) -> None:
        """Refuses any other value. One that the config leaves out counts as the required one."""
        for name, value in values.items():
            if self.get(name, value) != value and (self[name] or value):
                raise self.inexpressible(name)

    def inexpressible(self, name: str) -> InputError:
        return InputError(f"our layers cannot express its {name} = {self[name]!r:.100}")

    def activation(self, name: str) -> str:
        if name not in _ACTIVATIONS:
            raise InputError(f"our layers cannot express its activation {name!r:.100}")
        return _ACTIVATIONS[name]

    def end_token_id(self) -> int | None:
        """The first, where a chat model lists several."""
        ids = self.get("eos_token_id")
        first = next(iter(ids), None) if isinstance(ids, list) else ids
        return first if first is not None and first < self["vocab_size"] else None


class Head(NamedTuple):
    """What a family puts on its encoder for one task."""

    class_name: str  # Theirs
    arguments: dict[str, Any]  # Of our model
    weights: Table


def masked_head(
    name: str, activation: str, hidden: str, norm: str, output: str, *biases: str
) -> Head:
    """BERT's head for pre-training, from their names of its three modules and of its last bias."""
    first, *others = (*biases, f"{output}.bias")
    table: Table = {
        "hidden_dense": linear(hidden),
        "hidden_norm": norm,
        "output_embedding": output,
        "output_bias.bias": Stored(first, aliases=tuple(others)),
    }
    return Head(f"{name}ForMaskedLM", {"head_activation": activation, "head_bias": True}, table)


@dataclasses.dataclass(frozen=True)
class Family:
    """How a checkpoint becomes one of our models, and how that model's weights go back.

    Attributes:
        model: Our class.
        class_name: Theirs.
        arguments: Our arguments, from the config.
        weights: The table of their bare model, from the config.
        prefix: What those names start with once the model has a head.
        renames: Patterns and replacements that make the table's names of any newer ones.
        adapter_renames: The other way, for an adapter, which names modules as they are in memory.
        logits: The table of what turns states into logits, beside their `lm_head`.
        heads: An encoder's heads for "classify", "tag" and "masked", from the config.
        unused: A pattern of their weights that change nothing in the outputs.
        positions_follow_padding: Whether their positions depend on the config's id of padding.
        has_preprocessor: Whether its inputs are no text, and have a preprocessor_config.json.
        numbering: A translator's SentencePiece models and ids, or None to use tokenizer.json.
        tokenizer_files: The other way: their files, from the tokenizer that we made of those.
    """

    model: type[Model]
    class_name: str
    arguments: Callable[[Config], dict[str, Any]]
    weights: Callable[[Config], Table]
    prefix: str = ""
    renames: Sequence[tuple[str, str]] = ()
    adapter_renames: Sequence[tuple[str, str]] = ()
    logits: Table = dataclasses.field(default_factory=dict)
    heads: Callable[[Config], Mapping[str, Head]] = lambda config: {}
    unused: str = ""
    positions_follow_padding: bool = False
    has_preprocessor: bool = False
    numbering: Callable[[Checkpoint], Numbering | None] = lambda checkpoint: None
    tokenizer_files: Callable[[Tokenizer], dict[str, Any]] | None = None  # Bytes, or JSON

    def table(self, config: Config) -> Table:
        """All weights of our model, under the names that they have in a model with a head."""
        bare = inside("", self.prefix, self.weights(config))
        return {**bare, OUTPUT_TABLE: linear("lm_head.weight"), **self.logits}
