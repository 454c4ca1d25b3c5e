"""Drives a SavedModel from several threads, through the session that TF Serving uses.

It serves any task. It fails unless each row, good or bad, gets the answer that it gets alone. It
then times a request, one with ten times the rows, and one whose rows are ten times as long. For
a signature that takes conversations, those have ten times the turns.
"""

import argparse
import concurrent.futures
import gzip
import itertools
import json
import random
import re
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow_text  # noqa: F401

INVALID, LONG_ROWS = b"caf\xe9", (b"word, " * 2000, b"x" * 200_000)  # Refused, or cut
SIGNATURES = ("serving_default", "pairs", "generate", "chat", "generate_chat")
USUAL_TURNS = 3
Answer = dict[str, object]


def megabytes(field: str = "VmRSS") -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) // 1024


def is_same(found: object, alone: object) -> bool:
    """Batches of other shapes round differently, so numbers need only be close."""
    if isinstance(alone, dict):
        return all(is_same(found[name], value) for name, value in alone.items())
    if isinstance(alone, list):
        return len(found) == len(alone) and all(map(is_same, found, alone))
    return abs(found - alone) < 1e-3 if isinstance(alone, float) else found == alone


def value_of(name: str, text: bytes) -> object:
    """A row's input of that name. Settings follow from its text, so a request mixes several."""
    number = zlib.crc32(text)
    settings = {"max_new_tokens": 4 + number % 9, "temperature": number % 2 * 0.8, "top_p": 0.9}
    return (settings | {"seed": number, "text_pair": b"What happened?"}).get(name, text)


def conversation(lines: list[bytes]) -> bytes:
    """In JSON. The lines are the user's and the assistant's by turns, after a system message."""
    messages = [{"role": "system", "content": "You discuss the news, and you keep it short."}]
    for role, line in zip(itertools.cycle(("user", "assistant")), lines):
        messages.append({"role": role, "content": line.decode()})
    return json.dumps(messages).encode()


def text_rows(lines: list[bytes]) -> tuple[list[bytes], list[bytes], list[bytes]]:
    """Rows that must be answered, rows that must be refused, and odd rows that may be either."""
    longer = [b" ".join(lines[n : n + 3]) for n in range(0, len(lines) // 6, 3)]
    return [*lines, *longer, b""], [INVALID], list(LONG_ROWS)


def chat_rows(lines: list[bytes]) -> tuple[list[bytes], list[bytes], list[bytes]]:
    """The same for conversations. One with an even number of lines ends with a begun answer."""
    good = [conversation(lines[n : n + 1 + n % (2 * USUAL_TURNS)]) for n in range(len(lines))]
    broken = [b"", good[0][:-1], good[0].replace(b'"user"', b'"guest"'), b"[" * 100_000]
    return good, [INVALID, *broken], [conversation([LONG_ROWS[1]])]


def asker(folder: str, signature_name: str) -> Callable[[list[bytes]], tuple[list[Answer], float]]:
    """A function from a request's rows to their answers and the seconds that those took."""
    session = tf.Session(graph=tf.Graph())
    signature = tf.saved_model.load(session, ["serve"], folder).signature_def[signature_name]
    outputs = {name: tensor.name for name, tensor in signature.outputs.items()}

    def ask(rows: list[bytes]) -> tuple[list[Answer], float]:
        inputs = {
            tensor.name: np.array([value_of(name, row) for row in rows], object)
            for name, tensor in signature.inputs.items()
        }
        began = time.perf_counter()
        found = session.run(outputs, inputs)
        seconds, columns = time.perf_counter() - began, {a: b.tolist() for a, b in found.items()}
        if "entities" in columns:
            columns["entities"] = [json.loads(each or "[]") for each in columns["entities"]]
        return [{a: b[row] for a, b in columns.items()} for row in range(len(rows))], seconds

    return ask


def main(
    folder: str, signature: str, text: Path, request_count: int, threads: int, line_count: int
) -> None:
    ask, all_lines = asker(folder, signature), gzip.decompress(text.read_bytes()).splitlines()
    lines, chats = all_lines[:line_count], signature.endswith("chat")
    good, refused, odd = (chat_rows if chats else text_rows)(lines)
    bad = [*refused, *odd]
    alone = {row: ask([row])[0][0] for row in (*good, *bad)}
    assert all(alone[row]["error"] for row in refused)
    assert not any(alone[row]["error"] for row in good)

    chance = random.Random(0)
    requests = [
        [chance.choice(bad if chance.random() < 0.1 else good) for _ in range(size)]
        for size in chance.choices((1, 2, 4), (6, 3, 1), k=request_count)
    ]
    latencies, memory = [], []
    began = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for rows, (answers, seconds) in zip(requests, pool.map(ask, requests), strict=True):
            assert is_same(answers, [alone[row] for row in rows]), rows
            latencies.append(seconds * 1000)
            if len(latencies) % max(request_count // 4, 1) == 0:
                memory.append(megabytes())
    seconds = time.perf_counter() - began
    median, slow = np.percentile(latencies, (50, 99))
    print(f"All {sum(map(len, requests))} rows of {request_count} requests got their own answer.")
    print(f"{request_count / seconds:.1f} a second; median {median:.0f} ms, 99% {slow:.0f} ms.")
    print(f"Memory after each quarter, in MB: {memory}")

    short = min(lines, key=lambda line: abs(len(line) - 80))
    for times in (1, 10):
        # The rows of a request differ from their start, since a generator reads a repeat once.
        numbers = [b"%d. " % number for number in range(8 * times)]
        several = [number + line for number, line in zip(numbers, lines[:8] * times, strict=True)]
        if chats:
            turns = [short[:24].decode(errors="ignore").encode()] * (2 * USUAL_TURNS * times - 2)
            sizes = {f"{8 * times} rows": [conversation([line]) for line in several]}
            longer = [conversation([number, *turns]) for number in numbers[:8]]
            sizes[f"8 rows of {USUAL_TURNS * times} turns"] = longer
        else:
            sizes = {f"{8 * times} rows": several}
            longer = [number + b" ".join([short] * times) for number in numbers[:8]]
            sizes[f"8 rows of {len(short) * times} bytes"] = longer
        for name, rows in sizes.items():
            Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
            before, (answers, seconds) = megabytes(), ask(rows)
            assert not (chats and answers[0]["error"]), answers[0]
            print(f"{name}: {seconds:.2f} s, and {megabytes('VmHWM') - before} MB more.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="one version of an export")
    parser.add_argument("text", type=Path, help="gzipped texts, one a line")
    parser.add_argument("--signature", choices=SIGNATURES, default="serving_default")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--lines", type=int, default=200, help="how many of the texts to use")
    options = parser.parse_args()
    main(
        options.folder,
        options.signature,
        options.text,
        options.requests,
        options.threads,
        options.lines,
    )
