"""What earlier releases stored, brought into today's form as it is read.

It needs no Keras, so every engine can use it. A setting that a folder lacks has its default.
"""

import re
from typing import Any

# A model folder's settings. A translator's file is older than tasks, and names none.

TASK_FILE, TRANSLATOR_FILE = "task.json", "translator.json"
FIRST_TASK = "translate"


def settings_file(task: str) -> str:
    return TRANSLATOR_FILE if task == FIRST_TASK else TASK_FILE


def settings_to_store(task: str, settings: dict[str, Any]) -> dict[str, Any]:
    return settings if task == FIRST_TASK else {"task": task} | settings


def upgraded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """With its task, and with the tokenizer's checksums, which version 1 lacks."""
    return {"task": FIRST_TASK, "checksums": {}} | settings


# A training run's record, `training.json`

RECORD_VERSION = 2
# Rows of ids are cached under this. It rises whenever the same files come to give other rows.
CACHE_VERSION = 4

# The first release trained only a `Transformer`, and lacked these options.
_FACTS_OF_VERSION_1 = {
    "`num_buckets`": 32,
    "`max_bucket_distance`": 128,
    "`scale_embeddings`": True,
    "`normalize_embeddings`": False,
    "`tie_embeddings`": True,
    "`use_output_bias`": False,
    "`output_scale`": 1.0,
    "`num_key_value_heads`": None,
    "`gated`": False,
    "`use_bias`": True,
    "`use_qkv_bias`": False,
    "`norm`": "layer",
    "`normalize_heads`": False,
    "`rotary_base`": 10000,
    "`rotary_pairing`": "halves",
    "`rotary_scaling`": None,
    "`attention_method`": None,
    "`lora_rank`": None,
}


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """With each key that the record of a new run has, and the value that its release implied."""
    facts = record["identity"]
    if record["format_version"] == 1:
        facts = _FACTS_OF_VERSION_1 | {_as_argument(name): facts[name] for name in facts}
    facts = {"`task`": "translate", "`lora_alpha`": None, "`lora_targets`": None} | facts
    implied: dict[str, Any] = {
        "precision": "mixed_float16" if facts.get("`precision=mixed_float16`") else "float32",
        "fine_tuning_recipe": False,  # It went on by its parent's own recipe.
        "cache_version": 2,
        "has_keras_lora": True,  # Any LoRA has Keras's shapes, and whole checkpoints.
    }
    if facts["`task`"] == "translate":
        implied["text"] = {"split_sentences": False, "protect": False}
    if facts["`task`"] in ("classify", "tag"):  # They learned from every row, and from all alike.
        facts = {"`validation_split`": 0.0, "`class_weight`": None} | facts
    return implied | record | {"identity": facts}


def forget_unused_preset(record: dict[str, Any]) -> None:
    """For a fine-tuning run. Version 1 recorded the flag's preset, though it used the parent's."""
    if record.get("format_version") == 1:
        del record["identity"]["`preset`"]


def batches_by_buckets(record: dict[str, Any]) -> bool:
    """Under XLA, version 1 let padding count towards a batch's tokens, and so cut other batches."""
    return record.get("fixed_shapes", False)


def _as_argument(fact: str) -> str:
    """Version 1 named facts by flag, as in "--hidden-dim" and "--precision mixed_float16"."""

    def argument(flag: re.Match[str]) -> str:
        return f"`{flag[1].replace('-', '_')}{'=mixed_float16' if flag[2] else ''}`"

    return re.sub(r"--(\S+)( mixed_float16)?", argument, fact)
