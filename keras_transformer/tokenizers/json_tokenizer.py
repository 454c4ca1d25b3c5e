"""Text to subword ids and back, by a `tokenizer.json` that the `tokenizers` library runs."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from keras_transformer.errors import InputError, check_at_least
from keras_transformer.tokenizers.frame import LANGUAGE_TAG
from keras_transformer.tokenizers.vocabulary import (
    MAX_CHARACTERS_PER_TOKEN,
    SpecialIds,
    Tokens,
    without_surrogates,
)

JSON_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
FILES = (JSON_FILE, CONFIG_FILE, CHAT_TEMPLATE_FILE)
MODEL_KEY = "model_ids"  # Our one addition to the config: see `for_model`.
_NO_LIMIT = 10**9  # Transformers writes 1e30 for a model of unknown length.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
_LOWER_CASE = {"type": "Lowercase"}
_CONTROLS = "".join(map(chr, [*range(1, 9), 0x0B, *range(0x0E, 0x20), 0x7F, 0x8F, 0x9F]))


class Slot(NamedTuple):
    """A special token, or all the tokens of one text. A template is a sequence of these."""

    text: int | None  # 0 for the first text, 1 for the second, and None for a special token
    token_id: int
    segment: int


class Window(NamedTuple):
    """A stretch of a text as an encoder reads it, special tokens included."""

    ids: list[int]
    offsets: list[tuple[int, int]]  # In characters of the whole text
    starts_word: list[bool]
    own: slice  # Each token of the text is in the `own` part of just one window.


class _Text(NamedTuple):
    """A text's own tokens."""

    ids: list[int]
    offsets: list[tuple[int, int]]
    words: list[int | None]
    truncated: bool


