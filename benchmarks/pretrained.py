"""Runs imported models beside Transformers, in turns. It needs the `dev` extra."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import sacrebleu
from turns import Contestant, race

import keras_transformer as kt

OURS = {"TF_ENABLE_ONEDNN_OPTS": "0", "HF_HUB_OFFLINE": "0"}
LANES = {"TF_NUM_INTRAOP_THREADS": "1"}


def contestants(settings: dict[str, str]) -> list[Contestant]:
    return [
        Contestant("Ours", "pretrained_ours.py", {}, settings, ours=True),
        Contestant("Transformers", "pretrained_theirs.py", {}, {"HF_HUB_OFFLINE": "0"}),
    ]


def translation(options: argparse.Namespace) -> None:
    files = (options.multi30k / f"val.{each}.gz" for each in ("en", "de"))
    lines, references = zip(*kt.Corpus.from_files(*files), strict=True)
    works = {"first": (1, 1), "Greedy": (128, 1), "4 beams": (64, 4), "all": (len(lines), 1)}
    with tempfile.TemporaryDirectory() as folder:
        job = {"kind": "translation", "name": "google-t5/t5-small", "lines": lines, "works": works}
        job |= {"prefix": "translate English to German: ", "folder": folder}
        print("Lines a second:")
        timed = {name: works[name][0] for name in ("Greedy", "4 beams")}
        race(contestants(OURS | LANES), job, timed, options.rounds, afterwards="all")
        found = [
            Path(folder, f"{who} all").read_text("utf-8").split("\n") for who in ("ours", "theirs")
        ]
    ours, theirs = (sacrebleu.corpus_bleu(texts, [references]).score for texts in found)
    print(f"\nGreedy BLEU: {ours:.2f}, and {theirs:.2f} in Transformers.", end=" ")
    print(f"{sum(map(str.__eq__, *found))} of {len(lines)} lines are equal.")


def generation(options: argparse.Namespace) -> None:
    works = {"first": 1, "1 prompt": 1, "16 prompts": 16}
    job = {"kind": "generation", "name": "distilbert/distilgpt2", "works": works, "new_tokens": 48}
    job["prompts"] = np.random.default_rng(0).integers(0, 50_000, (16, 16)).tolist()
    print("New tokens a second:")
    race(
        contestants(OURS), job, {name: 48 * works[name] for name in list(works)[1:]}, options.rounds
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["translation", "generation"])
    parser.add_argument("--multi30k", type=Path, help="a folder with val.en.gz and val.de.gz")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    globals()[arguments.table](arguments)
