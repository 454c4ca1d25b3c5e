"""Edits of a stored SentencePiece model."""

from collections.abc import Iterable
from typing import Any

# Pieces after this one take part in cutting up a text, and then count as unknown.
END_OF_VOCABULARY = "<end of vocabulary>"


def without_rules_path(model_proto: bytes) -> bytes:
    """The trainer records its temporary file's name, which would make equal models differ."""
    model = _parsed(model_proto)
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return model.SerializeToString()


def with_special_pieces(model_proto: bytes, roles: Iterable[str]) -> bytes:
    """Appends a "pad" token, an "end" token or both."""
    model = _parsed(model_proto)
    for role in roles:
        piece = f"<added {role}>"  # No learned piece has a space.
        model.pieces.add(piece=piece, type="CONTROL")
        setattr(model.trainer_spec, {"pad": "pad_piece", "end": "eos_piece"}[role], piece)
    return model.SerializeToString()


def _parsed(model_proto: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(model_proto)
