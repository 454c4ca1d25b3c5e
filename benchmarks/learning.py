"""`base` beside PyTorch's `nn.Transformer`: the same batches and rates.

Each starts from its own library's initial weights.
"""

import argparse
import itertools
import math
import pickle
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from compare import ONEDNN, SHAPES
from turns import Contestant

import keras_transformer as kt
from keras_transformer.data.batches import padded, teacher_forcing
from keras_transformer.data.encoded_pairs import EncodedPairs

VOCABULARY_SIZE, MOST_TOKENS, REPORTS = 6_000, 32, 10
PEAK_RATE = (512 * 4000) ** -0.5  # The paper's


def write_batches(options: argparse.Namespace, path: Path) -> None:
    train, valid = (
        kt.Corpus.from_files(*(options.multi30k / f"{name}.{side}.gz" for side in ("en", "de")))
        for name in ("train", "val")
    )
    tokenizer = kt.Tokenizer.train(itertools.chain.from_iterable(train), VOCABULARY_SIZE)
    chance, ids = np.random.default_rng(0), tokenizer.special_ids

    def epoch(pairs: EncodedPairs) -> Iterator[list[np.ndarray]]:
        """Full batches of like lengths. For a GPU all have one shape, so that XLA compiles once."""
        order = chance.permutation(len(pairs))[len(pairs) % options.rows :]
        order = order[np.argsort(pairs.lengths[order].max(axis=1), kind="stable")]
        shape = (options.rows, MOST_TOKENS) if options.gpu else None
        for members in chance.permutation(order.reshape(-1, options.rows)):
            sources, targets = zip(*(pairs[index] for index in members), strict=True)
            x, y = teacher_forcing(padded(sources, ids, shape), padded(targets, ids, shape), ids)
            yield [*x.values(), y]

    train, valid = (EncodedPairs.in_memory(each, tokenizer, MOST_TOKENS) for each in (train, valid))
    works = {"validation": list(epoch(valid))}
    batches = itertools.chain.from_iterable(map(epoch, itertools.repeat(train)))
    for report in range(REPORTS):
        works[str(report)] = list(itertools.islice(batches, options.steps // REPORTS))
    path.write_bytes(pickle.dumps(works))


def compare(options: argparse.Namespace, scratch: Path) -> None:
    write_batches(options, scratch / "batches")
    job = {"kind": "learning", "shape": SHAPES["base"] | {"vocabulary_size": VOCABULARY_SIZE}}
    job |= {"batches": str(scratch / "batches"), "gpu": options.gpu, "bfloat16": options.bfloat16}
    job |= {"warmup_steps": options.warmup_steps, "peak_rate": PEAK_RATE}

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
    steps = options.steps // REPORTS * np.arange(1, REPORTS + 1)
    print(f"\n| Step | {' | '.join(map(str, steps))} |\n|{'---|' * (REPORTS + 1)}")
    for contestant, row in zip(contestants, rows, strict=True):
        print(f"| {contestant.name} | {' | '.join(row)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "multi30k", type=Path, help="a folder with train and val, .en.gz and .de.gz"
    )
    parser.add_argument("--steps", type=int, default=5_000)
    parser.add_argument("--warmup-steps", type=int, default=4_000)
    parser.add_argument("--rows", type=int, default=128, help="of a batch")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--bfloat16", action="store_true", help="train in mixed precision")
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))
