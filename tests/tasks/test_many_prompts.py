"""Shared beginnings, and rows that come and go, against decoding without any cache."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from generators import SIZE, chat_tokenizer
from helpers import BACKEND, needs_tensorflow, numpy, small_language_model
from keras import ops

import keras_transformer as kt
from keras_transformer.decoding import drafts
from keras_transformer.decoding.logits import draw
from keras_transformer.tasks.generate import beginnings, programs, scheduler
from keras_transformer.tasks.generate.batch import Batch
from keras_transformer.tasks.generate.groups import grouped

ENDS = list(range(100, 120))
grows = pytest.mark.skipif(BACKEND == "jax", reason="XLA's shapes are fixed.")


class OwnCache(kt.attention.AttentionMethod):
    """A user's method, which takes cached keys for a tensor."""

    supports = ("causal", "cache")

    def attend(self, query, key, value, context):
        return kt.attention.Longformer(200).attend(query, key, value, context)

    def attend_with_cache(self, query, key, value, cache, index, context):
        assert len(cache.key.shape) == 4
        return super().attend_with_cache(query, key, value, cache, index, context)


def new_generator(**options):
    """Its weights are such that each output is another, and every token of the prompt matters."""
    plain = {"pad_token_id": None, "tie_embeddings": False, "use_bias": False}
    options = {"positions": "rotary", "num_key_value_heads": 1, "num_layers": 2} | options
    model = small_language_model(SIZE, scale_embeddings=False, **plain, **options)
    model.set_weights([a * 2 if a.ndim > 1 else np.ones_like(a) for a in model.get_weights()])
    return kt.Generator(model, chat_tokenizer(), context_length=90, end_token_ids=ENDS)


@pytest.fixture(scope="module")
def shared_generator():
    return new_generator(num_layers=1)


@pytest.fixture
def generator(shared_generator):
    weights = shared_generator.model.get_weights()
    yield shared_generator
    shared_generator.model.set_weights(weights)
    shared_generator._engine._beginnings = beginnings.Beginnings()


@pytest.fixture
def tokens_read(monkeypatch):
    """The real tokens of each pass through the model."""
    read, counts = programs.StepPrograms.read, []

    def counting(self, token_ids, *others):
        counts.append(int((token_ids >= 0).sum()))
        return read(self, token_ids, *others)

    monkeypatch.setattr(programs.StepPrograms, "read", counting)
    return counts


def letters(chance, count):
    """Each is one token."""
    return "".join(chance.choices("QZXJ", k=count))


def completed(generator, prompts, **options):
    options = generator.options.overridden(**options)
    rows = generator._begin(prompts, {}, options)
    list(generator._engine.complete(rows, options))
    return rows


def assert_as_without_a_cache(model, rows, is_drawn=False):
    """Each token must be the one that the logits of the whole text before it choose."""
    texts = [row.prompt + row.token_ids[:-1] for row in rows]
    width = max(map(len, texts))
    logits = numpy(model(np.array([text + [0] * (width - len(text)) for text in texts])))
    for row, text, its in zip(rows, texts, logits, strict=True):
        its = its[len(row.prompt) - 1 : len(text)].astype("float64")
        ranked, ranks = np.argsort(-its), np.zeros(len(its), int)
        if is_drawn:
            bounds = np.exp(np.take_along_axis(its, ranked, 1)[:, :5]).cumsum(1)
            draws = numpy(draw(np.int32(row.seed), np.arange(len(its), dtype="int32")))
            ranks = (bounds < draws[:, None] * bounds[:, -1:]).sum(1)
        assert row.token_ids == ranked[np.arange(len(its)), ranks].tolist()
        assert row.done and not set(row.token_ids[:-1]) & set(ENDS)


