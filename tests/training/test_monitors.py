"""What the callbacks show in TensorBoard, for our models and for a user's own."""

import contextlib

import keras
import numpy as np
import pytest
from helpers import SMALL_MODEL, assert_close, needs_tensorflow, numpy, randomize
from small_tokenizers import small_tokenizer
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
from werkzeug.test import Client

import keras_transformer as kt
from keras_transformer.training import tensorboard_files
from keras_transformer.training.selection import Pictures
from keras_transformer.training.strategy import choose_devices

IDS = np.random.default_rng(0).integers(4, 400, (8, 5)).astype("int32")
LABELS, TEXT = IDS[:, 0] % 2, "two $dogs$"


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def projected(log_dir):
    """The names and the vectors that TensorBoard's own plugin serves to the browser."""
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(log_dir)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(log_dir))
    routes = ProjectorPlugin(TBContext(logdir=str(log_dir), data_provider=provider))

    def get(route, **query):
        response = Client(routes.get_plugin_apps()[route]).get(query_string=query)
        assert response.status_code == 200, response.text
        return response

    (run,) = get("/runs").json
    entry = get("/info", run=run).json["embeddings"][-1]
    names, tensor = (get(r, run=run, name=entry["tensorName"]) for r in ("/metadata", "/tensor"))
    lines = [line for line in names.text.splitlines() if line.strip()]  # As the browser reads them
    return lines, np.frombuffer(tensor.data, "float32").reshape(entry["tensorShape"])


def encoder(**options):
    return randomize(kt.EncoderModel(400, **SMALL_MODEL | options))


def listener():
    return kt.Transformer(400, source_embedder=keras.layers.Dense(16), **SMALL_MODEL)


def users_model(body):
    ids = keras.Input((None,), dtype="int32")
    states = keras.layers.GlobalAveragePooling1D()(body(ids))
    return keras.Model(ids, keras.layers.Dense(2, "softmax")(states))


def shown(callback, model):
    """What `fit` does with a callback, without the cost of a training step."""
    model.compile("sgd", "mse")
    callback.set_model(model)
    callback.on_train_begin()
    callback.on_epoch_end(0, {})
    callback.on_train_end()


