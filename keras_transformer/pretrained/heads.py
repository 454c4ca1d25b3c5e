"""`from_pretrained`, and a checkpoint's encoder with a task's head: its own, or a new one."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_transformer.errors import InputError, check_choice, check_number
from keras_transformer.files import PathLike
from keras_transformer.models.classifiers import LabelModel, SequenceClassifier, TokenClassifier
from keras_transformer.models.embedding_model import EmbeddingModel
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.headed_model import HeadedModel
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.models.transformer import Transformer
from keras_transformer.pretrained.catalog import family_of
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.conversion import fill, head_layers
from keras_transformer.pretrained.family import MASKED, Config, Head, Model
from keras_transformer.pretrained.loading import TASK_HEAD, load_model
from keras_transformer.pretrained.masked_head import load_masked
from keras_transformer.pretrained.sentence_transformers import (
    MODULES_FILE,
    TextSettings,
    cross_encoder_of,
    modules_of,
)
from keras_transformer.pretrained.table import Table, linear, look_up

CLASSIFIERS: dict[str, type[LabelModel]] = {"classify": SequenceClassifier, "tag": TokenClassifier}
PROBLEM_TYPES = {  # Ours, by theirs
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}
_TASKS = {  # By the end of the name of their class
    "SequenceClassification": "classify",
    "ImageClassification": "classify",
    "TokenClassification": "tag",
    "MultipleChoice": "choose among answers",
    "QuestionAnswering": "answer questions",
}


class Loaded(NamedTuple):
    model: HeadedModel
    texts: TextSettings


def from_pretrained(
    name_or_folder: PathLike,
    *,
    revision: str | None = None,
    task: str | None = None,
    labels: int | Sequence[str] | None = None,
    **overrides: Any,
) -> Model | HeadedModel:
    """A checkpoint of Hugging Face Transformers as a Keras model of our layers.

    T5, BART and their relatives give a `Transformer`, BERT and its relatives an `EncoderModel`, and
    GPT-2, LLaMA, Mistral and Qwen a `LanguageModel`. ViT gives a `SequenceClassifier` of images, or
    an `ImageEncoder` if it has no classes. Whisper gives a `Transformer` of log-mel frames. A ViT
    scales pixels from 0 to 255 as its checkpoint says.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder of `save_pretrained`. It may
            be one of PEFT's LoRA adapters, which is merged in.
        revision: A branch, tag or commit on the Hub.
        task: Gives an encoder its head: "classify" for a `SequenceClassifier`, "tag" for a
            `TokenClassifier`, "embed" for an `EmbeddingModel`, or "masked" for a
            `MaskedLanguageModel` with the head of its pre-training.
        labels: Their names or their number, for a new head. By default it is to "classify".
        **overrides: Arguments of the bare model that change no weight, such as `dropout`.
            The weights are float32, unless `dtype` is another, such as "bfloat16".
    """
    checkpoint = Checkpoint(name_or_folder, revision)
    classifies_images = checkpoint.config.get("model_type") == "vit" and (
        own_task(checkpoint) == "classify"
    )
    if task or labels is not None or classifies_images:
        return load_for_task(checkpoint, task or "classify", labels, overrides=overrides).model
    return load_model(checkpoint, overrides)


def own_task(checkpoint: Checkpoint) -> str:
    """What a checkpoint was made for. An encoder with no head that we know is to "embed"."""
    with checkpoint.refusing():
        family = family_of(Config(checkpoint.config))
    usual = {Transformer: "translate", LanguageModel: "generate"}.get(family.model)
    stated = _stated_task(checkpoint.config)
    return stated if stated in CLASSIFIERS else usual or "embed"


def task_to_import(checkpoint: Checkpoint, has_labels: bool) -> str:
    """For a user who names none. A model that was tuned for a job that we lack is not guessed."""
    task, stated = own_task(checkpoint), _stated_task(checkpoint.config)
    if task == "embed" and has_labels:
        return "classify"
    if stated not in (None, *CLASSIFIERS) and not checkpoint.find(MODULES_FILE):
        raise checkpoint.refusal(
            f"it is made to {stated}, which is no task of ours. To use it without that head, say "
            f"what for, as with `task={task}`"
        )
    return task


def load_for_task(
    checkpoint: Checkpoint,
    task: str,
    labels: int | Sequence[str] | None = None,
    problem_type: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Loaded:
    """Builds an encoder with a head, and fills both in.

    Args:
        checkpoint: Its config is checked before any weight is fetched.
        task: "classify", "tag", "embed" or "masked".
        labels: With these the head's last layer is new, as is any other that the checkpoint lacks.
        problem_type: As for `SequenceClassifier`, in place of the checkpoint's.
        overrides: Arguments of the encoder, which win over the config's.
    """
    check_choice("task", task, (*CLASSIFIERS, *_WITHOUT_LABELS))
    if task in CLASSIFIERS:
        return _load_labeller(checkpoint, task, labels, problem_type, overrides or {})
    if labels is not None or problem_type:
        raise InputError(f"A model of `task={task}` has no `labels`.")
    return _WITHOUT_LABELS[task](checkpoint, overrides or {})


def _load_labeller(
    checkpoint: Checkpoint,
    task: str,
    labels: int | Sequence[str] | None,
    problem_type: str | None,
    overrides: Mapping[str, Any],
) -> Loaded:
    config, heads = Config(checkpoint.config), _heads_to(task, checkpoint)
    head, is_new, texts = heads[task], labels is not None, TextSettings()
    if labels is None:
        _check_has_head(checkpoint, task, head)
        with checkpoint.refusing():
            labels, stated = _labels_in(config), _problem_in(config, task)
        if task == "classify":
            texts, scoring = cross_encoder_of(checkpoint)
            # Plain logits say nothing of several labels, since that is their default there.
            stated = stated if scoring == "regression" and len(labels) > 1 else scoring or stated
        problem_type = problem_type or stated
    expected = TASK_HEAD if is_new else "|".join(_patterns_of(checkpoint, head.weights))
    encoder = load_model(checkpoint, overrides, expected)
    assert isinstance(encoder, EncoderModel)
    model = new_head(encoder, task, labels, problem_type)
    layers = {
        path: layer
        for path, layer in head_layers(model).items()
        if not is_new or (path != "output_dense" and _is_stored(checkpoint, head.weights, path))
    }
    fill(layers, head.weights, checkpoint)
    return Loaded(model, texts)


def new_head(
    encoder: EncoderModel, task: str, labels: int | Sequence[str], problem_type: str | None = None
) -> LabelModel:
    """An untrained head. On an imported encoder it is that family's, so that it can go back."""
    config, arguments = Config(encoder.checkpoint_config or {}), {}
    if head := config and family_of(config).heads(config).get(task):
        arguments = dict(head.arguments)
    if task == "classify":
        arguments["problem_type"] = problem_type
    else:
        check_choice("problem_type", problem_type, (None, "single_label"))
    return CLASSIFIERS[task](encoder, labels, **arguments)


