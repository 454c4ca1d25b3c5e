"""CTranslate2 in float32, with our exported weights."""

import json
import os
from pathlib import Path

import ctranslate2
import sentencepiece
from protocol import serve, translation_works


def decoding(job):
    folder, cores = Path(job.folder, "ctranslate2"), len(os.sched_getaffinity(0))
    workers = cores if job.batch_a_core else 1
    engine = ctranslate2.Translator(
        str(folder), inter_threads=workers, intra_threads=cores // workers
    )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    options = json.loads((folder / "translate_options.json").read_text())
    if job.output_tokens:
        options |= dict.fromkeys(("min_decoding_length", "max_decoding_length"), job.output_tokens)

    def translate(lines):
        size = min(32, -(-len(lines) // workers))
        found = engine.translate_batch(
            pieces.encode(lines, out_type=str), max_batch_size=size, **options
        )
        return pieces.decode([each.hypotheses[0] for each in found])

    return translation_works(job, translate)


serve(decoding=decoding)
