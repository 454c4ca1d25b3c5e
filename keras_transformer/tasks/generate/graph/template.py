"""`ChatTemplate.encode` in a graph, by the template's layout."""

import datetime
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.backend.basics import Tensor
from keras_transformer.errors import InputError
from keras_transformer.tasks.generate.chat import ChatTemplate
from keras_transformer.tasks.generate.graph.conversations import Conversations, first_flagged
from keras_transformer.tasks.generate.graph.json_values import CUT
from keras_transformer.tasks.generate.graph.layout import (
    ASSISTANT,
    DATE,
    EDGE,
    PAIRS,
    ROLES,
    SYSTEM,
    USER,
    Frame,
    Layout,
    kind_of,
    pair_of,
)
from keras_transformer.tokenizers.graph import patterns
from keras_transformer.tokenizers.graph.json_tokenizer import GraphJsonTokenizer
from keras_transformer.tokenizers.graph.strings import count_by_row, joined, places_in_rows, replace
from keras_transformer.tokenizers.graph.vectors import places_of, previous

_SPACES = f"[{patterns.ranges_of(filter(str.isspace, map(chr, range(0x3001))))}]+"
_DAYS, _SECONDS_A_DAY = 36_525, 86_400  # The graph knows the dates of a hundred years.
_WRONG_ORDER = "The model's chat template refuses the roles in this order, at message "


class Prompts(NamedTuple):
    """Each has an entry for each row."""

    token_ids: tf.RaggedTensor
    starts_text: Tensor  # Whether the output begins a text, and does not go on with one
    errors: Tensor