def label_config(model: LabelModel, config: Config) -> dict[str, Any]:
    """The entries of their config that name the model's labels and its kind of problem."""
    entries: dict[str, Any] = {
        "id2label": dict(enumerate(model.labels)),
        "label2id": {name: number for number, name in enumerate(model.labels)},
    }
    # Their pipeline puts a single logit through a sigmoid unless the config says "regression".
    is_unstated = _stated_task(config) == "classify" and not config.get("problem_type")
    is_unchanged = model.problem_type == "regression" and model.labels == _labels_in(config)
    if not (is_unstated and is_unchanged and len(model.labels) == 1):
        theirs = {ours: name for name, ours in PROBLEM_TYPES.items()}
        entries["problem_type"] = theirs[model.problem_type]
    return entries


def _load_embedder(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Loaded:
    _heads_to("embed", checkpoint)
    modules = modules_of(checkpoint)
    encoder = load_model(checkpoint, overrides)
    assert isinstance(encoder, EncoderModel)
    with checkpoint.refusing():
        model = EmbeddingModel(encoder, **modules.arguments)
    for dense, folder in zip(model.dense_layers, modules.folders, strict=True):
        checkpoint.open_module(folder)
        fill({"dense": dense}, {"dense": linear(f"{folder}/linear")}, checkpoint)
    return Loaded(model, modules.texts)


def _load_masked(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Loaded:
    return Loaded(load_masked(checkpoint, overrides), TextSettings())


_WITHOUT_LABELS = {"embed": _load_embedder, MASKED: _load_masked}


def _heads_to(task: str, checkpoint: Checkpoint) -> Mapping[str, Head]:
    """Those of its family, which is refused if it cannot do the task. Any encoder can embed."""
    config = Config(checkpoint.config)
    with checkpoint.refusing():
        if not (heads := family_of(config).heads(config)) or task not in (*heads, "embed"):
            raise InputError(f"a model of the family {config['model_type']} cannot {task} here")
    return heads


def _stated_task(config: Mapping[str, Any]) -> str | None:
    names = str(config.get("architectures"))
    return next((task for end, task in _TASKS.items() if end in names), None)


def _check_has_head(checkpoint: Checkpoint, task: str, head: Head) -> None:
    """The heads of different tasks can have the same weights, so the config's word comes first."""
    if _stated_task(checkpoint.config) in (task, None):
        checkpoint.open_weights(family_of(Config(checkpoint.config)).prefix)
        if _is_stored(checkpoint, head.weights, "output_dense"):
            return
    raise InputError(
        f"{checkpoint.name} has no trained head to {task} with. Its own task is to "
        f"{own_task(checkpoint)}. For a new head, which you must then train, give `labels`."
    )


def _is_stored(checkpoint: Checkpoint, table: Table, layer: str) -> bool:
    stored = look_up(table, f"{layer}.kernel")
    return bool(stored and stored.name and checkpoint.has(stored.name))


def _patterns_of(checkpoint: Checkpoint, table: Table) -> list[str]:
    found = (look_up(table, f"{layer}.{kind}") for layer in table for kind in ("kernel", "bias"))
    return [re.escape(checkpoint.short_name(each.name)) for each in found if each and each.name]


def _labels_in(config: Config) -> list[str]:
    names = {int(number): name for number, name in (config.get("id2label") or {}).items()}
    count = config.get("num_labels") or len(names) or 2
    check_number(1, below=10**6, num_labels=count)
    if count != len(names):
        return [f"LABEL_{number}" for number in range(count)]
    if sorted(names) != list(range(count)):
        raise InputError("the ids in its id2label do not count up from 0")
    return [names[number] for number in range(count)]


def _problem_in(config: Config, task: str) -> str | None:
    stated = config.get("problem_type") if task == "classify" else None
    if stated and stated not in PROBLEM_TYPES:
        raise config.inexpressible("problem_type")
    return PROBLEM_TYPES[stated] if stated else None
