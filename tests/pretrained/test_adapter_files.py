"""Our LoRA gives our outputs in PEFT, and PEFT's gives its outputs here, with nothing merged."""

import json
import math

import numpy as np
import peft
import pytest
import transformers
from checkpoints import BERT, ENCODERS, save_random
from helpers import assert_close, normal, numpy, small_model, token_batch
from test_adapters import (
    CONFIG,
    FAMILIES,
    IDS,
    PATTERNS,
    QUERIES,
    assert_same_outputs,
    base_in,
    save_adapter,
)

import keras_transformer as kt
from keras_transformer.models.lora import use_keras_lora

pytestmark = [
    pytest.mark.filterwarnings("ignore:::peft"),
    pytest.mark.filterwarnings("error:.*adapter keys"),
]


def trained(model, *arguments):
    """Random values stand for training, in the factors and in any head."""
    if arguments:
        model.enable_lora(*arguments)
    for number, weight in enumerate(model.trainable_weights):
        weight.assign(numpy(weight) + 0.2 * normal(*weight.shape, seed=number))
    return model


def size_of(weights):
    return sum(math.prod(weight.shape) for weight in weights)


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAMILIES)
def test_adapters_go_both_ways_with_pefts_number_of_parameters(name, tmp_path):
    save_random(FAMILIES[name], tmp_path / "base")
    ours = trained(kt.from_pretrained(tmp_path / "base"), 2, 5)
    kind = getattr(transformers, FAMILIES[name][0])
    kind = transformers.AutoModel if isinstance(ours, kt.EncoderModel) else kind
    folder = kt.save_adapter(ours, tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(kind.from_pretrained(tmp_path / "base"), folder)
    assert_same_outputs(ours, theirs)
    factors = (weight for key, weight in theirs.named_parameters() if "lora_" in key)
    assert size_of(ours.trainable_weights) == size_of(factors)
    assert theirs.peft_config["default"].r == 2 and not theirs.peft_config["default"].rank_pattern

    theirs = save_adapter(kind.from_pretrained(tmp_path / "base"), tmp_path / "theirs", r=3)
    kt.load_adapter(ours, tmp_path / "theirs")
    assert_same_outputs(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2", ["query", "value", "mlp.c_proj"]),
        ("t5", ["cross_attention.query", "decoder_layers.1.feed_forward"]),
        ("gpt2", "Keras's own"),
    ],
    ids=str,
)
def test_some_of_a_fused_module_or_of_the_layers_can_be_adapted(name, targets, tmp_path):
    base, ours = base_in(tmp_path / "base", name), kt.from_pretrained(tmp_path / "base")
    ours.enable_lora(2, 3, None if isinstance(targets, str) else targets)
    if isinstance(targets, str):
        use_keras_lora(ours)
    folder = kt.save_adapter(trained(ours), tmp_path / "ours")
    assert_same_outputs(ours, peft.PeftModel.from_pretrained(base, folder))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", PATTERNS | {"use_rslora": True, "modules_to_save": ["norm"]}),
        ("llama", {"target_modules": ["v_proj", "embed_tokens", "lm_head"]}),
        ("biased llama", {"target_modules": ["q_proj"], "bias": "all"}),
        (
            "biased llama",
            {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        ),
        ("gpt2", {"target_modules": ["c_attn", "wpe"], "bias": "lora_only"}),
        ("vit", {"target_modules": ["projection", "q_proj"]}),
    ],
    ids=str,
)
def test_an_adapter_replaces_the_last_one_with_all_that_it_changed(name, options, tmp_path):
    base, ours = base_in(tmp_path / "base", FAMILIES[name]), kt.from_pretrained(tmp_path / "base")
    first = save_adapter(base, tmp_path / "first", **options)
    kt.load_adapter(ours, tmp_path / "first")
    assert_same_outputs(ours, first)
    if "modules_to_save" in options:
        again, base = kt.save_adapter(ours, tmp_path / "again"), base_in(tmp_path / "base", name)
        assert_same_outputs(ours, peft.PeftModel.from_pretrained(base, again))
    else:
        with pytest.raises(kt.InputError, match="no place for .* changed beside"):
            kt.save_adapter(ours, tmp_path / "again")
    second = save_adapter(base_in(tmp_path / "base", FAMILIES[name]), tmp_path / "second")
    kt.load_adapter(ours, tmp_path / "second")
    assert_same_outputs(ours, second)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "task"), [*((each, "classify") for each in ENCODERS), ("Bert", "tag")]
)
def test_a_head_goes_both_ways_with_its_adapter(family, task, tmp_path):
    stored = family + ("ForMaskedLM" if family == "ModernBert" else "Model")
    head, their_task = ("Token", "TOKEN_CLS") if task == "tag" else ("Sequence", "SEQ_CLS")
    kind = getattr(transformers, f"{family}For{head}Classification")

    def base():
        return base_in(tmp_path / "base", (stored, ENCODERS[family]), kind, num_labels=3)

    theirs, labels = base(), ["O", "B-SÜSS", "I-SÜSS"]
    ours = trained(kt.from_pretrained(tmp_path / "base", task=task, labels=labels), 2)
    folder = kt.save_adapter(ours, tmp_path / "ours")
    assert_same_outputs(ours, theirs := peft.PeftModel.from_pretrained(theirs, folder))

    config = json.loads((folder / CONFIG).read_text())
    config["base_model_name_or_path"] = str(tmp_path / "base")
    (folder / CONFIG).write_text(json.dumps(config))
    assert_same_outputs(imported := kt.from_pretrained(folder, task=task), theirs)
    assert imported.labels == labels
    with pytest.raises(kt.InputError, match="its head is for"):
        kt.load_adapter(imported.with_labels(labels[::-1]), folder)

    targets = [*QUERIES, "dense"] if family == "Bert" else QUERIES  # BERT's pooler is one.
    theirs = save_adapter(base(), tmp_path / "theirs", task_type=their_task, target_modules=targets)
    kt.load_adapter(ours, tmp_path / "theirs")
    assert_same_outputs(ours, theirs)


