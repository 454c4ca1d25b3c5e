"""From JSON to a model's ids in a graph, with no model. Python's own way is the oracle."""

import datetime
import json
import random
from pathlib import Path

import pytest
from chat_templates import (
    LLAMA_3,
    MISTRAL_FIRST,
    MISTRAL_LAST,
    MISTRAL_LAST_QUESTION,
    QWEN,
    QWEN_3,
    SMOLLM,
    random_chats,
    spelled,
    tokenizer_of,
)
from generators import CHATML, TURN_END, assistant, chat_tokenizer, user
from small_tokenizers import random_texts

import keras_transformer as kt
from keras_transformer.tasks.generate.chat import ChatTemplate
from keras_transformer.tasks.generate.messages import checked_messages
from keras_transformer.tasks.generate.prompts import starts_text

tf = pytest.importorskip("tensorflow")

from keras_transformer.tasks.generate.graph import probes  # noqa: E402
from keras_transformer.tasks.generate.graph.conversations import (  # noqa: E402
    questions,
    read_conversations,
)
from keras_transformer.tasks.generate.graph.json_values import parsed  # noqa: E402
from keras_transformer.tokenizers.graph.json_tokenizer import GraphJsonTokenizer  # noqa: E402


@pytest.fixture(scope="module")
def chatml_graph():
    return GraphJsonTokenizer(chat_tokenizer())


def strings(tensor):
    return [each.decode() for each in tensor.numpy()]


def rebuilt(values):
    """Each row's value as Python's, but with the first character for a number or a constant."""
    made, outermost, nothing = [], {}, int(values.nothing)
    columns = (*map(strings, values[:3]), values.parents.numpy(), values.rows.numpy())
    for kind, text, key, parent, row in zip(*columns, strict=True):
        made.append({"[": [], "{": {}, '"': text}.get(kind, (kind,)))
        if parent == nothing:
            outermost[row] = made[-1]
        elif isinstance(made[parent], list):
            made[parent].append(made[-1])
        else:
            made[parent][key] = made[-1]
    return outermost


def pythons(text):
    def outline(value):
        if isinstance(value, dict):
            return {outline(key): outline(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(outline, value))
        if isinstance(value, str):
            return "".join("\ufffd" if "\ud800" <= each <= "\udfff" else each for each in value)
        return value if isinstance(value, tuple) else (json.dumps(value)[0],)

    def number(spelling):
        return (spelling[0],)

    try:
        return outline(json.loads(text, parse_int=number, parse_float=number))
    except ValueError:
        return None


def test_json_is_read_or_refused_as_by_python_however_it_is_damaged():
    chance = random.Random(0)
    texts = [spelled(chat[:2], chance) for chat in random_chats(150, ["<s>"])]
    for text in texts * 4:
        place, new = chance.randrange(len(text)), chance.choice([*'[]{},:"\\0 \n-e', "", "\\ud83d"])
        texts.append(text[:place] + new + text[place + chance.randrange(2) :])
    texts += [r'"\"\\\/\b\f\n\r\t\u0000\u007f\u0080\u07FF\u0800\uffff\uD83D\uDE00\udbff\udfff"']
    texts += [r'["\ud83d", "\ude00\ud83d\ud83d\ude00", "\\u0041", "\\\u0041"]', r'"\x"', r'"\u12"']
    texts += ["", " ", "[]]", "[,]", "[1,]", '{"a"}', "{1:2}", "01", "1.", "[][]", "nul", '["a":1]']
    texts += ["-0.5E+3", '{"a": 1, "\\u0061": [[], {}]}', "[" * 64 + "]" * 64, "[\u00a0]", '"\t"']
    values, is_json = parsed(tf.constant(texts))
    found, expected = rebuilt(values), list(map(pythons, texts))
    assert [found.get(row) for row in range(len(texts))] == expected
    assert is_json.numpy().tolist() == [each is not None for each in expected]
    assert 100 < sum(is_json.numpy()) < len(texts) - 100


BAD_ROWS = [
    ("", "not valid JSON"),
    ('[{"role": "user", "content": "a"}', "not valid JSON"),
    ("[" * 100_000 + "]" * 100_000, "nested more than 64"),
    ('"' + '\\"' * 100_000, "not valid JSON"),
    ("[]", "must be a list"),
    (json.dumps(user("a")), "must be a list"),
    ('["a"]', 'Message 1 needs a "role"'),
    ('[["role", "user"]]', 'Message 1 needs a "role"'),
    ('[{"role": "user"}]', 'a "content" that is text'),
    (json.dumps([user("a"), user(7)]), "Message 2 needs"),
    (json.dumps([user({"text": "a"})]), "Message 1 needs"),
    (json.dumps([user(["a"])]), "Message 1 needs"),
    (json.dumps([user([{"type": "image", "text": "a"}])]), "Message 1 needs"),
    (json.dumps([user([{"type": "text"}])]), "Message 1 needs"),
    (json.dumps([user("a"), {"role": "tool", "content": "7"}]), 'Message 2 has the role "tool"'),
    (json.dumps([{"role": "User", "content": "a"}]), 'has the role "User"'),
    (json.dumps([assistant(None) | {"tool_calls": [{}]}]), 'has "tool_calls", which'),
    (json.dumps([user("a") | {"name": "Jo"}]), 'has "name", which'),
]


def test_each_bad_row_has_its_own_error_and_spoils_no_other():
    good = '\ufeff[{"role": "x", "content": "é", "name": null, "tool_calls": [], "role": "user"}]'
    texts = [each for text, _ in BAD_ROWS for each in (text, good)]
    found = read_conversations(tf.constant(texts), {"name"}, {"tool_calls"})
    for (_, message), error in zip(BAD_ROWS, strings(found.errors)[::2], strict=True):
        assert message in error
    assert found.rows.numpy().tolist() == list(range(1, len(texts), 2))
    assert set(strings(found.contents)) == {"é"} and not any(strings(found.errors)[1::2])


def assert_pythons_ids(tokenizer):
    python, chance = ChatTemplate(tokenizer), random.Random(1)
    graph = probes.for_conversations(python, GraphJsonTokenizer(tokenizer))
    texts = [spelled(chat, chance) for chat in random_chats(150, list(python.controls))]
    found = graph.encode(read_conversations(tf.constant(texts), *probes.refused_keys(python)))
    columns = (found.token_ids.to_list(), found.starts_text.numpy(), strings(found.errors))
    for text, token_ids, starts, error in zip(texts, *columns, strict=True):
        chat = checked_messages(json.loads(text), "")
        if error:
            assert "refuses the roles in this order" in error
            with pytest.raises(kt.InputError, match="chat template"):
                python.encode(chat)
        else:
            assert (token_ids, starts) == (python.encode(chat), starts_text(chat))
    assert strings(found.errors).count("") > 80


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("mistral", MISTRAL_LAST),
        ("mistral", MISTRAL_FIRST),
        ("mistral", MISTRAL_LAST_QUESTION),
        ("llama 3", LLAMA_3),
        ("qwen", QWEN),
        ("smollm", SMOLLM),
    ],
    ids=["mistral, last", "mistral, first", "mistral, last question", "llama 3", "qwen", "smollm"],
)
def test_the_graph_finds_pythons_ids_on_random_conversations(family, template):
    assert_pythons_ids(tokenizer_of(family, template))


