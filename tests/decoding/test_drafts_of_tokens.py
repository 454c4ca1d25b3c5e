"""Drafts give the text that the search gives without them, in fewer steps."""

import numpy as np
import pytest
from generators import SIZE, chat_tokenizer, user
from helpers import BACKEND, numpy, small_language_model
from keras import ops

import keras_transformer as kt
from keras_transformer.decoding.drafts import may_have_proposal, next_least_match, proposal
from keras_transformer.decoding.loop import add_draft
from keras_transformer.options.generation import GenerationOptions
from keras_transformer.tasks.generate.keras_engine import decoding_config
from keras_transformer.tasks.generate.programs import StepPrograms

PROMPTS = ["The cats sat. The cats sat. The", "a", "Köln Köln Köln ran", [user("Two dogs, dogs?")]]


def by_brute_force(text, least_match, room):
    def match(end):
        pairs = zip(text[end::-1], text[::-1], strict=False)
        return min([a == b for a, b in [*pairs, (0, 1)]].index(False), 32)

    length, end = max(((match(end), end) for end in range(len(text) - 1)), default=(0, 0))
    copy = list(text)
    for place in range(min(room, 15 if length < 32 else 31) if length >= least_match else 0):
        copy.append(copy[end + 1 + place])
    return copy[len(text) :]


def test_a_proposal_continues_the_longest_and_latest_match():
    chance = np.random.default_rng(0)
    for _ in range(60):
        text = chance.integers(0, chance.integers(1, 5), chance.integers(1, 50)).tolist()
        numbers = int(chance.integers(1, 6)), int(chance.integers(0, 40))
        found = proposal(ops.array(text, "int32"), *(ops.array(n, "int32") for n in numbers))
        assert numpy(found).tolist() == by_brute_force(text, *numbers)
        assert may_have_proposal(text) == bool(by_brute_force(text, 3, 1))


def test_failures_double_the_match_that_is_needed_and_a_success_resets_it():
    needed = [3]
    for kept in (1, 2, 1, 1, 1, 9):
        needed.append(int(next_least_match(needed[-1], kept)))
    assert needed == [3, 6, 12, 24, 32, 32, 3]


@pytest.fixture(scope="module")
def generator():
    """Like most random models, it soon writes in circles, and now and then leaves one."""
    model = small_language_model(SIZE, positions="rotary", num_key_value_heads=1)
    return kt.Generator(model, chat_tokenizer(), end_token_ids=[100], max_new_tokens=60)


@pytest.mark.matrix
@pytest.mark.skipif(BACKEND == "jax", reason="XLA's shapes are fixed.")
@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.1, "no_repeat_ngram_size": 9}, {"top_k": 2, "seed": 1}],
    ids=str,
)
def test_the_text_is_the_same_in_fewer_steps(generator, options, monkeypatch):
    expected = [generator.generate([prompt], draft="none", **options)[0] for prompt in PROMPTS]
    run, outcomes = StepPrograms.run, []

    def recorded(self, part, state, *tensors):
        after = run(self, part, state, *tensors)
        if part is add_draft:
            outcomes.append((int(after.index - state.index) - 1, len(tensors[1])))
        return after

    monkeypatch.setattr(StepPrograms, "run", recorded)
    assert ["".join(generator.stream(each, **options)) for each in PROMPTS] == expected
    assert any(0 < right < size for right, size in outcomes), "No draft was partly right."
    assert generator.generate(PROMPTS, **options) == expected


def test_a_chat_and_a_stop_string_end_where_they_would_without_drafts(generator):
    chats = [generator.chat(draft=draft, max_new_tokens=20) for draft in ("none", "prompt")]
    for message in ("a a a", "The cats", "b"):
        assert len({"".join(chat.stream(message)) for chat in chats}) == 1
    (text,) = generator.generate(PROMPTS[:1], draft="none")
    stopped = generator.generate(PROMPTS[:1], stop=text[-6:], draft="prompt")
    assert stopped == [text[: text.index(text[-6:])]]


def test_drafts_are_the_default_only_where_rounding_leaves_the_text_alone(generator):
    rounding = small_language_model(dtype="mixed_bfloat16")
    found = [
        decoding_config(GenerationOptions(**options), (), model).drafts
        for options in ({}, {"draft": "prompt"}, {"draft": "none"})
        for model in (generator.model, rounding)
    ]
    assert found == [True, False, True, True, False, False]


def test_another_kind_of_draft_is_refused(generator):
    with pytest.raises(kt.InputError, match="`draft`"):
        generator.generate(["a"], draft="model")
