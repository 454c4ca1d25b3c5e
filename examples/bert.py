"""A BERT-style encoder: pre-training on masked words, then a classifier head.

It tells sentences of Python's language reference from sentences of scikit-learn's docstrings.
Baselines: always guessing the commonest word, and the commonest class.
"""

import collections
import re
from pydoc_data.topics import topics

import keras
import numpy as np
from sklearn.utils import all_estimators

import keras_transformer as kt

PAD, UNKNOWN, MASK, CLASS = range(4)
VOCABULARY, LENGTH, WIDTH, BATCH = 1000, 24, 64, 64


def sentences_of(texts) -> list[tuple[str, ...]]:
    words = (
        re.findall("[a-z]+", part.lower()) for text in texts for part in re.split(r"\.\s", text)
    )
    return sorted({tuple(each[: LENGTH - 1]) for each in words if len(each) >= 6})


def load() -> tuple[np.ndarray, np.ndarray]:
    python = sentences_of(topics.values())
    scikit = sentences_of(kind.__doc__ or "" for _, kind in all_estimators())
    counts = collections.Counter(word for sentence in python + scikit for word in sentence)
    ids = {word: n for n, (word, _) in enumerate(counts.most_common(VOCABULARY - 4), 4)}
    rows = [[CLASS, *(ids.get(word, UNKNOWN) for word in each)] for each in python + scikit]
    order = np.random.permutation(len(rows))
    tokens = keras.utils.pad_sequences(rows, LENGTH, padding="post")
    return tokens[order], (order >= len(python)).astype("int32")


def hide_words(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The input, then the words after the class token, and which of those are hidden."""
    hidden = (np.random.random(tokens.shape) < 0.2) & (tokens > CLASS)
    return np.where(hidden, MASK, tokens), tokens[:, 1:], hidden[:, 1:].astype("float32")


def main(steps: int = 700) -> tuple[float, float]:
    keras.utils.set_random_seed(0)
    tokens, labels = load()
    test, training = slice(0, 500), slice(500, None)

    sizes = {"num_layers": 2, "num_heads": 4, "hidden_dim": WIDTH, "intermediate_dim": 2 * WIDTH}
    options = {"dropout": 0.0, "activation": "gelu", "normalize_first": True, "positions": "rotary"}
    encoder = kt.EncoderModel(VOCABULARY, **sizes, **options)
    inputs = keras.Input((LENGTH,), dtype="int32")
    states = encoder(inputs)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    guesser = keras.Model(inputs, encoder.token_embedding(states[:, 1:], reverse=True))
    guesser.compile(
        keras.optimizers.Adam(kt.TransformerSchedule(WIDTH, 100, peak_learning_rate=0.006)), loss
    )
    chosen = np.random.randint(500, len(tokens), steps * BATCH)
    masked, words, hidden = hide_words(tokens[chosen])
    guesser.fit(masked, words, sample_weight=hidden, batch_size=BATCH, verbose=2)
    masked, words, hidden = hide_words(tokens[test])
    right = np.average(guesser.predict(masked, verbose=0).argmax(-1) == words, weights=hidden)
    commonest = np.average(words == CLASS + 1, weights=hidden)
    print(f"Hidden words guessed: {right:.1%}. The commonest word: {commonest:.1%}.")

    classifier = keras.Model(inputs, keras.layers.Dense(2)(states[:, 0]))
    classifier.compile(keras.optimizers.Adam(1e-3), loss, metrics=["accuracy"])
    chosen = chosen[: len(chosen) // 4]
    classifier.fit(tokens[chosen], labels[chosen], batch_size=BATCH, verbose=2)
    _, accuracy = classifier.evaluate(tokens[test], labels[test], verbose=0)
    baseline = np.mean(labels[test] == np.bincount(labels[training]).argmax())
    print(f"Accuracy on unseen sentences: {accuracy:.1%}. The commonest class: {baseline:.1%}.")
    return accuracy, baseline


if __name__ == "__main__":
    main()
