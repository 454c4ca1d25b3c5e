"""`JsonTokenizer`'s methods in a graph. A text goes through the same steps as in the library."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import tokenizers

from keras_transformer.backend.basics import Tensor
from keras_transformer.tokenizers.graph import patterns
from keras_transformer.tokenizers.graph.characters import (
    ROW,
    Characters,
    Pieces,
    Step,
    in_match,
    table_of,
    unmapped,
)
from keras_transformer.tokenizers.graph.models import Model
from keras_transformer.tokenizers.graph.normalizers import normalizer_steps
from keras_transformer.tokenizers.graph.pre_tokenizers import BYTE_LETTERS, pre_tokenizer_steps
from keras_transformer.tokenizers.graph.probes import ORDINARY_TEXTS, check_same, probe_texts
from keras_transformer.tokenizers.graph.tokens import GraphTokens
from keras_transformer.tokenizers.graph.vectors import (
    places_of,
    previous,
    repeated_places,
    running_count,
)
from keras_transformer.tokenizers.json_tokenizer import JsonTokenizer, Slot, room_in
from keras_transformer.tokenizers.vocabulary import MAX_CHARACTERS_PER_TOKEN

# Each of these treats a token in the same way wherever it stands, but for the first.
_DECODERS = {"ByteLevel", "WordPiece", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
_FUSE = {"type": "Fuse"}
_BYTES = {letter: byte for byte, letter in enumerate(BYTE_LETTERS)}


class GraphWindows(NamedTuple):
    """The windows of a vector of texts, and flat vectors with an entry for each token of those."""

    ids: tf.RaggedTensor  # A row for each window
    own: Tensor  # The token's place in `ids.values`, in the window that sees it best
    rows: Tensor  # The number of its text
    starts: Tensor  # In characters of that text
    ends: Tensor
    starts_word: Tensor


class GraphJsonTokenizer(tf.Module):
    """It refuses a step that it has no ops for, and any difference from Python on probe texts.

    Bytes that are not UTF-8 count as U+FFFD.
    """

    def __init__(self, tokenizer: JsonTokenizer) -> None:
        super().__init__()
        spec = json.loads(tokenizer.library.to_str())
        self.python, self._decoder_spec = tokenizer, json.dumps(spec["decoder"])
        self.normalizers = normalizer_steps(spec["normalizer"])
        self.pre_tokenizers = pre_tokenizer_steps(spec["pre_tokenizer"])
        self.model = Model(spec["model"], tokenizer.library.model)
        plain = [token for token in spec["added_tokens"] if not token["special"]]
        self.added = self._added_tokens(plain)
        self.added_and_controls = self._added_tokens(spec["added_tokens"])
        processor = spec["post_processor"] or {}
        steps = processor.get("processors", [processor])
        self._trimmer = next((step for step in steps if step.get("trim_offsets")), None)
        texts = probe_texts(spec["added_tokens"])
        check_same("ids", texts, self.encode(tf.constant(texts)).to_list(), tokenizer.encode(texts))

    def encode(
        self, texts: Tensor, *, controls: bool = False, follow_others: Tensor | None = None
    ) -> tf.RaggedTensor:
        """A text whose flag in `follow_others` is True is read as if it began inside another."""
        pieces = self._pieces(_mended(texts), controls, follow_others)
        return tf.RaggedTensor.from_row_splits(pieces.ids, _splits(pieces, texts), validate=False)

    def tokenize(
        self, texts: Tensor, pairs: Tensor | None = None, *, max_length: int
    ) -> GraphTokens:
        template, count = self.python.templates[pairs is not None], tf.size(texts)
        room, most = room_in(template, max_length), max_length * MAX_CHARACTERS_PER_TOKEN
        both = _mended(texts if pairs is None else tf.concat([texts, pairs], 0))
        lost = tf.maximum(tf.strings.length(both, unit="UTF8_CHAR") - most, 0)
        start = lost * int(self.python.cuts_start)
        both = tf.strings.substr(both, start, tf.zeros_like(lost) + most, unit="UTF8_CHAR")
        pieces = self._pieces(both)

        # From here on, each has a row for the texts, and one for the pairs if there are any.
        shape, splits = [1 + (pairs is not None), count], _splits(pieces, both)
        starts, ends, lost = (tf.reshape(each, shape) for each in (splits[:-1], splits[1:], lost))
        lengths = ends - starts
        kept = tf.minimum(lengths, room) if pairs is None else _kept_lengths(lengths, room)
        starts = ends - kept if self.python.cuts_start else starts
        ids, segments = _filled(template, pieces.ids, starts, kept)
        return GraphTokens(ids, segments, tf.reduce_any((kept < lengths) | (lost > 0), 0))

    def windows(self, texts: Tensor, *, max_length: int, overlap: int) -> GraphWindows:
        """As `window_spans` lays them out."""
        template, pieces = self.python.templates[0], self._pieces(_mended(texts))
        room, splits = room_in(template, max_length, overlap), _splits(pieces, texts)
        stride, lengths = room - overlap, splits[1:] - splits[:-1]
        counts = (tf.maximum(lengths - overlap, 1) + stride - 1) // stride
        first_windows, text = tf.cumsum(counts, exclusive=True), repeated_places(counts)
        skipped = (tf.range(tf.size(text)) - tf.gather(first_windows, text)) * stride
        starts = tf.gather(splits, text) + skipped
        held = tf.minimum(tf.gather(lengths, text) - skipped, room)
        ids, _ = _filled(template, pieces.ids, starts[None], held[None])

        rows, tokens = repeated_places(lengths), tf.range(tf.size(pieces.ids))
        number = (tokens - tf.gather(splits, rows) - overlap // 2) // stride
        number = tf.maximum(tf.minimum(number, tf.gather(counts, rows) - 1), 0)
        window = tf.gather(first_windows, rows) + number
        place = tokens - tf.gather(starts, window) + [slot.text for slot in template].index(0)
        own = tf.gather(tf.cast(ids.row_splits, tf.int32), window) + place
        return GraphWindows(ids, own, rows, *self._offsets(pieces), pieces.starts_word)

    def check_offsets(self) -> None:
        """Refuses a tokenizer whose offsets, which only a tagger needs, differ from Python's."""
        pieces = self._pieces(tf.constant(ORDINARY_TEXTS))
        offsets = tf.stack(self._offsets(pieces), 1)
        found = tf.RaggedTensor.from_row_splits(offsets, _splits(pieces, ORDINARY_TEXTS)).to_list()
        windows = self.python.windows(ORDINARY_TEXTS, max_length=10**6, overlap=0)
        expected = [list(map(list, each.offsets[each.own])) for (each,) in windows]
        check_same("offsets", ORDINARY_TEXTS, found, expected)

    def decode(self, token_ids: tf.RaggedTensor) -> Tensor:
        return self._decoder(token_ids)

    @functools.cached_property
    def _decoder(self) -> "Decoder":
        """Made and checked only for a model that writes text."""
        with tf.init_scope():
            decoder = Decoder(self.python, json.loads(self._decoder_spec))
            texts = probe_texts([])
            rows = self.python.encode(texts)
            found = decoder(tf.ragged.constant(rows, tf.int32, ragged_rank=1)).numpy()
            check_same("text", texts, list(map(bytes.decode, found)), self.python.decode(rows))
        return decoder

    def _pieces(
        self, texts: Tensor, controls: bool = False, follow_others: Tensor | None = None
    ) -> Pieces:
        raw, normalized = self.added_and_controls if controls else self.added

        def of_normalized(text: Characters) -> Pieces:
            return self.model(_through(self.pre_tokenizers, text))

        def of_raw(text: Characters) -> Pieces:
            return normalized.around(_through(self.normalizers, text), of_normalized)

        text = Characters.of(texts)
        if follow_others is not None:
            shifts = tf.gather(tf.cast(follow_others, tf.int64), text.parts)
            text = text._replace(origins=text.origins + shifts)
        return raw.around(text, of_raw)

    def _added_tokens(self, tokens: list[dict[str, Any]]) -> list["AddedTokens"]:
        """Those that are looked for before the text is normalised, and those after."""
        normalizer = self.python.library.normalizer
        normalized = normalizer.normalize_str if normalizer else str
        return [
            AddedTokens({each["content"]: each for each in tokens if not each["normalized"]}),
            AddedTokens(
                {normalized(each["content"]): each for each in tokens if each["normalized"]}
            ),
        ]

    def _offsets(self, pieces: Pieces) -> tuple[Tensor, Tensor]:
        starts = tf.cast(pieces.firsts % ROW, tf.int32)
        ends = tf.cast(pieces.lasts % ROW, tf.int32) + 1
        if self._trimmer is None:
            return starts, ends
        # RoBERTa's offsets leave out a token's spaces, unless it is the one put before the text.
        names = self.python.pieces(range(self.python.vocabulary_size))
        names = [name.replace("Ġ", " ") for name in names]
        leading = tf.gather([len(name) - len(name.lstrip()) for name in names], pieces.ids)
        trailing = tf.gather([len(name) - len(name.rstrip()) for name in names], pieces.ids)
        if self._trimmer["add_prefix_space"]:
            leading = tf.where(tf.equal(starts, 0) & tf.equal(leading, 1), 0, leading)
        starts = tf.minimum(starts + leading, ends)
        return starts, tf.where(ends >= trailing, tf.maximum(ends - trailing, starts), ends)


