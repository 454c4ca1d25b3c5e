"""The SavedModel's search, run op by op so that its work can be counted."""

import numpy as np
import pytest
from generators import SIZE, chat_tokenizer
from helpers import needs_tensorflow, small_language_model

import keras_transformer as kt
from keras_transformer.decoding.config import DecodingConfig
from keras_transformer.models.stack import Decoder

tf = pytest.importorskip("tensorflow")

from keras_transformer.tasks.generate.graph.search import Settings, continued  # noqa: E402
from keras_transformer.tasks.generate.graph.text import OutputText  # noqa: E402
from keras_transformer.tokenizers.graph.json_tokenizer import GraphJsonTokenizer  # noqa: E402

pytestmark = needs_tensorflow


def random_ids(count, seed):
    return np.random.default_rng(seed).integers(3, SIZE, count).tolist()


def ragged(rows):
    return tf.ragged.constant(rows, tf.int32, ragged_rank=1, row_splits_dtype=tf.int32)


@pytest.fixture
def reads(monkeypatch):
    """The real tokens of each pass of the model."""
    step, counts = Decoder.step, []

    def counting(decoder, token_ids, cache, index, mask=None):
        counts.append(np.size(token_ids) if mask is None else np.sum(mask))
        return step(decoder, token_ids, cache, index, mask)

    monkeypatch.setattr(Decoder, "step", counting)
    tf.config.run_functions_eagerly(True)
    yield counts
    tf.config.run_functions_eagerly(False)


def searched(model, prompts, limits, holds_stop=None, temperature=0.0, **options):
    config, ones = DecodingConfig(**options).sampling(1.0, None, None), tf.ones(len(prompts))
    seeds = tf.ones(len(prompts), tf.int32)
    settings = Settings(tf.constant(limits), temperature * ones, 0.3 * ones, seeds, ones > 0)
    return continued(model, ragged(prompts), settings, config, 1000, holds_stop)[0].to_list()


def is_likeliest(model, prompt, new):
    """By one pass over the whole text, with no cache."""
    logits = model(np.array([prompt + new[:-1]]))[0, len(prompt) - 1 :]
    return np.argmax(logits, -1).tolist() == new


@pytest.mark.matrix
@pytest.mark.parametrize(
    "options",
    [
        {"positions": "rotary", "attention_window": 5, "num_key_value_heads": 1},
        {"positions": "learned"},
        {"positions": "alibi"},
        {"positions": "bucketed"},
        {"attention_method": kt.attention.Performer(8)},
    ],
    ids=["window", "learned", "alibi", "bucketed", "performer"],
)
def test_each_shared_beginning_is_read_once(options, reads):
    model = small_language_model(SIZE, pad_token_id=None, **options)
    first, second, odd = (random_ids(size, size) for size in (150, 200, 90))
    ends = [random_ids(size, size) for size in (1, 4, 9)]
    prompts = [odd, *(beginning + end for end in ends for beginning in (first, second))]
    # The first row has an error, and the last one's limit puts it into another batch.
    limits = [0, *[2] * 6, 3]
    found = searched(model, [first[:7], *prompts], limits)
    assert list(map(len, found)) == limits
    unshared = len(odd) + 2 * sum(map(len, ends))
    assert sum(reads) == len(first + second) + unshared + sum(limits) - len(prompts)
    assert all(is_likeliest(model, *each) for each in zip(prompts, found[1:], strict=True))


@pytest.fixture(scope="module")
def model():
    return small_language_model(SIZE, pad_token_id=None)


def test_repeats_are_found_across_the_end_of_a_shared_beginning(model, reads):
    beginning = random_ids(70, 0)
    [[likeliest]] = searched(model, [[*beginning, 5]], [1])
    options = {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2}
    beginning[:3] = beginning[-1], 5, likeliest
    prompts = [[*beginning, 5], [*beginning, 6, 7, 8], beginning + beginning[:1]]
    alone = [searched(model, [prompt], [2], **options)[0] for prompt in prompts]
    assert searched(model, prompts, [2] * 3, **options) == alone and alone[0][0] != likeliest
    assert searched(model, prompts[:1] * 2, [2] * 2, **options) == alone[:1] * 2


@pytest.fixture(scope="module")
def parrot():
    """It writes "a" again and again."""
    model = small_language_model(SIZE, use_output_bias=True, pad_token_id=None)
    model.output_bias.bias.assign(100 * np.eye(SIZE)[chat_tokenizer().encode(["a"])[0][0]])
    return model


@pytest.mark.parametrize("temperature", [0.0, 0.5])
def test_a_row_that_is_alone_checks_drafts(parrot, temperature, reads):
    [[a]] = chat_tokenizer().encode(["a"])
    assert searched(parrot, [[a] * 5], [33], None, temperature, drafts=True) == [[a] * 33]
    assert reads == [4, 16, 16, 1]


def test_a_stop_string_ends_the_search_and_a_draft_changes_no_text(parrot, reads):
    tokenizer = chat_tokenizer()
    graph, [[a], [b], [c]] = GraphJsonTokenizer(tokenizer), tokenizer.encode(["a", "b", "c"])
    found = searched(parrot, [[b], [c]], [500, 500], OutputText(graph, ["aaa"]).holds_stop)
    assert found == [[a] * 3] * 2 and len(reads) == 3
    # Python stops at "b", before "abc" is whole.
    text = OutputText(graph, ["abc", "b", "\ufffd"])
    texts, was_cut = text.before_stop(ragged([[a, b, c, a], [c], []]), tf.constant([True] * 3))
    assert texts.numpy().tolist() == [b"a", b"c", b""] and was_cut.numpy().tolist() == [1, 0, 0]
    half_a_character = tokenizer.encode(["☃"])[0][:1]
    assert not text.holds_stop(ragged([half_a_character]), tf.constant([True]))
