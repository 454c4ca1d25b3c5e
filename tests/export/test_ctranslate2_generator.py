"""A generator's CTranslate2 export, against Python and Transformers."""

import copy
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ctranslate2
import numpy as np
import pytest
from generators import CONTEXT, SIZE, chat_tokenizer, save_generator, their_texts, user
from helpers import ROOT, assert_close, output_without_keras, randomize

import keras_transformer as kt
from keras_transformer.errors import TruncationWarning
from keras_transformer.tasks.ctranslate2_spec import language_model_spec
from keras_transformer.tasks.generate import exporting

PROMPTS = ["T", "The cats sat", "Die Straße ist schön, и собака бежит " * 2, [user("Two dogs?")]]
ALIKE = ["QZXJQ" * 12 + ending for ending in ("", "Z", "XQ", "JJZ", "Q" * 20, "XZ")] + ["J", "ZQ"]
IDS = np.random.default_rng(0).integers(4, SIZE, (1, 40))
FIXTURE = ROOT / "tests/fixtures/ctranslate2-generator-v2"


def small_generator(**options):
    sizes = {"num_layers": 2, "num_heads": 4, "hidden_dim": 16, "intermediate_dim": 20}
    model = randomize(kt.LanguageModel(SIZE, pad_token_id=None, **sizes, **options))
    return kt.Generator(model, chat_tokenizer(), context_length=CONTEXT, max_new_tokens=8)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The checkpoint, its generator, and the engine."""
    save_generator("qwen3", source := tmp_path_factory.mktemp("checkpoint"))
    generator = kt.Generator.from_pretrained(source)
    folder = kt.export_ctranslate2(generator, tmp_path_factory.mktemp("engine"))
    return source, generator, kt.load(folder)


@pytest.mark.parametrize("family", ["gpt2", pytest.param("llama 3", marks=pytest.mark.slow)])
def test_the_text_is_that_of_transformers(family, tmp_path):
    save_generator(family, source := tmp_path / "in")
    folder = kt.export_ctranslate2(kt.Generator.from_pretrained(source), tmp_path / "out")
    engine, expected = kt.load(folder), their_texts(source, PROMPTS)
    assert engine.generate(PROMPTS) == expected and all(expected)
    assert ["".join(engine.stream(prompt)) for prompt in PROMPTS] == expected
    assert engine.generate(ALIKE) == their_texts(source, ALIKE)


@pytest.mark.parametrize(
    "options",
    [
        {"num_key_value_heads": 1},
        {"positions": None, "num_key_value_heads": 2, "normalize_embeddings": True},
        {"use_bias": False, "use_qkv_bias": True, "positions": "rotary", "tie_embeddings": False},
        {"positions": "rotary", "rotary_pairing": "adjacent", "normalize_heads": True}
        | {"rotary_scaling": kt.RotaryScaling("yarn", 4, 32), "rotary_base": 50},
    ],
    ids=str,
)
def test_the_logits_are_pythons(options, tmp_path):
    generator = small_generator(**options)
    engine = ctranslate2.Generator(str(kt.export_ctranslate2(generator, tmp_path, probes=())))
    assert_close(np.array(engine.forward_batch(IDS.tolist())), generator.model(IDS), 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": "bucketed"}, "positions=bucketed"),
        ({"attention_window": 5}, "attention_window=5"),
    ],
)
def test_what_the_engine_cannot_express_is_named(options, message, tmp_path):
    with pytest.raises(kt.InputError, match=message):
        kt.export_ctranslate2(small_generator(**options), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}])
def test_penalties_count_the_prompt(exported, options):
    source, _, engine = exported
    chats = [[user("a")], [user("The cats sat on the mat")]]
    assert engine.generate(chats, **options) == their_texts(source, chats, **options)
    assert engine.generate(chats, **options) != engine.generate(chats)


def test_a_shared_beginning_is_read_once(exported, monkeypatch):
    (source, _, engine), shared = exported, []
    library = engine._engine._generator

    def generate_batch(texts, **options):
        shared.append((len(texts), len(options["static_prompt"] or ())))
        return library.generate_batch(texts, **options)

    monkeypatch.setattr(
        engine._engine, "_generator", SimpleNamespace(generate_batch=generate_batch)
    )
    for options in ({}, {"repetition_penalty": 3.0}):
        assert engine.generate(ALIKE, **options) == their_texts(source, ALIKE, **options)
    assert shared[0] == (5, 58)


@pytest.mark.slow
def test_stop_strings_and_a_chat_are_as_in_python(exported):
    _, generator, engine = exported
    stop = generator.generate(PROMPTS[:1])[0][-3:]
    assert engine.generate(PROMPTS, stop=stop) == generator.generate(PROMPTS, stop=stop)
    chats = engine.chat(max_new_tokens=4), generator.chat(max_new_tokens=4)
    for message in ("a<|im_end|>", "b"):
        assert len({"".join(chat.stream(message)) for chat in chats}) == 1


def test_evaluate_gives_pythons_figures(exported):
    _, generator, engine = exported
    texts = ["The cats sat " * 20, ("a", "QZ"), "T"]
    found, expected = (vars(each.evaluate(texts, max_length=40)) for each in (engine, generator))
    assert type(engine) is kt.Generator and found == pytest.approx(expected, 1e-4)


def test_an_export_that_computes_something_else_is_not_kept(exported, tmp_path, monkeypatch):
    def with_one_wrong_layer(*arguments):
        spec = language_model_spec(*arguments)
        spec.decoder.layer[0].ffn.linear_1.weight = spec.decoder.layer[1].ffn.linear_1.weight
        return spec

    monkeypatch.setattr(exporting, "language_model_spec", with_one_wrong_layer)
    with pytest.raises(kt.InputError, match="not kept. Its loss on 'The cats'"):
        kt.export_ctranslate2(exported[1], tmp_path / "out", probes=["", "The cats"])
    assert not list(tmp_path.iterdir())


def test_a_seed_repeats_whatever_came_before(exported):
    engine, options = exported[2], {"temperature": 2.0, "seed": 5}
    first, again = engine.generate(["a", "a"], **options)
    assert first != again and engine.generate(["b", "a"], **options)[1] == first
    assert engine.generate(["a"], temperature=2.0) != engine.generate(["a"], temperature=2.0)
    assert engine.generate(["a"], top_k=1) == engine.generate(["a"], top_p=1e-6)


def test_a_seed_gives_its_text_in_any_thread(exported):
    def sampled(seed):
        return exported[2].generate(["a"], temperature=2.0, seed=seed)

    expected = list(map(sampled, range(16)))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(sampled, range(16))) == expected


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 2.0, "seed": 1, "repetition_penalty": 1.2}], ids=str
)
def test_a_paused_stream_gives_way_and_then_goes_on(exported, options, monkeypatch):
    engine, options = copy.copy(exported[2]), options | {"max_new_tokens": 80}
    engine.end_token_ids = ()
    [expected], other = engine.generate(["a"], **options), engine.generate(["b"])
    library, runs = engine._engine._generator, []

    def slowly(*arguments, callback, **keywords):
        def after_a_wait(step):
            runs[-1] += 1
            time.sleep(0.02 * (len(runs) == 1))
            return callback(step)

        runs.append(0)
        return library.generate_batch(*arguments, callback=after_a_wait, **keywords)

    monkeypatch.setattr(engine._engine, "_generator", SimpleNamespace(generate_batch=slowly))
    pieces = engine.stream("a", **options)
    first = next(pieces)
    assert engine.generate(["b"]) == other and runs[0] < 80
    assert first + "".join(pieces) == expected and len(runs) == 3


@pytest.mark.slow
def test_learned_positions_are_used_to_the_last_and_no_further(tmp_path):
    generator = small_generator(positions="learned", max_length=CONTEXT)
    engine = kt.load(kt.export_ctranslate2(generator, tmp_path))
    prompts = ["<|im_start|>" * length for length in (CONTEXT - 9, CONTEXT - 2, CONTEXT)]
    with pytest.warns(TruncationWarning):
        assert engine.generate(prompts) == generator.generate(prompts)


def test_a_stream_that_is_left_early_frees_the_engine(exported):
    engine = exported[2]
    expected, pieces = engine.generate(["a"]), engine.stream("a", max_new_tokens=60)
    next(pieces)
    pieces.close()
    assert engine.generate(["a"]) == expected


def test_the_command_chats_on_a_stored_export_without_keras():
    recorded = json.loads(FIXTURE.with_suffix(".json").read_text())
    assert kt.load(FIXTURE).generate(recorded["prompts"]) == recorded["texts"]
    message = recorded["prompts"][-1][0]["content"]
    printed = output_without_keras("generate", FIXTURE, "--chat", text=message)
    assert printed.strip() == recorded["texts"][-1].strip()