@pytest.mark.slow
def test_an_adapter_that_does_not_fit_changes_nothing(tmp_path):
    save_random("biased llama", tmp_path / "base")
    ours = trained(kt.from_pretrained(tmp_path / "base"), 2)
    before, other = ours(IDS), ("LlamaForCausalLM", BERT | {"hidden_size": 8})
    cases = [
        (other, {}, "another model: its .* has other sizes"),
        ("gpt2", {}, "another model or task"),
        ("biased llama", {"use_dora": True}, "use_dora"),
        ("biased llama", {"target_modules": ["q_proj", "lm_head"]}, "one table for them"),
    ]
    for number, (name, options, message) in enumerate(cases):
        save_adapter(base_in(tmp_path / "other", name), tmp_path / str(number), **options)
        with pytest.raises(kt.InputError, match=message):
            kt.load_adapter(ours, tmp_path / str(number))
    assert_close(ours(IDS), before, 0)
    with pytest.raises(kt.InputError, match="is not empty"):
        kt.save_adapter(ours, tmp_path / "base")


@pytest.mark.slow
def test_a_model_of_ones_own_has_adapters_too(tmp_path):
    (x, y), model, twin = token_batch(), small_model(), small_model()
    with pytest.raises(kt.InputError, match="has no adapter"):
        kt.save_adapter(model, tmp_path / "adapter")
    twin.set_weights(model.get_weights())
    twin.compile()
    twin.predict_on_batch(x)  # It must not go on with this trace.
    folder = kt.save_adapter(trained(model, 2, 3), tmp_path / "adapter")
    kt.load_adapter(twin, folder)
    assert_close(twin.predict_on_batch(x), model(x))
    twin.train_on_batch(x, y)
    assert not np.array_equal(*(numpy(each.trainable_weights[1]) for each in (twin, model)))
    other = small_model()
    other.set_weights([1.1 * each for each in other.get_weights()])
    with pytest.warns(UserWarning, match="trained on other weights"):
        kt.load_adapter(other, folder)


def test_a_norm_that_trained_with_one_adapter_does_not_stay_for_the_next(tmp_path):
    (x, _), model = token_batch(), trained(small_model(), 2)
    first, folder = model(x), kt.save_adapter(model, tmp_path / "first")
    for weight in model.weights:
        weight.trainable = weight.trainable or weight.name == "gamma"
    second = trained(model)(x)
    with_norms = kt.save_adapter(model, tmp_path / "second")
    kt.load_adapter(model, folder)
    assert_close(model(x), first)
    kt.load_adapter(model, with_norms)
    assert_close(model(x), second)
