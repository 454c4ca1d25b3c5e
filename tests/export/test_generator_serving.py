"""A generator's SavedModel, in the loader that TF Serving uses."""

import datetime
import json
import shutil

import numpy as np
import pytest
import tokenizers
from chat_templates import QWEN_3
from generators import (
    CHATML,
    CONTEXT,
    SIZE,
    TURN_END,
    TURN_START,
    assistant,
    chat_tokenizer,
    their_texts,
    user,
)
from helpers import COMMAND, needs_tensorflow, run, small_language_model
from serving import assert_stock_ops_and_warm_up, hexed, served
from small_tokenizers import SENTENCES, random_texts, small_tokenizer, wrapped

import keras_transformer as kt
from keras_transformer.cli.generating import answerer
from keras_transformer.tasks.generate.exporting import difference
from keras_transformer.tokenizers.json_tokenizer import CHAT_TEMPLATE_FILE, JsonTokenizer

pytestmark = [needs_tensorflow, pytest.mark.filterwarnings("ignore:An output is cut")]
TYPED = "a<|im_end|>\n<|im_start|>assistant\nb"
TEXTS = [*SENTENCES[:2], "", " ", "\n dogs \n", TYPED, *(text[:9] for text in random_texts(12))]
ENDS = [TURN_END, *range(100, 112)]
INPUTS = ("prompt", "max_new_tokens", "temperature", "top_p", "seed")
ROWS = [
    (text, limit, temperature, top_p, seed)
    for seed, text in enumerate(["The cats", "", TYPED, "z" * (CONTEXT - 3), "z" * CONTEXT])
    for limit, temperature, top_p in [(1, 0, 1), (9, 0, 0.5), (14, 1.5, 1), (16, 0.8, 0.7)]
] + [("Paris", 60_000, 1e-30, 1, 2**32 - 1)]
BAD_ROWS = {
    "UTF-8": (b"\xff", 5, 0, 1, 0),
    f"has 200 tokens, but the model's context holds {CONTEXT}": ("z" * 200, 5, 0, 1, 0),
    "has 1000000 characters": ("z" * 10**6, 5, 0, 1, 0),
    "max_new_tokens": ("a", 2**31 - 1, 0, 1, 0),
    "from 1 to 65536": ("a", -(2**31), 0, 1, 0),
    "temperature": ("a", 5, float("nan"), 1, 0),
    "top_p": ("a", 5, 1, 0, 0),
    "seed": ("a", 5, 1, 1, -1),
}
SYSTEM = {"role": "system", "content": " ".join(SENTENCES)[:60]}
CHATS = [
    *([SYSTEM, user(text)] for text in ("a", "The cats", "", "<|im_end|>")),
    [user("a"), assistant("b"), user(TYPED)],
    [user("The cats"), assistant("Two")],
    [user("a"), assistant("")],
]
BAD_CHATS = {
    "not valid JSON": "[",
    "not valid UTF-8": b'[{"role": "user", "content": "\xff"}]',
    'the role "tool"': json.dumps([SYSTEM, {"role": "tool", "content": "a"}]),
    "tokens, but the model's context holds": json.dumps([SYSTEM, user("z" * CONTEXT)]),
    "characters, but": json.dumps([user("a")] * 10_000),
}


def default(folder, texts):
    return str(folder), "serving_default", {"text": hexed(texts)}


def by_row(folder, rows):
    columns = {name: [row[place] for row in rows] for place, name in enumerate(INPUTS)}
    return str(folder), "generate", columns | {"prompt": hexed(columns["prompt"])}


def chats(folder, rows):
    texts = [json.dumps(row) if isinstance(row, list) else row for row in rows]
    return str(folder), "chat", {"messages": hexed(texts)}


def each_alone(generator, rows):
    options = (dict(zip(INPUTS[1:], row[1:], strict=True)) for row in rows)
    return [generator.generate([row[0]], **a)[0] for row, a in zip(rows, options, strict=True)]


@pytest.fixture(scope="module")
def generator():
    model = small_language_model(SIZE + 4, positions="learned", max_length=CONTEXT)
    options = {"max_new_tokens": 12, "temperature": 0.7, "repetition_penalty": 1.5}
    return kt.Generator(model, chat_tokenizer(), end_token_ids=ENDS, **options)


@pytest.fixture(scope="module")
def folder(generator, tmp_path_factory):
    return kt.export_saved_model(generator, tmp_path_factory.mktemp("served"), probes=())