class GraphTemplate:
    """A control token is one only where the template itself writes it."""

    def __init__(
        self, template: ChatTemplate, layout: Layout, tokenizer: GraphJsonTokenizer
    ) -> None:
        self._tokenizer, self._moves_system = tokenizer, layout.moves_system
        self._controls = template.controls
        frames = [Frame(""), *dict.fromkeys(layout.frames.values())]  # The first stands for none.
        self._frame_of_pair = [
            frames.index(layout.frames[pair], 1) if pair in layout.frames else 0
            for pair in range(PAIRS)
        ]
        texts, *self._trims = zip(*frames, strict=True)
        # Each of the template's own control tokens stands between two cuts.
        self._texts = [CUT.join(map(str.encode, template.split(text))) for text in texts]
        forms = {found[0]: found[1] for found in DATE.finditer("".join(texts))}
        self._dates = {stand_in: _dates(form) for stand_in, form in forms.items()}

    def encode(self, conversations: Conversations, now: Tensor | None = None) -> Prompts:
        """`now` is in seconds since 1970, and by default the time of the request."""
        rows, roles, contents, errors = conversations
        order, pairs, last_pairs = self._pairs(conversations)
        frames, endings = (tf.gather(self._frame_of_pair, each) for each in (pairs, last_pairs))
        is_last = tf.not_equal(rows, tf.concat([rows, [-1]], 0)[1:])
        numbers = tf.strings.as_string(tf.gather(places_in_rows(rows), order) + 1)
        roles, given = tf.gather(roles, order), tf.gather(contents, order)
        faults = _WRONG_ORDER + numbers + ' ("' + tf.gather(ROLES, roles) + '").'
        is_wrong = tf.equal(frames, 0) | (is_last & tf.equal(endings, 0))
        errors += first_flagged(faults, is_wrong, rows, errors)

        trims_start, trims_end = (tf.gather(each, frames) for each in self._trims)
        contents = tf.where(trims_start, replace(given, rf"\A{_SPACES}", ""), given)
        contents = tf.where(trims_end, replace(contents, rf"{_SPACES}\z", ""), contents)
        table = self._frame_texts(now)
        ending = tf.where(is_last, tf.gather(table, endings), "")
        texts = joined(tf.gather(table, frames) + contents + ending, rows, errors)

        # A begun answer that is blank takes the white space before it along when it is trimmed.
        is_begun = is_last & tf.equal(roles, ASSISTANT)
        is_trimmed = count_by_row(is_begun & trims_end, rows, errors) > 0
        texts = tf.where(is_trimmed, replace(texts, rf"{_SPACES}\z", ""), texts)
        goes_on = count_by_row(is_begun & tf.not_equal(given, ""), rows, errors) > 0
        return Prompts(self._ids(tf.where(tf.equal(errors, ""), texts, "")), ~goes_on, errors)

    def _pairs(self, conversations: Conversations) -> tuple[Tensor, Tensor, Tensor]:
        """The messages' places in written order, their pairs, and their pairs were they last."""
        rows, roles, _, errors = conversations
        places = tf.range(tf.size(rows))

        def highest_in_row(values: Tensor) -> Tensor:
            return tf.gather(tf.math.unsorted_segment_max(values, rows, tf.size(errors)), rows)

        is_first = tf.not_equal(rows, previous(rows, -1))
        is_system = is_first & tf.equal(roles, SYSTEM)
        question = highest_in_row(tf.where(tf.equal(roles, USER), places, -1))
        flags = (is_first, tf.equal(places, highest_in_row(places)), tf.equal(places, question))
        kinds = kind_of(roles, *(tf.cast(each, tf.int32) for each in flags))

        moves = is_system & (question >= 0) & self._moves_system
        order = tf.argsort(tf.where(moves, 2 * question - 1, 2 * places), stable=True)
        kinds, has_system = tf.gather(kinds, order), highest_in_row(tf.cast(is_system, tf.int32))
        before = tf.where(is_first, EDGE, previous(kinds, EDGE))
        return order, pair_of(has_system, before, kinds), pair_of(has_system, kinds, EDGE)

    def _frame_texts(self, now: Tensor | None) -> Tensor:
        texts = tf.constant(self._texts, tf.string)
        for stand_in, (midnight, dates) in self._dates.items():
            now = tf.timestamp() if now is None else now
            day = tf.clip_by_value(tf.cast((now - midnight) // _SECONDS_A_DAY, tf.int32), 0, _DAYS)
            texts = replace(texts, patterns.literal(stand_in), tf.gather(dates, day))
        return texts

    def _ids(self, texts: Tensor) -> tf.RaggedTensor:
        """As in Python, a text is read at once unless that adds a control token to the template's.

        If it does, each stretch between the template's own is read as plain text.
        """
        parts = tf.strings.split(texts, CUT)
        rows, places = parts.value_rowids(), places_in_rows(parts.value_rowids())
        is_control = tf.equal(places % 2, 1)
        whole = self._tokenizer.encode(joined(parts.values, rows, texts), controls=True)
        # A search, since comparing each token with each of a thousand controls takes gigabytes.
        known = tf.constant([*sorted(self._controls.values()), tf.int32.max])
        found = tf.equal(tf.gather(known, tf.searchsorted(known, whole.values)), whole.values)
        counts = count_by_row(found, whole.value_rowids(), texts)
        spells_one = tf.not_equal(counts, count_by_row(is_control, rows, texts))

        is_read = tf.gather(spells_one, rows)
        stretches = self._tokenizer.encode(
            tf.where(is_read & ~is_control, parts.values, ""), follow_others=places > 0
        )
        controls = places_of(is_read & is_control)
        names, ids = ["", *self._controls], [-1, *self._controls.values()]
        is_named = tf.cast(tf.equal(tf.gather(parts.values, controls)[:, None], names), tf.int32)
        kept = places_of(~tf.gather(spells_one, whole.value_rowids()))
        # Each id is sorted in by the part that it comes from. A whole text's come from its first.
        token_ids = [tf.gather(whole.values, kept), stretches.values]
        token_ids.append(tf.reduce_sum(is_named * ids, 1))
        of_whole = tf.gather(parts.row_starts(), tf.gather(whole.value_rowids(), kept))
        sources = (of_whole, stretches.value_rowids(), controls)
        owners = tf.concat([tf.cast(each, tf.int32) for each in sources], 0)
        order = tf.argsort(owners, stable=True)
        splits = tf.searchsorted(tf.gather(owners, order), tf.cast(parts.row_splits, tf.int32))
        values = tf.gather(tf.concat(token_ids, 0), order)
        return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def _dates(form: str) -> tuple[float, list[str]]:
    """Last midnight in this machine's time zone, and the date of each day from then on."""
    midnight = datetime.datetime.combine(datetime.date.today(), datetime.time())
    if midnight.strftime(form) != midnight.replace(hour=23, minute=59, second=59).strftime(form):
        raise InputError(f"It writes the time of day, as {form!r:.80}.")
    days = (midnight + datetime.timedelta(days=count) for count in range(_DAYS + 1))
    # In what replaces a regular expression's match, a backslash is special.
    return midnight.timestamp(), [day.strftime(form).replace("\\", r"\\") for day in days]
