"""From messages to ids, and to the tokens that the loss counts. Transformers is the oracle."""

import dataclasses
import gzip
import itertools
import json
import os
import random
import tracemalloc

import numpy as np
import pytest
from chat_templates import MISTRAL_FIRST, tokenizer_of
from generators import CHATML, END_OF_TEXT, TURN_END, assistant, chat_tokenizer, user
from small_tokenizers import SENTENCES

import keras_transformer as kt
from keras_transformer.data.encoded_corpus import EncodedCorpus
from keras_transformer.tasks.generate.chat import ChatTemplate
from keras_transformer.tasks.generate.data import LanguagePreprocessor, as_example
from keras_transformer.tasks.generate.sandbox import SandboxedTemplate

TRIMMING = CHATML.replace("m.content", "m.content | trim")
# It knows tools, and keeps the reasoning only of the answers that follow the last question.
THINKING = """
{%- macro call(each) %}<call>{{ each.function | tojson }}</call>{% endmacro %}
{%- set found = namespace(question=0) %}
{%- for m in messages if m.role == 'user' %}{% set found.question = m %}{% endfor %}
{%- if tools %}<|im_start|>tools {{ tools | tojson(indent=1) }}<|im_end|>{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' }}
  {%- set is_recent = 'user' not in messages[loop.index:] | map(attribute='role') | list %}
  {%- if m.reasoning_content is defined and is_recent %}({{ m.thinking }}){% endif %}
  {{- m.content if 'content' in m else '-' }}
  {%- if 'tool_calls' in m %}{% for each in m.tool_calls %}{{ call(each) }}{% endfor %}{% endif %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n' ~ ('()' if enable_thinking is false else '') }}
{%- endif %}"""
IN_BRACKETS = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}{{ bos_token + '[Q] ' + m.content + ' [/Q]' }}{% endif %}{% endfor %}"
)
NUMBERED = CHATML.replace("+ m.role +", "~ (loop.index if m.role == 'user' else m.role) ~")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"default": None}}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"é": [2, 5]}}}]
CALLING = {"role": "assistant", "content": None, "tool_calls": CALLS}
SYSTEM, RESULT = {"role": "system", "content": "Be"}, {"role": "tool", "content": "7"}
CHAT = [user("Hi\n"), assistant("  Hello")]


@dataclasses.dataclass
class Reply:
    role: str
    content: str
    tool_calls: None = None


def their_ids(template, messages, **options):
    import tokenizers
    import transformers

    ours = chat_tokenizer(template)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_buffer(ours.files["tokenizer.json"]),
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=template,
    )
    return theirs.apply_chat_template(messages, return_dict=False, **options)


def encode(template, messages, **options):
    return ChatTemplate(chat_tokenizer(template)).encode(messages, **options)


def preprocessor(template=CHATML, max_length=400, ends=(TURN_END,)):
    return LanguagePreprocessor(chat_tokenizer(template), max_length, ends)


def counted(examples, *settings, **options):
    """The ids of each row's targets."""
    encoding = preprocessor(*settings, **options)
    rows = EncodedCorpus.in_memory(examples, encoding)
    inputs, targets = encoding.batch([rows[n] for n in range(len(rows))], None)
    assert (
        (targets[:, :-2] == inputs[:, 1:-1]) | (targets[:, 1:-1] < 0) | (targets[:, :-2] < 0)
    ).all()
    return [row[row >= 0].tolist() for row in targets]


def text_of(ids):
    return chat_tokenizer().library.decode(ids, skip_special_tokens=False)


def learned(examples, *settings, **options):
    return list(map(text_of, counted(examples, *settings, **options)))


@pytest.mark.parametrize(
    ("messages", "tools", "arguments"),
    [
        ([SYSTEM, user("2+5?"), CALLING, RESULT], TOOLS, {}),
        ([user("a"), assistant("b") | {"tool_calls": None}, user("c")], None, {}),
        ([user("a"), CALLING | {"reasoning": "Add."}, RESULT], TOOLS, {}),
        ([user("a"), CALLING | {"thinking": "Add."}, RESULT], None, {}),
        ([user("a"), Reply("assistant", "b"), user(np.str_("c"))], None, {}),
        ([user("a")], None, {"enable_thinking": False}),
        ([user("a")], [], {"enable_thinking": np.False_}),
    ],
)
def test_tools_reasoning_and_arguments_give_transformers_ids(messages, tools, arguments):
    expected = their_ids(THINKING, messages, tools=tools, add_generation_prompt=True, **arguments)
    assert encode(THINKING, messages, tools=tools, template_arguments=arguments) == expected


