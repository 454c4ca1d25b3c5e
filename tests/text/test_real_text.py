"""Paragraphs, protected spans and odd characters, in Python and in both exports."""

import re
import warnings
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
import sacrebleu
from helpers import ROOT, needs_tensorflow, output_without_keras, small_model
from real_text import CAPTIONS, has_every_span, lines_with_spans

import keras_transformer as kt
from keras_transformer.tasks.translate.evaluation import prescribed_tokenizer
from keras_transformer.tasks.translate.text.masking import masked
from keras_transformer.tasks.translate.text.options import TextOptions
from keras_transformer.tasks.translate.text.reading import cut_line, read_line

pytestmark = pytest.mark.filterwarnings("ignore:CTranslate2 alone", "ignore:Line ")
DOG, HUND = "A dog runs on the beach.", "Ein Hund rennt am Strand."


@pytest.fixture(scope="module", autouse=True)
def seeded():
    """Once for all tests, since seeding makes TensorFlow optimise the SavedModel anew."""
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="module")
def included():
    """The first release's, whose wording these tests know."""
    translator = kt.Translator.load(ROOT / "tests/fixtures/multi30k_en_de-v1")
    translator.split_sentences = translator.protect = True
    return translator


@pytest.fixture(scope="module")
def engine_folder(included, tmp_path_factory):
    return kt.export_ctranslate2(included, tmp_path_factory.mktemp("engine"))


@pytest.fixture(scope="module")
def saved_model(included, tmp_path_factory):
    return kt.load(kt.export_saved_model(included, tmp_path_factory.mktemp("served")))


@pytest.fixture(scope="module")
def served(saved_model):
    return saved_model.translate


@pytest.fixture(
    scope="module",
    params=[
        "python",
        pytest.param("saved model", marks=[needs_tensorflow, pytest.mark.slow]),
        "ctranslate2",
    ],
)
def translate(request, included):
    if request.param == "ctranslate2":
        return kt.load(request.getfixturevalue("engine_folder")).translate
    return included.translate if request.param == "python" else request.getfixturevalue("served")


@pytest.mark.matrix
def test_sentences_are_translated_apart_and_joined_as_they_were(translate):
    a, b, c = translate(CAPTIONS[:3])
    frames = ["{} {} {}", "\t  {}  {}\t{} ", "<p>{}</p><p>{}<br>{}</p> 🐕"]
    assert translate([frame.format(*CAPTIONS[:3]) for frame in frames]) == [
        f.format(a, b, c) for f in frames
    ]


def test_quotation_marks_separators_and_markup_keep_sentences_apart(translate):
    a, b, c = translate(CAPTIONS[:3])
    frames = ['"{} {} {}"', "({} {}) {}", "{}\n{}\t{}", "# {}\n- {}\n> {}", "| {} | {} | {} |"]
    frames += ["<button>{}</button><button>{}</button><script>show('a dog');</script>{}"]
    assert translate([frame.format(*CAPTIONS[:3]) for frame in frames]) == [
        frame.format(a, b, c) for frame in frames
    ]


def test_signs_for_inches_hide_no_sentence(translate):
    parts = ['A man has a 27" screen.', "A cat sleeps.", 'A boy has a 5" toy.']
    assert translate([" ".join(parts)]) == [" ".join(translate(parts))]


def test_an_apostrophe_is_one_however_it_is_written(translate):
    plain = "The man's dog runs and the woman's cat sleeps."
    found = translate([plain.replace("'", each) for each in ("'", "`", "&apos;", "&#39;", "’")])
    assert len(set(found)) == 1


def test_code_and_words_that_the_model_cannot_spell_come_back(translate):
    kept = ["<code>print(dog)</code>", "<https://example.org/a>", "%#@files@", "C:\\Users\\me"]
    kept += ['<span translate="no">black dog</span>', "Muñoz", "¥300", "5 µg"]
    kept += ["H<sub>2</sub>O", "10<sup>2</sup>"]
    found = translate([f"A dog runs with {each} in the park." for each in kept])
    assert found == [f"Ein Hund rennt mit {each} im Park." for each in kept]


