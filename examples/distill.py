"""Writes a corpus for a small model to learn from: new sentences, translated by an ensemble.

This is sequence-level distillation (Kim and Rush, 2016). Without `--lines`, the source's own
lines are translated, so that the ensemble can be scored.
"""

import argparse
import collections
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_transformer as kt

MOST_EXTRA_TOKENS = 8  # Of a translation, over the longest source


class Ensemble(keras.Model):
    """Beam search on the mean probabilities of models with one tokenizer: ids in, ids out."""

    def __init__(self, members: list[kt.Transformer], **search: Any) -> None:
        super().__init__(dtype="float32")
        self.members, self.search, self.built = members, search, True

    def call(self, source_ids: Any) -> Any:
        length = source_ids.shape[1] + MOST_EXTRA_TOKENS
        return kt.beam_search(
            self.step,
            ops.full_like(source_ids[:, :1], self.members[0].start_token_id),
            [member.init_cache(source_ids, length) for member in self.members],
            max_new_tokens=length,
            end_token_id=self.members[0].end_token_id,
            **self.search,
        ).token_ids[:, 0]

    def step(self, token_ids: Any, caches: list, index: Any) -> tuple[Any, list]:
        steps = [
            member.call_with_cache(token_ids, cache, index)
            for member, cache in zip(self.members, caches, strict=True)
        ]
        total = sum(ops.softmax(ops.cast(logits, "float32")) for logits, _ in steps)
        return ops.log(total + 1e-20), [cache for _, cache in steps]


def splices(lines: list[str], seed: int) -> Iterator[str]:
    """The start of one line and the end of another, joined where one or two words are the same."""
    endings, joints = collections.defaultdict(list), []
    for words in map(str.split, lines):
        for cut in range(2, len(words)):
            for shared in (words[cut - 1], " ".join(words[cut - 2 : cut])):
                endings[shared].append(" ".join(words[cut:]))
                joints.append((" ".join(words[:cut]), shared))
    chance, seen, repeats = random.Random(seed), set(lines), 0
    while joints and repeats < 1000:  # A small text runs out.
        start, shared = chance.choice(joints)
        line = f"{start} {chance.choice(endings[shared])}"
        repeats = repeats + 1 if line in seen else 0
        if not repeats:
            seen.add(line)
            yield line


def new_lines(
    lines: list[str], tokenizer: kt.Tokenizer, count: int, most_tokens: int, seed: int
) -> list[str]:
    fitting = (s for s in splices(lines, seed) if len(tokenizer.encode([s])[0]) < most_tokens)
    return [line for _, line in zip(range(count), fitting, strict=False)]


def translate(
    ensemble: Ensemble, tokenizer: kt.Tokenizer, lines: list[str], batch_size: int
) -> list[str]:
    """All batches have one shape, so XLA compiles once. Sorted, the short ones still end sooner."""
    rows, model = tokenizer.encode(lines), ensemble.members[0]
    order = np.argsort([len(row) for row in rows], kind="stable")
    shape = (len(rows) + -len(rows) % batch_size, len(rows[order[-1]]) + 1)
    source_ids = np.full(shape, model.pad_token_id, "int32")
    for place, index in enumerate(np.pad(order, (0, shape[0] - len(rows)), "edge")):
        source_ids[place, : len(rows[index]) + 1] = [*rows[index], model.end_token_id]
    found = ensemble.predict(source_ids, batch_size, verbose=0)
    return tokenizer.decode(found[np.argsort(order)].tolist())


def in_precision(model: kt.Transformer, precision: str) -> kt.Transformer:
    copy = kt.Transformer.from_config(model.get_config() | {"dtype": precision})
    copy.set_weights(model.get_weights())
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teachers", type=Path, nargs="+", help="model folders with one tokenizer")
    parser.add_argument("--source", type=Path, required=True, help="plain or .gz")
    parser.add_argument("--output", type=Path, required=True, help="gets .source and .target")
    parser.add_argument("--lines", type=int, help="how many new ones to splice from the source")
    parser.add_argument("--most-tokens", type=int, default=28, help="of such a line")
    parser.add_argument("--num-beams", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    teachers = [kt.Translator.load(folder) for folder in options.teachers]
    tokenizer = teachers[0].tokenizer
    if any(each.tokenizer.model_proto != tokenizer.model_proto for each in teachers):
        parser.error("The teachers' tokenizers differ. Train them with one --tokenizer.")
    ensemble = Ensemble(
        [in_precision(each.model, options.precision) for each in teachers],
        num_beams=options.num_beams,
        length_penalty=teachers[0].length_penalty,
    )
    lines = [line for line, _ in kt.Corpus.from_files(options.source, options.source)]
    if options.lines:
        lines = new_lines(lines, tokenizer, options.lines, options.most_tokens, options.seed)
    if not lines:
        parser.error(f"{options.source} gives no lines to translate.")
    translations = translate(ensemble, tokenizer, lines, options.batch_size)
    for side, texts in (("source", lines), ("target", translations)):
        Path(f"{options.output}.{side}").write_text("".join(f"{s}\n" for s in texts), "utf-8")
    print(f"Wrote {len(lines)} pairs.")


if __name__ == "__main__":
    main()
