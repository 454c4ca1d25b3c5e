"""Each kind of translator against Transformers, from raw text, on every engine."""

import functools
import gzip
import json
import os
import re
import shutil
import warnings
from pathlib import Path

import pytest
import safetensors.numpy
import transformers
from checkpoints import save_random
from helpers import assert_close, needs_tensorflow, run_program
from translators import LINES, SEARCH, TEXTS, TRANSLATORS, Theirs, save_translator, write_json

import keras_transformer as kt
from keras_transformer.cli.main import main
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.tasks.translate.importing import translator_setup
from keras_transformer.tasks.translate.languages import Languages

pytestmark = pytest.mark.filterwarnings("ignore:CTranslate2 alone|Recommended. pip|The SavedModel")
QUICK = ("nllb", "mbart", "bart")
NAMES = [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in TRANSLATORS]
WHOLE = {"split_sentences": False, "protect": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_translator(name, tmp_path_factory.mktemp("theirs")))


@pytest.fixture(scope="module")
def imported(saved, tmp_path_factory):
    @functools.cache
    def of(name):
        target = "de" if TRANSLATORS[name][2] else None
        folder = tmp_path_factory.mktemp("ours")
        kt.Translator.from_pretrained(saved(name), target_language=target, **WHOLE).save(folder)
        return kt.Translator.load(folder), Theirs(name, saved(name))

    return of


def setup_of(folder, **given):
    return translator_setup(Checkpoint(folder), given)


def directions(name):
    back = {"source_language": "de-DE", "target_language": "fra"}
    return [({}, ("en", "de")), (back, ("de", "fr"))][: 1 + bool(TRANSLATORS[name][2])]


@pytest.mark.matrix
@pytest.mark.parametrize("name", NAMES)
def test_python_and_ctranslate2_give_the_text_of_transformers(name, imported, tmp_path):
    ours, theirs = imported(name)
    engine = kt.load(kt.export_ctranslate2(ours, tmp_path, **SEARCH))
    for languages, direction in directions(name):
        expected = theirs.translate(TEXTS, ours, *direction, **SEARCH)
        assert ours.translate(TEXTS, **SEARCH, **languages) == expected
        assert engine.translate(TEXTS, **languages) == expected
    expected = [theirs.log_probability(text, LINES[1]) for text in TEXTS]
    assert_close(ours.score(TEXTS, [LINES[1]] * 3, length_penalty=0), expected, 1e-3)


@pytest.mark.matrix
@pytest.mark.parametrize("name", NAMES)
def test_it_goes_back_to_transformers(name, imported, tmp_path):
    ours, theirs = imported(name)
    back = Theirs(name, kt.export_transformers(ours, tmp_path))
    text = "Jo łover <ORG>field" if name in ("marian", "tuned t5") else TEXTS[0]
    assert back.log_probability(text, LINES[1]) == pytest.approx(
        theirs.log_probability(text, LINES[1]), abs=1e-3
    )
    again = setup_of(tmp_path, **WHOLE)
    assert again.tokenizer.encode([text]) == ours.tokenizer.encode([text])
    if theirs.codes.get("en"):
        assert again.options["target_language"] == theirs.codes["de"]


def request(folder, signature="serving_default", **inputs):
    return str(folder), signature, {n: [t.encode().hex() for t in row] for n, row in inputs.items()}


