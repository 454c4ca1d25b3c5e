"""The SavedModel's rules for sentences against Python's splitter."""

import random

import pytest
from helpers import needs_tensorflow

from keras_transformer_runtime.text.sentences import sentence_ranges

SENTENCES = [
    "A dog runs on the beach.",
    "Dr. Smith met Mrs. Jones in St. Louis.",
    "Is it raining?",
    "What a day!",
    "It costs 3.50 dollars, or approx. 3 euros.",
    'He said "Go away."',
    '"Stop!" she cried.',
    "The U.S. flag flies over the U.N. building.",
    "J. K. Rowling wrote it (a long book).",
    "They left at 5 p.m. on Monday.",
    'The sign says "Closed. Come back later." in red.',
    "2 men walk.",
    "Open notes.txt now.",
    "We sell pens, paper, etc. to schools.",
    "She moved to the U.S.",
    "Well... maybe not.",
    "狗在跑。",
]


@needs_tensorflow
def test_they_agree_on_ordinary_paragraphs():
    tf = pytest.importorskip("tensorflow")
    from keras_transformer.export.graph_sentences import cut_into_segments

    chance = random.Random(0)
    lines = [" ".join(chance.sample(SENTENCES, 3)) for _ in range(300)]
    found = cut_into_segments(tf.constant(lines), split=True, trim=True).to_list()
    assert [b"".join(parts).decode() for parts in found] == lines
    differing = [
        (ours, theirs)
        for line, parts in zip(lines, found, strict=True)
        if (ours := [part.decode() for part in parts if part.strip()])
        != (theirs := [line[start:end] for start, end in sentence_ranges(line, "en")])
    ]
    assert len(differing) <= 0.02 * len(lines), differing[:9]
