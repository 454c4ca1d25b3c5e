"""Tunes MiniLM on pairs of texts that share a label, here and in sentence-transformers.

    python benchmarks/pairs.py step --train train.csv.gz
    python benchmarks/pairs.py neighbours --train train.csv.gz --test test.csv.gz

`step` times both in turns on the same batches. `neighbours` trains both with the same recipe, and
counts the test texts whose nearest training text has their label. It needs the `dev` extra.
"""

import argparse
import dataclasses
import json
import random
import tempfile
from pathlib import Path

import numpy as np
from compare import checkout
from turns import Contestant, race

import keras_transformer as kt

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, RATE = 32, 1e-4  # The defaults of `train` for this model
TIMED_STEPS = 5


def step(options: argparse.Namespace, scratch: Path) -> None:
    pairs = pairs_of(sample_of(options))
    batches = [pairs[n * BATCH_SIZE : (n + 1) * BATCH_SIZE] for n in range(TIMED_STEPS)]
    (scratch / "requests").write_text(json.dumps({"first": batches[:1], "Training": batches}))
    kt.Embedder.from_pretrained(MINILM).save(scratch / "model")
    tuned = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": "1"}  # As `train` sets them
    contestants = [
        Contestant("Ours", "our_pairs.py", {}, tuned, ours=True),
        Contestant("sentence-transformers", "their_pairs.py", {"name": MINILM}),
    ]
    if options.against:
        earlier = tuned | {"PYTHONPATH": str(options.against)}
        changes = {"name": f"In {options.against}", "environment": earlier, "ours": False}
        contestants.append(dataclasses.replace(contestants[0], **changes))
    print("Pairs a second:")
    job = {"kind": "pairs", "folder": str(scratch), "rate": RATE}
    race(contestants, job, {"Training": TIMED_STEPS * BATCH_SIZE}, options.rounds)


def neighbours(options: argparse.Namespace, scratch: Path) -> None:
    known, test = sample_of(options), list(kt.Corpus.from_labels(options.test))
    texts, labels = zip(*known, *test, strict=True)
    for row in options.rows:
        vectors = ROWS[row](pairs_of(known), options.folder or scratch)(list(texts))
        nearest = (vectors[len(known) :] @ vectors[: len(known)].T).argmax(1)
        right = np.array(labels)[nearest] == labels[len(known) :]
        print(f"{row}: {right.mean():.2%} of {len(test)} have the right neighbour", flush=True)


def before(pairs: list[tuple[str, str]], folder: Path):
    return kt.Embedder.from_pretrained(MINILM).embed


def ours(pairs: list[tuple[str, str]], folder: Path):
    """One epoch with the defaults. Nothing is held out, so that both learn from the same pairs."""
    kt.Embedder.from_pretrained(MINILM).save(folder / "model", overwrite=True)
    records = (json.dumps({"anchor": anchor, "positive": positive}) for anchor, positive in pairs)
    (folder / "pairs.jsonl").write_text("\n".join(records))
    files = {"init_from": folder / "model", "table": folder / "pairs.jsonl"}
    options = {"task": "embed", "epochs": 1, "validation_split": 0, "tensorboard": False}
    return kt.train(kt.TrainingConfig(output=folder / "run", **files, **options)).embed


def theirs(pairs: list[tuple[str, str]], folder: Path):
    """The steps that its trainer would make, which itself needs the package `datasets`."""
    import torch
    from peers.their_pairs import Learner

    torch.manual_seed(0)
    learner, steps = Learner(MINILM, RATE), len(pairs) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.LambdaLR(
        learner.optimizer,
        lambda n: min((n + 1) / (steps // 10), (steps - n) / (steps - steps // 10)),
    )
    for n in range(steps):
        learner.step(learner.features(pairs[n * BATCH_SIZE : (n + 1) * BATCH_SIZE]))
        schedule.step()
    return learner.model.encode


ROWS = {"before": before, "ours": ours, "theirs": theirs}


def sample_of(options: argparse.Namespace) -> list[tuple[str, str]]:
    return random.Random(0).sample(list(kt.Corpus.from_labels(options.train)), options.texts)


def pairs_of(examples: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Each text with the next one of its label, in a ring."""
    rings: dict[str, list[str]] = {}
    for text, label in examples:
        rings.setdefault(label, []).append(text)
    pairs = [(text, ring[n - 1]) for ring in rings.values() for n, text in enumerate(ring)]
    return random.Random(0).sample(pairs, len(pairs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["step", "neighbours"])
    parser.add_argument("--train", type=Path, required=True, help="a table of texts and labels")
    parser.add_argument("--test", type=Path, help="another, for `neighbours`")
    parser.add_argument("--texts", type=int, default=2560, help="how many of --train are used")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--folder", type=Path, help="keeps our trained model")
    parser.add_argument("--against", type=checkout)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.table == "neighbours" and not arguments.test:
        parser.error("neighbours needs --test")
    with tempfile.TemporaryDirectory() as folder:
        globals()[arguments.table](arguments, Path(folder))
