import copy
import json
import pickle
import shutil
import unicodedata

import numpy as np
import paper
import pytest
import sacrebleu
from helpers import ROOT, assert_close, needs_tensorflow, numpy, own_tokenizer, small_model

import keras_transformer as kt
from keras_transformer.backend import compiling
from keras_transformer.tasks import keras_engine
from keras_transformer.tokenizers.vocabulary import suppressed_ids

SETTINGS = {"format_version": 1, "num_beams": 4}


@pytest.fixture(scope="module")
def sources(pairs):
    return [source for source, _ in pairs[:12]]


def test_a_batch_gives_what_each_line_gives_alone(translator, sources):
    translator = kt.Translator(translator.model, translator.tokenizer)
    texts = ["", *sources, " \u00a0\t", "🐕", "\x01", "▁"]
    together = translator.translate(texts)
    assert together == [translator.translate([text])[0] for text in texts]
    assert [bool(text) for text in together] == [bool(text.strip()) for text in texts]
    assert translator.translate([]) == []


def test_batches_in_threads_give_what_one_batch_gives(translator, sources, monkeypatch):
    expected = translator.translate(sources), translator.score(sources, sources)
    monkeypatch.setattr(keras_engine, "lane_count", lambda: 5)
    assert translator.translate(sources) == expected[0]
    assert translator.score(sources, sources) == pytest.approx(expected[1], abs=1e-4)


def test_decomposed_accents_change_nothing(translator):
    text = "Can you paint twö bóoks?"
    first, second = translator.translate_n_best([text, unicodedata.normalize("NFD", text)], 1)
    assert first[0].score == pytest.approx(second[0].score)


def test_n_best_lists_are_sorted_and_agree_with_score(translator, sources):
    lists = translator.translate_n_best(sources, 3)
    assert all(len(each) == 3 and each[0].score >= each[1].score >= each[2].score for each in lists)
    texts, scores = zip(*(each[0] for each in lists), strict=True)
    assert list(texts) == translator.translate(sources)
    # `score` tokenises the text anew, and a weak model may have spelled it with other pieces.
    assert np.isclose(translator.score(sources, texts), scores, atol=1e-4).mean() > 0.7


def test_evaluate_gives_sacrebleu_and_unsmoothed_perplexity(translator, pairs):
    sources, references = zip(*pairs[:5], strict=True)
    losses = []
    for source, target in zip(
        *map(translator.tokenizer.encode, (sources, references)), strict=True
    ):
        x = {
            "encoder_token_ids": np.array([[*source, 3]]),
            "decoder_token_ids": np.array([[2, *target]]),
        }
        losses.extend(paper.smoothed_loss(numpy(translator.model(x))[0], [*target, 3], 0))
    result, translations = translator.evaluate(sources, references), translator.translate(sources)
    assert result.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert result.bleu == sacrebleu.corpus_bleu(translations, [references]).score
    assert result.chrf == sacrebleu.corpus_chrf(translations, [references]).score
    assert "case:mixed" in result.signature


def test_the_limit_is_1024_tokens_far_beyond_the_training_length(translator):
    at_limit = " ".join(["dogs"] * 1024)
    assert len(translator.tokenizer.encode([at_limit])[0]) == translator.max_input_tokens == 1024
    assert translator.translate([at_limit], 1) == translator.translate(
        [at_limit + " cats"], 1, truncate=True
    )
    for text in (at_limit + " cats", "x" * 10**5):
        with pytest.raises(kt.InputError, match="Line 2 .* 1024 tokens"):
            translator.translate(["dogs", text])
    for splits, limit in ((True, "1048576 characters"), (False, "1024 tokens")):
        with pytest.raises(kt.InputError, match=f"Line 2 .* {limit}"):
            translator.translate(["dogs", "x" * 10**7], split_sentences=splits)


@pytest.mark.matrix
@pytest.mark.parametrize("piece", ["<0x0A>", "▁", "</s>"])
def test_no_model_can_break_or_blank_a_line(piece, tokenizer):
    model = small_model(400, normalize_first=True)
    favourite = tokenizer.pieces(range(400)).index(piece)
    model.decoder_norm.gamma.assign(np.zeros(16))
    model.decoder_norm.beta.assign(np.ones(16))
    model.token_embedding.embeddings.assign(np.eye(400)[favourite][:, None] * np.ones(16))
    (text,) = kt.Translator(model, tokenizer).translate(["dogs"])
    assert text.strip() and "\n" not in text


def test_a_saved_translator_keeps_its_weights_and_search_defaults(tokenizer, tmp_path):
    model = small_model(400, use_xla=True, dtype="mixed_bfloat16")
    translator = kt.Translator(model, tokenizer, num_beams=2, length_penalty=1.5)
    translator.save(tmp_path)
    loaded = kt.Translator.load(tmp_path)
    assert (loaded.num_beams, loaded.length_penalty, loaded.model.use_xla) == (2, 1.5, False)
    assert_close(loaded.model.get_weights(), model.get_weights(), 0)
    with pytest.raises(kt.InputError, match="not empty"):
        translator.save(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.keras", "junk", "model.keras is damaged"),
        ("tokenizer.model", "junk", "not a SentencePiece model"),
        ("translator.json", "x" * 10**6, "translator.json is damaged: .{1,200}$"),
        (
            "translator.json",
            json.dumps(SETTINGS | {"length_penalty": None}),
            "length_penalty needs",
        ),
        ("translator.json", "{", "translator.json is damaged"),
        ("translator.json", json.dumps({"format_version": 99}), "format version 99"),
    ],
    ids=lambda value: value[:16],
)
def test_a_damaged_folder_is_explained(name, content, message, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "copy")
    (folder / name).write_text(content)
    with pytest.raises(kt.InputError, match=message):
        kt.Translator.load(folder)


