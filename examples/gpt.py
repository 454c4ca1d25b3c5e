"""A small GPT that learns Python's language reference letter by letter, and samples with a cache.

Baseline: guessing each letter as the one that most often follows the letter before it.
"""

from pydoc_data.topics import topics

import keras
import numpy as np

import keras_transformer as kt

LETTERS, LENGTH, WIDTH, BATCH = 128, 64, 64, 24


def letters(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("ascii", "ignore"), "uint8").astype("int32")


def windows(text: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.random.randint(0, len(text) - LENGTH, (count, 1)) + np.arange(LENGTH)
    return text[places], text[places + 1]


def main(steps: int = 700) -> tuple[float, float]:
    keras.utils.set_random_seed(0)
    # Topics repeat each other's paragraphs, which would leak into the test text.
    paragraphs = sorted(
        {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    )
    test = letters(" ".join(paragraphs[::10]))
    training = letters(" ".join(each for n, each in enumerate(paragraphs) if n % 10))

    sizes = {"num_layers": 2, "num_heads": 4, "hidden_dim": WIDTH, "intermediate_dim": 4 * WIDTH}
    model = kt.LanguageModel(
        LETTERS, **sizes, dropout=0.0, normalize_first=True, positions="rotary"
    )
    model.compile(
        keras.optimizers.Adam(kt.TransformerSchedule(WIDTH, 100, peak_learning_rate=0.008)),
        label_smoothing=0.0,
    )
    model.fit(*windows(training, steps * BATCH), batch_size=BATCH, verbose=2)

    prompt = "A function "
    options = {"max_new_tokens": LENGTH - len(prompt), "temperature": 0.7, "top_p": 0.9, "seed": 0}
    sampled = model.generate(letters(prompt)[None], **options)
    print(repr(prompt + "".join(map(chr, keras.ops.convert_to_numpy(sampled)[0]))))

    before, wanted = windows(test, 200)
    accuracy = model.evaluate(before, wanted, verbose=0, return_dict=True)["token_accuracy"]
    followers = np.zeros((LETTERS, LETTERS))
    np.add.at(followers, (training[:-1], training[1:]), 1)
    baseline = np.mean(followers.argmax(1)[before] == wanted)
    print(
        f"Next letters guessed in unseen text: {accuracy:.1%}. From letter pairs: {baseline:.1%}."
    )
    return accuracy, baseline


if __name__ == "__main__":
    main()
