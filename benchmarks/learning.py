"""`base` beside PyTorch's `nn.Transformer`: the same batches and the paper's rates.

Each starts from its own library's initial weights.
"""

import argparse
import itertools
import math
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from compare import ONEDNN, SHAPES
from turns import Contestant

import keras_transformer as kt
from keras_transformer.data.batches import padded, teacher_forcing
from keras_transformer.data.encoded_pairs import EncodedPairs

VOCABULARY_SIZE, REPORTS = 6_000, 10
ROWS, LENGTH = 128, 32  # One shape, so that XLA compiles once


def write_batches(multi30k: Path, steps: int, path: Path) -> None:
    train, valid = (
        kt.Corpus.from_files(multi30k / f"{name}.en.gz", multi30k / f"{name}.de.gz")
        for name in ("train", "val")
    )
    tokenizer = kt.Tokenizer.train(itertools.chain.from_iterable(train), VOCABULARY_SIZE)

    def arrays(corpus: kt.Corpus) -> np.ndarray:
        """(pairs, 3, length): source, decoder input and target."""
        pairs, ids = EncodedPairs.in_memory(corpus, tokenizer, LENGTH), tokenizer.special_ids
        sides = zip(*(pairs[index] for index in range(len(pairs))), strict=True)
        inputs, targets = teacher_forcing(
            *(padded(s, ids, (len(pairs), LENGTH)) for s in sides), ids
        )
        return np.stack([*inputs.values(), targets], axis=1).astype("int16")

    def batched(rows: np.ndarray) -> np.ndarray:
        return rows[: len(rows) // ROWS * ROWS].reshape(-1, ROWS, 3, LENGTH).swapaxes(1, 2)

    train, chance = arrays(train), np.random.default_rng(0)
    epochs = [chance.permutation(train) for _ in range(steps * ROWS // len(train) + 1)]
    parts = np.array_split(batched(np.concatenate(epochs))[:steps], REPORTS)
    works = {str(report): part for report, part in enumerate(parts)}
    path.write_bytes(pickle.dumps(works | {"validation": batched(arrays(valid))}))


def compare(options: argparse.Namespace, scratch: Path) -> None:
    write_batches(options.multi30k, options.steps, scratch / "batches")
    job = {"kind": "learning", "shape": SHAPES["base"] | {"vocabulary_size": VOCABULARY_SIZE}}
    job |= {"batches": str(scratch / "batches"), "gpu": options.gpu, "bfloat16": options.bfloat16}

    def perplexities(contestant: Contestant) -> list[str]:
        result, found = scratch / contestant.name, []
        contestant.start(job | {"result": str(result)})
        for report in range(REPORTS):
            contestant.run(str(report))
            contestant.run("validation")
            found.append(f"{math.exp(float(result.read_text())):.1f}")
            print(f"{contestant.name}: {' '.join(found)}", flush=True)
        contestant.stop()
        return found

    contestants = [Contestant("Ours", "ours.py", {}, ONEDNN), Contestant("PyTorch", "pytorch.py")]
    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(perplexities, contestants))
    steps = np.cumsum([len(part) for part in np.array_split(range(options.steps), REPORTS)])
    print(f"\n| Step | {' | '.join(map(str, steps))} |\n|{'---|' * (REPORTS + 1)}")
    for contestant, row in zip(contestants, rows, strict=True):
        print(f"| {contestant.name} | {' | '.join(row)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "multi30k", type=Path, help="a folder with train and val, .en.gz and .de.gz"
    )
    parser.add_argument("--steps", type=int, default=5_000)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--bfloat16", action="store_true", help="train in mixed precision")
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))
