import concurrent.futures
import copy
import hashlib
import json
import shutil
import threading

import numpy as np
import pytest
from helpers import (
    POSITIONS,
    ROOT,
    SMALL_MODEL,
    assert_close,
    needs_tensorflow,
    run_program,
    small_model,
)

import keras_transformer as kt
from keras_transformer.errors import TooLongError
from keras_transformer.tasks.engine import CTranslate2Engine
from keras_transformer.tasks.translate.exporting import _is_near_tie, difference


@pytest.fixture(scope="module")
def exported(translator, tmp_path_factory):
    """Of a model with XLA switched on."""
    model = kt.Transformer.from_config(translator.model.get_config() | {"use_xla": True})
    model.set_weights(translator.model.get_weights())
    folder = tmp_path_factory.mktemp("export")
    (folder / "6").mkdir()
    search = {"num_beams": translator.num_beams, "length_penalty": translator.length_penalty}
    path = kt.export_saved_model(kt.Translator(model, translator.tokenizer, **search), folder)
    assert path == folder / "7"
    return shutil.move(path, tmp_path_factory.mktemp("elsewhere"))


@pytest.fixture(scope="module")
def plain(translator):
    """What `exported` was made of."""
    search = {"num_beams": translator.num_beams, "length_penalty": translator.length_penalty}
    return kt.Translator(translator.model, translator.tokenizer, **search)


@pytest.fixture(scope="module")
def served(exported):
    return kt.load(exported)


@pytest.fixture(scope="module")
def converted(plain, tmp_path_factory):
    return kt.load(kt.export_ctranslate2(plain, tmp_path_factory.mktemp("engine")))


@needs_tensorflow
def test_a_saved_model_opens_as_a_translator(served, plain, pairs):
    sources, references = zip(*pairs[:8], strict=True)
    assert type(served) is kt.Translator and served.translate([]) == []
    assert (served.num_beams, served.languages, served.max_input_tokens) == (5, (), 1024)
    assert served.translate(sources, 5) == plain.translate(sources)
    result = served.evaluate(sources, references)
    assert (result.bleu, result.perplexity) == (plain.evaluate(sources, references).bleu, None)
    assert "BLEU" in result.report() and "Perplexity" not in result.report()
    with pytest.raises(TooLongError, match="Line 2 .* 1024 tokens"):
        served.translate(["dogs", "dogs " * 1025])


@needs_tensorflow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda each: each.translate(["dogs"], 2), "change `num_beams`"),
        (lambda each: each.translate(["dogs"], glossary={"a": "b"}), "change `glossary`"),
        (lambda each: setattr(each, "protect", True) or each.translate([""]), "change `protect`"),
        (lambda each: each.translate(["dogs " * 1025], truncate=True), "`truncate`"),
        (lambda each: each.translate_n_best(["dogs"], 2), "`n_best`"),
        (lambda each: each.score(["dogs"], ["Hunde"]), "score pairs"),
        (lambda each: each.attention("dogs"), "attention"),
        (lambda each: each.dataset([("dogs", "Hunde")]), "dataset"),
    ],
)
def test_what_a_saved_model_cannot_do_is_refused_by_name(call, message, served):
    with pytest.raises(kt.InputError, match=f"is a SavedModel, which cannot.* {message}"):
        call(copy.copy(served))


@pytest.mark.slow
@needs_tensorflow
def test_a_saved_model_without_settings_opens_and_takes_no_option(exported, plain, tmp_path):
    """That is how earlier releases wrote it."""
    shutil.copytree(exported, tmp_path / "1", ignore=shutil.ignore_patterns("translator.json"))
    served = kt.load(tmp_path)
    assert served.translate(["two dogs"]) == plain.translate(["two dogs"])
    with pytest.raises(kt.InputError, match="change `num_beams`"):
        served.translate(["two dogs"], served.num_beams)


def test_a_ctranslate2_export_scores_and_evaluates(converted, plain, pairs):
    sources, references = zip(*pairs[:8], ("dogs", ""), ("", "Hunde"), strict=True)
    assert type(converted) is kt.Translator and converted.score([], []) == []
    assert_close(converted.score(sources, references), plain.score(sources, references), 1e-3)
    ours, theirs = (each.evaluate(sources, references, num_beams=1) for each in (plain, converted))
    assert (theirs.bleu, theirs.perplexity) == pytest.approx((ours.bleu, ours.perplexity), 1e-3)
    with pytest.raises(kt.InputError, match="CTranslate2 export, which cannot show its attention"):
        converted.attention("dogs")


