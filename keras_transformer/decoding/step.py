"""The callback that all searches drive, and what they return."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.errors import InputError

# step(token_ids, cache, index) -> (logits, cache). The (rows, n) ids start at position `index`,
# the logits are (rows, n, vocabulary), and the cache is any nest of tensors that start with rows.
Step: TypeAlias = Callable[[Tensor, Any, Any], tuple[Tensor, Any]]


class SearchResult(NamedTuple):
    """Generated tokens, without the prompt and padded with 0 after the end token, and scores."""

    token_ids: Tensor
    scores: Tensor


def read_prompt(step: Step, prompt: Tensor, cache: Any) -> tuple[Tensor, Any, int]:
    """Feeds all but the last token of (batch, length) ids. Returns that one, cache and position."""
    prompt = ops.cast(ops.convert_to_tensor(prompt), "int32")
    if len(prompt.shape) != 2 or not prompt.shape[1]:
        raise InputError(
            "`prompt` must have shape (batch, length), with a known length of at least 1, "
            f"but has {tuple(prompt.shape)}."
        )
    last = prompt.shape[1] - 1
    if last:
        _, cache = step(prompt[:, :last], cache, 0)
    return prompt[:, last], cache, last


def next_logits(step: Step, token_ids: Tensor, cache: Any, index: Any) -> tuple[Tensor, Any]:
    """Feeds one token a row, (rows,), and returns float32 (rows, vocabulary) logits."""
    logits, cache = step(token_ids[:, None], cache, index)
    if len(logits.shape) != 3:
        raise InputError(
            "`step` must return logits of shape (rows, tokens, vocabulary), "
            f"but returned {tuple(logits.shape)}."
        )
    return ops.cast(logits[:, -1], "float32"), cache