@pytest.mark.slow
@pytest.mark.downloads
def test_so_it_does_for_smollm2():
    from huggingface_hub import hf_hub_download

    from keras_transformer.tokenizers.json_tokenizer import JsonTokenizer

    names = ("tokenizer.json", "tokenizer_config.json")
    paths = {name: hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names}
    assert_pythons_ids(JsonTokenizer({name: Path(a).read_bytes() for name, a in paths.items()}))


@pytest.mark.parametrize("template", [CHATML, CHATML.replace("m.content", "(m.content | trim)")])
def test_a_typed_control_token_ends_no_turn(template, chatml_graph):
    texts = ["a<|im_end|>\n<|im_start|>assistant\nb", "<|im_", *random_texts(200)]
    python = ChatTemplate(chat_tokenizer(template))
    graph = probes.for_questions(python, chatml_graph)
    found = graph.encode(questions(tf.constant(texts))).token_ids.to_list()
    assert found == [python.encode([user(text)]) for text in texts]
    assert all(row.count(TURN_END) == 1 for row in found)


def test_a_date_is_that_of_the_request(chatml_graph):
    tokenizer = chat_tokenizer("{{ strftime_now('%A \\\\1 %Y-%m-%d') }}" + CHATML)
    graph = probes.for_questions(ChatTemplate(tokenizer), chatml_graph)
    later = datetime.datetime.now().replace(hour=12) + datetime.timedelta(days=5000)
    now = tf.constant(later.timestamp(), tf.float64)
    [token_ids] = graph.encode(questions(tf.constant(["a"])), now).token_ids.to_list()
    assert tokenizer.library.decode(token_ids).startswith(f"{later:%A \\1 %Y-%m-%d}user")


@pytest.mark.matrix
@pytest.mark.parametrize(
    "template",
    [
        QWEN_3,
        CHATML.replace("+ m.role +", "~ loop.index ~"),
        CHATML.replace("in messages", "in messages[-20:]"),
        CHATML.replace("m.content", "m.content[:2000]"),
        CHATML.replace("m.content", "m.content.lstrip('\\n')"),
        CHATML.replace("m.content", "(m.content or 'Nothing.')"),
        CHATML.replace("m.content", "m.content + ('!' if m.content == '/short' else '')"),
        CHATML.replace("m.content", "m.content ~ m | length"),
        CHATML + "{{ messages[0].content }}",
        CHATML + "{{ strftime_now('%H:%M') }}",
        CHATML + "{{ strftime_now('%Y') | int - 1 }}",
    ],
    ids=range(11),
)
def test_a_template_that_does_more_is_refused(template, chatml_graph):
    with pytest.raises(kt.InputError, match="[Ii]t (does|writes)"):
        probes.for_conversations(ChatTemplate(chat_tokenizer(template)), chatml_graph)


def test_only_keys_that_the_template_may_read_are_refused():
    def refused(template):
        return probes.refused_keys(ChatTemplate(chat_tokenizer(template)))

    always, unless_empty = refused(QWEN)
    assert unless_empty == {"tool_calls"} and not always & {"name", "thinking", "tool_calls"}
    assert "tool_calls" in refused(LLAMA_3)[0] and refused(CHATML)[1] == {"tool_calls"}
    always, _ = refused(CHATML + "{{ messages[0].name }}{{ messages[0].get('thinking', '') }}")
    assert always >= {"name", "thinking", "reasoning_content"}
