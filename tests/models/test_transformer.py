import keras
import numpy as np
import paper
import pytest
from helpers import (
    POSITIONS,
    assert_close,
    needs_tensorflow,
    numpy,
    run_program,
    small_model,
    token_batch,
)

import keras_transformer as kt


@pytest.mark.parametrize("normalize_first", [False, True])
def test_logits_follow_the_paper(normalize_first):
    options = {"num_layers": 2, "normalize_first": normalize_first}
    model, (x, _) = small_model(**options), token_batch()
    assert_close(model(x), paper.transformer(iter(model.get_weights()), *x.values(), **options))


@pytest.mark.slow
def test_base_has_the_papers_size():
    with keras.StatelessScope(initialize_variables=False):
        assert (
            kt.Transformer.from_preset("base", vocabulary_size=37_000).count_params() == 63_082_496
        )


def test_encode_and_decode_make_up_call():
    model, (x, _) = small_model(normalize_first=True), token_batch()
    source, target = x.values()
    assert_close(model.decode(target, model.encode(source), source != 0), model(x))


@pytest.mark.matrix
@pytest.mark.parametrize("mode", ["eager", "graph", "xla", "inner xla", "exported"])
def test_extra_padding_changes_nothing(mode, tmp_path):
    model, (x, _) = small_model(use_xla=mode == "inner xla"), token_batch()
    padded = {name: np.pad(ids, [(0, 1), (0, 3)]) for name, ids in x.items()}
    call = model
    if mode == "exported":
        tf = pytest.importorskip("tensorflow")
        model.export(
            tmp_path,
            verbose=False,
            input_signature=[dict.fromkeys(x, tf.TensorSpec([None, None], tf.int32))],
        )
        loaded = tf.saved_model.load(tmp_path)
        call = loaded.serve
    elif mode != "eager":
        model.compile(loss="mse", jit_compile=mode == "xla")
        call = model.predict_on_batch
    assert_close(numpy(call(padded))[:3, :4], model(x))


def test_changing_a_token_leaves_earlier_logits_identical():
    model, (x, _) = small_model(), token_batch(target_lengths=(6, 6, 6))
    before = numpy(model(x))
    x["decoder_token_ids"][:, 4] = 1
    np.testing.assert_array_equal(numpy(model(x))[:, :4], before[:, :4])


@pytest.mark.parametrize("positions", POSITIONS)
def test_only_positions_tell_word_order(positions):
    model, (x, _) = small_model(positions=positions), token_batch(source_lengths=(7, 7, 7))
    swapped = x | {"encoder_token_ids": x["encoder_token_ids"][:, [3, 1, 2, 0, 4, 5, 6]]}
    assert np.allclose(numpy(model(x)), numpy(model(swapped)), atol=1e-6, rtol=0) == (
        positions is None
    )


@needs_tensorflow
def test_learned_positions_refuse_longer_input_also_in_a_graph():
    import tensorflow as tf

    model = small_model(positions="learned", max_length=5)
    graph = tf.function(
        model.encode, input_signature=[tf.TensorSpec([None, None], tf.int32)], autograph=False
    )
    for encode, error in ((model.encode, ValueError), (graph, tf.errors.InvalidArgumentError)):
        with pytest.raises(error, match="end at `max_length` 5"):
            encode(np.ones((1, 6), "int32"))


@pytest.mark.slow
def test_a_compiled_model_reloads_in_a_new_process(tmp_path):
    model, ids = small_model(positions="learned", normalize_first=True), token_batch()[1]
    x = {"encoder_token_ids": ids, "decoder_token_ids": ids}
    model.compile(keras.optimizers.Adam(kt.TransformerSchedule(16, 10)), label_smoothing=0.3)
    for _ in range(3):
        model.train_on_batch(x, ids)
    model.save(tmp_path / "logits.keras")
    np.save(tmp_path / "ids.npy", ids)
    run_program("load_keras_files.py", tmp_path)
    expected = {"logits": model(x), "step": 3, "learning_rate": paper.learning_rate(4, 16, 10)}
    expected["next_losses"] = np.array([model.train_on_batch(x, ids)[0] for _ in range(2)])
    assert_close(dict(np.load(tmp_path / "outputs.npz")), expected)


def test_it_works_inside_a_functional_model():
    model, (x, _) = small_model(), token_batch()
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in x}
    assert_close(keras.Model(inputs, model(inputs))(x), model(x))


def test_generate_with_one_beam_takes_the_likeliest_token_of_the_uncached_model():
    model, source = small_model(), token_batch()[0]["encoder_token_ids"]
    written = np.full((3, 1), 2)
    for _ in range(4):
        logits = numpy(model({"encoder_token_ids": source, "decoder_token_ids": written}))
        written = np.column_stack([written, logits[:, -1, 4:].argmax(-1) + 4])
    options = {"num_beams": 1, "max_new_tokens": 4, "suppressed_token_ids": (1, 3)}
    assert_close(model.generate(source, **options), written[:, 1:], 0)


@pytest.mark.parametrize("typed", ["encoder_padding_masks", "encoder_pad_mask", "padding_mask"])
def test_a_mistyped_input_is_refused(typed):
    with pytest.raises(kt.InputError, match=f'"{typed}".*Rename it to "encoder_padding_mask"'):
        small_model()(token_batch()[0] | {typed: np.ones((3, 7), bool)})


def test_an_unknown_input_is_named():
    with pytest.warns(UserWarning, match="ignores the inputs .'source_ids'"):
        small_model()(token_batch()[0] | {"source_ids": np.ones((3, 2))})


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: kt.Transformer(50, hidden_dim=10, num_heads=4), "4 heads do not divide 10"),
        (lambda: kt.Transformer.from_preset("huge", 50), "`preset`.*tiny.*'huge'"),
        (lambda: small_model()(np.ones((1, 2))), "encoder_token_ids"),
        (lambda: small_model().encode(np.ones(3)), r"`encoder_token_ids`.*\(batch, length\)"),
        (lambda: small_model().compile(loss="mse", accumulation_steps=2), "built-in loss"),
    ],
)
def test_errors(action, message):
    with pytest.raises(ValueError, match=message):
        action()