@pytest.mark.slow
@needs_tensorflow
def test_the_saved_model_puts_lost_spans_where_python_does(included, served):
    """The model has never seen such text, and loses most of these numbers."""
    lines = [
        "The vote in 1994 gave the party 4,721 seats, or 38.5 percent.",
        "Doors open at 7:30pm on Friday, 12 May 2026.",
        "In the 1990s the fund had $250 million and 1,300 staff.",
        "Police said that the driver, 57, was held on the A303 until 3 am.",
        "Revenue rose by 4.2% to {total} in the quarter that ended on %s.",
        "Senator Muñoz won 61-39 after 3 recounts.",
    ]
    assert served(lines) == included.translate(lines)


def test_no_stand_in_shows_beside_a_term(included, engine_folder):
    line = "Four people are protesting the treatment of young workers by Equinox."
    for translator in (included, kt.load(engine_folder)):
        (text,) = translator.translate([line], glossary={"people": "Leute", "young": "jungen"})
        assert {"Leute", "jungen"} <= set(re.findall(r"\w+", text)) and not re.search(r"\d", text)


def test_the_limit_applies_to_a_sentence(translate):
    assert translate([f"{DOG} " * 200]) == [f"{HUND} " * 200]


def test_a_line_without_letters_is_copied(translate):
    lines = [
        "42",
        "---",
        "-",
        "\u200b",
        " 3.5 %",
        "{name}",
        "https://example.org/x",
        "<hr/> 🐕",
        "",
    ]
    assert translate(lines) == lines


def test_invisible_characters_and_capitals_do_not_disturb(translate):
    lines = [
        "\u200e" + DOG,
        DOG.replace("beach", "be\xadach"),
        DOG.replace("dog", "d\u200dog"),
        DOG.title(),
    ]
    assert translate([*lines, DOG.upper()]) == [HUND] * 4 + [HUND.upper()]


@pytest.mark.slow
def test_a_terminals_colour_codes_are_tags(translate):
    whole, part = translate([f"\x1b[32m{DOG}\x1b[0m", DOG.replace("dog", "\x1b[1;31mdog\x1b[0m")])
    assert whole == f"\x1b[32m{HUND}\x1b[0m"
    assert re.fullmatch("(.*)\x1b\\[1;31m(.*)\x1b\\[0m(.*)", part).expand(r"\1\2\3") == HUND


def test_spans_come_back_in_their_place(translate):
    expected = {
        "A dog runs with {name} in the park.": "Ein Hund rennt mit {name} im Park.",
        "A man wears a shirt with the number 4721.": "Ein Mann trägt ein Hemd mit der Nummer 4721.",
        "A dog<sup>1</sup> runs on the beach.": "Ein Hund<sup>1</sup> rennt am Strand.",
        "A <b>dog</b> runs on the beach. 🐕": "Ein <b>Hund</b> rennt am Strand. 🐕",
    }
    assert translate(list(expected)) == list(expected.values())


@pytest.mark.matrix
def test_every_span_comes_back_once_and_tags_stay_nested(translate):
    lines, spans = zip(*lines_with_spans(60), strict=True)
    found = zip(translate(list(lines)), lines, spans, strict=True)
    assert not [each for each in found if not has_every_span(*each)]


@pytest.mark.slow
def test_so_it_is_with_a_model_that_has_learned_nothing(tokenizer):
    translator = kt.Translator(
        small_model(400), tokenizer, protect=True, split_sentences=True, max_new_tokens=9
    )
    lines, spans = zip(*lines_with_spans(40), strict=True)
    lines, spans = (
        [*lines, "a " + " ".join(f"{{{n}}}" for n in range(30))],
        [*spans, [f"{{{n}}}" for n in range(30)]],
    )
    found = zip(translator.translate(lines), lines, spans, strict=True)
    assert not [each for each in found if not has_every_span(*each)]


def test_a_tag_follows_its_word_to_another_place(included):
    (text,) = included.translate(["A man is <b>reading</b> a newspaper in the <i>park</i>."])
    assert "<b>liest</b>" in text and "<i>Park</i>" in text


def test_an_inner_tag_stays_inside_when_its_word_moves_away(included):
    (text,) = included.translate(
        ["A man <b>adjusts the engine of <i>a</i> boat</b> near the water."]
    )
    assert re.findall("</?[bi]>", text) == ["<b>", "<i>", "</i>", "</b>"]


