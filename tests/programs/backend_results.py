"""Computes, on the current backend, numbers that must be the same on all of them."""

import functools
import sys

if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # The other backends must do without it.

import keras
import numpy as np
from helpers import numpy, small_language_model, small_model, token_batch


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

    language_model = small_language_model(positions="rotary", norm="rms", num_key_value_heads=1)
    for options in ({}, {"num_beams": 2, "no_repeat_ngram_size": 2}, {"top_k": 1}):
        found[f"generate {options}"] = language_model.generate(y, max_new_tokens=3, **options)
    return {
        f"{name} {index}": array
        for name, nest in numpy(found).items()
        for index, array in enumerate(keras.tree.flatten(nest))
    }


if __name__ == "__main__":
    np.savez(sys.argv[1], **results())