class JsonTokenizer:
    """A Transformers checkpoint's tokenizer. A special token that is typed in a text is text.

    An import leaves only control tokens special, so a checkpoint's markers such as [E1] are read.

    Args:
        files: The content of `tokenizer.json`, and of any other of `FILES`, by name.

    Attributes:
        config: Its `tokenizer_config.json`.
        max_length: The most tokens that its model reads, if the config says so.
        cuts_start: Whether a text that is too long loses its start, and not its end.
        templates: The special tokens round one text, and round a pair.
        library: The `tokenizers.Tokenizer` that runs.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = {name: files[name] for name in FILES if name in files}
        try:
            self.config: dict[str, Any] = dict(json.loads(files.get(CONFIG_FILE, "{}")))
            self.library = _opened(files[JSON_FILE])
            self.library.encode_special_tokens = True  # That is, encode them as any other text.
            self.vocabulary_size = max(self.library.get_vocab().values()) + 1
            self.special_ids = self._special_ids()
            if ids := self.config.get(MODEL_KEY):
                self.vocabulary_size = int(ids["count"])
                self.special_ids = SpecialIds(*(int(ids[role]) for role in SpecialIds._fields))
            self.templates = (self._template(None), self._template("text"))
            self.library.encode("\U0010ffff")  # Fails if the unknown token is not in the model.
        except BaseException as error:
            # The library raises a plain Exception or, for some damage, Rust's panic.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise InputError(f"The tokenizer is damaged: {str(error)!r:.200}.") from None
        limit: Any = self.config.get("model_max_length", self.config.get("max_len"))
        is_stated = isinstance(limit, int | float) and 0 < limit < _NO_LIMIT
        self.max_length = int(limit) if is_stated else None
        self.cuts_start = self.config.get("truncation_side") == "left"

    @functools.cached_property
    def reserved_tokens(self) -> tuple[str, ...]:
        """The tags that name a target language, such as <2de>."""
        pieces = self.pieces(range(self.vocabulary_size))
        return tuple(filter(re.compile(LANGUAGE_TAG).fullmatch, pieces))

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for two tokenizers whose ids mean the same, however each was stored."""
        return hashlib.sha256(repr(self.pieces(range(self.vocabulary_size))).encode()).hexdigest()

    def encode(
        self, texts: Sequence[str], *, target: bool = False, controls: bool = False
    ) -> list[list[int]]:
        """The ids of each text alone. With `controls`, a special token in it is read as such."""
        library = self._reading_controls if controls else self.library
        found = library.encode_batch_fast(_checked(texts), add_special_tokens=False)
        return [each.ids for each in found]

    def tokenize(
        self,
        texts: Sequence[str],
        pairs: Sequence[str] | None = None,
        *,
        max_length: int | None = None,
    ) -> list[Tokens]:
        """The ids, segments and character offsets of each text, or of each text and its pair.

        Over `max_length`, the longer of the two is cut first. No more than 64 characters are read
        for each of those tokens, so a huge text costs no more than a long one.
        """
        check_at_least(1, max_length=max_length)
        template = self.templates[pairs is not None]
        room = room_in(template, max_length or _NO_LIMIT)
        most = (max_length or _NO_LIMIT) * MAX_CHARACTERS_PER_TOKEN
        sides = [self._read(side, most) for side in (texts, pairs) if side is not None]
        if len(sides[0]) != len(sides[-1]):
            raise InputError(f"There are {len(sides[0])} `texts` but {len(sides[-1])} `pairs`.")
        results = []
        for example in zip(*sides, strict=True):
            lengths = [len(side.ids) for side in example]
            counts = kept_lengths(lengths, room)
            places = [
                range(length - count, length) if self.cuts_start else range(count)
                for length, count in zip(lengths, counts, strict=True)
            ]
            is_cut = counts != lengths or any(side.truncated for side in example)
            results.append(_filled(template, example, places, is_cut))
        return results

    def windows(self, texts: Sequence[str], *, max_length: int, overlap: int) -> list[list[Window]]:
        """Each whole text in one window or more, of which neighbours share `overlap` tokens."""
        check_at_least(0, max_length=max_length, overlap=overlap)
        template = self.templates[0]
        room, before = room_in(template, max_length, overlap), [s.text for s in template].index(0)
        results: list[list[Window]] = []
        for whole in self._read(texts, _NO_LIMIT):
            words = [None, *whole.words]
            results.append([])
            for held, own in window_spans(len(whole.ids), room, overlap):
                ids, _, offsets, _ = _filled(template, [whole], [held], False)
                starts_word = [False] * before + [words[n + 1] != words[n] for n in held]
                starts_word += [False] * (len(ids) - len(starts_word))
                shift = before - held.start
                places = slice(own.start + shift, own.stop + shift)
                results[-1].append(Window(ids, offsets, starts_word, places))
        return results

    def decode(self, token_ids: Iterable[Iterable[int]]) -> list[str]:
        """The text of each row of ids up to its first end token, without special tokens."""
        end = self.special_ids.end
        rows = ([*map(int, row), end] for row in token_ids)
        return self.library.decode_batch([row[: row.index(end)] for row in rows])

    def pieces(self, token_ids: Iterable[int]) -> list[str]:
        """Each id's piece, as `tokenizer.json` spells it. An id that has none gives ""."""
        return [self.library.id_to_token(int(token_id)) or "" for token_id in token_ids]

    def for_model(self, vocabulary_size: int, special_ids: SpecialIds) -> "JsonTokenizer":
        """With the size and special ids of a model, which often are not quite its tokenizer's."""
        config = self.config | {MODEL_KEY: {"count": vocabulary_size} | special_ids._asdict()}
        return JsonTokenizer(self.files | {CONFIG_FILE: json_bytes(config, indent=2)})

    def without_segments(self) -> "JsonTokenizer":
        """Both texts of a pair are then in segment 0."""
        config = self.config | {"model_input_names": ["input_ids", "attention_mask"]}
        return JsonTokenizer(self.files | {CONFIG_FILE: json_bytes(config, indent=2)})

    def lower_cased(self) -> "JsonTokenizer":
        """A tokenizer that first puts a text into lower case."""
        if self.is_lower_cased:
            return self
        description = json.loads(self.files[JSON_FILE])
        steps = filter(None, [_LOWER_CASE, description.get("normalizer")])
        description["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
        return JsonTokenizer(self.files | {JSON_FILE: json_bytes(description)})

    @property
    def is_lower_cased(self) -> bool:
        """Whether its first step is that of `lower_cased`."""
        normalizer = json.loads(self.files[JSON_FILE]).get("normalizer") or {}
        return normalizer.get("normalizers", [])[:1] == [_LOWER_CASE]

    def files_for_transformers(self) -> dict[str, bytes]:
        """`files`, from which Transformers makes a tokenizer that gives the same ids.

        Its classes make their own normalizers, and would drop a step that lower-cases. The plain
        class runs `tokenizer.json` as it is, but gives segments only if it is asked to.
        """
        has_segments = any(slot.segment for slot in self.templates[1])
        config = dict(self.config)
        if self.is_lower_cased:
            config["tokenizer_class"] = _PLAIN_CLASS
        if has_segments and config.get("tokenizer_class") == _PLAIN_CLASS:
            config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        changed = {CONFIG_FILE: json_bytes(config, indent=2)} if config != self.config else {}
        return self.files | changed

    @functools.cached_property
    def _reading_controls(self) -> tokenizers.Tokenizer:
        """A second one, because threads could not share a switch."""
        return _opened(self.files[JSON_FILE])

    def _read(self, texts: Sequence[str], most: int) -> list[_Text]:
        """The tokens of the `most` characters of each text that could be kept."""
        parts = _checked(texts, slice(-most, None) if self.cuts_start else slice(most))
        trimmed = list(map(self._without_silent_start, parts))
        encodings = self.library.encode_batch(trimmed, add_special_tokens=False)
        results = []
        for text, part, read, found in zip(texts, parts, trimmed, encodings, strict=True):
            offsets = found.offsets
            if skipped := len(text if self.cuts_start else part) - len(read):
                offsets = [(start + skipped, end + skipped) for start, end in offsets]
            results.append(_Text(found.ids, offsets, found.word_ids, len(text) > most))
        return results

    def _without_silent_start(self, text: str) -> str:
        """If SentencePiece's rules delete a first character, the library's offsets are all off."""
        rest = text.lstrip(_CONTROLS)
        normalizer = self.library.normalizer if rest != text else None
        is_silent = normalizer and not normalizer.normalize_str(text[: len(text) - len(rest)])
        return rest if is_silent else text

    def _special_ids(self) -> SpecialIds:
        def first_of(*roles: str) -> int:
            names = (content_of(self.config.get(f"{role}_token")) for role in roles)
            ids = (self.library.token_to_id(name) for name in names if name)
            return next((each for each in ids if each is not None), 0)

        return SpecialIds(
            pad=first_of("pad", "eos", "sep"),
            unknown=first_of("unk", "pad", "eos", "sep"),
            start=first_of("bos", "cls", "pad", "eos"),
            end=first_of("eos", "sep", "pad"),
        )

    def _template(self, pair: str | None) -> tuple[Slot, ...]:
        """Read off what the post-processor makes of texts of one token."""
        probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0}, "text"))
        if self.library.post_processor:
            probe.post_processor = self.library.post_processor
        found = probe.encode("text", pair)
        has_segments = "token_type_ids" in self.config.get("model_input_names", ["token_type_ids"])
        segments = [segment * has_segments for segment in found.type_ids]
        return tuple(map(Slot, found.sequence_ids, found.ids, segments))


