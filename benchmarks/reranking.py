"""Scores pairs of a query and a passage with a cross-encoder, in turns, with no variables set.

    python benchmarks/reranking.py --text news.en.gz --against EARLIER_CHECKOUT

It needs the `dev` extra. Each checkout imports the model with its own code.
"""

import argparse
import gzip
import json
import tempfile
from pathlib import Path

import huggingface_hub
from compare import checkout
from turns import Contestant, race

QUERIES, PASSAGES, LINES_A_PASSAGE = 4, 32, 3


def requests_in(path: Path) -> list[tuple[list[str], list[str]]]:
    """Each is one query beside each of its passages."""
    lines = iter(gzip.decompress(path.read_bytes()).decode().splitlines())

    def passage() -> str:
        return " ".join(next(lines) for _ in range(LINES_A_PASSAGE))

    queries = [" ".join(next(lines).split()[:8]) for _ in range(QUERIES)]
    return [([query] * PASSAGES, [passage() for _ in range(PASSAGES)]) for query in queries]


def main(options: argparse.Namespace, scratch: Path) -> None:
    requests = requests_in(options.text)
    works = {"first": [[side[:1] for side in requests[0]]], "Requests of 32": requests}
    (scratch / "requests").write_text(json.dumps(works))
    contestants = [Contestant("`Classifier`", "reranker.py", ours=True)]
    if options.against:
        earlier = {"PYTHONPATH": str(options.against)}
        contestants.append(Contestant(f"In {options.against}", "reranker.py", {}, earlier))
    print("Pairs a second:")
    files = ["*.json", "*.txt", "model.safetensors"]  # The contestants run offline.
    checkpoint = huggingface_hub.snapshot_download(options.model, allow_patterns=files)
    job = {"kind": "reranking", "folder": str(scratch), "name": checkpoint}
    race(contestants, job, {"Requests of 32": QUERIES * PASSAGES}, options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="gzipped lines")
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--against", type=checkout)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments, Path(folder))