def test_validation_curves_share_the_tags_and_steps_of_the_training_curves(tmp_path):
    model = kt.LanguageModel(400, **SMALL_MODEL)
    model.compile("sgd", label_smoothing=0.0)
    data = (IDS[:, :-1], IDS[:, 1:])
    options = {"callbacks": [kt.callbacks.TensorBoard(tmp_path, 2)], "verbose": 0}
    logs = model.fit(*data, batch_size=4, epochs=2, validation_data=data, **options).history
    found = curves(tmp_path / "validation")
    assert found.keys() == {"loss", "accuracy", "perplexity"} <= curves(tmp_path / "train").keys()
    assert_close(found["loss"], [*zip((2, 4), logs["val_loss"], strict=True)])
    assert_close(found["perplexity"], [*zip((2, 4), np.exp(logs["val_loss"]), strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize("is_mirrored", [False, pytest.param(True, marks=needs_tensorflow)])
def test_a_users_model_with_any_loss_gets_all_of_it(is_mirrored, tokenizer, tmp_path):
    with choose_devices().scope() if is_mirrored else contextlib.nullcontext():
        model = users_model(body := encoder())
        metrics = [] if is_mirrored else [keras.metrics.F1Score()]  # It has a value for each class.
        model.compile(keras.optimizers.SGD(0.5), "huber", metrics=metrics)
    data = (IDS, np.eye(2, dtype="float32")[LABELS])
    callbacks = [
        kt.callbacks.TensorBoard(tmp_path, 2, tokenizer=tokenizer),
        kt.callbacks.AttentionImages(TEXT, tokenizer, tmp_path),
    ]
    logs = model.fit(*data, 4, validation_data=data, callbacks=callbacks, verbose=0).history
    training, validation = curves(tmp_path / "train"), curves(tmp_path / "validation")
    assert_close(training["loss"], [(2, logs["loss"][0])])
    assert_close(validation["loss"], [(2, logs["val_loss"][0])])
    assert training["learning_rate"] == [(2, 0.5)]
    if metrics:
        assert_close(validation["f1_score/1"], [(2, logs["val_f1_score"][0][1])])
    names, vectors = projected(tmp_path)
    assert len(names) == 400 and names[300:] == tokenizer.pieces(range(300, 400))
    assert_close(vectors, body.token_embedding.embeddings)
    assert EventAccumulator(str(tmp_path / "attention")).Reload().Images("attention/encoder")


def test_two_callbacks_write_one_file_and_no_point_twice(tmp_path):
    model = users_model(keras.layers.Embedding(400, 2))
    model.compile("sgd", "mse")
    for callback in (kt.callbacks.TensorBoard(tmp_path), kt.callbacks.TensorBoard(tmp_path)):
        callback.set_model(model)
        callback.on_epoch_end(0, {"val_bleu": 7.0, "val_note": "text", "loss": 1.0})
    assert curves(tmp_path / "validation") == {"bleu": [(0, 7.0)]}
    assert len([*(tmp_path / "validation").iterdir()]) == 1


def test_train_writes_the_projector(trained, translator):
    names, vectors = projected(trained / "logs")
    assert names[300:] == translator.tokenizer.pieces(range(300, 400))
    assert_close(vectors, np.load(trained / "checkpoints/step-00000400.npz")["weights/0"])


class OddPieces:
    ALL = ["a\tb", "\n", " ", "", "\r\n", "\u2028", "\u00a0", "\ufeff", "<b>é</b>", "last"]
    vocabulary_size = len(ALL)

    def pieces(self, token_ids):
        return [self.ALL[each] for each in token_ids]


def project(folder, table):
    layer = keras.layers.Embedding(*table.shape, weights=[table])
    callback = kt.callbacks.TensorBoard(folder, tokenizer=OddPieces())
    callback.set_params({})
    model = users_model(layer)
    model.compile("sgd", "mse")
    callback.set_model(model)
    callback.on_train_begin()
    callback.on_train_batch_end(0, {"loss": 1.0})
    callback.on_train_end()
    return projected(folder)


def test_no_name_and_no_value_shifts_the_projectors_rows(tmp_path):
    table = np.arange(24, dtype="float32").reshape(12, 2)
    table[0] = np.frombuffer(b"\0\0\0\0\n\0\0\0", "float32")  # A line of valid text
    names, vectors = project(tmp_path, table)
    odd = [r"a\tb", r"\n", "␣", "<row 3>", r"\r\n", r"\u2028", r"\xa0", r"\ufeff"]
    assert names == [*odd, "<b>é</b>", "last"]
    assert_close(vectors, table[:10], 1e-30)


def test_a_large_table_is_cut_and_a_users_embedding_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard_files, "MOST_VALUES", 7)
    monkeypatch.setattr("keras_transformer.training.callbacks._STEPS_BETWEEN_PROJECTIONS", 1)
    (tmp_path / "train").mkdir()
    config = tmp_path / "train/projector_config.pbtxt"
    config.write_text('embeddings { tensor_name: "mine" }')
    table = np.random.default_rng(0).normal(size=(10, 2)).astype("float32")
    names, vectors = project(tmp_path, table)
    assert len(names) == 3 and np.array_equal(vectors, table[:3])
    assert config.read_text().count("tensor_name") == 2 and '"mine"' in config.read_text()


@pytest.mark.parametrize(
    "make",
    [
        encoder,
        lambda: kt.SequenceClassifier(encoder(), ["a", "b"]),
        lambda: kt.TokenClassifier(encoder(), ["O", "B-X"]),
        lambda: kt.EmbeddingModel(encoder()),
        lambda: randomize(kt.LanguageModel(400, **SMALL_MODEL)),
    ],
    ids=["encoder", "classifier", "tagger", "embedder", "language model"],
)
def test_the_pictures_are_the_models_own_scores(make, tmp_path, monkeypatch):
    drawn, model, tokenizer = {}, make(), small_tokenizer("wordpiece")
    monkeypatch.setattr(Pictures, "draw", lambda _, figures, step: drawn.update(figures))
    shown(kt.callbacks.AttentionImages(TEXT, tokenizer, tmp_path), model)
    ids, kind = tokenizer.tokenize([TEXT])[0].ids, "encoder"
    if isinstance(model, kt.LanguageModel):  # A prompt does not end with [SEP].
        ids, kind = ids[:-1], "decoder"
    assert list(drawn) == [f"attention/{kind}"]
    heads = drawn[f"attention/{kind}"].axes[:2]
    scores = numpy(model.attention_scores(np.array([ids]))[kind])[0, 0]
    assert_close(np.stack([axes.images[0].get_array().data for axes in heads]), scores)
    assert [label.get_text() for label in heads[0].get_xticklabels()] == tokenizer.pieces(ids)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("AttentionImages", lambda: users_model(keras.layers.Embedding(400, 2)), "has none"),
        ("AttentionImages", lambda: kt.EncoderModel(20, **SMALL_MODEL), "has 400 pieces"),
        (
            "AttentionImages",
            lambda: encoder(attention_method=kt.attention.Performer(8)),
            "Performer attention cannot",
        ),
        ("AttentionImages", listener, "`source_embedder` reads no text"),
        ("Bleu", encoder, "Bleu needs one Transformer"),
        ("TensorBoard", lambda: kt.EncoderModel(20, **SMALL_MODEL), "has 400 pieces"),
    ],
)
def test_what_cannot_be_shown_is_refused_before_training(name, make, message, tokenizer, tmp_path):
    callbacks = {
        "AttentionImages": kt.callbacks.AttentionImages(TEXT, tokenizer, tmp_path),
        "Bleu": kt.callbacks.Bleu([("a", "b")], tokenizer),
        "TensorBoard": kt.callbacks.TensorBoard(tmp_path, tokenizer=tokenizer),
    }
    model = make()
    model.compile("sgd", "mse")
    callbacks[name].set_model(model)
    with pytest.raises(kt.InputError, match=message):
        callbacks[name].on_train_begin()
