"""Hiding tokens for a `MaskedLanguageModel` to guess: section 3.1 of BERT (Devlin et al., 2019)."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_transformer.errors import InputError, check_at_least, check_number, check_positive

USUAL_RATE, NOT_HIDDEN = 0.15, -100
_MASKED, _MASKED_OR_RANDOM = 0.8, 0.9


def mask_tokens(
    token_ids: Any,
    *,
    mask_id: int,
    special_ids: Iterable[int],
    vocabulary_size: int,
    rate: float = USUAL_RATE,
    seed: int | Sequence[int] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Chooses a share of each row's tokens, and at least one, for a `MaskedLanguageModel` to guess.

    Of those, 80% become the mask token, 10% become a random token, and 10% stay as they are.

    Args:
        token_ids: (batch, length) whole numbers.
        mask_id: The id of the mask token.
        special_ids: Those that are never chosen and never drawn, such as padding, [CLS] and [SEP].
        vocabulary_size: Random tokens have ids below it.
        rate: The share.
        seed: Fixes the draws. It may be several numbers, such as (seed, epoch). Without one they
            follow NumPy's global generator, which `keras.utils.set_random_seed` sets.

    Returns:
        The inputs and the targets for `fit`, each int32 (batch, length). A target is the original
        id where a token was chosen, and -100 elsewhere.

    >>> ids = np.array([[2, 10, 11, 12, 3, 0]])
    >>> x, y = kt.mask_tokens(ids, mask_id=4, special_ids=[0, 2, 3], vocabulary_size=100)
    >>> int((y >= 0).sum())
    1
    """
    ids = _matrix_of(token_ids)
    check_at_least(2, vocabulary_size=vocabulary_size)
    check_at_least(0, mask_id=mask_id)
    check_number(0, below=vocabulary_size, mask_id=mask_id)
    check_positive(rate=rate)
    if rate > 1:
        raise InputError(f"`rate` must be a share of at most 1, but is {rate}.")
    if not isinstance(special_ids, Iterable):
        raise InputError(f"`special_ids` must be a list of ids, but is {special_ids!r:.80}.")
    special = np.unique([mask_id, *special_ids])
    if special.dtype.kind not in "iu":
        raise InputError(f"`special_ids` must be whole numbers, but are {special_ids!r:.80}.")
    try:  # RandomState's stream is frozen, so a run resumes exactly under any NumPy.
        chance: Any = np.random if seed is None else np.random.RandomState(seed)
    except (TypeError, ValueError):
        raise InputError(
            f"`seed` must be whole numbers from 0 to 2**32 - 1, but is {seed!r:.80}."
        ) from None

    is_text = ~np.isin(ids, special)
    order = np.where(is_text, chance.random_sample(ids.shape), 1).argsort(axis=1, kind="stable")
    is_chosen = is_text & (order.argsort(axis=1) < hidden_count(is_text.sum(axis=1), rate)[:, None])
    fates, drawn = chance.random_sample(ids.shape), _ordinary(chance, ids, special, vocabulary_size)
    changed = np.select([fates < _MASKED, fates < _MASKED_OR_RANDOM], [mask_id, drawn], ids)
    inputs, targets = np.where(is_chosen, changed, ids), np.where(is_chosen, ids, NOT_HIDDEN)
    return inputs.astype("int32"), targets.astype("int32")


def hidden_count(tokens: Any, rate: float = USUAL_RATE) -> Any:
    """How many of so many tokens are chosen."""
    return np.maximum(np.round(rate * tokens), 1).astype("int64")


def _ordinary(chance: Any, like: np.ndarray, special: np.ndarray, size: int) -> np.ndarray:
    """Random ids, with the same odds for each that is not among the sorted `special` ones."""
    skipped = special[(special >= 0) & (special < size)]
    if len(skipped) == size:
        raise InputError("`special_ids` leave no token of the vocabulary to guess.")
    ranks = chance.randint(size - len(skipped), size=like.shape, dtype="int64")
    return ranks + np.searchsorted(skipped - np.arange(len(skipped)), ranks, side="right")


def _matrix_of(token_ids: Any) -> np.ndarray:
    message = "`token_ids` must be a (batch, length) array of whole numbers, with any padding"
    try:
        ids = np.asarray(token_ids)
    except (ValueError, TypeError, NotImplementedError):  # Ragged rows, or a graph's tensor
        raise InputError(f"{message}. In a tf.data pipeline, use tf.numpy_function.") from None
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise InputError(f"{message}, but is {ids.dtype} of shape {ids.shape}.")
    return ids.astype("int64")
