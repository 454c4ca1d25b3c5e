"""`base` beside PyTorch's `nn.Transformer`: the same batches and rates, until the time is up.

Each starts from its own library's initial weights.
"""

import argparse
import itertools
import json
import math
import tempfile
import time
from pathlib import Path

from compare import LANES, ONEDNN, SHAPES
from turns import Contestant

import keras_transformer as kt
from keras_transformer.data.batches import TokenBatches
from keras_transformer.data.encoded_pairs import EncodedPairs

VOCABULARY_SIZE, BATCH_TOKENS, STEPS_A_TURN, MOST_TURNS = 6_000, 1_200, 100, 50
WARMUP_STEPS, PEAK_RATE = 400, (512 * 4000) ** -0.5  # The paper's peak, ten times sooner


def write_batches(multi30k: Path, path: Path) -> None:
    train, valid = (
        kt.Corpus.from_files(multi30k / f"{name}.en.gz", multi30k / f"{name}.de.gz")
        for name in ("train", "val")
    )
    tokenizer = kt.Tokenizer.train(itertools.chain.from_iterable(train), VOCABULARY_SIZE)
    train, valid = (
        TokenBatches(EncodedPairs.in_memory(each, tokenizer, 256), BATCH_TOKENS, seed=0)
        for each in (train, valid)
    )
    works = {"validation": valid.between(0, valid.steps_per_epoch)} | {
        str(turn): train.between(turn * STEPS_A_TURN, (turn + 1) * STEPS_A_TURN)
        for turn in range(MOST_TURNS)
    }
    as_lists = {
        work: [[ids.tolist() for ids in (*x.values(), y)] for x, y in batches]
        for work, batches in works.items()
    }
    path.write_text(json.dumps(as_lists))


def compare(multi30k: Path, minutes: float, scratch: Path) -> None:
    write_batches(multi30k, scratch / "batches.json")
    job = {"kind": "learning", "shape": SHAPES["base"] | {"vocabulary_size": VOCABULARY_SIZE}}
    job |= {"batches": str(scratch / "batches.json"), "result": str(scratch / "loss")}
    job |= {"warmup_steps": WARMUP_STEPS, "peak_rate": PEAK_RATE}
    contestants = [
        Contestant("Ours", "ours.py", {}, ONEDNN | LANES),
        Contestant("PyTorch", "pytorch.py"),
    ]
    for contestant in contestants:
        contestant.start(job)
    print("| Step | Our perplexity | PyTorch's | Our seconds | PyTorch's |\n|---|---|---|---|---|")
    deadline = time.perf_counter() + 60 * minutes
    for turn in itertools.takewhile(lambda _: time.perf_counter() < deadline, range(MOST_TURNS)):
        seconds, perplexities = [], []
        for contestant in contestants:
            seconds.append(f"{contestant.run(str(turn)):.0f}")
            contestant.run("validation")
            perplexities.append(f"{math.exp(float((scratch / 'loss').read_text())):.1f}")
        print(f"| {(turn + 1) * STEPS_A_TURN} | {' | '.join(perplexities + seconds)} |", flush=True)
    for contestant in contestants:
        contestant.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "multi30k", type=Path, help="a folder with train and val, .en.gz and .de.gz"
    )
    parser.add_argument("--minutes", type=float, default=60, help="for both together")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments.multi30k, arguments.minutes, Path(folder))
