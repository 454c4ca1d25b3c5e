"""Reading JSON with TensorFlow's core ops, for a whole vector of texts at once.

Regular expressions cut the texts into tokens and check their grammar. Counting brackets then gives
each value the list or object that holds it.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_transformer.backend.basics import Tensor
from keras_transformer.tasks.generate.messages import DEEPEST
from keras_transformer.tokenizers.graph.strings import joined, matches, replace
from keras_transformer.tokenizers.graph.vectors import places_of, previous

CUT = b"\xff"  # UTF-8 forbids this byte, so no text holds it.

_HEX = "[0-9a-fA-F]"
_ESCAPE = rf'\\u{_HEX}{{4}}|\\["\\/bfnrt]'
_SURROGATE_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_STRING = rf'"(?:[^"\\\x00-\x1f]|{_ESCAPE})*"'
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_TOKEN = rf"{_STRING}|{_NUMBER}|true|false|null|[\[\]{{}},:]"
# These two are about texts in which each token has shrunk to its first character.
_VALUE = '["0-9tfn-]'
_INNERMOST = rf'\[(?:{_VALUE}(?:,{_VALUE})*)?\]|\{{(?:":{_VALUE}(?:,":{_VALUE})*)?\}}'
_CONTROL_CODES = dict(zip(b"bfnrt", b"\b\f\n\r\t", strict=True))


class JsonValues(NamedTuple):
    """Vectors with an entry for each value at any depth, in the order in which they begin.

    The last entry is a null of no row. It is the parent of each row's outermost value, and stands
    for any member that an object lacks.
    """

    kinds: Tensor  # A value's first character, such as "[" for a list and "n" for null
    texts: Tensor  # What a string says. Other values have "".
    keys: Tensor  # In an object, the value's key
    parents: Tensor  # The place of the list or object that holds it
    rows: Tensor

    @property
    def nothing(self) -> Tensor:
        """The place of the last entry."""
        return tf.size(self.kinds) - 1

    def are(self, kind: str, places: Tensor) -> Tensor:
        return tf.equal(tf.gather(self.kinds, places), kind)

    def inside(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The places of what these values hold, and for each its owner's number among them."""
        numbers = tf.math.unsorted_segment_max(tf.range(tf.size(places)), places, self.nothing + 1)
        owners = tf.where(self.parents < self.nothing, tf.gather(numbers, self.parents), -1)
        found = places_of(owners >= 0)
        return found, tf.gather(owners, found)

    def member(self, objects: Tensor, key: str) -> Tensor:
        """The place of each object's value for that key. As in Python, the last one counts."""
        places = places_of(tf.equal(self.keys, key))
        last = tf.math.unsorted_segment_max(
            places, tf.gather(self.parents, places), self.nothing + 1
        )
        found = tf.gather(last, objects)
        return tf.where(found < 0, self.nothing, found)


def parsed(texts: Tensor) -> tuple[JsonValues, Tensor]:
    """The values of those texts that are JSON, and whether each is. The texts are valid UTF-8."""
    texts = replace(texts, r"\A\x{feff}", "")
    texts = tf.where(matches(texts, rf"(?:[ \t\r\n]|{_TOKEN})*"), texts, "")
    cut = tf.strings.split(tf.strings.regex_replace(texts, _TOKEN, rb"\0" + CUT), CUT)
    tokens, rows = tf.strings.strip(cut.values), tf.cast(cut.value_rowids(), tf.int32)
    kinds = tf.strings.substr(tokens, 0, 1)
    is_json = _is_one_value(joined(kinds, rows, texts))
    kept = places_of(tf.gather(is_json, rows) & tf.not_equal(kinds, ""))
    tokens, kinds, rows = (
        tf.concat([tf.gather(each, kept), [last]], 0)
        for each, last in ((tokens, "null"), (kinds, "n"), (rows, -1))
    )

    strings = _unescaped(tf.where(tf.equal(kinds, '"'), tokens, '""'))
    is_colon = tf.equal(kinds, ":")
    keys = tf.where(previous(is_colon, False), previous(previous(strings, ""), ""), "")
    opens, closes = (tf.cast(matches(kinds, each), tf.int32) for each in (r"[\[{]", r"[\]}]"))
    depths = tf.cumsum(opens - closes, exclusive=True)
    is_key = tf.concat([is_colon[1:], [False]], 0)
    values = places_of(~matches(kinds, r"[\]},:]") & ~is_key)
    kinds, strings, keys, depths, rows = (
        tf.gather(each, values) for each in (kinds, strings, keys, depths, rows)
    )
    return JsonValues(kinds, strings, keys, _parents(depths), rows), is_json


