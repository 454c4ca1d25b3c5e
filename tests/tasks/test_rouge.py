"""ROUGE, against counts by hand and the library's own words."""

import json

import pytest
from rouge_score.rouge_scorer import RougeScorer

from keras_transformer.cli.main import main
from keras_transformer.tasks.translate.evaluation import rouge_scorer, rouge_scores


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("The cat, sat down.", "the CAT lay down"),
        ("кот а сел вниз", "Кот а лёг вниз"),
        ("猫が座る", "猫が寝る"),
    ],
)
def test_three_of_four_words_in_any_script(text, reference):
    scores = rouge_scores([text, "x y"], [reference, "x y"], rouge_scorer())
    expected = {"rouge1": (75 + 100) / 2, "rouge2": (100 / 3 + 100) / 2, "rougeL": (75 + 100) / 2}
    assert scores == pytest.approx(expected)


def test_english_scores_are_the_librarys_own():
    pair = "It's 3.5% of the U.S. well-being_index (2024)!", "It is 3 5 percent of US well being"
    assert rouge_scorer().score(*pair) == RougeScorer(["rouge1", "rouge2", "rougeL"]).score(*pair)


@pytest.mark.slow
def test_evaluate_gives_rouge_when_asked(trained, corpus, capsys):
    files = ["--source", str(corpus["valid_source"]), "--target", str(corpus["valid_target"])]
    assert main(["evaluate", str(trained), *files, "--num-beams", "1", "--rouge", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["rouge"]
    assert 100 >= scores["rouge1"] >= scores["rougeL"] > 30