@needs_tensorflow
@pytest.mark.slow
def test_the_session_loader_gives_the_text_of_transformers(imported, tmp_path):
    requests, expected = [], []
    for name in TRANSLATORS:
        ours, theirs = imported(name)
        # The export's own probes would run each graph once more. The next test has them.
        folder = kt.export_saved_model(ours, tmp_path / name, probes=(), **SEARCH)
        texts = [*TEXTS, "Jo łover <ORG>füeld"][: 3 + (name in ("marian", "tuned t5"))]
        german = theirs.translate(texts, ours, **SEARCH)
        requests.append(request(folder, text=texts))
        expected.append(german)
        if ours.languages:
            rows = {"text": TEXTS, "source_language": ["", "DE", ""]}
            requests.append(
                request(folder, "languages", **rows, target_language=["", "fr-FR", "dx"])
            )
            expected.append(
                [german[0], *theirs.translate(TEXTS[1:2], ours, "de", "fr", **SEARCH), ""]
            )
    answers = json.loads(run_program("session_client.py", input=json.dumps(requests)).stdout)
    assert [answer["translation"] for answer in answers] == expected
    for (_, signature, _), answer in zip(requests, answers, strict=True):
        *others, last = answer["error"]
        assert not any(others)
        assert ("no such target_language" in last and "de" in last) == (signature == "languages")


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("name", ["nllb", "marian"])
def test_sentences_and_spans_on_every_engine(name, saved, tmp_path):
    import tensorflow as tf

    ours = kt.Translator.from_pretrained(saved(name))
    lines = ["A dog runs. Two men watch %s.", "", "the <b>green</b> field"]
    expected = ours.translate(lines, target_language="fr", **SEARCH)
    assert "%s" in expected[0] and "<b>" in expected[2]
    engine = kt.load(kt.export_ctranslate2(ours, tmp_path / "engine", **SEARCH))
    assert engine.translate(lines, target_language="fr") == expected
    served = tf.saved_model.load(kt.export_saved_model(ours, tmp_path / "served", **SEARCH))
    inputs = {"text": lines[:2], "source_language": [""] * 2, "target_language": ["fr"] * 2}
    answer = served.signatures["languages"](**{n: tf.constant(row) for n, row in inputs.items()})
    assert [text.decode() for text in answer["translation"].numpy()] == expected[:2]
    (error,) = served.serve([">>de<< A dog"])["error"].numpy()
    assert (b"needs a target_language" if name == "nllb" else b"nearest are deu") in error


@pytest.mark.parametrize("name", ["tuned t5", "marian"])
def test_added_and_borrowed_tokens_have_the_ids_of_transformers(name, saved):
    ours = setup_of(saved(name)).tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(saved(name))
    texts = ["Jo łover <ORG>field", "a<ORG> , ł", "Jüo", "Jüéo"]
    texts += [">>deu<<The dog"] * (name == "marian")
    rows = theirs(texts).input_ids
    assert ours.encode(texts) == [row[:-1] for row in rows]
    assert ours.decode(rows[:2]) == theirs.batch_decode(rows[:2], skip_special_tokens=True)


def test_a_t5_with_added_tokens_and_no_tokenizer_json(saved, tmp_path):
    shutil.copytree(saved("mt5"), tmp_path, dirs_exist_ok=True)
    size = len(transformers.AutoTokenizer.from_pretrained(tmp_path))
    write_json(tmp_path / "added_tokens.json", {"ł": size})
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    (ids,) = setup_of(tmp_path).tokenizer.encode(["Jo łover"])
    assert size in ids and ids == theirs("Jo łover").input_ids[:-1]


@pytest.mark.slow
@pytest.mark.skipif("TEST_OPUS_MT" not in os.environ, reason="Needs a real Opus-MT tokenizer")
def test_a_real_opus_mt_tokenizer(tmp_path):
    source = Path(os.environ["TEST_OPUS_MT"])
    size = len(json.loads((source / "vocab.json").read_text()))
    transformers.MarianConfig(vocab_size=size, pad_token_id=size - 1).save_pretrained(tmp_path)
    for file in source.iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    ours, theirs = (
        setup_of(tmp_path).tokenizer,
        transformers.MarianTokenizer.from_pretrained(source),
    )
    texts = [">>por<<The dog of João", ">>pob<< Is it ?"]
    for file in Path(os.environ["TEST_TEXTS"]).glob("*.gz"):
        texts += gzip.decompress(file.read_bytes()).decode().split("\n")
    for side in ("text", "text_target"):
        rows = theirs(**{side: texts}).input_ids
        assert ours.encode(texts, target=side != "text") == [row[:-1] for row in rows]
        assert ours.decode(rows[2:]) == theirs.batch_decode(rows[2:], skip_special_tokens=True)

    import tensorflow as tf

    from keras_transformer.tokenizers.graph.forms import graph_tokenizer

    graph, rows = graph_tokenizer(ours), ours.encode(texts)
    assert graph.encode(tf.constant(texts)).to_list() == rows
    rows = [row for row in rows if ours.special_ids.unknown not in row]  # No search writes it.
    found = graph.decode(tf.ragged.constant(rows, tf.int32)).numpy()
    assert [text.decode().strip() for text in found] == ours.decode(rows)