@pytest.mark.matrix
@pytest.mark.parametrize("export", ["converted", pytest.param("served", marks=needs_tensorflow)])
def test_the_probes_catch_an_export_of_other_weights(export, plain, request):
    export, texts = request.getfixturevalue(export), ["dogs " * 1025, "I have seen two dogs."]
    texts = texts[isinstance(export._engine, CTranslate2Engine) :]  # Scoring the first is slow.
    assert difference(plain, export, texts) is None
    other = copy.deepcopy(plain)
    table = other.model.token_embedding.embeddings
    table.assign(table * 0.8)
    assert "'I have seen two dogs.'" in difference(other, export, texts)


@pytest.mark.slow
def test_only_a_near_tie_excuses_another_text(tokenizer):
    model = small_model(400, tie_embeddings=False, use_output_bias=True)
    twins = [ids[-1] for ids in tokenizer.encode(["dogs", "Hunde"])]
    model.set_weights([0 * each for each in model.get_weights()])
    model.output_bias.bias.assign([9.0 * (n in twins) for n in range(400)])
    tied = kt.Translator(model, tokenizer, num_beams=1, max_new_tokens=1)
    assert _is_near_tie(tied, "dogs", tied.translate_n_best(["dogs"], 1)[0][0])
    model.output_bias.bias.assign([9.0 * (n == twins[0]) for n in range(400)])
    assert not _is_near_tie(tied, "dogs", tied.translate_n_best(["dogs"], 1)[0][0])


@pytest.mark.slow
@needs_tensorflow
def test_the_session_loader_returns_what_translate_does(exported, translator, pairs):
    translator = kt.Translator(
        translator.model, translator.tokenizer, num_beams=5, length_penalty=1.5
    )
    good = [source for source, _ in pairs[:300]] + ["", "\u00a0 ", "\ufeff", "two\tbo\u0301oks\n🐕"]
    bad = [b"\xff dogs", b"dogs " * 1025, b"x" * 10**6]
    requests = [[text.encode() for text in good] + bad, bad, []]
    request_text = json.dumps([[row.hex() for row in rows] for rows in requests])
    mixed, all_bad, empty = json.loads(
        run_program("session_client.py", exported, input=request_text).stdout
    )
    texts, scores = zip(*(best for (best,) in translator.translate_n_best(good, 1)), strict=True)
    assert mixed["translation"] == [*texts, "", "", ""]
    assert_close(np.array(mixed["score"][: len(good)]), np.array(scores), 1e-4)
    assert mixed["error"] == [""] * len(good) + all_bad["error"]
    assert "UTF-8" in all_bad["error"][0] and all("1024" in error for error in all_bad["error"][1:])
    assert empty == {"translation": [], "score": [], "error": []}


@needs_tensorflow
def test_the_export_has_no_xla_or_python_ops_and_a_valid_warm_up(exported):
    import tensorflow as tf
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    content = tf.io.read_file(f"{exported}/saved_model.pb").numpy()
    graph = SavedModel.FromString(content).meta_graphs[0].graph_def
    used = {node.op for function in graph.library.function for node in function.node_def}
    assert "SentencepieceTokenizeOp" in used and b"XlaMustCompile" not in content
    assert not [op for op in used if "Xla" in op or "PyFunc" in op]

    (record,) = tf.data.TFRecordDataset(f"{exported}/assets.extra/tf_serving_warmup_requests")
    request = PredictionLog.FromString(record.numpy()).predict_log.request
    loaded = tf.saved_model.load(exported)
    serve = loaded.signatures[request.model_spec.signature_name]
    assert serve(text=tf.make_ndarray(request.inputs["text"]))["translation"].numpy()[0]


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"positions": each} for each in POSITIONS] + [{"attention_window": 3}],
    ids=str,
)
def test_every_kind_of_position_exports(options, tokenizer, tmp_path):
    import tensorflow as tf

    translator, texts = (
        kt.Translator(small_model(400, **options), tokenizer),
        ["two dogs", "We want to buy cats."],
    )
    loaded = tf.saved_model.load(kt.export_saved_model(translator, tmp_path, probes=()))
    found = loaded.serve(texts)
    assert [text.decode() for text in found["translation"].numpy()] == translator.translate(texts)


