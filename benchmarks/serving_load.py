"""Drives a SavedModel from several threads, through the session that TF Serving uses.

It fails unless every good row gets the answer that it gets alone, and every bad row an error.
"""

import argparse
import concurrent.futures
import random
import re
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow_text  # noqa: F401

BAD_ROWS = (b"caf\xe9", b"word, " * 2000, b"x" * 200_000)


def megabytes() -> int:
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def main(folder: str, text: Path, request_count: int, threads: int) -> None:
    session = tf.Session(graph=tf.Graph())
    signature = tf.saved_model.load(session, ["serve"], folder).signature_def["serving_default"]
    outputs = [signature.outputs[name].name for name in ("translation", "error")]

    def ask(rows: list[bytes]) -> tuple[list[tuple[bytes, bytes]], float]:
        began = time.perf_counter()
        answers = session.run(outputs, {signature.inputs["text"].name: np.array(rows, object)})
        return list(zip(*answers, strict=True)), time.perf_counter() - began

    lines = text.read_bytes().splitlines()[:200]
    good = [b"", *lines, *(b" ".join(lines[start : start + 3]) for start in range(0, 30, 3))]
    alone = {row: ask([row])[0][0] for row in (*good, *BAD_ROWS)}
    assert all(bool(error) == (row in BAD_ROWS) for row, (_, error) in alone.items())

    chance = random.Random(0)
    requests = [
        [chance.choice((b"", *BAD_ROWS) if chance.random() < 0.1 else good) for _ in range(size)]
        for size in chance.choices((1, 2, 4), (6, 3, 1), k=request_count)
    ]
    latencies, memory = [], []
    began = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for rows, (answers, seconds) in zip(requests, pool.map(ask, requests), strict=True):
            assert answers == [alone[row] for row in rows], rows
            latencies.append(seconds * 1000)
            if len(latencies) % max(request_count // 4, 1) == 0:
                memory.append(megabytes())
    seconds = time.perf_counter() - began
    median, slow = np.percentile(latencies, (50, 99))
    print(f"All {sum(map(len, requests))} rows of {request_count} requests got their own answer.")
    print(f"{request_count / seconds:.1f} a second; median {median:.0f} ms, 99% {slow:.0f} ms.")
    print(f"Memory after each quarter, in MB: {memory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="one version of an export")
    parser.add_argument("text", type=Path, help="source sentences, one a line")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=8)
    options = parser.parse_args()
    main(options.folder, options.text, options.requests, options.threads)