@pytest.mark.parametrize("template", [CHATML, TRIMMING, THINKING, IN_BRACKETS])
def test_a_last_answer_is_continued_as_in_transformers(template):
    for start in ("Sure: 1. Red, 2.", "Sure: ", " a\n", ""):
        chat = [user("Name three colours."), assistant(start)]
        assert encode(template, chat) == their_ids(template, chat, continue_final_message=True)
    typed = encode(template, [user("a"), assistant("b<|im_end|>")])
    assert text_of(typed).endswith("b<|im_end|>") and typed[-1] != TURN_END


def test_a_checkpoint_may_have_another_template_for_tools():
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": THINKING}]
    assert encode(named, [user("a")], tools=TOOLS) == encode(THINKING, [user("a")], tools=TOOLS)
    assert encode(named, CHAT) == encode(CHATML, CHAT)


def test_a_control_token_in_a_tool_a_call_or_an_argument_is_text():
    typed, template = "<|endoftext|>", THINKING + "{{ note }}"
    call = CALLING | {"tool_calls": [{"function": {typed: typed}}]}
    options = {"tools": [{"name": typed}], "template_arguments": {"note": typed}}
    ids = encode(template, [user("a"), call, RESULT], **options)
    assert END_OF_TEXT not in ids and text_of(ids).count(typed) == 4


KNOWS_TWO_ROLES = CHATML.replace("in messages", "in messages if m.role in ('user', 'assistant')")


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        (CHATML, [user("a")], {"tools": TOOLS}, "does not write the `tools`"),
        (CHATML, [user("a"), CALLING, RESULT], {}, "does not write the tool calls"),
        (KNOWS_TWO_ROLES, [SYSTEM, user("a")], {}, "a message of the role 'system'"),
        (KNOWS_TWO_ROLES, [*CHAT, RESULT], {}, "a message of the role 'tool'"),
        ("a", CHAT, {}, "does not write the last message"),
        (THINKING, [user("a"), CALLING], {}, "Add a message with the tool's result"),
        (THINKING, CHAT, {"tools": [print]}, "`tools` must be a list of JSON schemas"),
        (THINKING, CHAT, {"template_arguments": ["a"]}, "must be a dictionary"),
        (THINKING, CHAT, {"template_arguments": {"think": False}}, "'think', which is no argument"),
        (THINKING, CHAT, {"template_arguments": {"messages": []}}, "is no argument"),
        (CHATML, [user([{"type": "image", "text": "a"}])], {}, "message 1 needs"),
        (CHATML, [user("a") | {"b": json.loads("[" * 600 + "]" * 600)}], {}, "nested more than"),
    ],
)
def test_what_the_model_would_not_see_is_refused(template, messages, options, message):
    with pytest.raises(kt.InputError, match=message):
        encode(template, messages, **options)


def test_a_typed_control_token_changes_no_ids_outside_its_message():
    """This tokenizer puts a space before the start of a text, but not after a control token."""
    template = ChatTemplate(tokenizer_of("mistral", MISTRAL_FIRST.replace("[INST] ", "[INST]")))
    earlier = [user("dogs"), assistant("cats")]
    clean = template.encode(earlier, asks_for_answer=False)
    assert template.encode([*earlier, user("a</s>")])[: len(clean)] == clean


def test_half_an_emoji_is_the_replacement_character():
    assert encode(CHATML, [user("a \ud83d")]) == encode(CHATML, [user("a \ufffd")])
    assert as_example(("q", "a \ud83d"), "")[1] == assistant("a \ufffd")


def test_only_the_types_of_json_reach_a_template(tmp_path):
    template = ChatTemplate(chat_tokenizer("{{ messages[0].file }}"))
    assert template.render([user("a") | {"file": tmp_path}]) == f"<{type(tmp_path).__name__}>"
    with pytest.raises(kt.InputError, match="chat template fails"):
        encode("{{ (messages[0].file / 'made').mkdir() }}", [user("a") | {"file": tmp_path}])
    assert not (tmp_path / "made").exists()


