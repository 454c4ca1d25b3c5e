"""A contestant's side of `turns.py`: set up for a job, then time each work that is asked for."""

import itertools
import json
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np

Work = Callable[[str], object]


def serve(**jobs: Callable[[SimpleNamespace], Work]) -> None:
    """Each job gives a function of a work's name. The work "first" is the smallest there is."""
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    do, work = jobs[job.kind](job), "first"
    while work:
        began = time.perf_counter()
        do(work)
        print("seconds", time.perf_counter() - began, flush=True)
        work = sys.stdin.readline().strip()


def batches(job: SimpleNamespace) -> dict[str, list[list[np.ndarray]]]:
    """By work: source, decoder input and target ids for each step."""
    stored = pickle.loads(Path(job.batches).read_bytes())
    stored["first"] = next(iter(stored.values()))[:1]
    return {
        work: [[np.array(ids, "int32") for ids in batch] for batch in each]
        for work, each in stored.items()
    }


def learning_works(
    job: SimpleNamespace, train: Callable[..., object], summed_loss: Callable[..., float]
) -> Work:
    """A work trains on its batches, or, named "loss ...", writes their loss to `job.result`."""
    works = batches(job) | {"first": []}

    def do(work: str) -> None:
        if work.startswith("loss"):
            tokens = sum(np.count_nonzero(batch[2]) for batch in works[work])
            total = sum(float(summed_loss(*batch)) for batch in works[work])
            Path(job.result).write_text(str(total / tokens))
        else:
            for batch in works[work]:
                train(*batch)

    return do


def sequences(job: SimpleNamespace, work: str) -> np.ndarray:
    """The input of a layer: `job.tokens` in rows of the length that ends the work's name."""
    length = 128 if work == "first" else int(work.split()[-1])
    shape = (job.tokens // length, length, job.hidden_dim)
    return np.random.default_rng(0).standard_normal(shape, "float32")


def request_works(job: SimpleNamespace, answer: Callable[..., object]) -> Work:
    """A work answers its requests, one after the other."""
    requests = json.loads(Path(job.folder, "requests").read_text())
    return lambda work: [answer(request) for request in requests[work]]


def numbered_works(job: SimpleNamespace, answer: Callable[..., object]) -> Work:
    """As `request_works`, but each time a new number takes the place of "<run>" in the prompts."""
    requests, runs = Path(job.folder, "requests").read_text(), itertools.count(1)

    def do(work: str) -> list[object]:
        numbered = json.loads(requests.replace("<run>", str(next(runs))))
        return [answer(request) for request in numbered[work]]

    return do


def translation_works(job: SimpleNamespace, translate: Callable[[list[str]], object]) -> Work:
    requests = {
        "first": [job.lines[:1]],
        "A file": [job.lines],
        "One sentence": [[line] for line in job.lines[: job.singles]],
    }
    return lambda work: [translate(request) for request in requests[work]]
