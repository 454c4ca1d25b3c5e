"""The options of a training run. The command line's flags and help are made from them."""

import dataclasses
from pathlib import Path
from typing import Literal

from keras_transformer.errors import (
    InputError,
    check_at_least,
    check_choice,
    check_number,
    check_positive,
)
from keras_transformer.files import local_path
from keras_transformer.options.groups import given
from keras_transformer.options.search import MAX_BEAMS

DEFAULT_TASK, USUAL_MAX_LENGTH = "translate", 256
_PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16", "bfloat16", "auto")
_WIDTHS = ("hidden_dim", "intermediate_dim", "num_heads", "key_dim", "value_dim", "lora_rank")
_PATHS = (
    *("output", "source", "target", "valid_source", "valid_target", "table", "valid_table"),
    *("tfds_data_dir", "tokenizer", "init_from", "text", "valid_text"),
)


def paths_of(value: tuple[Path, ...] | Path | None) -> tuple[Path, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Train a model, or resume a run. An option left at None follows the preset or the task."""

    output: Path
    """The training folder, which is also the model folder."""
    task: str | None = None
    """What to learn: translate, classify, tag, embed, generate or masked (BERT's own objective). By
    default init_from's, or translate."""
    problem_type: Literal["single_label", "multi_label", "regression"] | None = None
    """Whether a text to classify has one label, several or a score; by default as the data has."""

    # Text
    source: tuple[Path, ...] | Path | None = None
    """Source sentences, one a line, plain or .gz. Several files are several corpora."""
    target: tuple[Path, ...] | Path | None = None
    """Their translations, line for line."""
    valid_source: Path | None = None
    """Validation sentences, by which the best model is chosen."""
    valid_target: Path | None = None
    """Their translations."""
    text: tuple[Path, ...] | Path | None = None
    """To generate, or for masked: plain text, or .gz. Each file is a document, and a corpus."""
    valid_text: Path | None = None
    """Plain text for validation."""
    table: tuple[Path, ...] | Path | None = None
    """Corpora in one file each: TSV, CSV, Excel, JSON, Parquet, TMX, XLIFF, .po or CoNLL."""
    valid_table: Path | None = None
    """Validation examples in the same form."""
    validation_split: float | None = None
    """For an encoder without validation text: the share of each class's texts to hold out for it,
    or 0 for none. By default none of fewer than 200 texts, then 10%, and 4% of 10,000."""
    columns: tuple[str, ...] | None = None
    """By name or by number from 1: source and target (in TMX and XLIFF, languages); or text, any
    second text, and label; or words and tags; or anchor, positive, and any negatives or a score;
    or question and answer, or one of chats. By default those whose names are known, or the first of
    a table without names."""
    format: (
        Literal["tsv", "csv", "xlsx", "jsonl", "parquet", "tmx", "xliff", "po", "conll"] | None
    ) = None
    """The table's format, if its name does not tell."""
    header: bool | None = None
    """Whether the table's first row holds names. It is needed where that cannot be told."""
    delimiter: str | None = None
    """A table's separator, if it is no tab, or both comma and semicolon would fit."""
    quoted: bool | None = None
    """Whether a TSV's quotes wrap cells, as a spreadsheet's do, or are text."""
    sheet: str | None = None
    """The sheet of an Excel table that has several."""
    tfds: str | None = None
    """A TensorFlow Datasets name, such as wmt14_translate/de-en or multi30k."""
    languages: tuple[str, str] | None = None
    """That dataset's source and target language, such as: en de."""
    tfds_data_dir: Path | None = None
    """Where TensorFlow Datasets keeps its files."""
    weights: tuple[float, ...] | None = None
    """How often each corpus's pairs come in an epoch, in the order source, text, table, tfds."""
    encoding: str = "utf-8"
    """The encoding of all text files."""
    max_length: int | None = None
    """Longer pairs and chats are skipped, texts to classify or embed cut, and texts to tag read in
    windows. Plain text is packed into rows of this length. By default 256, and for chats 1024."""
    vocabulary_size: int | None = None
    """The size of the joint vocabulary. The preset's shrinks to fit a small corpus."""
    tokenizer: Path | None = None
    """Your own SentencePiece model, instead of a learned vocabulary."""
    reserved_tokens: tuple[str, ...] = ()
    """Marks such as <2de> that are each one piece of a learned vocabulary."""

    # Model
    preset: Literal["tiny", "tiny-post-norm", "small", "base", "big", "tiny-lm"] | None = None
    """The model's shape and its training recipe; by default tiny or, to generate, tiny-lm."""
    init_from: Path | None = None
    """Fine-tune this model folder: take its shape, weights and tokenizer, and a gentle recipe. For
    masked it may also be a checkpoint's name or folder."""
    lora_rank: int | None = None
    """With init_from: train only updates of this rank, which are merged into the stored model."""
    lora_alpha: float | None = None
    """LoRA's updates are scaled by this over the rank. By default it is the rank."""
    lora_targets: tuple[str, ...] | None = None
    """The projections that LoRA adapts, such as: query value. PEFT's names work too. By default
    all."""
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
    positions: Literal["sinusoidal", "learned", "rotary", "alibi", "bucketed", "none"] | None = None
    """How the model learns of word order; sinusoidal by default."""
    normalize_first: bool | None = None
    """True for pre-norm, False for the paper's post-norm."""
    activation: str | None = None
    """The Keras activation of the feed-forward networks, or gelu_tanh; relu by default."""
    gated: bool | None = None
    """True for gated feed-forward networks: SwiGLU with silu, GEGLU with gelu."""
    norm: Literal["layer", "rms"] | None = None
    """Layer normalisation, which is the default, or RMSNorm."""
    use_bias: bool | None = None
    """False for projections and norms without biases."""
    num_key_value_heads: int | None = None
    """Grouped-query attention: the heads share so many keys and values."""
    rotary_base: float | None = None
    """The base of the wavelengths of rotary positions; 10,000 by default."""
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
    """The most tokens on either side of one update, over all devices."""
    batch_size: int | None = None
    """To embed, instead of batch_tokens: the most pairs of one update, over all devices. They are
    each other's negatives. By default 32."""
    accumulation_steps: int = 1
    """Work through each update in so many parts, to save memory."""
    model_parallel: int | None = None
    """On JAX: split the weights and the optimizer over so many devices."""
    learning_rate: float | None = None
    """The highest learning rate."""
    warmup_steps: int | None = None
    """The step of the highest rate. With 0 the rate stays at its highest."""
    cooldown: float | None = None
    """The last share of the steps after warm-up, in which the rate falls linearly to 0."""
    weight_decay: float | None = None
    """Each step shrinks all trained weights by this share times the learning rate, as AdamW."""
    label_smoothing: float | None = None
    """The share of each target that is spread over the vocabulary."""
    class_weight: Literal["balanced"] | None = None
    """To classify or tag: weigh the loss so that each class counts alike, however rare it is."""
    consistency_weight: float | None = None
    """Above 0, run each batch twice and penalise the difference that dropout makes."""
    consistency_start: int | None = None
    """Save time by leaving that penalty out of so many first steps."""
    clip_norm: float | None = None
    """Scale the whole gradient down to at most this norm."""
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16", "bfloat16", "auto"] = "float32"
    """The dtype policy; auto is mixed_bfloat16 where that is faster. bfloat16 is for LoRA, whose
    frozen weights then take half the memory."""
    use_xla: bool | None = None
    """Compile with XLA; by default on GPUs only."""
    seed: int = 0
    """Fixes the initial weights, the order of the data and dropout."""

    # Checkpoints and the final model
    checkpoint_every: int | None = None
    """Steps between checkpoints. Each is validated."""
    average_last: int | None = None
    """Keep so many checkpoints. Their average becomes the model if it validates best."""
    validation_beams: int | None = None
    """The beams of the search by which checkpoints are ranked. 1 is greedy, and quickest."""
    patience: int | None = None
    """Stop after so many validations without a better score."""
    num_beams: int | None = None
    """The model's default number of beams."""
    length_penalty: float | None = None
    """The model's default exponent of the length penalty."""
    split_sentences: bool | None = None
    """Whether the model translates a line sentence by sentence; by default if the text allows."""
    protect: bool | None = None
    """Whether it keeps placeholders, tags, links and numbers; by default if the text does."""
    bleu_tokenizer: str | None = None
    """The sacreBLEU tokeniser of validation; by default the one for the target's language."""
    tensorboard: bool = True
    """Write TensorBoard logs."""

    def __post_init__(self) -> None:
        for name in _PATHS:
            value = getattr(self, name)
            if isinstance(value, tuple | list):
                paths = tuple(map(Path, value))
                object.__setattr__(self, name, paths if len(paths) > 1 else next(iter(paths), None))
            elif value is not None:
                object.__setattr__(self, name, Path(value))


def check_config(config: TrainingConfig) -> None:
    """Refuses what is wrong whichever task, parent and text a run has."""
    local_path(config.output)
    _check_sources(config)
    check_at_least(1, lora_rank=config.lora_rank)
    check_positive(lora_alpha=config.lora_alpha)
    check_number(1, below=1001, **given(config, ("num_layers", "num_decoder_layers")))
    check_number(1, below=2**17, **given(config, _WIDTHS))
    check_number(1, below=2**22, vocabulary_size=config.vocabulary_size)
    if config.steps is not None and config.epochs is not None:
        raise InputError("Give `steps` or `epochs`, not both.")
    check_choice("precision", config.precision, _PRECISIONS)
    check_at_least(1, steps=config.steps, epochs=config.epochs, patience=config.patience)
    check_at_least(
        1, accumulation_steps=config.accumulation_steps, average_last=config.average_last
    )
    check_at_least(
        1, checkpoint_every=config.checkpoint_every, vocabulary_size=config.vocabulary_size
    )
    check_at_least(2, **given(config, ("batch_tokens", "batch_size", "max_length")))
    check_at_least(0, warmup_steps=config.warmup_steps, consistency_start=config.consistency_start)
    check_number(0, below=2**32, seed=config.seed)
    check_number(0, below=1, **given(config, ("label_smoothing", "validation_split")))
    check_choice("class_weight", config.class_weight, ("balanced", None))
    check_number(0, consistency_weight=config.consistency_weight, weight_decay=config.weight_decay)
    check_positive(learning_rate=config.learning_rate, clip_norm=config.clip_norm)
    if config.cooldown != 1:
        check_number(0, below=1, cooldown=config.cooldown)
    check_number(1, below=MAX_BEAMS + 1, validation_beams=config.validation_beams)


def _check_sources(config: TrainingConfig) -> None:
    for first, second in (
        ("source", "target"),
        ("valid_source", "valid_target"),
        ("tfds", "languages"),
    ):
        if (getattr(config, first) is None) != (getattr(config, second) is None):
            raise InputError(f"`{first}` and `{second}` must be given together.")
    if len(paths_of(config.source)) != len(paths_of(config.target)):
        raise InputError("`source` and `target` must name equally many files.")
    count = sum(len(paths_of(a)) for a in (config.source, config.text, config.table)) + bool(
        config.tfds
    )
    if config.weights is not None:
        for weight in config.weights:
            check_positive(weights=weight)
        if len(config.weights) != count:
            raise InputError(f"`weights` needs a number for each of the {count} corpora.")
        if max(config.weights) > 1000 * min(config.weights):
            raise InputError("`weights` may differ at most 1,000-fold.")
    if config.reserved_tokens and (config.tokenizer or config.init_from):
        raise InputError(
            "`reserved_tokens` go into a new vocabulary, not `tokenizer` or `init_from`."
        )
    if config.lora_rank and not config.init_from:
        raise InputError("`lora_rank` needs a model to adapt: give `init_from`.")
    if not config.lora_rank and (named := given(config, ("lora_alpha", "lora_targets"))):
        raise InputError(f"`{next(iter(named))}` needs `lora_rank`.")
    if config.precision == "bfloat16" and not config.lora_rank:
        raise InputError(
            "`precision=bfloat16` needs `lora_rank`: weights of 16 bits would lose their updates. "
            "Use `precision=mixed_bfloat16`."
        )
    if config.valid_source and config.valid_table:
        raise InputError("Give `valid_source` and `valid_target`, or `valid_table`, not both.")
    if config.validation_split and (config.valid_source or config.valid_table or config.valid_text):
        raise InputError("Give validation text or `validation_split`, not both.")
    if config.tokenizer and config.init_from:
        raise InputError("`init_from` brings its own tokenizer: leave `tokenizer` out.")