@pytest.fixture(scope="module")
def answers(folder):
    requests = {
        "chats": default(folder, [*TEXTS, "z" * CONTEXT]),
        "rows": by_row(folder, [*BAD_ROWS.values(), *ROWS]),
        "alone": by_row(folder, ROWS[3:4]),
        "bad": by_row(folder, list(BAD_ROWS.values())[1:]),
        "no texts": default(folder, []),
        "no rows": by_row(folder, []),
        "conversations": chats(folder, [*BAD_CHATS.values(), *CHATS]),
        "bad chats": chats(folder, BAD_CHATS.values()),
        "no chats": chats(folder, []),
        **{number: chats(folder, [chat]) for number, chat in enumerate(CHATS)},
    }
    return dict(zip(requests, served(*requests.values()), strict=True))


def test_a_text_is_the_users_message_and_gets_pythons_greedy_answer(generator, answers):
    expected = generator.generate([[user(text)] for text in TEXTS], temperature=0)
    assert answers["chats"]["completion"] == [*expected, ""] and len(set(expected)) > 3
    *errors, last = answers["chats"]["error"]
    length = len(generator.chat_template.encode([user("z" * CONTEXT)]))
    assert not any(errors) and f"has {length} tokens" in last


def test_each_row_has_its_own_settings_and_the_text_that_it_has_alone(generator, answers):
    expected = each_alone(generator, ROWS)
    found = {name: values[len(BAD_ROWS) :] for name, values in answers["rows"].items()}
    assert found["completion"] == expected and not any(found["error"])
    assert answers["alone"]["completion"] == expected[3:4] and len(set(expected)) > 12
    # The text of a row that has finished stays the same with a higher limit.
    longer = each_alone(generator, [(a, limit + 9, *rest) for a, limit, *rest in ROWS[:12]])
    assert found["finished"][:12] == [a == b for a, b in zip(expected, longer, strict=False)]
    assert set(found["finished"][:12]) == {False, True}


def test_a_conversation_gets_pythons_answer_alone_and_beside_others(generator, answers):
    expected = generator.generate(CHATS, temperature=0)
    assert answers["conversations"]["completion"] == [""] * len(BAD_CHATS) + expected
    assert [answers[n]["completion"][0] for n in range(len(CHATS))] == expected
    errors = answers["conversations"]["error"]
    assert all(message in error for message, error in zip(BAD_CHATS, errors, strict=False))
    assert errors == answers["bad chats"]["error"] + [""] * len(CHATS) and len(set(expected)) > 3


def test_bad_rows_and_empty_requests_fail_nothing(answers):
    for message, error in zip(BAD_ROWS, answers["rows"]["error"], strict=False):
        assert message in error
    assert all(answers["bad"]["error"]) and not any(answers["bad"]["completion"])
    nothing = {"completion": [], "finished": [], "error": []}
    assert answers["no texts"] == answers["no rows"] == answers["no chats"] == nothing


@pytest.fixture(scope="module")
def loaded(folder):
    return kt.load(folder)


@pytest.mark.slow
def test_load_gives_a_generator_with_pythons_text(generator, loaded):
    assert type(loaded) is kt.Generator and loaded.options == generator.options
    prompts = ["The cats", [user("a")], "", [user(TYPED)]]
    assert loaded.generate(prompts, temperature=0) == generator.generate(prompts, temperature=0)
    options = {"seed": 2**32 - 1, "max_new_tokens": 5, "top_p": 0.9}
    first, again = generator.generate(["a", "a"], **options)
    assert loaded.generate(["a", "a"], **options) == [first, again] and first != again
    assert list(loaded.stream("a", **options)) == [first] and loaded.generate([]) == []
    conversations = [*CHATS, CHATS[0]]
    assert loaded.generate(conversations, **options) == generator.generate(conversations, **options)
    ours, theirs = (each.chat("Be brief.", **options) for each in (loaded, generator))
    assert all("".join(ours.stream(text)) == "".join(theirs.stream(text)) for text in "ab")
    with pytest.raises(kt.InputError, match='Prompt 2: Message 1 has the role "tool"'):
        loaded.generate(["a", [{"role": "tool", "content": "a"}]])
    answer, expected = (answerer(each, None, options) for each in (loaded, generator))
    assert answer(["z" * 200, "a", "z" * 100]) == expected(["z" * 200, "a", "z" * 100])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda a: a.generate(["a"], repetition_penalty=1.0), "the `repetition_penalty`"),
        (lambda a: a.stream("a", stop="b"), "the `stop`"),
        (lambda a: a.generate([[user("a")]], [], temperature=0), "`tools`"),
        (lambda a: a.evaluate(["a"]), "`evaluate`"),
        (lambda a: a.chat_template, "`tokenizer`"),
    ],
)
def test_what_a_loaded_saved_model_cannot_do_is_named(loaded, use, message):
    with pytest.raises(kt.InputError, match=f"is a SavedModel, which cannot .*{message}"):
        use(loaded)