def _mended(texts: Tensor) -> Tensor:
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")


def _through(steps: Sequence[Step], text: Characters) -> Characters:
    for step in steps:
        text = step(text)
    return text


def _splits(pieces: Pieces, texts: Tensor) -> Tensor:
    """Where each text's tokens begin, and where the last one's end."""
    return tf.searchsorted(pieces.firsts, tf.range(tf.size(texts, tf.int64) + 1) * ROW)


def _kept_lengths(lengths: Tensor, room: int) -> Tensor:
    """As `kept_lengths` in Python, for (2, rows) lengths."""
    shorter = tf.minimum(tf.reduce_min(lengths, 0), room // 2)
    longer = tf.minimum(tf.reduce_max(lengths, 0), room - shorter)
    return tf.where(lengths[0] > lengths[1], [longer, shorter], [shorter, longer])


def _filled(
    template: Sequence[Slot], ids: Tensor, starts: Tensor, counts: Tensor
) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
    """Each row's ids and segments. `starts` and `counts` are (texts, rows), in the flat `ids`."""
    # Each slot of each row is a run of `sources`, in which the special tokens come first.
    sources = tf.concat([[slot.token_id for slot in template], ids], 0)
    ones = tf.ones_like(counts[0])
    runs = [
        (ones * number, ones) if text is None else (starts[text] + len(template), counts[text])
        for number, (text, _, _) in enumerate(template)
    ]
    firsts, sizes = (tf.stack(each, 1) for each in zip(*runs, strict=True))
    places = tf.ragged.range(tf.reshape(firsts, [-1]), tf.reshape(firsts + sizes, [-1]))
    slots = repeated_places(tf.reshape(sizes, [-1])) % len(template)
    rows = tf.RaggedTensor.from_row_splits(
        tf.gather(sources, places.values), places.row_splits[:: len(template)], validate=False
    )
    return rows, rows.with_values(tf.gather([slot.segment for slot in template], slots))


class AddedTokens(tf.Module):
    """The tokens that are found in a text before it is cut into words.

    `tokens` are entries of `tokenizer.json`, by the text that stands for each.
    """

    def __init__(self, tokens: dict[str, dict[str, Any]]) -> None:
        super().__init__()
        self._pattern = ""
        if not tokens:
            return
        spaces, choices = patterns.translated(r"\s*"), []
        for text in sorted(tokens, key=len, reverse=True):  # The longest wins.
            if tokens[text]["single_word"]:
                raise unmapped("added token, which must stand as a single word:", text)
            before, after = (spaces * tokens[text][side] for side in ("lstrip", "rstrip"))
            choices.append(before + patterns.literal(text) + after)
        self._pattern, self._margins = "|".join(choices), rf"\A{spaces}|{spaces}\z"
        self.ids = table_of({text: token["id"] for text, token in tokens.items()}, -1)

    def around(self, text: Characters, tokenize: Callable[[Characters], Pieces]) -> Pieces:
        """The added tokens, and in between them what `tokenize` makes of the rest."""
        if not self._pattern:
            return tokenize(text)
        sections = text.sections(self._pattern)
        text, is_added = text.cut(sections), in_match(sections)
        found = text.at(places_of(is_added))
        strings = found.strings()
        ids = self.ids.lookup(strings)
        stripped = self.ids.lookup(tf.strings.regex_replace(strings, self._margins, ""))
        added = Pieces.of(found, tf.where(ids < 0, stripped, ids), found.bounds()[0])
        others = tokenize(text.at(places_of(~is_added)))
        both = Pieces(*(tf.concat(fields, 0) for fields in zip(others, added, strict=True)))
        order = tf.argsort(both.firsts, stable=True)
        return Pieces(*(tf.gather(field, order) for field in both))


class Decoder:
    """Ids back to text, by two tables: what each token writes at the start of a text, and later."""

    def __init__(self, tokenizer: JsonTokenizer, spec: dict[str, Any] | None) -> None:
        steps = spec.get("decoders", [spec]) if spec else []
        self._kinds = {step["type"] for step in steps}
        if others := self._kinds - _DECODERS:
            raise unmapped("decoder", min(others))
        # What is replaced after the tokens are fused may span several of them.
        self._replacements: list[tuple[str, str]] = []
        while "String" in (steps[-1] if steps else {}).get("pattern", {}) and _FUSE in steps:
            *steps, last = steps
            self._replacements.insert(0, (last["pattern"]["String"], last["content"]))
        model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        rest = json.dumps({"decoder": {"type": "Sequence", "decoders": steps}, "model": model})
        self._decode = tokenizers.Tokenizer.from_str(rest).decoder.decode if spec else " ".join
        added = tokenizer.library.get_added_tokens_decoder()
        pieces = tokenizer.pieces(range(tokenizer.vocabulary_size + 1))  # The last for any beyond
        pieces = ["" if n in added and added[n].special else p for n, p in enumerate(pieces)]
        self._is_silent = tf.constant([not piece for piece in pieces])
        self._texts = tf.constant([self._written(piece) for piece in pieces])
        self._end = tokenizer.special_ids.end

    def __call__(self, token_ids: tf.RaggedTensor) -> Tensor:
        """The text of each row up to its first end token, without special tokens."""
        ids, rows = token_ids.values, token_ids.value_rowids()
        ends = running_count(tf.equal(ids, self._end))
        is_late = ends > tf.gather(previous(ends, 0), tf.gather(token_ids.row_starts(), rows))
        ids = tf.minimum(ids, len(self._is_silent) - 1)
        is_kept = ~is_late & ~tf.gather(self._is_silent, ids)
        ids, rows = tf.boolean_mask(ids, is_kept), tf.boolean_mask(rows, is_kept)
        follows = tf.cast(tf.equal(rows, previous(rows, -1)), ids.dtype)
        texts = tf.gather_nd(self._texts, tf.stack([ids, follows], 1))
        joined = tf.strings.unsorted_segment_join(texts, rows, token_ids.nrows())
        joined = tf.strings.unicode_transcode(joined, "UTF-8", "UTF-8")  # U+FFFD for broken bytes
        for old, new in self._replacements:
            joined = tf.strings.regex_replace(
                joined, patterns.literal(old), new.replace("\\", r"\\")
            )
        return joined

    def _written(self, piece: str) -> tuple[bytes, bytes]:
        """By a piece that comes first, and by one that follows another."""
        if "ByteLevel" in self._kinds and set(piece) <= _BYTES.keys():
            return (bytes(map(_BYTES.__getitem__, piece)),) * 2
        if "ByteFallback" in self._kinds and re.fullmatch("<0x[89A-F][0-9A-F]>", piece):
            return (bytes.fromhex(piece[3:5]),) * 2
        return self._decode([piece]).encode(), self._decode(["a", piece])[1:].encode()