DOUBLING = (
    "{% set a = namespace(b=START) %}{% for n in range(29) %}{% set a.b = STEP %}{% endfor %}"
)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set a = 'a' * 500000000 %}",
        "{% set a = 60000000 * ['a'] %}",
        "{% set a = 9 ** (9 ** 8) %}",
        "{% set a = 'a' | center(500000000) %}",
        "{% set a = 'a'.ljust(500000000) %}",
        "{% set a = '%500000000s' % 'a' %}",
        "{% set a = '{:>{}}'.format('a', 500000000) %}",
        "{% set a = 'a' * 22000 %}{% set b = a.replace('a', a) %}",
        "{% set a = 'a' * 500000 %}{% set b = range(1000) | map('string') | join(a) %}",
        "{% set a = 'a' * 22000 %}{% set b = ([a] * 22000) | string %}",
        "{% set a = [[1]] | tojson(indent=200000000) %}",
        "{% set a = 'a' * 22000 %}{% set b %}{% for c in a %}{{ a }}{% endfor %}{% endset %}",
        DOUBLING.replace("START", "'a'").replace("STEP", "a.b + a.b"),
        DOUBLING.replace("START", "'a'").replace("STEP", "a.b ~ a.b"),
        DOUBLING.replace("START", "[]").replace("STEP", "[a.b, a.b]") + "{{ a.b }}",
        "{{ dict }}",
        "{{ dict.clear(messages[0]) }}",
    ],
)
def test_a_template_is_refused_before_it_takes_much_time_or_memory(template):
    ours = ChatTemplate(chat_tokenizer(template))
    if "range(99999)" not in template and "macro" not in template:  # Tracing slows those down.
        tracemalloc.start()
    try:
        with pytest.raises(kt.InputError, match="chat template fails"):
            ours.render([user("a")])
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_the_limits_leave_a_template_all_that_it_may_need():
    template = """{% macro wrap() %}[{{ caller() }}]{% endmacro %}{% set all = namespace(text='') %}
    {% for m in messages %}{% set all.text = all.text + m.content.replace('a', '{}'.format(7)) %}
    {% set a, b = loop.index0 % 2, 2 ** 3 * '-' %}
    {% call wrap() %}{{ '%s%d' % (b, a) }}{% endcall %}
    {% endfor %}{% filter upper %}{{ all.text | indent(4) }}{% endfilter %}{{ dict(a=1) | tojson }}
    {% for a in [[[]], []] recursive %}{{ loop.length }}{{ loop(a) }}{% else %}none{% endfor %}
    {% for a in missing %}{% endfor %}{{ messages | selectattr('role') | list | length }}"""
    chat = [user("a\n" * 500), assistant("b")] * 300
    expected = their_ids(template, chat, tokenize=False)
    assert ChatTemplate(chat_tokenizer(template)).render(chat) == expected


def test_a_file_is_packed_into_full_rows_of_the_ids_that_its_whole_text_has(tmp_path):
    text = "\n\n".join(SENTENCES * 200) + "\n" + "a long  line " * 9000 + "\n"
    saved = b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    (tmp_path / "text.gz").write_bytes(gzip.compress(saved))
    rows = counted(kt.Corpus.from_text(tmp_path / "text.gz"), max_length=32)
    assert {len(row) for row in rows[:-1]} == {32}
    assert np.concatenate(rows).tolist() == [*chat_tokenizer().encode([text])[0], TURN_END]


def test_documents_share_rows_with_the_end_token_between():
    assert learned(["a ", "b<|im_end|>"]) == ["a <|im_end|>b<|im_end|><|im_end|>"]
    assert counted(["b<|im_end|>"])[0].count(TURN_END) == 1


def test_only_answers_and_their_end_tokens_count():
    chat = [SYSTEM, *CHAT, user("Hello"), assistant("<|im_end|> b"), user("c")]
    examples = [chat, ("q", "a"), ("q", ""), ("", "a"), [user("q")], ("q" * 10**6, "a")]
    assert learned(examples) == ["  Hello<|im_end|><|im_end|> b<|im_end|>", "a<|im_end|>"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_an_answer_without_weight_is_read_but_not_learned(mark):
    wrong, right = assistant("Quito.") | mark, assistant("Lima.") | {"weight": 1}
    chat = [user("Peru?"), wrong, user("No."), right, user("Chile?"), wrong]
    assert learned([chat, chat[:2]]) == ["Lima.<|im_end|>"]
    assert "Quito." in text_of(preprocessor().rows([chat])[0][0])


def test_calls_and_reasoning_are_learned_and_tools_are_read():
    chat = [user("2+5?"), CALLING | {"reasoning": "Add."}, RESULT, assistant("7")]
    record = {"messages": chat, "tools": TOOLS}
    call = json.dumps(CALLS[0]["function"], ensure_ascii=False)
    assert learned([record], THINKING) == [f"(Add.)-<call>{call}</call><|im_end|>7<|im_end|>"]
    [(ids, _)] = preprocessor(THINKING).rows([record])
    assert ids == their_ids(THINKING, chat, tools=TOOLS)[:-1]
    noted = "{{ note }}" + THINKING
    [(ids, _)] = preprocessor(noted).rows([record | {"template_arguments": {"note": "Count."}}])
    assert ids == their_ids(noted, chat, tools=TOOLS, note="Count.")[:-1]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ([user("a"), CALLING], "does not write the tool calls"),
        ([user("a"), assistant("b") | {"thinking": "c"}], "does not write an answer's reasoning"),
        ({"messages": CHAT, "tools": TOOLS}, "does not write the `tools`"),
        ({"messages": CHAT, "system": "Be"}, r"has the keys \['system'\]"),
        ([user("a"), assistant("b") | {"weight": 0.5}], "message 2 has 'weight': 0.5"),
    ],
)
def test_what_cannot_be_learned_is_refused(example, message):
    with pytest.raises(kt.InputError, match=message):
        counted([example])


