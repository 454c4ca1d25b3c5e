"""Token batches as the `tf.data.Dataset` that `fit` takes."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.hardware import prefers_xla
from keras_transformer.data.batches import TokenBatches
from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.data.encoded_corpus import EncodedCorpus
from keras_transformer.data.preprocessor import Batch, Example, Preprocessor
from keras_transformer.errors import InputError, check_at_least
from keras_transformer.files import PathLike

if TYPE_CHECKING:
    import tensorflow as tf


def dataset_of(
    examples: Iterable[Example],
    preprocessor_of: Callable[[int], Preprocessor],
    batch_tokens: int,
    max_length: int,
    seed: int,
    start_step: int,
    steps: int | None,
    fixed_shapes: bool | None,
    cache_folder: PathLike | None,
) -> "tf.data.Dataset":
    """`translation_dataset` for any task. `preprocessor_of` takes the most tokens of a row."""
    if isinstance(examples, str | bytes):
        raise InputError("The examples must be a list or a Corpus, not one text or a file's name.")
    check_at_least(2, batch_tokens=batch_tokens, max_length=max_length)
    check_at_least(0, seed=seed, start_step=start_step)
    check_at_least(start_step, steps=steps)
    preprocessor = preprocessor_of(min(max_length, batch_tokens))
    if cache_folder is None:
        encoded = EncodedCorpus.in_memory(examples, preprocessor)
    elif isinstance(examples, BaseCorpus):
        encoded = EncodedCorpus.cached(examples, preprocessor, Path(cache_folder))
    else:
        raise InputError(f"`cache_folder` needs a Corpus, not a {type(examples).__name__}.")
    if encoded.skipped_empty or encoded.skipped_long:
        warnings.warn(encoded.describe(), stacklevel=3)
    preprocessor.warn_of_doubts()
    if fixed_shapes is None:
        fixed_shapes = prefers_xla()
    return as_dataset(TokenBatches(encoded, batch_tokens, seed, fixed_shapes), start_step, steps)


def as_dataset(batches: TokenBatches, start: int, stop: int | None) -> "tf.data.Dataset":
    import tensorflow as tf

    count = batches.steps_per_epoch if stop is None else stop - start
    first = batches.at(start)
    specs = [tf.TensorSpec([None] * each.ndim, each.dtype) for each in tf.nest.flatten(first)]

    def arrays_at(index: np.ndarray) -> list[np.ndarray]:
        nonlocal start
        batch = batches.at(start + int(index))
        if index == count - 1 and stop is None:
            start += count
        return tf.nest.flatten(batch)

    @tf.autograph.experimental.do_not_convert
    def batch_at(index: Tensor) -> Batch:
        arrays = tf.numpy_function(arrays_at, [index], [spec.dtype for spec in specs])
        shaped = map(tf.ensure_shape, arrays, [spec.shape for spec in specs])
        return tf.nest.pack_sequence_as(first, list(shaped))

    options = tf.data.Options()
    # Nothing to tune, and its thread can hold up the end of `fit`.
    options.autotune.enabled = False
    # Every worker makes every batch, and keeps its own rows.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    # Not `from_generator`: in TensorFlow 2.22 that stops glibc from reusing large blocks, in the
    # whole process, and page faults then take half the time of a step.
    return tf.data.Dataset.range(count).map(batch_at).with_options(options)