def engine_and_pieces(folder):
    import ctranslate2
    import sentencepiece

    return ctranslate2.Translator(str(folder)), sentencepiece.SentencePieceProcessor(
        str(folder / "tokenizer.model")
    )


@pytest.mark.parametrize(("quantization", "share"), [("float32", 1.0), ("int8", 0.8)])
def test_ctranslate2_translates_plain_pieces_as_we_do(
    quantization, share, translator, pairs, tmp_path
):
    engine, pieces = engine_and_pieces(
        kt.export_ctranslate2(translator, tmp_path, quantization=quantization)
    )
    sources = [source for source, _ in pairs[:50]]
    options = json.loads((tmp_path / "translate_options.json").read_text()) | {"beam_size": 1}
    results = engine.translate_batch(pieces.encode(sources, out_type=str), **options)
    found = [pieces.decode(result.hypotheses[0]) for result in results]
    assert np.mean(np.array(found) == translator.translate(sources, 1)) >= share
    assert engine.compute_type.startswith(quantization)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"positions": "learned", "activation": "gelu", "num_decoder_layers": 2},
        {"positions": None, "layer_norm_epsilon": 0.1},
        {"positions": "rotary", "gated": True, "activation": "silu", "norm": "rms"},
        {"positions": "rotary", "rotary_pairing": "adjacent", "rotary_base": 50, "use_bias": False},
        {"positions": "bucketed", "num_buckets": 4, "key_dim": 6, "value_dim": 6},
        {"tie_embeddings": False, "use_output_bias": True, "output_scale": 0.5},
        {"scale_embeddings": False, "normalize_embeddings": True, "activation": "gelu_tanh"},
    ],
    ids=str,
)
def test_ctranslate2_gives_our_log_probabilities(options, tokenizer, tmp_path):
    translator, pair = (
        kt.Translator(small_model(400, **options), tokenizer),
        (["two dogs"], ["zwei Hunde"]),
    )
    engine, pieces = engine_and_pieces(kt.export_ctranslate2(translator, tmp_path))
    (result,) = engine.score_batch(*(pieces.encode(side, out_type=str) for side in pair))
    assert sum(result.log_probs) == pytest.approx(
        translator.score(*pair, length_penalty=0)[0], abs=1e-4
    )


@pytest.mark.parametrize(
    ("options", "longest"), [({}, 1024 + 50), ({"positions": "learned", "max_length": 40}, 40)]
)
def test_ctranslate2_may_write_as_much_as_we_do(options, longest, tokenizer, tmp_path):
    translator = kt.Translator(small_model(400, **options), tokenizer, num_beams=1)
    engine, pieces = engine_and_pieces(kt.export_ctranslate2(translator, tmp_path))
    search = json.loads((tmp_path / "translate_options.json").read_text())
    source = pieces.encode(["two dogs"], out_type=str)
    (result,) = engine.translate_batch(source, min_decoding_length=longest, **search)
    assert len(result.hypotheses[0]) == longest


def test_ctranslate2_refuses_what_is_past_its_stored_positions(converted):
    with pytest.raises(TooLongError, match="1024 tokens"):
        converted.translate(["dogs " * 2100])
    with pytest.raises(TooLongError, match="target .* 1024 tokens"):
        converted.score(["dogs"], ["Hunde " * 2100])
    with pytest.raises(kt.InputError, match="more than the 2,048 tokens.* 2,049"):
        converted.translate(["dogs"], min_new_tokens=2048)


@pytest.mark.slow
def test_ctranslate2_ends_where_we_do_at_the_last_learned_position(tokenizer, tmp_path):
    model = small_model(400, positions="learned", max_length=12)
    translator = kt.Translator(model, tokenizer, num_beams=1, min_new_tokens=20)
    engine = kt.load(kt.export_ctranslate2(translator, tmp_path))
    assert engine.translate(["two dogs"]) == translator.translate(["two dogs"])


@pytest.mark.parametrize(
    "options",
    [
        {"positions": "alibi"},
        {"attention_window": 4},
        {"key_dim": 4},
        {"activation": "elu"},
        {"num_key_value_heads": 1},
    ],
    ids=str,
)
def test_what_ctranslate2_cannot_express_is_refused_by_name(options, tokenizer, tmp_path):
    ((name, value),) = options.items()
    with pytest.raises(kt.InputError, match=f"{name}={value}"):
        kt.export_ctranslate2(kt.Translator(small_model(400, **options), tokenizer), tmp_path)


