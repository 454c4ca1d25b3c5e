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


def hide_words(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    special = [PAD, UNKNOWN, CLASS]
    return kt.mask_tokens(tokens, mask_id=MASK, special_ids=special, vocabulary_size=VOCABULARY)


def main(steps: int = 400) -> tuple[float, float]:
    keras.utils.set_random_seed(0)
    tokens, labels = load()
    test, chosen = slice(0, 500), np.random.randint(500, len(tokens), steps * BATCH)

    sizes = {"num_layers": 2, "num_heads": 4, "hidden_dim": WIDTH, "intermediate_dim": 2 * WIDTH}
    options = {"dropout": 0.0, "activation": "gelu", "normalize_first": True, "positions": "rotary"}
    encoder = kt.EncoderModel(VOCABULARY, **sizes, **options)

    guesser = kt.MaskedLanguageModel(encoder)
    rate = kt.TransformerSchedule(WIDTH, 100, peak_learning_rate=0.006)
    guesser.compile(keras.optimizers.Adam(rate))
    guesser.fit(*hide_words(tokens[chosen]), batch_size=BATCH, verbose=2)
    masked, words = hide_words(tokens[test])
    is_masked = masked == MASK  # Some of the chosen words are left in view.
    right = np.mean((guesser.predict(masked, verbose=0).argmax(-1) == words)[is_masked])
    commonest = np.mean(words[is_masked] == CLASS + 1)
    print(f"Hidden words guessed: {right:.1%}. The commonest word: {commonest:.1%}.")

    classifier, chosen = kt.SequenceClassifier(encoder, 2), chosen[: len(chosen) // 4]
    classifier.compile(keras.optimizers.Adam(1e-3))
    classifier.fit(tokens[chosen], labels[chosen], batch_size=BATCH, verbose=2)
    accuracy = np.mean(classifier.predict(tokens[test], verbose=0).argmax(-1) == labels[test])
    baseline = np.mean(labels[test] == np.bincount(labels[chosen]).argmax())
    print(f"Accuracy on unseen sentences: {accuracy:.1%}. The commonest class: {baseline:.1%}.")
    return accuracy, baseline


if __name__ == "__main__":
    main()
