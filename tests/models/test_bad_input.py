"""What the models refuse by name, where they would otherwise give a wrong result or a raw error."""

import numpy as np
import pytest
from helpers import (
    BACKEND,
    SMALL_MODEL,
    assert_close,
    needs_tensorflow,
    small_language_model,
    small_model,
)
from keras import ops

import keras_transformer as kt

IDS = np.array([[5, 6, 7]], "int32")


@pytest.fixture(scope="module")
def transformer():
    return small_model()


@pytest.fixture(scope="module")
def language_model():
    return small_language_model()


@pytest.fixture(scope="module")
def encoder():
    return kt.EncoderModel(20, **SMALL_MODEL)


@pytest.mark.parametrize("bad", [-100, 5.5, 20, 2**32 + 5, np.nan])
def test_an_id_outside_the_vocabulary_is_refused(bad, transformer, language_model, encoder):
    if BACKEND == "jax" and bad > 2**31:
        pytest.skip("JAX cuts integers to 32 bits before a model sees them.")
    ids = np.array([[5, bad]])
    calls = [
        ("token_ids", lambda: encoder(ids)),
        ("segment_ids", lambda: encoder({"token_ids": IDS[:, :1], "segment_ids": ids[:, 1:]})),
        ("token_ids", lambda: language_model(ids)),
        ("token_ids", lambda: language_model.generate(ids, max_new_tokens=1)),
        ("token_ids", lambda: language_model.call_with_cache(ids, language_model.init_cache(1), 0)),
        ("encoder_token_ids", lambda: transformer.generate(ids)),
        ("prefix_token_ids", lambda: transformer.generate(IDS, prefix_token_ids=ids)),
        ("decoder_token_ids", lambda: transformer.decode(ids, transformer.encode(IDS))),
    ]
    for name, call in calls:
        with pytest.raises(kt.InputError, match=f"`{name}` must hold whole numbers"):
            call()


def test_a_masked_id_may_be_anything(encoder):
    found = encoder(
        {"token_ids": np.array([[5, 6, 7, -100]]), "padding_mask": np.arange(4)[None] < 3}
    )
    assert_close(found[:, :3], encoder(IDS))


def test_float_ids_that_mixed_precision_would_round_are_refused():
    model = kt.EncoderModel(300, **SMALL_MODEL, dtype="mixed_bfloat16")
    with pytest.raises(kt.InputError, match="`token_ids` must be integers"):
        model(np.array([[257.0]], "float32"))


@needs_tensorflow  # The other backends have no tensors of text, and say so themselves.
def test_text_is_not_taken_for_ids(language_model):
    with pytest.raises(kt.InputError, match="Tokenize it"):
        language_model.generate([["The", "capital"]], max_new_tokens=1)


@pytest.mark.parametrize("end", ["capital", -1, 20, 2.5, [3, 4]])
def test_an_end_token_must_be_in_the_vocabulary(end, language_model):
    with pytest.raises(kt.InputError, match="`end_token_id`"):
        language_model.generate(IDS, max_new_tokens=1, end_token_id=end)
    step, cache = language_model.call_with_cache, language_model.init_cache(1, 4)
    for search in (kt.greedy_search, kt.sample, kt.beam_search):
        with pytest.raises(kt.InputError, match="`end_token_id`"):
            search(step, IDS, cache, max_new_tokens=1, end_token_id=end)


def test_a_search_refuses_lengths_past_its_limits(transformer, language_model):
    for model in (transformer, language_model):
        with pytest.raises(kt.InputError, match="`max_new_tokens` .* 65537"):
            model.generate(IDS, max_new_tokens=10**9)
        with pytest.raises(kt.InputError, match="40,000 tokens.* 16,384"):
            model.generate(np.ones((1, 40_000), "int32"), max_new_tokens=1)
    with pytest.raises(kt.InputError, match="`max_extra_tokens`"):
        transformer.generate(IDS, max_extra_tokens=10**9)


def test_the_keys_of_transformers_are_answered_with_ours(transformer, language_model, encoder):
    theirs = {"input_ids": IDS, "attention_mask": IDS > 0}
    for model, inputs, advice in [
        (language_model, theirs, '"input_ids" to "token_ids", "attention_mask" to "padding_mask"'),
        (encoder, {"token_ids": IDS, "token_type_ids": 0 * IDS}, 'to "segment_ids"'),
        (transformer, theirs | {"decoder_input_ids": IDS}, 'to "encoder_padding_mask"'),
    ]:
        with pytest.raises(kt.InputError, match=advice):
            model(inputs)


@pytest.mark.matrix
@pytest.mark.parametrize("make", [small_model, small_language_model])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_search_that_meets_nan_says_so(make, num_beams):
    model = make(use_output_bias=True)
    model.output_bias.bias.assign(np.full(20, np.nan))
    with pytest.raises(kt.InputError, match="NaN.*bfloat16"):
        model.generate(IDS, max_new_tokens=3, num_beams=num_beams)


@pytest.mark.parametrize("search", [kt.greedy_search, kt.sample, kt.beam_search])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_so_does_one_that_meets_it_once_in_one_row(search, bad):
    def step(token_ids, cache, index):
        logits = np.zeros((*token_ids.shape, 5), "float32")
        spoilt = logits.copy()
        spoilt[-1, :, 2] = bad
        return ops.where(ops.equal(index, 1), spoilt, logits), cache

    with pytest.raises(kt.InputError, match="NaN"):
        search(step, np.ones((2, 1), "int32"), {}, max_new_tokens=4)
