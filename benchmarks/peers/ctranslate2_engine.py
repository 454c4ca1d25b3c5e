"""CTranslate2 in float32, with our exported weights."""

import json
import os
from pathlib import Path

import ctranslate2
import sentencepiece
from protocol import numbered_works, request_works, serve, translation_works
from tokenizers import Tokenizer


def translator(job, prefix="", output_tokens=None):
    folder, cores = Path(job.folder, "ctranslate2"), len(os.sched_getaffinity(0))
    workers = cores if job.batch_a_core else 1
    engine = ctranslate2.Translator(
        str(folder), inter_threads=workers, intra_threads=cores // workers
    )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    options = json.loads((folder / "translate_options.json").read_text())
    if output_tokens:
        options |= dict.fromkeys(("min_decoding_length", "max_decoding_length"), output_tokens)

    def translate(lines):
        size = min(32, -(-len(lines) // workers))
        sources = pieces.encode([prefix + line for line in lines], out_type=str)
        found = engine.translate_batch(sources, max_batch_size=size, **options)
        return pieces.decode([each.hypotheses[0] for each in found])

    return translate


def decoding(job):
    return translation_works(job, translator(job, output_tokens=job.output_tokens))


def translating(job):
    return request_works(job, translator(job, job.prefix))


def generating(job):
    folder, cores = Path(job.folder, "ctranslate2"), len(os.sched_getaffinity(0))
    engine = ctranslate2.Generator(str(folder), intra_threads=cores)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    options = {"max_length": job.new_tokens, "end_token": [], "include_prompt_in_result": False}

    def generate(prompt):
        (found,) = engine.generate_batch([tokenizer.encode(prompt).tokens], **options)
        assert len(found.sequences_ids[0]) == job.new_tokens
        return tokenizer.decode(found.sequences_ids[0])

    return numbered_works(job, generate)


def batching(job):
    """The library keeps the `static_prompt` from call to call."""
    folder, cores = Path(job.folder, "ctranslate2"), len(os.sched_getaffinity(0))
    workers = cores if job.batch_a_core else 1
    engine = ctranslate2.Generator(
        str(folder), inter_threads=workers, intra_threads=cores // workers
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    arguments = json.loads((folder / "task.json").read_text())["arguments"]
    options = {"max_length": arguments["max_new_tokens"], "end_token": arguments["end_token_ids"]}

    def generate(prompts):
        texts = [each.tokens for each in tokenizer.encode_batch(prompts)]
        shared = os.path.commonprefix(texts)
        found = engine.generate_batch(
            [each[len(shared) :] for each in texts],
            static_prompt=shared or None,
            max_batch_size=job.rows,
            include_prompt_in_result=False,
            **options,
        )
        return tokenizer.decode_batch([each.sequences_ids[0] for each in found])

    return numbered_works(job, generate)


serve(decoding=decoding, translating=translating, generating=generating, batching=batching)
