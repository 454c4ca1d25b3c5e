"""Token batches as the `tf.data.Dataset` that `fit` takes."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from keras_transformer.backend import BACKEND, has_gpu
from keras_transformer.data.batches import Batch, TokenBatches
from keras_transformer.data.corpus import Corpus, PathLike
from keras_transformer.data.encoded_pairs import EncodedPairs
from keras_transformer.data.tokenizer import Tokenizer
from keras_transformer.errors import InputError, check_at_least


def translation_dataset(
    pairs: Iterable[tuple[str, str]],
    tokenizer: Tokenizer,
    *,
    batch_tokens: int = 2400,
    max_length: int = 256,
    seed: int = 0,
    start_step: int = 0,
    steps: int | None = None,
    fixed_shapes: bool | None = None,
    cache_folder: PathLike | None = None,
) -> Any:
    """Shuffled batches of similar lengths, for `Transformer.fit` and `evaluate`.

    Args:
        pairs: (source, target) strings: a list, or a `Corpus`.
        tokenizer: Turns both sides into ids.
        batch_tokens: The most tokens on either side of a batch, over all devices.
        max_length: Pairs with a longer or an empty side are skipped, with a warning.
        seed: Fixes the order.
        start_step: Begin at this batch, to continue a run.
        steps: End before this batch. By default the dataset is an epoch long, and each pass
            through it continues with the next epoch.
        fixed_shapes: Pad batches to a few shapes, for XLA. By default on with a GPU or JAX.
        cache_folder: Keep a `Corpus`'s ids there, not in memory, and reuse them.

    Returns:
        A `tf.data.Dataset` of ({"encoder_token_ids", "decoder_token_ids"}, target ids).
    """
    check_at_least(2, batch_tokens=batch_tokens, max_length=max_length)
    check_at_least(0, seed=seed, start_step=start_step)
    check_at_least(start_step, steps=steps)
    max_length = min(max_length, batch_tokens)
    if cache_folder is None:
        encoded = EncodedPairs.in_memory(pairs, tokenizer, max_length)
    elif isinstance(pairs, Corpus):
        encoded = EncodedPairs.cached(pairs, tokenizer, max_length, Path(cache_folder))
    else:
        raise InputError(f"`cache_folder` needs a Corpus as `pairs`, not a {type(pairs).__name__}.")
    if encoded.skipped_empty or encoded.skipped_long:
        warnings.warn(encoded.describe(max_length), stacklevel=2)
    if fixed_shapes is None:
        fixed_shapes = BACKEND == "jax" or has_gpu()
    return as_dataset(TokenBatches(encoded, batch_tokens, seed, fixed_shapes), start_step, steps)


def as_dataset(batches: TokenBatches, start: int, stop: int | None) -> Any:
    import tensorflow as tf

    count = batches.steps_per_epoch if stop is None else stop - start

    def generate() -> Iterator[Batch]:
        nonlocal start
        last = start + count - 1
        for step in range(start, last + 1):
            if step == last and stop is None:
                start += count  # Keras may never ask for the item after the last.
            yield batches.at(step)

    ids = tf.TensorSpec([None, None], tf.int32)
    signature = ({"encoder_token_ids": ids, "decoder_token_ids": ids}, ids)
    dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
    options = tf.data.Options()
    options.autotune.enabled = (
        False  # Nothing to tune, and its thread can hold up the end of `fit`.
    )
    # Every worker makes every batch, and keeps its own rows.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    return dataset.with_options(options)
