import hashlib

import pytest
from helpers import ROOT, needs_tensorflow
from real_text import CAPTIONS, has_every_span, lines_with_spans

import keras_transformer as kt

FOLDER = ROOT / "saved_models/multi30k_en_de"
# Written by a language model for this test, so they are not in Multi30k and are easier than it
REFERENCES = ROOT / "tests/product/captions.tsv"
pytestmark = pytest.mark.filterwarnings("ignore:CTranslate2 alone")


@pytest.fixture(scope="module")
def included():
    return kt.Translator.load(FOLDER)


def test_it_is_small_and_holds_no_optimizer(included):
    size = sum(file.stat().st_size for file in FOLDER.iterdir())
    # Adam's two moments would triple the 4 bytes of each weight.
    assert size < 5 * included.model.count_params() <= 25e6


@pytest.mark.slow
def test_it_translates_new_captions_well(included):
    sources, references = zip(*kt.Corpus.from_table(REFERENCES), strict=True)
    scores = included.evaluate(sources, references)
    # It scores 90.3 and 1.48. The first release's model has a chrF of 88.9, and noise of a fifth
    # of each matrix's spread gives a perplexity of 1.56.
    assert scores.chrf > 89.2 and scores.perplexity < 1.52


def test_it_is_the_model_that_its_card_scores():
    """Thirty captions cannot show a loss of one BLEU point. Score a new model on Multi30k."""
    digest = hashlib.sha256((FOLDER / "model.keras").read_bytes()).hexdigest()
    assert digest.startswith("808132cf24a62daf")


@pytest.mark.slow
def test_it_keeps_spans_and_places_tags(included):
    lines, spans = zip(*lines_with_spans(20), strict=True)
    assert all(map(has_every_span, included.translate(lines), lines, spans))
    assert "<b>liest</b>" in included.translate(["A man is <b>reading</b> a newspaper."])[0]


@pytest.mark.slow
def test_ctranslate2_agrees(included, tmp_path):
    engine = kt.load(kt.export_ctranslate2(included, tmp_path))
    assert engine.translate(CAPTIONS, num_beams=1) == included.translate(CAPTIONS, num_beams=1)


@needs_tensorflow
@pytest.mark.slow
def test_the_saved_model_agrees(included, tmp_path):
    served = kt.load(kt.export_saved_model(included, tmp_path))
    assert served.translate(CAPTIONS) == included.translate(CAPTIONS)
