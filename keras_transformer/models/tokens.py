"""A model's input: token ids, and where they stand."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.layers.masks import check_shape, padding_mask_of
from keras_transformer_runtime.errors import InputError


class Tokens(NamedTuple):
    """(batch, length) tensors, where None means that there is nothing to say."""

    ids: Tensor
    mask: Tensor | None  # True at real tokens
    positions: Tensor | None  # From 0 at a row's first real token
    has_gaps: bool = False  # Whether distances may differ from those between the columns
    sequences: Tensor | None = None  # Which of a row's packed sequences each token belongs to
    segments: Tensor | None = None

    def sharing_a_sequence(self, keys: "Tokens") -> Tensor | None:
        """(batch, queries, keys): keeps packed sequences from seeing each other."""
        if self.sequences is None or keys.sequences is None:
            return None
        return ops.equal(ops.expand_dims(self.sequences, 2), ops.expand_dims(keys.sequences, 1))


def named_inputs(inputs: Any, required: tuple[str, ...], optional: tuple[str, ...]) -> Mapping:
    """A model that requires just one input also takes it bare."""
    if len(required) == 1 and not isinstance(inputs, Mapping):
        return {required[0]: inputs}
    if not isinstance(inputs, Mapping) or not all(name in inputs for name in required):
        came = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
        raise InputError(f"`inputs` must be a dictionary with {required}, but is {came}.")
    if unknown := [name for name in inputs if name not in (*required, *optional)]:
        warnings.warn(
            f"The model ignores the inputs {unknown}. It knows {[*required, *optional]}.",
            stacklevel=2,
        )
    return inputs


def read_tokens(
    inputs: Mapping, prefix: str, pad_id: int | None, *, pads_lead_only: bool = False
) -> Tokens:
    """Reads `token_ids`, `padding_mask`, `position_ids` and `segment_ids`, after the prefix.

    Without a mask, `pad_id` is padding: anywhere, or only before a row's first other token.
    """
    ids = id_matrix(f"{prefix}token_ids", inputs[f"{prefix}token_ids"])
    name = f"{prefix}padding_mask"
    mask = counted = padding_mask_of(ids, **{name: inputs.get(name)})
    has_gaps = mask is not None
    if mask is None and pad_id is not None:
        counted = _running_count(ops.not_equal(ids, pad_id)) > 0
        mask = counted if pads_lead_only else ops.not_equal(ids, pad_id)

    positions, segments = (
        _beside(ids, inputs, prefix + n) for n in ("position_ids", "segment_ids")
    )
    if positions is None:
        positions = None if counted is None else positions_of_real(counted)
        return Tokens(ids, mask, positions, has_gaps, None, segments)
    starts = ops.equal(positions, 0)
    starts = starts if mask is None else ops.logical_and(starts, mask)
    return Tokens(ids, mask, positions, True, _running_count(starts), segments)


def positions_of_real(mask: Tensor) -> Tensor:
    """Counts the real tokens of each row from 0."""
    return ops.maximum(_running_count(mask) - 1, 0)


def id_matrix(name: str, ids: Tensor) -> Tensor:
    ids = ops.cast(ops.convert_to_tensor(ids), "int32")
    if len(ids.shape) != 2:
        raise InputError(f"`{name}` must have shape (batch, length), but has {ids.shape}.")
    return ids


def _beside(ids: Tensor, inputs: Mapping, name: str) -> Tensor | None:
    if inputs.get(name) is None:
        return None
    values = id_matrix(name, inputs[name])
    check_shape(name, values, {"batch": ids.shape[0], "length": ids.shape[1]}, ("batch",))
    return values


def _running_count(mask: Tensor) -> Tensor:
    return ops.cumsum(ops.cast(mask, "int32"), axis=1)
