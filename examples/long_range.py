"""Trains each way to attend on two questions that a plain window cannot answer.

A row is noise, but for one needle and a few facts in its middle, each a key with a value.

- Needle: the first token must tell the needle's value. One token has to see everything.
- Recall: the last tokens repeat the keys, and must tell their values. Many tokens each have to
  find one other, far away, by its content.
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_transformer as kt

LENGTH, FACTS, KEYS, VALUES, BATCH = 256, 8, 16, 8, 16
START, NEEDLE, FIRST_KEY = 1, 2, 3
FIRST_NOISE, VOCABULARY = FIRST_KEY + KEYS, FIRST_KEY + KEYS + 32
METHODS = {
    "Dense": {},
    "Window": {"attention_window": 16},
    "Longformer": {"attention_method": kt.attention.Longformer(16, global_tokens=1)},
    "BigBird": {"attention_method": kt.attention.BigBird(16)},
    "Linformer": {"attention_method": kt.attention.Linformer(LENGTH, 32)},
    "Performer": {"attention_method": kt.attention.Performer(32)},
    "Reformer": {"attention_method": kt.attention.Reformer(32)},
}


def rows(count: int, chance: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Values are segments, counted from 1. The answers are the needle's, then the facts'."""
    tokens = chance.integers(FIRST_NOISE, VOCABULARY, (count, LENGTH))
    segments, answers = np.zeros_like(tokens), chance.integers(0, VALUES, (count, 1 + FACTS))
    for row in range(count):
        places = chance.choice(np.arange(LENGTH // 4, LENGTH * 3 // 4), 1 + FACTS, replace=False)
        keys = FIRST_KEY + chance.choice(KEYS, FACTS, replace=False)
        tokens[row, places], segments[row, places] = [NEEDLE, *keys], answers[row] + 1
        tokens[row, 0], tokens[row, -FACTS:] = START, keys
    return {"token_ids": tokens, "segment_ids": segments}, answers


def accuracies(options: dict, steps: int) -> tuple[float, float, float]:
    """On unseen rows: the needle's and recall's, and then the seconds that training took."""
    keras.utils.set_random_seed(0)
    chance = np.random.default_rng(0)
    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 32, "intermediate_dim": 32}
    plain = {"positions": None, "dropout": 0.0, "normalize_first": True, "scale_embeddings": False}
    encoder = kt.EncoderModel(VOCABULARY, num_segments=VALUES + 1, **sizes, **plain, **options)
    inputs = {
        name: keras.Input((LENGTH,), dtype="int32", name=name)
        for name in ("token_ids", "segment_ids")
    }
    asked = keras.ops.take(encoder(inputs), [0, *range(LENGTH - FACTS, LENGTH)], axis=1)
    model = keras.Model(inputs, keras.layers.Dense(VALUES)(asked))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    data, began = rows(steps * BATCH, chance), time.perf_counter()
    weights = np.tile([1.0] + [1 / FACTS] * FACTS, (steps * BATCH, 1))  # The two count alike.
    model.fit(*data, sample_weight=weights, batch_size=BATCH, verbose=0)
    seconds, (unseen, answers) = time.perf_counter() - began, rows(512, chance)
    right = model.predict(unseen, verbose=0).argmax(-1) == answers
    return right[:, 0].mean(), right[:, 1:].mean(), seconds


def plot(results: dict[str, tuple], timings: str, path: Path) -> None:
    """`timings` is the table of `benchmarks/long_sequences.py`. Its last column is drawn."""
    cells = {
        row[1].split()[0]: row[-2] for row in (line.split("|") for line in timings.splitlines()[2:])
    }
    costs = [
        [float(part.split()[0]) for part in cells[name].split(",")]
        if "," in cells[name]
        else [0, 0]
        for name in results
    ]
    figure = Figure((10, 2.6), layout="constrained")
    titles = (
        "Needle, % right",
        "Recall, % right",
        "Longest input: seconds a step",
        "Longest input: GB",
    )
    columns = np.column_stack([100 * np.array(list(results.values()))[:, :2], costs]).T
    for axes, title, values in zip(
        figure.subplots(1, 4, sharey=True), titles, columns, strict=True
    ):
        bars = axes.barh(list(results)[::-1], values[::-1])
        axes.bar_label(
            bars, [f"{value:.3g}" if value else "not run" for value in values[::-1]], padding=2
        )
        axes.set(title=title, xticks=[], xlim=(0, values.max() * 1.25))
    figure.savefig(path)


def main(steps: int = 600, names: tuple[str, ...] = tuple(METHODS)) -> dict[str, tuple]:
    print(f"Guessing gets {1 / VALUES:.1%}.\n\n| | Needle | Recall | Training |\n|---|---|---|---|")
    results = {}
    for name in names:
        needle, recall, seconds = results[name] = accuracies(METHODS[name], steps)
        print(f"| {name} | {needle:.0%} | {recall:.0%} | {seconds:.0f} s |", flush=True)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timings", type=Path, help="the output of benchmarks/long_sequences.py")
    parser.add_argument("--plot", type=Path, default="long-range.png", help="drawn given --timings")
    arguments = parser.parse_args()
    found = main()
    if arguments.timings:
        plot(found, arguments.timings.read_text(), arguments.plot)
