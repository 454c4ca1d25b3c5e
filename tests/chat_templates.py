"""Templates in the layouts that published chat models use, and random conversations for them."""

import json
import random

from generators import chat_tokenizer
from llama_tokenizers import llama_3, mistral, qwen
from small_tokenizers import random_texts, wrapped
from tokenizers import Tokenizer

# A default system message, unless the chat begins with one
SMOLLM = """
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe kind.<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>%s\\n%s<|im_end|>\\n' % (m.role, m.content) }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# There is always a system turn, with today's date in it. All contents are trimmed.
LLAMA_3 = """
{%- macro header(a) %}{{ '<|start_header_id|>' ~ a ~ '<|end_header_id|>\\n\\n' }}{% endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token ~ header('system') ~ 'Today: ' ~ strftime_now('%d %b %Y') ~ '\\n\\n' }}
{{- (messages[0].content | trim if has_system else '') ~ eos_token }}
{%- for m in messages[1 if has_system else 0:] %}
  {%- if 'tool_calls' in m %}{{ header(m.role) ~ m.tool_calls | tojson ~ eos_token }}
  {%- else %}{{ header(m.role) ~ m.content | trim ~ eos_token }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

QWEN = """
{%- for m in messages %}
  {%- if loop.first and m.role != 'system' %}{{ '<|im_start|>system\\nHelp.<|im_end|>\\n' }}
  {%- endif %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' ~ m.content }}
  {%- for call in m.tool_calls or [] %}{{ '\\n<tool_call>' ~ call | tojson }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# As in Qwen 3, an earlier answer loses its reasoning.
QWEN_3 = QWEN.replace(
    "m.content", "(m.content.split('</think>')[-1] if m.role == 'assistant' else m.content)"
)

# The roles must alternate, and a system message goes into the user's turn at which FOLD is true.
_MISTRAL = """
{%- set has_system = messages[0].role == 'system' %}{{ bos_token }}
{%- for m in messages[1 if has_system else 0:] %}
  {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Take turns.') }}
  {%- elif m.role == 'assistant' %}{{ ' ' ~ m.content | trim ~ eos_token }}
  {%- elif has_system and FOLD %}
    {{- '[INST] ' ~ messages[0].content ~ '\\n\\n' ~ m.content ~ '[/INST]' }}
  {%- else %}{{ '[INST] ' ~ m.content ~ '[/INST]' }}{% endif %}
{%- endfor %}"""
MISTRAL_FIRST, MISTRAL_LAST = (_MISTRAL.replace("FOLD", a) for a in ("loop.first", "loop.last"))
MISTRAL_LAST_QUESTION = _MISTRAL.replace("FOLD", "loop.revindex <= 2")

_LAYOUTS = {
    "llama 3": (llama_3, ["<|start_header_id|>", "<|end_header_id|>"]),
    "qwen": (qwen, ["<|im_start|>"]),
    "mistral": (mistral, ["[INST]", "[/INST]"]),
}


def tokenizer_of(family, template):
    if family == "smollm":
        return chat_tokenizer(template)
    make, controls = _LAYOUTS[family]
    _, description, config = make()
    library = Tokenizer.from_str(json.dumps(description))
    library.add_special_tokens(controls)
    tokens = {"bos_token": "<s>", "eos_token": "</s>"} | config
    return wrapped(library, **tokens, chat_template=template)


def random_chats(count, controls, seed=0):
    """Mostly in turns. Some messages are blank, and some spell a control token or half of one."""
    chance = random.Random(seed)
    texts = [*random_texts(100, seed), *["", " ", "\n", " Hi\n", '"\\', "\\u0041"] * 3]

    def content():
        control = chance.choice(controls)
        typed = chance.choice([control, control[:-1], *[""] * 8])
        return chance.choice(texts) + typed + chance.choice(["", chance.choice(texts)])

    def chat():
        roles = ["system"] * chance.randrange(2) + ["user", "assistant"] * 6
        roles = roles[: chance.randint(1, 12)]
        if chance.random() < 0.25:
            roles[chance.randrange(len(roles))] = chance.choice(["system", "user", "assistant"])
        return [{"role": role, "content": content()} for role in roles]

    return [chat() for _ in range(count)]


def spelled(chat, chance):
    """As JSON, in one of the many ways in which clients write it."""

    def message(each):
        fields, text = dict(each), each["content"]
        if chance.random() < 0.3:
            cut = chance.randint(0, len(text))
            fields["content"] = [{"type": "text", "text": text[:cut]}, {"text": text[cut:]}]
        if chance.random() < 0.3:
            fields |= {"tool_calls": None, "meta": [{"role": "x", "content": [-1.5e9, {}]}, True]}
        return dict(chance.sample(list(fields.items()), len(fields)))

    style = {"ensure_ascii": chance.random() < 0.5, "indent": chance.choice([None, 0, "\t"])}
    style["separators"] = chance.choice([(",", ":"), (" ,\r\n", " : ")])
    return json.dumps(list(map(message, chat)), **style)