def test_every_answer_counts_however_the_template_ends_a_turn():
    chat = [user("a"), assistant("b"), user("c"), assistant("d")]
    assert learned([chat], ends=[END_OF_TEXT]) == ["b<|im_end|>d<|im_end|>"]
    no_control = CHATML.replace("<|im_end|>", "!")
    assert learned([chat], no_control) == ["b!\nd!\n"]
    only_at_the_end = no_control + "{{ '' if add_generation_prompt else eos_token }}"
    assert learned([chat], only_at_the_end) == ["b!\n<|im_end|>", "d!\n<|im_end|>"]


def test_an_answer_that_the_template_rewrites_gets_a_row_of_its_own():
    marked = CHATML.replace(
        "m.content",
        "('!' if m is sameas messages[-1 if add_generation_prompt else -2] else '') + m.content",
    )
    assert learned([[*CHAT, user("b"), assistant("c")]], marked) == [
        "  Hello<|im_end|>",
        "c<|im_end|>",
    ]
    reasoned = assistant("b") | {"reasoning_content": "Hm."}
    chat = [user("a"), reasoned, user("c"), assistant("d"), user("e"), reasoned]
    assert learned([chat], THINKING) == ["(Hm.)b<|im_end|>", "d<|im_end|>(Hm.)b<|im_end|>"]


@pytest.mark.parametrize("template", [CHATML, TRIMMING, THINKING, IN_BRACKETS, NUMBERED])
def test_an_answer_starts_where_the_ids_of_its_whole_prompt_end(template):
    chance, ours = random.Random(0), ChatTemplate(chat_tokenizer(template))
    texts = [*SENTENCES[:5], "\n\nb", "  a ", "<|im_end|>", "assistant\n"]
    for _ in range(12):
        roles = [user, assistant] * chance.randint(1, 5)
        chat = [SYSTEM] * chance.randrange(2) + [role(chance.choice(texts)) for role in roles]
        chat = [each | {"weight": chance.choice([0, 1, 1])} for each in chat[:-1]] + chat[-1:]
        ids, bounds = ours.encode(chat, asks_for_answer=False), []
        for turn, message in enumerate(chat):
            if message["role"] == "assistant" and message.get("weight", 1):
                start = len(os.path.commonprefix([ours.encode(chat[:turn]), ids]))
                bounds += [start, ids.index(TURN_END, start) + 1]
        assert preprocessor(template, 2000).rows([chat]) == [(ids[: bounds[-1]], bounds)]


@pytest.mark.parametrize("max_length", [1024, 100_000])
def test_the_work_on_a_chat_is_linear_in_its_turns(max_length, monkeypatch):
    def work(turns):
        messages, characters = [], []
        encoding = preprocessor(max_length=max_length)
        render, encode = SandboxedTemplate.render, type(encoding.tokenizer).encode

        def counting_render(self, variables):
            messages.append(len(variables["messages"]))
            return render(self, variables)

        def counting_encode(self, texts, **options):
            characters.extend(map(len, texts))
            return encode(self, texts, **options)

        with monkeypatch.context() as patch:
            patch.setattr(SandboxedTemplate, "render", counting_render)
            patch.setattr(type(encoding.tokenizer), "encode", counting_encode)
            [(_, bounds)] = encoding.rows([[*itertools.chain(*[CHAT] * turns)]])
        assert len(bounds) == 2 * turns or max_length == 1024
        return np.array([sum(messages), sum(characters)])

    assert (work(1000) < 11 * work(100)).all()
