"""Time and memory of training one encoder layer (width 256, 4 heads) on one long sequence.

Each measurement has a process of its own, and the kinds take turns at each length.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time

KINDS = {
    "Keras's attention": None,
    "Dense": {},
    "Blocks of 128": {"attention_block_size": 128},
    "Window of 128": {"attention_window": 128},
}
QUADRATIC = ("Keras's attention", "Dense")


def measure(kind: str, length: int) -> None:
    import keras
    import numpy as np

    import keras_transformer as kt

    inputs = keras.Input((length, 256))
    if KINDS[kind] is None:
        x = inputs + keras.layers.MultiHeadAttention(4, 64)(inputs, inputs)
        x = keras.layers.LayerNormalization()(x)
        x = x + keras.layers.Dense(256)(keras.layers.Dense(1024, "relu")(x))
        outputs = keras.layers.LayerNormalization()(x)
    else:
        outputs = kt.EncoderLayer(1024, 4, **KINDS[kind])(inputs)
    model = keras.Model(inputs, outputs)
    model.compile("adam", "mse")
    data = np.random.default_rng(0).normal(size=(1, length, 256)).astype("float32")
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < 1:
        began = time.perf_counter()
        model.train_on_batch(data, data)
        seconds.append(time.perf_counter() - began)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps([statistics.median(seconds[1:]), gigabytes]))


def main(lengths: list[int], longest_dense: int) -> None:
    print(f"| Tokens | {' | '.join(KINDS)} |\n|{'---|' * (len(KINDS) + 1)}")
    for length in lengths:
        cells = []
        for kind in KINDS:
            if kind in QUADRATIC and length > longest_dense:
                cells.append("not run")
                continue
            command = [sys.executable, __file__, "--kind", kind, "--lengths", str(length)]
            environment = {"TF_CPP_MIN_LOG_LEVEL": "3"} | os.environ
            result = subprocess.run(command, env=environment, capture_output=True, check=True)
            cells.append("{:.2f} s, {:.2f} GB".format(*json.loads(result.stdout)))
        print(f"| {length:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 4096, 8192, 16384])
    parser.add_argument("--longest-dense", type=int, default=8192, help="for want of memory")
    parser.add_argument("--kind", choices=KINDS, help="measure this one alone")
    options = parser.parse_args()
    if options.kind:
        measure(options.kind, options.lengths[0])
    else:
        main(options.lengths, options.longest_dense)
