"""The options of a training run. The command line's flags and help are made from them."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from keras_transformer.errors import (
    InputError,
    check_at_least,
    check_choice,
    check_number,
    check_positive,
)
from keras_transformer.presets import Recipe, preset_named
from keras_transformer.translator import check_search

DEFAULT_PRESET = "tiny"
PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")
_MODEL_OPTIONS = (
    *("num_layers", "num_decoder_layers", "num_heads", "hidden_dim", "intermediate_dim"),
    *("key_dim", "value_dim", "positions", "normalize_first", "activation"),
    *("attention_block_size", "attention_window"),
)
DROPOUT_OPTIONS = ("dropout", "attention_dropout", "activation_dropout")
_PATHS = (
    *("output", "source", "target", "valid_source", "valid_target", "table", "valid_table"),
    *("tfds_data_dir", "tokenizer", "init_from"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Train a translation model, or resume a run. An option left at None follows the preset."""

    output: Path
    """The training folder, which is also the model folder."""

    # Text
    source: Path | None = None
    """Source sentences, one a line, plain or .gz."""
    target: Path | None = None
    """Their translations, line for line."""
    valid_source: Path | None = None
    """Validation sentences, by which the best model is chosen."""
    valid_target: Path | None = None
    """Their translations."""
    table: Path | None = None
    """Instead of two files: a TSV, CSV or JSON Lines file, plain or .gz."""
    valid_table: Path | None = None
    """Validation pairs in the same form."""
    columns: tuple[str, str] = ("1", "2")
    """The table's source and target column, by name or by number from 1."""
    format: Literal["tsv", "csv", "jsonl"] | None = None
    """The table's format, if its name does not tell."""
    header: bool | None = None
    """Whether the table's first row holds names, when columns are chosen by number."""
    delimiter: str | None = None
    """A CSV's separator, if both comma and semicolon would fit."""
    quoted: bool | None = None
    """Whether a TSV's quotes wrap cells, as a spreadsheet's do, or are text."""
    tfds: str | None = None
    """Instead of files: a TensorFlow Datasets name, such as wmt14_translate/de-en or multi30k."""
    languages: tuple[str, str] | None = None
    """That dataset's source and target language, such as: en de."""
    tfds_data_dir: Path | None = None
    """Where TensorFlow Datasets keeps its files."""
    encoding: str = "utf-8"
    """The encoding of all text files."""
    max_length: int = 256
    """Training pairs with more tokens on either side are skipped."""
    vocabulary_size: int | None = None
    """The size of the joint vocabulary. The preset's shrinks to fit a small corpus."""
    tokenizer: Path | None = None
    """Your own SentencePiece model, instead of a learned vocabulary."""

    # Model
    preset: Literal["tiny", "base", "big"] | None = None
    """The model's shape and its training recipe; tiny by default."""
    init_from: Path | None = None
    """Fine-tune this model folder: take its shape, weights, tokenizer and preset."""
    num_layers: int | None = None
    """The depth of encoder and decoder."""
    num_decoder_layers: int | None = None
    """Another depth for the decoder."""
    num_heads: int | None = None
    """The number of attention heads."""
    hidden_dim: int | None = None
    """The model's width."""
    intermediate_dim: int | None = None
    """The inner width of the feed-forward networks."""
    key_dim: int | None = None
    """The size of a head's queries and keys; width / heads by default."""
    value_dim: int | None = None
    """The size of a head's values; width / heads by default."""
    positions: Literal["sinusoidal", "learned", "rotary", "alibi", "none"] | None = None
    """How the model learns of word order; sinusoidal by default."""
    normalize_first: bool | None = None
    """True for pre-norm, False for the paper's post-norm."""
    activation: str | None = None
    """The Keras activation of the feed-forward networks; relu by default."""
    attention_block_size: int | None = None
    """Attend in tiles of this size, with memory linear in the length."""
    attention_window: int | None = None
    """Self-attention reaches only tokens fewer than this many positions away."""
    dropout: float | None = None
    """The dropout rate of embeddings and sublayer outputs."""
    attention_dropout: float | None = None
    """The dropout rate of attention weights."""
    activation_dropout: float | None = None
    """The dropout rate inside the feed-forward networks."""

    # Optimisation
    steps: int | None = None
    """The number of updates."""
    epochs: int | None = None
    """Instead of steps: the number of passes over the corpus."""
    batch_tokens: int | None = None
    """The most tokens on either side of one update, over all devices, padding included."""
    accumulation_steps: int = 1
    """Work through each update in so many parts, to save memory."""
    learning_rate: float | None = None
    """The highest learning rate."""
    warmup_steps: int | None = None
    """The step of the highest rate. With 0 the rate stays at its highest."""
    cooldown: float | None = None
    """The last share of the steps after warm-up, in which the rate falls linearly to 0."""
    label_smoothing: float | None = None
    """The share of each target that is spread over the vocabulary."""
    consistency_weight: float | None = None
    """Above 0, run each batch twice and penalise the difference that dropout makes."""
    consistency_start: int | None = None
    """Save time by leaving that penalty out of so many first steps."""
    clip_norm: float | None = None
    """Scale the whole gradient down to at most this norm."""
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] = "float32"
    """The dtype policy to train with. Stored weights are float32."""
    use_xla: bool | None = None
    """Compile with XLA; by default on GPUs only."""
    seed: int = 0
    """Fixes the initial weights, the order of the data and dropout."""

    # Checkpoints and the final model
    checkpoint_every: int | None = None
    """Steps between checkpoints. Each is validated."""
    average_last: int | None = None
    """Keep so many checkpoints. Their average becomes the model if it validates best."""
    patience: int | None = None
    """Stop after so many validations without a better score."""
    num_beams: int | None = None
    """The model's default number of beams."""
    length_penalty: float | None = None
    """The model's default exponent of the length penalty."""
    tensorboard: bool = True
    """Write TensorBoard logs."""

    def __post_init__(self) -> None:
        for name in _PATHS:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, Path(getattr(self, name)))

    def _check(self) -> None:
        self._check_sources()
        if self.steps is not None and self.epochs is not None:
            raise InputError("Give --steps or --epochs, not both.")
        check_choice("precision", self.precision, PRECISIONS)
        check_at_least(1, steps=self.steps, epochs=self.epochs, patience=self.patience)
        check_at_least(
            1, accumulation_steps=self.accumulation_steps, average_last=self.average_last
        )
        check_at_least(
            1, checkpoint_every=self.checkpoint_every, vocabulary_size=self.vocabulary_size
        )
        check_at_least(2, batch_tokens=self.batch_tokens, max_length=self.max_length)
        check_at_least(0, warmup_steps=self.warmup_steps, consistency_start=self.consistency_start)
        check_number(0, below=2**32, seed=self.seed)
        check_number(0, below=1, label_smoothing=self.label_smoothing)
        check_number(0, consistency_weight=self.consistency_weight)
        check_positive(learning_rate=self.learning_rate, clip_norm=self.clip_norm)
        if self.cooldown != 1:
            check_number(0, below=1, cooldown=self.cooldown)
        recipe = self._recipe()
        check_search(recipe.num_beams, recipe.length_penalty)
        if self.consistency_start and not recipe.consistency_weight:
            raise InputError("--consistency-start needs a --consistency-weight above 0.")

    def _check_sources(self) -> None:
        for first, second in (
            ("source", "target"),
            ("valid_source", "valid_target"),
            ("tfds", "languages"),
        ):
            if (getattr(self, first) is None) != (getattr(self, second) is None):
                raise InputError(f"{flag(first)} and {flag(second)} must be given together.")
        if sum(each is not None for each in (self.source, self.table, self.tfds)) != 1:
            raise InputError("Give the text in one way: --source and --target, --table, or --tfds.")
        if self.valid_source and self.valid_table:
            raise InputError("Give --valid-source and --valid-target, or --valid-table, not both.")
        if self.patience and not (self.valid_source or self.valid_table or self.tfds):
            raise InputError("--patience needs validation text.")
        if self.tokenizer and self.init_from:
            raise InputError("--init-from brings its own tokenizer: leave --tokenizer out.")

    def _given(self, names: Any) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _recipe(self) -> Recipe:
        given = self._given(field.name for field in dataclasses.fields(Recipe))
        if self.consistency_weight is not None:  # The preset's start could lie beyond this run.
            given.setdefault("consistency_start", 0)
        return dataclasses.replace(preset_named(self.preset or DEFAULT_PRESET).recipe, **given)

    def _model_overrides(self) -> dict[str, Any]:
        overrides = self._given((*_MODEL_OPTIONS, *DROPOUT_OPTIONS))
        return overrides | ({"positions": None} if self.positions == "none" else {})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