@pytest.mark.parametrize("seed", range(20))
def test_tags_keep_their_parents_wherever_attention_points(seed):
    line = "<p1>a <b>b <i>c</i> d <u>e</u></b> f <s>g</s></p1> h"
    (_, sentence, _) = cut_line("x " + line, TextOptions(protect=True))
    chance = np.random.default_rng(seed)
    text = masked(sentence, 0).unmasked("A B C D E F G H I", lambda *_: chance.random((9, 9)) ** 8)

    def parents(markup):
        root = ElementTree.fromstring(f"<root>{markup}</root>")
        return {child.tag: parent.tag for parent in root.iter() for child in parent}

    assert parents(text) == parents(line)


@pytest.mark.parametrize("address", ["jo@example.org", "jürgen@müller.de", "иван@почта.рф"])
def test_an_address_ends_where_chinese_begins(address):
    spans = read_line(f"请写信到{address}谢谢", TextOptions(protect=True)).spans
    assert [span.text for span in spans] == [address]


@pytest.mark.slow
@needs_tensorflow
def test_the_patterns_fit_the_fast_matcher(served, capfd):
    """RE2 says so on standard error when it falls back to a matcher that is far slower."""
    served([line for line, _ in lines_with_spans(30)])
    assert "DFA out of memory" not in capfd.readouterr().err


def test_joiners_that_carry_meaning_reach_the_model(included):
    text = "می\u200cخواهم"
    assert included.attention(text, "a").source_pieces[:-1] == included.tokenizer.pieces(
        included.tokenizer.encode([text])[0]
    )


def test_a_glossary_and_a_users_pattern_fix_their_text(included, tmp_path):
    (tmp_path / "terms.tsv").write_bytes(
        "\ufeffdog\tVierbeiner\r\n\r\nhot dog\tHotdog\r\n".encode()
    )
    lines = [
        "A dog runs on the beach.",
        "Dog",
        "A man eats a hot dog.",
        "Two dogs run with #AB-x in the park.",
    ]
    found = included.translate(lines, glossary=tmp_path / "terms.tsv", protect_patterns=[r"#\S+"])
    assert found[:2] == ["Ein Vierbeiner rennt am Strand.", "Vierbeiner"]
    assert "Hotdog" in found[2] and found[3].startswith("Zwei Hunde") and "#AB-x" in found[3]
    (tmp_path / "terms.tsv").write_text("dog Hund\n")
    with pytest.raises(kt.InputError, match="terms.tsv, line 1"):
        included.translate(lines, glossary=tmp_path / "terms.tsv")


@pytest.mark.slow
def test_a_bare_translator_and_a_folder_of_format_1_leave_a_line_whole(included):
    stored = kt.Translator.load(ROOT / "tests/fixtures/training-v1")
    bare = kt.Translator(included.model, included.tokenizer)
    assert not (stored.split_sentences or stored.protect)
    assert bare.translate([" ".join(CAPTIONS[:3])])[0].count(".") < 3
    assert bare.translate(["42"]) != ["42"] == bare.translate(["42"], protect=True)


def test_n_best_texts_differ_also_for_a_paragraph(included):
    for found in included.translate_n_best([*CAPTIONS, " ".join(CAPTIONS[:2])], 5):
        scores = [score for _, score in found]
        assert len({text for text, _ in found}) == len(found) > 3 and scores == sorted(scores)[::-1]


