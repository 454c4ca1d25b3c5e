"""Where every default of a run comes from. Nothing here writes a file or allocates a weight.

Each option has the last of these values: the preset's, that of the gentle recipe for a trained
parent, the task's, and the user's.
"""

import concurrent.futures
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras

from keras_transformer.errors import InputError, check_choice
from keras_transformer.layers.base import arguments_of
from keras_transformer.models.presets import Recipe, preset_named
from keras_transformer.models.transformer import Transformer
from keras_transformer.options.groups import given, names_of
from keras_transformer.options.search import MAX_INPUT_TOKENS
from keras_transformer.options.training import DEFAULT_TASK, USUAL_MAX_LENGTH, TrainingConfig
from keras_transformer.tasks.task import TASKS, Task, part_of, task_class
from keras_transformer.tasks.trainer import Plan, Trainer, argument_defaults, body_of
from keras_transformer.tokenizers.vocabulary import SpecialIds

DROPOUT_OPTIONS = ("dropout", "attention_dropout", "activation_dropout")
# A training option with the name of a model's argument is that argument, but for these three.
_MODEL_OPTIONS = [
    name
    for name in names_of(TrainingConfig)
    if name in inspect.signature(Transformer).parameters
    and name not in ("vocabulary_size", "max_length", "use_xla")
]
# A model's arguments that a resumed run may change, or that other facts cover.
_NO_FACTS = """
    vocabulary_size use_xla attention_block_size max_length recipe kwargs
    max_decoder_length source_embedder
    pad_token_id start_token_id end_token_id
""".split()


class Machine(NamedTuple):
    """What the hardware adds to the defaults."""

    prefers_xla: bool = False
    gains_by_bfloat16: bool = False


def trainer_for(config: TrainingConfig, parent: Task[Any] | None) -> type[Trainer]:
    """That of the chosen task, which must take all the options that are given."""
    trainers = {name: found for name in TASKS if (found := part_of(task_class(name), "trainer"))}
    name = config.task or (parent.name if parent else DEFAULT_TASK)
    if name in TASKS and name not in trainers:
        raise InputError(
            f"A model cannot be trained to {name} here. Choose a `task` of {list(trainers)}."
        )
    check_choice("task", name, trainers)
    special = {option for trainer in trainers.values() for option in trainer.options}
    if foreign := sorted(given(config, special - set(trainers[name].options))):
        raise InputError(f"`{foreign[0]}` is no option of `task={name}`.")
    return trainers[name]


def plan_for(trainer: Trainer, machine: Machine) -> Plan:
    """Decides a run from its flags, its task, its parent and its text, or refuses it."""
    config, parent = trainer.config, trainer.parent
    usual = getattr(parent and parent.model, "recipe", trainer.default_preset)
    preset = config.preset or usual
    recipe = preset_named(preset).recipe
    proposal = trainer.propose(recipe)
    arguments = _model_arguments(trainer, preset, proposal.model_arguments)

    options: dict[str, Any] = {"max_length": USUAL_MAX_LENGTH, "clip_norm": None}
    options["use_xla"] = machine.prefers_xla
    if parent and not config.preset and trainer.record.get("fine_tuning_recipe", True):
        options |= recipe.for_fine_tuning(arguments["hidden_dim"], bool(config.lora_rank))
    if config.consistency_weight is not None:  # The preset's start could lie beyond this run.
        options["consistency_start"] = 0
    options |= proposal.defaults
    options |= given(config, [*options, *names_of(Recipe)])
    recipe = _changed(recipe, options)

    text, precision = proposal.text or trainer.text, _precision(trainer, machine)
    _check_together(config, recipe, has_validation=text.validation is not None)
    max_length = min(options["max_length"], recipe.batch_tokens)
    if arguments["positions"] == "learned":
        max_length = min(max_length, arguments["max_length"], MAX_INPUT_TOKENS)
    facts = {
        "`preset`": preset,
        "`seed`": config.seed,
        "`lora_rank`": config.lora_rank,
        "`batch_tokens`": recipe.batch_tokens,
        "`precision=mixed_float16`": precision == "mixed_float16",
    }
    return Plan(
        text=text,
        recipe=recipe,
        schedule=proposal.schedule,
        model_arguments=arguments,
        max_length=max_length,
        clip_norm=options["clip_norm"],
        precision=precision,
        use_xla=options["use_xla"],
        facts=_model_facts(arguments) | proposal.facts | facts,
        notes=proposal.notes,
    )


