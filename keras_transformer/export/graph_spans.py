"""Protected spans and capitals in a graph: `keras_transformer_runtime.text`, on vectors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_transformer.backend import Tensor
from keras_transformer.export.graph_sentences import BLOCK, EMOJI, NUMBER, TAG, WORD
from keras_transformer.export.graph_strings import (
    count_by_row,
    cut_round,
    joined,
    matches,
    places_in_rows,
    replace,
    with_values_at,
)
from keras_transformer_runtime.text import capitals, patterns

SIGN = f"[{WORD}-{BLOCK}]"
_KINDS = {
    TAG: patterns.TAG,
    EMOJI: patterns.EMOJI,
    WORD: patterns.WORDLIKE,
    NUMBER: patterns.NUMBER,
}
_CLOSES = "\x07"  # Round a closing tag, until it has moved up to the word before it


def masked(lines: Tensor) -> tuple[Tensor, Tensor]:
    """The lines with one sign for each span, and all their spans in order."""
    parts, is_span = cut_round(lines, "|".join(_KINDS.values()))
    texts = tf.boolean_mask(parts.values, is_span)
    signs = tf.fill(tf.shape(texts), WORD)
    for sign, pattern in (*_KINDS.items(), (BLOCK, patterns.BLOCK_TAG)):
        signs = tf.where(matches(texts, pattern), sign, signs)
    return joined(with_values_at(parts.values, is_span, signs), parts.value_rowids(), lines), texts


class Spans(NamedTuple):
    """A vector with an entry for each span."""

    texts: Tensor
    signs: Tensor
    rows: Tensor  # Its segment
    places: Tensor  # The share of its segment's words that come before it
    fill: Callable[[Tensor], Tensor]  # The segments, with these strings for the spans

    @classmethod
    def of(cls, segments: Tensor, texts: Tensor) -> "Spans":
        parts, is_sign = cut_round(segments, SIGN)
        row_ids = parts.value_rowids()
        words = tf.strings.length(
            replace(replace(parts.values, f"[\\pL{WORD}{NUMBER}]+", "w"), "[^w]", "")
        )
        totals = count_by_row(words, row_ids, segments)
        before = tf.cumsum(tf.cast(words, tf.int64), exclusive=True)
        before -= tf.gather(tf.cumsum(totals, exclusive=True), row_ids)
        shares = before / tf.maximum(tf.gather(totals, row_ids), 1)
        return cls(
            texts,
            signs=tf.boolean_mask(parts.values, is_sign),
            rows=tf.boolean_mask(row_ids, is_sign),
            places=tf.boolean_mask(shares, is_sign),
            fill=lambda new: joined(with_values_at(parts.values, is_sign, new), row_ids, segments),
        )

    def stand_ins(self, numbers_stay: bool) -> Tensor:
        """Empty for a span that gets none."""
        needs_one = tf.equal(self.signs, WORD)
        is_number = tf.equal(self.signs, NUMBER)
        needs_one = needs_one if numbers_stay else needs_one | is_number
        ranks = places_in_rows(tf.boolean_mask(self.rows, needs_one))
        chosen = tf.gather([*patterns.STAND_INS, ""], tf.minimum(ranks, len(patterns.STAND_INS)))
        return with_values_at(tf.where(is_number, self.texts, ""), needs_one, chosen)

    def disguised(self, stand_ins: Tensor) -> Tensor:
        is_swapped = tf.not_equal(stand_ins, "") & tf.not_equal(stand_ins, self.texts)
        shown = tf.where(matches(self.signs, f"[{EMOJI}{BLOCK}]"), " ", stand_ins)
        sources = self.fill(tf.where(is_swapped, _CLOSES + stand_ins + _CLOSES, shown))
        for _ in range(2):  # A stand-in is set off from letters, as in Python.
            sources = replace(sources, f"([\\pL0-9]){_CLOSES}+([\\pL0-9])", r"\1 \2")
        return replace(sources, _CLOSES, "")

    def restored(
        self, translations: Tensor, stand_ins: Tensor, shouted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The translations with each span in once, and how many stand-ins each has lost."""
        units, is_word = cut_round(translations, patterns.UNIT)
        rows, count = units.value_rowids(), tf.size(units.values)
        keys = tf.concat(
            [_keys(rows, tf.where(is_word, units.values, "?")), _keys(self.rows, stand_ins)], 0
        )
        ids = tf.unique(keys).idx
        unit_ids, span_ids, size = ids[:count], ids[count:], tf.size(ids)
        copies = tf.gather(
            tf.math.unsorted_segment_sum(tf.ones_like(unit_ids), unit_ids, size), span_ids
        )
        first_unit = tf.gather(
            tf.math.unsorted_segment_min(tf.range(count), unit_ids, size), span_ids
        )
        numbers = tf.range(tf.size(span_ids))
        is_first = tf.equal(
            tf.gather(tf.math.unsorted_segment_min(numbers, span_ids, size), span_ids), numbers
        )
        is_found = (copies > 0) & is_first
        is_lost = tf.not_equal(stand_ins, "") & ~(is_found & tf.equal(copies, 1))

        is_copy = (
            tf.gather(
                tf.math.unsorted_segment_sum(tf.ones_like(span_ids), span_ids, size), unit_ids
            )
            > 0
        )
        text = tf.where(
            tf.gather(shouted, rows), tf.strings.upper(units.values, "utf-8"), units.values
        )
        as_copied = tf.gather(tf.concat([units.values, [""]], 0), tf.minimum(first_unit, count))
        kept = tf.where(tf.equal(stand_ins, self.texts), as_copied, self.texts)
        slots, spaced = self._by_proportion(units)
        order = tf.concat(
            [
                2 * tf.range(count) + 1,
                2 * tf.where(is_found, first_unit, slots) + tf.cast(is_found, tf.int32),
            ],
            0,
        )
        order = tf.argsort(order, stable=True)
        values = tf.concat([tf.where(is_copy, "", text), tf.where(is_found, kept, spaced)], 0)
        result = joined(
            tf.gather(values, order),
            tf.gather(tf.concat([rows, self.rows], 0), order),
            translations,
        )
        result = replace(result, f"( +)((?:{_CLOSES}[^{_CLOSES}]*{_CLOSES})+)", r"\2\1")
        return replace(result, _CLOSES, ""), count_by_row(is_lost, self.rows, translations)

    def _by_proportion(self, units: tf.RaggedTensor) -> tuple[Tensor, Tensor]:
        """The unit that each span would go before, and its text as it would stand there."""
        words = tf.gather(units.row_lengths() // 2, self.rows)
        word = tf.cast(tf.round(self.places * tf.cast(words, tf.float64)), tf.int64)
        slots = tf.gather(units.row_starts(), self.rows) + tf.minimum(2 * word + 1, 2 * words)
        spaced = tf.where(word < words, self.texts + " ", " " + self.texts)
        tags = tf.where(matches(self.texts, "</.*"), _CLOSES + self.texts + _CLOSES, self.texts)
        return tf.cast(slots, tf.int32), tf.where(
            matches(self.signs, f"[{TAG}{BLOCK}]"), tags, spaced
        )


def in_usual_case(sentences: Tensor, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """As `capitals.in_usual_case`."""
    shouted = matches(sentences, capitals.ALL_CAPITALS)
    is_odd = shouted | matches(sentences, capitals.TITLE_CASE)
    parts, is_word = cut_round(tf.where(is_odd, sentences, ""), capitals.WORD)
    words, rows = (tf.boolean_mask(each, is_word) for each in (parts.values, parts.value_rowids()))
    lower = tf.strings.lower(words, "utf-8")
    capitalized = tf.strings.upper(replace(words, "^(.).*", r"\1"), "utf-8") + replace(
        lower, "^.(.*)", r"\1"
    )
    forms = tf.stack(
        [tf.where(places_in_rows(rows) > 0, lower, capitalized), capitalized, words], 1
    )
    costs = tf.reshape(tokenizer.tokenize(tf.reshape(forms, [-1])).row_lengths(), [-1, 3])
    chosen = tf.gather(forms, tf.argmin(costs * 3 + [0, 1, 2], axis=1), batch_dims=1)
    saves = count_by_row(tf.reduce_min(costs, axis=1) < costs[:, 2], rows, sentences) > 0
    respelled = joined(
        with_values_at(parts.values, is_word, chosen), parts.value_rowids(), sentences
    )
    return tf.where(saves, respelled, sentences), saves & shouted


def _keys(rows: Tensor, units: Tensor) -> Tensor:
    return tf.strings.as_string(rows) + " " + replace(units, "[.,:/-]", " ")
