"""Which rows take a step together, so that little is read twice and the batch stays full."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from keras_transformer.data.shapes import cut_by_budget
from keras_transformer.tasks.generate.batch import Batch
from keras_transformer.tasks.generate.beginnings import Beginning, Beginnings
from keras_transformer.tasks.generate.caches import (
    Part,
    copied_into,
    in_one_piece,
    joined,
    shared_by,
)
from keras_transformer.tasks.generate.completion import Completion
from keras_transformer.tasks.generate.groups import Group, common_length, grouped
from keras_transformer.tasks.generate.programs import StepPrograms

BATCH_SLOTS, FEWEST_SLOTS = 16_384, 256  # Of a batch's cache, and what a row counts as
_MOST_COPIED = 4096  # Slots. A group that would copy more of its beginning gets its own batch.
_PROMPT_TOKENS, _MOST_PADDING = 512, 32  # Of the prompts that are read together
_MOST_RECENT = 32  # Steps. Each copies the slots that are not settled.
_FIXED_SAVING = 512  # What a group must save, in tokens, if it needs batches of its own


class Scheduler:
    """For one call. It takes what has been read before from `beginnings`, and adds to them."""

    def __init__(self, programs: StepPrograms, beginnings: Beginnings) -> None:
        self._programs, self._beginnings = programs, beginnings

    def steps(self, completions: Sequence[Completion]) -> Iterator[None]:
        """Adds tokens until each is done, and yields after each step."""
        known_length = self._beginnings.known_length
        if not self._programs.has_slots:
            ordered = sorted(completions, key=lambda each: len(each.prompt))
            yield from self._in_closed_batches(Group((), ordered))
        elif len(completions) == 1:
            yield from self._alone(completions[0])
        elif self._programs.takes_pieces:
            for groups in _for_one_batch(grouped(completions, known_length)):
                yield from self._in_an_open_batch(groups)
        else:
            for group in grouped(completions, known_length, _FIXED_SAVING):
                yield from self._in_closed_batches(group)

    def _alone(self, row: Completion) -> Iterator[None]:
        """Its prompt is kept. A chat also holds on to its whole text, which no bound may take."""
        weights, memory = self._beginnings.weights, row.memory
        own = [memory["read"]] if memory and memory["weights"] == weights else []
        empty = self._programs.empty_cache(1, len(row.prompt) + row.limit)
        cache = copied_into(empty, self._beginnings.longest(row.prompt[:-1], *own))
        batch = Batch(self._programs, [row], cache)
        del own, empty, cache  # A paused stream holds one cache only.
        while not row.done:
            is_first = not row.token_ids
            batch.step()
            if is_first:  # Later, the weights may have changed while the stream was paused.
                self._beginnings.keep(Beginning(tuple(row.prompt), batch.cache.layers))
            if memory is not None:
                text = (*row.prompt, *row.token_ids)[: batch.cache.slots]
                memory.update(weights=weights, read=Beginning(text, batch.cache.layers))
            yield

    def _in_an_open_batch(self, groups: list[Group]) -> Iterator[None]:
        """Waiting rows take the places of finished ones. All share the first group's beginning."""
        programs, shared = self._programs, self._read(groups[0].beginning)
        common = {ids: common_length(ids, shared.token_ids) for ids, _ in groups}
        waiting = collections.deque((row, ids) for ids, rows in groups for row in rows)
        slots = {row: _slots(row, common[ids]) for row, ids in waiting}
        parts: list[Part] = []
        while waiting or parts:
            places = len(_rows_of(parts))
            for ids, new in _admitted(waiting, _rows_of(parts), slots).items():
                beginning = shared if ids == shared.token_ids else self._read(ids, shared)
                for rows in _of_like_lengths(new, len(ids)):
                    cache = shared_by(programs.empty_cache(len(rows)), beginning)
                    batch = Batch(programs, rows, cache)
                    batch.step()
                    parts += _going_on(batch, common[ids])
                    places += len(rows)
                    yield
            if not (rows := _rows_of(parts)):
                continue
            places = places if waiting else len(rows)
            cache = joined(parts, shared_by(programs.empty_cache(len(rows)), shared))
            batch = Batch(programs, rows, cache if places > 1 else in_one_piece(cache))
            del cache, parts[:]  # They take as much memory again.
            yield from _while_nearly_full(batch, places)
            parts += _going_on(batch, len(shared.token_ids))

    def _in_closed_batches(self, group: Group) -> Iterator[None]:
        """For XLA, and for caches of other kinds: no row joins a batch that has begun."""
        programs, beginning = self._programs, self._read(group.beginning)
        slots = np.maximum.accumulate([_slots(row, 0) for row in group.rows])
        cuts = cut_by_budget(slots, BATCH_SLOTS)
        for start, stop in zip(cuts, cuts[1:], strict=False):
            rows = group.rows[start:stop]
            columns = len(rows[-1].prompt) + max(row.limit for row in rows)
            empty = programs.empty_cache(len(rows), columns)
            batch = Batch(programs, rows, copied_into(empty, beginning))
            while running := batch.running:
                if len(running) < len(batch.rows) and not programs.fixed_shapes:
                    rows = [batch.rows[number] for number in running]
                    batch = Batch(programs, rows, batch.cache.of_rows(running))
                batch.step()
                yield

    def _read(self, token_ids: tuple[int, ...], *others: Beginning) -> Beginning:
        """Reads what neither the kept beginnings nor the `others` know of it, and keeps it."""
        beginning = self._beginnings.longest(token_ids, *others)
        if unread := token_ids[len(beginning.token_ids) :]:
            cache = copied_into(self._programs.empty_cache(1, len(token_ids)), beginning)
            _, cache = self._programs.read(np.array([unread], "int32"), cache)
            beginning = Beginning(token_ids, cache.layers).cut(len(token_ids))
        self._beginnings.keep(beginning)
        return beginning