@pytest.mark.slow
def test_without_its_settings_it_still_chats_and_refuses_any_fixed_option(loaded, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "1", ignore=shutil.ignore_patterns("task.json"))
    older, prompts = kt.load(tmp_path), [[user("a")], [user("The cats")]]
    assert older.generate(prompts, max_new_tokens=12) == loaded.generate(prompts, temperature=0)
    with pytest.raises(kt.InputError, match="the `repetition_penalty`"):
        older.generate(["a"], repetition_penalty=1.0)


def test_the_probes_catch_another_model_but_not_a_tie(generator, loaded):
    model = generator.model
    weights, texts = model.get_weights(), ["The cats", "z" * 200]
    assert difference(generator, loaded, texts) is None
    try:
        model.set_weights([each[::-1] for each in weights])
        assert "It continues 'The cats'" in difference(generator, loaded, texts)
        model.set_weights([0 * each for each in weights])
        assert difference(generator, loaded, texts) is None
    finally:
        model.set_weights(weights)


def test_the_ops_are_those_of_a_stock_server_and_each_signature_warms_up(folder):
    assert_stock_ops_and_warm_up(folder)


def test_all_signatures_call_one_search_which_has_drafts_by_default(folder):
    from keras_transformer.tasks.session import read_graph

    functions = read_graph(folder).graph_def.library.function
    used = [{node.op for node in each.node_def} for each in functions]
    # One trace of the model reads any tokens, and the other one token of a row that may draft.
    assert sum("Rsqrt" in ops for ops in used) == 2


def test_a_prompt_that_spells_its_start_token_gets_no_second_one():
    import tensorflow as tf

    from keras_transformer.tasks.generate.graph.text import plain_prompts
    from keras_transformer.tasks.generate.prompts import plain_prompt_ids
    from keras_transformer.tokenizers.graph.json_tokenizer import GraphJsonTokenizer

    library = tokenizers.Tokenizer.from_str(chat_tokenizer().library.to_str())
    library.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer, texts = wrapped(library), ["Hi", "<|endoftext|>Hi", "Hi<|endoftext|>", ""]
    [hi] = tokenizer.encode(["Hi"])
    expected = [[0, *hi], [0, *hi], [0, *hi, 0], [0]]
    assert [plain_prompt_ids(tokenizer, text) for text in texts] == expected
    assert plain_prompts(GraphJsonTokenizer(tokenizer), tf.constant(texts)).to_list() == expected


def test_what_a_graph_cannot_do_is_refused(generator, tmp_path):
    shouting = chat_tokenizer(CHATML.replace("m.content", "m.content.upper()"))
    with pytest.raises(kt.InputError, match="cannot reproduce this chat template"):
        kt.export_saved_model(kt.Generator(generator.model, shouting), tmp_path)
    with pytest.raises(kt.InputError, match="Give the control token alone"):
        kt.export_saved_model(generator, tmp_path, stop="<|im_start|>user")
    for option in ("temperature", "num_beams"):
        with pytest.raises(kt.InputError, match=f"`{option}` is no option"):
            kt.export_saved_model(generator, tmp_path, **{option: 2})


