"""`Generator` on tiny random checkpoints, against Transformers."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from generators import (
    CONTEXT,
    SIZE,
    TURN_END,
    assistant,
    chat_tokenizer,
    save_generator,
    their_texts,
    user,
)
from helpers import ROOT, needs_tensorflow, numpy, small_language_model

import keras_transformer as kt
from keras_transformer.cli import commands, generating
from keras_transformer.cli.main import main
from keras_transformer.tasks.generate import beginnings, programs

PROMPTS = ["The cats sat", "Köln\n\n  ran <|im_start|>", [user("Were there 1,000?")], "a"]
PROMPTS += [[{"role": "system", "content": "Be"}, user("a"), assistant("b"), user("我爱")]]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    # So many end tokens that the rows of a batch end at different steps
    return folder, save_generator("llama", folder, eos_token_id=[TURN_END, *range(100, 125)])


@pytest.fixture(scope="module")
def generator(theirs):
    return kt.Generator.from_pretrained(theirs[0])


def expected_texts(folder, generator, prompts, **options):
    """Transformers keeps an end token that is no special one."""
    pieces = generator.tokenizer.library.decode_batch([[each] for each in generator.end_token_ids])
    texts = their_texts(folder, prompts, **options)
    return [text[:-1] if text[-1:] in pieces else text for text in texts]


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}])
def test_greedy_text_is_transformers(generator, theirs, options):
    expected = expected_texts(theirs[0], generator, PROMPTS, **options)
    assert generator.generate(PROMPTS, **options) == expected
    assert ["".join(generator.stream(each, **options)) for each in PROMPTS] == expected


def test_learned_positions_last_to_the_end_of_the_context(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "TOKENS_A_READ", 16)
    save_generator("gpt2", tmp_path)
    generator, long = kt.Generator.from_pretrained(tmp_path), "Q" * (CONTEXT - 2)
    expected = their_texts(tmp_path, [long], max_new_tokens=3) + their_texts(tmp_path, ["The"])
    with pytest.warns(UserWarning, match="cut where the context"):
        assert generator.generate([long, "The"]) == expected


def test_a_seed_repeats_whatever_else_is_in_the_batch(generator):
    options = {"temperature": 1.0, "seed": 3}
    first, other, again = generator.generate(["The", PROMPTS[2], "The"], **options)
    assert "".join(generator.stream("The", **options)) == first != again
    assert generator.generate([PROMPTS[2]], **options) == [other]
    assert len(set(generator.generate(["The"] * 9, temperature=1.0))) > 1
    assert generator.generate(["The"], top_k=1) == generator.generate(["The"], temperature=1e-9)


def test_the_models_own_loop_draws_what_the_generator_does(generator):
    options = {"temperature": 2.0, "seed": 2**32 - 3, "max_new_tokens": 9}
    endless = kt.Generator(generator.model, generator.tokenizer, end_token_ids=[])
    ids = generator.tokenizer.encode(["The"])
    new = numpy(generator.model.generate(np.array(ids), end_token_id=None, **options)).tolist()
    assert endless.generate(["The"], **options) == generator.tokenizer.library.decode_batch(new)


def test_draws_follow_the_probabilities(generator, theirs):
    ids = generator.tokenizer.encode(["The"])
    shares, best = (theirs[1](torch.tensor(ids)).logits[0, -1] / 0.5).softmax(0).topk(3)
    options = generator.options.overridden(temperature=0.5, top_k=3, max_new_tokens=1, seed=0)
    completions = generator._begin(["The"] * 2000, {}, options)
    list(generator._engine.complete(completions, options))
    found = [sum(each.token_ids == [n] for each in completions) / 2000 for n in best.tolist()]
    assert found == pytest.approx((shares / shares.sum()).tolist(), abs=0.04)


@pytest.mark.parametrize("fixed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_chat_reads_only_what_is_new_and_answers_as_if_it_read_all(generator, fixed, monkeypatch):
    reference, read, counts = generator, programs.StepPrograms.read, []
    expected = generator.generate(PROMPTS)
    generator = kt.Generator(generator.model, generator.tokenizer, **generator.arguments())
    monkeypatch.setattr(programs, "decodes_under_xla", lambda model: fixed)
    monkeypatch.setattr(beginnings, "KEPT_TEXTS", 1)
    assert generator.generate(PROMPTS) == expected

    def counting(self, token_ids, cache, *wanted):
        counts.append(cache.slots)
        return read(self, token_ids, cache, *wanted)

    monkeypatch.setattr(programs.StepPrograms, "read", counting)
    chat, starts, histories = generator.chat(max_new_tokens=4), [], []
    for message in ("a", "The cats", "b"):
        if message == "b":
            del chat.messages[2:]  # As when an answer is taken back
        generator.generate(["Q" * 70], max_new_tokens=1)  # It takes the chat's place in the store.
        counts.clear()
        list(chat.stream(message))
        starts.append(counts[0])
        histories.append(list(chat.messages))
    first_prompt = len(generator.chat_template.encode([user("a")]))
    assert starts[0] == 0 and min(starts[1:]) >= first_prompt
    monkeypatch.undo()
    answers = reference.generate([each[:-1] for each in histories], max_new_tokens=4)
    assert answers == [each[-1]["content"] for each in histories]


def test_a_chat_goes_on_with_the_weights_as_they_are_now(generator):
    chat, weights = generator.chat(max_new_tokens=4), generator.model.get_weights()
    list(chat.stream("The cats"))
    try:
        generator.model.set_weights([each[::-1] for each in weights])
        answer = "".join(chat.stream("a"))
        assert [answer] == generator.generate([chat.messages[:-1]], max_new_tokens=4)
    finally:
        generator.model.set_weights(weights)


def test_a_cache_of_another_kind_gives_the_models_own_tokens():
    method = kt.attention.Performer(8)
    model = small_language_model(SIZE, attention_method=method, pad_token_id=None)
    generator = kt.Generator(model, chat_tokenizer(), max_new_tokens=5)
    chat = generator.chat()
    for message in "ab":
        answer = "".join(chat.stream(message))
    ids = np.array([generator.chat_template.encode(chat.messages[:-1])])
    new = numpy(model.generate(ids, max_new_tokens=5)).tolist()
    assert answer == generator.tokenizer.library.decode(new[0])


@torch.no_grad()
def test_perplexity_is_transformers(generator, theirs):
    def nats(ids, counted):
        labels = torch.tensor([[a if n in counted else -100 for n, a in enumerate(ids)]])
        return theirs[1](torch.tensor([ids]), labels=labels).loss.item() * len(counted)

    text = "Die Straße, 我爱北京 QZQZQ"
    ids = [0, *generator.tokenizer.encode([text])[0]]
    windows = [ids[n : n + 9] for n in range(0, len(ids) - 1, 8)]
    total = sum(nats(each, range(1, len(each))) for each in windows)
    found = generator.evaluate([text, ""], max_length=8)
    assert found.tokens == len(ids) - 1
    assert found.perplexity == pytest.approx(math.exp(total / found.tokens), 1e-4)
    assert found.nats_per_byte == pytest.approx(total / len(text.encode()), 1e-4)

    chat = [user("a"), assistant("QZ"), user("b"), assistant("Q"), user("unanswered")]
    ids = generator.chat_template.encode(chat)
    ends = [n for n, each in enumerate(ids) if each == TURN_END]
    counted = [*range(ends[1] - 2, ends[1] + 1), ends[3] - 1, ends[3]]
    assert generator.evaluate([chat]).loss == pytest.approx(nats(ids, counted) / 5, 1e-4)
    with pytest.raises(kt.InputError, match="Chat 1 is over 8 tokens"):
        generator.evaluate([chat], max_length=8)


def test_the_checkpoints_settings_are_followed_stored_and_exported(tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    save_generator("gpt2", tmp_path / "theirs", length_penalty=2.0, stop_strings=["Q"], **settings)
    kt.Generator.from_pretrained(tmp_path / "theirs", seed=4).save(tmp_path / "ours")
    generator = kt.load(tmp_path / "ours")
    found = generator.options
    assert (found.temperature, found.top_k, found.top_p, found.stop) == (0.6, 50, 0.9, ("Q",))
    assert (generator.context_length, found.seed) == (CONTEXT, 4)
    folder = kt.export_transformers(generator, tmp_path / "back")
    assert settings.items() <= json.loads((folder / "generation_config.json").read_text()).items()
    expected = their_texts(folder, PROMPTS, do_sample=False)
    assert generator.generate(PROMPTS, temperature=0, stop=[]) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"min_p": 0.1, "do_sample": True},
        {"num_beams": 4},
        {"min_new_tokens": 5},
        {"suppress_tokens": [7]},
    ],
    ids=str,
)
def test_a_setting_that_would_not_be_followed_is_refused(theirs, settings, tmp_path):
    shutil.copytree(theirs[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(kt.InputError, match=f"cannot follow .* {next(iter(settings))} ="):
        kt.Generator.from_pretrained(tmp_path)


@needs_tensorflow
def test_a_dataset_gives_the_loss_of_evaluate(theirs):
    generator, chats = (
        kt.Generator.from_pretrained(theirs[0]),
        [("a", "QZ"), [user("b"), assistant("Q")]],
    )
    generator.model.compile(label_smoothing=0.0)
    loss = generator.model.evaluate(generator.dataset(chats), return_dict=True, verbose=0)["loss"]
    assert loss == pytest.approx(generator.evaluate(chats).loss, 1e-4)


def test_the_commands(generator, theirs, tmp_path, capsys, monkeypatch):
    def printed(*arguments, typed="", status=0):
        (tmp_path / "typed").write_bytes(typed.encode())
        with (tmp_path / "typed").open() as stream:
            monkeypatch.setattr("sys.stdin", stream)
            assert main(["generate", folder, *arguments]) == status
        return capsys.readouterr()[status]

    folder = str(tmp_path / "model")
    assert main(["import", str(theirs[0]), folder]) == 0
    assert "It will chat, or continue text, with a context of 96" in capsys.readouterr().out
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbfThe cats\r\n\r\nsat\r\n")
    assert main(["evaluate", folder, "--text", str(tmp_path / "text"), "--json"]) == 0
    expected = vars(generator.evaluate(["The cats\n\nsat\n"]))
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected)

    monkeypatch.setattr(commands, "open_task", lambda *_, **__: generator)
    one, two, first = generator.generate(["a", "b\nc", [user("a")]])
    assert printed(typed="a\r\na") == f"{one}\n{one}\n"
    assert printed("--prompt", "b\nc") == f"{two}\n"
    [second] = generator.generate([[user("a"), assistant(first), user("b")]])
    assert printed("--chat", typed="a\n\nb\n/clear\na\n") == f"{first}\n{second}\n{first}\n"
    lines = printed("--json", typed="Q" * 99 + "\na").split("\n")[:-1]
    assert list(map(json.loads, lines)) == [
        {"error": "The prompt has 99 tokens, but the model's context holds 96 tokens."},
        {"completion": one},
    ]
    assert "Prompt 2 has 99 tokens" in printed(typed="a\n" + "Q" * 99, status=1)
    assert "--top-p must be at most 1" in printed("--top-p", "2", status=1)
    assert "--system needs --chat" in printed("--system", "a", status=1)


def test_at_a_terminal_a_refused_message_does_not_end_the_chat(generator, capsys):
    generating.converse(chat := generator.chat(), ["Q" * 99, "a"], at_terminal=True)
    assert "/clear starts a new one" in capsys.readouterr().err and chat.messages[0] == user("a")


def test_a_stored_folder_gives_its_stored_text():
    folder = ROOT / "tests/fixtures/generator-v2"
    stored, generator = json.loads((folder / "outputs.json").read_text()), kt.load(folder)
    assert generator.generate(stored["prompts"], max_new_tokens=12) == stored["greedy"]
    assert (
        generator.generate(stored["prompts"], temperature=1, seed=1, max_new_tokens=12)
        == stored["sampled"]
    )