@pytest.mark.slow
def test_an_unknown_script_gets_one_warning(included):
    translator = kt.Translator(included.model, included.tokenizer, max_new_tokens=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for texts in (["A café in Zürich."], ["כלב רץ על החוף"] * 2, ["שלום עולם"]):
            translator.translate(texts)
    assert ["כלב" in str(each.message) for each in caught if "script" in str(each.message)] == [
        True
    ]


def test_chinese_is_scored_with_sacrebleus_chinese_tokeniser(included, monkeypatch):
    references, texts = (
        ["一只狗在海滩上跑。", "两个孩子在堆沙堡。"],
        ["一只狗在海滩上走。", "两个孩子在堆沙堡。"],
    )
    monkeypatch.setattr(included, "translate", lambda *_, **__: texts)
    for given, used in ((None, "zh"), ("char", "char")):
        result = included.evaluate(CAPTIONS[:2], references, bleu_tokenizer=given)
        assert result.bleu == sacrebleu.corpus_bleu(texts, [references], tokenize=used).score > 50
        assert f"tok:{used}" in result.signature
    assert prescribed_tokenizer(["Ein Hund in 北京 rennt."]) == "13a"


@pytest.mark.slow
def test_an_export_keeps_to_the_limit_and_the_suppressed_tokens(tokenizer, tmp_path):
    model = small_model(400, use_output_bias=True)
    favourites = [
        tokenizer.pieces(range(400)).index(piece) for piece in ("<0x0A>", "<unk>", "▁dogs")
    ]
    model.output_bias.bias.assign(
        [100.0 * (n in favourites) - 10 * (n == favourites[2]) for n in range(400)]
    )
    translator, texts = kt.Translator(model, tokenizer, num_beams=1), ["dogs", "dogs dogs dogs"]
    engine = kt.load(kt.export_ctranslate2(translator, tmp_path))
    assert (
        engine.translate(texts)
        == translator.translate(texts)
        == [" ".join(["dogs"] * n) for n in (51, 53)]
    )


def test_the_command_runs_an_export_and_its_help_without_keras(engine_folder):
    translated = output_without_keras("translate", engine_folder, text=f"{DOG} {DOG}\n")
    assert translated == f"{HUND} {HUND}\n"
    assert "--output" in output_without_keras("train", "--help", loads="tyro")


@needs_tensorflow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"glossary": {"dog": "Hund"}}, "cannot carry `glossary`"),
        ({"protect_patterns": ["#[a-z]+"]}, "cannot carry `protect_patterns`"),
        ({"source_language": "de-AT"}, "`source_language` is de.*`split_sentences=False`"),
    ],
)
def test_what_a_saved_model_cannot_carry_is_refused(options, message, included, tmp_path):
    with pytest.raises(kt.InputError, match=f"{message}.*`format=ctranslate2`"):
        kt.export_saved_model(included, tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{n, plural, one {A dog runs.} other {Dogs run.}}", "ICU message"),
        ("The man\\'s dog runs.", "an escape"),
        ("The man''s dog runs.", "an escape"),
        ("A dog runs.\\nA cat sleeps.", "an escape"),
        ("A man eats a cr&ecirc;pe.", "rare entity"),
        ("A man reads <code><b>big</b> dog</code>.", "tag inside"),
        ('A man reads <span translate="no"><b>big</b> dog</span>.', "tag inside"),
        ("<![CDATA[A dog runs.]]>", "CDATA"),
    ],
)
def test_a_row_that_only_python_can_read_gets_an_error(line, cause, saved_model):
    outputs = saved_model._engine.serve(text=[line, DOG])
    assert list(outputs["translation"]) == ["", HUND] and outputs["error"][1] == ""
    with pytest.raises(kt.InputError, match=f"{cause}.*cannot read"):
        saved_model.translate([line])


@pytest.mark.slow
@needs_tensorflow
def test_the_same_signs_inside_code_are_no_cause_for_that(included, served):
    lines = ["A dog runs with `a\\n` in the park.", "<pre><code>a = 1</code></pre>"]
    lines += ["A dog runs with C:\\temp\\r in the park."]
    assert served(lines) == included.translate(lines)


@pytest.mark.slow
@needs_tensorflow
def test_the_saved_model_says_which_rows_are_approximate(included, saved_model):
    exact = [DOG, f"<p>{DOG}</p> 🐕", "A dog runs with {name} in the park.", "&amp;", ""]
    lines = [*exact, "A man is <b>reading</b> a newspaper.", "A man &amp; a dog run."]
    outputs = saved_model._engine.serve(text=lines)
    assert list(outputs["approximate"]) == [False] * 5 + [True] * 2
    assert list(outputs["translation"][:5]) == included.translate(exact)
    with pytest.warns(UserWarning, match="Line 6: the SavedModel has guessed"):
        saved_model.translate(lines[:6])