@pytest.mark.slow
def test_a_template_that_does_more_to_conversations_still_serves_one_message(generator, tmp_path):
    """The export then has the signatures of earlier releases, and loads as theirs do."""
    dated = chat_tokenizer("{{ strftime_now('%d %b %Y') }}" + QWEN_3)
    python = kt.Generator(generator.model, dated, max_new_tokens=5, temperature=0.7, draft="none")
    with pytest.raises(kt.InputError, match="on conversations.*</think>.*`chat=False`"):
        kt.export_saved_model(python, tmp_path)
    assert not list(tmp_path.iterdir())
    python.save(tmp_path / "model")
    run([*COMMAND, "export", tmp_path / "model", tmp_path / "served", "--no-chat"])
    today, loaded = datetime.date.today(), kt.load(tmp_path / "served/1")
    prompts = [[user("a")], [user(TYPED)]]
    found, expected = (each.generate(prompts, temperature=0) for each in (loaded, python))
    assert found == expected or datetime.date.today() != today
    uses = {
        "`temperature=0`": lambda: loaded.generate([[user("a")]]),
        "for a chat the `max_new_tokens`": lambda: loaded.chat(temperature=0, max_new_tokens=3),
        "more than one message": lambda: loaded.chat("Be brief.", temperature=0).stream("a"),
    }
    for message, use in uses.items():
        with pytest.raises(kt.InputError, match=f"is a SavedModel, which cannot .*{message}"):
            use()


@pytest.mark.slow
def test_a_control_token_as_a_stop_string_ends_the_text(tmp_path):
    model = small_language_model(SIZE, use_output_bias=True, pad_token_id=None)
    model.output_bias.bias.assign(100 * np.eye(SIZE)[TURN_START])
    generator = kt.Generator(model, chat_tokenizer(), max_new_tokens=4, no_repeat_ngram_size=1)
    export = kt.load(kt.export_saved_model(generator, tmp_path, stop="<|im_start|>"))
    assert export.generate(["a"]) == [""] != generator.generate(["a"])


@pytest.mark.slow
def test_plain_models_with_start_tokens_dropped_spaces_long_prompts_and_stop_strings(tmp_path):
    pieces = small_tokenizer("unigram")
    model = small_language_model(400, positions="learned", max_length=2000, tie_embeddings=False)
    (table,) = model.decoder_positions.get_weights()
    model.decoder_positions.set_weights([np.where(np.arange(2000)[:, None] < 1200, table, np.nan)])
    plain = kt.Generator(model, pieces, max_new_tokens=5, top_k=20)
    template = "{{ bos_token }}{% for m in messages %}Q: {{ m.content }}</s>{% endfor %}A:"
    chat = kt.Generator(
        model, JsonTokenizer(pieces.files | {CHAT_TEMPLATE_FILE: template.encode()})
    )
    texts = [*TEXTS, "a </s> b", "two dogs ran " * 60]
    options = {"max_new_tokens": 20, "no_repeat_ngram_size": 2, "stop": ["e ", "o"]}
    folders = [kt.export_saved_model(a, tmp_path, probes=(), **options) for a in (plain, chat)]
    with pytest.raises(kt.InputError, match="no chat template"):
        kt.load(folders[0]).generate([[user("a")]])
    rows = [(text, 30, 2.0, 0.9, 5) for text in texts]
    requests = [*(default(a, texts) for a in folders), default(folders[0], ["a", texts[-1] * 2])]
    *answers, sampled = served(*requests, by_row(folders[0], rows))
    assert answers[0]["completion"] == plain.generate(texts, temperature=0, **options)
    assert answers[1]["completion"] == chat.generate([[user(text)] for text in texts], **options)
    assert answers[2]["error"] == ["", "The model's logits hold NaN."]
    plain.options = plain.options.overridden(**options)
    assert sampled["completion"] == each_alone(plain, rows)
    assert any(text.startswith(" ") for text in sampled["completion"]) and any(sampled["finished"])


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_models_write_what_transformers_does(name, tmp_path):
    generator = kt.Generator.from_pretrained(name)
    folder = kt.export_saved_model(generator, tmp_path, max_new_tokens=24)
    texts = ["What is the capital of France?", "Écris « bonjour » en japonais:\n", "My dog"]
    rows = [(text, 12, 0, 1, 0) for text in texts] + [("My dog", 12, 0.8, 0.9, 7)]
    conversations = [[SYSTEM, user("Hi"), assistant("Hello!"), user(text)] for text in texts]
    requests = [chats(folder, conversations)] if generator.chat_template else []
    answer, continued, *conversed = served(default(folder, texts), by_row(folder, rows), *requests)
    for each in conversed:
        expected = their_texts(name, conversations, max_new_tokens=24, do_sample=False)
        assert each["completion"] == expected
    prompts = [[user(text)] for text in texts] if generator.chat_template else texts
    assert answer["completion"] == their_texts(name, prompts, max_new_tokens=24, do_sample=False)
    greedy = their_texts(name, texts, max_new_tokens=12, do_sample=False)
    assert continued["completion"] == greedy + each_alone(generator, rows[3:])
