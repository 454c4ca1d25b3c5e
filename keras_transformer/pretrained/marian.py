"""Marian, as in Opus-MT (Tiedemann and Thottingal, 2020): the paper's model, under BART's names."""

import dataclasses
from typing import Any

import numpy as np

from keras_transformer.pretrained import bart
from keras_transformer.pretrained.family import Config


def _arguments(config: Config) -> dict[str, Any]:
    config.require(share_encoder_decoder_embeddings=True, normalize_embedding=False)
    return bart.arguments(config) | {
        "normalize_embeddings": False,
        "pad_token_id": config["pad_token_id"],
        "start_token_id": config["decoder_start_token_id"],
        "end_token_id": config.get("eos_token_id", 0),
    }


def _implied(path: str, shape: tuple, config: Config) -> np.ndarray | None:
    """Its sines come before its cosines, where ours alternate, so they go into a learned table."""
    if "_positions" not in path:
        return bart.FAMILY.implied(path, shape, config)
    length, width = shape
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(width) // 2 * 2 / width)
    return np.hstack([np.sin(angles[:, 0::2]), np.cos(angles[:, 1::2])])


FAMILY = dataclasses.replace(
    bart.FAMILY, arguments=_arguments, convert=lambda path, array, model: array, implied=_implied
)
