"""The compiled searches of a model: few are made, fewer are kept, and they run as they are told."""

import keras
import numpy as np
import pytest
from helpers import assert_close, needs_tensorflow, small_language_model

import keras_transformer as kt
from keras_transformer.backend import compiling, hardware

IDS = np.array([[5, 6, 7]], "int32")


@pytest.fixture
def compilations(monkeypatch):
    """For each program that is made, whether it is XLA's."""
    made, compiled = [], compiling._compiled
    monkeypatch.setattr(compiling, "_compiled", lambda *a: made.append(a[3]) or compiled(*a))
    return made


def test_new_numbers_are_obeyed_without_a_new_program(compilations):
    model = small_language_model(tie_embeddings=False)
    for count, temperature, k, p, penalty in [(6, 0.5, 3, 0.9, 1.1), (9, 4.0, 12, 0.7, 3.0)]:
        options = {"max_new_tokens": count, "temperature": temperature, "top_k": k, "top_p": p}
        options |= {"repetition_penalty": penalty, "seed": 1}
        expected = kt.sample(model.call_with_cache, IDS, model.init_cache(1, 12), **options)
        assert_close(model.generate(IDS, **options), expected.token_ids, 0)
    assert len(compilations) == 1


def test_the_least_recently_used_program_is_dropped(compilations, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_PROGRAMS", 2)
    programs, counts = compiling.Programs(small_language_model()), []
    for key in "abacab":
        programs.get(key, lambda x: x + 1, ["int32"], xla=False)
        counts.append(len(compilations))
    assert counts == [1, 2, 2, 3, 3, 4]


@needs_tensorflow
def test_generate_obeys_jit_compile_on_a_gpu(compilations, monkeypatch):
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    model, found = small_language_model(tie_embeddings=False), []
    for model.jit_compile in (False, True):
        found.append(model.generate(IDS, max_new_tokens=3))
    assert compilations == [False, True]
    assert_close(*found, 0)


def test_generate_advises_when_memory_runs_out(monkeypatch):
    def allocate_a_petabyte(*_):
        keras.ops.convert_to_numpy(keras.ops.ones((2**24, 2**24)))

    monkeypatch.setattr(compiling, "_compiled", lambda *_: allocate_a_petabyte)
    with pytest.raises(kt.InputError, match="Memory ran out.*shorter prompts"):
        small_language_model().generate(IDS, max_new_tokens=1)