def with_length(plan: Plan, config: TrainingConfig, steps_per_epoch: int) -> Plan:
    """The rest of a plan, which must wait until the text is cut into batches."""
    options = plan.schedule(steps_per_epoch) if plan.schedule else {}
    options |= given(config, options)
    if config.epochs:
        options["steps"] = config.epochs * steps_per_epoch
    return dataclasses.replace(plan, recipe=_changed(plan.recipe, options))


def model_overrides(config: TrainingConfig) -> dict[str, Any]:
    overrides = given(config, _MODEL_OPTIONS)
    return overrides | ({"positions": None} if config.positions == "none" else {})


def recorded_arguments(facts: Mapping[str, Any], model_type: type) -> dict[str, Any]:
    """Those of a model's arguments whose values a plan's facts hold."""
    names = {f"`{name}`": name for name in argument_defaults(model_type)}
    return {names[fact]: value for fact, value in facts.items() if fact in names}


def _changed(recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    changes = {name: options[name] for name in names_of(Recipe) if name in options}
    return dataclasses.replace(recipe, **changes)


def _precision(trainer: Trainer, machine: Machine) -> str:
    """With "auto", a resumed run keeps the precision that it had."""
    if trainer.config.precision != "auto":
        return trainer.config.precision
    fastest = "mixed_bfloat16" if machine.gains_by_bfloat16 else "float32"
    return trainer.record.get("precision", fastest)


def _check_together(config: TrainingConfig, recipe: Recipe, has_validation: bool) -> None:
    if config.accumulation_steps > recipe.batch_tokens:
        raise InputError(
            f"`accumulation_steps` is {config.accumulation_steps}, more parts than a batch has "
            "tokens. Lower it."
        )
    if config.consistency_start and not recipe.consistency_weight:
        raise InputError("`consistency_start` needs a `consistency_weight` above 0.")
    if config.patience and not has_validation:
        raise InputError("`patience` needs validation text.")


def _model_arguments(trainer: Trainer, preset: str, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """The parent's or the preset's, those that the data has `fixed`, and the user's, checked."""
    parent, task = trainer.parent, trainer.task_type.name
    arguments = _parents_arguments(parent, trainer) if parent else preset_named(preset).model
    known, overrides = argument_defaults(trainer.body_type), model_overrides(trainer.config)
    arguments = {**arguments, **fixed, "recipe": preset}
    arguments = {name: value for name, value in arguments.items() if name in known}
    for name, value in overrides.items():
        if name not in known:
            raise InputError(f"`{name}` is no option of `task={task}`.")
        is_free = name in (*DROPOUT_OPTIONS, "attention_block_size")
        if parent and not is_free and value != arguments[name]:
            raise InputError(
                f"`{name}` is {value}, but the model of `init_from` has {arguments[name]}."
            )

    def unallocated() -> keras.Model:
        with keras.StatelessScope(initialize_variables=False):
            return trainer.body_type.from_config({"vocabulary_size": 8} | arguments | overrides)

    # Keras would allocate these weights later, if their thread were still there.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        model = thread.submit(unallocated).result()
    set_later = ("vocabulary_size", "use_xla", *SpecialIds().as_model_arguments())
    arguments |= arguments_of(model)
    return {name: value for name, value in arguments.items() if name not in set_later}


def _parents_arguments(parent: Task[Any], trainer: Trainer) -> dict[str, Any]:
    body = body_of(parent.model)
    if not isinstance(body, trainer.body_type):
        raise InputError(f"The task of `init_from` is {parent.name}, not {trainer.task_type.name}.")
    if body.token_embedding.quantization_mode:
        raise InputError("The model of `init_from` is quantized. Start from its original.")
    return arguments_of(body)


def _model_facts(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What fixes the variables that a checkpoint holds. Only dropout above 0 has a seed."""
    facts = {}
    for name, value in arguments.items():
        if name in DROPOUT_OPTIONS:
            facts[f"`{name}` above 0"] = value > 0
        elif name not in _NO_FACTS:
            facts[f"`{name}`"] = value
    return facts