SEARCH = {"num_beams": 1, "repetition_penalty": 3.0, "no_repeat_ngram_size": 1, "max_new_tokens": 9}


@pytest.mark.slow
def test_ctranslate2_gets_the_search_options(tokenizer, tmp_path):
    translator, texts = kt.Translator(small_model(400), tokenizer), ["two dogs", "ten cats"]
    engine, pieces = engine_and_pieces(kt.export_ctranslate2(translator, tmp_path, **SEARCH))
    options = json.loads((tmp_path / "translate_options.json").read_text())
    results = engine.translate_batch(pieces.encode(texts, out_type=str), **options)
    found = [pieces.decode(result.hypotheses[0]) for result in results]
    assert found == translator.translate(texts, **SEARCH) != translator.translate(texts, 1)


@pytest.mark.slow
@needs_tensorflow
def test_the_saved_model_gets_the_search_options(translator, tmp_path):
    import tensorflow as tf

    options, texts = SEARCH | {"target_prefix": "Wir"}, ["I have seen two dogs.", "ten cats"]
    loaded = tf.saved_model.load(kt.export_saved_model(translator, tmp_path, probes=(), **options))
    found = [text.decode() for text in loaded.serve(texts)["translation"].numpy()]
    assert found == translator.translate(texts, **options) != translator.translate(texts)


def test_an_export_goes_into_a_linked_folder(translator, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    kt.export_ctranslate2(translator, tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real/model.bin").exists()


@needs_tensorflow
def test_two_exports_at_once_become_two_versions(translator, tmp_path, monkeypatch):
    from keras_transformer.export import saved_model, serving_graph

    both_are_writing = threading.Barrier(2)

    def write(graph, origin, folder):
        (folder / "beams").write_text(str(graph))
        (folder / "assets.extra").mkdir()
        both_are_writing.wait(60)

    monkeypatch.setattr(saved_model, "_task_graph", lambda task, given: (task, given["num_beams"]))
    monkeypatch.setattr(serving_graph, "write_saved_model", write)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        paths = list(
            pool.map(
                lambda n: kt.export_saved_model(translator, tmp_path, probes=(), num_beams=n),
                (1, 2),
            )
        )
    assert [(path / "beams").read_text() for path in paths] == ["1", "2"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


@pytest.mark.matrix
@pytest.mark.parametrize("damage", ["zeroed", "foreign", "foreign without checksums", "vocabulary"])
def test_a_damaged_ctranslate2_export_is_refused(damage, tokenizer, tmp_path):
    folder = kt.export_ctranslate2(kt.Translator(small_model(400), tokenizer), tmp_path / "engine")
    assert kt.load(folder).translate(["two dogs"])[0]
    weights, settings = folder / "model.bin", json.loads((folder / "translator.json").read_text())
    checksum = hashlib.sha256(weights.read_bytes()).hexdigest()
    assert settings.pop("engine_checksums")["model.bin"] == checksum
    if damage == "zeroed":
        content = weights.read_bytes()
        weights.write_bytes(content[:9000] + bytes(2000) + content[11000:])
    elif damage == "vocabulary":
        (folder / "shared_vocabulary.json").unlink()
    else:
        shutil.copy(ROOT / "tests/fixtures/ctranslate2-v2/model.bin", weights)
    if damage == "foreign without checksums":
        (folder / "translator.json").write_text(json.dumps(settings))
    with pytest.raises(kt.InputError, match="damaged|different models"):
        kt.load(folder).translate(["two dogs"])


def test_ctranslate2_refuses_a_bare_model_with_the_way_to_export_it(tmp_path):
    with pytest.raises(kt.InputError, match=r"EncoderModel.*Translator\(model, tokenizer\)"):
        kt.export_ctranslate2(kt.EncoderModel(9, **SMALL_MODEL), tmp_path)


@pytest.mark.parametrize(
    "export", [pytest.param("export_saved_model", marks=needs_tensorflow), "export_ctranslate2"]
)
def test_a_misspelled_option_is_refused(export, tokenizer, tmp_path):
    with pytest.raises(kt.InputError, match="`num_beam` is no option"):
        getattr(kt, export)(kt.Translator(small_model(400), tokenizer), tmp_path, num_beam=2)