def test_only_a_list_of_texts_is_taken(translator):
    with pytest.raises(kt.InputError, match="list"):
        translator.translate("A dog.")
    with pytest.raises(kt.InputError, match="number 2 is None"):
        translator.translate(["A dog.", None])
    assert translator.translate(["dogs \ud83d"]) == translator.translate(["dogs \ufffd"])


def test_plots_show_the_models_weights_with_tokens_as_plain_text(translator, tmp_path):
    text = r"$x_1^{$ \frac_"
    maps = translator.attention(text, "$a$")
    assert_close(maps.weights["cross"].sum(-1), np.ones((1, 2, len(maps.target_pieces))))
    figure = kt.plot_attention(translator, text, translation="$a$", kinds=["cross"])
    figure.savefig(tmp_path / "picture.png")
    second_head = figure.axes[1]
    assert_close(np.array(second_head.images[0].get_array()), maps.weights["cross"][0, 1])
    labels = second_head.get_xticklabels()
    assert "".join(label.get_text() for label in labels) == "▁" + text.replace(" ", "▁") + "</s>"
    assert not any(label.get_parse_math() for label in labels)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_of_a_used_translator_has_weights_of_its_own(duplicate, translator, sources):
    expected = translator.score(sources, sources)
    twin = duplicate(translator)
    assert twin.score(sources, sources) == pytest.approx(expected)
    twin.model.token_embedding.embeddings.assign(np.zeros((400, 32)))
    assert twin.score(["dogs"], [""], length_penalty=0) == pytest.approx([-np.log(400)])
    assert translator.score(sources, sources) == expected


@pytest.mark.slow
def test_search_options_are_stored_and_can_be_overridden(translator, tmp_path):
    options = {"target_prefix": "Wir", "max_new_tokens": 3, "no_repeat_ngram_size": 2}
    kt.Translator(translator.model, translator.tokenizer, **options).save(tmp_path)
    loaded, texts = kt.Translator.load(tmp_path), ["I have seen two dogs."]
    (short,) = loaded.translate(texts)
    assert short.startswith("Wir") and len(loaded.tokenizer.encode([short])[0]) == 3
    assert loaded.translate(texts, target_prefix="", max_new_tokens=2) == ["Ich habe"]
    with pytest.raises(TypeError, match="num_beam"):
        loaded.translate(texts, num_beam=2)


def test_new_numbers_are_obeyed_without_a_new_program(tokenizer, monkeypatch):
    made, compiled = [], compiling._compiled
    monkeypatch.setattr(compiling, "_compiled", lambda *a: made.append(a) or compiled(*a))
    translator = kt.Translator(small_model(400), tokenizer, num_beams=2)
    ids = np.array([[*tokenizer.encode(["two dogs"])[0], tokenizer.special_ids.end]])
    for options in ({"max_new_tokens": n, "length_penalty": n / 4} for n in (2, 5)):
        ((found,),) = translator.translate_n_best(["two dogs"], 1, **options)
        expected = translator.model.search(
            ids, num_beams=2, suppressed_token_ids=suppressed_ids(tokenizer), **options
        )
        assert found.score == pytest.approx(numpy(expected.scores)[0, 0], abs=1e-4)
    assert len(made) == 1


@needs_tensorflow
def test_its_dataset_has_its_prefix(tokenizer, pairs):
    translator = kt.Translator(small_model(400), tokenizer, prefix="Ich ")
    translator.model.compile(label_smoothing=0.0)
    loss = translator.model.evaluate(translator.dataset(pairs[:5]), verbose=0, return_dict=True)
    sources, targets = zip(*pairs[:5], strict=True)
    bare = kt.Translator(translator.model, tokenizer)
    totals = bare.score(["Ich " + text for text in sources], targets, length_penalty=0)
    assert loss["loss"] * loss["tokens"] == pytest.approx(-sum(totals), rel=1e-4)


def test_an_imported_models_config_stays_with_it(tokenizer, tmp_path):
    translator = kt.Translator(small_model(400), tokenizer)
    for config in ({"model_type": "t5"}, None):
        translator.checkpoint_config = config
        translator.save(tmp_path, overwrite=True)
        assert kt.load(tmp_path).checkpoint_config == config


def test_a_folder_that_names_an_unknown_language_still_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/training-v2", tmp_path / "model")
    settings = json.loads((folder / "translator.json").read_text())
    (folder / "translator.json").write_text(json.dumps(settings | {"source_language": "English"}))
    assert kt.load(folder).translate(["A dog runs."], 1, max_new_tokens=2)[0]


def test_a_model_must_have_its_tokenizers_special_ids(pairs):
    tokenizer = own_tokenizer([a for a, _ in pairs], vocab_size=40)
    with pytest.raises(kt.InputError, match="pad_token_id=1, start_token_id=1, end_token_id=2"):
        kt.Translator(small_model(40), tokenizer)


def test_a_tokenizer_or_model_from_another_folder_is_refused(trained, pairs, tmp_path):
    other = kt.Tokenizer.train([text for pair in pairs[::-2] for text in pair], 400)
    kt.Translator(small_model(400), other).save(tmp_path / "other")
    for name, message in (("tokenizer.model", "checksum"), ("model.keras", "another tokenizer")):
        folder = shutil.copytree(trained, tmp_path / name)
        shutil.copy(tmp_path / "other" / name, folder)
        with pytest.raises(kt.InputError, match=message):
            kt.Translator.load(folder)