def open_stored(folder: Path) -> JsonTokenizer:
    paths = (folder / name for name in FILES)
    try:
        return JsonTokenizer({path.name: path.read_bytes() for path in paths if path.is_file()})
    except InputError as error:
        raise InputError(f"Cannot open {folder}. {error}") from None


def content_of(token: Any) -> str | None:
    """A config names a token by its text, or by an object that also has its flags."""
    return token["content"] if isinstance(token, dict) else token


def json_bytes(content: dict[str, Any], indent: int | None = None) -> bytes:
    return json.dumps(content, ensure_ascii=False, indent=indent).encode()


def _opened(content: bytes) -> tokenizers.Tokenizer:
    library = tokenizers.Tokenizer.from_buffer(content)
    library.no_padding()
    library.no_truncation()
    if isinstance(library.model, tokenizers.models.Unigram):
        # Its special tokens are pieces too, and the likeliest. No word begins with a space.
        added = library.get_added_tokens_decoder().values()
        special = {token.content for token in added if token.special}
        model = json.loads(content)["model"]
        pieces = [(" " * (piece in special) + piece, score) for piece, score in model["vocab"]]
        library.model = tokenizers.models.Unigram(
            pieces, model["unk_id"], model.get("byte_fallback", False)
        )
    return library


def _checked(texts: Sequence[str], part: slice = slice(None)) -> list[str]:
    """A part of each text, in a form that the library takes."""
    if isinstance(texts, str):
        raise InputError("`texts` must be a list of strings, but is one string.")
    texts = list(texts)
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"`texts` must be a list of strings, but holds {text!r:.80}.")
    return [without_surrogates(text[part]) for text in texts]


def _filled(
    template: Sequence[Slot], texts: Sequence[_Text], places: Sequence[range], truncated: bool
) -> Tokens:
    """The template, with the tokens at `places` of each text."""
    tokens = Tokens([], [], [], truncated)
    for slot in template:
        ids, offsets = [slot.token_id], [(0, 0)]
        if slot.text is not None:
            kept = slice(places[slot.text].start, places[slot.text].stop)
            ids, offsets = texts[slot.text].ids[kept], texts[slot.text].offsets[kept]
        tokens.ids.extend(ids)
        tokens.segments.extend([slot.segment] * len(ids))
        tokens.offsets.extend(offsets)
    return tokens


def room_in(template: Sequence[Slot], max_length: int, overlap: int = 0) -> int:
    """How many tokens `max_length` leaves for text."""
    special = sum(slot.text is None for slot in template)
    if max_length <= special:
        raise InputError(
            f"`max_length={max_length}` leaves no room for text beside {special} special tokens."
        )
    if overlap >= max_length - special:
        raise InputError(
            f"`overlap={overlap}` must be less than the {max_length - special} tokens of text "
            "that a window holds."
        )
    return max_length - special


def kept_lengths(lengths: Sequence[int], room: int) -> list[int]:
    """The longer text is cut first. Where both are cut, the longer keeps the odd token."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


def window_spans(length: int, room: int, overlap: int) -> list[tuple[range, range]]:
    """The tokens that each window holds, and those of them that no other window sees better."""
    starts = range(0, max(length - overlap, 1), room - overlap)
    borders = [0, *(start + overlap // 2 for start in starts[1:]), length]
    return [
        (range(start, min(start + room, length)), range(borders[number], borders[number + 1]))
        for number, start in enumerate(starts)
    ]