def check_random_calls(generator, monkeypatch, calls):
    chance = random.Random(0)
    stems = ["", letters(chance, 45), letters(chance, 40)]
    stems += [stems[1] + letters(chance, 25), stems[1][:20]]
    monkeypatch.setattr(scheduler, "_FIXED_SAVING", 64)
    monkeypatch.setattr(scheduler, "_MOST_RECENT", 5)
    monkeypatch.setattr(programs, "TOKENS_A_READ", 32)
    for call, count in enumerate([20, 1, 9, 2, 14, 3, 24, 1][:calls]):
        monkeypatch.setattr(scheduler, "BATCH_SLOTS", chance.choice([4, 7]) * 256)
        monkeypatch.setattr(scheduler, "_MOST_COPIED", chance.choice([100, 4096]))
        prompts = [
            chance.choice(stems) + letters(chance, chance.randrange(12)) for _ in range(count)
        ]
        options = {"top_k": 5, "seed": call} if call % 3 == 2 else {}
        rows = completed(generator, prompts, max_new_tokens=12, **options)
        assert_as_without_a_cache(generator.model, rows, bool(options))


def test_a_rows_tokens_depend_on_no_other_row_and_no_earlier_call(generator, monkeypatch):
    check_random_calls(generator, monkeypatch, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"positions": "learned", "max_length": 90, "num_key_value_heads": 2, "value_dim": 5},
        {"positions": "alibi", "attention_window": (7, None)},
        {"positions": "bucketed"},
        {"rotary_scaling": kt.RotaryScaling("yarn", 4, 16)},
        {"attention_method": kt.attention.Longformer(8)},
        {"attention_method": kt.attention.Performer(8)},
        {"attention_method": OwnCache()},
    ],
    ids=lambda options: str(next(iter(options.values())))[:13],
)
def test_so_it_is_with_any_positions_and_any_attention(options, monkeypatch):
    check_random_calls(new_generator(**options), monkeypatch, 3)


@pytest.mark.slow
@grows
def test_no_draft_cuts_the_cache_of_a_last_row_that_has_padding(monkeypatch):
    monkeypatch.setattr(drafts, "may_have_proposal", lambda text: True)
    monkeypatch.setattr(drafts, "proposal", lambda text, _, room: text[: ops.minimum(room, 2)])
    generator = new_generator(attention_method=OwnCache(), num_layers=1)
    # The context ends the long prompt's output early, and the short one goes on alone.
    rows = completed(generator, ["J" * 89, "QZX" * 3], max_new_tokens=12)
    assert len(rows[1].token_ids) > len(rows[0].token_ids) + 2
    assert_as_without_a_cache(generator.model, rows)


@pytest.mark.slow
def test_so_it_is_with_fixed_shapes(monkeypatch, tokens_read):
    monkeypatch.setattr(programs, "decodes_under_xla", lambda model: True)
    generator, stem = new_generator(num_layers=1), letters(random.Random(0), 60)
    monkeypatch.setattr(scheduler, "_FIXED_SAVING", 64)
    for prompts in ([stem + "Q", stem + "ZZ", stem + "XJX", "JJ"], [stem + "JQZX"]):
        assert_as_without_a_cache(generator.model, completed(generator, prompts, max_new_tokens=3))
    assert sum(tokens_read) < 2 * len(stem)


@grows
def test_each_beginning_is_read_once_and_then_kept(generator, tokens_read):
    chance = random.Random(1)
    system, odd = "Q" + letters(chance, 39), "Z" + letters(chance, 9)
    stems = [system + first + letters(chance, 29) for first in "XJ"]
    prompts = [stem + ending for stem in stems for ending in ("QQ", "ZQ", "XQ", "JQ")] + [odd]
    first = generator.generate(prompts, max_new_tokens=1)
    assert sum(tokens_read) == 40 + 2 * 30 + 8 * 2 + 10
    tokens_read.clear()
    assert generator.generate(prompts, max_new_tokens=1) == first
    assert sum(tokens_read) == 8 * 2 + 10
    tokens_read.clear()
    generator.generate([stems[0] + "ZZZ"], max_new_tokens=1)
    assert tokens_read == [3]


@grows
def test_a_waiting_prompt_takes_a_finished_rows_place(generator, monkeypatch):
    chance, step, batches = random.Random(2), Batch.step, []
    prompts = [letters(chance, 10) for _ in range(24)]
    texts = generator.generate(prompts, max_new_tokens=20)
    stop = max("abcdefghijklmnopqrstuvwxyz", key=lambda a: len({text.find(a) for text in texts}))

    def recorded(self):
        batches.append([len(self.rows[number].token_ids) for number in self.running])
        step(self)

    monkeypatch.setattr(Batch, "step", recorded)
    monkeypatch.setattr(scheduler, "BATCH_SLOTS", 6 * 256)
    stopped = generator.generate(prompts, max_new_tokens=20, stop=stop)
    assert stopped == [text.partition(stop)[0] for text in texts] != texts
    assert max(map(len, batches)) == 6 and any(len(set(counts)) > 2 for counts in batches)


