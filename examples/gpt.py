"""A small GPT that learns Python's language reference letter by letter, and samples with a cache.

Baseline: guessing each letter as the one that most often follows the letter before it.
"""

from pydoc_data.topics import topics

import keras
import numpy as np

import keras_transformer as kt

LETTERS, LENGTH, WIDTH, BATCH = 128, 64, 64, 24


class Gpt(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = keras.layers.ReversibleEmbedding(LETTERS, WIDTH)
        self.blocks = [
            kt.DecoderLayer(4 * WIDTH, 4, normalize_first=True, positions="rotary")
            for _ in range(2)
        ]
        self.norm = keras.layers.LayerNormalization()

    def call(self, token_ids):
        x = self.embedding(token_ids)
        for block in self.blocks:
            x = block(x)
        return self.embedding(self.norm(x), reverse=True)

    def step(self, token_ids, caches, index):
        """What the search functions call."""
        x, updated = self.embedding(token_ids), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block.call_with_cache(x, cache, index)
            updated.append(cache)
        return self.embedding(self.norm(x), reverse=True), updated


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

    model = Gpt()
    model.compile(
        keras.optimizers.Adam(kt.TransformerSchedule(WIDTH, 100, peak_learning_rate=0.008)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(*windows(training, steps * BATCH), batch_size=BATCH, verbose=2)

    prompt = "A function "
    caches = [block.init_cache(batch_size=1, max_length=LENGTH) for block in model.blocks]
    options = {"max_new_tokens": LENGTH - len(prompt), "temperature": 0.7, "top_p": 0.9, "seed": 0}
    sampled = kt.sample(model.step, letters(prompt)[None], caches, **options).token_ids
    print(repr(prompt + "".join(map(chr, keras.ops.convert_to_numpy(sampled)[0]))))

    before, wanted = windows(test, 200)
    _, accuracy = model.evaluate(before, wanted, verbose=0)
    followers = np.zeros((LETTERS, LETTERS))
    np.add.at(followers, (training[:-1], training[1:]), 1)
    baseline = np.mean(followers.argmax(1)[before] == wanted)
    print(
        f"Next letters guessed in unseen text: {accuracy:.1%}. From letter pairs: {baseline:.1%}."
    )
    return accuracy, baseline


if __name__ == "__main__":
    main()
