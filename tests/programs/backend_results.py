"""Computes, on the current backend, numbers that must be the same on all of them."""

import functools
import sys

if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # The other backends must do without it.

import keras
import numpy as np
from helpers import numpy, small_model, token_batch

import keras_transformer as kt


@functools.cache
def results():
    x, y = token_batch()
    found = {}
    variants = [
        {"positions": "sinusoidal"},
        {"positions": "learned", "max_length": 12, "use_xla": True},
        {"positions": "rotary", "normalize_first": True, "activation": "gelu"},
        {"positions": "alibi", "attention_block_size": 2, "attention_window": 3},
    ]
    for options in variants:
        model = small_model(**options)
        found[f"{options} logits"] = model(x)
        found[f"{options} search"] = model.search(x["encoder_token_ids"], max_extra_tokens=2)
        if "use_xla" not in options:
            model.compile(keras.optimizers.SGD(0.5), accumulation_steps=2)
            found[f"{options} logs"] = model.fit(x, y, verbose=0).history, model.test_on_batch(x, y)
            found[f"{options} weights"] = model.get_weights()

    def step(token_ids, cache, index):
        states = model._embed(token_ids, None)
        return model._logits(states + cache), cache + states[:, -1:]

    for search, options in (
        (kt.greedy_search, {}),
        (kt.beam_search, {}),
        (kt.sample, {"top_k": 1}),
    ):
        cache = keras.ops.zeros((3, 1, 16))
        found[search.__name__] = search(step, y[:, :1], cache, max_new_tokens=3, **options)
    return {
        f"{name} {index}": array
        for name, nest in numpy(found).items()
        for index, array in enumerate(keras.tree.flatten(nest))
    }


if __name__ == "__main__":
    np.savez(sys.argv[1], **results())
