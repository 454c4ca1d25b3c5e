"""Trains LoRA on SmolLM2 beside PEFT, in turns, in float32.

    python benchmarks/lora.py

A step has 4 rows of 128 tokens, of which the second half count, and every projection has rank 8.
It needs the `dev` extra. `--against FOLDER` adds our contestant from another checkout.
"""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
from compare import checkout
from turns import Contestant, race

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LENGTH, RANK = 4, 128, 8
TUNED = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": "1"}  # As `train` sets them


def compare(options: argparse.Namespace, scratch: Path) -> None:
    files = ["config.json", "model.safetensors"]
    model = Path([huggingface_hub.hf_hub_download(options.model, name) for name in files][0]).parent
    ids = np.random.default_rng(0).integers(10, 30_000, (options.steps, ROWS, LENGTH + 1)).tolist()
    (scratch / "requests").write_text(json.dumps({"first": ids[:1], "Tokens a second": ids}))
    contestants = [
        Contestant("Ours", "lora_ours.py", {"result": "ours"}, TUNED, ours=True),
        Contestant("PEFT", "lora_peft.py", {"result": "peft"}),
    ]
    if options.against:
        earlier = {"environment": TUNED | {"PYTHONPATH": str(options.against)}, "ours": False}
        changes = {"name": f"In {options.against}", "options": {"result": "against"}} | earlier
        contestants.append(dataclasses.replace(contestants[0], **changes))
    job = {"kind": "training", "folder": str(scratch), "model": str(model), "rank": RANK}
    race(contestants, job, {"Tokens a second": options.steps * ROWS * LENGTH}, options.rounds)

    print("\n| | A step | The wait for the first | Trained parameters | The first loss |")
    print("|---|---|---|---|---|")
    for contestant in contestants:
        first = json.loads((scratch / contestant.options["result"]).read_text())
        step = np.median(contestant.seconds["Tokens a second"]) / options.steps
        print(
            f"| {contestant.name} | {step:.2f} s | {first['seconds']:.0f} s | "
            f"{first['parameters']:,} | {first['loss']:.3f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2, help="another language model on the Hub")
    parser.add_argument("--steps", type=int, default=1, help="in each round")
    parser.add_argument("--against", type=checkout)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments, Path(folder))