def _while_nearly_full(batch: Batch, places: int) -> Iterator[None]:
    """Takes steps until the places without a running row have wasted about what a move costs.

    A row that is alone has a plain cache, which allows drafts, and goes on to its end.
    """
    wasted = 0
    for _ in range(_MOST_RECENT if places > 1 else batch.rows[0].limit):
        batch.step()
        yield
        wasted += places - len(batch.running)
        if not batch.running or 2 * wasted >= places:
            return


def _going_on(batch: Batch, common: int) -> list[Part]:
    """Its rows that are not done, as one part or none."""
    rows = {number: batch.rows[number] for number in batch.running}
    return [Part(batch.cache, rows, common)] if rows else []


def _rows_of(parts: list[Part]) -> list[Completion]:
    return [row for part in parts for row in part.rows.values()]


def _slots(row: Completion, shared: int) -> int:
    """The most that it needs of its own."""
    return max(len(row.prompt) - shared + row.limit, FEWEST_SLOTS)


def _for_one_batch(groups: list[Group]) -> list[list[Group]]:
    """A batch holds one beginning for all rows, and copies what others have beyond it."""
    together: list[list[Group]] = []
    for group in groups:
        common = [common_length(group.beginning, each[0].beginning) for each in together]
        if common and len(group.rows) * (len(group.beginning) - max(common)) <= _MOST_COPIED:
            together[common.index(max(common))].append(group)
        else:
            together.append([group])
    return together


def _admitted(
    waiting: collections.deque[tuple[Completion, tuple[int, ...]]],
    running: list[Completion],
    slots: dict[Completion, int],
) -> dict[tuple[int, ...], list[Completion]]:
    """Takes the next rows that fit beside the running ones, and gives them by their beginnings."""
    count, width = len(running), max((slots[row] for row in running), default=0)
    admitted = collections.defaultdict(list)
    while waiting:
        row, beginning = waiting[0]
        count, width = count + 1, max(width, slots[row])
        if count > 1 and count * width > BATCH_SLOTS:
            break
        admitted[beginning].append(waiting.popleft()[0])
    return admitted


def _of_like_lengths(rows: list[Completion], known: int) -> Iterator[list[Completion]]:
    """Cuts rows that grow longer into those to be read together. Padding costs as a token does."""
    alike: list[Completion] = []
    for row in rows:
        padding = sum(len(row.prompt) - len(each.prompt) for each in alike)
        tokens = (len(alike) + 1) * (len(row.prompt) - known)
        if alike and (padding > _MOST_PADDING or tokens > _PROMPT_TOKENS):
            yield alike
            alike = []
        alike.append(row)
    yield alike