def _is_one_value(outlines: Tensor) -> Tensor:
    """Each round turns the lists and objects that hold no others into a plain value."""
    outlines, _ = tf.while_loop(
        lambda now, before: tf.reduce_any(tf.not_equal(now, before)),
        lambda now, _: (replace(now, _INNERMOST, "0"), now),
        (outlines, tf.zeros_like(outlines)),
        shape_invariants=(tf.TensorShape([None]),) * 2,
        maximum_iterations=DEEPEST,
    )
    return matches(outlines, _VALUE)


def _parents(depths: Tensor) -> Tensor:
    """A value's parent is the last one before it that lies a level higher."""
    count = tf.size(depths, tf.int64)
    ranks = tf.cast(depths, tf.int64) * count + tf.range(count)
    order = tf.argsort(depths, stable=True)
    before = tf.maximum(tf.searchsorted(tf.gather(ranks, order), ranks - count) - 1, 0)
    return tf.where(depths > 0, tf.gather(order, before), tf.size(depths) - 1)


def _unescaped(strings: Tensor) -> Tensor:
    """What each of JSON's strings says. They come with their quotation marks."""
    sizes = tf.strings.length(strings)
    inner = tf.strings.substr(strings, tf.ones_like(sizes), sizes - 2)
    marked = tf.strings.regex_replace(inner, f"{_SURROGATE_PAIR}|{_ESCAPE}", CUT + rb"\0" + CUT)
    parts = tf.strings.split(marked, CUT)
    escapes = places_of(tf.equal(tf.strings.substr(parts.values, 0, 1), "\\"))
    characters = _in_utf8(_codes_of(tf.gather(parts.values, escapes)))
    values = tf.tensor_scatter_nd_update(parts.values, escapes[:, None], characters)
    return joined(values, parts.value_rowids(), strings)


def _codes_of(escapes: Tensor) -> Tensor:
    """The code point of each. Half of a surrogate pair is U+FFFD, as it is in Python's chats."""
    sizes = tf.strings.length(escapes)
    letters = tf.cast(tf.io.decode_raw(escapes, tf.uint8, fixed_length=12), tf.int32)
    digits = letters % 16 + 9 * (letters // 64)
    first, second = (tf.reduce_sum(digits[:, n : n + 4] * [4096, 256, 16, 1], 1) for n in (2, 8))
    short = tf.gather([_CONTROL_CODES.get(code, code) for code in range(128)], letters[:, 1])
    single = tf.where((first >= 0xD800) & (first < 0xE000), 0xFFFD, first)
    pair = 0x10000 + (first - 0xD800) * 0x400 + second - 0xDC00
    return tf.where(sizes < 6, short, tf.where(sizes < 12, single, pair))


def _in_utf8(codes: Tensor) -> Tensor:
    """TensorFlow's own op would replace code points such as U+FFFF."""
    sizes = tf.searchsorted([0, 0x80, 0x800, 0x10000], codes, "right")[:, None]
    left = tf.constant([4, 3, 2, 1])  # How many bytes there are from each one on
    bits = codes[:, None] // 64 ** (left - 1)
    leading = bits + tf.gather([0, 0, 0xC0, 0xE0, 0xF0], sizes)
    values = tf.where(left < sizes, 0x80 + bits % 64, tf.where(left > sizes, 256, leading))
    every_byte = tf.constant([*(bytes([value]) for value in range(256)), b""], tf.string)
    return tf.strings.reduce_join(tf.gather(every_byte, values), 1)