@pytest.mark.parametrize(
    ("name", "given", "code"),
    [
        ("nllb", "de", "deu_Latn"),
        ("nllb", "zh", "zho_Hans"),
        ("nllb", "zh-TW", "zho_Hant"),
        ("nllb", "ar", "arb_Arab"),
        ("nllb", "ko-KR", "kor_Hang"),
        ("nllb", "ACM_arab", "acm_Arab"),
        ("nllb", "sr-Latn", None),
        ("m2m", "zh-TW", None),
        ("m2m", "nso", "ns"),
        ("mbart-50", "pt-BR", "pt_XX"),
        ("madlad", "fr-FR", "fr"),
        ("madlad", "fr-CA", "fr_CA"),
        ("marian", "de", "deu"),
    ],
)
def test_a_language_is_found_by_its_usual_codes(name, given, code, saved):
    languages = Languages(setup_of(saved(name)).tokenizer)
    assert languages.find(given) == code


@pytest.mark.parametrize("name", ["nllb", "m2m", "mbart-50"])
def test_every_language_survives_being_stored_as_the_source(name, saved):
    languages = Languages(setup_of(saved(name)).tokenizer)
    for code, token_id in languages.ids.items():
        stored = vars(
            languages.text_options({}, {"source_language": code, "target_language": code})
        )
        frame = languages.frame(languages.text_options(stored, {}))
        assert (frame.before, frame.forced) == ((token_id,), (token_id,))


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("nllb", ["--target-language", "German"], "no language 'German'.* are deu_Latn"),
        ("nllb", ["--source-language", "eng_Ltn"], "--source-language.* are eng_Latn"),
        ("marian", ["--prefix", ">>de<< "], "no language >>de<<.* are >>deu<<"),
        ("mt5", ["--target-language", "de"], "no languages to choose"),
        ("mt5", ["--source-language", "English"], "such as en"),
    ],
)
def test_a_wrong_language_is_refused_before_the_weights(
    name, flags, message, saved, tmp_path, capsys, monkeypatch
):
    monkeypatch.delattr(Checkpoint, "open_weights")
    assert main(["import", str(saved(name)), str(tmp_path), *flags]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_a_tokenizer_is_refused_before_the_weights(saved, tmp_path, monkeypatch):
    save_random("t5", tmp_path)
    monkeypatch.delattr(Checkpoint, "open_weights")
    with pytest.raises(kt.InputError, match="has no tokenizer.json"):
        kt.Translator.from_pretrained(tmp_path)
    shutil.copy(saved("tuned t5") / "tokenizer.json", tmp_path)
    with pytest.raises(kt.InputError, match="does not fit its 64 embeddings.*resize"):
        kt.Translator.from_pretrained(tmp_path)


def test_a_missing_or_mistyped_language_is_refused_in_a_call(saved, tmp_path, capsys):
    assert main(["import", str(saved("m2m")), str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "licence is missing" in printed and "--target-language" in printed
    with pytest.raises(kt.InputError, match="Choose one with `target_language`"):
        kt.load(tmp_path).translate(TEXTS)
    with pytest.raises(kt.InputError, match="no language >>de<<.* are >>deu<<"):
        kt.Translator.from_pretrained(saved("marian")).translate([">>de<< A dog"])


def test_a_checkpoint_states_its_own_direction(tmp_path):
    save_translator("mbart-50", tmp_path)
    ids = Languages(setup_of(tmp_path).tokenizer).ids
    write_json(
        tmp_path / "tokenizer_config.json",
        {"tokenizer_class": "MBart50Tokenizer", "src_lang": "ro_RO"},
    )
    for target, translates in (("fr_XX", True), ("ro_RO", False)):
        write_json(tmp_path / "generation_config.json", {"forced_bos_token_id": ids[target]})
        options = setup_of(tmp_path).options
        assert (options["source_language"], options["target_language"]) == ("ro", target)
        assert options["split_sentences"] == translates
    assert setup_of(tmp_path, source_language="en").options["source_language"] == "en"


@pytest.mark.parametrize(
    ("given", "code"),
    [("twi", "twi_Latn"), ("tw", "twi_Latn"), ("fa-AF", "prs_Arab"), ("fa", "pes_Arab")]
    + [("apc", "apc_Arab"), ("tzm", "tzm_Tfng"), ("pt-BR", "pob"), ("pt", "por")],
)
def test_a_language_is_not_taken_for_its_relative(given, code, saved):
    languages = Languages(setup_of(saved("nllb")).tokenizer)
    codes = "aka_Latn twi_Latn pes_Arab prs_Arab ajp_Arab apc_Arab tzm_Tfng por pob".split()
    languages.ids = dict.fromkeys(codes, 0)
    assert languages.find(given) == code


@pytest.mark.parametrize(("stated", "language"), [("deu", "de"), ("ROMANCE", "en")])
def test_opus_mt_splits_sentences_in_its_source_language(stated, language, saved, tmp_path):
    shutil.copytree(saved("marian"), folder := tmp_path / "marian")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", config | {"source_lang": stated})
    assert setup_of(folder).options["source_language"] == language
    assert setup_of(folder, source_language="fr").options["source_language"] == "fr"


def test_a_tied_table_may_be_stored_as_the_outputs(saved, tmp_path):
    shutil.copytree(saved("bart"), folder := tmp_path / "bart")
    tensors = safetensors.numpy.load_file(file := folder / "model.safetensors")
    tensors["lm_head.weight"] = table = tensors.pop("model.shared.weight")
    safetensors.numpy.save_file(tensors, file)
    assert_close(kt.from_pretrained(folder).token_embedding.get_weights(), [table], 0)


SUMMARIES = {"num_beams": 3, "min_length": 7, "max_length": 12, "early_stopping": True}
SUMMARIES |= {"no_repeat_ngram_size": 2, "length_penalty": 0.0, "suppress_tokens": [*range(30, 60)]}


def test_the_search_follows_generation_config(tmp_path):
    folder = save_translator("bart", tmp_path / "in", **SUMMARIES, bad_words_ids=[[7]])
    theirs = Theirs("bart", folder)
    theirs.model.final_logits_bias[0, 2] = 3.0  # It would end at once.
    theirs.model.save_pretrained(folder)
    with warnings.catch_warnings(action="error"):
        ours = kt.Translator.from_pretrained(folder)
    assert (ours.num_beams, ours.min_new_tokens, ours.max_new_tokens) == (3, 6, 11)
    assert ours.suppressed_token_ids == (7, *range(30, 60)) and not ours.split_sentences
    assert ours.translate(TEXTS) == theirs.translate(TEXTS, ours)
    greedy = theirs.translate(TEXTS, ours, num_beams=1)
    engine = kt.load(kt.export_ctranslate2(ours, tmp_path / "engine"))
    assert engine.translate(TEXTS, 1) == greedy
    assert greedy != engine.translate(TEXTS, 1, min_new_tokens=0)
    back = transformers.GenerationConfig.from_pretrained(
        kt.export_transformers(ours, tmp_path / "b")
    )
    assert (back.min_length, back.forced_bos_token_id) == (7, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nllb", "mbart", "bart"])
def test_a_tuned_model_keeps_its_frame_and_goes_back(name, imported, tmp_path):
    start, _ = imported(name)
    start.save(tmp_path / "start")
    (tmp_path / "pairs.tsv").write_text("".join(f"{text}\t{LINES[1]}\n" for text in TEXTS * 4))
    options = {"steps": 8, "warmup_steps": 0, "learning_rate": 0.02, "tensorboard": False}
    options |= {"table": tmp_path / "pairs.tsv", "init_from": tmp_path / "start"}
    kt.train(kt.TrainingConfig(output=tmp_path / "run", **options))
    tuned, pair = kt.load(tmp_path / "run"), (TEXTS[:1], LINES[1:2])
    (score,) = tuned.score(*pair, length_penalty=0)
    assert score > start.score(*pair, length_penalty=0)[0] + 1
    back = Theirs(name, kt.export_transformers(tuned, tmp_path / "back"))
    assert back.log_probability(TEXTS[0], LINES[1]) == pytest.approx(score, abs=1e-3)
