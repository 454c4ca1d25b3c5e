"""Generating with a CTranslate2 export, without Keras or TensorFlow."""

import contextlib
import itertools
import json
import math
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from keras_transformer.data.preprocessor import Preprocessor, Row
from keras_transformer.errors import InputError
from keras_transformer.machine import core_count
from keras_transformer.options.generation import GenerationOptions
from keras_transformer.tasks.engine import CTranslate2Engine
from keras_transformer.tasks.generate.completion import Completion
from keras_transformer.tasks.generate.groups import grouped

_SCORED_AT_ONCE = 1024  # In tokens
_BATCH_ROWS = 16
# The engine reads as much at once as a batch's shortest prompt has, and the rest token by token.
_LENGTH_SPREAD = 32
_LEAST_SAVING = 256  # In tokens. Prompts that begin alike get batches of their own if that pays.
_LEAST_LEAD = 8  # A stream with so many unread tokens counts as paused.

_running, _waiting = threading.Lock(), set[int]()


class CTranslate2Generator(CTranslate2Engine):
    """The library takes pieces, and not ids."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        with self.reading():
            self._pieces: list[str] = json.loads((folder / "vocabulary.json").read_bytes())
            self._generator = self.library.Generator(str(folder), intra_threads=core_count())

    def losses(self, rows: list[Row], preprocessor: Preprocessor) -> list[float]:
        """For each row, the sum in nats over the tokens that count."""
        texts = [[self._pieces[token_id] for token_id in ids] for ids, _ in rows]
        with self.reading(), _turn():
            found = self._generator.score_batch(
                texts, max_batch_size=_SCORED_AT_ONCE, batch_type="tokens", max_input_length=0
            )
        _, targets = zip(*(preprocessor.batch([row], None) for row in rows), strict=True)
        return [
            -math.fsum(itertools.compress(each.log_probs, its_targets[0] >= 0))
            for each, its_targets in zip(found, targets, strict=True)
        ]

    def complete(self, completions: list[Completion], options: GenerationOptions) -> Iterator[None]:
        """Adds tokens until each is done, and yields after each token."""
        # A batch has one stream of random numbers, and a seeded row may depend on no other.
        rows = 1 if options.temperature and options.seed is not None else _BATCH_ROWS
        for batch, shared in _batches(completions, rows):
            while batch := [each for each in batch if not each.done]:  # A run may give way.
                for completion, token_id in self._run(batch, shared, options):
                    completion.add(token_id)
                    yield

    def _run(
        self, batch: list[Completion], shared: int, options: GenerationOptions
    ) -> Iterator[tuple[Completion, int]]:
        """Each new token as it comes. The library runs in a thread, and may be ahead.

        So many first tokens are `shared` by all prompts, and are read once.
        """
        # After giving way, greedy search goes on from there, and sampling repeats its draws.
        texts = [each.prompt + ([] if options.temperature else each.token_ids) for each in batch]
        # Its penalties see a prompt only if it writes that out again, token by token.
        echoes = options.repetition_penalty != 1 or options.no_repeat_ngram_size > 0
        shared = 0 if echoes or len(batch) == 1 else shared
        pieces = [[self._pieces[token_id] for token_id in text] for text in texts]
        lengths = [1 if echoes else len(text) for text in texts]  # Of what the library has written
        known = [len(each.prompt) + len(each.token_ids) for each in batch]
        # A run gives way only once it has doubled the output, so that all runs take linear time.
        lead = max(_LEAST_LEAD, len(batch[0].token_ids))
        tokens, is_left = queue.SimpleQueue[Any](), threading.Event()

        def is_last(step: Any) -> bool:
            row, completion = step.batch_id, batch[step.batch_id]
            lengths[row] += 1
            if lengths[row] <= known[row]:
                return is_left.is_set()
            tokens.put((completion, step.token_id))
            ends = step.token_id in completion.end_token_ids or completion.done
            is_full = lengths[row] >= len(completion.prompt) + completion.limit
            gives_way = len(batch) == 1 and bool(_waiting) and tokens.qsize() >= lead
            return ends or is_full or gives_way or is_left.is_set()

        def generate() -> None:
            with _turn():
                self.library.set_random_seed(batch[0].seed % 2**31)
                self._generator.generate_batch(
                    [each[shared:] for each in pieces],
                    static_prompt=pieces[0][:shared] or None,
                    cache_static_prompt=False,  # Its cache has no bound.
                    max_length=max(len(each.prompt) + each.limit for each in batch),
                    end_token=[],
                    include_prompt_in_result=echoes,
                    repetition_penalty=options.repetition_penalty,
                    no_repeat_ngram_size=options.no_repeat_ngram_size,
                    sampling_topk=min(options.top_k, len(self._pieces))
                    if options.temperature
                    else 1,
                    sampling_topp=options.top_p,
                    sampling_temperature=options.temperature or 1,
                    callback=is_last,
                )

        with ThreadPoolExecutor(1) as thread:
            run = thread.submit(generate)
            run.add_done_callback(lambda _: tokens.put(None))
            try:
                yield from iter(tokens.get, None)
            finally:
                is_left.set()
        if error := run.exception():
            raise InputError(f"CTranslate2 cannot run {self.folder}: {error!s:.200}")


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """One run at a time, since the library has one seed for the whole process."""
    _waiting.add(threading.get_ident())
    try:
        _running.acquire()
    finally:
        _waiting.discard(threading.get_ident())
    try:
        yield
    finally:
        _running.release()


def _batches(completions: list[Completion], rows: int) -> Iterator[tuple[list[Completion], int]]:
    """Prompts of like lengths, and how many first tokens they share. Each has two more at least."""
    for beginning, members in grouped(completions, least_saving=_LEAST_SAVING):
        for _, alike in itertools.groupby(members, _length_class):
            while batch := list(itertools.islice(alike, rows)):
                yield batch, max(len(beginning) - 1, 0)


def _length_class(completion: Completion) -> int:
    """Prompts of one token stay among themselves: beside one, the engine echoes the others."""
    return math.ceil((len(completion.prompt) - 1) / _LENGTH_SPREAD)
