"""What must hold for any line: nothing fails, nothing is lost, and time grows with its length."""

import random
import re
import time
from collections import Counter

import pytest
from scripted import FRAGMENTS, Characters, Scripted, hard_lines

from keras_transformer.errors import TooLongError
from keras_transformer.tasks.translate.text.alphabet import Alphabet, in_usual_case
from keras_transformer.tasks.translate.text.masking import masked
from keras_transformer.tasks.translate.text.numbers import lost_numbers
from keras_transformer.tasks.translate.text.options import TextOptions
from keras_transformer.tasks.translate.text.reading import Sentence, cut_line, read_line

pytestmark = pytest.mark.filterwarnings("ignore:Line ")
ALPHABET = Alphabet(Characters())
OPTIONS = [
    TextOptions(protect=True, split_sentences=True),
    TextOptions(protect=True),
    TextOptions(split_sentences=True),
]
FOUND_BY_FUZZING = ["D5<e>\x1b", "<<0><!DJ", "<</0>\u0301</n>A", "2r%@{"]
FOUND_BY_FUZZING += ["s3\x1b[m1", "00\x00a@b.a@c", "m0</a>3"]


def check_line(line):
    for options in OPTIONS:
        read, parts = read_line(line, options, ALPHABET), cut_line(line, options, ALPHABET)
        edges = [edge for span in read.spans for edge in (span.start, span.end)]
        assert edges == sorted(edges) and all(span.start < span.end for span in read.spans)
        if not read.escapes and read.text == line:
            assert "".join(p.text if isinstance(p, Sentence) else p for p in parts) == line
        assert all(span.text == read.as_written(span.start, span.end) for span in read.spans)

    if line.isspace():
        return
    read = read_line(line, OPTIONS[0], ALPHABET)
    copied = Scripted()(line)
    assert (
        Counter(re.findall("[0-9a-z]", copied.lower()))
        == Counter(re.findall("[0-9a-z]", line.lower()))
        or read.text != line
    )
    for model in (lambda text: "x", lambda text: f"{text} {text}"[::-1]):
        translation = Scripted(model)(line)
        wanted = Counter(span.text for span in read.spans if span.kind != "number")
        assert all(translation.count(text) >= count for text, count in wanted.items())


@pytest.mark.parametrize("line", FOUND_BY_FUZZING)
def test_what_fuzzing_has_found(line):
    check_line(line)


def test_no_line_fails_or_loses_anything():
    for line in hard_lines(400):
        check_line(line)


def seconds_for(line):
    """The least of two tries, in this thread's own time."""
    options = TextOptions(protect=True, split_sentences=True, glossary={"a b c": "x", "a'": "y"})
    times = []
    for _ in range(2):
        began = time.thread_time()
        for part in cut_line(line, options, ALPHABET):
            if isinstance(part, Sentence):
                masked(part, 0, (), ALPHABET)
        in_usual_case(line + "a", Characters())
        lost_numbers(["1"], line, line)
        times.append(time.thread_time() - began)
    return min(times)


def grows_faster_than_its_length(start, fragment, end="", size=1000):
    """Ten times the text takes ten times as long, and a hundred times if it is quadratic."""
    count = size // len(fragment)
    short, long = (seconds_for(start + fragment * n + end) for n in (count, 10 * count))
    return long > 35 * max(short, 0.001)


def repeated_fragments(count, seed=0):
    chance = random.Random(seed)
    for _ in range(count):
        yield tuple(
            "".join(chance.choices(FRAGMENTS, k=chance.randint(*n)))
            for n in [(0, 2), (1, 3), (0, 1)]
        )


KNOWN_TO_HAVE_BEEN_SLOW = [
    ("If x<y then ", '"word" '),
    ("<input ", 'a0="x" '),
    ("", "0123456789ABCDEF"),
    ("", "9F"),
    ("", "(a. "),
    ("", "' "),
]


@pytest.mark.slow
def test_time_is_linear_on_repeated_fragments():
    cases = [*KNOWN_TO_HAVE_BEEN_SLOW, *repeated_fragments(40)]
    assert not [case for case in cases if grows_faster_than_its_length(*case)]


@pytest.mark.slow
def test_time_is_linear_on_each_fragment():
    assert not [each for each in FRAGMENTS if grows_faster_than_its_length("", each)]


def test_a_huge_word_is_refused_before_any_search():
    translator = Scripted()
    with pytest.raises(TooLongError):
        translator("0123456789ABCDEF" * 2500)
    assert not translator.shown