def swap_two_rows(model):
    table = numpy(model.token_embedding.embeddings).copy()
    ids = [chat_tokenizer().encode([letter])[0][0] for letter in "QZ"]
    table[ids] = table[ids[::-1]]
    model.token_embedding.embeddings.assign(table)


def train(model):
    model.compile("sgd")
    model.optimizer.learning_rate = 0.3
    ids = np.array(chat_tokenizer().encode(["QZXJQZXJ"]))
    model.train_on_batch(ids[:, :-1], ids[:, 1:])


def add_lora(model):
    before = set(map(id, model.weights))
    model.enable_lora(2)
    for weight in model.weights:
        if id(weight) not in before:
            weight.assign(np.random.default_rng(0).normal(size=weight.shape))


@pytest.mark.parametrize(
    "change",
    [swap_two_rows, *(pytest.param(each, marks=pytest.mark.slow) for each in (train, add_lora))],
)
def test_what_other_weights_have_read_is_not_used(generator, change):
    generator = generator if change is swap_two_rows else new_generator(num_layers=1)
    prompts = ["Q" * 69 + "X"]
    [before] = completed(generator, prompts, max_new_tokens=8)
    change(generator.model)
    [after] = completed(generator, prompts, max_new_tokens=8)
    assert_as_without_a_cache(generator.model, [after])
    assert after.token_ids != before.token_ids


def test_threads_and_paused_streams_share_the_store(generator):
    chance = random.Random(4)
    stem = letters(chance, 64)
    prompts = [stem + letters(chance, 5) for _ in range(6)]
    endless = {"max_new_tokens": 6, "top_k": 5, "seed": 1}
    paused = generator.stream(prompts[0], **endless)
    first = next(paused)
    with ThreadPoolExecutor(3) as threads:
        calls = [prompts[:4], prompts[4:5], prompts[2:], prompts[:1]]
        found = list(threads.map(lambda each: completed(generator, each, **endless), calls))
    assert_as_without_a_cache(generator.model, [row for rows in found for row in rows], True)
    assert first + "".join(paused) == found[-1][0].take_text()


@pytest.mark.slow
@needs_tensorflow
def test_in_16_bits_no_call_reads_less_for_an_earlier_one(tokens_read):
    generator, prompts = new_generator(dtype="mixed_bfloat16"), ["Q" * 70 + a for a in "ZXJ"]
    assert generator.generate(prompts, max_new_tokens=1) == generator.generate(
        prompts, max_new_tokens=1
    )
    assert tokens_read == [70, 3, 70, 3]


def test_the_store_stays_within_its_bound(monkeypatch):
    def beginning(token_id, length):
        return beginnings.Beginning((token_id,) * length, [np.zeros((1, 1, length, 2), "float32")])

    def known():
        return [store.known_length([token_id] * 200) for token_id in range(4)]

    monkeypatch.setattr(beginnings, "KEPT_BYTES", 100 * 8)
    store = beginnings.Beginnings()
    for token_id, length in [(0, 20), (0, 40), (1, 30), (2, 30)]:
        store.keep(beginning(token_id, length))
    assert known() == [40, 30, 30, 0]
    store.keep(beginning(0, 10))  # This only marks the longer one as used.
    store.keep(beginning(3, 20))
    assert known() == [40, 0, 30, 20] and not copy.deepcopy(store).known_length([0])
    store.keep(beginning(1, 150))
    assert known() == [0, 100, 0, 0]


def test_thousands_of_prompts_that_each_extend_the_last_are_grouped():
    rows = [SimpleNamespace(prompt=[1] * length) for length in range(1, 1200)]
    groups = grouped(rows)
    assert sum(len(group.rows) for group in groups) == len(rows)
    assert all(len(each.beginning) < len(each.rows[0].prompt) for each in groups)
